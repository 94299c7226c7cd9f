"""Work that a CPU does faster on one thread: small programs and gathers, and long reductions."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay.backend.ordering import ordered_after, prevent_fusion_on_cpu

_MOST_KEPT_APART = 2048
"""Elements. Fused with its user, a small gather would be split among threads after all."""
SERIAL = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
"""The `compiler_options` of a small program. Only an outermost `jit` takes any.

XLA counts a whole array as the cost of gathering from it, and so splits the smallest gather among
threads. Waking them takes several times as long as the rest of the program.
"""
_MOST_SERIAL_BYTES = 2**21
_BYTES_PER_ROW = 2**10
"""Finding a row takes about as long as copying so many."""


def is_best_serial(rows: float, row_bytes: int, device: Any) -> bool:
    """Whether a program that moves these rows should be `SERIAL`. None is the default device."""
    platform = jax.default_backend() if device is None else device.platform
    return rows * (row_bytes + _BYTES_PER_ROW) <= _MOST_SERIAL_BYTES and platform == "cpu"


@jax.custom_batching.custom_vmap
def gathered_serially(rows: Array, address: Array) -> Array:
    """The integers `rows`, `[K, width]`, but one thread gathers them from the addresses `[K]`.

    This serves inside the user's `jit`, which `SERIAL` cannot reach. The rows go into a constant,
    at an offset that XLA cannot see is 0. Unless it `SPLITS_UPDATES`, it leaves such a kernel
    whole. Otherwise a small gather still gains by having a kernel of its own.
    """
    room = np.zeros((len(rows) + 1, rows.shape[1]), rows.dtype)
    room[-1, 0] = 1  # XLA copies a constant faster than it broadcasts a zero.
    zero = ordered_after(jnp.int32(0), [address])
    placed = lax.dynamic_update_slice_in_dim(room, rows, zero, 0, allow_negative_indices=False)
    return (prevent_fusion_on_cpu(placed) if rows.size <= _MOST_KEPT_APART else placed)[:-1]


@gathered_serially.def_vmap
def _gathered_as_they_are(
    size: int, batched: list[bool], rows: Array, _: Array
) -> tuple[Array, bool]:
    """A batched update would be a scatter."""
    return rows, batched[0]


def reduce_serially(
    x: Array, join: Callable[[Array, Array], Array], axes: tuple[int, ...]
) -> Array:
    """Reduces `axes` with `join`, for which 0 is neutral.

    XLA's CPU backend cuts a long reduction into windows, up to six times slower than one
    vectorised pass, and hands one that gathers from a large array to its thread pool. It leaves
    a reduction of two operands alone, so zeros are reduced beside `x`.
    """
    operands, zeros = (x, jnp.zeros_like(x)), (np.zeros((), x.dtype),) * 2
    return join(*lax.reduce(operands, zeros, lambda a, b: tuple(map(join, a, b)), axes))
