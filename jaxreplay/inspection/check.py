"""`check`: raises for faults and steps that were added wrongly, and warns of other problems."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay.backend.bits import to_bits
from jaxreplay.core.state import State, host_cursor, require_usable
from jaxreplay.inspection.statistics import (
    FrameUsage,
    compute_per_env,
    fold_steps,
    leaf_stats,
    oldest_step,
    stored_leaves,
)
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.steps import Steps, restarts
from jaxreplay.storage.store import FAULTS, Cursor, Store
from jaxreplay.validation.arguments import require_eager

_MIN_MISMATCH_LEAD = 8
"""A few resets among a buffer's first steps prove nothing."""
_MIN_RESETS = 4
"""Fewer episode ends than this prove nothing about autoreset."""
_MIN_LOST_CAPACITY = 0.05
"""Where a setting saves memory, losing a smaller share of the capacity is not worth a warning."""
_MARGIN = 0.8
"""Suggested settings are this share of what was measured, since later data will differ."""
_NEVER_INFINITE = ("action", "reward", "env_discount")
"""Elsewhere an infinity is often meant, as a masked logit or a ray that hit nothing."""

_MISMATCH = (
    "most steps start a new episode with no flag, because their obs differs from the last next_obs "
    "of their env. No n-step window or sequence can cross such a boundary. This happens when a "
    "running normaliser or a random augmentation processes one observation twice, when rows come "
    "in another order than their envs, or when an env changes an array in place. Store raw "
    "observations, and transform the batch. If the steps really are unrelated, add them with "
    "first=True."
)
_RESET_AS_NEXT_OBS = (
    "the next_obs of every time limit is also the obs that starts the next episode. So the reset "
    "observation was stored in place of the final one, and targets bootstrap from the wrong state. "
    'An env that resets in the step that ends an episode returns that one: a "SameStep" vector '
    "env, or the autoreset wrapper of a JAX env. Where an episode ends, take next_obs from "
    'info["final_obs"], or let rp.Collector or rp.Rollout step the envs. Skipping or marking the '
    "next step only hides the mistake."
)
_OR_STORED_RESETS = (
    'But if the envs\' metadata["autoreset_mode"] is "NextStep", that next_obs is right, and what '
    "follows it is a step in which the env only resets. In that mode alone, leave those out with "
    "add(..., mask=~ended), where `ended` is `terminated | truncated` of the step before."
)
_STORED_RESETS = (
    "every episode begins at the next_obs that ended the one before, with no reward. The fix "
    'depends on the envs\' metadata["autoreset_mode"]. With "SameStep", that next_obs is the reset '
    'observation: take the final one from info["final_obs"], and keep every step. With "NextStep", '
    "these are the steps in which the env only resets: leave them out with add(..., mask=~ended), "
    "where `ended` is `terminated | truncated` of the step before. Only if the env is not reset "
    "there at all, as after a lost life, pass first=ended."
)


class _EpisodeEndCounts(NamedTuple):
    """Counts of the stored steps that follow a `terminated` or `truncated` flag."""

    total: Any
    continued: Any
    """Those whose obs is the previous next_obs, and they were not added with `first=`."""
    continued_without_reward: Any
    time_limits: Any
    """Those that follow `truncated` alone."""
    continued_time_limits: Any


def raise_faults(state: State) -> None:
    """Raises if the state, or any of a batch of states, has counted a fault."""
    require_usable("check", state, batched=True)
    require_eager("check")
    if found := [f"{number} {FAULTS[name]}" for name, number in count_faults(state).items()]:
        raise ValueError(f"check: {'. '.join(found)}. clear_faults() resets these counts.")
    if state.store.layout.schema.under("next_obs") and (mistake := _autoreset_mistake(state)):
        raise ValueError(f"check: {mistake}")


def _autoreset_mistake(state: State) -> str | None:
    """Says how an env loop mishandled resets, if episodes begin where the ones before ended."""
    ends = _EpisodeEndCounts(*(x.sum(dtype=np.int64) for x in compute_per_env(_count_ends, state)))
    all_continue = ends.continued == ends.total >= _MIN_RESETS
    # With sparse rewards, the two kinds of autoreset look the same.
    may_be_resets = all_continue and ends.continued_without_reward == ends.total
    least = 1 if all_continue else _MIN_RESETS
    limits_continue = ends.continued_time_limits == ends.time_limits >= least
    if not (limits_continue or may_be_resets):
        return None
    # Episodes rightly end where the next begins in a bandit, or if an agent is stuck at its start.
    first_steps, limits = (
        x.sum(dtype=np.int64) for x in compute_per_env(_count_obs_changes, state)
    )
    if limits_continue and 2 * limits > ends.time_limits:
        return _RESET_AS_NEXT_OBS + f" {_OR_STORED_RESETS}" * bool(may_be_resets)
    return _STORED_RESETS if may_be_resets and first_steps else None


def count_faults(state: State) -> dict[str, int]:
    """Returns the faults that were counted, over all envs and any batch of states."""
    counts = {
        name: int(x.sum(dtype=np.int64)) for name, x in compute_per_env(_faults, state).items()
    }
    return {name: counts[name] for name in FAULTS if counts[name]}


def check_buffer(state: State) -> list[str]:
    """Does `Buffer.check`, and returns its warnings."""
    raise_faults(state)
    cursor, layout = host_cursor(state), state.store.layout
    if cursor.mismatch_lead.sum() >= _MIN_MISMATCH_LEAD:
        raise ValueError(f"check: {_MISMATCH} clear_faults() resets this count.")
    if not layout.saves_memory and (envs := cursor.left_early > 0).any():
        cause = _reset_space_advice(layout, cursor.size[envs])
        raise ValueError(
            f"check: {cursor.left_early.sum():,} steps were evicted before the buffer was full, "
            f"because {cause} clear_faults() resets this count."
        )
    warnings = list(_bad_value_warnings(state, cursor))
    if (short := (cursor.left_early > 0) & (cursor.size < layout.capacity)).any():
        warnings += _early_eviction_warnings(FrameUsage.of(state), cursor.size, short)
    return warnings


def _faults(store: Store, budget: int) -> dict[str, Array]:
    return store.fault_counts


def _count_ends(store: Store, budget: int) -> _EpisodeEndCounts:
    def add(found: _EpisodeEndCounts, steps: Steps, age: Array) -> _EpisodeEndCounts:
        before = steps.shift(-1).where(steps.held)
        limit = _is_time_limit(before)
        ended = limit | before.field("terminated")
        continued = ended & ~restarts(steps)
        no_reward = (steps.field("reward") == 0).reshape(*age.shape, -1).all(-1)
        new = _EpisodeEndCounts(ended, continued, continued & no_reward, limit, continued & limit)
        return _EpisodeEndCounts(*(a + b.sum(1, np.int32) for a, b in zip(found, new, strict=True)))

    layout = store.layout
    per_step = 2 * layout.width + layout.schema.leaves[layout.schema.under("reward")[0]].size
    return fold_steps(store, budget // per_step, add, _EpisodeEndCounts(*np.zeros(5, np.int32)))


def _count_obs_changes(store: Store, budget: int) -> tuple[Array, Array]:
    """Counts the first steps, and the time limits, whose `next_obs` is not their `obs`."""

    def add(found: tuple[Array, Array], steps: Steps, age: Array) -> tuple[Array, Array]:
        changes = jnp.zeros_like(steps.held)
        pairs = (jax.tree.leaves(steps.field(name)) for name in ("obs", "next_obs"))
        for obs, next_obs in zip(*pairs, strict=True):
            changes |= (to_bits(obs) != to_bits(next_obs)).any(tuple(range(2, obs.ndim)))
        first, limit = changes & steps.first, changes & _is_time_limit(steps)
        return found[0] + first.sum(1, np.int32), found[1] + limit.sum(1, np.int32)

    schema = store.layout.schema
    per_step = store.layout.width + 2 * sum(schema.leaves[i].size for i in schema.under("obs"))
    return fold_steps(store, budget // per_step, add, (np.int32(0), np.int32(0)))


def _is_time_limit(steps: Steps) -> Array:
    return steps.field("truncated") & ~steps.field("terminated")


def _bad_value_warnings(state: State, cursor: Cursor) -> Iterator[str]:
    schema = state.store.layout.schema
    floats = [
        i for i in stored_leaves(schema) if jnp.issubdtype(schema.leaves[i].dtype, jnp.floating)
    ]
    for i, found in leaf_stats(state, floats).items():
        if any(i in schema.under(field) for field in _NEVER_INFINITE):
            kind, counts, age = "NaN or infinite", found.not_finite, found.not_finite_age
        else:
            kind, counts, age = "NaN", found.nans, found.nan_age
        if number := counts.sum(dtype=np.int64):
            place, index = oldest_step(cursor, age)
            covers_next_obs = i in schema.under("obs") and not schema.lacks_next_obs
            name = f"record{schema.leaves[i].path}" + " (or next_obs)" * covers_next_obs
            yield (
                f"{name} holds {number:,} {kind} value{'s' if number > 1 else ''}, the oldest at "
                f"rp.{index}{f' of state {list(place)}' if place else ''}. A loss that uses such "
                "a value is not finite. Look at that step with read() or plots.timeline()."
            )


def _early_eviction_warnings(usage: FrameUsage, size: Any, short: Any) -> Iterator[str]:
    capacity, causes = usage.layout.capacity, []
    if (envs := short & usage.lacks_frames()).any():
        causes.append((envs, _reset_space_advice(usage.layout, size[envs])))
    for leaf in usage.tiles:
        if (envs := short & ~usage.lacks_frames() & usage.lacks_tiles(leaf)).any():
            causes.append((envs, _compression_advice(usage, leaf, envs)))
    for envs, cause in causes:
        lacking, total = int((capacity - size[envs]).sum()), capacity * size.size
        if lacking >= _MIN_LOST_CAPACITY * total:
            yield (
                f"the buffer is {lacking:,} steps ({lacking / total:.0%}) short of its capacity of "
                f"{total:,}. Old steps are evicted early, because {cause}"
            )


def _reset_space_advice(layout: Layout, sizes: Any) -> str:
    # Such an env has used every frame, so its size gives the frames per step.
    size = max(int(sizes.min()), 1)
    length = layout.depth * size / max(layout.frames - layout.depth - size, 1)
    setting = max(math.floor(length * _MARGIN), 1) if length >= 0.9 else 0.5
    return (
        "short episodes filled the space kept for reset observations. Pass "
        f"mean_episode_length={setting} to Buffer."
        + (" Also check that the frames overlap as frame_stack says." if layout.depth > 1 else "")
    )


def _compression_advice(usage: FrameUsage, leaf: int, envs: np.ndarray) -> str:
    tiles = usage.tiles[leaf] / np.maximum(usage.frames, 1)
    reached = usage.ratio(leaf, envs & (tiles == tiles[envs].max()))
    ratio = math.floor(reached * _MARGIN * 10) / 10
    return (
        f"record{usage.layout.schema.leaves[leaf].path} compresses less than its ratio: "
        f"{reached:.3g} times in the worst env. Pass "
        f"{f'rp.ChangedTiles({ratio:g})' if ratio > 1 else 'None'} as its compression."
    )
