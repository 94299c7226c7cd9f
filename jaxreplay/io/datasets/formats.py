"""The known formats: the columns that identify each, how its rows line up, what its flags mean."""

import dataclasses
import fnmatch
from collections.abc import Callable, Mapping
from typing import NamedTuple

from jaxreplay.io.datasets.options import Options
from jaxreplay.io.datasets.roles import FLAGS


class Outline(NamedTuple):
    """What a format is recognised by. It holds none of a table's values."""

    keys: frozenset[str]
    roles: frozenset[str]
    """Those that a usual name or the user fills."""
    episode: bool
    """Whether the table is known to be one episode."""
    longer: bool
    """Whether it has one more observation than actions."""

    def has(self, *keys: str) -> bool:
        return self.keys.issuperset(keys)

    def lacks(self, *keys: str) -> bool:
        return self.keys.isdisjoint(keys)

    @property
    def only_rows(self) -> bool:
        """Whether a final observation could only be in a row of its own."""
        return not self.longer and "next_obs" not in self.roles


@dataclasses.dataclass(frozen=True)
class Format:
    """How one family of files is read.

    Attributes:
        name: What `format=` calls it. Variants share one.
        identifies: Whether a table's columns show it to be of this format.
        columns: The column of each role, where its name is not the usual one.
        needs: Roles of which a table must have one in each group, or its ends would be misread.
        unread: Patterns for the columns that the writer adds, and that mark nothing.
        final_rows: Each episode has a row more than steps, and its flags are in the last.
        arriving: With `final_rows`, the roles whose row is that of `next_obs`, not of `obs`.
        plays_on: The flags after which the next row is still of the same run of the env.
        done: What `done` means with no other flag. "unknown" is a termination, unless a discount or
            the time limit says otherwise. "end" is a time limit, unless the discount is 0.
        ends_are_done: Whether each marked end was a `done` of the env.
        other_columns_are_obs: Whether the observation is a dict of the columns with no role. One
            with a usual name is preferred, unless `format=` was given.
    """

    name: str
    identifies: Callable[[Outline], bool] = lambda _: False
    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)
    needs: tuple[tuple[str, ...], ...] = ()
    unread: tuple[str, ...] = ()
    final_rows: bool = False
    arriving: frozenset[str] = frozenset()
    plays_on: frozenset[str] = frozenset()
    done: str = "unknown"
    ends_are_done: bool = False
    other_columns_are_obs: bool = False

    @property
    def is_loose(self) -> bool:
        """Whether files of many origins look like it, so that it settles nothing."""
        return self.name in ("columns", "d4rl", "vault")

    def leaves_unread(self, name: str) -> bool:
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in self.unread)


AFTER_RESET = frozenset({"action", "reward", "discount"})
"""What arrives with an observation if each episode's first row holds only the reset."""

_STEP_FLAGS = {"first": "is_first", "last": "is_last", "terminated": "is_terminal"}
_USUAL_FLAGS = ("terminals", "terminal", "terminated", "timeouts", "truncated", "done", "dones")
_ENDS = (("first", "last"), ("terminated", "discount"))
_DREAMER_UNREAD = ("log", "log[_/]*", "logprob")
_OGBENCH = ("observations", "actions", "terminals")


def _has_step_flags(table: Outline) -> bool:
    marked = len(table.keys.intersection(_STEP_FLAGS.values())) > 1
    return marked and table.only_rows and table.has("action") and table.lacks(*_USUAL_FLAGS)


def _is_bare_episode(table: Outline) -> bool:
    whole = table.episode or not table.roles & FLAGS
    return whole and table.only_rows and table.roles >= {"reward", "discount"}


def _could_be_ogbench(table: Outline) -> bool:
    return table.has(*_OGBENCH) and table.lacks("timeouts", "dones") and not table.longer


def is_ogbench_or_d4rl(table: Outline) -> bool:
    """Whether nothing shows if `terminals` are OGBench's ends or D4RL's terminations."""
    return _could_be_ogbench(table) and "reward" not in table.roles


GENERIC = Format("columns")

FORMATS = (
    Format(
        "dreamerv3",
        lambda x: _has_step_flags(x) and not x.lacks("stepid", "reset"),
        _STEP_FLAGS,
        _ENDS,
        (*_DREAMER_UNREAD, "stepid", "reset", "id", "dyn", "dyn/*", "deter", "stoch"),
        final_rows=True,
        arriving=AFTER_RESET - {"action"},
        plays_on=frozenset({"terminated"}),  # as at a lost life
        other_columns_are_obs=True,
    ),
    Format(
        "rlds",
        lambda x: _has_step_flags(x) and x.has("observation"),
        _STEP_FLAGS,
        _ENDS,
        final_rows=True,
    ),
    Format(
        "v-d4rl",
        lambda x: x.has("step_type", "action") and x.only_rows and not x.roles & FLAGS,
        {"step_type": "step_type"},
        (("step_type",), ("discount", "terminated")),
        final_rows=True,
        arriving=AFTER_RESET,
    ),
    Format(
        "dreamer",
        lambda x: (
            _has_step_flags(x) or (_is_bare_episode(x) and x.has("image") and "obs" not in x.roles)
        ),
        _STEP_FLAGS,
        _ENDS[1:],
        _DREAMER_UNREAD,
        final_rows=True,
        arriving=AFTER_RESET,
        plays_on=frozenset({"terminated"}),
        other_columns_are_obs=True,
    ),
    Format(
        "drq",
        _is_bare_episode,
        needs=(("discount", "terminated"),),
        final_rows=True,
        arriving=AFTER_RESET,
    ),
    Format(  # ogbench.load_dataset(compact_dataset=True)
        "ogbench",
        lambda x: _could_be_ogbench(x) and x.has("valids") and x.only_rows,
        {"not_last": "valids", "discount": "masks"},
        unread=("terminals",),
        final_rows=True,
        done="end",
    ),
    Format(  # ogbench.load_dataset()
        "ogbench",
        lambda x: (
            _could_be_ogbench(x)
            and "next_obs" in x.roles
            and (x.has("masks") or (x.lacks("rewards") and not x.lacks("qpos", "oracle_reps")))
        ),
        {"done": "terminals", "discount": "masks"},
        (("done",),),
        done="end",
    ),
    Format(  # the files themselves
        "ogbench",
        lambda x: is_ogbench_or_d4rl(x) and x.has("qpos") and x.only_rows,
        {"last": "terminals", "discount": "masks"},
        (("last",),),
        final_rows=True,
        done="end",
    ),
    Format(
        "stable-baselines",
        lambda x: x.has("obs", "actions", "episode_starts") and not x.roles & FLAGS,
        {"first": "episode_starts"},
        (("first",),),
        ends_are_done=True,
    ),
    Format(
        "maniskill",
        lambda x: (
            x.has("actions", "terminated", "truncated")
            and x.longer
            and ((x.episode and x.has("obs")) or not x.lacks("env_states", "success"))
        ),
        needs=(("terminated",), ("truncated",)),
        unread=("env_states",),
        plays_on=FLAGS,
    ),
    Format("d4rl", lambda x: x.has(*_OGBENCH, "rewards") and not x.longer),
    Format("d4rl-antmaze", needs=(("truncated",),), plays_on=frozenset({"terminated"})),
    # These are known by the file that holds the table.
    Format("minari", unread=("infos",)),
    Format("robomimic", needs=(("done", "terminated"),), plays_on=FLAGS),
    Format("vault"),
    GENERIC,
)
NAMES = tuple(sorted({entry.name for entry in FORMATS}))


def recognise(table: Outline, options: Options, container: str | None) -> Format:
    """The table's format, with the alignment that the user's arguments give it."""
    # A Vault holds any pytree, so its columns may be those of another format.
    name = options.format or (None if container == "vault" else container)
    if name is None:
        entry = next((x for x in FORMATS if x.identifies(table)), None)
        entry = entry or _variant(container or GENERIC.name, table)
    else:
        entry = _variant(name, table)
    return _aligned(entry, table, options)


def _variant(name: str, table: Outline) -> Format:
    """The variant that the columns identify, or else one whose rows line up as the table's can."""
    variants = [x for x in FORMATS if x.name == name]
    fitting = [x for x in variants if x.final_rows == table.only_rows] or variants
    return next((x for x in variants if x.identifies(table)), fitting[-1])


def _aligned(entry: Format, table: Outline, options: Options) -> Format:
    marks_last_rows = not {"last", "not_last", "step_type"}.isdisjoint(
        {*entry.columns, *table.roles}
    )
    final_rows, arriving = entry.final_rows or marks_last_rows, entry.arriving
    if options.first_row == "reset":
        final_rows, arriving = True, AFTER_RESET
    elif options.first_row == "step" and "action" in arriving:
        final_rows, arriving = marks_last_rows, frozenset()
    if not table.only_rows or (options.final_obs == "missing" and not arriving):
        final_rows, arriving = False, frozenset()
    if (final_rows, arriving) == (entry.final_rows, entry.arriving):
        return entry
    return dataclasses.replace(entry, final_rows=final_rows, arriving=arriving)
