"""Every sampler with every view, with and without frame stacks, against the list model."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest
from hypothesis import given

import jaxreplay as rp
from jaxreplay.storage import layout
from tests.helpers import EXAMPLE, quick_for
from tests.twin import CALLS, EVERY_CALL, SEEDS, TILES, VIEWS, WINDOWS, Twin

pytestmark = pytest.mark.usefixtures("quick_compiles")
STACKS = {"pixels": rp.FrameStack(3, axis=-1), "state": None}


def every_combination():
    """Every other view runs on older jax too, with one of its four. Two of those are quick."""
    for number, view in enumerate(VIEWS):
        for turn, (prioritized, stacks) in enumerate(itertools.product([0, 1], [None, STACKS])):
            name = f"{view}{'-prioritized' * prioritized}{'-stacked' * bool(stacks)}"
            marks = () if number % 2 == 0 and turn == (3 - number // 2) % 4 else pytest.mark.slow
            marks = marks or (() if number in (0, 2) else pytest.mark.thorough)
            yield pytest.param(view, prioritized, stacks, id=name, marks=marks)


@pytest.mark.parametrize(("view", "prioritized", "stacks"), [*every_combination()])
@given(calls=CALLS, seed=SEEDS)
def test_agrees_with_the_list_model(view, prioritized, stacks, calls, seed):
    normalize = ("batch", "buffer", None)[(VIEWS.index(view) + bool(stacks)) % 3]
    sampler = rp.Prioritized(0.7, 0.6, 0.1, normalize=normalize) if prioritized else rp.Uniform()
    # With room for 17 episodes in 21 steps, steps also leave early. Each view meets both reserves.
    length = 21 if prioritized == bool(stacks) else None
    settings = {"frame_stack": stacks, "mean_episode_length": length}
    buffer = rp.Buffer(3 * 21, 3, view=view, sampler=sampler, **settings)
    Twin(buffer, seed).play([*calls, "extend_unmasked", "add_unmasked"])


SAMPLERS = [rp.Uniform(), rp.Prioritized(0.7, 0.6, 0.1), rp.Recency(4), rp.Uniform(maskable=True)]


def windows_and_steps_without_next_obs():
    """Each meets every sampler. Storage, shards and `next_obs` take turns."""
    views = [*WINDOWS, *VIEWS[:4]]
    pairs = [*itertools.product(views, SAMPLERS), *zip(VIEWS[4:], SAMPLERS * 2, strict=False)]
    for k, (view, sampler) in enumerate(pairs):
        turn = k + k // 4
        settings = {"view": view, "sampler": sampler, "skip_oldest": 2 * (k % 5 == 4)}
        if turn % 2:
            settings |= {"frame_stack": STACKS, "mean_episode_length": 21}
        if turn % 5 == 3:
            settings |= {"compression": TILES, "mean_episode_length": 21}
        next_obs, shards = view in WINDOWS and turn % 4 == 1, k % 3 == 2
        marks = () if k == 17 else pytest.mark.thorough if k in (1, 2, 12) else pytest.mark.slow
        yield pytest.param(settings, next_obs, shards, id=f"{k}-{sampler}", marks=marks)


@pytest.mark.parametrize(
    ("settings", "next_obs", "shards"), [*windows_and_steps_without_next_obs()]
)
def test_windows_and_steps_without_next_obs_agree_with_the_list_model(settings, next_obs, shards):
    buffer = rp.Buffer(4 * 21, 4, **settings)
    if shards:
        buffer = buffer.shard(jax.sharding.Mesh(np.array(jax.devices()[:2]), ("envs",)), "envs")
    hides = buffer.sampler in SAMPLERS[1::2]
    calls = ["extend", "write_window" if buffer.view in WINDOWS else "write", "add", "update"]
    calls += ["hide"] * hides + ["extend_unmasked", "add_unmasked", "clear", "add", "extend"]
    for seed in range(3):
        Twin(buffer, seed, hides=hides, next_obs=next_obs).play(calls)


def compressed_combinations():
    """Each view with each sampler. Frames are stacked with one of the two, in turns."""
    for number, view in enumerate(VIEWS):
        for turn, sampler in enumerate([rp.Uniform(), rp.Prioritized(0.7, 0.6, 0.1)]):
            stacks = STACKS if (number + turn) % 2 == 0 else None
            marks = () if (number, turn) in ((1, 1), (7, 0)) else pytest.mark.slow
            yield pytest.param(view, sampler, stacks, id=f"{view}-{sampler}", marks=marks)


@pytest.mark.thorough
@pytest.mark.parametrize(("view", "sampler", "stacks"), [*compressed_combinations()])
@given(calls=CALLS, seed=SEEDS)
def test_a_compressed_buffer_agrees_with_the_list_model(view, sampler, stacks, calls, seed):
    settings = {"frame_stack": stacks, "compression": TILES, "skip_oldest": int(view == VIEWS[0])}
    buffer = rp.Buffer(3 * 21, 3, view=view, sampler=sampler, mean_episode_length=21, **settings)
    Twin(buffer, seed).play([*calls, "extend_unmasked", "add_unmasked"])


@pytest.mark.thorough
@pytest.mark.parametrize("view", quick_for(VIEWS, 1), ids=str)
@given(calls=CALLS, seed=SEEDS)
def test_the_sampling_options_agree_with_the_list_model(view, calls, seed):
    prioritized = VIEWS.index(view) % 3 != 2
    buffer = rp.Buffer(3 * 21, 3, view=view, mean_episode_length=21)
    twin_with_options(buffer, prioritized, seed).play(["extend", *calls])


def twin_with_options(buffer, prioritized, seed):
    """With `skip_oldest`, it also draws several batches through another sampler."""
    own = rp.Prioritized(0.7, 0.6, 0.1, normalize="buffer") if prioritized else rp.Uniform()
    buffer = dataclasses.replace(buffer, sampler=own, skip_oldest=2, frame_stack=STACKS)
    if prioritized and seed % 2:
        return Twin(buffer, seed, batches=2, sampler=rp.Prioritized(0.7, 0.9, 0.1))
    return Twin(
        buffer,
        seed,
        batches=2,
        sampler=rp.Uniform(),
        skip_oldest=3 if prioritized else 1,
        newest=seed % 4 < 2,
    )


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("capacity", "block"), [(1, 60), pytest.param(83, 37, marks=pytest.mark.slow)]
)
@given(calls=CALLS, seed=SEEDS)
def test_a_ring_of_one_step_and_a_tree_of_two_levels(capacity, block, calls, seed):
    sampler = rp.Prioritized(1.0, 1.0, 0.1, normalize="buffer")
    view = rp.Sequences(min(capacity, 2))
    buffer = rp.Buffer(2 * capacity, 2, view=view, sampler=sampler, frame_stack=STACKS)
    Twin(buffer, seed, long=block).play(["extend", "extend", *calls])


@pytest.mark.thorough
@pytest.mark.parametrize("view", quick_for([rp.NStep(3, 0.5), rp.Episodes(4)], 0), ids=str)
def test_a_huge_ring_keeps_its_flags_in_a_third_word(view, monkeypatch):
    def header(capacity):
        return jax.eval_shape(lambda: rp.Buffer(capacity).init(EXAMPLE)).store.layout.header

    assert (header(2**23), header(2**24)) == (2, 3)
    monkeypatch.setattr(layout, "FLAG_BITS", 31)
    twin = Twin(rp.Buffer(3 * 21, 3, view=view, frame_stack=STACKS, mean_episode_length=21), seed=4)
    assert twin.state.store.layout.header == 3
    twin.play(EVERY_CALL)


@pytest.mark.thorough
def test_a_long_window_is_folded_like_a_short_one():
    Twin(rp.Buffer(3 * 21, 3, view=rp.NStep(12, 0.9, sarsa=True)), seed=2).play(EVERY_CALL)


def twin_that_hides(buffer, prioritized, seed):
    """Every other view skips the oldest steps too. `Uniform` also draws among the newest."""
    skip = 2 * (VIEWS.index(buffer.view) % 2)
    if prioritized:
        sampler, ways = rp.Prioritized(0.7, 0.6, 0.1, normalize=None), {"batches": 2}
    else:
        sampler, ways = rp.Uniform(maskable=True), {"newest": True}
    buffer = dataclasses.replace(buffer, sampler=sampler, skip_oldest=skip, frame_stack=STACKS)
    return Twin(buffer, seed, hides=True, **ways)


HIDING_CALLS = ["extend", "hide", "add", "update", "hide", "add_unmasked", "extend_unmasked"]
HIDING_CALLS += ["hide", "clear", "add", "hide", "extend"]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("view", "prioritized"),
    [
        pytest.param(view, x, marks=() if (k, x) == (7, 0) else pytest.mark.slow)
        for k, view in enumerate(VIEWS)
        for x in (0, 1)
    ],
    ids=str,
)
@given(seed=SEEDS)
def test_hiding_and_newest_agree_with_the_list_model(view, prioritized, seed):
    buffer = rp.Buffer(3 * 21, 3, view=view, mean_episode_length=21)
    twin_that_hides(buffer, prioritized, seed).play(HIDING_CALLS)
