"""Keeps the tree of masses in step with the storage."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay.backend.bits import to_bits, zero_unless
from jaxreplay.backend.gather import take_elements
from jaxreplay.backend.ordering import materialize_on_accelerator, materialize_on_cpu, ordered_after
from jaxreplay.backend.reductions import reduce_axis
from jaxreplay.backend.scatter import put_elements
from jaxreplay.samplers.tree import Tree
from jaxreplay.storage.append import AppendResult
from jaxreplay.storage.cursor import Cursor
from jaxreplay.storage.steps import Steps, slots
from jaxreplay.storage.store import Store

WAITING = np.uint32(2**31)
"""The sign bit of a leaf whose step has a priority, but cannot be drawn yet."""

_MOST_REFRESHED_SINGLY = 4
"""Beyond this many leaves of an env, a leaf of each group stands for the rest."""

MassOf = Callable[[Array], Array]


class Priorities(NamedTuple):
    """The state of `Prioritized`."""

    tree: Tree
    largest: Array
    """`[N]` float32, all equal: the largest absolute priority seen. Per env, so that it shards."""

    @property
    def leaves_per_env(self) -> int:
        return self.tree.leaves.size // len(self.largest)

    def after_add(
        self,
        store: Store,
        added: AppendResult,
        priority: Array | None,
        opened: tuple[Array, Array] | None,
        mass_of: MassOf,
        axis_name: str | None,
    ) -> tuple["Priorities", Array | None]:
        """Gives new steps their mass. `opened` is None if every step is a start.

        Also returns how many of the given priorities were not finite.
        """
        tree, valid = self.tree, added.steps.valid
        largest, bad = self.largest, None
        if priority is None:
            priority = jnp.broadcast_to(largest[0], valid.shape)
        else:
            priority, good, bad = _screen(priority, valid)
            seen = jnp.maximum(lax.cummax(zero_unless(good, priority).max(axis=1)), largest[0])
            earlier = jnp.concatenate([largest[:1], seen[:-1]])
            priority = jnp.where(good, priority, earlier[:, None])
            largest = _raised(largest, seen[-1], axis_name)

        cursor, env = Cursor(*(x[None] for x in added.cursor)), added.env[None]
        capacity = store.layout.capacity

        def number(position: Array) -> Array:
            return self._leaf(env, store.slot(cursor, position))

        # Steps that lost their frames still have their slots, whose masses must go. Rows that
        # are not written still name a leaf, whose nodes are then recomputed for nothing.
        early = store.layout.most_evicted_early(added.steps.length)
        back = jnp.arange(early, dtype=jnp.int32)[:, None]
        position = jnp.concatenate([cursor.tail - 1 - back, added.position])
        gone, new = back < added.left_early[None], valid & cursor.holds(added.position)
        wanted = jnp.concatenate([gone, new])
        leaf = materialize_on_cpu(zero_unless(wanted, number(position)))
        bits = to_bits(mass_of(priority)) | (np.uint32(0) if opened is None else WAITING)
        bits = jnp.pad(bits, ((early, 0), (0, 0)))
        leaves = put_elements(tree.leaves, self._after_earlier_calls(leaf), bits, wanted)
        touched = leaf
        if len(leaf) > _MOST_REFRESHED_SINGLY:
            newest = _covering(cursor.head - 1, min(added.steps.length, capacity), tree.leaf_fan)
            ends = jnp.concatenate([newest, _covering(cursor.tail - 1, early, tree.leaf_fan)])
            slot = store.slot(cursor, cursor.head - 1 - jnp.minimum(cursor.age(ends), capacity - 1))
            # The ring's last group may be short, so the strides may have stepped over it.
            touched = self._leaf(
                env, jnp.concatenate([slot, jnp.full_like(slot[:1], capacity - 1)])
            )
        if opened is not None:
            start = zero_unless(opened[1], number(opened[0]))
            leaves = put_elements(leaves, start, _leaf_bits(leaves, start) & ~WAITING, opened[1])
            touched = jnp.concatenate([touched, start])
        tree = tree._replace(leaves=leaves).refreshed(touched)
        return Priorities(tree, largest), bad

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
        number = self._after_earlier_calls(zero_unless(good, self._leaf(*slots(steps))))
        seen = reduce_axis(zero_unless(good, priority).ravel(), lax.max)
        number, bits, good, seen = materialize_on_accelerator(
            (materialize_on_cpu(number), to_bits(mass_of(priority)), good, seen)
        )
        if some_wait:
            bits |= _leaf_bits(self.tree.leaves, number) & WAITING
        # Of duplicates the largest wins: floats of one sign are ordered like their bits.
        leaves = put_elements(self.tree.leaves, number, bits, good, repeats_agree=False)
        tree = self.tree._replace(leaves=leaves).refreshed(number)
        largest = _raised(self.largest, seen, axis_name)
        # So that a GPU stores the count in the same launch as the largest priority.
        return Priorities(tree, largest), ordered_after(jnp.full(largest.shape, bad), [largest])

    def cleared(self) -> "Priorities":
        return self._replace(tree=jax.tree.map(jnp.zeros_like, self.tree))

    def masses(self, steps: Steps) -> Array:
        """The mass of each held step, whether or not it can be drawn yet; otherwise 0."""
        number = self._leaf(*slots(steps))
        bits = take_elements(self.tree.leaves, zero_unless(steps.held, number)) & ~WAITING
        return zero_unless(steps.held, lax.bitcast_convert_type(bits, jnp.float32))

    def _leaf(self, env: Array, slot: Array) -> Array:
        """The number of each step's leaf."""
        return env * self.leaves_per_env + slot

    def _after_earlier_calls(self, address: Array) -> Array:
        """A refresh reads each level before it writes the top, so a write waits for the top."""
        tops = [levels[-1][0] for levels in (self.tree.sums, self.tree.least) if levels]
        return ordered_after(address, tops)


def _leaf_bits(leaves: Array, number: Array) -> Array:
    """Leaves that are about to be written."""
    return materialize_on_accelerator(take_elements(leaves, number))


def _screen(priority: Array, wanted: Array) -> tuple[Array, Array, Array]:
    finite = jnp.isfinite(priority)
    size = jnp.abs(lax.stop_gradient(priority).astype(jnp.float32))
    size = jnp.minimum(size, np.finfo(np.float32).max)
    return size, wanted & finite, reduce_axis((wanted & ~finite).astype(jnp.int32).ravel(), lax.add)


def _raised(largest: Array, seen: Array, axis_name: str | None) -> Array:
    return jnp.maximum(largest, seen if axis_name is None else lax.pmax(seen, axis_name))


def _covering(last: Array, length: int, fan: int) -> Array:
    """Positions that touch every full group of leaves among the `length` steps up to `last`."""
    back = sorted({*range(0, length, fan), length - 1}) if length else []
    return last - np.array(back, np.int32)[:, None]
