"""One leg of a run: it resumes from a folder if it can, collects, saves, and is killed."""

import json
import os
import signal
import sys
from pathlib import Path

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

import jaxreplay as rp
from tests.stand_in import use_second_device_if_asked


def policy(params, obs, key):
    return jax.random.bernoulli(key, shape=(4,)), jnp.tile(jax.random.key_data(key), (4, 1))


def leg(folder):
    saved = folder / "collector.json"
    collector = rp.Collector(gym.make_vec("CartPole-v1", 4, "sync"), policy, seed=0)
    if saved.exists():
        collector.set_state(json.loads(saved.read_text()))
    steps = jax.device_get(collector.collect(None, 100))
    saved.write_text(json.dumps(collector.get_state()))
    np.savez(
        folder / f"until-{collector.num_steps}-{collector.num_episodes}",
        starts=steps.obs[steps.first],
        keys=steps.extras[:, 0],
        counts=[steps.valid.sum(), steps.terminated.sum()],
    )


if __name__ == "__main__":
    use_second_device_if_asked()
    leg(Path(sys.argv[1]))
    os.kill(os.getpid(), signal.SIGKILL)
