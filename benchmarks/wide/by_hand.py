"""The plain JAX that a user would write for what flashbax lacks. Each call is jitted."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

donating = functools.partial(jax.jit, donate_argnums=0)


class Ring(NamedTuple):
    """Steps `[envs, slots]`, which all envs add at once. The benchmarks keep it full."""

    data: Any
    episode: jax.Array
    """The number of each step's episode, within its env."""
    current: jax.Array
    added: jax.Array

    @classmethod
    def of(cls, example: Any, envs: int, slots: int) -> "Ring":
        data = jax.tree.map(lambda x: jnp.zeros((envs, slots, *x.shape), x.dtype), example)
        episode = jnp.zeros((envs, slots), jnp.int32)
        return cls(data, episode, jnp.zeros(envs, jnp.int32), jnp.zeros((), jnp.int32))

    @property
    def slots(self) -> int:
        return self.episode.shape[1]

    def at(self, tree: Any, env: jax.Array, time: jax.Array) -> Any:
        return jax.tree.map(lambda x: x[env, time % self.slots], tree)

    def choose(self, key: jax.Array, rows: int) -> tuple[jax.Array, jax.Array]:
        """A uniform env and time for each row."""
        env_key, time_key = jax.random.split(key)
        env = jax.random.randint(env_key, (rows,), 0, len(self.current))
        return env, self.added - 1 - jax.random.randint(time_key, (rows,), 0, self.slots)

    def in_episode(self, env: jax.Array, time: jax.Array, times: jax.Array) -> jax.Array:
        """Whether each row's `times` are stored, and in the episode of its `time`."""
        own, others = self.at(self.episode, env, time), self.at(self.episode, env[:, None], times)
        return (others == own[:, None]) & (times < self.added) & (times >= self.added - self.slots)


@donating
def add(ring: Ring, step: dict[str, Any]) -> Ring:
    slot = ring.added % ring.slots
    data = jax.tree.map(lambda x, new: x.at[:, slot].set(new), ring.data, step)
    episode = ring.episode.at[:, slot].set(ring.current)
    return Ring(data, episode, ring.current + step["done"], ring.added + 1)


@functools.partial(jax.jit, static_argnums=(2, 3))
def window(ring: Ring, key: jax.Array, rows: int, length: int) -> Any:
    """Two observations and a chunk of actions, padded with the episode's nearest step."""
    env, time = ring.choose(key, rows)
    inside = ring.in_episode(env, time, time[:, None] + jnp.arange(-1, length))
    earlier, later = inside[:, :1].sum(1, keepdims=True), inside[:, 2:].sum(1, keepdims=True)

    def field(name: str, offsets: jax.Array) -> Any:
        times = time[:, None] + offsets.clip(-earlier, later)
        return ring.at(ring.data[name], env[:, None], times)

    return field("obs", jnp.arange(-1, 1)), field("action", jnp.arange(length)), ~inside[:, 1:]


@functools.partial(jax.jit, static_argnums=(2, 3))
def padded_sequences(ring: Ring, key: jax.Array, rows: int, length: int) -> Any:
    env, time = ring.choose(key, rows)
    times = time[:, None] + jnp.arange(length)
    valid = ring.in_episode(env, time, times)

    def padded(x: jax.Array) -> jax.Array:
        return jnp.where(valid.reshape(valid.shape + (1,) * (x.ndim - 2)), x, jnp.zeros_like(x))

    return jax.tree.map(padded, ring.at(ring.data, env[:, None], times)), valid


@functools.partial(jax.jit, static_argnums=(2, 3))
def recent(ring: Ring, key: jax.Array, rows: int, half_life: float) -> Any:
    env_key, age_key = jax.random.split(key)
    mass = jax.random.uniform(age_key, (rows,)) * (1 - 0.5 ** (ring.slots / half_life))
    age = (-half_life * jnp.log2(1 - mass)).astype(jnp.int32)
    env = jax.random.randint(env_key, (rows,), 0, len(ring.current))
    return ring.at(ring.data, env, ring.added - 1 - age)


@functools.partial(jax.jit, static_argnums=2)
def sample(ring: Ring, key: jax.Array, rows: int) -> Any:
    index = ring.choose(key, rows)
    return ring.at(ring.data, *index), index


@donating
def write_actions(ring: Ring, index: tuple[jax.Array, jax.Array], action: jax.Array) -> Ring:
    actions = ring.data["action"].at[index[0], index[1] % ring.slots].set(action)
    return ring._replace(data=ring.data | {"action": actions})


def goal_reward(achieved: jax.Array, goal: jax.Array) -> jax.Array:
    return -(jnp.abs(achieved - goal).sum(-1) > 0.5).astype(jnp.float32)


@functools.partial(jax.jit, static_argnums=(2, 3))
def hindsight(ring: Ring, key: jax.Array, rows: int, reach: int) -> Any:
    """The ring stores `next_obs`. A goal comes from at most `reach` steps later."""
    key, coin, pick = jax.random.split(key, 3)
    env, time = ring.choose(key, rows)
    steps = ring.at(ring.data, env, time)
    ahead = ring.in_episode(env, time, time[:, None] + jnp.arange(reach + 1)).sum(1)
    later = time + jax.random.randint(pick, (rows,), 0, ahead)
    reached = ring.at(ring.data["next_obs"]["achieved_goal"], env, later)
    chosen = jax.random.uniform(coin, (rows,)) < 0.8
    goal = {"desired_goal": jnp.where(chosen[:, None], reached, steps["obs"]["desired_goal"])}
    reward = goal_reward(steps["next_obs"]["achieved_goal"], reached)
    return steps | {
        "obs": steps["obs"] | goal,
        "next_obs": steps["next_obs"] | goal,
        "reward": jnp.where(chosen, reward, steps["reward"]),
    }


class Reservoir(NamedTuple):
    data: Any
    offered: jax.Array


@donating
def offer(reservoir: Reservoir, records: Any, key: jax.Array) -> Reservoir:
    """Two records that are given one slot may mix, which the archive rules out."""
    capacity, count = (len(jax.tree.leaves(x)[0]) for x in (reservoir.data, records))
    number = reservoir.offered + jnp.arange(count)
    slot = jnp.where(number < capacity, number, jax.random.randint(key, (count,), 0, number + 1))
    data = jax.tree.map(lambda x, new: x.at[slot].set(new, mode="drop"), reservoir.data, records)
    return Reservoir(data, reservoir.offered + count)


@functools.partial(jax.jit, static_argnums=2)
def sample_reservoir(reservoir: Reservoir, key: jax.Array, rows: int) -> Any:
    size = jnp.minimum(reservoir.offered, len(jax.tree.leaves(reservoir.data)[0]))
    slot = jax.random.randint(key, (rows,), 0, size)
    return jax.tree.map(lambda x: x[slot], reservoir.data)


@jax.jit
def gae(steps: Any, value: jax.Array, next_value: jax.Array, gamma: float, lam: float) -> Any:
    def back(later: jax.Array, step: Any) -> Any:
        reward, terminated, truncated, value, next_value = step
        error = reward + gamma * next_value * ~terminated - value
        advantage = error + gamma * lam * ~(terminated | truncated) * later
        return advantage, advantage

    inputs = steps.reward, steps.terminated, steps.truncated, value, next_value
    advantage = jax.lax.scan(back, jnp.zeros_like(value[0]), inputs, reverse=True)[1]
    return advantage, advantage + value


@functools.partial(jax.jit, static_argnums=2)
def nstep_returns(steps: Any, next_value: jax.Array, n: int, gamma: float) -> jax.Array:
    discount, stops = gamma * ~steps.terminated, (steps.terminated | steps.truncated)
    stops, target = stops.at[-1].set(True), steps.reward + discount * next_value
    for _ in range(n - 1):
        target = steps.reward + discount * jnp.where(stops, next_value, jnp.roll(target, -1, 0))
    return target


@functools.partial(jax.jit, static_argnums=2)
def minibatches(key: jax.Array, tree: Any, count: int) -> Any:
    rows = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), tree)
    size = len(jax.tree.leaves(rows)[0])
    order = jax.random.permutation(key, size)[: size - size % count].reshape(count, -1)
    return jax.tree.map(lambda x: x[order], rows)


@jax.jit
def mix(key: jax.Array, first: Any, second: Any) -> Any:
    size = len(jax.tree.leaves(first)[0])
    order = jax.random.permutation(key, 2 * size)
    return jax.tree.map(lambda *x: jnp.concatenate(x)[order], first, second), order >= size


class Moments(NamedTuple):
    count: jax.Array
    mean: Any
    variance: Any


@jax.jit
def update_moments(old: Moments, values: Any) -> Moments:
    count = old.count + (size := len(jax.tree.leaves(values)[0]))
    share = size / count
    step = jax.tree.map(lambda x, mean: x.mean(0) - mean, values, old.mean)

    def variance(x: jax.Array, before: jax.Array, step: jax.Array) -> jax.Array:
        return (before + share * step**2) * (1 - share) + share * x.var(0)

    mean = jax.tree.map(lambda mean, step: mean + share * step, old.mean, step)
    return Moments(count, mean, jax.tree.map(variance, values, old.variance, step))


@jax.jit
def normalize(moments: Moments, values: Any) -> Any:
    def scaled(x: jax.Array, mean: jax.Array, variance: jax.Array) -> jax.Array:
        return (x - mean) / jnp.sqrt(variance + 1e-8)

    return jax.tree.map(scaled, values, moments.mean, moments.variance)
