"""The scalars that can be had without looking at any step."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay.state import State


@jax.jit
def stats_of(state: State) -> dict[str, Array]:
    """Scalars from the envs' counters. The cost does not depend on the capacity."""
    store, cursor = state.store, state.store.cursor
    size = cursor.size.sum(dtype=jnp.int32)
    stats = {
        "size": size,
        "fill": size.astype(jnp.float32) / float(store.num_envs * store.layout.capacity),
        "min_env_size": cursor.size.min(),
        "cuts": _total(cursor.cuts),
        "left_early": _total(cursor.left_early),
        "faults": _total(jnp.stack(list(store.faults.values()))),
    }
    if state.priorities is not None:
        stats["largest_priority"] = state.priorities.largest.max()
        stats["total_mass"] = state.priorities.tree.top.sum()
    return stats


def _total(counters: Array) -> Array:
    """Their sum, which stops at the largest int32 as each of them does."""
    exact = counters.sum(dtype=jnp.int32)
    fits = (counters.astype(jnp.float32).sum() < 3e9) & (exact >= 0)
    return jnp.where(fits, exact, jnp.iinfo(jnp.int32).max)
