"""Reads a table's rows as steps, a chunk at a time."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxreplay.io import streams
from jaxreplay.io.datasets import columns
from jaxreplay.io.datasets.columns import Block, Pass, leaves, problem
from jaxreplay.io.datasets.ends import (
    Ends,
    earlier,
    find_ends,
    require_none,
    require_resets_after_time_limits,
)
from jaxreplay.io.datasets.tables import Table
from jaxreplay.records import PyTree, Transition
from jaxreplay.validation.casting import to_stored


def blocks_of(table: Table, this_pass: Pass) -> Iterator[Block]:
    """The steps in order. An episode that stops with no flag is marked as truncated."""
    if not table.rows:
        return
    # The last of `final_rows` is read only as the row after another.
    rows, length = table.rows - table.format.final_rows, streams.chunk_length(2 * table.row_bytes)
    parts = [slice(start, min(start + length, rows)) for start in range(0, rows, length)]
    breaks, has_next = np.zeros(table.rows, bool), "next_obs" in table.found
    if has_next and table.options.time_limit not in (None, math.inf):
        breaks = np.concatenate([_stored_observations(table, part)[2] for part in parts])
    ends = find_ends(table, breaks, this_pass)
    require_none(table, ends, this_pass)
    lost = _steps_with_no_next_obs(table, ends)
    this_pass.dropped += int(lost.sum())
    kept = ends.is_step & ~lost
    truncated = ends.truncated | ((ends.closing | earlier(lost)) & ~ends.terminated)

    ended = True
    for part in parts:
        if has_next:
            obs, next_obs, breaks[part] = _stored_observations(table, part)
        else:
            obs, next_obs = _consecutive_observations(table, ends, part)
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
        if (discount := steps.env_discount) is not None:
            plain = (discount.T == 1) | (terminated & (discount.T == 0))
            this_pass.discounts |= not plain.all()
        if len(first):
            yield Block(table.origin.label, steps, first)
    if has_next:
        require_resets_after_time_limits(table, ends, breaks)


def _steps_with_no_next_obs(table: Table, ends: Ends) -> np.ndarray:
    """Terminations are not among them, since no target uses what follows one."""
    is_missing = table.options.final_obs == "missing"
    if "next_obs" in table.found:
        missing = (ends.truncated | (ends.closing & ~table.run_ends())) & is_missing
    else:
        missing = ends.is_step & ~ends.continues & (is_missing or not table.format.is_demonstration)
    return np.asarray(missing & ~ends.terminated)


def _stored_observations(table: Table, part: slice) -> tuple[PyTree, PyTree, np.ndarray]:
    """`obs` and `next_obs` of some rows, and where the next row's `obs` is not `next_obs`."""
    seen = columns.read(table.found["obs"], part.start, part.stop + 1)
    next_obs = columns.read(table.found["next_obs"], part.start, part.stop)
    breaks = np.zeros(part.stop - part.start, bool)
    for a, b in zip(jax.tree.leaves(next_obs), jax.tree.leaves(seen), strict=True):
        breaks[: len(b) - 1] |= streams.rows_differ(a[: len(b) - 1], b[1:])
    return streams.slice_leaves(seen, 0, len(breaks)), next_obs, breaks


def _consecutive_observations(table: Table, ends: Ends, part: slice) -> tuple[PyTree, PyTree]:
    """A step whose episode has no further row gets its own `obs`, and never another episode's."""
    seen = columns.read(table.found["obs"], part.start, part.stop + 1)
    count = part.stop - part.start
    following: Any = slice(1, None)
    if not (table.has_finals or ends.continues[part].all()):
        following = np.arange(count) + ends.continues[part]
    return streams.slice_leaves(seen, 0, count), jax.tree.map(lambda x: x[following], seen)


def _fields(table: Table, ends: Ends, part: slice, keep: Any) -> dict[str, Any]:
    """The fields that are neither observations nor flags."""

    def read(tree: PyTree, shift: bool) -> Any:
        return columns.read(tree, part.start + shift, part.stop + shift, keep)

    def field(role: str) -> Any:
        return read(table.found[role], role in table.format.arriving)

    def floats(role: str, default: Any) -> Any:
        x = field(role) if role in table.found else default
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
    extras = {name: read(x, _is_a_row_later(table, name)) for name, x in table.extras.items()}
    return {
        "action": field("action"),
        "reward": reward,
        "extras": extras or None,
        "env_discount": discount,
        "active": None if ends.active is None else ends.active[part][keep],
    }


def _is_a_row_later(table: Table, name: str) -> bool:
    """Whether a step's value of an extra is in the row after that of its `obs`."""
    if (beside := table.options.extras.get(name)) is None:
        return "action" in table.format.arriving
    has_finals = table.format.final_rows or all(
        x.length > table.rows for x in leaves(table.extras[name])
    )
    if beside == "next_obs" and not has_finals:
        raise problem(
            table.label,
            f"{name!r} has one row per step, and none for a final observation. Keep it as it is, "
            f"with extras=[{name!r}].",
        )
    return beside == "next_obs"
