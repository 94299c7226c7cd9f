"""Reads and writes rows of an array, in place on every platform."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxreplay.backend.bits import from_bits, zero_unless
from jaxreplay.backend.memory import Tiling
from jaxreplay.backend.ordering import (
    gathered_serially,
    materialize_on_accelerator,
    materialize_on_cpu,
    ordered_after,
    prevent_fusion_on_cpu,
    reduce_serially,
)
from jaxreplay.backend.versions import CAN_FUSE_CALLS, SPLITS_UPDATES

# How a TPU addresses the pieces of rows: whole, or in a short array element by element.
#
# The compiler gives each row of a short, narrow array 128 lanes of its own, by a copy of up to 270
# MB at every call, unless it is indexed by elements. Under `vmap` it is the other way round: the
# arrays are joined into a long one, which it copies to reach many single elements.


SHORT = 2**19
"""The most rows of an array that the compiler would widen."""
_NARROW = 4


def piece_addresses(tiling: Tiling, address: Array) -> Array:
    """The array rows of each row's pieces, in order along one axis."""
    piece = np.arange(tiling.pieces, dtype=np.int32)[None]
    return (address.reshape(-1, 1) * tiling.pieces + piece).ravel()


def element_indices(array: Array, row: Array) -> Array:
    """`[len(row), width, 2]`: the row and the column of each element in these rows."""
    column = np.arange(array.shape[1], dtype=np.int32)[None]
    return jnp.stack(jnp.broadcast_arrays(row[:, None], column), axis=-1)


def by_rows_or_elements(
    by_rows: Callable[..., Array], by_elements: Callable[..., Array], array: Array, *args: Array
) -> Array:
    """Calls whichever of two equal functions of `(array, *args)` leaves the array in place."""
    if array.ndim != 2 or array.shape[1] > _NARROW or len(array) > SHORT:
        return by_rows(array, *args)
    chosen = custom_vmap(by_elements)

    @chosen.def_vmap
    def mapped(_: int, batched: list[bool], *args: Any) -> tuple[Array, bool]:
        axes = [0 if x else None for x in batched]
        return jax.vmap(by_rows if batched[0] else by_elements, axes)(*args), True

    return chosen(array, *args)


# Reading rows of an array. An address out of range is clamped.


_MOST_FUSED = 2048
"""In a gather of more elements, working out each one's address again costs more than a kernel."""
_CACHE_LINE, _CACHED_BYTES = 64, 2**20
SHORT_ROW_BYTES = 4 * _CACHE_LINE
"""Up to here, finding a row costs more than copying it."""
_PREFETCHED = range(128, 8193)
"""Fewer rows do not pay for a kernel. More would push each other out of the cache too soon."""
_LEAST_RUN = 32
"""So many addresses after the first axis are a sequence's, which a CPU fetches ahead itself."""
_MOST_SERIAL_ROWS = _MOST_FUSED if SPLITS_UPDATES else 10_000
"""In elements. One thread gathers so many sooner than XLA's pool."""
_LEAST_SPLIT_BYTES = 2**18
"""XLA leaves a gather from a smaller array on one thread."""


def take(array: Array, address: Array, width: int | None = None) -> Array:
    """`array[address]`; with `width`, only that many elements of each row."""
    numbers = lax.GatherDimensionNumbers(
        offset_dims=tuple(range(address.ndim, address.ndim + array.ndim - 1)),
        collapsed_slice_dims=(0,),
        start_index_map=(0,),
    )
    sizes = (1, *array.shape[1:]) if width is None else (1, width)
    return lax.gather(array, lax.expand_dims(address, (-1,)), numbers, sizes, mode="clip")


def take_groups(array: Array, group: Array, size: int) -> Array:
    """`array.reshape(-1, size)[group]`, for a vector or for rows that hold whole groups."""

    def on_tpu(array: Array, group: Array) -> Array:
        # The reshape would copy the array.
        if array.ndim == 1:
            return _by_pieces(Tiling(size, size, 1), array, group)
        per_row = array.shape[1] // size
        groups = take(array, group // per_row).reshape(*group.shape, per_row, size)
        chosen = jax.nn.one_hot(group % per_row, per_row, dtype=bool)
        return zero_unless(chosen, groups).max(axis=-2)

    on_cpu = functools.partial(_by_rows_on_cpu, _MOST_FUSED, Tiling(size, 1, size))
    by_rows = functools.partial(_by_rows, Tiling(size, 1, size))
    return lax.platform_dependent(array, group, cpu=on_cpu, tpu=on_tpu, default=by_rows)


def take_elements(array: Array, number: Array) -> Array:
    """`array.ravel()[number]`, for an unsigned array of `vector_shape`."""
    return take_groups(array, number, 1)[..., 0]


def take_elements_once(array: Array, number: Array) -> Array:
    """`take_elements` in one kernel, so that a write that uses the result is in place."""
    return materialize_on_accelerator(take_elements(array, number))


def gather_rows_once(array: Array, tiling: Tiling, address: Array) -> Array:
    """`gather_rows` in one kernel, however many use the result, so that a write can wait for it."""
    return materialize_on_accelerator(gather_rows(array, tiling, address))


def gather_rows(array: Array, tiling: Tiling, address: Array) -> Array:
    """`[*address.shape, width]` from an array of `tiling.shape(rows)`."""
    if tiling.width == 0:
        return jnp.zeros_like(address, array.dtype, (*address.shape, 0))

    def on_cpu(array: Array, address: Array) -> Array:
        in_runs = math.prod(address.shape[1:]) >= _LEAST_RUN
        address = address if in_runs else _after_prefetch(tiling, array, address)
        if address.size * tiling.width > _MOST_FUSED:
            address = prevent_fusion_on_cpu(address)
        return _by_rows_on_cpu(0 if in_runs else _MOST_SERIAL_ROWS, tiling, array, address)

    return lax.platform_dependent(
        array,
        address,
        cpu=on_cpu,
        tpu=functools.partial(_by_pieces, tiling),
        default=functools.partial(_by_rows, tiling),
    )


def _after_prefetch(tiling: Tiling, array: Array, address: Array) -> Array:
    """The same address, but computed after a word of each cache line in its rows has been read.

    A CPU that copies short rows from far apart waits for each cache miss in turn. This first pass
    has many misses in flight.
    """
    row_bytes = tiling.width * array.dtype.itemsize
    cached = array.size * array.dtype.itemsize <= _CACHED_BYTES
    if cached or address.size not in _PREFETCHED or not 16 <= row_bytes <= SHORT_ROW_BYTES:
        return address
    address = materialize_on_cpu(address)
    gaps = -(-(row_bytes - array.dtype.itemsize) // _CACHE_LINE)
    words = _by_rows(tiling, array, address.ravel())[:, :: (tiling.width - 1) // gaps]
    seen = functools.reduce(lax.bitwise_or, jnp.unstack(words.astype(jnp.int32), axis=1))
    # No address is negative, so this adds 0.
    return address + reduce_serially(seen & (address.ravel() >> 31), lax.bitwise_or, (0,))


def _by_rows(tiling: Tiling, array: Array, address: Array) -> Array:
    """A row's pieces lie together in memory, so the reshape is free, except on a TPU."""
    return take(array.reshape(-1, tiling.padded_width), address, tiling.width)


def _by_rows_on_cpu(most_serial: int, tiling: Tiling, array: Array, address: Array) -> Array:
    rows = _by_rows(tiling, array, address)
    if not 0 < rows.size <= most_serial or array.size * array.dtype.itemsize < _LEAST_SPLIT_BYTES:
        return rows
    return gathered_serially(rows.reshape(-1, tiling.width), address.ravel()).reshape(rows.shape)


def _by_pieces(tiling: Tiling, array: Array, address: Array) -> Array:
    def by_elements(array: Array, row: Array) -> Array:
        numbers = lax.GatherDimensionNumbers((), (0, 1), start_index_map=(0, 1))
        return lax.gather(array, element_indices(array, row), numbers, (1, 1), mode="clip")

    pieces = by_rows_or_elements(take, by_elements, array, piece_addresses(tiling, address))
    return pieces.reshape(*address.shape, tiling.padded_width)[..., : tiling.width]


# Writing rows of an array in place. A masked write goes out of range, where XLA drops it.


_MOST_JOINED_ON_CPU = 2**15
"""Beyond this many bytes, copying writes together costs a CPU more than a second scatter."""
_LEAST_LOOPED_ROW, _LEAST_LOOPED_WRITE = (2**10, 2**15) if CAN_FUSE_CALLS else (2**12, 2**20)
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
    # Words are usually floats that were just cast. Casting them back lets XLA drop both casts.
    values = from_bits(values, np.float32) if values.dtype == np.uint32 else values
    wanted = address >= 0
    so_far, number = lax.cumsum(wanted.astype(np.int32)), lax.iota(np.int32, len(address))
    order = put(0 * so_far, so_far - 1, number, wanted)

    def copy_row(k: Array, rows: Array) -> Array:
        i = lax.dynamic_index_in_dim(order, k, keepdims=False, allow_negative_indices=False)
        row = lax.dynamic_slice_in_dim(values, i, 1, allow_negative_indices=False)
        row = lax.bitcast_convert_type(row, rows.dtype)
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
