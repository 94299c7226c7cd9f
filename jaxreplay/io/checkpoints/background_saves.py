"""Runs saves on threads, and keeps their failures until the program has heard of them."""

import dataclasses
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future, wait

import jax

from jaxreplay.backend.versions import enable_x64


@dataclasses.dataclass
class _Outcome:
    """How a save ended. It does not hold the error, whose traceback holds a copy of the state."""

    failure: str = ""
    seen: bool = False

    @property
    def failed_unseen(self) -> bool:
        return bool(self.failure) and not self.seen


class _Saving(Future[None]):
    """A future that notes whether anyone has been told how it ended."""

    def __init__(self) -> None:
        super().__init__()
        self.outcome = _Outcome()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.outcome.seen = True
        return error

    def result(self, timeout: float | None = None) -> None:
        if error := self.exception(timeout):
            raise error


_running: set[_Saving] = set()
_failed: dict[str, _Outcome] = {}
"""By folder, if its latest save failed."""
_latest = _Outcome()
"""Of the latest save to any folder."""


def start(folder: str, job: Callable[[], None]) -> Future[None]:
    future, x64 = _Saving(), jax.config.jax_enable_x64
    future.set_running_or_notify_cancel()

    def run() -> None:
        global _latest
        try:
            with enable_x64(x64):  # The setting is per thread.
                job()
        except BaseException as error:
            future.outcome.failure = repr(error)
            _latest = _failed[folder] = future.outcome
            try:  # The program may exit without another call.
                warnings.warn(f"A background save failed. {error}", RuntimeWarning, stacklevel=1)
            finally:
                future.set_exception(error)
        else:
            note_success(folder)
            future.set_result(None)

    # Python waits for it before exiting.
    threading.Thread(target=run, name="jaxreplay-save", daemon=False).start()
    _running.add(future)
    future.add_done_callback(_running.discard)
    return future


def finish() -> None:
    """Waits for the saves that are running."""
    wait(list(_running))


def latest_failed_unseen() -> bool:
    return _latest.failed_unseen


def note_success(folder: str) -> None:
    global _latest
    _latest = _Outcome()
    _failed.pop(folder, None)


def require_no_unseen_failure(folder: str) -> None:
    """Raises, once, if `folder` lacks a state that the program takes to be saved there."""
    if (outcome := _failed.pop(folder, _Outcome())).failed_unseen:
        outcome.seen = True
        raise OSError(
            f"load: the latest background save to '{folder}' failed, with {outcome.failure}. "
            "Call load again for the checkpoint from before it."
        )
