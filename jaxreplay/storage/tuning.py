"""Operations that change no value, but steer what XLA makes of the code around them."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay.storage.arrays import reduce_whole, take, to_bits

_CACHE_LINE = 64
_CACHED_BYTES = 2**20
"""An array up to this size is likely to be in a CPU's cache already."""
_MOST_TOUCHED = 8192
"""More rows than this would push each other out of the cache before they were copied."""


def once(x: Array) -> Array:
    """The int32 `x`, which must not be -2**31, computed once and kept.

    XLA repeats cheap arithmetic in every kernel that uses its result, and for every element of a
    gather that it addresses. It does not repeat a remainder, and this one costs a comparison.
    `optimization_barrier` does not stop fusion on a CPU.
    """
    return lax.rem(x, np.int32(-(2**31)))


def apart(x: Array) -> Array:
    """The integers `x`, which on a CPU share a kernel neither with their makers nor their users.

    XLA fuses nothing with a windowed reduction, and this one joins each entry with a zero.
    """

    def windowed(x: Array) -> Array:
        ones, zero = (1,) * x.ndim, np.zeros((), x.dtype)
        padding = ((0, 1), *((0, 0) for _ in ones))
        return lax.reduce_window(x[None], zero, lax.bitwise_or, (2, *ones), (1, *ones), padding)[0]

    return lax.platform_dependent(x, cpu=windowed, default=lambda x: x)


def fetch(array: Array, address: Array) -> Array:
    """`take`, for short rows that lie far apart in a large array.

    A CPU that copies row after row waits for each cache miss in turn. A first pass that touches
    one word per cache line has many misses in flight, which about halves the time.
    """
    words = array.shape[1]
    row_bytes = words * array.dtype.itemsize
    if address.size > _MOST_TOUCHED:
        return take(array, apart(address))
    address = once(address)
    if not 16 <= row_bytes <= 4 * _CACHE_LINE or array.nbytes <= _CACHED_BYTES:
        return take(array, address)

    def touched(array: Array, address: Array) -> Array:
        flat, gaps = address.ravel(), -(-(row_bytes - array.dtype.itemsize) // _CACHE_LINE)
        seen = to_bits(take(array, flat)[:, :: (words - 1) // gaps]).astype(jnp.int32)
        # No address is negative, so this adds 0, but only once every line has been touched.
        zeros = functools.reduce(lax.bitwise_or, jnp.unstack(seen, axis=1)) & (flat >> 31)
        return address + reduce_whole(zeros, lax.bitwise_or)

    address = lax.platform_dependent(array, address, cpu=touched, default=lambda _, same: same)
    return take(array, address)


def after(value: Array, reads: Sequence[Array], zero: Array) -> Array:
    """`value` unchanged, but computed after `reads`, given a `zero` that XLA cannot foresee.

    XLA copies an array unless each read of it is ordered before the next write. A write whose
    address comes from `value` is so ordered. `optimization_barrier` is not enough on jax 0.10.
    """
    for read in reads:
        if read.size:
            shared = value.shape if read.shape[: value.ndim] == value.shape else ()
            corner = to_bits(read).reshape(*shared, -1)[..., 0]
            value = value + (corner.astype(value.dtype) & zero)
    return value
