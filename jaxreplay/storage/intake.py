"""From the arguments of `add` and `extend` to a checked block of steps."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay import checks
from jaxreplay.backend.bits import zero_unless
from jaxreplay.backend.gather import take
from jaxreplay.backend.reductions import count
from jaxreplay.meshes import is_spread
from jaxreplay.records import PyTree, Trajectory
from jaxreplay.storage import conform
from jaxreplay.storage.append import CheckedSteps
from jaxreplay.storage.schema import Schema
from jaxreplay.storage.store import Store


class AddArguments(NamedTuple):
    """Arguments whose structure and shapes are right. Leading axes are the caller's."""

    leaves: list[Any]
    env_ids: Any
    masks: tuple[Any, ...]
    """A step is stored if all of these are true."""
    firsts: tuple[Any, ...]
    """It starts an episode if any of these is."""
    priority: Any


def check_add_arguments(
    where: str,
    store: Store,
    record: PyTree,
    mask: Any,
    env_ids: Any,
    first: Any,
    priority: Any = None,
) -> tuple[AddArguments, int | None]:
    """Does the checks that need Python objects or host values, before anything is donated.

    Also returns which axis is time: None for `add`.
    """
    schema = store.layout.schema
    time_axis: int | None = 0 if where == "extend" else None
    marks = [("mask", mask), ("first", first)]
    if isinstance(record, Trajectory):
        time_axis = None if time_axis is None else int(not record.time_major)
        marks += [("record.valid", record.valid), ("record.first", record.first)]
        record = record.transitions()
    if first is not None:
        schema.require_episodes(f"{where}: first=")
    values = conform.record_leaves(where, schema, record)

    width = store.num_envs
    if env_ids is not None:
        env_ids = conform.env_ids_of(where, env_ids)
        width = len(env_ids)

    leaves = [
        value
        if isinstance(value, jax.Array)
        else conform.from_host(
            where, f"record{leaf.path}", value, leaf.dtype, conform.is_flag(schema, leaf)
        )
        for leaf, value in zip(schema.leaves, values, strict=True)
    ]
    lead, axes = _leading(schema, leaves, width, time_axis)
    for i, leaf in enumerate(schema.leaves):
        if leaves[i].shape != lead + leaf.shape:
            if conform.is_scalar(values[i]) and leaf.shape == ():
                leaves[i] = conform.spread(leaves[i], lead)
            conform.check_shape(where, f"record{leaf.path}", leaves[i], lead, leaf.shape, axes)
    rows = [conform.per_row(where, name, value, lead, bool) for name, value in marks]
    given = AddArguments(
        leaves,
        env_ids,
        masks=tuple(x for x in rows[::2] if x is not None),
        firsts=tuple(x for x in rows[1::2] if x is not None),
        priority=conform.per_row(where, "priority", priority, lead, np.float32),
    )
    if env_ids is not None and checks.is_eager():
        _check_env_ids(where, given, time_axis, store.num_envs)
    return given, time_axis


def _leading(
    schema: Schema, leaves: list[Any], width: int, time_axis: int | None
) -> tuple[tuple[int, ...], str]:
    """The axes that every leaf must begin with, and how to say them."""
    if time_axis is None:
        return (width,), f"{width} envs"
    pairs = zip(schema.leaves, leaves, strict=True)
    lengths = [x.shape[time_axis] for leaf, x in pairs if x.ndim == len(leaf.shape) + 2]
    length = lengths[0] if lengths else 1
    if time_axis == 0:
        return (length, width), f"{length} steps of {width} envs"
    return (width, length), f"{width} envs of {length} steps"


def steps_per_row(given: AddArguments, time_axis: int | None) -> np.ndarray:
    """`[M]`: how many steps an eager call brings for each of its envs."""
    used = np.ones(given.leaves[0].shape[: 1 if time_axis is None else 2], bool)
    for mask in given.masks:
        used &= np.array(mask) != 0
    return used.astype(int) if time_axis is None else used.sum(time_axis)


def _check_env_ids(where: str, given: AddArguments, time_axis: int | None, num_envs: int) -> None:
    ids = np.array(given.env_ids)[steps_per_row(given, time_axis) > 0]
    if (unknown := ids[(ids < 0) | (ids >= num_envs)]).size:
        raise ValueError(
            f"{where}: env_ids holds {unknown[0]}, but the envs are 0 to {num_envs - 1}. "
            "Correct it, or skip that row with mask=."
        )
    if (repeated := np.flatnonzero(np.bincount(ids) > 1)).size:
        raise ValueError(
            f"{where}: env_ids holds {repeated[0]} more than once, which leaves the order of its "
            "steps unknown. Give an env's steps along the time axis of extend()."
        )


def cast_and_mask(
    store: Store, given: AddArguments, time_axis: int | None
) -> tuple[Store, CheckedSteps]:
    """The traced half: gives dtypes and `[T, M]` axes, and leaves out and counts bad values."""
    where, schema = "add" if time_axis is None else "extend", store.layout.schema
    if any(map(is_spread, given.leaves)):
        raise ValueError(
            f"{where}: the records are sharded across a mesh, but this state is not. Use "
            "buffer.shard(mesh, axis_name), call it inside shard_map, or jax.device_put them first."
        )
    unclear: list[Array] = []

    def timed(x: Array) -> Array:
        return x[None] if time_axis is None else jnp.moveaxis(x, time_axis, 0)

    def flag(x: Array) -> Array:
        if x.dtype == bool:
            return timed(x)
        x = timed(x)
        unclear.append(((x != 0) & (x != 1)).any(axis=tuple(range(2, x.ndim))))
        return x != 0

    leaves = [
        flag(x)
        if conform.is_flag(schema, leaf)
        else timed(conform.cast(where, f"record{leaf.path}", x, leaf.dtype))
        for leaf, x in zip(schema.leaves, given.leaves, strict=True)
    ]
    valid = first = None
    for x in map(flag, given.masks):
        valid = x if valid is None else valid & x
    for x in map(flag, given.firsts):
        first = x if first is None else first | x

    def leave_out(store: Store, fault: str, bad: Array) -> tuple[Store, Array]:
        wanted = jnp.ones(leaves[0].shape[:2], bool) if valid is None else valid
        return store.with_fault(fault, count(wanted & bad)), wanted & ~bad

    if unclear:
        store, valid = leave_out(store, "bad_flags", jnp.stack(unclear).any(axis=0))
    env = given.env_ids
    if env is not None:
        known = (env >= 0) & (env < store.num_envs)
        env = zero_unless(known, env)
        used = known if valid is None else known & valid.any(axis=0)
        uses = jnp.zeros(store.num_envs, jnp.int32).at[env].add(used.astype(jnp.int32))
        store, valid = leave_out(store, "bad_env_ids", (~known | (take(uses, env) > 1))[None])
    priority = None if given.priority is None else timed(given.priority)
    return store, CheckedSteps(leaves, env, valid, first, priority)
