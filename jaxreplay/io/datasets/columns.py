"""The basics of reading a dataset: its columns, the user's options, and blocks of steps."""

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
from jaxreplay.io.datasets.choosing import EpisodeChoice
from jaxreplay.records import PyTree, Transition
from jaxreplay.validation.casting import to_stored


def dataset_error(label: str, text: str, where: str = "load_dataset") -> ValueError:
    """Returns the error for a problem in the file, group or episode that `label` names."""
    return ValueError(f"{where}: in {label}, {text}")


@contextlib.contextmanager
def reporting_errors(
    label: str, text: str, *errors: type[BaseException], where: str = "load_dataset"
) -> Iterator[None]:
    """Re-raises a library's `errors` as a `dataset_error` that begins with `text`."""
    try:
        yield
    except errors as error:
        if str(error).startswith(("load_dataset: ", f"{where}: ")):
            raise
        cause = str(error).split(" [source locations")[0]  # TensorStore appends pages of them.
        raise dataset_error(label, f"{text}: {cause}", where) from error


def as_mapping(source: Any) -> Any:
    """Turns a DataFrame, a Zarr group or a structured array into a dict. Returns others as is."""
    if isinstance(source, np.ndarray) and source.dtype.names:
        return {name: as_mapping(source[name]) for name in source.dtype.names}
    if hasattr(source, "keys") and not (isinstance(source, Mapping) or hasattr(source, "dtype")):
        return {name: as_mapping(source[name]) for name in source.keys()}  # noqa: SIM118
    return source


def as_array(label: str, name: str, node: Any) -> Any:
    """Returns `node` if it can be sliced like a NumPy array, and otherwise converts it to one."""
    node = node.to_numpy() if hasattr(node, "iloc") else node  # pandas may slice by label.
    node = node.tolist() if _holds_objects(node) else node
    if isinstance(getattr(node, "dtype", None), np.dtype) and hasattr(node, "shape"):
        return node
    text = f"the rows of {name!r} differ in shape (episodes go in a list, with a dict for each)"
    with reporting_errors(label, text, ValueError):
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
            raise dataset_error(
                label,
                f"{name!r} is {self.dtype} of shape {shape}, but a buffer holds only rows of "
                f"numbers, one for each step. {fix}. If it is not needed, pass ignore=[{name!r}].",
            )
        if not is_id:
            self.dtype = np.dtype(jax.dtypes.canonicalize_dtype(self.dtype.newbyteorder("=")))
        self.length, self.shape = shape[0], tuple(shape[1:])
        self.row_bytes = math.prod(self.shape) * self.dtype.itemsize

    def squeeze(self) -> None:
        """Makes a column of `[n, 1]` read as `[n]`."""
        self.shape = () if self.shape == (1,) else self.shape

    def rows(self, start: int, stop: int) -> np.ndarray:
        try:
            return np.asanyarray(self._array[start:stop])
        except OSError as error:
            raise dataset_error(self.label, f"{self.name!r} is damaged: {error}") from error

    def read_raw(self, start: int, stop: int, keep: Any = ...) -> np.ndarray:
        """Reads the rows that the mask `keep` selects, in the file's dtype. Raises for a gap."""
        values = self.rows(start, stop)
        if np.ma.is_masked(kept := values[keep]):
            row = np.arange(start, start + len(values))[keep][np.nonzero(kept.mask)[0][0]]  # type: ignore[attr-defined]
            raise dataset_error(self.label, f"{self.name!r} has no value in row {row}. Fill it in.")
        return np.asarray(kept).reshape(len(kept), *self.shape)

    def read(self, start: int, stop: int, keep: Any = ...) -> np.ndarray:
        """Reads rows in the dtype that JAX uses for them, such as float32 for float64."""
        values = self.read_raw(start, stop, keep)
        if values.dtype == self.dtype:
            return values
        return to_stored(f"load_dataset: in {self.label}: {self.name!r}", values, self.dtype)

    def values_among(self, allowed: tuple[int, ...], rule: str, keep: Any = ...) -> np.ndarray:
        """Reads all rows, with 0 where `keep` is false. Raises for a value not in `allowed`."""
        kept = self.read_raw(0, self.length, keep)
        values = np.zeros((self.length, *self.shape), kept.dtype)
        values[keep] = kept
        if values.dtype != bool and len(invalid := np.argwhere(~np.isin(values, allowed))):
            raise dataset_error(
                self.label,
                f"{self.name!r} holds {values[*invalid[0]]} in row {invalid[0, 0]}, but {rule}. "
                "Correct it, or choose another column with columns=.",
            )
        return values

    def flags(self, keep: Any = ...) -> np.ndarray:
        return np.asarray(self.values_among((0, 1), "flags are bools, or 0 and 1", keep) != 0)


def names_in(table: Mapping[str, Any]) -> list[Any]:
    """Returns a table's keys, except those at which a dict holds None."""
    return [key for key in table if not isinstance(table, dict) or table[key] is not None]


def node_at(table: Mapping[str, Any], name: str) -> Any:
    """Returns the array or group at `name`, in which "/" leads into a group, or None."""
    if name in table:
        return table[name]
    group, _, rest = name.partition("/")
    if rest and group in table and isinstance(node := as_group(table[group]), Mapping):
        return node_at(node, rest)
    prefix = f"{name}/"  # as in D4RL's dicts, whose keys are paths
    return {x.removeprefix(prefix): table[x] for x in table if str(x).startswith(prefix)} or None


def as_group(node: Any) -> Any:
    """Turns a list or array with a dict per step into a dict of lists. Returns others as is."""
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


def as_columns(label: str, name: str, node: Any, ignores: Callable[[str], bool]) -> PyTree:
    """Wraps each array under `node` in a `Column`, leaving out the entries that it `ignores`."""
    if not isinstance(node, tuple):
        node = as_group(node)
    if not isinstance(node, Mapping | tuple):
        return Column(label, name, node)
    keys = node if isinstance(node, Mapping) else range(len(node))
    paths = {key: f"{name}/{key}" for key in keys if ignores(name) or not ignores(f"{name}/{key}")}
    entries = {key: as_columns(label, path, node[key], ignores) for key, path in paths.items()}
    return entries if isinstance(node, Mapping) else tuple(entries.values())


def concatenate_rows(pieces: list[Any]) -> np.ndarray:
    """Joins arrays of rows, and keeps their masks."""
    join: Any = np.ma.concatenate if any(map(np.ma.isMaskedArray, pieces)) else np.concatenate
    return join(pieces)


def leaves(tree: PyTree) -> list[Column]:
    return [tree] if isinstance(tree, Column) else jax.tree.leaves(tree)


def read(tree: PyTree, start: int, stop: int, keep: Any = ...) -> PyTree:
    if isinstance(tree, Column):
        return tree.read(start, stop, keep)
    return jax.tree.map(lambda column: column.read(start, stop, keep), tree)


def require_length(label: str, tree: PyTree, like: Column, extra_rows: int = 0) -> None:
    """Raises unless every column in `tree` has `extra_rows` more rows than `like`."""
    for column in leaves(tree):
        if column.length != like.length + extra_rows:
            raise dataset_error(
                label,
                f"the columns are of unequal length: {column.name!r} has {column.length} rows, "
                f"but {like.name!r} has {like.length}. Each needs one row per step.",
            )


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of `load_dataset` that affect reading."""

    format: str | None = None
    columns: Mapping[str, str | Sequence[str] | None] = dataclasses.field(default_factory=dict)
    extras: Mapping[str, str | None] = dataclasses.field(default_factory=dict)
    """Each column to keep, and whose row to read: "obs", "next_obs", or None for the action's."""
    ignore: Sequence[str] = ()
    time_limit: float | None = None
    final_obs: str | None = None
    first_row: str | None = None
    episodes: frozenset[int] | None = None
    image_size: tuple[int, int] | None = None
    decode: bool = True
    depth: int | None = None
    """The deepest frame stack, if the buffer must hold every step uncompressed. Otherwise None."""

    def lacks(self, role: str) -> bool:
        """Whether `columns` says that no column has this role."""
        return role in self.columns and self.columns[role] is None

    def ignores(self, name: str) -> bool:
        return any(is_within(name, x) for x in self.ignore)


def is_within(name: str, group: str) -> bool:
    """Whether a column is `group` or one of its entries."""
    return f"{name}/".startswith(f"{group}/")


@dataclasses.dataclass
class ReadPass:
    """One pass over a dataset, and what it has found so far across all tables."""

    decodes: bool = True
    """If false, a camera's pictures are read as zeros."""
    formats: set[str] = dataclasses.field(default_factory=set)
    unmatched_ignores: set[str] = dataclasses.field(default_factory=set)
    """The names in `ignore` that no table has had so far."""
    label_by_has_rewards: dict[bool, str] = dataclasses.field(default_factory=dict)
    """The label of a table that has rewards, and of one that has none."""
    choice: EpisodeChoice = dataclasses.field(default_factory=EpisodeChoice)
    unfinished_steps: int = 0
    """The steps so far of the episode in which the last file or group stopped."""


class StepBlock(NamedTuple):
    """Consecutive steps, with leaves `[T, ...]`. Every source yields its steps as these."""

    label: str
    """How messages name the place of its first step."""
    steps: Transition
    first: np.ndarray


def join_small_blocks(blocks: Iterable[StepBlock]) -> Iterator[StepBlock]:
    """Joins consecutive small blocks of one structure, to save the overhead of each."""
    label, form, free_steps = "", None, 0
    waiting: list[list[np.ndarray]] = []

    def combined(structure: Any) -> StepBlock:
        leaves = (
            waiting[0] if len(waiting) == 1 else map(np.concatenate, zip(*waiting, strict=True))
        )
        return StepBlock(label, *structure.unflatten(leaves))

    for block in blocks:
        leaves, structure = jax.tree.flatten(block[1:])
        own = structure, [(x.shape[1:], x.dtype) for x in leaves]
        if form is not None and (own != form or len(block.first) > free_steps):
            yield combined(form[0])
            waiting = []
        if not waiting:
            label, form = block.label, own
            free_steps = streams.chunk_length(sum(x[:1].nbytes for x in leaves))
        free_steps -= len(block.first)
        if free_steps < len(block.first):  # Another like it would not fit.
            waiting.append(leaves)
            yield combined(structure)
            waiting, form = [], None
        else:  # The source may reuse its arrays for the next episode.
            waiting.append([x.copy() for x in leaves])
    if form is not None:
        yield combined(form[0])
