"""Delays Ctrl-C while work is under way that cannot be repeated."""

# `signal` only wraps these functions, in conversions to enums that take ten times as long.
import _signal as signal  # type: ignore[import-not-found]
import threading
from typing import Any, Self


class InterruptsHeld:
    """Holds Ctrl-C until `deliver` or the end of the block. A second one comes through at once.

    Within another such block it leaves the holding to that one.
    """

    _handler: Any = None
    _held: tuple[Any, ...] = ()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            handler = signal.getsignal(signal.SIGINT)
            if callable(handler) and not isinstance(handler, InterruptsHeld):
                self._handler = handler
                signal.signal(signal.SIGINT, self)
        return self

    def __call__(self, *args: Any) -> None:
        self.deliver()
        self._held = args

    def deliver(self) -> None:
        """Runs the user's handler, if an interrupt is held."""
        if held := self._held:
            self._held = ()
            self._handler(*held)

    def __exit__(self, *exc_info: object) -> None:
        if self._handler is not None:
            signal.signal(signal.SIGINT, self._handler)
            self.deliver()
