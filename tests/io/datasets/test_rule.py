"""A table of no known format accounts for every column and shows its ends, or it is refused."""

import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.io.datasets import writers
from tests.io.datasets.reading import advice, pairs, read
from tests.io.scene import assert_same
from tests.packages import optional

pd = optional("pandas")
zarr = optional("zarr")

EPISODES = writers.random_episodes(1)
STEPS = writers.all_steps(EPISODES)
ENDS = STEPS.terminated | STEPS.truncated
FIRST = np.append(True, ENDS[:-1])
NUMBER = np.cumsum(FIRST)
AGE = np.concatenate([np.arange(len(x.action)) for x in EPISODES])

BARE = {"obs": STEPS.obs, "actions": STEPS.action, "rewards": STEPS.reward}
NEXT = {"next_obs": STEPS.next_obs}
TERMINALS, TIMEOUTS = {"terminals": STEPS.terminated}, {"timeouts": STEPS.truncated}
OPEN = writers.without_finals(STEPS)
DISCOUNTED = writers.with_discounts(STEPS)
CUT = writers.without_finals(writers.never_terminated(STEPS))
LIMIT, NEVER = {"time_limit": writers.LIMIT}, {"columns": {"terminated": None}}


def forms(table, folder):
    """One table alone, in a folder and in a list."""
    path = writers.as_npz([table], folder)
    return table, [table], iter([table]), path, folder, [path]


@pytest.mark.parametrize(
    ("values", "role", "others", "expected"),
    [
        (FIRST, "first", TERMINALS, OPEN),
        (NUMBER, "episode", TERMINALS, OPEN),
        (NUMBER.astype(str), "episode", TERMINALS, OPEN),
        (np.uint8(NUMBER[:, None] * np.arange(16)), "episode", TERMINALS, OPEN),
        (AGE, "step", TERMINALS, OPEN),
        (1.0 * np.arange(len(AGE)) + NUMBER, "step", TERMINALS, OPEN),
        (ENDS, "done", TERMINALS, OPEN),
        (STEPS.truncated, "truncated", TERMINALS, OPEN),
        (STEPS.truncated, "truncated", {"dones": ENDS} | NEXT, STEPS),
        (STEPS.terminated, "terminated", {"dones": ENDS} | NEXT, STEPS),
        (STEPS.terminated, "terminated", TIMEOUTS, OPEN),
        (1.0 * ~STEPS.terminated, "discount", {"dones": ENDS} | NEXT, DISCOUNTED),
        (~STEPS.terminated, "discount", NEXT, DISCOUNTED),
        (STEPS.next_obs, "next_obs", TERMINALS, STEPS),
    ],
)
def test_a_column_with_no_role_is_named_whatever_it_holds(tmp_path, values, role, others, expected):
    table = BARE | others | {"x": values}
    for source in forms(table, tmp_path):
        with pytest.raises(ValueError, match=rf"The columns \['x'\] have no role.*'{role}'"):
            read(source)
    for source in forms(table, tmp_path):
        assert_same(read(source, columns={role: "x"}), expected)


@pytest.mark.parametrize(
    ("others", "question", "answer", "expected"),
    [
        ({"dones": ENDS}, "'dones' does not tell time limits", LIMIT, OPEN),
        ({"dones": ENDS}, "'dones' does not tell time limits", NEVER, CUT),
        ({"dones": STEPS.terminated}, "'dones' does not tell time limits", LIMIT, OPEN),
        ({"dones": ENDS} | NEXT, "'dones' does not tell time limits", LIMIT, STEPS),
        (TERMINALS, "No column shows time limits", LIMIT, OPEN),
        ({"timeouts": ENDS}, "No column shows terminations", NEVER, CUT),
        (NEXT, "No column shows terminations", NEVER, writers.never_terminated(STEPS)),
    ],
)
def test_ends_that_the_columns_do_not_show_must_be_told(
    tmp_path, others, question, answer, expected
):
    for source in forms(BARE | others, tmp_path):
        with pytest.raises(ValueError, match=question):
            read(source)
    for source in forms(BARE | others, tmp_path):
        assert_same(read(source, **answer), expected)


def test_one_refusal_lists_all_that_is_open_and_the_call_to_complete():
    rows = np.arange(12)
    table = {"obs": rows + 6 * (rows // 4), "action": rows, "dones": rows < 0, "eop": rows % 4 == 3}
    with pytest.raises(ValueError) as error:
        read(table | {"a": rows, "b": rows}, extras=["a"], ignore=["b"])
    _, columns, ends, call, _ = str(error.value).splitlines()
    assert columns.startswith("- The columns ['eop'] have no role.")
    assert ends.startswith("- 'dones' does not tell")
    assert call == (
        "Complete this call: rp.load_dataset(source, columns={...: ...}, extras=['a'], "
        "ignore=['b', ...], time_limit=...)"
    )
    for answer in (
        {"columns": {"truncated": "eop"}},
        {"columns": {"done": "eop", "terminated": "dones"}},
        {"ignore": ["eop"], "time_limit": 4},
    ):
        assert pairs(read(table, **answer)) == [
            (x, x + 1 if x % 10 < 3 else None) for x in table["obs"]
        ]


def test_a_time_limit_is_counted_anew_where_the_next_observations_break():
    obs = np.array([0, 1, 10, 11, 12, 20])
    table = {"obs": obs, "next_obs": obs + 1, "action": obs, "done": obs == 12}
    steps = read(table, time_limit=3)
    assert (steps.truncated.tolist(), steps.terminated.any()) == ([0, 1, 0, 0, 1, 1], False)


def test_two_columns_with_usual_names_for_one_role_are_both_open():
    table = BARE | TERMINALS | TIMEOUTS | {"observation": STEPS.obs}
    with pytest.raises(ValueError, match=r"(?s)\['obs', 'observation'\] have no role.*is the obs"):
        read(table)
    assert_same(read(table, ignore=["observation"]), OPEN)


def test_rows_like_dm_envs_must_say_what_the_first_holds():
    episode = {"observation": [5, 6, 7], "action": [0, 1, 1], "reward": [0, 0, 1]}
    episode |= {"discount": [1, 1, 0]}
    with pytest.raises(ValueError, match=r"\['discount'\] have no role"):
        read([episode])
    told = {"columns": {"discount": "discount"}, "time_limit": math.inf}
    with pytest.raises(ValueError, match="first_row=") as error:
        read([episode], **told)
    as_steps, after_reset = (read([episode], **told, **x) for x in advice(error.value)[:2])
    assert (as_steps.reward.tolist(), after_reset.reward.tolist()) == ([0, 0, 1], [0, 1])
    assert_same(read([episode], format="drq"), after_reset)


@pytest.mark.parametrize("container", [list, np.array])
def test_each_entry_of_a_group_is_accounted_for(container):
    flags = [{"TimeLimit.truncated": True} if x else {} for x in STEPS.truncated]
    table = BARE | {"dones": ENDS, "infos": container([x | {"lives": 3} for x in flags])}
    with pytest.raises(ValueError, match=r"\['infos'\] have no role"):
        read(table)
    columns = {"truncated": "infos/TimeLimit.truncated"}
    with pytest.raises(ValueError, match=r"\['infos/lives'\] have no role"):
        read(table, columns=columns)
    assert_same(read(table, columns=columns, ignore=["infos"]), OPEN)


def test_a_pickled_column_is_never_loaded(tmp_path):
    path = writers.as_npz([BARE | TERMINALS | {"infos": np.array([{}] * len(ENDS))}], tmp_path)
    assert_same(read(path, ignore=["infos"], **LIMIT), OPEN)
    with pytest.raises(ValueError, match="pickled objects"):
        read(path, columns={"episode": "infos"})
    with pytest.raises(ValueError, match="allow_pickle=True"):
        read(path, extras=["infos"], **LIMIT)


def test_used_columns_that_disagree_are_named():
    table = BARE | TERMINALS | {"a": NUMBER, "b": AGE % 2}
    with pytest.raises(ValueError, match="'a' and 'b' disagree"):
        read(table, columns={"episode": "a", "step": "b"})
    with pytest.raises(ValueError, match=r"to 'terminals', an episode ends .* 'a' marks no end"):
        read(table | {"a": 0 * NUMBER}, columns={"episode": "a"}, ignore=["b"])


@pytest.mark.parametrize("role", ["episode", "step"])
def test_envs_that_take_turns_are_refused_until_their_rows_are_sorted(role):
    obs = np.array([0, 10, 1, 11, 2, 12])
    table = {"obs": obs, "action": obs, "terminated": obs % 10 == 2}
    table["x"] = obs // 10 if role == "episode" else obs % 10
    with pytest.raises(ValueError, match="Sort the rows"):
        read(table, columns={role: "x"})
    table = {name: np.tile(x[np.argsort(obs)], 2) for name, x in table.items()}
    expected = [(x + t, x + t + 1 if t < 2 else None) for x in (0, 10) for t in range(3)]
    assert pairs(read(table, columns={role: "x"})) == expected * 2


@pytest.mark.parametrize("times", [[0, 0.01, 0.03, 0.04], [0, 4, 8, 12]])
def test_a_clock_is_not_taken_for_a_count_of_steps(times):
    table = {"obs": range(4), "action": range(4), "terminated": [0, 0, 0, 1], "time": times}
    with pytest.raises(ValueError, match="'time' does not count steps one by one"):
        read(table, columns={"step": "time"})


def test_rewards_that_only_some_tables_have_are_not_made_up():
    table = BARE | TERMINALS | TIMEOUTS
    tables = [table, table | {"rewards": None}]
    with pytest.raises(ValueError, match="episode 1, there are no rewards, but episode 0") as error:
        read(tables)
    assert read(tables, **advice(error.value)[0]).reward.tolist() == [0] * 2 * len(OPEN.reward)


def test_arrays_beside_the_episodes_groups_are_accounted_for():
    groups = {"run_0": BARE | TERMINALS | TIMEOUTS, "bonus": AGE, "about": {"seed": 3}}
    with pytest.raises(ValueError, match=r"\['bonus', 'about/seed'\] are in no episode's group"):
        read(groups)
    assert_same(read(groups, ignore=["bonus", "about"]), OPEN)


def test_advice_allows_for_rows_that_are_not_steps():
    table = {"obs": np.arange(8).reshape(2, 4), "action": np.ones((2, 3))}
    with pytest.raises(ValueError, match="if the first axis counts episodes or envs, pass them as"):
        read(table, **NEVER)
    with pytest.raises(ValueError, match="If each dict is one step"):
        read([{"obs": [0, 1], "action": 1, "terminated": False, "truncated": False}])


def test_data_frames_structured_arrays_and_zarr_groups_are_tables():
    table = BARE | TERMINALS | TIMEOUTS
    frame = pd.DataFrame({k: list(x) for k, x in table.items()}, index=np.arange(len(AGE)) / 2)
    records = np.zeros(len(AGE), [(k, x.dtype, x.shape[1:]) for k, x in table.items()])
    group = zarr.create_group({})
    for name, x in table.items():
        records[name] = group[name] = x
    for source in (frame, dict(frame), records, group):
        assert_same(read(source), OPEN)
        assert_same(read([source]), OPEN)


def test_several_columns_make_a_dict(tmp_path):
    table = {"a": STEPS.obs[:, 0], "b": STEPS.obs[:, 1], "u": STEPS.action, "v": STEPS.reward}
    table |= {"a2": STEPS.next_obs[:, 0], "b2": STEPS.next_obs[:, 1]} | TERMINALS
    columns = {"obs": ["a", "b"], "next_obs": ["a2", "b2"], "action": ("u", "v")}
    steps = read(writers.as_parquet([table], tmp_path), columns=columns)
    assert_same(steps.obs, {"a": table["a"], "b": table["b"]})
    assert_same(steps.next_obs, {"a": table["a2"], "b": table["b2"]})
    assert_same(steps.action, {"u": table["u"], "v": table["v"]})


def test_parquets_structs_tensors_text_and_nulls(tmp_path, shrink):
    shrink(chunk_steps=2)
    grids = np.arange(20, dtype=np.uint8).reshape(5, 2, 2)
    table = {
        "obs": [{"x": [t, t], "hand": {"open": t > 2}} for t in range(5)],
        "action": pa.FixedShapeTensorArray.from_numpy_ndarray(grids),
        "reward": [None, 1.0, 2.0, None, 3.0],
        "terminated": [None, False, True, None, False],
        "run": ["a", "a", "a", "b", "b"],
        "ragged": [[1], [1], [1], [], [1, 2]],
    }
    pq.write_table(pa.table(table), path := tmp_path / "x", row_group_size=3)
    told = {"columns": {"episode": "run"}, "ignore": ["ragged"]}
    steps = read(path, first_row="reset", **told)
    assert steps.next_obs["x"].tolist() == [[1, 1], [2, 2], [4, 4]]
    assert (steps.obs["hand"]["open"].tolist(), steps.reward.tolist()) == ([0, 0, 1], [1, 2, 3])
    assert_same(steps.action, grids[[1, 2, 4]])
    with pytest.raises(ValueError, match="'terminated' has no value in row 0"):
        read(path, **told)
    with pytest.raises(ValueError, match="the rows of 'ragged' differ in shape"):
        read(path, first_row="reset", columns={"episode": "run"}, extras=["ragged"])
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ValueError, match="the Parquet file is truncated"):
        read(path)
