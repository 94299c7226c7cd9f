"""Refuses a table if a column with no role could, by its name, say something that was not read.

A column that only repeats what was read passes.
"""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxreplay.io.datasets import advice, agreement, columns, marker_values, npz
from jaxreplay.io.datasets.agreement import Reading
from jaxreplay.io.datasets.columns import problem
from jaxreplay.io.datasets.ends import Ends
from jaxreplay.io.datasets.findings import Findings
from jaxreplay.io.datasets.marker_names import FLAG_KINDS, has_other_subject, is_id, kind_of
from jaxreplay.io.datasets.roles import FLAGS, NAMES
from jaxreplay.io.datasets.tables import Table

_SUBJECTS = {"terminated": "terminations", "truncated": "time limits", "discount": "discounts"}


def require_nothing_unread(table: Table, ends: Ends, findings: Findings) -> None:
    """Raises for the first unused column that does not agree with `ends`."""
    lacks_reward = "reward" not in table.found and not table.options.ignores("reward")
    read = Reading.of(table, ends)
    for name, kind, node in _unused(table, table.arrays):
        if kind == "next_obs" and _could_be_next_obs(table, name, node):
            raise _refusal(table, name, "could hold the next observations", kind)
        if name.lower() in ("info", "infos"):
            _note_pickled_infos(table, read, name, node, findings)
        if isinstance(node, Mapping) or not (kind or lacks_reward):
            continue
        if isinstance(node, tuple) and not (kind and all(map(np.isscalar, node))):
            continue
        try:
            array = columns.as_array(table.label, name, node)
        except ValueError:  # Its rows differ in shape, so it marks nothing.
            continue
        if not array.shape or not math.prod(array.shape):
            continue
        if lacks_reward and _could_be_reward(table, name, kind, array):
            raise _refusal(table, name, "could stand in, as there is no column 'rewards'", "reward")
        if kind is None or kind not in agreement.CHECKS:
            continue
        if array.shape[0] - table.rows in (0, table.outline.longer):
            _require_agreement(table, read, name, kind, array, findings, isinstance(node, tuple))
        elif array.shape == (1, table.rows):
            _require_agreement(table, read, name, kind, np.asarray(array[0:1]).T, findings, True)
        elif kind in ("lengths", "episode", *FLAG_KINDS):
            _require_offsets_agree(table, read, name, kind, array)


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
        if isinstance(node, tuple) and isinstance(rows := columns.by_column(list(node)), Mapping):
            node = rows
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


def _note_pickled_infos(
    table: Table, read: Reading, name: str, node: Any, findings: Findings
) -> None:
    told = read.flags_time_limits or table.options.time_limit is not None
    if not told and isinstance(node, npz.Member) and node.dtype.hasobject:
        findings.note(
            f"{name!r} may mark time limits, but holds pickled objects, which are not loaded. "
            "Pass dict(np.load(path, allow_pickle=True)) if you trust the file, or "
            f"columns={{{name!r}: None}} to ignore it."
        )


def _require_agreement(
    table: Table,
    read: Reading,
    name: str,
    kind: str,
    array: Any,
    findings: Findings,
    reshaped: bool,
) -> None:
    """For a column with a row for each step or observation. No role takes a `reshaped` one."""
    if wide := marker_values.is_wide(array):
        told = {kind, "done"} & {*table.found, *table.options.columns}
        if kind in FLAGS and array.dtype.kind in "bi" and not (told or "terminated" in table.found):
            raise _refusal(table, name, "could mark ends, but has several flags in each row")
        if has_other_subject(name) or (kind == "episode" and not is_id(name)):
            return
    if (marker := marker_values.marker_in(array, kind)) is None:
        return
    values, kind, fits_role = marker
    if len(values) > table.rows:
        values = values[:-1] if kind in ("first", "step_type", "step", "episode") else values[1:]
        fits_role = False

    def refusal(rows: np.ndarray) -> ValueError:
        fix = advice.for_unused(table, name, kind if fits_role and not reshaped else None, values)
        return problem(
            table.label,
            f"the {_SUBJECTS.get(kind, 'ends of episodes')} may be misread: {name!r} may hold "
            f"them, and differs in row {rows.argmax()}. {fix}",
        )

    odd = agreement.contradictions(name, kind, values, read)
    if wide and kind in ("discount", *FLAGS):  # An end need not be one for every entry.
        odd = odd & ((values == 0) == (kind == "discount"))
    doubt = findings.doubts[f"column {name}"]
    if kind == "discount":  # It must mean the same in every table.
        meanings = agreement.harmless_meanings(name, values, read)
        meanings &= findings.mask_meanings.get(name, meanings)
        findings.mask_meanings[name], doubt.confirmed = meanings, not meanings
        if odd.any() and doubt.error is None:
            doubt.error = refusal(odd)
        if doubt.error is not None and doubt.confirmed:
            raise doubt.error
    elif odd.any():
        raise refusal(odd)
    elif kind == "done" and read.roles & {"done", "truncated"}:
        # Flags that are never set may be placeholders, and then its ends need not be time limits.
        doubt.confirmed, doubt.dispelled = True, doubt.dispelled or bool(read.flagged.any())
        if doubt.error is None and (marks := (values != 0) & read.ended).any():
            doubt.error = refusal(marks)


def _require_offsets_agree(table: Table, read: Reading, name: str, kind: str, array: Any) -> None:
    """For a short list of the episodes' lengths, or of the rows at which they start or end."""
    if array.dtype.kind not in "iuf" or array.shape[1:] not in ((), (1,), (2,)):
        return
    one_fact = array.shape[0] == 1 and (kind == "episode" or not name.endswith("s"))
    if has_other_subject(name) or (table.origin.episode and one_fact):
        return
    values = np.asarray(array[0 : array.shape[0]]).reshape(array.shape[0], -1)[:, -1]
    if not ((values >= 0) & (values <= table.rows)).all() or (values % 1).any():
        return
    values = values.astype(np.int64)
    readings = [np.cumsum(values) - 1, values - 1, values]
    for last_rows in readings:
        inside = last_rows[(last_rows >= 0) & (last_rows < table.rows - 1)]
        if read.breaks[inside].all() and (len(inside) or len(values) == 1):
            return
    if table.origin.episode and np.isin(values, (0, table.rows - 1, table.rows)).all():
        return  # The bounds of this one episode.
    if values.sum() == table.rows or (np.diff(values) > 0).all():
        raise _refusal(table, name, "could list where the episodes lie, which no flag shows")


def _refusal(table: Table, name: str, claim: str, kind: str | None = None) -> ValueError:
    return problem(table.label, f"{name!r} {claim}. {advice.for_unused(table, name, kind)}")
