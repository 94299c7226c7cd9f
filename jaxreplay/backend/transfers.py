"""Moves arrays to one device, without waiting for the computations that make them."""

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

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
    """`tree` with its JAX arrays on `device`. Other leaves stay as they are."""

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
