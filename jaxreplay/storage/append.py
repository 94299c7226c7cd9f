"""Adds new steps to the store: plans where they go and where their episodes start, then writes."""

from typing import NamedTuple

import chex
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay.backend.bits import to_bits, zero_unless
from jaxreplay.backend.devices import is_explicitly_sharded
from jaxreplay.backend.indexing import put, take
from jaxreplay.backend.ordering import (
    materialize,
    materialize_on_cpu,
    materialize_together,
    ordered_after,
)
from jaxreplay.backend.reductions import count, reduce_axis
from jaxreplay.records import POSITION_MASK
from jaxreplay.storage import observations, rows
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.ring import SlotWrite, advance, wrap
from jaxreplay.storage.store import INTERRUPTED, Cursor, Store, saturating_add
from jaxreplay.storage.valid_steps import ValidSteps
from jaxreplay.validation.casting import cast_device_value
from jaxreplay.validation.records import AddArguments

_ENDINGS = ("terminated", "truncated")


class CheckedSteps(NamedTuple):
    """New steps for `M` envs: those of `env_ids`, or else all."""

    leaves: list[Array]
    """`[T, M, ...]`, in the schema's order and dtypes."""
    env: Array | None
    """`[M]`, in range, and distinct among columns with a valid step. None means every env."""
    valid: Array | None
    first: Array | None
    priority: Array | None
    known_frames: observations.UnsharedFrames | None = None
    """Which frames must be stored, if the caller knows. Then only `first` and the end flags start
    an episode. Otherwise `append` compares each `obs` with the previous `next_obs`, and a
    difference starts an episode too."""
    drawable: Array | None = None


class Boundaries(NamedTuple):
    """Where the episodes of new steps start and end. Each is `[T, M]`."""

    first: Array
    episode: Array
    """The position of the episode's first step."""
    terminated: Array
    ended: Array
    """The step is terminated or truncated."""
    cut: Array
    """The step starts an episode, though the one before was neither terminated nor truncated."""
    previous_episode: Array


class AppendResult(NamedTuple):
    """What an append did, for the sampler and the list of positions where a sample may start."""

    env: Array
    """`[M]`: the env of each column."""
    steps: ValidSteps
    position: Array
    """`[T, M]`: each new step's position in its env."""
    boundaries: Boundaries | None
    cursor: Cursor
    """`[M]`: each env's cursor after the append."""
    evicted_early: Array
    """`[M]`: how many old steps were evicted early, because their frames were overwritten."""


class _Plan(NamedTuple):
    """What an append will write. Plain records have only the cursor."""

    cursor: Cursor
    """`[M]`: each env's cursor after the append, before any early eviction."""
    header: list[Array]
    frames: observations.FramePlan | None = None
    boundaries: Boundaries | None = None


def append(store: Store, new: CheckedSteps) -> tuple[Store, AppendResult]:
    """Writes the steps after each env's newest, with the result of adding them one at a time."""
    layout, leaves = store.layout, new.leaves
    chex.assert_tree_shape_prefix(new._replace(env=None), leaves[0].shape[:2])
    steps = ValidSteps.of(new.valid, leaves[0].shape[:2])
    env = store.envs if new.env is None else new.env
    stacks = observations.stacks_of(store, leaves)

    old, unshared = _read_old(store, new, env, steps, stacks)
    plan = _plan(layout, new, steps, old, unshared)
    if plan.frames is not None:
        store = observations.write_frames(store, stacks, env, steps, plan.frames)
    store = _write_rows(store, env, steps, plan.cursor.slot, plan.header, leaves)

    cursor = plan.cursor
    if layout.may_evict_early:
        cursor = _without_steps_that_lost_frames(store, env, cursor, steps.length)
    cursors = materialize(cursor.pack())
    cursor = Cursor.unpack(cursors)
    if new.env is not None:
        cursors = put(store.cursors, env, cursors, steps.total > 0)
    position = (old.head[None] + steps.rank) & POSITION_MASK
    evicted = plan.cursor.size - cursor.size
    result = AppendResult(env, steps, position, plan.boundaries, cursor, evicted)
    return store.replace(cursors=cursors), result


def _read_old(
    store: Store,
    new: CheckedSteps,
    env: Array,
    steps: ValidSteps,
    stacks: list[observations.Stacks],
) -> tuple[Cursor, observations.UnsharedFrames | None]:
    """Reads each env's cursor, and finds which of the new frames are not stored yet."""
    table = store.cursors if new.env is None else take(store.cursors, env)
    # The record may have been computed from a batch that was sampled in the same jit. Make the
    # write addresses depend on its leaves, so that XLA finishes that read first and need not copy.
    table = materialize_on_cpu(ordered_after(table, new.leaves))
    if not stacks:
        return Cursor.unpack(table), None
    found = new.known_frames or observations.find_unshared_frames(
        store, stacks, env, steps, Cursor.unpack(table).frame_slot
    )
    # Later kernels read this copy, so that XLA can overwrite `store.cursors` in place.
    table, flags = materialize_together(table, found)
    return Cursor.unpack(table), observations.UnsharedFrames(*flags)


def _plan(
    layout: Layout,
    new: CheckedSteps,
    steps: ValidSteps,
    old: Cursor,
    unshared: observations.UnsharedFrames | None,
) -> _Plan:
    cursor = old._replace(
        head=(old.head + steps.total) & POSITION_MASK,
        slot=advance(old.slot, steps.total, layout.capacity, steps.length),
        size=jnp.minimum(old.size + steps.total, layout.capacity),
    )
    if unshared is None:  # Plain records have no frames or episodes.
        return _Plan(cursor, [])
    frames = observations.plan_frames(layout, steps, old.frame_slot, unshared)
    terminated, truncated = (new.leaves[layout.schema.under(name)[0]] for name in _ENDINGS)
    # An episode starts after an end flag, and also where `obs` changed or the caller said `first`.
    restarts = unshared.new_obs
    if new.first is not None:
        restarts = restarts | new.first if new.known_frames is None else new.first
    if layout.schema.lacks_next_obs:
        restarts |= (steps.rank == 0) & (old.running == INTERRUPTED)[None]
    boundaries = _find_boundaries(steps, old, restarts, terminated, truncated)
    flags = rows.HeaderFlags(
        steps.valid, terminated, truncated, boundaries.first, unshared.whole_next_obs, restarts
    )
    header = rows.header_words(layout, boundaries.episode, old.frame[None] + frames.so_far, flags)
    unexpected = boundaries.cut if new.first is None else boundaries.cut & ~new.first
    if layout.schema.lacks_next_obs:  # Nothing was compared.
        unexpected = jnp.zeros_like(unexpected)
    # 1 for each unexpected mismatch, and -1 for each other step.
    balance = old.mismatch_lead + 2 * count(unexpected, axis=0) - steps.total
    cursor = cursor._replace(
        frame=(old.frame + frames.so_far[-1]) & POSITION_MASK,
        frame_slot=frames.end,
        episode=steps.at_last(boundaries.episode, old.episode),
        running=steps.at_last((~boundaries.ended).astype(jnp.int32), old.running),
        cuts=saturating_add(old.cuts, count(boundaries.cut, axis=0)),
        mismatch_lead=jnp.clip(balance, -(2**30), 2**30),
    )
    return _Plan(cursor, header, frames, boundaries)


def _find_boundaries(
    steps: ValidSteps, old: Cursor, restarts: Array, terminated: Array, truncated: Array
) -> Boundaries:
    ended = terminated | truncated
    running = steps.previous(~ended, old.running != 0)
    first = restarts | ~running
    start = steps.largest_so_far(jnp.where(first, steps.rank, -1))
    episode = jnp.where(start < 0, old.episode[None], (old.head[None] + start) & POSITION_MASK)
    cut = steps.valid & first & running
    return Boundaries(first, episode, terminated, ended, cut, steps.previous(episode, old.episode))


def _write_rows(
    store: Store,
    env: Array,
    steps: ValidSteps,
    end: Array,
    header: list[Array],
    leaves: list[Array],
) -> Store:
    """Writes the steps, the last to slot `end - 1`. If they do not all fit, the newest are kept."""
    layout, lead = store.layout, steps.valid.shape
    age = steps.total[None] - 1 - steps.rank
    slot, kept = wrap(end[None] - 1 - age, layout.capacity), steps.valid & (age < layout.capacity)

    def write(values: Array) -> SlotWrite:
        return SlotWrite(env[None], slot, values, kept)

    small = [
        rows.leaf_words(leaves[i], lead, layout.schema.leaves[i].size) for i, _ in layout.columns
    ]
    if layout.width:
        store = store.replace(rows=store.rows.write(write(jnp.concatenate(header + small, -1))))
    large = tuple(
        ring.write(write(layout.packings[i].pack(to_bits(leaves[i]).reshape(*lead, -1))))
        for i, ring in zip(layout.large_leaves, store.large_leaves, strict=True)
    )
    return store.replace(large_leaves=large)


def _without_steps_that_lost_frames(
    store: Store, env: Array, cursor: Cursor, new_steps: int
) -> Cursor:
    """Drops each env's oldest steps, where new frames have overwritten one of theirs."""
    layout = store.layout
    from_oldest = jnp.arange(layout.most_evicted_early(new_steps), dtype=jnp.int32)[None]
    size, held = cursor.size[:, None], from_oldest < cursor.size[:, None]
    slot = wrap(cursor.slot[:, None] - size + from_oldest, layout.capacity)
    oldest = store.rows.read(env[:, None], slot, held)
    later = rows.frames_since(layout, oldest, cursor.frame[:, None], "obs")
    lost, frame_slot = later + layout.depth > layout.frames, cursor.frame_slot[:, None]
    for leaf, frames in enumerate(store.frames):
        slots = observations.oldest_and_newest_slot(store, leaf, frame_slot, later)
        lost |= frames.pushed_out(env[:, None], *slots)
    evicted = reduce_axis((held & lost).astype(jnp.int32), lax.add)
    return cursor._replace(
        size=cursor.size - evicted,
        left_early=saturating_add(cursor.left_early, evicted),
        # Make the slot depend on this read of the rows, so that the next add's writes wait.
        slot=ordered_after(cursor.slot, [evicted]),
    )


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
