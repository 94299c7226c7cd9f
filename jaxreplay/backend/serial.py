"""Work that a CPU does faster on one thread: small programs, and long reductions."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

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
