"""What goes to and from a Ray worker, and the checks before Ray starts. None of these starts it."""

import pickle
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

import jaxreplay as rp
from benchmarks import loopback
from jaxreplay.host.ray_messages import StepPacker
from tests.host.envs import MODES, counters
from tests.host.ray_envs import stamped, stay


def assert_same_bits(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        x, y = np.asarray(x), np.asarray(y)
        assert (x.dtype, x.shape, x.tobytes()) == (y.dtype, y.shape, y.tobytes())


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("num_steps", [1, 5])
def test_only_reset_observations_travel_beside_next_obs(mode, num_steps):
    collector = rp.Collector(counters(mode), stay, device="host")
    sender, receiver = StepPacker(), StepPacker()
    for turn in range(6):
        steps = collector.collect(None, num_steps)
        packed = sender.pack(steps)
        assert_same_bits(receiver.unpack(packed), steps)
        expected = steps.first.sum()
        if (
            mode == AutoresetMode.NEXT_STEP
        ):  # A reset is the `next_obs` of a step that is not valid.
            expected = 2 if turn == 0 else 0
        assert len(packed.new_obs[0]) == expected


def test_observations_that_compare_equal_or_unequal_keep_their_bits():
    rng, flags = np.random.default_rng(0), np.zeros((9, 3), bool)

    def observations():
        floats = rng.choice(np.float32([0.0, -0.0, np.nan]), (9, 3))
        return {"scalar": floats, "bools": rng.random((9, 3, 1, 2)) < 0.5}

    sender, receiver = StepPacker(), StepPacker()
    for _ in range(3):
        steps = rp.Trajectory(observations(), flags, flags, flags, flags, observations())
        assert_same_bits(receiver.unpack(sender.pack(steps)), steps)


def test_large_observations_take_little_more_than_their_own_bytes():
    collector, packer = stamped(0, length=100, size=7056), StepPacker()
    rollouts = [jax.device_get(collector.collect(None, 4)) for _ in range(50)]
    sent = sum(len(pickle.dumps(packer.pack(steps))) for steps in rollouts)
    assert 1 < sent / sum(steps.obs.nbytes for steps in rollouts) < 1.1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"make_collector": [1]}, "must be a function that builds a Collector"),
        ({"seed": None}, "seed"),
        ({"seed": -1}, "seed"),
        ({"max_restarts": -1}, "max_restarts"),
        ({"max_task_retries": 1}, "out of order"),
        ({"get_if_exists": True}, "a worker of its own"),
    ],
)
def test_a_wrong_argument_is_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rp.RayCollector(**{"make_collector": stamped, "seed": 0} | arguments)


def test_a_missing_ray_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ModuleNotFoundError, match=r"RayCollector needs ray.*'ray' extra"):
        rp.RayCollector(stamped, 0)


@pytest.mark.thorough
def test_ray_is_not_imported_until_it_is_used():
    program = "import sys, jaxreplay as rp; rp.Actors, rp.RayCollector; print('ray' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


@pytest.mark.parametrize("lacking", [None, "namespace", "file", "variable"])
def test_ray_may_start_only_with_every_protection(lacking, monkeypatch, tmp_path):
    interfaces = [(1, "lo"), (2, "eth0")] if lacking == "namespace" else [(1, "lo")]
    monkeypatch.setattr(socket, "if_nameindex", lambda: interfaces)
    monkeypatch.setattr(loopback.Path, "home", lambda: tmp_path)
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1" if lacking == "variable" else "0")
    if lacking != "file":
        (tmp_path / loopback.BOOTSTRAP_FILE).touch()
    assert loopback.is_isolated() == (lacking is None)
