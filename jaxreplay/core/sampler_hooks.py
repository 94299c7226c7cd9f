"""Tells a sampler with state what happened to the steps, and keeps the state that it returns."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay.backend.ordering import ordered_after
from jaxreplay.backend.reductions import reduce_axis
from jaxreplay.backend.tracing import vary_like, varying_zero
from jaxreplay.core.state import State, masses_of, written_after
from jaxreplay.records import POSITION_MASK, PyTree
from jaxreplay.samplers.base import AddedSteps, Pool, Sampler, Slots
from jaxreplay.samplers.sum_tree import Masses
from jaxreplay.samplers.uniform import has_equal_masses
from jaxreplay.storage.append import AppendResult, CheckedSteps
from jaxreplay.storage.starts import find_new_starts
from jaxreplay.storage.steps import Steps, is_last_for_its_step, slots
from jaxreplay.validation.arguments import Contract


def initial_state(sampler: Sampler, num_envs: int, capacity: int) -> PyTree:
    """Calls `init_state`, and checks that the envs lead each array, so that it can be sharded."""
    several = max(num_envs, 2)
    one, many = (sampler.init_state(envs, capacity) for envs in (1, several))
    Contract("init", sampler, "init_state").check_envs_lead(one, many, several)
    if has_equal_masses(sampler) and not isinstance(one, Masses):
        raise ValueError(
            f"init: {sampler} has maskable=True, but its init_state replaces the state that says "
            "which steps are hidden. Leave out one of the two."
        )
    return one if num_envs == 1 else many


def after_add(
    sampler: Sampler, pool: Pool, state: State, new: CheckedSteps, appended: AppendResult
) -> State:
    """Calls `on_add`, for a state whose store has the new steps."""
    store, cursor, skip = state.store, appended.cursor.with_time_axis(), state.settings.skip_oldest
    valid, length = appended.steps.valid, appended.steps.length

    def at(position: Array, mask: Array) -> Slots:
        if new.env is not None:  # A column with no step may name the env of another.
            mask &= (appended.steps.total > 0)[None]
        return _masked(pool, appended.env[None], store.slot(cursor, position), mask)

    def before_rank(rank: Array | int, count: int) -> tuple[Array, Array]:
        """The positions before each env's `rank`-th step, newest first, and how far before."""
        back = jnp.arange(count, dtype=jnp.int32)[:, None]
        return (cursor.tail + rank - 1 - back) & POSITION_MASK, back

    early = store.layout.most_evicted_early(length)
    position, back = before_rank(0, early)
    left = at(position, back < appended.evicted_early[None])
    opened = closed = None
    if not pool.allows_all:
        position, mask = find_new_starts(state.settings.starts, appended)
        opened = at(position, mask & (cursor.rank(position) >= skip) if skip else mask)
    if skip:
        position, _ = before_rank(jnp.minimum(cursor.size, skip), min(skip, length + early))
        closed = at(position, cursor.holds(position))
    priority, bad = _priority_of_new_steps(new.priority, valid)
    added = AddedSteps(
        steps=at(appended.position, valid & cursor.holds(appended.position)),
        record=store.layout.schema.structure.unflatten(new.leaves),
        priority=priority,
        newest=store.slot(appended.cursor, appended.cursor.head - 1),
        left=left,
        opened=opened,
        closed=closed,
    )
    state = _keep(state, _on_add(sampler, pool, added), bad)
    return state if new.drawable is None else with_drawable(state, added.steps, new.drawable)


def after_entry(
    sampler: Sampler,
    pool: Pool,
    state: State,
    slot: Array,
    entered: Array,
    record: PyTree,
    priority: Array | None,
) -> State:
    """Calls `on_add` for an archive's `[M]` records. Their slots are not consecutive, so they come
    as one step each of `M` columns."""
    steps = _masked(pool, jnp.int32(0), slot[None], entered[None])
    record, priority = jax.tree.map(lambda x: x[None], (record, priority))
    priority, bad = _priority_of_new_steps(priority, steps.mask)
    added = AddedSteps(
        steps=steps,
        record=record,
        priority=priority,
        newest=jnp.where(entered, slot, 0),
        left=Slots(steps.env[:0], steps.slot[:0], steps.mask[:0]),
        opened=None,
        closed=None,
    )
    return _keep(state, _on_add(sampler, pool, added), bad)


def after_update(
    sampler: Sampler, pool: Pool, state: State, steps: Steps, priority: Array
) -> State:
    """Calls `on_update` for the steps that are stored and whose priority is finite."""
    priority, good, bad = _absolute_and_finite(priority, steps.held)
    result = sampler.on_update(pool, _masked(pool, *slots(steps), good), priority)
    Contract("update_priorities", sampler, "on_update").check_like(result, pool.state)
    return _keep(state, result, bad)


def before_write(
    sampler: Sampler, pool: Pool, state: State, steps: Steps, values: dict[int, Array]
) -> State:
    """Calls `on_write`, for a state whose store does not have the new `values` yet."""
    leaves, structure = jax.tree.flatten(steps.record())
    record = jax.tree.unflatten(structure, [values.get(i, x) for i, x in enumerate(leaves)])
    result = sampler.on_write(pool, last_slots(pool, steps), record)
    Contract("write", sampler, "on_write").check_like(result, pool.state)
    return written_after(state.replace(sampler_state=result), jax.tree.leaves(result))


def require_can_hide(where: str, sampler: Sampler, state: State) -> None:
    if masses_of(state) is None:
        raise ValueError(
            f"{where}: {sampler} cannot hide steps. Make the buffer with "
            "sampler=rp.Uniform(maskable=True) or rp.Prioritized()."
        )


def with_drawable(state: State, steps: Slots, drawable: Array) -> State:
    """Shows or hides distinct steps."""
    masses = state.sampler_state.with_drawable(steps.env, steps.slot, steps.mask, drawable)
    return state.replace(sampler_state=masses)


def after_clear(sampler: Sampler, pool: Pool, state: State) -> State:
    """Calls `on_clear`, for a state whose store is empty."""
    result = Contract("clear", sampler, "on_clear").check_like(sampler.on_clear(pool), pool.state)
    return state.replace(sampler_state=vary_like(varying_zero(state), result))


def held_slots(pool: Pool, steps: Steps) -> Slots:
    """Names the stored ones of `steps` to a sampler."""
    return _masked(pool, *slots(steps), steps.held)


def last_slots(pool: Pool, steps: Steps) -> Slots:
    """Like `held_slots`, but of the rows that name one step only the last counts."""
    (env, slot), held = slots(steps), steps.held
    last = is_last_for_its_step(jnp.where(held, env, -1).ravel(), slot.ravel())
    return _masked(pool, env, slot, held & last.reshape(held.shape))


def _masked(pool: Pool, env: Array, slot: Array, mask: Array) -> Slots:
    return Slots(jnp.broadcast_to(env, mask.shape), jnp.where(mask, slot, pool.capacity), mask)


def _on_add(sampler: Sampler, pool: Pool, added: AddedSteps) -> PyTree:
    return Contract("add", sampler, "on_add").check_like(sampler.on_add(pool, added), pool.state)


def _priority_of_new_steps(given: Array | None, wanted: Array) -> tuple[Array | None, Array | None]:
    """Returns `AddedSteps.priority`, and how many wanted ones are not finite."""
    if given is None:
        return None, None
    priority, good, bad = _absolute_and_finite(given, wanted)
    return jnp.where(good, priority, -1), bad


def _absolute_and_finite(priority: Array, wanted: Array) -> tuple[Array, Array, Array]:
    """Returns the absolute priorities, which wanted ones are finite, and how many are not."""
    finite = jnp.isfinite(priority)
    size = jnp.abs(lax.stop_gradient(priority).astype(jnp.float32))
    size = jnp.where(finite, jnp.minimum(size, np.finfo(np.float32).max), 0)
    return size, wanted & finite, reduce_axis((wanted & ~finite).astype(jnp.int32).ravel(), lax.add)


def _keep(state: State, sampler_state: PyTree, bad_priorities: Array | None) -> State:
    store = state.store
    if bad_priorities is not None:
        # So that a GPU stores the count in the launch that writes the sampler's number per env.
        per_env = [x for x in jax.tree.leaves(sampler_state) if x.shape == (store.num_envs,)]
        count = ordered_after(jnp.full(store.num_envs, bad_priorities), per_env[:1])
        store = store.with_fault("bad_priorities", count)
    return state.replace(store=store, sampler_state=sampler_state)
