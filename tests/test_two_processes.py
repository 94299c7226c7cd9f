"""A buffer sharded over two processes holds what one buffer would."""

import jax
import numpy as np
import pytest
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxreplay as rp
from tests.processes import join_pair, run_pair


@pytest.mark.slow
def test_the_buffer():
    assert all("all compared" in output for output in run_pair("tests.test_two_processes"))


@pytest.mark.slow
def test_the_example(quick_compiles):
    flags = "--processes", 2, "--cpu-devices", 2, "--steps", 1280, "--episodes", 2
    outputs = run_pair("jaxreplay.examples.multihost", *flags)
    assert all("steps on 4 devices of 2 processes" in output for output in outputs)
    # Both ended with the same network.
    assert len({output.split("evaluation episodes:")[1].split()[0] for output in outputs}) == 1


def compare():
    from tests.twin import VIEWS

    key, mesh = jax.random.key(0), jax.make_mesh((4,), ("envs",))
    x = np.arange(400, dtype=np.float32).reshape(100, 4)
    steps = rp.Transition(x, x, x, x % 7 == 0, x % 11 == 0, x + 4 + (x % 11 == 0))
    mask = np.arange(100)[:, None] < [25, 50, 75, 100]
    rows = steps, mask, (1 + x % 3) * np.float32([1e6, 1, 1e4, 1e2])
    mine = slice(2 * jax.process_index(), 2 * jax.process_index() + 2)
    by_env = NamedSharding(mesh, P(None, "envs"))
    spread = jax.tree.map(
        lambda x: jax.make_array_from_process_local_data(by_env, x[:, mine]), rows
    )

    one = rp.Buffer(400, 4, sampler=rp.Prioritized(1.0, 1.0, normalize=None))
    many, example = one.shard(mesh, "envs"), jax.tree.map(lambda x: x[0, 0], steps)
    whole, state = (
        buffer.extend(buffer.init(example), steps, mask=mask, priority=priority)
        for buffer, (steps, mask, priority) in ((one, rows), (many, spread))
    )
    index = rp.Index(np.arange(4)[:, None], np.arange(101)[None])
    for view in VIEWS:
        got, wanted = many.read(state, index, view=view), one.read(whole, index, view=view)
        jax.tree.map(np.testing.assert_array_equal, jax.device_get(got), wanted)

    drawn = many.sample(state, key, 40_000)
    batch = multihost_utils.process_allgather(drawn, tiled=True)
    terms = (batch.weight.astype(float) * batch.data.obs).reshape(4, -1)
    error = np.sqrt(terms.var(axis=1).sum() / terms.size / 4)
    assert abs(terms.mean() - x[mask].mean()) < 4 * error < 10

    update = jax.jit(many.update_priorities, donate_argnums=0)
    rp.assert_in_place(update, state, drawn.index, drawn.weight)
    state = update(state, drawn.index, drawn.weight)
    many.check(state)
    assert many.size(state) == 250 and many.describe(state) is not None
    with pytest.raises(ValueError, match="more than once"):
        many.add(state, jax.tree.map(lambda x: x[0], steps), env_ids=[0, 0, 1, 2])
    multihost_utils.sync_global_devices("done")
    print("all compared")


if __name__ == "__main__":
    join_pair()
    compare()
