"""Each env's place in its rings, and its counters."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay.records import POSITION_MASK


class Cursor(NamedTuple):
    """The int32 columns of one table `[N, columns]`, which is one leaf and one gather."""

    head: Array
    """The position of the next step."""
    slot: Array
    """Where in the ring of steps it goes."""
    size: Array
    """Steps held."""
    frame: Array
    """Frames written so far, modulo 2**32."""
    frame_slot: Array
    """Where in the ring of frames the next one goes."""
    episode: Array
    """The position of the first step of the newest step's episode."""
    running: Array
    """1 if the newest step had neither flag."""
    cuts: Array
    """Episodes that ended with no flag."""
    left_early: Array
    """Steps that left because the frame reserve ran out."""
    # The rest are faults. A call counts them on the first env that it has.
    bad_env_ids: Array
    bad_flags: Array
    bad_priorities: Array
    foreign_indices: Array
    refused_steps: Array

    @classmethod
    def unpack(cls, table: Array) -> "Cursor":
        return cls(*(table[..., i] for i in range(len(cls._fields))))

    def pack(self) -> Array:
        return jnp.stack(self, axis=-1)

    def pack_counting(self, table: Array, **more: Array) -> Array:
        """`pack`, with the counters of `table` raised by `more`. Few parts make one kernel."""
        counters = table[:, COUNTERS:]
        column = lax.broadcasted_iota(jnp.int32, counters.shape, 1) + COUNTERS
        rise = jnp.zeros_like(counters)
        for name, number in more.items():
            rise = jnp.where(column == self._fields.index(name), number[:, None], rise)
        return jnp.concatenate([*(x[:, None] for x in self[:COUNTERS]), tally(counters, rise)], 1)

    @property
    def tail(self) -> Array:
        """The position of the oldest step held."""
        return (self.head - self.size) & POSITION_MASK

    def age(self, position: Array) -> Array:
        """How many steps came after the one at `position`; it is held if that is below `size`."""
        return (self.head - 1 - position) & POSITION_MASK

    def holds(self, position: Array) -> Array:
        return self.age(position) < self.size


READ_COLUMNS = Cursor._fields.index("episode")
"""Reading steps needs only the columns before this one."""
COUNTERS = Cursor._fields.index("cuts")
"""From this column on, they only count."""

FAULTS = {
    "bad_env_ids": "steps were left out because their env_ids were duplicate or out of range",
    "bad_flags": "steps were left out because a flag or mask was neither 0 nor 1",
    "bad_priorities": "priorities were left out because they were NaN or infinite",
    "foreign_indices": (
        "rows were skipped because their index belongs to another shard; pass local=False "
        "for indices that were reordered after sample()"
    ),
    "refused_steps": "steps were refused because the queue was full; pop first, or ask can_add()",
}


def tally(counter: Array, more: Array) -> Array:
    """`counter + more`, stopping at the largest int32."""
    return counter + jnp.minimum(more, POSITION_MASK - counter)
