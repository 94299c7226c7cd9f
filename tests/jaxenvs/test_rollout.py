"""What a rollout's steps hold."""

import chex
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxreplay as rp
from tests.helpers import KEY
from tests.jaxenvs import walk
from tests.jaxenvs.walk import WALK, assert_close, assert_equals_plain_loop, showing_keys

pytestmark = pytest.mark.usefixtures("quick_compiles")

COUNTER = rp.JaxEnv(
    lambda key: (0, 0.0), lambda time, action, key: (time + 1, time + 1.0, 2, False, time == 2)
)


def run(rollout, params, num_steps, **options):
    return rollout.collect(rollout.init(KEY), params, num_steps, **options)


def with_keys(num_steps, **options):
    rollout = rp.Rollout(showing_keys(WALK), rp.random_policy(WALK.action_space), 4, **options)
    return rollout, *run(rollout, None, num_steps)


def rows(keys):
    return [tuple(key) for key in np.asarray(keys).reshape(-1, 2)]


@pytest.mark.thorough
@pytest.mark.parametrize("reset_pool", [None, 3])
def test_steps_are_those_of_a_plain_loop(reset_pool):
    _, _, steps = with_keys(20, reset_pool=reset_pool)
    assert steps.terminated.any() and (steps.truncated & ~steps.terminated).any()
    assert_equals_plain_loop(steps, jax.jit(walk.reset), jax.jit(walk.step))


def test_no_key_serves_twice():
    def policy(params, obs, key):
        return jnp.zeros(4, int), jnp.tile(jax.random.key_data(key), (4, 1))

    rollout, keys = rp.Rollout(showing_keys(WALK), policy, 4), []
    state = rollout.init(KEY)
    for _ in range(2):
        state, steps = rollout.collect(state, None, 9)
        keys += rows(steps.obs[1][steps.first]) + rows(steps.next_obs[1]) + rows(steps.extras[:, 0])
    assert len(set(keys)) == len(keys) > 2 * 9 * 5 + 4


def test_a_pool_is_dealt_in_turn_and_drawn_anew_for_each_call():
    rollout, state, steps = with_keys(20, reset_pool=7)
    starts = rows(steps.obs[1][1:][steps.first[1:]])
    assert len(starts) > 14 and len(set(starts[:7])) == 7 and starts[7:] == starts[:-7]
    _, steps = rollout.collect(state, None, 20)
    assert not set(starts) & set(rows(steps.obs[1][1:][steps.first[1:]]))


def test_a_pool_computes_only_its_own_resets():
    drawn = []

    def reset(key):
        jax.debug.callback(drawn.append, jax.random.key_data(key))
        return walk.reset(key)

    run(rp.Rollout(rp.JaxEnv(reset, walk.step), walk.policy, 4, reset_pool=2), 1.0, 10)
    jax.effects_barrier()
    assert len(drawn) == 4 + 2


@pytest.mark.thorough
@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_copies_of_a_pooled_start_draw_their_own_noise(make_key):
    def step(state, action, key):
        own, use = jax.random.split(state[0])
        return (own, state[1] + 1), jax.random.normal(use), 0, False, state[1] == 1

    env = rp.JaxEnv(lambda key: ((key, 0), jax.random.normal(key)), step)
    rollout = rp.Rollout(env, still, 4, reset_pool=1)
    _, steps = rollout.collect(rollout.init(make_key(0)), None, 6)
    assert len(np.unique(steps.obs[2::2])) == 1 and len(np.unique(steps.next_obs)) == 6 * 4


def test_raw_keys_stay_raw():
    env = rp.JaxEnv(lambda key: (key, key[0]), lambda _, action, key: (key, key[0], 0, True, False))
    rollout = rp.Rollout(env, lambda params, obs, key: (obs + key[0], None), 2)
    state, steps = rollout.collect(rollout.init(jax.random.PRNGKey(0)), None, 3)
    assert np.asarray(state.env_state).shape == (2, 2) and len(np.unique(steps.obs)) == 6
    assert rollout.example(None).obs.dtype == np.uint32


@pytest.mark.parametrize("reset_pool", [None, 1])
def test_a_python_int_from_reset_takes_the_dtype_that_step_gives_it(reset_pool):
    def step(state, action, key):
        total, before, time = state
        return (total + 0.5, total, time + 1), before, 0, False, time == 2

    env = rp.JaxEnv(lambda key: ((0, 0, 0), 0), step, gymnasium.spaces.Discrete(2))
    state, steps = run(rp.Rollout(env, still, reset_pool=reset_pool), None, 6)
    assert steps.next_obs[:, 0].tolist() == [0, 0, 0.5] * 2
    assert [x.dtype for x in state.env_state] == ["float32", "float32", "int32"]


def test_reset_from_begins_each_later_episode_from_the_final_state():
    def step(state, action, key):
        level, time = state
        return (level, time + 1), time + 1, level, False, time == 1

    env = rp.JaxEnv(lambda key: ((0, 0), 0), step, reset_from=lambda x, key: ((sum(x), 0), -1))
    _, steps = run(rp.Rollout(env, still), None, 6)
    assert steps.reward[:, 0].tolist() == [0, 0, 2, 2, 4, 4]
    assert steps.obs[:, 0].tolist() == [0, 1, -1, 1, -1, 1]


def test_a_sixth_result_reaches_the_buffer():
    def step(time, action, key):
        alive = jnp.array([True, time < 1])
        more = {"env_discount": jnp.array([1, 0]), "active": alive, "extras": {"time": time}}
        return time + 1, time + 1, alive * 1.0, False, time == 2, more

    rollout = rp.Rollout(rp.JaxEnv(lambda key: (0, 0), step), still, critic=lambda _, obs: obs)
    buffer, (_, steps) = rp.Buffer(8, view=rp.NStep(2, gamma=0.5)), run(rollout, None, 3)
    state = buffer.extend(buffer.init(rollout.example(None)), steps)
    data = buffer.read(state, rp.Index(0, np.arange(2))).data
    assert data.discount.tolist() == [[0.25, 0]] * 2 and data.reward[0].tolist() == [1.5, 1]
    assert data.active.tolist() == [[True, True], [True, False]]
    assert data.extras["time"].tolist() == data.extras["value"].tolist() == [0, 1]


def test_with_state_shows_the_state_and_does_not_store_it():
    env = rp.JaxEnv(
        lambda key: (5, {"x": 0}), lambda n, *_: (n + 1, {"x": 1}, 0, n == 6, 0), with_state=True
    )
    seen = lambda params, obs: obs["state"]  # noqa: E731
    _, steps = run(rp.Rollout(env, lambda *x: (seen(*x[:2]), None), critic=seen), None, 3)
    assert steps.action[:, 0].tolist() == [5, 6, 5] and steps.obs.keys() == {"x"}
    assert steps.extras["next_value"][:, 0].tolist() == [6, 7, 6]


@pytest.mark.thorough
@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "unsafe_rbg"])
def test_how_steps_are_cut_into_calls_changes_nothing(impl):
    rollout = rp.Rollout(WALK, walk.policy, 3)
    first = rollout.init(jax.random.key(0, impl=impl))
    state, *early = rollout.collect(first, 1.0, 7, episodes=True)
    state, *late = rollout.collect(state, 1.0, 7, episodes=True)
    joined = jax.tree.map(lambda *parts: np.concatenate(parts), early, late)
    assert_close((state, *joined), rollout.collect(first, 1.0, 14, episodes=True))


def test_episode_returns_and_lengths():
    steps, ends = jax.device_get(run(rp.Rollout(WALK, walk.policy, 3), 1.0, 20, episodes=True)[1:])
    for env in range(3):
        rewards = []
        for t in range(20):
            rewards.append(steps.reward[t, env])
            ended = steps.terminated[t, env] or steps.truncated[t, env]
            expected = ended, pytest.approx(ended * sum(rewards), abs=1e-5), ended * len(rewards)
            assert tuple(x[t, env] for x in ends) == expected
            rewards = [] if ended else rewards


def test_a_reward_for_each_player():
    def step(time, action, key):
        return time + 1, time + 1, jnp.array([1, -2]), time == 1, False

    space = gymnasium.spaces.Discrete(2)
    rollout = rp.Rollout(rp.JaxEnv(lambda key: (0, 0), step), rp.random_policy(space))
    assert run(rollout, None, 2)[1].reward.tolist() == [[[1.0, -2.0]]] * 2
    with pytest.raises(ValueError, match="give the JaxEnv its action_space"):
        run(rollout, None, 2, episodes=True)
    rollout = rp.Rollout(rp.JaxEnv(lambda key: (0, 0), step, space), rollout.policy)
    assert run(rollout, None, 2, episodes=True)[2].return_.tolist() == [[[0, 0]], [[2, -4]]]


class HostCounter(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 9, ()), gymnasium.spaces.Discrete(99)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.float32(0), {}

    def step(self, action):
        self.time += 1
        return np.float32(self.time), 2, False, self.time == 3, {}


def recurrent(params, carry, obs, key):
    return carry.astype(jnp.int32), {"seen": obs * params}, carry + obs + 1


def recurrent_critic(params, carry, obs):
    return 10 * carry["sum"] + obs, {"sum": carry["sum"] + obs + params}


def still(params, obs, key):
    return jnp.ones(len(obs), jnp.int8), None


@pytest.mark.thorough
@pytest.mark.parametrize(
    "critic",
    [
        {"critic": lambda params, obs: params * obs},
        {"critic": recurrent_critic, "critic_carry": {"sum": np.ones(1)}},
    ],
    ids=["critic", "recurrent critic"],
)
def test_it_gives_what_the_collector_gives(critic):
    options = {"carry": np.array([1.0, 5.0]), **critic}
    rollout = rp.Rollout(COUNTER, recurrent, 2, **options)
    state = rollout.init(KEY)
    with rp.Collector([HostCounter(), HostCounter()], recurrent, **options) as collector:
        chex.assert_trees_all_equal(rollout.example(3.0), collector.example(3.0), strict=True)
        for other in (None, still, None):
            state, steps = rollout.collect(state, 3.0, 4, policy=other)
            chex.assert_trees_all_equal(steps, collector.collect(3.0, 4, policy=other), strict=True)


def test_a_time_limit_bootstraps_in_the_buffer_and_in_gae():
    rollout = rp.Rollout(COUNTER, still, critic=lambda params, obs: 10 * obs)
    buffer, (_, steps) = rp.Buffer(16, view=rp.NStep(2, gamma=0.5)), run(rollout, None, 6)
    state = buffer.extend(buffer.init(rollout.example(None)), steps)
    data = buffer.read(state, rp.Index(0, np.arange(4))).data
    assert data.next_obs.tolist() == [2, 3, 3, 2]
    assert data.discount.tolist() == [0.25, 0.25, 0.5, 0.25]
    _, targets = rp.gae(steps, **steps.extras, gamma=0.5, lam=1.0)
    assert targets[:, 0].tolist() == [7.25, 10.5, 17] * 2


def test_an_nnx_module_draws_anew_at_each_step():
    class Net(nnx.Module):
        def __init__(self):
            self.rngs = nnx.Rngs(0)

        def act(self, obs, key):
            return jax.random.uniform(self.rngs(), obs.shape), None

    _, steps = run(rp.Rollout(COUNTER, Net.act), Net(), 8)
    assert len(np.unique(steps.action)) == 8


def test_a_new_rollout_sees_a_changed_attribute():
    class Agent:
        move = 0

        def act(self, params, obs, key):
            return jnp.full(len(obs), self.move), None

    agent = Agent()
    for agent.move in (0, 1):
        assert run(rp.Rollout(COUNTER, agent.act), None, 1)[1].action.item() == agent.move
    rollout = rp.Rollout(COUNTER, agent.act)
    rollout.example(None)
    agent.move = 2
    assert run(rollout, None, 1)[1].action.item() == 2


def test_an_env_that_changes_its_state_in_place():
    def step(state, action, key):
        state["time"] += 1
        return state, state["time"], 0, False, False

    _, steps = run(rp.Rollout(rp.JaxEnv(lambda key: ({"time": 0}, 0), step), still), None, 3)
    assert steps.next_obs[:, 0].tolist() == [1, 2, 3]
