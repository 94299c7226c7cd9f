"""Steps whose `next_obs` is None, in the calls that the list model does not drive."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxreplay as rp
from tests.helpers import EXAMPLE, KEY, at, episode, filled, held
from tests.twin import TILES, WINDOWS, Twin

pytestmark = pytest.mark.usefixtures("quick_compiles")
LOGGED = EXAMPLE.replace(next_obs=None)
STACKS = {"pixels": rp.FrameStack(3, axis=-1), "state": None}


def logged(buffer):
    """Two steps each of an episode that is truncated, one that terminates and one that is open."""
    ends = ([1, 2, 0], "truncated"), ([3, 4, 0], "terminated"), ([5, 6, 0], None)
    return filled(buffer, *(episode(x, [1, 10], end).replace(next_obs=None) for x, end in ends))


def test_nothing_bootstraps_from_an_observation_that_the_env_did_not_give():
    buffer = rp.Buffer(8, view=rp.NStep(3, 0.5))
    state = logged(buffer)
    batch = buffer.read(state, at(*range(6)))
    assert batch.valid.tolist() == [1, 0, 1, 1, 1, 0]
    assert batch.data.reward.tolist() == [1, 0, 6, 10, 1, 0]
    assert batch.data.discount.tolist() == [0.5, 0, 0, 0, 0.5, 0]
    assert batch.data.next_obs.tolist() == [2, 0, 0, 0, 6, 0]
    for view in None, rp.Items():
        sampled = buffer.sample(state, KEY, 64, view=view)
        assert set(sampled.data.obs.tolist()) == {1, 3, 4, 5} and sampled.valid.all()
    assert held(buffer, state).reward == [1, 10] * 3 and held(buffer, state).next_obs is None
    assert buffer.describe(state).returns.tolist() == [11, 11]
    assert [x.obs.tolist() for x in rp.export_episodes(buffer, state)] == [[1, 2], [3, 4], [5, 6]]
    later = buffer.future(state, KEY, at(0, 2, 4), clip=True)
    assert later.position.tolist() == [1, 3, 5]
    buffer.check(state)


def test_reading_at_any_step_gives_its_obs():
    buffer = rp.Buffer(8)
    batch = buffer.read(logged(buffer), at(*range(7)))
    assert batch.data.obs.tolist() == [1, 2, 3, 4, 5, 6, 0]
    assert batch.valid.tolist() == batch.weight.tolist() == [1, 0, 1, 1, 1, 0, 0]


@pytest.mark.parametrize("kept", ["checkpoint", "folder"])
@pytest.mark.parametrize("view", [rp.NStep(3, 1.0), rp.Episodes(4)], ids=str)
def test_a_resumed_run_does_not_continue_an_episode_of_the_last(view, kept, tmp_path):
    buffer = rp.Buffer(16 * 8, 16, view=view)
    steps = np.arange(3.0)[:, None].repeat(16, 1)
    with rp.Replay(buffer, folder=tmp_path if kept == "folder" else None) as replay:
        replay.extend(rp.Transition(steps, 0, 1.0, False, False))
        if kept == "checkpoint":
            replay.save(tmp_path)
    with (
        rp.Replay(buffer, folder=tmp_path) if kept == "folder" else rp.Replay.load(tmp_path) as new
    ):
        new.add(rp.Transition(steps[0] + 100, 0, 1.0, False, False))
        new.check()
        new.add(rp.Transition(steps[0] + 101, 0, 1.0, False, False))
        data = new.read(at(0, 1, 3), view=rp.NStep(3, 1.0)).data
        assert (data.reward.tolist(), data.next_obs.tolist()) == ([2, 1, 1], [2, 2, 101])
        assert new.num_drawable() == 16 * (3 if isinstance(view, rp.NStep) else 1)


def test_a_mismatch_is_refused_before_anything_is_written():
    for example, other, message in (
        (LOGGED, EXAMPLE, "has a next_obs, but this buffer's steps have none"),
        (EXAMPLE, LOGGED, "next_obs is None, but this buffer stores a next_obs"),
    ):
        buffer, replay = rp.Buffer(8), rp.Replay(rp.Buffer(8))
        state = buffer.add(buffer.init(example), example)
        replay.add(example)
        with pytest.raises(ValueError, match=message):
            buffer.add(state, other)
        for options in {}, {"env": 0}:
            with pytest.raises(ValueError, match=message):
                replay.add(other, **options)
        assert buffer.size(state) == len(replay) == 1


def test_what_needs_a_final_observation_is_refused_by_name():
    buffer = rp.Buffer(8)
    state = logged(buffer)
    batch = buffer.sample(state, KEY, 2)
    for name, call in {
        "hindsight": lambda: rp.hindsight(buffer, state, KEY, batch, reward_fn=min),
        "Window": lambda: buffer.read(state, at(0), view=rp.Window({"next_obs": 0})),
        "normalizer": lambda: buffer.normalizer(state, "next_obs"),
    }.items():
        with pytest.raises(ValueError, match=f"{name}.* needs each episode's final observation"):
            call()


def test_it_needs_no_reserve_and_an_add_reads_no_observation():
    obs = jax.ShapeDtypeStruct((100, 100), np.uint8)
    buffer, example = rp.Buffer(10_000, view=rp.Window({"obs": 0})), LOGGED.replace(obs=obs)
    assert buffer.nbytes(example) < 1.02 * 10_000 * obs.size
    for record, compares in (example, False), (example.replace(next_obs=obs), True):
        state = jax.eval_shape(lambda x=record: buffer.init(x))
        step = jax.tree.map(
            lambda x: np.zeros((1, *np.shape(x)), np.result_type(x.dtype if x is obs else x)),
            record,
        )
        assert ("xor" in jax.jit(buffer.add).lower(state, step).as_text()) == compares


def test_a_queue_gives_every_step_as_it_was_added():
    queue = rp.Queue(6)
    state, batch = queue.pop(logged(queue), 6)
    assert batch.data.obs.tolist() == [[1, 2, 3, 4, 5, 6]] and batch.data.next_obs is None
    queue.check(state)


def test_a_summary_covers_each_frame_once():
    frames = np.float32([[1, 2], [2, np.nan], [np.nan, 4], [np.nan, -9], [-9, 5]])[:, None]
    buffer = rp.Buffer(8, frame_stack=rp.FrameStack(2))
    state = buffer.init(LOGGED.replace(obs=frames[0, 0]))
    state = buffer.extend(state, LOGGED.replace(obs=frames))
    with pytest.warns(UserWarning, match=r"record\.obs holds 2 NaN values"):
        buffer.check(state)


SETTINGS = [
    pytest.param(
        {"view": WINDOWS[2], "frame_stack": STACKS, "mean_episode_length": 21}, id="stack"
    ),
    pytest.param({"view": rp.NStep(2, 0.5), "sampler": rp.Prioritized(0.7, 0.6, 0.1)}, id="plain"),
    pytest.param(
        {"sampler": rp.Recency(3), "frame_stack": STACKS, "compression": TILES}, id="tiles"
    ),
]


@pytest.mark.thorough
@pytest.mark.parametrize("settings", SETTINGS)
def test_a_checkpoint_and_a_folder_keep_the_steps_and_their_episodes(
    settings, tmp_path, monkeypatch
):
    monkeypatch.setattr("jaxreplay.io.checkpoints.parts.PART_BYTES", 2000)
    twin = Twin(rp.Buffer(3 * 21, 3, **settings), seed=1, next_obs=False)
    twin.play(["extend", "add", "update", "extend_unmasked"])
    rp.save(tmp_path / "saved", twin.buffer, twin.state)
    buffer, twin.state = rp.load(tmp_path / "saved")
    assert buffer == twin.buffer
    twin.compare()
    twin.state = rp.load(
        tmp_path / "saved", dataclasses.replace(buffer, frame_stack=None, compression=None)
    )[1]
    twin.compare()

    rp.Replay.load(tmp_path / "saved", folder=tmp_path / "folder").close()
    with rp.Replay(buffer, folder=tmp_path / "folder") as replay:
        assert replay.num_drawable() == len(twin.model.drawable(buffer.view))
        batch = replay.sample(64)
        assert batch.valid.all()
        twin.compare_rows(batch, range(64))
