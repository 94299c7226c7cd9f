"""The batched states of `vmap` and `pmap`, which are saved and loaded one state at a time."""

import operator
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxreplay.core.state import State

Batch = dict[str, Any]
"""The manifest's `batch`: the leading axes' `shape`, and whether the first was `across_devices`."""


def describe(state: State) -> Batch | None:
    """Returns None for a single state."""
    cursors = state.store.cursors
    if cursors.ndim == 2:
        return None
    if not getattr(cursors, "is_fully_addressable", True):
        raise ValueError(
            "save: this batch of states spans processes. Let each process save its own states, "
            "as pmap gives them, to a path of its own."
        )
    if not cursors.size:
        raise ValueError(f"save: this batch, of shape {cursors.shape[:-2]}, has no states.")
    spread = isinstance(cursors, jax.Array) and not cursors.is_fully_replicated
    return {"shape": list(cursors.shape[:-2]), "across_devices": spread}


def one_shape(state: State) -> State:
    """The shapes and dtypes of one state of a batch."""
    axes = state.store.cursors.ndim - 2
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[axes:], x.dtype), state)


def each_state(states: State) -> Iterator[State]:
    """Yields a copy of each state of a batch that lies on one device."""
    for place in np.ndindex(states.store.cursors.shape[:-2]):
        yield jax.tree.map(operator.itemgetter(place), states)


def stacked(batch: Batch, states: Iterable[State]) -> State:
    """Undoes `each_state`. The result is placed as `pmap` takes it, if it was and can be."""
    shape = tuple(batch["shape"])
    arrays: list[np.ndarray] = []
    for place, state in zip(np.ndindex(shape), states, strict=True):
        leaves, structure = jax.tree.flatten(state)
        arrays = arrays or [np.empty(shape + x.shape, x.dtype) for x in leaves]
        for array, x in zip(arrays, leaves, strict=True):
            array[place] = x
    sharding, devices = None, jax.local_devices()[: shape[0]]
    if batch["across_devices"] and len(devices) == shape[0]:
        sharding = NamedSharding(Mesh(devices, ("states",)), P("states"))
    return jax.tree.unflatten(structure, [jax.device_put(arrays.pop(0), sharding) for _ in leaves])
