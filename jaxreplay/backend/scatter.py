"""Writing rows of an array in place. A masked write goes out of range, where XLA drops it."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay.backend.bits import zero_unless
from jaxreplay.backend.ordering import ordered_after
from jaxreplay.backend.pieces import by_rows_or_elements, element_indices, piece_addresses
from jaxreplay.backend.tiling import Tiling

_MOST_JOINED_ON_CPU = 2**15
"""Beyond this many bytes, copying writes together costs a CPU more than a second scatter."""
_LEAST_LOOPED_ROW, _LEAST_LOOPED_WRITE = 2**12, 2**20
"""In bytes. From both on, a loop costs a CPU less than the scratch that a scatter needs."""


class RowWrite(NamedTuple):
    """Rows of any leading shape `S`. No two that are wanted share an address."""

    address: Array
    """`[S]`."""
    values: Array
    """`[*S, width]`."""
    wanted: Array
    """`[S]`."""


def put(array: Array, address: Array, values: Array, wanted: Array) -> Array:
    """Sets `array[address]` where `wanted`, for vectors of addresses that then differ."""
    return _scatter(array, _or_out_of_range(address, wanted), values, unique=True)


def put_elements(
    array: Array,
    number: Array,
    values: Array,
    wanted: Array | None = None,
    *,
    repeats_agree: bool = True,
) -> Array:
    """Sets `array.ravel()[number]` where `wanted`, as `take_elements` reads it.

    The values are unsigned. A number may repeat: with one value if `repeats_agree`, and otherwise
    with any, of which the largest is kept.
    """
    number = (number if wanted is None else jnp.where(wanted, number, -1)).ravel()
    values = values.ravel()

    def flat(array: Array, number: Array, values: Array) -> Array:
        if repeats_agree:
            return _scatter(array.ravel(), number, values).reshape(array.shape)
        # The values may have been read from the array, so clearing it waits for them.
        cleared = _scatter(array.ravel(), ordered_after(number, [values]), jnp.zeros_like(values))
        return _scatter(cleared, number, values, combine=lax.scatter_max).reshape(array.shape)

    def by_rows(array: Array, number: Array, values: Array) -> Array:
        # Under vmap, a TPU copies the array to scatter many single elements.
        width = array.shape[1]
        row = number >> (width.bit_length() - 1)
        chosen = (number & (width - 1))[:, None] == np.arange(width, dtype=np.int32)[None]
        spared = zero_unless(~chosen, ~jnp.zeros_like(chosen, values.dtype))
        array = _scatter(array, ordered_after(row, [values]), spared, combine=lax.scatter_min)
        return _scatter(array, row, zero_unless(chosen, values[:, None]), combine=lax.scatter_max)

    if array.ndim == 1:
        return flat(array, number, values)
    return lax.platform_dependent(array, number, values, tpu=by_rows, default=flat)


def scatter_rows(array: Array, tiling: Tiling, writes: Sequence[RowWrite]) -> Array:
    """Applies `writes` to an array of `tiling.shape(rows)`."""
    width, padded = tiling.width, tiling.padded_width
    if width == 0:
        return array
    parts = [
        (_or_out_of_range(x.address.ravel(), x.wanted.ravel(), start), x.values.reshape(-1, width))
        for x, start in zip(writes, np.cumsum([0, *(x.address.size for x in writes)]), strict=False)
    ]

    def joined(parts: _Parts) -> tuple[Array, Array]:
        addresses, values = zip(*parts, strict=True)
        return lax.concatenate(addresses, 0), lax.concatenate(values, 0)

    def on_cpu(array: Array, parts: _Parts) -> Array:
        rows, size = array.reshape(-1, padded), sum(x.size for _, x in parts) * array.dtype.itemsize
        if size <= _MOST_JOINED_ON_CPU:
            return _scatter_windows(rows, *joined(parts)).reshape(array.shape)
        looped = size >= _LEAST_LOOPED_WRITE and width * array.dtype.itemsize >= _LEAST_LOOPED_ROW
        for address, values in parts:
            rows = (_copy_wanted_rows if looped else _scatter_copies)(rows, address, values)
        return rows.reshape(array.shape)

    def on_gpu(array: Array, parts: _Parts) -> Array:
        address, values = joined(parts)
        rows = _scatter(array.reshape(-1, padded), address, values, unique=True)
        return rows.reshape(array.shape)

    def on_tpu(array: Array, parts: _Parts) -> Array:
        # A part of a row, or a run of rows, would become a loop.
        address, values = joined(parts)
        pieces = jnp.pad(values, ((0, 0), (0, padded - width))).reshape(-1, tiling.piece)
        by_rows, row = functools.partial(_scatter, unique=True), piece_addresses(tiling, address)
        return by_rows_or_elements(by_rows, _scatter_by_elements, array, row, pieces)

    return lax.platform_dependent(array, parts, cpu=on_cpu, tpu=on_tpu, default=on_gpu)


_Parts = list[tuple[Array, Array]]


def _scatter_windows(rows: Array, address: Array, values: Array) -> Array:
    """A CPU drops a window of one row in one test, but a plain row element by element."""
    return _scatter(rows, address, values[:, None], unique=True)


def _scatter_copies(rows: Array, address: Array, values: Array) -> Array:
    """jax 0.12 copies an argument bytewise if it goes straight to a scatter."""
    return _scatter_windows(rows, address, ordered_after(values, [address]))


@jax.custom_batching.custom_vmap
def _copy_wanted_rows(rows: Array, address: Array, values: Array) -> Array:
    """A turn of a loop for each wanted row, where a CPU's scatter would first copy them all."""
    wanted = address >= 0
    so_far, number = lax.cumsum(wanted.astype(np.int32)), lax.iota(np.int32, len(address))
    order = put(0 * so_far, so_far - 1, number, wanted)

    def copy_row(k: Array, rows: Array) -> Array:
        i = lax.dynamic_index_in_dim(order, k, keepdims=False, allow_negative_indices=False)
        row = lax.dynamic_slice_in_dim(values, i, 1, allow_negative_indices=False)
        to = lax.dynamic_index_in_dim(address, i, keepdims=False, allow_negative_indices=False)
        return lax.dynamic_update_slice_in_dim(rows, row, to, 0, allow_negative_indices=False)

    return lax.fori_loop(np.int32(0), so_far[-1], copy_row, rows)


@_copy_wanted_rows.def_vmap
def _scatter_under_vmap(size: int, batched: list[bool], *args: Array) -> tuple[Array, bool]:
    """A batched loop would copy the array at each turn."""
    axes = [0 if x else None for x in batched]
    return jax.vmap(_scatter_copies, axes, axis_size=size)(*args), True


def _or_out_of_range(address: Array, wanted: Array, skipped_before: int = 0) -> Array:
    """A negative address for each unwanted row. They differ, as `unique_indices` promises."""
    return jnp.where(wanted, address, -1 - int(skipped_before) - lax.iota(jnp.int32, len(address)))


def _scatter(
    array: Array,
    address: Array,
    values: Array,
    *,
    unique: bool = False,
    combine: Callable[..., Array] = lax.scatter,
) -> Array:
    """Writes `values[i]` at `array[address[i]]`."""
    if len(address) == 1:
        # XLA turns a lone write into a read and an update, which under pmap can copy the array.
        address = jnp.append(address, np.int32(np.iinfo(np.int32).min))
        values = jnp.concatenate([values, values])
    numbers = lax.ScatterDimensionNumbers(
        update_window_dims=tuple(range(1, values.ndim)),
        inserted_window_dims=(0,) if values.ndim == array.ndim else (),
        scatter_dims_to_operand_dims=(0,),
    )
    return combine(array, address[:, None], values, numbers, unique_indices=unique, mode="drop")


def _scatter_by_elements(array: Array, row: Array, values: Array) -> Array:
    numbers = lax.ScatterDimensionNumbers((), (0, 1), scatter_dims_to_operand_dims=(0, 1))
    indices = element_indices(array, row)
    return lax.scatter(array, indices, values, numbers, unique_indices=True, mode="drop")
