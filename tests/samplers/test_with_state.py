"""A user's sampler with state follows the steps, and is sharded, saved and loaded with them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given

import jaxreplay as rp
from tests.core.test_model import STACKS
from tests.helpers import KEY, at, column, episode, filled
from tests.twin import CALLS, SEEDS, Twin

pytestmark = pytest.mark.usefixtures("quick_compiles")


@dataclasses.dataclass(frozen=True)
class Counting(rp.Uniform):
    """Counts each step's updates, and each env's adds."""

    def init_state(self, num_envs, capacity):
        return {"uses": jnp.zeros((num_envs, capacity), jnp.int32), "adds": jnp.zeros(num_envs)}

    def on_add(self, pool, added):
        new = added.steps
        return {
            "uses": pool.state["uses"].at[new.env, new.slot].set(0),
            "adds": pool.state["adds"].at[new.env].add(1.0 * new.mask),
        }

    def on_update(self, pool, steps, priority):
        return pool.state | {"uses": pool.state["uses"].at[steps.env, steps.slot].add(1)}

    def read_priorities(self, pool, steps):
        return pool.state["uses"][steps.env, steps.slot] + pool.state["adds"][steps.env] / 100


@dataclasses.dataclass(frozen=True)
class Follower(rp.Uniform):
    """Works out from the events alone which slots may be drawn."""

    def init_state(self, num_envs, capacity):
        return jnp.zeros((num_envs, capacity), bool)

    def on_add(self, pool, added):
        state = pool.state
        events = [added.left, added.steps, added.opened, added.closed]
        for steps, value in zip(events, [False, pool.allows_all, True, False], strict=True):
            state = state if steps is None else state.at[steps.env, steps.slot].set(value)
        return state

    def read_masses(self, pool, steps):
        index = pool.index_at_slot(steps.env, steps.slot)
        return (pool.slot(index) == steps.slot) * 1.0


@dataclasses.dataclass(frozen=True)
class Wrapped(rp.custom.Sampler):
    """`Prioritized` behind nothing but the public interface."""

    inner: rp.Prioritized


for _name, _member in vars(rp.custom.Sampler).items():
    if not _name.startswith("_") and _name != "can_use_state_of":
        setattr(Wrapped, _name, property(lambda self, name=_name: getattr(self.inner, name)))
Wrapped.init_state = lambda self, *sizes: self.inner.init_state(*sizes)
Wrapped.__abstractmethods__ = frozenset()


def mesh(devices):
    return jax.make_mesh((devices,), ("envs",), devices=jax.devices("cpu")[:devices])


@pytest.mark.thorough
@pytest.mark.parametrize(("view", "skip"), [(rp.Items(), 0), (rp.Episodes(4), 3)], ids=str)
@given(calls=CALLS, seed=SEEDS)
def test_the_events_tell_which_slots_may_be_drawn(view, skip, calls, seed):
    buffer = rp.Buffer(63, 3, view=view, sampler=Follower(), skip_oldest=skip, frame_stack=STACKS)
    twin = Twin(buffer, seed)
    start = twin.model.count[0]
    for call in ["extend", *calls]:
        getattr(twin, call)()
        expected = np.zeros((3, 21), bool)
        for env, position in twin.model.drawable(view, skip):
            expected[env, (position - start) % 2**31 % 21] = True
        np.testing.assert_array_equal(jnp.copy(twin.state.sampler_state), expected)


def test_new_steps_among_the_skipped_are_closed():
    class Closing(Follower):
        def on_add(self, pool, added):
            state = pool.state.at[added.steps.env, added.steps.slot].set(True)
            return state.at[added.closed.env, added.closed.slot].set(False)

    state = filled(rp.Buffer(5, sampler=Closing(), skip_oldest=3), *[column([1])] * 4)
    assert state.sampler_state.tolist() == [[False, False, False, True, False]]


@pytest.mark.thorough
def test_prioritized_needs_nothing_but_the_interface(tmp_path):
    def facts(sampler, folder):
        buffer = rp.Buffer(64, 2, view=rp.Sequences(2), sampler=sampler, skip_oldest=1)
        buffer = buffer.shard(mesh(2), "envs")
        state = filled(buffer, x := np.arange(80.0).reshape(40, 2), priority=x)
        batch = buffer.sample(state, KEY, 8)
        rp.save(folder, buffer, buffer.update_priorities(state, batch.index, batch.weight))
        state = rp.load(folder, buffer)[1]
        summary = buffer.describe(state)
        found = buffer.sample(state, KEY, 8), buffer.priorities(state, batch.index)
        return jax.device_get((found, buffer.stats(state), summary.priorities, summary.memory))

    inner = rp.Prioritized(normalize="buffer")
    pair = facts(Wrapped(inner), tmp_path / "a"), facts(inner, tmp_path / "b")
    jax.tree.map(np.testing.assert_array_equal, *pair)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("steps", "devices"), [(6, 4), (9, 1), pytest.param(4, 2, marks=pytest.mark.slow)]
)
def test_it_is_saved_on_two_devices_and_loads_on_others(tmp_path, steps, devices):
    buffer = rp.Buffer(4 * 6, 4, sampler=Counting()).shard(mesh(2), "envs")
    state = filled(buffer, *np.zeros((2, 4, 4)), mask=np.arange(4)[:, None] <= np.arange(4))
    index = rp.Index(np.array([0, 3, 3, 3, 3, 2, 9]), np.array([1, 7, 7, 5, 0, 4, 0]))
    state = buffer.update_priorities(state, index, [1, 1, 1, 1, 1, np.nan, 1])
    expected = [1.02, 2.08, 2.08, 1.08, 0, 0.06, 0]
    np.testing.assert_allclose(buffer.priorities(state, index), expected)
    rp.save(tmp_path, buffer, state, background=True)

    other = rp.Buffer(4 * steps, 4, sampler=Counting()).shard(mesh(devices), "envs")
    state = rp.load(tmp_path, other, drop_oldest=steps < 6)[1]
    np.testing.assert_allclose(other.priorities(state, index), expected)
    assert other.describe(state).faults == {"bad_priorities": 1}
    state = other.add(other.clear(state), np.zeros(4))
    np.testing.assert_allclose(other.priorities(state, other.newest(state)), 0.01)


def test_another_samplers_saved_state_is_refused_or_reset(tmp_path):
    buffer = rp.Buffer(4, sampler=Counting())
    rp.save(tmp_path, buffer, filled(buffer, column([1, 2])))
    twin = type("Twin", (rp.Uniform,), {"init_state": Counting.init_state})
    for sampler in (twin(), rp.Prioritized()):
        with pytest.raises(ValueError, match=r"state is that of a .*Counting"):
            rp.load(tmp_path, other := rp.Buffer(4, sampler=sampler))
    state = rp.load(tmp_path, other, sampler_state="reset")[1]
    np.testing.assert_allclose(other.priorities(state, at(0, 1)), 1, rtol=1e-5)


def test_its_state_is_a_carry_in_the_users_shard_map_and_stays_in_place():
    buffer = rp.Buffer(5000, sampler=Counting())

    def own(x):
        def turn(state, key):
            state = buffer.add(state, x)
            index = buffer.sample(state, key, 4).index
            return buffer.update_priorities(state, index, 1.0), None

        state = jax.lax.scan(turn, buffer.clear(buffer.init(x[0])), jax.random.split(KEY, 3))[0]
        return buffer.priorities(state, at(0, 1, 2)).sum()[None]

    spec = jax.sharding.PartitionSpec("envs")
    two = jax.sharding.Mesh(jax.devices("cpu")[:2], "envs")
    run = jax.jit(jax.shard_map(own, mesh=two, in_specs=spec, out_specs=spec))
    np.testing.assert_allclose(run(jnp.zeros(2)), 12.09, rtol=1e-6)
    rp.assert_in_place(run, jnp.zeros(2))


def _index(rows):
    return rp.Index(jnp.zeros(rows, jnp.int32), jnp.zeros(rows, jnp.int32))


@pytest.mark.parametrize(
    ("hook", "returned", "message"),
    [
        ("init_state", lambda n, steps: jnp.zeros((steps, n)), "envs along their first axis"),
        ("init_state", lambda n, steps: 0, "returned 0 for 2 envs"),
        ("init_state", lambda n, steps: jax.random.split(KEY, n), "arrays of numbers"),
        ("on_add", lambda pool, added: None, r"returned None.*as float32\[1\], int32\[1, 4\]"),
        ("on_update", lambda pool, *_: jax.tree.map(jnp.ravel, pool.state), r"int32\[4\], but"),
        ("on_clear", lambda pool: jax.tree.map(jnp.float32, pool.state), r"float32\[1, 4\], but"),
        ("draw", lambda *_: _index(3), "must return rp.custom.Draw"),
        ("draw", lambda *_: rp.custom.Draw(_index(2), jnp.ones(3)), r"index.env as int32\[2\]"),
        ("draw", lambda *_: rp.custom.Draw(_index(3), 1.0), r"probability as 1.0.*shape \(3,\)"),
        ("importance_weights", lambda *_: jnp.ones((3, 1)), r"weights as float32\[3, 1\]"),
        ("read_priorities", lambda *_: jnp.ones(()), r"priorities as float32\[\]"),
    ],
)
def test_a_hook_that_returns_the_wrong_thing_is_named(hook, returned, message):
    buffer = rp.Buffer(4, sampler=type("Mine", (Counting,), {hook: staticmethod(returned)})())
    with pytest.raises(ValueError, match=rf"Mine\.{hook} (?=returned).*{message}"):
        state = filled(buffer, column([1]))
        index = buffer.sample(state, KEY, 3).index
        buffer.priorities(state, index)
        buffer.clear(buffer.update_priorities(state, index, 1.0))


def test_a_call_may_use_any_sampler_whose_state_is_there():
    buffer = rp.Buffer(4, sampler=rp.Prioritized(1.0, 1.0, 0.0))
    state = filled(buffer, column([1, 3]), priority=column([1, 3]))
    batch = buffer.sample(state, KEY, 8, sampler=rp.Prioritized(1.0, 1.0, 0.0, normalize=None))
    np.testing.assert_allclose(batch.weight, 2 / batch.data)
    distinct = buffer.sample(state, KEY, 2, sampler=rp.Uniform(), replace=False)
    assert sorted(distinct.data.tolist()) == [1, 3]
    for other in (Counting(), rp.Prioritized(0.5), rp.Prioritized(1, 1, 0, normalize="buffer")):
        with pytest.raises(ValueError, match="needs a state of its own"):
            buffer.sample(state, KEY, 8, sampler=other)


def test_states_of_buffers_that_differ_only_in_how_they_draw_are_one_kind_of_pytree():
    def structure(**settings):
        return jax.tree.structure(jax.eval_shape(lambda: rp.Buffer(4, **settings).init(0)))

    assert structure(sampler=rp.Prioritized(beta=1)) == structure(sampler=rp.Prioritized())
    assert structure(view=rp.Sequences(2), skip_oldest=1) == structure()
    assert structure(sampler=rp.Prioritized(alpha=1)) != structure(sampler=rp.Prioritized())


@dataclasses.dataclass(frozen=True)
class ByReward(rp.Uniform):
    """Keeps a field, and counts what `write` reports."""

    def init_state(self, num_envs, capacity):
        return jnp.zeros((num_envs, capacity))

    def on_add(self, pool, added):
        return pool.state.at[added.steps.env, added.steps.slot].set(added.record.reward)

    def on_write(self, pool, steps, record):
        cleared = pool.state.at[steps.env, steps.slot].set(0)
        return cleared.at[steps.env, steps.slot].add(record.reward + 100 * record.action)

    def read_priorities(self, pool, steps):
        return pool.state[steps.env, steps.slot]


def test_on_write_sees_each_changed_step_once_with_its_whole_new_record():
    buffer = rp.Buffer(4, sampler=ByReward())
    state = filled(buffer, episode(range(7), reward=range(6)))  # Step k has the action k + 1.
    rewards, mask = np.array([9.0, 8, 7, 6, 1]), np.arange(5) < 4
    state = buffer.write(state, at(3, 0, 3, 4, 5), {"reward": rewards}, mask=mask)
    assert buffer.priorities(state, at(2, 3, 4, 5)).tolist() == [2, 407, 506, 5]
    assert buffer.read(state, at(2, 3, 4, 5)).data.reward.tolist() == [2, 7, 6, 5]


@pytest.mark.thorough
def test_on_write_copies_nothing():
    buffer = rp.Buffer(200_000, sampler=ByReward())
    state = filled(buffer, episode(range(7)))

    def rewrite(state, index):
        state = buffer.write(state, index, {"reward": jnp.ones(3)})
        return buffer.extend(state, episode(range(3)))

    rp.assert_in_place(jax.jit(rewrite, donate_argnums=0), state, at(1, 2, 3))
