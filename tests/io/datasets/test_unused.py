"""Files of other origins: a column that could mark something is used, agrees, or is named."""

import math

import numpy as np
import pytest

import jaxreplay as rp
from tests.io.datasets import writers
from tests.io.datasets.reading import advice, read
from tests.io.scene import assert_same

EPISODES = writers.random_episodes(1)
STEPS = writers.all_steps(EPISODES)
ENDS = STEPS.terminated | STEPS.truncated
FIRST = np.append(True, ENDS[:-1])
NUMBER = np.cumsum(FIRST)
LENGTHS = np.array([len(x.action) for x in EPISODES])
AGE = np.concatenate([np.arange(x) for x in LENGTHS])

BARE = {"observations": STEPS.obs, "actions": STEPS.action, "rewards": STEPS.reward}
NEXT = {"next_observations": STEPS.next_obs}
TERMINALS, TIMEOUTS = {"terminals": STEPS.terminated}, {"timeouts": STEPS.truncated}
OPEN = writers.without_finals(STEPS)
CUT = writers.without_finals(writers.never_terminated(STEPS))
NO_LIMIT = {"time_limit": math.inf}


def each(names, values, others, expected, arguments=None):
    return [
        pytest.param(name, values, others, expected, arguments or {}, id=f"{name}-{len(others)}")
        for name in names.split()
    ]


MARKERS = [
    *each(
        "episode_start is_first firsts isFirst reset new_episode", FIRST, TERMINALS, OPEN, NO_LIMIT
    ),
    *each(
        "episode_id episode traj_idx TrajectoryIndex infos/episode",
        NUMBER,
        TERMINALS,
        OPEN,
        NO_LIMIT,
    ),
    *each("new_traj restart isfirststep episodeStarted", FIRST, TERMINALS, OPEN, NO_LIMIT),
    *each("trial run_id episode_uid game", NUMBER, TERMINALS, OPEN, NO_LIMIT),
    *each("current_step stepidx step_of_episode", AGE, TERMINALS, OPEN, NO_LIMIT),
    *each("cutoff interrupted", STEPS.truncated, TERMINALS, OPEN, NO_LIMIT),
    *each("endofepisode laststep", ENDS, TERMINALS, OPEN, NO_LIMIT),
    *each("obs_ obs_after final_obs", STEPS.next_obs, TERMINALS, STEPS, NO_LIMIT),
    *each("episode_index", NUMBER, {}, CUT, {"first_row": "step"}),
    *each("t step timestep frame_index elapsed_steps", AGE, TERMINALS, OPEN, NO_LIMIT),
    *each("time_outs is_truncated truncs time_limit", STEPS.truncated, TERMINALS, OPEN, NO_LIMIT),
    *each("info/TimeLimit truncateds", STEPS.truncated, {"dones": ENDS} | NEXT, STEPS),
    *each(
        "is_terminal terminateds dead absorbing", STEPS.terminated, {"dones": ENDS} | NEXT, STEPS
    ),
    *each("is_terminal game_over d", STEPS.terminated, TIMEOUTS, OPEN),
    *each("dones_float episode_end is_last end_of_episode", ENDS, TERMINALS, OPEN, NO_LIMIT),
    *each(
        "mask not_done continues nonterminal",
        1.0 * ~STEPS.terminated,
        {"dones": ENDS} | NEXT,
        STEPS,
    ),
    *each("bootstrap_mask", 1.0 * ~STEPS.terminated, {"terminals": ENDS} | NEXT, STEPS),
    *each("masks alive pcont", ~STEPS.terminated, NEXT, STEPS),
    *each(
        "obs2 new_obs nextObs obs_tp1 next/observation", STEPS.next_obs, TERMINALS, STEPS, NO_LIMIT
    ),
]


def with_column(table, name, values):
    group, _, key = name.partition("/")
    return table | {group: {key: values} if key else values}


@pytest.mark.parametrize(("name", "values", "others", "expected", "arguments"), MARKERS)
def test_an_unused_marker_is_named_and_the_advice_reads_it(
    name, values, others, expected, arguments
):
    table = with_column(BARE | others, name, values)
    for given in ({}, arguments):
        with pytest.raises(ValueError, match=repr(name)) as error:
            read(table, **given)
    *uses, ignore = advice(error.value)
    if len(uses) > 1:
        kind = "terminated" if values is STEPS.terminated else "done"
        uses = [x for x in uses if kind in x["columns"]]
    assert_same(read(table, **uses[0] | arguments), expected)
    assert_same(read(table, **ignore | NO_LIMIT), read(BARE | others, **NO_LIMIT))


@pytest.mark.parametrize(("name", "values", "others", "expected", "arguments"), MARKERS)
def test_a_marker_that_repeats_the_flags_changes_nothing(name, values, others, expected, arguments):
    assert_same(read(with_column(BARE | NEXT | TERMINALS | TIMEOUTS, name, values)), STEPS)


def test_columns_that_only_sound_like_markers_pass():
    rows = np.arange(len(ENDS))
    table = BARE | TERMINALS | TIMEOUTS
    table |= {
        "action_mask": np.zeros((len(rows), 3), bool),
        "terminal_cost": rows / 7,
        "discounted_return": rows / 100,
        "episode_return": rows,
        "episode_returns": np.ones(9),
        "episode_lengths": LENGTHS,
        "timestamp": rows // 2,
        "gamma": np.full(len(rows), 0.99),
        "mask": np.ones(len(rows)),
        "valid": np.ones(len(rows)),
        "next_actions": STEPS.action,
        "state": STEPS.obs,
        "next_state": STEPS.next_obs,
        "start_position": rows,
        "max_episode_length": 5,
        "notes": ["text"] * len(rows),
    }
    assert_same(read(table), OPEN)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("episode_ends", np.cumsum(LENGTHS)),
        ("episode_starts", np.flatnonzero(FIRST)),
        ("traj_lengths", LENGTHS),
        ("valid", ~ENDS),
        ("is_padding", ENDS),
        ("agent_dones", np.stack([ENDS, ENDS], 1)),
        ("episode_id", NUMBER.astype(str)),
    ],
)
def test_markers_that_no_role_reads_are_named(name, values):
    with pytest.raises(ValueError, match=f"'{name}'.* as a list of dicts"):
        read(BARE | {name: values}, **NO_LIMIT)


DISCOUNT = {"discounts": 1.0 * ~STEPS.terminated}
ONES = {"discounts": np.ones(len(ENDS))}
SOONER = np.roll(FIRST, -2)


def test_a_discount_tells_which_dones_are_terminations():
    assert_same(read(BARE | NEXT | DISCOUNT | {"dones": ENDS}), STEPS)


@pytest.mark.parametrize(
    ("others", "arguments", "message", "choice", "expected"),
    [
        (
            NEXT | DISCOUNT | {"terminals": ENDS},
            {},
            "'terminals' and 'discounts' disagree",
            1,
            STEPS,
        ),
        (
            NEXT | TERMINALS | TIMEOUTS | {"discounts": 1.0 * ~ENDS},
            {},
            "'timeouts' and 'discounts' disagree",
            0,
            STEPS,
        ),
        (
            NEXT | ONES | {"dones": ENDS},
            {},
            "'discounts' is never 0",
            0,
            writers.never_terminated(STEPS),
        ),
        (NEXT | ONES | {"dones": STEPS.terminated}, {}, "'discounts' is never 0", 1, STEPS),
        (
            NEXT | {"dones": FIRST},
            {},
            "'dones' is set one row after",
            0,
            writers.never_terminated(STEPS),
        ),
        (
            TERMINALS | {"a": FIRST, "b": SOONER},
            {"first": "a", "last": "b"},
            "'a' and 'b' disagree",
            1,
            OPEN,
        ),
    ],
)
def test_two_used_columns_that_disagree_are_named(others, arguments, message, choice, expected):
    with pytest.raises(ValueError, match=message) as error:
        read(BARE | others, columns=arguments)
    assert_same(
        read(BARE | others, columns=arguments | advice(error.value)[choice]["columns"]), expected
    )


def test_a_flag_that_the_markers_do_not_confirm_is_named():
    table = BARE | TERMINALS | {"id": np.cumsum(np.append(True, STEPS.truncated[:-1]))}
    with pytest.raises(ValueError, match=r"by 'terminals' an episode ends .* 'id' marks no end"):
        read(table, columns={"episode": "id"})


def test_timeouts_with_signs_of_other_ends_ask_for_the_terminals():
    for table in (BARE | TIMEOUTS, BARE | TIMEOUTS | NEXT):
        with pytest.raises(ValueError, match="there is no column 'terminals', but"):
            read(table)
    steps = read(BARE | TIMEOUTS | NEXT, columns={"terminated": None})
    assert_same(steps, writers.never_terminated(STEPS))
    regular = [x for x in EPISODES if not x.terminates]
    table = writers.as_dict(writers.d4rl(regular).tables, None)
    del table["terminals"]
    assert_same(read(table), writers.d4rl(regular).steps)


def test_rewards_are_optional_unless_a_column_could_hold_them():
    table = {"obs": STEPS.obs, "action": STEPS.action} | NEXT | TERMINALS | TIMEOUTS
    assert_same(read(table), STEPS.replace(reward=np.zeros_like(STEPS.reward)))
    for name in ("r", "sparse_reward", "payoff"):
        with pytest.raises(ValueError, match=f"'{name}' could stand in") as error:
            read(table | {name: STEPS.reward})
        assert_same(read(table | {name: STEPS.reward}, **advice(error.value)[0]), STEPS)


def test_a_name_to_ignore_must_exist():
    with pytest.raises(ValueError, match="'timeoutz', which is neither a column"):
        rp.load_dataset(BARE | TERMINALS | TIMEOUTS, columns={"timeoutz": None})


def test_a_flag_in_only_some_steps_infos_is_seen():
    infos = [{"TimeLimit.truncated": True} if x else {} for x in STEPS.truncated]
    table = BARE | NEXT | {"dones": ENDS, "infos": infos}
    with pytest.raises(ValueError, match=r"'infos/TimeLimit\.truncated' may hold them") as error:
        read(table)
    assert_same(read(table, **advice(error.value)[0]), STEPS)


def test_a_pickled_marker_is_not_loaded(tmp_path):
    table = BARE | TERMINALS | TIMEOUTS | {"episode_id": NUMBER.astype(object)}
    with pytest.raises(ValueError, match="'episode_id' holds pickled objects"):
        read(path := writers.as_npz([table], tmp_path))
    assert_same(read(dict(np.load(path, allow_pickle=True))), OPEN)
