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
from tests.io.datasets.reading import advice, pairs, read, read_with_report
from tests.io.scene import assert_same

pytestmark = pytest.mark.filterwarnings("error:load_dataset")


def written(writer, seed=0):
    return writer(writers.random_episodes(seed))


def saved(data, folder, tables=None):
    folder.mkdir(exist_ok=True)
    return data.save(data.tables if tables is None else tables, folder)


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("writer", writers.WRITERS)
def test_random_episodes_are_read_back(tmp_path, shrink, writer, seed):
    shrink(chunk_steps=[2**14, 1, 4][seed % 3])
    data = written(writer, seed)
    named = {"format": data.format} if seed % 2 else {}
    steps, report = read_with_report(saved(data, tmp_path), **data.arguments | named)
    assert_same(steps, data.steps)
    assert report.formats == {data.format}


WORDS = """
    ball_over_net gripper_pad enemy_dead eop episode_id not_done obs2 mask step t goal padding
    is_episode_end lengths success time_outs
"""
USUAL = "obs state act reward rews next_obs obs_next done dones timeout truncation termination"


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("writer", [x for x in writers.WRITERS if x is not writers.minari_dataset])
def test_further_columns_of_any_name_change_nothing(tmp_path, writer, seed):
    """Where every column is an observation or must be accounted for, `ignore=` names them."""
    data, rng = written(writer, seed), np.random.default_rng(seed)
    names = [*rng.choice(WORDS.split(), 6), *("".join(rng.choice([*"abc_ é"], 5)) for _ in "abc")]
    arguments = data.arguments
    if seed:
        names, arguments = names + USUAL.split(), arguments | {"format": data.format}
    names = sorted({str(x) for x in names} - {x.split("/")[0] for x in data.tables[0]})
    if data.format in ("columns", "dreamer", "dreamerv3", "diffusion-policy"):
        arguments = arguments | {"ignore": names}
    elif "rewards" not in data.tables[0]:  # With format=, a usual name may stand in for the reward.
        names = [x for x in names if "reward" in data.tables[0] or x not in ("reward", "rews")]
    tables = [
        table | {x: rng.random(len(table.get("action", table.get("actions")))) < 0.5 for x in names}
        for table in data.tables
    ]
    assert_same(read(saved(data, tmp_path, tables), **arguments), data.steps)


def test_each_format_has_a_writer_and_a_row_in_the_manual():
    assert {written(x).format for x in writers.WRITERS} == set(formats.NAMES) - {"lerobot"}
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


@pytest.mark.parametrize("rename", [None, "x"])
@pytest.mark.parametrize(
    ("writer", "marker"), [(x, name) for x in writers.WRITERS for name in written(x).markers]
)
def test_a_lost_marker_gives_the_right_steps_or_a_refusal(tmp_path, writer, marker, rename):
    for seed in range(1 if writer is writers.og_marl else 3):
        data = written(writer, seed)
        tables = [
            {rename if k == marker else k: x for k, x in table.items() if rename or k != marker}
            for table in data.tables
        ]
        try:
            steps = read(saved(data, tmp_path / str(seed), tables), **data.arguments)
        except ValueError as error:
            assert re.match(r"(?s)load_dataset: in .*\w+=", str(error))
        else:
            assert_same(only_the_image(steps), data.steps)


def test_the_format_is_logged_and_named_in_errors(caplog):
    data = written(writers.rlds)
    with caplog.at_level(logging.INFO, "jaxreplay"):
        buffer, state = rp.load_dataset(table := data.save(data.tables, None), format="rlds")
    assert caplog.messages == [f"load_dataset: read {len(data.steps.obs)} steps as rlds."]
    assert_same(streams.concatenated(list(rp.export_episodes(buffer, state))), data.steps)
    with pytest.raises(ValueError, match=r"(?s)\(read as v-d4rl\), .* is the step_type"):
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


def test_a_shard_that_begins_within_an_episode_starts_at_its_first_observation():
    steps = read({name: x[1:] for name, x in V_D4RL.items()})
    assert pairs(steps) == [(1, 2), (10, 11), (11, 12)]


RLDS = {
    "observation": [5, 6, 7, 8],
    "action": [5, 6, 7, 0],
    "reward": [0, 0, 1, 0],
    "discount": [1, 1, 0, 0],
    "is_first": [1, 0, 0, 0],
    "is_last": [0, 0, 0, 1],
    "is_terminal": [0, 0, 0, 1],
}


@pytest.mark.parametrize("arguments", [{"format": "rlds"}, {"first_row": "step"}])
@pytest.mark.parametrize("source", [RLDS, [RLDS], [{"steps": RLDS}]])
def test_a_sparse_reward_in_rlds_is_not_shifted(source, arguments):
    steps = read(source, **arguments)
    assert (steps.action.tolist(), steps.reward.tolist()) == ([5, 6, 7], [0, 0, 1])
    assert (pairs(steps), steps.terminated.tolist()) == ([(5, 6), (6, 7), (7, 8)], [0, 0, 1])


def test_rlds_that_is_cut_within_an_episode_loses_no_action_unasked():
    cut = {name: x[:2] for name, x in RLDS.items()}
    with pytest.raises(ValueError, match="stops in row 1, but 'is_last' does not mark") as error:
        read(cut, format="rlds")
    assert pairs(read(cut, format="rlds", **advice(error.value)[0])) == [(5, 6)]
    assert read(cut, format="rlds", final_obs="missing").action.tolist() == [5, 6]


def test_rlds_whose_last_rows_have_rewards_is_asked_about():
    episode = {"steps": RLDS | {"action": [5, 6, 7, 8], "reward": [0, 0, 0, 1]}}
    with pytest.raises(ValueError, match="last row has a 'reward'") as error:
        read(episode, ignore=["discount"])
    as_steps, as_finals = (read(episode, ignore=["discount"], **x) for x in advice(error.value))
    assert as_steps.reward.tolist() == as_steps.terminated.tolist() == [0, 0, 0, 1]
    assert pairs(as_finals) == [(5, 6), (6, 7), (7, 8)]


@pytest.mark.parametrize("name", ["observation", "obs"])
@pytest.mark.parametrize("writer", [writers.rlds, writers.dreamer_v2, writers.dreamer_v3])
def test_the_flags_that_three_formats_share_are_asked_about(writer, name):
    data = written(writer)
    tables = [
        {name if k in ("image", "observation") else k: x for k, x in table.items()}
        for table in data.tables
    ]
    tables = [{k: x for k, x in table.items() if k != "stepid"} for table in tables]
    with pytest.raises(ValueError, match="the columns fit 3 formats") as error:
        read(tables)
    assert {"format": data.format} in advice(error.value)
    steps = read(tables, format=data.format, columns={"obs": name})
    assert_same(steps.replace(env_discount=None), writers.all_steps(writers.random_episodes(0)))


@pytest.mark.parametrize("fill", [np.nan, 7, 2**40, None])
@pytest.mark.parametrize("writer", [writers.v_d4rl, writers.dreamer_v1, writers.dreamer_v2])
def test_a_row_that_holds_only_a_reset_may_hold_anything_else(writer, fill):
    data = written(writer)
    unused = {"reward", "discount", "is_terminal"}
    tables = [
        {k: [fill, *x[1:].tolist()] if k in unused else x for k, x in table.items()}
        | {"action": [2**40, *range(len(table["action"]) - 1)]}
        for table in data.tables
    ]
    if writer is writers.v_d4rl:
        tables = {k: [row for table in tables for row in table[k]] for k in tables[0]}
    steps = read(tables)
    assert steps.action.max() == writers.LIMIT - 1
    assert_same(steps.replace(action=data.steps.action), data.steps)


def test_dreamers_observation_is_every_column_with_no_role():
    data = written(writers.dreamer_v2)
    tables = [table | {"state": table["image"]} for table in data.tables]
    image = data.steps.obs["image"]
    assert_same(read(tables).obs, {"image": image, "state": image})
    assert_same(read(tables, ignore=["image"]).obs, {"state": image})
    assert_same(read(tables, columns={"obs": "state"}).obs, image)


@pytest.mark.parametrize("format", [None, "d4rl", "d4rl-maze2d", "d4rl-antmaze"])
def test_the_mazes_keep_every_row_and_flag_whichever_is_named(format):
    rows = np.arange(6)
    walk = {"observations": rows, "actions": rows, "rewards": rows, "infos/goal": rows}
    steps = read(walk | {"terminals": rows == 1, "timeouts": rows == 3}, format=format)
    assert pairs(steps) == [(0, 1), (1, None), (2, 3), (3, None), (4, 5), (5, None)]
    assert steps.terminated.tolist() == [0, 1, 0, 0, 0, 0]


def test_ogbenchs_own_files_need_no_rewards():
    obs = [0, 1, 2, 10, 11, 12]
    table = {"observations": obs, "actions": obs, "terminals": [0, 0, 1, 0, 0, 1]}
    with pytest.raises(ValueError, match="fit 2 formats") as error:
        read(table)
    for steps in (read(table, **advice(error.value)[0]), read(table | {"qpos": obs})):
        assert pairs(steps) == [(0, 1), (1, 2), (10, 11), (11, 12)]
        assert (steps.reward.tolist(), steps.truncated.tolist()) == ([0] * 4, [0, 1, 0, 1])
    regular = table | {"next_observations": [1, 2, 3, 11, 12, 13]}
    with pytest.raises(ValueError, match="fit 2 formats") as error:
        read(regular)
    as_ogbench, as_named = (read(regular, **x) for x in advice(error.value))
    assert as_ogbench.truncated.tolist() == as_named.terminated.tolist() == table["terminals"]


def test_terminals_that_ogbenchs_valids_do_not_confirm_are_named():
    table = {"observations": [0, 1, 10, 11], "actions": [0] * 4, "rewards": [0] * 4}
    table |= {"terminals": [0, 1, 0, 1], "valids": [1] * 4}
    with pytest.raises(ValueError, match="'terminals' is set in row 1, but 'valids'") as error:
        read(table)
    steps = read(table, **advice(error.value)[0], **advice(error.value)[1], time_limit=math.inf)
    assert steps.terminated.tolist() == table["terminals"]


def test_stable_baselines_experts_need_their_time_limit():
    obs = [0, 1, 10, 11, 12, 13]
    table = {"obs": obs, "actions": obs, "rewards": obs, "episode_starts": [1, 0, 1, 0, 0, 0]}
    with pytest.raises(ValueError, match="does not tell time limits from terminations") as error:
        read(table)
    assert read(table, **advice(error.value)[0]).truncated.tolist() == [0, 1, 0, 0, 0, 1]
    steps = read(table, time_limit=4)
    assert pairs(steps) == [(0, 1), (1, None), (10, 11), (11, 12), (12, 13), (13, None)]
    assert steps.terminated.tolist() == [0, 1, 0, 0, 0, 0]


def test_maniskill_plays_on_after_a_success(tmp_path):
    table = {"obs": [0, 1, 2, 3], "actions": [0] * 3, "terminated": [0, 1, 1], "truncated": [0] * 3}
    with pytest.raises(ValueError, match="to 'terminated', an episode ends in row 1") as error:
        read(table)
    for steps in (
        read(writers.as_groups("traj_")([table], tmp_path)),
        read([table | {"env_states": {"cube": [0] * 4}}]),
        read(table, **advice(error.value)[0]),
    ):
        assert (pairs(steps), steps.terminated.tolist()) == ([(0, 1), (1, 2), (2, 3)], [0, 1, 1])


def test_chosen_parts_of_an_observation_are_taken_from_the_next_one_too(tmp_path):
    data = written(writers.robomimic)
    tables = [x | {"obs/eye": x["states"], "next_obs/eye": x["states"]} for x in data.tables]
    path, pos = saved(data, tmp_path, tables), data.steps.next_obs["pos"]
    assert_same(read(path, columns={"obs": ["obs/pos"]}).next_obs, {"obs/pos": pos})
    assert_same(read(path, columns={"obs": "obs/pos"}).next_obs, pos)
    assert_same(read(path, ignore=["obs/eye", "next_obs/eye"]), data.steps)
    assert read(path, columns={"obs": "states"}).next_obs is None


@pytest.mark.parametrize(("name", "version"), [("x.zarr.zip", 2), ("x.zarr", 3), ("x.zip", 3)])
def test_zarr_stores_of_any_kind(tmp_path, name, version):
    data = written(writers.diffusion_policy)
    assert_same(read(writers.as_zarr(data.tables, tmp_path, name, version)), data.steps)


def test_a_zarr_array_that_cannot_be_read_is_named(tmp_path):
    data = written(writers.diffusion_policy)
    path = saved(data, tmp_path, [x | {"img": x["state"]} for x in data.tables])
    about = path / "data/img/.zarray"
    about.write_text(about.read_text().replace("blosc", "imagecodecs_jpegxl"))
    with pytest.raises(ValueError, match="'img' cannot be read") as error:
        read(path)
    assert_same(read(path, **advice(error.value)[0]), data.steps)
    (path / "data/state/1.0").write_bytes(b"cut")
    with pytest.raises(ValueError, match="'data/state' is damaged"):
        read(path, ignore=["img"])


def test_an_agent_that_is_done_early_stops_its_own_bootstrap(tmp_path):
    rows = np.arange(6)
    done = np.array([[0, 0], [1, 0], [1, 1], [0, 1], [0, 1], [0, 1]], bool)
    table = {"observation": rows, "action": rows, "reward": np.ones((6, 2)), "done": done}
    folder = writers.as_vault([table | {"legal_action_mask": done}], tmp_path / "mava")
    with pytest.raises(ValueError, match=r"(?s)\['legal_action_mask'\] have no role.*time_limit="):
        read(folder)
    buffer, state = rp.load_dataset(folder, extras=["legal_action_mask"], time_limit=9)
    first, second, *_ = rp.export_episodes(buffer, state)
    assert (pairs(first), first.terminated.tolist()) == ([(0, 1), (1, 2), (2, None)], [0, 0, 1])
    assert first.env_discount.tolist() == [[1, 1], [0, 1], [0, 0]]
    assert first.active.tolist() == [[1, 1], [1, 1], [0, 1]]
    assert (pairs(second), second.truncated.tolist()) == ([(3, 4), (4, 5), (5, None)], [0, 0, 1])
    assert second.active.tolist() == [[1, 1], [1, 0], [1, 0]]

    table |= {"reward": np.ones(6), "next_obs": rows + 0.5, "observation": 1.0 * rows}
    steps = read(writers.as_vault([table], tmp_path / "team"), time_limit=9)
    assert (steps.reward.shape, steps.env_discount[5].tolist()) == ((12, 2), [1, 0])
    table["done"] = np.eye(6, 2, dtype=bool)
    with pytest.raises(ValueError, match="agent 0 has a flag in row 0 and none in the next"):
        read(writers.as_vault([table], tmp_path / "respawns"), time_limit=9)


def test_ogbenchs_masks_are_discounts_and_its_trajectories_go_on():
    obs = np.float32([0, 1, 2, 10, 11, 12])
    table = {"observations": obs, "next_observations": obs + 1, "actions": obs, "rewards": obs}
    table |= {"terminals": [0, 0, 1, 0, 0, 1], "masks": [1, 0, 1, 1, 1, 1]}
    buffer, state = rp.load_dataset(table, view=rp.NStep(1, gamma=1.0))
    assert buffer.read(state, rp.Index(0, np.arange(6))).data.discount.tolist() == table["masks"]
    later = buffer.future(state, jax.random.key(0), rp.Index(np.zeros(99, int), np.zeros(99, int)))
    assert later.position.max() == 2
    assert not read(table, columns={"discount": None}).terminated.any()
    assert not read(table, ignore=["masks"]).terminated.any()


def test_maniskill_without_observations_can_use_the_envs_states(tmp_path):
    data = written(writers.maniskill)
    path = saved(data, tmp_path)
    with h5py.File(path, "a") as file:
        for group in (x for name, x in file.items() if name != "mask"):
            del group["obs"]
            group.create_group("obs")
    with pytest.raises(ValueError, match=r"is the obs.*'env_states'.*columns=\{'obs'"):
        read(path)
    steps = read(path, columns={"obs": "env_states"})
    assert_same(steps.next_obs, {"actors": {"cube": data.steps.next_obs / 2}})


def test_robomimic_plays_on_after_a_success_with_no_next_obs(tmp_path):
    table = {
        "obs/pos": [0, 1, 2, 3],
        "actions": [0] * 4,
        "rewards": [0, 1, 1, 1],
        "dones": [0, 1, 1, 1],
    }
    steps = read(writers.as_groups("data/demo_")([table], tmp_path))
    assert (steps.obs["pos"].tolist(), steps.next_obs) == ([0, 1, 2, 3], None)
    assert steps.terminated.tolist() == [0, 1, 1, 1]


def test_rllibs_episodes_may_come_in_fragments(tmp_path):
    obs = np.array([0, 1, 10, 11, 2, 12])
    table = {"obs": obs, "new_obs": obs + 1, "actions": obs, "rewards": obs, "eps_id": obs // 10}
    table |= {"terminateds": obs == 2, "truncateds": obs == 12}
    steps = read(writers.as_parquet([table], tmp_path))
    assert pairs(steps) == [(x, x + 1) for x in obs]
    assert (steps.truncated.tolist(), steps.terminated.argmax()) == ([0, 1, 0, 1, 0, 1], 4)
    with pytest.raises(ValueError, match=r"'obs' holds text.* output_compress_columns=\[\]"):
        read(writers.as_parquet([table | {"obs": obs.astype(str)}], tmp_path))


def test_a_group_per_episode_of_any_origin(tmp_path):
    episodes = writers.random_episodes(0)
    tables = writers.minari_dataset(episodes).tables
    for prefix in ("", "run ", "traj_", "all/episode"):
        path = writers.as_groups(prefix)(tables, tmp_path)
        assert_same(read(path), writers.all_steps(episodes))
    with h5py.File(path, "a") as file:
        file.copy("all", "held out")
    with pytest.raises(ValueError, match=r"'held out/episode0' has actions") as error:
        read(path)
    assert_same(read(path, **advice(error.value)[0]), writers.all_steps(episodes))
    with h5py.File(path, "a") as file:
        assert_same(read(file["all"]), writers.all_steps(episodes))
        del file["all/episode10/actions"]
        with pytest.raises(ValueError, match=r"(?s)'episode10' .* is the action"):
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
    steps = read(path, ignore=[name, "episode_0"])
    assert_same(steps, writers.all_steps(episodes[1:-1]))


def test_a_vault_is_cut_where_each_envs_rows_end(tmp_path):
    table = {
        "obs": np.arange(5),
        "action": np.arange(5),
        "reward": np.ones(5),
        "done": np.arange(5) == 1,
    }
    folder = writers.as_vault([table], tmp_path / "a: b")
    one_env = [(0, 1), (1, None), (2, 3), (3, 4), (4, None)]
    assert pairs(read(folder, time_limit=math.inf)) == one_env * 2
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
    flat = {"obs": [0, 1], "action": [0, 0], "n": [0, 1], "terminated": [0, 0]}
    with pytest.raises(ValueError, match=r"none for a final observation.*extras=\['n'\]"):
        read(flat, extras={"n": "next_obs"}, time_limit=math.inf)
