"""The iterator of `Replay.batches`."""

import collections
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Self

from jaxreplay.backend.signals import SignalsHeld
from jaxreplay.records import Batch


class Prefetching:
    """Keeps `ahead` draws under way. Unlike a generator, it goes on after an error or Ctrl-C.

    `start_draw` gives None once there are to be no more, and so does a draw that comes too late.
    Whenever `clears` changes, the draws under way are dropped.
    """

    def __init__(
        self,
        start_draw: Callable[[], Future[Batch | None] | None],
        ahead: int,
        clears: Callable[[], int],
    ) -> None:
        self._start_draw, self._ahead = start_draw, ahead
        self._draws: collections.deque[Future[Batch | None]] = collections.deque()
        self._clears, self._clears_seen = clears, clears()
        self._lock = threading.Lock()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        with SignalsHeld(), self._lock:  # An interrupt could leave a future's lock taken.
            if (clears := self._clears()) != self._clears_seen:
                self._clears_seen = clears
                self._draws.clear()
            while len(self._draws) <= self._ahead:
                if (draw := self._start_draw()) is None:
                    self._draws.clear()
                    raise StopIteration
                self._draws.append(draw)
            draw = self._draws.popleft()
            if draw.exception() is not None:
                self._draws.clear()  # Their errors would outlast the cause.
            if (batch := draw.result()) is None:
                raise StopIteration
        return batch
