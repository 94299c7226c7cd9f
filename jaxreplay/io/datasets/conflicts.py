"""Refuses a table whose values contradict what its format, its columns or the user declared."""

import math

import numpy as np

from jaxreplay.io.datasets.columns import Column, problem, require_length
from jaxreplay.io.datasets.ends import Ends, earlier
from jaxreplay.io.datasets.options import Pass
from jaxreplay.io.datasets.tables import Table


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
