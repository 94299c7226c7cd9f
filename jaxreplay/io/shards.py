"""The shards of a state that this process holds, each taken as a state of its own."""

import dataclasses
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxreplay.core.setup import Setup
from jaxreplay.core.state import State


class Shard(NamedTuple):
    """Consecutive envs that lie together."""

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
        return [Shard(0, total, [setup.home and setup.home.device], True)]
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
    return dataclasses.replace(setup, num_envs=shard.num_envs, mesh_axis=None, home=None)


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
