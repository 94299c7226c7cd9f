"""Delays Ctrl-C while work is under way that cannot be repeated."""

# `signal` only wraps these functions, in conversions to enums that take ten times as long.
import _signal as signal  # type: ignore[import-not-found]
import threading
from typing import Any, Self

_SIGNALS = signal.SIGINT, signal.SIGTERM


class InterruptsHeld:
    """Holds Ctrl-C until `deliver` or the end of the block. A second one comes through at once.

    It does the same for SIGTERM, if that has a handler in Python. Within another such block it
    leaves the holding to that one.
    """

    _held: tuple[Any, ...] = ()
    _is_holding = False

    def __enter__(self) -> Self:
        self._handlers: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                handler = signal.getsignal(number)
                if callable(handler) and not isinstance(handler, InterruptsHeld):
                    self._handlers[number] = handler
                    signal.signal(number, self)
        self._is_holding = True
        return self

    def __call__(self, *args: Any) -> None:
        self.deliver()
        self._held = args
        if not self._is_holding:  # It came as the handlers were being exchanged.
            self.__exit__()

    def deliver(self) -> None:
        """Runs the user's handler, if an interrupt is held."""
        if held := self._held:
            self._held = ()
            self._handlers[held[0]](*held)

    def __exit__(self, *exc_info: object) -> None:
        self._is_holding = False
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        self.deliver()
