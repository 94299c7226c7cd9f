"""Files, groups and dicts that hold several episodes, or that begin within one."""

import numpy as np
import pytest

from jaxreplay.io import streams
from tests.io.datasets import writers
from tests.io.datasets.reading import pairs, read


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
def test_a_table_with_a_termination_inside_is_not_taken_for_one_episode(tmp_path, save):
    table = flat([0, 1, 10, 11, 12, 20, 21, 22], terminals=[0, 1, 0, 0, 0, 0, 0, 0])
    with pytest.raises(ValueError, match="Pass time_limit="):
        read(source := save([table] * 2, tmp_path))
    expected = [(0, 1), (1, 1), (10, 11), (11, 12), (20, 21), (21, 22)]
    assert pairs(read(source, time_limit=3)) == expected * 2


@pytest.mark.parametrize("save", APART)
@pytest.mark.parametrize(
    ("name", "values"), [("episode_ends", [3, 6]), ("episode_starts", [3]), ("lengths", [3, 3])]
)
def test_nor_is_one_that_lists_its_episodes(tmp_path, save, name, values):
    with pytest.raises(ValueError, match=f"'{name}' could list where the episodes lie"):
        read(save([flat([0, 1, 2, 10, 11, 12], **{name: values})], tmp_path))


def test_an_episode_may_have_facts_about_itself():
    facts = {"episode_id": [2], "length": [4], "start_pos": [1, 3], "indices": [0, 4]}
    assert pairs(read([flat([0, 1, 2, 3], **facts)])) == [(0, 1), (1, 2), (2, 3)]


def test_nor_is_one_with_drqs_reset_rows_at_even_intervals():
    def table(action):
        return flat(range(6), terminals=None, actions=action, rewards=[0] * 6, discount=[1] * 6)

    with pytest.raises(ValueError, match="row 3 has no action or reward"):
        read([table([0, 0.5, 0.5] * 2)])
    assert len(read([table([0, 0.5, 0.5, 0.5, 0, 0.5])]).obs) == 5


def test_nor_is_one_with_maniskills_names_whose_time_limit_does_not_stay_set():
    table = {"obs": range(5), "actions": [0] * 4, "terminated": [0] * 4}
    with pytest.raises(ValueError, match="by 'truncated' an episode ends in row 1"):
        read([table | {"truncated": [0, 1, 0, 1]}])
    assert len(read([table | {"truncated": [0, 1, 1, 1]}]).obs) == 4


OBS = [0, 1, 2, 3, 10, 11, 12, 13, 20, 21, 22, 23]
STEPS = [(x, x + 1) for x in OBS if x % 10 < 3]


@pytest.mark.parametrize("save", SHARDED)
def test_a_time_limit_is_not_counted_across_shards_that_may_split_an_episode(tmp_path, save):
    tables = [flat(OBS[:6]), flat(OBS[6:])]
    with pytest.raises(ValueError, match="If it goes on, join their columns"):
        read(save(tables, tmp_path), time_limit=4)
    assert pairs(read(streams.concatenated(tables), time_limit=4)) == STEPS
    runs = [flat(OBS[:6]), flat(OBS[8:])]
    assert pairs(read(runs, time_limit=4)) == STEPS[:4] + STEPS[6:]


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


@pytest.mark.parametrize("save", APART)
def test_so_are_single_episodes_that_stop_before_the_time_limit(tmp_path, save):
    source = save([flat(OBS[:3]), flat(OBS[4:8])], tmp_path)
    assert pairs(read(source, time_limit=4)) == STEPS[:2] + STEPS[3:6]
