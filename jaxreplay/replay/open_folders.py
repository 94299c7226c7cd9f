"""The folders that this process has open, so that one that is never closed loses no steps."""

import atexit
import contextlib
import os
import weakref
from typing import Any

import jax

from jaxreplay.replay.folder import Folder

_LOCKS: dict[Folder, Any] = {}
"""Each open folder, with the lock of the replay that owns it."""


def track(folder: Folder, owner: object, lock: Any) -> None:
    """Flushes the folder when the program ends, and closes it when `owner` is collected."""
    _LOCKS[folder] = lock
    weakref.finalize(owner, _close, folder).atexit = False


def forget(folder: Folder) -> None:
    _LOCKS.pop(folder, None)


def close_at(path: str | os.PathLike[str]) -> None:
    """Flushes and closes the folder at `path`, if a replay of this process has it open."""
    for folder, lock in _LOCKS.copy().items():
        if folder.is_at(path):
            with lock:
                folder.flush()  # If this fails, its replay stays open.
                forget(folder)
                folder.close()


def _close(folder: Folder) -> None:
    if lock := _LOCKS.get(folder):
        with lock, contextlib.closing(folder):
            try:
                _flush(folder)
            finally:
                forget(folder)


def _flush(folder: Folder) -> None:
    # The collector may run during a trace. A folder that was deleted is not wanted.
    with jax.core.eval_context(), contextlib.suppress(FileNotFoundError):
        folder.flush()


@atexit.register
def _flush_all() -> None:
    """Leaves the folders open, since a later exit handler may use one."""

    def flush(folder: Folder, lock: Any) -> None:
        with lock:
            _flush(folder)

    with contextlib.ExitStack() as each:  # One's failure does not stop the others.
        for folder, lock in _LOCKS.copy().items():
            each.callback(flush, folder, lock)
