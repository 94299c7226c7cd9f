"""The list of steps that can be drawn, which is kept where a view's rule leaves gaps."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxreplay.backend.gather import take
from jaxreplay.backend.ordering import ordered_after
from jaxreplay.backend.reductions import count
from jaxreplay.backend.scatter import put
from jaxreplay.storage.append import AppendResult
from jaxreplay.storage.ring import Ring, SlotWrite, wrap
from jaxreplay.storage.store import Store
from jaxreplay.storage.valid_steps import ValidSteps


class StartList(NamedTuple):
    """Per env, a ring of the positions that are starts, oldest first."""

    positions: Ring
    ends: Array
    """`[N, 2]`: the ring's next slot, and how many it holds."""

    @classmethod
    def empty(cls, capacity: int, num_envs: int) -> StartList:
        positions = Ring.empty(num_envs, capacity, 1, jnp.int32)
        return cls(positions, jnp.zeros((num_envs, 2), jnp.int32))

    def updated(self, store: Store, added: AppendResult, position: Array, mask: Array) -> StartList:
        """Appends the new starts at `position`, `[K, M]`, and drops those that have left."""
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
        size -= count(listed & ~added.cursor.with_time_axis().holds(oldest), axis=0)
        slot = ordered_after(slot, [size])  # the next write waits for that read
        ends = jnp.stack([slot, size], axis=-1)
        return StartList(positions, put(self.ends, added.env, ends, added.steps.total > 0))

    @property
    def sizes(self) -> Array:
        """`[N]`: how many starts each env has."""
        return self.ends[:, 1]

    def position(self, env: Array, back: Array) -> Array:
        """The position of each env's `back`-th newest start, counted from 1."""
        capacity = self.positions.slots
        slot = take(self.ends, env)[..., 0] - jnp.clip(back, 1, capacity)
        return self.positions.read(env, wrap(slot, capacity))[..., 0]

    def cleared(self) -> StartList:
        return self._replace(ends=jnp.zeros_like(self.ends))
