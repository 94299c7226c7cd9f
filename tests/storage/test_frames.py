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
