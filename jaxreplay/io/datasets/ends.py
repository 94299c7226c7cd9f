"""Works out from a table's flags and markers which rows are steps, and where episodes end."""

import functools
import math
from typing import NamedTuple

import numpy as np

from jaxreplay.io.datasets.columns import Column, Pass, problem, require_length
from jaxreplay.io.datasets.formats import FLAGS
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


# Refuses a table whose values contradict what its format, its columns or the user declared.


def require_none(table: Table, ends: Ends, this_pass: Pass) -> None:
    """Does the checks that need no observations."""
    _require_rewards_in_all_or_none(table, this_pass)
    if not table.found.keys().isdisjoint({"episode", "step"}):
        _require_rows_together(table, ends)
    if "next_obs" not in table.found and (table.has_finals or table.markers):
        _require_flags_at_marked_ends(table, ends)
    if "not_last" in table.found and "terminals" in table.arrays:
        _require_terminals_match_valids(table)
    elif table.format.final_rows and not table.format.arriving and table.format.done is None:
        _require_no_final_rewards(table, ends)
    is_episode = table.format.name == "robomimic"
    if table.origin.shard and not is_episode and table.options.time_limit not in (None, math.inf):
        _require_count_from_row_0(table, ends, this_pass)


def _require_rewards_in_all_or_none(table: Table, this_pass: Pass) -> None:
    this_pass.rewarded["reward" in table.found] = table.origin.label
    if len(labels := this_pass.rewarded) > 1:
        raise problem(
            labels[False],
            f"there are no rewards, but {labels[True]} has them. Add them, or read every reward "
            "as 0 with columns={'reward': None}.",
        )


def _require_flags_at_marked_ends(table: Table, ends: Ends) -> None:
    if not (unmarked := ends.resets & ~ends.closing).any():
        return
    found, row = table.found, int(unmarked.argmax())
    roles = ("terminated", "done", "discount") if ends.terminated[row] else ("truncated", "done")
    by = next((repr(found[role].name) for role in roles if role in found), "time_limit=")
    if table.markers:
        cause, fix = f"{found[table.markers[0]].name!r} marks no end there", "correct one of them"
    else:
        cause = "there is one more observation than steps, as for one episode"
        fix = "pass the episodes as a list of dicts, or trim columns of unequal length"
    raise problem(
        table.label,
        f"by {by} an episode ends in row {row + table.format.final_rows}, but {cause}. If the "
        f"env played on with no reset, pass final_obs='stored'. Otherwise {fix}.",
    )


def _require_rows_together(table: Table, ends: Ends) -> None:
    """Raises if episodes take turns, as in the log of a vector env."""
    column = table.found.get("episode") or table.found["step"]
    values = column.stored(0, table.rows)
    rows = np.flatnonzero(ends.closing)
    is_open = ~(ends.terminated | ends.truncated | table.run_ends())[rows]
    if "episode" in table.found:
        ids = [str(x) for x in values[rows].tolist()]
        newest = dict(zip(ids, rows, strict=True))
        returns = np.array([newest[x] for x in ids], int) > rows
    else:  # Only episodes of one step repeat a count, and it is the lowest.
        returns = (values[rows] == earlier(values)[rows]) & (values[rows] > values.min())
    if len(odd := rows[is_open & returns]):
        raise problem(
            table.label,
            f"by {column.name!r} the episode of row {odd[0]} stops with no flag, but seems to go "
            "on later. Sort the rows so that each episode's are together, and give each episode "
            "an id of its own.",
        )


def _require_terminals_match_valids(table: Table) -> None:
    """OGBench's compact `terminals` are set in each trajectory's last two rows, and no others."""
    terminals = Column(table.label, "terminals", table.arrays["terminals"])
    valids = table.found["not_last"]
    require_length(table.label, terminals, valids)
    inside = valids.flags() & earlier(valids.flags(), True)
    if (odd := np.flatnonzero(terminals.flags().ravel() & inside)).size:
        raise problem(
            table.label,
            f"'terminals' is set in row {odd[0]}, but 'valids' marks no end there. Pass "
            "format='columns' and ignore=['valids'] if 'terminals' are terminations.",
        )


def _require_no_final_rewards(table: Table, ends: Ends) -> None:
    """Many RLDS datasets make a step of the row that should hold only a final observation."""
    if "reward" not in table.found or table.options.final_obs is not None:
        return
    column = table.found["reward"]
    rewards = np.ma.filled(column.rows(0, table.rows), 0)[~ends.is_step]
    if np.nan_to_num(rewards).any():
        raise problem(
            table.label,
            f"an episode's last row has a {column.name!r}, but should hold only a final "
            "observation. Pass final_obs='missing' if such rows are steps, or final_obs='stored' "
            "if their rewards mean nothing.",
        )


def _require_count_from_row_0(table: Table, ends: Ends, this_pass: Pass) -> None:
    """Raises if the time limits would fall elsewhere, had the table gone on from the one before."""
    limit, found = table.options.time_limit or 1, table.found.keys()
    if table.has_finals or "truncated" in found or {"terminated", "done"} <= found:
        return  # The count decides nothing.
    flagged = ends.terminated | ends.truncated
    last_rows = np.flatnonzero(flagged | ends.closing)
    carried, lengths = this_pass.unfinished, np.diff(last_rows, prepend=-1)
    lengths[0] += carried
    this_pass.unfinished = 0 if flagged[-1] else int(lengths[-1] % limit)
    ends_by_count = "terminated" not in found and (ends.terminated[last_rows[0]] or table.markers)
    if carried and lengths[0] + bool(ends_by_count) > limit:
        raise problem(
            table.label,
            "row 0 could begin an episode, or go on with the one that the file or group before it "
            "left unfinished, so time_limit= cannot tell where episodes end. If it goes on, join "
            "their columns in one dict. If each begins with an episode, pass a list of dicts.",
        )


def require_resets_after_time_limits(table: Table, ends: Ends, breaks: np.ndarray) -> None:
    """`breaks` are the rows whose `next_obs` is not the next row's `obs`."""
    limits = (ends.truncated | ends.closing) & ~ends.terminated & ~table.run_ends()
    plays_on = table.options.final_obs is not None or "truncated" in table.format.plays_on
    if not plays_on and limits.any() and not breaks[limits].any():
        raise problem(
            table.label,
            "the next observation at every time limit equals the following episode's first, "
            "so the final ones may be missing. Pass final_obs='missing' to drop those steps, "
            "or final_obs='stored' if the env was not reset there.",
        )
