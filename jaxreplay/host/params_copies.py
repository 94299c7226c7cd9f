"""Copies the policy's parameters for actors, so that the learner may change or donate its own."""

from __future__ import annotations

import copy
import functools
import gc
import random
import types
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.host.ray_messages import SharedParams
from jaxreplay.policies.params import split_params, with_fresh_rngs
from jaxreplay.records import PyTree

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_NOT_SEARCHED = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, jax.Array)
"""`copy.deepcopy` copies nothing that these refer to."""


class ParamsCopies:
    """Makes the copies of one version. Those that actors can share are made once."""

    def __init__(self, params: PyTree):
        self._params = params

    @functools.cached_property
    def on_device(self) -> PyTree:
        """The copy for collectors with `jit=True`."""
        traced, static = split_params("Actors", self._params)
        return static.merge(_copy_on_device(traced))

    @functools.cached_property
    def for_workers(self) -> SharedParams:
        """The copy for Ray's workers."""
        return SharedParams(_deep_copy(self._params))

    def private(self, seed: int) -> PyTree:
        """Returns a copy for a policy that may change it. `seed` is mixed into its NNX streams."""
        return with_fresh_rngs(_deep_copy(self._params), jax.random.key(seed))


def reseed_generators(params: PyTree, seeds: np.random.Generator) -> None:
    """Seeds the random generators in `params`, where they cannot be shared with the learner."""
    for generator in _find_generators(jax.tree.leaves(params)):
        seed = int(seeds.integers(2**32))
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        else:
            generator.seed(seed)


def _deep_copy(params: PyTree) -> PyTree:
    leaves, treedef = jax.tree.flatten(params)  # An NNX module's own deep copy is slow.
    arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
    # Generators are shared: a copy would repeat its numbers after each `set_params`.
    memo = {id(generator): generator for generator in _find_generators(leaves)}
    # A copy of a function such as `jax.nn.relu` would make `jit` compile the policy again.
    memo |= {id(leaf): leaf for leaf in leaves if _is_jax_function(leaf)}
    if len({leaf.sharding for leaf in arrays}) == 1:  # One dispatch copies them all.
        memo.update(zip(map(id, arrays), _copy_on_device(arrays), strict=True))
    return jax.tree.unflatten(treedef, copy.deepcopy(leaves, memo))


def _is_jax_function(leaf: Any) -> bool:
    return callable(leaf) and type(leaf).__module__.partition(".")[0] in ("jax", "jaxlib")


def _find_generators(leaves: list[Any]) -> Iterator[Any]:
    """Yields the NumPy and Python random generators among `leaves`, or inside them."""
    pending, seen = list(leaves), set()
    while pending:
        item = pending.pop()
        if id(item) in seen or isinstance(item, _NOT_SEARCHED):
            continue
        seen.add(id(item))
        if isinstance(item, _GENERATORS):
            yield item
        elif isinstance(item, np.ndarray) and item.dtype == object:
            pending.extend(item.flat)
        else:
            pending.extend(gc.get_referents(item))


@jax.jit
def _copy_on_device(leaves: list[Any]) -> list[jax.Array]:
    return [jnp.copy(leaf) for leaf in leaves]
