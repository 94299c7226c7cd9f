"""A small env with both kinds of end, and a plain loop that any rollout must agree with."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

import jaxreplay as rp

LIMIT = 5


def reset(key):
    state = {"place": jax.random.uniform(key, minval=-1.0), "time": 0}
    return state, jnp.array([state["place"], 0])


def step(state, action, key):
    place = state["place"] + action - 0.5 + 0.3 * jax.random.normal(key)
    time = state["time"] + 1
    obs = jnp.array([place, time])
    return {"place": place, "time": time}, obs, place, abs(place) > 1.5, time == LIMIT


WALK = rp.JaxEnv(reset, step, gymnasium.spaces.Discrete(2))


def policy(weight, obs, key):
    logit = weight * obs[:, 0]
    return jax.random.bernoulli(key, jax.nn.sigmoid(logit)).astype(jnp.int32), {"logit": logit}


def showing_keys(env):
    """The same env, whose observation also has the key that made it."""

    def shown(function):
        def call(*args):
            state, obs, *rest = function(*args)
            return state, (obs, jax.random.key_data(args[-1])), *rest

        return call

    reset_from = env.reset_from and shown(env.reset_from)
    return rp.JaxEnv(shown(env.reset), shown(env.step), env.action_space, reset_from)


def assert_close(got, expected, tolerance=1e-5):
    def close(a, b):
        assert np.shape(a) == np.shape(b)
        if np.asarray(a).dtype.kind == "f":
            np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(a, b)

    jax.tree.map(close, got, expected)


def assert_equals_plain_loop(steps, reset, step, tolerance=1e-5):
    """Replays the keys and actions of a rollout of `showing_keys(env)`, one env at a time."""
    steps, as_key = jax.device_get(steps), jax.jit(jax.random.wrap_key_data)
    for env in range(steps.valid.shape[1]):
        ended = True
        for t in range(len(steps.valid)):
            got = jax.tree.map(lambda x, at=(t, env): x[at], steps)
            if ended:
                state, obs = reset(as_key(got.obs[1]))
            assert got.valid and got.first == ended
            assert_close(got.obs[0], obs, tolerance)
            key = as_key(got.next_obs[1])
            state, obs, reward, terminated, truncated = step(state, got.action, key)
            assert_close((got.next_obs[0], got.reward), (obs, reward), tolerance)
            assert got.terminated == bool(terminated)
            assert terminated or got.truncated == bool(truncated)
            ended = bool(terminated) or bool(truncated)
