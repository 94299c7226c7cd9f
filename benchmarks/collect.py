"""Collecting and storing steps of 16 CartPole envs, beside a bare loop and a flashbax loop.

All run the same envs and the same small policy. `python -m benchmarks.collect` races the ways of
jitting that policy against `jit=True`.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

import jaxreplay as rp
from benchmarks.timing import Contender, race
from jaxreplay.validation.optional import require

NUM_ENVS = 16
CAPACITY = 2**17
STEPS_PER_CHUNK = 256


def make_envs() -> Any:
    """Gymnasium's native CartPole: the faster the envs, the more any overhead shows."""
    return gymnasium.make_vec("CartPole-v1", NUM_ENVS, vectorization_mode="vector_entry_point")


def make_params() -> list[jax.Array]:
    rng = np.random.default_rng(0)
    shapes = (4, 64), (64, 64), (64, 2)
    return [jnp.asarray(0.1 * rng.standard_normal(shape, np.float32)) for shape in shapes]


def policy(params: list[jax.Array], obs: jax.Array, key: jax.Array) -> tuple[jax.Array, None]:
    logits = jnp.tanh(jnp.tanh(obs @ params[0]) @ params[1]) @ params[2]
    return jax.random.categorical(key, logits), None


def make_stepper() -> Callable[[], tuple[np.ndarray, ...]]:
    """One step of a plain loop at its best: one dispatch, with the key split inside it."""
    envs, params, key = make_envs(), make_params(), jax.random.key(0)
    obs, _ = envs.reset(seed=0)

    @jax.jit
    def act(params: list[jax.Array], obs: jax.Array, key: jax.Array) -> tuple[jax.Array, ...]:
        key, subkey = jax.random.split(key)
        return policy(params, obs, subkey)[0], key

    def step() -> tuple[np.ndarray, ...]:
        nonlocal obs, key
        before = obs
        action, key = act(params, obs, key)
        action = np.asarray(action)
        obs, reward, terminated, truncated, _ = envs.step(action)
        return before, action, reward, terminated, truncated

    return step


def bare_loop(steps_per_call: int, calls: int) -> Callable[[], None]:
    step = make_stepper()

    def run() -> None:
        for _ in range(steps_per_call * calls):
            step()

    return run


def flashbax_loop(steps_per_call: int, calls: int) -> Callable[[], None]:
    """It stores no `next_obs` and keeps the steps that only reset: less than is done for ours."""
    step = make_stepper()
    buffer = require("flashbax", "bench").make_flat_buffer(
        CAPACITY, 32, 32, add_sequences=steps_per_call > 1, add_batch_size=NUM_ENVS
    )
    state = jax.jit(buffer.init)(tuple(leaf[0] for leaf in step()))
    add = jax.jit(buffer.add, donate_argnums=0)

    def gather() -> tuple[np.ndarray, ...]:
        if steps_per_call == 1:
            return step()
        rows = [step() for _ in range(steps_per_call)]
        return tuple(np.stack(column, axis=1) for column in zip(*rows, strict=True))

    def run() -> None:
        nonlocal state
        for _ in range(calls):
            state = add(state, jax.device_put(gather()))
        jax.block_until_ready(state)

    return run


def jaxreplay_loop(steps_per_call: int, calls: int) -> Callable[[], None]:
    collector, params = rp.Collector(make_envs(), jax.jit(policy), seed=0), make_params()
    buffer = rp.Buffer(CAPACITY, NUM_ENVS)
    state = buffer.init(collector.example(params))

    def run() -> None:
        nonlocal state
        for _ in range(calls):
            state = buffer.extend(state, collector.collect(params, steps_per_call))
        jax.block_until_ready(state)

    return run


def contenders(steps_per_call: int) -> dict[str, Callable[[], int]]:
    """Warmed-up chunks of work. Each returns how many env steps it made, resets included."""
    calls = max(1, STEPS_PER_CHUNK // steps_per_call)

    def chunk(make: Callable[[int, int], Callable[[], None]]) -> Callable[[], int]:
        run = make(steps_per_call, calls)
        run()

        def counted() -> int:
            run()
            return calls * steps_per_call * NUM_ENVS

        return counted

    loops = {"jaxreplay": jaxreplay_loop, "bare loop": bare_loop, "flashbax loop": flashbax_loop}
    return {name: chunk(make) for name, make in loops.items()}


def jit_contenders(kind: str, steps_per_call: int) -> dict[str, Contender]:
    """Collecting with `jit=True`, and with the default setting and a policy that is jitted."""
    nnx = require("flax.nnx", "examples")
    act: Any = policy
    params: Any = make_params()
    defaults = {"jax.jit": jax.jit(policy)}
    if kind == "NNX module":
        layers = [nnx.Linear(*weights.shape, rngs=nnx.Rngs(0)) for weights in params]
        params = nnx.Sequential(layers[0], nnx.tanh, layers[1], nnx.tanh, layers[2])
        act = lambda net, obs, key: (jax.random.categorical(key, net(obs)), None)  # noqa: E731
        defaults = {"jax.jit": jax.jit(act), "nnx.jit": nnx.jit(act)}
    elif kind == "random_policy":
        act, params = rp.random_policy(make_envs().single_action_space), None
        defaults = {"default": act}
    calls = max(1, STEPS_PER_CHUNK // steps_per_call)

    def chunk(collector: rp.Collector) -> Contender:
        def run() -> int:
            jax.block_until_ready([collector.collect(params, steps_per_call) for _ in range(calls)])
            return calls * steps_per_call

        return run

    collectors = {"jit=True": rp.Collector(make_envs(), act, seed=0, jit=True)}
    collectors |= {name: rp.Collector(make_envs(), f, seed=0) for name, f in defaults.items()}
    return {name: chunk(collector) for name, collector in collectors.items()}


def show(title: str, contenders: dict[str, Contender], rounds: int) -> None:
    """Prints each contender's time for a step of all envs, and its speed over the first's."""
    results = race(contenders, rounds).items()
    cells = [f"{name} {x['us']:.0f} us ({1 / x['ratio']:.2f})" for name, x in results]
    print(f"{title}: {', '.join(cells)}", flush=True)


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--rounds", type=int, default=21)
    args = options.parse_args()
    for kind in "arrays", "NNX module", "random_policy":
        for steps in 1, 128:
            show(f"{kind}, {steps} a call", jit_contenders(kind, steps), args.rounds)


if __name__ == "__main__":
    main()
