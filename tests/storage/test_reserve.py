"""A buffer with default settings holds its capacity."""

import dataclasses
import os
import re
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import jaxreplay as rp
from jaxreplay.backend.memory import format_bytes
from jaxreplay.core import eviction
from jaxreplay.core.base import layout_of
from jaxreplay.storage import layout
from tests.helpers import KEY, filled

pytestmark = pytest.mark.usefixtures("quick_compiles")


def episodes(steps, envs, length, depth=1, overlap=True, seed=0):
    """Episodes of random lengths that average `length`. No two share a frame."""
    ends = np.random.default_rng(seed).random((steps, envs)) < 1 / length
    starts = np.roll(ends, 1, axis=0)
    stride = 1 if overlap else 2 * depth
    obs = np.cumsum(stride + 3 * depth * starts, axis=0)[..., None] + np.arange(depth)
    next_obs = obs + (1 if overlap else depth)
    return rp.Transition(obs, ends * 0, ends * 1.0, ends, ends & False, next_obs)


@pytest.mark.thorough
@given(
    envs=st.integers(1, 70),
    steps=st.integers(1, 300),
    depth=st.integers(1, 4),
    length=st.sampled_from([1, 1.5, 3, 40]),
    overlap=st.booleans(),
)
@example(envs=1024, steps=16, depth=1, length=3, overlap=True)
@example(envs=1, steps=4000, depth=1, length=1.4, overlap=True)
@example(envs=1, steps=10_000, depth=1, length=1, overlap=False)
@example(envs=8, steps=12_500, depth=1, length=22, overlap=True)
@example(envs=3, steps=50, depth=4, length=1, overlap=False)
def test_a_default_buffer_ends_exactly_full(envs, steps, depth, length, overlap):
    buffer = rp.Buffer(envs * steps, envs, frame_stack=rp.FrameStack(depth) if depth > 1 else None)
    block = episodes(2 * steps + 6, envs, length, depth, overlap)
    halves = [jax.tree.map(lambda x, k=k: np.split(x, 2)[k], block) for k in (0, 1)]
    state = filled(buffer, *halves)
    assert buffer.size(state) == envs * steps and buffer.can_sample(state, envs * steps)
    data = buffer.read_all(state, time_major=True).data
    np.testing.assert_array_equal(data.obs, block.obs[-steps:])
    np.testing.assert_array_equal(data.next_obs, block.next_obs[-steps:])


@pytest.mark.parametrize(
    ("capacity", "low", "high"), [(5000, 8.0, 8.05), (10**5, 1.37, 1.39), (10**6, 1.125, 1.13)]
)
def test_a_frame_stacks_reserve_is_all_that_is_needed_or_256_mb_or_for_32_steps(
    capacity, low, high
):
    obs = jax.ShapeDtypeStruct((4, 84, 84), np.uint8)
    buffer = rp.Buffer(capacity, 8, frame_stack=rp.FrameStack(4))
    padded_frame = 7168  # 84 * 84, in a TPU's lanes of 128
    nbytes = buffer.nbytes(rp.Transition(obs, 0, 0.0, False, False, obs))
    assert low <= nbytes / padded_frame / capacity <= high


def transition(*shape):
    obs = jax.ShapeDtypeStruct(shape, np.uint8)
    return rp.Transition(obs, 0, 0.0, False, False, obs)


@pytest.mark.thorough
def test_a_default_buffer_of_over_256_mb_holds_one_step_episodes():
    buffer, example = rp.Buffer(30_000), transition(84, 84, 3)

    def add_episodes(state, start):
        obs = jnp.broadcast_to((start + jnp.arange(100)).astype(jnp.uint8) * 2, (3, 84, 84, 1, 100))
        ends = jnp.ones((100, 1), bool)
        steps = rp.Transition(obs.T, ends * 0, ends * 0.0, ends, ~ends, obs.T + 1)
        return buffer.extend(state, steps), None

    starts = jnp.arange(0, 30_000, 100)
    fill = jax.jit(lambda: buffer.size(jax.lax.scan(add_episodes, buffer.init(example), starts)[0]))
    assert fill() == 30_000


@pytest.mark.parametrize(
    ("settings", "frames", "capped"),
    [
        ({}, 250_001, 128_924),
        ({"frame_stack": rp.FrameStack(4)}, 140_696, 140_696),
        ({"compression": rp.ChangedTiles(8)}, 128_924, 128_924),
        ({"mean_episode_length": 100}, 126_267, 126_267),
    ],
    ids=["default", "frame_stack", "compression", "mean_episode_length"],
)
def test_only_settings_that_save_memory_cap_the_reserve(settings, frames, capped):
    own = layout_of(rp.Buffer(10**6, 8, **settings), transition(4, 84, 84))
    assert (own.frames, layout.capped_frames(own, 8)) == (frames, capped)
    assert own.may_evict_early == bool(settings)
    assert dataclasses.replace(own, frames=capped).may_evict_early


@pytest.mark.parametrize(("stack", "length"), [(None, 32), (rp.FrameStack(4), 128)])
def test_a_state_that_does_not_fit_names_mean_episode_length_and_its_size(stack, length):
    buffer, example = rp.Buffer(10**8, frame_stack=stack), transition(4, 512, 512)
    size = format_bytes(dataclasses.replace(buffer, mean_episode_length=length).nbytes(example))
    with pytest.raises(ValueError, match=f"device has .* mean_episode_length={length} .* {size}"):
        buffer.init(example)


def test_a_queue_that_does_not_fit_does_not_name_a_setting_that_it_lacks():
    with pytest.raises(ValueError, match="device has") as caught:
        rp.Queue(10**8).init(transition(4, 512, 512))
    assert "mean_episode_length" not in str(caught.value)


FAILED_ALLOCATION = """
import resource, jax, numpy as np, jaxreplay as rp
obs = np.zeros(2**15, np.uint8)
example = rp.Transition(obs, 0, 0.0, False, False, obs)
rp.Buffer(8).init(example)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**30, resource.getrlimit(resource.RLIMIT_AS)[1]))
try:
    rp.Buffer(2**15).init(example)
except ValueError as error:
    print(error)
"""


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="It limits the address space.")
def test_a_failed_allocation_names_mean_episode_length_and_its_size():
    command, env = [sys.executable, "-c", FAILED_ALLOCATION], os.environ | {"JAX_PLATFORMS": "cpu"}
    said = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout
    assert re.search(r"2.15 GB.* could not allocate .* mean_episode_length=32 .* 1.11 GB", said)


@pytest.fixture
def large(monkeypatch):
    """Makes every buffer with a frame stack count as one for which 256 MB is little."""
    monkeypatch.setattr(layout, "_CAPPED_RESERVE_BYTES", 0)


@pytest.mark.thorough
def test_a_large_buffer_holds_stacked_episodes_that_average_32_steps(large):
    buffer = rp.Buffer(4 * 2000, 4, frame_stack=rp.FrameStack(4))
    state = filled(buffer, episodes(5000, 4, 32, depth=4))
    buffer.check(state)
    assert buffer.size(state) == 8000


@pytest.mark.thorough
def test_a_large_buffer_that_falls_short_is_a_fault_whose_advice_fills_it(large):
    buffer, steps = rp.Buffer(2000, frame_stack=rp.FrameStack(1)), episodes(5000, 1, 16)
    state = filled(buffer, steps)
    assert 1900 < buffer.size(state) < 2000
    with pytest.raises(ValueError, match="steps were evicted before the buffer was full") as caught:
        buffer.check(state)
    buffer.check(buffer.clear_faults(state))
    length = int(re.search(r"mean_episode_length=(\d+)", str(caught.value))[1])
    roomy = rp.Buffer(2000, mean_episode_length=length)
    assert length >= 8 and roomy.size(filled(roomy, steps)) == 2000


def test_eager_adds_say_that_a_large_buffer_falls_short_and_keep_the_state(large):
    buffer, steps = rp.Buffer(640, frame_stack=rp.FrameStack(1)), episodes(1000, 1, 2)
    state, added = buffer.init(jax.tree.map(lambda x: x[0, 0], steps)), 0
    learn = jax.jit(lambda state: state, donate_argnums=0)
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning, match="reserve"):
        for added in range(1000):
            state = learn(buffer.add(state, jax.tree.map(lambda x, t=added: x[t], steps)))
            jax.block_until_ready(state)
    assert 0 < added - buffer.size(state) < 60 and buffer.newest(state).position == added - 1


def test_eager_adds_do_not_wait_for_the_answer(large, monkeypatch):
    class Pending:
        def is_ready(self):
            return False

    monkeypatch.setattr(eviction, "_evicted_early", lambda state: Pending())
    buffer = rp.Buffer(64, frame_stack=rp.FrameStack(1))
    with warnings.catch_warnings(action="error"):
        state = filled(buffer, *[episodes(100, 1, 1)] * 3)
    assert buffer.size(state) < 64


@pytest.mark.thorough
def test_compression_leaves_a_views_steps_even_if_stacks_do_not_overlap():
    settings = {"frame_stack": rp.FrameStack(4), "compression": rp.ChangedTiles(8)}
    buffer = rp.Buffer(100, view=rp.Sequences(20), **settings)
    obs = np.random.default_rng(0).integers(0, 256, (151, 1, 4, 48, 48), np.uint8)
    no = np.zeros((150, 1), bool)
    state = filled(buffer, rp.Transition(obs[:-1], no, no * 0.0, no, no, obs[1:]))
    batch = buffer.sample(state, KEY, 8)
    steps = np.asarray(batch.index.position)[:, None] + np.arange(20)
    np.testing.assert_array_equal(batch.data.obs, obs[steps, 0])
