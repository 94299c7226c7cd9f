"""However saves interleave, and wherever one is killed, a checkpoint that loads is left.

Each saver is a thread that stops after every request to the storage. One that has stopped has left
exactly what a kill at that step would.
"""

import fcntl
import functools
import os
import random
import shutil
import threading
import uuid
from pathlib import Path

import numpy as np
import pytest

import jaxreplay as rp
from jaxreplay.io.checkpoints import arrays
from jaxreplay.io.checkpoints.folder import CheckpointFolder, LocalCheckpointFolder, open_folder
from tests import helpers

BUFFER = rp.Buffer(1)
OLD, THIRD = 7, 9


@functools.cache
def state_of(number):
    return helpers.filled(BUFFER, helpers.column([number]))


def save(path, number):
    rp.save(path, BUFFER, state_of(number))


def loaded(path):
    try:
        return np.asarray(BUFFER.read_all(rp.load(path, BUFFER)[1]).data).item()
    except FileNotFoundError:
        return None


def names(path):
    return open_folder("test", path).names()


class Saver(threading.Thread):
    """Saves its number. `seen` has the answer to each request so far, which decides its next."""

    def __init__(self, path, number):
        super().__init__(daemon=True)
        self.path, self.number, self.chance = path, number, random.Random(number)
        self.go, self.stopped = threading.Semaphore(0), threading.Semaphore(0)
        self.seen, self.done, self.error = [], False, None
        self.start()

    def run(self):
        self.go.acquire()
        try:
            save(self.path, self.number)
        except Exception as error:
            self.error = error
        self.done = True
        self.stopped.release()

    def stop(self, answer):
        self.seen.append(answer)
        self.stopped.release()
        self.go.acquire()

    def step(self, steps=1):
        for _ in range(steps):
            if not self.done:
                self.go.release()
                assert self.stopped.acquire(timeout=120)
        return self

    def finish(self):
        """Returns whether it saved."""
        assert self.step(1000).done
        assert self.error is None or "took over" in str(self.error), self.error
        return self.error is None


def answer_of(result):
    if isinstance(result, set | list):
        return tuple(sorted(x for x in result if isinstance(x, str | bytes)))
    return getattr(result, "value", None), bool(getattr(result, "generation", None))


@pytest.fixture(params=["folder", "url"])
def new_path(request, tmp_path, monkeypatch):
    """Gives new places to save to, whose locks do nothing, and at which savers stop."""

    def stopping(call):
        def stopped(*args, **options):
            if not isinstance(saver := threading.current_thread(), Saver) or args == ([],):
                return call(*args, **options)
            try:
                result = call(*args, **options)
            except Exception as error:
                saver.stop(type(error))
                raise
            saver.stop(answer_of(result))
            return result

        return stopped

    requests = [(CheckpointFolder, "_result"), (CheckpointFolder, "remove"), (arrays, "_results")]
    requests += [(LocalCheckpointFolder, "names"), (shutil, "rmtree"), (os, "replace")]
    for owner, name in [*requests, (Path, "touch"), (Path, "open"), (Path, "unlink")]:
        monkeypatch.setattr(owner, name, stopping(getattr(owner, name)))
    for owner, name in [(fcntl, "flock"), (fcntl, "lockf"), (os, "fsync")]:
        monkeypatch.setattr(owner, name, lambda *_: None)
    urandom = os.urandom

    def seeded(size):
        saver = threading.current_thread()
        return saver.chance.randbytes(size) if isinstance(saver, Saver) else urandom(size)

    monkeypatch.setattr(os, "urandom", seeded)
    save(tmp_path / "compiled", 0)
    root = tmp_path if request.param == "folder" else "memory:/"
    return lambda: f"{root}/{uuid.uuid4()}"


def files(path):
    folder = open_folder("test", path)
    return tuple((key, folder.read(key)) for key in sorted(folder.store.list().result()))


def begun(path, before, order):
    """Two savers that have taken their steps in `order`, over the files `before`."""
    folder = open_folder("test", path)
    for key, content in before:
        folder.write(key, content)
    pair = Saver(path, 1), Saver(path, 2)
    for turn in order:
        pair[turn].step()
    return pair


@pytest.mark.slow
@pytest.mark.parametrize("old", [None, OLD], ids=["first", "over another"])
def test_two_savers_in_every_order_and_killed_at_each_step(new_path, old):
    """Orders that leave the same files, and gave each saver the same answers, go on alike."""
    path = new_path()
    if old:
        save(path, old)
    before, orders, moments, kills = files(path), [()], set(), {}
    while orders:
        order = orders.pop()
        pair = begun(path := new_path(), before, order)
        while (moment := (left := files(path), *((x.done, *x.seen) for x in pair))) not in moments:
            moments.add(moment)
            if left not in kills:
                kills[left] = loaded(path), order
            saved = {x.number for x in pair if x.done and not x.error}
            assert kills[left][0] in ({1, 2} if saved else {1, 2, old}), order
            if not (turns := [i for i in (0, 1) if not pair[i].done]):
                assert kills[left][0] in saved, order
                break
            orders += [(*order, i) for i in turns[1:]]
            order = (*order, turns[0])
            pair[turns[0]].step()
        for saver in pair:
            saver.finish()
    assert len(moments) > 500

    # A third save clears up after both, and they cannot harm it if they were not dead.
    for _, order in kills.values():
        pair = begun(path := new_path(), before, order)
        save(path, THIRD)
        assert len(names(path)) == 2, order
        late = {x.number for x in pair if x.finish()}
        assert loaded(path) in {THIRD, *late}, order


def steps_of_a_save(path):
    save(path, OLD)
    saver = Saver(path, 1)
    assert saver.finish()
    return len(saver.seen)


def test_a_whole_save_at_each_step_of_another(new_path):
    outcomes = set()
    for step in range(steps_of_a_save(new_path()) + 1):
        save(path := new_path(), OLD)
        slower = Saver(path, 1).step(step)
        assert loaded(path) in (OLD, 1)
        save(path, 2)
        outcomes.add((slower.finish(), loaded(path)))
        assert len(names(path)) == 2
    # It claims after the other is done, is taken over, or had committed before.
    assert outcomes == {(True, 1), (False, 2), (True, 2)}


@pytest.mark.thorough
@pytest.mark.parametrize("before", [None, OLD], ids=["first", "over another"])
def test_what_killed_saves_leave_does_not_pile_up(new_path, before):
    for step in range(1, steps_of_a_save(new_path()) + 5):
        path, killed = new_path(), []
        if before:
            save(path, before)
        for number in range(1, 5):
            killed.append(Saver(path, number).step(step))
            begun = {x.removesuffix(".claim") for x in names(path) if x.startswith("data")}
            assert len(begun) <= 2
        assert loaded(path) in (before, 1, 2, 3, 4)
        saved = [x.number for x in killed if x.finish()]
        assert loaded(path) in saved


def test_a_commit_that_is_reported_as_lost_but_took_place_stands(new_path, monkeypatch):
    save(path := new_path(), OLD)
    kind = type(open_folder("test", path))
    commit = kind.commit
    monkeypatch.setattr(kind, "commit", lambda *args: commit(*args) and commit(*args))
    save(path, 1)
    assert (loaded(path), len(names(path))) == (1, 2)
