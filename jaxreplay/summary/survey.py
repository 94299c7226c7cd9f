"""Brings a few numbers per stored step to the host. Observations stay where they are."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from jaxreplay.backend.bits import zero_unless
from jaxreplay.records import POSITION_MASK, Index
from jaxreplay.samplers import Prioritized
from jaxreplay.state import State, host_cursor, to_host
from jaxreplay.storage.starts import Pool, Starts
from jaxreplay.storage.steps import locate

if TYPE_CHECKING:
    from jaxreplay.buffer import Buffer

_STEPS_AT_ONCE = 2**17
"""Bounds the device memory that a survey needs beside a buffer that may nearly fill it."""


class Spans(NamedTuple):
    """The `[E]` episodes that have a step in the buffer, by env, oldest first."""

    env: np.ndarray
    start: np.ndarray
    """The rank of its oldest held step."""
    length: np.ndarray
    """Its held steps."""
    begun: np.ndarray
    """Its first step is held."""
    end: np.ndarray
    """One of `ENDS`, as its number."""


ENDS = ("terminated", "truncated", "cut", "open")
TERMINATED, TRUNCATED, CUT, OPEN = range(4)


@dataclasses.dataclass(frozen=True, eq=False)
class Survey:
    """Columns of `[N, K]`, by env and rank: 0 is an env's oldest step, and `K` the largest size."""

    cursor: Any
    """A `Cursor` of NumPy columns."""
    drawable: np.ndarray
    """The buffer's view can be drawn at this step."""
    mass: np.ndarray | None = None
    first: np.ndarray | None = None
    terminated: np.ndarray | None = None
    truncated: np.ndarray | None = None
    reward: np.ndarray | None = None
    """With its trailing axes, and 0 for an agent that is not active."""

    @functools.cached_property
    def held(self) -> np.ndarray:
        return np.arange(self.drawable.shape[1]) < self.cursor.size[:, None]

    @functools.cached_property
    def spans(self) -> Spans:
        """Only for transitions."""
        assert self.first is not None and self.terminated is not None and self.truncated is not None
        opens = self.first.copy()
        opens[:, 0] = self.held[:, 0]
        env, start = np.nonzero(opens)
        newest = env != np.append(env[1:], -1)
        last = np.where(newest, self.cursor.size[env], np.roll(start, -1)) - 1
        endings = [self.terminated[env, last], self.truncated[env, last], ~newest]
        end = np.select(endings, [TERMINATED, TRUNCATED, CUT], OPEN)
        return Spans(env, start, last + 1 - start, self.first[env, start], end)

    def returns(self) -> np.ndarray:
        """`[E, ...]` float64: the sum of each span's rewards."""
        assert self.reward is not None
        length = self.spans.length
        with np.errstate(invalid="ignore"):  # Stored infinities may cancel.
            return np.add.reduceat(self.reward[self.held], np.cumsum(length) - length, dtype=float)

    def priorities(self, sampler: Prioritized) -> np.ndarray:
        """The absolute priorities of the drawable steps, from their masses. `alpha` is not 0."""
        assert self.mass is not None
        priority = self.mass[self.drawable].astype(float) ** (1 / sampler.alpha) - sampler.epsilon
        # What is left of epsilon is the rounding of the mass.
        return np.where(priority > 1e-4 * sampler.epsilon, priority, 0)


def survey(buffer: Buffer, state: State) -> Survey:
    """*Host.* With several processes, all must call it."""
    cursor: Any = host_cursor(state)
    width = min(buffer.steps_per_env, max(_STEPS_AT_ONCE // buffer.num_envs, 1))
    longest = max(int(cursor.size.max()), 1)
    parts = [
        jax.tree.map(to_host, _read(state, rank, width, buffer.view.starts, buffer.placement))
        for rank in range(0, longest, width)
    ]
    columns = jax.tree.map(lambda *x: np.concatenate(x, axis=1)[:, :longest], *parts)
    starts = columns.pop("starts")
    env, number = np.nonzero(starts >= 0)
    drawable = np.zeros(starts.shape, bool)
    drawable[env, starts[env, number]] = True
    return Survey(cursor, drawable, **columns)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _read(state: State, start: Any, width: int, rule: Starts, placement: Any) -> dict[str, Array]:
    """`width` steps of each env from rank `start`, and the ranks of as many of its starts."""

    def local(state: State, start: Array) -> dict[str, Array]:
        store, cursor = state.store, state.store.cursor
        ranks = start.astype(jnp.int32) + jnp.arange(width, dtype=jnp.int32)
        env, rank = jnp.broadcast_arrays(store.envs[:, None], ranks[None])
        tail = cursor.tail[:, None]
        pool = Pool(store, rule, state.starts)
        allowed = rank < pool.counts[:, None]
        position = pool.index(env, zero_unless(allowed, rank)).position
        columns = {"starts": jnp.where(allowed, (position - tail) & POSITION_MASK, -1)}
        steps = locate(store, Index(env, (tail + rank) & POSITION_MASK))
        if state.priorities is not None:
            columns["mass"] = state.priorities.masses(steps)
        if store.layout.schema.episodic:
            columns |= {name: steps.field(name) for name in ("terminated", "truncated")}
            reward, active = steps.field("reward"), steps.field("active")
            reward = reward if reward.dtype == np.float64 else reward.astype(jnp.float32)
            columns["reward"] = reward if active is None else zero_unless(active, reward)
            columns["first"] = steps.first
        return columns

    if placement is None:
        return local(state, start)
    by_env = PartitionSpec(placement.axis_name)
    return placement.map(local, (state, start), (by_env, PartitionSpec()), by_env)
