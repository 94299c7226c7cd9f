"""Splits a sharded state, or a batch from `vmap` or `pmap`, into single states, and joins them."""

import dataclasses
import operator
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxreplay.core.setup import Setup
from jaxreplay.core.state import State


class Shard(NamedTuple):
    """Consecutive envs that are stored on the same device."""

    first_env: int
    num_envs: int
    devices: list[Any]
    """This process's devices that hold a copy. `[None]` if the buffer is not placed."""
    primary: bool
    """Whether this process, of all that have a copy, is the one to save it."""


def local_shards(setup: Setup) -> list[Shard]:
    """Lists the shards that this process holds, in env order."""
    axis, total = setup.mesh_axis, setup.num_envs
    if axis is None:
        return [Shard(0, total, [setup.on_device and setup.on_device.device], True)]
    copies: dict[int, list[Any]] = {}
    for device, (rows,) in axis.sharding.devices_indices_map((total,)).items():
        copies.setdefault(rows.start or 0, []).append(device)
    me = jax.process_index()
    return [
        Shard(first, total // axis.size, local, devices[0].process_index == me)
        for first, devices in sorted(copies.items())
        if (local := [device for device in devices if device.process_index == me])
    ]


def setup_of_shard(setup: Setup, shard: Shard) -> Setup:
    """Returns the settings of an unsharded buffer with one shard's envs."""
    return dataclasses.replace(setup, num_envs=shard.num_envs, mesh_axis=None, on_device=None)


def state_of_shard(state: State, shard: Shard) -> State:
    """Returns the state of one shard, in the same memory."""

    def local(x: Any) -> Array:
        if not isinstance(x, jax.Array):
            return jax.device_put(x)
        if shard.devices[0] is None:
            spread = len(x.sharding.device_set) > 1
            return x.addressable_data(0) if spread and x.is_fully_replicated else x
        return next(s.data for s in x.addressable_shards if s.device == shard.devices[0])

    return jax.tree.map(local, state)


def join_shards(setup: Setup, shards: list[Shard], states: list[State]) -> State:
    """Undoes `state_of_shard`."""
    if (axis := setup.mesh_axis) is None:
        return states[0]

    def join(*pieces: Array) -> Array:
        copies = [
            jax.device_put(piece, device)
            for piece, shard in zip(pieces, shards, strict=True)
            for device in shard.devices
        ]
        shape = (len(pieces[0]) * axis.size, *pieces[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, axis.sharding, copies)

    return jax.tree.map(join, *states)


BatchDescription = dict[str, Any]
"""The manifest's `batch`: the leading axes' `shape`, and whether the first was `across_devices`."""


def describe_batch(state: State) -> BatchDescription | None:
    """Returns the manifest's entry for a batch of states, or None for a single state."""
    cursors = state.store.cursors
    if cursors.ndim == 2:
        return None
    if not getattr(cursors, "is_fully_addressable", True):
        raise ValueError(
            "save: this batch of states spans processes. Let each process save its own states, "
            "as pmap gives them, to a path of its own."
        )
    if not cursors.size:
        raise ValueError(f"save: this batch, of shape {cursors.shape[:-2]}, has no states.")
    spread = isinstance(cursors, jax.Array) and not cursors.is_fully_replicated
    return {"shape": list(cursors.shape[:-2]), "across_devices": spread}


def shapes_of_one_state(state: State) -> State:
    """Returns the shapes and dtypes of one state of a batch."""
    axes = state.store.cursors.ndim - 2
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[axes:], x.dtype), state)


def unstack_states(states: State) -> Iterator[State]:
    """Yields a copy of each state of a batch that is on one device."""
    for place in np.ndindex(states.store.cursors.shape[:-2]):
        yield jax.tree.map(operator.itemgetter(place), states)


def stack_states(batch: BatchDescription, states: Iterable[State]) -> State:
    """Undoes `unstack_states`, with a device for each state if the batch had that and still can."""
    shape = tuple(batch["shape"])
    arrays: list[np.ndarray] = []
    for place, state in zip(np.ndindex(shape), states, strict=True):
        leaves, structure = jax.tree.flatten(state)
        arrays = arrays or [np.empty(shape + x.shape, x.dtype) for x in leaves]
        for array, x in zip(arrays, leaves, strict=True):
            array[place] = x
    sharding, devices = None, jax.local_devices()[: shape[0]]
    if batch["across_devices"] and len(devices) == shape[0]:
        sharding = NamedSharding(Mesh(devices, ("states",)), P("states"))
    return jax.tree.unflatten(structure, [jax.device_put(arrays.pop(0), sharding) for _ in leaves])
