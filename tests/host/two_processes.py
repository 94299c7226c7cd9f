"""One of two processes with two devices each."""

import gymnasium as gym
import jax
import numpy as np
import pytest
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxreplay import Buffer
from jaxreplay.backend.versions import set_mesh
from jaxreplay.host.collector import Collector
from tests.processes import join_pair


def policy(params, obs, key):
    return jax.random.categorical(key, obs @ params), jax.random.uniform(key, (len(obs),))


def main():
    mesh = jax.make_mesh((4,), ("envs",))
    params = jax.device_put(np.zeros((4, 2), np.float32), NamedSharding(mesh, P()))
    envs = gym.make_vec("CartPole-v1", 2, "sync")
    collector = Collector(envs, policy, seed=10, device=NamedSharding(mesh, P("envs")))

    steps = collector.collect(params, 5)
    assert steps.obs.shape == (5, 4, 4)
    assert steps.obs.sharding == NamedSharding(mesh, P(None, "envs"))
    obs, noise = multihost_utils.process_allgather((steps.obs, steps.extras), tiled=True)
    expected = [gym.make("CartPole-v1").reset(seed=10 + env)[0] for env in range(4)]
    np.testing.assert_array_equal(obs[0], expected)
    assert len(np.unique(noise)) == noise.size

    with set_mesh(mesh):
        assert next(collector.steps(params)).reward.shape == (4,)
    assert collector.num_steps == 12

    buffer = Buffer(64, 4).shard(mesh, "envs")
    state = collector.fill(buffer, buffer.init(collector.example(params)), params, 2)
    assert buffer.size(state) == 8

    with pytest.raises(ValueError, match="Replicate it"):
        split = jax.device_put(np.zeros((4, 2), np.float32), NamedSharding(mesh, P("envs")))
        collector.collect(split, 1)
    with pytest.raises(ValueError, match="repeats an env in several processes"):
        Collector(envs, policy, device=NamedSharding(mesh, P()))
    multihost_utils.sync_global_devices("done")


if __name__ == "__main__":
    join_pair()
    main()
