"""A signal, at whichever line it lands and whatever its handler does, costs no step."""

import itertools
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import jaxreplay as rp
from tests.replay.test_replay import PLAIN, contents, pair
from tests.signals import handled_by, interrupted, signalled

pytestmark = pytest.mark.usefixtures("quick_compiles")

CALLS = {
    "add": lambda replay: replay.add(pair(9, 9)),
    "add of one env": lambda replay: replay.add({"x": 9}, env=1),
    "add with another option": lambda replay: replay.add(pair(9, 9), priority=1.0),
    "long extend": lambda replay: replay.extend({"x": np.full((65, 2), 9, np.int32)}),
    "sample": lambda replay: replay.sample(8),
    "batches": lambda replay: next(replay.batches(8, prefetch=0)),
    "len": len,
    "write": lambda replay: replay.write(rp.Index(0, -5), {"x": 0}),
    "run": lambda replay: replay.run(lambda state: (PLAIN.add(state, pair(9, 9)), None)),
}
WAYS = [
    (signal.SIGINT, 1),
    pytest.param(signal.SIGINT, 2, marks=pytest.mark.thorough),
    pytest.param(signal.SIGUSR1, 1, marks=pytest.mark.thorough),
]


def outcome(replay, call):
    """What `call` returns, and what the replay holds after it and one more add."""
    replay.clear()
    replay.add(pair(1, 2))
    replay.sample(8)
    replay.add(pair(3, 4))
    returned = call()
    # Another thread can take the lock.
    (thread := threading.Thread(target=replay.add, args=[pair(5, 6)], daemon=True)).start()
    thread.join(60)
    assert not thread.is_alive()
    return returned, contents(replay)


@pytest.mark.thorough
@pytest.mark.parametrize(("number", "times"), WAYS)
@pytest.mark.parametrize("name", CALLS)
def test_an_interrupt_at_any_line_leaves_all_of_a_call_or_none(name, number, times):
    replay, outcomes = rp.Replay(PLAIN), []
    none, whole = outcome(replay, int)[1], outcome(replay, lambda: CALLS[name](replay))[1]
    with handled_by(number, signal.default_int_handler):
        for line in itertools.count():
            call = lambda n=line: interrupted(lambda: CALLS[name](replay), n, number, times)  # noqa: E731
            came, held = outcome(replay, call)
            assert held in (none, whole), line
            assert signal.getsignal(number) is signal.default_int_handler, line
            if not came:
                break
            outcomes.append(held)
    assert len(outcomes) > 20 and none in outcomes and held == whole


@pytest.mark.thorough
def test_an_interrupt_in_the_first_add_leaves_a_replay_that_works():
    with handled_by(signal.SIGINT, signal.default_int_handler):
        for line in itertools.count(step=23):
            replay = rp.Replay(PLAIN)
            came = interrupted(lambda replay=replay: replay.add(pair(1, 2)), line)
            replay.add(pair(3, 4))
            assert contents(replay) in ([[3], [4]], [[1, 3], [2, 4]]), line
            if not came:
                break


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["add", "add of one env", "sample", "long extend", "run"])
def test_a_handler_may_read_the_replay_at_any_line_and_let_the_program_go_on(name):
    replay, seen = rp.Replay(PLAIN), []
    none, whole = outcome(replay, int)[1], outcome(replay, lambda: CALLS[name](replay))[1]
    with handled_by(signal.SIGUSR1, lambda *_: seen.append(contents(replay))):
        for line in itertools.count(step=2):
            call = lambda n=line: signalled(lambda: CALLS[name](replay), n, signal.SIGUSR1)  # noqa: E731
            came, held = outcome(replay, call)
            assert held == whole, line
            if not came:
                break
            assert seen.pop() in ([x[:-1] for x in none], [x[:-1] for x in whole]), line


@pytest.mark.thorough
def test_a_handler_of_any_signal_may_save(tmp_path):
    replay, sizes = rp.Replay(PLAIN), []

    def save(*_):
        replay.save(tmp_path)
        sizes.append(len(rp.Replay.load(tmp_path)))

    def turn():
        replay.add(pair(1, 2))
        replay.sample(8)

    turn(), turn()
    with handled_by(signal.SIGUSR1, save):
        turns = next(k for k in itertools.count() if not signalled(turn, 25 * k, signal.SIGUSR1))
    assert len(sizes) == turns > 5 and len(replay) == 2 * (turns + 3)
    assert all(size in (2 * k + 4, 2 * k + 6) for k, size in enumerate(sizes))


def test_a_second_ctrl_c_ends_a_function_that_hangs_and_the_steps_stay():
    def hang(state):
        state = PLAIN.add(state, pair(3, 4))
        signal.raise_signal(signal.SIGINT)
        reached.append(True)
        signal.raise_signal(signal.SIGINT)
        raise AssertionError("The second Ctrl-C was held.")

    replay, reached = rp.Replay(PLAIN), []
    replay.add(pair(1, 2))
    with handled_by(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        replay.run(hang)
    assert reached and contents(replay) == [[1, 3], [2, 4]]


def test_a_handler_that_is_installed_meanwhile_stays_and_can_call_the_earlier_one():
    def install(state):
        earlier = signal.signal(signal.SIGUSR1, lambda *x: (calls.append("new"), earlier(*x)))
        return state, None

    replay, calls = rp.Replay(PLAIN), []
    replay.add(pair(1, 2))
    with handled_by(signal.SIGUSR1, lambda *_: calls.append("earlier")):
        replay.run(install)
        signal.raise_signal(signal.SIGUSR1)
    assert calls == ["new", "earlier"]


_WITH_FAULTHANDLER = """
import faulthandler, signal
import jaxreplay as rp

signal.signal(signal.SIGTERM, lambda *_: print("handled"))
faulthandler.register(signal.SIGTERM, chain=True)
replay = rp.Replay(rp.Buffer(8))
replay.add(1, env=0)
replay.run(lambda state: (state, signal.raise_signal(signal.SIGTERM)))
signal.raise_signal(signal.SIGTERM)
"""


@pytest.mark.thorough
def test_a_hook_of_faulthandler_stays():
    command = [sys.executable, "-c", _WITH_FAULTHANDLER]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert ended.stdout.count("handled") == 2 == ended.stderr.count("Current thread")
