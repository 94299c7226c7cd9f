"""Moves steps between a state and the host, in chunks of one shape, so that each compiles once."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.backend.bits import bits_dtype
from jaxreplay.backend.memory import total_bytes
from jaxreplay.buffer import Buffer
from jaxreplay.core.calls import Calls
from jaxreplay.core.scanning import scan_steps
from jaxreplay.core.state import State
from jaxreplay.queue import Queue
from jaxreplay.records import Index
from jaxreplay.samplers import Sampler
from jaxreplay.samplers.pool import Pool
from jaxreplay.storage.steps import Steps, whole_observations
from jaxreplay.validation.schema import Schema

CHUNK_BYTES = 8 * 2**20
_MOST_STEPS = 2**14


class StepRun(NamedTuple):
    """Steps along one axis."""

    leaves: list[Any]
    first: Any
    """Whether each starts an episode. None for plain records."""
    whole: Any = None
    """`[T, 2]`, if they were read from a state: see `whole_observations`."""


def chunk_length(step_bytes: int, most: int = _MOST_STEPS) -> int:
    """Steps to handle at once."""
    return max(1, min(CHUNK_BYTES // max(step_bytes, 1), most, _MOST_STEPS))


def slice_leaves(tree: Any, start: int | None, stop: int | None) -> Any:
    """Every leaf's `[start:stop]`."""
    return jax.tree.map(lambda x: x[start:stop], tree)


def bits(x: np.ndarray) -> np.ndarray:
    """A view as unsigned integers, in which a NaN equals itself."""
    return x.view(bits_dtype(x.dtype))


def rows_differ(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`[T]`: whether two arrays of one dtype differ in any bit of each row."""
    return np.asarray((bits(a) != bits(b)).any(axis=tuple(range(1, a.ndim))))


def concatenated(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *xs: np.concatenate(xs), *trees)


def ranges_within(sizes: np.ndarray, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Counting steps env after env: `(env, start, stop)` for each env's share of a range."""
    ends = np.cumsum(sizes)
    while start < stop:
        env = int(np.searchsorted(ends, start, side="right"))
        yield env, start, (start := min(int(ends[env]), stop))


def read_runs(where: str, calls: Calls, state: State) -> Iterator[StepRun]:
    """Yields every step of an unsharded state: env after env, each oldest first."""
    schema = state.store.layout.schema
    reader = _read_transitions if schema.episodic else _read_plain_records
    runs = scan_steps(where, calls, state, reader, chunk_length(total_bytes(schema.leaves)))
    while True:
        with jax.set_mesh(None):  # Not around the yield, which would hide the caller's mesh.
            run = next(runs, None)
        if run is None or not len(run.leaves[0]):
            return
        yield run


def _read_plain_records(sampler: Sampler, pool: Pool, index: Index, steps: Steps) -> StepRun:
    return StepRun(jax.tree.leaves(steps.record()), None)


def _read_transitions(sampler: Sampler, pool: Pool, index: Index, steps: Steps) -> StepRun:
    whole = jnp.stack(whole_observations(steps), axis=-1)
    return StepRun(jax.tree.leaves(steps.record()), steps.first, whole)


class Feeder:
    """Gathers runs of any length into chunks for `extend`."""

    def __init__(self, buffer: Buffer | Queue, schema: Schema, state: State) -> None:
        self.state = state
        """Lacks the latest steps until `flush` is called."""
        self._buffer, self._schema = buffer, schema
        self._length = chunk_length(total_bytes(schema.leaves), buffer.steps_per_env)
        self._chunk: StepRun | None = None
        self._env = self._filled = 0

    def push(self, env: int, run: StepRun) -> None:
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
            leaves, first, _ = self._chunk
            # Otherwise chunks would pile up behind a slower device.
            jax.block_until_ready(self.state)
            self.state = self._buffer.extend(
                self.state,
                self._schema.structure.unflatten(leaves),
                mask=np.arange(self._length)[:, None] < self._filled,
                env_ids=np.array([self._env], np.int32),
                first=first,
            )
            self._filled = 0
        return self.state
