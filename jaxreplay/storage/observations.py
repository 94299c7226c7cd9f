"""Observations as runs of frames, in which each frame stands once.

A step that continues its episode writes one frame: the newest of its `next_obs`. An `obs` that
differs from the last `next_obs` is written whole, as is a `next_obs` that does not overlap its
`obs`. All the leaves of an observation share one cursor, and take `layout.depth` slots for a
whole observation.

A step without `next_obs` writes its `obs` by the rule for a `next_obs`: the newest frame if it
overlaps the observation before, and otherwise all.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay.backend.bits import to_bits
from jaxreplay.backend.reductions import stacks_differ
from jaxreplay.storage.frames import NewFrames
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.ring import SlotWrite, advance, wrap
from jaxreplay.storage.store import Store
from jaxreplay.storage.valid_steps import ValidSteps


class Stacks(NamedTuple):
    """One leaf of new steps' observations, as packed frames `[T, M, depth, width]`."""

    obs: Array
    next_obs: Array | None


class UnsharedFrames(NamedTuple):
    """What new steps do not share with the frames before them. Each is `[T, M]` bool."""

    new_obs: Array
    """`obs` is not the previous step's `next_obs`."""
    whole_next_obs: Array
    """`next_obs` is not `obs` moved on by one frame. For steps without a `next_obs`: `obs` is not
    the previous `obs` moved on by one frame. Their `new_obs` is false."""


def stacks_of(store: Store, leaves: list[Array]) -> list[Stacks]:
    """The observations among a record's leaves `[T, M, ...]`."""
    layout, schema, lead = store.layout, store.layout.schema, leaves[0].shape[:2]

    def frames(leaf: int, field: str) -> Array:
        bits = to_bits(leaves[schema.under(field)[leaf]])
        packing = layout.packings[schema.under("obs")[leaf]]
        return packing.pack(layout.splits[leaf].frames(bits, lead))

    return [
        Stacks(frames(leaf, "obs"), None if schema.lacks_next_obs else frames(leaf, "next_obs"))
        for leaf in range(len(layout.splits))
    ]


def read_stack(store: Store, leaf: int, env: Array, end: Array, mask: Array | None) -> Array:
    """`[*S, depth, width]`: one leaf's packed frames before slot `end`, in `(-slots, slots)`."""
    back = np.arange(-store.layout.splits[leaf].depth, 0, dtype=np.int32)
    slot = wrap(end[..., None] + back.reshape((1,) * end.ndim + (-1,)), store.layout.frames)
    mask = None if mask is None else mask[..., None]
    return store.frames[leaf].read(env[..., None], slot, mask)


def find_unshared_frames(
    store: Store, stacks: list[Stacks], env: Array, steps: ValidSteps, frame_slot: Array
) -> UnsharedFrames:
    """Compares each `obs` with the `next_obs` before it and with its own, bit for bit."""

    def differs(new: Array, before: Array, stored: Array) -> Array:
        """Compares `new` with `before` of the previous step, or at the first with `stored`."""
        changed = stacks_differ(steps.at_first(new), stored)[None]
        if steps.length == 1:
            return changed
        later = stacks_differ(new, steps.previous_unfilled(before))
        return jnp.where(steps.rank == 0, changed, later)

    changed = none = jnp.zeros(steps.valid.shape, bool)
    for leaf, (obs, next_obs) in enumerate(stacks):
        if next_obs is not None:
            changed |= differs(obs, next_obs, read_stack(store, leaf, env, frame_slot, None))
        elif (split := store.layout.splits[leaf]).depth > 1:
            before, new = split.overlap(obs, obs)
            changed |= differs(new, before, read_stack(store, leaf, env, frame_slot, None)[:, 1:])
    if store.layout.schema.lacks_next_obs:
        return UnsharedFrames(none, changed)
    return UnsharedFrames(changed, find_whole_next_obs(store, stacks))


def find_whole_next_obs(store: Store, stacks: list[Stacks]) -> Array:
    """`[T, M]`: where `next_obs` is not `obs` moved on by one frame."""
    whole = jnp.zeros(stacks[0].obs.shape[:2], bool)
    for split, (obs, next_obs) in zip(store.layout.splits, stacks, strict=True):
        if split.depth > 1 and next_obs is not None:
            whole |= stacks_differ(*split.overlap(obs, next_obs))
    return whole


class FramePlan(NamedTuple):
    """Where the frames of new steps go."""

    unshared: UnsharedFrames
    for_next_obs: Array
    """`[T, M]`: the slots that each `next_obs` takes."""
    so_far: Array
    """`[T, M]`: the slots taken up to and with each step."""
    start: Array
    """`[M]`: the first slot taken."""
    end: Array
    """`[M]`: the next free slot afterwards."""


def plan_frames(
    layout: Layout, steps: ValidSteps, start: Array, unshared: UnsharedFrames
) -> FramePlan:
    """Gives the unshared frames their slots, from `start` on."""
    depth = layout.depth
    for_next_obs = jnp.where(unshared.whole_next_obs, np.int32(depth), np.int32(1))
    so_far = steps.total_so_far(for_next_obs + unshared.new_obs.astype(jnp.int32) * depth)
    end = advance(start, so_far[-1], layout.frames, layout.most_frames_per_step * steps.length)
    return FramePlan(unshared, for_next_obs, so_far, start, end)


def write_frames(
    store: Store, stacks: list[Stacks], env: Array, steps: ValidSteps, plan: FramePlan
) -> Store:
    """Writes the unshared frames. Of more than a ring holds, the newest are kept."""
    slots, most = store.layout.frames, store.layout.most_frames_per_step * steps.length
    newest, unshared = wrap(plan.start - 1, slots), plan.unshared

    def run(frames: Array, later: Array, added: Array) -> tuple[SlotWrite, Array]:
        """`frames`, after which `later` more are written, and which of them are added."""
        age = later[..., None] + np.arange(frames.shape[2], 0, -1, dtype=np.int32)[None, None]
        added = jnp.broadcast_to(added & steps.valid[..., None], age.shape)
        wanted = added & (age <= slots) if most > slots else added
        slot = wrap(plan.end[None, :, None] - age, slots)
        return SlotWrite(env[None, :, None], slot, frames, wanted), added

    later, stores = plan.so_far[-1:] - plan.so_far, []
    for frames, (obs, next_obs) in zip(store.frames, stacks, strict=True):
        is_last = (np.arange(obs.shape[2]) == obs.shape[2] - 1)[None, None]
        last = obs if next_obs is None else next_obs
        runs = [run(last, later, unshared.whole_next_obs[..., None] | is_last)]
        if next_obs is not None:
            runs.insert(0, run(obs, later + plan.for_next_obs, unshared.new_obs[..., None]))
        new = NewFrames(env, newest, steps, [x for x, _ in runs], [added for _, added in runs])
        stores.append(frames.write(new))
    return store.replace(frames=tuple(stores))


def oldest_and_newest_slot(
    store: Store, leaf: int, frame_slot: Array, later: Array
) -> tuple[Array, Array]:
    """The slots of one leaf's first frame in a stack that `later` frames followed, and its last."""
    depth, slots = store.layout.splits[leaf].depth, store.layout.frames
    return wrap(frame_slot - later - depth, slots), wrap(frame_slot - 1, slots)
