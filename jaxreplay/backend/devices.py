"""Moves arrays between devices, and onto meshes."""

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxreplay.backend.versions import auto_axes, reshard

_NOTHING = nullcontext()


def allowing_transfers() -> AbstractContextManager[Any]:
    """Lifts `jax.transfer_guard`. Handing a call of ours a host value is an explicit transfer."""
    config: Any = jax.config
    guarded = (
        config.jax_transfer_guard_host_to_device
        or config.jax_transfer_guard_device_to_device
        or config.jax_transfer_guard_device_to_host
    )
    return jax.transfer_guard("allow") if guarded else _NOTHING  # Entering it takes microseconds.


def moved_to(device: Any, tree: Any) -> Any:
    """`tree` with its JAX arrays on `device`. It does not wait for them to be computed."""

    def move(x: Any) -> Any:
        if not isinstance(x, jax.Array) or x.devices() == {device}:
            return x
        if x.is_fully_replicated:
            return jax.device_put(x.addressable_data(0), device)
        if not x.is_fully_addressable:
            return jax.device_put(x, device)
        # `device_put` would wait for the shards, and join them on the host.
        shards = {tuple(axis.start or 0 for axis in s.index): s.data for s in x.addressable_shards}
        return _joined(jax.device_put(list(shards.values()), device), tuple(shards), x.shape)

    return jax.tree.map(move, tree)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _joined(parts: list[Array], corners: tuple[Any, ...], shape: tuple[int, ...]) -> Array:
    whole = jnp.broadcast_to(parts[0].ravel()[0], shape)
    for part, corner in zip(parts, corners, strict=True):
        whole = lax.dynamic_update_slice(whole, part, corner)
    return whole


# Arrays on a mesh's Explicit axes, where JAX moves nothing between devices unless asked.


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
