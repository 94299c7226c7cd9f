"""The iterator of `Replay.batches`."""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self, TypeVar

from jaxreplay.backend.signals import SignalsHeld
from jaxreplay.records import Batch

T = TypeVar("T")

StartBatch = Callable[[int], Future[Any] | None]
"""Starts the batch of a number, or gives None after the last. Once the replay is closed, it raises
`StopIteration`, and a future that ran too late has the result None."""


def submit(threads: ThreadPoolExecutor, job: Callable[[], T]) -> Future[T] | None:
    """Starts `job`, or returns None once the threads have stopped with the main thread."""
    with contextlib.suppress(RuntimeError):
        return threads.submit(job)
    return None


def run_here(job: Callable[[], T]) -> Future[T]:
    done: Future[T] = Future()
    done.set_result(job())
    return done


def transformed(start: StartBatch, transform: Callable[[Batch], Any], threads: int) -> StartBatch:
    """Returns `start`, with `transform` applied to each batch on one of so many threads."""
    pool = ThreadPoolExecutor(threads, "jaxreplay-transform")

    def apply(sampled: Future[Batch | None]) -> Any:
        if (batch := sampled.result()) is None:
            return None
        try:
            result = transform(batch)
        except StopIteration as error:  # It would end the user's loop without a word.
            raise RuntimeError("batches: transform raised StopIteration.") from error
        if result is None:
            raise TypeError("batches: transform returned None, but must return the new batch.")
        return result

    def start_both(number: int) -> Future[Any] | None:
        if (sampled := start(number)) is None:
            return None
        job = functools.partial(apply, sampled)
        return submit(pool, job) or run_here(job)

    return start_both


class Prefetching:
    """Yields the batches from the number `first` on, and keeps `ahead` more under way.

    Unlike a generator, it goes on after an error, with the batch after the one that failed, and
    after Ctrl-C. Whenever `clears` changes, the batches under way are made again.
    """

    def __init__(
        self, start: StartBatch, first: int, ahead: int, clears: Callable[[], int]
    ) -> None:
        self._start, self._number, self._ahead = start, first, ahead
        self._pending: collections.deque[Future[Any]] = collections.deque()
        self._clears, self._clears_seen = clears, clears()
        self._lock = threading.Lock()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        # An interrupt could leave a future's lock taken, so signals wait. One that comes during the
        # wait for a batch is raised between the two blocks, where it loses none.
        with SignalsHeld(), self._lock:
            self._wait_for_next()
        with SignalsHeld(), self._lock:
            failed = self._wait_for_next()
            future, self._number = self._pending.popleft(), self._number + 1
            if failed:
                self._drop_pending()  # Their errors would outlast the cause.
            if (batch := future.result()) is None:
                raise StopIteration
        return batch

    def _wait_for_next(self) -> bool:
        """Starts what is due, waits for the first pending batch, and returns whether it failed."""
        if (clears := self._clears()) != self._clears_seen:
            self._clears_seen = clears
            self._drop_pending()
        while len(self._pending) <= self._ahead:
            try:
                future = self._start(self._number + len(self._pending))
            except StopIteration:
                self._drop_pending()
                raise
            if future is None:
                break
            self._pending.append(future)
        if not self._pending:
            raise StopIteration
        return self._pending[0].exception() is not None

    def _drop_pending(self) -> None:
        while self._pending:
            self._pending.pop().cancel()
