"""`Pool`: what a sampler sees of the buffer."""

import dataclasses
from functools import cached_property
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxreplay.backend.gather import take
from jaxreplay.backend.ordering import materialize_on_cpu
from jaxreplay.backend.reductions import count_leading
from jaxreplay.records import POSITION_MASK, Index, PyTree
from jaxreplay.storage.start_list import StartList
from jaxreplay.storage.starts import Starts
from jaxreplay.storage.store import Store


@dataclasses.dataclass(frozen=True, eq=False)
class Pool:
    """The steps that a sampler may draw, on one device, and the sampler's state.

    A step has two names within its env. Its *rank* counts the steps that may be drawn, from 0 for
    the oldest. Its *slot*, below `capacity`, stays the same for as long as it is held.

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
        """Static: whether a step may be drawn for just as long as it is held."""
        return self._rule == Starts() and not self._skip_oldest

    @cached_property
    def counts(self) -> Array:
        """`[N]` int32: how many steps can be drawn from each env."""
        store, starts, skip = self._store, self._list, self._skip_oldest
        if starts is None:
            return jnp.maximum(store.cursor.size - (self._rule.length - 1 + skip), 0)
        if not skip:
            return starts.sizes

        def is_skipped(rank: Array) -> Array:
            return store.cursor.rank(starts.position(store.envs, starts.sizes - rank)) < skip

        return starts.sizes - count_leading(is_skipped, starts.sizes, min(skip, self.capacity))

    def index(self, env: Array, rank: Array) -> Index:
        """The steps at `rank`, below `counts[env]`. Both are int32 of one shape."""
        if self._list is None:
            tail = self._store.cursor_of(env).tail
            return Index(env, materialize_on_cpu((tail + self._skip_oldest + rank) & POSITION_MASK))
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
        allowed = age < cursor.size - self._skip_oldest
        if starts is None:
            return allowed & (age >= self._rule.length - 1)

        def age_of_start(newer: Array) -> Array:
            return cursor.age(starts.position(index.env, newer + 1))

        size = take(starts.sizes, index.env)
        newer = count_leading(lambda k: age_of_start(k) < age, size, self.capacity)
        return allowed & (newer < size) & (age_of_start(newer) == age)
