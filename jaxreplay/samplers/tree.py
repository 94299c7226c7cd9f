"""A wide, shallow sum tree per env. Sums are recomputed from their children, so never drift."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay.storage.arrays import NOWHERE, put, take
from jaxreplay.storage.chance import fraction, random_bits
from jaxreplay.storage.store import Zeros
from jaxreplay.storage.tuning import fetch, once

FAN = 16
"""Children per node: 64 bytes, which is one cache line."""
_TOP = 4 * FAN
"""An env's levels stop at this many nodes. What lies above is summed when it is needed."""


class Tree(NamedTuple):
    """Each array is flat: env after env, each padded to a multiple of `FAN`."""

    leaves: Array
    """float32 masses as uint32. A set sign bit means that the step cannot be drawn yet."""
    sums: tuple[Array, ...]
    """The levels above, lowest first."""
    least: tuple[Array, ...] | None
    """Like `sums`, if kept: the smallest positive mass below each node, or 0."""

    @classmethod
    def empty(cls, capacity: int, num_envs: int, least: bool, zeros: Zeros) -> "Tree":
        widths = [_padded(capacity)]
        while widths[-1] > _TOP:
            widths.append(_padded(widths[-1] // FAN))

        def levels() -> tuple[Array, ...]:
            return tuple(zeros((num_envs * width,), jnp.float32) for width in widths[1:])

        leaves = zeros((num_envs * widths[0],), jnp.uint32)
        return cls(leaves, levels(), levels() if least else None)

    def address(self, num_envs: int, env: Array, slot: Array, mask: Array) -> Array:
        """Where in `leaves` these steps are."""
        return jnp.where(mask, env * (len(self.leaves) // num_envs) + slot, NOWHERE)

    def refreshed(self, num_envs: int, env: Array, slot: Array) -> "Tree":
        """Recomputes the nodes above these leaves, which may be any that exist."""

        def climb(levels: tuple[Array, ...], join: _Join) -> tuple[Array, ...]:
            below, node, done = self.leaves, once(slot), []
            for level in levels:
                node = node >> _BITS
                value = _reduce(_children(below, num_envs, env, node), join)
                below = put(level, env * (len(level) // num_envs) + node, value, unique=False)
                done.append(below)
            return tuple(done)

        least = None if self.least is None else climb(self.least, _smaller)
        return Tree(self.leaves, climb(self.sums, lax.add), least)

    def tops(self, num_envs: int) -> Array:
        """`[N, groups]`: the sums of each env's highest stored level."""
        return _reduce(_masses((self.leaves, *self.sums)[-1]).reshape(num_envs, -1, FAN), lax.add)

    def smallest(self, num_envs: int) -> Array:
        """`[N]`: each env's smallest positive mass, or infinity."""
        assert self.least is not None
        top = _masses((self.leaves, *self.least)[-1]).reshape(num_envs, -1)
        return jnp.where(top > 0, top, jnp.inf).min(axis=1)

    def draw(
        self, num_envs: int, key: Array, batch_size: int, env: Array | None = None
    ) -> tuple[Array, Array, Array, Array]:
        """Draws leaves in proportion to their mass: from all envs, or from each row's `env`.

        Returns their env, slot and mass, and the total mass that they were drawn from. Each level
        takes fresh random bits, since one float32 cannot tell all the leaves of a large tree apart.
        """
        tops = self.tops(num_envs)
        stored = (self.leaves, *self.sums)
        upper: list[Array] = []
        if env is None:
            level = tops.ravel()
            while not upper or len(level) > 1:
                upper.append(jnp.pad(level, (0, -len(level) % FAN)))
                level = upper[-1].reshape(-1, FAN).sum(axis=-1)
            total = level[0]
        chances = iter(fraction(random_bits(key, len(stored) + (len(upper) or 1), (batch_size,))))
        if env is None:
            node = jnp.zeros(batch_size, jnp.int32)
            for level in reversed(upper):
                node = once(node * FAN + _choose(take(level, node * FAN, FAN), next(chances)))
            env, node = (
                lax.div(node, np.int32(tops.shape[1])),
                lax.rem(node, np.int32(tops.shape[1])),
            )
        else:
            groups = take(tops, env)
            node, total = _choose(groups, next(chances)), groups.sum(axis=1)
        for level in reversed(stored):
            groups = level.reshape(-1, FAN)
            children = _masses(fetch(groups, env * (len(groups) // num_envs) + node))
            node = once(node * FAN + _choose(children, next(chances)))
        mass = _masses(take(self.leaves, env * (len(self.leaves) // num_envs) + node))
        return env, node, mass, total


_BITS = FAN.bit_length() - 1
_Join = Callable[[Array, Array], Array]


def _padded(nodes: int) -> int:
    return nodes + -nodes % FAN


def _masses(nodes: Array) -> Array:
    if nodes.dtype == jnp.uint32:
        return jnp.maximum(lax.bitcast_convert_type(nodes, jnp.float32), 0)
    return nodes


def _children(level: Array, num_envs: int, env: Array, node: Array) -> Array:
    return _masses(take(level, env * (len(level) // num_envs) + node * FAN, FAN))


def _smaller(a: Array, b: Array) -> Array:
    return jnp.where((a > 0) & ((a < b) | (b == 0)), a, b)


def _reduce(children: Array, join: _Join) -> Array:
    """By halves: a fixed order gives the same bits however the leaves came to be written."""
    while children.shape[-1] > 1:
        half = children.shape[-1] // 2
        children = join(children[..., :half], children[..., half:])
    return children[..., 0]


def _choose(children: Array, chance: Array) -> Array:
    """The child of each row, `[B, k]`, that `chance` falls on. It has mass, or else is child 0."""
    running = [lax.index_in_dim(children, 0, 1, keepdims=False)]
    for k in range(1, children.shape[1]):
        running.append(running[-1] + lax.index_in_dim(children, k, 1, keepdims=False))
    # A chance below 1 keeps the target below the total, also after rounding.
    target = jnp.where(running[-1] > 0, chance * running[-1], -1)
    choice = jnp.zeros(chance.shape, jnp.int32)
    for partial in running[:-1]:
        choice += (partial <= target).astype(jnp.int32)
    return choice
