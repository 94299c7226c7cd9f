"""Runs a small call on one of a CPU's threads, and where jax allows it as one kernel.

XLA otherwise starts each of a call's dozens of kernels apart. It also counts a whole array as the
cost of gathering from it, and so splits the smallest gather among threads. Waking them takes
several times as long as the work itself.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental import xla_metadata

from jaxreplay.backend.versions import CAN_FUSE_CALLS

SERIAL = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
"""The `compiler_options` of a small program on a CPU. Only an outermost `jit` takes any."""
MOST_SERIAL_BYTES = 2**21
_BYTES_PER_ROW = 2**10
"""Finding a row takes about as long as copying so many."""


def cost_of_rows(rows: float, row_bytes: int) -> float:
    """The work of moving these rows, in bytes. Up to `MOST_SERIAL_BYTES`, it is small."""
    return rows * (row_bytes + _BYTES_PER_ROW)


def in_one_cpu_kernel(cost: float, function: Callable[..., Any], *args: Any) -> Any:
    """Returns `function(*args)`, also inside the user's own `jit` from one kernel if it is small.

    Other platforms get the program that they would have got. XLA keeps the kernels apart if the
    function has a sort, a matrix product, a collective or a callback.
    """
    if not CAN_FUSE_CALLS or cost > MOST_SERIAL_BYTES:
        return function(*args)
    structure: Any
    given, structure = jax.tree.flatten(args)
    result: dict[str, Any] = {}

    @jax.jit
    def new_leaves(*inputs: Any) -> list[Any]:
        """The kernel would copy a leaf that it returns unchanged, so those go around it."""
        leaves, result["structure"] = jax.tree.flatten(function(*structure.unflatten(inputs)))
        places = {id(x): k for k, x in enumerate(inputs)}
        result["places"] = [places.get(id(x)) for x in leaves]
        return [x for x in leaves if id(x) not in places]

    def on_cpu(*inputs: Any) -> Any:
        return lax.cond(_is_small(cost, inputs), as_one_kernel(new_leaves), new_leaves, *inputs)

    new = iter(lax.platform_dependent(*given, cpu=on_cpu, default=new_leaves))
    leaves = (next(new) if k is None else given[k] for k in result["places"])
    return result["structure"].unflatten(leaves)


def as_one_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a CPU's branch of `lax.platform_dependent`. An older jax leaves the function as it is."""
    if not CAN_FUSE_CALLS:
        return function
    return xla_metadata.xla_metadata_call(function, xla_cpu_small_call=True, inlineable=False)


def _is_small(cost: float, arrays: Any) -> Any:
    """A constant, by which XLA chooses as it compiles. A later `vmap` multiplies the cost."""
    is_small = jax.custom_batching.custom_vmap(lambda _: np.bool_(cost <= MOST_SERIAL_BYTES))

    @is_small.def_vmap
    def mapped(size: Any, _: Any, arrays: Any) -> tuple[Any, bool]:
        return _is_small(size * cost if isinstance(size, int) else math.inf, arrays), False

    return is_small([*map(_without_using, arrays)])


def _without_using(x: Any) -> Any:
    """An array that is batched where `x` is, but takes no gradient and consumes no key."""
    if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(jax.random.clone(x))
    return lax.stop_gradient(x)
