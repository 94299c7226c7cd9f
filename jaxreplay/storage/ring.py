"""A ring of rows for each env, in one array. Only this module knows where a row lies."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import chex
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxreplay.backend.indexing import RowWrite, gather_rows, gather_rows_once, scatter_rows
from jaxreplay.backend.memory import Tiling, padded_rows, tiling_for


class SlotWrite(NamedTuple):
    """Rows `[*S, width]` for the slots `[S]` of envs that broadcast to `[S]`."""

    env: Array
    slot: Array
    values: Array
    wanted: Array
    """`[S]`. The wanted rows go to different slots; the others' slots may be anything."""


class Ring(struct.PyTreeNode):
    """`slots` rows of `width` integers for each env, env after env.

    Each env also has a row that stays zero. Masked reads go there, so that masking costs no pass
    over the data.
    """

    array: Array
    slots: int = struct.field(pytree_node=False)
    width: int = struct.field(pytree_node=False)

    @classmethod
    def empty(cls, num_envs: int, slots: int, width: int, dtype: Any) -> "Ring":
        shape = tiling_for(width, dtype).shape(num_envs * padded_rows(slots + 1))
        return cls(jnp.zeros(shape, dtype), slots, width)

    @property
    def rows_per_env(self) -> int:
        """The rows that each env takes: its slots, the zero row and padding."""
        return padded_rows(self.slots + 1)

    def read(self, env: Array, slot: Array, mask: Array | None = None) -> Array:
        """Returns the rows, `[*S, width]`, with zeros where not `mask`."""
        return gather_rows(self.array, self._tiling, self._address(env, slot, mask))

    def read_once(self, env: Array, slot: Array, mask: Array | None = None) -> Array:
        """`read`, for rows that have several uses, or that a write must wait for."""
        return gather_rows_once(self.array, self._tiling, self._address(env, slot, mask))

    def write(self, *writes: SlotWrite) -> "Ring":
        """Writes all the wanted rows, in as few scatters as the platform favours."""
        for x in writes:
            chex.assert_shape(x.values, (*x.slot.shape, self.width))
            chex.assert_equal_shape([x.slot, x.wanted])
        rows: Sequence[RowWrite] = [
            RowWrite(self._address(x.env, x.slot), x.values, x.wanted) for x in writes
        ]
        return self._with_rows(rows)

    def _with_rows(self, rows: Sequence[RowWrite]) -> "Ring":
        return self.replace(array=scatter_rows(self.array, self._tiling, rows))

    @property
    def _tiling(self) -> Tiling:
        return tiling_for(self.width, self.array.dtype)

    def _address(self, env: Array, slot: Array, mask: Array | None = None) -> Array:
        address = env * self.rows_per_env + slot
        return address if mask is None else jnp.where(mask, address, self.slots)


def wrap(slot: Array, length: int) -> Array:
    """`slot % length` for a slot in `[-length, length)`, without a division."""
    return jnp.where(slot < 0, slot + length, slot)


def advance(slot: Array, steps: Array, length: int, most_steps: int) -> Array:
    """`(slot + steps) % length`, without a division if `steps` cannot pass a whole lap."""
    return wrap(slot + steps - length, length) if most_steps <= length else (slot + steps) % length
