"""`Table`: one file, group or dict, with its format and the column of each role."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay.io.datasets import columns, formats, roles
from jaxreplay.io.datasets.columns import Column, leaves, problem
from jaxreplay.io.datasets.findings import Findings
from jaxreplay.io.datasets.options import Options
from jaxreplay.io.limits import require_memory
from jaxreplay.io.streams import CHUNK_BYTES
from jaxreplay.records import PyTree

_GROUPS = ("obs", "next_obs", "action")


class Origin(NamedTuple):
    """What the source knows of a table, beyond its columns."""

    label: str
    """How messages name it."""
    episode: bool = False
    """Whether it is taken for one episode, unless its columns show several."""
    exact: bool = False
    """Whether a column of `[n, 1]` integers is known to be meant so."""
    format: str | None = None
    """The format of the file that holds it."""
    run_length: int | None = None
    """The rows of each env, if it holds those of several, one after another."""
    shard: bool = False
    """Whether it is one of several files or groups, and so could go on from the one before."""


class Table:
    """One episode, or the flat columns of many. Making it checks shapes, and reads no values.

    Attributes:
        found: The `Column`, or pytree of them, of each role that it has.
        rows: How many actions it has, placeholders included.
        markers: The roles among `found` that show where episodes meet.
        has_finals: Whether the observation after an episode's last step is in `obs`.
    """

    def __init__(
        self, origin: Origin, arrays: Mapping[str, Any], options: Options, findings: Findings
    ) -> None:
        self.origin, self.arrays, self.options = origin, arrays, options
        self.label, self._findings = origin.label, findings
        self.names = roles.column_names(self.label, arrays, options.columns)
        self.found = found = {role: self._column(role) for role in self.names}
        if not leaves(found.get("action")):
            raise roles.absent(self.label, arrays, "action")
        like = leaves(found.get("reward") or found["action"])[0]
        self.rows = like.length
        longer = [x.length for x in leaves(found.get("obs"))[:1]] == [self.rows + 1]
        longer &= "next_obs" not in found

        keys = frozenset(x for x in arrays if isinstance(x, str) and not self._is_ignored(x))
        self.outline = formats.Outline(keys, frozenset(found), origin.episode, longer)
        self.format = formats.recognise(self.outline, options, origin.format)
        findings.formats.add(self.format.name)
        self._take_the_formats_columns()
        if self.format is not formats.GENERIC:
            self.label = f"{origin.label} (read as {self.format.name})"
        self._require_the_formats_columns()
        self.markers = [role for role in (*roles.MARKERS, "not_last") if role in found]
        self.has_finals = longer or self.format.final_rows
        self.extras = {name: columns.named(self.label, arrays, name) for name in options.extras}

        for role, tree in found.items():
            for column in leaves(tree):
                integers = not origin.exact and column.dtype.kind in "iub"
                if integers or role in ("reward", "discount"):
                    column.squeeze()
            columns.require_length(self.label, tree, like, int(longer and role == "obs"))
        for column in leaves(self.extras):
            columns.require_length(self.label, column, like, longer and column.length > self.rows)
        if "next_obs" in found:
            self._require_alike(found["obs"], found["next_obs"])
        self.row_bytes = sum(x.row_bytes for x in leaves((found, self.extras)))
        self._require_room()

    def run_ends(self) -> np.ndarray:
        """`[rows]` bool: where the recording of an env stops."""
        ends, length = np.zeros(self.rows, bool), self.origin.run_length or self.rows
        ends[length - 1 :: length] = True
        return ends

    def _is_ignored(self, name: str) -> bool:
        return name not in roles.ROLES and self.options.ignores(name)

    def _leave_out(self, name: str) -> None:
        self._findings.note(f"left out {name!r}, which is text. A buffer holds only numbers.")

    def _column(self, role: str) -> PyTree:
        tree = columns.named(self.label, self.arrays, self.names[role], self._leave_out)
        if role not in _GROUPS and not isinstance(tree, Column):
            raise problem(
                self.label, f"the {role} is a group. Choose one array of it with columns=."
            )
        return tree

    def _take_the_formats_columns(self) -> None:
        entry, chosen, keys = self.format, self.options.columns, self.outline.keys
        for role, name in list(self.names.items()):
            if role not in chosen and name in (*entry.columns.values(), *entry.unread):
                del self.names[role], self.found[role]
        for role, name in entry.columns.items():
            if role not in chosen and role not in self.names and name in keys:
                self.names[role] = name
                self.found[role] = self._column(role)
        has_obs = "obs" in chosen or ("obs" in self.found and self.options.format is None)
        if entry.other_columns_are_obs and not has_obs:
            self.names.pop("obs", None)
            others = keys - {*self.names.values(), *entry.columns.values(), *self.options.extras}
            group = {x: self.arrays[x] for x in sorted(others) if not entry.leaves_unread(x)}
            self.found["obs"] = columns.wrapped(self.label, "", group, self._leave_out)

    def _require_the_formats_columns(self) -> None:
        if "obs" not in self.found:
            raise roles.absent(self.label, self.arrays, "obs")
        if not leaves(self.found["obs"]):
            raise problem(
                self.label,
                f"the observations hold no numbers. Choose among {sorted(map(str, self.arrays))} "
                "with columns={'obs': ...}.",
            )
        for group in self.format.needs:
            if not {*self.found, *self.options.columns}.intersection(group):
                role = group[0]
                name = self.format.columns.get(role) or roles.NAMES[role][0]
                raise problem(
                    self.label,
                    f"no column is the {role}, such as {name!r}, so the ends of episodes would be "
                    f"misread. It has {sorted(map(str, self.arrays))}. Name it with "
                    f"columns={{{role!r}: ...}}, or pass None there if it would mark nothing.",
                )

    def _require_alike(self, obs: PyTree, next_obs: PyTree) -> None:
        forms = [jax.tree.map(lambda x: (x.dtype, x.shape), x) for x in (obs, next_obs)]
        if forms[0] != forms[1]:
            a, b = (jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", x) for x in (obs, next_obs))
            raise problem(
                self.label,
                f"the observations are {a}, but the next ones are {b}. "
                "Correct them, or ignore the next ones with columns={'next_obs': None}.",
            )

    def _require_room(self) -> None:
        obs, action = (sum(x.row_bytes for x in leaves(self.found[k])) for k in ("obs", "action"))
        depth = self.options.depth
        size = self.rows * (16 + (0 if depth is None else obs // depth + action)) + self.row_bytes
        if size > CHUNK_BYTES:
            fix = "Check the file, or pass frame_stack= or a smaller capacity=."
            require_memory("load_dataset", f"the {self.rows:,} rows of {self.label}", size, fix)
