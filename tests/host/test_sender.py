"""Large observations are transferred once, and the steps are those that a block would hold."""

import json

import chex
import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

import jaxreplay as rp
from jaxreplay.backend.memory import default_device
from jaxreplay.backend.versions import set_mesh
from jaxreplay.host import blocks
from tests.host.envs import MODES, Counter, assert_untorn, counters, joined
from tests.host.test_pools import breakout, joystick
from tests.processes import run_together

LENGTHS, SHAPE = (9, 9, 9, 17, 23), (4, 84, 84)
STEP_BYTES = len(LENGTHS) * np.prod(SHAPE)
NUM_STEPS = 48
KINDS = [*((kind, False) for kind in [*MODES, "list"]), ("list", True)]
"""Each kind of envs, and whether the collector is given its device."""


def screens(kind):
    """`Counter`s that observe noise, which follows from their counts."""

    def draw(obs):
        return np.random.default_rng(obs.astype(int)).integers(256, size=SHAPE, dtype=np.uint8)

    space = gym.spaces.Box(0, 255, SHAPE, np.uint8)
    envs = [
        gym.wrappers.TransformObservation(Counter(i, n), draw, space) for i, n in enumerate(LENGTHS)
    ]
    if kind == "list":
        return envs
    return SyncVectorEnv([lambda env=env: env for env in envs], copy=False, autoreset_mode=kind)


def glance(params, obs, key):
    return (obs[:, 0, 0, 0] % 2).astype(int), {"seen": obs[:, 1, 1]}


def judge(params, obs):
    return obs[:, 2, 2, 2].astype(np.float32)


@pytest.fixture
def large_from(monkeypatch):
    return lambda size: monkeypatch.setattr("jaxreplay.host.steppers.LARGE_BYTES", size)


@pytest.fixture
def as_on_an_accelerator(monkeypatch):
    monkeypatch.setattr(blocks, "reads_host_memory", lambda: False)


@pytest.mark.thorough
@pytest.mark.parametrize("wrap", [jax.jit, lambda function: function])
@pytest.mark.parametrize("kind", [*MODES, "list"])
def test_the_steps_equal_those_of_a_block(kind, wrap, large_from, request):
    def run():
        collector = rp.Collector(screens(kind), wrap(glance), critic=wrap(judge), seed=0)
        calls = [collector.collect(None, n) for n in (9, 1, 70)]
        return collector.example(None), calls, list(collector.steps(None, 7)), collector.obs

    in_place = run()
    request.getfixturevalue("as_on_an_accelerator")
    sent = run()
    large_from(2**30)
    chex.assert_trees_all_equal(in_place, sent, run(), strict=True)


def test_ales_steps_equal_those_of_a_block(large_from):
    def run(size):
        large_from(size)
        envs = breakout(2, life_loss_info=True, autoreset_mode="SameStep")
        with rp.Collector(envs, jax.jit(joystick), seed=0) as collector:
            return collector.collect(None, 250)

    steps = run(0)
    assert steps.terminated.sum() > 10
    chex.assert_trees_all_equal(steps, run(2**30))


@pytest.fixture(scope="module")
def transfers():
    (output,) = run_together(["-m", "tests.host.count_transfers"])
    return next(json.loads(line) for line in output.splitlines() if line.startswith("{"))


@pytest.mark.thorough
@pytest.mark.parametrize("steps_per_call", [1, 24])
@pytest.mark.parametrize("fill", [False, True])
@pytest.mark.parametrize("kind, named", KINDS)
def test_each_observation_is_sent_once_and_each_step_runs_the_policy_once(
    kind, named, fill, steps_per_call, transfers
):
    counts = transfers[str((kind, named, fill, steps_per_call))]
    assert counts["policy_runs"] == NUM_STEPS
    assert counts["stacked"] == (not fill)
    # An env that resets within a step shows two observations in it.
    finals = 0 if kind == MODES[0] else sum(NUM_STEPS // n for n in LENGTHS) / len(LENGTHS)
    assert 1 <= counts["bytes"] / ((NUM_STEPS + finals) * STEP_BYTES) < 1.03


def test_a_step_may_be_donated_and_one_that_is_held_never_changes():
    collector = rp.Collector(screens(MODES[0]), jax.jit(glance), seed=0)
    expected = rp.Collector(screens(MODES[0]), glance, seed=0).collect(None, 4)
    erase = jax.jit(lambda step: jax.tree.map(lambda x: x & 0, step), donate_argnums=0)
    held = collector.collect(None, 1)
    for step in next(collector.steps(None)), collector.collect(None, 1):
        erase((step.obs, step.next_obs))
    after = collector.collect(None, 1)
    for steps, t in (held, 0), (after, 3):
        chex.assert_trees_all_equal(steps, jax.tree.map(lambda x, t=t: x[t : t + 1], expected))


@pytest.mark.parametrize("params_on", [0, 1])
@pytest.mark.parametrize("steps_on", [None, 0, 2])
@pytest.mark.usefixtures("as_on_an_accelerator")
def test_the_policy_runs_where_its_params_are(params_on, steps_on):
    devices = jax.devices()
    device = None if steps_on is None else devices[steps_on]
    policy = jax.jit(lambda params, obs, key: (glance(None, obs, key)[0] * params, None))
    collector = rp.Collector(screens("list"), policy, device=device)
    steps = collector.collect(jax.device_put(1, devices[params_on]), 10)
    assert {leaf.device for leaf in jax.tree.leaves(steps)} == {device or default_device()}
    assert steps.obs.committed == steps.reward.committed == (device is not None)
    np.testing.assert_array_equal(steps.action, steps.obs[:, :, 0, 0, 0] % 2)


@pytest.mark.thorough
@pytest.mark.parametrize("device", [None, 0, 1])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_mesh_that_is_set_changes_nothing(device, in_place, monkeypatch):
    monkeypatch.setattr(blocks, "reads_host_memory", lambda: in_place)

    def run():
        target = None if device is None else jax.devices()[device]
        collector = rp.Collector(screens("list"), jax.jit(glance), seed=0, device=target)
        return jax.device_get([collector.collect(None, 40), next(collector.steps(None))])

    with set_mesh(jax.sharding.Mesh(jax.devices(), "envs")):
        steps = run()
    chex.assert_trees_all_equal(steps, run())


@pytest.mark.parametrize("kind", [*MODES, "list"])
def test_an_error_tears_no_step(kind, large_from):
    large_from(0)
    policy = rp.random_policy(Counter.action_space)
    collector = rp.Collector(counters(kind, fail_at=5), policy, seed=0)
    before = collector.collect(None, 3)
    with pytest.raises(RuntimeError, match="the env broke"):
        collector.collect(None, 4)
    assert_untorn(joined(before, collector.collect(None, 4)))
