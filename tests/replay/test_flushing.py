"""A folder flushes by itself, a little at a time, and keeps its steps however its process ends."""

import errno
import functools
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import jax
import numpy as np
import pytest

import jaxreplay as rp
from jaxreplay.replay import flusher, folder_files, state_files
from jaxreplay.replay.folder import Folder
from tests.helpers import compiled_programs
from tests.replay import folder_script as script
from tests.replay.folder_script import BUFFERS, assert_same, in_memory
from tests.replay.test_folder import disk_of, opened

pytestmark = pytest.mark.usefixtures("quick_compiles")

BUFFER = rp.Buffer(64, sampler=rp.Prioritized())
ROW = np.ones((1, 40), np.float32)


@pytest.fixture
def soon(monkeypatch):
    monkeypatch.setattr(flusher, "_DELAY", 0.0)
    monkeypatch.setattr(flusher, "_TICK", 0.01)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def has_flush(folder, number):
    return (
        set(folder_files.numbered(folder, "state-"))
        == set(folder_files.numbered(folder, "undo-"))
        == {number}
    )


def held_after_a_kill(folder):
    copy = shutil.copytree(folder, folder.with_name(os.urandom(4).hex()))
    with rp.Replay(BUFFER, folder=copy) as replay:
        return len(replay)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "replay"


def test_it_flushes_when_the_adds_stop_and_then_rests(path, soon):
    with rp.Replay(BUFFER, folder=path) as replay:
        replay.add(ROW)
        wait_until(lambda: has_flush(path, 1))
        assert held_after_a_kill(path) == 1
        time.sleep(0.1)
        assert has_flush(path, 1)


@pytest.mark.parametrize("donated", [(), 0])
def test_a_long_run_does_not_hold_up_the_flush_of_earlier_steps(donated, path, monkeypatch):
    def until_flushed(x):
        wait_until(lambda: has_flush(path, 1))
        return x

    @functools.partial(jax.jit, donate_argnums=donated)
    def train(state):
        return state, jax.pure_callback(until_flushed, jax.ShapeDtypeStruct((), np.int32), 7)

    monkeypatch.setattr(flusher, "_DELAY", 0.5)
    with rp.Replay(BUFFER, folder=path) as replay:
        replay.add(ROW)
        assert replay.run(train) == 7


def test_a_flush_compiles_nothing_since_the_garbage_collector_may_start_it(path):
    with rp.Replay(rp.Buffer(67, sampler=rp.Prioritized()), folder=path) as replay:
        replay.add(ROW)
        with compiled_programs() as compiled:
            replay.flush()
    assert compiled == []


def test_a_flush_starts_while_an_add_waits_for_its_argument(path, monkeypatch):
    def until_flushed(x):
        wait_until(lambda: has_flush(path, 1))
        return x

    @jax.jit
    def rollout(x):
        return jax.pure_callback(until_flushed, jax.ShapeDtypeStruct(ROW.shape, ROW.dtype), x[:1])

    monkeypatch.setattr(flusher, "_DELAY", 0.5)
    with rp.Replay(BUFFER, folder=path) as replay:
        replay.add(ROW)
        replay.add(rollout(jax.numpy.ones((2000, 2000)) @ np.ones((2000, 40), np.float32)))
        assert len(replay) == 2


@pytest.mark.thorough
def test_only_a_run_whose_duration_may_vary_is_preceded_by_a_flush(path, only_asked_flushes):
    def learn(state, updates):
        def update(_, state):
            batch = BUFFER.sample(state, jax.random.key(0), 2)
            return BUFFER.update_priorities(state, batch.index, 2.0)

        return jax.lax.fori_loop(0, updates, update, state), None

    fixed = jax.jit(lambda state, _: learn(state, 2), donate_argnums=0)
    with rp.Replay(BUFFER, folder=path) as replay:
        for function, lost in (fixed, 1), (jax.jit(learn, donate_argnums=0), 0):
            for _ in range(2):
                replay.add(ROW)
                replay.run(function, 2)
            replay._keeper._flusher.finish()
            assert held_after_a_kill(path) == len(replay) - lost


@pytest.mark.thorough
def test_changes_go_on_while_a_flush_is_written_and_a_kill_undoes_them(
    path, monkeypatch, only_asked_flushes
):
    def slow_replace(*names, real=os.replace):
        reached.set()
        assert resume.wait(60)
        real(*names)

    folder = opened(path, BUFFERS["plain"])
    script.play("plain", folder.buffer, folder.init(script.example("plain")), 0, 10)
    folder.flush()
    script.play("plain", folder.buffer, folder.state, 10, 14)
    reached, resume = threading.Event(), threading.Event()
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", slow_replace)
        with folder._flusher.lock:
            folder._flusher.before_change(is_backlog_full=True)
        assert reached.wait(60)
        script.play("plain", folder.buffer, folder.state, 14, 20)
        during, lacking = (shutil.copytree(path, path.with_name(x)) for x in "ab")
        resume.set()
        folder.close()
    for left, calls in (during, 10), (path, 14):
        found = opened(left, BUFFERS["plain"])
        assert_same(found.state, in_memory("plain", calls))
        found.close()
    (lacking / "undo-2").unlink()
    with pytest.raises(ValueError, match="undo log for flush 2 is missing"):
        opened(lacking, BUFFERS["plain"])


def test_while_it_cannot_flush_it_takes_no_more_steps(path, soon, monkeypatch):
    def fail(*names):
        tried.set()
        raise OSError(errno.EIO, "Input/output error")

    replay, tried = rp.Replay(BUFFER, folder=path), threading.Event()
    replay.init(ROW[0])
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", fail)
        replay.add(ROW)
        assert tried.wait(60)
        with pytest.raises(OSError, match="Input/output error"):
            replay.add(ROW)
        assert len(replay) == 1
    wait_until(lambda: has_flush(path, 1))
    assert held_after_a_kill(path) == 1
    replay.add(ROW)
    replay.close()
    assert held_after_a_kill(path) == 2


@pytest.mark.thorough
def test_a_dataset_or_a_checkpoint_is_never_kept_in_part(path, soon, monkeypatch, tmp_path):
    def slowly(self, *args, apply=Folder.apply):
        state = apply(self, *args)
        time.sleep(0.1)
        flushes.append(max(folder_files.numbered(self._disk.root, "state-")))
        return state

    flushes, steps = [], np.arange(6)
    episode = {"obs": np.ones((7, 40)), "action": steps, "reward": steps, "terminated": steps == 5}
    monkeypatch.setattr(Folder, "apply", slowly)
    with rp.Replay(BUFFER, folder=path) as replay:
        rp.load_dataset([episode], replay)
        assert held_after_a_kill(path) == 6
        replay.save(tmp_path / "checkpoint")
    rp.Replay.load(tmp_path / "checkpoint", folder=tmp_path / "new").close()
    assert flushes == [0, 0]


def test_closing_in_the_middle_of_a_dataset_keeps_none_of_it(path):
    class Closing(rp.Replay):
        def extend(self, *args, **options):
            super().extend(*args, **options)
            self.close()
            sys.exit()

    steps = np.arange(6)
    episode = {"obs": np.ones((7, 40)), "action": steps, "reward": steps, "terminated": steps == 5}
    with pytest.raises(SystemExit):
        rp.load_dataset([episode], Closing(BUFFER, folder=path))
    assert held_after_a_kill(path) == 0


@pytest.mark.thorough
def test_a_flush_writes_what_changed_and_old_flushes_are_deleted(
    path, monkeypatch, only_asked_flushes
):
    """The priorities and small leaves take 13 MB, and a `run` changes them too."""
    monkeypatch.setattr(state_files, "_SWEEP_SEGMENTS", 16)
    monkeypatch.setattr(state_files, "_MIN_SWEPT_BYTES", 1)
    buffer, rng = (
        rp.Buffer(100_002, 3, sampler=rp.Prioritized(1.0, 1.0, 0.0)),
        np.random.default_rng(0),
    )
    write = jax.jit(lambda state, *x: (buffer.write(state, *x), None), donate_argnums=0)
    replay, twin = rp.Replay(buffer, 0, path), rp.Replay(buffer, 0)
    for each in replay, twin:
        each.extend(np.ones((33_334, 3, 32), np.int32))
    for turn in range(40):
        index, rows = twin.sample(8).index, rng.integers(2, size=(8, 1)).repeat(32, 1)
        for each in replay, twin:
            each.add(rows[:3])
            each.update_priorities(index, np.arange(8.0))
            each.run(write, index, rows)
        replay.flush()
        files = folder_files.numbered(path, "state-")
        assert turn < 2 or files[max(files)].stat().st_size < 1e6
        if turn % 9 == 8:
            replay = rp.Replay(buffer, folder=path)
            every = twin.read_all()
            assert_same(replay.read_all(), every)
            assert_same(replay.priorities(every.index), twin.priorities(every.index))
    replay.close()
    assert 16 <= len(files) <= 32 and disk_of(path) < 28e6
    files[min(files) + 1].unlink()
    with pytest.raises(ValueError, match=r"damaged: its file 'state-\d+' is missing"):
        rp.Replay(buffer, folder=path)


def test_a_flush_leaves_the_arrays_in_place(path):
    def address():
        return replay._keeper.state.store.rows.array.block_until_ready().unsafe_buffer_pointer()

    with rp.Replay(BUFFER, folder=path) as replay:
        replay.add(ROW)
        before = address()
        replay.flush()
        replay.add(ROW)
        assert address() == before


_ADDS_UNTIL_ENDED = """
import os, sys, time
import numpy as np
import jaxreplay as rp

replay, start = rp.Replay(rp.Buffer(10**6), folder=sys.argv[1]), None
for step in range(10**6):
    replay.add(np.full((1, 1000), step, np.int32))
    start = start or time.monotonic()
    print(step, time.monotonic(), flush=True)
    if sys.argv[2] == "stop" and step == 20:
        time.sleep(10)
        os._exit(0)
    if time.monotonic() - start > float(sys.argv[3]):
        os._exit(0) if sys.argv[2] == "exit" else os.kill(os.getpid(), int(sys.argv[2]))
    time.sleep(0.02)
"""


@pytest.mark.slow
def test_however_its_process_ends_it_keeps_all_but_the_last_ten_seconds(tmp_path):
    """`JAXREPLAY_FILL_SECONDS=60` fills the folders for longer."""
    seconds = os.environ.get("JAXREPLAY_FILL_SECONDS", "14")
    ends = {"stop": 0, "exit": 0, str(int(signal.SIGTERM)): -15, str(int(signal.SIGKILL)): -9}
    command = [sys.executable, "-c", _ADDS_UNTIL_ENDED]
    processes = {}
    for end in ends:
        with open(tmp_path / f"{end}.txt", "w") as log:
            processes[end] = subprocess.Popen([*command, tmp_path / end, end, seconds], stdout=log)
    for end, process in processes.items():
        assert process.wait(300) == ends[end]
        steps, times = np.loadtxt(tmp_path / f"{end}.txt").T
        with rp.Replay(rp.Buffer(10**6), folder=tmp_path / end) as replay:
            held = len(replay)
            assert held >= (21 if end == "stop" else (times <= times[-1] - 10).sum()) > 0
            data = replay.read(rp.Index(0, np.arange(held))).data
        assert (data == steps[:held, None]).all()
        print(f"{end}: lost the last {times[-1] - times[held - 1]:.1f} s")
