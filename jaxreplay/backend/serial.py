"""A reduction that a CPU runs as one pass on one thread."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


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
