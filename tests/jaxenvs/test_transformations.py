"""A rollout under each of JAX's transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxreplay as rp
from tests.helpers import KEY
from tests.jaxenvs import walk
from tests.jaxenvs.walk import WALK, assert_close

pytestmark = pytest.mark.usefixtures("quick_compiles")


def recurrent(weight, carry, obs, key):
    return *walk.policy(weight, obs, key), carry + 1


def make(num_envs, reset_pool=None):
    critic = lambda weight, obs: weight * obs[:, 1]  # noqa: E731
    return rp.Rollout(
        WALK, recurrent, num_envs, critic=critic, carry=np.zeros(1), reset_pool=reset_pool
    )


def in_a_scan(rollout, key, **options):
    def once(state, _):
        state, steps = rollout.collect(state, 1.0, 1)
        return state, jax.tree.map(lambda x: x[0], steps)

    return jax.lax.scan(once, rollout.init(key, **options), length=8)[1]


@pytest.fixture(scope="module")
def alone():
    rollout = make(2)
    return lambda key: rollout.collect(rollout.init(key), 1.0, 8)[1]


def stacked(trees):
    return jax.tree.map(lambda *x: np.stack(x), *trees)


@pytest.mark.thorough
def test_jit_and_scan_change_nothing(alone):
    assert_close(jax.jit(functools.partial(in_a_scan, make(2)))(KEY), alone(KEY))
    assert_close(alone(jax.random.PRNGKey(0)), alone(KEY))


@pytest.mark.thorough
@pytest.mark.parametrize("mapped", [jax.vmap, jax.pmap])
def test_each_mapped_key_is_a_run_of_its_own(mapped, alone):
    keys = jax.random.split(KEY, 4)
    assert_close(mapped(functools.partial(in_a_scan, make(2)))(keys), stacked(map(alone, keys)))


def test_axis_name_gives_each_device_other_envs_in_a_shard_map(alone):
    mesh = jax.make_mesh((4,), ("x",), axis_types=(AxisType.Auto,))
    run = functools.partial(in_a_scan, make(2), axis_name="x")
    steps = jax.jit(jax.shard_map(run, mesh=mesh, in_specs=P(), out_specs=P(None, "x")))(KEY)
    each = [alone(jax.random.fold_in(KEY, device)) for device in range(4)]
    assert_close(steps, jax.tree.map(lambda *x: np.concatenate(x, 1), *each))


@pytest.mark.thorough
@pytest.mark.parametrize("reset_pool", [None, 3])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_state_that_is_sharded_by_envs_stays_so(axis_type, reset_pool):
    mesh, rollout = jax.make_mesh((4,), ("x",), axis_types=(axis_type,)), make(8, reset_pool)
    by_env, state = NamedSharding(mesh, P("x")), rollout.init(KEY)
    result = rollout.collect(jax.device_put(state, by_env), 1.0, 8, episodes=True)
    assert_close(result, rollout.collect(state, 1.0, 8, episodes=True))
    assert result[0].obs.sharding.is_equivalent_to(by_env, 2)
    assert result[1].obs.sharding.is_equivalent_to(NamedSharding(mesh, P(None, "x")), 3)


@pytest.mark.thorough
def test_the_envs_own_parameters_may_be_traced():
    def lengths(limit):
        def step(time, action, key):
            return time + 1, time + 1, 0.0, False, time + 1 == limit

        rollout = rp.Rollout(rp.JaxEnv(lambda key: (0, 0), step), lambda *x: (x[1] * limit, None))
        rollout.example(None)
        return rollout.collect(rollout.init(KEY), None, 4, episodes=True)[2].length[:, 0]

    with jax.checking_leaks():
        found = jax.jit(jax.vmap(lengths))(jnp.array([2, 3]))
    assert found.tolist() == [
        [0, 2, 0, 2],
        [0, 0, 3, 0],
    ]


def test_gradients_pass_through_the_env():
    def total(gain):
        env = rp.JaxEnv(lambda key: (1.0, 1.0), lambda x, a, key: (a, a, a, False, False))
        rollout = rp.Rollout(env, lambda gain, obs, key: (gain * obs, None))
        return rollout.collect(rollout.init(KEY), gain, 3)[1].reward.sum()

    assert jax.grad(total)(2.0) == 1 + 2 * 2 + 3 * 4


@pytest.mark.thorough
def test_later_calls_trace_nothing():
    traces = []

    def policy(*args):
        traces.append(None)
        return walk.policy(*args)

    rollout, counts = rp.Rollout(WALK, policy, 2), []
    state = rollout.init(KEY)
    for weight in (1.0, 2.0, 3.0):
        state, _ = rollout.collect(state, weight, 2)
        state, _ = rollout.collect(state, weight, 2, policy=rp.random_policy(WALK.action_space))
        counts.append(len(traces))
    assert counts[0] == counts[-1]


@pytest.mark.thorough
def test_strict_promotion_and_the_key_reuse_checker():
    env = rp.JaxEnv(
        lambda key: (jax.random.normal(key),) * 2,
        lambda x, a, key: (x, x + a, jax.random.normal(key), x > 0, False),
    )
    for pool in (None, 2):
        rollout = rp.Rollout(
            env, lambda _, obs, key: (jax.random.normal(key, obs.shape), None), 2, reset_pool=pool
        )
        with (
            jax.numpy_dtype_promotion("strict"),
            jax.numpy_rank_promotion("raise"),
            jax.debug_key_reuse(True),
        ):
            state, _ = rollout.collect(rollout.init(jax.random.key(1)), None, 2)
            assert rollout.collect(state, None, 2, episodes=True)[2].ended.shape == (2, 2)


@pytest.mark.thorough
def test_collecting_and_extending_copy_no_storage():
    rollout, buffer = make(4), rp.Buffer(2**16, 4, view=rp.NStep(3))

    def loop(state, envs):
        def once(both, _):
            envs, steps = rollout.collect(both[1], 1.0, 4)
            return (buffer.extend(both[0], steps), envs), None

        return jax.lax.scan(once, (state, envs), length=3)[0]

    state = buffer.init(rollout.example(1.0))
    rp.assert_in_place(jax.jit(loop, donate_argnums=(0, 1)), state, rollout.init(KEY))
