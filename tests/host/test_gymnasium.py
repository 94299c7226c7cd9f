"""Gymnasium envs of each kind give the steps that a plain loop would."""

import functools

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from jaxreplay.host.collector import Collector
from tests.host.envs import (
    MODES,
    Counter,
    assert_replays,
    coin,
    counters,
    first_action,
    joined,
    of_env,
)

cartpole = functools.partial(gym.make, "CartPole-v1", max_episode_steps=16)


def assert_cartpoles_replay(envs):
    with Collector(envs, coin, seed=7) as collector:
        steps = joined(*(collector.collect(None, 30) for _ in range(3)))
    assert steps.terminated.any()
    assert (steps.truncated & ~steps.terminated).any()
    for env in range(collector.num_envs):
        assert_replays(of_env(steps, env), cartpole(), seed=7 + env)


@pytest.mark.parametrize("mode", MODES)
def test_each_autoreset_mode_equals_a_lone_env(mode):
    assert_cartpoles_replay(SyncVectorEnv([cartpole] * 2, autoreset_mode=mode))


def test_worker_processes_equal_a_lone_env():
    envs = AsyncVectorEnv([cartpole] * 2, context="spawn")
    assert_cartpoles_replay(envs)
    assert not any(process.is_alive() for process in envs.processes)


def test_single_envs_and_lists_of_them_equal_a_lone_env():
    assert_cartpoles_replay(cartpole())
    assert_cartpoles_replay([cartpole(), cartpole()])


def test_a_native_vector_env_equals_a_plain_loop():
    make = functools.partial(gym.make_vec, "CartPole-v1", 2, "vector_entry_point")
    steps = jax.device_get(Collector(make(), coin, seed=7).collect(None, 30))
    envs, ended = make(), np.zeros(2, bool)
    obs, _ = envs.reset(seed=7)
    for t in range(30):
        np.testing.assert_array_equal(steps.obs[t], obs)
        np.testing.assert_array_equal(steps.valid[t], ~ended)
        obs, _, ended, _, _ = envs.step(steps.action[t])
        np.testing.assert_array_equal(steps.next_obs[t], obs)
    assert not steps.valid.all()


def test_steps_that_only_reset_are_not_valid():
    steps = Collector(counters(), first_action).collect(None, 6)
    assert steps.valid.T.tolist() == [[1, 1, 0, 1, 1, 0], [1, 1, 1, 0, 1, 1]]
    assert steps.first.T.tolist() == [[1, 0, 0, 1, 0, 0], [1, 0, 0, 0, 1, 0]]


@pytest.mark.parametrize("kind", [*MODES, "list"])
def test_an_env_that_reuses_its_array_loses_no_observation(kind):
    steps = Collector(counters(kind), first_action).collect(None, 6)
    assert_replays(of_env(steps, 0), Counter(0, 2))
    assert_replays(of_env(steps, 1), Counter(1, 3))


def test_final_observations_that_could_be_overwritten_beneath_a_wrapper_are_refused():
    envs = gym.vector.VectorWrapper(counters(AutoresetMode.SAME_STEP))
    with pytest.raises(ValueError, match=r"reuses its array.*vector wrapper.*'NextStep'"):
        Collector(envs, first_action)


def test_the_mode_is_read_from_the_env_before_its_shared_metadata():
    envs = counters(AutoresetMode.SAME_STEP)
    envs.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
    assert Collector(envs, first_action).collect(None, 6).valid.all()


def test_a_partial_reset_does_not_change_the_other_envs_observations():
    rng = np.random.default_rng(0)
    envs = gym.wrappers.vector.TransformObservation(
        counters(AutoresetMode.DISABLED), lambda obs: obs + rng.random(obs.shape, np.float32)
    )
    steps = jax.device_get(Collector(envs, first_action).collect(None, 6))
    same = (steps.obs[1:] == steps.next_obs[:-1]).all(-1)
    np.testing.assert_array_equal(same, ~steps.first[1:])


class Echo(gym.Env):
    """Has every kind of space, and shows its last action in one dict that it keeps changing."""

    action_space = spaces.Dict(
        push=spaces.Box(-1, 1, (2,), np.float64),
        keys=spaces.Tuple([spaces.Discrete(3, start=1), spaces.MultiBinary(3)]),
        dials=spaces.MultiDiscrete([3, 4]),
    )
    observation_space = action_space

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        self.obs = getattr(self, "obs", {})
        self.obs.update(push=np.zeros(2), keys=(1, np.zeros(3, np.int8)), dials=np.zeros(2, int))
        return self.obs, {}

    def step(self, action):
        self.steps += 1
        self.obs.update(action)
        return self.obs, 1.0, False, self.steps == 2, {}


def every_space(params, obs, key):
    u = jax.random.uniform(key, (2, 3))
    keys = [1 + (3 * u[:, 0]).astype(int), u > 0.5]
    return {"push": u[:, :2], "keys": keys, "dials": (3 * u[:, 1:]).astype(int)}, None


class Strict(gym.Wrapper):
    def step(self, action):
        assert self.action_space.contains(action)
        assert action["push"].flags.writeable
        return super().step(action)


@pytest.mark.parametrize("vector", [True, False])
def test_nested_spaces_of_every_kind(vector):
    envs = [Strict(Echo()), Strict(Echo())]
    if vector:
        envs = SyncVectorEnv([lambda env=env: env for env in envs])
    steps = Collector(envs, every_space, seed=0).collect(None, 6)
    assert_replays(of_env(steps, 1), Echo())
    assert steps.obs["push"].dtype == jnp.float32
    assert steps.obs["keys"][1].dtype == jnp.int8


class Screen(gym.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, shape):
        self.observation_space = spaces.Dict(
            image=spaces.Box(0, 255, shape, np.uint8), speed=spaces.Discrete(9)
        )
        self.image = np.arange(np.prod(shape), dtype=np.uint8).reshape(shape)

    def reset(self, *, seed=None, options=None):
        return {"image": self.image, "speed": 0}, {}

    def step(self, action):
        return {"image": self.image + 1, "speed": 1}, 0.0, False, True, {}


@pytest.mark.parametrize(
    ("shape", "channels", "axes"),
    [
        ((5, 6, 3), "first", (2, 0, 1)),
        ((3, 5, 6), "first", (0, 1, 2)),
        ((3, 5, 6), "last", (1, 2, 0)),
    ],
)
def test_channels_move_on_request_in_final_observations_too(shape, channels, axes):
    envs = SyncVectorEnv([lambda: Screen(shape)], autoreset_mode=AutoresetMode.SAME_STEP)
    steps = Collector(envs, first_action, channels=channels).collect(None, 1)
    expected = Screen(shape).image.transpose(axes)
    np.testing.assert_array_equal(steps.obs["image"][0, 0], expected)
    np.testing.assert_array_equal(steps.next_obs["image"][0, 0], expected + 1)


@pytest.mark.parametrize(
    ("env", "channels", "message"),
    [
        (Screen((4, 4, 4)), "first", "either end"),
        (Counter(), "last", "needs an image"),
        (Counter(), "NCHW", "'first', 'last'"),
    ],
)
def test_channels_that_cannot_be_served_are_refused(env, channels, message):
    with pytest.raises(ValueError, match=message):
        Collector(env, first_action, channels=channels)
