"""`Masses`: each step's relative chance, and whether it may be drawn, in the leaves of a sum tree.

A leaf has the bits of a float32. While its step may not be drawn it is negative, which the tree
counts as 0, and its two lowest bits say why. So a step keeps its mass while it is hidden.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay.backend.bits import from_bits, to_bits, zero_unless
from jaxreplay.backend.gather import take_elements, take_elements_once
from jaxreplay.backend.ordering import ordered_after
from jaxreplay.backend.scatter import put_elements
from jaxreplay.samplers.sum_tree import SumTree

HIDDEN = np.uint32(1)
"""The user has hidden the step."""
CLOSED = np.uint32(2)
"""Its window is not complete, or it is among the skipped oldest."""
_REASONS, _SIGN = HIDDEN | CLOSED, np.uint32(2**31)


class Masses(NamedTuple):
    """The state of the samplers that can hide steps."""

    tree: SumTree
    """A leaf per slot."""
    largest: Array
    """`[N]` float32, all equal: the largest priority seen. Per env, so that it shards."""
    hidden: Array
    """`[N]` int32: the steps that could be drawn if they were not hidden."""

    def leaf_numbers(self, env: Array, slot: Array, mask: Array | None = None) -> Array:
        """The number of each step's leaf, or 0 where not `mask`."""
        number = env * (self.tree.leaves.size // len(self.largest)) + slot
        return number if mask is None else zero_unless(mask, number)

    def after_earlier_calls(self, number: Array) -> Array:
        """Makes a write at `number` wait for earlier refreshes, which end with the top level."""
        tops = [levels[-1][0] for levels in (self.tree.sums, self.tree.least) if levels]
        return ordered_after(number, tops)

    def is_hidden(self, env: Array, slot: Array) -> Array:
        return has_reason(take_elements(self.tree.leaves, self.leaf_numbers(env, slot)), HIDDEN)

    def with_drawable(self, env: Array, slot: Array, mask: Array, drawable: Array) -> "Masses":
        """Shows or hides steps of one shape. No two where `mask` are the same."""
        number = self.after_earlier_calls(self.leaf_numbers(env, slot, mask))
        old = take_elements_once(self.tree.leaves, number)
        new = with_reason(old, HIDDEN, ~drawable)
        change = zero_unless(mask, only_hidden(new) - only_hidden(old))
        hidden = self.hidden.at[zero_unless(mask, env).ravel()].add(change.ravel())
        leaves = put_elements(self.tree.leaves, ordered_after(number, [hidden]), new, mask)
        return Masses(self.tree._replace(leaves=leaves).refreshed(number), self.largest, hidden)


def rounded_bits(mass: Array) -> Array:
    """The leaf of a step that may be drawn. Rounding to 22 digits leaves room for the reasons."""
    return (to_bits(mass) + np.uint32(2)) & ~_REASONS


def mass_of_leaf(leaf: Array) -> Array:
    return from_bits(jnp.where(leaf >= _SIGN, leaf & ~(_SIGN | _REASONS), leaf), jnp.float32)


def reasons_of(leaf: Array) -> Array:
    """Why a step may not be drawn: `HIDDEN`, `CLOSED`, both, or 0."""
    return zero_unless(leaf >= _SIGN, leaf & _REASONS)


def has_reason(leaf: Array, reason: np.uint32) -> Array:
    return reasons_of(leaf) & reason != 0


def with_reasons(leaf: Array, reasons: Array) -> Array:
    """The leaf with the same mass, and just these reasons."""
    bits = to_bits(mass_of_leaf(leaf))
    return jnp.where(reasons == 0, bits, bits & ~_REASONS | _SIGN | reasons)


def with_reason(leaf: Array, reason: np.uint32, applies: Array | bool) -> Array:
    """The leaf with one reason added or taken away."""
    return with_reasons(leaf, reasons_of(leaf) & ~reason | reason * jnp.uint32(applies))


def only_hidden(leaf: Array) -> Array:
    """1 where the leaf counts for `Masses.hidden`, and otherwise 0."""
    return (reasons_of(leaf) == HIDDEN).astype(jnp.int32)
