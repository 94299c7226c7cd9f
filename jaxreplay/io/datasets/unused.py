"""Refuses a table if a column with no role could, by its name, say something that was not read.

A column that only repeats what was read passes.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay.io.datasets import columns
from jaxreplay.io.datasets.columns import problem
from jaxreplay.io.datasets.ends import Ends, changes, later, restarts
from jaxreplay.io.datasets.marker_names import kind_of
from jaxreplay.io.datasets.roles import NAMES
from jaxreplay.io.datasets.tables import Table

_MEANINGS = {
    "terminated": "marks terminations",
    "truncated": "marks time limits",
    "done": "marks both kinds of end",
    "first": "marks the first row of each episode",
    "last": "marks rows that hold only a final observation",
    "step_type": "holds dm_env's step types, as 0, 1 and 2",
    "episode": "numbers the episodes",
    "step": "counts the steps of each episode",
    "discount": "is 0 where a target must not bootstrap",
    "next_obs": "holds what each action led to",
    "reward": "holds the rewards",
}
_SUBJECTS = {"terminated": "terminations", "truncated": "time limits", "discount": "discounts"}


def require_nothing_unread(table: Table, ends: Ends) -> None:
    """Raises for the first unused column that does not agree with `ends`."""
    lacks_reward = "reward" not in table.found and not table.options.ignores("reward")
    for name, kind, node in _unused(table, table.arrays):
        if kind == "next_obs" and _could_be_next_obs(table, name, node):
            raise _refusal(table, name, "could hold the next observations", kind)
        if isinstance(node, Mapping | tuple) or not (kind or lacks_reward):
            continue
        try:
            array = columns.as_array(table.label, name, node)
        except ValueError:  # Its rows differ in shape, so it marks nothing.
            continue
        if not array.shape:
            continue
        if lacks_reward and _could_be_reward(table, name, kind, array):
            raise _refusal(table, name, "could stand in, as there is no column 'rewards'", "reward")
        if kind in _CHECKS:
            _require_agreement(table, ends, name, kind, array)


def _unused(
    table: Table, group: Mapping[Any, Any], prefix: str = ""
) -> Iterator[tuple[str, str | None, Any]]:
    """The groups and arrays that have no role, and that neither the format nor the user ignores."""
    options, entry = table.options, table.format
    settled = {*table.names.values(), *map(entry.columns.get, options.columns)}
    replaced = {name for role in options.columns for name in NAMES.get(role, ())}
    for key in group:
        name = f"{prefix}{key}"
        if name in settled or name.lower() in replaced or entry.leaves_unread(name):
            continue
        node, kind = columns.by_column(group[key]), kind_of(name)
        if node is None or options.ignores(name):
            continue
        if not (kind and options.ignores(kind)):
            yield name, kind, node
        if isinstance(node, Mapping):
            yield from _unused(table, node, f"{name}/")


def _could_be_next_obs(table: Table, name: str, node: Any) -> bool:
    if "next_obs" in table.found or table.has_finals:
        return False
    if re.sub(r"(?i)_?next_?", "", name) in table.outline.keys - {name, table.names.get("obs")}:
        return False  # It follows another column, as next_actions does.
    try:
        tree = columns.wrapped(table.label, name, node, lambda _: None)
    except ValueError:
        return False
    a, b = (
        jax.tree.map(lambda x: [x.length, math.prod(x.shape)], one)
        for one in (tree, table.found["obs"])
    )
    return bool(a == b)


def _could_be_reward(table: Table, name: str, kind: str | None, array: Any) -> bool:
    if kind is not None:
        return kind == "reward" and array.shape[0] == table.rows
    explained = "/" in name or name in table.options.extras or not table.format.is_loose
    one_float = array.dtype.kind == "f" and array.shape in ((table.rows,), (table.rows, 1))
    return bool(one_float and not explained)


class _Reading(NamedTuple):
    """How the table was read, with a bool for each row."""

    roles: set[str]
    is_step: np.ndarray
    breaks: np.ndarray
    """The next row is not joined to it."""
    ended: np.ndarray
    terminations: list[np.ndarray]
    """In each of the rows in which a file could mark them."""
    time_limits: np.ndarray

    @classmethod
    def of(cls, table: Table, ends: Ends) -> "_Reading":
        ended = ~ends.is_step | ends.closing | ends.terminated | ends.truncated
        if "next_obs" in table.found:
            breaks = ended
        else:
            breaks = ~ends.is_step if table.format.final_rows else ~ends.continues | ends.closing
        terminations = [ends.terminated, later(ends.terminated)][: 1 + table.format.final_rows]
        limits = ends.truncated | (ended & ~np.any(terminations, axis=0))
        return cls({*table.found}, ends.is_step, breaks, ended, terminations, limits)

    def unlike_terminations(self, marks: np.ndarray) -> np.ndarray:
        if {"terminated", "truncated"} <= self.roles:  # The file tells both kinds of end already.
            return np.asarray(marks & ~self.ended)
        return min((marks != x for x in self.terminations), key=np.count_nonzero)


def _check_terminated(values: np.ndarray, read: _Reading) -> np.ndarray:
    if "terminated" in read.roles and ((values != 0) == read.ended).all():
        return _nothing(values)
    return read.unlike_terminations(values != 0)


def _check_done(values: np.ndarray, read: _Reading) -> np.ndarray:
    marks = values != 0
    if "terminated" in read.roles or "done" in read.roles or "discount" in read.roles:
        return np.asarray(marks & ~read.ended)
    return np.asarray(marks)


def _check_mask(values: np.ndarray, read: _Reading) -> np.ndarray:
    is_gamma = (values == values[0]).all() and values[0] not in (0, 1)
    if is_gamma or not ((values >= 0) & (values <= 1)).all():
        return _nothing(values)
    return read.unlike_terminations(values == 0)


def _check_step(values: np.ndarray, read: _Reading) -> np.ndarray:
    ever_goes_back = (values[1:] < values[:-1]).any()
    return np.asarray(restarts(values) & ~read.breaks & ever_goes_back)


def _check_first(values: np.ndarray, read: _Reading) -> np.ndarray:
    return np.asarray((values == 1) & ~later(read.breaks, True) & np.isin(values, (0, 1)).all())


def _nothing(values: np.ndarray, *_: Any) -> np.ndarray:
    return np.zeros(len(values), bool)


_CHECKS: dict[str | None, Callable[[np.ndarray, _Reading], np.ndarray]] = {
    "terminated": _check_terminated,
    "truncated": lambda x, read: (x != 0) & ~read.time_limits,
    "done": _check_done,
    "last": lambda x, read: (x == 1) & ~read.ended & np.isin(x, (0, 1)).all(),
    "first": _check_first,
    "step_type": lambda x, read: (x == 0) & ~later(read.breaks, True),
    "episode": lambda x, read: changes(x) & ~read.breaks,
    "step": _check_step,
    "discount": _check_mask,
    "valid": lambda x, read: (x == 0) & read.is_step,
    "padding": lambda x, read: (x != 0) & read.is_step,
    "lengths": _nothing,
}
"""For each kind of column, the rows in which its values contradict the reading."""


def _require_agreement(table: Table, ends: Ends, name: str, kind: Any, array: Any) -> None:
    rows, is_flag = table.rows, kind in ("terminated", "truncated", "done")
    fits = array.shape[0] - rows in (0, table.outline.longer)
    if array.shape[1:] not in ((), (1,)):
        told = {kind, "done"} & {*table.found, *table.options.columns}
        if (
            fits
            and is_flag
            and array.dtype.kind in "bi"
            and not (told or "terminated" in table.found)
        ):
            raise _refusal(table, name, "could mark ends, but has several flags in each row")
        return
    if not (fits or array.dtype.kind in "iu"):
        return
    values, read = np.asarray(array[0 : array.shape[0]]).reshape(-1), _Reading.of(table, ends)
    if not fits:
        if kind in ("first", "last", "lengths", "episode", "terminated", "truncated", "done"):
            _require_offsets_agree(table, name, values, read)
        return
    if not (numeric := columns.is_numeric(values.dtype)):
        if kind not in ("episode", "step_type"):
            return
        values = values if kind == "episode" else np.char.lower(values.astype(str)) != "first"
    if is_flag and values.dtype.kind == "f" and (values % 1 > 0).any():
        return  # A measurement, such as a terminal cost.
    if len(values) > rows:  # It has a row for each observation.
        values = values[:-1] if kind in ("first", "step_type", "step", "episode") else values[1:]
    odd = _CHECKS[kind](values, read)
    if "reset" in name.lower() and not ((values != 0) & ~read.ended).any():
        return  # Some mark the row before the reset.
    if odd.any():
        what = _SUBJECTS.get(kind, "ends of episodes")
        raise problem(
            table.label,
            f"the {what} may be misread: {name!r} may hold them, and differs in row "
            f"{odd.argmax()}. {_fix(table, name, kind if numeric else None)}",
        )


def _require_offsets_agree(table: Table, name: str, values: np.ndarray, read: _Reading) -> None:
    """For a short list of the episodes' lengths, or of the rows at which they start or end."""
    values = values.astype(np.int64)
    if table.origin.episode or not len(values) or values.min() < 0 or values.max() > table.rows:
        return
    readings = [np.cumsum(values) - 1, values - 1, values]
    for last_rows in readings:
        inside = last_rows[(last_rows >= 0) & (last_rows < table.rows - 1)]
        if read.breaks[inside].all() and (len(inside) or len(values) == 1):
            return
    if values.sum() == table.rows or (np.diff(values) > 0).all():
        raise _refusal(table, name, "could list where the episodes lie, which no flag shows")


def _refusal(table: Table, name: str, claim: str, kind: str | None = None) -> ValueError:
    return problem(table.label, f"{name!r} {claim}. {_fix(table, name, kind)}")


def _fix(table: Table, name: str, kind: str | None) -> str:
    ignore = f"If it does not, pass columns={{{name!r}: None}}."
    if kind not in _MEANINGS:
        fix = "If it does, pass the episodes as a list of dicts, with only their real rows."
    else:
        fix = "Pass " + ", or ".join(_advice(table, name, kind)) + "."
    return f"{fix} {ignore}"


def _advice(table: Table, name: str, kind: str) -> Iterator[str]:
    """Each way to use the column that gives the right steps if its condition holds."""
    flag = next((table.names[x] for x in ("terminated", "done") if x in table.names), None)
    roles = [kind]
    if kind in ("done", "last"):
        tells_apart = not {"terminated", "truncated", "discount"}.isdisjoint(table.found)
        roles = ["terminated", "truncated", *["done"] * tells_apart, *["last"] * (kind == "last")]
    for role in roles:
        chosen = {role: name}
        if role == "discount" and flag is not None and "truncated" not in table.found:
            chosen["done"] = flag  # The mask then tells which of those ends are terminations.
        yield f"columns={chosen} if it {_MEANINGS[role]}"
