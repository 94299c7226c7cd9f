"""The arrays of a table, found by name and read a few rows at a time."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.io.datasets.marker_names import FLAG_KINDS, kind_of
from jaxreplay.records import PyTree
from jaxreplay.validation.casting import cast_host_value


def problem(label: str, text: str) -> ValueError:
    return ValueError(f"load_dataset: in {label}, {text}")


def as_array(label: str, name: str, node: Any) -> Any:
    """`node` if it can be sliced like a NumPy array, and otherwise a conversion."""
    if _holds_objects(node):
        with contextlib.suppress(ValueError):
            if is_numeric((numbers := np.asarray(node.tolist())).dtype):
                return numbers
    if isinstance(getattr(node, "dtype", None), np.dtype) and hasattr(node, "shape"):
        return node
    try:
        return np.asarray(node)
    except ValueError as error:
        raise problem(label, f"the rows of {name!r} differ in shape.") from error


def _holds_objects(node: Any) -> bool:
    """Whether it is an array of Python objects that is in memory already."""
    return hasattr(node, "tolist") and getattr(getattr(node, "dtype", None), "kind", "") == "O"


@functools.cache
def is_numeric(dtype: np.dtype) -> bool:
    return any(jnp.issubdtype(dtype, kind) for kind in (jnp.bool_, jnp.integer, jnp.floating))


class Column:
    """One array of a table, which may still be on disk."""

    def __init__(self, label: str, name: str, array: Any) -> None:
        self.label, self.name = label, name
        self._array = array = as_array(label, name, array)
        shape, dtype = array.shape, array.dtype
        if not shape or not is_numeric(dtype):
            raise problem(
                label,
                f"{name!r} is {dtype} of shape {shape}, but must be rows of numbers. "
                "Choose another column with columns=.",
            )
        self.length, self.shape = shape[0], tuple(shape[1:])
        self.dtype = np.dtype(jax.dtypes.canonicalize_dtype(dtype.newbyteorder("=")))
        self.row_bytes = math.prod(self.shape) * self.dtype.itemsize

    def squeeze(self) -> None:
        """Reads `[n, 1]` as `[n]`."""
        self.shape = () if self.shape == (1,) else self.shape

    def stored(self, start: int, stop: int) -> np.ndarray:
        """Rows, as the file has them."""
        try:
            return np.asarray(self._array[start:stop])
        except OSError as error:
            raise problem(self.label, f"{self.name!r} is damaged: {error}") from error

    def read(self, start: int, stop: int) -> np.ndarray:
        """Rows, narrowed as JAX does."""
        values = self.stored(start, stop)
        if values.dtype != self.dtype:
            values = values.astype(values.dtype.newbyteorder("="), copy=False)
            where = f"load_dataset: in {self.label}"
            values = cast_host_value(where, repr(self.name), values, self.dtype)
        return values.reshape(len(values), *self.shape)

    def scalars(self) -> np.ndarray:
        """All rows, as `[n]` in the file's dtype."""
        if math.prod(self.shape) != 1:
            raise problem(
                self.label,
                f"{self.name!r} has rows of shape {self.shape}, but must have one flag per row. "
                "If the first axis counts episodes, pass them as a list of dicts.",
            )
        return self.stored(0, self.length).reshape(-1)

    def among(self, allowed: tuple[int, ...], rule: str) -> np.ndarray:
        """All rows, as `[n]`. It raises if one is not `allowed`."""
        values = self.scalars()
        if values.dtype != bool and (odd := np.flatnonzero(~np.isin(values, allowed))).size:
            raise problem(
                self.label,
                f"{self.name!r} holds {values[odd[0]]} in row {odd[0]}, but {rule}. Correct it, "
                "or choose another column with columns=.",
            )
        return values

    def flags(self) -> np.ndarray:
        """All rows, as `[n]` bools."""
        return np.asarray(self.among((0, 1), "flags are bools, or 0 and 1") != 0)


def node_at(table: Mapping[str, Any], name: str) -> Any:
    """What `table` has at a name, in which "/" leads into a group. None if it has nothing."""
    if name in table:
        return table[name]
    node: Any = table
    for key in name.split("/"):
        node = by_column(list(node) if isinstance(node, tuple) else node)
        if not isinstance(node, Mapping) or key not in node:
            return None
        node = node[key]
    return node


def by_column(node: Any) -> Any:
    """Turns a list or an array with a dict per step into a dict of lists. Anything else passes."""
    rows = np.ravel(node).tolist() if _holds_objects(node) else node
    if _holds_objects(node) and not node.shape and isinstance(rows[0], Mapping):
        return rows[0]  # as `np.load` gives a dict back
    if not isinstance(rows, list) or not all(x is None or isinstance(x, Mapping) for x in rows):
        return node
    if all(x is None for x in rows):
        return node
    rows = [row or {} for row in rows]
    # An env may give a flag only where it is set, as Gym does `TimeLimit.truncated`.
    flags = {key: False for row in rows for key, x in row.items() if _is_flag(key, x)}
    fills = dict.fromkeys(rows[0]) | flags
    return {key: [row.get(key, fill) for row in rows] for key, fill in fills.items()}


def _is_flag(key: Any, value: Any) -> bool:
    if isinstance(value, bool | np.bool_):
        return True
    is_number = isinstance(value, int | float | np.number)
    return is_number and kind_of(str(key)) in FLAG_KINDS


def named(
    label: str, table: Mapping[str, Any], name: str, on_text: Callable[[str], None] | None = None
) -> PyTree:
    """The `Column`s at a name. With `on_text`, a group's text entries go to it and are left out."""
    if (node := node_at(table, name)) is None:
        raise problem(label, f"there is no column {name!r}. It has {sorted(map(str, table))}.")
    return wrapped(label, name, node, on_text)


def wrapped(label: str, name: str, node: Any, on_text: Callable[[str], None] | None) -> PyTree:
    """`node` with a `Column` for each array."""

    def entries(pairs: Any) -> dict[Any, PyTree]:
        kept = {}
        for key, entry in pairs:
            path, entry = f"{name}/{key}".lstrip("/"), by_column(entry)
            if on_text is not None and not isinstance(entry, Mapping | tuple):
                entry = as_array(label, path, entry)
                if _is_text(entry):
                    on_text(path)
                    continue
            kept[key] = wrapped(label, path, entry, on_text)
        return kept

    node = by_column(node)
    if isinstance(node, Mapping):
        return entries(node.items())
    if isinstance(node, tuple):
        return tuple(entries(enumerate(node)).values())
    return Column(label, name, node)


def _is_text(array: Any) -> bool:
    if array.dtype.kind == "O" and array.shape and array.shape[0]:
        return isinstance(array[0:1].flat[0], str | bytes)
    return array.dtype.kind in "SUT"


def leaves(tree: PyTree) -> list[Column]:
    return [tree] if isinstance(tree, Column) else jax.tree.leaves(tree)


def read(tree: PyTree, start: int, stop: int) -> PyTree:
    if isinstance(tree, Column):
        return tree.read(start, stop)
    return jax.tree.map(lambda column: column.read(start, stop), tree)


def require_length(label: str, tree: PyTree, like: Column, more: int = 0) -> None:
    for column in leaves(tree):
        if column.length != like.length + more:
            raise problem(
                label,
                f"the columns are of unequal length: {column.name!r} has {column.length} rows, "
                f"but {like.name!r} has {like.length}. Each needs one row per step.",
            )
