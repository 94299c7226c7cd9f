"""Mistakes are named, and errors leave no torn step."""

import functools

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from jaxreplay.host.collector import Collector
from jaxreplay.host.evaluation import evaluate
from tests.host.envs import (
    MODES,
    Counter,
    assert_untorn,
    counters,
    counting,
    first_action,
    joined,
    weigh,
)

GOOD = np.zeros(2, np.int32)


@pytest.mark.parametrize(
    ("result", "settings", "message"),
    [
        (GOOD, {}, r"array of shape \(2,\), but must return \(action, extras\)"),
        ((GOOD, None, None), {}, r"a tuple of 3, but must return \(action, extras\)"),
        ((GOOD[:, None], None), {}, r"action is an array of shape \(2, 1\).* take \(2,\)"),
        (({"a": GOOD}, None), {}, "action is a dict"),
        ((np.float32(GOOD + 0.5), None), {}, "action has dtype float32, but the envs take int64"),
        ((GOOD, {"epsilon": 0.1}), {}, r"extras\['epsilon'\] has shape \(\).* 2 envs"),
        ((GOOD, GOOD), {"critic": weigh}, "must be a dict or None"),
        ((GOOD, {"value": GOOD}), {"critic": weigh}, r"extras\['value'\] would be filled twice"),
        ((GOOD, None), {"critic": lambda p, obs: obs.sum()}, r"critic's value has shape \(\)"),
        ((GOOD, None), {"carry": GOOD}, r"must return \(action, extras, carry\)"),
        ((GOOD, None, np.float32(GOOD + 0.5)), {"carry": GOOD}, r"carry was .* float32\[2\]"),
        ((GOOD, None, (GOOD,)), {"carry": GOOD}, "Return the same structure"),
    ],
)
@pytest.mark.parametrize("how", ["as it is", "jax.jit", "jit=True"])
def test_a_wrong_policy_is_named_before_any_env_steps(result, settings, message, how):
    envs = counters("list")
    policy = jax.jit(lambda *args: result) if how == "jax.jit" else lambda *args: result
    collector = Collector(envs, policy, jit=how == "jit=True", **settings)
    for call in collector.example, functools.partial(collector.collect, num_steps=1):
        with pytest.raises((TypeError, ValueError), match=message):
            call(None)
    assert envs[0].calls == 0


def test_a_key_in_the_extras_is_refused():
    collector = Collector(counters(), lambda p, obs, key: (GOOD, jax.random.split(key)))
    with pytest.raises(TypeError, match="key_data"):
        collector.collect(None, 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"envs": "CartPole-v1"}, "make_vec"),
        ({"envs": []}, "at least one"),
        ({"envs": [Counter()] * 2}, "same env"),
        ({"envs": [counters()]}, "single envs"),
        ({"envs": [Counter(), gym.make("CartPole-v1")]}, "env 1 has obs_specs"),
        ({"policy": None}, "must be a function"),
        ({"seed": -1}, "seed must be at least 0"),
        ({"carry": {"h": np.zeros(8)}}, r"carry\['h'\] has shape \(8,\).* 2 envs"),
        ({"critic_carry": GOOD}, "no critic"),
        ({"device": "cpu"}, "jax.Device"),
        ({"info_keys": {"name": "pole"}}, "only numbers"),
    ],
)
def test_a_wrong_setting_is_refused_when_built(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Collector(**{"envs": counters(), "policy": first_action} | settings)


@pytest.mark.parametrize("count", [0, -1, 2.5, None])
def test_a_wrong_count_is_refused(count):
    with pytest.raises((TypeError, ValueError), match="num_steps"):
        Collector(counters(), first_action).collect(None, count)
    with pytest.raises((TypeError, ValueError), match="num_episodes"):
        evaluate(counters(), first_action, None, count)


@pytest.mark.parametrize("space", [spaces.Text(5), spaces.Sequence(spaces.Discrete(2))])
def test_an_unsupported_space_is_refused_when_built(space):
    env = Counter()
    env.observation_space = spaces.Dict(note=space)
    for envs in env, SyncVectorEnv([lambda: env]):
        with pytest.raises(TypeError, match=r"obs\['note'\] is .*only Box"):
            Collector(envs, first_action)


class Liar(gym.Env):
    observation_space = spaces.Dict(x=spaces.Box(0, 1, (3,)), n=spaces.Discrete(2**50))
    action_space = spaces.Discrete(2)

    def __init__(self, change, reward=0.0):
        self.change, self.reward = change, reward

    def reset(self, *, seed=None, options=None):
        return {"x": np.zeros(3), "n": 0}, {}

    def step(self, action):
        return self.reset()[0] | self.change, self.reward, False, False, {}


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Liar({"x": np.zeros(1)}), r"obs\['x'\] has shape \(1,\), but \(3,\)"),
        (Liar({"n": 0.5}), r"obs\['n'\] holds 0.5"),
        (Liar({"n": 2**40}), r"obs\['n'\] holds 1099511627776, which does not fit int32"),
        (Liar({"n": None}), r"obs\['n'\] has dtype object"),
        (Liar({"y": 0}), r"keys \['x', 'n', 'y'\], but its space"),
        (Liar({}, reward=np.zeros(2)), r"reward has shape \(2,\)"),
    ],
)
def test_an_answer_that_does_not_match_the_spaces_is_named(env, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Collector(env, first_action).collect(None, 1)


@pytest.mark.parametrize("error", [RuntimeError("the env broke"), KeyboardInterrupt()])
@pytest.mark.parametrize("kind", [*MODES, "list"])
def test_an_error_in_an_env_comes_through_and_tears_nothing(kind, error):
    envs = counters(kind, lengths=(5, 6), fail_at=4, error=error)
    collector = Collector(envs, counting, carry=GOOD)
    before = collector.collect(None, 2)
    with pytest.raises(type(error)):
        collector.collect(None, 6)
    assert collector.num_steps == 4
    after = collector.collect(None, 6)
    assert after.first[0].all()
    assert not after.extras["carry"][0].any()
    assert_untorn(joined(before, after))
    assert [episode[:2] for episode in collector.episodes] == [(15.0, 5), (21.0, 6)]


def test_an_error_in_the_policy_comes_through_and_tears_nothing():
    def refuse_step_three(obs):
        if obs[0].tolist() == [0, 0, 3]:
            raise RuntimeError("the policy broke")
        return GOOD

    def policy(params, obs, key):
        return jax.pure_callback(refuse_step_three, GOOD, obs), None

    collector = Collector(counters(lengths=(5, 6)), policy)
    before = collector.collect(None, 2)
    with pytest.raises(Exception, match="the policy broke"):
        collector.collect(None, 6)
    assert_untorn(joined(before, collector.collect(None, 6)))


@pytest.mark.filterwarnings("ignore:.*(ERROR|WARN)")
def test_worker_processes_survive_an_interrupt_and_a_dead_one_is_named(monkeypatch):
    envs = AsyncVectorEnv([functools.partial(gym.make, "CartPole-v1")] * 2, context="spawn")

    def interrupt(*args):
        raise KeyboardInterrupt

    def policy(params, obs, key):
        return jnp.full(2, params), None

    with Collector(envs, policy, seed=0) as collector:
        with monkeypatch.context() as patch:
            patch.setattr(envs, "step_wait", interrupt)
            with pytest.raises(KeyboardInterrupt):
                collector.collect(0, 2)
        steps = collector.collect(0, 2)
        assert steps.first[0].all()
        assert (abs(steps.obs[0]) <= 0.05).all()
        with pytest.raises(AssertionError, match="invalid"):
            collector.collect(7, 2)
        with pytest.raises(RuntimeError, match="build new envs"):
            collector.collect(0, 2)
    for process in envs.processes:
        process.join(10)
        assert not process.is_alive()


@pytest.mark.parametrize("as_vector", [False, True])
@pytest.mark.parametrize("name", ["obs", "reward", "big", "next_value"])
def test_a_float_that_would_become_infinite_is_refused(name, as_vector):
    def number(part):
        return huge if part == name else 0.0

    class Far(Counter):
        observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)

        def reset(self, **options):
            return np.ones(1), {}

        def step(self, action):
            return np.full(1, number("obs")), number("reward"), False, False, {}

    def collected():
        policy = lambda *_: (np.zeros(1, int), {"big": np.full(1, number("big"))})  # noqa: E731
        critic = lambda _, obs: np.full(1, 0.0 if obs[0, 0] else number("next_value"))  # noqa: E731
        envs = SyncVectorEnv([Far]) if as_vector else Far()
        return Collector(envs, policy, critic=critic).collect(None, 1)

    huge = np.inf
    assert any(np.isinf(leaf).any() for leaf in jax.tree.leaves(collected()))
    huge = 1e40
    with pytest.raises(ValueError, match=rf"{name}.* holds 1e\+40, .*float32.*jax_enable_x64"):
        collected()


def test_a_carry_or_an_info_default_that_does_not_fit_32_bits_is_refused():
    def policy(params, carry, obs, key):
        return np.zeros(2, int), None, np.full(2, 2**40)

    with pytest.raises(ValueError, match=r"carry holds 1099511627776"):
        Collector(counters(), policy, carry=np.full(1, 2**40))
    with pytest.raises(ValueError, match=r"carry holds 1099511627776"):
        Collector(counters(), policy, carry=np.zeros(1, int)).collect(None, 1)
    with pytest.raises(ValueError, match=r"info_keys\['id'\] holds 1099511627776"):
        Collector(counters(), first_action, info_keys={"id": 2**40})
