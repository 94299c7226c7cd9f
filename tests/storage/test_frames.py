"""Frame stacks: every layout reads back exactly, and frames are stored once."""

import jax
import numpy as np
import pytest

import jaxreplay as rp
from tests.helpers import at, episode, filled, held


def stacked_steps(stacks, end=None):
    stacks = np.asarray(stacks, np.uint8)[:, None]
    return episode(range(len(stacks)), end=end).replace(obs=stacks[:-1], next_obs=stacks[1:])


@pytest.mark.parametrize("after", [[0, 0, 7], [7, 7, 7]])
def test_a_new_episode_has_the_padding_that_the_env_gave(after):
    buffer = rp.Buffer(8, frame_stack=rp.FrameStack(3))
    before = stacked_steps([[0, 0, 1], [0, 1, 2]], "truncated")
    state = filled(buffer, before, stacked_steps([after, [*after[1:], 8]]))
    assert held(buffer, state).obs == [[0, 0, 1], after]
    assert held(buffer, state).next_obs == [[0, 1, 2], [*after[1:], 8]]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("frame", "join", "stack"),
    [
        ((5, 6), lambda x: np.stack(x), rp.FrameStack(4)),
        ((5, 6), lambda x: np.stack(x, -1), rp.FrameStack(4, axis=-1)),
        ((3, 5, 6), lambda x: np.concatenate(x), rp.FrameStack(3)),
        ((5, 6, 3), lambda x: np.concatenate(x, -1), rp.FrameStack(3, axis=2)),
    ],
    ids=["leading", "trailing", "joined channels first", "joined channels last"],
)
def test_each_layout_takes_one_frame_per_step(frame, join, stack):
    frames = np.random.default_rng(0).integers(0, 256, (260, *frame), np.uint8)
    steps = stacked_steps([join(frames[t : t + stack.depth]) for t in range(251)])
    buffer = rp.Buffer(100, frame_stack=stack, mean_episode_length=100)
    state = filled(
        buffer, *(jax.tree.map(lambda x, t=t: x[t : t + 25], steps) for t in range(0, 250, 25))
    )
    # Had the frames not been shared, the reserve would have run out and steps would have left.
    data = buffer.read(state, at(*range(150, 250))).data
    np.testing.assert_array_equal(data.obs, steps.obs[150:, 0])
    np.testing.assert_array_equal(data.next_obs, steps.next_obs[150:, 0])


def test_a_first_observation_equal_to_the_last_takes_no_reserve():
    steps = episode(range(201)).replace(terminated=np.ones((200, 1), bool))
    buffer = rp.Buffer(100, mean_episode_length=100)
    assert buffer.size(filled(buffer, steps)) == 100


def pixel_block(steps=12, envs=8):
    """Over 4 MB of Atari stacks, with episodes that end and steps that are masked."""
    rng = np.random.default_rng(0)
    frames = rng.integers(0, 256, (steps + 4, envs, 84, 84), np.uint8)
    stacks = np.stack([frames[k : k + steps + 1] for k in range(4)], axis=2)
    ends, mask = rng.random((2, steps, envs)) < np.array([0.2, 0.9])[:, None, None]
    obs = np.where(np.roll(ends, 1, 0)[..., None, None, None], ~stacks[:-1], stacks[:-1])
    return rp.Transition(obs, ends * 0, ends * 0.0, ends, ends & False, stacks[1:]), mask


@pytest.mark.thorough
@pytest.mark.parametrize("way", ["eager", "vmap", "shard"])
def test_a_large_block_of_stacks_reads_back(way):
    steps, mask = pixel_block(envs=16 if way == "shard" else 8)
    envs = mask.shape[1]
    buffer = rp.Buffer(9 * envs, envs, frame_stack=rp.FrameStack(4))
    if way == "shard":
        buffer = buffer.shard(jax.sharding.Mesh(jax.devices()[:2], "x"), "x")

    def stored(mask):
        return buffer.read_all(filled(buffer, steps, mask=mask))

    if way == "vmap":
        batch = jax.tree.map(lambda x: x[1], jax.vmap(stored)(np.stack([~mask, mask])))
    batch = jax.device_get(batch if way == "vmap" else stored(mask))
    for env in range(envs):
        for got, added in (batch.data.obs, steps.obs), (batch.data.next_obs, steps.next_obs):
            np.testing.assert_array_equal(got[env, batch.valid[env]], added[mask[:, env], env][-9:])


@pytest.mark.thorough
@pytest.mark.parametrize("seeds", [0, 2])
def test_a_large_block_is_written_in_place(seeds):
    steps, buffer = pixel_block()[0], rp.Buffer(10**5, 8, frame_stack=rp.FrameStack(4))
    init, extend = lambda _: buffer.init(jax.tree.map(lambda x: x[0, 0], steps)), buffer.extend
    if seeds:
        init, extend = jax.vmap(init), jax.vmap(extend, (0, None))
    state, extend = jax.eval_shape(init, np.zeros(seeds)), jax.jit(extend, donate_argnums=0)
    rp.assert_in_place(extend, state, steps)
    if not seeds and jax.default_backend() == "cpu":
        scratch = extend.lower(state, steps).compile().memory_analysis().temp_size_in_bytes
        assert scratch < steps.obs.nbytes / 4
