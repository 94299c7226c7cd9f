"""Helpers for moving steps between a state and the host, in chunks that all have one shape."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay.backend.bits import bits_dtype
from jaxreplay.backend.memory import (
    default_device,
    format_bytes,
    host_device,
    memory_of,
    total_bytes,
)
from jaxreplay.backend.versions import no_mesh
from jaxreplay.core.scanning import scan_steps
from jaxreplay.core.setup import Setup
from jaxreplay.core.state import State
from jaxreplay.records import Index
from jaxreplay.samplers.base import Pool, Sampler
from jaxreplay.storage.steps import Steps

CHUNK_BYTES = 8 * 2**20
_MAX_CHUNK_STEPS = 2**14


class StepChunk(NamedTuple):
    """Consecutive steps, along the first axis of each leaf."""

    leaves: list[Any]
    first: Any
    """Whether each starts an episode. None for plain records."""


def chunk_length(step_bytes: int, limit: int = _MAX_CHUNK_STEPS) -> int:
    """Returns how many steps of `step_bytes` each to handle at once."""
    return max(1, min(CHUNK_BYTES // max(step_bytes, 1), limit, _MAX_CHUNK_STEPS))


def slice_leaves(tree: Any, start: int | None, stop: int | None) -> Any:
    """Returns `x[start:stop]` for every leaf `x`."""
    return jax.tree.map(lambda x: x[start:stop], tree)


def bits(x: np.ndarray) -> np.ndarray:
    """Returns a view of `x` as unsigned integers, in which a NaN equals itself."""
    return x.view(bits_dtype(x.dtype))


def rows_differ(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`[T]`: whether two arrays of one dtype differ in any bit of each row."""
    return np.asarray((bits(a) != bits(b)).any(axis=tuple(range(1, a.ndim))))


def concatenated(trees: Sequence[Any]) -> Any:
    """Joins the leaves of several pytrees along their first axis."""
    return jax.tree.map(lambda *xs: np.concatenate(xs), *trees)


def ranges_within(sizes: np.ndarray, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Splits a range over consecutive groups of `sizes`, and yields `(group, start, stop)`."""
    ends = np.cumsum(sizes)
    while start < stop:
        env = int(np.searchsorted(ends, start, side="right"))
        yield env, start, (start := min(int(ends[env]), stop))


def read_chunks(where: str, setup: Setup, state: State) -> Iterator[StepChunk]:
    """Yields every step of an unsharded state: env after env, each oldest first."""
    schema = state.store.layout.schema
    reader = _read_transitions if schema.episodic else _read_plain_records
    chunks = scan_steps(where, setup, state, reader, chunk_length(total_bytes(schema.leaves)))
    while True:
        with no_mesh():  # Not around the yield, which would hide the caller's mesh.
            chunk = next(chunks, None)
        if chunk is None or not len(chunk.leaves[0]):
            return
        yield chunk


def _read_plain_records(sampler: Sampler, pool: Pool, index: Index, steps: Steps) -> StepChunk:
    return StepChunk(jax.tree.leaves(steps.record()), None)


def _read_transitions(sampler: Sampler, pool: Pool, index: Index, steps: Steps) -> StepChunk:
    return StepChunk(jax.tree.leaves(steps.record()), steps.first)


def require_memory(where: str, what: str, size: int, fix: str) -> None:
    """Raises if `size` bytes cannot fit. Call it before allocating a size that a file claims."""
    limits = [limit for x in (default_device(), host_device()) if x and (limit := memory_of(x))]
    if limits and size > max(limits):
        raise ValueError(
            f"{where}: {what} would need {format_bytes(size)}, but this machine has "
            f"{format_bytes(max(limits))}. {fix}"
        )
