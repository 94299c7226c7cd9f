"""`Table`: one file, group or dict, with its format and the column of each role."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay.io.datasets import columns, formats, roles
from jaxreplay.io.datasets.columns import Column, Options, leaves, problem
from jaxreplay.io.datasets.formats import FLAGS
from jaxreplay.io.streams import CHUNK_BYTES, require_memory
from jaxreplay.records import PyTree


class Origin(NamedTuple):
    """What the source knows of a table, beyond its columns."""

    label: str
    """How messages name it."""
    format: str | None = None
    """The format of the files that hold it."""
    place: str = ""
    """As in `formats.Outline`."""
    exact: bool = False
    """Whether a column of `[n, 1]` integers is known to be meant so."""
    shard: bool = False
    """Whether it is one of several files or groups, and so could go on from the one before."""
    beside: tuple[str, ...] = ()
    """The arrays of its file that are in no episode's group, and are not ignored."""
    run_length: int | None = None
    """The rows of each env, if it holds those of several, one after another."""
    rows_in_all: int | None = None
    """The rows of the whole dataset, if that is known and has cameras."""


class Table:
    """One episode, or the flat columns of many. Making it checks shapes, and reads no values.

    Attributes:
        found: The `Column`, or pytree of them, of each role that it has.
        rows: How many actions it has, placeholders included.
        markers: The roles among `found` that show where episodes meet.
        has_finals: Whether the observation after an episode's last step is in `obs`.
        agents: The shape of a row's flags: `()`, or `(A,)` if each agent has its own.
    """

    def __init__(self, origin: Origin, arrays: Mapping[str, Any], options: Options) -> None:
        self.origin, self.arrays, self.options, self.label = origin, arrays, options, origin.label
        outline = formats.Outline.of(arrays, options, origin.place)
        entry = formats.recognise(self.label, outline, origin.format)
        if entry is not formats.GENERIC:
            self.label += f" (read as {entry.name})"
        self.names = roles.column_names(arrays, entry, options)
        self.found = found = {role: self._role(role) for role in self.names}
        for role in [x for x in roles.GROUPS if x in found and not leaves(found[x])]:
            del found[role], self.names[role]

        lengths = [x.length for role in ("obs", "action") for x in leaves(found.get(role))[:1]]
        longer = len(lengths) == 2 and lengths[0] == lengths[1] + 1 and "next_obs" not in found
        marks_last_rows = not found.keys().isdisjoint({"last", "not_last", "step_type"})
        only_rows = not longer and "next_obs" not in found
        self.format = formats.aligned(entry, options, marks_last_rows, only_rows)
        roles.require_none_open(
            self.label, arrays, origin.beside, self.names, self.format, options, longer
        )
        self.markers = [role for role in (*roles.MARKERS, "not_last") if role in found]
        self.has_finals = longer or self.format.final_rows
        kept = [x for x in entry.extras if x in arrays and not options.ignores(x)]
        self.extras = {name: self._named(name) for name in (*kept, *options.extras)}

        like = leaves(found.get("reward") or found["action"])[0]
        self.rows = like.length
        for role, tree in found.items():
            for column in leaves(tree):
                if role not in roles.GROUPS or (not origin.exact and column.dtype.kind in "iub"):
                    column.squeeze()
            columns.require_length(self.label, tree, like, int(longer and role == "obs"))
        for column in leaves(self.extras):
            columns.require_length(self.label, column, like, longer and column.length > self.rows)
        self.agents = self._shape_of_flags()
        if "next_obs" in found:
            self._require_alike(found["obs"], found["next_obs"])
        self.row_bytes = sum(x.row_bytes for x in leaves((found, self.extras)))
        self._require_room()

    def run_ends(self) -> np.ndarray:
        """`[rows]` bool: where the recording of an env stops."""
        ends, length = np.zeros(self.rows, bool), self.origin.run_length or self.rows
        ends[length - 1 :: length] = True
        return ends

    def _named(self, name: str, is_id: bool = False) -> PyTree:
        if (node := columns.node_at(self.arrays, name)) is None:
            has = sorted(map(str, self.arrays))
            raise problem(self.label, f"there is no column {name!r}. It has {has}.")
        if is_id:
            return Column(self.label, name, node, is_id)
        return columns.wrapped(self.label, name, node, self.options.ignores)

    def _role(self, role: str) -> PyTree:
        if isinstance(name := self.names[role], str):
            tree = self._named(name, role == "episode")
            if role in roles.GROUPS or isinstance(tree, Column):
                return tree
            raise problem(self.label, f"the {role} is a group. Choose one of it with columns=.")
        keys = roles.listed(self.names.get("obs")) if role == "next_obs" else name
        keys = keys if len(keys) == len(name) else name
        return {key: self._named(x) for key, x in zip(keys, name, strict=True)}

    def _shape_of_flags(self) -> tuple[int, ...]:
        """Only in a Vault is the first axis known to be time, and so a second one the agents."""
        flags = {
            role: self.found[role] for role in (*sorted(FLAGS), *self.markers) if role in self.found
        }
        agents = max((x.shape[:1] for role, x in flags.items() if role in FLAGS), default=())
        agents = agents if self.origin.place == "vault" else ()
        for role, column in flags.items():
            if role != "episode" and column.shape not in ((), agents if role in FLAGS else ()):
                raise problem(
                    self.label,
                    f"{column.name!r} has rows of shape {column.shape}, but must have one flag per "
                    "row. If an axis counts episodes or envs, pass a list with a dict for each.",
                )
        return tuple(agents)

    def _require_alike(self, obs: PyTree, next_obs: PyTree) -> None:
        forms = [jax.tree.map(lambda x: (x.dtype, x.shape), x) for x in (obs, next_obs)]
        if forms[0] != forms[1]:
            a, b = (jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", x) for x in (obs, next_obs))
            raise problem(
                self.label,
                f"the observations are {a}, but the next ones are {b}. Choose others with "
                "columns={'next_obs': ...}, or none with columns={'next_obs': None}.",
            )

    def _require_room(self) -> None:
        obs, action = (sum(x.row_bytes for x in leaves(self.found[k])) for k in ("obs", "action"))
        depth, rows = self.options.depth, self.origin.rows_in_all or self.rows
        size = rows * (16 + (0 if depth is None else obs // depth + action)) + self.row_bytes
        if size > CHUNK_BYTES:
            fix = "Check the file, or pass frame_stack= or a smaller capacity=."
            if self.origin.rows_in_all:
                fix = "Pass a smaller image_size=, or leave cameras out with ignore=."
            require_memory("load_dataset", f"the {rows:,} rows of {self.label}", size, fix)
