"""A replay's state stays where and as it is, whatever its callers' devices and settings."""

from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxreplay as rp
from jaxreplay.backend.versions import enable_x64, set_mesh
from tests.processes import join_pair, run_pair

pytestmark = pytest.mark.usefixtures("quick_compiles")

BUFFER = rp.Buffer(8, sampler=rp.Prioritized())
ROW = np.ones((1, 300), np.float32)


def devices_of(replay):
    return replay.run(lambda state: (state, state.store.cursors.devices()))


@pytest.mark.thorough
def test_arguments_on_other_devices_do_not_move_the_state():
    replay, other = rp.Replay(BUFFER), jax.devices()[3]
    replay.add(ROW)
    home, mesh = devices_of(replay), Mesh(np.array(jax.devices()), ("x",))
    replay.add(jax.device_put(2 * ROW, other))
    index = jax.device_put(replay.sample(8, beta=jax.device_put(0.5, other)).index, other)
    errors = jax.device_put(np.full(8, 3.0), NamedSharding(mesh, PartitionSpec("x")))
    replay.update_priorities(index, errors)
    batch = replay.read(index)
    assert devices_of(replay) == batch.data.devices() == home
    assert not batch.data.committed  # So a learner on several devices still takes it.
    np.testing.assert_allclose(replay.priorities(index), 3, 1e-4)
    assert replay.offset(index, jax.device_put(replay.newest(), *home)).max() == 1


@pytest.mark.thorough
def test_another_default_device_or_a_mesh_does_not_move_the_state():
    with jax.default_device(home := jax.devices()[2]):
        replay = rp.Replay(BUFFER)
        replay.add(ROW)
    for context in jax.default_device(jax.devices()[3]), set_mesh(jax.make_mesh((4,), ("x",))):
        with context:
            replay.add(ROW)
            batches = replay.sample(4), next(replay.batches(4))
        assert {x.data.device for x in batches} == devices_of(replay) == {home}


@pytest.mark.parametrize("in_folder", [True, False])
def test_its_results_go_back_into_a_replay_on_the_host(in_folder, tmp_path):
    cpu, learner = jax.devices()[:2]
    read = jax.jit(lambda state, index: (state, BUFFER.read(state, index).data))
    buffer = BUFFER if in_folder else BUFFER.on(cpu, batches_to=learner)
    with (
        jax.default_device(learner),
        rp.Replay(buffer, folder=tmp_path if in_folder else None) as replay,
    ):
        replay.add(ROW)
        index = replay.sample(2).index
        assert index.env.device == learner
        assert (np.array(replay.run(read, index)) == 1).all()
        assert replay.offset(index, replay.newest()).tolist() == [0, 0]


@pytest.mark.thorough
@pytest.mark.parametrize("in_folder", [True, False])
def test_other_threads_keep_64_bits(in_folder, tmp_path):
    record = np.array([2**40 + 1]), np.array([0.1])
    with enable_x64(True), rp.Replay(BUFFER, folder=tmp_path if in_folder else None) as replay:
        replay.add(record)
        with ThreadPoolExecutor(1) as thread:
            thread.submit(replay.add, record).result()
        for batch in replay.sample(8), next(replay.batches(8)):
            assert [x.tolist() for x in batch.data] == [[2**40 + 1] * 8, [0.1] * 8]


@pytest.mark.slow
def test_processes_draw_the_same_batch_without_a_seed():
    first, second = (x.split("drew")[1] for x in run_pair("tests.replay.test_devices"))
    assert first == second


if __name__ == "__main__":
    join_pair()
    # Each process has a whole copy of the buffer.
    mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("copies", "envs"))
    replay = rp.Replay(rp.Buffer(200, 2).shard(mesh, "envs"))
    replay.extend(np.arange(200, dtype=np.int32).reshape(100, 2))
    print("drew", [x.data.tolist() for x in replay.sample(16).data.addressable_shards])
