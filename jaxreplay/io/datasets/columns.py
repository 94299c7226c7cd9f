"""Finds the columns of a table, whatever they are called, and reads them a few rows at a time."""

import math
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.records import PyTree
from jaxreplay.validation.casting import cast_host_value

NAMES = {
    "obs": ("observations", "observation", "obs"),
    "action": ("actions", "action", "acts", "act"),
    "reward": ("rewards", "reward", "rews", "rew"),
    "next_obs": ("next_observations", "next_observation", "next_obs", "obs_next"),
    "terminated": ("terminals", "terminal", "terminations", "termination", "terminated"),
    "truncated": ("timeouts", "timeout", "truncations", "truncation", "truncated"),
    "done": ("dones", "done"),
    "discount": ("discounts", "discount"),
}
"""The usual names of each role."""
_FALLBACKS = {"obs": ("states", "state"), "next_obs": ("next_states", "next_state")}
"""Names that count only if there is no `obs`: beside one, they are the simulator's state."""
REQUIRED = ("obs", "action", "reward")


def problem(label: str, text: str) -> ValueError:
    return ValueError(f"load_dataset: in {label}, {text}")


class Column:
    """One array of a table, which may still be on disk."""

    def __init__(self, label: str, name: str, array: Any) -> None:
        self.label, self.name, self._array = label, name, array
        if not (hasattr(array, "dtype") and hasattr(array, "shape")):
            try:
                self._array = array = np.asarray(array)
            except ValueError as error:
                raise problem(label, f"the rows of {name!r} differ in shape.") from error
        if not isinstance(array.dtype, np.dtype):  # such as a tensor
            self._array = array = np.asarray(array)
        kinds = (jnp.bool_, jnp.integer, jnp.floating)
        if not array.shape or not any(jnp.issubdtype(array.dtype, kind) for kind in kinds):
            raise problem(
                label,
                f"{name!r} is {array.dtype} of shape {array.shape}, but must be rows of numbers. "
                "Choose another column with columns=.",
            )
        self.length, self.shape = array.shape[0], tuple(array.shape[1:])
        self.dtype = np.dtype(jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("=")))
        self.row_bytes = math.prod(self.shape) * self.dtype.itemsize

    def squeeze(self) -> None:
        """Reads `[n, 1]` as `[n]`."""
        self.shape = () if self.shape == (1,) else self.shape

    def read(self, start: int, stop: int) -> np.ndarray:
        """Rows, narrowed as JAX does."""
        try:
            values = np.asarray(self._array[start:stop])
        except OSError as error:
            raise problem(self.label, f"{self.name!r} is damaged: {error}") from error
        if values.dtype != self.dtype:
            values = values.astype(values.dtype.newbyteorder("="), copy=False)
            where = f"load_dataset: in {self.label}"
            values = cast_host_value(where, repr(self.name), values, self.dtype)
        return values.reshape(len(values), *self.shape)

    def flags(self) -> np.ndarray:
        """All rows, as `[n]` bools."""
        if self.shape not in ((), (1,)):
            raise problem(
                self.label,
                f"{self.name!r} has rows of shape {self.shape}, but must have one flag per row. "
                "If the first axis counts episodes, pass them as a list of dicts.",
            )
        values = self.read(0, self.length).reshape(-1)
        if (odd := np.flatnonzero((values != 0) & (values != 1))).size:
            raise problem(
                self.label,
                f"{self.name!r} holds {values[odd[0]]} in row {odd[0]}, but flags are bools, or 0 "
                "and 1. Correct it, or choose another column with columns=.",
            )
        return np.asarray(values != 0)


def find(label: str, table: Mapping[str, Any], chosen: Mapping[str, str | None]) -> dict[str, Any]:
    """The `Column`, or pytree of them, of each role that the table has."""
    taken = set(chosen.values())
    keys = [key for key in table if isinstance(key, str) and key not in taken]

    def among(names: tuple[str, ...]) -> list[str]:
        return [key for key in keys if key.lower() in names and table[key] is not None]

    usual = NAMES if "obs" in chosen or among(NAMES["obs"]) else NAMES | _FALLBACKS
    found = {}
    for role, names in usual.items():
        matches = among(names) if role not in chosen else [x for x in [chosen[role]] if x]
        if len(matches) > 1:
            raise problem(
                label,
                f"both {matches[0]!r} and {matches[1]!r} could be the {role}. "
                f"Choose with columns={{{role!r}: {matches[0]!r}}}.",
            )
        if matches:
            found[role] = named(label, table, matches[0])
        elif role in REQUIRED:
            raise problem(
                label,
                f"there is no column {NAMES[role][0]!r}. It has {sorted(map(str, table))}. "
                f"Name it with columns={{{role!r}: ...}}.",
            )
    if not {"terminated", "done"} & {*found, *chosen}:
        for key in filter(re.compile("termin|done", re.IGNORECASE).search, keys):
            raise problem(
                label,
                f"no column has a usual name for terminations, but {key!r} may hold them. Pass "
                f"columns={{'terminated': {key!r}}}, or None in its place if there are none.",
            )
    for role in found.keys() - {"obs", "next_obs", "action"}:
        if not isinstance(found[role], Column):
            raise problem(label, f"the {role} is a group. Choose one array of it with columns=.")
    return found


def named(label: str, table: Mapping[str, Any], name: str) -> PyTree:
    """The `Column`s at a name, in which "/" leads into a group."""
    node: Any = table
    for key in [name] if name in table else name.split("/"):
        if not isinstance(node, Mapping) or key not in node:
            raise problem(label, f"there is no column {name!r}. It has {sorted(map(str, table))}.")
        node = node[key]
    return _wrapped(label, name, node)


def _wrapped(label: str, name: str, node: Any) -> PyTree:
    if isinstance(node, list) and node and isinstance(node[0], Mapping):  # a dict per step
        node = {key: [row[key] for row in node] for key in node[0]}
    if isinstance(node, Mapping):
        return {key: _wrapped(label, f"{name}/{key}", node[key]) for key in node}
    if isinstance(node, tuple):
        return tuple(_wrapped(label, f"{name}/{i}", x) for i, x in enumerate(node))
    return Column(label, name, node)


def read(tree: PyTree, start: int, stop: int) -> PyTree:
    return jax.tree.map(lambda column: column.read(start, stop), tree)


def require_length(label: str, tree: PyTree, like: Column, more: int = 0) -> None:
    for column in jax.tree.leaves(tree):
        if column.length != like.length + more:
            raise problem(
                label,
                f"the columns are of unequal length: {column.name!r} has {column.length} rows, "
                f"but {like.name!r} has {like.length}. Each needs one row per step.",
            )
