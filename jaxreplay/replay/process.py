"""The replays of this process, and what becomes of them when it forks or exits."""

import atexit
import contextlib
import os
import weakref
from collections.abc import Callable
from typing import Any

_REPLAYS: weakref.WeakSet[Any] = weakref.WeakSet()


def register(replay: Any) -> None:
    _REPLAYS.add(replay)


def for_each_replay(action: Callable[[Any], None]) -> None:
    """One's failure does not stop the others."""
    with contextlib.ExitStack() as each:
        for replay in list(_REPLAYS):
            each.callback(action, replay)


class _AfterExitHandlers:
    """Python drops its exit handlers once all have run, and this object with them.

    A handler that was registered before ours runs after it, and may still use a replay, or wait for
    a thread that does.
    """

    def __del__(self) -> None:
        for_each_replay(lambda replay: replay._stop_for_exit())


def _at_exit(_: _AfterExitHandlers) -> None:
    for_each_replay(lambda replay: replay._flush_for_exit())


def _after_fork() -> None:
    for_each_replay(lambda replay: replay._refuse_after_fork())
    _REPLAYS.clear()


atexit.register(_at_exit, _AfterExitHandlers())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
