"""Small envs whose observations say exactly where they came from, and policies for them."""

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

MODES = list(AutoresetMode)


class Counter(gym.Env):
    """Observes `[name, episode, step]`, and reuses one array for it.

    Even episodes hit a time limit after `length` steps, and odd ones terminate.
    """

    observation_space = spaces.Box(0, np.inf, (3,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, name=0, length=3, fail_at=None, error=None):
        self.length, self.fail_at, self.error = length, fail_at, error
        self.state = np.array([name, -1, 0], np.float32)
        self.calls = 0
        self.closed = False

    def reset(self, *, seed=None, options=None):
        self.state[1:] = self.state[1] + 1, 0
        return self.state, {"step": 0}

    def step(self, action):
        self.calls += 1
        self.state[2] += 1
        if self.calls == self.fail_at:
            raise self.error or RuntimeError("the env broke")
        _, episode, step = map(int, self.state)
        ended = step == self.length
        info = {"step": step} | ({"score": 0.5 + episode} if ended else {})
        return self.state, float(step), ended and episode % 2 == 1, ended and episode % 2 == 0, info

    def close(self):
        self.closed = True


def counters(kind=AutoresetMode.NEXT_STEP, lengths=(2, 3), **last_env):
    """`Counter`s as a vector env in an autoreset mode, or as a `"list"`."""
    envs = [
        Counter(i, n, **(last_env if i == len(lengths) - 1 else {})) for i, n in enumerate(lengths)
    ]
    if kind == "list":
        return envs
    return SyncVectorEnv([lambda env=env: env for env in envs], copy=False, autoreset_mode=kind)


def first_action(params, obs, key):
    return jnp.zeros(len(jax.tree.leaves(obs)[0]), int), None


def coin(params, obs, key):
    return jax.random.randint(key, (len(obs),), 0, 2), None


def noise(key, shape):
    """Arbitrary bytes from a key. It compiles several times quicker than `jax.random` does."""
    odd = 1 + 2 * np.arange(np.prod(shape), dtype=np.uint32).reshape(shape) ** 2
    return (jax.random.key_data(key)[0] * odd >> 24).astype(int)


def counting(params, carry, obs, key):
    """A recurrent policy whose carry counts its steps."""
    return jnp.zeros(len(obs), int), {"seen": obs}, carry + 1


def weigh(params, obs):
    """A critic that gives each observation of a `Counter` a value of its own."""
    return obs @ jnp.array([10000.0, 100.0, 1.0])


def weigh_and_count(params, carry, obs):
    return {"v": weigh(params, obs), "count": carry}, carry + 1


def joined(*trajectories):
    """Consecutive trajectories as one, in NumPy."""
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *jax.device_get(trajectories))


def of_env(steps, env):
    """One env's valid steps, in NumPy."""
    valid = np.asarray(steps.valid)[:, env]
    return jax.tree.map(lambda leaf: np.asarray(leaf)[valid, env], steps)


def assert_replays(steps, env, seed=None):
    """A plain loop over a lone Gymnasium `env`, with one env's actions, gives the same steps."""
    obs, _ = env.reset(seed=seed)
    first = True
    assert len(steps.reward) > 0
    for t in range(len(steps.reward)):
        step = jax.tree.map(lambda leaf, t=t: leaf[t], steps)
        np.testing.assert_equal(step.obs, obs)
        obs, reward, terminated, truncated, _ = env.step(step.action)
        np.testing.assert_equal(step.next_obs, obs)
        expected = np.float32(reward), terminated, truncated, first
        assert (step.reward, step.terminated, step.truncated, step.first) == expected
        first = terminated or truncated
        if first:
            obs, _ = env.reset()


def assert_untorn(steps):
    """Each valid step of `Counter`s lies in one episode, and follows the last or is first."""
    for env in range(steps.valid.shape[1]):
        own = of_env(steps, env)
        assert len(own.obs) > 1
        assert (own.obs[:, 0] == env).all()
        np.testing.assert_array_equal(own.next_obs, own.obs + np.array([0, 0, 1]))
        continues = (own.obs[1:] == own.next_obs[:-1]).all(-1)
        assert (continues | own.first[1:]).all()
