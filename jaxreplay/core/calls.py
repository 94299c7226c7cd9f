"""Each call but `sample`, as a pure function of one shard's state and of checked arguments."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay.backend.bits import zero_unless
from jaxreplay.backend.random import fraction_from_bits, int_below, random_words
from jaxreplay.backend.tracing import is_eager, vary_like, varying_zero
from jaxreplay.core import sampler_hooks
from jaxreplay.core.call import DROPS_STEPS, KEEPS_STEPS, Change, call
from jaxreplay.core.setup import Setup
from jaxreplay.core.sharding import (
    BATCHES,
    COUNT,
    FIELDS,
    FRACTION,
    INDEX,
    KEY,
    MASK,
    PRIORITY,
    STEPS,
    VIEW_OPTIONS,
    WHOLE,
    Result,
)
from jaxreplay.core.state import Kind, State, after_reads, masses_of, tagged, written_after
from jaxreplay.records import POSITION_MASK, Batch, Index, PyTree, stale_unless
from jaxreplay.samplers.base import Pool, Sampler, count_drawable, has_state
from jaxreplay.storage.append import (
    AppendResult,
    CheckedSteps,
    append,
    cast_and_mask,
    refuse_unless_all_fit,
)
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.starts import StartList, find_new_starts, has_gaps
from jaxreplay.storage.steps import Steps, held_earlier_in_episode, locate, overwrite, reads_made
from jaxreplay.storage.store import Store
from jaxreplay.validation.arguments import Contract, check_env_ids
from jaxreplay.validation.records import AddArguments, steps_per_call
from jaxreplay.validation.schema import Schema
from jaxreplay.views.base import View, read_view
from jaxreplay.views.spans import padding_of, span_read_by, steps_per_row, window_of

Reader = Callable[[Sampler, Pool, Index, Steps], PyTree]
"""Gives arrays of the index's shape, for calls that look into a buffer. It must be hashable."""


def empty_state(setup: Setup, layout: Layout, num_envs: int) -> State:
    settings = setup.state_settings(layout.schema)
    starts = StartList.empty(layout.capacity, num_envs) if has_gaps(settings.starts) else None
    sampler_state = sampler_hooks.initial_state(setup.sampler, num_envs, layout.capacity)
    return State(Store.empty(layout, num_envs), starts, sampler_state, settings)


def steps_added(schema: Schema, given: list[Any], static: dict[str, Any]) -> float:
    """Over all envs. A first leaf that is a Python scalar counts as one step."""
    return math.prod(getattr(given[0].leaves[0], "shape", ())) / max(schema.leaves[0].size, 1)


def steps_at_index(schema: Schema, given: list[Any], static: dict[str, Any]) -> float:
    """For a call whose first argument is an index, with its `view`, if any."""
    rows = max(math.prod(given[0].env.shape), math.prod(given[0].position.shape))
    return rows * (steps_per_row(static["view"]) if "view" in static else 1)


def _steps_at_index_after_key(schema: Schema, given: list[Any], static: dict[str, Any]) -> float:
    return steps_at_index(schema, given[1:], static)


def _change_by_add(schema: Schema, given: list[Any], static: dict[str, Any]) -> Change:
    return Change(steps_per_call(schema, given[0], static["time_axis"]), given[0].drawable is None)


@call(given=STEPS, returns=Result.BY_ENV, changes=_change_by_add, size=steps_added)
def add(
    setup: Setup, state: State, given: AddArguments, *, time_axis: int | None, axis_name: Any
) -> State:
    if given.drawable is not None:
        where = "add" if time_axis is None else "extend"
        sampler_hooks.require_can_hide(f"{where}: drawable=", setup.sampler, state)
    store, new = cast_and_mask(state.store, given, time_axis)
    if 0 in new.leaves[0].shape[:2]:
        return state
    if setup.kind is Kind.QUEUE:
        store, new = refuse_unless_all_fit(store, new)
    return add_checked(setup, state.replace(store=store), new, axis_name)


def add_checked(setup: Setup, state: State, new: CheckedSteps, axis_name: Any = None) -> State:
    """Appends steps to the store, and tells the list of starts and the sampler."""
    store, appended = append(state.store, new)
    return tagged(after_append(setup, state.replace(store=store), new, appended, axis_name), "add")


def after_append(
    setup: Setup, state: State, new: CheckedSteps, appended: AppendResult, axis_name: Any = None
) -> State:
    """Tells the list of starts and the sampler of steps that the store has."""
    if state.starts is not None:
        new_starts = find_new_starts(state.settings.starts, appended)
        state = state.replace(starts=state.starts.updated(state.store, appended, *new_starts))
    if has_state(setup.sampler):
        pool = setup.pool(state, axis_name)
        state = sampler_hooks.after_add(setup.sampler, pool, state, new, appended)
    return state


@call(
    index=INDEX,
    same_episode_as=INDEX,
    options=VIEW_OPTIONS,
    returns=Result.READ,
    size=steps_at_index,
)
def read(
    setup: Setup,
    state: State,
    index: Index,
    same_episode_as: Index | None = None,
    options: dict[str, Any] | None = None,
    *,
    view: View,
    where: str,
    eager: bool = False,
) -> Batch:
    steps, layout = locate(state.store, index), state.store.layout
    if same_episode_as is not None:
        layout.schema.require_episodes("read: same_episode_as")
        other = locate(state.store, same_episode_as)
        same = other.held & (same_episode_as.env == index.env)
        steps = steps.where(same & (other.episode == steps.episode))
        reads_made(steps).extend(reads_made(other))
    data, valid = read_view(where, view, layout, steps, options)
    is_pad, span = padding_of(view, steps), span_read_by(view, valid.ndim)
    index = stale_unless(valid, index, state.store.cursor_of(index.env).head)
    index = index if eager else after_reads(index, reads_made(steps))
    return _unweighted(data, index, valid, window=window_of(view), is_pad=is_pad, _span=span)


@call(env_ids=WHOLE, returns=Result.GLOBAL)
def read_all(setup: Setup, state: State, env_ids: Any, *, time_major: bool, view: View) -> Batch:
    first = oldest(setup, state)
    if (env_ids := check_env_ids("read_all", env_ids)) is not None:
        first = Index(env_ids, first[env_ids].position)
    offsets = jnp.arange(setup.steps_per_env, dtype=jnp.int32)
    index = first[None].shift(offsets[:, None]) if time_major else first[:, None].shift(offsets)
    local, axis = env_ids is None, int(time_major)
    return read(setup, state, index, view=view, local=local, local_axis=axis, where="read_all")


@call(index=INDEX, returns=Result.BY_ROW)
def inspect(setup: Setup, state: State, index: Index, *, reader: Reader) -> PyTree:
    """Returns what `reader` gives at the steps, with zeros where they are not stored."""
    steps = locate(state.store, index)
    held, found = steps.held, reader(setup.sampler, setup.pool(state), index, steps)
    return jax.tree.map(lambda x: zero_unless(held, x), found)


@call(
    index=INDEX,
    values=FIELDS,
    mask=MASK,
    returns=Result.BY_ENV,
    changes=KEEPS_STEPS,
    size=steps_at_index,
)
def write(
    setup: Setup, state: State, index: Index, values: dict[int, Array], mask: Array | None = None
) -> State:
    if type(setup.sampler).on_write is not Sampler.on_write and index.env.size:
        steps = locate(state.store, index, mask)
        state = sampler_hooks.before_write(setup.sampler, setup.pool(state), state, steps, values)
    return state.replace(store=overwrite(state.store, index, values, mask))


@call(
    index=INDEX,
    drawable=MASK,
    mask=MASK,
    returns=Result.BY_ENV,
    changes=DROPS_STEPS,
    size=steps_at_index,
)
def set_drawable(
    setup: Setup, state: State, index: Index, drawable: Array, mask: Array | None = None
) -> State:
    sampler_hooks.require_can_hide("set_drawable", setup.sampler, state)
    if drawable.size == 0:
        return state
    steps = sampler_hooks.last_slots(setup.pool(state), locate(state.store, index, mask))
    return sampler_hooks.with_drawable(state, steps, drawable)


@call(
    index=INDEX,
    priority=PRIORITY,
    mask=MASK,
    returns=Result.BY_ENV,
    changes=KEEPS_STEPS,
    size=steps_at_index,
)
def update_priorities(
    setup: Setup,
    state: State,
    index: Index,
    priority: Array,
    mask: Array | None = None,
    *,
    axis_name: Any,
) -> State:
    if not has_state(setup.sampler) or priority.size == 0:
        return state
    pool, steps = setup.pool(state, axis_name), locate(state.store, index, mask)
    return sampler_hooks.after_update(setup.sampler, pool, state, steps, priority)


@call(index=INDEX, returns=Result.BY_ROW, size=steps_at_index)
def priorities(setup: Setup, state: State, index: Index) -> Array:
    sampler, pool, steps = setup.sampler, setup.pool(state), locate(state.store, index)
    if (found := sampler.read_priorities(pool, sampler_hooks.held_slots(pool, steps))) is None:
        raise ValueError(
            f"priorities: {sampler} keeps no priorities. Use rp.Prioritized with an alpha above 0."
        )
    Contract("priorities", sampler, "read_priorities").check_rows(index.shape, priorities=found)
    return zero_unless(steps.held, found.astype(jnp.float32))


@call(
    key=KEY,
    index=INDEX,
    max_offset=COUNT,
    gamma=FRACTION,
    returns=Result.BY_ROW,
    size=_steps_at_index_after_key,
)
def future(
    setup: Setup,
    state: State,
    key: Array,
    index: Index,
    max_offset: Array | None = None,
    gamma: Array | None = None,
    *,
    clip: bool,
) -> Index:
    state.store.layout.schema.require_episodes("future")
    remaining = locate(state.store, index).remaining()
    reach = jnp.full_like(remaining, POSITION_MASK - 1) if clip else remaining
    if max_offset is not None:
        reach = jnp.clip(jnp.broadcast_to(max_offset, reach.shape), 0, reach)
    words = random_words(key, reach.shape)
    offset = remaining if clip and max_offset is None else int_below(words, reach + 1)
    if gamma is not None:
        # The inverse of the geometric distribution's CDF, cut off at `reach`.
        log = jnp.log(gamma.astype(jnp.float32))
        mass = jnp.expm1((reach + 1).astype(jnp.float32) * log)
        geometric = (jnp.log1p(fraction_from_bits(words[0]) * mass) / log).astype(jnp.int32)
        offset = jnp.where(log < 0, jnp.clip(geometric, 0, reach), offset)
    return index.shift(jnp.minimum(offset, remaining))


@call(index=INDEX, returns=Result.BY_ROW, size=steps_at_index)
def episode_bounds(setup: Setup, state: State, index: Index) -> tuple[Index, Index]:
    state.store.layout.schema.require_episodes("episode_bounds")
    steps = locate(state.store, index)
    return index.shift(-held_earlier_in_episode(steps)), index.shift(steps.remaining())


@call(returns=Result.GLOBAL, changes=DROPS_STEPS, size=lambda _, __, x: x["span"] * x["envs"])
def pop(
    setup: Setup, state: State, *, length: int, span: int, envs: int, time_major: bool
) -> tuple[State, Batch]:
    """Reads the `span` oldest steps of the fullest `envs`, and drops `length` of them."""
    store, size = state.store, state.store.cursor.size
    env = store.envs if envs == store.num_envs else jnp.sort(lax.top_k(size, envs)[1])
    chosen = store.cursor_of(env)
    valid = jnp.broadcast_to((chosen.size >= span).all(), env.shape)
    index = Index(env, chosen.tail)
    steps = locate(store, index, valid)
    data = steps.window(span).sequence(time_major)
    size = size.at[env].add(zero_unless(valid, jnp.full_like(env, -length)))
    state = state.replace(store=store.with_cursor(size=size))
    reads = [*reads_made(steps), *jax.tree.leaves(data)]
    index = stale_unless(valid, index, chosen.head)
    return written_after(state, reads), _unweighted(data, index, valid)


def after(setup: Setup, state: State, batches: tuple[Batch, ...]) -> State:
    setup.check_state("after", state)
    if not all(isinstance(batch, Batch) for batch in batches):
        raise TypeError("after: pass the Batches that sample() or read() returned.")
    return state if is_eager() else _after(setup, state, batches, where="after")


@call(batches=BATCHES, returns=Result.BY_ENV)
def _after(setup: Setup, state: State, batches: tuple[Batch, ...]) -> State:
    return written_after(state, jax.tree.leaves(batches))


@call(returns=Result.BY_ENV)
def oldest(setup: Setup, state: State) -> Index:
    return Index(state.store.envs, state.store.cursor.tail)


@call(returns=Result.BY_ENV)
def newest(setup: Setup, state: State) -> Index:
    return Index(state.store.envs, state.store.cursor.head).shift(-1)


@call(returns=Result.BY_ENV)
def sizes(setup: Setup, state: State) -> Array:
    return state.store.cursor.size


@call(returns=Result.GLOBAL)
def size(setup: Setup, state: State) -> Array:
    return state.store.cursor.size.sum(dtype=jnp.int32)


@call(min_size=WHOLE, returns=Result.SAME)
def can_sample(setup: Setup, state: State, min_size: Any, *, axis_name: Any) -> Array:
    ready = setup.sampler.can_draw(setup.pool(state, axis_name))
    Contract("can_sample", setup.sampler, "can_draw").check_rows((), answer=ready)
    sizes, masses = state.store.cursor.size, masses_of(state)
    sizes = sizes if masses is None else sizes - masses.hidden
    counts = sizes.sum(dtype=jnp.int32), ready.astype(jnp.int32)
    held, ready = counts if axis_name is None else lax.psum(counts, axis_name)
    return ready > 0 if min_size is None else (held >= min_size) & (ready > 0)


@call(returns=Result.SAME)
def num_drawable(setup: Setup, state: State, *, axis_name: Any) -> Array:
    own = count_drawable(setup.pool(state, axis_name))
    return own if axis_name is None else lax.psum(own, axis_name)


@call(steps=WHOLE, env_ids=WHOLE, returns=Result.GLOBAL)
def can_add(setup: Setup, state: State, steps: Any, env_ids: Any) -> Array:
    held = state.store.cursor.size
    if env_ids is not None:
        ids = jnp.where(env_ids < 0, setup.num_envs, env_ids)  # Indexing would wrap these.
        held = held.at[ids].get(mode="fill", fill_value=setup.steps_per_env)
    return jnp.all(held + steps <= setup.steps_per_env)


@call(returns=Result.GLOBAL)
def can_pop(setup: Setup, state: State, *, span: int, envs: int) -> Array:
    return (state.store.cursor.size >= span).sum(dtype=jnp.int32) >= envs


@call(returns=Result.BY_ENV, changes=KEEPS_STEPS)
def clear_faults(setup: Setup, state: State) -> State:
    return state.replace(store=state.store.without_faults())


@call(returns=Result.BY_ENV, changes=DROPS_STEPS)
def clear(setup: Setup, state: State) -> State:
    starts = None if state.starts is None else state.starts.cleared()
    state = state.replace(store=state.store.cleared(), starts=starts)
    cleared = sampler_hooks.after_clear(setup.sampler, setup.pool(state), state)
    return vary_like(varying_zero(state.store.cursors), cleared)


def _unweighted(data: Any, index: Index, valid: Array, **more: Any) -> Batch:
    """A `Batch` of steps that were asked for, not sampled."""
    ones = jnp.ones_like(valid, jnp.float32)
    return Batch(data, index, ones, zero_unless(valid, ones), valid, **more)
