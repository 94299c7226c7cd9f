"""Refuses or warns if a table could be read in two ways, and names the argument that settles it."""

import numpy as np

from jaxreplay.io import streams
from jaxreplay.io.datasets import formats
from jaxreplay.io.datasets.columns import Column, leaves, named, problem, require_length
from jaxreplay.io.datasets.ends import Ends, earlier, later, marked_rows
from jaxreplay.io.datasets.findings import Findings
from jaxreplay.io.datasets.roles import FLAGS, NAMES
from jaxreplay.io.datasets.tables import Table

_FIRST_ROW = (
    "Pass first_row='step' if an episode's row 0 is a step, or first_row='reset' if it holds only "
    "the first observation."
)
_DREAMER_V3 = (
    "Pass format='dreamerv3' if each action is in the row of the observation before it, but each "
    "reward in that of the one after it."
)
_BLANK_FIRST_ROWS = (
    "read every row as a step, but each episode's first has no action or reward, as if it held "
    f"only the first observation. {_FIRST_ROW}"
)
_BLANK_LAST_ROWS = (
    "read every row as a step, but each episode's last has no action or reward. Pass "
    "format='rlds' if it holds only the final observation, or final_obs='missing' if it is a step."
)


def require_one_reading(table: Table, ends: Ends, findings: Findings) -> None:
    """Does the checks that need no observations."""
    options, entry = table.options, table.format
    told_ends = options.format or FLAGS & options.columns.keys()
    if entry.is_loose and formats.is_ogbench_or_d4rl(table.outline) and not told_ends:
        raise problem(
            table.label,
            "there are no rewards, and 'terminals' could mean two things. Pass format='ogbench' "
            "if they only end trajectories, or format='d4rl' if they are terminations.",
        )
    if table.outline.only_rows and options.first_row is None:
        if entry.is_loose:
            _require_known_first_row(table)
        elif options.format is None and entry.final_rows:
            _require_placeholders(table, ends, findings)
    if entry.is_loose and table.outline.only_rows and not entry.final_rows:
        _note_blank_rows(table, ends, findings)
    if entry.name == "ogbench":
        _require_terminals_match_valids(table)
    elif entry.final_rows and "reward" not in entry.arriving and options.final_obs is None:
        _note_final_rewards(table, ends, findings)
    if "next_obs" in table.found:
        return
    one_episode = table.origin.episode and not ends.resets[:-1].any()
    if table.has_finals or table.markers:
        _require_marked(table, ends)
    elif not one_episode and options.time_limit is None and options.final_obs != "stored":
        _require_time_limits(table, ends)


def _require_marked(table: Table, ends: Ends) -> None:
    """Raises if a flag ends an episode where the table's rows or markers do not."""
    resets, options = ends.resets, table.options
    named_by = table.origin.format or options.format or options.final_obs or options.time_limit
    if table.format.name == "maniskill" and not named_by:
        # Others use its names. Its own time limit stays set for as long as the env plays on.
        resets = ends.truncated & ~earlier(ends.truncated)
    if not (unmarked := resets & ~ends.closing).any():
        return
    found, row = table.found, int(unmarked.argmax())
    roles = ("terminated", "done", "discount") if ends.terminated[row] else ("truncated", "done")
    by = next((repr(found[role].name) for role in roles if role in found), "time_limit=")
    if table.markers:
        cause = f"{found[table.markers[0]].name!r} marks no end there"
        fix = "correct one of them"
    else:
        cause = "there is one more observation than steps, as for one episode"
        fix = "pass the episodes as a list of dicts, or trim columns of unequal length"
    raise problem(
        table.label,
        f"by {by} an episode ends in row {row + table.format.final_rows}, but {cause}. If the "
        f"env played on with no reset, pass final_obs='stored'. Otherwise {fix}.",
    )


def _require_known_first_row(table: Table) -> None:
    episode, flagged = table.origin.episode, bool(FLAGS & table.found.keys())
    if "discount" in table.found:
        doubtful = episode or not flagged
    else:
        doubtful = (episode or bool(table.markers)) and not flagged
    if doubtful or table.format.final_rows:
        raise problem(
            table.label,
            "there are as many observations as actions, so row 0 could be a step or only the "
            f"first observation. {_FIRST_ROW}",
        )


def _require_terminals_match_valids(table: Table) -> None:
    """OGBench's compact `terminals` are set in each trajectory's last two rows, and no others."""
    if "not_last" not in table.found or "terminals" not in table.outline.keys:
        return
    valids, terminals = table.found["not_last"], named(table.label, table.arrays, "terminals")
    require_length(table.label, terminals, valids)
    invalid = ~valids.flags()
    if (odd := np.flatnonzero(terminals.flags() & ~invalid & ~earlier(invalid))).size:
        raise problem(
            table.label,
            f"'terminals' is set in row {odd[0]}, but {valids.name!r} marks no end there. Pass "
            "format='d4rl' if 'terminals' are terminations, or columns={'terminals': None} if "
            f"{valids.name!r} is right.",
        )


def _are_blank(rows: np.ndarray) -> np.ndarray:
    """Which are all zero or NaN, as writers leave a row that has no step."""
    return np.asarray(((rows == 0) | (rows != rows)).all(tuple(range(1, rows.ndim))))


def _blank_rows(table: Table, roles: tuple[str, ...] = ("action", "reward")) -> np.ndarray:
    blank = np.ones(table.rows, bool)
    for column in (x for role in roles for x in leaves(table.found.get(role))):
        length = streams.chunk_length(column.row_bytes)
        for start in range(0, table.rows, length):
            blank[start : start + length] &= _are_blank(column.read(start, start + length))
    return blank


def _note_blank_rows(table: Table, ends: Ends, findings: Findings) -> None:
    """Warns, and no more, since a policy too may begin or end each episode by standing still."""
    action, last = leaves(table.found["action"])[0], ~ends.continues
    flagged = ends.terminated | ends.truncated | (ends.closing & table.origin.episode)
    signs = {}  # One row alone is no evidence: time_limit= cuts it off a padded episode.
    if table.options.first_row is None:
        signs[_BLANK_FIRST_ROWS] = later(last, True) & ~last
    if table.options.final_obs is None:
        signs[_BLANK_LAST_ROWS] = last & flagged & ~earlier(last)
    for warning, rows in signs.items():
        if findings.hunches.get(warning, True) and rows.any():
            row = int(rows.argmax())
            holds = _are_blank(action.read(row, row + 1)).all() and not _is_discrete(action)
            if not holds or not (blank := _blank_rows(table))[rows].all():
                findings.hunches[warning] = False
            elif not blank.all():
                findings.hunches[warning] = True


def _require_placeholders(table: Table, ends: Ends, findings: Findings) -> None:
    """Files of other origins use these formats' names too, with the other alignment."""
    entry, action = table.format, leaves(table.found["action"])[0]
    first = later(~ends.is_step, True)
    if "action" in entry.arriving:
        blank = _blank_rows(table)
        marked = marked_rows(table, "first")
        fix = f"{_FIRST_ROW} {_DREAMER_V3}" if "first" in table.found else _FIRST_ROW
        if (odd := np.flatnonzero(first & ~blank & (True if marked is None else marked))).size:
            raise problem(
                table.label,
                f"row {odd[0]} begins an episode and should hold only its first observation, but "
                f"{action.name!r} or the reward is not 0 there. {fix}",
            )
        if not table.markers:
            _require_one_episode(table, blank)
        elif entry.name == "dreamer":
            _doubt_dreamers_rows(table, ends, blank, findings)
    elif entry.name == "rlds":
        blank, doubt = _blank_rows(table), findings.doubts["rows are as Dreamer's"]
        doubt.confirmed |= not blank[~ends.is_step].all()
        doubt.dispelled |= not blank[first].all()
        doubt.error = doubt.error or problem(
            table.label,
            f"{action.name!r} and the reward are 0 in each episode's first row, as Dreamer writes "
            f"them, and not in its last, as RLDS does. {_FIRST_ROW}",
        )


def _doubt_dreamers_rows(table: Table, ends: Ends, blank: np.ndarray, findings: Findings) -> None:
    """RLDS has the same flags, and its first steps too may have no action or reward."""
    doubt = findings.doubts["rows are as RLDS's"]
    doubt.confirmed = True
    if table.names.get("obs", "").lower() not in NAMES["obs"]:
        doubt.dispelled |= not blank[~ends.is_step].all()
    doubt.error = doubt.error or problem(
        table.label,
        "each episode's first row could be a step whose action and reward are 0, as in RLDS, or "
        f"hold only the first observation, as in Dreamer's files. {_FIRST_ROW}",
    )


def _require_one_episode(table: Table, blank: np.ndarray) -> None:
    """For DrQ-v2's form, of which only a blank row is the sign."""
    action = leaves(table.found["action"])[0]
    stored = table.arrays[table.names.get("discount", action.name)]
    if len(getattr(stored, "shape", [0])) < 2 and _is_discrete(action):
        raise problem(
            table.label,
            f"row 0 could be a step whose {action.name!r} is 0, or only the first observation. "
            f"{_FIRST_ROW}",
        )
    odd = np.flatnonzero(blank[1:])
    lengths = np.diff(odd, prepend=-1, append=table.rows - 1)
    evenly_spaced = not np.ptp(lengths) and lengths[0] > 1
    if odd.size and (not table.origin.episode or (evenly_spaced and not _is_discrete(action))):
        raise problem(
            table.label,
            f"row {odd[0] + 1} has no action or reward, like row 0, so it may begin an episode, "
            "but no column such as 'step_type' says so. Pass the episodes as a list of dicts, or "
            "first_row='reset' if there is only one.",
        )


def _is_discrete(action: Column) -> bool:
    """Whether 0 is a likely action, and so no sign of a placeholder."""
    return action.dtype.kind != "f" or (not action.shape and not (action.scalars() % 1).any())


def _note_final_rewards(table: Table, ends: Ends, findings: Findings) -> None:
    if not _blank_rows(table, ("reward",))[~ends.is_step].all():
        findings.note(
            "left out the rewards in the last rows of episodes, which were taken to hold only a "
            "final observation. If those rows are steps, pass final_obs='missing'; if not, "
            f"'stored'. {_DREAMER_V3}"
        )


def _require_time_limits(table: Table, ends: Ends) -> None:
    if not table.found.keys() & {"truncated", "done"}:
        raise problem(
            table.label,
            "there are no timeouts and no next observations, so nothing shows where a time "
            "limit ended an episode. Pass time_limit= with the env's most steps per episode, "
            "or time_limit=math.inf if it has none.",
        )
    lengths = np.diff(np.flatnonzero(ends.truncated | ends.closing), prepend=-1)
    if len(lengths) > 1 and (np.ptp(lengths[:-1]) or lengths[-1] > lengths[0]):
        _require_terminals(table, "its time limits come after unequal numbers of steps")


def _require_terminals(table: Table, sign: str) -> None:
    """D4RL's names without its `terminals`, where episodes seem to end by other causes too."""
    told = {*table.options.columns, *table.found} & {"terminated", "done", "discount"}
    if table.names.get("truncated") == "timeouts" and not told and not table.markers:
        raise problem(
            table.label,
            f"there is no column 'terminals', but {sign}. Name it with "
            "columns={'terminated': ...}, or pass None there if no episode terminates.",
        )


def require_flags_match_breaks(table: Table, ends: Ends, breaks: np.ndarray) -> None:
    """Compares the flags with `breaks`, the rows whose `next_obs` is not the next row's `obs`."""
    inside, flagged = ~table.run_ends(), ends.terminated | ends.truncated
    limits = (ends.truncated | ends.closing) & ~ends.terminated & inside
    if table.options.final_obs is None and limits.any() and not breaks[limits].any():
        raise problem(
            table.label,
            "the next observation at every time limit equals the following episode's first, "
            "so the final ones may be missing. Pass final_obs='missing' to drop those steps, "
            "or final_obs='stored' if the env was not reset there.",
        )
    if not (odd := np.flatnonzero(breaks & inside & ~flagged & ~ends.closing)).size:
        return
    _require_terminals(table, f"an episode ends in row {odd[0]} with no time limit")
    roles = [role for role in FLAGS if role in table.names]
    lags = (flagged[1:] == breaks[:-1]).all() and len(odd) + flagged[0] > 1
    if lags and len(roles) == 1 and roles[0] not in table.options.columns:
        name = table.names[roles[0]]
        raise problem(
            table.label,
            f"{name!r} is set one row after each end that {table.names['next_obs']!r} shows. Pass "
            f"columns={{'first': {name!r}}} if it marks the first row of each episode, or "
            f"columns={{{roles[0]!r}: {name!r}}} if it is right as it is.",
        )
