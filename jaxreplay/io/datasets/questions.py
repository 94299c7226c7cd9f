"""The one refusal of a table that leaves something undeclared, with the call to complete."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from jaxreplay.io.datasets import formats, roles
from jaxreplay.io.datasets.columns import problem
from jaxreplay.io.datasets.formats import FLAGS, Format
from jaxreplay.io.datasets.options import Options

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
    names: roles.Names,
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
    arrays: Mapping[str, Any], names: roles.Names, entry: Format, options: Options
) -> Iterator[_Question]:
    if entry.name == formats.GENERIC.name and (odd := roles.unaccounted(arrays, names, options)):
        yield _Question(
            f"The columns {odd} have no role. Keep each with extras=, leave it out with ignore=, "
            f"or give it a role in columns=: {_MEANINGS}.",
            ("columns", "ignore"),
        )
    for group in (("obs",), ("action",), *entry.needs):
        role, is_optional = group[0], group[0] not in roles.GROUPS
        if names.keys().isdisjoint(group) and not (is_optional and options.lacks(role)):
            yield _Question(
                f"No one column of numbers is the {role}. Choose among {sorted(map(str, arrays))} "
                f"with columns={{{role!r}: ...}}{', or None if it has none' * is_optional}.",
                roles=(role,),
            )


def _of_ends(
    names: roles.Names, entry: Format, options: Options, longer: bool
) -> Iterator[_Question]:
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
    shows_ends = not has.isdisjoint({"truncated", "done", "next_obs", *roles.MARKERS})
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
