"""The known dataset formats: how each is detected, and what its columns mean."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxreplay.io.datasets.columns import (
    Options,
    as_array,
    as_group,
    dataset_error,
    names_in,
    node_at,
)

FLAGS = frozenset({"terminated", "truncated", "done"})
AFTER_RESET = frozenset({"action", "reward", "discount"})
"""The roles that share a row with `next_obs`, if an episode's first row holds only the reset."""


class Outline(NamedTuple):
    """What a format is recognised by: names and shapes, and none of a table's values."""

    arrays: Mapping[str, Any]
    names: frozenset[str]
    options: Options
    place: str
    """Where the table is: "vault", or the path of its group without the episode's number."""

    @classmethod
    def of(cls, arrays: Mapping[str, Any], options: Options, place: str = "") -> "Outline":
        return cls(arrays, frozenset(names_in(arrays)), options, place)

    def has(self, *names: str) -> bool:
        return self.names.issuperset(names)

    def lacks(self, *names: str) -> bool:
        return self.names.isdisjoint(names)

    def shape(self, name: str) -> tuple[int, ...]:
        """Returns the shape of a column, or of a group's first column, or `()` if it is missing."""
        node = node_at(self.arrays, name)
        while isinstance(node, tuple) or isinstance(node := as_group(node), Mapping):
            node = next(iter(node if isinstance(node, tuple) else node.values()), None)
        return np.shape(as_array("the dataset", name, node))

    def same_length(self, obs: str, action: str) -> bool:
        """Whether both are there, and the observations are not one more than the actions."""
        return self.has(obs, action) and self.shape(obs)[:1] <= self.shape(action)[:1]


@dataclasses.dataclass(frozen=True)
class Format:
    """How one family of files is read.

    Attributes:
        name: What `format=` calls it. Variants share one.
        fits: Says whether a table has this format's structure.
        columns: The column of each role.
        needs: Roles that its writer always fills: one of each group.
        distinction: How a user can tell it from other formats that fit, for the error message.
        obs_patterns: Patterns for the columns that make up the observation, as a dict.
        not_obs_patterns: Patterns for columns to leave out of it.
        extras: The columns that are kept by default.
        final_rows: Each episode has a row more than steps, and its flags are in the last.
        in_next_row: With `final_rows`, the roles whose row is that of `next_obs`, not of `obs`.
        no_reset_after: The flags after which the env went on without a reset.
        done: What its writer means by an end that has no other flag, if it says.
        is_demonstration: Episodes stay whole, whatever flags are set before their ends.
        group_is_episode: Each numbered group is one episode, and has that episode's number.
        text_advice: What to do about observations or actions that are text.
        has_fragments: An episode may stop, and go on after the rows of others.
    """

    name: str
    fits: Callable[[Outline], bool] = lambda _: False
    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)
    needs: tuple[tuple[str, ...], ...] = ()
    distinction: str = "it is its writer's file"
    obs_patterns: tuple[str, ...] = ()
    not_obs_patterns: tuple[str, ...] = ()
    extras: tuple[str, ...] = ()
    final_rows: bool = False
    in_next_row: frozenset[str] = frozenset()
    no_reset_after: frozenset[str] = frozenset()
    done: Literal["termination", "time limit"] | None = None
    is_demonstration: bool = False
    group_is_episode: bool = False
    text_advice: str = ""
    has_fragments: bool = False


_PLURAL = {"obs": "observations", "action": "actions", "reward": "rewards"}
_D4RL = _PLURAL | {"next_obs": "next_observations", "terminated": "terminals"}
_D4RL |= {"truncated": "timeouts"}
_DM_ENV = {"action": "action", "reward": "reward", "discount": "discount"}
_STEP_FLAGS = {"first": "is_first", "last": "is_last", "terminated": "is_terminal"}
_OGBENCH = _PLURAL | {"discount": "masks"}
_DREAMER_LOGS = ("log", "log[_/]*", "logprob")
_REWARD = (("reward",),)
_OTHERS_FLAGS = ("terminals", "terminal", "terminated", "timeouts", "truncated", "done", "dones")


def _is_d4rl(x: Outline) -> bool:
    return x.has("rewards", "terminals", "timeouts") and x.same_length("observations", "actions")


def _is_isaac_lab(x: Outline) -> bool:
    others = *_OTHERS_FLAGS, "terminations", "truncations", "rewards", "reward", "next_obs"
    return x.place == "data/demo_" and x.same_length("obs", "actions") and x.lacks(*others)


def _has_dm_envs_rows(x: Outline) -> bool:
    return x.has("action") and x.lacks(*_OTHERS_FLAGS, "next_observation", "next_obs")


def _has_step_flags(x: Outline) -> bool:
    return sum(map(x.has, _STEP_FLAGS.values())) > 1 and _has_dm_envs_rows(x)


def _could_be_rlds(x: Outline) -> bool:
    is_dreamers = not x.lacks("stepid", "reset") or (x.has("image") and x.lacks("observation"))
    return _has_step_flags(x) and not is_dreamers


def _is_bare_episode(x: Outline, obs: str) -> bool:
    unmarked = _has_dm_envs_rows(x) and x.lacks("step_type", *_STEP_FLAGS.values())
    return unmarked and x.has("reward", "discount") and x.same_length(obs, "action")


def _could_be_ogbench(x: Outline) -> bool:
    flagged = x.has("terminals") and x.lacks("timeouts", "truncations", "dones")
    return flagged and x.same_length("observations", "actions")


def _has_only_terminals(x: Outline) -> bool:
    declared = {"reward", *FLAGS} & x.options.columns.keys()
    return _could_be_ogbench(x) and x.lacks("rewards", "reward", "valids", "masks") and not declared


GENERIC = Format(
    "columns",
    lambda x: _has_only_terminals(x) and x.lacks("qpos", "oracle_reps"),
    distinction="'terminals' are terminations",
)
_OGBENCH_DISTINCTION = "'terminals' only end trajectories"

FORMATS = (
    Format("d4rl", _is_d4rl, _D4RL, _REWARD),
    Format("d4rl-maze2d", columns=_D4RL, needs=_REWARD, no_reset_after=FLAGS),
    Format("d4rl-antmaze", columns=_D4RL, needs=_REWARD, no_reset_after=frozenset({"terminated"})),
    Format(
        "rlds",
        _could_be_rlds,
        {"obs": "observation"} | _DM_ENV | _STEP_FLAGS,
        (("first", "last"),),
        "a row's action and reward come after its observation",
        final_rows=True,
    ),
    Format(
        "dreamer",
        lambda x: (
            (_has_step_flags(x) and x.lacks("stepid", "reset")) or _is_bare_episode(x, "image")
        ),
        _DM_ENV | _STEP_FLAGS,
        _REWARD,
        "a row's action and reward came before its observation",
        obs_patterns=("*",),
        not_obs_patterns=_DREAMER_LOGS,
        final_rows=True,
        in_next_row=AFTER_RESET,
        no_reset_after=frozenset({"terminated"}),  # as at a lost life
    ),
    Format(
        "dreamerv3",
        lambda x: (_has_step_flags(x) and not x.lacks("stepid", "reset")) or _could_be_rlds(x),
        _DM_ENV | _STEP_FLAGS,
        (*_REWARD, ("first", "last")),
        "a row's reward came before its observation, and its action comes after",
        obs_patterns=("*",),
        not_obs_patterns=(
            *_DREAMER_LOGS,
            "stepid",
            "reset",
            "id",
            "dyn",
            "dyn/*",
            "deter",
            "stoch",
        ),
        final_rows=True,
        in_next_row=AFTER_RESET - {"action"},
        no_reset_after=frozenset({"terminated"}),
    ),
    Format(
        "v-d4rl",
        lambda x: _has_dm_envs_rows(x) and x.has("observation", "reward", "discount", "step_type"),
        {"obs": "observation", "step_type": "step_type"} | _DM_ENV,
        (*_REWARD, ("step_type",)),
        final_rows=True,
        in_next_row=AFTER_RESET,
    ),
    Format(
        "drq",
        lambda x: _is_bare_episode(x, "observation") and x.shape("discount")[1:] == (1,),
        {"obs": "observation"} | _DM_ENV,
        _REWARD,
        final_rows=True,
        in_next_row=AFTER_RESET,
    ),
    Format(  # ogbench.load_dataset()
        "ogbench",
        lambda x: (
            x.has("next_observations")
            and (_has_only_terminals(x) or (_could_be_ogbench(x) and x.has("masks")))
        ),
        _OGBENCH | {"next_obs": "next_observations", "done": "terminals"},
        (("done",),),
        _OGBENCH_DISTINCTION,
        done="time limit",
    ),
    Format(  # ogbench.load_dataset(compact_dataset=True)
        "ogbench",
        lambda x: _could_be_ogbench(x) and x.has("valids") and x.lacks("next_observations"),
        _OGBENCH | {"not_last": "valids"},
        final_rows=True,
        done="time limit",
    ),
    Format(  # the files themselves
        "ogbench",
        lambda x: _has_only_terminals(x) and x.lacks("next_observations"),
        _OGBENCH | {"last": "terminals"},
        (("last",),),
        _OGBENCH_DISTINCTION,
        final_rows=True,
        done="time limit",
    ),
    Format(
        "stable-baselines",
        lambda x: x.has("obs", "actions", "episode_starts") and x.lacks(*_OTHERS_FLAGS),
        _PLURAL | {"obs": "obs", "first": "episode_starts"},
        (("first",),),
    ),
    Format(
        "robomimic",
        lambda x: x.place == "data/demo_" and x.has("actions", "dones"),
        _PLURAL | {"obs": "obs", "next_obs": "next_obs", "done": "dones"},
        (("done", "terminated"),),
        no_reset_after=FLAGS,
        done="termination",
        group_is_episode=True,
    ),
    Format(
        "isaac-lab",
        _is_isaac_lab,
        _PLURAL | {"obs": "obs"},
        no_reset_after=FLAGS,
        done="time limit",
        is_demonstration=True,
        group_is_episode=True,
    ),
    Format(
        "maniskill",
        lambda x: (
            x.has("actions", "terminated", "truncated")
            and any(
                x.has(name) and not x.same_length(name, "actions")
                for name in ("env_states", "obs")[: 1 + (x.place == "traj_")]
            )
        ),
        _PLURAL | {"obs": "obs", "terminated": "terminated", "truncated": "truncated"},
        (("terminated",), ("truncated",)),
        no_reset_after=FLAGS,
        group_is_episode=True,
    ),
    Format(
        "rllib",
        lambda x: x.has("obs", "new_obs", "actions", "terminateds", "truncateds"),
        _PLURAL
        | {"obs": "obs", "next_obs": "new_obs", "episode": "eps_id"}
        | {"terminated": "terminateds", "truncated": "truncateds"},
        (*_REWARD, ("terminated",), ("truncated",)),
        has_fragments=True,
        text_advice="RLlib pickles the columns that it compresses, and those are not loaded. "
        "Record with output_compress_columns=[], or unpack them with RLlib",
    ),
    Format(  # as OG-MARL fills one. A Vault with other names is a table like any other.
        "vault",
        lambda x: x.place == "vault" and x.has(*_PLURAL.values(), "terminals", "truncations"),
        _D4RL | {"truncated": "truncations"},
    ),
    # These are known by the files that hold the table.
    Format("minari", columns=_PLURAL | {"terminated": "terminations", "truncated": "truncations"}),
    Format(
        "lerobot",
        columns={"action": "action", "reward": "next.reward", "episode": "episode_index"}
        | {"done": "next.done", "truncated": "next.truncated"},
        needs=(("episode",),),
        obs_patterns=("observation", "observation.*"),
        extras=("task_index",),
        no_reset_after=FLAGS,
        done="termination",
        is_demonstration=True,
    ),
    Format(
        "diffusion-policy",
        columns={"action": "action", "reward": "reward", "episode": "episode_ends"},
        needs=(("episode",),),
        obs_patterns=("*",),
        no_reset_after=FLAGS,
        done="time limit",
        is_demonstration=True,
    ),
    GENERIC,
)
NAMES = tuple(sorted({entry.name for entry in FORMATS}))


def detect_format(label: str, table: Outline, known: str | None) -> Format:
    """Returns the table's format. `known` is the one that its files show, if any."""
    name = table.options.format or known
    if name is not None and name != "vault":
        *variants, plain = (x for x in FORMATS if x.name == name)
        marks = ((x, x.columns.get("next_obs") or x.columns["not_last"]) for x in variants)
        return next((x for x, column in marks if table.has(column)), plain)
    fitting = [x for x in FORMATS if x.fits(table)] or [GENERIC]
    if len(fitting) > 1 and (first_row := table.options.first_row):
        in_next_row = AFTER_RESET if first_row == "reset" else frozenset()
        fitting = [x for x in fitting if x.in_next_row == in_next_row] or fitting
    if len(fitting) > 1:
        choices = "".join(f"\n- format={x.name!r} if {x.distinction}" for x in fitting)
        raise dataset_error(label, f"the columns fit {len(fitting)} formats. Pass one of:{choices}")
    return fitting[0]


def with_row_alignment(
    entry: Format, options: Options, marks_last_rows: bool, needs_final_rows: bool
) -> Format:
    """Adjusts `final_rows` and `in_next_row` to the table and the user's arguments.

    `needs_final_rows` is whether a final observation could only be in a row of its own.
    """
    final_rows, in_next_row = entry.final_rows or marks_last_rows, entry.in_next_row
    if options.first_row == "reset":
        final_rows, in_next_row = True, AFTER_RESET
    elif options.first_row == "step" and "action" in in_next_row:
        final_rows, in_next_row = marks_last_rows, frozenset()
    if not needs_final_rows or (options.final_obs == "missing" and not in_next_row):
        final_rows, in_next_row = False, frozenset()
    if (final_rows, in_next_row) == (entry.final_rows, entry.in_next_row):
        return entry
    return dataclasses.replace(entry, final_rows=final_rows, in_next_row=in_next_row)
