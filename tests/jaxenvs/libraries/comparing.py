"""A rollout beside a library's bare env, and beside the env as the library trains on it."""

import jax
import numpy as np

import jaxreplay as rp
from tests.helpers import KEY
from tests.jaxenvs.walk import assert_close, assert_equals_plain_loop, showing_keys

BOTH = {"terminated", "truncated"}


def compare(env, reset, step, ends=BOTH, policy=None, num_steps=24, tolerance=1e-5):
    """`ends` are the kinds that must occur. The steps must also come back from a buffer."""
    policy = policy or rp.random_policy(env.action_space)
    shown = lambda params, obs, key: policy(params, obs[0], key)  # noqa: E731
    rollout = rp.Rollout(showing_keys(env), shown, 4)
    _, steps = rollout.collect(rollout.init(KEY), None, num_steps)
    found = {"terminated": steps.terminated, "truncated": steps.truncated & ~steps.terminated}
    assert {name for name, flags in found.items() if flags.any()} == set(ends)
    assert_equals_plain_loop(steps, reset, step, tolerance)
    rp.Buffer(64, 4).nbytes(rollout.example(None))
    return steps


def beside(env, reset, step, num_steps, policy=None, num_envs=2, tolerance=1e-5):
    """Gives a rollout's actions and keys to a library's batched env, which resets itself.

    Its starts must not depend on the key. `reset(keys)` gives `(state, obs)`, and
    `step(state, action, keys)` also the reward, `done` and anything else, which is returned.
    """
    policy = policy or rp.random_policy(env.action_space)
    shown = lambda params, obs, key: policy(params, obs[0], key)  # noqa: E731
    rollout = rp.Rollout(showing_keys(env), shown, num_envs)
    _, steps = rollout.collect(rollout.init(jax.random.PRNGKey(0)), None, num_steps)

    def once(both, given):
        state, obs, *rest = step(both[0], *given)
        return (state, obs), (both[1], *rest)

    @jax.jit
    def theirs(steps):
        return jax.lax.scan(once, reset(steps.obs[1][0]), (steps.action, steps.next_obs[1]))[1]

    (obs, reward, done, *rest), steps = jax.device_get((theirs(steps), steps))
    assert_close((steps.obs[0], steps.reward), (obs, reward), tolerance)
    np.testing.assert_array_equal(steps.terminated | steps.truncated, done != 0)
    assert (done != 0).sum(0).min() >= 2
    return steps, *rest


def played(env, num_steps, num_envs=1, policy=None, key=KEY, **options):
    rollout = rp.Rollout(env, policy or rp.random_policy(env.action_space), num_envs, **options)
    return jax.device_get(rollout.collect(rollout.init(key), None, num_steps)[1])


def like_dm_env(timestep):
    terminated = timestep.last() and not np.any(timestep.discount)
    return timestep.observation, timestep.reward, terminated, timestep.last()
