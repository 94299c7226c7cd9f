"""Pools with `send` and `recv`: a model of one, ALE's, and envpool's if it is installed."""

import gc
import signal
import weakref

import jax
import numpy as np
import pytest
from gymnasium.wrappers.vector import TransformReward

from jaxreplay.host.collector import Collector
from jaxreplay.host.evaluation import evaluate
from tests.host.envs import (
    Counter,
    assert_replays,
    assert_untorn,
    coin,
    counting,
    joined,
    noise,
    of_env,
    weigh,
    weigh_and_count,
)
from tests.packages import optional

AtariVectorEnv = optional("ale_py.vector_env", "AtariVectorEnv")


class Shuffled:
    """Eight `Counter`s, of which a random three answer each time."""

    num_envs, batch_size, autoreset_mode = 8, 3, "NextStep"
    observation_space, action_space = Counter.observation_space, Counter.action_space

    def __init__(self):
        self.envs = [Counter(i, 2 + i % 3) for i in range(8)]
        self.rng = np.random.default_rng(0)
        self.actions = [[] for _ in self.envs]
        self.on_send = self.on_recv = lambda: None

    def reset(self, seed=None):
        self.ready = {i: (env.reset()[0], 0.0, False, False) for i, env in enumerate(self.envs)}
        self.ended = set()
        obs, *_, info = self.recv()
        return obs, info

    def send(self, actions, env_id):
        self.on_send()
        for action, i in zip(actions, env_id, strict=True):
            assert i not in self.ready
            if i in self.ended:
                self.ready[i] = self.envs[i].reset()[0], 0.0, False, False
            else:
                self.ready[i] = self.envs[i].step(action)[:4]
                self.actions[i].append(action)
            (self.ended.add if any(self.ready[i][2:]) else self.ended.discard)(i)

    def recv(self):
        ids = self.rng.choice(sorted(self.ready), 3, replace=False)
        columns = zip(*(self.ready.pop(i) for i in ids), strict=True)
        self.on_recv()
        return *map(np.array, columns), {"env_id": ids}


def test_each_column_is_one_env_and_equals_a_plain_loop():
    pool = Shuffled()
    collector = Collector(pool, coin, seed=0, info_keys=["env_id"])
    chunks = [collector.collect(None, 5) for _ in range(8)]
    assert all(chunk.valid.sum(0).max() == 5 for chunk in jax.device_get(chunks))
    steps = joined(*chunks)
    assert collector.num_steps == steps.valid.sum()
    assert collector.num_episodes == (steps.terminated | steps.truncated).sum()
    assert collector.obs[:, 0].tolist() == list(range(8))
    assert all(e.length == 2 + e.env % 3 == e.info["env_id"] % 3 + 2 for e in collector.episodes)
    for env in range(8):
        own = of_env(steps, env)
        assert_replays(own, Counter(env, 2 + env % 3))
        assert (own.extras["env_id"] == env).all()
        # At most one step is still under way.
        assert own.action.tolist() in (pool.actions[env], pool.actions[env][:-1])


def test_carries_and_values_follow_their_envs():
    collector = Collector(
        Shuffled(),
        counting,
        carry=10 * np.arange(8),
        critic=weigh_and_count,
        critic_carry=np.zeros(1, int),
    )
    steps = joined(*(collector.collect(None, 5) for _ in range(4)))
    for env in range(8):
        own = of_env(steps, env)
        age = own.obs[:, 2]
        np.testing.assert_array_equal(own.extras["carry"], 10 * env + age)
        np.testing.assert_array_equal(own.extras["critic_carry"], age)
        np.testing.assert_array_equal(own.extras["value"]["v"], weigh(None, own.obs))
        np.testing.assert_array_equal(own.extras["next_value"]["v"], weigh(None, own.next_obs))
        np.testing.assert_array_equal(own.extras["next_value"]["count"], age + 1)


def refuse():
    raise RuntimeError("the pool broke")


@pytest.mark.parametrize(
    ("hook", "fault", "error"),
    [
        ("on_send", refuse, RuntimeError),
        ("on_recv", lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt),
    ],
)
@pytest.mark.usefixtures("ctrl_c_raises")
def test_an_error_or_interrupt_tears_no_step_and_miscounts_no_episode(hook, fault, error):
    pool = Shuffled()
    collector = Collector(pool, coin, seed=0, info_keys=["env_id"])
    chunks = [collector.collect(None, 5)]
    calls = iter([lambda: None] * 4 + [fault])
    setattr(pool, hook, lambda: next(calls, lambda: None)())
    with pytest.raises(error):
        collector.collect(None, 5)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    for _ in range(4):
        chunks.append(collector.collect(None, 5))
        assert all(episode.length == 2 + episode.env % 3 for episode in collector.episodes)
    assert_untorn(joined(*chunks))


def test_a_running_pool_is_remembered_after_its_collector_and_then_freed():
    pool = Shuffled()
    Collector(pool, coin).collect(None, 2)
    gc.collect()
    with pytest.raises(RuntimeError, match="in progress"):
        Collector(pool, coin)
    reference = weakref.ref(pool)
    del pool
    gc.collect()
    assert reference() is None


def test_a_running_pool_refuses_a_reset_and_loses_nothing():
    pool = Shuffled()
    collector = Collector(pool, coin, seed=0, info_keys=["env_id"])
    before = collector.collect(None, 5)
    assert vars(pool).keys() == vars(Shuffled()).keys() | {"ready", "ended"}
    for call in collector.reset, lambda: evaluate(pool, coin, None, 1):
        with pytest.raises(RuntimeError, match="in progress"):
            call()
    steps = joined(before, *(collector.collect(None, 5) for _ in range(2)))
    assert_replays(of_env(steps, 0), Counter(0, 2))


def test_evaluation_gives_each_env_of_a_pool_its_share():
    lengths = evaluate(Shuffled(), coin, None, 8).lengths
    assert lengths.tolist() == [2 + env % 3 for env in range(8)]


def joystick(params, obs, key):
    return noise(key, len(obs)) % 4, None


def breakout(num_envs, **settings):
    small = {"img_height": 20, "img_width": 20, "num_threads": 2}
    return AtariVectorEnv("breakout", num_envs, **small | settings)


class Lone:
    """A pool of one env, in next-step mode, with the methods of a lone env."""

    def __init__(self, pool, resets=lambda info: True):
        self.pool, self.resets, self.last = pool, resets, None

    def reset(self, seed=None):
        if self.last is None:
            return self.pool.reset(seed=seed)[0][0], {}
        if self.resets(self.last[-1]):
            self.step(0)
        return self.last[0][0], {}

    def step(self, action):
        self.last = self.pool.step(np.array([action], np.int32))
        return *(x[0] for x in self.last[:4]), {}


@pytest.mark.thorough
def test_an_ale_pool_of_eight_in_threes_equals_lone_games():
    short = {"max_num_frames_per_episode": 80}
    with Collector(breakout(8, batch_size=3, **short), joystick, seed=5) as collector:
        steps = joined(*(collector.collect(None, 10) for _ in range(4)))
    assert steps.truncated.any()
    for env in range(8):
        own = of_env(steps, env)
        np.testing.assert_array_equal(own.obs[:, 1:], own.next_obs[:, :-1])
    for env in 0, 4, 7:  # Loading a game is slow.
        assert_replays(of_env(steps, env), Lone(breakout(1, **short)), seed=5 + env)


@pytest.mark.thorough
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_lost_life_ends_an_episode_but_not_the_game(mode):
    envs = breakout(2, life_loss_info=True, autoreset_mode=mode)
    with Collector(envs, joystick, seed=0, info_keys=["lives"]) as collector:
        steps = collector.collect(None, 250)
    own = of_env(steps, 0)
    assert own.terminated.sum() > 5
    game = Lone(breakout(1, life_loss_info=True), resets=lambda info: info["lives"][0] == 0)
    assert_replays(own, game, seed=0)


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:.*precision lowered")
@pytest.mark.parametrize("batch_size", [3, 8])
def test_envpool_equals_lone_envs(batch_size):
    envpool = pytest.importorskip("envpool")

    def make(**settings):
        return envpool.make_gymnasium("CartPole-v1", max_episode_steps=16, **settings)

    with Collector(make(num_envs=8, batch_size=batch_size, seed=5), coin, seed=0) as collector:
        steps = joined(*(collector.collect(None, 20) for _ in range(10)))
    assert steps.terminated.any()
    assert (steps.truncated & ~steps.terminated).any()
    for env in range(8):
        assert_replays(of_env(steps, env), Lone(make(num_envs=1, seed=5 + env)))


@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_a_wrapped_envpool_is_refused_if_it_is_asynchronous():
    envpool = pytest.importorskip("envpool")

    def make(batch_size):
        pool = envpool.make_gymnasium("CartPole-v1", num_envs=4, batch_size=batch_size, seed=0)
        return TransformReward(pool, lambda reward: 2 * reward)

    envs = make(2)
    with pytest.raises(TypeError, match=r"wrapped in TransformReward.*envs\.unwrapped"):
        Collector(envs, coin)
    for usable, reward in (envs.unwrapped, 1), (make(4), 2):
        steps = joined(Collector(usable, coin, seed=0).collect(None, 40))
        assert steps.terminated.any()
        assert (steps.reward[steps.valid] == reward).all()


@pytest.mark.parametrize("wrap", [lambda envs: envs, lambda envs: TransformReward(envs, abs)])
def test_an_action_out_of_range_never_reaches_ale(wrap):
    with Collector(wrap(breakout(1)), lambda action, obs, key: (action[None], None)) as collector:
        for action in 4, -1:
            with pytest.raises(ValueError, match=f"action is {action}, but the envs take 0 to 3"):
                collector.collect(np.int32(action), 1)
        assert collector.collect(np.int32(3), 2).valid.all()
