"""Checkpoints across meshes, across processes, and from processes that are killed."""

from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

import jaxreplay as rp
from jaxreplay.backend.versions import set_mesh
from tests import helpers
from tests.io import killed, two_processes
from tests.io.scene import assert_same, contents, make, played
from tests.processes import run_pair, run_together


@pytest.mark.thorough
def test_saved_on_4_devices_it_loads_on_2_and_on_1(tmp_path):
    buffer = make(4)
    four = buffer.shard(jax.make_mesh((4,), ("envs",)), "envs")
    state = played(four, (31, 0, 7, 19))
    expected = contents(four, state)
    with set_mesh(four.placement.mesh):
        rp.save(tmp_path, four, state)
        loaded, on_one = rp.load(tmp_path)
    assert loaded == buffer
    assert_same(contents(buffer, on_one), expected)

    # Two shards, each with a copy along the other axis.
    two = buffer.shard(Mesh(np.reshape(jax.devices(), (2, 2)), ("model", "envs")), "envs")
    _, on_two = rp.load(tmp_path, two)
    assert_same(contents(two, on_two), expected)
    rp.save(tmp_path, two, on_two, background=True).result()
    assert sorted(x.name for x in tmp_path.glob("data-*/*")) == ["part-0-0", "part-2-0"]
    assert_same(contents(*rp.load(tmp_path)), expected)


@pytest.mark.thorough
def test_a_sharded_buffer_gives_the_same_samples_and_a_part_can_span_shards(tmp_path):
    buffer = rp.Buffer(8, 2, sampler=rp.Prioritized())
    two = buffer.shard(Mesh(jax.devices()[2:], ("envs",)), "envs")
    records = np.arange(12, dtype=np.int32).reshape(6, 2)
    state = helpers.filled(two, records, priority=records)
    rp.save(tmp_path, two, state)
    rp.save(tmp_path, *rp.load(tmp_path))
    _, restored = rp.load(tmp_path, two)
    for _ in range(2):
        assert_same(*(two.sample(x, helpers.KEY, 32) for x in (restored, state)))
        state, restored = (two.extend(x, records[:1]) for x in (state, restored))


@pytest.mark.slow
def test_two_processes_each_write_and_read_their_own_shards(tmp_path):
    folder = tmp_path / "checkpoint"
    run_pair(two_processes.__name__, folder)
    assert sorted(x.name for x in folder.glob("data-*/*")) == ["part-0-0", "part-2-0"]
    held = list(rp.export_episodes(*rp.load(folder)))
    np.testing.assert_array_equal(held, two_processes.RECORDS[2:].T)


@pytest.mark.slow
def test_20_kills_each_leave_the_old_or_the_new_checkpoint_whole(tmp_path):
    both = np.random.default_rng(0).integers(0, 99, (2, 64, 3), np.int32)
    for i, records in enumerate(both):
        state = helpers.filled(killed.BUFFER, records[:, None])
        np.savez(tmp_path / f"{i}.npz", *jax.tree.leaves(state))
    run_together([killed.__file__, tmp_path, 20])

    def held(folder: Path):
        return next(rp.export_episodes(*rp.load(folder))).tolist()

    left = list(tmp_path.glob("left-*"))
    assert len(left) == 20
    assert all(held(folder) in both.tolist() for folder in left)
    # Kills did land inside saves, and what they left did not pile up.
    assert max(len(list(folder.glob("data-*/"))) for folder in left) == 2
    assert held(tmp_path / "at-exit") == both[1].tolist()
