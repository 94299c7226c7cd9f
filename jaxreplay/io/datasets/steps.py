"""Reads a table's rows as steps, a chunk at a time."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxreplay.io import streams
from jaxreplay.io.datasets import ambiguity, columns, shards
from jaxreplay.io.datasets.blocks import Block
from jaxreplay.io.datasets.columns import leaves, problem
from jaxreplay.io.datasets.ends import Ends, earlier, find_ends
from jaxreplay.io.datasets.findings import Findings
from jaxreplay.io.datasets.tables import Table
from jaxreplay.io.datasets.unused import require_nothing_unread
from jaxreplay.records import PyTree, Transition


def blocks_of(table: Table, findings: Findings) -> Iterator[Block]:
    """The steps in order. An episode that stops with no flag is marked as truncated."""
    if not table.rows:
        return
    ends, has_next = find_ends(table, findings), "next_obs" in table.found
    if not has_next:
        require_nothing_unread(table, ends, findings)
        ambiguity.require_one_reading(table, ends, findings)
    shards.doubt_first_episode(table, ends, findings)
    lost = _steps_with_no_next_obs(table, ends)
    findings.dropped += int(lost.sum())
    kept = ends.is_step & ~lost
    truncated = ends.truncated | ((ends.closing | earlier(lost)) & ~ends.terminated)

    breaks, ended = np.zeros(table.rows, bool), True
    # The last of `final_rows` is read only as the row after another.
    rows, length = table.rows - table.format.final_rows, streams.chunk_length(2 * table.row_bytes)
    for start in range(0, rows, length):
        part = slice(start, min(start + length, rows))
        obs, next_obs, breaks[part] = _observations(table, ends, part)
        terminated = ends.terminated[part]
        cut = truncated[part] | (breaks[part] & ~terminated)
        closes = terminated | cut | ~kept[part]
        first, ended = np.append(ended, closes[:-1]), closes[-1]
        steps = Transition(
            obs, terminated=terminated, truncated=cut, next_obs=next_obs, **_fields(table, part)
        )
        if not (keep := kept[part]).all():
            steps, first = jax.tree.map(lambda x, keep=keep: x[keep], (steps, first))
        if (discount := steps.env_discount) is not None:
            plain = (discount.T == 1) | (steps.terminated & (discount.T == 0))
            findings.discounts |= not plain.all()
        if len(first):
            yield Block(table.origin.label, steps, first)
    if has_next:
        require_nothing_unread(table, ends._replace(closing=ends.closing | breaks), findings)
        ambiguity.require_one_reading(table, ends, findings)
        ambiguity.require_flags_match_breaks(table, ends, breaks)


def _steps_with_no_next_obs(table: Table, ends: Ends) -> np.ndarray:
    """Terminations are not among them, since no target uses what follows one."""
    if "next_obs" not in table.found:
        missing = ends.is_step & ~ends.continues
    else:
        missing = ends.truncated | (ends.closing & ~table.run_ends())
        missing &= table.options.final_obs == "missing"
    return np.asarray(missing & ~ends.terminated)


def _observations(table: Table, ends: Ends, part: slice) -> tuple[PyTree, PyTree, np.ndarray]:
    """`obs` and `next_obs` of some rows, and where the next row's `obs` is not `next_obs`."""
    count = part.stop - part.start
    seen = columns.read(table.found["obs"], part.start, part.stop + 1)
    obs, following = streams.slice_leaves(seen, 0, count), streams.slice_leaves(seen, 1, None)
    breaks = np.zeros(count, bool)
    if "next_obs" in table.found:
        next_obs = columns.read(table.found["next_obs"], part.start, part.stop)
        for a, b in zip(jax.tree.leaves(next_obs), jax.tree.leaves(following), strict=True):
            breaks[: len(b)] |= streams.rows_differ(a[: len(b)], b)
    elif table.has_finals or ends.continues[part].all():
        next_obs = following
    else:  # A termination gets its own `obs`, and never another episode's.
        row = np.arange(count) + ends.continues[part]
        next_obs = jax.tree.map(lambda x: x[row], seen)
    return obs, next_obs, breaks


def _fields(table: Table, part: slice) -> dict[str, Any]:
    """The fields that are neither observations nor flags."""

    def read(tree: PyTree, shift: bool) -> Any:
        return columns.read(tree, part.start + shift, part.stop + shift)

    def field(role: str) -> Any:
        return read(table.found[role], role in table.format.arriving)

    def floats(x: np.ndarray) -> np.ndarray:
        return x if x.dtype.kind == "f" else x.astype(np.float32)

    no_rewards = np.zeros(part.stop - part.start, np.float32)
    extras = {name: read(x, _is_a_row_later(table, name)) for name, x in table.extras.items()}
    return {
        "action": field("action"),
        "reward": floats(field("reward")) if "reward" in table.found else no_rewards,
        "extras": extras or None,
        "env_discount": floats(field("discount")) if "discount" in table.found else None,
    }


def _is_a_row_later(table: Table, name: str) -> bool:
    """Whether a step's value of an extra is in the row after that of its `obs`."""
    if (beside := table.options.extras[name]) is None:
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
