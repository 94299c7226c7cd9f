"""`Flusher`: decides when a folder is flushed, and does the slow part of it on a thread."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator

_DELAY = 5.0
"""Seconds from a change to the flush that saves it. Writing that flush may take as long again."""
_TICK = 0.25

Commit = Callable[[], None]


class Flusher:
    """Flushes soon after each change, also if no other call follows.

    Args:
        snapshot: Copies what has changed, and returns the function that writes it to the disk.
        flush_now: Does a whole flush under the lock. It is tried when one of the former has failed.

    Attributes:
        lock: Held while the state changes, and while a snapshot is taken of it.
        has_changes: Some change is not on the disk yet, nor on its way there.
    """

    def __init__(self, snapshot: Callable[[], Commit], flush_now: Callable[[], None]) -> None:
        self._snapshot, self._flush_now = snapshot, flush_now
        self.lock, self._committing = threading.RLock(), threading.RLock()
        self._commit: Commit | None = None
        self._due = math.inf
        self._has_failed = self.is_paused = self._is_stopped = False
        self._wake = threading.Event()
        self.thread = threading.Thread(target=self._work, name="jaxreplay-flush", daemon=True)
        self.thread.start()

    @property
    def has_changes(self) -> bool:
        return self._due < math.inf or self._has_failed

    def before_change(self, is_backlog_full: bool = False, seconds: float = 0) -> None:
        """Lets a change that will take `seconds` go ahead, unless earlier ones cannot be saved.

        The caller holds the lock. If the disk is more than one flush behind, this waits for it.
        """
        is_due = self._due < math.inf and time.monotonic() + seconds >= self._due
        if (is_due or is_backlog_full) and not self.is_paused:
            self._begin()
        if self._has_failed:
            self._flush_now()

    def note_change(self) -> None:
        self._due = min(self._due, time.monotonic() + _DELAY)

    def note_flushed(self) -> None:
        self._due, self._has_failed = math.inf, False

    def finish(self) -> None:
        """Completes the flush that is under way, if any."""
        with self._committing:
            if (commit := self._commit) is not None:
                try:
                    commit()
                except BaseException as error:
                    self._has_failed = True
                    if not isinstance(error, Exception):
                        raise
                finally:
                    self._commit = None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Flushes now, and then not by itself until the block ends."""
        with self.lock:
            self._flush_now()
            self.is_paused = True
        try:
            yield
        finally:
            self.is_paused = False

    def stop(self) -> None:
        """The caller holds the lock."""
        self._is_stopped = True
        self._wake.set()
        self.finish()

    def _begin(self) -> None:
        self.finish()
        if not self._has_failed:
            try:
                self._commit, self._due = self._snapshot(), math.inf
            except OSError:
                self._has_failed = True
            self._wake.set()

    def _work(self) -> None:
        retry_at = 0.0
        while not self._is_stopped:
            self._wake.wait(_TICK)
            self._wake.clear()
            self.finish()
            now = time.monotonic()
            wanted = now >= retry_at and (self._has_failed or now >= self._due)
            # Whoever has the lock may be about to hand over a snapshot, and then keep the lock.
            if wanted and not self.is_paused and self.lock.acquire(timeout=_TICK):
                try:
                    if not (self._is_stopped or self.is_paused):
                        self.before_change()
                except Exception:  # The next change tries again, and raises.
                    self._has_failed, retry_at = True, now + _DELAY
                finally:
                    self.lock.release()
