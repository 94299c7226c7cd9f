"""How a TPU addresses the pieces of rows: whole, or in a short array element by element.

The compiler gives each row of a short, narrow array 128 lanes of its own, by a copy of up to
270 MB at every call, unless it is indexed by elements. Under `vmap` it is the other way round: the
arrays are joined into a long one, which it copies to reach many single elements.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import custom_vmap

from jaxreplay.backend.tiling import Tiling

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
