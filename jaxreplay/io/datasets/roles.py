"""Finds the column of each role in a table: as the user chose, by its format or by a usual name."""

import fnmatch
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jaxreplay.io.datasets import formats
from jaxreplay.io.datasets.columns import Options, as_group, is_within, names_in, node_at, problem
from jaxreplay.io.datasets.formats import FLAGS, GENERIC, Format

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


# The one refusal of a table that leaves something undeclared, with the call to complete.


_MEANINGS = (
    "'obs', 'action', 'reward' or 'next_obs'; 'terminated' if it is set only at terminations, "
    "'truncated' if only at time limits, 'done' if at every end, 'first' if in each episode's "
    "first row; 'discount' if it is 0 at terminations; 'episode' for an id, 'step' for a count"
)


class _Question(NamedTuple):
    text: str
    arguments: tuple[str, ...] = ()
    roles: tuple[str, ...] = ()


def require_none_open(
    label: str,
    arrays: Mapping[str, Any],
    beside: tuple[str, ...],
    names: Names,
    entry: Format,
    options: Options,
    longer: bool,
) -> None:
    """`beside` is as in `Origin`. `longer` is whether there is an observation more than actions."""
    asked = [*_of_columns(arrays, names, entry, options), *_of_ends(names, entry, options, longer)]
    if beside and entry.name == formats.GENERIC.name:
        text = f"{list(beside)} are in no episode's group. Move them there, or leave them out."
        asked.append(_Question(text, ("ignore",)))
    if not asked:
        return
    text = "something is not declared." + "".join(f"\n- {x.text}" for x in asked)
    text += f"\nComplete this call: rp.load_dataset({_call(asked, options)})"
    if entry.name == formats.GENERIC.name and options.format is None:
        text += f"\nOr, if it is of a known format, name that with format=: {formats.NAMES}."
    raise problem(label, text)


def _of_columns(
    arrays: Mapping[str, Any], names: Names, entry: Format, options: Options
) -> Iterator[_Question]:
    if entry.name == formats.GENERIC.name and (odd := unaccounted(arrays, names, options)):
        yield _Question(
            f"The columns {odd} have no role. Keep each with extras=, leave it out with ignore=, "
            f"or give it a role in columns=: {_MEANINGS}.",
            ("columns", "ignore"),
        )
    for group in (("obs",), ("action",), *entry.needs):
        role, is_optional = group[0], group[0] not in GROUPS
        if names.keys().isdisjoint(group) and not (is_optional and options.lacks(role)):
            yield _Question(
                f"No one column of numbers is the {role}. Choose among {sorted(map(str, arrays))} "
                f"with columns={{{role!r}: ...}}{', or None if it has none' * is_optional}.",
                roles=(role,),
            )


def _of_ends(names: Names, entry: Format, options: Options, longer: bool) -> Iterator[_Question]:
    has, told = names.keys(), options.time_limit is not None
    if entry.done is not None:
        return
    is_generic = entry.name == formats.GENERIC.name
    is_unsure = entry.final_rows or ("discount" in has and has.isdisjoint(FLAGS))
    if is_generic and is_unsure and not (longer or "next_obs" in has or options.first_row):
        yield _Question(
            "Pass first_row='step' if an episode's row 0 is a step, or first_row='reset' if it "
            "holds only the first observation.",
            ("first_row",),
        )

    shows_terminations = not has.isdisjoint({"terminated", "discount"})
    shows_terminations |= options.lacks("terminated")
    if not shows_terminations and ("done" in has or entry.name == "stable-baselines"):
        if not told and "truncated" not in has:
            name = names.get("done") or names.get("first")
            yield _Question(
                f"{name!r} does not tell time limits from terminations. Pass time_limit= with the "
                "env's most steps per episode, or math.inf if it has none. If no episode "
                f"terminates and {name!r} marks every end, columns={{'terminated': None}} will do.",
                ("time_limit",),
            )
        return
    if not shows_terminations:
        yield _Question(
            "No column shows terminations. Name one with columns={'terminated': ...}, or pass "
            "columns={'terminated': None} if no episode terminates.",
            roles=("terminated",),
        )
    shows_ends = not has.isdisjoint({"truncated", "done", "next_obs", *MARKERS})
    if not (shows_ends or told or longer or (entry.final_rows and not is_generic)):
        yield _Question(
            "No column shows time limits. Name one with columns={'truncated': ...}, or pass "
            "time_limit= with the env's most steps per episode, or math.inf if none ends an "
            "episode before the table's last row. Each row is taken for a step: if the first axis "
            "counts episodes or envs, pass them as a list of dicts.",
            ("time_limit",),
        )


def _call(asked: list[_Question], options: Options) -> str:
    """The arguments that were given, with `...` for those that are open."""
    wanted = {name for x in asked for name in x.arguments}
    columns = {role: repr(name) for role, name in options.columns.items()}
    columns |= {role: "..." for x in asked for role in x.roles}
    pairs = [f"{role!r}: {x}" for role, x in columns.items()] + ["...: ..."] * ("columns" in wanted)
    ignore = [*map(repr, options.ignore)] + ["..."] * ("ignore" in wanted)
    extras = dict(options.extras) if any(options.extras.values()) else list(options.extras)
    arguments = {
        "format": options.format and repr(options.format),
        "columns": pairs and f"{{{', '.join(pairs)}}}",
        "extras": extras,
        "ignore": ignore and f"[{', '.join(ignore)}]",
    }
    for name in ("time_limit", "final_obs", "first_row"):
        given = getattr(options, name)
        arguments[name] = (
            "..." if name in wanted else given and repr(given).replace("inf", "math.inf")
        )
    return ", ".join(["source", *(f"{name}={x}" for name, x in arguments.items() if x)])
