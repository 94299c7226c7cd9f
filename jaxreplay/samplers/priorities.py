"""Keeps the tree of masses in step with the storage."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay.samplers.tree import FAN, Tree
from jaxreplay.storage.append import Added
from jaxreplay.storage.arrays import count, from_bits, keep, put, take, to_bits
from jaxreplay.storage.cursor import Cursor
from jaxreplay.storage.steps import Steps, slots
from jaxreplay.storage.store import Store
from jaxreplay.storage.tuning import after, once

WAITING = np.uint32(2**31)
"""The sign bit of a leaf whose step has a priority, but cannot be drawn yet."""

MassOf = Callable[[Array], Array]


class Priorities(NamedTuple):
    """The state of `Prioritized`."""

    tree: Tree
    largest: Array
    """`[N]` float32, all equal: the largest absolute priority seen. Per env, so that it shards."""

    def after_add(
        self,
        store: Store,
        added: Added,
        priority: Array | None,
        opened: tuple[Array, Array] | None,
        mass_of: MassOf,
        axis_name: str | None,
    ) -> tuple["Priorities", Array | None]:
        """Gives new steps their mass. `opened` is None if every step is a start.

        Also returns how many of the given priorities were not finite.
        """
        tree, envs, valid = self.tree, store.num_envs, added.block.valid
        largest, bad = self.largest, None
        if priority is None:
            priority = jnp.broadcast_to(largest[0], valid.shape)
        else:
            priority, good, bad = _screen(priority, valid)
            seen = jnp.maximum(lax.cummax(keep(good, priority).max(axis=1)), largest[0])
            earlier = jnp.concatenate([largest[:1], seen[:-1]])
            priority = jnp.where(good, priority, earlier[:, None])
            largest = _raised(largest, seen[-1], axis_name)

        cursor, env = Cursor(*(x[None] for x in added.cursor)), added.env[None]
        capacity = store.layout.capacity

        def address(position: Array, mask: Array) -> Array:
            return tree.address(envs, env, store.slot(cursor, position), mask)

        # Steps that lost their frames still have their slots, whose masses must go.
        early = store.layout.most_evicted_early(added.block.length)
        back = jnp.arange(early, dtype=jnp.int32)[:, None]
        gone = address(cursor.tail - 1 - back, back < added.left_early[None])
        new = address(added.position, valid & cursor.holds(added.position))
        bits = to_bits(mass_of(priority)) | (np.uint32(0) if opened is None else WAITING)
        leaves = put(tree.leaves, jnp.concatenate([gone, new]), jnp.pad(bits, ((early, 0), (0, 0))))
        touched = _covering(cursor.head - 1, min(added.block.length, capacity))
        touched += _covering(cursor.tail - 1, early)
        if opened is not None:
            flips = jnp.full(opened[0].shape, WAITING)
            leaves = put(leaves, address(*opened), flips, combine=lax.scatter_add)
            touched.append(opened[0])
        age = jnp.minimum(cursor.age(jnp.concatenate(touched)), capacity - 1)
        slot = store.slot(cursor, cursor.head - 1 - age)
        if capacity % FAN and max(early, added.block.length) > 2:
            # The ring's last group is short, so the strides may have stepped over it.
            slot = jnp.concatenate([slot, jnp.full_like(slot[:1], capacity - 1)])
        tree = tree._replace(leaves=leaves).refreshed(envs, jnp.broadcast_to(env, slot.shape), slot)
        return _settled(tree, largest, store.zero), bad

    def updated(
        self,
        store: Store,
        steps: Steps,
        priority: Array,
        some_wait: bool,
        mass_of: MassOf,
        axis_name: str | None,
    ) -> tuple["Priorities", Array]:
        """Sets the priorities of the held `steps`. Also returns how many were not finite."""
        priority, good, bad = _screen(priority, steps.held)
        (env, slot), num_envs = slots(steps), store.num_envs
        slot = after(slot, [self.largest[0]], store.zero)
        address = once(self.tree.address(num_envs, env, slot, good))
        leaves, bits = self.tree.leaves, to_bits(mass_of(priority))
        sign = jnp.zeros_like(bits)
        if some_wait:
            sign = take(leaves, keep(good, address)) & WAITING
        # Of duplicates the largest wins: floats of one sign are ordered like their bits.
        leaves = put(leaves, address, sign, unique=False)
        leaves = put(leaves, address, bits | sign, combine=lax.scatter_max, unique=False)
        tree = self.tree._replace(leaves=leaves).refreshed(num_envs, env, keep(good, slot))
        seen = keep(good, priority).max(initial=0)
        return _settled(tree, _raised(self.largest, seen, axis_name), store.zero), bad

    def cleared(self) -> "Priorities":
        return self._replace(tree=jax.tree.map(jnp.zeros_like, self.tree))

    def masses(self, steps: Steps) -> Array:
        """The mass of each held step, whether or not it can be drawn yet; otherwise 0."""
        address = self.tree.address(len(self.largest), *slots(steps), steps.held)
        bits = take(self.tree.leaves, keep(steps.held, address)) & ~WAITING
        return keep(steps.held, lax.bitcast_convert_type(bits, jnp.float32))


def _settled(tree: Tree, largest: Array, zero: Array) -> Priorities:
    """Every write to the tree uses `largest`, so make that wait for the reads of a refresh."""
    tops = [levels[-1][0] for levels in (tree.sums, tree.least) if levels]
    bits = after(from_bits(to_bits(largest), jnp.int32), tops, zero)
    return Priorities(tree, from_bits(to_bits(bits), jnp.float32))


def _screen(priority: Array, wanted: Array) -> tuple[Array, Array, Array]:
    finite = jnp.isfinite(priority)
    size = jnp.abs(lax.stop_gradient(priority).astype(jnp.float32))
    size = jnp.minimum(size, np.finfo(np.float32).max)
    return size, wanted & finite, count(wanted & ~finite)


def _raised(largest: Array, seen: Array, axis_name: str | None) -> Array:
    return jnp.maximum(largest, seen if axis_name is None else lax.pmax(seen, axis_name))


def _covering(last: Array, length: int) -> list[Array]:
    """Positions that touch every full group of leaves among the `length` steps up to `last`."""
    back = sorted({*range(0, length, FAN), length - 1}) if length else []
    return [last - np.array(back, np.int32)[:, None]]
