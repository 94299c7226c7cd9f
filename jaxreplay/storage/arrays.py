"""The few array operations that the storage is built from. None of them loops or branches."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

NOWHERE = -1
"""An address at which `put` writes nothing."""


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


def expand(mask: Array, like: Array) -> Array:
    """`mask` with trailing axes added, to broadcast over `like`."""
    return mask.reshape(mask.shape + (1,) * (like.ndim - mask.ndim))


def keep(mask: Array, x: Array) -> Array:
    """`x` where `mask`, which covers its leading axes, and zero elsewhere."""
    return jnp.where(expand(mask, x), x, np.zeros((), x.dtype))


def take(array: Array, address: Array, run: int | None = None) -> Array:
    """`array[address]`, or the `run` entries from there. An address out of range is clamped."""
    lead = address.ndim
    rank = array.ndim - (run is None)
    numbers = lax.GatherDimensionNumbers(
        offset_dims=tuple(range(lead, lead + rank)),
        collapsed_slice_dims=(0,) if run is None else (),
        start_index_map=(0,),
    )
    sizes = (run or 1, *array.shape[1:])
    return lax.gather(array, address[..., None], numbers, sizes, mode="clip")


def put(
    array: Array,
    address: Array,
    values: Array,
    *,
    column: int | None = None,
    combine: Callable[..., Array] = lax.scatter,
    unique: bool = True,
) -> Array:
    """Writes `values` at `address`, skipping `NOWHERE`.

    With one axis more than `array[address]`, `values` are runs of entries. XLA skips a run at
    `NOWHERE` in one test, where separate entries cost a test per element.
    """
    lead = address.ndim
    if address.size == 1:
        # XLA turns a lone write into a read and an update, which under pmap can copy the array.
        address = jnp.append(address, np.int32(NOWHERE))
        values, lead = (
            jnp.broadcast_to(values.reshape(values.shape[lead:]), (2, *values.shape[lead:])),
            1,
        )
    starts = address[..., None]
    if column is not None:
        starts = jnp.concatenate([starts, jnp.full_like(starts, column)], axis=-1)
    numbers = lax.ScatterDimensionNumbers(
        update_window_dims=tuple(range(lead, values.ndim)),
        inserted_window_dims=(0,) if values.ndim - lead < array.ndim else (),
        scatter_dims_to_operand_dims=tuple(range(starts.shape[-1])),
    )
    return combine(array, starts, values, numbers, unique_indices=unique, mode="drop")


def differs(a: Array, b: Array, lead: int) -> Array:
    """Whether the unsigned arrays differ anywhere, for each entry of the `lead` first axes."""
    if math.prod(a.shape[lead:]) <= 32:
        return (a != b).any(axis=tuple(range(lead, a.ndim)))
    return reduce_whole(a ^ b, lax.bitwise_or, a.ndim - lead) != 0


def reduce_whole(x: Array, join: Callable[[Array, Array], Array], axes: int = 1) -> Array:
    """Reduces the last `axes` axes of integers, starting from 0, in one kernel.

    XLA's CPU backend cuts a long reduction into windows, up to six times slower than one
    vectorised pass. It leaves a reduction of two operands whole, so zeros are reduced beside `x`.
    """
    operands, zeros = (x, jnp.zeros_like(x)), (np.zeros((), x.dtype),) * 2
    last = tuple(range(x.ndim - axes, x.ndim))
    return join(*lax.reduce(operands, zeros, lambda a, b: tuple(map(join, a, b)), last))


def wrap(slot: Array, length: int) -> Array:
    """`slot % length` for a slot in `[-length, length)`, without a division."""
    return jnp.where(slot < 0, slot + length, slot)


def count(mask: Array, axis: int | None = None) -> Array:
    """The number of true entries, as int32 whatever JAX's default is."""
    return jnp.sum(mask, axis=axis, dtype=jnp.int32)


def count_leading(holds: Callable[[Array], Array], limit: Array, most: int) -> Array:
    """How many of 0, 1, ... `limit - 1` satisfy `holds`, which is true up to some point only.

    A binary search unrolled for a `limit` of at most `most`. It asks only about numbers below
    `limit`, or about 0.
    """
    found = jnp.zeros_like(limit)
    for bit in reversed(range(most.bit_length())):
        probe = found + (2**bit - 1)
        inside = probe < limit
        found = jnp.where(inside & holds(keep(inside, probe)), probe + 1, found)
    return found
