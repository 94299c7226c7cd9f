"""A `Replay` in a Python loop, beside flashbax with its calls jitted and donated by hand.

`python -m benchmarks.replay` races one NumPy add of 64 envs with one 3-step sample of 256, and
collecting one step at a time against a bare loop that stores nothing.
"""

import argparse
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxreplay as rp
from benchmarks import collect, device
from benchmarks.timing import Contender
from benchmarks.workloads import GAMMA, THREE_STEP, VECTOR, stream

BUFFER = rp.Buffer(VECTOR.capacity, VECTOR.envs, view=rp.NStep(THREE_STEP.n, GAMMA))


Turn = Callable[[Any], jax.Array]
"""Adds a step and samples. Returns the batch's observations."""


def timed(steps: Any, turn: Turn, waits: bool) -> Contender:
    """If it `waits`, each batch is finished before the next add, as when a policy acts between."""
    rows = [jax.tree.map(lambda x, t=t: np.array(x[t]), steps) for t in range(VECTOR.period)]

    def contender() -> int:
        for step in rows:
            obs = turn(step)
            if waits:
                obs.block_until_ready()
        obs.block_until_ready()
        return len(rows)

    return contender


def replay_loop() -> tuple[Any, Turn]:
    replay = rp.Replay(BUFFER, seed=0)
    for _ in range(VECTOR.steps_per_env // VECTOR.period + 1):
        replay.extend(stream(VECTOR))

    def turn(step: rp.Transition) -> jax.Array:
        replay.add(step)
        return replay.sample(VECTOR.batch).data.obs

    return stream(VECTOR), turn


def pure_loop(calls: device.Replay, jitted: bool) -> tuple[Any, Turn]:
    """Its keys are split beforehand, and outside the timing."""
    state, add, sample = device.filled(calls, VECTOR), calls.add, calls.sample
    if jitted:
        add, sample = jax.jit(add, donate_argnums=0), jax.jit(sample)
    keys = itertools.cycle(list(jax.random.split(jax.random.key(0), 4096)))

    def turn(step: Any) -> jax.Array:
        nonlocal state
        state = add(state, step)
        return sample(state, next(keys))["obs"]

    return jax.device_get(calls.steps), turn


def flashbax_loop() -> tuple[Any, Turn]:
    """The key is split inside the jitted `sample`, which spares a dispatch."""
    calls = device.flashbax(VECTOR, THREE_STEP)
    state, key = device.filled(calls, VECTOR), jax.random.key(0)
    add = jax.jit(calls.add, donate_argnums=0)

    @jax.jit
    def sample(state: Any, key: jax.Array) -> tuple[Any, jax.Array]:
        key, own = jax.random.split(key)
        return calls.sample(state, own), key

    def turn(step: Any) -> jax.Array:
        nonlocal state, key
        state = add(state, step)
        batch, key = sample(state, key)
        return batch["obs"]

    return jax.device_get(calls.steps), turn


def loops() -> dict[str, tuple[Any, Turn]]:
    return {
        "flashbax": flashbax_loop(),
        "Replay": replay_loop(),
        "flashbax with ready keys": pure_loop(device.flashbax(VECTOR, THREE_STEP), jitted=True),
        "Buffer with ready keys": pure_loop(device.ours(VECTOR, THREE_STEP), jitted=False),
    }


def collecting_contenders() -> dict[str, Contender]:
    """Each chunk ends with every step in the buffer."""
    length = collect.STEPS_PER_CHUNK
    bare = collect.bare_loop(1, length)

    def bare_loop() -> int:
        bare()
        return length

    def into_replay(**settings: Any) -> Contender:
        params, policy = collect.make_params(), jax.jit(collect.policy)
        collector = rp.Collector(collect.make_envs(), policy, seed=0, **settings)
        replay = rp.Replay(rp.Buffer(collect.CAPACITY, collect.NUM_ENVS))

        def run() -> int:
            for step in collector.steps(params, length):
                replay.add(step)
            len(replay)
            return length

        return run

    return {
        "bare loop": bare_loop,
        "Replay": into_replay(device="host"),
        "Replay, steps on the device": into_replay(),
    }


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--rounds", type=int, default=21)
    options.add_argument("part", nargs="?", choices=["loop", "collect"])
    args = options.parse_args()
    if args.part != "collect":
        made = loops()
        for title, waits in ("waiting for each batch", True), ("running ahead", False):
            contenders = {name: timed(*loop, waits) for name, loop in made.items()}
            collect.show(f"add of 64 and sample of 256, {title}", contenders, args.rounds)
    if args.part != "loop":
        collect.show("collecting, 1 a call", collecting_contenders(), args.rounds)


if __name__ == "__main__":
    main()
