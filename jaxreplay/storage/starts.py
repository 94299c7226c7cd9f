"""The steps at which a view can be sampled: its rule, and the list that is kept for it."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxreplay.backend.indexing import put, take
from jaxreplay.backend.ordering import ordered_after
from jaxreplay.backend.reductions import count
from jaxreplay.records import POSITION_MASK
from jaxreplay.storage.append import AppendResult
from jaxreplay.storage.ring import Ring, SlotWrite, wrap
from jaxreplay.storage.store import Store
from jaxreplay.storage.valid_steps import ValidSteps
from jaxreplay.validation.schema import Schema
from jaxreplay.validation.settings import check_int, set_frozen_fields


@dataclasses.dataclass(frozen=True)
class Starts:
    """A view's rule for the steps at which it can be sampled. The default is every step.

    Args:
        length: A start needs this many stored steps, counting itself.
        within: They must be of one episode, and `stride` counts from that episode's first step
            and not from position 0.
        stride: Only every `stride`-th step is a start.
        episodes: Instead of all that: the first step of each ended episode that is stored whole.
        next_obs: The last of its `length` steps must satisfy `Steps.has_next_obs`. That rules out
            steps only in a buffer that stores no `next_obs`.

    Example:
        >>> rp.Sequences(2, episodes="within").starts == rp.custom.Starts(2, within=True)
        True
    """

    length: int = 1
    within: bool = False
    stride: int = 1
    episodes: bool = False
    next_obs: bool = False

    def __post_init__(self) -> None:
        length = check_int("Starts", "length", self.length)
        stride = check_int("Starts", "stride", self.stride)
        # Rules that allow the same steps compare equal.
        set_frozen_fields(
            self, length=length, stride=stride, within=self.within and length * stride > 1
        )


def starts_in(schema: Schema, rule: Starts) -> Starts:
    """`rule`, without the conditions that all records of this schema meet."""
    within, next_obs = rule.within and schema.episodic, rule.next_obs and schema.lacks_next_obs
    return dataclasses.replace(rule, within=within, next_obs=next_obs)


def has_gaps(rule: Starts) -> bool:
    """Whether the starts have gaps, so that arithmetic cannot find the k-th."""
    return rule.within or rule.episodes or rule.next_obs or rule.stride > 1


def find_new_starts(rule: Starts, added: AppendResult) -> tuple[Array, Array]:
    """The positions that new steps turned into starts, in order, and a mask; both `[K, M]`.

    A step becomes a start once, and stays one until it is evicted.
    """
    valid, bounds = added.steps.valid, added.boundaries

    def ending(back: int, mask: Array) -> tuple[Array, Array]:
        """The starts whose last step is `back` before each new one."""
        back += rule.length - 1
        position = offset = (added.position - back) & POSITION_MASK
        if rule.within:
            assert bounds is not None
            offset = ((added.position - bounds.episode) & POSITION_MASK) - back
            mask &= offset >= 0
        return position, mask & (offset % rule.stride == 0) if rule.stride > 1 else mask

    def in_turn(*candidates: tuple[Array, Array]) -> list[Array]:
        pairs = zip(*candidates, strict=True)
        return [jnp.stack(x, axis=1).reshape(-1, valid.shape[1]) for x in pairs]

    if rule.episodes:
        assert bounds is not None
        cut, ended = (bounds.previous_episode, bounds.cut), (bounds.episode, valid & bounds.ended)
        position, mask = in_turn(cut, ended)
    elif rule.next_obs:
        assert bounds is not None
        followed = ending(1, valid & ~bounds.first)
        position, mask = in_turn(followed, ending(0, valid & bounds.terminated))
    else:
        position, mask = ending(0, valid)
    return position, mask & added.cursor.with_time_axis().holds(position)


class StartList(NamedTuple):
    """For a rule with gaps: each env's ring of the positions that can be sampled, oldest first."""

    positions: Ring
    ends: Array
    """`[N, 2]`: the ring's next slot, and how many it holds."""

    @classmethod
    def empty(cls, capacity: int, num_envs: int) -> StartList:
        positions = Ring.empty(num_envs, capacity, 1, jnp.int32)
        return cls(positions, jnp.zeros((num_envs, 2), jnp.int32))

    def updated(self, store: Store, added: AppendResult, position: Array, mask: Array) -> StartList:
        """Appends the new starts at `position`, `[K, M]`, and drops the evicted ones."""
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
