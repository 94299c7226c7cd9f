import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as rp
from tests.helpers import KEY, at, column, filled


def exact(capacity, alpha=1.0, view=None, **settings):
    sampler = rp.Prioritized(alpha, 1.0, epsilon=0, **settings)
    return rp.Buffer(capacity, view=view or rp.Items(), sampler=sampler)


def by_position(buffer, state, field="probability", **options):
    batch = buffer.sample(state, KEY, 512, **options)
    pairs = zip(batch.index.position.tolist(), getattr(batch, field).tolist(), strict=True)
    return pytest.approx(dict(pairs), rel=1e-5)


def test_a_new_step_inherits_the_largest_priority():
    buffer = exact(4, alpha=0.5)
    state = buffer.update_priorities(filled(buffer, column([0])), at(0), [16])
    assert by_position(buffer, buffer.extend(state, column([1]))) == {0: 0.5, 1: 0.5}


def test_the_largest_priority_is_not_rounded_and_outlives_its_step():
    buffer = exact(4)
    state = buffer.update_priorities(filled(buffer, column([0])), at(0), [2.75])
    state = buffer.extend(buffer.update_priorities(state, at(0), [0.25]), column([1]))
    assert by_position(buffer, state) == {0: 0.25 / 3, 1: 2.75 / 3}


def test_a_stale_index_leaves_the_new_step_alone():
    buffer = exact(2)
    state = filled(buffer, column([0]), column([1]), column([2]))
    state = buffer.update_priorities(state, at(0, 3), [100, 100])
    assert by_position(buffer, buffer.extend(state, column([3]))) == {2: 0.5, 3: 0.5}


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_bad_priority_is_left_out_and_counted(bad):
    buffer = exact(3)
    state = buffer.update_priorities(filled(buffer, column([0, 1, 2])), at(0, 1, 2), [2, bad, -5])
    assert by_position(buffer, state) == {0: 2 / 8, 1: 1 / 8, 2: 5 / 8}
    state = buffer.extend(state, column([3, 4, 5]), priority=column([6, bad, 3], float))
    assert by_position(buffer, state) == {3: 6 / 15, 4: 6 / 15, 5: 3 / 15}
    with pytest.raises(ValueError, match="2 priorities were left out"):
        buffer.check(state)


def test_a_huge_priority_leaves_no_trace():
    buffer = exact(12)
    state = buffer.update_priorities(filled(buffer, column(range(12))), at(5), [1e9])
    state = buffer.update_priorities(state, at(5), [1])
    assert by_position(buffer, state) == dict.fromkeys(range(12), 1 / 12)


@pytest.mark.thorough
@pytest.mark.parametrize("normalize", ["batch", "buffer", None])
def test_huge_priorities_keep_everything_finite(normalize):
    buffer = exact(12, alpha=2.0, normalize=normalize)
    state = filled(buffer, column(range(12)), priority=column([1e38] * 10 + [1e300, 1e-15], float))
    assert by_position(buffer, state) == dict.fromkeys(range(11), 1 / 11)
    assert np.isfinite(buffer.sample(state, KEY, 512).weight).all()
    buffer.check(state)


def test_probabilities_are_proportional():
    buffer = exact(5)
    state = filled(buffer, column(range(5)), priority=column(range(1, 6)))
    assert by_position(buffer, state) == {k: (k + 1) / 15 for k in range(5)}


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("normalize", "weights"), [("buffer", [1, 0.25]), ("batch", [1, 0.25]), (None, [2.5, 0.625])]
)
def test_weights(normalize, weights):
    buffer = exact(2, normalize=normalize)
    state = filled(buffer, column([0, 1]), priority=column([1, 4]))
    assert by_position(buffer, state, "weight") == dict(enumerate(weights))
    assert by_position(buffer, state, "weight", beta=jnp.float32(0.5)) == dict(
        enumerate(np.sqrt(weights))
    )


def test_no_mass_is_never_drawn_and_is_not_a_dead_end():
    buffer = exact(4)
    state = filled(buffer, column([0, 1, 2]), priority=0.0)
    assert not buffer.can_sample(state)
    with pytest.raises(ValueError, match="nothing to sample"):
        buffer.sample(state, KEY, 512)
    assert by_position(buffer, buffer.extend(state, column([3]))) == {3: 1}
    padded = rp.Buffer(4, sampler=rp.Prioritized())
    assert by_position(padded, filled(padded, column([0, 1]), priority=0.0)) == {0: 0.5, 1: 0.5}


def test_a_priority_waits_for_its_window():
    buffer = exact(8, view=rp.Sequences(2))
    state = buffer.update_priorities(filled(buffer, column([0]), column([1])), at(1), [3])
    assert by_position(buffer, state) == {0: 1}
    assert by_position(buffer, buffer.extend(state, column([2]))) == {0: 0.25, 1: 0.75}


@pytest.mark.parametrize("options", [{"newest": 2}, {"skip_oldest": 1}, {"view": rp.Sequences(2)}])
def test_it_refuses_what_it_cannot_serve_exactly(options):
    buffer = exact(4)
    with pytest.raises(ValueError, match=r"does not support|tracked"):
        buffer.sample(filled(buffer, column([0, 1, 2])), KEY, 2, **options)


@pytest.mark.thorough
def test_each_of_several_batches_has_its_own_normalised_weights():
    buffer = exact(1000)
    state = filled(buffer, column(range(1000)), priority=column(range(1, 1001)))
    batch = buffer.sample(state, KEY, (3, 50, 4))
    rarest = batch.probability.min(-1, keepdims=True)
    np.testing.assert_allclose(batch.weight, rarest / batch.probability, rtol=1e-5)
    assert len({tuple(rows) for rows in batch.data.reshape(-1, 4).tolist()}) == 150


def test_priorities_read_back_and_are_zero_where_no_step_is_held():
    buffer = rp.Buffer(4, view=rp.Sequences(2), sampler=rp.Prioritized(), skip_oldest=1)
    state = filled(buffer, column(range(5)), priority=column([9, -2.5, 0, 1e-3, 1e30], float))
    found = buffer.priorities(state, at(0, 1, 2, 3, 4, 5))
    np.testing.assert_allclose(found, [0, 2.5, 0, 1e-3, 1e30, 0], rtol=1e-5)
    flat = rp.Buffer(4, sampler=rp.Prioritized(alpha=0))
    with pytest.raises(ValueError, match="keeps no priorities"):
        flat.priorities(flat.init(0), at(0))


@pytest.mark.slow
def test_no_drift_after_a_million_updates():
    rng, size = np.random.default_rng(0), 5000
    buffer = exact(size, alpha=0.6)
    position = np.stack([rng.permutation(size)[:1000] for _ in range(1000)])
    priority = (10 ** rng.uniform(-6, 6, position.shape)).astype(np.float32)

    def update(state, rows):
        return buffer.update_priorities(state, rp.Index(0, rows[0]), rows[1]), None

    state, _ = jax.lax.scan(update, filled(buffer, column(range(size))), (position, priority))
    mass = np.ones(size)
    for rows, values in zip(position, priority, strict=True):
        mass[rows] = values.astype(np.float64) ** 0.6
    batch = buffer.sample(state, KEY, 100_000)
    np.testing.assert_allclose(batch.probability, (mass / mass.sum())[batch.data], rtol=1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize("settings", [{"skip_oldest": 1}, {"mean_episode_length": 64}], ids=str)
def test_a_masked_row_that_repeats_an_env_changes_no_priority(settings):
    buffer = rp.Buffer(2 * 20, 2, sampler=rp.Prioritized(1.0, epsilon=0), **settings)
    state = buffer.init(rp.Transition(0.0, 0, 0.0, False, False, 0.0))
    for t in range(45):
        x = np.full(2, 2.0 * t)
        step = rp.Transition(x, 0, 0.0, t % 8 == 0, False, x + 1 + (t % 8 > 0))
        state = buffer.add(state, step, env_ids=[1, 1], mask=[True, False])
        assert buffer.stats(state)["total_mass"] == buffer.size(state) - buffer.skip_oldest


@pytest.mark.parametrize(
    "view", [rp.Sequences(37, stride=3), rp.NStep(18, partial=False)], ids=["stride", "following"]
)
def test_long_extends_keep_every_sum_above_the_steps_that_they_open(view):
    buffer, rng = (
        rp.Buffer(2 * 1030, 2, view=view, sampler=rp.Prioritized()),
        np.random.default_rng(0),
    )
    state = buffer.init(rp.Transition(0.0, 0.0, 0.0, False, False))
    rebuilt = jax.jit(lambda tree: tree.rebuilt().sums)
    for _ in range(90):
        x = rng.random((33, 2), np.float32)
        steps = rp.Transition(x, x, x, x < 0.01, x > 0.99)
        state = buffer.extend(state, steps, priority=x, mask=rng.random(x.shape) < [1, 0.7])
        tree = state.sampler_state.tree
        assert tree.sums and all(map(np.array_equal, tree.sums, rebuilt(tree)))
