"""Each format reads back the steps that were written, and never others if a marker is lost."""

import logging
import math
import re
from pathlib import Path

import h5py
import jax
import numpy as np
import pytest

import jaxreplay as rp
from jaxreplay.io import streams
from jaxreplay.io.datasets import formats
from tests.io.datasets import writers
from tests.io.datasets.reading import advice, pairs, read, read_with_findings
from tests.io.scene import assert_same

pytestmark = pytest.mark.filterwarnings("error:load_dataset")


def written(writer, seed=0):
    return writer(writers.random_episodes(seed))


def saved(data, folder, tables=None):
    folder.mkdir(exist_ok=True)
    return data.save(data.tables if tables is None else tables, folder)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("writer", writers.WRITERS)
def test_random_episodes_are_read_back(tmp_path, monkeypatch, writer, seed):
    monkeypatch.setattr(streams, "_MOST_STEPS", [2**14, 1, 4][seed % 3])
    data = written(writer, seed)
    named = {"format": data.format} if seed % 2 else {}
    steps, findings = read_with_findings(saved(data, tmp_path), **data.arguments | named)
    assert_same(steps, data.steps)
    assert findings.formats == {data.format}
    assert all(x.startswith("dropped") for x in findings.warnings(1))


def test_each_format_has_a_writer_and_a_row_in_the_manual():
    assert {written(x).format for x in writers.WRITERS} == set(formats.NAMES) - {"columns"}
    manual = (Path(rp.__file__).parents[1] / "docs/datasets.md").read_text("utf-8")
    for name in formats.NAMES:
        assert f'"{name}"' in manual
        assert f'"{name}"' in rp.load_dataset.__doc__


def only_the_image(steps):
    """Dreamer's observation is every column with no role, so a renamed one joins it."""
    if isinstance(steps.obs, dict) and "image" in steps.obs:
        return writers.in_dicts(
            steps.replace(obs=steps.obs["image"], next_obs=steps.next_obs["image"]), "image"
        )
    return steps


@pytest.mark.parametrize("rename", [None, "{}_flag", "my{camel}", "x"])
@pytest.mark.parametrize(
    ("writer", "marker"), [(x, name) for x in writers.WRITERS for name in written(x).markers]
)
def test_a_lost_marker_gives_the_right_steps_or_a_refusal(tmp_path, writer, marker, rename):
    new = rename and rename.format(marker, camel=marker.title().replace("_", ""))
    for seed in range(1 if writer is writers.vault_with_both_flags else 3):
        data = written(writer, seed)
        tables = [
            {
                new if name == marker else name: x
                for name, x in table.items()
                if new or name != marker
            }
            for table in data.tables
        ]
        try:
            steps = read(saved(data, tmp_path / str(seed), tables), **data.arguments)
        except ValueError as error:
            assert re.match("load_dataset: in .*([Pp]ass|Name it)", str(error))
            if rename not in (None, "x") and repr(new) not in str(error):
                # Another question came first. Its answer must lead to this one.
                answer = advice(error)[1 if writer is writers.drq else 0]
                with pytest.raises(ValueError, match=repr(new)):
                    read(saved(data, tmp_path / str(seed), tables), **answer)
        else:
            assert_same(only_the_image(steps), data.steps)


def test_the_format_is_logged_and_named_in_errors(caplog):
    data = written(writers.rlds)
    with caplog.at_level(logging.INFO, "jaxreplay"):
        buffer, state = rp.load_dataset(table := data.save(data.tables, None))
    assert caplog.messages == [f"load_dataset: read {len(data.steps.obs)} steps as rlds."]
    assert_same(streams.concatenated(list(rp.export_episodes(buffer, state))), data.steps)
    with pytest.raises(ValueError, match=r"\(read as v-d4rl\), no column is the step_type"):
        rp.load_dataset(table, format="v-d4rl")
    with pytest.raises(ValueError, match=r"format.*'ogbench'"):
        rp.load_dataset(table, format="OGBench")


V_D4RL = {
    "observation": [0, 1, 2, 10, 11, 12],
    "action": [0, 1, 2, 0, 3, 4],
    "reward": [0.0, 0, 1, 0, 0, 1],
    "discount": [1.0] * 6,
    "step_type": [0, 1, 2, 0, 1, 2],
}


def test_v_d4rl_joins_no_episodes(tmp_path):
    steps = read(writers.as_hdf5([{k: np.array(x) for k, x in V_D4RL.items()}], tmp_path))
    assert pairs(steps) == [(0, 1), (1, 2), (10, 11), (11, 12)]
    assert (steps.action.tolist(), steps.truncated.tolist()) == ([1, 2, 3, 4], [0, 1, 0, 1])


def test_a_shard_that_begins_within_an_episode_counts_the_step_that_it_lacks():
    steps, findings = read_with_findings({name: x[1:] for name, x in V_D4RL.items()})
    assert (pairs(steps), findings.dropped) == ([(1, 2), (10, 11), (11, 12)], 1)


RLDS = {
    "observation": [5, 6, 7, 8],
    "action": [5, 6, 7, 0],
    "reward": [0, 0, 1, 0],
    "discount": [1, 1, 0, 0],
    "is_first": [1, 0, 0, 0],
    "is_last": [0, 0, 0, 1],
    "is_terminal": [0, 0, 0, 1],
}


@pytest.mark.parametrize(
    "arguments", [{}, {"columns": {"terminated": "is_terminal"}}, {"first_row": "step"}]
)
@pytest.mark.parametrize("source", [RLDS, [RLDS], [{"steps": RLDS}]])
def test_a_sparse_reward_in_rlds_is_not_shifted(source, arguments):
    steps = read(source, **arguments)
    assert (steps.action.tolist(), steps.reward.tolist()) == ([5, 6, 7], [0, 0, 1])
    assert (pairs(steps), steps.terminated.tolist()) == ([(5, 6), (6, 7), (7, 8)], [0, 0, 1])


@pytest.mark.parametrize("action", [[5, 6, 7], [0, 1, 1], [0.0, 1, 1], [0.5, 1, 1]])
@pytest.mark.parametrize("names", [("action", "reward", "discount"), ("acts", "rews", "discounts")])
def test_nor_is_any_sparse_episode_with_a_discount(action, names):
    episode = {"observation": [5, 6, 7]} | dict(
        zip(names, [action, [0, 0, 1], [1, 1, 0]], strict=True)
    )
    with pytest.raises(ValueError, match="first_row=") as error:
        read([episode])
    steps = read([episode], **advice(error.value)[0])
    assert (steps.action.tolist(), steps.reward.tolist()) == (action, [0, 0, 1])


def test_rlds_whose_last_rows_are_steps_says_how_to_keep_their_rewards():
    episode = RLDS | {"action": [5, 6, 7, 8], "reward": [0, 0, 0, 1], "discount": [1] * 4}
    (note,) = read_with_findings(episode)[1].notes
    steps, findings = read_with_findings(episode, **advice(note)[0])
    assert (steps.reward.tolist(), steps.terminated.tolist()) == ([0, 0, 0, 1], [0, 0, 0, 1])
    assert not findings.notes


def test_so_do_step_types_whose_last_rows_are_steps():
    table = V_D4RL | {"action": [1] * 6, "discount": [1, 1, 0] * 2}
    (note,) = read_with_findings(table, first_row="step")[1].notes
    steps = read(table, first_row="step", **advice(note)[0])
    assert steps.reward.tolist() == steps.terminated.tolist() == [0, 0, 1] * 2


@pytest.mark.parametrize("fill", [0, np.nan])
@pytest.mark.parametrize(("pad", "choice"), [(writers.before, 1), (writers.after, 0)])
def test_placeholder_rows_under_d4rls_names_are_reported(pad, choice, fill):
    episodes = writers.random_episodes(0)
    tables = [
        {"observations": x.seen, "actions": pad(x.action, fill), "rewards": pad(x.reward, fill)}
        | {"terminals": writers.before(x.terminated), "timeouts": writers.before(x.truncated)}
        | {"is_first": writers.before(np.zeros_like(x.last), True)}
        for x in episodes
    ]

    def hunches(source, **arguments):
        return [x for x in read_with_findings(source, **arguments)[1].warnings(1) if "row" in x]

    (warning,) = hunches(tables)
    assert hunches(tables, time_limit=writers.LIMIT) == [warning]
    assert_same(read(tables, **advice(warning)[choice]), writers.all_steps(episodes))
    assert not hunches(tables, **advice(warning)[1 - choice])
    assert not hunches([*tables, tables[0] | {"actions": np.ones_like(tables[0]["actions"])}])


def test_one_formats_names_with_anothers_rows_are_refused():
    episodes = writers.random_episodes(0)
    expected = writers.all_steps(episodes)

    def renamed(data, old, new):
        return [{new if k == old else k: x for k, x in table.items()} for table in data.tables]

    like_rlds = renamed(writers.dreamer_v2(episodes), "image", "observation")
    like_dreamer = renamed(writers.rlds(episodes), "observation", "image")
    like_v_d4rl = [
        {k: x for k, x in table.items() if k not in writers.STEP_FLAGS}
        | {"step_type": y["step_type"]}
        for table, y in zip(
            writers.rlds(episodes).tables, writers.v_d4rl(episodes).tables, strict=True
        )
    ]
    for tables, first_row, steps in [
        (like_rlds, "reset", expected),
        (like_dreamer, "step", writers.in_dicts(expected, "image")),
        (like_v_d4rl, "step", expected),
    ]:
        with pytest.raises(ValueError, match=f"first_row='{first_row}'"):
            read(tables)
        assert_same(read(tables, first_row=first_row), steps)


@pytest.mark.parametrize(("name", "last_action"), [("obs", 0), ("obs", 1), ("image", 0)])
def test_rlds_whose_first_steps_are_all_zeros_is_not_taken_for_dreamers(name, last_action):
    table = {name: [0, 1, 2] * 2, "action": [0, 1, last_action] * 2, "reward": [0, 1, 0] * 2}
    table |= {"is_first": [1, 0, 0] * 2, "is_last": [0, 0, 1] * 2, "is_terminal": [0, 0, 1] * 2}
    with pytest.raises(ValueError, match=r"as in RLDS, or .* as in Dreamer's") as error:
        read(table)
    as_rlds, as_dreamer = (read(table, **x) for x in advice(error.value))
    assert as_rlds.action.tolist() == as_rlds.reward.tolist() == [0, 1] * 2
    assert as_dreamer.action.tolist() == [1, last_action] * 2


def test_drqs_rows_are_known_under_any_usual_names():
    data = written(writers.drq)
    assert_same(read([{f"{k}s": x for k, x in table.items()} for table in data.tables]), data.steps)


def test_dreamers_observation_is_a_column_with_a_usual_name_unless_the_format_is_named():
    data = written(writers.dreamer_v2)
    tables = [table | {"state": table["image"]} for table in data.tables]
    image = data.steps.obs["image"]
    assert_same(read(tables).obs, image)
    assert_same(read(tables, format="dreamer").obs, {"image": image, "state": image})


def test_dreamerv3s_rows_without_its_ids_are_met_with_its_name():
    data = written(writers.dreamer_v3)
    tables = [{k: x for k, x in table.items() if k != "stepid"} for table in data.tables]
    with pytest.raises(ValueError, match="format='dreamerv3' if") as error:
        read(tables)
    assert_same(read(tables, **advice(error.value)[-1]), data.steps)

    tables = [{k.replace("image", "observation"): x for k, x in y.items()} for y in tables]
    (note,) = read_with_findings(tables)[1].notes
    assert_same(read(tables, **advice(note)[-1]).reward, data.steps.reward)


def test_dreamerv3s_unfinished_chunks_give_each_written_step_once(tmp_path):
    data = written(writers.dreamer_v3)
    for number, count in [(1, 2), (1, 4), (2, 5)]:
        rows = streams.concatenated(data.tables[:count] if number == 1 else data.tables[4:])
        length = len(rows["action"])
        padded = {k: np.concatenate([x, np.ones_like(x[:3])]) for k, x in rows.items()}
        np.savez(tmp_path / f"20230101T00000{number}F5-{number:022}-{0:022}-{length}.npz", **padded)
    assert_same(read(tmp_path), data.steps)


def test_ogbenchs_masks_are_discounts_and_its_trajectories_go_on():
    obs = np.float32([0, 1, 2, 10, 11, 12])
    table = {"observations": obs, "next_observations": obs + 1, "actions": obs, "rewards": obs}
    table |= {"terminals": [0, 0, 1, 0, 0, 1], "masks": [1, 0, 1, 1, 1, 1]}
    buffer, state = rp.load_dataset(table, view=rp.NStep(1, gamma=1.0))
    assert buffer.read(state, rp.Index(0, np.arange(6))).data.discount.tolist() == table["masks"]
    later = buffer.future(state, jax.random.key(0), rp.Index(np.zeros(99, int), np.zeros(99, int)))
    assert later.position.max() == 2
    assert not read(table, columns={"discount": None}).terminated.any()


def test_ogbenchs_own_files_need_no_rewards():
    obs = [0, 1, 2, 10, 11, 12]
    table = {"observations": obs, "actions": obs, "terminals": [0, 0, 1, 0, 0, 1]}
    with pytest.raises(ValueError, match="'terminals' could mean two things") as error:
        read(table)
    told = {"columns": {"reward": None, "terminated": None, "truncated": "terminals"}}
    for source in (table, table | {"qpos": np.zeros((6, 2))}):
        for arguments in (advice(error.value)[0], told):
            steps = read(source, **arguments)
            assert pairs(steps) == [(0, 1), (1, 2), (10, 11), (11, 12)]
            assert (steps.reward.tolist(), steps.truncated.tolist()) == ([0] * 4, [0, 1, 0, 1])
    regular = table | {"next_observations": [1, 2, 3, 11, 12, 13]}
    with pytest.raises(ValueError, match="could mean two things") as error:
        read(regular)
    as_ogbench, as_d4rl = (read(regular, **x) for x in advice(error.value))
    assert as_ogbench.truncated.tolist() == as_d4rl.terminated.tolist() == table["terminals"]


def test_terminals_that_ogbenchs_valids_do_not_confirm_are_named():
    table = {"observations": [0, 1, 10, 11], "actions": [0] * 4, "rewards": [0] * 4}
    table |= {"terminals": [0, 1, 0, 1], "valids": [1] * 4}
    with pytest.raises(ValueError, match="'terminals' is set in row 1, but 'valids'") as error:
        read(table)
    as_d4rl, as_ogbench = (read(table, **x, time_limit=math.inf) for x in advice(error.value))
    assert as_d4rl.terminated.tolist() == table["terminals"]
    assert pairs(as_ogbench) == [(0, 1), (1, 10), (10, 11)]


def test_maniskill_without_observations_can_use_the_envs_states(tmp_path):
    data = written(writers.maniskill)
    path = saved(data, tmp_path)
    with h5py.File(path, "a") as file:
        for group in (x for name, x in file.items() if name != "mask"):
            del group["obs"]
            group.create_group("obs")
    with pytest.raises(ValueError, match=r"hold no numbers.*'env_states'.*columns=\{'obs'"):
        read(path)
    steps = read(path, columns={"obs": "env_states"})
    assert_same(steps.next_obs, {"actors": {"cube": data.steps.next_obs / 2}})


def test_stable_baselines_experts_are_not_joined():
    obs = [0, 1, 10, 11, 12, 13]
    table = {"obs": obs, "actions": obs, "rewards": obs, "episode_starts": [1, 0, 1, 0, 0, 0]}
    assert pairs(read(table)) == [(0, 1), (10, 11), (11, 12), (12, 13)]
    steps = read(table, time_limit=4)
    assert pairs(steps) == [(0, 1), (1, 1), (10, 11), (11, 12), (12, 13)]
    assert steps.terminated.tolist() == [0, 1, 0, 0, 0]


def test_robomimic_plays_on_after_a_success_with_no_next_obs(tmp_path):
    table = {
        "obs/pos": [0, 1, 2, 3],
        "actions": [0] * 4,
        "rewards": [0, 1, 1, 1],
        "dones": [0, 1, 1, 1],
    }
    steps = read(writers.as_groups("data/demo_")([table], tmp_path))
    assert (steps.next_obs["pos"].tolist(), steps.terminated.tolist()) == (
        [1, 2, 3, 3],
        [0, 1, 1, 1],
    )


@pytest.mark.parametrize("rewards", [{"rewards": [0, 0]}, {"rewards": [0.1, 0.3]}, {}])
def test_robomimics_done_at_the_end_of_a_failed_rollout_is_reported(tmp_path, rewards):
    table = {"obs": [0, 1], "next_obs": [1, 2], "actions": [0, 0], "dones": [0, 1]}
    save = writers.as_groups("data/demo_")
    solved = save([table | {"rewards": [0, 1]}] * 2, tmp_path)
    assert not list(read_with_findings(solved)[1].warnings(4))
    path = save([table | rewards], tmp_path)
    (warning,) = read_with_findings(path)[1].warnings(2)
    assert "pass time_limit=" in warning
    assert read(path, time_limit=2).truncated.tolist() == [0, 1]


def test_maniskill_plays_on_after_a_success(tmp_path):
    table = {"obs": [0, 1, 2, 3], "actions": [0] * 3, "terminated": [0, 1, 1], "truncated": [0] * 3}
    with pytest.raises(ValueError, match="by 'terminated' an episode ends in row 1") as error:
        read(table)
    for steps in (
        read(writers.as_groups("traj_")([table], tmp_path)),
        read([table]),
        read(table, **advice(error.value)[0]),
    ):
        assert (pairs(steps), steps.terminated.tolist()) == ([(0, 1), (1, 2), (2, 3)], [0, 1, 1])


def test_an_unbroken_walk_through_a_maze_loses_only_its_last_row():
    goals, none = [0, 1, 0, 1, 0, 0], [0] * 6
    walk = {"observations": range(6), "actions": none, "rewards": goals}
    for terminals, timeouts in [(none, goals), (goals, none)]:
        steps = read(walk | {"terminals": terminals, "timeouts": timeouts}, final_obs="stored")
        assert pairs(steps) == [(0, 1), (1, 2), (2, 3), (3, 4), (4, 5)]
        assert (steps.reward.tolist(), steps.terminated.tolist()) == (goals[:5], terminals[:5])


def test_a_group_per_episode_of_any_origin(tmp_path):
    episodes = writers.random_episodes(0)
    tables = writers.minari_dataset(episodes).tables
    for prefix in ("", "run ", "traj_", "all/episode"):
        path = writers.as_groups(prefix)(tables, tmp_path)
        assert_same(read(path), writers.all_steps(episodes))
    with h5py.File(path, "a") as file:
        file.copy("all", "held out")
    with pytest.raises(ValueError, match=r"both 'all/' and 'held out/' hold .*path\)\['all'\]"):
        read(path)
    with h5py.File(path, "a") as file:
        assert_same(read(file["all"]), writers.all_steps(episodes))
        del file["all/episode10/actions"]
        with pytest.raises(ValueError, match=r"'episode10' .* there is no column 'actions'"):
            read(file["all"])


@pytest.mark.parametrize("name", ["episode_final", "spare/episode"])
def test_a_group_with_actions_and_no_number_is_named(tmp_path, name):
    episodes = writers.random_episodes(0)
    path = writers.as_groups("episode_")(writers.minari_dataset(episodes).tables, tmp_path)
    with h5py.File(path, "a") as file:
        file.move(f"episode_{5 * len(episodes) - 5}", name)
    with pytest.raises(ValueError, match=f"'{name}' has actions") as error:
        read(path)
    assert_same(read(path, **advice(error.value)[0]), writers.all_steps(episodes[:-1]))
    steps = read(path, columns={name: None, "episode_0": None})
    assert_same(steps, writers.all_steps(episodes[1:-1]))


def test_a_vault_is_cut_where_each_envs_rows_end(tmp_path):
    table = {
        "obs": np.arange(5),
        "action": np.arange(5),
        "reward": np.ones(5),
        "done": np.arange(5) == 1,
    }
    folder = writers.as_vault([table], tmp_path / "a: b")
    assert pairs(read(folder)) == [(0, 1), (1, 1), (2, 3), (3, 4)] * 2
    with pytest.raises(FileNotFoundError, match=r"one of the Vault's versions: \[.*first"):
        read(folder.parent)
    (folder / "manifest.ocdbt").write_bytes(b"")
    with pytest.raises(ValueError, match="the Vault is damaged"):
        read(folder)


def test_extras_follow_the_row_that_is_asked_for():
    table = V_D4RL | {"physics": V_D4RL["observation"]}
    for beside, field in [(None, "next_obs"), ("obs", "obs"), ("next_obs", "next_obs")]:
        steps = read(table, extras={"physics": beside})
        assert_same(steps.extras["physics"], getattr(steps, field))
    flat = {"obs": [0, 1], "action": [0, 0], "n": [0, 1]}
    with pytest.raises(ValueError, match=r"none for a final observation.*extras=\['n'\]"):
        read(flat, extras={"n": "next_obs"}, time_limit=math.inf)
