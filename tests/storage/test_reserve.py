"""A buffer with default settings holds its capacity."""

import re
import warnings

import jax
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import jaxreplay as rp
from jaxreplay.core import shortfall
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
def test_the_reserve_is_all_that_is_needed_or_256_mb_or_for_32_steps(capacity, low, high):
    obs = jax.ShapeDtypeStruct((4, 84, 84), np.uint8)
    buffer = rp.Buffer(capacity, 8, frame_stack=rp.FrameStack(4))
    padded_frame = 7168  # 84 * 84, in a TPU's lanes of 128
    nbytes = buffer.nbytes(rp.Transition(obs, 0, 0.0, False, False, obs))
    assert low <= nbytes / padded_frame / capacity <= high


@pytest.fixture
def large(monkeypatch):
    """Makes every buffer count as one for which 256 MB is little."""
    monkeypatch.setattr(layout, "_DEFAULT_RESERVE_BYTES", 0)


def test_a_large_buffer_holds_stacked_episodes_that_average_32_steps(large):
    buffer = rp.Buffer(4 * 2000, 4, frame_stack=rp.FrameStack(4))
    state = filled(buffer, episodes(5000, 4, 32, depth=4))
    buffer.check(state)
    assert buffer.size(state) == 8000


def test_a_large_buffer_that_falls_short_is_a_fault_whose_advice_fills_it(large):
    buffer, steps = rp.Buffer(2000), episodes(5000, 1, 16)
    state = filled(buffer, steps)
    assert 1900 < buffer.size(state) < 2000
    with pytest.raises(ValueError, match="steps left before the buffer was full") as caught:
        buffer.check(state)
    buffer.check(buffer.clear_faults(state))
    length = int(re.search(r"mean_episode_length=(\d+)", str(caught.value))[1])
    roomy = rp.Buffer(2000, mean_episode_length=length)
    assert length >= 8 and roomy.size(filled(roomy, steps)) == 2000


def test_eager_adds_say_that_a_large_buffer_falls_short_and_keep_the_state(large):
    buffer, steps = rp.Buffer(640), episodes(1000, 1, 2)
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

    monkeypatch.setattr(shortfall, "_left_early", lambda state: Pending())
    buffer = rp.Buffer(64)
    with warnings.catch_warnings(action="error"):
        state = filled(buffer, *[episodes(100, 1, 1)] * 3)
    assert buffer.size(state) < 64


def test_compression_leaves_a_views_steps_even_if_stacks_do_not_overlap():
    settings = {"frame_stack": rp.FrameStack(4), "compression": rp.ChangedTiles(8)}
    buffer = rp.Buffer(100, view=rp.Sequences(20), **settings)
    obs = np.random.default_rng(0).integers(0, 256, (151, 1, 4, 48, 48), np.uint8)
    no = np.zeros((150, 1), bool)
    state = filled(buffer, rp.Transition(obs[:-1], no, no * 0.0, no, no, obs[1:]))
    batch = buffer.sample(state, KEY, 8)
    steps = np.asarray(batch.index.position)[:, None] + np.arange(20)
    np.testing.assert_array_equal(batch.data.obs, obs[steps, 0])
