"""Reading stored steps."""

from __future__ import annotations

import dataclasses
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxreplay.records import POSITION_MASK, Index, PyTree, Trajectory
from jaxreplay.storage import layout as words
from jaxreplay.storage.arrays import count_leading, from_bits, keep, take
from jaxreplay.storage.cursor import Cursor
from jaxreplay.storage.frames import stack_addresses, zero_address
from jaxreplay.storage.store import Store
from jaxreplay.storage.tuning import apart, fetch, once

_LONG_RUN = 8
"""Beyond this many consecutive steps, a CPU fetches ahead by itself."""


@dataclasses.dataclass(frozen=True, eq=False)
class Steps:
    """A handle on steps of any shape `S`, which a view reads through.

    Nothing is fetched until it is asked for, and a step that is not `held` reads as zeros.

    Example:
        >>> def reward_before(steps: rp.custom.Steps):
        ...     before = steps.shift(-1)
        ...     return before.where(before.episode == steps.episode).field("reward")
    """

    _store: Store
    _env: Array
    _position: Array
    _cursor: Cursor
    _mask: Array
    _reads: list[Array]
    """What was gathered from arrays that `write` can change, by this handle and its relatives."""
    _near: bool = False
    """Whether a neighbour is read first, so that these steps are likely to be in the cache."""
    _known_row: Array | None = None
    """The rows, if a relative has fetched them."""
    _next_first: Array | None = None
    """`shift(1).first`, if that is known."""

    @cached_property
    def held(self) -> Array:
        """`[S]` bool: the step is stored, and no `where` has ruled it out."""
        return self._mask & self._cursor.holds(self._position)

    @property
    def episode(self) -> Array:
        """`[S]` int32: the position of its episode's first step. Meaningful where `held`."""
        return from_bits(self._row[..., words.EPISODE], jnp.int32)

    @property
    def first(self) -> Array:
        """`[S]` bool: the step starts an episode."""
        return self._marked(words.FIRST)

    def shift(self, steps: ArrayLike) -> Steps:
        """The steps that many later in the same envs: a scalar, or `[S]`."""
        position = (self._position + jnp.asarray(steps, jnp.int32)) & POSITION_MASK
        return dataclasses.replace(
            self, _position=position, _near=self._fetched, _known_row=None, _next_first=None
        )

    def window(self, length: int, start: int = 0) -> Steps:
        """`[*S, length]` consecutive steps, from `start` steps after each of these."""
        offsets = np.arange(start, start + length, dtype=np.int32)
        env, position, cursor, held = jax.tree.map(
            lambda x: x[..., None], (self._env, self._position, self._cursor, self.held)
        )
        starts = Steps(self._store, env, position, cursor, held, self._reads)
        window = starts.shift(offsets.reshape((1,) * self._position.ndim + (length,)))
        return dataclasses.replace(window, _near=length > _LONG_RUN)

    def where(self, mask: Array) -> Steps:
        """The same steps, but not `held` where `mask`, `[S]`, is false."""
        row = keep(mask, self._row) if self._fetched else None
        return dataclasses.replace(self, _mask=self._mask & mask, _known_row=row)

    def pick(self, k: Array | int) -> Steps:
        """Step `k` of a `window`, an int or `[S]` inside it, without fetching its row again."""
        rows = jnp.unstack(self._row, axis=-2)
        row = rows[k if isinstance(k, int) else 0]
        for other in range(1, 0 if isinstance(k, int) else len(rows)):
            row = jnp.where((k == other)[..., None], rows[other], row)  # type: ignore[index]
        env, position, cursor, mask = jax.tree.map(
            lambda x: x[..., 0], (self._env, self._position, self._cursor, self._mask)
        )
        position = (position + k) & POSITION_MASK
        return Steps(self._store, env, position, cursor, mask, self._reads, _known_row=row)

    def _but_last(self) -> Steps:
        """A window without its last step, which only tells whether the one before was cut."""
        following = self.first[..., 1:] if self._store.layout.schema.episodic else None
        return dataclasses.replace(
            self,
            _position=self._position[..., :-1],
            _known_row=self._row[..., :-1, :],
            _next_first=following,
        )

    def record(self) -> PyTree:
        """The records as they were added, with leaves `[*S, ...]`."""
        schema = self._store.layout.schema
        return schema.structure.unflatten(self._leaf(i) for i in range(len(schema.leaves)))

    def field(self, name: str) -> PyTree:
        """One field of the stored `Transition`s, with leaves `[*S, ...]`."""
        schema = self._store.layout.schema
        structure: Any = jax.tree.structure(getattr(schema.example(), name))
        return structure.unflatten(self._leaf(i) for i in schema.under(name))

    def sequence(self, time_major: bool = False) -> PyTree:
        """A `Trajectory`, or plain records, whose time is the last axis of `S` or else leads."""
        data = self.record()
        if self._store.layout.schema.episodic:
            # A reset with no flag shows only in the step after.
            next_first = self.shift(1).first if self._next_first is None else self._next_first
            cut = self.held & next_first & ~data.terminated
            fields = vars(data) | {"truncated": data.truncated | cut}
            data = Trajectory(**fields, valid=self.held, first=self.first, time_major=time_major)
        if time_major:
            data = jax.tree.map(lambda x: jnp.moveaxis(x, self._position.ndim - 1, 0), data)
        return data

    def remaining(self) -> Array:
        """`[S]` int32: how many later steps of the same episode are stored. It searches."""
        later = keep(self.held, self._cursor.age(self._position))
        episode = self.episode
        return count_leading(
            lambda k: self.shift(once(k) + 1).episode == episode,
            later,
            self._store.layout.capacity - 1,
        )

    @cached_property
    def _address(self) -> Array:
        layout = self._store.layout
        slot = self._store.slot(self._cursor, self._position)
        return jnp.where(self.held, self._env * layout.rows_per_env + slot, layout.capacity)

    @property
    def _fetched(self) -> bool:
        return self._known_row is not None or "_row" in vars(self)

    @cached_property
    def _row(self) -> Array:
        if self._known_row is not None:
            return self._known_row
        return self._fetch(self._store.rows)

    def _fetch(self, array: Array) -> Array:
        self._reads.append(self._gather(array, self._address))
        return self._reads[-1]

    def _gather(self, array: Array, address: Array) -> Array:
        return take(array, apart(address)) if self._near else fetch(array, address)

    def _marked(self, bit: int) -> Array:
        return self._row[..., words.MARKS] & bit != 0

    def _leaf(self, number: int) -> Array:
        layout = self._store.layout
        leaf = layout.schema.leaves[number]
        if number in layout.blocks:
            bits = self._fetch(self._store.blocks[layout.blocks.index(number)])
        elif (column := dict(layout.columns).get(number)) is not None:
            bits = self._row[..., column : column + leaf.size]
        elif leaf.keys[0] in ("terminated", "truncated"):
            return self._marked(getattr(words, leaf.keys[0].upper()))
        else:
            bits = self._observation(leaf.keys[0], layout.schema.under(leaf.keys[0]).index(number))
        return from_bits(bits, leaf.dtype).reshape(self._position.shape + leaf.shape)

    def _observation(self, field: str, number: int) -> Array:
        layout, cursor = self._store.layout, self._cursor
        obs_end, end = frame_ends(self._row, layout)
        slot = cursor.frame_slot - (cursor.frame - (obs_end if field == "obs" else end))
        split, ring = layout.splits[number], self._store.frames[number]
        address = stack_addresses(layout, split, self._env, slot)
        stacks = self._gather(
            ring, jnp.where(self.held[..., None], address, zero_address(layout, split))
        )
        return split.join(stacks, (split.depth * split.frame_size,))


def frame_ends(row: Array, layout: words.Layout) -> tuple[Array, Array]:
    """The env's frame count at the end of a row's `obs`, and of its `next_obs`."""
    end = from_bits(row[..., words.FRAME], jnp.int32)
    if layout.depth == 1:
        return end - 1, end
    return jnp.where(row[..., words.MARKS] & words.WHOLE != 0, end - layout.depth, end - 1), end


def locate(store: Store, index: Index, mask: Array | None = None) -> Steps:
    """The steps at `index`, whose two int32 arrays have one shape. No unknown env holds any."""
    known = (index.env >= 0) & (index.env < store.num_envs)
    mask = known if mask is None else known & mask
    return Steps(store, index.env, index.position, store.cursor_of(index.env), mask, [])


def sequence_window(steps: Steps, length: int, start: int = 0) -> Steps:
    """`steps.window`, fetched in one gather with all that its `sequence` will need."""
    return steps.window(length + 1, start)._but_last()


def gathered(steps: Steps) -> list[Array]:
    """What has been read through `steps` that a later `write` must wait for."""
    return steps._reads


def slots(steps: Steps) -> tuple[Array, Array]:
    """The env and the ring slot of each step, meaningful where it is held."""
    return steps._env, steps._store.slot(steps._cursor, steps._position)
