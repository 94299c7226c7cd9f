"""Which steps can be drawn: a view's rule, and the list of them that irregular rules need."""

from __future__ import annotations

import dataclasses
from functools import cached_property
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxreplay import checks
from jaxreplay.backend.gather import take
from jaxreplay.backend.ordering import materialize_on_cpu, ordered_after
from jaxreplay.backend.reductions import count, count_leading
from jaxreplay.backend.scatter import put
from jaxreplay.records import POSITION_MASK, Index
from jaxreplay.storage.append import AppendResult
from jaxreplay.storage.cursor import Cursor
from jaxreplay.storage.ring import Ring, SlotWrite, Zeros, wrap
from jaxreplay.storage.store import Store
from jaxreplay.storage.valid_steps import ValidSteps


@dataclasses.dataclass(frozen=True)
class Starts:
    """A view's rule for the steps at which it can be drawn. The default is every step.

    Args:
        length: A start needs this many stored steps, counting itself.
        within: They must be of one episode, and `stride` counts from that episode's first step
            and not from position 0.
        stride: Only every `stride`-th step is a start.
        episodes: Instead of all that: the first step of each ended episode that is held whole.

    Example:
        >>> pairs = rp.custom.Starts(length=2, within=True)
    """

    length: int = 1
    within: bool = False
    stride: int = 1
    episodes: bool = False

    def __post_init__(self) -> None:
        length = checks.whole("Starts", "length", self.length)
        stride = checks.whole("Starts", "stride", self.stride)
        # Rules that allow the same steps compare equal.
        checks.settle(
            self, length=length, stride=stride, within=self.within and length * stride > 1
        )


def is_listed(rule: Starts) -> bool:
    """Whether the starts have gaps, so that arithmetic cannot find the k-th."""
    return rule.within or rule.episodes or rule.stride > 1


def opened(rule: Starts, added: AppendResult) -> tuple[Array, Array]:
    """The positions that new steps turned into starts, in order, and a mask; both `[K, M]`.

    A step becomes a start once, and stays one until it leaves.
    """
    valid, bounds = added.steps.valid, added.boundaries
    if rule.episodes:
        assert bounds is not None
        shape = (-1, valid.shape[1])
        position = jnp.stack([bounds.previous_episode, bounds.episode], axis=1).reshape(shape)
        mask = jnp.stack([bounds.cut, valid & bounds.ended], axis=1).reshape(shape)
    else:
        position = offset = (added.position - (rule.length - 1)) & POSITION_MASK
        mask = valid
        if rule.within:
            assert bounds is not None
            offset = ((added.position - bounds.episode) & POSITION_MASK) - (rule.length - 1)
            mask &= offset >= 0
        if rule.stride > 1:
            mask &= offset % rule.stride == 0
    return position, mask & _over_time(added.cursor).holds(position)


def _over_time(cursor: Cursor) -> Cursor:
    return Cursor(*(column[None] for column in cursor))


class StartList(NamedTuple):
    """Per env, a ring of the positions that are starts, oldest first."""

    positions: Ring
    ends: Array
    """`[N, 2]`: the ring's next slot, and how many it holds."""

    @classmethod
    def empty(cls, capacity: int, num_envs: int, zeros: Zeros) -> StartList:
        positions = Ring.empty(num_envs, capacity, 1, jnp.int32, zeros)
        return cls(positions, zeros((num_envs, 2), jnp.int32))

    def updated(self, store: Store, added: AppendResult, position: Array, mask: Array) -> StartList:
        """With the starts that were just `opened`, and without those that have left."""
        capacity, env = store.layout.capacity, added.env[None]
        new = ValidSteps(mask, dense=False)
        slot, size = take(self.ends, added.env).T
        slot = (slot + new.total) % capacity
        size = jnp.minimum(size + new.total, capacity)
        slots = wrap((slot - new.total)[None] + new.rank, capacity)
        positions = self.positions.write(SlotWrite(env, slots, position[..., None], mask))

        steps = added.steps.length
        most = min(capacity, steps + store.layout.most_evicted_early(steps))
        rank = jnp.arange(most, dtype=jnp.int32)[:, None]
        listed = rank < size[None]
        oldest = positions.read(env, wrap((slot - size)[None] + rank, capacity), listed)[..., 0]
        size -= count(listed & ~_over_time(added.cursor).holds(oldest), axis=0)
        slot = ordered_after(slot, [size])  # the next write waits for that read
        ends = jnp.stack([slot, size], axis=-1)
        return StartList(positions, put(self.ends, added.env, ends, added.steps.total > 0))

    def cleared(self) -> StartList:
        return self._replace(ends=jnp.zeros_like(self.ends))


@dataclasses.dataclass(frozen=True, eq=False)
class Pool:
    """The steps that a sampler may draw: in each env, ranked from 0, the oldest.

    Example:
        >>> def newest_of_env_0(pool: rp.custom.Pool) -> rp.Index:
        ...     return pool.index(jnp.zeros(1, jnp.int32), pool.counts[:1] - 1)
    """

    _store: Store
    _rule: Starts
    _list: StartList | None
    _skip_oldest: int = 0

    @property
    def capacity(self) -> int:
        """Steps per env, which no count exceeds."""
        return self._store.layout.capacity

    @cached_property
    def counts(self) -> Array:
        """`[N]` int32: how many steps can be drawn from each env."""
        if self._list is None:
            spare = self._rule.length - 1 + self._skip_oldest
            return jnp.maximum(self._store.cursor.size - spare, 0)
        size = self._list.ends[:, 1]
        if not self._skip_oldest:
            return size
        cursor = self._store.cursor

        def is_skipped(rank: Array) -> Array:
            position = self._listed(self._store.envs, size - rank)
            return cursor.age(position) >= cursor.size - self._skip_oldest

        return size - count_leading(is_skipped, size, min(self._skip_oldest, self.capacity))

    def index(self, env: Array, rank: Array) -> Index:
        """The steps at `rank`, below `counts[env]`. Both are int32 of one shape."""
        if self._list is None:
            tail = self._store.cursor_of(env).tail
            return Index(env, materialize_on_cpu((tail + self._skip_oldest + rank) & POSITION_MASK))
        return Index(env, self._listed(env, take(self.counts, env) - rank))

    def _listed(self, env: Array, back: Array) -> Array:
        assert self._list is not None
        slot = take(self._list.ends, env)[..., 0] - jnp.clip(back, 1, self.capacity)
        return self._list.positions.read(env, wrap(slot, self.capacity))[..., 0]


def index_at_slot(pool: Pool, env: Array, slot: Array) -> Index:
    """The steps that occupy ring slots."""
    cursor = pool._store.cursor_of(env)
    age = wrap(cursor.slot - 1 - slot, pool.capacity)
    return Index(env, materialize_on_cpu((cursor.head - 1 - age) & POSITION_MASK))
