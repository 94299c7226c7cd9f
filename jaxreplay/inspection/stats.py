"""`stats`: figures that can be had inside `jit`."""

import jax.numpy as jnp
from jax import Array

from jaxreplay.core.call import call
from jaxreplay.core.kinds import Result
from jaxreplay.core.setup import Setup
from jaxreplay.core.state import State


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
