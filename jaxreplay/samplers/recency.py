"""Sampling that favours new steps.

Each env's steps are cut into pieces, newest first, in each of which the chance falls by a constant
factor from one step to the next. A draw picks an env, a piece, and a step of that piece.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay.backend.bits import zero_unless
from jaxreplay.backend.indexing import take
from jaxreplay.backend.ordering import materialize_on_cpu, prevent_fusion_on_cpu
from jaxreplay.backend.random import fraction_from_bits, int_below, random_words
from jaxreplay.backend.reductions import count, count_at_most, running_sum
from jaxreplay.records import POSITION_MASK
from jaxreplay.samplers.base import Draw, Pool, Sampler, has_consecutive_ranks
from jaxreplay.validation.settings import check_float, set_frozen_fields

_PIECE_SHARE = 16
"""A piece has one step for every so many newer ones, or at least one."""
_BLOCK = 1024
"""A random float32 is too coarse to pick among millions, so one picks a block, and one a step."""


@dataclass(frozen=True)
class Recency(Sampler):
    """Within an env, a step's chance halves with every `half_life` steps of age.

    The newest step that can be sampled is equally likely in every env. It keeps no state. `weight`
    is 1, so the loss is biased towards new data, as intended.

    If the view leaves out steps, as `Episodes` does, ages are looked up for the newest 32 that it
    allows, then for ever fewer, and interpolated between. `batch.probability` is exact regardless.

    Example:
        >>> buffer = rp.Buffer(8, sampler=rp.Recency(half_life=1))
        >>> state = buffer.extend(buffer.init(0), np.arange(3)[:, None])
        >>> batch = buffer.sample(state, jax.random.key(0), 1000)
        >>> [round(7 * float(batch.probability[batch.data == x][0])) for x in range(3)]
        [1, 2, 4]
    """

    half_life: float

    def __post_init__(self) -> None:
        half_life = check_float("Recency", "half_life", self.half_life, 0.01, 1e18)
        set_frozen_fields(self, half_life=half_life)

    @property
    def always_draws(self) -> bool:
        return type(self) is Recency  # A subclass may sample otherwise.

    def draw(self, pool: Pool, key: Array, batch_size: int) -> Draw:
        pieces, (words, others) = _Pieces.of(pool, self.half_life), _random(key, batch_size)
        mass = pieces.mass.sum(axis=1)
        shares = _whole_shares(mass)
        ends = running_sum(shares)
        number = materialize_on_cpu(int_below(words, ends[-1]))
        env = materialize_on_cpu(jnp.minimum(count_at_most(ends, number), len(ends) - 1))
        draw = _draw_within(pool, pieces, env, others)
        chance = _fraction(take(shares, env), ends[-1])
        return Draw(draw.index, chance * draw.probability, mass.sum())

    def draw_per_env(self, pool: Pool, key: Array, rows: int) -> Draw:
        env = jnp.repeat(jnp.arange(pool.num_envs, dtype=jnp.int32), rows)
        return _draw_within(pool, _Pieces.of(pool, self.half_life), env, _random(key, len(env))[1])


class _Pieces(NamedTuple):
    """Each is `[N, P]`."""

    start: Array
    """How many of the env's steps are newer than the piece."""
    size: Array
    decay: Array
    """The logarithm of the chance falls by this from each step to the next."""
    mass: Array

    @classmethod
    def of(cls, pool: Pool, half_life: float) -> "_Pieces":
        bounds, counts = [0], pool.counts[:, None]
        while bounds[-1] < pool.capacity:
            end = bounds[-1] + max(bounds[-1] // _PIECE_SHARE, 1)
            bounds.append(pool.capacity if has_consecutive_ranks(pool) else min(end, pool.capacity))
        newer = jnp.minimum(np.array([bounds], np.int32), counts)
        age = known = jnp.minimum(newer, jnp.maximum(counts - 1, 0))
        if not has_consecutive_ranks(pool):
            env, rank = lax.broadcasted_iota(jnp.int32, known.shape, 0), counts - 1 - known
            position = pool.index(env.ravel(), rank.ravel()).position.reshape(known.shape)
            age = (position[:, :1] - position) & POSITION_MASK
        rate, size = math.log(2) / half_life, jnp.diff(newer)
        decay = rate * _fraction(jnp.maximum(jnp.diff(age), 1), jnp.diff(known))
        mass = jnp.exp(-rate * age[:, :-1].astype(jnp.float32)) * _total(decay, size)
        return cls(newer[:, :-1], size, decay, mass)


def _draw_within(pool: Pool, pieces: _Pieces, env: Array, words: list[Array]) -> Draw:
    """One step of each of `env`, with its probability within that env."""
    piece, chance = jnp.zeros_like(env), jnp.ones_like(env, jnp.float32)
    if (per_env := pieces.size.shape[1]) > 1:
        shares = _whole_shares(pieces.mass)
        ends = take(lax.cumsum(shares, axis=1), env)
        number = int_below((words[0], words[1]), ends[:, -1])
        piece = jnp.minimum(count(ends <= number[:, None], axis=1), per_env - 1)
        chance = _fraction(take(shares.ravel(), env * per_env + piece), ends[:, -1])
    start, size, decay = (take(x.ravel(), env * per_env + piece) for x in pieces[:3])
    block = _geometric(words[2], decay, size) // _BLOCK * _BLOCK
    older = block + _geometric(words[3], decay, jnp.minimum(size - block, _BLOCK))
    chance *= jnp.exp(-decay * older.astype(jnp.float32)) / _total(decay, jnp.maximum(size, 1))
    rank = take(pool.counts, env) - 1 - start - older
    return Draw(pool.index(env, materialize_on_cpu(rank)), zero_unless(size > 0, chance))


def _random(key: Array, rows: int) -> tuple[tuple[Array, Array], list[Array]]:
    """Two random words a row to pick an env, and four for `_draw_within`."""
    words = jnp.unstack(prevent_fusion_on_cpu(jnp.concatenate(random_words(key, (3, rows)))))
    return (words[0], words[1]), list(words[2:])


def _total(decay: Array, size: Array) -> Array:
    """The mass of `size` steps, of which the first has 1."""
    return jnp.expm1(-decay * size.astype(jnp.float32)) / jnp.expm1(-decay)


def _geometric(word: Array, decay: Array, size: Array) -> Array:
    """A number below `size`, with a chance that falls by `decay`: the inverse of the CDF."""
    below = fraction_from_bits(word) * jnp.expm1(-decay * size.astype(jnp.float32))
    return jnp.clip((jnp.log1p(below) / -decay).astype(jnp.int32), 0, jnp.maximum(size - 1, 0))


def _whole_shares(mass: Array) -> Array:
    """Integers in proportion along the last axis, whose running sums have no rounding errors."""
    return jnp.ceil(mass / jnp.maximum(mass.sum(-1, keepdims=True), 1) * 2**30).astype(jnp.int32)


def _fraction(part: Array, whole: Array) -> Array:
    return part.astype(jnp.float32) / jnp.maximum(whole, 1).astype(jnp.float32)
