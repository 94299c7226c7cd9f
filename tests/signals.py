"""Sends a signal at a chosen line of the package."""

import contextlib
import itertools
import linecache
import signal
import sys

import jaxreplay as rp


@contextlib.contextmanager
def handled_by(number, handler):
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


def signalled(call, line, number=signal.SIGINT, times=1):
    """Calls with a signal before the package's `line`th line. Returns whether it got that far."""
    count, entered = itertools.count(), set()

    def trace(frame, event, arg):
        if not frame.f_code.co_filename.startswith(rp.__path__[0]):
            return None
        if event != "line":
            return trace
        # Python traces a `with` line again as it leaves, where it would not handle a signal.
        if linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip().startswith("with"):
            if (place := (frame, frame.f_lineno)) in entered:
                return trace
            entered.add(place)
        if next(count) == line:
            for _ in range(times):
                signal.raise_signal(number)
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(previous)
    return next(count) > line


def interrupted(call, line, number=signal.SIGINT, times=1):
    """`signalled`, for a handler that raises `KeyboardInterrupt`. Returns whether it did."""
    try:
        came = signalled(call, line, number, times)
    except KeyboardInterrupt:
        return True
    assert not came, "the interrupt was swallowed"
    return False
