"""The public names are a promise, so a change to them must be deliberate."""

import subprocess
import sys

import jaxreplay as rp

NAMES = """
    Actors Batch Buffer Collector Delivery Episode Episodes Evaluation FrameStack Index Items NStep
    NStepTransition Prioritized Queue Sequences State Summary Trajectory Transition Uniform
    assert_in_place custom evaluate export_episodes export_minari flatten gae hindsight load
    load_dataset minibatches mix nstep_returns save
"""


def test_the_public_names():
    assert sorted(rp.__all__) == NAMES.split()
    assert sorted(rp.custom.__all__) == ["Draw", "Pool", "Sampler", "Starts", "Steps", "View"]


def test_importing_loads_no_optional_library_and_starts_no_backend():
    script = """
import sys, jax, jaxreplay
heavy = {"gymnasium", "orbax.checkpoint", "matplotlib", "minari", "h5py", "optax", "pettingzoo"}
assert not heavy & set(sys.modules), heavy & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # raises once a backend has started
assert len(jax.devices("cpu")) == 3
"""
    subprocess.run([sys.executable, "-c", script], check=True)
