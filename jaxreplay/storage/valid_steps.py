"""The order of new steps `[T, M]`, of which only some may be real."""

from dataclasses import dataclass
from functools import cached_property

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay.backend.bits import expand, zero_unless
from jaxreplay.backend.indexing import take


@dataclass(frozen=True, eq=False)
class ValidSteps:
    """Scans over time that skip what is not `valid`. A single step needs none of them."""

    valid: Array
    """`[T, M]`."""
    dense: bool
    """Whether every step is known, while tracing, to be valid."""

    @classmethod
    def of(cls, mask: Array | None, shape: tuple[int, ...]) -> "ValidSteps":
        return cls(jnp.ones(shape, bool) if mask is None else mask, dense=mask is None)

    @property
    def length(self) -> int:
        return self.valid.shape[0]

    @cached_property
    def _time(self) -> Array:
        return lax.broadcasted_iota(jnp.int32, self.valid.shape, 0)

    @cached_property
    def rank(self) -> Array:
        """`[T, M]`: how many valid steps come before each."""
        if self.dense or self.length == 1:
            return self._time
        ones = self.valid.astype(jnp.int32)
        return self.total_so_far(ones) - ones

    @cached_property
    def total(self) -> Array:
        """`[M]`: the valid steps."""
        return self.rank[-1] + self.valid[-1].astype(jnp.int32)

    @cached_property
    def _latest(self) -> Array:
        return self.largest_so_far(self._time)

    def total_so_far(self, x: Array) -> Array:
        x = zero_unless(self.valid, x)
        return x if self.length == 1 else lax.cumsum(x, axis=0)

    def largest_so_far(self, x: Array) -> Array:
        """The largest `x` among the valid steps so far, or -1."""
        x = jnp.where(self.valid, x, -1)
        return x if self.length == 1 else lax.cummax(x, axis=0)

    def previous_unfilled(self, x: Array) -> Array:
        """`x` at the valid step before each; anything where `rank` is 0."""
        if self.dense:
            return jnp.concatenate([x[:1], x[:-1]])
        return self._at(x, jnp.concatenate([self._latest[:1], self._latest[:-1]]))

    def previous(self, x: Array, initial: Array) -> Array:
        """`x` at the valid step before each, or `initial`, `[M, ...]`."""
        if self.length == 1:
            return initial[None]
        return jnp.where(expand(self.rank == 0, x), initial[None], self.previous_unfilled(x))

    def at_first(self, x: Array) -> Array:
        """`x` at each column's first valid step."""
        if self.dense or self.length == 1:
            return x[0]
        return self._at(x, jnp.argmax(self.valid, axis=0).astype(jnp.int32))

    def at_last(self, x: Array, initial: Array) -> Array:
        """`x` at each column's last valid step, or `initial` if it has none."""
        last = x[-1] if self.dense or self.length == 1 else self._at(x, self._latest[-1])
        return jnp.where(expand(self.total > 0, last), last, initial)

    def _at(self, x: Array, time: Array) -> Array:
        width = self.valid.shape[1]
        column = lax.broadcasted_iota(jnp.int32, time.shape, time.ndim - 1)
        merged = x.reshape(self.length * width, *x.shape[2:])
        return take(merged, jnp.maximum(time, 0) * width + column)
