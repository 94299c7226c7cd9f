"""What a `Replay` needs to sample: its random keys, and the iterator of `batches`."""

import collections
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Self

import jax
import numpy as np

from jaxreplay.backend.signals import SignalsHeld
from jaxreplay.buffer import Buffer
from jaxreplay.core.base import setup_of
from jaxreplay.io.checkpoints.process_group import ProcessGroup
from jaxreplay.records import Batch


class KeyCounter:
    """Gives the keys of consecutive 64-bit seeds, which takes no split and no dispatch.

    The first is scrambled, so that runs with nearby seeds share no keys.
    """

    def __init__(self, seed: int | None) -> None:
        self._seed = int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])
        (words,) = jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0))).shape
        self._repeats = words // 2

    def agree_across(self, buffer: Buffer) -> None:
        """Takes the first process's keys, since a buffer's processes sample together."""
        processes = ProcessGroup(setup_of("Replay", buffer).mesh_axis)
        shared = processes.share_leaders_token(self._seed.to_bytes(8, "little"))
        self._seed = int.from_bytes(shared, "little")

    def take(self) -> Any:
        """The next key, as raw words."""
        seed, self._seed = self._seed, (self._seed + 1) % 2**64
        return np.frombuffer(seed.to_bytes(8, "little") * self._repeats, np.uint32)

    def saved(self) -> dict[str, int]:
        """The entries that a checkpoint or a folder stores."""
        return {"next_seed": self._seed}

    def restore(self, entries: dict[str, Any]) -> None:
        """Goes on from `saved`. A checkpoint of `rp.save` has no such entry."""
        self._seed = entries.get("next_seed", self._seed)


class Prefetching:
    """The iterator of `Replay.batches`, which keeps `ahead` batches under way.

    Unlike a generator, it goes on after an error or Ctrl-C. Once the replay is closed,
    `start_sample` gives None, and so does a future that ran too late. Whenever `clears` changes,
    the batches under way are dropped.
    """

    def __init__(
        self,
        start_sample: Callable[[], Future[Batch | None] | None],
        ahead: int,
        clears: Callable[[], int],
    ) -> None:
        self._start_sample, self._ahead = start_sample, ahead
        self._pending: collections.deque[Future[Batch | None]] = collections.deque()
        self._clears, self._clears_seen = clears, clears()
        self._lock = threading.Lock()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        with SignalsHeld(), self._lock:  # An interrupt could leave a future's lock taken.
            if (clears := self._clears()) != self._clears_seen:
                self._clears_seen = clears
                self._pending.clear()
            while len(self._pending) <= self._ahead:
                if (future := self._start_sample()) is None:
                    self._pending.clear()
                    raise StopIteration
                self._pending.append(future)
            future = self._pending.popleft()
            if future.exception() is not None:
                self._pending.clear()  # Their errors would outlast the cause.
            if (batch := future.result()) is None:
                raise StopIteration
        return batch
