"""Putting the start of a new episode in the place of each one that ended."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay.backend.bits import expand
from jaxreplay.records import PyTree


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
