"""A `Replay` in a Python loop, beside flashbax with its calls jitted and donated by hand."""

import dataclasses
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import jaxreplay as rp
from benchmarks.learning import learners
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


def one_env_cases(small: bool) -> dict[str, Case]:
    """One env's step is added, and a jitted learner gets a batch. The peer is plain NumPy."""
    workload = dataclasses.replace(VECTOR.sized(small), envs=1)
    steps, size = jax.tree.map(lambda x: x[:, 0], stream(workload)), workload.capacity
    trained, (update,) = learners.small_network(workload)

    @jax.jit
    def learn(trained: Any, obs: Any, action: Any, reward: Any, ended: Any, next_obs: Any) -> Any:
        batch = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs}
        return update(trained, batch | {"discount": GAMMA * ~ended}, None)[0]

    def learning(batch_after: Callable[[rp.Transition], Any]) -> Case:
        def turn(step: rp.Transition) -> jax.Array:
            nonlocal trained
            trained = learn(trained, *batch_after(step))
            return trained.net[0][0]

        return timed(steps, turn, waits=True)

    fields = operator.attrgetter("obs", "action", "reward", "terminated", "next_obs")
    arrays = [np.resize(x, (size, *x.shape[1:])) for x in fields(steps)]
    slots, rng = itertools.cycle(range(size)), np.random.default_rng(0)

    def with_numpy(step: rp.Transition) -> Any:
        slot, rows = next(slots), rng.integers(size, size=workload.batch)
        for array, x in zip(arrays, fields(step), strict=True):
            array[slot] = x
        return [x[rows] for x in arrays]

    replay = rp.Replay(rp.Buffer(size), seed=0)
    replay.extend(jax.tree.map(lambda x: np.resize(x, (size, *x.shape[1:])), stream(workload)))

    def with_replay(step: rp.Transition) -> Any:
        replay.add(step, env=0)
        return fields(replay.sample(workload.batch).data)

    return {"NumPy": learning(with_numpy), "Replay": learning(with_replay)}


def suite(small: bool) -> list[Job]:
    def add_and_sample() -> Iterator[Benchmark]:
        made = loops(VECTOR.sized(small))
        for task, waits in WAITS.items():
            cases = {name: timed(*loop, waits) for name, loop in made.items()}
            yield Benchmark(VECTOR.name, task, "Replay loop", cases)

    def collect() -> Iterator[Benchmark]:
        envs = f"{collecting.NUM_ENVS} CartPole envs"
        yield Benchmark(envs, "1 a call", "collect into a Replay", collecting_cases())

    def one_env() -> Iterator[Benchmark]:
        yield Benchmark("1 env", "1-step", "beside a learner", one_env_cases(small))

    return [add_and_sample, collect, one_env]


def main_paths(small: bool) -> Iterator[tuple[str, Case]]:
    loop = replay_loop(VECTOR.sized(small))
    for task, waits in WAITS.items():
        yield f"Replay.add and sample, {task}", timed(*loop, waits)
    yield "Collector.steps and Replay.add", collecting_cases()["Replay"]
