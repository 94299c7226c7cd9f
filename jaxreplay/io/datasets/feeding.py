"""Adds a stream of steps to many envs at once, in few shapes, since each shape is a compilation."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxreplay.backend.memory import total_bytes
from jaxreplay.buffer import Buffer
from jaxreplay.io import streams
from jaxreplay.validation.schema import Schema

_CALLS_PER_COMPILATION = 100
"""About how many calls of `extend` take as long as compiling one."""


class _Shape(NamedTuple):
    steps: int
    envs: int

    def load(self, waiting: np.ndarray) -> int:
        """The steps that one call takes, given each env's `waiting` ones, from most to fewest."""
        return int(np.minimum(waiting[: self.envs], self.steps).sum())


class Feeder:
    """Holds up to two chunks of steps, and passes one at a time to `extend`, as `[T, M]`."""

    def __init__(self, buffer: Buffer, schema: Schema, extend: Callable[..., None]) -> None:
        self._buffer, self._schema, self._target = buffer, schema, extend
        envs = buffer.num_envs
        self._chunk = streams.chunk_length(total_bytes(schema.leaves), buffer.steps_per_env * envs)
        longest = min(self._chunk, buffer.steps_per_env)
        lengths = {-(-longest // 2**k) for k in range(longest.bit_length() + 1)}
        self._shapes = [_Shape(x, min(self._chunk // x, envs)) for x in sorted(lengths)[::-1]]
        self._compiled = self._shapes[:1] if envs == 1 else []
        self._wasted_calls = 0.0

        slots = 2 * self._chunk
        self._leaves = [np.zeros((slots, *x.shape), x.dtype) for x in schema.leaves]
        self._first, self._env = np.zeros(slots, bool), np.zeros(slots, np.int32)
        self._free = np.arange(slots)
        self._queue = self._free[:0]
        """The slots that are in use. Each env's come oldest first."""

    def push(self, leaves: list[np.ndarray], first: np.ndarray, env: np.ndarray) -> None:
        """Takes steps `[T, ...]` and the env of each."""
        if self._buffer.num_envs == 1 and len(first) == self._shapes[0].steps:
            self.finish()  # A whole chunk for one env needs no waiting, which saves two copies.
            self._send(
                [x[:, None] for x in leaves], np.ones_like(first)[:, None], env[:1], first[:, None]
            )
            return
        done = 0
        while done < len(first):
            if not len(self._free):
                self._extend()
            slots, self._free = np.split(self._free, [len(first) - done])
            rooms = *self._leaves, self._first, self._env
            for room, x in zip(rooms, (*leaves, first, env), strict=True):
                room[slots] = x[done : done + len(slots)]
            self._queue, done = np.append(self._queue, slots), done + len(slots)

    def finish(self) -> None:
        while len(self._queue):
            self._extend()

    def _extend(self) -> None:
        """Adds the oldest steps of the envs that have the most waiting."""
        queue = self._queue[np.argsort(self._env[self._queue], kind="stable")]
        starts = np.flatnonzero(np.diff(self._env[queue], prepend=-1))
        waiting = np.diff(starts, append=len(queue))
        fullest = np.argsort(-waiting, kind="stable")
        shape = self._shape_for(waiting[fullest])
        starts, waiting = (
            np.pad(x[fullest[: shape.envs]], (0, max(shape.envs - len(x), 0)))
            for x in (starts, waiting)
        )
        time = np.arange(shape.steps)[:, None]
        mask = time < waiting
        places = np.where(mask, starts + time, 0)
        slots = queue[places]
        leaves = [x.take(slots, axis=0) for x in self._leaves]
        self._send(leaves, mask, self._env[slots[0]], self._first[slots])
        self._queue, self._free = np.delete(queue, places[mask]), np.append(self._free, slots[mask])

    def _send(
        self, leaves: list[Any], mask: np.ndarray, envs: np.ndarray, first: np.ndarray
    ) -> None:
        ids = None if self._buffer.num_envs == 1 else envs
        self._target(self._schema.structure.unflatten(leaves), mask=mask, env_ids=ids, first=first)

    def _shape_for(self, waiting: np.ndarray) -> _Shape:
        """The best compiled shape, until those have cost as much as compiling a better one."""
        best = max(self._shapes, key=lambda x: x.load(waiting))
        if self._compiled:
            known = max(self._compiled, key=lambda x: x.load(waiting))
            share = known.load(waiting) / best.load(waiting)
            self._wasted_calls += 1 - share if share < 0.5 else 0
            if self._wasted_calls < _CALLS_PER_COMPILATION:
                return known
        self._compiled.append(best)
        self._wasted_calls = 0
        return best
