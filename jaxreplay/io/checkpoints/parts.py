"""Converts a state's steps to the parts of a checkpoint, and adds parts to a state again.

A part is a few tens of megabytes of steps, as arrays that can be read without any other part. Its
observations are a stream of frames: each observation is the last `depth` frames so far. The counts,
`[S, 2]`, say how many frames each step adds for its `obs`, and then for its `next_obs`, which
is 0 if the steps have none.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay.backend.bits import bits_dtype, from_bits, to_bits
from jaxreplay.backend.indexing import take
from jaxreplay.backend.memory import total_bytes
from jaxreplay.core.calls import add_checked
from jaxreplay.core.scanning import scan_steps
from jaxreplay.core.setup import Setup
from jaxreplay.core.state import State
from jaxreplay.io.checkpoints.arrays import Arrays
from jaxreplay.io.streams import bits, chunk_length, concatenated, rows_differ, slice_leaves
from jaxreplay.records import Index, PyTree
from jaxreplay.samplers.base import Pool, Sampler
from jaxreplay.storage.append import CheckedSteps
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.observations import UnsharedFrames, find_whole_next_obs, stacks_of
from jaxreplay.storage.stacks import FrameSplit
from jaxreplay.storage.steps import Steps, locate, read_frame, whole_observations
from jaxreplay.storage.store import Store
from jaxreplay.validation.schema import Schema

ArrayHeaders = dict[str, tuple[tuple[int, ...], np.dtype]]
"""Each array's shape and dtype, by its name."""


@dataclass(frozen=True)
class PartFormat:
    """The names, shapes and dtypes of a part's arrays."""

    schema: Schema
    splits: tuple[FrameSplit, ...]
    float_columns: tuple[str, ...] = ()
    """The names of further float32 arrays with a value per step. Only format 1 has any."""

    @property
    def obs_splits(self) -> dict[int, FrameSplit]:
        """How each leaf of `obs` splits into frames, by the leaf's number."""
        return dict(zip(self.schema.under("obs"), self.splits, strict=True))

    @property
    def other_leaves(self) -> list[int]:
        """The numbers of the leaves outside `obs` and `next_obs`."""
        apart = {*self.schema.under("obs"), *self.schema.under("next_obs")}
        return [i for i in range(len(self.schema.leaves)) if i not in apart]

    @property
    def usual_counts(self) -> np.ndarray:
        """The frames that a step adds if it shares all that it can."""
        return np.array([1, 0] if self.schema.lacks_next_obs else [0, 1], np.uint32)

    def frame_counts(self, whole: np.ndarray, depth: int) -> np.ndarray:
        """`[S, 2]`, from `whole_observations`."""
        return np.where(whole, np.uint32(depth), self.usual_counts)

    @property
    def names(self) -> list[str]:
        """The arrays that are stored, which are those with elements."""
        return [name for name, (shape, _) in self._headers(1).items() if math.prod(shape)]

    def check_headers(self, steps: int, size: int, found: ArrayHeaders) -> None:
        """Raises unless the arrays' shapes and dtypes fit `steps` steps of `size` bytes in all."""
        implied = self._headers(steps)
        for name, header in found.items():
            shape, dtype = implied[name]
            if name.startswith("frames"):
                shape = (min(shape[0], header[0][0]), *shape[1:])
            if header != (shape, dtype):
                raise ValueError(
                    f"the array {name} is {header[1]} of shape {header[0]}, "
                    f"not {dtype} of shape {shape}"
                )
        if (claimed := sum(math.prod(x) * dtype.itemsize for x, dtype in found.values())) != size:
            raise ValueError(f"a part's arrays claim {claimed} bytes, not {size}")

    def with_empty_arrays(self, steps: int, stored: Arrays) -> Arrays:
        """Adds the arrays that have no elements. Raises if the frames contradict their counts."""
        empty = {k: np.zeros(*x) for k, x in self._headers(steps).items() if k not in stored}
        part = stored | empty
        for i, split in self.obs_splits.items():
            counts = part[f"counts_{i}"]
            possible = ((counts == split.depth) | (counts == self.usual_counts)).all()
            possible &= counts[0, 0] == split.depth
            if not possible or (split.frame_size and counts.sum() != len(part[f"frames_{i}"])):
                raise ValueError("its frames do not match their counts")
        return part

    def _headers(self, steps: int) -> ArrayHeaders:
        """Returns each array's shape and dtype. For frames, the length is an upper bound."""
        leaves = self.schema.leaves
        found: dict[str, Any] = {
            f"leaf_{i}": ((steps, *leaves[i].shape), leaves[i].dtype) for i in self.other_leaves
        }
        for i, split in self.obs_splits.items():
            found[f"frames_{i}"] = (2 * steps * split.depth, split.frame_size), leaves[i].dtype
            found[f"counts_{i}"] = (steps, 2), np.uint32
        if self.schema.episodic:
            found["first"] = (steps,), bool
        for name in self.float_columns:
            found[name] = (steps,), np.float32
        return {name: (shape, bits_dtype(dtype)) for name, (shape, dtype) in found.items()}


class PartSlice(NamedTuple):
    """Some of a part's steps. Steps are numbered env after env, across parts."""

    arrays: Arrays
    offset: int
    """The number of the part's first step."""
    start: int
    stop: int


def frame_ends(counts: np.ndarray) -> np.ndarray:
    """`[S, 2]`: the length of the stream of frames after each `obs` and each `next_obs`."""
    return np.cumsum(counts, dtype=np.int32).reshape(-1, 2)


PART_BYTES = 32 * 2**20


class _Rows(NamedTuple):
    """All but the observations of `S` steps. Plain records have only `leaves`."""

    leaves: list[Any]
    first: Any = None
    where: Any = None
    whole: Any = None
    """`[S, 2]`: see `whole_observations`."""


def read_parts(form: PartFormat, setup: Setup, state: State) -> Iterator[tuple[int, Arrays]]:
    """Yields each part of an unsharded state: its number of steps, and its arrays.

    Frame stacks are never assembled, so each frame is read once.
    """
    for rows in _rows_by_part(form, setup, state):
        part = {f"leaf_{i}": x for i, x in zip(form.other_leaves, rows.leaves, strict=True)}
        part["first"] = rows.first
        for leaf, (i, split) in enumerate(form.obs_splits.items()):
            counts = form.frame_counts(rows.whole, split.depth)
            counts[0, 0] = split.depth
            part[f"counts_{i}"] = counts
            part[f"frames_{i}"] = _frame_stream(state.store, leaf, rows.where, counts)
        yield len(rows.leaves[0]), {name: bits(part[name]) for name in form.names}


def _rows_by_part(form: PartFormat, setup: Setup, state: State) -> Iterator[_Rows]:
    leaves = form.schema.leaves
    row_bytes = total_bytes([leaves[i] for i in form.other_leaves])
    reader = _read_episodic if form.schema.episodic else _read_plain
    gathered, free_bytes = [], PART_BYTES
    for rows in scan_steps("save", setup, state, reader, chunk_length(row_bytes)):
        # The rest is about what a step's counts, its index and the addresses of its frames take.
        sizes = np.full(len(rows.leaves[0]), row_bytes + 32 * form.schema.episodic)
        for i, split in form.obs_splits.items():
            frame_bytes = split.frame_size * leaves[i].dtype.itemsize
            sizes += form.frame_counts(rows.whole, split.depth).sum(1, dtype=int) * frame_bytes
        while len(sizes):
            steps = int(np.searchsorted(np.cumsum(sizes), free_bytes)) + 1
            gathered.append(slice_leaves(rows, 0, steps))
            free_bytes -= sizes[:steps].sum()
            rows, sizes = slice_leaves(rows, steps, None), sizes[steps:]
            if free_bytes <= 0:
                yield concatenated(gathered)
                gathered, free_bytes = [], PART_BYTES
    if gathered:
        yield concatenated(gathered)


def _read_plain(sampler: Sampler, pool: Pool, index: Index, steps: Steps) -> _Rows:
    return _Rows(_leaf_bits(steps.record()))


def _read_episodic(sampler: Sampler, pool: Pool, index: Index, steps: Steps) -> _Rows:
    record = steps.record()
    leaves = _leaf_bits(record.replace(obs=None, next_obs=None))
    return _Rows(leaves, steps.first, index, jnp.stack(whole_observations(steps), axis=-1))


def _leaf_bits(record: PyTree) -> list[Array]:
    """Returns the leaves as integers, since a select on floats can change a bfloat16 NaN's bits."""
    return [to_bits(x) for x in jax.tree.leaves(record)]


def _frame_stream(store: Store, leaf: int, index: Index, counts: np.ndarray) -> np.ndarray:
    layout, ends = store.layout, frame_ends(counts).ravel()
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


class _RefillBlock(NamedTuple):
    """Steps `[T, M]`, with their observations as slices of the part's streams of frames."""

    env: Any
    valid: Any
    continues: Any
    """`[M]`: the column's first step is its env's oldest, and does not start an episode."""
    columns: dict[str, Any]
    """The leaves outside the observations, `first`, and the fields of `UnsharedFrames`."""
    frames: list[Any]
    ends: list[Any]
    """`[T, M, 2]` for each of `frames`: where the `obs` and the `next_obs` end in it."""


class Destination(Protocol):
    """Stores the loaded steps outside a device's memory, as a replay's folder does."""

    def empty_state(self, buffer: Any, layout: Layout) -> State: ...
    def add_block(self, setup: Setup, form: PartFormat, state: State, block: Any) -> State: ...


class Refiller:
    """Adds saved steps to an empty, unsharded state, many envs at a time, in blocks of one shape.

    `sizes` has each env's number of saved steps. Those of the `skipped` envs are not added.
    """

    def __init__(
        self,
        setup: Setup,
        form: PartFormat,
        state: State,
        sizes: np.ndarray,
        skipped: np.ndarray,
        destination: Destination | None = None,
    ) -> None:
        self.state, self._add_block = state, destination.add_block if destination else add_block
        self._setup, self._form, self._skipped = setup, form, skipped != 0
        self._envs = np.flatnonzero(sizes).astype(np.int32)
        self._ends = np.cumsum(sizes[self._envs], dtype=np.int64)
        self._starts = self._ends - sizes[self._envs]
        self._last_stacks: dict[int, np.ndarray] = {}
        """The `next_obs` that the previous part ended with."""

        limit, longest = chunk_length(total_bytes(form.schema.leaves)), max(int(sizes.max()), 1)
        length = -(-longest // -(-longest // limit))
        # Rounded up, so that similar checkpoints share a compilation.
        self._length = min(length + -length % 16, limit, max(length, state.store.layout.capacity))
        self._width = 1 if longest > limit else min(limit // self._length, len(sizes))

    def add(self, steps: PartSlice) -> None:
        """Adds some of a part's steps to the state."""
        part, offset, start, stop = steps
        ends = {i: frame_ends(part[f"counts_{i}"]) for i in self._form.obs_splits}
        columns = {name: x for name, x in part.items() if name.startswith(("leaf", "first"))}
        if has_next_obs := bool(self._form.schema.under("next_obs")):
            columns |= self._find_unshared(part, ends)._asdict()
        # Contiguous, since each block searches them.
        totals = {i: np.ascontiguousarray(x[:, 1]) for i, x in ends.items()}
        while start < stop:
            column = np.searchsorted(self._ends, start, side="right") + np.arange(self._width)
            used = column < len(self._envs)
            column = np.minimum(column, len(self._envs) - 1)
            end = min(stop, start + self._length * self._width, int(self._ends[column[-1]]))
            frames, lows = [], []
            for i, split in self._form.obs_splits.items():
                low, size = ends[i][start - offset, 0] - split.depth, self._window(split.depth)
                window = part[f"frames_{i}"][low : low + size]
                short = size - len(window)
                frames.append(np.pad(window, ((0, short), (0, 0))) if short else window)
                lows.append(low)
                end = min(end, offset + int(totals[i].searchsorted(low + size, side="right")))

            env, oldest = self._envs[column], self._starts[column]
            step = np.maximum(oldest, start) + np.arange(self._length)[:, None]
            valid = (step < np.minimum(self._ends[column], end)) & used & ~self._skipped[env]
            row = np.where(valid, step, start) - offset
            chosen = {name: x.take(row, axis=0) for name, x in columns.items()}
            continues = None
            if ends:
                is_oldest = valid[0] & (oldest >= start)
                if has_next_obs:
                    chosen["new_obs"][0] |= is_oldest
                continues = is_oldest & (chosen["first"][0] == 0)
            places = [x.take(row, axis=0) - low for x, low in zip(ends.values(), lows, strict=True)]
            block = _RefillBlock(env, valid, continues, chosen, frames, places)
            # Otherwise blocks would pile up behind a slower device.
            jax.block_until_ready(self.state.store.cursors)
            self.state = self._add_block(self._setup, self._form, self.state, block)
            start = end

    def _window(self, depth: int) -> int:
        """Returns the frames per block. A block whose steps need more ends early."""
        return self._length * self._width * 5 // 4 + depth * (self._width + 1)

    def _find_unshared(self, part: Arrays, ends: dict[int, np.ndarray]) -> UnsharedFrames:
        """Finds the observations that share no frames, so that they take the space they took.

        A part may repeat an `obs` that was stored only once, as it does for its first step.
        """
        new_obs, whole = np.zeros((2, len(part["first"])), bool)
        for i, split in self._form.obs_splits.items():
            frames, counts = part[f"frames_{i}"], part[f"counts_{i}"]
            (steps,) = np.nonzero(counts[:, 0])
            stack = ends[i][steps, :1] + np.arange(-split.depth, 0)
            before = frames[stack - split.depth]
            before[0] = self._last_stacks.get(i, 0)
            new_obs[steps] |= rows_differ(before, frames[stack])
            whole |= counts[:, 1] > 1
            self._last_stacks[i] = frames[-split.depth :].copy()
        return UnsharedFrames(new_obs, whole)  # type: ignore[arg-type]


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def add_block(setup: Setup, form: PartFormat, state: State, block: _RefillBlock) -> State:
    """Adds one block of saved steps to the state."""
    schema, store, columns = form.schema, state.store, block.columns
    found = {i: columns[f"leaf_{i}"] for i in form.other_leaves}
    for column, field in enumerate(("obs", "next_obs")):
        for leaf, i in enumerate(schema.under(field)):
            split, end = form.splits[leaf], block.ends[leaf][..., column, None]
            back = jnp.arange(-split.depth, 0, dtype=jnp.int32)[None, None]
            found[i] = split.join(take(block.frames[leaf], end + back), schema.leaves[i].shape)
    leaves = [from_bits(found[i], leaf.dtype) for i, leaf in enumerate(schema.leaves)]
    new = CheckedSteps(leaves, block.env, block.valid, None, None)
    if schema.under("next_obs"):
        whole = columns["whole_next_obs"]
        if form.splits != store.layout.splits:
            whole = find_whole_next_obs(store, stacks_of(store, leaves))
        new = new._replace(known_frames=UnsharedFrames(columns["new_obs"], whole))
    if schema.episodic:
        new = new._replace(first=columns["first"] != 0)
        running = store.cursor.running.at[block.env].max(block.continues.astype(jnp.int32))
        state = state.replace(store=store.with_cursor(running=running))
    return add_checked(setup, state, new)
