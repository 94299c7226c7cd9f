"""Random numbers, in few kernels."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay.storage.tuning import apart


def random_bits(key: Array, words: int, shape: tuple[int, ...]) -> Array:
    """`[words, *shape]` uint32, from one call of the generator.

    JAX's default key, of two words, keys the wider Threefry, which on a CPU is not a loop.
    """
    data = jax.random.key_data(key)
    if data.shape == (2,):
        key = jax.random.wrap_key_data(jnp.pad(data, (0, 2)), impl="threefry4x32")
    return apart(jax.random.bits(key, (words, *shape), jnp.uint32))


def below(bits: Array, bound: Array) -> Array:
    """An int32 in `[0, bound)` from two words of `bits`, uniform to within 2**-33 of a chance."""
    high, low, scale = jnp.broadcast_arrays(bits[0], bits[1], bound.astype(jnp.uint32))
    middle = high * scale
    carry = middle + _high_word(low, scale) < middle
    return (_high_word(high, scale) + carry.astype(jnp.uint32)).astype(jnp.int32)


def _high_word(a: Array, b: Array) -> Array:
    """Of the 64-bit product. On jax 0.10, `lax.mulhi` does not compile for several devices."""
    a1, a0, b1, b0 = a >> 16, a & 0xFFFF, b >> 16, b & 0xFFFF
    cross = a1 * b0 + (a0 * b0 >> 16)
    return a1 * b1 + (cross >> 16) + ((a0 * b1 + (cross & 0xFFFF)) >> 16)


def fraction(bits: Array) -> Array:
    """A float32 in `[0, 1)` from each word of `bits`."""
    return (bits >> 8).astype(jnp.int32).astype(jnp.float32) * 2.0**-24
