"""Reading stored steps."""

from __future__ import annotations

import dataclasses
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxreplay.records import POSITION_MASK, Index, PyTree, Trajectory
from jaxreplay.storage import layout as words
from jaxreplay.storage.arrays import count_leading, from_bits, keep, take
from jaxreplay.storage.cursor import Cursor
from jaxreplay.storage.frames import read_stack
from jaxreplay.storage.store import Store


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
        return dataclasses.replace(self, _position=position)

    def window(self, length: int, start: int = 0) -> Steps:
        """`[*S, length]` consecutive steps, from `start` steps after each of these."""
        offsets = np.arange(start, start + length, dtype=np.int32)
        widened = jax.tree.map(
            lambda x: x[..., None], (self._env, self._position, self._cursor, self.held)
        )
        shape = (1,) * self._position.ndim + (length,)
        return Steps(self._store, *widened, self._reads).shift(offsets.reshape(shape))

    def where(self, mask: Array) -> Steps:
        """The same steps, but not `held` where `mask`, `[S]`, is false."""
        return dataclasses.replace(self, _mask=self._mask & mask)

    def record(self) -> PyTree:
        """The records as they were added, with leaves `[*S, ...]`."""
        schema = self._store.layout.schema
        return schema.structure.unflatten(self._leaf(i) for i in range(len(schema.leaves)))

    def field(self, name: str) -> PyTree:
        """One field of the stored `Transition`s, with leaves `[*S, ...]`."""
        schema = self._store.layout.schema
        structure = jax.tree.structure(getattr(schema.example(), name))
        return structure.unflatten(self._leaf(i) for i in schema.under(name))

    def sequence(self, time_major: bool = False) -> PyTree:
        """A `Trajectory`, or plain records, whose time is the last axis of `S` or else leads."""
        data = self.record()
        if self._store.layout.schema.episodic:
            # A reset with no flag shows only in the step after.
            cut = self.held & self.shift(1).first & ~data.terminated
            fields = vars(data) | {"truncated": data.truncated | cut}
            data = Trajectory(**fields, valid=self.held, first=self.first, time_major=time_major)
        if time_major:
            data = jax.tree.map(lambda x: jnp.moveaxis(x, self._position.ndim - 1, 0), data)
        return data

    def remaining(self) -> Array:
        """`[S]` int32: how many later steps of the same episode are stored. It searches."""
        later = keep(self.held, self._cursor.age(self._position))
        return count_leading(
            lambda k: self.shift(k + 1).episode == self.episode,
            later,
            self._store.layout.capacity - 1,
        )

    @cached_property
    def _address(self) -> Array:
        layout = self._store.layout
        slot = self._store.slot(self._cursor, self._position)
        return self._env * layout.rows_per_env + jnp.where(self.held, slot, layout.capacity)

    @cached_property
    def _row(self) -> Array:
        return self._fetch(self._store.rows)

    def _fetch(self, array: Array) -> Array:
        self._reads.append(take(array, self._address))
        return self._reads[-1]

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
        return from_bits(bits, leaf.dtype).reshape(self._address.shape + leaf.shape)

    def _observation(self, field: str, number: int) -> Array:
        layout, cursor = self._store.layout, self._cursor
        obs_end, end = frame_ends(self._row, layout)
        slot = cursor.frame_slot - (cursor.frame - (obs_end if field == "obs" else end))
        split, ring = layout.splits[number], self._store.frames[number]
        stacks = read_stack(ring, layout, split, self._env, slot, self.held)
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
    env = keep(known, index.env)
    mask = known if mask is None else known & mask
    return Steps(store, env, index.position, store.cursor_of(env), mask, [])


def gathered(steps: Steps) -> list[Array]:
    """What has been read through `steps` that a later `write` must wait for."""
    return steps._reads


def slots(steps: Steps) -> tuple[Array, Array]:
    """The env and the ring slot of each step, meaningful where it is held."""
    return steps._env, steps._store.slot(steps._cursor, steps._position)
