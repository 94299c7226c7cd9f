"""Which records an archive keeps: a reservoir, or those with the best scores."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay.backend.bits import from_bits, from_ordered, to_bits
from jaxreplay.backend.indexing import put, put_elements, take, take_elements_once
from jaxreplay.backend.memory import vector_shape
from jaxreplay.backend.random import int_below, random_words
from jaxreplay.backend.reductions import count_before
from jaxreplay.records import POSITION_MASK

# `Ledger`: what an archive knows of its records.
#
# The records lie in a `Store` of one env, whose ring fills from slot 0 and never turns. To the
# store and to a sampler, a record's position is therefore its slot. To the user, its `Index` is its
# slot and the number of records that were offered before it, which the ledger keeps.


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


# `keep="uniform"`: Algorithm R (Vitter, 1985), for many records at once.


def reservoir_slots(
    key: Array, capacity: int, next_free: Array, number: WideCount, offered: Array
) -> tuple[Array, Array]:
    """Returns the slot of each of `[M]` rows, and whether it enters. A later one may take it again.

    Args:
        key: A PRNG key.
        capacity: The slots.
        next_free: The slot that each row would take if there were no end to them.
        number: Each row's number among all records offered, counted from 1.
        offered: The rows that count.
    """
    drawn = wide_int_below(random_words(key, offered.shape), number, capacity)
    slot = jnp.where(next_free < capacity, next_free, drawn)
    return slot, offered & (slot < capacity)


def wide_int_below(words: tuple[Array, Array], bound: WideCount, most: int) -> Array:
    """`min(words * bound // 2**64, most)` as int32, exactly, for a `most` of up to 2**30.

    With random words, each number below `bound` has its chance to within 2**-64.
    """
    high, low = words

    def upper_word(a: Array, b: Array) -> Array:
        return int_below((a, jnp.zeros_like(a)), b).astype(jnp.uint32)

    middle = high * bound.low + upper_word(low, bound.low)
    carry = (middle + low * bound.high < middle).astype(jnp.uint32)
    terms = (
        int_below(words, bound.low).astype(jnp.uint32),
        upper_word(low, bound.high),
        jnp.where(upper_word(high, bound.high) == 0, high * bound.high, np.uint32(most)),
    )
    total = sum((jnp.minimum(x, np.uint32(most)) for x in terms), carry)
    return jnp.minimum(total, np.uint32(most)).astype(jnp.int32)


# `keep="best"`: the highest scores stay, and of equal ones the earlier record.


def best_slots(
    ledger: Ledger, capacity: int, size: Array, score: Array, offered: Array
) -> tuple[Array, Array]:
    """Returns the slot of each of `[M]` rows, and whether the row is stored after the last.

    At most `M` stored records can be evicted, so only the `M` worst are sorted with the new ones.
    """
    rows = len(score)
    worst = _worst_slots(ledger, capacity, size, min(rows, capacity))
    place = jnp.arange(len(worst) + rows, dtype=jnp.int32)
    present = jnp.concatenate([worst < size, offered])
    # Stored records come first and oldest first, so a stable sort settles ties.
    keys = ~present, -jnp.concatenate([ledger.score_at(worst), score])
    order = lax.sort((*keys, place), num_keys=2, is_stable=True)[-1]
    room = capacity - size + jnp.minimum(size, len(worst))
    stays = put(jnp.zeros_like(place), order, (place < room).astype(jnp.int32), order >= 0) != 0

    leaves, enters = (present & ~stays)[: len(worst)], (present & stays)[len(worst) :]
    vacated = put(jnp.zeros_like(worst), count_before(leaves)[0], worst, leaves)
    next_free = size + count_before(enters)[0]
    return jnp.where(next_free < capacity, next_free, take(vacated, next_free - capacity)), enters


def _worst_slots(ledger: Ledger, capacity: int, size: Array, count: int) -> Array:
    """The slots of the `count` records to evict first, oldest first. If fewer are stored,
    empty slots make up the number."""
    assert ledger.scores is not None
    held = jnp.arange(capacity, dtype=jnp.int32) < size
    score = from_bits(ledger.scores.ravel()[:capacity], jnp.float32)
    position = from_bits(ledger.positions.ravel()[:capacity], jnp.int32)
    age = (ledger.offered.position - 1 - position) & POSITION_MASK
    limit = -lax.top_k(jnp.where(held, -score, -jnp.inf), count)[0].min()
    urgency = jnp.where(score < limit, jnp.inf, _as_ordered_floats(2**30 - 1 - age))
    worst = lax.top_k(jnp.where(held & (score <= limit), urgency, -jnp.inf), count)[1]
    return lax.sort((-take(age, worst), worst), num_keys=1)[1]


def _as_ordered_floats(x: Array) -> Array:
    """Normal floats in the order of the 31-bit integers `x`. Only floats have a fast `top_k`."""
    return from_ordered(jnp.where(x < 0, x - 2**23, x + 2**23), jnp.float32)
