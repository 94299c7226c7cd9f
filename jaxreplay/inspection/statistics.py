"""Statistics of the stored steps, computed on the devices that hold them."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxreplay.backend.bits import expand, from_bits, from_ordered, to_ordered, zero_unless
from jaxreplay.backend.memory import to_host
from jaxreplay.backend.versions import no_mesh
from jaxreplay.core.call import call
from jaxreplay.core.setup import Setup
from jaxreplay.core.sharding import Result
from jaxreplay.core.state import State
from jaxreplay.records import POSITION_MASK, Index, PyTree
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.steps import (
    Steps,
    frames_and_tiles_since,
    locate,
    read_frame,
    whole_observations,
)
from jaxreplay.storage.store import Cursor, Store, saturating_add
from jaxreplay.validation.schema import Schema

_CHUNK_VALUES = 2**20
"""Bounds the device memory that a scan needs, unless one step of each env has more."""
_STEPS_PER_WHOLE_OBS = 16
"""Episodes' first observations are read in chunks this many times shorter than those of steps."""


def compute_per_env(function: Callable[..., PyTree], state: State, *static: Any) -> PyTree:
    """Returns `function(store, budget, *static)`, arrays of `[N]`, as NumPy arrays.

    For a batch of states, the batch's axes come first. `budget` is how many values `function`
    may read at once for each env. With several processes, all must call it.
    """
    sharding = getattr(state.store.cursors, "sharding", None)
    is_split = isinstance(sharding, NamedSharding) and any(sharding.spec)
    with no_mesh():
        found = _on_devices(state.store, function, static, sharding if is_split else None)
    return jax.tree.map(to_host, found)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _on_devices(
    store: Store, function: Callable[..., PyTree], static: Any, split: NamedSharding | None
) -> PyTree:
    def local(store: Store) -> PyTree:
        *batch, envs, _ = store.cursors.shape
        budget = _CHUNK_VALUES // (math.prod(batch) * envs)
        mapped: Any = lambda store: function(store, budget, *static)  # noqa: E731
        for _ in batch:
            mapped = jax.vmap(mapped)
        return mapped(store)

    if split is None:
        return local(store)
    # Using the state's sharding, not the buffer's, also supports the states of a user's own
    # `shard_map`.
    spec = PartitionSpec(*split.spec[: store.cursors.ndim - 1])
    return jax.shard_map(local, mesh=split.mesh, in_specs=spec, out_specs=spec, check_vma=False)(
        store
    )


def fold_steps(
    store: Store, length: int, add: Callable[[PyTree, Steps, Array], PyTree], start: PyTree
) -> PyTree:
    """Folds `add(found, steps, age)` over all steps, about `length` of each env's at a time.

    `steps` and `age` are `[N, length]`. Each env's `found` begins as the scalars in `start`.
    """
    length = min(max(length, 1), store.layout.capacity)

    def add_chunk(k: Array, found: PyTree) -> PyTree:
        age = k * length + lax.broadcasted_iota(jnp.int32, (store.num_envs, length), 1)
        return add(found, steps_at(store, age), age)

    start = jax.tree.map(lambda x: np.full(store.num_envs, x), start)
    return lax.fori_loop(np.int32(0), -(-store.cursor.size.max() // length), add_chunk, start)


def steps_at(store: Store, age: Array) -> Steps:
    """Returns the steps at `age`, `[N, ...]`. Those older than the oldest are invalid."""
    env, head = (expand(x, age) for x in (store.envs, store.cursor.head))
    return locate(store, Index(jnp.broadcast_to(env, age.shape), (head - 1 - age) & POSITION_MASK))


class LeafStats(NamedTuple):
    """The range and bad values of one leaf. Each is `[N]`, after any batch axes."""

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
    """Returns the leaves' names by number, without `next_obs`, which shares `obs`'s frames."""
    shared = schema.under("next_obs")
    return {i: x.path or "record" for i, x in enumerate(schema.leaves) if i not in shared}


def leaf_stats(state: State, leaves: list[int]) -> dict[int, LeafStats]:
    """Computes the statistics of some `stored_leaves`, for a state or a batch of states.

    A leaf of `obs` covers `next_obs`. A frame that steps share counts once, for the oldest of them.
    With several processes, all must call it.
    """
    return compute_per_env(_scan_envs, state, tuple(leaves)) if leaves else {}


def oldest_step(cursor: Cursor, age: np.ndarray) -> tuple[tuple[int, ...], Index]:
    """Returns the step at the greatest `age`: its state's place in any batch, and its index."""
    place = tuple(map(int, np.unravel_index(age.argmax(), age.shape)))
    return place[:-1], Index(place[-1], int(cursor.head[place] - 1 - age[place]) & POSITION_MASK)


def _scan_envs(store: Store, budget: int, leaves: tuple[int, ...]) -> dict[int, LeafStats]:
    layout, schema = store.layout, store.layout.schema
    observed = [i for i in leaves if i in schema.under("obs")]

    def add(found: dict[int, LeafStats], steps: Steps, age: Array) -> dict[int, LeafStats]:
        record = jax.tree.leaves(steps.record())  # XLA drops the reads that are not used.
        found = found | {
            i: _add_values(found[i], record[i], _counted(schema, i, steps), age)
            for i in leaves
            if i not in observed
        }
        if observed:
            found |= _add_observations({i: found[i] for i in observed}, store, steps, age)
        return found

    per_step = layout.width + sum(layout.packings[i].size for i in leaves if i in layout.packings)
    nothing = {i: _empty_stats(schema.leaves[i].dtype) for i in leaves}
    return fold_steps(store, budget // max(per_step, 1), add, nothing)


def _counted(schema: Schema, leaf: int, steps: Steps) -> Array:
    """Returns which of a leaf's values count: all that are stored, but inactive agents' rewards."""
    if leaf in schema.under("reward") and schema.under("active"):
        return steps.field("active")
    return steps.held


def _add_observations(
    found: dict[int, LeafStats], store: Store, steps: Steps, age: Array
) -> dict[int, LeafStats]:
    """Adds the frames that `steps`, `[N, K]`, do not share with older ones."""
    layout, schema, length = store.layout, store.layout.schema, age.shape[1]
    whole_obs, whole_next_obs = (steps.held & x for x in whole_observations(steps))

    def frames(i: int, steps: Steps, of_next_obs: Any, back: Any) -> Array:
        bits = read_frame(steps, schema.under("obs").index(i), of_next_obs, back)
        return from_bits(bits, schema.leaves[i].dtype)

    # Most steps bring one frame: the newest of their last observation.
    usual = steps.held & ~(whole_obs if schema.lacks_next_obs else whole_next_obs)
    found = {i: _add_values(x, frames(i, steps, True, 0), usual, age) for i, x in found.items()}

    # The few whole observations are listed first, so that no other stack is read.
    wanted = jnp.concatenate([whole_obs, whole_next_obs][: 1 + (layout.depth > 1)], axis=1)
    so_far, chunk = jnp.cumsum(wanted, 1, jnp.int32), -(-length // _STEPS_PER_WHOLE_OBS)

    def add_whole(k: Array, found: dict[int, LeafStats]) -> dict[int, LeafStats]:
        number = k * chunk + np.arange(1, chunk + 1, dtype=np.int32)
        place = jax.vmap(jnp.searchsorted, (0, None))(so_far, number).astype(jnp.int32)[..., None]
        ages = jnp.where(
            place < wanted.shape[1], age[:, :1, None] + place % length, layout.capacity
        )
        chosen, found = steps_at(store, ages), dict(found)
        for i in found:
            back = np.arange(layout.splits[schema.under("obs").index(i)].depth, dtype=np.int32)
            stacks = frames(i, chosen, place >= length, back[None, None])
            found[i] = _add_values(found[i], stacks, chosen.held, ages)
        return found

    return lax.fori_loop(np.int32(0), -(-so_far[:, -1].max() // chunk), add_whole, found)


def _empty_stats(dtype: np.dtype) -> LeafStats:
    limits: np.ndarray
    if jnp.issubdtype(dtype, jnp.floating):
        limits = np.array([np.inf, -np.inf], np.float64 if dtype == np.float64 else np.float32)
    else:
        info = np.iinfo(np.uint8 if dtype == np.bool_ else dtype)
        limits = np.array([info.max, info.min], info.dtype)
    return LeafStats._make([*limits, *np.array([0, 0, -1, -1], np.int32)])


def _add_values(found: LeafStats, x: Array, counted: Array, age: Array) -> LeafStats:
    """Adds `x`, `[N, K, ...]`, where `counted`. That and `age` cover its leading axes."""
    none = _empty_stats(x.dtype)
    x, counted, age = x.astype(none.low.dtype), expand(counted, x), expand(age, x)
    finite, nan, not_finite = (counted & y for y in (jnp.isfinite(x), x != x, ~jnp.isfinite(x)))
    each = LeafStats(
        *(to_ordered(jnp.where(finite, x, limit)) for limit in (none.low, none.high)),
        *(bad.astype(jnp.int32) for bad in (nan, not_finite)),
        *(jnp.where(bad, age, -1) for bad in (nan, not_finite)),
    )
    start = none._replace(low=to_ordered(none.low), high=to_ordered(none.high))
    new = lax.reduce(each, start, functools.partial(_combine, lax.add), tuple(range(1, x.ndim)))
    new = new._replace(low=from_ordered(new.low, x.dtype), high=from_ordered(new.high, x.dtype))
    return _combine(saturating_add, found, new)


def _combine(add: Callable[[Array, Array], Array], a: LeafStats, b: LeafStats) -> LeafStats:
    joins = lax.min, lax.max, add, add, lax.max, lax.max
    return LeafStats._make(join(x, y) for join, x, y in zip(joins, a, b, strict=True))


class FrameUsage(NamedTuple):
    """The frames and tiles that each env's stored steps take, for a state or a batch of states."""

    layout: Layout
    frames: np.ndarray
    tiles: dict[int, np.ndarray]
    """For each compressed leaf, by its number."""

    @classmethod
    def of(cls, state: State) -> "FrameUsage":
        found = jax.tree.map(lambda x: x.astype(np.int64), compute_per_env(_since_oldest, state))
        return cls(state.store.layout, *found)

    def ratio(self, leaf: int, envs: Any = ...) -> float:
        """Returns the compression ratio that a leaf has reached, over envs that are not empty."""
        tiles = self.tiles[leaf][envs].sum() / self.frames[envs].sum()
        return self.layout.tile_plans[leaf].costs.ratio_at(float(tiles))

    def lacks_frames(self) -> np.ndarray:
        """Whether each env may have too few free frames for another step."""
        return self.frames + self.layout.most_frames_per_step >= self.layout.frames

    def lacks_tiles(self, leaf: int) -> np.ndarray:
        """Whether each env may have too few free tiles of a leaf for another step."""
        plan = self.layout.tile_plans[leaf]
        return self.tiles[leaf] + self.layout.most_frames_per_step * plan.costs.tiles > plan.room


def _since_oldest(store: Store, budget: int) -> Any:
    oldest = locate(store, Index(store.envs, store.cursor.tail))
    return jax.tree.map(lambda x: zero_unless(oldest.held, x), frames_and_tiles_since(oldest))


@call(returns=Result.GLOBAL)
def stats(setup: Setup, state: State) -> dict[str, Array]:
    """Returns scalars from the envs' counters. The cost does not depend on the capacity."""
    store, cursor = state.store, state.store.cursor
    size = cursor.size.sum(dtype=jnp.int32)
    return {
        "size": size,
        "fill": size.astype(jnp.float32) / float(store.num_envs * store.layout.capacity),
        "min_env_size": cursor.size.min(),
        "cuts": _saturating_sum(cursor.cuts),
        "left_early": _saturating_sum(cursor.left_early),
        "faults": _saturating_sum(jnp.stack(list(store.fault_counts.values()))),
        **setup.sampler.state_stats(state.sampler_state),
    }


def _saturating_sum(counters: Array) -> Array:
    """Their sum, which stops at the largest int32 as each of them does."""
    exact = counters.sum(dtype=jnp.int32)
    fits = (counters.astype(jnp.float32).sum() < 3e9) & (exact >= 0)
    return jnp.where(fits, exact, jnp.iinfo(jnp.int32).max)
