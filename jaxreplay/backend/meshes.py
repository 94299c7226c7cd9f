"""Arrays on a mesh's Explicit axes, where JAX moves nothing between devices unless asked."""

from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxreplay.backend.versions import reshard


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
