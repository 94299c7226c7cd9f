"""The `columns=` that an error offers for a column that may have been misread."""

from collections.abc import Iterator

import numpy as np

from jaxreplay.io.datasets.marker_names import is_mask, may_precede_reset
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

Columns = dict[str, str | None]


def for_unused(table: Table, name: str, kind: str | None, values: np.ndarray | None = None) -> str:
    """How to use a column, and how to ignore it. `kind` is None if no role could take it."""
    ignore = f"If it does not, pass columns={{{name!r}: None}}."
    if kind not in _MEANINGS:
        return (
            f"If it does, pass the episodes as a list of dicts, with only their real rows. {ignore}"
        )
    uses = ", or ".join(f"columns={x} if it {when}" for x, when in _uses(table, name, kind, values))
    invert = "If it marks those rows with 0, invert it first. " * (
        kind != "discount" and is_mask(name)
    )
    return f"Pass {uses}. {invert}{ignore}"


def trusting_mask(table: Table, name: str) -> Columns:
    """The choice by which the flags only end episodes, and this mask tells which ends terminate."""
    chosen: Columns = {"discount": name}
    if flag := table.names.get("done") or table.names.get("terminated"):
        chosen["done"] = flag
    if "terminated" in table.names:
        chosen["terminated"] = None
    return chosen


def _uses(
    table: Table, name: str, kind: str, values: np.ndarray | None
) -> Iterator[tuple[Columns, str]]:
    """Each way to use the column, and the condition on which it gives the right steps."""
    roles = [kind]
    if kind in ("done", "last") or (kind == "first" and may_precede_reset(name)):
        tells_apart = not {"terminated", "truncated", "discount"}.isdisjoint(table.found)
        roles = ["terminated", "truncated", *["done"] * tells_apart, *[kind] * (kind != "done")]
    if kind in ("terminated", "done") and is_mask(name):
        roles.append("discount")
    for role in roles:
        if values is None:
            yield {role: name}, _MEANINGS[role]
        elif role == "discount":
            yield from _uses_of_mask(table, name, values == 0)
        else:
            yield {role: name} | _keeping_ends(table, role, values != 0), _MEANINGS[role]


def _keeping_ends(table: Table, role: str, marks: np.ndarray) -> Columns:
    """Makes a flag that loses its role the `done`, if it has ends that `marks` lacks."""
    names = table.names
    if role not in ("terminated", "truncated") or "done" in names:
        return {}
    if role in names and "terminated" in names and (table.found[role].flags() & ~marks).any():
        return {"done": names[role]}
    return {}


def _uses_of_mask(table: Table, name: str, zeros: np.ndarray) -> Iterator[tuple[Columns, str]]:
    flags = [role for role in ("terminated", "done") if role in table.found]
    flagged = np.any([table.found[role].flags() for role in flags], axis=0)
    if not flags or not (zeros & ~flagged).any():
        yield trusting_mask(table, name), _MEANINGS["discount"]
        return
    chosen: Columns = {"discount": name} | dict.fromkeys(flags)
    flags_more = (flagged & ~zeros).any()
    if flags_more and "truncated" not in table.found:
        chosen["truncated"] = table.names[flags[-1]]
    yield chosen, "is 0 at each step that terminates an episode, and at no other"
    chosen = trusting_mask(table, name) if flags_more else {"discount": name}
    yield chosen, f"{_MEANINGS['discount']}, even if the episode goes on"
