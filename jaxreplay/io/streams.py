"""Moves steps between a state and the host, in chunks of one shape, so that each compiles once."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxreplay.backend.bits import bits_dtype
from jaxreplay.backend.memory import (
    default_device,
    format_bytes,
    host_device,
    memory_of,
    total_bytes,
)
from jaxreplay.backend.versions import no_mesh
from jaxreplay.core.scanning import scan_steps
from jaxreplay.core.setup import Setup
from jaxreplay.core.state import State
from jaxreplay.records import Index
from jaxreplay.samplers.base import Pool, Sampler
from jaxreplay.storage.steps import Steps

CHUNK_BYTES = 8 * 2**20
_MOST_STEPS = 2**14


class StepRun(NamedTuple):
    """Steps along one axis."""

    leaves: list[Any]
    first: Any
    """Whether each starts an episode. None for plain records."""


def chunk_length(step_bytes: int, most: int = _MOST_STEPS) -> int:
    """Steps to handle at once."""
    return max(1, min(CHUNK_BYTES // max(step_bytes, 1), most, _MOST_STEPS))


def slice_leaves(tree: Any, start: int | None, stop: int | None) -> Any:
    """Every leaf's `[start:stop]`."""
    return jax.tree.map(lambda x: x[start:stop], tree)


def bits(x: np.ndarray) -> np.ndarray:
    """A view as unsigned integers, in which a NaN equals itself."""
    return x.view(bits_dtype(x.dtype))


def rows_differ(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`[T]`: whether two arrays of one dtype differ in any bit of each row."""
    return np.asarray((bits(a) != bits(b)).any(axis=tuple(range(1, a.ndim))))


def concatenated(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *xs: np.concatenate(xs), *trees)


def ranges_within(sizes: np.ndarray, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """Counting steps env after env: `(env, start, stop)` for each env's share of a range."""
    ends = np.cumsum(sizes)
    while start < stop:
        env = int(np.searchsorted(ends, start, side="right"))
        yield env, start, (start := min(int(ends[env]), stop))


def read_runs(where: str, setup: Setup, state: State) -> Iterator[StepRun]:
    """Yields every step of an unsharded state: env after env, each oldest first."""
    schema = state.store.layout.schema
    reader = _read_transitions if schema.episodic else _read_plain_records
    runs = scan_steps(where, setup, state, reader, chunk_length(total_bytes(schema.leaves)))
    while True:
        with no_mesh():  # Not around the yield, which would hide the caller's mesh.
            run = next(runs, None)
        if run is None or not len(run.leaves[0]):
            return
        yield run


def _read_plain_records(sampler: Sampler, pool: Pool, index: Index, steps: Steps) -> StepRun:
    return StepRun(jax.tree.leaves(steps.record()), None)


def _read_transitions(sampler: Sampler, pool: Pool, index: Index, steps: Steps) -> StepRun:
    return StepRun(jax.tree.leaves(steps.record()), steps.first)


# Refuses a size that a file claims, before anything is allocated for it.


def require_memory(where: str, what: str, size: int, fix: str) -> None:
    limits = [limit for x in (default_device(), host_device()) if x and (limit := memory_of(x))]
    if limits and size > max(limits):
        raise ValueError(
            f"{where}: {what} would need {format_bytes(size)}, but this machine has "
            f"{format_bytes(max(limits))}. {fix}"
        )


# The shards of a state that this process holds, each taken as a state of its own.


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
