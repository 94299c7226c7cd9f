"""Works out a few numbers for each env, on the devices that hold its steps."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxreplay.backend.bits import expand
from jaxreplay.backend.memory import to_host
from jaxreplay.backend.versions import no_mesh
from jaxreplay.core.state import State
from jaxreplay.records import POSITION_MASK, Index, PyTree
from jaxreplay.storage.steps import Steps, locate
from jaxreplay.storage.store import Store

_VALUES_AT_ONCE = 2**20
"""Bounds the device memory that a scan needs, unless one step of each env has more."""


def per_env(function: Callable[..., PyTree], state: State, *static: Any) -> PyTree:
    """Returns `function(store, budget, *static)`, arrays of `[N]`, as NumPy arrays.

    It serves a batch of states too, whose axes then lead. `budget` is how many values `function`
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
        budget = _VALUES_AT_ONCE // (math.prod(batch) * envs)
        mapped: Any = lambda store: function(store, budget, *static)  # noqa: E731
        for _ in batch:
            mapped = jax.vmap(mapped)
        return mapped(store)

    if split is None:
        return local(store)
    # Going by the state, not the buffer, also serves the states of a user's own `shard_map`.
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
    """The steps at `age`, `[N, ...]`. Those that are too old are not held."""
    env, head = (expand(x, age) for x in (store.envs, store.cursor.head))
    return locate(store, Index(jnp.broadcast_to(env, age.shape), (head - 1 - age) & POSITION_MASK))
