"""A checkpoint can be at any path or URL, on file systems that lack locks, with other savers."""

import contextlib
import errno
import fcntl
import os
import stat
import threading
import uuid

import pytest

import jaxreplay as rp
from jaxreplay.io.checkpoints import packing, reading, saving
from jaxreplay.io.checkpoints.folder import open_folder
from tests.io.scene import assert_same, contents, make, played

BUFFER = make()


def sizes_at(path):
    return BUFFER.sizes(rp.load(path)[1]).tolist()


@pytest.fixture(params=["url", "folder"])
def unlocked(request, tmp_path, monkeypatch):
    """A bucket's stand-in, or a folder on a file system that can neither lock nor sync one."""
    if request.param == "url":
        return f"memory://{uuid.uuid4()}/run"
    sync = os.fsync

    def flock(*_):
        raise OSError(errno.ENOSYS, "no locks")

    def fsync(handle):
        if stat.S_ISDIR(os.fstat(handle).st_mode):
            raise OSError(errno.EINVAL, "not for a folder")
        sync(handle)

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(os, "fsync", fsync)
    return tmp_path / "run"


@pytest.mark.parametrize("name", ["CORP\\me", "logs:", "a|b %20#?", "\udcff"], ids=ascii)
def test_any_name_of_a_folder(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    rp.save(f"{name}/run", BUFFER, played(BUFFER, (1, 2)))
    assert sizes_at(f"{name}/run") == [1, 2]
    assert os.listdir(tmp_path) == [name]


def test_a_file_url_is_the_folder(tmp_path):
    rp.save((tmp_path / "my run").as_uri(), BUFFER, played(BUFFER, (1, 2)))
    assert sizes_at(tmp_path / "my run") == [1, 2]


def test_saving_over_a_checkpoint_and_over_what_a_killed_save_left(unlocked):
    folder = open_folder("test", unlocked)
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        rp.load(unlocked)
    folder.write("data-0123456789abcdef/part-0-0/leaf_1/c/0", "left")
    rp.save(unlocked, BUFFER, played(BUFFER, (1, 2)))
    rp.save(f"{unlocked}/", BUFFER, state := played(BUFFER), background=True)
    assert_same(contents(*rp.load(unlocked)), contents(BUFFER, state))
    assert len(folder.names()) == 2


def test_something_else_is_not_saved_over_and_a_neighbour_is_not_touched(unlocked):
    open_folder("test", unlocked).write("notes/mine.txt", "mine")
    with pytest.raises(FileExistsError, match="holds 'notes'"):
        rp.save(unlocked, BUFFER, played(BUFFER))
    rp.save(str(unlocked)[:-1], BUFFER, played(BUFFER))
    assert open_folder("test", unlocked).names() == {"notes"}


@contextlib.contextmanager
def saving_meanwhile(monkeypatch, path, state):
    """Another program's save, which has written its steps but commits only after the block."""
    written, go, pack = threading.Event(), threading.Event(), packing.pack

    def paused(*args):
        yield from pack(*args)
        written.set()
        go.wait(60)

    with monkeypatch.context() as patch:
        patch.setattr(packing, "pack", paused)
        other = rp.save(path, BUFFER, state, background=True)
        assert written.wait(60)
    saving._running.clear()
    try:
        yield other
    finally:
        go.set()


def test_of_two_saves_without_a_lock_the_first_to_finish_stands(unlocked, monkeypatch):
    rp.save(unlocked, BUFFER, played(BUFFER, (1, 1)))
    with pytest.warns(RuntimeWarning, match="another save"):
        with saving_meanwhile(monkeypatch, unlocked, played(BUFFER, (2, 2))) as slower:
            rp.save(unlocked, BUFFER, played(BUFFER, (3, 3)))
        assert isinstance(slower.exception(), OSError)
    assert sizes_at(unlocked) == [3, 3]
    assert len(open_folder("test", unlocked).names()) == 2


def test_two_saves_with_a_lock_take_turns(tmp_path, monkeypatch):
    later = threading.Thread(target=rp.save, args=(tmp_path, BUFFER, played(BUFFER, (3, 3))))
    with saving_meanwhile(monkeypatch, tmp_path, played(BUFFER, (2, 2))) as earlier:
        later.start()
        later.join(0.5)
        assert later.is_alive()
    earlier.result()
    later.join()
    assert sizes_at(tmp_path) == [3, 3]


def test_a_load_that_a_save_overtakes_says_so(unlocked, monkeypatch):
    parts = reading.Checkpoint.parts

    def overtaken(*args):
        rp.save(unlocked, BUFFER, played(BUFFER, (2, 2)))
        return parts(*args)

    rp.save(unlocked, BUFFER, played(BUFFER, (1, 1)))
    monkeypatch.setattr(reading.Checkpoint, "parts", overtaken)
    with pytest.raises(OSError, match=r"replaced by another save.* Load it again"):
        rp.load(unlocked)
