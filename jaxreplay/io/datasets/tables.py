"""`Table`: one file, group or dict, with its format and the column that plays each role.

A role is what a column means, such as `obs` or `terminated`. The column comes from the user's
`columns=`, from the format, or from a usual name. If anything is left ambiguous, one error lists it
all.
"""

import dataclasses
import fnmatch
import glob
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay.io.datasets import columns, formats
from jaxreplay.io.datasets.columns import (
    Column,
    Options,
    as_group,
    dataset_error,
    is_within,
    leaves,
    names_in,
    node_at,
)
from jaxreplay.io.datasets.formats import FLAGS, GENERIC, Format
from jaxreplay.io.streams import CHUNK_BYTES, require_memory
from jaxreplay.records import PyTree

USUAL_NAMES = {
    "obs": ("observations", "observation", "obs"),
    "action": ("actions", "action", "acts", "act"),
    "reward": ("rewards", "reward", "rews", "rew"),
    "next_obs": ("next_observations", "next_observation", "next_obs", "obs_next"),
    "terminated": ("terminals", "terminal", "terminations", "termination", "terminated"),
    "truncated": ("timeouts", "timeout", "truncations", "truncation", "truncated"),
    "done": ("dones", "done"),
}
_STATE_NAMES = {"obs": ("states", "state"), "next_obs": ("next_states", "next_state")}
"""Names that count only if there is no `obs`: beside one, they are the simulator's state."""

GROUP_ROLES = ("obs", "next_obs", "action")
"""The roles that several columns can fill, as a dict."""
MARKER_ROLES = ("first", "last", "step_type", "episode", "step")
"""Roles that show where episodes meet, but not why."""
ROLES = (*USUAL_NAMES, "discount", *MARKER_ROLES)

Names = dict[str, str | Sequence[str]]


def as_list(names: str | Sequence[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def _columns_by_role(table: Mapping[str, Any], entry: Format, options: Options) -> Names:
    """Returns the column, or columns, of each role that the table has."""
    chosen = {role: name for role, name in options.columns.items() if name}
    taken = [name for name in chosen.values() if isinstance(name, str)]
    keys = [x for x in names_in(table) if isinstance(x, str) and not options.ignores(x)]

    def only(names: Sequence[str]) -> list[str]:
        found = [x for x in keys if x.lower() in names]
        return found if len(found) == 1 else []

    if entry.name == GENERIC.name:
        has_obs = "obs" in chosen or any(x.lower() in USUAL_NAMES["obs"] for x in keys)
        usual = USUAL_NAMES if has_obs else USUAL_NAMES | _STATE_NAMES
        own = {role: x for role, names in usual.items() for x in only(names)}
    else:
        basics = ("action", "reward") if entry.obs_patterns else ("obs", "action", "reward")
        is_certain = options.format or entry.name == "lerobot"
        own = {role: x for role in basics if is_certain for x in only(USUAL_NAMES[role])}
        own |= {role: x for role, x in entry.columns.items() if x in keys}
    names: Names = {k: x for k, x in own.items() if k not in options.columns and x not in taken}

    if "obs" in chosen and "next_obs" in names:
        parts, whole = as_list(chosen["obs"]), own.get("obs", "")
        if all(is_within(x, whole) for x in parts):  # The same parts of the next observation.
            parts = [own["next_obs"] + x.removeprefix(whole) for x in parts]
            names["next_obs"] = parts[0] if isinstance(chosen["obs"], str) else parts
        elif entry.name != GENERIC.name:
            del names["next_obs"]
    names |= chosen
    if entry.obs_patterns and "obs" not in names:
        used = {*entry.columns.values(), *options.extras, *_all_names(names)}
        free = [
            x for x in sorted(keys) if x not in used and not _matches(x, entry.not_obs_patterns)
        ]
        if observed := [x for x in free if _matches(x, entry.obs_patterns)]:
            names["obs"] = observed
    return names


def _undeclared_columns(table: Mapping[str, Any], names: Names, options: Options) -> list[str]:
    """Returns the columns that have no role, and are neither kept nor ignored."""
    declined = {x for role, usual in USUAL_NAMES.items() if options.lacks(role) for x in usual}
    settled = [*_all_names(names), *options.extras, *options.ignore]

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


def _all_names(names: Names) -> list[str]:
    return [x for name in names.values() for x in as_list(name)]


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


_ROLE_HELP = (
    "'obs', 'action', 'reward' or 'next_obs'; 'terminated' if it is set only at terminations, "
    "'truncated' if only at time limits, 'done' if at every end, 'first' if in each episode's "
    "first row; 'discount' if it is 0 at terminations; 'episode' for an id, 'step' for a count"
)


class _Question(NamedTuple):
    """Something that the user must declare, and the arguments and roles that would answer it."""

    text: str
    arguments: tuple[str, ...] = ()
    roles: tuple[str, ...] = ()


def _require_all_declared(
    label: str,
    arrays: Mapping[str, Any],
    stray_arrays: tuple[str, ...],
    names: Names,
    entry: Format,
    options: Options,
    has_extra_obs: bool,
) -> None:
    """Raises if the user must declare more, with a call to complete.

    `has_extra_obs` is whether there is one more observation than there are actions.
    """
    questions = [
        *_questions_about_columns(arrays, names, entry, options),
        *_questions_about_ends(names, entry, options, has_extra_obs),
    ]
    if stray_arrays and entry.name == GENERIC.name:
        text = (
            f"{list(stray_arrays)} are in no episode's group. Move them there, or leave them out."
        )
        questions.append(_Question(text, ("ignore",)))
    if not questions:
        return
    text = "more information is needed." + "".join(f"\n- {x.text}" for x in questions)
    text += f"\nComplete this call: rp.load_dataset({_suggested_arguments(questions, options)})"
    if entry.name == GENERIC.name and options.format is None:
        text += f"\nOr, if it is of a known format, name that with format=: {formats.NAMES}."
    raise dataset_error(label, text)


def _questions_about_columns(
    arrays: Mapping[str, Any], names: Names, entry: Format, options: Options
) -> Iterator[_Question]:
    if entry.name == GENERIC.name and (undeclared := _undeclared_columns(arrays, names, options)):
        yield _Question(
            f"The columns {undeclared} have no role. Keep each with extras=, leave it out with "
            f"ignore=, or give it a role in columns=: {_ROLE_HELP}.",
            ("columns", "ignore"),
        )
    for group in (("obs",), ("action",), *entry.needs):
        role, is_optional = group[0], group[0] not in GROUP_ROLES
        if names.keys().isdisjoint(group) and not (is_optional and options.lacks(role)):
            yield _Question(
                f"No single column of numbers is the {role}. Choose among "
                f"{sorted(map(str, arrays))} with "
                f"columns={{{role!r}: ...}}{', or None if it has none' * is_optional}.",
                roles=(role,),
            )


def _questions_about_ends(
    names: Names, entry: Format, options: Options, has_extra_obs: bool
) -> Iterator[_Question]:
    has, has_time_limit = names.keys(), options.time_limit is not None
    if entry.done is not None:
        return
    is_generic = entry.name == GENERIC.name
    is_unsure = entry.final_rows or ("discount" in has and has.isdisjoint(FLAGS))
    if is_generic and is_unsure and not (has_extra_obs or "next_obs" in has or options.first_row):
        yield _Question(
            "Pass first_row='step' if an episode's row 0 is a step, or first_row='reset' if it "
            "holds only the first observation.",
            ("first_row",),
        )

    shows_terminations = not has.isdisjoint({"terminated", "discount"})
    shows_terminations |= options.lacks("terminated")
    if not shows_terminations and ("done" in has or entry.name == "stable-baselines"):
        if not has_time_limit and "truncated" not in has:
            name = names.get("done") or names.get("first")
            yield _Question(
                f"{name!r} does not tell time limits from terminations. Pass time_limit= with the "
                "env's maximum steps per episode, or math.inf if it has none. If no episode "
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
    shows_ends = not has.isdisjoint({"truncated", "done", "next_obs", *MARKER_ROLES})
    if not (shows_ends or has_time_limit or has_extra_obs or (entry.final_rows and not is_generic)):
        yield _Question(
            "No column shows time limits. Name one with columns={'truncated': ...}, or pass "
            "time_limit= with the env's maximum steps per episode, or math.inf if none ends an "
            "episode before the table's last row. Each row is taken for a step: if the first axis "
            "counts episodes or envs, pass them as a list of dicts.",
            ("time_limit",),
        )


def _suggested_arguments(questions: list[_Question], options: Options) -> str:
    """Returns the arguments that were given, with `...` for those that are still needed."""
    wanted = {name for x in questions for name in x.arguments}
    columns = {role: repr(name) for role, name in options.columns.items()}
    columns |= {role: "..." for x in questions for role in x.roles}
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


class Origin(NamedTuple):
    """What the source knows of a table, beyond its columns."""

    label: str
    """How messages name it."""
    format: str | None = None
    """The format of the files that hold it."""
    place: str = ""
    """As in `formats.Outline`."""
    keeps_unit_axes: bool = False
    """Whether a column of `[n, 1]` integers keeps that shape, instead of being read as `[n]`."""
    may_continue: bool = False
    """Whether it is one of several files or groups, and so could continue the one before."""
    stray_arrays: tuple[str, ...] = ()
    """The arrays of its file that are in no episode's group, and are not ignored."""
    run_length: int | None = None
    """The rows of each env, if it holds those of several, one after another."""
    rows_in_all: int | None = None
    """The rows of the whole dataset, if that is known and has cameras."""
    observed: tuple[str, ...] = ()
    """The columns that its metadata puts in the observation."""
    longest_episode: int | None = None
    """The rows of the whole dataset's longest episode, if its metadata says."""


class Table:
    """One episode, or the flat columns of many. Making it checks shapes, and reads no values.

    Attributes:
        found: The `Column`, or pytree of them, of each role that it has.
        rows: How many actions it has, placeholders included.
        markers: The roles among `by_role` that show where episodes meet.
        has_finals: Whether the observation after an episode's last step is in `obs`.
        agents: The shape of a row's flags: `()`, or `(A,)` if each agent has its own.
    """

    def __init__(self, origin: Origin, arrays: Mapping[str, Any], options: Options) -> None:
        self.origin, self.arrays, self.options, self.label = origin, arrays, options, origin.label
        outline = formats.Outline.of(arrays, options, origin.place)
        entry = formats.detect_format(self.label, outline, origin.format)
        if entry is not GENERIC:
            self.label += f" (read as {entry.name})"
        if origin.observed:
            entry = dataclasses.replace(entry, obs_patterns=(*map(glob.escape, origin.observed),))
        self.names = _columns_by_role(arrays, entry, options)
        if entry.text_advice:
            self._require_no_text(entry.text_advice)
        self.by_role = by_role = {role: self._role(role) for role in self.names}
        for role in [x for x in GROUP_ROLES if x in by_role and not leaves(by_role[x])]:
            del by_role[role], self.names[role]

        lengths = [x.length for role in ("obs", "action") for x in leaves(by_role.get(role))[:1]]
        has_extra_obs = (
            len(lengths) == 2 and lengths[0] == lengths[1] + 1 and "next_obs" not in by_role
        )
        marks_last_rows = not by_role.keys().isdisjoint({"last", "not_last", "step_type"})
        needs_final_rows = not has_extra_obs and "next_obs" not in by_role
        self.format = formats.with_row_alignment(entry, options, marks_last_rows, needs_final_rows)
        _require_all_declared(
            self.label, arrays, origin.stray_arrays, self.names, self.format, options, has_extra_obs
        )
        self.markers = [role for role in (*MARKER_ROLES, "not_last") if role in by_role]
        self.has_final_obs = has_extra_obs or self.format.final_rows
        kept = [x for x in entry.extras if x in arrays and not options.ignores(x)]
        self.extras = {name: self._named(name) for name in (*kept, *options.extras)}

        like = leaves(by_role.get("reward") or by_role["action"])[0]
        self.rows = like.length
        for role, tree in by_role.items():
            for column in leaves(tree):
                if role not in GROUP_ROLES or (
                    not origin.keeps_unit_axes and column.dtype.kind in "iub"
                ):
                    column.squeeze()
            columns.require_length(self.label, tree, like, int(has_extra_obs and role == "obs"))
        for column in leaves(self.extras):
            columns.require_length(
                self.label, column, like, has_extra_obs and column.length > self.rows
            )
        self.agents = self._shape_of_flags()
        if "next_obs" in by_role:
            self._require_same_shapes(by_role["obs"], by_role["next_obs"])
        self.row_bytes = sum(x.row_bytes for x in leaves((by_role, self.extras)))
        self._require_memory()

    def run_ends(self) -> np.ndarray:
        """`[rows]` bool: where the recording of an env stops."""
        ends, length = np.zeros(self.rows, bool), self.origin.run_length or self.rows
        ends[length - 1 :: length] = True
        return ends

    def _require_no_text(self, advice: str) -> None:
        for name in (x for role in GROUP_ROLES for x in as_list(self.names.get(role))):
            node = node_at(self.arrays, name)
            if hasattr(node, "dtype") and any(isinstance(x, str | bytes) for x in node[:1]):
                raise dataset_error(self.label, f"{name!r} holds text. {advice}.")

    def _named(self, name: str, is_id: bool = False) -> PyTree:
        if (node := columns.node_at(self.arrays, name)) is None:
            has = sorted(map(str, self.arrays))
            raise dataset_error(self.label, f"there is no column {name!r}. It has {has}.")
        if is_id:
            return Column(self.label, name, node, is_id)
        return columns.as_columns(self.label, name, node, self.options.ignores)

    def _role(self, role: str) -> PyTree:
        if isinstance(name := self.names[role], str):
            tree = self._named(name, role == "episode")
            if role in GROUP_ROLES or isinstance(tree, Column):
                return tree
            raise dataset_error(
                self.label, f"the {role} is a group. Choose one of its columns with columns=."
            )
        keys = as_list(self.names.get("obs")) if role == "next_obs" else name
        keys = keys if len(keys) == len(name) else name
        return {key: self._named(x) for key, x in zip(keys, name, strict=True)}

    def _shape_of_flags(self) -> tuple[int, ...]:
        """Returns the shape of a row's flags. Only a Vault may have an axis for agents."""
        flags = {
            role: self.by_role[role]
            for role in (*sorted(FLAGS), *self.markers)
            if role in self.by_role
        }
        agents = max((x.shape[:1] for role, x in flags.items() if role in FLAGS), default=())
        agents = agents if self.origin.place == "vault" else ()
        for role, column in flags.items():
            if role != "episode" and column.shape not in ((), agents if role in FLAGS else ()):
                raise dataset_error(
                    self.label,
                    f"{column.name!r} has rows of shape {column.shape}, but must have one flag per "
                    "row. If an axis counts episodes or envs, pass a list with a dict for each.",
                )
        return tuple(agents)

    def _require_same_shapes(self, obs: PyTree, next_obs: PyTree) -> None:
        forms = [jax.tree.map(lambda x: (x.dtype, x.shape), x) for x in (obs, next_obs)]
        if forms[0] != forms[1]:
            a, b = (jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", x) for x in (obs, next_obs))
            raise dataset_error(
                self.label,
                f"the observations are {a}, but the next ones are {b}. Choose others with "
                "columns={'next_obs': ...}, or none with columns={'next_obs': None}.",
            )

    def _require_memory(self) -> None:
        obs, action = (sum(x.row_bytes for x in leaves(self.by_role[k])) for k in ("obs", "action"))
        depth, rows = self.options.depth, self.origin.rows_in_all or self.rows
        size = rows * (16 + (0 if depth is None else obs // depth + action)) + self.row_bytes
        if size > CHUNK_BYTES:
            fix = "Check the file, or pass frame_stack= or a smaller capacity=."
            if self.origin.rows_in_all:
                fix = "Pass decode=False or a smaller image_size=, or ignore= some cameras."
            require_memory("load_dataset", f"the {rows:,} rows of {self.label}", size, fix)
