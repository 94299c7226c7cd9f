"""Finds the column of each role in a table: as the user chose, by its format or by a usual name."""

import fnmatch
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxreplay.io.datasets.columns import as_group, names_in, node_at
from jaxreplay.io.datasets.formats import GENERIC, Format
from jaxreplay.io.datasets.options import Options, is_within

USUAL = {
    "obs": ("observations", "observation", "obs"),
    "action": ("actions", "action", "acts", "act"),
    "reward": ("rewards", "reward", "rews", "rew"),
    "next_obs": ("next_observations", "next_observation", "next_obs", "obs_next"),
    "terminated": ("terminals", "terminal", "terminations", "termination", "terminated"),
    "truncated": ("timeouts", "timeout", "truncations", "truncation", "truncated"),
    "done": ("dones", "done"),
}
_STATES = {"obs": ("states", "state"), "next_obs": ("next_states", "next_state")}
"""Names that count only if there is no `obs`: beside one, they are the simulator's state."""

GROUPS = ("obs", "next_obs", "action")
"""The roles that several columns can fill, as a dict."""
MARKERS = ("first", "last", "step_type", "episode", "step")
"""Roles that show where episodes meet, but not why."""
ROLES = (*USUAL, "discount", *MARKERS)

Names = dict[str, str | Sequence[str]]


def listed(names: str | Sequence[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def column_names(table: Mapping[str, Any], entry: Format, options: Options) -> Names:
    """The column, or columns, of each role that the table has."""
    chosen = {role: name for role, name in options.columns.items() if name}
    taken = [name for name in chosen.values() if isinstance(name, str)]
    keys = [x for x in names_in(table) if isinstance(x, str) and not options.ignores(x)]

    def only(names: Sequence[str]) -> list[str]:
        found = [x for x in keys if x.lower() in names]
        return found if len(found) == 1 else []

    if entry.name == GENERIC.name:
        has_obs = "obs" in chosen or any(x.lower() in USUAL["obs"] for x in keys)
        usual = USUAL if has_obs else USUAL | _STATES
        own = {role: x for role, names in usual.items() for x in only(names)}
    else:
        basics = ("action", "reward") if entry.observed else ("obs", "action", "reward")
        own = {role: x for role in basics if options.format for x in only(USUAL[role])}
        own |= {role: x for role, x in entry.columns.items() if x in keys}
    names: Names = {k: x for k, x in own.items() if k not in options.columns and x not in taken}

    if "obs" in chosen and "next_obs" in names:
        parts, whole = listed(chosen["obs"]), own.get("obs", "")
        if all(is_within(x, whole) for x in parts):  # The same parts of the next observation.
            parts = [own["next_obs"] + x.removeprefix(whole) for x in parts]
            names["next_obs"] = parts[0] if isinstance(chosen["obs"], str) else parts
        elif entry.name != GENERIC.name:
            del names["next_obs"]
    names |= chosen
    if entry.observed and "obs" not in names:
        used = {*entry.columns.values(), *options.extras, *_all(names)}
        free = [x for x in sorted(keys) if x not in used and not _matches(x, entry.unobserved)]
        names |= {"obs": seen} if (seen := [x for x in free if _matches(x, entry.observed)]) else {}
    return names


def unaccounted(table: Mapping[str, Any], names: Names, options: Options) -> list[str]:
    """The columns that have no role, and are neither kept nor ignored."""
    declined = {x for role, usual in USUAL.items() if options.lacks(role) for x in usual}
    settled = [*_all(names), *options.extras, *options.ignore]

    def within(group: Mapping[str, Any], prefix: str) -> Iterator[str]:
        for key in names_in(group):
            name = f"{prefix}{key}"
            if name.lower() in declined or any(is_within(name, x) for x in settled):
                continue
            is_split = any(is_within(x, name) and node_at(table, x) is not None for x in settled)
            if is_split and isinstance(node := as_group(group[key]), Mapping):
                yield from within(node, f"{name}/")
            else:
                yield name

    return sorted(within(table, ""))


def _all(names: Names) -> list[str]:
    return [x for name in names.values() for x in listed(name)]


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
