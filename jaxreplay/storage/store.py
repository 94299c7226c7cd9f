"""The arrays that hold a buffer's steps."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxreplay.storage.arrays import bits_dtype, take, wrap
from jaxreplay.storage.cursor import READ_COLUMNS, Cursor, tally
from jaxreplay.storage.layout import Layout

Zeros = Callable[..., Array]
"""`zeros(shape, dtype)`."""


class Store(struct.PyTreeNode):
    """Every array's first axis runs over the envs in order, so cutting it shards the store.

    Values are kept as unsigned integers: see `to_bits`.
    """

    table: Array
    """`[N, columns]`: the packed `Cursor`."""
    rows: Array
    """`[N * rows_per_env, width]`."""
    blocks: tuple[Array, ...]
    """`[N * rows_per_env, size]` for each large leaf."""
    frames: tuple[Array, ...]
    """`[N * frames_per_env, frame_size]` for each observation leaf."""
    layout: Layout = struct.field(pytree_node=False)

    @classmethod
    def empty(cls, layout: Layout, num_envs: int, zeros: Zeros) -> "Store":
        leaves, rows = layout.schema.leaves, num_envs * layout.rows_per_env
        obs = zip(layout.schema.under("obs"), layout.splits, strict=True)
        return cls(
            table=zeros((num_envs, len(Cursor._fields)), jnp.int32),
            rows=zeros((rows, layout.width), jnp.uint32),
            blocks=tuple(
                zeros((rows, leaves[i].size), bits_dtype(leaves[i].dtype)) for i in layout.blocks
            ),
            frames=tuple(
                zeros(
                    (num_envs * layout.frames_per_env(split), split.frame_size),
                    bits_dtype(leaves[i].dtype),
                )
                for i, split in obs
            ),
            layout=layout,
        )

    @property
    def num_envs(self) -> int:
        return self.table.shape[-2]

    @property
    def envs(self) -> Array:
        return jnp.arange(self.num_envs, dtype=jnp.int32)

    @property
    def cursor(self) -> Cursor:
        """`[N]` columns."""
        return Cursor.unpack(self.table)

    def cursor_of(self, env: Array) -> Cursor:
        """Columns shaped like `env`, which is clamped."""
        parts = jnp.split(self.table, [READ_COLUMNS], axis=1)
        return Cursor(*(x for part in parts for x in jnp.unstack(take(part, env), axis=-1)))

    @property
    def zero(self) -> Array:
        """An int32 0 that the compiler cannot foresee, for `after`."""
        return jnp.minimum(self.cursor.size[0], 0)

    def slot(self, cursor: Cursor, position: Array) -> Array:
        """Where in its env's ring the step at `position` is, if it is held."""
        return wrap(cursor.slot - 1 - cursor.age(position), self.layout.capacity)

    def with_fault(self, name: str, number: Array) -> "Store":
        """Adds `number` to one of the `FAULTS`."""
        here = np.zeros(self.table.shape, bool)
        here[0, Cursor._fields.index(name)] = True
        return self.replace(table=jnp.where(here, tally(self.table, number), self.table))

    def cleared(self) -> "Store":
        """Holds nothing. Positions go on, which makes every earlier index stale."""
        cursor = self.cursor
        zero = jnp.zeros_like(cursor.size)
        return self.replace(table=cursor._replace(size=zero, running=zero).pack())
