"""A restored state is the saved one, and goes on as it would have."""

import asyncio
import collections
import dataclasses
import json
import threading
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore

import jaxreplay as rp
from jaxreplay.core.base import init_with_layout, layout_of
from jaxreplay.io import streams
from jaxreplay.io.checkpoints import manifest, parts
from jaxreplay.storage import layout
from tests import helpers
from tests.helpers import KEY
from tests.io.scene import EXAMPLE, assert_same, contents, fed, make, played, stream
from tests.stand_in import guarded_fetches

VIEWS = {
    "items": rp.Items(),
    "nstep": rp.NStep(3, partial=False),
    "sequences": rp.Sequences(2, episodes="pad", stride=2, burn_in=1),
    "episodes": rp.Episodes(8),
}
SAMPLERS = {"uniform": rp.Uniform(), "prioritized": rp.Prioritized(normalize="buffer")}
PRIORITIES = np.random.default_rng(0).gamma(2, size=(3, 32)).astype(np.float32)


def again(path, buffer, state, *args, **options):
    rp.save(path, buffer, state)
    return rp.load(path, *args, **options)


@pytest.mark.thorough
@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("view", helpers.quick_for(VIEWS, 2))
def test_the_same_samples_now_and_after_more_adds_and_updates(tmp_path, view, sampler):
    buffer = make(view=VIEWS[view], sampler=SAMPLERS[sampler])
    # Env 0's positions wrap, after which they no longer tell the slots.
    state = played(buffer, (31, 9), helpers.starting_at(buffer.init(EXAMPLE), 2**31 - 24))
    earlier = buffer.sample(state, KEY, 32).index
    state = buffer.update_priorities(state, earlier, PRIORITIES[0])
    loaded, restored = again(tmp_path, buffer, state)
    assert loaded == buffer

    def carry_on(state):
        batches = [buffer.sample(state, KEY, 32)]
        state = buffer.update_priorities(state, earlier, PRIORITIES[1])
        for start in (0, 5):
            batches.append(buffer.sample(state, KEY, 32))
            state = buffer.update_priorities(state, batches[-1].index, PRIORITIES[2] / 9)
            state = fed(buffer, state, 0, 31 + start, 36 + start)
            state = fed(buffer, state, 1, 9 + start, 14 + start)
        return [*batches, buffer.sample(state, KEY, 32)]

    assert_same(carry_on(restored), carry_on(state))


@pytest.mark.thorough
def test_any_moment_can_be_saved_in_any_number_of_parts(tmp_path, shrink):
    shrink(part_bytes=300, chunk_steps=5)
    buffer, oldest_firsts = make(), set()
    for counts in [(0, 0), (0, 1), (12, 12), (5, 22), (19, 30)]:
        state = played(buffer, counts)
        _, restored = again(tmp_path, buffer, state)
        assert_same(contents(buffer, restored), expected := contents(buffer, state))
        oldest_firsts |= set(expected.data.first[expected.valid[:, 0], 0])
        state, restored = (fed(buffer, x, 0, counts[0], counts[0] + 3) for x in (state, restored))
        assert_same(contents(buffer, restored), contents(buffer, state))
    assert oldest_firsts == {False, True}
    assert len(list(tmp_path.glob("data-*/part-*"))) == 4


def test_indices_stay_stale_after_a_clear_and_counters_are_kept(tmp_path):
    buffer = make()
    state = played(buffer)
    cuts = state.store.cursor.cuts.tolist()
    state = state.replace(store=state.store.with_fault("bad_flags", jnp.int32(3)))
    _, state = again(tmp_path, buffer, buffer.clear(state))
    assert buffer.newest(state).shift(1).position.tolist() == [31, 7]
    assert state.store.cursor.cuts.tolist() == cuts != [0, 0]
    with pytest.raises(ValueError, match="3 steps were left out because a flag"):
        buffer.check(state)


@pytest.mark.thorough
def test_steps_go_on_leaving_early_as_they_would_have(tmp_path):
    buffer = rp.Buffer(40, mean_episode_length=40)
    blocks = [helpers.episode(range(10 * i, 10 * i + 2 + i % 2)) for i in range(60)]
    blocks = [streams.slice_leaves(x, t, t + 1) for x in blocks for t in range(len(x.reward))]
    state = helpers.filled(buffer, *blocks[:71])
    assert buffer.size(state) < 40
    _, restored = again(tmp_path, buffer, state)
    for block in blocks[71:]:
        state, restored = (buffer.extend(x, block) for x in (state, restored))
        assert_same(contents(buffer, restored), contents(buffer, state))
    assert restored.store.cursor.left_early == state.store.cursor.left_early


@pytest.mark.thorough
@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("kind", ["buffer", "sharded", "queue", "archive", "batch"])
def test_under_a_guard_on_transfers_to_the_host(tmp_path, kind, background):
    buffer = {"queue": rp.Queue(8, 2), "archive": rp.Archive(8, sampler=rp.Prioritized())}.get(
        kind, rp.Buffer(8, 2, sampler=rp.Prioritized())
    )
    if kind == "sharded":
        buffer = buffer.shard(jax.make_mesh((2,), ("x",)), "x")
    steps = jax.tree.map(lambda x: x[:2, 0], helpers.episode(range(3)))
    state = buffer.add(buffer.init(helpers.EXAMPLE), steps, *[KEY] * (kind == "archive"))
    if kind == "batch":
        state = jax.tree.map(lambda x: jnp.stack([x, x]), state)
    with guarded_fetches() as fetched:
        rp.save(tmp_path, buffer, state, background=background).result()
        _, restored = rp.load(tmp_path, buffer)
    size = jax.vmap(buffer.size) if kind == "batch" else buffer.size
    assert fetched and np.all(size(restored) == 2)


@pytest.mark.parametrize("background", [False, True])
def test_under_a_transfer_guard_for_the_whole_program(tmp_path, background):
    buffer = rp.Buffer(8, sampler=rp.Prioritized())
    state = helpers.filled(buffer, helpers.column([4, 5, 6]))
    jax.config.update("jax_transfer_guard", "disallow")
    try:
        rp.save(tmp_path, buffer, state, background=background).result()
        _, restored = rp.load(tmp_path)
    finally:
        jax.config.update("jax_transfer_guard", None)
    assert helpers.held(buffer, restored) == [4, 5, 6]


def one_step_episodes(count):
    steps = helpers.episode(range(count + 1))
    return steps.replace(next_obs=steps.obs + 0.5, terminated=~steps.terminated)


@pytest.mark.thorough
@pytest.mark.filterwarnings("error")
def test_steps_that_left_a_smaller_reserve_early_are_no_fault_of_the_default_one(tmp_path):
    small, default = rp.Buffer(40, mean_episode_length=40), rp.Buffer(40)
    state = helpers.filled(small, one_step_episodes(100))
    assert small.stats(state)["left_early"] > 0
    rp.save(tmp_path, small, state)
    default.check(rp.load(tmp_path, default)[1])


@pytest.fixture
def saved_with_a_capped_reserve(tmp_path, shrink):
    """Saves a default buffer as release 0.2 did, if 256 MB were little. It has fallen short."""
    shrink(capped_reserve_bytes=1)

    def save(version=3):
        buffer = rp.Buffer(40)
        own = layout_of(buffer, helpers.EXAMPLE)
        capped = dataclasses.replace(own, frames=layout.capped_frames(own, 1))
        state = jax.jit(buffer.extend)(init_with_layout(buffer, capped), one_step_episodes(100))
        rp.save(tmp_path, buffer, state)
        entries = json.loads((tmp_path / "manifest.json").read_text())
        del entries["capped_reserve"], entries["crc32"]
        (tmp_path / "manifest.json").write_text(manifest.dumps(entries | {"version": version}))
        return buffer, state

    return save


@pytest.mark.thorough
@pytest.mark.parametrize("given", [False, True], ids=["saved settings", "equal buffer"])
def test_a_capped_reserve_needs_no_more_memory_however_often_it_is_saved(
    tmp_path, saved_with_a_capped_reserve, given
):
    own, state = saved_with_a_capped_reserve()
    for _ in range(2):
        buffer, restored = rp.load(tmp_path, own if given else None)
        assert buffer == own and restored.store.layout == state.store.layout
        assert_same(contents(buffer, restored), contents(buffer, state))
        rp.save(tmp_path, buffer, restored)


def test_a_capped_reserve_keeps_its_size_in_a_folder(
    tmp_path_factory, saved_with_a_capped_reserve, tmp_path
):
    buffer, state = saved_with_a_capped_reserve()
    folder = tmp_path_factory.mktemp("replay")
    rp.Replay.load(tmp_path, folder=folder).close()
    with rp.Replay(buffer, folder=folder) as replay:
        frames = replay.run(jax.jit(lambda state: (state, state.store.layout.frames)))
        assert frames == state.store.layout.frames and len(replay) == buffer.size(state)


@pytest.mark.thorough
@pytest.mark.parametrize("buffer", [rp.Buffer(40, mean_episode_length=1), rp.Buffer(50)], ids=str)
def test_other_settings_lift_the_cap_of_a_saved_reserve(
    tmp_path, saved_with_a_capped_reserve, buffer
):
    saved_with_a_capped_reserve()
    state = buffer.extend(rp.load(tmp_path, buffer)[1], one_step_episodes(100))
    assert buffer.size(state) == buffer.capacity


@pytest.mark.thorough
def test_a_default_reserve_is_restored_whole(tmp_path, shrink):
    shrink(capped_reserve_bytes=1)
    buffer, state = again(tmp_path, rp.Buffer(40), rp.Buffer(40).init(helpers.EXAMPLE))
    assert buffer.size(buffer.extend(state, one_step_episodes(100))) == 40


@pytest.mark.parametrize("version", [2, 3])
def test_a_capped_reserve_that_ran_out_stays_a_fault_unless_it_was_an_earlier_releases(
    tmp_path, saved_with_a_capped_reserve, version
):
    buffer, state = saved_with_a_capped_reserve(version)
    _, restored = rp.load(tmp_path)
    assert buffer.size(restored) == buffer.size(state) < 40
    if version == 3:
        with pytest.raises(ValueError, match="were evicted before the buffer was full"):
            buffer.check(restored)
    else:
        buffer.check(restored)


@pytest.mark.parametrize("part_bytes", [1, 2**20])
def test_restored_frames_take_the_room_that_they_took(tmp_path, shrink, part_bytes):
    """Each episode starts where the last ended, so none of them draws on the reserve."""
    shrink(part_bytes=part_bytes)
    buffer = rp.Buffer(40, mean_episode_length=40)
    steps = helpers.episode(range(41)).replace(terminated=np.ones((40, 1), bool))
    state = helpers.filled(buffer, steps)
    _, restored = again(tmp_path, buffer, state)
    assert buffer.size(restored) == 40
    assert_same(contents(buffer, restored), contents(buffer, state))


@pytest.mark.thorough
def test_many_envs_of_any_sizes_are_added_many_at_a_time(tmp_path, monkeypatch, shrink):
    shrink(part_bytes=20_000)
    rng, buffer = np.random.default_rng(0), make(512, sampler=rp.Prioritized())
    steps = jax.tree.map(lambda *x: np.stack(x * 64, 1), *(stream(i, 20) for i in range(8)))
    mask = np.arange(20)[:, None] < rng.choice([0, 0, 1, 5, 12, 20], 512)
    state = buffer.extend(buffer.init(EXAMPLE), steps, mask=mask, priority=rng.random((20, 512)))
    blocks, add_block = [], parts.add_block
    monkeypatch.setattr(parts, "add_block", lambda *x: blocks.append(1) or add_block(*x))
    _, restored = again(tmp_path, buffer, state)
    assert len(blocks) == len(list(tmp_path.glob("data-*/part-*"))) > 4
    assert_same(contents(buffer, restored), contents(buffer, state))
    assert_same(*(buffer.sample(x, KEY, 32) for x in (restored, state)))


@pytest.mark.thorough
def test_another_frame_stack_holds_the_same_steps_with_its_own_sharing(tmp_path):
    buffer, plain = make(), rp.Buffer(24, 2)
    state = played(buffer)
    _, restored = again(tmp_path, plain, again(tmp_path, buffer, state, plain)[1], buffer)
    assert_same(contents(buffer, restored), contents(buffer, state))
    written = restored.store.cursor.frame.tolist()
    assert written == again(tmp_path, buffer, state)[1].store.cursor.frame.tolist()


@pytest.mark.thorough
@pytest.mark.parametrize("stack", [None, rp.FrameStack(3, axis=-1)])
def test_a_state_is_saved_with_the_reserve_and_the_stacks_that_it_has(tmp_path, stack):
    maker = rp.Buffer(200, mean_episode_length=1, frame_stack=stack)
    obs = np.arange(1200.0).reshape(2, 200, 1, 3)[..., [0, 1, 1]]
    steps = helpers.episode(range(201)).replace(obs=obs[0], next_obs=obs[0][..., [1, 2, 0]])
    state = helpers.filled(maker, steps)
    loaded, restored = again(tmp_path, rp.Buffer(200), state)
    assert (loaded, loaded.size(restored)) == (maker, 200)
    assert_same(contents(maker, restored), contents(maker, state))


def test_case_22_a_half_filled_buffer_keeps_its_capacity(tmp_path):
    buffer = rp.Buffer(8)
    state = helpers.filled(buffer, *(helpers.column([x]) for x in (1, 2, 3)))
    loaded, restored = again(tmp_path, buffer, state)
    for x in (4, 5):
        state, restored = (buffer.extend(s, helpers.column([x])) for s in (state, restored))
    assert (loaded.capacity, loaded.size(restored)) == (8, 5)
    assert_same(loaded.sample(restored, KEY, 32), buffer.sample(state, KEY, 32))


@pytest.mark.thorough
def test_case_23_a_reset_after_a_resume_joins_nothing(tmp_path):
    def stacked(a, b, c):
        frames = np.array([[[0, a]], [[a, b]], [[b, c]]], np.float32)
        return helpers.episode([a, b, c], [a, b]).replace(obs=frames[:-1], next_obs=frames[1:])

    buffer = rp.Buffer(8, view=rp.NStep(3, gamma=1), frame_stack=rp.FrameStack(2))
    buffer, state = again(tmp_path, buffer, helpers.filled(buffer, stacked(0, 1, 2)))
    data = buffer.read(buffer.extend(state, stacked(10, 11, 12)), helpers.at(0, 1, 2, 3)).data
    assert data.reward.tolist() == [1, 1, 21, 11]
    assert data.obs.tolist() == [[0, 0], [0, 1], [0, 10], [10, 11]]
    assert data.next_obs.tolist() == [[1, 2], [1, 2], [11, 12], [11, 12]]


@pytest.mark.parametrize("background", [False, True])
def test_case_25_inside_a_running_event_loop(tmp_path, background):
    buffer = make()
    state = played(buffer)

    async def cell():
        rp.save(tmp_path / "données à moi", buffer, state, background=background)
        return rp.load(tmp_path / "données à moi")

    assert_same(contents(*asyncio.run(cell())), contents(buffer, state))


@pytest.mark.parametrize("background", [False, True])
def test_the_state_can_be_donated_as_soon_as_save_returns(tmp_path, monkeypatch, background):
    buffer, go, run = make(), threading.Event(), threading.Thread.run
    if background:
        monkeypatch.setattr(threading.Thread, "run", lambda thread: go.wait(60) and run(thread))
    state = played(buffer)
    addresses = {x.unsafe_buffer_pointer() for x in jax.tree.leaves(state)}
    saving = rp.save(tmp_path, buffer, state, background=background)
    state = jax.block_until_ready(fed(buffer, state, 0, 31, 43))
    assert {x.unsafe_buffer_pointer() for x in jax.tree.leaves(state)} == addresses
    assert saving.done() != background
    go.set()
    saving.result()
    assert_same(contents(*rp.load(tmp_path)), contents(buffer, played(buffer)))


@pytest.mark.thorough
def test_too_small_a_capacity_is_refused_or_keeps_the_newest_if_told(tmp_path):
    buffer, small = make(), rp.Buffer(10, 2)
    state = played(buffer, (31, 5))
    with pytest.raises(ValueError, match=r"12 steps, .* 5 per env.* capacity of 24.* drop_oldest"):
        again(tmp_path, buffer, state, small)
    loaded, restored = rp.load(tmp_path, small, drop_oldest=True)
    assert loaded is small
    expected = jax.tree.map(lambda x: np.stack([x[0, 7:], x[1, :5]]), contents(buffer, state))
    assert_same(contents(small, restored), expected)

    _, grown = again(tmp_path, small, restored, buffer)
    assert_same(jax.tree.map(lambda x: x[:, :5], contents(buffer, grown)), expected)


@pytest.mark.thorough
def test_too_little_room_for_frames_is_refused_or_keeps_the_newest_if_told(tmp_path):
    buffer, tight = rp.Buffer(200, mean_episode_length=1), rp.Buffer(200, mean_episode_length=200)
    steps = helpers.episode(range(201))
    state = helpers.filled(buffer, steps.replace(next_obs=-steps.next_obs))
    with pytest.raises(ValueError, match=r"200 steps, .* frames of only 109.* drop_oldest=True"):
        again(tmp_path, buffer, state, tight)
    batch = contents(*rp.load(tmp_path, tight, drop_oldest=True))
    assert batch.data.obs[batch.valid].tolist() == list(range(91, 200))


@pytest.mark.thorough
def test_the_buffer_given_to_save_gets_every_step_back_whatever_room_the_state_had(tmp_path):
    maker, tight = rp.Buffer(200, mean_episode_length=1), rp.Buffer(200, mean_episode_length=200)
    steps = helpers.episode(range(201))
    state = helpers.filled(maker, steps.replace(next_obs=-steps.next_obs))
    expected = contents(maker, state)
    for _ in range(2):
        loaded, state = again(tmp_path, tight, state, tight)
        assert loaded is tight
        assert_same(contents(tight, state), expected)


@pytest.mark.thorough
def test_a_samplers_state_goes_only_to_its_own_class_unless_told(tmp_path):
    def buffer_of(module, name="Mine", base=rp.Prioritized):
        return rp.Buffer(2, sampler=type(name, (base,), {"__module__": module})(alpha=1))

    def priorities(buffer, **options):
        state = rp.load(tmp_path, buffer, **options)[1]
        return [round(x, 3) for x in buffer.priorities(state, helpers.at(0, 1)).tolist()]

    ours, theirs = buffer_of("ours"), buffer_of("theirs")
    rp.save(tmp_path, ours, helpers.filled(ours, helpers.column([0, 0]), priority=[[2], [3]]))
    assert priorities(ours) == priorities(buffer_of("x", "Child", type(ours.sampler))) == [2, 3]
    with pytest.raises(ValueError, match=r"ours.Mine, but .* theirs.Mine.* sampler_state="):
        rp.load(tmp_path, theirs)
    assert priorities(theirs, sampler_state="restore") == [2, 3]
    assert priorities(theirs, sampler_state="reset") == [1, 1]

    plain = rp.Buffer(2, sampler=rp.Prioritized())
    rp.save(tmp_path, plain, plain.init(0))
    namesake = type("Prioritized", (rp.Uniform,), {"init_state": lambda _, n, __: jnp.zeros(n)})
    with pytest.raises(ValueError, match=r"that of a jaxreplay\..*Prioritized, but"):
        rp.load(tmp_path, rp.Buffer(2, sampler=namesake()))
    with pytest.raises(ValueError, match=r"do not fit .* sampler_state='reset'"):
        rp.load(tmp_path, rp.Buffer(2, sampler=namesake()), sampler_state="restore")


@pytest.mark.thorough
def test_another_view_and_sampler_act_as_if_they_had_been_there(tmp_path):
    buffer, other = make(), make(view=VIEWS["episodes"], sampler=SAMPLERS["prioritized"])
    _, restored = again(tmp_path, buffer, played(buffer), other)
    assert_same(other.sample(restored, KEY, 32), other.sample(played(other), KEY, 32))
    _, back = again(tmp_path, other, restored, buffer)
    assert_same(buffer.sample(back, KEY, 32), buffer.sample(played(buffer), KEY, 32))


@pytest.mark.thorough
def test_priorities_are_converted_to_another_alpha(tmp_path):
    buffer = rp.Buffer(4, sampler=rp.Prioritized(0.5, epsilon=1))
    state = helpers.filled(buffer, helpers.column([0, 1, 2]), priority=[[1], [2], [3]])
    other = rp.Buffer(4, sampler=rp.Prioritized(1, epsilon=0))
    _, state = again(tmp_path, buffer, state, other)
    batch = other.sample(other.extend(state, helpers.column([3])), KEY, 32)
    assert set(batch.data.tolist()) == {0, 1, 2, 3}
    np.testing.assert_allclose(batch.probability, np.array([1, 2, 3, 3])[batch.data] / 9, rtol=1e-5)


@pytest.mark.thorough
@pytest.mark.parametrize("steps", helpers.quick_for([5, 12, 30], 0))
def test_priorities_follow_their_steps_into_another_capacity(tmp_path, steps):
    buffer = make(sampler=SAMPLERS["prioritized"], skip_oldest=2)
    state = played(buffer)
    index = contents(buffer, state).index
    state = buffer.update_priorities(state, index, 1.0 + index.position + 100 * index.env)
    other = make(steps=steps, sampler=SAMPLERS["prioritized"], skip_oldest=1)
    _, restored = again(tmp_path, buffer, state, other, drop_oldest=steps < 12)
    assert rp.load(tmp_path)[0] == buffer
    kept = other.read(restored, index).valid
    assert kept.sum() == min(steps, 12) + min(steps, 7)
    assert_same(other.priorities(restored, index), buffer.priorities(state, index) * kept)
    batch = other.sample(restored, KEY, 4096)
    assert len(set(other.priorities(restored, batch.index).tolist())) == kept.sum() - 2


@pytest.mark.thorough
def test_a_queue_resumes_at_its_read_cursor(tmp_path):
    queue = rp.Queue(24, 2)
    state, _ = queue.pop(played(queue, (4, 9)), 4)
    loaded, restored = again(tmp_path, queue, state)
    assert loaded == queue
    assert queue.sizes(restored).tolist() == [0, 5]
    # Env 0 is empty, but its next step continues an episode.
    _, restored = again(tmp_path, queue, restored)
    found, expected = (queue.pop(fed(queue, x, 0, 4, 8), 4)[1] for x in (restored, state))
    assert_same(found, expected)
    assert not found.data.first[0, 0]

    assert make().sizes(rp.load(tmp_path, make())[1]).tolist() == [0, 5]
    with pytest.raises(ValueError, match="5 unread steps, which a queue never drops"):
        rp.load(tmp_path, rp.Queue(8, 2))


@pytest.mark.thorough
def test_containers_and_odd_leaves_need_no_example(tmp_path):
    record = {
        "a/b é": (np.array([[[1, 2]]], np.int8), [np.zeros((1, 1, 0, 2), np.float32), None]),
        "ordered": collections.OrderedDict(z=np.array([[True]]), a={3: np.float16([[np.nan]])}),
        "ours": rp.Index(helpers.column([16777217]), helpers.column([2**32 - 1], np.uint32)),
    }
    buffer = rp.Buffer(1, donate=False)
    loaded, state = again(tmp_path, buffer, helpers.filled(buffer, record))
    assert loaded == buffer
    assert_same(buffer.read_all(state).data, record)


def test_classes_of_your_own_are_asked_for(tmp_path):
    @dataclasses.dataclass(frozen=True)
    class Mine(rp.custom.View):
        def read(self, steps):
            return steps.record(), steps.held

    Pair = collections.namedtuple("Pair", "x y")
    buffer, record = rp.Buffer(1, view=Mine()), Pair(helpers.column([1]), helpers.column([2]))
    rp.save(tmp_path, buffer, helpers.filled(buffer, record))
    with pytest.raises(ValueError, match=r"Mine, which cannot be rebuilt.* load\(path, buffer\)"):
        rp.load(tmp_path)
    with pytest.raises(ValueError, match=r"Pair, which cannot be rebuilt.* example=record"):
        rp.load(tmp_path, buffer)
    assert_same(buffer.read_all(rp.load(tmp_path, buffer, example=Pair(0, 0))[1]).data, record)


def test_frames_are_stored_once_and_empty_space_is_not(tmp_path, shrink):
    shrink(chunk_bytes=2**16)
    frames = np.random.default_rng(0).integers(0, 256, (44, 1000), np.uint8)
    stacks = frames[np.arange(41)[:, None, None] + np.arange(4)]
    steps = helpers.episode(range(41)).replace(obs=stacks[:-1], next_obs=stacks[1:])
    buffer = rp.Buffer(1000, frame_stack=rp.FrameStack(4))
    rp.save(tmp_path, buffer, helpers.filled(buffer, steps))
    (part,) = tmp_path.glob("data-*/part-*")
    saved = tensorstore.open({"driver": "zarr3", "kvstore": f"file://{part}/frames_0/"}).result()
    np.testing.assert_array_equal(saved.read().result(), frames)
    assert sum(x.stat().st_size for x in tmp_path.rglob("*") if x.is_file()) < 1.2 * frames.nbytes


def test_the_state_is_a_plain_pytree_in_your_own_orbax_checkpoint(tmp_path):
    buffer = make(sampler=SAMPLERS["prioritized"])
    state = played(buffer)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", {"replay": state, "step": 7})
        target = {"replay": buffer.init(EXAMPLE), "step": 0}
        restored = checkpointer.restore(tmp_path / "run", target)["replay"]
    assert_same(jax.tree.leaves(restored), jax.tree.leaves(state))
    assert buffer.sizes(restored).tolist() == [12, 7]


@pytest.mark.thorough
@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_checkpoint_of_each_format_opens(version):
    """Never rewrite a fixture: a new version of the format gets one of its own beside it."""
    folder = Path(__file__).with_name(f"format-{version}")
    assert json.loads((folder / "manifest.json").read_text())["version"] == version
    buffer, state = rp.load(folder)
    assert buffer == rp.Buffer(
        8,
        2,
        view=rp.Sequences(1, episodes="pad", stride=2),
        sampler=rp.Prioritized(alpha=0.5, epsilon=0),
        frame_stack={"image": rp.FrameStack(2)},
    )
    batch = contents(buffer, state)
    assert batch.valid.tolist() == [[True] * 4, [True, False, False, False]]
    assert batch.index.position[0].tolist() == [1, 2, 3, 4]
    data = jax.tree.map(lambda x: x[batch.valid].tolist(), batch.data)
    assert data.obs == {"image": [[0, 1], [1, 2], [7, 7], [7, 8], [20, 20]]}
    assert data.next_obs == {"image": [[1, 2], [2, 3], [7, 8], [5, 9], [20, 21]]}
    assert (data.action, data.reward) == ([1, 2, 3, 4, 0], [0.5, 1, 1.5, 2, 0])
    assert data.first == [False, False, True, False, True]
    assert data.truncated == [False, True, False, False, False]
    assert data.terminated == [False, False, False, False, True]
    # Strides count from an episode's first step, though that has left.
    batch = jax.device_get(buffer.sample(state, KEY, 32))
    chances = dict(zip(batch.data.action[:, 0].tolist(), batch.probability, strict=True))
    assert chances == {0: 1 / 8, 2: 3 / 8, 3: 4 / 8}


@pytest.mark.thorough
@pytest.mark.parametrize("given", [False, True], ids=["saved settings", "equal buffer"])
def test_many_short_rings_of_format_1_open_whole_and_save_whole(given, tmp_path):
    """The fixture has 512 envs of 4 one-step episodes."""
    own = rp.Buffer(4 * 512, 512)
    folder = Path(__file__).with_name("format-1-short-rings")
    buffer, state = rp.load(folder, own if given else None)
    rp.save(tmp_path, buffer, state)
    assert buffer == own
    for loaded in (state, rp.load(tmp_path)[1], rp.load(tmp_path, own)[1]):
        batch = buffer.read_all(loaded)
        assert batch.valid.all() and (batch.data.obs == np.arange(4)).all()


def test_a_checkpoint_of_format_4_opens_with_its_window_and_without_next_obs():
    buffer, state = rp.load(Path(__file__).with_name("format-4"))
    view, stack = rp.Window({"obs": [-1, 0], "action": range(3)}), rp.FrameStack(2)
    assert buffer == rp.Buffer(6, view=view, sampler=rp.Recency(2), frame_stack=stack)
    steps = buffer.read_all(state, trajectory=True).data
    assert steps.obs[0, :5].tolist() == [[1, 1], [1, 2], [2, 3], [7, 7], [7, 8]]
    assert steps.first[0, :5].tolist() == [1, 0, 0, 1, 0] and steps.next_obs is None


@pytest.mark.thorough
def test_a_compressed_buffer_of_format_2_opens_whole_though_its_settings_give_less_room(tmp_path):
    own = rp.Buffer(60, compression=rp.ChangedTiles(4), mean_episode_length=1)
    for folder in (Path(__file__).with_name("format-2-short-of-tiles"), tmp_path):
        _, state = rp.load(folder, own)
        batch = contents(own, state)
        obs = batch.data.obs[batch.valid]
        assert (len(obs), zlib.crc32(obs.tobytes())) == (14, 311328235)
        rp.save(tmp_path, own, state)


def test_the_reserve_of_many_short_rings_is_the_same_in_each_shard(tmp_path):
    one = rp.Buffer(4 * 512, 512)
    many = one.shard(jax.make_mesh((4,), ("x",)), "x")
    example = rp.Transition(0, 0, 0.0, False, False, 0)
    rp.save(tmp_path, one, one.init(example))
    assert jax.tree.structure(rp.load(tmp_path, many)[1]) == jax.tree.structure(many.init(example))


@pytest.mark.thorough
def test_the_bits_of_a_bfloat16_nan_are_restored(tmp_path):
    bits, buffer = np.full((2, 1, 3), 0x7FA3, np.uint16), rp.Buffer(2)
    x, flag = bits.view(jax.numpy.bfloat16), np.zeros((2, 1), bool)
    steps = rp.Transition(x, x, x, flag, flag, x)
    state = buffer.extend(buffer.init(jax.tree.map(lambda x: x[0, 0], steps)), steps)
    rp.save(tmp_path, buffer, state)
    data = buffer.read_all(rp.load(tmp_path)[1], time_major=True).data
    for leaf in data.obs, data.action, data.next_obs:
        np.testing.assert_array_equal(np.asarray(leaf).view(np.uint16), bits)
