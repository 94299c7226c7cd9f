"""All that this package knows of a state's inner arrays. Retuning the storage ends here.

The rest reads records through `read_steps`, and writes them through the public `extend`.
"""

import dataclasses
import functools
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxreplay import state as states
from jaxreplay.buffer import Buffer
from jaxreplay.queue import Queue
from jaxreplay.records import POSITION_MASK, Index
from jaxreplay.room import memory_of
from jaxreplay.samplers import Prioritized
from jaxreplay.samplers.priorities import Priorities
from jaxreplay.sharding import Placement
from jaxreplay.state import State
from jaxreplay.storage.cursor import FAULTS
from jaxreplay.storage.observations import with_newest_observation
from jaxreplay.storage.schema import Schema
from jaxreplay.storage.steps import locate
from jaxreplay.storage.store import Store

Holder: TypeAlias = Buffer | Queue

_IN_CURSOR = ("cuts", "left_early")
COUNTERS = (*_IN_CURSOR, *FAULTS)


class Span(NamedTuple):
    """The steps of each env, as `[N]` integers."""

    position: Any
    """Of the oldest."""
    slot: Any
    """The steps ever added before the oldest, modulo the env's capacity."""
    episode: Any
    """The position at which the oldest step's episode began."""
    size: Any
    consumed: Any
    """1 if the only step is one that a queue has given out, but the next step may continue."""


class Run(NamedTuple):
    """Steps along one axis."""

    leaves: list[Any]
    first: Any
    """None for plain records."""
    mass: Any
    """None without `Prioritized`."""


class Shard(NamedTuple):
    """Consecutive envs that lie together."""

    first_env: int
    num_envs: int
    devices: list[Any]
    """This process's devices that hold a copy. `[None]` if the buffer is not sharded."""
    primary: bool
    """Whether this process, of all that have a copy, is the one to save it."""


def placement_of(holder: Holder) -> Placement | None:
    return getattr(holder, "placement", None)


def schema_of(where: str, holder: Holder, state: State) -> Schema:
    """Also checks that the two belong together."""
    require_holder(where, holder)
    holder._checked(where, state)
    if isinstance(state.store.cursors, jax.core.Tracer):
        raise TypeError(f"{where}: this runs on the host. Call it outside jit, scan and vmap.")
    return state.store.layout.schema


def require_holder(where: str, holder: Any) -> None:
    if not isinstance(holder, Buffer | Queue):
        raise TypeError(
            f"{where}: buffer is a {type(holder).__name__}, but must be an rp.Buffer or rp.Queue."
        )


def require_memory(where: str, what: str, size: int, fix: str) -> None:
    """Refuses a size that a file claims, before anything is allocated for it."""
    limits = [limit for d in (None, host_device()) if (limit := memory_of(d))]
    if limits and size > max(limits):
        raise ValueError(
            f"{where}: {what} would need {states.in_units(size)}, but this machine has "
            f"{states.in_units(max(limits))}. {fix}"
        )


def host_device() -> Any:
    """The CPU, or None if JAX was started without it."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None


def shards_of(holder: Holder) -> list[Shard]:
    """The shards that this process holds, in env order."""
    placement, total = placement_of(holder), holder.num_envs
    if placement is None:
        return [Shard(0, total, [None], True)]
    copies: dict[int, list[Any]] = {}
    for device, (rows,) in _sharding(placement).devices_indices_map((total,)).items():
        copies.setdefault(rows.start or 0, []).append(device)
    me = jax.process_index()
    return [
        Shard(first, total // placement.size, local, devices[0].process_index == me)
        for first, devices in sorted(copies.items())
        if (local := [device for device in devices if device.process_index == me])
    ]


def part_of(state: State, shard: Shard) -> State:
    """The state of one shard, in the same memory."""

    def local(x: Any) -> Array:
        if not isinstance(x, jax.Array):
            return jax.device_put(x)
        if shard.devices[0] is None:
            spread = len(x.sharding.device_set) > 1
            return x.addressable_data(0) if spread and x.is_fully_replicated else x
        return next(s.data for s in x.addressable_shards if s.device == shard.devices[0])

    return jax.tree.map(local, state)


def joined(holder: Holder, shards: list[Shard], parts: list[State]) -> State:
    """Undoes `part_of`."""
    placement = placement_of(holder)
    if placement is None:
        return parts[0]

    def join(*pieces: Array) -> Array:
        copies = [
            jax.device_put(piece, device)
            for piece, shard in zip(pieces, shards, strict=True)
            for device in shard.devices
        ]
        shape = (len(pieces[0]) * placement.size, *pieces[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, _sharding(placement), copies)

    return jax.tree.map(join, *parts)


def _sharding(placement: Placement) -> NamedSharding:
    return NamedSharding(placement.mesh, P(placement.axis_name))


def survey(state: State) -> tuple[Span, dict[str, np.ndarray], float | None]:
    """Each env's span and counters, and the largest priority, on the host."""
    with jax.set_mesh(None):
        span, counters = jax.device_get(_survey(state.store))
        if state.priorities is None:
            return span, counters, None
        return span, counters, float(states.to_host(state.priorities.largest).max())


@jax.jit
def _survey(store: Store) -> tuple[Span, dict[str, Array]]:
    cursor = store.cursor
    consumed = ((cursor.size == 0) & (cursor.running != 0)).astype(jnp.int32)
    size = cursor.size + consumed
    episode = position = (cursor.head - size) & POSITION_MASK
    if store.layout.schema.episodic:
        oldest = locate(store.with_cursor(size=size), Index(store.envs, position))
        episode = jnp.where(size > 0, oldest.episode, position)
    span = Span(position, (cursor.slot - size) % store.layout.capacity, episode, size, consumed)
    return span, {name: getattr(cursor, name) for name in _IN_CURSOR} | store.faults


def read_steps(state: State, size: np.ndarray, index: Index) -> Run:
    """The steps at a flat index, within the `size` that `survey` gave, on the host."""
    with jax.set_mesh(None):
        return jax.device_get(_read_steps(state.store, state.priorities, size, index))


@jax.jit
def _read_steps(store: Store, priorities: Priorities | None, size: Array, index: Index) -> Run:
    steps = locate(store.with_cursor(size=size), index)
    first = steps.first if store.layout.schema.episodic else None
    mass = None if priorities is None else priorities.masses(steps)
    return Run(jax.tree.leaves(steps.record()), first, mass)


def replayer(holder: Holder, num_envs: int, exact_masses: bool) -> Holder:
    """Fills one shard of `holder`. With `exact_masses`, a priority is taken as the mass itself."""
    changes: dict[str, Any] = {"capacity": holder.steps_per_env * num_envs, "num_envs": num_envs}
    if isinstance(holder, Buffer):
        changes["placement"] = None
        if exact_masses and isinstance(holder.sampler, Prioritized):
            changes["sampler"] = dataclasses.replace(holder.sampler, alpha=1.0, epsilon=0.0)
    return dataclasses.replace(holder, donate=True, **changes)


def started(state: State, span: Span) -> State:
    """An empty state whose next steps will be the oldest of `span`."""
    columns = {"head": span.position, "slot": span.slot, "episode": span.episode}
    return state.replace(store=_donated_with_cursor(state.store, **columns))


def mid_episode(state: State, env: int, obs: list[np.ndarray]) -> State:
    """Lets the empty `env` continue an episode from the leaves `obs`, each `[1, ...]`."""
    obs = [x.copy() for x in obs]  # JAX may read them after the caller has moved on.
    return state.replace(store=_mid_episode(state.store, np.array([env], np.int32), obs))


@functools.partial(jax.jit, donate_argnums=0)
def _mid_episode(store: Store, env: Array, obs: list[Array]) -> Store:
    store = with_newest_observation(store, env, obs)
    return store.with_cursor(running=store.cursor.running.at[env].set(1))


def finished(
    holder: Holder, state: State, span: Span, counters: dict[str, Any], largest: float | None
) -> State:
    """A replayed shard, as `holder`'s own."""
    state = state.replace(store=_settled(state.store, span.consumed, counters))
    if (priorities := state.priorities) is not None and largest is not None:
        # The sum lies where the shard does.
        priorities = priorities._replace(largest=priorities.largest * 0 + np.float32(largest))
        state = state.replace(priorities=priorities)
    return state.replace(upkeep=holder._local.upkeep) if isinstance(holder, Buffer) else state


@functools.partial(jax.jit, donate_argnums=0)
def _settled(store: Store, consumed: Array, counters: dict[str, Array]) -> Store:
    columns = {name: counters[name] for name in _IN_CURSOR}
    store = store.with_cursor(size=store.cursor.size - consumed, **columns)
    return store.replace(faults={name: counters[name] for name in FAULTS})


_donated_with_cursor = jax.jit(Store.with_cursor, donate_argnums=0)
