"""Where the rows lie in what a view returns, so that the shards' rows can be joined."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay.core.operations import Operations
from jaxreplay.core.state import State
from jaxreplay.records import Index, PyTree
from jaxreplay.views import View


@dataclasses.dataclass(frozen=True)
class RowAxes:
    """For each axis of an index, the axis of one leaf of the data that runs along it."""

    places: tuple[int, ...]

    def zero_unless(self, mask: Array, leaf: Array) -> Array:
        """Zeroes the rows of `leaf` where `mask`, which has the index's shape, is false."""
        others = [axis for axis in range(leaf.ndim) if axis not in self.places]
        mask = jnp.expand_dims(mask.transpose(np.argsort(self.places).tolist()), others)
        return jnp.where(mask, leaf, jnp.zeros_like(leaf))


def find_row_axes(
    where: str,
    operations: Operations,
    state: State,
    view: View,
    options: dict[str, Any],
    shape: tuple[int, ...],
) -> PyTree:
    """`RowAxes` for each leaf that `view` reads at an index of `shape`.

    It compares the data's shapes with those for an index whose k-th axis is k longer.
    """
    state = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), state)
    options = jax.tree.map(lambda x: jax.ShapeDtypeStruct((), x.dtype), options)
    growth = list(range(1, len(shape) + 1))

    def data_at(shape: tuple[int, ...]) -> PyTree:
        def read(state: State, numbers: Array, options: dict[str, Any]) -> PyTree:
            return operations.read(state, Index(numbers, numbers), None, options, view=view).data

        return jax.eval_shape(read, state, jax.ShapeDtypeStruct(shape, jnp.int32), options)

    def axes(path: Any, leaf: Any, grown: Any) -> RowAxes:
        changes = [b - a for a, b in zip(leaf.shape, grown.shape, strict=False)]
        if leaf.ndim != grown.ndim or sorted(filter(None, changes)) != growth:
            raise ValueError(
                f"{where}: {type(view).__name__}.read returned data{jax.tree_util.keystr(path)} "
                f"of shape {leaf.shape} for steps of shape {shape}, so the shards' rows cannot be "
                "joined. In a sharded buffer each leaf must have each axis of the steps once, in "
                "any place. Reshape or reduce the batch afterwards."
            )
        return RowAxes(tuple(map(changes.index, growth)))

    longer = tuple(size + more for size, more in zip(shape, growth, strict=True))
    return jax.tree.map_with_path(axes, data_at(shape), data_at(longer))
