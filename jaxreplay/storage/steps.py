"""`Steps`: reads stored steps a field at a time. `overwrite` changes them."""

from __future__ import annotations

import dataclasses
import math
from functools import cached_property
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxreplay.backend.bits import from_bits, to_bits, zero_unless
from jaxreplay.backend.indexing import SHORT_ROW_BYTES, put, take
from jaxreplay.backend.liveness import with_marker
from jaxreplay.backend.ordering import end_of_cpu_kernel, materialize, stack_columns
from jaxreplay.backend.reductions import count_leading, reduce_axis
from jaxreplay.records import POSITION_MASK, Index, PyTree, Trajectory, Transition
from jaxreplay.storage import rows
from jaxreplay.storage.frames import TiledFrames
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.observations import oldest_and_newest_slot, read_stack
from jaxreplay.storage.ring import SlotWrite, wrap
from jaxreplay.storage.rows import leaf_words
from jaxreplay.storage.store import Cursor, Store
from jaxreplay.validation.schema import Schema
from jaxreplay.validation.settings import check_choice

_SCANNED_AT_ONCE = 64
"""Up to so many steps, looking at each takes less time than a search."""
_MOST_COMPARED_IN_PAIRS = 1024
"""Up to so many rows, comparing each with all others takes less time than sorting them."""


@dataclasses.dataclass(frozen=True, eq=False)
class Steps:
    """A handle on steps of any shape `S`, which a view reads through.

    Nothing is fetched until it is asked for, and a step that is not `held` reads as zeros.

    Example:
        >>> class RecordBefore(rp.custom.View):
        ...     def read(self, steps: rp.custom.Steps):
        ...         before = steps.shift(-1)
        ...         return before.record(), before.held
        >>> buffer = rp.Buffer(4, view=RecordBefore())
        >>> state = buffer.extend(buffer.init(0), np.array([[7], [8]]))
        >>> batch = buffer.read(state, rp.Index(0, np.arange(2)))
        >>> batch.data.tolist(), batch.valid.tolist()
        ([0, 7], [False, True])
    """

    _store: Store
    _env: Array
    _position: Array
    _cursor: Cursor
    _mask: Array
    _reads: list[Array]
    """What this handle and its relatives have gathered from arrays that `write` can change."""
    _known_row: Array | None = None
    """The rows, if a relative has fetched them."""
    _next_first: Array | None = None
    """`shift(1).first`, if that is known."""

    @property
    def held(self) -> Array:
        """`[S]` bool: the step is stored, and no `where` has ruled it out."""
        if self._fetched and self._store.layout.schema.episodic:
            # This is cheaper than asking the cursor.
            return rows.header_flag(self._store.layout, self._row, "stored")
        return self._held_by_cursor

    @property
    def episode(self) -> Array:
        """`[S]` int32: the position of its episode's first step. Meaningful where `held`."""
        self._store.layout.schema.require_episodes("steps.episode")
        return rows.episode_of(self._row)

    @property
    def first(self) -> Array:
        """`[S]` bool: the step starts an episode."""
        self._store.layout.schema.require_episodes("steps.first")
        return rows.header_flag(self._store.layout, self._row, "first")

    @property
    def has_next_obs(self) -> Array:
        """`[S]` bool: the step is `held`, and a target may use its `field("next_obs")`.

        If the buffer stores no `next_obs`, the step must be terminated or have one after it.
        """
        if not self._store.layout.schema.lacks_next_obs:
            return self.held
        return self.field("terminated") | self._following.held

    def shift(self, steps: ArrayLike) -> Steps:
        """The steps that many later in the same envs: a scalar, or `[S]`."""
        position = (self._position + jnp.asarray(steps, jnp.int32)) & POSITION_MASK
        return dataclasses.replace(self, _position=position, _known_row=None, _next_first=None)

    def window(self, length: int, start: int = 0) -> Steps:
        """`[*S, length]` consecutive steps, from `start` steps after each of these."""
        offsets = np.arange(start, start + length, dtype=np.int32)
        return at_offsets(self, offsets.reshape((1,) * self._position.ndim + (length,)))

    def where(self, mask: Array) -> Steps:
        """The same steps, but not `held` where `mask`, `[S]`, is false."""
        row = zero_unless(mask, self._row) if self._fetched else None
        return dataclasses.replace(self, _mask=self._mask & mask, _known_row=row)

    def pick(self, k: Array | int) -> Steps:
        """Step `k` of a `window`, an int or `[S]` inside it, without fetching its row again."""
        if isinstance(k, int):
            row = self._row[..., k, :]
        else:
            *lead, length, width = self._row.shape
            first = length * jnp.arange(math.prod(lead), dtype=jnp.int32).reshape(lead)
            row = take(
                self._row.reshape(first.size * length, width), first + jnp.clip(k, 0, length - 1)
            )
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
        """One field of the stored `Transition`s, with leaves `[*S, ...]`.

        If they have no `next_obs`, it is the `obs` of the episode's following step, or else zeros.
        """
        schema = self._store.layout.schema
        schema.require_episodes(f"steps.field({name!r})")
        check_choice("steps.field", "name", name, tuple(Transition.__dataclass_fields__))
        if name == "next_obs" and schema.lacks_next_obs:
            return self._following.field("obs")
        structure: Any = jax.tree.structure(getattr(schema.example(), name))
        return structure.unflatten(self._leaf(i) for i in schema.under(name))

    def sequence(self, time_major: bool = False) -> PyTree:
        """A `Trajectory`, or plain records, whose time is the last axis of `S` or else leads."""
        steps = self._time_first() if time_major else self
        data = steps.record()
        if not self._store.layout.schema.episodic:
            return data
        # A reset with no flag shows only in the step after.
        next_first = steps.shift(1).first if steps._next_first is None else steps._next_first
        cut = steps.held & next_first & ~data.terminated
        fields = vars(data) | {"truncated": data.truncated | cut}
        return Trajectory(**fields, valid=steps.held, first=steps.first, time_major=time_major)

    def _time_first(self) -> Steps:
        """The same steps with their last axis first, so that no large leaf has to be transposed."""
        row = self._row if self._fetched else None
        parts = self._env, self._position, self._cursor, self._mask, row, self._next_first
        env, position, cursor, mask, row, next_first = jax.tree.map(
            lambda x: jnp.moveaxis(x, self._position.ndim - 1, 0), parts
        )
        return Steps(self._store, env, position, cursor, mask, self._reads, row, next_first)

    def remaining(self) -> Array:
        """`[S]` int32: how many later steps of the same episode are stored. It searches."""
        later = zero_unless(self.held, self._cursor.age(self._position))
        episode = self.episode
        return count_leading(
            lambda k: self.shift(k + 1).episode == episode,
            later,
            self._store.layout.capacity - 1,
        )

    @cached_property
    def _following(self) -> Steps:
        """The next step, which is `held` only if it is of the same episode."""
        following = self.shift(1).where(self.held)
        return following.where(~following.first)

    @cached_property
    def _held_around(self) -> dict[int, Array]:
        """The results of `held_around_in_episode`, by its `most_later`."""
        return {}

    @cached_property
    def _held_by_cursor(self) -> Array:
        return self._mask & self._cursor.holds(self._position)

    @property
    def _fetched(self) -> bool:
        return self._known_row is not None or "_row" in vars(self)

    @cached_property
    def _row(self) -> Array:
        if self._known_row is not None:
            return self._known_row
        self._reads.append(self._store.rows.read_once(*slots(self), self.held))
        return self._reads[-1]

    def _leaf(self, number: int) -> Array:
        layout = self._store.layout
        leaf = layout.schema.leaves[number]
        if number in layout.large_leaves:
            ring = self._store.large_leaves[layout.large_leaves.index(number)]
            env, slot = slots(self)
            bits = _unpacked(layout, number, ring.read_once(env, slot, self.held))
            values, marker = with_marker(from_bits(bits, leaf.dtype), slot)
            self._reads.append(marker)
            return values.reshape(self._position.shape + leaf.shape)
        if (column := dict(layout.columns).get(number)) is not None:
            bits = self._row[..., column : column + leaf.size]
        elif leaf.keys[0] in ("terminated", "truncated"):
            return rows.header_flag(layout, self._row, leaf.keys[0])
        else:
            bits = self._observation(leaf.keys[0], layout.schema.under(leaf.keys[0]).index(number))
        return from_bits(bits, leaf.dtype).reshape(self._position.shape + leaf.shape)

    def _observation(self, field: str, number: int) -> Array:
        stacks = read_stack(self._store, number, self._env, self._frames_end(field), self.held)
        return _joined(self._store, number, stacks)

    def _frames_end(self, field: str) -> Array:
        """The slot after the newest frame of `obs` or `next_obs`, which may be a lap too low."""
        later = rows.frames_since(self._store.layout, self._row, self._cursor.frame, field)
        return self._cursor.frame_slot - later


def locate(store: Store, index: Index, mask: Array | None = None) -> Steps:
    """Returns the `Steps` at `index`. Those that are masked or in an unknown env are not stored."""
    chex.assert_equal_shape([index.env, index.position])
    known = (index.env >= 0) & (index.env < store.num_envs)
    mask = known if mask is None else known & mask
    return Steps(store, index.env, index.position, store.cursor_of(index.env), mask, [])


def schema_of(steps: Steps) -> Schema:
    return steps._store.layout.schema


def read_leaf(steps: Steps, number: int) -> Array:
    """One leaf of `steps.record()`, by its number in the schema. No other is read."""
    return steps._leaf(number)


def read_leaf_of_columns(window: Steps, number: int, columns: int | slice) -> Array:
    """`read_leaf` at `[..., columns]` of steps from `at_offsets`. Their rows are fetched once."""

    def chosen(x: Array) -> Array:
        if x.shape[-1] == 1:  # It is the same for all columns.
            return x if isinstance(columns, slice) else x[..., 0]
        return x[..., columns]

    parts = window._env, window._position, window._cursor, window._mask
    env, position, cursor, mask = jax.tree.map(chosen, parts)
    row = None if number in window._store.layout.large_leaves else window._row[..., columns, :]
    return Steps(window._store, env, position, cursor, mask, window._reads, row)._leaf(number)


def at_offsets(steps: Steps, offsets: ArrayLike) -> Steps:
    """`[*S, K]` steps, at `offsets` from each of `steps`. They broadcast to that shape."""
    env, position, cursor, held = jax.tree.map(
        lambda x: x[..., None], (steps._env, steps._position, steps._cursor, steps.held)
    )
    return Steps(steps._store, env, position, cursor, held, steps._reads).shift(offsets)


def sequence_window(steps: Steps, length: int, start: int = 0) -> Steps:
    """`steps.window`, fetched in one gather with all that its `sequence` will need."""
    return steps.window(length + 1, start)._but_last()


def obs_and_next_obs(first: Steps, last: Steps) -> tuple[PyTree, PyTree]:
    """`first`'s `obs`, and `last`'s `next_obs` or else its `obs`. Short ones share a gather."""
    store, schema = first._store, first._store.layout.schema
    ends, held = (first._frames_end("obs"), last._frames_end("next_obs")), (first.held, last.held)
    pairs = []
    both: Any
    for number, i in enumerate(schema.under("obs")):
        leaf = schema.leaves[i]
        if store.layout.packings[i].nbytes <= SHORT_ROW_BYTES:
            joint = first._env[..., None], jnp.stack(ends, -1), jnp.stack(held, -1)
            both = jnp.unstack(read_stack(store, number, *joint), axis=first._env.ndim)
        else:
            both = [read_stack(store, number, first._env, *x) for x in zip(ends, held, strict=True)]
        bits = (_joined(store, number, both[k]) for k in (0, 1))
        pairs.append([from_bits(x, leaf.dtype).reshape(held[0].shape + leaf.shape) for x in bits])
    structure: Any = jax.tree.structure(schema.example().obs)
    return structure.unflatten(x for x, _ in pairs), structure.unflatten(x for _, x in pairs)


def _joined(store: Store, leaf: int, stacks: Array) -> Array:
    split, number = store.layout.splits[leaf], store.layout.schema.under("obs")[leaf]
    frames = _unpacked(store.layout, number, stacks, is_interleaved=split.outer > 1)
    return split.join(frames, (split.depth * split.frame_size,))


def reads_made(steps: Steps) -> list[Array]:
    """What has been read through `steps` that a later `write` must wait for."""
    return steps._reads


def held_earlier_in_episode(steps: Steps) -> Array:
    """How many earlier steps of each step's episode are still stored, or 0 if it is not stored.

    Plain records count as one episode.
    """
    earlier = steps._cursor.rank(steps._position)
    if schema_of(steps).episodic:
        earlier = jnp.minimum((steps._position - steps.episode) & POSITION_MASK, earlier)
    return zero_unless(steps.held, earlier)


def held_around_in_episode(steps: Steps, most_later: int) -> tuple[Array, Array]:
    """`held_earlier_in_episode`, and likewise the later steps, up to `most_later`.

    For transitions that is a short search. Only its result is kept, so a GPU takes one launch.
    """
    later = zero_unless(steps.held, jnp.minimum(steps._cursor.age(steps._position), most_later))
    if not schema_of(steps).episodic:
        return held_earlier_in_episode(steps), later

    def unkept(steps: Steps) -> Steps:
        row = steps._store.rows.read(*slots(steps), steps.held)
        return dataclasses.replace(steps, _known_row=row)

    if most_later not in steps._held_around:
        own = unkept(steps)
        if most_later <= _SCANNED_AT_ONCE:
            ahead = unkept(steps.window(most_later, start=1))
            same = ahead.held & (ahead.episode == own.episode[..., None])
            later = reduce_axis(same.astype(jnp.int32), lax.add)
        else:
            later = count_leading(
                lambda k: unkept(steps.shift(k + 1)).episode == own.episode, later, most_later
            )
        both = materialize(stack_columns([held_earlier_in_episode(own), later]))
        steps._held_around[most_later] = both
        steps._reads.append(both)
    return steps._held_around[most_later][..., 0], steps._held_around[most_later][..., 1]


def restarts(steps: Steps) -> Array:
    """Whether each step's `obs` is not the last `next_obs`, or it was added with `first=`."""
    return rows.header_flag(steps._store.layout, steps._row, "restarts")


def whole_observations(steps: Steps) -> tuple[Array, Array]:
    """Whether each step's `obs`, and its `next_obs`, may share no frame with those before it."""
    oldest = steps._cursor.rank(steps._position) == 0
    whole = rows.header_flag(steps._store.layout, steps._row, "whole_next_obs")
    if schema_of(steps).lacks_next_obs:
        return whole | oldest, jnp.zeros_like(whole)
    return steps.first | oldest, whole


def read_frame(steps: Steps, leaf: int, of_next_obs: Array, age: Array) -> Array:
    """`[*S, frame_size]`: the bits of a frame of one leaf of `obs` or `next_obs`, 0 its newest."""
    store = steps._store
    end = jnp.where(of_next_obs, steps._frames_end("next_obs"), steps._frames_end("obs"))
    slot = wrap(end - 1 - age, store.layout.frames)
    frames = store.frames[leaf].read(steps._env, slot, None)
    return _unpacked(store.layout, store.layout.schema.under("obs")[leaf], frames)


def _unpacked(layout: Layout, number: int, rows: Array, is_interleaved: bool = False) -> Array:
    """The bits in rows of a large leaf, or of the frames of a leaf of `obs`.

    A stack `is_interleaved` if its frames alternate in the result, as channels do.
    """
    packing, leaf = layout.packings[number], layout.schema.leaves[number]
    # Fused with the reshape to a picture, a gather would copy a line or a pixel at a time.
    is_whole_picture = packing.dtype == leaf.dtype == np.uint8 and len(leaf.shape) > 1
    return packing.unpack(
        end_of_cpu_kernel(rows) if is_whole_picture and not is_interleaved else rows
    )


def frames_and_tiles_since(steps: Steps) -> tuple[Array, dict[int, Array]]:
    """The frames after each step's first, and the tiles that each compressed leaf's count for."""
    store, cursor, layout = steps._store, steps._cursor, steps._store.layout
    later, tiles = rows.frames_since(layout, steps._row, cursor.frame, "obs"), {}
    for leaf, number in enumerate(layout.schema.under("obs")):
        if isinstance(frames := store.frames[leaf], TiledFrames):
            slots = oldest_and_newest_slot(store, leaf, cursor.frame_slot, later)
            tiles[number] = frames.tiles_since(steps._env, *slots)
    return later + layout.depth - 1, tiles


def slots(steps: Steps) -> tuple[Array, Array]:
    """The env and the ring slot of each step, meaningful where it is stored."""
    return steps._env, steps._store.slot(steps._cursor, steps._position)


def overwrite(store: Store, index: Index, values: dict[int, Array], mask: Array | None) -> Store:
    """Sets the leaves that `values` numbers, at the stored steps of `index`."""
    steps = locate(store, index, mask)
    env, slot, held = (x.ravel() for x in (*slots(steps), steps.held))
    if held.size == 0:
        return store
    wanted = held & is_last_for_its_step(jnp.where(held, env, -1), slot)
    return write_slots(store, env, slot, values, wanted)


def write_slots(
    store: Store, env: Array, slot: Array, values: dict[int, Array], wanted: Array
) -> Store:
    """Sets the leaves that `values` numbers, at vectors of slots that differ where `wanted`."""
    layout = store.layout
    rows, columns = store.rows, dict(layout.columns)
    if small := [number for number in values if number in columns]:
        # A TPU writes only whole rows without a loop.
        words = rows.read_once(env, slot, wanted)
        for number in small:
            size, start = layout.schema.leaves[number].size, columns[number]
            new = leaf_words(values[number], wanted.shape, size)
            words = jnp.concatenate([words[:, :start], new, words[:, start + size :]], axis=1)
        rows = rows.write(SlotWrite(env, slot, words, wanted))

    def packed(number: int) -> Array:
        return layout.packings[number].pack(to_bits(values[number]).reshape(wanted.size, -1))

    large = tuple(
        ring.write(SlotWrite(env, slot, packed(i), wanted)) if i in values else ring
        for i, ring in zip(layout.large_leaves, store.large_leaves, strict=True)
    )
    return store.replace(rows=rows, large_leaves=large)


def is_last_for_its_step(env: Array, slot: Array) -> Array:
    """Whether no later row names the same step. A scatter's own order is unspecified."""
    row = jnp.arange(len(env), dtype=jnp.int32)
    if len(row) <= _MOST_COMPARED_IN_PAIRS:
        env, slot = materialize(env), materialize(slot)
        same = (env[:, None] == env[None]) & (slot[:, None] == slot[None])
        return reduce_axis(zero_unless(same, jnp.broadcast_to(row, same.shape)), lax.max) == row
    env, slot, row = lax.sort((env, slot, row), num_keys=3)
    last = jnp.append((env[1:] != env[:-1]) | (slot[1:] != slot[:-1]), True).astype(jnp.int32)
    return put(jnp.zeros_like(last), row, last, row >= 0) != 0
