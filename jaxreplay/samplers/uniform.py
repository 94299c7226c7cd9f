"""Uniform sampling."""

from dataclasses import dataclass, field, replace

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay.backend.bits import zero_unless
from jaxreplay.backend.indexing import take
from jaxreplay.backend.ordering import materialize_on_cpu
from jaxreplay.backend.random import int_below, random_words
from jaxreplay.backend.reductions import count_at_most, running_sum
from jaxreplay.records import PyTree
from jaxreplay.samplers.base import AddedSteps, Draw, Pool, Sampler, is_limited_to_newest
from jaxreplay.samplers.prioritized import Prioritized
from jaxreplay.samplers.sum_tree import MOST_COUNTED
from jaxreplay.validation.settings import check_choice

_EQUAL_MASSES = Prioritized(alpha=0, epsilon=0)
"""It keeps the state of a maskable `Uniform`, in which each step has a mass of 1."""


@dataclass(frozen=True)
class Uniform(Sampler):
    """Every step that can be sampled is equally likely, however unevenly the envs are filled.

    `weight` is 1. It ignores `beta` and priorities, so one training loop serves both samplers.

    Args:
        maskable: Lets `Buffer.set_drawable` hide steps, for about 4 bytes a step.

    Example:
        >>> buffer = rp.Buffer(8, sampler=rp.Uniform())
        >>> state = buffer.extend(buffer.init(0), np.arange(4)[:, None])
        >>> buffer.sample(state, jax.random.key(0), 2).probability.tolist()
        [0.25, 0.25]
    """

    maskable: bool = field(default=False, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        check_choice("Uniform", "maskable", self.maskable, (False, True))

    def __repr__(self) -> str:
        return f"{type(self).__qualname__}({'maskable=True' if self.maskable else ''})"

    @property
    def always_draws(self) -> bool:
        return type(self) is Uniform  # A subclass may sample otherwise.

    def draw(self, pool: Pool, key: Array, batch_size: int) -> Draw:
        if self.maskable and not is_limited_to_newest(pool):
            return _EQUAL_MASSES.draw(pool, key, batch_size)  # It is quicker than counting ranks.
        ends = running_sum(pool.counts)
        return _at_numbers(pool, ends, int_below(random_words(key, (batch_size,)), ends[-1]))

    def draw_per_env(self, pool: Pool, key: Array, rows: int) -> Draw:
        counts = jnp.repeat(pool.counts, rows)
        return _at_ranks(pool, rows, int_below(random_words(key, counts.shape), counts))

    def draw_distinct(self, pool: Pool, key: Array, rows: int, per_env: bool) -> Draw:
        if per_env:
            return _at_ranks(pool, rows, _shuffled(key, pool.counts, pool.capacity, rows).ravel())
        ends = running_sum(pool.counts)
        return _at_numbers(
            pool, ends, _shuffled(key, ends[-1:], len(ends) * pool.capacity, rows)[0]
        )

    def init_state(self, num_envs: int, capacity: int) -> PyTree:
        if self.maskable and capacity > MOST_COUNTED:
            raise ValueError(
                f"init: {self} can count {MOST_COUNTED:,} steps in an env, but each holds "
                f"{capacity:,}. Use more envs, or a lower capacity."
            )
        return _EQUAL_MASSES.init_state(num_envs, capacity) if self.maskable else None

    def on_add(self, pool: Pool, added: AddedSteps) -> PyTree:
        if not self.maskable:
            return pool.state
        return _EQUAL_MASSES.on_add(pool, replace(added, priority=None))

    def export_state(self, pool: Pool) -> PyTree:
        return _EQUAL_MASSES.export_state(pool) if self.maskable else pool.state

    def import_state(self, pool: Pool, saved: PyTree) -> PyTree:
        return _EQUAL_MASSES.import_state(pool, saved) if self.maskable else saved

    @property
    def _has_state(self) -> bool:
        return self.maskable or type(self).init_state is not Uniform.init_state


def has_equal_masses(sampler: Sampler | None) -> bool:
    """Whether the sampler's state is `Masses` in which each step counts for 1."""
    return isinstance(sampler, Uniform) and sampler.maskable


def _at_numbers(pool: Pool, ends: Array, number: Array) -> Draw:
    """The steps with these numbers, when the envs' steps are counted one env after another."""
    number = materialize_on_cpu(number)
    env = materialize_on_cpu(jnp.minimum(count_at_most(ends, number), len(ends) - 1))
    rank = number - take(ends - pool.counts, env)
    return Draw(pool.index(env, rank), _chance(number, ends[-1]))


def _at_ranks(pool: Pool, rows: int, rank: Array) -> Draw:
    env = jnp.repeat(jnp.arange(len(pool.counts), dtype=jnp.int32), rows)
    return Draw(pool.index(env, rank), _chance(rank, jnp.repeat(pool.counts, rows)))


def _chance(number: Array, total: Array) -> Array:
    chance = 1 / jnp.maximum(total, 1).astype(jnp.float32)
    return zero_unless(number < total, jnp.broadcast_to(chance, number.shape))


def _shuffled(key: Array, totals: Array, most: int, rows: int) -> Array:
    """`[len(totals), rows]`: distinct numbers below each total, then ones that are too large."""
    shape = (len(totals), max(most, rows))
    # 30 random bits read as a positive float, for which top_k has its fast kernels.
    scores = lax.bitcast_convert_type((random_words(key, shape)[0] >> 2) + 2**23, jnp.float32)
    scores = zero_unless(lax.broadcasted_iota(jnp.int32, shape, 1) < totals[:, None], scores)
    return lax.top_k(scores, rows)[1]
