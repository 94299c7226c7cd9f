"""`stats` and `priorities`: figures that can be had inside `jit`."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay.core.calls import Calls
from jaxreplay.core.sampler_hooks import held_slots
from jaxreplay.core.state import State
from jaxreplay.records import Index
from jaxreplay.samplers import Sampler
from jaxreplay.samplers.pool import Pool
from jaxreplay.storage.steps import Steps
from jaxreplay.validation.contracts import Contract


@functools.partial(jax.jit, static_argnums=0)
def stats_of(calls: Calls, state: State) -> dict[str, Array]:
    """Returns scalars from the envs' counters. The cost does not depend on the capacity."""
    calls.require_own("stats", state)
    store, cursor = state.store, state.store.cursor
    size = cursor.size.sum(dtype=jnp.int32)
    return {
        "size": size,
        "fill": size.astype(jnp.float32) / float(store.num_envs * store.layout.capacity),
        "min_env_size": cursor.size.min(),
        "cuts": _saturating_sum(cursor.cuts),
        "left_early": _saturating_sum(cursor.left_early),
        "faults": _saturating_sum(jnp.stack(list(store.fault_counts.values()))),
        **calls.operations.sampler.state_stats(state.sampler_state),
    }


def read_priorities(sampler: Sampler, pool: Pool, index: Index, steps: Steps) -> Array:
    """The `Reader` of `Buffer.priorities`."""
    if (priorities := sampler.read_priorities(pool, held_slots(pool, steps))) is None:
        raise ValueError(
            f"priorities: {sampler} keeps no priorities. Use rp.Prioritized with an alpha above 0."
        )
    Contract("priorities", sampler, "read_priorities").check_rows(
        index.shape, priorities=priorities
    )
    return priorities.astype(jnp.float32)


def _saturating_sum(counters: Array) -> Array:
    """Their sum, which stops at the largest int32 as each of them does."""
    exact = counters.sum(dtype=jnp.int32)
    fits = (counters.astype(jnp.float32).sum() < 3e9) & (exact >= 0)
    return jnp.where(fits, exact, jnp.iinfo(jnp.int32).max)
