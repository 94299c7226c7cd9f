"""`fill` leaves the state that `collect` and `extend` leave, and loses nothing to an error."""

import itertools
import signal
import warnings

import chex
import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxreplay as rp
from tests.host.envs import MODES, Counter, assert_untorn, counters, joined, of_env, weigh
from tests.host.test_pools import Shuffled, breakout, joystick
from tests.signals import interrupted

pytestmark = pytest.mark.usefixtures("quick_compiles", "ctrl_c_raises")

KINDS = [*MODES, "list"]


@pytest.fixture(params=["small", "large", "large and sent"])
def any_size(request, monkeypatch):
    """Treats observations as each of these, whatever their size."""
    if request.param != "small":
        monkeypatch.setattr("jaxreplay.host.steppers.LARGE_BYTES", 0)
    if request.param == "large and sent":
        monkeypatch.setattr("jaxreplay.host.blocks.reads_host_memory", lambda: False)


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr("jaxreplay.host.steppers.LARGE_BYTES", 0)


def by_key(params, obs, key):
    return np.full(len(jax.tree.leaves(obs)[0]), jax.random.key_data(key)[0] % 2, int), None


def assert_fills_as_it_extends(make, buffer, lengths=(7, 7, 7)):
    ours, theirs = make(), make()
    state, expected = (buffer.init(x.example(None)) for x in (ours, theirs))
    for length in lengths:
        state = ours.fill(buffer, state, None, length)
        expected = buffer.extend(expected, theirs.collect(None, length))
        assert ours.get_state() == theirs.get_state()
        assert [x[:3] for x in ours.episodes] == [x[:3] for x in theirs.episodes]
        assert len(ours.infos) == len(theirs.infos)
        chex.assert_trees_all_equal(jax.device_get(state), jax.device_get(expected), strict=True)
    assert buffer.size(state) > 0
    for leaf, other in zip(*map(jax.tree.leaves, (state, expected)), strict=True):
        assert leaf.sharding.is_equivalent_to(other.sharding, leaf.ndim)


def stored_steps(buffer, state):
    return jax.device_get(buffer.read_all(state, time_major=True, trajectory=True).data)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", [*KINDS, "pool"])
@pytest.mark.usefixtures("any_size")
def test_every_kind_of_envs(kind):
    def make():
        envs = Shuffled() if kind == "pool" else counters(kind, (4, 6))
        return rp.Collector(
            envs, by_key, seed=0, critic=weigh, info_keys=["step"] * (kind != "pool")
        )

    assert_fills_as_it_extends(
        make, rp.Buffer(24, make().num_envs) if kind != "pool" else rp.Buffer(96, 8)
    )


@pytest.mark.thorough
@pytest.mark.parametrize(
    "compression", [None, pytest.param(rp.ChangedTiles(2), marks=pytest.mark.thorough)]
)
@pytest.mark.usefixtures("large")
def test_a_dict_with_a_frame_stack(compression):
    space = gym.spaces.Dict(
        screen=gym.spaces.Box(0, 255, (3, 8, 32), np.uint8), count=Counter.observation_space
    )

    def draw(obs):
        """The stack jumps at an episode's third step."""
        frames = obs[0] + 10 * obs[1] + obs[2] + np.arange(3) + 50 * (obs[2] > 2)
        return {"screen": np.tile(frames[:, None, None], (1, 8, 32)).astype(np.uint8), "count": obs}

    def make():
        envs = [gym.wrappers.TransformObservation(x, draw, space) for x in counters("list", (5, 9))]
        envs = SyncVectorEnv([lambda env=env: env for env in envs], autoreset_mode="SameStep")
        return rp.Collector(envs, by_key, seed=0)

    buffer = rp.Buffer(
        32,
        2,
        view=rp.NStep(2),
        sampler=rp.Prioritized(),
        frame_stack={"screen": rp.FrameStack(3), "count": None},
        compression={"screen": compression, "count": None},
    )
    assert_fills_as_it_extends(make, buffer)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.usefixtures("large")
def test_ales_lives(mode):
    def make():
        envs = breakout(2, life_loss_info=True, autoreset_mode=mode)
        return rp.Collector(envs, jax.jit(joystick), seed=0)

    buffer = rp.Buffer(400, 2, frame_stack=rp.FrameStack(4))
    assert_fills_as_it_extends(make, buffer, (125, 125))


def placed(name):
    """A buffer of two envs, and the collector's `device`."""
    buffer, devices = rp.Buffer(24, 2), jax.devices()
    mesh = jax.sharding.Mesh(devices[:2], "envs")
    return {
        "plain": (buffer, None),
        "queue": (rp.Queue(64, 2), None),
        "not donated": (rp.Buffer(24, 2, donate=False), None),
        "steps on the host": (buffer, "host"),
        "steps on a device": (buffer, devices[1]),
        "on": (buffer.on(devices[2]), None),
        "on, from another device": (buffer.on(devices[2]), devices[1]),
        "sharded": (buffer.shard(mesh, "envs"), NamedSharding(mesh, P("envs"))),
        "sharded, from one device": (buffer.shard(mesh, "envs"), None),
    }[name]


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name",
    [
        "queue",
        "not donated",
        "steps on the host",
        "on",
        *(
            pytest.param(name, marks=pytest.mark.thorough)
            for name in (
                "sharded",
                "steps on a device",
                "on, from another device",
                "sharded, from one device",
            )
        ),
    ],
)
@pytest.mark.usefixtures("any_size")
def test_every_place(name):
    buffer, device = placed(name)
    assert_fills_as_it_extends(
        lambda: rp.Collector(counters(lengths=(4, 6)), by_key, seed=0, device=device), buffer
    )


def test_another_policy_for_one_call():
    collector, buffer = rp.Collector(counters(), by_key), rp.Buffer(24, 2)
    state = buffer.init(collector.example(None))
    right = lambda params, obs, key: (np.ones(2, int), None)  # noqa: E731
    steps = stored_steps(buffer, collector.fill(buffer, state, None, 7, policy=right))
    assert steps.valid.sum() == steps.action.sum() == 11


@pytest.mark.thorough
@pytest.mark.parametrize("critic", [None, weigh])
@pytest.mark.parametrize("culprit", ["env", "policy", "ctrl-c"])
@pytest.mark.parametrize(
    "name", ["plain", pytest.param("sharded, from one device", marks=pytest.mark.thorough)]
)
@pytest.mark.usefixtures("any_size")
def test_an_error_leaves_the_steps_so_far_in_the_state_that_was_passed(name, culprit, critic):
    calls = itertools.count(1)

    def policy(params, obs, key):
        if culprit != "env" and next(calls) == 4:
            if culprit == "policy":
                raise RuntimeError("the policy broke")
            signal.raise_signal(signal.SIGINT)
        return by_key(params, obs, key)

    envs = counters("list", (2, 9), fail_at=4 if culprit == "env" else None)
    collector, (buffer, _) = rp.Collector(envs, policy, seed=0, critic=critic), placed(name)
    state = buffer.init(collector.example(None))
    with pytest.raises(KeyboardInterrupt if culprit == "ctrl-c" else RuntimeError):
        collector.fill(buffer, state, None, 7)
    kept = 2 if critic and culprit == "policy" else 3  # The last one lacks its next value.
    expected = rp.Collector(counters("list", (2, 9)), by_key, seed=0, critic=critic)
    expected = jax.device_get(expected.collect(None, kept))
    steps = stored_steps(buffer, state)
    for env in range(2):
        chex.assert_trees_all_equal(of_env(steps, env), of_env(expected, env))
    assert (collector.num_steps, collector.num_episodes) == (2 * kept, 1)
    state = collector.fill(buffer, state, None, 7)
    assert buffer.size(state) == 2 * (kept + 7)
    assert_untorn(stored_steps(buffer, state))
    buffer.check(state)


@pytest.mark.thorough
def test_an_error_in_a_pool_leaves_the_steps_so_far():
    def run(envs):
        collector, buffer = rp.Collector(envs, by_key, seed=0), rp.Buffer(96, 8)
        return collector, buffer, buffer.init(collector.example(None))

    envs, sends = Shuffled(), itertools.count()
    envs.on_send = lambda: 1 / (next(sends) - 9)
    collector, buffer, state = run(envs)
    with pytest.raises(ZeroDivisionError):
        collector.fill(buffer, state, None, 7)
    assert 10 < collector.num_steps == buffer.size(state)
    steps, expected = stored_steps(buffer, state), joined(run(Shuffled())[0].collect(None, 7))
    for env, size in enumerate(buffer.sizes(state).tolist()):
        np.testing.assert_array_equal(of_env(steps, env).obs, of_env(expected, env).obs[:size])


@pytest.mark.thorough
@pytest.mark.usefixtures("any_size")
def test_a_policy_may_read_the_state_among_its_params():
    buffer = rp.Buffer(18, 3)

    def policy(state, obs, key):
        held = 0 if state is None else int(buffer.size(state))
        return np.zeros(3, int), {"held": np.full(3, held)}

    collector = rp.Collector(SyncVectorEnv([lambda: gym.make("CartPole-v1")] * 3), policy, seed=0)
    state = collector.fill(buffer, buffer.init(collector.example(None)), None, 2)
    state = collector.fill(buffer, state, state, 4)
    assert stored_steps(buffer, state).extras["held"][:6, 0].tolist() == [0, 0, 6, 6, 6, 6]


@pytest.mark.usefixtures("any_size")
def test_a_state_that_is_not_donated_never_changes():
    collector, (buffer, _) = rp.Collector(counters(fail_at=10), by_key), placed("not donated")
    state = buffer.init(collector.example(None))
    assert buffer.size(collector.fill(buffer, state, None, 7)) == collector.num_steps == 11
    with pytest.raises(RuntimeError, match="the env broke"):
        collector.fill(buffer, state, None, 7)
    assert (buffer.size(state), collector.num_steps) == (0, 11)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", [MODES[1], "pool"])
@pytest.mark.usefixtures("large")
def test_an_interrupt_at_any_line_loses_no_step_that_the_envs_made(kind):
    envs = Shuffled() if kind == "pool" else counters(kind)
    collector = rp.Collector(envs, by_key)
    buffer = rp.Buffer(2**15, collector.num_envs)
    state = collector.fill(buffer, buffer.init(collector.example(None)), None, 2)

    def fill():
        nonlocal state
        state = collector.fill(buffer, state, None, 2)

    for line in itertools.count():
        if not interrupted(fill, line):
            break
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        assert buffer.size(state) == collector.num_steps
        assert kind == "pool" or collector.num_steps == sum(env.calls for env in envs.envs)
    assert line > 300
    assert_untorn(stored_steps(buffer, state))


def test_a_handler_that_an_env_installs_stays():
    class Installing(gym.Wrapper):
        def step(self, action):
            signal.signal(signal.SIGINT, print)
            return super().step(action)

    collector, buffer = rp.Collector(Installing(gym.make("CartPole-v1")), by_key), rp.Buffer(8)
    collector.fill(buffer, buffer.init(collector.example(None)), None, 3)
    assert signal.getsignal(signal.SIGINT) is print


def test_what_does_not_fit_is_refused_before_an_env_steps():
    envs = counters("list")
    collector = rp.Collector(envs, by_key)
    example = collector.example(None)

    def refuse(error, match, buffer, example=example, collector=collector):
        state = buffer.init(example)
        with pytest.raises(error, match=match):
            collector.fill(buffer, state, None, 7)
        assert buffer.size(state) == 0

    buffer = rp.Buffer(24, 2)
    refuse(ValueError, "has 3 envs, but the collector has 2", rp.Buffer(24, 3))
    refuse(ValueError, "room for 6 steps, not 7", rp.Queue(12, 2))
    refuse(TypeError, r"(?s)extras.*collector\.example", buffer, example.replace(extras=0.0))
    refuse(ValueError, r"action has shape", buffer, example.replace(action=np.zeros(2, int)))
    refuse(TypeError, "reward", buffer, example.replace(reward=0))
    for_pmap = rp.Collector(counters(), by_key, device=jax.devices()[:2])
    refuse(ValueError, "steps for pmap", buffer, collector=for_pmap)
    state = buffer.init(example)
    with pytest.raises(TypeError, match="buffer is a State"):
        collector.fill(state, buffer, None, 7)
    with pytest.raises(ValueError, match="num_steps"):
        collector.fill(buffer, state, None, 0)
    with pytest.raises(TypeError, match="fill"):
        jax.jit(lambda state: collector.fill(buffer, state, None, 7))(state)
    assert not any(env.calls for env in envs)
    collector.fill(buffer, state, None, 7)
    with pytest.raises(RuntimeError, match="fill: this state was donated"):
        collector.fill(buffer, state, None, 7)


@pytest.mark.usefixtures("large")
def test_it_warns_of_a_buffer_that_falls_short_and_keeps_the_state(monkeypatch):
    monkeypatch.setattr("jaxreplay.storage.layout._CAPPED_RESERVE_BYTES", 0)
    collector = rp.Collector(counters("list", (1, 1)), by_key)
    buffer = rp.Buffer(640, 2, frame_stack=rp.FrameStack(1))
    state = buffer.init(collector.example(None))
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning, match="reserve"):
        for _ in range(100):
            state = jax.block_until_ready(collector.fill(buffer, state, None, 7))
    assert 2 * (buffer.newest(state).position[0] + 1) == collector.num_steps > buffer.size(state)
