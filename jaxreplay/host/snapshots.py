"""Copies of `params` for actors, so that the learner may donate or change its own."""

import copy
import random
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.policies.params import split_params, with_fresh_rngs
from jaxreplay.records import PyTree

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


def device_copy(params: PyTree) -> PyTree:
    """A copy for a collector with `jit=True`."""
    traced, static = split_params("Actors", params)
    return static.merge(_copy_on_device(traced))


def deep_copy(params: PyTree, number: int) -> PyTree:
    """A copy of the same types. Those with different `number`s draw different random numbers."""
    leaves, treedef = jax.tree.flatten(params)  # An NNX module's own deep copy is slow.
    arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
    ready: dict[int, Any] = {}
    if len({leaf.sharding for leaf in arrays}) == 1:  # One dispatch copies them all.
        ready = dict(zip(map(id, arrays), _copy_on_device(arrays), strict=True))
    memo = dict(ready)
    copied = copy.deepcopy(leaves, memo)
    # A copy of a random stream would repeat its numbers after each `set_params`.
    if generators := {id(x): x for x in memo.get(id(memo), ()) if isinstance(x, _GENERATORS)}:
        copied = copy.deepcopy(leaves, ready | generators)
    return with_fresh_rngs(jax.tree.unflatten(treedef, copied), jax.random.key(number))


@jax.jit
def _copy_on_device(leaves: list[Any]) -> list[jax.Array]:
    return [jnp.copy(leaf) for leaf in leaves]
