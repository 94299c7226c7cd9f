"""Copies of `params` for actors, so that the learner may donate or change its own."""

import copy
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.policies.generators import GENERATORS
from jaxreplay.policies.params import split_params, with_fresh_rngs
from jaxreplay.records import PyTree


def device_copy(params: PyTree) -> PyTree:
    """A copy for a jitted policy."""
    traced, static = split_params("Actors", params)
    return static.merge(_copy_on_device(traced))


def deep_copy(params: PyTree, number: int) -> PyTree:
    """A copy of the same types. Those with different `number`s draw different random numbers."""
    # A copy of a random stream would repeat its numbers after each `set_params`.
    memo: dict[int, Any] = {}
    copied = copy.deepcopy(params, memo)
    originals = memo.get(id(memo), ())
    if generators := {id(x): x for x in originals if isinstance(x, GENERATORS)}:
        copied = copy.deepcopy(params, generators)
    return with_fresh_rngs(copied, jax.random.key(number))


@jax.jit
def _copy_on_device(leaves: list[Any]) -> list[jax.Array]:
    return [jnp.copy(leaf) for leaf in leaves]
