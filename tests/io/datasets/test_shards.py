"""Files, groups and dicts that hold several episodes, or that begin within one."""

import numpy as np
import pytest

from jaxreplay.io import streams
from tests.io.datasets import writers
from tests.io.datasets.reading import pairs, read
from tests.io.scene import assert_same
from tests.packages import optional

zarr = optional("zarr")


def flat(obs, **columns):
    ones = np.ones(len(obs))
    table = {"observations": obs, "actions": ones, "rewards": ones, "terminals": 0 * ones} | columns
    return {name: np.array(x) for name, x in table.items() if x is not None}


def as_hdf5_folder(tables, folder):
    for number, table in enumerate(tables):
        writers.as_hdf5([table], folder, f"{number}.hdf5")
    return folder


SHARDED = [as_hdf5_folder, writers.as_npz_folder, writers.as_groups("env_")]
APART = [writers.as_list, *SHARDED[1:]]


@pytest.mark.parametrize("save", APART)
def test_no_table_is_taken_for_one_episode(tmp_path, save):
    table = flat([0, 1, 10, 11, 12, 20, 21, 22], terminals=[0, 1, 0, 0, 0, 0, 0, 0])
    with pytest.raises(ValueError, match="No column shows time limits"):
        read(source := save([table] * 2, tmp_path))
    expected = [(0, 1), (1, None), (10, 11), (11, 12), (12, None), (20, 21), (21, 22), (22, None)]
    assert pairs(read(source, time_limit=3)) == expected * 2


OBS = [0, 1, 2, 3, 10, 11, 12, 13, 20, 21, 22, 23]
STEPS = [(x, x + 1 if x % 10 < 3 else None) for x in OBS]


@pytest.mark.parametrize("save", SHARDED)
def test_a_time_limit_is_not_counted_across_shards_that_may_split_an_episode(tmp_path, save):
    tables = [flat(OBS[:6]), flat(OBS[6:])]
    with pytest.raises(ValueError, match="If it continues, join their columns"):
        read(save(tables, tmp_path), time_limit=4)
    assert pairs(read(streams.concatenated(tables), time_limit=4)) == STEPS
    runs = [flat(OBS[:6]), flat(OBS[8:])]
    assert pairs(read(runs, time_limit=4)) == [*STEPS[:5], (11, None), *STEPS[8:]]


@pytest.mark.parametrize(
    "tables",
    [
        [flat(OBS[:3]), flat(OBS[3:6])],
        [flat([0, 1]), flat([2]), flat([3, 10])],
        [flat([0, 1], terminals=None, dones=[0, 0]), flat([2, 3], terminals=None, dones=[0, 1])],
    ],
)
def test_nor_across_shards_that_are_shorter_than_an_episode(tmp_path, tables):
    with pytest.raises(ValueError, match="row 0 could begin an episode"):
        read(as_hdf5_folder(tables, tmp_path), time_limit=4)


@pytest.mark.parametrize("save", SHARDED)
def test_shards_that_end_with_an_episode_are_read(tmp_path, save):
    assert pairs(read(save([flat(OBS[:8]), flat(OBS[8:])], tmp_path), time_limit=4)) == STEPS


@pytest.mark.parametrize("rows", [1, 2, 5])
def test_v_d4rls_shards_are_joined_in_a_folder_and_in_a_list(tmp_path, rows):
    data = writers.v_d4rl(writers.random_episodes(0))
    parts = writers.split(data.tables, rows)
    folder = as_hdf5_folder(parts, tmp_path)
    for source in (parts, folder, [folder / f"{x}.hdf5" for x in range(len(parts))]):
        assert_same(read(source), data.steps)
    del parts[1]["reward"]
    with pytest.raises(ValueError, match="reward"):
        read(parts)


def test_a_folder_with_several_kinds_of_file_is_refused_until_they_are_listed(tmp_path):
    tables = [flat([x, x + 1], terminals=[0, 1], timeouts=[0, 0]) for x in (0, 10)]
    paths = [writers.as_npz(tables[:1], tmp_path), writers.as_hdf5(tables[1:], tmp_path)]
    with pytest.raises(ValueError, match=r"several kinds.* as a list"):
        read(tmp_path)
    with pytest.raises(TypeError, match="Paths must come in a list"):
        read(iter(paths))
    assert read(paths).obs.tolist() == [0, 1, 10, 11]


@pytest.mark.parametrize("save", [writers.as_hdf5, writers.as_parquet])
def test_a_folders_own_metadata_does_not_make_it_minaris(tmp_path, save):
    save([flat([0, 1], terminals=[0, 1], timeouts=[0, 0])], tmp_path)
    (tmp_path / "metadata.json").write_text('{"env": "Hopper"}')
    assert read(tmp_path).obs.tolist() == [0, 1]


@pytest.mark.parametrize(
    "write", [writers.minari_dataset, writers.og_marl, writers.diffusion_policy]
)
def test_a_dataset_in_a_list_is_read_as_it_is_alone(tmp_path, write):
    data = write(writers.random_episodes(0))
    source = data.save(data.tables, tmp_path)
    twice = streams.concatenated([data.steps] * 2)
    assert_same(read([source, getattr(source, "id", source)]), twice)


def test_a_folder_of_zarr_stores(tmp_path):
    data = writers.diffusion_policy(writers.random_episodes(0))
    writers.as_zarr(data.tables[:2], tmp_path, "2.zarr")
    root = zarr.open_group(writers.as_zarr(data.tables[2:], tmp_path, "10.zarr"))
    root["meta/episode_ends"] = np.uint64(root["meta/episode_ends"][:])
    assert_same(read(tmp_path), data.steps)


def chunk(image, is_first, reward=(0, 0)):
    ends = np.array(reward) > 0
    flags = {"is_first": is_first, "is_last": ends, "is_terminal": ends}
    return {"image": image, "action": image, "reward": reward, "stepid": image} | flags


def test_dreamerv3s_chunks_follow_their_own_successors(tmp_path):
    """Two envs take turns. The first one's terminal row opens its second chunk."""
    for name, table in [
        ((1, 7, 3, 2), chunk([0, 1], [1, 0])),
        ((2, 5, 9, 2), chunk([50, 51], [1, 0])),
        ((3, 9, 4, 2), chunk([52, 53], [0, 0])),
        ((4, 3, 0, 2), chunk([2, 10], [0, 1], [5, 0])),
        ((5, 8, 0, 2), chunk([70, 71], [0, 0])),  # The chunk before it is gone.
    ]:
        np.savez(tmp_path / writers.chunk_name(*name), **table)
    steps = read(tmp_path, columns={"obs": "image"})
    assert pairs(steps) == [(0, 1), (1, 2), (50, 51), (51, 52), (52, 53), (70, 71)]
    assert steps.reward.tolist() == [0, 5, 0, 0, 0, 0]
    assert (steps.terminated.argmax(), np.flatnonzero(steps.truncated).tolist()) == (1, [4, 5])


def test_dreamerv3s_unfinished_chunks_give_each_written_step_once(tmp_path):
    data = writers.dreamer_v3(writers.random_episodes(0))
    first, second = writers.split(data.tables, sum(len(x["action"]) for x in data.tables) - 3)
    for number, successor, rows in [
        (1, 0, streams.slice_leaves(first, 0, 4)),
        (1, 2, first),
        (2, 0, second),
    ]:
        padded = {k: np.concatenate([x, np.ones_like(x[:3])]) for k, x in rows.items()}
        np.savez(tmp_path / writers.chunk_name(0, number, successor, len(rows["action"])), **padded)
    assert_same(read(tmp_path), data.steps)
