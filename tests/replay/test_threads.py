"""Threads neither lose, double nor tear a step."""

import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import jaxreplay as rp
from tests.replay.test_replay import PLAIN, ThroughReplay, pair
from tests.twin import Twin

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.fixture
def quick_switches():
    previous = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(previous)


@pytest.mark.thorough
@pytest.mark.parametrize("folder", [False, True])
def test_four_threads_match_the_list_model(quick_switches, folder, tmp_path):
    """Each thread adds one env's steps, samples from all envs, and updates its own env's rows.

    So the order of calls is known for each env, whatever it is among them.
    """
    length, rows = 150, 8
    stacks = {"pixels": rp.FrameStack(3, axis=-1), "state": None}
    buffer = rp.Buffer(
        48, 4, view=rp.NStep(3, 0.5, partial=False), sampler=rp.Prioritized(), frame_stack=stacks
    )
    twin, everything = Twin(buffer, seed=3), Twin(buffer, seed=3)
    for stream in twin.streams:
        stream.ends = 0.1
    steps = [[stream.step() for _ in range(length)] for stream in twin.streams]
    twin.model.count, everything.model.count = [0] * 4, [0] * 4
    replay, together = rp.Replay(buffer, 0, tmp_path if folder else None), threading.Barrier(4)

    def work(env):
        rng, batches, calls = np.random.default_rng(env), [], []
        together.wait()
        for step in steps[env]:
            calls.append((step, priority := float(np.float32(rng.random() + 0.1))))
            replay.add(rp.Transition(**step), env=env, priority=priority)
            if len(calls) > 10 and rng.random() < 0.5:
                batches.append(batch := jax.device_get(replay.sample(rows)))
                index, errors = batch.index, rng.random(rows, np.float32)
                replay.update_priorities(index, errors, mask=(own := index.env == env))
                columns = (x[own].tolist() for x in (index.env, index.position, errors))
                calls.append(list(zip(*columns, strict=True)))
        return batches, calls

    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(work, range(4)))

    everything.model.capacity = everything.model.room = 10**6
    for env, (_, calls) in enumerate(results):
        for call in calls:
            if isinstance(call, list):
                twin.model.update(call)
            else:
                twin.model.add(env, call[0], priority=call[1])
                everything.model.add(env, call[0])
    drawn = [batch for batches, _ in results for batch in batches]
    assert len(drawn) > length and all(batch.valid.all() for batch in drawn)
    for batch in drawn:
        everything.compare_rows(batch, range(rows))
    twin.buffer = ThroughReplay(replay, None)
    twin.compare()


def test_batches_come_as_samples_would_and_are_drawn_ahead_on_a_thread(monkeypatch):
    ahead, direct = rp.Replay(PLAIN, seed=0), rp.Replay(PLAIN, seed=0)
    batches = ahead.batches(8, prefetch=3)
    for replay, step in itertools.product((ahead, direct), range(30)):
        replay.add(pair(step, -step))
    expected = [direct.sample(8).data["x"].tolist() for _ in range(5)]
    drawers, sample = [], ahead.sample
    monkeypatch.setattr(
        ahead, "sample", lambda size: drawers.append(threading.current_thread()) or sample(size)
    )
    assert [x.data["x"].tolist() for x in itertools.islice(batches, 5)] == expected
    ahead._prefetch_thread.submit(int).result()
    assert len(drawers) == 5 + 3 and threading.current_thread() not in drawers
    ahead.close()
    assert list(batches) == []
    drawers[0].join(10)
    assert not drawers[0].is_alive()


def test_batches_raise_their_errors_and_go_on():
    replay = rp.Replay(PLAIN)
    batches = replay.batches(8)
    with pytest.raises(ValueError, match="nothing to sample"):
        next(batches)
    replay.add(pair(7, 7))
    assert next(batches).data["x"].tolist() == [7] * 8
    with pytest.raises(ValueError, match="no use for gamma"):
        next(replay.batches(8, gamma=0.5))
    with pytest.raises(ValueError, match="prefetch must be at least 0"):
        replay.batches(8, prefetch=-1)


def test_close_ends_a_learner_on_another_thread():
    replay, began = rp.Replay(PLAIN), threading.Event()
    replay.add(pair(1, 2))
    with ThreadPoolExecutor(1) as threads:
        learner = threads.submit(lambda: [began.set() for _ in replay.batches(8)])
        assert began.wait(60)
        replay.close()
        assert learner.result(60)
