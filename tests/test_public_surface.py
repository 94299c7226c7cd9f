"""The public names are a promise, so a change to them must be deliberate."""

import subprocess
import sys
from pathlib import Path

import pytest

import jaxreplay as rp
from tests import surface

NAMES = """
    Actors Archive Batch Buffer ChangedTiles Collector Delivery Episode Episodes Evaluation
    FrameStack Index Items JaxEnv LeRobot NStep NStepTransition Normalizer Prioritized Queue
    RayCollector Recency Replay Rollout Sequences State Summary Trajectory Transition Uniform Window
    assert_in_place custom evaluate export_episodes export_minari flatten gae hindsight load
    load_dataset minibatches mix nstep_returns random_policy save
"""
CUSTOM = "AddedSteps BatchProbabilities Draw Pool Sampler Slots Starts Steps View"


def test_the_public_names():
    assert sorted(rp.__all__) == NAMES.split()
    assert sorted(rp.custom.__all__) == CUSTOM.split()


def breaks(released, now):
    """Whether a call that suited the `released` parameters could fail or differ with `now`."""

    def parts(words):
        star = next((k for k, x in enumerate(words) if x == "*" or x[:2] == "**"), len(words))
        return words[:star], [word for word in words[star:] if word != "*"]

    now = [x.split("=")[0] if x.split("=")[0] in released else x for x in now]  # A new default.
    (old_positional, old_keywords), (positional, _) = parts(released), parts(now)
    new = set(now) - set(released)
    return (
        positional[: len(old_positional)] != old_positional
        or not set(old_keywords) <= set(now)
        or any("=" not in word and not word.startswith("*") for word in new)
    )


def test_only_new_optional_parameters_are_no_break():
    released = ["a", "b=1", "*", "c=2"]
    assert not breaks(released, ["a", "b=1", "e=0", "*", "d=3", "c=2"])
    assert not breaks(["a", "**more"], ["a=0", "*", "b=1", "**more"])
    for now in ("a * b=1 c=2", "a b=2 * c=2", "a b=1", "a b=1 * c=2 d", "a e=0 b=1 * c=2"):
        assert breaks(released, now.split()), now


def test_every_released_call_and_flag_still_works():
    """`python -m tests.surface` prints the file. A changed line needs an upgrade step."""
    current = surface.signatures() | surface.flags()
    for line in Path(__file__).with_name("released.txt").read_text().splitlines():
        name, *words = line.split()
        assert name in current
        assert not words or not breaks(words[1:], current[name]), (line, current[name])


@pytest.mark.thorough
def test_importing_loads_no_optional_library_and_starts_no_backend():
    script = """
import sys, jax, jaxreplay
heavy = {"gymnasium", "orbax.checkpoint", "matplotlib", "minari", "h5py", "optax", "pettingzoo"}
assert not heavy & set(sys.modules), heavy & set(sys.modules)
parts = {name.split(".")[1] for name in sys.modules if name.startswith("jaxreplay.")}
assert not parts & {"host", "io", "jaxenvs", "replay"}, parts
assert set(jaxreplay.__all__) <= set(dir(jaxreplay))
assert all(hasattr(jaxreplay, name) for name in jaxreplay.__all__)
assert not hasattr(jaxreplay, "Bufer") and not heavy & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # raises once a backend has started
assert len(jax.devices("cpu")) == 3
"""
    subprocess.run([sys.executable, "-c", script], check=True)
