"""Large bool leaves take a bit per element, wherever in a record they are."""

import jax
import numpy as np
import pytest

import jaxreplay as rp
from tests.helpers import at, filled, walk

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.mark.thorough
def test_bools_of_every_size_come_back_and_can_be_written():
    rng, shapes = np.random.default_rng(0), [(5,), (9,), (32,), (33,), (10, 10, 4), (4672,)]
    obs = [rng.random((7, 1, *shape)) < 0.5 for shape in shapes]
    steps, buffer = walk(obs), rp.Buffer(4)
    state = buffer.write(filled(buffer, steps), at(3), {"action": [x[0] for x in obs]})
    expected = steps.replace(action=[np.concatenate([x[1:4], x[:1], x[5:]]) for x in obs])
    found = buffer.read(state, at(2, 3, 5, 1)).data
    for got, added in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(got[:3], added[[2, 3, 5], 0], strict=got.dtype == bool)
        assert not got[3].any()


def test_any_byte_that_is_viewed_as_a_bool_sets_one_bit():
    mask = np.zeros((1, 1, 64), np.uint8)
    mask[..., 0] = 255
    found = rp.Buffer(4).read(filled(rp.Buffer(4), mask.view(bool)), at(0)).data
    assert np.flatnonzero(found).tolist() == [0]


def test_a_stack_of_boards_and_a_mask_take_an_eighth():
    def example(dtype):
        board, mask = np.zeros((19, 19, 16), dtype), np.zeros(362, dtype)
        return rp.Transition(board, 0, 0.0, False, False, board, {"mask": mask})

    buffer = rp.Buffer(10_000, frame_stack=rp.FrameStack(8, axis=-1))
    assert 6.5 < buffer.nbytes(example(np.uint8)) / buffer.nbytes(example(bool)) <= 8
    memory = buffer.describe(buffer.init(example(bool))).memory
    assert memory[".extras['mask']"] == 10_000 * 4 * 12  # 362 bits are 12 words.
    assert 0 < memory["bookkeeping"] < memory[".obs"]
