"""Every sampler with every view, with and without frame stacks, against the list model."""

import jax
import pytest
from hypothesis import given

import jaxreplay as rp
from jaxreplay.storage import layout
from tests.helpers import EXAMPLE
from tests.twin import CALLS, EVERY_CALL, SEEDS, VIEWS, Twin

pytestmark = pytest.mark.usefixtures("quick_compiles")
STACKS = {"pixels": rp.FrameStack(3, axis=-1), "state": None}


@pytest.mark.parametrize("stacks", [None, STACKS], ids=["flat", "stacked"])
@pytest.mark.parametrize("prioritized", [False, True], ids=["uniform", "prioritized"])
@pytest.mark.parametrize("view", VIEWS, ids=str)
@given(calls=CALLS, seed=SEEDS)
def test_agrees_with_the_list_model(view, prioritized, stacks, calls, seed):
    normalize = ("batch", "buffer", None)[(VIEWS.index(view) + bool(stacks)) % 3]
    sampler = rp.Prioritized(0.7, 0.6, 0.1, normalize=normalize) if prioritized else rp.Uniform()
    # 21 steps an env is more than the reserve of 16 episodes, so that steps also leave early.
    buffer = rp.Buffer(3 * 21, 3, view=view, sampler=sampler, frame_stack=stacks)
    Twin(buffer, seed).play([*calls, "extend_unmasked", "add_unmasked"])


@pytest.mark.parametrize(("capacity", "block"), [(1, 60), (83, 37)])
@given(calls=CALLS, seed=SEEDS)
def test_a_ring_of_one_step_and_a_tree_of_two_levels(capacity, block, calls, seed):
    sampler = rp.Prioritized(1.0, 1.0, 0.1, normalize="buffer")
    view = rp.Sequences(min(capacity, 2))
    buffer = rp.Buffer(2 * capacity, 2, view=view, sampler=sampler, frame_stack=STACKS)
    Twin(buffer, seed, long=block).play(["extend", "extend", *calls])


@pytest.mark.parametrize("view", [rp.NStep(3, 0.5), rp.Episodes(4)], ids=str)
def test_a_huge_ring_keeps_its_marks_in_a_third_word(view, monkeypatch):
    def header(capacity):
        return jax.eval_shape(lambda: rp.Buffer(capacity).init(EXAMPLE)).store.layout.header

    assert (header(2**24), header(2**25)) == (2, 3)
    monkeypatch.setattr(layout, "MARK_BITS", 31)
    twin = Twin(rp.Buffer(3 * 21, 3, view=view, frame_stack=STACKS), seed=4)
    assert twin.state.store.layout.header == 3
    twin.play(EVERY_CALL)


def test_a_long_window_is_folded_like_a_short_one():
    Twin(rp.Buffer(3 * 21, 3, view=rp.NStep(12, 0.9, sarsa=True)), seed=2).play(EVERY_CALL)
