"""Putting the start of a new episode in the place of each one that ended."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay.backend.bits import expand
from jaxreplay.backend.random import folded_in
from jaxreplay.records import PyTree

ENV_AXIS = "jaxreplay_envs"
"""The name of the axis over which a rollout maps `reset`. An adapter can ask for its index."""


@dataclasses.dataclass(frozen=True)
class ResetKeeping:
    """A `reset_from` whose costly part is a plain `reset`, so that a pool can serve it.

    `keep(old, state, obs)` gives a reset's `(state, obs)`, with what lasts from the state `old`.
    """

    reset: Callable[[Array], tuple[PyTree, PyTree]]
    keep: Callable[[PyTree, PyTree, PyTree], tuple[PyTree, PyTree]]

    def __call__(self, state: PyTree, key: Array) -> tuple[PyTree, PyTree]:
        return self.keep(state, *self.reset(key))


def where_ended(ended: Array, fresh: PyTree, current: PyTree) -> PyTree:
    """`fresh` for the envs of the mask `ended`, and `current` for the others."""

    def choose(new: Array, old: Array) -> Array:
        if old.shape[:1] != ended.shape:  # Scratch space that all envs share, as MuJoCo Warp has.
            return old
        return jnp.where(expand(ended, old), new, old)

    return jax.tree.map(choose, fresh, current)


def from_pool(pool: PyTree, size: int, turn: Array, ended: Array) -> tuple[PyTree, Array]:
    """Deals the rows of `pool` in order, from `turn`, to the envs that ended. Gives the next turn.

    So no row serves twice until all have served once.
    """
    taken = jnp.cumsum(ended, dtype=jnp.int32)
    rows = (turn + taken - 1) % size
    dealt = jax.tree.map(lambda x: x[rows] if x.ndim and len(x) else x, pool)
    return dealt, (turn + taken[-1]) % size


def with_own_keys(dealt: PyTree, keys: Array, like: PyTree) -> PyTree:
    """Mixes each env's key into the keys in its start, so that two copies draw different noise.

    The keys of `dealt` are typed, which is how they are found. They become raw where `like`'s are.
    """
    words = jax.random.key_data(keys)[:, 0]

    def renewed(leaf: Array, old: Array) -> Array:
        if not is_typed_key(leaf):
            return leaf
        data = jax.random.key_data(leaf)
        numbers = jnp.broadcast_to(expand(words, leaf), leaf.shape)
        own = folded_in(data, numbers, jax.random.key_impl(leaf))
        return own if is_typed_key(old) else jax.random.key_data(own)

    return jax.tree.map(renewed, dealt, like)


def is_typed_key(x: Any) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
