"""`Ledger`: what an archive knows of its records.

The records lie in a `Store` of one env, whose ring fills from slot 0 and never turns. To the store
and to a sampler, a record's position is therefore its slot. To the user, its `Index` is its slot
and the number of records that were offered before it, which the ledger keeps.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay.backend.bits import from_bits, to_bits
from jaxreplay.backend.gather import take_elements_once
from jaxreplay.backend.scatter import put_elements
from jaxreplay.backend.tiling import vector_shape
from jaxreplay.records import POSITION_MASK

_LANES = 128


class WideCount(NamedTuple):
    """Numbers below 2**64, as two uint32 arrays."""

    high: Array
    low: Array

    def plus(self, more: Array) -> "WideCount":
        """Adds int32 numbers from 0."""
        low = self.low + more.astype(jnp.uint32)
        return WideCount(self.high + (low < self.low).astype(jnp.uint32), low)

    @property
    def position(self) -> Array:
        """The numbers modulo 2**31, as int32."""
        return (self.low & np.uint32(POSITION_MASK)).astype(jnp.int32)


class Ledger(NamedTuple):
    """`State.ledger`. What it has for a slot without a record means nothing."""

    offered: WideCount
    """`[1]`: the records offered so far, but for those that were masked or left out."""
    nan_scores: Array
    """`[1]` int32."""
    positions: Array
    """By slot, as bits: how many records were offered before this one, modulo 2**31."""
    scores: Array | None
    """By slot, as bits, with `keep="best"`."""

    @classmethod
    def empty(cls, capacity: int, scored: bool) -> "Ledger":
        shape = vector_shape(1, capacity + -capacity % _LANES)
        offered = WideCount(jnp.zeros(1, jnp.uint32), jnp.zeros(1, jnp.uint32))
        scores = jnp.zeros(shape, jnp.uint32) if scored else None
        return cls(offered, jnp.zeros(1, jnp.int32), jnp.zeros(shape, jnp.uint32), scores)

    def position_at(self, slot: Array) -> Array:
        return from_bits(take_elements_once(self.positions, slot), jnp.int32)

    def score_at(self, slot: Array) -> Array:
        assert self.scores is not None
        return from_bits(take_elements_once(self.scores, slot), jnp.float32)

    def claimed_by_last(self, slot: Array, wanted: Array) -> tuple["Ledger", Array]:
        """Finds the last wanted row for each slot, whose position must then be set.

        The rows compete in `positions`, which is cheaper than sorting them.
        """
        row = jnp.arange(len(slot), dtype=jnp.uint32)
        claims = put_elements(self.positions, slot, row, wanted, repeats_agree=False)
        return self._replace(positions=claims), wanted & (take_elements_once(claims, slot) == row)

    def with_positions(self, slot: Array, position: Array, wanted: Array) -> "Ledger":
        return self._replace(
            positions=put_elements(self.positions, slot, to_bits(position), wanted)
        )

    def with_scores(self, slot: Array, score: Array, wanted: Array) -> "Ledger":
        assert self.scores is not None
        return self._replace(scores=put_elements(self.scores, slot, to_bits(score), wanted))
