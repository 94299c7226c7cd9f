"""A replay that is dropped, reopened, forked or never closed loses no step, and leaks nothing."""

import collections
import copy
import gc
import os
import pickle
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import jaxreplay as rp

pytestmark = pytest.mark.usefixtures("quick_compiles")

BUFFER = rp.Buffer(8, sampler=rp.Prioritized())
ROW = np.ones(40, np.float32)


def filled(folder=None):
    replay = rp.Replay(BUFFER, folder=folder)
    replay.add(ROW, env=0)
    return replay


def held_in_a_copy_of(folder, copy):
    with rp.Replay(BUFFER, folder=shutil.copytree(folder, copy)) as replay:
        return len(replay)


@pytest.mark.thorough
def test_a_dropped_replay_flushes_its_folder_even_during_a_trace(tmp_path):
    cycle = [filled(tmp_path / "a")]
    cycle.append(cycle)
    del cycle
    jax.eval_shape(gc.collect)
    assert held_in_a_copy_of(tmp_path / "a", tmp_path / "b") == 1


@pytest.mark.filterwarnings("error")
def test_a_dropped_replay_whose_folder_was_deleted_says_nothing(tmp_path):
    replay = filled(tmp_path / "a")
    shutil.rmtree(tmp_path / "a")
    replay = filled(tmp_path / "a")
    assert len(replay) == 1


def test_a_cell_that_runs_again_takes_the_folder_over(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "a")
    old, other = filled(tmp_path / "a"), filled(tmp_path / "b")
    with filled(tmp_path / "link") as new:
        with pytest.raises(RuntimeError, match="a newer Replay has opened its folder"):
            old.add(ROW, env=0)
        assert "Replay(" in old._repr_html_()
        old.close()
        new.add(ROW, env=0)
        assert (len(new), len(other)) == (3, 1)


def test_an_open_that_is_refused_leaves_the_live_replay_open(tmp_path):
    with filled(tmp_path) as replay:
        with pytest.raises(ValueError, match="capacity is 8"):
            rp.Replay(rp.Buffer(9, sampler=rp.Prioritized()), folder=tmp_path)
        replay.add(ROW, env=0)
        assert len(replay) == 2


def test_a_link_to_the_folder_may_be_pointed_elsewhere(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
    (link := tmp_path / "latest").symlink_to(tmp_path / "a")
    with filled(link / "replay") as replay:
        link.unlink()
        link.symlink_to(tmp_path / "b")
        replay.add(ROW, env=0)
    assert held_in_a_copy_of(tmp_path / "a/replay", tmp_path / "copy") == 2


@pytest.mark.thorough
@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="It counts descriptors in /proc.")
def test_dropped_replays_and_iterators_leave_no_thread_and_no_descriptor(tmp_path):
    def use_and_drop():
        before = set(threading.enumerate())
        replay = filled(tmp_path)
        for batches in replay.batches(2), replay.batches(2):
            next(batches)
        threads = set(threading.enumerate()) - before
        assert len(threads) == 2  # One draws, and one flushes.
        del replay, batches
        for thread in threads:
            thread.join(30)
            assert not thread.is_alive()
        gc.collect()
        return len(os.listdir("/proc/self/fd"))

    assert use_and_drop() >= use_and_drop()


def test_batches_drawn_before_a_clear_are_dropped():
    with filled() as replay:
        ahead, other = replay.batches(1), replay.batches(1)
        next(ahead), next(other)  # One thread draws for both, in order.
        replay.clear()
        replay.add(2 * ROW, env=0)
        assert (next(ahead).data == 2).all()


def test_threads_share_an_iterator():
    class Yielding(collections.deque):
        def popleft(self):
            time.sleep(0.005)
            return super().popleft()

    with filled() as replay, ThreadPoolExecutor(4) as threads:
        batches = replay.batches(2, prefetch=0)
        batches._draws = Yielding()
        assert all(threads.map(lambda _: next(batches).valid.all(), range(16)))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_a_copy_is_refused(duplicate):
    with pytest.raises(TypeError, match=r"replay\.save"):
        duplicate(filled())


_NEVER_CLOSES = """
import os, sys, threading
import numpy as np
import jaxreplay as rp

replay = rp.Replay(rp.Buffer(8, sampler=rp.Prioritized()), folder=sys.argv[1])
row = np.ones(40, np.float32)
replay.add(row, env=0)
batches = replay.batches(1)
if not os.fork():
    for call in lambda: replay.add(row, env=0), batches.__next__, replay.close:
        try:
            call()
        except RuntimeError as error:
            print(error, flush=True)
    os._exit(0)
os.wait()

def learn():
    threading.main_thread().join()
    replay.add(next(batches).data)

def act(other):
    while True:
        other.add(row, env=0)

other = rp.Replay(replay.buffer, folder=sys.argv[1] + "/other")
other.add(row, env=0)
threading.Thread(target=act, args=[other], daemon=True).start()
threading.Thread(target=learn).start()
raise ZeroDivisionError
"""


@pytest.mark.thorough
def test_a_script_that_forks_fails_and_learns_on_keeps_its_steps(tmp_path):
    command = [sys.executable, "-c", _NEVER_CLOSES, tmp_path]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert ended.returncode == 1 and ended.stderr.endswith("ZeroDivisionError\n")
    assert ended.stdout.count("belongs to the process that forked this one") == 2
    with rp.Replay(BUFFER, folder=tmp_path) as replay:
        assert len(replay) == 2


_JOINS_AT_EXIT = """
import atexit, sys, threading
stop = threading.Event()
atexit.register(lambda: (stop.set(), actor.join(), replay.add(row, env=0), print(len(replay))))

import numpy as np
import jaxreplay as rp

def act():
    while not stop.is_set():
        replay.add(row, env=0)

replay = rp.Replay(rp.Buffer(10**5, sampler=rp.Prioritized()), folder=sys.argv[1])
row = np.ones(40, np.float32)
replay.add(row, env=0)
(actor := threading.Thread(target=act, daemon=True)).start()
"""


@pytest.mark.thorough
def test_an_exit_handler_from_before_the_import_may_join_a_thread_that_adds(tmp_path):
    command = [sys.executable, "-c", _JOINS_AT_EXIT, tmp_path]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    with rp.Replay(rp.Buffer(10**5, sampler=rp.Prioritized()), folder=tmp_path) as replay:
        assert len(replay) == int(ended.stdout) > 1 and "Traceback" not in ended.stderr
