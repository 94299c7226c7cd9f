"""Delays the handlers of signals while work is under way that they must not interrupt.

Python runs a handler between any two bytecodes of the main thread. It may raise there, as Ctrl-C's
does, or call back into the object that is being changed, as one that saves a checkpoint does.
"""

# `signal` only wraps these functions, in conversions to enums that take ten times as long.
import _signal as signal  # type: ignore[import-not-found]
import ctypes
import itertools
import os
import threading
from collections.abc import Callable
from typing import Any, ClassVar, Self

_STOPS = signal.SIGINT, signal.SIGTERM
_ONLY_CTRL_C = [signal.default_int_handler]
_sigaction = ctypes.PyDLL(None).sigaction if os.name == "posix" else lambda *_: None
_Action = ctypes.c_uint64 * 64
"""More room than any system's `struct sigaction` takes."""


class SignalsHeld:
    """Holds every signal that has a handler in Python, until `deliver` or the end of the block.

    The block may run the user's code, which may hang, so a second SIGINT or SIGTERM comes through.
    Signals that an enclosing block holds are left to that one.
    """

    _numbers: ClassVar[tuple[int, ...]] = tuple(sorted(signal.valid_signals()))
    _spares_plain_ctrl_c: ClassVar[bool] = False
    _last_seen: ClassVar[tuple[list[Any], list[int]]] = [], []
    """The handlers of all those signals at the last entry, and the signals with a Python one."""

    def __enter__(self) -> Self:
        self._stand_ins: dict[int, _StandIn] = {}
        if threading.get_ident() != threading.main_thread().ident:
            return self
        handlers = [*map(signal.getsignal, self._numbers)]
        if handlers != (seen := type(self)._last_seen)[0]:  # Comparing is quicker than filtering.
            numbers = [*itertools.compress(self._numbers, map(callable, handlers))]
            seen = type(self)._last_seen = handlers, numbers
        if self._spares_plain_ctrl_c and [*map(signal.getsignal, seen[1])] == _ONLY_CTRL_C:
            return self
        try:
            for number in seen[1]:
                if not _StandIn.is_holding(handler := signal.getsignal(number)):
                    self._stand_ins[number] = stand_in = _StandIn(handler, self._release)
                    _set_python_handler(number, stand_in)
        except BaseException:  # From a handler that was not held yet.
            self._release()
            raise
        return self

    def deliver(self) -> None:
        """Runs the handlers of the signals that have come so far."""
        for stand_in in [*self._stand_ins.values()]:
            stand_in.deliver()

    def __exit__(self, *exc_info: object) -> None:
        if self._stand_ins:
            self._release()

    def _release(self) -> None:
        """Puts each handler back and runs it if its signal came, even if another raises."""
        if self._stand_ins:
            number, stand_in = max(self._stand_ins.items())
            try:
                if signal.getsignal(number) is stand_in:  # Or the block has installed its own.
                    _set_python_handler(number, stand_in.handler)
            finally:
                stand_in.holds = False
                self._stand_ins.pop(number, None)
                try:
                    self._release()
                finally:
                    stand_in.deliver()


class Uninterrupted(SignalsHeld):
    """Also holds a second SIGINT or SIGTERM. It is for work whose result must not be dropped."""

    thread_is_inside = threading.local()

    def __enter__(self) -> Self:
        super().__enter__()
        self._was_inside = getattr(self.thread_is_inside, "now", False)
        self.thread_is_inside.now = True
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.thread_is_inside.now = self._was_inside
        super().__exit__()


class StopsHeld(SignalsHeld):
    """Holds only SIGINT and SIGTERM, so that the code inside can time itself out by an alarm."""

    _numbers = _STOPS


class UserHandlersHeld(SignalsHeld):
    """Like `SignalsHeld`, but does nothing unless the user has installed a handler."""

    _spares_plain_ctrl_c = True


class _StandIn:
    """Takes a handler's place. If someone keeps it beyond the block, it calls that handler."""

    def __init__(self, handler: Callable[..., Any], end_block: Callable[[], None]) -> None:
        self.handler, self.holds, self._end_block = handler, True, end_block
        self._waiting: tuple[Any, ...] = ()

    @staticmethod
    def is_holding(handler: Any) -> bool:
        return isinstance(handler, _StandIn) and handler.holds

    def __call__(self, number: int, frame: Any) -> None:
        may_insist = number in _STOPS and not getattr(Uninterrupted.thread_is_inside, "now", False)
        insists, self._waiting = may_insist and bool(self._waiting), (number, frame)
        if insists or not self.holds:
            try:
                self.deliver()
            except BaseException:  # It may have cut the block's own exit short.
                self._end_block()
                raise

    def deliver(self) -> None:
        if waiting := self._waiting:
            self._waiting = ()
            self.handler(*waiting)


def _set_python_handler(number: int, handler: Callable[..., Any]) -> None:
    """Like `signal.signal`, but a hook that C code has installed stays, as `faulthandler`'s."""
    _sigaction(number, None, action := _Action())
    try:
        signal.signal(number, handler)
    finally:
        _sigaction(number, action, None)
