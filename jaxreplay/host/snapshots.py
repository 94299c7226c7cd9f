"""Copies of `params` for actors, so that the learner may donate or change its own."""

import copy
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.policies.generators import GENERATORS
from jaxreplay.policies.params import split_params, with_fresh_rngs
from jaxreplay.records import PyTree


def snapshot(params: PyTree, jit: bool, version: int) -> PyTree:
    """A copy on the device for a jitted policy, and otherwise one of the same types."""
    if jit:
        traced, static = split_params("Actors", params)
        return static.merge(_copy_on_device(traced))
    # A copy of a random stream would repeat its numbers after each `set_params`.
    memo: dict[int, Any] = {}
    copied = copy.deepcopy(params, memo)
    originals = memo.get(id(memo), ())
    if generators := {id(x): x for x in originals if isinstance(x, GENERATORS)}:
        copied = copy.deepcopy(params, generators)
    return with_fresh_rngs(copied, jax.random.key(version))


@jax.jit
def _copy_on_device(leaves: list[Any]) -> list[jax.Array]:
    return [jnp.copy(leaf) for leaf in leaves]
