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

# A replay's random keys.


class Keys:
    """Gives the keys of consecutive 64-bit seeds, which takes no split and no dispatch.

    The first is scrambled, so that runs with nearby seeds share no keys.
    """

    def __init__(self, seed: int | None) -> None:
        self._seed = int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])
        (words,) = jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0))).shape
        self._repeats = words // 2

    def agree_across(self, buffer: Buffer) -> None:
        """Takes the first process's keys, if the buffer spans several, since they draw together."""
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


# The iterator of `Replay.batches`.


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
