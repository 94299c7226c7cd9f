"""A `Replay` in a Python loop, beside flashbax with its calls jitted and donated by hand."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import jaxreplay as rp
from benchmarks.measuring import Benchmark, Case, Job
from benchmarks.peers.flashbax_calls import flashbax_calls
from benchmarks.speed import buffers, collecting
from benchmarks.workloads import GAMMA, THREE_STEP, VECTOR, Workload, stream

WAITS = {"waiting for each batch": True, "not waiting": False}

Turn = Callable[[Any], jax.Array]
"""Adds a step and samples. Returns the batch's observations."""


def timed(steps: Any, turn: Turn, waits: bool) -> Case:
    """If it `waits`, each batch is finished before the next add, as when a policy acts between."""
    period = len(jax.tree.leaves(steps)[0])
    rows = [jax.tree.map(lambda x, t=t: np.array(x[t]), steps) for t in range(period)]

    def case() -> int:
        for step in rows:
            obs = turn(step)
            if waits:
                obs.block_until_ready()
        obs.block_until_ready()
        return len(rows)

    return case


def replay_loop(workload: Workload) -> tuple[Any, Turn]:
    buffer = rp.Buffer(workload.capacity, workload.envs, view=rp.NStep(THREE_STEP.n, GAMMA))
    replay = rp.Replay(buffer, seed=0)
    for _ in range(workload.steps_per_env // workload.period + 1):
        replay.extend(stream(workload))

    def turn(step: rp.Transition) -> jax.Array:
        replay.add(step)
        return replay.sample(workload.batch).data.obs

    return stream(workload), turn


def pure_loop(workload: Workload, calls: buffers.Calls, jitted: bool) -> tuple[Any, Turn]:
    """Its keys are split beforehand, and outside the timing."""
    state, add, sample = buffers.filled(calls, workload), calls.add, calls.sample
    if jitted:
        add, sample = jax.jit(add, donate_argnums=0), jax.jit(sample)
    keys = itertools.cycle(list(jax.random.split(jax.random.key(0), 4096)))

    def turn(step: Any) -> jax.Array:
        nonlocal state
        state = add(state, step)
        return sample(state, next(keys))["obs"]

    return jax.device_get(calls.steps), turn


def flashbax_loop(workload: Workload) -> tuple[Any, Turn]:
    """The key is split inside the jitted `sample`, which spares a dispatch."""
    calls = flashbax_calls(workload, THREE_STEP)
    state, key = buffers.filled(calls, workload), jax.random.key(0)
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


def loops(workload: Workload) -> dict[str, tuple[Any, Turn]]:
    return {
        "flashbax": flashbax_loop(workload),
        "Replay": replay_loop(workload),
        "flashbax with ready keys": pure_loop(
            workload, flashbax_calls(workload, THREE_STEP), jitted=True
        ),
        "Buffer with ready keys": pure_loop(
            workload, buffers.ours(workload, THREE_STEP), jitted=False
        ),
    }


def collecting_cases() -> dict[str, Case]:
    """Each chunk ends with every step in the buffer."""
    length = collecting.STEPS_PER_CHUNK
    bare = collecting.bare_loop(1, length)

    def bare_loop() -> int:
        bare()
        return length

    def into_replay(**settings: Any) -> Case:
        params, policy = collecting.make_params(), jax.jit(collecting.policy)
        collector = rp.Collector(collecting.make_envs(), policy, seed=0, **settings)
        replay = rp.Replay(rp.Buffer(collecting.CAPACITY, collecting.NUM_ENVS))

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


def suite(small: bool) -> list[Job]:
    def add_and_sample() -> Iterator[Benchmark]:
        made = loops(VECTOR.sized(small))
        for task, waits in WAITS.items():
            cases = {name: timed(*loop, waits) for name, loop in made.items()}
            yield Benchmark(VECTOR.name, task, "Replay loop", cases)

    def collect() -> Iterator[Benchmark]:
        envs = f"{collecting.NUM_ENVS} CartPole envs"
        yield Benchmark(envs, "1 a call", "collect into a Replay", collecting_cases())

    return [add_and_sample, collect]


def main_paths(small: bool) -> Iterator[tuple[str, Case]]:
    loop = replay_loop(VECTOR.sized(small))
    for task, waits in WAITS.items():
        yield f"Replay.add and sample, {task}", timed(*loop, waits)
    yield "Collector.steps and Replay.add", collecting_cases()["Replay"]
