"""What each call does on one device, as a pure function of arguments that have been checked."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay.backend.bits import zero_unless
from jaxreplay.backend.ordering import ordered_after
from jaxreplay.backend.random import fraction_from_bits, int_below, key_of_device, random_words
from jaxreplay.backend.tracing import vary_like, varying_zero
from jaxreplay.core import sampler_hooks
from jaxreplay.core.state import State, StateSettings, written_after
from jaxreplay.core.tags import tagged
from jaxreplay.records import POSITION_MASK, Batch, Index, PyTree, Trajectory
from jaxreplay.samplers import Draw, Sampler
from jaxreplay.samplers.base import BatchProbabilities, has_state
from jaxreplay.samplers.pool import Pool
from jaxreplay.storage.append import CheckedSteps, append
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.new_steps import cast_and_mask, refuse_unless_all_fit
from jaxreplay.storage.overwrite import overwrite
from jaxreplay.storage.start_list import StartList
from jaxreplay.storage.starts import find_new_starts, has_gaps
from jaxreplay.storage.steps import Steps, locate, reads_made
from jaxreplay.storage.store import Store
from jaxreplay.validation.contracts import Contract
from jaxreplay.validation.records import AddArguments
from jaxreplay.views import Episodes, View, window_of

Reader = Callable[[Sampler, Pool, Index, Steps], PyTree]
"""Gives arrays of the index's shape, for calls that look into a buffer. It must be hashable."""


class Request(NamedTuple):
    """The static arguments of `sample`, with the buffer's defaults filled in."""

    shape: tuple[int, ...]
    """The batch size, after any axes of independent batches."""
    view: View
    sampler: Sampler
    replace: bool
    per_env: bool
    skip_oldest: int
    axis_name: Any


@dataclass(frozen=True)
class Operations:
    """Joins the storage, a view and a sampler. Keyword arguments are static.

    `local` is for the sake of `ShardedOperations`, which has the same methods.
    """

    view: View
    sampler: Sampler
    skip_oldest: int = 0
    is_queue: bool = False

    @functools.cached_property
    def settings(self) -> StateSettings:
        return StateSettings.of(self.view, self.sampler, self.skip_oldest, self.is_queue)

    @property
    def steps_to_draw(self) -> int:
        """How many steps an env must hold, so that the view can be drawn at one of them."""
        rule = self.view.starts
        span = 2 * self.view.max_length if isinstance(self.view, Episodes) else rule.length
        return span + rule.stride - 1 + self.skip_oldest

    def pool(self, state: State, axis_name: Any = None) -> Pool:
        """What the buffer's own sampler sees."""
        rule, skip = self.view.starts, self.skip_oldest
        return Pool(state.store, rule, state.starts, skip, state.sampler_state, axis_name)

    def init(self, varying: Array | None, *, layout: Layout, num_envs: int) -> State:
        starts = StartList.empty(layout.capacity, num_envs) if has_gaps(self.view.starts) else None
        sampler_state = sampler_hooks.initial_state(self.sampler, num_envs, layout.capacity)
        state = State(Store.empty(layout, num_envs), starts, sampler_state, self.settings)
        return tagged(vary_like(varying, state), "init")

    def add(
        self, state: State, given: AddArguments, *, time_axis: int | None, axis_name: Any = None
    ) -> State:
        store, new = cast_and_mask(state.store, given, time_axis)
        if 0 in new.leaves[0].shape[:2]:
            return state
        if self.is_queue:
            store, new = refuse_unless_all_fit(store, new)
        return self.add_checked(state.replace(store=store), new, axis_name)

    def add_checked(self, state: State, new: CheckedSteps, axis_name: Any = None) -> State:
        store, appended = append(state.store, new)
        state = state.replace(store=store)
        if state.starts is not None:
            new_starts = find_new_starts(self.view.starts, appended)
            state = state.replace(starts=state.starts.updated(store, appended, *new_starts))
        if has_state(self.sampler):
            pool = self.pool(state, axis_name)
            state = sampler_hooks.after_add(self.sampler, pool, state, new, appended)
        return tagged(state, "add")

    def sample(
        self, state: State, key: Array, beta: Any, options: dict[str, Any], *, request: Request
    ) -> tuple[Batch, Array]:
        """Draws steps and reads them through the view.

        Also returns how many steps an env can lose while one that was drawn can still be drawn, or
        -1 if none was.
        """
        if request.axis_name is not None:
            key = key_of_device(key, request.axis_name)
        sample = functools.partial(_sample_one_batch, state, beta, options, request)
        batches = request.shape[:-1]
        for _ in batches:
            sample = jax.vmap(sample)  # type: ignore[assignment]
        batch, spare = sample(jax.random.split(key, batches) if batches else key)
        return batch, spare.max()

    def read(
        self,
        state: State,
        index: Index,
        same_episode_as: Index | None,
        options: dict[str, Any],
        *,
        view: View,
        local: bool = True,
    ) -> Batch:
        steps = locate(state.store, index)
        if same_episode_as is not None:
            other = locate(state.store, same_episode_as)
            same = other.held & (same_episode_as.env == index.env)
            steps = steps.where(same & (other.episode == steps.episode))
            reads_made(steps).extend(reads_made(other))
        data, valid = _read_view("read", view, steps, options)
        return _unweighted(data, _after_reads(index, reads_made(steps)), valid).replace(
            window=window_of(view)
        )

    def read_all(
        self, state: State, env_ids: Array | None, *, time_major: bool, trajectory: bool
    ) -> Batch:
        store = state.store
        env = store.envs if env_ids is None else env_ids
        oldest = Index(env, store.cursor_of(env).tail)
        offsets = jnp.arange(store.layout.capacity, dtype=jnp.int32)
        index = (
            oldest[None].shift(offsets[:, None]) if time_major else oldest[:, None].shift(offsets)
        )
        steps = locate(store, index)
        data = steps.sequence() if trajectory else steps.record()
        if isinstance(data, Trajectory):
            data = data.replace(time_major=time_major)
        return _unweighted(data, _after_reads(index, reads_made(steps)), steps.held)

    def inspect(self, state: State, index: Index, *, reader: Reader) -> PyTree:
        """Returns what `reader` gives at the steps, with zeros where they are not held."""
        steps = locate(state.store, index)
        held, found = steps.held, reader(self.sampler, self.pool(state), index, steps)
        return jax.tree.map(lambda x: zero_unless(held, x), found)

    def write(
        self, state: State, index: Index, values: dict[int, Array], mask: Any, *, local: bool = True
    ) -> State:
        return state.replace(store=overwrite(state.store, index, values, mask))

    def update_priorities(
        self,
        state: State,
        index: Index,
        priority: Array,
        mask: Any,
        *,
        axis_name: Any = None,
        local: bool = True,
    ) -> State:
        if not has_state(self.sampler) or priority.size == 0:
            return state
        pool, steps = self.pool(state, axis_name), locate(state.store, index, mask)
        return sampler_hooks.after_update(self.sampler, pool, state, steps, priority)

    def future(
        self,
        state: State,
        index: Index,
        key: Array,
        most: Any,
        gamma: Any,
        *,
        clip: bool,
        local: bool = True,
    ) -> Index:
        remaining = locate(state.store, index).remaining()
        reach = jnp.full_like(remaining, POSITION_MASK - 1) if clip else remaining
        if most is not None:
            reach = jnp.clip(jnp.broadcast_to(most, reach.shape), 0, reach)
        words = random_words(key, reach.shape)
        offset = remaining if clip and most is None else int_below(words, reach + 1)
        if gamma is not None:
            # The inverse of the geometric distribution's CDF, cut off at `reach`.
            log = jnp.log(jnp.asarray(gamma).astype(jnp.float32))
            mass = jnp.expm1((reach + 1).astype(jnp.float32) * log)
            geometric = (jnp.log1p(fraction_from_bits(words[0]) * mass) / log).astype(jnp.int32)
            offset = jnp.where(log < 0, jnp.clip(geometric, 0, reach), offset)
        return index.shift(jnp.minimum(offset, remaining))

    def pop(
        self, state: State, *, length: int, span: int, envs: int, time_major: bool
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
        return written_after(state, reads), _unweighted(data, index, valid)

    def after(self, state: State, batches: tuple[Batch, ...]) -> State:
        return written_after(state, jax.tree.leaves(batches))

    def newest(self, state: State) -> Index:
        return Index(state.store.envs, state.store.cursor.head).shift(-1)

    def sizes(self, state: State) -> Array:
        return state.store.cursor.size

    def can_sample(self, state: State, min_size: Any, *, axis_name: Any = None) -> Array:
        ready = self.sampler.can_draw(self.pool(state, axis_name))
        Contract("can_sample", self.sampler, "can_draw").check_rows((), answer=ready)
        counts = self.sizes(state).sum().astype(jnp.int32), ready.astype(jnp.int32)
        size, ready = counts if axis_name is None else lax.psum(counts, axis_name)
        return ready > 0 if min_size is None else (size >= min_size) & (ready > 0)

    def clear_faults(self, state: State) -> State:
        return state.replace(store=state.store.without_faults())

    def clear(self, state: State) -> State:
        starts = None if state.starts is None else state.starts.cleared()
        state = state.replace(store=state.store.cleared(), starts=starts)
        cleared = sampler_hooks.after_clear(self.sampler, self.pool(state), state)
        return vary_like(varying_zero(state.store.cursors), cleared)


def _sample_one_batch(
    state: State, beta: Any, options: dict[str, Any], request: Request, key: Array
) -> tuple[Batch, Array]:
    store, rule, sampler = state.store, request.view.starts, request.sampler
    starts = state.starts if has_gaps(rule) else None
    sampler_state = state.sampler_state if has_state(sampler) else None
    pool = Pool(store, rule, starts, request.skip_oldest, sampler_state, request.axis_name)
    draw = _draw(pool, key, request)
    drawn = draw.probability > 0
    steps = locate(store, draw.index, drawn)
    data, valid = _read_view("sample", request.view, steps, options)
    probability, weight = _weigh(pool, draw, valid, beta, request)

    cursor = store.cursor_of(draw.index.env)
    spare = jnp.maximum(cursor.rank(draw.index.position) - request.skip_oldest, 0)
    # A row that was not drawn gets an index that is long stale, so sending it back is safe.
    stale = (cursor.head - 2**30 - 1) & POSITION_MASK
    index = Index(draw.index.env, jnp.where(drawn, draw.index.position, stale))
    reads = reads_made(steps) + ([probability, weight] if has_state(sampler) else [])
    batch = Batch(
        data, _after_reads(index, reads), probability, weight, valid, window_of(request.view)
    )
    return batch, jnp.where(drawn, spare, -1)


def _draw(pool: Pool, key: Array, request: Request) -> Draw:
    sampler, batch_size = request.sampler, request.shape[-1]
    rows = batch_size // (pool.num_envs if request.per_env else 1)
    if not request.replace:
        method, draw = "draw_distinct", sampler.draw_distinct(pool, key, rows, request.per_env)
    elif request.per_env:
        method, draw = "draw_per_env", sampler.draw_per_env(pool, key, rows)
    else:
        method, draw = "draw", sampler.draw(pool, key, rows)
    Contract("sample", sampler, method).check_draw(draw, batch_size)
    index = Index(*(x.astype(jnp.int32) for x in (draw.index.env, draw.index.position)))
    return Draw(index, draw.probability.astype(jnp.float32), draw.mass)


def _weigh(
    pool: Pool, draw: Draw, valid: Array, beta: Any, request: Request
) -> tuple[Array, Array]:
    """Returns each row's probability over all devices, and its weight."""
    # Each shard, or with `per_env` each env, supplies an equal part of the batch. One global
    # buffer would have drawn `share` of it from there.
    axis, batch_size = request.axis_name, request.shape[-1]
    count = pool.counts.sum(dtype=jnp.int32).astype(jnp.float32)
    shards = 1 if axis is None else lax.axis_size(axis)
    parts = shards * (pool.num_envs if request.per_env else 1)
    share: Any = 1 / parts
    if axis is not None:
        mass = count if draw.mass is None else draw.mass
        own, (count, total) = count, lax.psum((count, mass), axis)
        if not request.per_env:
            share = zero_unless(total > 0, mass / total)
        if not (request.per_env or request.replace):
            # A shard that runs out gives fewer rows, each of which then stands for more.
            share *= jnp.minimum(count / shards, batch_size) / jnp.clip(own, 1, batch_size)

    sampler = request.sampler
    chances = BatchProbabilities(draw, share, valid, count, request.per_env, beta)
    weight = sampler.importance_weights(pool, chances)
    Contract("sample", sampler, "importance_weights").check_rows((batch_size,), weights=weight)
    weight = zero_unless(valid, weight.astype(np.float32))
    probability = draw.probability if parts == 1 else draw.probability / parts
    return probability, weight if axis is None else weight * (share * parts)


def _read_view(where: str, view: View, steps: Steps, options: Any) -> tuple[PyTree, Array]:
    result = view.read(steps, **options)
    return Contract(where, view, "read").check_data_and_valid(result, steps.held.shape)


def _unweighted(data: Any, index: Index, valid: Array) -> Batch:
    """A `Batch` of steps that were asked for, not drawn."""
    ones = jnp.ones_like(valid, jnp.float32)
    return Batch(data, index, ones, zero_unless(valid, ones), valid)


def _after_reads(index: Index, reads: list[Array]) -> Index:
    """The same index, but a write through it waits for `reads`, and so copies nothing."""
    return Index(index.env, ordered_after(index.position, reads))
