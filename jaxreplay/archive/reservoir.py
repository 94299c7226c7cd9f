"""`keep="uniform"`: Algorithm R (Vitter, 1985), for many records at once."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay.archive.ledger import WideCount
from jaxreplay.backend.random import int_below, random_words


def choose_slots(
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
