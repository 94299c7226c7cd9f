"""A dependency on an array that holds only if the program uses that array for something else.

No operation of JAX's does that, so this is a primitive with its own rule for dead code.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir, partial_eval

from jaxreplay.backend.ordering import end_of_cpu_kernel, ordered_after


def with_marker(read: Array, address: Array) -> tuple[Array, Array]:
    """Returns `read`, to be used in its place, and a marker that equals `address`.

    What is `ordered_after` the marker waits for the read. But if the first result is not used, the
    marker does not keep the read in the program.
    """
    # A CPU would otherwise keep the read's bits for the marker, and convert them in a second pass.
    kept = end_of_cpu_kernel(read)
    read, marker = _marked.bind(kept, ordered_after(address, [kept]), read, address)
    return read, marker


def _results(*operands: Any) -> Sequence[Any]:
    """The operands are the two results if both are used, then each if it alone is. Or just one."""
    return operands[:2]


def _without_dead_code(used: list[bool], *context: Any) -> tuple[list[bool], Any]:
    equation = context[-1]  # jax 0.12 passes one more argument before it than 0.10 does.
    if all(used) or not any(used):
        return [any(used)] * len(equation.invars), equation if any(used) else None
    kept = [False, False, *used]
    operand, result = equation.invars[kept.index(True)], equation.outvars[used.index(True)]
    return kept, equation.replace(invars=[operand], outvars=[result])


def _batched(axis: Any, operands: Sequence[Array], dims: Sequence[int | None]) -> Any:
    if all(dim is None for dim in dims):
        return _marked.bind(*operands), _results(*dims)
    leading = [
        jnp.broadcast_to(x, (axis.size, *x.shape)) if dim is None else jnp.moveaxis(x, dim, 0)
        for x, dim in zip(operands, dims, strict=True)
    ]
    return _marked.bind(*leading), _results(*[0] * len(dims))


_marked = Primitive("marked")
_marked.multiple_results = True
_marked.def_impl(_results)
_marked.def_abstract_eval(_results)
mlir.register_lowering(_marked, mlir.lower_fun(_results, multiple_results=True))
batching.fancy_primitive_batchers[_marked] = _batched
partial_eval.dce_rules[_marked] = _without_dead_code
