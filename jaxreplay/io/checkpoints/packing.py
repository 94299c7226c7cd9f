"""Reads a state's steps out as parts. No stack is put together: each frame is read once."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay.backend.bits import bits_dtype, to_bits
from jaxreplay.backend.memory import total_bytes
from jaxreplay.core.scanning import scan_steps
from jaxreplay.core.setup import Setup
from jaxreplay.core.state import State
from jaxreplay.io.checkpoints.arrays import Arrays
from jaxreplay.io.checkpoints.parts import PartFormat, stream_ends
from jaxreplay.io.streams import bits, chunk_length, concatenated, slice_leaves
from jaxreplay.records import Index, PyTree
from jaxreplay.samplers.base import Sampler
from jaxreplay.samplers.pool import Pool
from jaxreplay.storage.steps import Steps, locate, read_frame, whole_observations
from jaxreplay.storage.store import Store

PART_BYTES = 32 * 2**20


class _Rows(NamedTuple):
    """All but the observations of `S` steps. Plain records have only `leaves`."""

    leaves: list[Any]
    first: Any = None
    where: Any = None
    whole: Any = None
    """`[S, 2]`: see `whole_observations`."""


def pack(form: PartFormat, setup: Setup, state: State) -> Iterator[tuple[int, Arrays]]:
    """Yields each part of an unsharded state: its number of steps, and its arrays."""
    for rows in _rows_by_part(form, setup, state):
        part = {f"leaf_{i}": x for i, x in zip(form.others, rows.leaves, strict=True)}
        part["first"] = rows.first
        for leaf, (i, split) in enumerate(form.observed.items()):
            counts = _frame_counts(rows.whole, split.depth)
            counts[0, 0] = split.depth
            part[f"counts_{i}"] = counts
            part[f"frames_{i}"] = _frame_stream(state.store, leaf, rows.where, counts)
        yield len(rows.leaves[0]), {name: bits(part[name]) for name in form.names}


def _rows_by_part(form: PartFormat, setup: Setup, state: State) -> Iterator[_Rows]:
    leaves = form.schema.leaves
    row_bytes = total_bytes([leaves[i] for i in form.others])
    reader = _read_episodic if form.schema.episodic else _read_plain
    gathered, room = [], PART_BYTES
    for rows in scan_steps("save", setup, state, reader, chunk_length(row_bytes)):
        # The rest is about what a step's counts, its index and the addresses of its frames take.
        sizes = np.full(len(rows.leaves[0]), row_bytes + 32 * form.schema.episodic)
        for i, split in form.observed.items():
            frame_bytes = split.frame_size * leaves[i].dtype.itemsize
            sizes += _frame_counts(rows.whole, split.depth).sum(axis=1, dtype=int) * frame_bytes
        while len(sizes):
            steps = int(np.searchsorted(np.cumsum(sizes), room)) + 1
            gathered.append(slice_leaves(rows, 0, steps))
            room -= sizes[:steps].sum()
            rows, sizes = slice_leaves(rows, steps, None), sizes[steps:]
            if room <= 0:
                yield concatenated(gathered)
                gathered, room = [], PART_BYTES
    if gathered:
        yield concatenated(gathered)


def _read_plain(sampler: Sampler, pool: Pool, index: Index, steps: Steps) -> _Rows:
    return _Rows(_leaf_bits(steps.record()))


def _read_episodic(sampler: Sampler, pool: Pool, index: Index, steps: Steps) -> _Rows:
    record = steps.record()
    leaves = _leaf_bits(record.replace(obs=None, next_obs=None))
    return _Rows(leaves, steps.first, index, jnp.stack(whole_observations(steps), axis=-1))


def _leaf_bits(record: PyTree) -> list[Array]:
    """As floats, they would be masked by a select, which can change a bfloat16 NaN's bits."""
    return [to_bits(x) for x in jax.tree.leaves(record)]


def _frame_counts(whole: np.ndarray, depth: int) -> np.ndarray:
    return np.where(whole, np.uint32(depth), np.array([0, 1], np.uint32))


def _frame_stream(store: Store, leaf: int, index: Index, counts: np.ndarray) -> np.ndarray:
    layout, ends = store.layout, stream_ends(counts).ravel()
    dtype = bits_dtype(layout.schema.leaves[layout.schema.under("obs")[leaf]].dtype)
    frames = np.empty((ends[-1], layout.splits[leaf].frame_size), dtype)
    observation = np.repeat(np.arange(len(ends), dtype=np.int32), counts.ravel())
    length = chunk_length(frames[0].nbytes, store.num_envs * layout.frames)
    for start in range(0, len(frames), length):
        number = np.minimum(np.arange(start, start + length, dtype=np.int32), len(frames) - 1)
        owner = observation[number]
        steps = Index(index.env[owner >> 1], index.position[owner >> 1])
        chunk = _read_frames(store, steps, owner & 1 == 1, ends[owner] - 1 - number, leaf)
        frames[start : start + length] = np.asarray(chunk)[: len(frames) - start]
    return frames


@functools.partial(jax.jit, static_argnames="leaf")
def _read_frames(store: Store, index: Index, of_next_obs: Array, age: Array, leaf: int) -> Array:
    return read_frame(locate(store, index), leaf, of_next_obs, age)
