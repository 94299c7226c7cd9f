"""Datasets and checkpoints go into a folder, and out of it, without the data in memory."""

import dataclasses
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxreplay as rp
from tests.replay import folder_script as script
from tests.replay.folder_script import BUFFERS, assert_same

pytestmark = [pytest.mark.usefixtures("quick_compiles"), pytest.mark.thorough]


def episodes(number, shape=(20, 20)):
    for k in range(number):
        obs = script.numbers(k, (k + 4, *shape), 256).astype(np.uint8)
        steps = np.arange(k + 3)
        yield {"obs": obs, "action": steps, "reward": 0.5 * steps, "terminated": steps == k + 2}


@pytest.mark.parametrize("num_envs", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_load_dataset_fills_a_folder_in_chunks_and_flushes_it(num_envs, tmp_path, shrink):
    shrink(chunk_bytes=5000)
    buffer, state = rp.load_dataset(episodes(6), rp.Buffer(60, num_envs))
    replay = rp.Replay(buffer, folder=tmp_path / "open")
    assert rp.load_dataset(episodes(6), replay) is replay
    shutil.copytree(tmp_path / "open", tmp_path / "killed")
    with replay, rp.Replay(buffer, folder=tmp_path / "killed") as reopened:
        assert_same(reopened.read_all(), buffer.read_all(state))
        with pytest.raises(ValueError, match="holds 33 steps already"):
            rp.load_dataset(episodes(6), reopened)


def test_a_load_that_fails_leaves_no_part_of_the_dataset(tmp_path, monkeypatch, shrink):
    shrink(chunk_bytes=5000)
    with rp.Replay(rp.Buffer(60), folder=tmp_path) as replay:
        extend = replay.extend

        def until_the_disk_is_full(records, **options):
            if len(replay) > 10:
                raise OSError("No space")
            extend(records, **options)

        monkeypatch.setattr(replay, "extend", until_the_disk_is_full)
        with pytest.raises(OSError, match="No space"):
            rp.load_dataset(episodes(6), replay)
    with rp.Replay(rp.Buffer(60), folder=tmp_path) as replay:
        assert len(replay) == 0


@pytest.mark.slow
def test_a_lerobot_dataset_reads_back_from_a_folder(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "io/datasets/lerobot/0.7.1.zip", tmp_path)
    options = {"final_obs": "stored"}
    buffer, state = rp.load_dataset(tmp_path / "walks", **options)
    with rp.Replay(buffer, folder=tmp_path / "replay") as replay:
        rp.load_dataset(tmp_path / "walks", replay, **options)
        assert_same(replay.read_all(), buffer.read_all(state))
    assert any((tmp_path / "replay").glob("frames-*.bin"))


def test_a_checkpoint_goes_from_one_folder_to_another_with_its_keys(tmp_path):
    buffer, saved = BUFFERS["stacked"], tmp_path / "checkpoint"
    with rp.Replay(buffer, seed=0, folder=tmp_path / "old") as replay:
        for number in range(10):
            replay.extend(script.records("stacked", number))
        replay.update_priorities(replay.sample(6).index, np.arange(6.0))
        replay.save(saved)
        expected = [replay.sample(6) for _ in range(2)]
    with rp.Replay.load(saved, folder=tmp_path / "new") as replay:
        assert_same(replay.sample(6), expected[0])
    with pytest.raises(FileExistsError, match="holds a replay already"):
        rp.Replay.load(saved, folder=tmp_path / "new")
    with rp.Replay(buffer, folder=tmp_path / "new") as replay:
        assert_same(replay.sample(6), expected[1])


@pytest.mark.slow
def test_a_checkpoint_of_a_terabyte_buffer_never_copies_it(tmp_path):
    buffer, x = rp.Buffer(10**6), np.arange(3 * 250_000, dtype=np.float32).reshape(3, 1, -1)
    with rp.Replay(buffer, folder=tmp_path / "old") as replay:
        replay.extend(x)
        replay.save(tmp_path / "checkpoint", background=True).result()
    larger = dataclasses.replace(buffer, capacity=2 * 10**6, sampler=rp.Prioritized())
    with rp.Replay.load(tmp_path / "checkpoint", larger, folder=tmp_path / "new") as replay:
        np.testing.assert_array_equal(replay.read(rp.Index(0, np.arange(3))).data, x[:, 0])
        replay.check()
        assert replay.describe().drawable == 3 and str(tmp_path / "new") in str(replay.describe())
