"""Moves steps between a state and the host, in chunks of one shape, so that each compiles once."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay.backend.bits import bits_dtype
from jaxreplay.backend.memory import total_bytes
from jaxreplay.backend.versions import no_mesh
from jaxreplay.core.scanning import scan_steps
from jaxreplay.core.setup import Setup
from jaxreplay.core.state import State
from jaxreplay.records import Index
from jaxreplay.samplers.base import Sampler
from jaxreplay.samplers.pool import Pool
from jaxreplay.storage.steps import Steps

CHUNK_BYTES = 8 * 2**20
_MOST_STEPS = 2**14


class StepRun(NamedTuple):
    """Steps along one axis."""

    leaves: list[Any]
    first: Any
    """Whether each starts an episode. None for plain records."""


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


def read_runs(where: str, setup: Setup, state: State) -> Iterator[StepRun]:
    """Yields every step of an unsharded state: env after env, each oldest first."""
    schema = state.store.layout.schema
    reader = _read_transitions if schema.episodic else _read_plain_records
    runs = scan_steps(where, setup, state, reader, chunk_length(total_bytes(schema.leaves)))
    while True:
        with no_mesh():  # Not around the yield, which would hide the caller's mesh.
            run = next(runs, None)
        if run is None or not len(run.leaves[0]):
            return
        yield run


def _read_plain_records(sampler: Sampler, pool: Pool, index: Index, steps: Steps) -> StepRun:
    return StepRun(jax.tree.leaves(steps.record()), None)


def _read_transitions(sampler: Sampler, pool: Pool, index: Index, steps: Steps) -> StepRun:
    return StepRun(jax.tree.leaves(steps.record()), steps.first)
