"""Steps on the host: one block of memory, with a row per time step.

A row is written by one assignment, and a small block crosses to the device as one array. Either
costs about as much as doing the same for a single leaf.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.host.spaces import Leaves, stored_dtype
from jaxreplay.records import PyTree, Trajectory, Transition

_WORD = np.dtype(np.uint32)


class BlockLayout:
    """The columns of a block. They are declared with `add`, in the order that rows list them."""

    def __init__(self, num_envs: int):
        self._num_envs = num_envs
        self._columns: list[tuple[np.dtype, tuple[int, ...]]] = []

    def add(self, example: PyTree) -> PyTree:
        """Adds a column per leaf of one env's `example`. Returns their names, in its structure."""

        def column(leaf: np.ndarray) -> str:
            self._columns.append((stored_dtype(leaf.dtype), (self._num_envs, *leaf.shape)))
            return str(len(self._columns) - 1)

        return jax.tree.map(column, example)

    def finish(self, names: Trajectory) -> None:
        """Fixes the layout. `names` says which column is which leaf of a trajectory."""
        # Each column starts on a whole word, and is aligned for any dtype.
        sizes = [-(-dtype.itemsize * math.prod(shape) // 8) * 8 for dtype, shape in self._columns]
        self.dtype = np.dtype(
            {
                "names": [str(i) for i in range(len(sizes))],
                "formats": self._columns,
                "offsets": [sum(sizes[:i]) for i in range(len(sizes))],
                "itemsize": sum(sizes),
            }
        )
        self._names = jax.tree.leaves(names)
        self.treedef: Any = jax.tree.structure(names)
        self.can_unpack = all(dtype.kind in "biuf" for dtype, _ in self._columns)
        fields: Any = self.dtype.fields
        columns = tuple((*self._columns[int(name)], fields[name][1]) for name in self._names)
        self.unpack = _unpacker(columns)

    def example(self) -> Transition:
        """Zeros for one step of one env."""
        columns = (self._columns[int(name)] for name in self._names)
        zeros: Trajectory = self.treedef.unflatten([np.zeros(s[1:], d) for d, s in columns])
        return zeros.transitions()

    def empty(self, num_steps: int) -> np.ndarray:
        """A block of zeros. It must be new each time, as a device may alias it."""
        return np.zeros(num_steps, self.dtype)

    def leaves(self, block: np.ndarray) -> Leaves:
        """The trajectory's leaves `[T, N, ...]`."""
        return [np.ascontiguousarray(block[name]) for name in self._names]

    def words(self, block: np.ndarray) -> np.ndarray:
        """The block as `[T, words]`, which `unpack` turns into leaves on the device."""
        return np.ndarray((len(block), self.dtype.itemsize // _WORD.itemsize), _WORD, block)


@functools.lru_cache(maxsize=64)
def _unpacker(columns: tuple[tuple[np.dtype, tuple[int, ...], int], ...]) -> Callable[..., Any]:
    def unpack(words: jax.Array) -> list[jax.Array]:
        return [_unpack_column(words, *column) for column in columns]

    return jax.jit(unpack)


def _unpack_column(
    words: jax.Array, dtype: np.dtype, shape: tuple[int, ...], offset: int
) -> jax.Array:
    time, size = words.shape[:-1], math.prod(shape)
    if size == 0:
        return jnp.zeros(time + shape, dtype)
    start = offset // _WORD.itemsize
    part = words[..., start : start - (-size * dtype.itemsize // _WORD.itemsize)]
    if dtype.itemsize > _WORD.itemsize:
        part = part.reshape(*time, size, -1)
    values = jax.lax.bitcast_convert_type(part, np.uint8 if dtype.kind == "b" else dtype)
    return values.reshape(*time, -1)[..., :size].reshape(time + shape).astype(dtype)
