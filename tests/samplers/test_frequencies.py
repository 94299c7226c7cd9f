"""Draws come as often as their stated probability says."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxreplay as rp
from tests.helpers import KEY, column, episode, filled, quick_for


def assert_frequencies(drawn, chances):
    for part in (drawn, drawn[: len(drawn) // 2]):
        counts = np.bincount(part, minlength=len(chances))
        assert not counts[chances == 0].any()
        expected = chances[chances > 0] / chances.sum() * len(part)
        assert stats.chisquare(counts[chances > 0], expected).pvalue > 1e-3


def uneven(sampler, envs, steps):
    """Records that number themselves, in unevenly filled envs; and the mass of each."""
    rng, buffer = np.random.default_rng(0), rp.Buffer(envs * steps, envs, sampler=sampler)
    mask = np.arange(steps)[:, None] < np.append(rng.integers(0, steps, envs - 1), steps)
    priority = rng.uniform(0.5, 8, mask.shape)
    state = filled(buffer, np.arange(mask.size).reshape(mask.shape), mask=mask, priority=priority)
    return buffer, state, mask * priority ** getattr(sampler, "alpha", 0)


@pytest.mark.thorough
@pytest.mark.parametrize(("envs", "steps"), [(3, 1100), (1101, 3)])
@pytest.mark.parametrize("sampler", [rp.Uniform(), rp.Prioritized(0.7, epsilon=0)], ids=str)
def test_chi_squared(sampler, envs, steps):
    buffer, state, mass = uneven(sampler, envs, steps)
    batch = buffer.sample(state, KEY, 200_000)
    assert_frequencies(np.array(batch.data), mass.ravel())
    np.testing.assert_allclose(
        batch.probability, (mass / mass.sum()).ravel()[batch.data], rtol=1e-4
    )


@pytest.mark.thorough
@pytest.mark.parametrize(
    "sampler", [rp.Uniform(), rp.Prioritized(0.7, 1, 0, normalize="buffer")], ids=str
)
def test_per_env(sampler):
    buffer, state, mass = uneven(sampler, 3, 70)
    batch = buffer.sample(state, KEY, 60_000, per_env=True)
    np.testing.assert_array_equal(batch.index.env, np.repeat(np.arange(3), 20_000))
    chances = (mass / mass.sum(0) / 3).ravel()
    assert_frequencies(np.array(batch.data).reshape(3, -1).T.ravel(), chances)
    np.testing.assert_allclose(batch.probability, chances[batch.data], rtol=1e-4)
    weight = (chances[chances > 0].min() / chances[batch.data]) ** getattr(sampler, "beta", 0)
    np.testing.assert_allclose(batch.weight, weight, rtol=1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize("per_env", [False, True])
@pytest.mark.parametrize(("envs", "steps", "half_life"), [(3, 2500, 900), (100, 6, 1.5)])
def test_recency_halves_a_steps_chance_with_each_half_life(envs, steps, half_life, per_env):
    buffer, state, stored = uneven(rp.Recency(half_life), envs, steps)
    mass = stored * 0.5 ** ((stored.sum(0) - 1 - np.arange(steps)[:, None]) / half_life)
    chances = (mass / np.maximum(mass.sum(0), 1) / envs if per_env else mass / mass.sum()).ravel()
    batch = jax.device_get(buffer.sample(state, KEY, 300_000, per_env=per_env))
    drawn = np.random.default_rng(0).permutation(batch.data[batch.valid])
    assert_frequencies(drawn, chances)
    np.testing.assert_allclose(
        batch.probability[batch.valid], chances[batch.data[batch.valid]], 1e-4
    )
    assert (batch.weight == batch.valid).all()


@pytest.mark.thorough
def test_recency_counts_age_in_steps_where_the_view_leaves_some_out():
    x = np.arange(20_000)[:, None]
    ends = np.random.default_rng(0).random(x.shape) < 0.03
    buffer = rp.Buffer(len(x), view=rp.Episodes(1), sampler=rp.Recency(4000))
    state = filled(buffer, rp.Transition(x, x, x, ends, ends))
    batch = jax.device_get(buffer.sample(state, KEY, 300_000))
    chances, wanted = np.zeros((2, len(x)))
    chances[batch.data.obs[:, 0]] = batch.probability
    assert_frequencies(batch.data.obs[:, 0], chances)
    starts = np.r_[0, np.flatnonzero(ends)[:-1] + 1]
    wanted[starts] = 2 ** (starts / 4000)
    np.testing.assert_allclose(chances, wanted / wanted.sum(), rtol=0.05)


@pytest.mark.thorough
@pytest.mark.parametrize("half_life", [0.01, 1e7, 1e18])
def test_recency_reaches_each_of_millions_of_steps(half_life):
    buffer = rp.Buffer(2**25, sampler=rp.Recency(half_life))
    state = buffer.init(np.zeros(0))
    full = state.store.with_cursor(size=jnp.array([2**25]), head=jnp.array([2**25]))
    age = (
        2**25 - 1 - np.array(buffer.sample(state.replace(store=full), KEY, 100_000).index.position)
    )
    if half_life < 1:
        assert not age.any()
    else:
        assert_frequencies(age % 16, np.ones(16))
        assert_frequencies(age >> 21, 0.5 ** (np.arange(16) * 2**21 / half_life))


@pytest.mark.thorough
@pytest.mark.parametrize("sampler", [rp.Uniform(), rp.Prioritized(), rp.Recency(2)], ids=str)
def test_only_the_env_with_data_is_drawn(sampler):
    buffer = rp.Buffer(8, 2, sampler=sampler)
    state = filled(buffer, column([5, 6]), env_ids=[1])
    batch = buffer.sample(state, KEY, 100)
    assert set(batch.index.env.tolist()) == {1} and set(batch.data.tolist()) == {5, 6}
    assert buffer.sample(state, KEY, 4, per_env=True).valid.tolist() == [False, False, True, True]


@pytest.mark.parametrize("sampler", [rp.Uniform(), rp.Prioritized()], ids=str)
@pytest.mark.slow
def test_all_of_2_to_the_25_steps_are_in_reach(sampler):
    buffer = rp.Buffer(2**25, sampler=sampler)
    state = filled(buffer, *[jnp.zeros((2**20, 1), bool)] * 32)
    position = np.array(buffer.sample(state, KEY, 50_000).index.position)
    assert_frequencies((position >> 21) * 32 + position % 32, np.ones(512))


@pytest.mark.parametrize("per_env", [False, True])
def test_without_replacement(per_env):
    buffer, state, mass = uneven(rp.Uniform(), 3, 7)
    stored = np.flatnonzero(mass).tolist()
    batch = buffer.sample(state, KEY, 30, replace=False, per_env=per_env)
    assert sorted(batch.data[batch.valid].tolist()) == stored
    assert (batch.weight == batch.valid).all()
    draw = jax.vmap(lambda key: buffer.sample(state, key, 3, replace=False, per_env=per_env).data)
    rows = np.array(draw(jax.random.split(KEY, 4000)))
    assert all(len(set(row)) == 3 for row in rows)
    if per_env:
        assert_frequencies(rows.ravel(), (mass / mass.sum(0)).ravel())
    else:
        assert_frequencies(rows[:, 0], mass.ravel())


@pytest.mark.thorough
@pytest.mark.parametrize("per_env", quick_for([False, True], 0))
def test_priorities_without_replacement_are_drawn_one_after_another(per_env):
    buffer = rp.Buffer(12, 2, sampler=rp.Prioritized(1.0, 1.0, 0.0, normalize=None))
    mass = np.array([[8, 1], [4, 1], [2, 30], [0, 3], [1, 2], [9, 9]], float)
    shown = np.arange(12).reshape(6, 2) < 10
    state = filled(buffer, np.arange(12).reshape(6, 2), priority=mass, drawable=shown)
    mass *= shown
    options = {"replace": False, "per_env": per_env}
    batch = jax.device_get(buffer.sample(state, KEY, (60_000, 4), **options))
    assert (np.diff(np.sort(batch.data), axis=1) > 0).all() and batch.valid.all()

    rates, pairs = (mass * [1, not per_env]).ravel(), np.zeros((12, 12))
    for a, b in itertools.permutations(range(12), 2):
        pairs[a, b] = rates[a] * rates[b] / (rates.sum() - rates[a])
    assert_frequencies(batch.data[:, 0] * 12 + batch.data[:, 1], pairs.ravel())
    # With beta=1, the weights undo the priorities, though the likeliest step is nearly always in.
    shares = np.bincount(batch.data.ravel(), batch.weight.ravel(), 12) / batch.data.size
    np.testing.assert_allclose(shares, (mass.ravel() > 0) / 10, rtol=0.05)

    everything = buffer.sample(state, KEY, 14, **options)
    assert sorted(everything.data[everything.valid].tolist()) == np.flatnonzero(mass).tolist()


@pytest.mark.thorough
def test_uneven_shards_without_replacement_have_unbiased_weights():
    buffer = rp.Buffer(16, 2, sampler=rp.Prioritized(1.0, 1.0, normalize=None))
    buffer = buffer.shard(jax.sharding.Mesh(jax.devices("cpu")[:2], "envs"), "envs")
    numbers = np.arange(16).reshape(8, 2)
    held = (numbers % 2 == 0) | (numbers < 4)
    state = filled(buffer, numbers, priority=1.0 + numbers % 5, mask=held)
    batch = jax.device_get(buffer.sample(state, KEY, (40_000, 8), replace=False))
    shares = np.bincount(batch.data.ravel(), batch.weight.ravel(), 16) / batch.data.size
    np.testing.assert_allclose(shares, held.ravel() / held.sum(), rtol=0.05)


@pytest.mark.thorough
@pytest.mark.parametrize("newest", [None, 1500])
def test_a_maskable_uniform_is_uniform_through_a_deep_tree(newest):
    buffer = rp.Buffer(2 * 2100, 2, sampler=rp.Uniform(maskable=True))
    numbers = np.arange(2 * 3000).reshape(-1, 2)
    shown = np.random.default_rng(0).random(numbers.shape) < [0.9, 0.05]
    state = filled(buffer, numbers, drawable=shown)
    shown[: -(newest or 2100)] = False
    batch = buffer.sample(state, KEY, 100_000, newest=newest)
    assert_frequencies(np.array(batch.data), shown.ravel() * 1.0)
    np.testing.assert_allclose(batch.probability, 1 / shown.sum(), rtol=1e-6)
    batch = buffer.sample(state, KEY, 4200, newest=newest, replace=False, per_env=True)
    assert sorted(batch.data[batch.valid].tolist()) == numbers[shown].tolist()


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("view", "starts"),
    [
        (rp.Items(), {5, 6, 7, 8, 9}),
        (rp.Sequences(2), {5, 6, 7, 8}),
        (rp.Sequences(2, stride=2), {6, 8}),
    ],
    ids=str,
)
def test_skip_oldest(view, starts):
    buffer = rp.Buffer(8, view=view)
    batch = buffer.sample(filled(buffer, episode(range(11))), KEY, 200, skip_oldest=3)
    assert set(batch.index.position.tolist()) == starts
    np.testing.assert_allclose(batch.probability, 1 / len(starts))


@pytest.mark.thorough
@pytest.mark.parametrize("sharded", [False, True], ids=["alone", "sharded"])
@pytest.mark.parametrize("other", [None, rp.Uniform()], ids=["own", "uniform"])
def test_several_batches_from_a_buffer_that_skips_its_oldest(other, sharded):
    buffer = rp.Buffer(2 * 40, 2, sampler=rp.Prioritized(1.0, epsilon=0), skip_oldest=5)
    if sharded:
        buffer = buffer.shard(jax.sharding.Mesh(jax.devices("cpu")[:2], "envs"), "envs")
    numbers = np.arange(2 * 57).reshape(57, 2)
    state = buffer.init(0)
    for block in np.split(numbers, 3):
        state = buffer.extend(state, block, priority=1.0 + block % 7)
    mass = (numbers >= 2 * (57 - 40 + 5)) * (1 if other else 1.0 + numbers % 7)
    chances = mass / (2 * mass.sum(0) if sharded else mass.sum())
    batch = jax.device_get(buffer.sample(state, KEY, (500, 40), sampler=other))
    assert_frequencies(batch.data.ravel(), chances.ravel())
    np.testing.assert_allclose(batch.probability, chances.ravel()[batch.data], rtol=1e-4)
    assert abs(np.corrcoef(batch.data[1:].ravel(), batch.data[:-1].ravel())[0, 1]) < 0.03
