"""Finds the column that plays each role in a table: by its usual name, or as the user chose."""

import functools
from collections.abc import Mapping
from typing import Any

from jaxreplay.io.datasets.columns import problem

NAMES = {
    "obs": ("observations", "observation", "obs"),
    "action": ("actions", "action", "acts", "act"),
    "reward": ("rewards", "reward", "rews", "rew"),
    "next_obs": ("next_observations", "next_observation", "next_obs", "obs_next"),
    "terminated": ("terminals", "terminal", "terminations", "termination", "terminated"),
    "truncated": ("timeouts", "timeout", "truncations", "truncation", "truncated"),
    "done": ("dones", "done"),
    "discount": ("discounts", "discount"),
}
"""The usual names of each role."""
_FALLBACKS = {"obs": ("states", "state"), "next_obs": ("next_states", "next_state")}
"""Names that count only if there is no `obs`: beside one, they are the simulator's state."""

FLAGS = frozenset({"terminated", "truncated", "done"})
MARKERS = ("first", "last", "step_type", "episode", "step")
"""Roles that show where episodes meet, but not why. Only a format or the user fills them."""
ROLES = (*NAMES, *MARKERS)


def column_names(
    label: str, table: Mapping[str, Any], chosen: Mapping[str, str | None]
) -> dict[str, str]:
    """The name of the column of each role that the table has."""
    keys = tuple(key for key in table if not isinstance(table, dict) or table[key] is not None)
    names = {}
    for role, matches in _matches(keys, tuple(chosen.items())).items():
        if len(matches) > 1:
            raise problem(
                label,
                f"both {matches[0]!r} and {matches[1]!r} could be the {role}. "
                f"Choose with columns={{{role!r}: {matches[0]!r}}}.",
            )
        names[role] = matches[0]
    return names


@functools.lru_cache(64)  # The episodes of a dataset have the same keys.
def _matches(
    keys: tuple[Any, ...], pairs: tuple[tuple[str, str | None], ...]
) -> dict[str, list[str]]:
    chosen = dict(pairs)
    taken = {*chosen.values(), *(chosen.keys() - ROLES)}

    def among(names: tuple[str, ...]) -> list[str]:
        return [x for x in keys if isinstance(x, str) and x not in taken and x.lower() in names]

    usual = NAMES if "obs" in chosen or among(NAMES["obs"]) else NAMES | _FALLBACKS
    matches = {role: among(names) for role, names in usual.items() if role not in chosen}
    matches |= {role: [name] for role, name in pairs if name}
    return {role: names for role, names in matches.items() if names}


def absent(label: str, table: Mapping[str, Any], role: str) -> ValueError:
    return problem(
        label,
        f"there is no column {NAMES[role][0]!r}. It has {sorted(map(str, table))}. "
        f"Name it with columns={{{role!r}: ...}}.",
    )
