"""Works out from a table's flags and markers which rows are steps, and where episodes end."""

import math
from typing import NamedTuple

import numpy as np

from jaxreplay.io.datasets.advice import trusting_mask
from jaxreplay.io.datasets.columns import Column, problem
from jaxreplay.io.datasets.findings import Findings
from jaxreplay.io.datasets.roles import FLAGS
from jaxreplay.io.datasets.tables import Table


class Ends(NamedTuple):
    """One bool for each row. A step belongs to the row of its `obs`."""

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


def earlier(rows: np.ndarray, last: bool = False) -> np.ndarray:
    """Each row gets the value of the one after it."""
    moved = np.empty_like(rows)
    moved[:-1], moved[-1] = rows[1:], last
    return moved


def later(rows: np.ndarray, first: bool = False) -> np.ndarray:
    """Each row gets the value of the one before it."""
    return earlier(rows[::-1], first)[::-1]


def restarts(counter: np.ndarray) -> np.ndarray:
    """The rows after which a counter does not go up."""
    return np.append(counter[1:] <= counter[:-1], True)


def skips(counter: np.ndarray) -> np.ndarray:
    """The rows after which a counter jumps ahead. A clock with no steady stride shows none."""
    rises = np.diff(counter.astype(np.float64), append=np.nan)
    if not (ups := np.sort(rises[rises > 0])).size:
        return np.zeros(len(counter), bool)
    stride = ups[(len(ups) - 1) // 2]
    if np.isclose(ups, stride, rtol=1e-3).mean() < 0.5:
        stride = 1 if ups[0] == 1 else math.inf
    return np.asarray(rises >= 1.5 * stride)


def changes(ids: np.ndarray) -> np.ndarray:
    """The rows after which an id, of any shape, is another."""
    return np.append((ids[1:] != ids[:-1]).any(axis=tuple(range(1, ids.ndim))), True)


def find_ends(table: Table, findings: Findings) -> Ends:
    entry, options = table.format, table.options
    last_rows = _last_rows(table, findings)
    is_step = ~last_rows if entry.final_rows else np.ones_like(last_rows)
    closing = earlier(last_rows) & is_step if entry.final_rows else last_rows
    terminated, truncated = _flags(table, is_step, closing, findings)

    plays_on = FLAGS if options.final_obs == "stored" else entry.plays_on
    resets = _resets(terminated, truncated, plays_on)
    continues = is_step if table.has_finals else ~(closing | resets)
    return Ends(is_step, terminated, truncated, closing, resets, continues)


def _resets(terminated: np.ndarray, truncated: np.ndarray, plays_on: frozenset[str]) -> np.ndarray:
    return (terminated & ("terminated" not in plays_on)) | (
        truncated & ("truncated" not in plays_on)
    )


def _last_rows(table: Table, findings: Findings) -> np.ndarray:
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
    for view in views.values():
        last_rows = last_rows | view
    if table.format.final_rows:
        findings.dropped += _cut_steps(table, last_rows)
    return last_rows


def _last_rows_by(role: str, column: Column) -> np.ndarray:
    if role == "step_type":
        kind = column.among((0, 1, 2), "step types are 0, 1 and 2")
        if (odd := np.flatnonzero((kind[:-1] == 2) & (kind[1:] != 0))).size:
            raise problem(
                column.label,
                f"{column.name!r} ends an episode in row {odd[0]}, but begins none in the next. "
                "Correct it.",
            )
        return earlier(kind == 0)
    if role == "episode":
        return changes(column.stored(0, column.length))
    if role == "step":
        return np.asarray(restarts(counter := column.scalars()) | skips(counter))
    flags = column.flags()
    return earlier(flags) if role == "first" else flags if role == "last" else ~flags


def marked_rows(table: Table, which: str) -> np.ndarray | None:
    """The rows that a marker calls an episode's "first" or "last", if one does."""
    if "step_type" in table.found:
        return np.asarray(table.found["step_type"].scalars() == (0 if which == "first" else 2))
    return table.found[which].flags() if which in table.found else None


def _cut_steps(table: Table, last_rows: np.ndarray) -> int:
    """Actions that lack an observation, because the table begins or ends within an episode."""
    arrives = "action" in table.format.arriving
    marked = marked_rows(table, "first" if arrives else "last")
    rows = later(last_rows, True) if arrives else last_rows
    return 0 if marked is None else int((rows & ~marked).sum())


def _flags(
    table: Table, is_step: np.ndarray, closing: np.ndarray, findings: Findings
) -> tuple[np.ndarray, np.ndarray]:
    """`terminated` and `truncated`, as far as the columns and the time limit tell."""
    found, entry, limit = table.found, table.format, table.options.time_limit

    def flag(role: str) -> np.ndarray:
        if role not in found:
            return np.zeros_like(is_step)
        return earlier(found[role].flags()) & is_step if entry.final_rows else found[role].flags()

    terminated, truncated, done = map(flag, ("terminated", "truncated", "done"))
    stops = _zero_discounts(table) & is_step
    only_done = FLAGS & found.keys() == {"done"}
    if entry.ends_are_done and limit is not None and not found.keys() & {*FLAGS, "discount"}:
        only_done, done = True, closing
    both_chosen = all(table.options.columns.get(role) for role in ("done", "discount"))
    mask_decides = both_chosen or (only_done and "discount" in found and limit is None)
    if "terminated" in found:
        truncated = truncated | (done & ~terminated)
    elif entry.done == "end" or mask_decides:
        terminated, only_done = (done | truncated | closing) & stops, False
        truncated = truncated | (done & ~terminated)
        _doubt_discounted_dones(table, done & ~stops, stops, findings)
    elif "done" in found or only_done:
        # Either every end is `done`, or only the terminations are.
        terminated = done & ~truncated if done[truncated].all() else done
    else:
        terminated = stops

    if limit is None and only_done:
        if "terminated" in entry.plays_on:
            _note_failed_rollout(table, terminated, findings)
        else:
            findings.done_after.update(_ages(terminated | closing | ~is_step)[terminated].tolist())
    elif limit is not None and limit < math.inf:
        resets = _resets(terminated, truncated, entry.plays_on) | closing | ~is_step
        late = (_ages(resets) % limit == 0) & is_step
        terminated = terminated & ~late if only_done else terminated
        truncated = truncated | (late & ~terminated)
    if "discount" in found and FLAGS & found.keys() and entry.done != "end":
        _doubt_discounted_flags(table, terminated, truncated, stops, findings)
    return terminated, truncated


def _zero_discounts(table: Table) -> np.ndarray:
    if (column := table.found.get("discount")) is None:
        return np.zeros(table.rows, bool)
    discount = column.read(0, table.rows)
    zeros = ~discount.any(axis=tuple(range(1, discount.ndim)))
    return earlier(zeros) if "discount" in table.format.arriving else zeros


def _ages(resets: np.ndarray) -> np.ndarray:
    """Each row's number since the last of `resets` before it, from 1."""
    number = np.arange(1, len(resets) + 1)
    return number - np.maximum.accumulate(np.where(later(resets), number - 1, 0))


def _note_failed_rollout(table: Table, done: np.ndarray, findings: Findings) -> None:
    """robomimic's `done` is a success, whose reward is 1, or else the end of the recording."""
    reward = table.found.get("reward")
    if done[-1] and (reward is None or (reward.read(table.rows - 1, table.rows) < 1).all()):
        findings.note(
            "every 'done' was read as a termination, but an episode ends in one without the reward "
            "of a success. If a time limit ended it, pass time_limit= with the env's most steps "
            "per episode; if not, time_limit=math.inf."
        )


def _doubt_discounted_dones(
    table: Table, bootstrapped: np.ndarray, stops: np.ndarray, findings: Findings
) -> None:
    """A discount that is never 0 may be a constant, which says nothing about a `done`."""
    if table.format.done == "end" or {"done", "discount"} & table.options.columns.keys():
        return
    doubt = findings.doubts["discount is never 0"]
    doubt.confirmed, doubt.dispelled = True, doubt.dispelled or bool(stops.any())
    if doubt.error is None and bootstrapped.any():
        done, discount = table.found["done"].name, table.found["discount"].name
        doubt.error = problem(
            table.label,
            f"{done!r} is set in row {bootstrapped.argmax()}, but {discount!r} is never 0. Pass "
            f"columns={{'truncated': {done!r}}} if those ends are time limits, or "
            f"columns={{'terminated': {done!r}}} if they are terminations.",
        )


def _doubt_discounted_flags(
    table: Table,
    terminated: np.ndarray,
    truncated: np.ndarray,
    stops: np.ndarray,
    findings: Findings,
) -> None:
    """A discount that is 0 anywhere should be so at each termination, and at no time limit."""
    found, chosen = table.found, table.options.columns
    if "terminated" in chosen or "terminated" in table.format.columns:
        return
    doubt = findings.doubts["discount contradicts the flags"]
    doubt.confirmed |= bool(stops.any())
    kept = "next_obs" in found or table.has_finals
    odd = (terminated & ~stops) | (truncated & ~terminated & stops & kept)
    if doubt.error is None and odd.any():
        row, discount = int(odd.argmax()), found["discount"].name
        roles = ("terminated", "done") if terminated[row] else ("truncated", "done", "terminated")
        name = next(found[role].name for role in roles if role in found)
        fix = f"columns={{'discount': None}} if {name!r} is right"
        if terminated[row]:
            fix += f", or columns={trusting_mask(table, discount)} if it marks time limits too"
        end = "a termination" if terminated[row] else "a time limit"
        doubt.error = problem(
            table.label,
            f"{name!r} and {discount!r} disagree: the step of row {row} ends in {end}, but "
            f"its discount is {'not ' * bool(terminated[row])}0. Pass {fix}.",
        )
