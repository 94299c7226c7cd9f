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
    # A copy of a random stream would repeat its numbers after each `set_params`.
    memo: dict[int, Any] = {}
    copied = copy.deepcopy(params, memo)
    originals = memo.get(id(memo), ())
    if generators := {id(x): x for x in originals if isinstance(x, _GENERATORS)}:
        copied = copy.deepcopy(params, generators)
    return with_fresh_rngs(copied, jax.random.key(number))


@jax.jit
def _copy_on_device(leaves: list[Any]) -> list[jax.Array]:
    return [jnp.copy(leaf) for leaf in leaves]
