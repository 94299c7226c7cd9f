"""Arrays as unsigned integers, and masks over their leading axes."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def bits_dtype(dtype: Any) -> np.dtype:
    """The unsigned type as wide as `dtype`."""
    return np.dtype(f"uint{8 * np.dtype(dtype).itemsize}")


def to_bits(x: Array) -> Array:
    """`x` as unsigned integers: NaNs compare equal, nothing is rounded and no gradient flows."""
    if x.dtype == bool:
        return x.astype(jnp.uint8)
    return lax.bitcast_convert_type(lax.stop_gradient(x), bits_dtype(x.dtype))


def from_bits(x: Array, dtype: Any) -> Array:
    """Undoes `to_bits`, also after a widening."""
    if np.dtype(dtype) == bool:
        return x != 0
    return lax.bitcast_convert_type(x.astype(bits_dtype(dtype)), dtype)


def from_words(words: Array, dtype: np.dtype, shape: tuple[int, ...], offset: int) -> Array:
    """The array that NumPy wrote `offset` bytes into each row of 32-bit `words`."""
    lead, size = words.shape[:-1], math.prod(shape)
    if size == 0:
        return jnp.zeros(lead + shape, dtype)
    part = words[..., offset // 4 : offset // 4 - (-size * dtype.itemsize // 4)]
    if dtype.itemsize > 4:
        part = part.reshape(*lead, size, -1)
    values = lax.bitcast_convert_type(part, np.uint8 if dtype.kind == "b" else dtype)
    return values.reshape(*lead, -1)[..., :size].reshape(lead + shape).astype(dtype)


def expand(mask: Array, like: Array) -> Array:
    """`mask` with trailing axes added, to broadcast over `like`."""
    return mask.reshape(mask.shape + (1,) * (like.ndim - mask.ndim))


def zero_unless(mask: Array, x: Array) -> Array:
    """`x` where `mask`, which covers its leading axes, and zero elsewhere."""
    return jnp.where(expand(mask, x), x, np.zeros((), x.dtype))


def to_ordered(x: Any) -> Any:
    """Floats as integers in the same order, since a CPU vectorises only the minimum of integers."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    return _mirror_negatives(x.view(f"int{8 * x.dtype.itemsize}"))


def from_ordered(x: Array, dtype: Any) -> Array:
    """Undoes `to_ordered`."""
    return x if x.dtype == dtype else _mirror_negatives(x).view(dtype)


def _mirror_negatives(bits: Any) -> Any:
    info = jnp.iinfo(bits.dtype)
    return bits ^ ((bits >> (info.bits - 1)) & info.max)
