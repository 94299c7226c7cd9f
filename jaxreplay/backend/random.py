"""Random numbers, in few kernels and with no loop."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay.backend.ordering import prevent_fusion_on_cpu

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = np.uint32(0x1BD11BDA)


def random_words(key: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Two independent uint32 arrays of `shape`. It consumes `key`.

    JAX's default generator is a loop on a CPU, so for its keys the same cipher is unrolled here.
    """
    data = jax.random.key_data(key)
    if data.shape != (2,):
        high, low = jax.random.bits(key, (2, *shape), jnp.uint32)
        return high, low
    _mark_consumed(key)
    counter = lax.iota(jnp.uint32, int(np.prod(shape))).reshape(shape)
    return threefry(data, jnp.zeros_like(counter), counter)


def random_fractions(key: Array, count: int, size: int) -> list[Array]:
    """`count` independent float32 vectors in `[0, 1)`. It consumes `key`."""
    words, _ = random_words(key, (count, size))
    return [fraction_from_bits(row) for row in jnp.unstack(prevent_fusion_on_cpu(words))]


def random_exponentials(key: Array, shape: tuple[int, ...]) -> Array:
    """Positive float32 of mean 1. Each has 64 random bits, so even the least of billions differ."""
    high, low = (x.astype(jnp.float32) for x in random_words(key, shape))
    fraction = (high + (low + 0.5) * 2.0**-32) * 2.0**-32
    return -jnp.log1p(-jnp.minimum(fraction, 1 - 2.0**-24))


def key_of_device(key: Array, axis_name: Any) -> Array:
    """Another key for each index along a mapped axis. It consumes `key`."""
    own = jax.random.fold_in(jax.random.clone(key), lax.axis_index(axis_name))
    _mark_consumed(key)
    return own


def folded_in(words: Array, numbers: Array, impl: Any) -> Array:
    """The keys whose data is `words`, broadcast to the uint32 `numbers`, with those folded in."""
    words = jnp.broadcast_to(words, (*numbers.shape, words.shape[-1]))
    if impl != "threefry2x32":
        fold = functools.reduce(lambda f, _: jax.vmap(f), numbers.shape, jax.random.fold_in)
        return fold(jax.random.wrap_key_data(words, impl=impl), numbers)
    folded = threefry(jnp.moveaxis(words, -1, 0), jnp.zeros_like(numbers), numbers)
    return jax.random.wrap_key_data(jnp.stack(folded, -1), impl=impl)


def _mark_consumed(key: Array) -> None:
    """Tells JAX's key-reuse checker that `key` was used, by a draw that is never computed."""
    jax.random.bits(key)


def threefry(key: Array, x: Array, y: Array) -> tuple[Array, Array]:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011): the counters `(x, y)` under `key`."""
    first, second = (jnp.broadcast_to(word, x.shape) for word in jnp.unstack(key))
    keys = first, second, first ^ second ^ _KEY_PARITY
    x, y = lax.add(x, first), lax.add(y, second)
    for turn in range(1, 6):
        for bits in _ROTATIONS[(turn - 1) % 2]:
            x = lax.add(x, y)
            left = lax.shift_left(y, np.uint32(bits))
            right = lax.shift_right_logical(y, np.uint32(32 - bits))
            y = lax.bitwise_xor(x, lax.bitwise_or(left, right))
        x = lax.add(x, keys[turn % 3])
        y = lax.add(y, lax.add(keys[(turn + 1) % 3], np.uint32(turn)))
    return x, y


def int_below(words: tuple[Array, Array], bound: Array) -> Array:
    """An int32 in `[0, bound)` from two random words, uniform to within 2**-33 of a chance."""
    high, low, scale = jnp.broadcast_arrays(*words, bound.astype(jnp.uint32))
    middle = high * scale
    carry = middle + _high_word(low, scale) < middle
    return (_high_word(high, scale) + carry.astype(jnp.uint32)).astype(jnp.int32)


def _high_word(a: Array, b: Array) -> Array:
    """The upper 32 bits of `a * b`. On jax 0.10, `lax.mulhi` fails for several devices."""
    a1, a0, b1, b0 = a >> 16, a & 0xFFFF, b >> 16, b & 0xFFFF
    cross = a1 * b0 + (a0 * b0 >> 16)
    return a1 * b1 + (cross >> 16) + ((a0 * b1 + (cross & 0xFFFF)) >> 16)


def fraction_from_bits(bits: Array) -> Array:
    """A float32 in `[0, 1)` from each word of `bits`."""
    return (bits >> 8).astype(jnp.int32).astype(jnp.float32) * 2.0**-24
