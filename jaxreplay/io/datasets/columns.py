"""The arrays of a table, found by name and read a few rows at a time."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.io import streams
from jaxreplay.records import PyTree, Transition
from jaxreplay.validation.casting import cast_host_value


def problem(label: str, text: str) -> ValueError:
    return ValueError(f"load_dataset: in {label}, {text}")


@contextlib.contextmanager
def reading(label: str, text: str, *errors: type[BaseException]) -> Iterator[None]:
    """Reports a library's `errors` as a problem of the file."""
    try:
        yield
    except errors as error:
        if str(error).startswith("load_dataset: "):
            raise
        cause = str(error).split(" [source locations")[0]  # TensorStore appends pages of them.
        raise problem(label, f"{text}: {cause}") from error


def as_mapping(source: Any) -> Any:
    """A dict of the columns of a DataFrame, a Zarr group or a structured array. Others pass."""
    if isinstance(source, np.ndarray) and source.dtype.names:
        return {name: as_mapping(source[name]) for name in source.dtype.names}
    if hasattr(source, "keys") and not (isinstance(source, Mapping) or hasattr(source, "dtype")):
        return {name: as_mapping(source[name]) for name in source.keys()}  # noqa: SIM118
    return source


def as_array(label: str, name: str, node: Any) -> Any:
    """`node` if it can be sliced like a NumPy array, and otherwise a conversion."""
    node = node.to_numpy() if hasattr(node, "iloc") else node  # pandas may slice by label.
    node = node.tolist() if _holds_objects(node) else node
    if isinstance(getattr(node, "dtype", None), np.dtype) and hasattr(node, "shape"):
        return node
    text = f"the rows of {name!r} differ in shape (episodes go in a list, with a dict for each)"
    with reading(label, text, ValueError):
        if not isinstance(node, list) or not any(gaps := [x is None for x in node]):
            return np.asarray(node)
        fill = next((x for x in node if x is not None), 0.0)
        rows = np.ma.array([fill if x is None else x for x in node])
        rows[gaps] = np.ma.masked
        return rows


def _holds_objects(node: Any) -> bool:
    """Whether it is an array of Python objects that is in memory already."""
    return hasattr(node, "tolist") and getattr(getattr(node, "dtype", None), "kind", "") == "O"


@functools.cache
def _is_numeric(dtype: np.dtype) -> bool:
    return any(jnp.issubdtype(dtype, kind) for kind in (jnp.bool_, jnp.integer, jnp.floating))


class Column:
    """One array of a table, which may still be on disk. A masked row is one with no value."""

    def __init__(self, label: str, name: str, array: Any, is_id: bool = False) -> None:
        self.label, self.name = label, name
        self._array = array = as_array(label, name, array)
        shape, self.dtype = array.shape, array.dtype
        if not shape or not (is_id or _is_numeric(self.dtype)):
            fix = "Convert it"
            if self.dtype.hasobject:
                fix += " (for an .npz file that you trust, with np.load(path, allow_pickle=True))"
            elif not shape:
                fix = "If each dict is one step, gather them in one dict of lists"
            raise problem(
                label,
                f"{name!r} is {self.dtype} of shape {shape}, but a buffer holds only rows of "
                f"numbers, one for each step. {fix}. If it is not needed, pass ignore=[{name!r}].",
            )
        if not is_id:
            self.dtype = np.dtype(jax.dtypes.canonicalize_dtype(self.dtype.newbyteorder("=")))
        self.length, self.shape = shape[0], tuple(shape[1:])
        self.row_bytes = math.prod(self.shape) * self.dtype.itemsize

    def squeeze(self) -> None:
        """Reads `[n, 1]` as `[n]`."""
        self.shape = () if self.shape == (1,) else self.shape

    def rows(self, start: int, stop: int) -> np.ndarray:
        try:
            return np.asanyarray(self._array[start:stop])
        except OSError as error:
            raise problem(self.label, f"{self.name!r} is damaged: {error}") from error

    def stored(self, start: int, stop: int, keep: Any = ...) -> np.ndarray:
        """The rows that the mask `keep` selects, in the file's dtype. Each must have a value."""
        values = self.rows(start, stop)
        if np.ma.is_masked(kept := values[keep]):
            row = np.arange(start, start + len(values))[keep][np.nonzero(kept.mask)[0][0]]  # type: ignore[attr-defined]
            raise problem(self.label, f"{self.name!r} has no value in row {row}. Fill it in.")
        return np.asarray(kept).reshape(len(kept), *self.shape)

    def read(self, start: int, stop: int, keep: Any = ...) -> np.ndarray:
        """Rows, narrowed as JAX does."""
        values = self.stored(start, stop, keep)
        if values.dtype == self.dtype:
            return values
        values = values.astype(values.dtype.newbyteorder("="), copy=False)
        where = f"load_dataset: in {self.label}"
        return np.asarray(cast_host_value(where, repr(self.name), values, self.dtype))

    def among(self, allowed: tuple[int, ...], rule: str, keep: Any = ...) -> np.ndarray:
        """All rows, with 0 in those that `keep` leaves out. It raises if one is not `allowed`."""
        kept = self.stored(0, self.length, keep)
        values = np.zeros((self.length, *self.shape), kept.dtype)
        values[keep] = kept
        if values.dtype != bool and len(odd := np.argwhere(~np.isin(values, allowed))):
            raise problem(
                self.label,
                f"{self.name!r} holds {values[*odd[0]]} in row {odd[0, 0]}, but {rule}. Correct "
                "it, or choose another column with columns=.",
            )
        return values

    def flags(self, keep: Any = ...) -> np.ndarray:
        return np.asarray(self.among((0, 1), "flags are bools, or 0 and 1", keep) != 0)


def names_in(table: Mapping[str, Any]) -> list[Any]:
    """Its keys, but for those of a dict that hold None."""
    return [key for key in table if not isinstance(table, dict) or table[key] is not None]


def node_at(table: Mapping[str, Any], name: str) -> Any:
    """What `table` has at a name, in which "/" leads into a group. None if it has nothing."""
    if name in table:
        return table[name]
    group, _, rest = name.partition("/")
    if rest and group in table and isinstance(node := as_group(table[group]), Mapping):
        return node_at(node, rest)
    prefix = f"{name}/"  # as in D4RL's dicts, whose keys are paths
    return {x.removeprefix(prefix): table[x] for x in table if str(x).startswith(prefix)} or None


def as_group(node: Any) -> Any:
    """Turns a list or an array with a dict per step into a dict of lists. Anything else passes."""
    rows = node
    if _holds_objects(node):
        rows = np.ravel(node).tolist()
        if not node.shape and isinstance(rows[0], Mapping):
            return rows[0]  # as `np.load` gives a dict back
    if not isinstance(rows, list | tuple):
        return node
    if not all(x is None or isinstance(x, Mapping) for x in rows) or not any(rows):
        return node
    rows = [row or {} for row in rows]
    # An env may give a flag only where it is set, as Gym does `TimeLimit.truncated`.
    is_flag = {key: isinstance(x, bool | np.bool_) for row in rows for key, x in row.items()}
    return {k: [row.get(k, False if flag else None) for row in rows] for k, flag in is_flag.items()}


def wrapped(label: str, name: str, node: Any, ignores: Callable[[str], bool]) -> PyTree:
    """`node` with a `Column` for each array, but for the entries of a group that it `ignores`."""
    if not isinstance(node, tuple):
        node = as_group(node)
    if not isinstance(node, Mapping | tuple):
        return Column(label, name, node)
    keys = node if isinstance(node, Mapping) else range(len(node))
    paths = {key: f"{name}/{key}" for key in keys if ignores(name) or not ignores(f"{name}/{key}")}
    entries = {key: wrapped(label, path, node[key], ignores) for key, path in paths.items()}
    return entries if isinstance(node, Mapping) else tuple(entries.values())


def concatenated(pieces: list[Any]) -> np.ndarray:
    """Rows in one array, which keeps their masks."""
    join: Any = np.ma.concatenate if any(map(np.ma.isMaskedArray, pieces)) else np.concatenate
    return join(pieces)


def leaves(tree: PyTree) -> list[Column]:
    return [tree] if isinstance(tree, Column) else jax.tree.leaves(tree)


def read(tree: PyTree, start: int, stop: int, keep: Any = ...) -> PyTree:
    if isinstance(tree, Column):
        return tree.read(start, stop, keep)
    return jax.tree.map(lambda column: column.read(start, stop, keep), tree)


def require_length(label: str, tree: PyTree, like: Column, more: int = 0) -> None:
    for column in leaves(tree):
        if column.length != like.length + more:
            raise problem(
                label,
                f"the columns are of unequal length: {column.name!r} has {column.length} rows, "
                f"but {like.name!r} has {like.length}. Each needs one row per step.",
            )


# What `load_dataset` was told about the files, and what a pass over them has to report.


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of `load_dataset` that bear on reading, once they are checked."""

    format: str | None = None
    columns: Mapping[str, str | Sequence[str] | None] = dataclasses.field(default_factory=dict)
    extras: Mapping[str, str | None] = dataclasses.field(default_factory=dict)
    """Each column to keep, and the observation whose row is read. None is the action's row."""
    ignore: Sequence[str] = ()
    time_limit: float | None = None
    final_obs: str | None = None
    first_row: str | None = None
    image_size: tuple[int, int] | None = None
    depth: int | None = None
    """The most frames in an observation, if the buffer must hold every step as it is."""

    def lacks(self, role: str) -> bool:
        """Whether `columns` says that no column has this role."""
        return role in self.columns and self.columns[role] is None

    def ignores(self, name: str) -> bool:
        return any(is_within(name, x) for x in self.ignore)


def is_within(name: str, group: str) -> bool:
    """Whether a column is `group` or one of its entries."""
    return f"{name}/".startswith(f"{group}/")


@dataclasses.dataclass
class Pass:
    """One pass over a dataset, and what it learns that no one table shows."""

    decodes: bool = True
    """If false, a camera's pictures are read as zeros."""
    formats: set[str] = dataclasses.field(default_factory=set)
    unmet: set[str] = dataclasses.field(default_factory=set)
    """The names in `ignore` that no table has had so far."""
    rewarded: dict[bool, str] = dataclasses.field(default_factory=dict)
    """The label of a table that has rewards, and of one that has none."""
    dropped: int = 0
    """Steps with no final observation."""
    discounts: bool = False
    """Whether a discount said more than the flags do."""
    unfinished: int = 0
    """The steps so far of the episode in which the last file or group stopped."""


# `Block`: the form in which every source yields its steps.


class Block(NamedTuple):
    """Consecutive steps, with leaves `[T, ...]`."""

    label: str
    """How messages name the place of its first step."""
    steps: Transition
    first: np.ndarray


def joined(blocks: Iterable[Block]) -> Iterator[Block]:
    """Joins small blocks that are alike, so that later stages pay by the byte."""
    label, form, room = "", None, 0
    waiting: list[list[np.ndarray]] = []

    def whole(structure: Any) -> Block:
        leaves = (
            waiting[0] if len(waiting) == 1 else map(np.concatenate, zip(*waiting, strict=True))
        )
        return Block(label, *structure.unflatten(leaves))

    for block in blocks:
        leaves, structure = jax.tree.flatten(block[1:])
        own = structure, [(x.shape[1:], x.dtype) for x in leaves]
        if form is not None and (own != form or len(block.first) > room):
            yield whole(form[0])
            waiting = []
        if not waiting:
            label, form = block.label, own
            room = streams.chunk_length(sum(x[:1].nbytes for x in leaves))
        room -= len(block.first)
        if room < len(block.first):  # Another like it would not fit.
            waiting.append(leaves)
            yield whole(structure)
            waiting, form = [], None
        else:  # The source may reuse its arrays for the next episode.
            waiting.append([x.copy() for x in leaves])
    if form is not None:
        yield whole(form[0])
