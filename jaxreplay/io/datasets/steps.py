"""Reads a table's rows as steps, after working out from its flags where episodes end."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay.io import streams
from jaxreplay.io.datasets import columns
from jaxreplay.io.datasets.columns import (
    Column,
    ReadPass,
    StepBlock,
    dataset_error,
    leaves,
    require_length,
)
from jaxreplay.io.datasets.formats import FLAGS
from jaxreplay.io.datasets.tables import Table
from jaxreplay.records import PyTree, Transition
from jaxreplay.validation.casting import to_stored


class _TableEnds(NamedTuple):
    """Where episodes end, with a value per row. A step belongs to the row of its `obs`."""

    is_step: np.ndarray
    """False in a row that holds only a final observation."""
    terminated: np.ndarray
    truncated: np.ndarray
    """Whether a flag or the time limit truncates the episode."""
    is_last: np.ndarray
    """Whether a marker, or the end of the data, makes it its episode's last step."""
    resets: np.ndarray
    """Whether its flags say that the env was reset after it."""
    bootstraps: np.ndarray | None
    """False at each termination, for tables in which a termination need not end the episode."""
    active: np.ndarray | None
    """`[rows, A]`, if each agent has its own flags."""


def _from_next_row(rows: np.ndarray, last: bool = False) -> np.ndarray:
    """Each row gets the value of the one after it."""
    moved = np.empty_like(rows)
    moved[:-1], moved[-1] = rows[1:], last
    return moved


def _from_previous_row(rows: np.ndarray, first: bool = False) -> np.ndarray:
    """Each row gets the value of the one before it."""
    return _from_next_row(rows[::-1], first)[::-1]


def _find_ends(table: Table, breaks: np.ndarray) -> _TableEnds:
    """Works out where episodes end. The time limit's count also restarts at each of `breaks`."""
    entry, last_rows = table.format, _last_rows(table)
    is_step = ~last_rows if entry.final_rows else np.ones_like(last_rows)
    is_last = _from_next_row(last_rows) & is_step if entry.final_rows else last_rows
    terminated, truncated = _flags(table, is_step, is_last, breaks)

    bootstraps = active = None
    if table.agents:
        active = _active_agents(table, terminated | truncated, is_last)
        bootstraps, ended = active & ~terminated, (terminated | truncated).all(1)
        truncated = ended & bootstraps.any(1)
        terminated = ended & ~truncated
    else:
        terminated, truncated = terminated[:, 0], truncated[:, 0]
        if entry.is_demonstration:
            bootstraps = ~terminated if _shows_terminations(table) else None
            terminated, truncated = terminated & is_last, truncated & is_last

    no_reset_after = FLAGS if table.options.final_obs == "stored" else entry.no_reset_after
    resets = _resets(terminated, truncated, no_reset_after)
    return _TableEnds(is_step, terminated, truncated, is_last, resets, bootstraps, active)


def _shows_terminations(table: Table) -> bool:
    roles = {"terminated", "discount"} | ({"done"} if table.format.done != "time limit" else set())
    return not (table.options.lacks("terminated") or roles.isdisjoint(table.by_role))


def _resets(
    terminated: np.ndarray, truncated: np.ndarray, no_reset_after: frozenset[str]
) -> np.ndarray:
    by_termination = terminated & ("terminated" not in no_reset_after)
    return by_termination | (truncated & ("truncated" not in no_reset_after))


def _last_rows(table: Table) -> np.ndarray:
    """Returns the rows after which the markers begin another episode, or the data ends."""
    last_rows = table.run_ends()
    by_marker = {role: _last_rows_by(role, table.by_role[role]) for role in table.markers}
    for role, other in zip(by_marker, list(by_marker)[1:], strict=False):
        if (invalid := np.flatnonzero((by_marker[role] != by_marker[other]) & ~last_rows)).size:
            a, b = table.by_role[role].name, table.by_role[other].name
            raise dataset_error(
                table.label,
                f"{a!r} and {b!r} disagree on whether an episode ends in row {invalid[0]}. Ignore "
                f"the wrong one, with columns={{{role!r}: None}} or columns={{{other!r}: None}}.",
            )
    return functools.reduce(np.logical_or, by_marker.values(), last_rows)


def _last_rows_by(role: str, column: Column) -> np.ndarray:
    if role == "step_type":
        kind = column.values_among((0, 1, 2), "step types are 0, 1 and 2")
        return np.asarray(_from_next_row(kind == 0) | (kind == 2))
    if role == "episode":
        ids = column.read_raw(0, column.length)
        return np.append((ids[1:] != ids[:-1]).any(axis=tuple(range(1, ids.ndim))), True)
    if role == "step":
        rises = np.diff(column.read_raw(0, column.length).astype(np.float64))
        if (rises % 1).any() or (rises.max(initial=0) > 1 and 1 not in rises):
            raise dataset_error(
                column.label,
                f"{column.name!r} does not count steps one by one. Convert it to such a count, "
                "or leave it out with ignore=.",
            )
        return np.append(rises != 1, True)
    flags = column.flags()
    return _from_next_row(flags) if role == "first" else flags if role == "last" else ~flags


def _flags(
    table: Table, is_step: np.ndarray, is_last: np.ndarray, breaks: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns `terminated` and `truncated`, `[rows, agents or 1]`, with the time limit applied."""
    by_role, entry, limit = table.by_role, table.format, table.options.time_limit
    unset = np.zeros((table.rows, math.prod(table.agents)), bool)

    def of_steps(role: str) -> np.ndarray:
        flags = np.zeros(table.rows, bool)
        if role in by_role and entry.final_rows:
            flags = _from_next_row(by_role[role].flags(_from_previous_row(is_step)))
        elif role in by_role:
            flags = by_role[role].flags()
        return flags.reshape(table.rows, -1) | unset

    terminated, truncated, done = map(of_steps, ("terminated", "truncated", "done"))
    closes = is_last[:, None]
    if entry.name == "stable-baselines" and by_role.keys().isdisjoint(FLAGS):
        done = closes
    if "terminated" in by_role or table.options.lacks("terminated"):
        pass
    elif "discount" in by_role:
        terminated = _zero_discounts(table, is_step)[:, None] | unset
        if "done" in by_role or entry.done == "time limit":
            terminated = terminated & (done | truncated | closes)
    elif entry.done != "time limit":
        # Either every end is `done`, or only the terminations are.
        terminated = done & ~truncated if done[truncated].all() else done
    truncated = truncated | (done & ~terminated)

    if limit is not None and limit < math.inf:
        resets = _resets(terminated, truncated, entry.no_reset_after).all(1)
        counts = _steps_since_reset(resets | is_last | breaks | ~is_step)
        late = ((counts % limit == 0) & is_step)[:, None]
        # A flag at the limit is the limit's own, unless another column confirms a termination.
        if "discount" not in by_role and not {"terminated", "done"} <= by_role.keys():
            terminated = terminated & ~(late & ~truncated)
        truncated = truncated | (late & ~terminated)
    return terminated, truncated


def _zero_discounts(table: Table, is_step: np.ndarray) -> np.ndarray:
    rows = _from_previous_row(is_step) if "discount" in table.format.in_next_row else is_step
    discount, zeros = table.by_role["discount"].read(0, table.rows, rows), np.zeros_like(is_step)
    zeros[is_step] = ~discount.any(axis=tuple(range(1, discount.ndim)))
    return zeros


def _steps_since_reset(resets: np.ndarray) -> np.ndarray:
    """Returns each row's number since the last of `resets` before it, from 1."""
    number = np.arange(1, len(resets) + 1)
    return number - np.maximum.accumulate(np.where(_from_previous_row(resets), number - 1, 0))


def _active_agents(table: Table, flagged: np.ndarray, is_last: np.ndarray) -> np.ndarray:
    """Returns which agents are active. An agent's flag must stay set until all agents' are."""
    gone = _from_previous_row(flagged & ~(flagged.all(1) | is_last)[:, None])
    if len(invalid := np.argwhere(gone & ~flagged)):
        raise dataset_error(
            table.label,
            f"agent {invalid[0, 1]} has a flag in row {invalid[0, 0] - 1} and none in the next, "
            "though the episode goes on. Keep each flag set until all agents have one, or pass "
            "Transitions.",
        )
    return ~gone


def _require_consistent(table: Table, ends: _TableEnds, this_pass: ReadPass) -> None:
    """Raises if flags or rewards contradict the format, the markers or the user's arguments."""
    _require_rewards_in_all_or_none(table, this_pass)
    if not (table.by_role.keys().isdisjoint({"episode", "step"}) or table.format.has_fragments):
        _require_rows_together(table, ends)
    if "next_obs" not in table.by_role and (table.has_final_obs or table.markers):
        _require_flags_at_marked_ends(table, ends)
    if "not_last" in table.by_role and "terminals" in table.arrays:
        _require_terminals_match_valids(table)
    elif table.format.final_rows and not table.format.in_next_row and table.format.done is None:
        _require_no_final_rewards(table, ends)
    if table.format.final_rows and not table.format.in_next_row:
        _require_final_rows_marked(table, ends)
    if table.origin.longest_episode:
        _require_unambiguous_dones(table, ends)
    is_episode = table.format.group_is_episode
    has_time_limit = table.options.time_limit not in (None, math.inf)
    if table.origin.may_continue and not is_episode and has_time_limit:
        _require_unambiguous_time_limits(table, ends, this_pass)


def _require_rewards_in_all_or_none(table: Table, this_pass: ReadPass) -> None:
    this_pass.label_by_has_rewards["reward" in table.by_role] = table.origin.label
    if len(labels := this_pass.label_by_has_rewards) > 1:
        raise dataset_error(
            labels[False],
            f"there are no rewards, but {labels[True]} has them. Add them, or read every reward "
            "as 0 with columns={'reward': None}.",
        )


def _require_flags_at_marked_ends(table: Table, ends: _TableEnds) -> None:
    if not (unmarked := ends.resets & ~ends.is_last).any():
        return
    by_role, row = table.by_role, int(unmarked.argmax())
    roles = ("terminated", "done", "discount") if ends.terminated[row] else ("truncated", "done")
    by = next((repr(by_role[role].name) for role in roles if role in by_role), "time_limit=")
    if table.markers:
        cause, fix = f"{by_role[table.markers[0]].name!r} marks no end there", "correct one of them"
    else:
        cause = "there is one more observation than steps, as for one episode"
        fix = "pass the episodes as a list of dicts, or trim columns of unequal length"
    raise dataset_error(
        table.label,
        f"according to {by}, an episode ends in row {row + table.format.final_rows}, but {cause}. "
        f"If the env went on with no reset, pass final_obs='stored'. Otherwise {fix}.",
    )


def _require_rows_together(table: Table, ends: _TableEnds) -> None:
    """Raises if the rows of episodes are interleaved, as in the log of a vector env."""
    column = table.by_role.get("episode") or table.by_role["step"]
    values = column.read_raw(0, table.rows)
    rows = np.flatnonzero(ends.is_last)
    is_open = ~(ends.terminated | ends.truncated | table.run_ends())[rows]
    if "episode" in table.by_role:
        ids = [str(x) for x in values[rows].tolist()]
        newest = dict(zip(ids, rows, strict=True))
        returns = np.array([newest[x] for x in ids], int) > rows
    else:  # Only episodes of one step repeat a count, and it is the lowest.
        returns = (values[rows] == _from_next_row(values)[rows]) & (values[rows] > values.min())
    if len(invalid := rows[is_open & returns]):
        raise dataset_error(
            table.label,
            f"according to {column.name!r}, the episode of row {invalid[0]} stops with no flag, "
            "but seems to continue later. Sort the rows so that each episode's are together, and "
            "give each episode an id of its own.",
        )


def _require_terminals_match_valids(table: Table) -> None:
    """OGBench's compact `terminals` are set in each trajectory's last two rows, and no others."""
    terminals = Column(table.label, "terminals", table.arrays["terminals"])
    valids = table.by_role["not_last"]
    require_length(table.label, terminals, valids)
    inside = valids.flags() & _from_next_row(valids.flags(), True)
    if (invalid := np.flatnonzero(terminals.flags().ravel() & inside)).size:
        raise dataset_error(
            table.label,
            f"'terminals' is set in row {invalid[0]}, but 'valids' marks no end there. Pass "
            "format='columns' and ignore=['valids'] if 'terminals' are terminations.",
        )


def _require_no_final_rewards(table: Table, ends: _TableEnds) -> None:
    """Raises if a row for a final observation has a reward, as in many RLDS datasets."""
    if "reward" not in table.by_role or table.options.final_obs is not None:
        return
    column = table.by_role["reward"]
    rewards = np.ma.filled(column.rows(0, table.rows), 0)[~ends.is_step]
    if np.nan_to_num(rewards).any():
        raise dataset_error(
            table.label,
            f"an episode's last row has a {column.name!r}, but should hold only a final "
            "observation. Pass final_obs='missing' if such rows are steps, or final_obs='stored' "
            "if their rewards mean nothing.",
        )


def _require_final_rows_marked(table: Table, ends: _TableEnds) -> None:
    """Raises if an episode stops in a row that is a step, whose action would be lost."""
    role = next((x for x in ("last", "not_last", "step_type") if x in table.by_role), None)
    if role is None or table.options.final_obs is not None:
        return
    column = table.by_role[role]
    marked = column.read_raw(0, table.rows) == {"last": 1, "not_last": 0, "step_type": 2}[role]
    if (invalid := np.flatnonzero(~ends.is_step & ~marked)).size:
        raise dataset_error(
            table.label,
            f"an episode stops in row {invalid[0]}, but {column.name!r} does not mark that as its "
            "final observation, so the data may be cut short. Pass final_obs='stored' to use only "
            "that row's observation.",
        )


def _require_unambiguous_dones(table: Table, ends: _TableEnds) -> None:
    """Raises if a `done` may be a time limit, which only the longest episodes can have reached."""
    by_role = table.by_role
    is_told = table.options.time_limit is not None or len(by_role.keys() & FLAGS) > 1
    if is_told or ends.bootstraps is None or not {"reward", "done"} <= by_role.keys():
        return
    longest = table.origin.longest_episode
    was_done = _from_previous_row(~ends.bootstraps & ~ends.is_last)
    if (ends.terminated & ~was_done & (_steps_since_reset(ends.is_last) == longest)).any():
        raise dataset_error(
            table.label,
            f"{by_role['done'].name!r} ends an episode of {longest:,} steps, and none is longer, "
            "so that may be a time limit. Pass time_limit= with the most steps that an episode "
            "could take, or math.inf if there was no limit. If no episode terminates, "
            "columns={'terminated': None} will do.",
        )


def _require_unambiguous_time_limits(table: Table, ends: _TableEnds, this_pass: ReadPass) -> None:
    """Raises if the time limits would fall elsewhere if this table continued the previous one."""
    limit, by_role = table.options.time_limit or 1, table.by_role.keys()
    if table.has_final_obs or "truncated" in by_role or {"terminated", "done"} <= by_role:
        return  # The count decides nothing.
    flagged = ends.terminated | ends.truncated
    last_rows = np.flatnonzero(flagged | ends.is_last)
    carried, lengths = this_pass.unfinished_steps, np.diff(last_rows, prepend=-1)
    lengths[0] += carried
    this_pass.unfinished_steps = 0 if flagged[-1] else int(lengths[-1] % limit)
    ends_by_count = "terminated" not in by_role and (ends.terminated[last_rows[0]] or table.markers)
    if carried and lengths[0] + bool(ends_by_count) > limit:
        raise dataset_error(
            table.label,
            "row 0 could begin an episode, or continue the one that the file or group before it "
            "left unfinished, so time_limit= cannot tell where episodes end. If it continues, join "
            "their columns in one dict. If each begins with an episode, pass a list of dicts.",
        )


def _require_resets_after_time_limits(table: Table, ends: _TableEnds, breaks: np.ndarray) -> None:
    """Raises if no time limit is followed by a reset, so final observations may be missing.

    `breaks` are the rows whose `next_obs` is not the next row's `obs`.
    """
    limits = (ends.truncated | ends.is_last) & ~ends.terminated & ~table.run_ends()
    no_reset_after = (
        table.options.final_obs is not None or "truncated" in table.format.no_reset_after
    )
    if not no_reset_after and limits.any() and not breaks[limits].any():
        raise dataset_error(
            table.label,
            "the next observation at every time limit equals the following episode's first, "
            "so the final ones may be missing. Pass final_obs='missing' to store none, "
            "or final_obs='stored' if the env was not reset there.",
        )


def read_table(table: Table, this_pass: ReadPass) -> Iterator[StepBlock]:
    """Yields the steps in order. An episode that stops with no flag is marked as truncated."""
    if not table.rows:
        return
    # The last of `final_rows` is read only as the row after another.
    rows, length = table.rows - table.format.final_rows, streams.chunk_length(2 * table.row_bytes)
    parts = [slice(start, min(start + length, rows)) for start in range(0, rows, length)]
    breaks, has_next = np.zeros(table.rows, bool), "next_obs" in table.by_role
    if has_next and table.options.time_limit not in (None, math.inf):
        breaks = np.concatenate([_stored_observations(table, part)[2] for part in parts])
    ends = _find_ends(table, breaks)
    _require_consistent(table, ends, this_pass)
    kept, truncated = ends.is_step, ends.truncated | (ends.is_last & ~ends.terminated)

    ended = True
    for part in parts:
        if has_next:
            obs, next_obs, breaks[part] = _stored_observations(table, part)
        else:
            obs, next_obs = _consecutive_observations(table, part)
        terminated = ends.terminated[part]
        cut = truncated[part] | (breaks[part] & ~terminated)
        closes = terminated | cut | ~kept[part]
        first, ended = np.append(ended, closes[:-1]), closes[-1]
        keep: Any = ...
        if not kept[part].all():
            keep = kept[part]
            obs, next_obs, terminated, cut, first = jax.tree.map(
                lambda x, keep=keep: x[keep], (obs, next_obs, terminated, cut, first)
            )
        fields = _fields(table, ends, part, keep)
        steps = Transition(obs, terminated=terminated, truncated=cut, next_obs=next_obs, **fields)
        if len(first):
            yield StepBlock(table.origin.label, steps, first)
    if has_next:
        _require_resets_after_time_limits(table, ends, breaks)


def _stored_observations(table: Table, part: slice) -> tuple[PyTree, PyTree, np.ndarray]:
    """Reads `obs` and `next_obs`, and finds where the next row's `obs` is not `next_obs`."""
    obs_rows = columns.read(table.by_role["obs"], part.start, part.stop + 1)
    next_obs = columns.read(table.by_role["next_obs"], part.start, part.stop)
    breaks = np.zeros(part.stop - part.start, bool)
    for a, b in zip(jax.tree.leaves(next_obs), jax.tree.leaves(obs_rows), strict=True):
        breaks[: len(b) - 1] |= streams.rows_differ(a[: len(b) - 1], b[1:])
    return streams.slice_leaves(obs_rows, 0, len(breaks)), next_obs, breaks


def _consecutive_observations(table: Table, part: slice) -> tuple[PyTree, PyTree]:
    """Reads `obs`, and takes `next_obs` from the following rows if the final ones are there."""
    if not table.has_final_obs:
        return columns.read(table.by_role["obs"], part.start, part.stop), None
    obs_rows = columns.read(table.by_role["obs"], part.start, part.stop + 1)
    return streams.slice_leaves(obs_rows, 0, -1), streams.slice_leaves(obs_rows, 1, None)


def _fields(table: Table, ends: _TableEnds, part: slice, keep: Any) -> dict[str, Any]:
    """Reads the fields that are neither observations nor flags."""

    def read(tree: PyTree, shift: bool) -> Any:
        return columns.read(tree, part.start + shift, part.stop + shift, keep)

    def field(role: str) -> Any:
        return read(table.by_role[role], role in table.format.in_next_row)

    def floats(role: str, default: Any) -> Any:
        x = field(role) if role in table.by_role else default
        if x is None or x.dtype.kind == "f":
            return x
        name = f"load_dataset: in {table.label}, the {role}"
        return to_stored(name, x, np.float32, "Convert that column to floats.", exact=True)

    no_rewards = np.zeros(part.stop - part.start, np.float32)[keep]
    reward, discount = floats("reward", no_rewards), floats("discount", None)
    if ends.bootstraps is not None:
        own = ends.bootstraps[part][keep].astype(np.float32)
        discount = own if discount is None else (own.T * discount.T).T
    if table.agents and reward.ndim == 1:  # The team's reward is each agent's.
        reward = np.repeat(reward[:, None], table.agents[0], axis=1)
    extras = {name: read(x, _is_in_next_row(table, name)) for name, x in table.extras.items()}
    return {
        "action": field("action"),
        "reward": reward,
        "extras": extras or None,
        "env_discount": discount,
        "active": None if ends.active is None else ends.active[part][keep],
    }


def _is_in_next_row(table: Table, name: str) -> bool:
    """Whether a step's value of an extra is in the row after that of its `obs`."""
    if (row_of := table.options.extras.get(name)) is None:
        return "action" in table.format.in_next_row
    has_final_obs = table.format.final_rows or all(
        x.length > table.rows for x in leaves(table.extras[name])
    )
    if row_of == "next_obs" and not has_final_obs:
        raise dataset_error(
            table.label,
            f"{name!r} has one row per step, and none for a final observation. Keep it as it is, "
            f"with extras=[{name!r}].",
        )
    return row_of == "next_obs"
