"""Reading rows of an array. An address out of range is clamped."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay.backend.bits import zero_unless
from jaxreplay.backend.ordering import (
    materialize_on_accelerator,
    materialize_on_cpu,
    prevent_fusion_on_cpu,
)
from jaxreplay.backend.pieces import by_rows_or_elements, element_indices, piece_addresses
from jaxreplay.backend.serial import gathered_serially, reduce_serially
from jaxreplay.backend.tiling import Tiling
from jaxreplay.backend.versions import SPLITS_UPDATES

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
