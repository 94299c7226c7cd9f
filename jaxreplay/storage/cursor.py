"""Each env's place in its rings, and its counters."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxreplay.backend.ordering import stack_columns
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
    """Frames written so far, modulo 2**31."""
    frame_slot: Array
    """Where in the ring of frames the next one goes."""
    episode: Array
    """The position of the first step of the newest step's episode."""
    running: Array
    """1 if the newest step had neither flag."""
    cuts: Array
    """Episodes that ended with no flag."""
    left_early: Array
    """Steps that left because the frame reserve, or the room for tiles, ran out."""
    mismatch_lead: Array
    """Steps whose `obs` unexpectedly differed from the last `next_obs`, less all other steps."""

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
        """The position of the oldest step held."""
        return (self.head - self.size) & POSITION_MASK

    def age(self, position: Array) -> Array:
        """How many steps came after the one at `position`; it is held if that is below `size`."""
        return (self.head - 1 - position) & POSITION_MASK

    def rank(self, position: Array) -> Array:
        """How many held steps came before the one at `position`; negative if it has left."""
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
