"""A buffer's calls as pure functions of checked arguments, on one device."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay.backend.bits import zero_unless
from jaxreplay.backend.ordering import ordered_after
from jaxreplay.backend.random import below, fraction, random_words
from jaxreplay.drawing import Request, draw_rows
from jaxreplay.records import POSITION_MASK, Batch, Index, Trajectory
from jaxreplay.samplers import Prioritized, Sampler, prioritized
from jaxreplay.state import State, tagged, waiting_for, zeros_beside
from jaxreplay.storage import conform
from jaxreplay.storage.append import append
from jaxreplay.storage.intake import AddArguments, cast_and_mask
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.overwrite import overwrite
from jaxreplay.storage.starts import Pool, StartList, Starts, is_listed, opened
from jaxreplay.storage.steps import Steps, gathered, locate
from jaxreplay.storage.store import Store
from jaxreplay.views import View


class Upkeep(NamedTuple):
    """What is kept up beside the storage. Buffers that agree on it can share a state."""

    starts: Starts
    """The rule that the list of starts or the tree follows; the default if there is neither."""
    masses: tuple[float, float, bool] | None
    """`alpha`, `epsilon`, and whether the smallest mass is tracked."""


@dataclass(frozen=True)
class Engine:
    """Joins the storage, a view and a sampler. Keyword arguments are static."""

    view: View
    sampler: Sampler | Prioritized

    @functools.cached_property
    def upkeep(self) -> Upkeep:
        rule, sampler = self.view.starts, self.sampler
        if isinstance(sampler, Prioritized):
            return Upkeep(rule, (sampler.alpha, sampler.epsilon, sampler.normalize == "buffer"))
        return Upkeep(rule if is_listed(rule) else Starts(), None)

    def init(self, anchor: Array | None, *, layout: Layout, num_envs: int) -> State:
        zeros = zeros_beside(anchor)
        starts = priorities = None
        if is_listed(self.view.starts):
            starts = StartList.empty(layout.capacity, num_envs, zeros)
        if isinstance(self.sampler, Prioritized):
            priorities = prioritized.empty(self.sampler, layout.capacity, num_envs, zeros)
        return tagged(
            State(Store.empty(layout, num_envs, zeros), starts, priorities, self.upkeep), "init"
        )

    def add(
        self, state: State, given: AddArguments, *, time_axis: int | None, axis_name: Any = None
    ) -> State:
        store, new = cast_and_mask(state.store, given, time_axis)
        if 0 in new.leaves[0].shape[:2]:
            return state
        store, added = append(store, new)
        starts, priorities, rule = state.starts, state.priorities, self.upkeep.starts
        new_starts = None if rule == Starts() else opened(rule, added)
        if starts is not None and new_starts is not None:
            starts = starts.updated(store, added, *new_starts)
        if priorities is not None:
            priorities, bad = priorities.after_add(
                store, added, new.priority, new_starts, self._mass_of, axis_name
            )
            store = store if bad is None else store.with_fault("bad_priorities", bad)
        return tagged(State(store, starts, priorities, state.upkeep), "add")

    def sample(
        self, state: State, key: Array, beta: Any, options: dict[str, Any], *, request: Request
    ) -> tuple[Batch, Array]:
        """Also returns whether anything was drawn."""
        view, store = request.view, state.store
        rule = view.starts
        pool = Pool(store, rule, state.starts if is_listed(rule) else None, request.skip_oldest)
        index, probability, weigh = draw_rows(
            self.sampler, state.priorities, pool, key, beta, request
        )
        drawn = probability > 0
        steps = locate(store, index, drawn)
        data, valid = view.read(steps, **options)
        # A row that was not drawn gets an index that is long stale, so sending it back is safe.
        stale = (store.cursor_of(index.env).head - 2**30 - 1) & POSITION_MASK
        index = _after_reads(Index(index.env, jnp.where(drawn, index.position, stale)), steps)
        return Batch(data, index, probability, weigh(valid), valid), drawn.any()

    def read(
        self,
        state: State,
        index: Index,
        other: Index | None,
        options: dict[str, Any],
        *,
        view: View,
        local: bool = True,
    ) -> Batch:
        steps = locate(state.store, index)
        if other is not None:
            anchor = locate(state.store, other)
            same = anchor.held & (other.env == index.env) & (anchor.episode == steps.episode)
            gathered(steps).extend(gathered(anchor))
            steps = steps.where(same)
        data, valid = view.read(steps, **options)
        return unweighted(data, _after_reads(index, steps), valid)

    def read_all(
        self, state: State, env_ids: Array | None, *, time_major: bool, trajectory: bool
    ) -> Batch:
        store = state.store
        env = store.envs if env_ids is None else env_ids
        tail = store.cursor_of(env).tail
        offsets = jnp.arange(store.layout.capacity, dtype=jnp.int32)
        oldest = Index(env, tail)
        index = (
            oldest[None].shift(offsets[:, None]) if time_major else oldest[:, None].shift(offsets)
        )
        steps = locate(store, index)
        data = steps.sequence() if trajectory else steps.record()
        if isinstance(data, Trajectory):
            data = data.replace(time_major=time_major)
        return unweighted(data, _after_reads(index, steps), steps.held)

    def write(
        self, state: State, index: Index, values: dict[int, Array], mask: Any, *, local: bool = True
    ) -> State:
        leaves = state.store.layout.schema.leaves
        values = {
            i: conform.cast("write", f"fields{leaves[i].path}", value, leaves[i].dtype)
            for i, value in values.items()
        }
        return state.replace(store=overwrite(state.store, index, values, _as_mask(mask)))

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
        if state.priorities is None or priority.size == 0:
            return state
        store, some_wait = state.store, self.upkeep.starts != Starts()
        steps = locate(store, index, _as_mask(mask))
        priorities, bad = state.priorities.updated(
            store, steps, priority, some_wait, self._mass_of, axis_name
        )
        return state.replace(store=store.with_fault("bad_priorities", bad), priorities=priorities)

    def future(
        self, state: State, index: Index, key: Array, most: Any, gamma: Any, *, local: bool = True
    ) -> Index:
        steps = locate(state.store, index)
        reach = steps.remaining()
        if most is not None:
            reach = jnp.clip(jnp.broadcast_to(most, reach.shape), 0, reach)
        words = random_words(key, reach.shape)
        offset = below(words, reach + 1)
        if gamma is not None:
            # The inverse of the geometric distribution's CDF, cut off at `reach`.
            log = jnp.log(jnp.asarray(gamma).astype(jnp.float32))
            mass = jnp.expm1((reach + 1).astype(jnp.float32) * log)
            geometric = (jnp.log1p(fraction(words[0]) * mass) / log).astype(jnp.int32)
            offset = jnp.where(log < 0, jnp.clip(geometric, 0, reach), offset)
        return index.shift(offset)

    def after(self, state: State, batches: tuple[Batch, ...]) -> State:
        return waiting_for(state, jax.tree.leaves(batches))

    def newest(self, state: State) -> Index:
        return Index(state.store.envs, state.store.cursor.head).shift(-1)

    def sizes(self, state: State) -> Array:
        return state.store.cursor.size

    def can_sample(self, state: State, min_size: Any, *, axis_name: Any = None) -> Array:
        counts = Pool(state.store, self.view.starts, state.starts).counts
        if state.priorities is not None:
            counts = state.priorities.tree.env_masses(state.store.num_envs)
        held = self.sizes(state).sum().astype(jnp.int32), (counts > 0).sum(dtype=jnp.int32)
        size, ready = held if axis_name is None else lax.psum(held, axis_name)
        return ready > 0 if min_size is None else (size >= min_size) & (ready > 0)

    def clear(self, state: State) -> State:
        starts, priorities = (
            x if x is None else x.cleared() for x in (state.starts, state.priorities)
        )
        return state.replace(store=state.store.cleared(), starts=starts, priorities=priorities)

    def _mass_of(self, priority: Array) -> Array:
        assert isinstance(self.sampler, Prioritized)
        return prioritized.mass_of(self.sampler, priority)


def unweighted(data: Any, index: Index, valid: Array) -> Batch:
    """A `Batch` of steps that were asked for, not drawn."""
    ones = jnp.ones_like(valid, jnp.float32)
    return Batch(data, index, ones, zero_unless(valid, ones), valid)


def _after_reads(index: Index, steps: Steps) -> Index:
    return Index(index.env, ordered_after(index.position, gathered(steps)))


def _as_mask(mask: Array | None) -> Array | None:
    return mask if mask is None or mask.dtype == bool else mask != 0
