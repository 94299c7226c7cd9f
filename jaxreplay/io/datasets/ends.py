"""Works out from a table's flags and markers which rows are steps, and where episodes end."""

import functools
import math
from typing import NamedTuple

import numpy as np

from jaxreplay.io.datasets.columns import Column, problem
from jaxreplay.io.datasets.formats import FLAGS
from jaxreplay.io.datasets.options import Pass
from jaxreplay.io.datasets.tables import Table


class Ends(NamedTuple):
    """A value for each row. A step belongs to the row of its `obs`."""

    is_step: np.ndarray
    """False in a row that holds only a final observation."""
    terminated: np.ndarray
    truncated: np.ndarray
    """By a flag or the time limit."""
    closing: np.ndarray
    """A marker, or the end of the data, makes it its episode's last step."""
    resets: np.ndarray
    """By its flags, the env was reset after it."""
    continues: np.ndarray
    """The next row's observation is what the step led to."""
    bootstraps: np.ndarray | None
    """Where a flag can stop the bootstrap and end no episode: false at each termination."""
    active: np.ndarray | None
    """`[rows, A]`, if each agent has its own flags."""


def earlier(rows: np.ndarray, last: bool = False) -> np.ndarray:
    """Each row gets the value of the one after it."""
    moved = np.empty_like(rows)
    moved[:-1], moved[-1] = rows[1:], last
    return moved


def later(rows: np.ndarray, first: bool = False) -> np.ndarray:
    """Each row gets the value of the one before it."""
    return earlier(rows[::-1], first)[::-1]


def find_ends(table: Table, breaks: np.ndarray, this_pass: Pass) -> Ends:
    """`breaks` are further rows after which a time limit is counted anew."""
    entry, last_rows = table.format, _last_rows(table)
    is_step = ~last_rows if entry.final_rows else np.ones_like(last_rows)
    closing = earlier(last_rows) & is_step if entry.final_rows else last_rows
    if entry.final_rows:
        this_pass.dropped += _cut_steps(table, last_rows)
    terminated, truncated = _flags(table, is_step, closing, breaks)

    bootstraps = active = None
    if table.agents:
        active = _active_agents(table, terminated | truncated, closing)
        bootstraps, ended = active & ~terminated, (terminated | truncated).all(1)
        truncated = ended & bootstraps.any(1)
        terminated = ended & ~truncated
    else:
        terminated, truncated = terminated[:, 0], truncated[:, 0]
        if entry.is_demonstration:
            bootstraps = ~terminated
            terminated, truncated = terminated & closing, truncated & closing

    plays_on = FLAGS if table.options.final_obs == "stored" else entry.plays_on
    resets = _resets(terminated, truncated, plays_on)
    continues = is_step if table.has_finals else ~(closing | resets)
    return Ends(is_step, terminated, truncated, closing, resets, continues, bootstraps, active)


def _resets(terminated: np.ndarray, truncated: np.ndarray, plays_on: frozenset[str]) -> np.ndarray:
    by_termination = terminated & ("terminated" not in plays_on)
    return by_termination | (truncated & ("truncated" not in plays_on))


def _last_rows(table: Table) -> np.ndarray:
    """The rows after which the markers begin another episode, or the data ends."""
    last_rows = table.run_ends()
    views = {role: _last_rows_by(role, table.found[role]) for role in table.markers}
    for role, other in zip(views, list(views)[1:], strict=False):
        if (odd := np.flatnonzero((views[role] != views[other]) & ~last_rows)).size:
            a, b = table.found[role].name, table.found[other].name
            raise problem(
                table.label,
                f"{a!r} and {b!r} disagree on whether an episode ends in row {odd[0]}. Ignore the "
                f"wrong one, with columns={{{role!r}: None}} or columns={{{other!r}: None}}.",
            )
    return functools.reduce(np.logical_or, views.values(), last_rows)


def _last_rows_by(role: str, column: Column) -> np.ndarray:
    if role == "step_type":
        kind = column.among((0, 1, 2), "step types are 0, 1 and 2")
        return np.asarray(earlier(kind == 0) | (kind == 2))
    if role == "episode":
        ids = column.stored(0, column.length)
        return np.append((ids[1:] != ids[:-1]).any(axis=tuple(range(1, ids.ndim))), True)
    if role == "step":
        rises = np.diff(column.stored(0, column.length).astype(np.float64))
        if (rises % 1).any() or (rises.max(initial=0) > 1 and 1 not in rises):
            raise problem(
                column.label,
                f"{column.name!r} does not count steps one by one. Convert it to such a count, "
                "or leave it out with ignore=.",
            )
        return np.append(rises != 1, True)
    flags = column.flags()
    return earlier(flags) if role == "first" else flags if role == "last" else ~flags


def _cut_steps(table: Table, last_rows: np.ndarray) -> int:
    """Actions that lack an observation, because the table begins or ends within an episode."""
    arrives = "action" in table.format.arriving
    role, rows = ("first", later(last_rows, True)) if arrives else ("last", last_rows)
    if "step_type" in table.found:
        marked = table.found["step_type"].stored(0, table.rows) == (0 if arrives else 2)
    else:
        marked = table.found[role].flags() if role in table.found else rows
    return int((rows & ~marked).sum())


def _flags(
    table: Table, is_step: np.ndarray, closing: np.ndarray, breaks: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`terminated` and `truncated` by the columns and the time limit, as `[rows, agents or 1]`."""
    found, entry, limit = table.found, table.format, table.options.time_limit
    unset = np.zeros((table.rows, math.prod(table.agents)), bool)

    def of_steps(role: str) -> np.ndarray:
        flags = np.zeros(table.rows, bool)
        if role in found and entry.final_rows:
            flags = earlier(found[role].flags(later(is_step)))
        elif role in found:
            flags = found[role].flags()
        return flags.reshape(table.rows, -1) | unset

    terminated, truncated, done = map(of_steps, ("terminated", "truncated", "done"))
    closes, only_done = closing[:, None], False
    if entry.name == "stable-baselines" and found.keys().isdisjoint(FLAGS):
        done = closes
    if "terminated" in found or table.options.lacks("terminated"):
        pass
    elif "discount" in found:
        terminated = _zero_discounts(table, is_step)[:, None] | unset
        if "done" in found or entry.done == "time limit":
            terminated = terminated & (done | truncated | closes)
    elif entry.done != "time limit":
        # Either every end is `done`, or only the terminations are.
        terminated = done & ~truncated if done[truncated].all() else done
        only_done = "truncated" not in found
    truncated = truncated | (done & ~terminated)

    if limit is not None and limit < math.inf:
        resets = _resets(terminated, truncated, entry.plays_on).all(1)
        late = ((_ages(resets | closing | breaks | ~is_step) % limit == 0) & is_step)[:, None]
        terminated = terminated & ~late if only_done else terminated
        truncated = truncated | (late & ~terminated)
    return terminated, truncated


def _zero_discounts(table: Table, is_step: np.ndarray) -> np.ndarray:
    rows = later(is_step) if "discount" in table.format.arriving else is_step
    discount, zeros = table.found["discount"].read(0, table.rows, rows), np.zeros_like(is_step)
    zeros[is_step] = ~discount.any(axis=tuple(range(1, discount.ndim)))
    return zeros


def _ages(resets: np.ndarray) -> np.ndarray:
    """Each row's number since the last of `resets` before it, from 1."""
    number = np.arange(1, len(resets) + 1)
    return number - np.maximum.accumulate(np.where(later(resets), number - 1, 0))


def _active_agents(table: Table, flagged: np.ndarray, closing: np.ndarray) -> np.ndarray:
    """An agent's flag stays set until every agent's is, which ends the episode."""
    gone = later(flagged & ~(flagged.all(1) | closing)[:, None])
    if len(odd := np.argwhere(gone & ~flagged)):
        raise problem(
            table.label,
            f"agent {odd[0, 1]} has a flag in row {odd[0, 0] - 1} and none in the next, though the "
            "episode goes on. Keep each flag set until all agents have one, or pass Transitions.",
        )
    return ~gone
