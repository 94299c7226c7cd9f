"""The arrays that hold a buffer's steps."""

import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxreplay.backend.bits import bits_dtype, zero_unless
from jaxreplay.backend.gather import take
from jaxreplay.storage.cursor import FAULTS, Cursor, saturating_add
from jaxreplay.storage.frames import Frames, RawFrames
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.ring import Ring, Zeros, wrap


class Store(struct.PyTreeNode):
    """Every array's first axis runs over the envs in order, so cutting it shards the store.

    Values are kept as unsigned integers: see `to_bits`.
    """

    cursors: Array
    """`[N, columns]`: the packed `Cursor`."""
    faults: dict[str, Array]
    """`[N]` for each of the `FAULTS`. A call counts its faults on the first env that it has."""
    rows: Ring
    """A row per step: see `storage.rows`."""
    large_leaves: tuple[Ring, ...]
    frames: tuple[Frames, ...]
    """For each leaf of an observation."""
    layout: Layout = struct.field(pytree_node=False)

    @classmethod
    def empty(cls, layout: Layout, num_envs: int, zeros: Zeros) -> "Store":
        leaves = layout.schema.leaves
        dtypes = [bits_dtype(leaf.dtype) for leaf in leaves]
        return cls(
            cursors=zeros((num_envs, len(Cursor._fields)), jnp.int32),
            faults={name: zeros((num_envs,), jnp.int32) for name in FAULTS},
            rows=Ring.empty(num_envs, layout.capacity, layout.width, jnp.uint32, zeros),
            large_leaves=tuple(
                Ring.empty(num_envs, layout.capacity, leaves[i].size, dtypes[i], zeros)
                for i in layout.large_leaves
            ),
            frames=tuple(
                RawFrames.empty(num_envs, layout.frames, split.frame_size, dtypes[i], zeros)
                for i, split in zip(layout.schema.under("obs"), layout.splits, strict=True)
            ),
            layout=layout,
        )

    @property
    def num_envs(self) -> int:
        return self.cursors.shape[-2]

    @property
    def envs(self) -> Array:
        return jnp.arange(self.num_envs, dtype=jnp.int32)

    @property
    def cursor(self) -> Cursor:
        """`[N]` columns."""
        return Cursor.unpack(self.cursors)

    def cursor_of(self, env: Array) -> Cursor:
        """Columns shaped like `env`, which is clamped."""
        return Cursor.unpack(take(self.cursors, env))

    def with_cursor(self, **columns: Array) -> "Store":
        """With some of the cursor's `[N]` columns replaced."""
        return self.replace(cursors=self.cursor._replace(**columns).pack())

    def slot(self, cursor: Cursor, position: Array) -> Array:
        """Where in its env's ring the step at `position` is, if it is held."""
        return wrap(cursor.slot - 1 - cursor.age(position), self.layout.capacity)

    def with_fault(self, name: str, number: Array) -> "Store":
        """Adds `number` to one of the `FAULTS`."""
        counted = saturating_add(
            self.faults[name], zero_unless(self.envs == 0, jnp.atleast_1d(number))
        )
        return self.replace(faults=self.faults | {name: counted})

    def cleared(self) -> "Store":
        """Holds nothing. Positions go on, which makes every earlier index stale."""
        zero = jnp.zeros_like(self.cursor.size)
        return self.with_cursor(size=zero, running=zero)
