"""Turns the checked arguments of `add` and `extend` into one block of steps to append."""

import jax.numpy as jnp
from jax import Array

from jaxreplay.backend.bits import zero_unless
from jaxreplay.backend.gather import take
from jaxreplay.backend.meshes import is_explicitly_sharded
from jaxreplay.backend.reductions import count
from jaxreplay.storage.append import CheckedSteps
from jaxreplay.storage.store import Store
from jaxreplay.validation.casting import cast_device_value
from jaxreplay.validation.records import AddArguments


def cast_and_mask(
    store: Store, given: AddArguments, time_axis: int | None
) -> tuple[Store, CheckedSteps]:
    """Gives the stored dtypes and `[T, M]` axes. Steps with bad values are masked and counted."""
    where, schema = "add" if time_axis is None else "extend", store.layout.schema
    if any(map(is_explicitly_sharded, given.leaves)):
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
        if leaf.is_flag
        else timed(cast_device_value(where, f"record{leaf.path}", x, leaf.dtype))
        for leaf, x in zip(schema.leaves, given.leaves, strict=True)
    ]
    valid = first = None
    for x in map(flag, given.masks.values()):
        valid = x if valid is None else valid & x
    for x in map(flag, given.firsts.values()):
        first = x if first is None else first | x
    drawable = None if given.drawable is None else flag(given.drawable)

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
    return store, CheckedSteps(leaves, env, valid, first, priority, drawable=drawable)


def refuse_unless_all_fit(store: Store, new: CheckedSteps) -> tuple[Store, CheckedSteps]:
    """Masks and counts every new step if any env would overwrite an old one, as a queue must."""
    valid = jnp.ones(new.leaves[0].shape[:2], bool) if new.valid is None else new.valid
    size = store.cursor.size if new.env is None else take(store.cursor.size, new.env)
    full = (size + count(valid, axis=0) > store.layout.capacity).any()
    return store.with_fault("refused_steps", count(valid & full)), new._replace(valid=valid & ~full)
