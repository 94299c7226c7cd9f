"""Moves steps between a state and the host, in chunks of one shape, so that each compiles once."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxreplay.io import internals
from jaxreplay.io.internals import Holder, Run, Span
from jaxreplay.records import POSITION_MASK, Index
from jaxreplay.state import State, total_bytes
from jaxreplay.storage.schema import Schema

CHUNK_BYTES = 8 * 2**20
_MOST_STEPS = 2**14


def chunk_length(step_bytes: int, most: int = _MOST_STEPS) -> int:
    """Steps to handle at once."""
    return max(1, min(CHUNK_BYTES // max(step_bytes, 1), most, _MOST_STEPS))


def rows(tree: Any, start: int | None, stop: int | None) -> Any:
    """Every leaf's `[start:stop]`."""
    return jax.tree.map(lambda x: x[start:stop], tree)


def concatenated(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *xs: np.concatenate(xs), *trees)


def pieces(sizes: np.ndarray, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Counting steps env after env: `(env, start, stop)` for each env's share of a range."""
    ends = np.cumsum(sizes)
    while start < stop:
        env = int(np.searchsorted(ends, start, side="right"))
        yield env, start, (start := min(int(ends[env]), stop))


def read_runs(state: State, schema: Schema, span: Span) -> Iterator[Run]:
    """Every step of an unsharded state: env after env, each oldest first."""
    ends = np.cumsum(span.size)
    total = int(ends[-1])
    # Rounded up, so that saves of a buffer that is filling share their compilations.
    length = chunk_length(total_bytes(schema.leaves), max(256, 1 << total.bit_length()))
    for start in range(0, total, length):
        number = np.minimum(np.arange(start, start + length), total - 1)
        env = np.searchsorted(ends, number, side="right")
        position = (span.position[env] + number - (ends - span.size)[env]) & POSITION_MASK
        index = Index(env.astype(np.int32), position.astype(np.int32))
        yield rows(internals.read_steps(state, span.size, index), 0, total - start)


class Feeder:
    """Gathers runs of any length into chunks for `extend`. A run's `mass` is its `priority=`."""

    def __init__(self, holder: Holder, schema: Schema, state: State) -> None:
        self.state = state
        """Lacks the latest steps until `flush` is called."""
        self._holder, self._schema = holder, schema
        self._length = chunk_length(total_bytes(schema.leaves), holder.steps_per_env)
        self._chunk: Run | None = None
        self._env = self._filled = 0

    def push(self, env: int, run: Run) -> None:
        if env != self._env:
            self.flush()
            self._env = env
        if self._chunk is None:
            self._chunk = jax.tree.map(
                lambda x: np.zeros((self._length, 1, *x.shape[1:]), x.dtype), run
            )
        done, total = 0, len(run.leaves[0])
        while done < total:
            steps = min(total - done, self._length - self._filled)
            for room, x in zip(jax.tree.leaves(self._chunk), jax.tree.leaves(run), strict=True):
                room[self._filled : self._filled + steps, 0] = x[done : done + steps]
            done, self._filled = done + steps, self._filled + steps
            if self._filled == self._length:
                self.flush()

    def flush(self) -> State:
        if self._chunk is not None and self._filled:
            leaves, first, priority = self._chunk
            # Otherwise chunks would pile up behind a slower device.
            jax.block_until_ready(self.state)
            self.state = self._holder.extend(
                self.state,
                self._schema.structure.unflatten(leaves),
                mask=np.arange(self._length)[:, None] < self._filled,
                env_ids=np.array([self._env], np.int32),
                first=first,
                **({} if priority is None else {"priority": priority}),
            )
            self._filled = 0
        return self.state
