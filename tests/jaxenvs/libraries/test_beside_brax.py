"""The package works in an environment in which Brax's own agents run."""

import jax
import numpy as np
import pytest
from brax import envs
from brax.training.agents.ppo import train as ppo

import jaxreplay as rp
from tests.helpers import KEY

pytestmark = pytest.mark.usefixtures("quick_compiles")


def test_a_policy_that_brax_trained_fills_a_buffer():
    env = envs.get_environment("fast")
    sizes = {"num_envs": 4, "batch_size": 4, "num_minibatches": 1, "unroll_length": 2}
    make_policy, params, _ = ppo.train(
        env, 8, episode_length=4, max_devices_per_host=1, run_evals=False, **sizes
    )
    rollout = rp.Rollout(
        rp.JaxEnv.from_brax(env, episode_length=4), lambda x, *args: make_policy(x)(*args), 2
    )
    params, buffer = jax.device_get(params), rp.Buffer(16, 2)
    _, steps = rollout.collect(rollout.init(KEY), params, 8)
    state = buffer.extend(buffer.init(rollout.example(params)), steps)
    stored = buffer.read_all(state, time_major=True).data
    assert stored.truncated[:, 0].tolist() == [False, False, False, True] * 2
    np.testing.assert_array_equal(stored.extras["log_prob"], steps.extras["log_prob"])
