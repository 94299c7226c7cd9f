"""Whether a call is being traced, and the types that `shard_map` gives to traced values."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay.backend.versions import trace_state, varying_zeros_like

with jax.core.eval_context():
    _EAGER = trace_state()


def is_eager() -> bool:
    """Whether the caller is outside every JAX transformation, so that arrays have values."""
    return bool(trace_state() == _EAGER)


def is_typed_key(x: Any) -> bool:
    """Whether an array holds typed PRNG keys."""
    return bool(jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key))


def equations_of(jaxpr: Any) -> Iterator[Any]:
    """Yields the equations of a jaxpr, at any depth."""
    for equation in getattr(jaxpr, "eqns", ()):
        yield equation
        for inner in jax.tree.leaves(list(equation.params.values())):
            yield from equations_of(inner)


FIXED_CONTROL_FLOW = "fixed_control_flow"
"""The name scope of a loop or a conditional that does not depend on any value."""


def has_fixed_duration(jaxpr: Any) -> bool:
    """Whether a program does the same work for any values: no `while`, `cond` or callback."""
    return not any(
        x.primitive.name in ("while", "pure_callback", "io_callback", "debug_callback")
        or (x.primitive.name == "cond" and not x.params.get("branches_platforms"))
        for x in equations_of(jaxpr)
        if FIXED_CONTROL_FLOW not in str(x.source_info.name_stack)
    )


def varying_zero(tree: Any, axis_name: Any = None) -> Array | None:
    """A zero that varies over `axis_name`, and over the `shard_map` axes that `tree` does."""
    traced: list[Any] = [x for x in jax.tree.leaves(tree) if isinstance(x, jax.core.Tracer)]
    traced += [] if axis_name is None else [lax.axis_index(axis_name)]
    return sum(varying_zeros_like(x, jnp.int32, ()) for x in traced) if traced else None  # type: ignore[return-value]


def vary_like(zero: Array | None, tree: Any) -> Any:
    """`tree`, varying over the same `shard_map` axes as `zero`, as a scan's carry must."""
    if zero is None:
        return tree

    def vary(x: Array) -> Array:
        if not is_typed_key(x):
            return jnp.where(zero == 0, x, x)
        return jax.random.wrap_key_data(vary(jax.random.key_data(x)), impl=jax.random.key_impl(x))

    return jax.tree.map(vary, tree)


def strongly_typed(tree: Any) -> Any:
    """`tree` as arrays with no weak type, which would make a loop or a `jit` trace again."""

    def strong(leaf: Any) -> Array:
        x = jnp.asarray(leaf)
        return lax.convert_element_type(x, x.dtype) if getattr(x, "weak_type", False) else x

    return jax.tree.map(strong, tree)
