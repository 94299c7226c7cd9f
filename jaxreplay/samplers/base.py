"""The interface of a sampler."""

import abc
from typing import NamedTuple

from jax import Array

from jaxreplay.records import Index
from jaxreplay.storage.starts import Pool


class Draw(NamedTuple):
    """What a sampler drew.

    Attributes:
        index: `[B]`, from `Pool.index`.
        probability: `[B]` float32: the chance of each row's step, or 0 where nothing was drawn.
        mass: Scalar float32: this buffer's share of the draws when it is one shard of several,
            in any unit. By default, the number of steps that can be drawn.

    Example:
        >>> zero = jnp.zeros(4, jnp.int32)
        >>> draw = rp.custom.Draw(rp.Index(zero, zero), probability=jnp.ones(4))
    """

    index: Index  # type: ignore[assignment]
    probability: Array
    mass: Array | None = None


class Sampler(abc.ABC):
    """Chooses among the steps that the view allows. Subclass it as a frozen dataclass.

    Only `draw` is required. Rows get weight 1, times the correction for uneven shards.

    Example:
        >>> import dataclasses
        >>> @dataclasses.dataclass(frozen=True)
        ... class Newest(rp.custom.Sampler):
        ...     def draw(self, pool, key, batch_size):
        ...         env = jnp.zeros(batch_size, jnp.int32)
        ...         count = pool.counts[env]
        ...         return rp.custom.Draw(pool.index(env, count - 1), jnp.float32(count > 0))
    """

    @abc.abstractmethod
    def draw(self, pool: Pool, key: Array, batch_size: int) -> Draw:
        """Draws `batch_size` rows, independently of each other."""

    def draw_per_env(self, pool: Pool, key: Array, rows: int) -> Draw:
        """Draws `rows` from each env, in env order. Probabilities are those within the env."""
        raise ValueError(f"sample: {self} cannot serve per_env=True. Use rp.Uniform().")

    def draw_distinct(self, pool: Pool, key: Array, rows: int, per_env: bool) -> Draw:
        """Like `draw` or `draw_per_env`, but no step comes twice."""
        raise ValueError(f"sample: {self} cannot serve replace=False. Use rp.Uniform().")
