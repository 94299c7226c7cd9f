"""Sums, running totals and searches that take few kernels and no loop."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay.backend.bits import zero_unless
from jaxreplay.backend.indexing import take
from jaxreplay.backend.ordering import (
    materialize_on_accelerator,
    materialize_on_cpu,
    reduce_serially,
)

Join = Callable[[Array, Array], Array]

_AT_ONCE = 64
"""Up to this length, comparing all pairs beats a scan or a search."""
CPU_SEARCH_BITS = 4
_SEARCH_FAN = 2**CPU_SEARCH_BITS
_UNROLLED = 8
_SHORT_FRAME = 32
_BITS = np.uint32(1) << np.arange(32, dtype=np.uint32)


def count(mask: Array, axis: int | None = None) -> Array:
    """The number of true entries, as int32 whatever JAX's default is."""
    return jnp.sum(mask, axis=axis, dtype=jnp.int32)


def reduce_axis(x: Array, join: Join, axis: int = -1) -> Array:
    """Reduces an axis with `join`, for which 0 is neutral. A short one needs no kernel."""
    if 0 < x.shape[axis] <= _UNROLLED:
        return functools.reduce(join, jnp.unstack(x, axis=axis))
    axes = (axis % x.ndim,)
    return lax.platform_dependent(
        x,
        cpu=lambda x: reduce_serially(x, join, axes),
        default=lambda x: lax.reduce(x, np.zeros((), x.dtype), join, axes),
    )


def smaller_positive(a: Array, b: Array) -> Array:
    """The smaller of two numbers, unless it is 0: a minimum for which 0 is neutral."""
    return jnp.where((a > 0) & ((a < b) | (b == 0)), a, b)


def reduce_by_halves(x: Array, join: Join) -> Array:
    """Reduces a last axis whose length is a power of two, inside the kernel that uses the result.

    The order is fixed, so floats give the same bits in every call.
    """
    while x.shape[-1] > 1:
        half = x.shape[-1] // 2
        x = join(lax.slice_in_dim(x, 0, half, axis=-1), lax.slice_in_dim(x, half, None, axis=-1))
    return lax.squeeze(x, (-1,))


def stacks_differ(a: Array, b: Array) -> Array:
    """Whether two unsigned `[..., frames, size]` differ anywhere in their last two axes."""
    changed = a ^ b

    def by_frame(changed: Array) -> Array:
        # A GPU reduces a frame in one launch, but would take two for a whole stack.
        frames = reduce_axis(changed, lax.bitwise_or)
        if changed.shape[-1] > _SHORT_FRAME:
            frames = materialize_on_accelerator(frames)
        return reduce_axis(frames, lax.bitwise_or)

    last = (a.ndim - 2, a.ndim - 1)
    return lax.platform_dependent(
        changed,
        cpu=lambda x: reduce_serially(x, lax.bitwise_or, last) != 0,
        tpu=lambda x: by_frame(x != 0),
        # Comparing first would cost a GPU another launch, where the frames are packed.
        default=lambda x: by_frame(x) != 0,
    )


def running_sum(x: Array) -> Array:
    """The cumulative sum of a vector. Up to 64 floats, an entry of 0 repeats the sum before it."""
    if len(x) > _AT_ONCE:
        return lax.cumsum(x)
    return reduce_axis(zero_unless(jnp.tri(len(x), dtype=bool), x[None]), lax.add)


def count_before(mask: Array) -> tuple[Array, Array]:
    """How many entries before each are true along the last axis, and how many in all.

    It counts bits in words, which a CPU does several times faster than a cumulative sum.
    """
    return count_bits_before(pack_mask(mask), mask.shape[-1])


def pack_mask(mask: Array) -> Array:
    """Bools `[..., length]` as uint32 `[..., words]`, from the lowest bit on."""
    *lead, length = mask.shape
    groups = jnp.pad(mask, [(0, 0)] * len(lead) + [(0, -length % 32)]).reshape(*lead, -1, 32)
    return reduce_axis(groups.astype(jnp.uint32) * _bits_for(mask), lax.bitwise_or)


def unpack_mask(words: Array, length: int) -> Array:
    """Undoes `pack_mask`."""
    return _by_entry(words[..., None] & _bits_for(words) != 0, length)


def full_mask(length: int) -> np.ndarray:
    """What `pack_mask` makes of `length` true entries."""
    return np.array([2 ** min(length - k, 32) - 1 for k in range(0, length, 32)], np.uint32)


def count_bits(words: Array) -> Array:
    """How many entries of a packed mask are true. A short one needs no kernel."""
    return reduce_axis(_population(words), lax.add)


def count_bits_before(words: Array, length: int) -> tuple[Array, Array]:
    """`count_before` for a packed mask."""
    counts = _population(words)
    ends = lax.cumsum(counts, axis=words.ndim - 1)
    within = _population(words[..., None] & (_bits_for(words) - np.uint32(1)))
    return _by_entry((ends - counts)[..., None] + within, length), ends[..., -1]


def _population(words: Array) -> Array:
    return lax.population_count(words).astype(jnp.int32)


def _bits_for(x: Array) -> np.ndarray:
    return _BITS.reshape((1,) * x.ndim + (-1,))


def _by_entry(by_bit: Array, length: int) -> Array:
    return by_bit.reshape(*by_bit.shape[:-2], -1)[..., :length]


def running_product(x: Array, axis: int) -> Array:
    """The cumulative product. A short one is unrolled, so that it needs no kernel of its own."""
    if x.shape[axis] > _UNROLLED:
        return lax.cumprod(x, axis)
    products = [lax.index_in_dim(x, 0, axis)]
    for k in range(1, x.shape[axis]):
        products.append(products[-1] * lax.index_in_dim(x, k, axis))
    return lax.concatenate(products, axis)


def with_platforms_widest_search(function: Callable[..., Any], *args: Any) -> Any:
    """Calls `function(bits, *args)`, which should search among up to `2**bits` values at once.

    A wide search spares a GPU launches, but costs a CPU more than two narrow ones.
    """
    cpu, wide = (
        functools.partial(function, x) for x in (CPU_SEARCH_BITS, _AT_ONCE.bit_length() - 1)
    )
    return lax.platform_dependent(*args, cpu=cpu, default=wide)


def count_at_most(ends: Array, number: Array) -> Array:
    """How many of the sorted vector `ends` are at most each `number`, by a wide search."""
    if len(ends) <= _AT_ONCE:
        return reduce_axis((ends[None] <= number[:, None]).astype(jnp.int32), lax.add)
    groups = jnp.pad(ends, (0, -len(ends) % _SEARCH_FAN), mode="edge").reshape(-1, _SEARCH_FAN)
    group = count_at_most(groups[:, -1], number)
    return group * _SEARCH_FAN + count(take(groups, group) <= number[:, None], axis=1)


def count_leading(holds: Callable[[Array], Array], limit: Array, most: int) -> Array:
    """How many of 0, 1, ... `limit - 1` satisfy `holds`, which is true up to some point only.

    A binary search unrolled for a `limit` of at most `most`. It asks only about numbers below
    `limit`, or about 0.
    """
    found = jnp.zeros_like(limit)
    for bit in reversed(range(most.bit_length())):
        probe = found + (2**bit - 1)
        inside = probe < limit
        answer = holds(materialize_on_cpu(zero_unless(inside, probe)))
        found = jnp.where(inside & answer, probe + 1, found)
    return found
