"""Runs a small call on one of a CPU's threads, and where jax allows it as one kernel.

XLA otherwise starts each of a call's dozens of kernels apart. It also counts a whole array as the
cost of gathering from it, and so splits the smallest gather among threads. Waking them takes
several times as long as the work itself.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental import xla_metadata

from jaxreplay.backend.tracing import FIXED_CONTROL_FLOW, is_typed_key
from jaxreplay.backend.versions import CAN_FUSE_CALLS

SERIAL = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
"""The `compiler_options` of a small program on a CPU. Only an outermost `jit` takes any."""
MOST_SERIAL_BYTES = 2**21
_BYTES_PER_ROW = 2**10
"""Finding a row takes about as long as copying so many."""


def cost_of_rows(rows: float, row_bytes: int) -> float:
    """The work of moving these rows, in bytes. Up to `MOST_SERIAL_BYTES`, it is small."""
    return rows * (row_bytes + _BYTES_PER_ROW)


def in_one_cpu_kernel(
    cost: float, function: Callable[..., Any], state: Any, given: Any, *, changes: bool
) -> Any:
    """Returns `function(state, given)`, which on a CPU is one kernel if its cost is small.

    Other platforms get the program that they would have got. XLA keeps the kernels apart if the
    function has a sort, a matrix product, a collective or a callback. A function that `changes`
    the state runs in a loop, so it is fused only if it takes no key and returns just such a state.
    """
    if not CAN_FUSE_CALLS or cost > MOST_SERIAL_BYTES:
        return function(state, given)
    structure: Any
    inputs, structure = jax.tree.flatten((state, given))
    result: dict[str, Any] = {}

    @jax.jit
    def new_leaves(*inputs: Any) -> dict[int, Any]:
        """The kernel would copy a leaf that it returns unchanged, so those go around it."""
        returned = function(*structure.unflatten(inputs))
        leaves, result["structure"] = jax.tree.flatten(returned)
        result["is_like_state"] = _types(returned) == _types(state)
        places = {id(x): k for k, x in enumerate(inputs)}
        result["places"] = [places.get(id(x)) for x in leaves]
        return {k: x for k, x in enumerate(leaves) if id(x) not in places}

    def on_cpu(*inputs: Any) -> Any:
        if not changes:
            fused = xla_metadata.xla_metadata_call(
                new_leaves, xla_cpu_small_call=True, inlineable=False
            )
        else:
            changed = list(new_leaves.eval_shape(*inputs))
            if not result["is_like_state"] or any(map(is_typed_key, inputs)):
                return new_leaves(*inputs)
            fused = functools.partial(
                _in_a_loop_of_one_turn, new_leaves, changed, len(result["places"])
            )
        with jax.named_scope(FIXED_CONTROL_FLOW):
            return lax.cond(_is_small(cost, inputs), fused, new_leaves, *inputs)

    new = lax.platform_dependent(*inputs, cpu=on_cpu, default=new_leaves)
    leaves = (
        new[k] if place is None else inputs[place] for k, place in enumerate(result["places"])
    )
    return result["structure"].unflatten(leaves)


def _in_a_loop_of_one_turn(
    function: Any, changed: list[int], state_leaves: int, *inputs: Any
) -> Any:
    """Returns `function(*inputs)`, which gives new values for the `changed` leaves of a state.

    The first `state_leaves` inputs are that state's. XLA makes one kernel of a loop whose arrays
    add up to under 1 GiB, once it has removed their copies. A call that is marked as one kernel
    would keep some copies: under a `cond`, or if it comes several times.
    """
    inputs, turns = lax.stop_gradient(inputs), lax.optimization_barrier(np.int32(1))

    def turn(number: Any, new: dict[int, Any]) -> Any:
        # Tied to the turn, or XLA would move what depends only on them out of the loop.
        _, given = lax.optimization_barrier((number, inputs[state_leaves:]))
        return function(*(new.get(k, x) for k, x in enumerate(inputs[:state_leaves])), *given)

    with jax.named_scope(FIXED_CONTROL_FLOW):
        return lax.fori_loop(np.int32(0), turns, turn, {k: inputs[k] for k in changed})


def _types(tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [jax.typeof(x) for x in leaves]


def _is_small(cost: float, arrays: Any) -> Any:
    """A constant, by which XLA chooses as it compiles. A later `vmap` multiplies the cost."""
    is_small = jax.custom_batching.custom_vmap(lambda _: np.bool_(cost <= MOST_SERIAL_BYTES))

    @is_small.def_vmap
    def mapped(size: Any, _: Any, arrays: Any) -> tuple[Any, bool]:
        return _is_small(size * cost if isinstance(size, int) else math.inf, arrays), False

    return is_small([*map(_without_using, arrays)])


def _without_using(x: Any) -> Any:
    """An array that is batched where `x` is, but takes no gradient and consumes no key."""
    return jax.random.key_data(jax.random.clone(x)) if is_typed_key(x) else lax.stop_gradient(x)
