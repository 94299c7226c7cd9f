"""Files of other origins: a column that could mark something is used, agrees, or is named."""

import math

import numpy as np
import pytest

import jaxreplay as rp
from tests.io.datasets import writers
from tests.io.datasets.reading import advice, read, read_with_findings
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
    *each("done_mask last_step_mask", ENDS, TERMINALS, OPEN, NO_LIMIT),
    *each("terminal_mask", STEPS.terminated, TIMEOUTS, OPEN),
    *each("timeout_mask", STEPS.truncated, TERMINALS, OPEN, NO_LIMIT),
    *each("reset_mask episode_start_mask", FIRST, TERMINALS, OPEN, NO_LIMIT),
    *each("reset_buf", ENDS, TERMINALS, OPEN, NO_LIMIT),
    *each("is_episode_end", ENDS.astype(object), TERMINALS, OPEN, NO_LIMIT),
    *each("ep_done", ENDS[:, None, None], TERMINALS, OPEN, NO_LIMIT),
    *each("ep_id", NUMBER[:, None, None], TERMINALS, OPEN, NO_LIMIT),
    *each("episode_uuid", np.uint8(NUMBER[:, None] * np.arange(16)), TERMINALS, OPEN, NO_LIMIT),
    *each("env_step", np.arange(len(ENDS)) + 4 * NUMBER, TERMINALS, OPEN, NO_LIMIT),
    *each("time", (np.arange(len(ENDS)) + NUMBER) / 50, TERMINALS, OPEN, NO_LIMIT),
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
        kind = (
            "terminated" if values is STEPS.terminated else "first" if values is FIRST else "done"
        )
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
        "frame": 4 * rows,
        "time": np.cumsum(np.random.default_rng(0).uniform(1, 3, len(rows))),
        "path": np.stack([rows, rows], 1),
        "valid_actions": np.zeros((len(rows), 3), bool),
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
        ("episode_end", ENDS.astype(str)),
        ("episode_end", np.where(ENDS, True, None)),
        ("episode_end", tuple(ENDS.tolist())),
        ("episode_end", ENDS[None]),
        ("episode_ends", 1.0 * np.cumsum(LENGTHS)),
        ("episode_indices", np.stack([np.flatnonzero(FIRST), np.cumsum(LENGTHS)], 1)),
        ("end_reason", np.where(ENDS, "fell", "")),
        ("is_first", np.stack([FIRST, FIRST], 1)),
        ("agent_dones", 1.0 * np.stack([ENDS, ENDS], 1)),
        ("masks", np.stack([~ENDS, ~ENDS], 1)),
        ("timestep", np.stack([AGE, AGE], 1)),
        ("timestep", AGE.astype(str)),
        ("timestamp", AGE.astype("M8[s]")),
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


@pytest.mark.parametrize(("flag", "unset"), [(True, {}), (1, {}), (True, None)])
@pytest.mark.parametrize("container", [list, tuple, np.array])
def test_a_flag_in_only_some_steps_infos_is_seen(container, flag, unset):
    infos = container([{"TimeLimit.truncated": flag} if x else unset for x in STEPS.truncated])
    table = BARE | NEXT | {"dones": ENDS, "infos": infos}
    with pytest.raises(ValueError, match=r"'infos/TimeLimit\.truncated' may hold them") as error:
        read(table)
    assert_same(read(table, **advice(error.value)[0]), STEPS)


def test_a_pickled_marker_is_not_loaded(tmp_path):
    table = BARE | TERMINALS | TIMEOUTS | {"episode_id": NUMBER.astype(object)}
    with pytest.raises(ValueError, match="'episode_id' holds pickled objects"):
        read(path := writers.as_npz([table], tmp_path))
    assert_same(read(dict(np.load(path, allow_pickle=True))), OPEN)


@pytest.mark.parametrize(
    "infos", [[{"timeout": x} for x in STEPS.truncated], {"timeout": STEPS.truncated}]
)
def test_pickled_infos_that_could_hold_the_time_limits_are_reported(tmp_path, infos):
    table = BARE | NEXT | {"dones": ENDS, "infos": np.array(infos)}
    np.savez(path := tmp_path / "x.npz", **table)
    (note,) = read_with_findings(path)[1].notes
    assert not read_with_findings(path, **advice(note)[0])[1].notes
    with pytest.raises(ValueError, match="'infos/timeout' may hold them"):
        read(dict(np.load(path, allow_pickle=True)))
    np.savez(path, **table | TIMEOUTS)
    assert not read_with_findings(path)[1].notes


NEVER = np.zeros_like(ENDS)
UNSET = {"terminals": NEVER, "timeouts": NEVER}
BOTH_SET = {"terminals": ENDS} | TIMEOUTS
MASK = 1.0 * ~STEPS.terminated


def apart(table):
    """A dict for each episode."""
    return [
        {name: x[number == NUMBER] for name, x in table.items()} for number in np.unique(NUMBER)
    ]


@pytest.mark.parametrize("form", [dict, apart])
@pytest.mark.parametrize(
    ("flags", "name", "values"),
    [
        (BOTH_SET, "masks", MASK),
        (BOTH_SET, "not_done", MASK),
        (BOTH_SET, "discount", MASK),
        (BOTH_SET, "is_terminal", STEPS.terminated),
        (BOTH_SET, "real_done", STEPS.terminated),
        (BOTH_SET | {"dones": ENDS}, "masks", MASK),
        (UNSET, "masks", MASK),
        (UNSET, "is_terminal", STEPS.terminated),
        (UNSET | {"timeouts": ENDS}, "masks", MASK),
        ({"terminals": NEVER}, "is_terminal", STEPS.terminated),
        ({"dones": ENDS}, "done_no_max", STEPS.terminated),
    ],
)
def test_a_column_that_contradicts_the_kind_of_end_is_named(form, flags, name, values):
    source = form(BARE | NEXT | flags | {name: values})
    with pytest.raises(ValueError, match=repr(name)) as error:
        read(source)
    steps = read(source, **next(x for x in advice(error.value) if name in x["columns"].values()))
    assert_same(steps.replace(truncated=steps.truncated & ~steps.terminated), STEPS)


@pytest.mark.parametrize(
    ("flags", "name", "values"),
    [
        ({"terminals": NEVER}, "is_terminal", ENDS),
        (BOTH_SET, "mask", np.ones(len(ENDS))),
        (TERMINALS | TIMEOUTS, "not_done", np.ones(len(ENDS))),
        ({"terminals": ENDS}, "alive", np.ones(len(ENDS))),
        ({"dones": NEVER}, "is_done", ENDS),
        ({"dones": ENDS}, "timeout_mask", ~STEPS.truncated),
    ],
)
def test_so_is_one_that_makes_every_end_the_other_kind(flags, name, values):
    with pytest.raises(ValueError, match=f"'{name}' may hold them"):
        read(BARE | NEXT | flags | {name: values})


@pytest.mark.parametrize("form", [dict, apart])
@pytest.mark.parametrize("name", ["masks", "not_done", "done_mask"])
def test_a_mask_of_both_kinds_of_end_repeats_the_flags(form, name):
    assert_same(read(form(BARE | NEXT | TERMINALS | TIMEOUTS | {name: ~ENDS})), STEPS)


def test_a_mask_must_mean_the_same_in_every_episode():
    one_limit = np.arange(len(ENDS)) == STEPS.truncated.argmax()
    with pytest.raises(ValueError, match="'masks' may hold them"):
        read(apart(BARE | NEXT | TERMINALS | TIMEOUTS | {"masks": MASK * ~one_limit}))


@pytest.mark.parametrize(
    ("flags", "name", "values"),
    [
        ({"terminals": ENDS}, "is_terminal", STEPS.terminated),
        ({"terminals": ENDS}, "masks", MASK),
        (UNSET | TIMEOUTS, "masks", MASK),
        (UNSET | TIMEOUTS, "done_mask", MASK),
    ],
)
def test_the_advice_joins_no_episodes_where_there_are_no_next_observations(flags, name, values):
    with pytest.raises(ValueError, match=repr(name)) as error:
        read(table := BARE | flags | {name: values})
    role = "discount" if values is MASK else "terminated"
    assert_same(read(table, **next(x for x in advice(error.value) if role in x["columns"])), OPEN)


def test_torchrls_layout_is_read_by_following_each_errors_advice():
    flags = {"done": ENDS, "terminated": STEPS.terminated, "truncated": STEPS.truncated}
    table = {"observation": STEPS.obs, "action": STEPS.action} | dict.fromkeys(flags, NEVER)
    table["next"] = {"observation": STEPS.next_obs, "reward": STEPS.reward} | flags
    chosen = {}
    for name in ("observation", "reward", "terminated"):
        with pytest.raises(ValueError, match=f"'next/{name}'") as error:
            read(table, columns=chosen)
        chosen |= advice(error.value)[0]["columns"]
    assert_same(read(table, columns=chosen), STEPS)


EVERY_THIRD = np.arange(len(ENDS)) % 3 == 1


@pytest.mark.parametrize(
    ("name", "harmless", "marker"),
    [
        ("infos/reward_alive", np.ones(len(ENDS)), MASK),
        ("action_mask", np.ones((len(ENDS), 1)), MASK[:, None]),
        ("first_contact", EVERY_THIRD, FIRST),
        ("last_action", EVERY_THIRD, ENDS),
    ],
)
def test_a_name_about_something_else_counts_only_with_a_markers_values(name, harmless, marker):
    assert_same(read(with_column(BARE | NEXT | TERMINALS, name, harmless)), STEPS)
    with pytest.raises(ValueError, match=repr(name)):
        read(with_column(BARE | UNSET | {"timeouts": STEPS.truncated}, name, marker))
