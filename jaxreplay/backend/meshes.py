"""Arrays on a mesh's Explicit axes, where JAX moves nothing between devices unless asked."""

from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxreplay.backend.versions import auto_axes, reshard


def spec_of(x: Any) -> tuple[Any, ...]:
    """The Explicit mesh axis that each axis of `x` is split across, or None."""
    return tuple(jax.typeof(x).sharding.spec)


def is_explicitly_sharded(x: Any) -> bool:
    return any(spec_of(x))


def reshard_on_mesh_of(tree: Any, beside: jax.Array, *spec: Any) -> Any:
    """`tree` split as `spec` on the mesh of `beside`; unchanged if that is not spread."""
    if not is_explicitly_sharded(beside):
        return tree
    sharding: Any = (jax.typeof(beside) if isinstance(beside, jax.core.Tracer) else beside).sharding
    return reshard(tree, NamedSharding(sharding.mesh, PartitionSpec(*spec)))


def replicated(tree: Any) -> Any:
    """Every device gets all of each leaf, as a shuffle across shards needs."""
    return jax.tree.map(lambda x: reshard_on_mesh_of(x, x), tree)


def indexed(x: jax.Array, item: Any) -> jax.Array:
    """`x[item]`. If that picks rows, which JAX refuses along a split axis, all devices get them."""
    for part in item if isinstance(item, tuple) else (item,):
        if not (part is None or part is ... or (isinstance(part, slice) and part == slice(None))):
            return replicated(x)[item]
    return x[item]


def in_auto_mode(function: Any, beside: jax.Array, split_axes: tuple[int, ...]) -> Any:
    """`function`, with XLA left to shard what it computes, so that it may be anyone's code.

    It returns a tuple. Each entry's leaves are split as the first axis of `beside` is, along the
    axis that `split_axes` gives. Unless `beside` is on an Explicit axis, nothing changes.
    """
    if not is_explicitly_sharded(beside):
        return function
    mesh, name = jax.typeof(beside).sharding.mesh, spec_of(beside)[0]
    out = tuple(NamedSharding(mesh, PartitionSpec(*[None] * axis, name)) for axis in split_axes)
    return auto_axes(function, out_sharding=out)
