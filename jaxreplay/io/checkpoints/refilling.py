"""Adds the steps of parts to a state again, many envs at a time, in blocks of one shape."""

import functools
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.backend.bits import from_bits
from jaxreplay.backend.gather import take
from jaxreplay.backend.memory import total_bytes
from jaxreplay.core.calls import add_checked
from jaxreplay.core.setup import Setup
from jaxreplay.core.state import State
from jaxreplay.io.checkpoints.arrays import Arrays
from jaxreplay.io.checkpoints.parts import PartFormat, stream_ends
from jaxreplay.io.streams import chunk_length, rows_differ
from jaxreplay.storage.append import CheckedSteps
from jaxreplay.storage.observations import UnsharedFrames, find_whole_next_obs, stacks_of


class _Block(NamedTuple):
    """Steps `[T, M]`, with their observations as windows on the part's streams of frames."""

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
    """Keeps the steps elsewhere than in a device's memory, as a replay's folder does."""

    def empty_state(self, buffer: Any, example: Any) -> State: ...
    def add_block(self, setup: Setup, form: PartFormat, state: State, block: Any) -> State: ...


class Refiller:
    """Fills an empty, unsharded state, whose envs have `sizes` saved steps.

    Steps are counted env after env. Those of the envs that are `skipped` are passed over.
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

        most, longest = chunk_length(total_bytes(form.schema.leaves)), max(int(sizes.max()), 1)
        length = -(-longest // -(-longest // most))
        # Rounded up, so that similar checkpoints share a compilation.
        self._length = min(length + -length % 16, most, max(length, state.store.layout.capacity))
        self._width = 1 if longest > most else min(most // self._length, len(sizes))

    def add(self, part: Arrays, offset: int, start: int, stop: int) -> None:
        """Adds the steps from `start` to `stop`, out of a part whose first step is `offset`."""
        ends = {i: stream_ends(part[f"counts_{i}"]) for i in self._form.observed}
        columns = {name: x for name, x in part.items() if name.startswith(("leaf", "first"))}
        if ends:
            columns |= self._find_unshared(part, ends)._asdict()
        # Contiguous, since each block searches them.
        totals = {i: np.ascontiguousarray(x[:, 1]) for i, x in ends.items()}
        while start < stop:
            column = np.searchsorted(self._ends, start, side="right") + np.arange(self._width)
            used = column < len(self._envs)
            column = np.minimum(column, len(self._envs) - 1)
            end = min(stop, start + self._length * self._width, int(self._ends[column[-1]]))
            frames, lows = [], []
            for i, split in self._form.observed.items():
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
                opens = valid[0] & (oldest >= start)
                chosen["new_obs"][0] |= opens
                continues = opens & (chosen["first"][0] == 0)
            places = [x.take(row, axis=0) - low for x, low in zip(ends.values(), lows, strict=True)]
            block = _Block(env, valid, continues, chosen, frames, places)
            # Otherwise blocks would pile up behind a slower device.
            jax.block_until_ready(self.state.store.cursors)
            self.state = self._add_block(self._setup, self._form, self.state, block)
            start = end

    def _window(self, depth: int) -> int:
        """The frames that go with a block. If its steps have more, it is cut short."""
        return self._length * self._width * 5 // 4 + depth * (self._width + 1)

    def _find_unshared(self, part: Arrays, ends: dict[int, np.ndarray]) -> UnsharedFrames:
        """Finds what `add` found, so that the frames take the room that they took.

        A part may repeat an `obs` that the storage did not, as at its own start.
        """
        new_obs, whole = np.zeros((2, len(part["first"])), bool)
        for i, split in self._form.observed.items():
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
def add_block(setup: Setup, form: PartFormat, state: State, block: _Block) -> State:
    schema, store, columns = form.schema, state.store, block.columns
    found = {i: columns[f"leaf_{i}"] for i in form.others}
    observed = zip(schema.under("obs"), schema.under("next_obs"), strict=True)
    for pair, split, frames, ends in zip(observed, form.splits, *block[-2:], strict=True):
        back = jnp.arange(-split.depth, 0, dtype=jnp.int32)[None, None]
        for i, end in zip(pair, jnp.unstack(ends, axis=-1), strict=True):
            found[i] = split.join(take(frames, end[..., None] + back), schema.leaves[i].shape)
    leaves = [from_bits(found[i], leaf.dtype) for i, leaf in enumerate(schema.leaves)]
    new = CheckedSteps(leaves, block.env, block.valid, None, None)
    if schema.episodic:
        whole = columns["whole_next_obs"]
        if form.splits != store.layout.splits:
            whole = find_whole_next_obs(store, stacks_of(store, leaves))
        unshared = UnsharedFrames(columns["new_obs"], whole)
        new = new._replace(first=columns["first"] != 0, unshared=unshared)
        running = store.cursor.running.at[block.env].max(block.continues.astype(jnp.int32))
        state = state.replace(store=store.with_cursor(running=running))
    return add_checked(setup, state, new)
