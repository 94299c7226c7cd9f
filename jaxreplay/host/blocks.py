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
import numpy as np

from jaxreplay.backend.bits import from_words
from jaxreplay.backend.versions import single_device_sharding
from jaxreplay.host.spaces import Leaves, stored_dtype
from jaxreplay.records import PyTree, Trajectory, Transition
from jaxreplay.validation.casting import round_floats

_WORD = np.dtype(np.uint32)


class BlockLayout:
    """The columns of a block. They are declared with `add`, in the order that rows list them.

    Attributes:
        valid: The name of that column, as is `first`.
    """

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
        paths = jax.tree.leaves_with_path(names)
        self._labels = {name: jax.tree_util.keystr(path)[1:] for path, name in paths}
        self.valid, self.first = names.valid, names.first
        self._names = jax.tree.leaves(names)
        self.treedef: Any = jax.tree.structure(names)
        self.can_unpack = all(dtype.kind in "biuf" for dtype, _ in self._columns)
        fields: Any = self.dtype.fields
        self._places = tuple((*self._columns[int(name)], fields[name][1]) for name in self._names)
        self._unpackers: dict[Any, Callable[..., Any]] = {}

    def example(self) -> Transition:
        """Zeros for one step of one env."""
        columns = (self._columns[int(name)] for name in self._names)
        zeros: Trajectory = self.treedef.unflatten([np.zeros(s[1:], d) for d, s in columns])
        return zeros.transitions()

    def empty(self, num_steps: int) -> np.ndarray:
        """A block of zeros. It must be new each time, as a device may alias it."""
        return np.zeros(num_steps, self.dtype)

    @np.errstate(over="raise")  # Several times quicker than looking at the values.
    def write(self, block: np.ndarray, t: int, row: tuple[Any, ...]) -> None:
        """Writes one row. It raises if a finite value would become infinite."""
        try:
            block[t] = row
        except FloatingPointError:
            block[t] = tuple(self.rounded(i, leaf) for i, leaf in enumerate(row))

    def rounded(self, column: int, leaf: Any) -> np.ndarray:
        """`leaf` on the host; for a column of floats, in its dtype, if the values fit that."""
        array, (dtype, _) = np.asarray(leaf), self._columns[column]
        if dtype.kind != "f" or array.dtype == dtype:
            return array
        return round_floats(f"Collector: a step's {self._labels[str(column)]}", array, dtype)

    def leaves(self, block: np.ndarray, time_axis: bool) -> Leaves:
        """The trajectory's leaves `[T, N, ...]`. Without `time_axis`, those of the first row."""
        if time_axis:
            return [np.ascontiguousarray(block[name]) for name in self._names]
        return [block[name][0] for name in self._names]

    def words(self, block: np.ndarray, time_axis: bool) -> np.ndarray:
        """The block as one plain array. Without `time_axis`, its first row."""
        words = self.dtype.itemsize // _WORD.itemsize
        return np.ndarray((len(block), words) if time_axis else words, _WORD, block)

    def unpacker(self, device: Any = None) -> Callable[..., Any]:
        """A jitted function from `words` to the leaves on a device, by one transfer.

        `jit` moves a NumPy argument several times quicker than `device_put` does.
        """
        if (unpack := self._unpackers.get(device)) is None:
            unpack = self._unpackers[device] = _unpacker(self._places, device)
        return unpack


@functools.lru_cache(maxsize=64)
def _unpacker(
    columns: tuple[tuple[np.dtype, tuple[int, ...], int], ...], device: Any
) -> Callable[..., Any]:
    def unpack(words: jax.Array) -> list[jax.Array]:
        return [from_words(words, *column) for column in columns]

    if device is None:
        return jax.jit(unpack)
    return jax.jit(unpack, in_shardings=single_device_sharding(device))
