"""The arrays that hold a buffer's steps."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxreplay.backend.bits import zero_unless
from jaxreplay.backend.indexing import take
from jaxreplay.backend.ordering import stack_columns
from jaxreplay.records import POSITION_MASK
from jaxreplay.storage.frames import Frames, RawFrames, TiledFrames
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.ring import Ring, wrap

INTERRUPTED = 2
"""A value of `Cursor.running`: the next step starts an episode all the same."""


class Cursor(NamedTuple):
    """Each env's place in its rings, and its counters: the int32 columns of one table."""

    head: Array
    """The position of the next step."""
    slot: Array
    """Where in the ring of steps it goes."""
    size: Array
    """Steps stored."""
    frame: Array
    """Frames written so far, modulo 2**31."""
    frame_slot: Array
    """Where in the ring of frames the next one goes."""
    episode: Array
    """The position of the first step of the newest step's episode."""
    running: Array
    """Not 0 if the newest step was neither terminated nor truncated. See `INTERRUPTED`."""
    cuts: Array
    """Episodes that ended without being terminated or truncated."""
    left_early: Array
    """Steps that were evicted because the frame reserve, or the room for tiles, ran out."""
    mismatch_lead: Array
    """Counts 1 for each step whose `obs` unexpectedly differed from the previous `next_obs`, and -1
    for each other step. If it is positive, `check` reports that most steps do not follow on."""

    @classmethod
    def unpack(cls, table: Array) -> "Cursor":
        return cls(*(table[..., i] for i in range(len(cls._fields))))

    def with_time_axis(self) -> "Cursor":
        """Columns of `[1, M]`, to go with steps of `[T, M]`."""
        return Cursor(*(column[None] for column in self))

    def pack(self) -> Array:
        return stack_columns(self)

    @property
    def tail(self) -> Array:
        """The position of the oldest step stored."""
        return (self.head - self.size) & POSITION_MASK

    def age(self, position: Array) -> Array:
        """How many steps came after the one at `position`; it is stored if that is below `size`."""
        return (self.head - 1 - position) & POSITION_MASK

    def rank(self, position: Array) -> Array:
        """How many stored steps came before the one at `position`; negative once evicted."""
        return self.size - 1 - self.age(position)

    def holds(self, position: Array) -> Array:
        return self.age(position) < self.size


FAULTS = {
    "bad_env_ids": "steps were left out because their env_ids were duplicate or out of range",
    "bad_flags": "steps were left out because a flag or mask was neither 0 nor 1",
    "bad_priorities": "priorities were left out because they were NaN or infinite",
    "foreign_indices": (
        "rows were skipped because their index belongs to another shard; leave out local=True "
        "for indices that were reordered after sample(), or are those of several batches"
    ),
    "refused_steps": "steps were refused because the queue was full; pop first, or ask can_add()",
}


def saturating_add(counter: Array, more: Array) -> Array:
    """`counter + more`, stopping at the largest int32."""
    return counter + jnp.minimum(more, POSITION_MASK - counter)


_IN_TABLE = [name for name in FAULTS if name != "bad_priorities"]


class Store(struct.PyTreeNode):
    """The cursors and rings of all envs. The envs lead each array, so cutting it shards it.

    Values are kept as unsigned integers: see `to_bits` and `Packing`.
    """

    cursors: Array
    """`[N, columns]`: the packed `Cursor`."""
    faults: Array
    """`[N, 4]`: the `FAULTS` but one, in one leaf, since each leaf slows an eager call."""
    bad_priorities: Array
    """`[N]`. It has the shape of the largest priority, so that a GPU writes both in one launch."""
    rows: Ring
    """A row per step: see `storage.rows`."""
    large_leaves: tuple[Ring, ...]
    frames: tuple[Frames, ...]
    """For each leaf of an observation."""
    layout: Layout = struct.field(pytree_node=False)

    @classmethod
    def empty(cls, layout: Layout, num_envs: int) -> "Store":
        packings, plans = layout.packings, layout.tile_plans
        return cls(
            cursors=jnp.zeros((num_envs, len(Cursor._fields)), jnp.int32),
            faults=jnp.zeros((num_envs, len(_IN_TABLE)), jnp.int32),
            bad_priorities=jnp.zeros(num_envs, jnp.int32),
            rows=Ring.empty(num_envs, layout.capacity, layout.width, jnp.uint32),
            large_leaves=tuple(
                Ring.empty(num_envs, layout.capacity, packings[i].width, packings[i].dtype)
                for i in layout.large_leaves
            ),
            frames=tuple(
                TiledFrames.empty(num_envs, layout.frames, packings[i], plans[i])
                if i in plans
                else RawFrames.empty(num_envs, layout.frames, packings[i])
                for i in layout.schema.under("obs")
            ),
            layout=layout,
        )

    @property
    def num_envs(self) -> int:
        return self.cursors.shape[-2]

    @property
    def envs(self) -> Array:
        return jnp.arange(self.num_envs, dtype=jnp.int32)

    @property
    def cursor(self) -> Cursor:
        """Every env's cursor, as `[N]` columns."""
        return Cursor.unpack(self.cursors)

    def cursor_of(self, env: Array) -> Cursor:
        """The cursors of some envs, as columns shaped like `env`, which is clamped."""
        return Cursor.unpack(take(self.cursors, env))

    def with_cursor(self, **columns: Array) -> "Store":
        """Replaces some of the cursor's `[N]` columns."""
        return self.replace(cursors=self.cursor._replace(**columns).pack())

    def slot(self, cursor: Cursor, position: Array) -> Array:
        """Where in its env's ring the step at `position` is, if it is stored."""
        return wrap(cursor.slot - 1 - cursor.age(position), self.layout.capacity)

    def position_at(self, cursor: Cursor, slot: Array) -> Array:
        """The position of the step that was last written to a slot of its env's ring."""
        age = wrap(cursor.slot - 1 - slot, self.layout.capacity)
        return (cursor.head - 1 - age) & POSITION_MASK

    @property
    def fault_counts(self) -> dict[str, Array]:
        """`[N]` for each of the `FAULTS`."""
        table = dict(zip(_IN_TABLE, jnp.unstack(self.faults, axis=-1), strict=True))
        return {name: table.get(name, self.bad_priorities) for name in FAULTS}

    def with_fault_counts(self, counts: dict[str, Array]) -> "Store":
        """Undoes `fault_counts`."""
        table = stack_columns([counts[name] for name in _IN_TABLE])
        return self.replace(faults=table, bad_priorities=counts["bad_priorities"])

    def with_fault(self, name: str, number: Array) -> "Store":
        """Adds `number` to one of the `FAULTS`, on the first env."""
        more = zero_unless(self.envs == 0, jnp.atleast_1d(number))
        if name not in _IN_TABLE:
            return self.replace(bad_priorities=saturating_add(self.bad_priorities, more))
        column = jnp.array([[x == name for x in _IN_TABLE]])
        return self.replace(faults=saturating_add(self.faults, jnp.where(column, more[:, None], 0)))

    def without_faults(self) -> "Store":
        """Zeroes all that `check` goes by."""
        zero = jnp.zeros_like(self.bad_priorities)
        store = self.with_cursor(left_early=zero, mismatch_lead=zero)
        return store.replace(faults=jnp.zeros_like(self.faults), bad_priorities=zero)

    def resumed(self) -> "Store":
        """Ends the open episodes of steps without `next_obs`, once they have been read from files.

        The envs have probably been reset since, and no observation would show that.
        """
        if not self.layout.schema.lacks_next_obs:
            return self
        return self.with_cursor(running=jnp.minimum(self.cursor.running, 1) * INTERRUPTED)

    def cleared(self) -> "Store":
        """Drops every step. Positions go on, which makes every earlier index stale."""
        zero = jnp.zeros_like(self.cursor.size)
        return self.with_cursor(size=zero, running=zero)
