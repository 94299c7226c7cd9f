"""A folder holds what a buffer in memory holds, whatever happens to its process or its disk."""

import dataclasses
import errno
import fcntl
import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pytest

import jaxreplay as rp
from jaxreplay.io import persistence
from jaxreplay.replay import folder as folders
from jaxreplay.replay import folder_files, folder_programs
from tests.helpers import KEY, quick_for, starting_at
from tests.replay import folder_script as script
from tests.replay.folder_script import BUFFERS, assert_same, in_memory
from tests.twin import VIEWS, Twin

pytestmark = pytest.mark.usefixtures("quick_compiles", "only_asked_flushes")


def opened(path, buffer):
    return folders.Folder(path, buffer, lambda: None)


def played(path, kind, stop):
    folder = opened(path, BUFFERS[kind])
    script.play(kind, folder.buffer, folder.init(script.example(kind)), 0, stop)
    return folder


def contents(path):
    return {x.name: (x.read_bytes(), x.stat().st_mtime_ns) for x in path.iterdir()}


def disk_of(path):
    return sum(512 * x.stat().st_blocks for x in Path(path).iterdir())


def assert_reopens_as(path, kind, stop):
    folder = opened(path, BUFFERS[kind])
    assert_same(folder.state, in_memory(kind, stop))
    folder.close()


@pytest.fixture
def flushed(tmp_path):
    folder = played(tmp_path, "plain", 12)
    folder.flush()
    folder.close()
    return tmp_path


@pytest.mark.parametrize("kind", quick_for(BUFFERS, 0))
def test_it_follows_a_buffer_in_memory_and_reopens_at_its_last_flush(kind, tmp_path):
    folder, buffer = played(tmp_path, kind, 40), BUFFERS[kind]
    expected = in_memory(kind, 40)
    assert_same(folder.state, expected)
    assert_same(folder.buffer.sample(folder.state, KEY, 8), buffer.sample(expected, KEY, 8))
    folder.flush()
    script.play(kind, folder.buffer, folder.state, 40, 80)  # It laps the rings, and clears them.
    folder.close()

    folder = opened(tmp_path, dataclasses.replace(buffer))
    assert_same(folder.state, expected)
    script.play(kind, folder.buffer, folder.state, 40, 44)
    assert_same(folder.state, script.play(kind, buffer, expected, 40, 44))
    folder.close()


@pytest.mark.thorough
@pytest.mark.parametrize("view", quick_for([VIEWS[k] for k in (8, 3, 5, 6)], 0), ids=str)
def test_reopening_finds_the_starts_and_the_priorities_again(view, tmp_path, monkeypatch):
    monkeypatch.setattr(folder_programs, "_MAX_BLOCK_STEPS", 3 * 4)
    sampler, stacks = rp.Prioritized(0.7, 0.6, 0.1), {"pixels": rp.FrameStack(3, -1), "state": None}
    settings = {"frame_stack": stacks, "mean_episode_length": 21, "skip_oldest": 2}
    buffer = rp.Buffer(3 * 21, 3, view=view, sampler=sampler, **settings)
    for seed in range(3):
        twin, path = Twin(buffer, seed), tmp_path / str(seed)
        folder = opened(path, buffer)
        folder.init(twin.example)
        twin.state = starting_at(folder.state, twin.model.count[0])
        for call in ["add", "extend", "update", "write", "add", "extend", "clear", "add", "add"]:
            twin.buffer = folder.buffer
            twin.play([call])
            folder.flush()
            folder.close()
            folder = opened(path, buffer)
            assert_same(folder.state, twin.state)
            twin.state = folder.state
        folder.close()


@pytest.mark.thorough
@pytest.mark.parametrize("sampler", quick_for([rp.Uniform(maskable=True), rp.Prioritized()], 0))
def test_hidden_steps_stay_hidden(sampler, tmp_path):
    buffer = rp.Buffer(8, sampler=sampler, skip_oldest=1)
    x = np.arange(10)[:, None, None] * np.ones(40, np.int32)
    with rp.Replay(buffer, folder=tmp_path) as replay:
        replay.extend(x, drawable=x[..., 0] % 2 == 0)
        replay.set_drawable(rp.Index(0, np.array([4, 5])), np.array([False, True]))
    with rp.Replay(buffer, seed=0, folder=tmp_path) as replay:
        assert replay.num_drawable() == 3
        assert set(replay.sample(200).data[:, 0].tolist()) == {5, 6, 8}


def test_only_large_leaves_have_files_and_opening_does_not_rewrite_them(flushed):
    files = {"leaf-1.bin", "leaf-2.bin"}  # Not the action, nor the tag of 9 bytes.
    assert set(before := contents(flushed)) == files | {"jaxreplay.json", "state-1", "undo-1"}
    folder = opened(flushed, BUFFERS["plain"])
    folder.flush()
    folder.close()
    assert all(contents(flushed)[name] == before[name] for name in files)


def test_a_folder_that_was_never_flushed_reopens_empty(tmp_path):
    played(tmp_path, "plain", 3).close()
    assert_reopens_as(tmp_path, "plain", 0)


def test_it_flushes_by_itself_to_keep_the_undo_log_short(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "_LEAST_BACKLOG_BYTES", 1)
    folder = played(tmp_path, "plain", 8)
    folder.flush()
    script.play("plain", folder.buffer, folder.state, 8, 10)
    folder.close()
    assert_reopens_as(tmp_path, "plain", 9)


@pytest.mark.thorough
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("kind", quick_for(BUFFERS, 0, 1))
def test_a_folder_of_any_format_opens_whole_and_goes_on(kind, version, tmp_path):
    """If this fails, the layout of a state has changed: see `folder_format`."""
    shutil.unpack_archive(Path(__file__).with_name(f"folder-format-{version}.zip"), tmp_path)
    folder, done = opened(tmp_path / kind, BUFFERS[kind]), script.FIXTURE_CALLS
    assert_same(folder.state, in_memory(kind, done))
    script.play(kind, folder.buffer, folder.state, done, done + 4)
    assert_same(folder.state, in_memory(kind, done + 4))
    folder.close()
    assert_reopens_as(tmp_path / kind, kind, done)
    folder = opened(tmp_path / kind, BUFFERS[kind])
    script.play(kind, folder.buffer, folder.state, done, done + 2)
    folder.flush()
    folder.close()
    assert_reopens_as(tmp_path / kind, kind, done + 2)
    assert json.loads((tmp_path / kind / "jaxreplay.json").read_text())["version"] == 2


@pytest.mark.thorough
def test_a_large_folder_of_format_1_keeps_its_smaller_reserve(tmp_path):
    """Release 0.2 gave the 100,000 steps of these 8 kB observations 33,555 spare frames."""
    with tarfile.open(Path(__file__).with_name("folder-format-1-large.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    size = (tmp_path / "frames-0.bin").stat().st_size
    for held in 3, 4:
        with rp.Replay(rp.Buffer(100_000), folder=tmp_path) as replay:
            steps = replay.read(rp.Index(0, np.arange(held))).data
            assert len(replay) == held and steps.next_obs[:, 0].tolist() == [1, 2, 3, 4][:held]
            obs = np.full(2000, held, np.float32)
            replay.add(rp.Transition(obs, 0, 0.0, False, False, obs + 1), env=0)
    assert (tmp_path / "frames-0.bin").stat().st_size == size < 1.1e9


@pytest.mark.parametrize("version", [1, 2])
def test_a_flipped_bit_in_the_undo_log_is_refused(version, tmp_path):
    shutil.unpack_archive(Path(__file__).with_name(f"folder-format-{version}.zip"), tmp_path)
    (log,) = (path := tmp_path / "plain").glob("undo*")
    # Only format 2 can tell a last entry that is damaged from one that a kill has torn.
    for place in [0, 9, 30, 100, *[-1] * (version > 1)]:
        flip(log, place)
        before = contents(path)
        with pytest.raises(ValueError, match=r"damaged: .*undo"):
            opened(path, BUFFERS["plain"])
        assert contents(path) == before
        flip(log, place)
    with open(log, "ab") as file:  # An entry that a kill has torn.
        file.write(log.read_bytes()[:50])
    assert_reopens_as(path, "plain", script.FIXTURE_CALLS)


def test_an_undo_log_that_was_cut_short_is_refused(flushed):
    folder = opened(flushed, BUFFERS["plain"])
    script.call("plain", folder.buffer, folder.state, 12)
    folder.close()
    os.truncate(flushed / "undo-1", 21)
    with pytest.raises(ValueError, match="undo-1 is cut short"):
        opened(flushed, BUFFERS["plain"])


@pytest.mark.thorough
def test_a_terabyte_takes_disk_only_as_it_fills_and_is_never_copied(tmp_path):
    """It also pins the default reserve and the padding, which the fixture is too small for."""
    obs = np.arange(3 * 2 * 250_000, dtype=np.float32).reshape(3, 2, -1)
    no = np.zeros((2, 2), bool)
    steps = rp.Transition(obs[:-1], no * 1, no * 1.0, no, no, obs[1:])
    folder = opened(tmp_path, rp.Buffer(10**6, 2))
    state = folder.buffer.extend(folder.init(jax.tree.map(lambda x: x[0, 0], steps)), steps)
    folder.flush()
    assert (tmp_path / "frames-0.bin").stat().st_size == 2 * 1_000_064 * 250_112 * 4
    assert disk_of(tmp_path) < 14e6
    batch = folder.buffer.read(state, rp.Index(1, np.arange(2)))
    np.testing.assert_array_equal(batch.data.next_obs, obs[1:, 1])
    folder.close()


@pytest.mark.slow
def test_no_change_copies_the_arrays_in_memory(tmp_path, monkeypatch):
    scratch = []

    def measured(program):
        def run(*args):
            usage = program.lower(*args).compile().memory_analysis()
            new = usage.output_size_in_bytes - usage.alias_size_in_bytes
            scratch.append(usage.temp_size_in_bytes + new)
            return program(*args)

        run.lower = program.lower
        return run

    after_call = measured(folder_programs.resident_after_call(True))
    monkeypatch.setattr(folder_programs, "resident_after_call", lambda donates: after_call)
    monkeypatch.setattr(folder_programs, "writes_of_call", measured(folder_programs.writes_of_call))
    folder = opened(tmp_path, dataclasses.replace(BUFFERS["stacked"], capacity=10**6))
    script.play("stacked", folder.buffer, folder.init(script.example("stacked")), 1, 4)
    folder.close()
    assert len(scratch) == 6 and max(scratch) < 10**6


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="/dev/shm is Linux's tmpfs")
@pytest.mark.parametrize("compression", [None, rp.ChangedTiles(2)])
def test_no_read_touches_a_hole_which_on_a_full_tmpfs_would_kill_the_process(compression):
    obs = np.zeros((3, 4, 128, 128), np.uint8)
    no = np.zeros(3, bool)
    step = rp.Transition(obs, obs[:, 0], no * 1.0, no, no, obs)
    settings = {"frame_stack": rp.FrameStack(4), "compression": compression}
    with tempfile.TemporaryDirectory(dir="/dev/shm") as path:
        folder = opened(
            path, rp.Buffer(30_000, 3, view=rp.Sequences(3, episodes="pad"), **settings)
        )
        state = folder.init(jax.tree.map(lambda x: x[0], step))
        folder.run(jax.jit(lambda state: (state, None)), ())  # It sets room aside for a flush.
        state, before = folder.state, disk_of(path)
        state = folder.buffer.add(state, step, mask=no)
        assert disk_of(path) == before
        state = folder.buffer.add(state, step, mask=np.arange(3) == 1)
        before = disk_of(path)
        index = rp.Index(np.arange(-1, 4)[:, None], np.array([0, 1, 5000, 2**31 - 1]))
        assert folder.buffer.read(state, index).valid.sum() == 1
        assert disk_of(path) == before
        folder.close()


class FaultyDisk:
    """Makes one write or sync fail, after half of its sectors, and perhaps all that follow."""

    def __init__(self, monkeypatch, error, lasting):
        self.error, self.lasting, self.left = error, lasting, None
        pwrite, replace = os.pwrite, os.replace

        def half_written(descriptor, data, offset):
            if self.fails():
                pwrite(descriptor, data[: len(data) // 1024 * 512], offset)
                raise self.error
            return pwrite(descriptor, data, offset)

        def sync(descriptor):
            if self.fails():
                raise self.error

        def replaced(old, new):
            replace(old, new)
            sync(None)

        for name, fake in (("pwrite", half_written), ("fsync", sync), ("replace", replaced)):
            monkeypatch.setattr(os, name, fake)

    def fails(self):
        if self.left is None:
            return False
        self.left -= 1
        return self.left == -1 or (self.left < 0 and self.lasting)


@pytest.mark.thorough
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space"), KeyboardInterrupt()])
def test_a_failure_at_any_write_loses_nothing(error, flushed, tmp_path_factory, monkeypatch):
    """Whatever fails in an add, a write or a flush, a kill then or later finds a flush."""
    disk = FaultyDisk(monkeypatch, error, lasting=isinstance(error, OSError))
    states = {stop: in_memory("plain", stop) for stop in range(12, 18)}
    done = 0

    def assert_a_kill_would_leave(path):
        left = shutil.copytree(path, tmp_path_factory.mktemp("left"), dirs_exist_ok=True)
        found = opened(left, BUFFERS["plain"])
        assert_same(found.state, states[found.saved_notes or 12])
        found.close()

    for writes in range(100):
        path = shutil.copytree(flushed, tmp_path_factory.mktemp("copy"), dirs_exist_ok=True)
        folder, done = folders.Folder(path, BUFFERS["plain"], lambda: done), 13  # noqa: B023
        script.call("plain", folder.buffer, folder.state, 12)
        disk.left, state = writes, folder.state
        try:
            folder.flush()
            for number in (13, 14):
                state = script.call("plain", folder.buffer, state, number)
                done += 1
        except type(error) as raised:
            assert getattr(raised, "errno", errno.ENOSPC) == errno.ENOSPC
            done += folder._state is not state
        has_failed, disk.left = disk.left < 0, None
        assert_a_kill_would_leave(path)
        while done < 17:
            script.call("plain", folder.buffer, folder.state, done)
            done += 1
        assert_same(folder.state, states[17])
        assert_a_kill_would_leave(path)
        folder.close()
        if not has_failed:
            break
    assert 20 < writes < 99


def test_on_a_full_disk_an_add_changes_nothing_and_reads_go_on(flushed, monkeypatch):
    folder = opened(flushed, BUFFERS["plain"])
    disk = FaultyDisk(monkeypatch, OSError(errno.ENOSPC, "No space"), lasting=True)
    disk.left = 0
    with pytest.raises(OSError, match=r"No space\. Nothing was changed"):
        script.call("plain", folder.buffer, folder.state, 12)
    expected = BUFFERS["plain"].sample(in_memory("plain", 12), KEY, 8)
    assert_same(folder.buffer.sample(folder.state, KEY, 8), expected)
    folder.close()


def test_no_read_is_served_while_the_files_lack_a_change(tmp_path, monkeypatch):
    folder = played(tmp_path, "plain", 12)
    disk = FaultyDisk(monkeypatch, OSError(errno.ENOSPC, "No space"), lasting=True)
    disk.left = 0
    script.call("plain", folder.buffer, folder.state, 12)  # Its blocks have their space already.
    with pytest.raises(OSError, match="waits in memory"):
        folder.buffer.sample(folder.state, KEY, 8)
    disk.left = None
    assert_same(folder.state, in_memory("plain", 13))
    folder.close()


def test_the_steps_that_filled_the_disk_can_be_flushed(tmp_path, monkeypatch):
    def pwrite(descriptor, data, offset, real=os.pwrite):
        if disk_of(tmp_path) + len(data) > limit:
            raise OSError(errno.ENOSPC, "No space")
        return real(descriptor, data, offset)

    folder = played(tmp_path, "plain", 12)
    limit = disk_of(tmp_path)
    monkeypatch.setattr(os, "pwrite", pwrite)
    folder.flush()
    folder.close()
    assert_reopens_as(tmp_path, "plain", 12)


@pytest.mark.thorough
@pytest.mark.parametrize("change", ["nothing", "small leaf", "priority", "run"])
def test_close_works_on_a_disk_that_filled_up_meanwhile(change, tmp_path, monkeypatch):
    def pwrite(descriptor, data, offset, real=os.pwrite):
        if disk_of(tmp_path) + len(data) > limit:
            raise OSError(errno.ENOSPC, "No space")
        return real(descriptor, data, offset)

    buffer, index = rp.Buffer(8, sampler=rp.Prioritized()), rp.Index(0, 0)
    with rp.Replay(buffer, folder=tmp_path) as replay:
        replay.add({"large": np.ones(40, np.float32), "small": 1}, env=0)
    with monkeypatch.context() as patch, rp.Replay(buffer, folder=tmp_path) as replay:
        replay.sample(1)
        if change == "small leaf":
            replay.write(index, {"small": 2})
        elif change == "priority":
            replay.update_priorities(index, 2.0)
        elif change == "run":
            replay.run(jax.jit(lambda state: (buffer.write(state, index, {"small": 2}), None)))
        limit = disk_of(tmp_path)
        patch.setattr(os, "pwrite", pwrite)
    with rp.Replay(buffer, folder=tmp_path) as replay:
        total = replay.read(index).data["small"] + replay.priorities(index)
        assert total == pytest.approx(2 if change == "nothing" else 3, 1e-4)


def test_a_mac_syncs_through_the_drives_cache(monkeypatch):
    calls = []
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda *args: calls.append(args))
    monkeypatch.setattr(os, "fsync", int)
    persistence.sync(7)
    assert calls == [(7, 51)]


def test_windows_is_refused_by_name(tmp_path):
    with pytest.raises(NotImplementedError, match="Windows"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "name", "nt")
        rp.Replay(rp.Buffer(8), folder=tmp_path)


def test_read_all_refuses_a_result_that_is_mostly_padding_and_a_notebook_reads_nothing(tmp_path):
    with rp.Replay(rp.Buffer(500_000), folder=tmp_path) as replay:
        replay.extend(np.ones((4, 1, 10_000), np.float32))
        with pytest.raises(MemoryError, match=r"20 GB.* holds 4 steps"):
            replay.read_all()
        newest = replay.read(replay.newest()[:, None].shift(-np.arange(5)), view=rp.Items())
        assert newest.valid.tolist() == [[True] * 4 + [False]]
        replay.describe = None
        assert "4 steps" in replay._repr_html_()


def test_the_old_bytes_reach_the_disk_before_they_are_overwritten(flushed, monkeypatch):
    """That, and the order of a flush, is what a power cut depends on."""
    folder, events = opened(flushed, BUFFERS["plain"]), []

    def noting(name, real):
        def noted(descriptor, *args):
            inodes = {x.stat().st_ino: x.name for x in (flushed, *flushed.iterdir())}
            file = inodes[os.fstat(descriptor).st_ino].replace(flushed.name, "folder")
            event = f"{name} {'data' if file.endswith('.bin') else file}"
            events.extend([event] * (events[-1:] != [event]))
            return real(descriptor, *args)

        return noted

    monkeypatch.setattr(os, "pwrite", noting("write", os.pwrite))
    monkeypatch.setattr(os, "fsync", noting("sync", os.fsync))
    script.call("plain", folder.buffer, folder.state, 12)
    folder.flush()
    assert events == [
        *["write spare", "write undo-1", "sync undo-1", "write undo-1", "write data"],
        *["write undo-2", "sync undo-2", "sync folder", "write undo-1", "sync undo-1"],
        *["sync data", "write state.new", "sync state.new", "sync folder"],
    ]
    folder.close()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"capacity": 26}, "capacity is 24, but the buffer's is 26"),
        ({"num_envs": 3}, "num_envs is 2"),
        ({"view": rp.Sequences(2)}, "view is .*Items"),
        ({"sampler": rp.Prioritized()}, "sampler is .*Uniform"),
        ({"skip_oldest": 1}, "skip_oldest is 0"),
        ({"frame_stack": rp.FrameStack(2)}, "frame_stack"),
    ],
)
def test_other_settings_are_refused_before_any_rollback(changes, message, flushed):
    folder = opened(flushed, BUFFERS["plain"])
    script.call("plain", folder.buffer, folder.state, 12)
    folder.close()
    before = contents(flushed)
    with pytest.raises((ValueError, TypeError), match=message):
        opened(flushed, dataclasses.replace(BUFFERS["plain"], **changes))
    assert contents(flushed) == before
    assert_reopens_as(flushed, "plain", 12)


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


NEWER = json.dumps({"format": folder_files.FORMAT.name, "version": folder_files.FORMAT.version + 1})


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda x: (x / "jaxreplay.json").unlink(), FileExistsError, "not a replay's folder"),
        (lambda x: (x / "jaxreplay.json").write_text("[]"), FileExistsError, "something else"),
        (lambda x: (x / "jaxreplay.json").write_text(NEWER), ValueError, "Upgrade"),
        (lambda x: (x / "state-1").unlink(), ValueError, "damaged.*state files are missing"),
        (lambda x: os.truncate(x / "state-1", 0), ValueError, "damaged.*header"),
        (lambda x: flip(x / "state-1", 30), ValueError, "damaged.*header"),
        (lambda x: flip(x / "state-1", -1), ValueError, "damaged.*checksum"),
        (lambda x: flip(x / "state-1", -200), ValueError, "damaged.*checksum"),
        (lambda x: (x / "leaf-1.bin").unlink(), ValueError, "damaged: leaf-1.bin"),
        (lambda x: os.truncate(x / "leaf-1.bin", 100), ValueError, "damaged: leaf-1.bin"),
        (lambda x: (x / "undo-1").unlink(), ValueError, "damaged: its undo log"),
        (lambda x: os.truncate(x / "undo-1", 0), ValueError, "damaged: the head of undo-1"),
    ],
)
def test_a_foreign_or_damaged_folder_is_refused_and_left_untouched(spoil, error, message, flushed):
    spoil(flushed)
    before = contents(flushed)
    with pytest.raises(error, match=message):
        opened(flushed, BUFFERS["plain"])
    assert contents(flushed) == before


@pytest.mark.parametrize("width", [1, 40], ids=["no large leaf", "a large leaf"])
def test_a_large_folder_that_lost_its_only_flush_is_not_taken_for_empty(tmp_path, width):
    buffer = rp.Buffer(10**6)
    with rp.Replay(buffer, folder=tmp_path) as replay:
        replay.add({"small": np.ones((1, 2), np.float32), "x": np.ones((1, width), np.float32)})
    (tmp_path / "state-1").unlink()
    with pytest.raises(ValueError, match="state files are missing"):
        rp.Replay(buffer, folder=tmp_path)


def test_a_folder_is_locked_until_it_is_closed(flushed):
    folder = opened(flushed, BUFFERS["plain"])
    script.call("plain", folder.buffer, folder.state, 12)
    before = contents(flushed)
    with pytest.raises(BlockingIOError, match="open in another Replay"):
        opened(flushed, BUFFERS["plain"])
    assert contents(flushed) == before
    folder.close()
    assert_reopens_as(flushed, "plain", 12)


def test_a_flush_does_not_go_to_a_folder_that_has_taken_the_path(tmp_path):
    old = played(tmp_path / "replay", "plain", 2)
    shutil.rmtree(tmp_path / "replay")
    new = played(tmp_path / "replay", "plain", 12)
    new.flush()
    new.close()
    with pytest.raises(FileNotFoundError, match="deleted or moved"):
        old.flush()
    old.close()
    assert_reopens_as(tmp_path / "replay", "plain", 12)


def test_what_cannot_work_is_refused_before_a_folder_is_made(tmp_path):
    path, sharded = tmp_path / "new", rp.Buffer(8, 4).shard(jax.make_mesh((4,), ("x",)), "x")
    with pytest.raises(ValueError, match="cannot hold a sharded buffer"):
        opened(path, sharded)
    with pytest.raises(TypeError, match="not a Queue"):
        opened(path, rp.Queue(8))
    with pytest.raises(ValueError, match="local path"):
        opened("memory://replay", rp.Buffer(8))
    assert not path.exists()


def test_a_program_that_calls_init_resumes_too(flushed):
    with rp.Replay(BUFFERS["plain"], folder=flushed) as replay:
        replay.init(script.example("plain"))
        assert len(replay) == 24


class Own(NamedTuple):
    x: np.ndarray


def test_records_of_a_class_of_the_users_resume_once_one_is_shown(tmp_path):
    folder, example = opened(tmp_path, rp.Buffer(4)), Own(np.arange(40, dtype=np.int32))
    folder.buffer.add(folder.init(example), Own(example.x[None]))
    folder.flush()
    folder.close()
    folder = opened(tmp_path, rp.Buffer(4))
    assert folder.state is None and folder.unknown_class.endswith(".Own")
    with pytest.raises(ValueError, match=r"record.x was saved as int32 of shape \(40,\)"):
        folder.init(Own(example.x[1:]))
    assert folder.buffer.read_all(folder.init(example)).data.x[0, 0].tolist() == [*range(40)]
    folder.close()


def test_the_state_stays_on_the_first_cpu_and_batches_go_to_the_default_device(tmp_path):
    cpu, learner = jax.devices()[:2]
    with jax.default_device(learner):
        folder = played(tmp_path, "plain", 3)
        batch = folder.buffer.sample(folder.state, jax.device_put(KEY, learner), 8)
    assert {x.device for x in jax.tree.leaves(folder.state)} == {cpu}
    assert {x.device for x in jax.tree.leaves(batch)} == {learner}
    folder.close()


@pytest.mark.skipif(sys.platform != "linux", reason="It reads the flags of the process's maps.")
def test_only_samples_of_short_runs_turn_reading_ahead_off(tmp_path, monkeypatch):
    def maps_without_reading_ahead():
        maps = Path("/proc/self/smaps").read_text().split(str(tmp_path))[1:]
        return sum("rr" in x.partition("VmFlags:")[2].partition("\n")[0].split() for x in maps)

    def run(*args, **options):
        seen.append(maps_without_reading_ahead())
        return own_run(*args, **options)

    with rp.Replay(rp.Buffer(64), folder=tmp_path) as replay:
        replay.extend(
            {"short": np.ones((64, 1, 2**10), "f4"), "long": np.ones((64, 1, 2**15), "f4")}
        )
        seen, own_run = [], folders.InFolder.run
        monkeypatch.setattr(folders.InFolder, "run", run)
        replay.read(replay.sample(2).index)
        replay.sample(2, view=rp.Sequences(32))
        replay.read_all()
        assert seen == [1, 0, 0, 0]
