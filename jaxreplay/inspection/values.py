"""Finds each leaf's range, and its values that are not finite, on the devices that hold them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay.backend.bits import expand, from_bits, from_ordered, to_ordered
from jaxreplay.core.state import State
from jaxreplay.inspection.per_env import fold_steps, per_env, steps_at
from jaxreplay.records import POSITION_MASK, Index
from jaxreplay.storage.cursor import Cursor, saturating_add
from jaxreplay.storage.steps import Steps, read_frame, whole_observations
from jaxreplay.storage.store import Store
from jaxreplay.validation.schema import Schema

_STEPS_PER_START = 16
"""Episodes' first observations are read in chunks this many times shorter than those of steps."""


class Values(NamedTuple):
    """What one leaf holds. Each is `[N]`, after the axes of any batch of states."""

    low: Any
    """The least finite value. It is above `high` if there is none."""
    high: Any
    nans: Any
    not_finite: Any
    """NaNs and infinities."""
    nan_age: Any
    """The age of the oldest step that has a NaN, or -1."""
    not_finite_age: Any


def stored_leaves(schema: Schema) -> dict[int, str]:
    """The names of the leaves by number, less those of `next_obs`, which share `obs`'s frames."""
    shared = schema.under("next_obs")
    return {i: x.path or "record" for i, x in enumerate(schema.leaves) if i not in shared}


def scan_values(state: State, leaves: list[int]) -> dict[int, Values]:
    """Scans some of the `stored_leaves` of a state, or of a batch of states.

    A leaf of `obs` covers `next_obs`. A frame that steps share counts once, for the oldest of them.
    With several processes, all must call it.
    """
    return per_env(_scan_envs, state, tuple(leaves)) if leaves else {}


def oldest_step(cursor: Cursor, age: np.ndarray) -> tuple[tuple[int, ...], Index]:
    """The step at the greatest of the envs' ages: its state's place in any batch, and its index."""
    place = tuple(map(int, np.unravel_index(age.argmax(), age.shape)))
    return place[:-1], Index(place[-1], int(cursor.head[place] - 1 - age[place]) & POSITION_MASK)


def _scan_envs(store: Store, budget: int, leaves: tuple[int, ...]) -> dict[int, Values]:
    layout, schema = store.layout, store.layout.schema
    observed = [i for i in leaves if i in schema.under("obs")]

    def add(found: dict[int, Values], steps: Steps, age: Array) -> dict[int, Values]:
        record = jax.tree.leaves(steps.record())  # XLA drops the reads that are not used.
        found = found | {
            i: _with_values(found[i], record[i], _counted(schema, i, steps), age)
            for i in leaves
            if i not in observed
        }
        if observed:
            found |= _with_observations({i: found[i] for i in observed}, store, steps, age)
        return found

    per_step = layout.width + sum(layout.packings[i].size for i in leaves if i in layout.packings)
    nothing = {i: _no_values(schema.leaves[i].dtype) for i in leaves}
    return fold_steps(store, budget // max(per_step, 1), add, nothing)


def _counted(schema: Schema, leaf: int, steps: Steps) -> Array:
    """Which of a leaf's values count: those of held steps, but no reward of an inactive agent."""
    if leaf in schema.under("reward") and schema.under("active"):
        return steps.field("active")
    return steps.held


def _with_observations(
    found: dict[int, Values], store: Store, steps: Steps, age: Array
) -> dict[int, Values]:
    """Adds the frames that `steps`, `[N, K]`, do not share with older ones."""
    layout, schema, length = store.layout, store.layout.schema, age.shape[1]
    whole_obs, whole_next_obs = (steps.held & x for x in whole_observations(steps))

    def frames(i: int, steps: Steps, of_next_obs: Any, back: Any) -> Array:
        bits = read_frame(steps, schema.under("obs").index(i), of_next_obs, back)
        return from_bits(bits, schema.leaves[i].dtype)

    # Most steps bring one frame: the newest of their next_obs.
    usual = steps.held & ~whole_next_obs
    found = {i: _with_values(x, frames(i, steps, True, 0), usual, age) for i, x in found.items()}

    # The few whole observations are listed first, so that no other stack is read.
    wanted = jnp.concatenate([whole_obs, whole_next_obs][: 1 + (layout.depth > 1)], axis=1)
    so_far, few = jnp.cumsum(wanted, 1, jnp.int32), -(-length // _STEPS_PER_START)

    def add_whole(k: Array, found: dict[int, Values]) -> dict[int, Values]:
        number = k * few + np.arange(1, few + 1, dtype=np.int32)
        place = jax.vmap(jnp.searchsorted, (0, None))(so_far, number).astype(jnp.int32)[..., None]
        ages = jnp.where(
            place < wanted.shape[1], age[:, :1, None] + place % length, layout.capacity
        )
        chosen, found = steps_at(store, ages), dict(found)
        for i in found:
            back = np.arange(layout.splits[schema.under("obs").index(i)].depth, dtype=np.int32)
            stacks = frames(i, chosen, place >= length, back[None, None])
            found[i] = _with_values(found[i], stacks, chosen.held, ages)
        return found

    return lax.fori_loop(np.int32(0), -(-so_far[:, -1].max() // few), add_whole, found)


def _no_values(dtype: np.dtype) -> Values:
    limits: np.ndarray
    if jnp.issubdtype(dtype, jnp.floating):
        limits = np.array([np.inf, -np.inf], np.float64 if dtype == np.float64 else np.float32)
    else:
        info = np.iinfo(np.uint8 if dtype == np.bool_ else dtype)
        limits = np.array([info.max, info.min], info.dtype)
    return Values._make([*limits, *np.array([0, 0, -1, -1], np.int32)])


def _with_values(found: Values, x: Array, counted: Array, age: Array) -> Values:
    """Adds `x`, `[N, K, ...]`, where `counted`. That and `age` cover its leading axes."""
    none = _no_values(x.dtype)
    x, counted, age = x.astype(none.low.dtype), expand(counted, x), expand(age, x)
    finite, nan, not_finite = (counted & y for y in (jnp.isfinite(x), x != x, ~jnp.isfinite(x)))
    each = Values(
        *(to_ordered(jnp.where(finite, x, limit)) for limit in (none.low, none.high)),
        *(bad.astype(jnp.int32) for bad in (nan, not_finite)),
        *(jnp.where(bad, age, -1) for bad in (nan, not_finite)),
    )
    start = none._replace(low=to_ordered(none.low), high=to_ordered(none.high))
    new = lax.reduce(each, start, functools.partial(_join, lax.add), tuple(range(1, x.ndim)))
    new = new._replace(low=from_ordered(new.low, x.dtype), high=from_ordered(new.high, x.dtype))
    return _join(saturating_add, found, new)


def _join(add: Callable[[Array, Array], Array], a: Values, b: Values) -> Values:
    joins = lax.min, lax.max, add, add, lax.max, lax.max
    return Values._make(join(x, y) for join, x, y in zip(joins, a, b, strict=True))
