"""`Pool`: what a sampler sees of the buffer."""

import dataclasses
from functools import cached_property
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxreplay.backend.bits import zero_unless
from jaxreplay.backend.gather import take
from jaxreplay.backend.ordering import materialize, materialize_on_cpu, prevent_fusion_on_cpu
from jaxreplay.backend.reductions import count_leading
from jaxreplay.records import POSITION_MASK, Index, PyTree
from jaxreplay.samplers.masses import Masses
from jaxreplay.storage.cursor import Cursor
from jaxreplay.storage.ring import wrap
from jaxreplay.storage.start_list import StartList
from jaxreplay.storage.starts import Starts
from jaxreplay.storage.store import Store


@dataclasses.dataclass(frozen=True, eq=False)
class Pool:
    """The steps that a sampler may draw, on one device, and the sampler's state.

    A step has two names within its env. Its *rank* counts the steps that may be drawn, from 0 for
    the oldest. Its *slot*, below `capacity`, stays the same for as long as it is held. In a
    `Prioritized` buffer, hidden steps keep their ranks, and only `allows` tells them apart.

    Attributes:
        state: What the sampler's `init_state` or latest hook returned.
        axis_name: The mapped axis along which other devices hold other envs, or None.

    Example:
        >>> class Oldest(rp.custom.Sampler):
        ...     def draw(self, pool: rp.custom.Pool, key, batch_size):
        ...         zero = jnp.zeros(batch_size, jnp.int32)
        ...         return rp.custom.Draw(pool.index(zero, zero), 1.0 * (pool.counts[zero] > 0))
        >>> buffer = rp.Buffer(4, sampler=Oldest())
        >>> state = buffer.extend(buffer.init(0), np.arange(6)[:, None])
        >>> buffer.sample(state, jax.random.key(0), 2).data.tolist()
        [2, 2]
    """

    _store: Store
    _rule: Starts
    _list: StartList | None
    _skip_oldest: int
    state: PyTree
    axis_name: Any
    _newest: Array | None = None
    _masses: Masses | None = None
    """They know which steps are hidden, if the buffer's sampler can hide any."""
    _ranked_by_masses: bool = False
    """Each step that `_rule` allows has a mass of 1, so that ranks can leave the hidden out."""

    @property
    def num_envs(self) -> int:
        """`N`, the envs on this device."""
        return self._store.num_envs

    @property
    def capacity(self) -> int:
        """Steps per env, which no count exceeds."""
        return self._store.layout.capacity

    @property
    def allows_all(self) -> bool:
        """Static: whether a step that is not hidden may be drawn for as long as it is held."""
        return self._rule == Starts() and not self._skip_oldest and self._newest is None

    @cached_property
    def counts(self) -> Array:
        """`[N]` int32: how many steps can be drawn from each env."""
        store, starts = self._store, self._list
        if self._ranked_by_masses:
            return self._shown.within
        if starts is None:
            return jnp.maximum(self._reach(store.cursor) - (self._rule.length - 1), 0)
        if not self._skip_oldest and self._newest is None:
            return starts.sizes
        reach = self._reach(store.cursor)

        def is_skipped(rank: Array) -> Array:
            return store.cursor.age(starts.position(store.envs, starts.sizes - rank)) >= reach

        most = self._skip_oldest if self._newest is None else self.capacity
        return starts.sizes - count_leading(is_skipped, starts.sizes, min(most, self.capacity))

    def index(self, env: Array, rank: Array) -> Index:
        """The steps at `rank`, below `counts[env]`. Both are int32 of one shape."""
        if self._ranked_by_masses and self._masses is not None:
            number, total = take(self._shown.before, env) + rank, take(self._shown.total, env)
            number = materialize_on_cpu(jnp.where(number < total, number, number - total))
            slot = self._masses.tree.slot_at_count(env, number, self.num_envs)
            return self.index_at_slot(env, slot)
        if self._list is None:
            cursor = self._store.cursor_of(env)
            oldest = cursor.head - self._reach(cursor)
            return Index(env, materialize_on_cpu((oldest + rank) & POSITION_MASK))
        return Index(env, self._list.position(env, take(self.counts, env) - rank))

    def index_at_slot(self, env: Array, slot: Array) -> Index:
        """The steps that were last written to `slot`. Both are int32 of one shape."""
        position = self._store.position_at(self._store.cursor_of(env), slot)
        return Index(env, materialize_on_cpu(position))

    def slot(self, index: Index) -> Array:
        """The slot of each step, if it is held."""
        return self._store.slot(self._store.cursor_of(index.env), index.position)

    def allows(self, index: Index) -> Array:
        """Whether each step may be drawn."""
        cursor, starts = self._store.cursor_of(index.env), self._list
        age = cursor.age(index.position)
        allowed = (age < self._reach(cursor)) & ~is_hidden(self, index)
        if starts is None:
            return allowed & (age >= self._rule.length - 1)

        def age_of_start(newer: Array) -> Array:
            return cursor.age(starts.position(index.env, newer + 1))

        size = take(starts.sizes, index.env)
        newer = count_leading(lambda k: age_of_start(k) < age, size, self.capacity)
        return allowed & (newer < size) & (age_of_start(newer) == age)

    def _reach(self, cursor: Cursor) -> Array:
        """How many of the newest steps `skip_oldest` and `newest` leave. It may be below 0."""
        reach = cursor.size - self._skip_oldest
        return reach if self._newest is None else jnp.minimum(reach, jnp.maximum(self._newest, 0))

    @cached_property
    def _shown(self) -> "_Shown":
        assert self._masses is not None
        tree, cursor = self._masses.tree, self._store.cursor
        total = tree.top.astype(jnp.int32).reshape(self.num_envs, -1).sum(axis=1, dtype=jnp.int32)
        reach = jnp.maximum(self._reach(cursor), 0)
        before = tree.count_before(wrap(cursor.slot - reach, self.capacity))
        within = total
        if self._newest is not None:
            wrapped = zero_unless(reach > cursor.slot, total)
            within = tree.count_before(cursor.slot) - before + wrapped
        return _Shown(*(materialize(prevent_fusion_on_cpu(x)) for x in (before, within, total)))


class _Shown(NamedTuple):
    """`[N]` counts of steps that are not hidden."""

    before: Array
    """In the slots before that of the pool's oldest step."""
    within: Array
    """In the pool."""
    total: Array
    """In all slots."""


def is_hidden(pool: Pool, index: Index) -> Array:
    """Whether each step is hidden, if it is held."""
    if pool._masses is None:
        return jnp.zeros(index.shape, bool)
    return pool._masses.is_hidden(index.env, pool.slot(index))


def is_limited_to_newest(pool: Pool) -> bool:
    """Static: whether `sample` was given `newest`."""
    return pool._newest is not None


def has_ranks_of_hidden_steps(pool: Pool) -> bool:
    """Static: whether `counts` and `index` may include hidden steps."""
    return pool._masses is not None and not pool._ranked_by_masses


def count_drawable(pool: Pool) -> Array:
    """The steps that the buffer's own sampler may draw, as int32."""
    counts = pool.counts
    if pool._masses is not None and not pool._ranked_by_masses:
        counts = counts - pool._masses.hidden
    return counts.sum(dtype=jnp.int32)
