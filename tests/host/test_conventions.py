"""Envs with conventions of their own are read rightly, or refused with advice that works."""

import contextlib
import functools
import gc

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.phys2d.cartpole import CartPoleFunctional
from gymnasium.utils.step_api_compatibility import convert_to_terminated_truncated_step_api
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers.vector import (
    DictInfoToList,
    NormalizeReward,
    RecordEpisodeStatistics,
    TransformObservation,
    TransformReward,
)

import jaxreplay as rp
from tests.host.envs import (
    MODES,
    Counter,
    assert_replays,
    assert_untorn,
    coin,
    counters,
    first_action,
    joined,
    of_env,
)
from tests.packages import optional

mo_gymnasium = optional("mo_gymnasium")
mo_wrappers = optional("mo_gymnasium.wrappers")
MORecordEpisodeStatistics = optional("mo_gymnasium.wrappers.vector", "MORecordEpisodeStatistics")
MOSyncVectorEnv = optional("mo_gymnasium.wrappers.vector", "MOSyncVectorEnv")


def test_gymnasiums_jax_vector_envs_are_refused_in_a_wrapper():
    with pytest.raises(ValueError, match="without wrappers, or pass vectorization_mode='sync'"):
        rp.Collector(VectorWrapper(gym.make_vec("phys2d/CartPole-v1", 2)), first_action)


@pytest.mark.thorough
@pytest.mark.parametrize("vectorization_mode", [None, "sync"])
def test_each_of_gymnasiums_jax_envs_moves_while_another_resets(vectorization_mode):
    envs = gym.make_vec("phys2d/CartPole-v1", 4, vectorization_mode)
    collector = rp.Collector(envs, first_action, seed=0)
    steps = jax.device_get(collector.collect(None, 24))
    assert (steps.valid.any(1) & ~steps.valid.all(1)).any()
    rules, obs = CartPoleFunctional(), steps.obs[steps.valid]
    moved = jax.vmap(lambda state: rules.transition(state, 0, None))(obs)
    np.testing.assert_allclose(steps.next_obs[steps.valid], moved, atol=1e-5)
    fell = jax.vmap(lambda state: rules.terminal(state, None))(moved)
    np.testing.assert_array_equal(steps.terminated[steps.valid], fell)
    assert (abs(steps.obs[steps.first]) <= 0.05).all()
    while not collector.collect(None, 1).terminated.any():
        pass
    collector.reset()  # With an autoreset due.
    step = collector.collect(None, 1)
    assert (step.next_obs[..., 1] < step.obs[..., 1] - 0.15).all()  # Each cart was pushed.


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:.*missing AutoresetMode")
def test_gymnasiums_jax_pendulum_needs_no_declared_mode():
    envs = gym.make_vec("phys2d/Pendulum-v0", 2, max_episode_steps=3)
    steps = rp.Collector(envs, rp.random_policy(envs.single_action_space), seed=0).collect(None, 8)
    assert steps.truncated[:, 0].tolist() == [False, False, True, False] * 2
    assert steps.valid[:, 0].tolist() == [True, True, True, False] * 2


def test_a_single_env_of_jax_arrays_equals_a_plain_loop():
    steps = rp.Collector(gym.make("phys2d/CartPole-v1"), first_action, seed=0).collect(None, 14)
    assert steps.terminated.any()
    as_numpy = gym.wrappers.TransformObservation(gym.make("phys2d/CartPole-v1"), np.asarray, None)
    assert_replays(of_env(steps, 0), as_numpy, seed=0)


class ResetsAtOnce(VectorEnv):
    """Counts 0, 1, 2, 3 and starts again in that same step, but does not say so."""

    num_envs, gives_final_obs = 1, True
    single_observation_space, single_action_space = spaces.Discrete(4), spaces.Discrete(2)
    observation_space = spaces.MultiDiscrete([4])

    def reset(self, *, seed=None, options=None):
        self.count = np.zeros(1, int)
        return self.count, {}

    def step(self, actions):
        final = self.count + 1
        self.count = final % 3
        info = {"final_obs": final} if self.gives_final_obs else {}
        return self.count, np.ones(1), np.zeros(1, bool), final == 3, info


class ResetsNext(ResetsAtOnce):
    """Counts to 3, and takes one more step to start again."""

    def step(self, actions):
        self.count = (self.count + 1) % 4
        info = {"final_obs": self.count} if self.gives_final_obs else {}
        return self.count, np.ones(1), np.zeros(1, bool), self.count == 3, info


class Pool:
    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(2)

    def send(self, actions):
        self.answer = self.step(actions)

    def recv(self):
        return self.answer


@pytest.fixture(params=["vector", "pool"])
def build(request):
    def build(kind, **attributes):
        bases = (kind, Pool) if request.param == "pool" else (kind,)
        return type(kind.__name__, bases, attributes)()

    return build


def moves(envs, mode=None):
    own = of_env(rp.Collector(envs, first_action, autoreset_mode=mode).collect(None, 12), 0)
    return list(zip(own.obs.tolist(), own.next_obs.tolist(), strict=True))


EPISODE = [(0, 1), (1, 2), (2, 3)]


@pytest.mark.parametrize(
    ("kind", "mode", "episodes"), [(ResetsAtOnce, "SameStep", 4), (ResetsNext, "NextStep", 3)]
)
def test_an_env_is_refused_until_its_mode_is_declared(build, kind, mode, episodes):
    envs = build(kind)
    for call in moves, lambda envs: rp.evaluate(envs, first_action, None, 1):
        with pytest.raises(ValueError, match=r"declares no autoreset mode.*Pass autoreset_mode="):
            call(envs)
    assert not vars(envs)  # It was not even reset.
    assert moves(envs, mode) == moves(envs, AutoresetMode(mode)) == EPISODE * episodes
    assert rp.evaluate(envs, first_action, None, 2, autoreset_mode=mode).lengths.tolist() == [3, 3]
    for declaration in {"autoreset_mode": mode}, {"metadata": {"autoreset_mode": mode}}:
        envs = build(kind, **declaration)
        assert moves(envs) == moves(envs, mode) == EPISODE * episodes


def test_a_declaration_that_is_wrong_is_refused(build):
    with pytest.raises(ValueError, match="autoreset_mode is 'same', but must be 'NextStep'"):
        moves(build(ResetsAtOnce), "same")
    with pytest.raises(ValueError, match="no 'final_obs'"):
        moves(build(ResetsAtOnce, gives_final_obs=False), "SameStep")
    with pytest.raises(ValueError, match=r"declared as NEXT_STEP.*'SameStep'"):
        moves(build(ResetsAtOnce), "NextStep")
    with pytest.raises(ValueError, match="is SAME_STEP, but this SyncVectorEnv declares NEXT_STEP"):
        moves(counters(), "SameStep")
    with pytest.raises(ValueError, match="resets single envs"):
        moves(Counter(), "NextStep")


@pytest.mark.filterwarnings("ignore:.*missing `autoreset_mode`")
def test_a_wrapper_that_would_miss_the_final_observations_is_refused():
    envs = TransformObservation(
        type("Own", (ResetsAtOnce,), {"metadata": {}})(), lambda obs: 3 - obs
    )
    with pytest.raises(ValueError, match=r"TransformObservation .* not their info\['final_obs'\]"):
        moves(envs, "SameStep")


class Costly(VectorWrapper):
    def step(self, actions):
        *answer, info = self.env.step(actions)
        return *answer, info | {"cost": np.full(self.num_envs, 7.0)}


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.DISABLED])
def test_what_vector_wrappers_put_in_the_info_is_kept_on_a_last_step(mode, as_list):
    envs = RecordEpisodeStatistics(Costly(counters(mode, lengths=(3, 2))))
    envs = DictInfoToList(envs) if as_list else envs
    collector = rp.Collector(envs, first_action, info_keys={"cost": 0.0, "step": -1})
    own = of_env(collector.collect(None, 5), 0)
    assert own.extras["cost"][:4].tolist() == [7, 7, 7, 7]
    assert own.extras["step"][:4].tolist() == [1, 2, 3, 1]
    assert own.next_obs[:4, 2].tolist() == [1, 2, 3, 1]
    info = next(episode.info for episode in collector.episodes if episode.env == 0)
    assert (info["cost"], info["score"]) == (7, 0.5)
    assert (info["episode"]["r"], info["episode"]["l"]) == (6, 3)


def test_a_partial_reset_keeps_the_other_envs_sums_of_a_reward_normalizer():
    paying_one = TransformReward(counters(AutoresetMode.DISABLED, (2, 7)), np.ones_like)
    steps = rp.Collector(NormalizeReward(paying_one, gamma=1), first_action).collect(None, 6)
    # A termination, as at the first env's fourth step, makes the wrapper start its sum early.
    sums = [[1, 2, 1, 1, 1, 2], [1, 2, 3, 4, 5, 6]]
    assert steps.reward[5, 1] == pytest.approx(1 / np.std(sums), rel=1e-3)


def test_a_wrappers_own_reset_must_be_declared_to_honour_the_mask():
    class Timed(VectorWrapper):
        def reset(self, *, seed=None, options=None):
            self.started = (options or {}).get("reset_mask")
            return super().reset(seed=seed, options=options)

    timed = Timed(counters(AutoresetMode.DISABLED))
    with pytest.raises(ValueError, match=r"Timed has a reset of its own.*'Disabled' to the Coll"):
        rp.Collector(DictInfoToList(timed), first_action)
    rp.Collector(timed, first_action, autoreset_mode="Disabled").collect(None, 2)
    assert timed.started.tolist() == [True, False]
    rp.Collector(Timed(counters(AutoresetMode.NEXT_STEP)), first_action).collect(None, 2)


@pytest.mark.parametrize("as_list", [False, True])
def test_a_same_step_envs_last_info_has_its_wrappers_entries_and_not_its_resets(as_list):
    class Levels(ResetsAtOnce):
        def __init__(self):
            self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}

        def reset(self, **options):
            return super().reset()[0], self._add_info({}, {"level": 5}, 0)

        def step(self, actions):
            *answer, ended, info = super().step(actions)
            own = {"final_obs": info["final_obs"][0], "final_info": {"won": 1}, "level": 6}
            return *answer, ended, self._add_info({}, own, 0) if ended[0] else {}

    envs = RecordEpisodeStatistics(Levels())
    collector = rp.Collector(DictInfoToList(envs) if as_list else envs, first_action)
    collector.collect(None, 3)
    ((*_, info),) = collector.episodes
    assert info.keys() == {"won", "episode"} and info["episode"]["l"] == 3


@pytest.mark.parametrize("mode", MODES)
def test_the_users_envs_are_not_patched(mode):
    class Watched(Counter):
        def step(self, action):
            assert [type(env) for env in envs.envs] == [Watched]
            assert vars(envs).keys() == names
            return super().step(action)

    envs = SyncVectorEnv([Watched], autoreset_mode=mode)
    names = set(vars(envs))
    assert rp.evaluate(envs, first_action, None, 2).lengths.tolist() == [3, 3]
    gc.collect()
    assert not envs.envs[0].closed
    rp.Collector(envs, first_action).close()
    assert envs.closed and envs.envs[0].closed


def treasure():
    return mo_gymnasium.make("deep-sea-treasure-v0")


@pytest.mark.filterwarnings("ignore:.*precision lowered")
@pytest.mark.parametrize(
    "make",
    [
        lambda: [treasure(), treasure()],
        lambda: MOSyncVectorEnv([treasure] * 2),
        lambda: MORecordEpisodeStatistics(MOSyncVectorEnv([treasure] * 2)),
    ],
)
def test_vector_rewards_reach_the_buffer(make):
    def dive(params, obs, key):
        return jnp.ones(len(obs), int), None

    collector = rp.Collector(make(), dive, seed=0)
    buffer = rp.Buffer(16, num_envs=2)
    state = buffer.extend(buffer.init(collector.example(None)), collector.collect(None, 3))
    treasure_and_time = np.float32([0.7, -1])
    assert (buffer.sample(state, jax.random.key(0), 4).data.reward == treasure_and_time).all()
    np.testing.assert_array_equal(collector.episodes[0].return_, treasure_and_time)
    assert rp.evaluate(make(), dive, None, 3).returns.shape == (3, 2)


@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_a_wrapper_may_make_a_vector_reward_a_scalar_and_a_seed_still_fixes_the_run():
    def run():
        env = mo_wrappers.LinearReward(mo_gymnasium.make("mo-mountaincar-v0"), np.array([1, 0, 0]))
        env = gym.wrappers.NormalizeObservation(env)
        return rp.Collector(env, first_action, seed=0).collect(None, 3)

    first, second = run(), run()
    assert first.reward.tolist() == [[-1]] * 3
    np.testing.assert_array_equal(first.obs, second.obs)


def test_a_vector_reward_that_is_not_declared_is_refused_until_it_is():
    env = gym.wrappers.TransformReward(Counter(), lambda _: np.array([1, 10]))
    with pytest.raises(ValueError, match=r"env.reward_space = Box\(-np.inf, np.inf, \(2,\)\)"):
        rp.Collector(env, first_action).collect(None, 1)
    env.reward_space = spaces.Box(-np.inf, np.inf, (2,))
    assert rp.Collector(env, first_action).collect(None, 1).reward.tolist() == [[[1, 10]]]


@pytest.mark.parametrize("kind", [*MODES, "list", "wrapped"])
def test_evaluating_on_a_collectors_envs_tears_no_step(kind):
    envs = counters(AutoresetMode.NEXT_STEP if kind == "wrapped" else kind, lengths=(5, 7))
    collector = rp.Collector(envs, coin, seed=0)
    before = collector.collect(None, 2)
    rp.evaluate(VectorWrapper(envs) if kind == "wrapped" else envs, coin, None, 2, seed=0)
    after = collector.collect(None, 8)
    assert after.first[0].all()
    assert_untorn(joined(before, after))
    assert [episode.length for episode in collector.episodes] == [5, 7]


def test_evaluating_with_one_seed_does_not_make_the_collector_repeat_itself():
    envs = gym.make_vec("CartPole-v1", 2)
    collector, starts = rp.Collector(envs, first_action, seed=0), set()
    for _ in range(3):
        starts.add(np.asarray(collector.collect(None, 1).obs).tobytes())
        rp.evaluate(envs, first_action, None, 2, seed=0)
    assert len(starts) == 3


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"shared_memory": False}, "shared_memory=True, the default, or .*'Disabled'"),
        ({"autoreset_mode": "SameStep"}, "worker processes.*'NextStep', the default, or 'Dis"),
    ],
)
def test_workers_that_would_lose_a_step_are_refused_with_advice_that_works(settings, advice):
    make = functools.partial(AsyncVectorEnv, [functools.partial(Counter, 0, 2)], context="spawn")
    with contextlib.closing(make(**settings)) as envs, pytest.raises(ValueError, match=advice):
        rp.Collector(envs, first_action)
    with rp.Collector(make(**settings | {"autoreset_mode": "Disabled"}), first_action) as collector:
        before = collector.collect(None, 2)
        collector.reset()
        assert_untorn(joined(before, collector.collect(None, 5)))


@pytest.mark.filterwarnings("ignore")
def test_shimmys_dm_control_is_a_gymnasium_env(monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "disable")
    suite, shimmy = pytest.importorskip("dm_control.suite"), pytest.importorskip("shimmy")

    def make():
        env = suite.load("cartpole", "balance", {"time_limit": 0.05})
        return shimmy.DmControlCompatibilityV0(env)

    env = make()
    steps = rp.Collector(env, rp.random_policy(env.action_space), seed=0).collect(None, 12)
    assert steps.truncated.sum() == 2
    narrow = functools.partial(jax.tree.map, np.float32)
    assert_replays(of_env(steps, 0), gym.wrappers.TransformObservation(make(), narrow, None), 0)


class Baselines:
    """What a `DummyVecEnv` of Stable-Baselines3 shows, without PyTorch."""

    def __init__(self, makers):
        self.envs, self.num_envs = [make() for make in makers], len(makers)
        self.observation_space, self.action_space = Counter.observation_space, Counter.action_space
        self.step_async = self.step_wait = None


@pytest.mark.parametrize("real", [False, True])
def test_a_stable_baselines_vec_env_is_refused_with_advice_that_works(real):
    module = "stable_baselines3.common.vec_env"
    envs = (pytest.importorskip(module).DummyVecEnv if real else Baselines)([Counter])
    with pytest.raises(TypeError, match=r"Stable-Baselines3.* as \.envs"):
        rp.Collector(envs, first_action)
    assert_untorn(rp.Collector(envs.envs, first_action).collect(None, 5))


def answering(kind, change):
    """`Counter`s whose `step` returns `change(*answer)`."""
    envs = Counter() if kind == "single" else counters()
    step = envs.step
    envs.step = lambda action: change(*step(action))
    return envs


@pytest.mark.parametrize("kind", ["single", "vector"])
def test_a_step_of_four_values_is_refused_with_advice_that_works(kind):
    def old(obs, reward, terminated, truncated, info):
        return obs, reward, terminated | truncated, info

    def new(*answer):
        return convert_to_terminated_truncated_step_api(old(*answer), kind == "vector")

    with pytest.raises(TypeError, match=r"tuple of 4.*convert_to_terminated_truncated_step_api"):
        rp.Collector(answering(kind, old), first_action).collect(None, 1)
    assert_untorn(rp.Collector(answering(kind, new), first_action).collect(None, 7))


@pytest.mark.parametrize("kind", ["single", "vector"])
@pytest.mark.parametrize("flag", [2, 3])
def test_a_flag_that_is_nan_is_refused_and_one_of_floats_is_read(kind, flag):
    def times(factor):
        return lambda *answer: (*answer[:flag], answer[flag] * factor, *answer[flag + 1 :])

    name = "terminated" if flag == 2 else "truncated"
    with pytest.raises(ValueError, match=f"the env's {name} is .*nan"):
        rp.Collector(answering(kind, times(np.nan)), first_action).collect(None, 1)
    steps = rp.Collector(answering(kind, times(1.0)), first_action).collect(None, 8)
    assert getattr(steps, name).any()
    assert_untorn(steps)


@pytest.mark.parametrize("reset", [lambda: np.zeros(3), lambda seed=None: np.zeros(3)])
def test_an_old_reset_is_refused(reset):
    env = Counter()
    env.reset = reset
    with pytest.raises(TypeError, match=r"the env's reset .*\(obs, info\)"):
        rp.Collector(env, first_action)


def test_a_wrappers_own_autoreset_mode_comes_before_its_envs():
    class ResetsAtOnce(VectorWrapper):
        def step(self, actions):
            obs, reward, terminated, truncated, info = self.env.step(actions)
            if (ended := terminated | truncated).any():
                info = {"final_obs": obs.copy(), "_final_obs": ended}
                obs, _ = self.env.reset(options={"reset_mask": ended})
            return obs, reward, terminated, truncated, info

    mode = {"autoreset_mode": "Disabled"}
    envs = ResetsAtOnce(gym.make_vec("CartPole-v1", 1, "sync", vector_kwargs=mode))
    envs.metadata = {"autoreset_mode": "SameStep"}
    steps = jax.device_get(rp.Collector(envs, first_action, seed=0).collect(None, 24))
    angles = steps.next_obs[steps.terminated][:, 2]
    assert len(angles) == 2 and (abs(angles) > 0.2).all()


@pytest.mark.parametrize("mode", MODES)
def test_the_mode_that_ale_left_in_the_shared_metadata_declares_nothing(monkeypatch, mode):
    monkeypatch.setitem(VectorEnv.metadata, "autoreset_mode", mode)
    with pytest.raises(ValueError, match="declares no autoreset mode"):
        moves(ResetsAtOnce())
