"""Putting the start of a new episode in the place of each one that ended."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay.records import PyTree


def where_ended(ended: Array, fresh: PyTree, current: PyTree) -> PyTree:
    """`fresh` for the envs of the mask `ended`, and `current` for the others."""

    def one_env(ended: Array, fresh: PyTree, current: PyTree) -> PyTree:
        return jax.tree.map(lambda new, old: jnp.where(ended, new, old), fresh, current)

    return jax.vmap(one_env)(ended, fresh, current)


def from_pool(pool: PyTree, size: int, turn: Array, ended: Array) -> tuple[PyTree, Array]:
    """Deals the rows of `pool` in order, from `turn`, to the envs that ended. Gives the next turn.

    So no row serves twice until all have served once.
    """
    taken = jnp.cumsum(ended, dtype=jnp.int32)
    rows = (turn + taken - 1) % size
    return jax.tree.map(lambda x: x[rows], pool), (turn + taken[-1]) % size
