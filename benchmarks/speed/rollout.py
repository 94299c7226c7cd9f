"""`Rollout` and `extend`, against hand-written loops that do the same resets and adds.

The env is a point that is pushed about in a box, and the policy is one matrix with noise. Both are
cheap, so that the loop's own work shows.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jaxreplay as rp
from benchmarks.measuring import Benchmark, Case

SIZE, ACTIONS, LIMIT = 17, 6, 100
SHAPES = ((16, 1), (16, 32), (1024, 1), (1024, 32))
"""Envs, and steps of each in a call."""


def reset(key: jax.Array) -> tuple[Any, jax.Array]:
    place = jax.random.uniform(key, (SIZE,), minval=-0.1, maxval=0.1)
    return (place, jnp.int32(0)), place


def step(state: Any, action: jax.Array, key: jax.Array) -> tuple[Any, ...]:
    place, time = state[0] + 0.1 * jnp.resize(action, SIZE), state[1] + 1
    return (place, time), place, -place @ place, abs(place[0]) > 1, time == LIMIT


def policy(weights: jax.Array, obs: jax.Array, key: jax.Array) -> tuple[jax.Array, None]:
    return jnp.tanh(obs @ weights + jax.random.normal(key, (len(obs), ACTIONS))), None


ENV = rp.JaxEnv(reset, step)


def one_step(weights: jax.Array, envs: Any, key: jax.Array) -> tuple[Any, rp.Transition]:
    state, obs = envs
    act_key, step_key, reset_key = jax.random.split(key, 3)
    action, _ = policy(weights, obs, act_key)
    after = jax.vmap(step)(state, action, jax.random.split(step_key, len(obs)))
    state, next_obs, reward, terminated, truncated = after
    fresh = jax.vmap(reset)(jax.random.split(reset_key, len(obs)))
    choose = functools.partial(jax.vmap(jnp.where), terminated | truncated)
    envs = jax.tree.map(choose, fresh, (state, next_obs))
    return envs, rp.Transition(obs, action, reward, terminated, truncated, next_obs)


def cases(num_envs: int, length: int, small: bool) -> dict[str, Case]:
    """Each runs the same number of rounds in one compiled `scan`."""
    rollout, key = rp.Rollout(ENV, policy, num_envs), jax.random.key(0)
    buffer, weights = (
        rp.Buffer(2**10 if small else 2**19, num_envs, view=rp.NStep(3)),
        jnp.full((SIZE, ACTIONS), 0.01),
    )
    rounds = 1 if small else max(1, min(1024, 65_536 // num_envs) // length)

    def ours(weights: Any, state: Any, envs: Any, key: jax.Array) -> Any:
        envs, steps = rollout.collect(envs, weights, length)
        return buffer.extend(state, steps), envs

    def adding(weights: Any, state: Any, envs: Any, key: jax.Array) -> Any:
        def once(both: Any, key: jax.Array) -> Any:
            envs, transition = one_step(weights, both[1], key)
            return (buffer.add(both[0], transition), envs), None

        return jax.lax.scan(once, (state, envs), key)[0]

    def extending(weights: Any, state: Any, envs: Any, key: jax.Array) -> Any:
        envs, steps = jax.lax.scan(functools.partial(one_step, weights), envs, key)
        return buffer.extend(state, steps), envs

    def case(one_round: Callable[..., Any], envs: Any) -> Case:
        @functools.partial(jax.jit, donate_argnums=0)
        def run(carried: Any, weights: Any) -> Any:
            key, *both = carried
            key, own = jax.random.split(key)
            keys = jax.random.split(own, (rounds, length))
            both, _ = jax.lax.scan(lambda x, k: (one_round(weights, *x, k), None), (*both,), keys)
            return key, *both

        carried = jax.random.key(1), buffer.init(rollout.example(weights)), envs

        def timed() -> int:
            nonlocal carried
            carried = jax.block_until_ready(run(carried, weights))
            return rounds * length

        return timed

    by_hand = functools.partial(jax.jit(jax.vmap(reset)), jax.random.split(key, num_envs))
    return {
        "Rollout": case(ours, rollout.init(key)),
        "add": case(adding, by_hand()),
        "extend": case(extending, by_hand()),
    }


def suite(small: bool) -> Iterator[Benchmark]:
    for envs, length in SHAPES[: 1 if small else None]:
        found = cases(envs, length, small)
        yield Benchmark(f"{envs:,} envs", f"{length} a call", "rollout", found, (5, 41))


def main_paths(small: bool) -> Iterator[tuple[str, Case]]:
    for envs, length in SHAPES[:1] if small else (SHAPES[0], SHAPES[-1]):
        yield f"Rollout: {envs:,} envs, {length} a call", cases(envs, length, small)["Rollout"]
