"""A wide, shallow sum tree. Sums are recomputed from their children, so they never drift."""

import itertools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay.backend.bits import from_bits, to_bits, zero_unless
from jaxreplay.backend.indexing import (
    put_elements,
    take,
    take_elements,
    take_elements_once,
    take_groups,
)
from jaxreplay.backend.memory import vector_shape
from jaxreplay.backend.ordering import (
    materialize_on_accelerator,
    materialize_on_cpu,
    ordered_after,
    prevent_fusion_on_cpu,
)
from jaxreplay.backend.random import random_fractions
from jaxreplay.backend.reductions import (
    CPU_SEARCH_BITS,
    Join,
    count_at_most,
    reduce_axis,
    reduce_by_halves,
    running_sum,
    smaller_positive,
    with_platforms_widest_search,
)

# Each is the logarithm of the most children that a node has.
_LEAF_BITS = 4  # Sixteen leaves are one cache line.
_NODE_BITS = 5

_MOST_ON_TOP = 32
_STEPS_PER_TOP_NODE = 512
MOST_COUNTED = _MOST_ON_TOP * 2**24
"""Up to this many leaves in an env, sums of masses of 1 are exact."""


class DrawnLeaves(NamedTuple):
    """The leaves that a draw chose. Each field is `[B]`, but `total` may be a scalar."""

    env: Array
    slot: Array
    mass: Array
    total: Array
    """The mass that the leaf was sampled from."""


class SumTree(NamedTuple):
    """One tree over all envs. Each level has the envs' nodes in order, so cutting it shards it.

    A level holds the bits of float32 masses, and each of its nodes has an equal run of the level
    below as its children. The top level has 1 to 32 nodes per env. What lies above it
    would not survive a cut, so each draw sums that anew.
    """

    leaves: Array
    """A negative one counts as 0."""
    sums: tuple[Array, ...]
    """The levels above, lowest first."""
    least: tuple[Array, ...] | None
    """Like `sums`, if kept: the smallest positive mass below each node, or 0."""

    @classmethod
    def empty(cls, capacity: int, num_envs: int, least: bool) -> "SumTree":
        on_top = min(_MOST_ON_TOP, max(capacity // _STEPS_PER_TOP_NODE, 1))
        bits = (-(-capacity // on_top) - 1).bit_length()
        fans = [2**_LEAF_BITS, *_fans(bits - _LEAF_BITS)] if bits > _LEAF_BITS else _fans(bits)
        nodes = -(-capacity // 2**bits)
        shapes: list[tuple[int, ...]] = [(num_envs * nodes,)]
        for fan in reversed(fans):
            nodes *= fan
            shapes.insert(0, vector_shape(num_envs, nodes))

        def upper_levels() -> tuple[Array, ...]:
            return tuple(jnp.zeros(shape, jnp.uint32) for shape in shapes[1:])

        leaves = jnp.zeros(shapes[0], jnp.uint32)
        return cls(leaves, upper_levels(), upper_levels() if least else None)

    @property
    def leaf_masses(self) -> Array:
        """The leaves as float32, with 0 for a negative one."""
        return _masses(self.leaves)

    @property
    def top(self) -> Array:
        """The masses of the top level."""
        return from_bits(self.sums[-1], jnp.float32) if self.sums else self.leaf_masses

    @property
    def leaf_fan(self) -> int:
        """How many consecutive leaves share a parent."""
        return self.leaves.size // self.sums[0].size if self.sums else 1

    def refreshed(self, leaf: Array) -> "SumTree":
        """Recomputes the nodes above the leaves with these numbers, which may be any that exist."""

        def climb(levels: tuple[Array, ...], join: Join) -> tuple[Array, ...]:
            below, node, done = self.leaves, leaf.ravel(), []
            for level in levels:
                fan = below.size // level.size
                node = node >> (fan.bit_length() - 1)
                joined = reduce_by_halves(_masses(take_groups(below, node, fan)), join)
                below = put_elements(level, node, to_bits(joined))
                done.append(below)
            return tuple(done)

        least = None if self.least is None else climb(self.least, smaller_positive)
        return SumTree(self.leaves, climb(self.sums, lax.add), least)

    def rebuilt(self) -> "SumTree":
        """Recomputes every node, to the same bits as `refreshed`."""

        def climb(levels: tuple[Array, ...], join: Join) -> tuple[Array, ...]:
            done = [self.leaves]
            for level in levels:
                joined = reduce_by_halves(_masses(done[-1]).reshape(level.size, -1), join)
                done.append(to_bits(joined).reshape(level.shape))
            return tuple(done[1:])

        least = None if self.least is None else climb(self.least, smaller_positive)
        return SumTree(self.leaves, climb(self.sums, lax.add), least)

    def env_masses(self, num_envs: int) -> Array:
        """`[N]`: each env's total."""
        return self.top.reshape(num_envs, -1).sum(axis=1)

    def smallest(self, num_envs: int) -> Array:
        """`[N]`: each env's smallest positive mass, or infinity."""
        assert self.least is not None
        top = _masses((self.leaves, *self.least)[-1]).reshape(num_envs, -1)
        return jnp.where(top > 0, top, jnp.inf).min(axis=1)

    def draw(self, key: Array, batch_size: int, num_envs: int) -> DrawnLeaves:
        """Samples leaves in proportion to their mass.

        Each level takes fresh random bits, since one float32 cannot tell all the leaves of a
        large tree apart.
        """
        levels, top = self._levels_down(), self.top
        above = 1 + len(_fans_above(len(top), CPU_SEARCH_BITS))
        chances = random_fractions(key, above + len(levels), batch_size)
        node, total = with_platforms_widest_search(_draw_top_node, top, chances[:above])
        return DrawnLeaves(*self._descend(levels, node, chances[above:], num_envs), total)

    def draw_in_envs(self, key: Array, env: Array, num_envs: int) -> DrawnLeaves:
        """Samples a leaf of each of the envs `[B]`, in proportion to its mass."""
        levels = self._levels_below_envs(num_envs)
        found = self._descend(levels, env, random_fractions(key, len(levels), len(env)), num_envs)
        return DrawnLeaves(*found, take(self.env_masses(num_envs), env))

    def count_before(self, slot: Array) -> Array:
        """`[N]`, where each mass is 0 or 1: the leaves with mass before one `slot` of each env."""
        found = jnp.zeros_like(slot)
        node = lax.iota(jnp.int32, len(slot)) * (self.leaves.size // len(slot)) + slot
        for level, fan in reversed(self._levels_below_envs(len(slot))):
            node, place = lax.div(node, np.int32(fan)), lax.rem(node, np.int32(fan))
            before = lax.iota(jnp.int32, fan)[None] < place[:, None]
            found += reduce_axis(zero_unless(before, _counts(level, node, fan)), lax.add)
        return found

    def slot_at_count(self, env: Array, before: Array, num_envs: int) -> Array:
        """Undoes `count_before`: the slot of the leaf with mass that has so many `before` it."""
        node, before = env.ravel(), before.ravel()[:, None]
        for level, fan in self._levels_below_envs(num_envs):
            *running, _ = itertools.accumulate(lax.split(_counts(level, node, fan), [1] * fan, 1))
            choice = passed = jnp.zeros_like(before)
            for partial in running:
                choice = lax.add(choice, lax.le(partial, before).astype(jnp.int32))
                passed = lax.select(lax.le(partial, before), partial, passed)
            node = materialize_on_cpu(node * fan + choice[:, 0])
            before = materialize_on_cpu(before - passed)
        node = materialize_on_accelerator(prevent_fusion_on_cpu(node)).reshape(env.shape)
        return node - env * (self.leaves.size // num_envs)

    def _levels_below_envs(self, num_envs: int) -> list[tuple[Array, int]]:
        """Like `_levels_down`, from the top level, whose parents are the envs."""
        top = to_bits(self.top).reshape(num_envs, -1)
        return [(top, top.shape[1]), *self._levels_down()]

    def _levels_down(self) -> list[tuple[Array, int]]:
        """Each level below the top, and how many of its nodes share a parent."""
        pairs = itertools.pairwise((self.leaves, *self.sums))
        return [(below, below.size // above.size) for below, above in pairs][::-1]

    def _descend(
        self, levels: list[tuple[Array, int]], node: Array, chances: list[Array], num_envs: int
    ) -> tuple[Array, Array, Array]:
        """The env, slot and mass of a leaf below each `node`, whose children are in `levels[0]`."""
        mass, row = take(self.top, node), lax.iota(jnp.int32, len(node))
        for (level, fan), chance in zip(levels, chances, strict=True):
            children = _masses(take_groups(level, node, fan))
            parent, node = node, materialize_on_cpu(node * fan + _choose(children, chance))
            mass = take(children.ravel(), node + (row - parent) * fan)
        per_env = np.int32(self.leaves.size // num_envs)
        return materialize_on_accelerator((lax.div(node, per_env), lax.rem(node, per_env), mass))


def _fans(bits: int) -> list[int]:
    """The fewest fans, as even as can be, whose product is `2**bits`."""
    levels = -(-bits // _NODE_BITS)
    return [2 ** ((bits + k) // levels) for k in range(levels)]


def _fans_above(nodes: int, root_bits: int) -> list[int]:
    """The fans of the levels between the top level and the root's children, lowest first."""
    return _fans(max((nodes - 1).bit_length() - root_bits, 0))


def _draw_top_node(root_bits: int, top: Array, chances: list[Array]) -> tuple[Array, Array]:
    """Sums the levels above `top`, and descends them. Returns the nodes, and the total mass."""
    levels, nodes = [], top
    for fan in _fans_above(len(top), root_bits):
        levels.append(jnp.pad(nodes, (0, -len(nodes) % fan)).reshape(-1, fan))
        nodes = reduce_by_halves(levels[-1], lax.add)
    ends = running_sum(nodes)
    node = count_at_most(ends, _target(chances[0], ends[-1]))
    for level, chance in zip(reversed(levels), chances[1:], strict=False):
        node = materialize_on_cpu(node * level.shape[1] + _choose(take(level, node), chance))
    return node, ends[-1]


def _masses(nodes: Array) -> Array:
    return lax.max(from_bits(nodes, jnp.float32), np.float32(0))


def _counts(level: Array, parent: Array, fan: int) -> Array:
    return _masses(take_groups(level, parent, fan)).astype(jnp.int32)


def _target(chance: Array, total: Array) -> Array:
    """Scales a fraction to a mass below `total`, even when rounded, or to -1 with no mass."""
    return jnp.where(total > 0, chance * total, np.float32(-1))


def _choose(children: Array, chance: Array) -> Array:
    """The child in each row that `chance` falls on. It has mass, or else is the first."""
    columns = lax.split(children, [1] * children.shape[1], axis=1)
    *running, total = itertools.accumulate(columns, lax.add)
    target = _target(chance[:, None], total)
    choice = jnp.zeros_like(target, jnp.int32)
    for partial in running:
        choice = lax.add(choice, lax.convert_element_type(lax.le(partial, target), jnp.int32))
    return choice[:, 0]


# `Masses`: each step's relative chance, and whether it may be sampled, in the leaves of a sum tree.
#
# A leaf has the bits of a float32. While its step may not be sampled it is negative, which the tree
# counts as 0, and its two lowest bits say why. So a step keeps its mass while it is hidden.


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
    """`[N]` int32: the steps that could be sampled if they were not hidden."""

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
    """The leaf of a step that may be sampled. Rounding to 22 digits leaves room for the reasons."""
    return (to_bits(mass) + np.uint32(2)) & ~_REASONS


def mass_of_leaf(leaf: Array) -> Array:
    return from_bits(jnp.where(leaf >= _SIGN, leaf & ~(_SIGN | _REASONS), leaf), jnp.float32)


def reasons_of(leaf: Array) -> Array:
    """Why a step may not be sampled: `HIDDEN`, `CLOSED`, both, or 0."""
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
