"""A buffer's share of a whole update: learning from a buffer, beside learning on ready batches."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import jax

from benchmarks import workloads as w
from benchmarks.learning import learners
from benchmarks.learning.learners import Learner
from benchmarks.measuring import Benchmark, Case, Job
from benchmarks.speed.buffers import Calls, filled
from benchmarks.speed.cycles import LIBRARIES
from benchmarks.workloads import Workload
from jaxreplay.examples import dqn as example


def turn_with(replay: Calls, learner: Learner, carry: Any, step: Any, keys: jax.Array) -> Any:
    """An add of every env, and the updates that follow it, each on a batch of its own."""
    state, trained = replay.add(carry[0], step), carry[1]
    for update, (draw_key, key) in zip(learner.updates, keys, strict=True):
        batch = replay.sample(state, draw_key)
        trained, error = update(trained, batch, key)
        if replay.update is not None:
            # As in `td_error`, the weight spares flashbax a copy of its tree.
            state = replay.update(state, batch["index"], abs(error) + 1e-6 * batch["weight"])
    return state, trained


def turn_on_ready(learner: Learner, trained: Any, batches: list[Any], keys: jax.Array) -> Any:
    for update, batch, (_, key) in zip(learner.updates, batches, keys, strict=True):
        trained, _ = update(trained, batch, key)
    return trained


def cases(
    learner: Learner, replays: dict[str, Calls], workload: Workload, turns: int
) -> dict[str, Case]:
    """Each runs `turns` turns in one donated `scan`. The first replay gives the ready batches."""
    updates = len(learner.updates)

    def scanned(turn: Callable[..., Any], carry: Any, inputs: Any) -> Case:
        key = jax.random.key(0)

        @functools.partial(jax.jit, donate_argnums=0)
        def run(carry: Any, inputs: Any, key: jax.Array) -> Any:
            key, subkey = jax.random.split(key)
            keys = jax.random.split(subkey, (turns, updates, 2))
            return jax.lax.scan(lambda c, x: (turn(c, *x), None), carry, (inputs, keys))[0], key

        def case() -> int:
            nonlocal carry, key
            carry, key = jax.block_until_ready(run(carry, inputs, key))
            return turns * updates

        return case

    def untrained() -> Any:
        return jax.device_put(jax.tree.map(lambda x: jax.device_get(x).copy(), learner.state))

    found = {}
    for name, replay in replays.items():
        state = filled(replay, workload)
        if not found:
            # Every update has another batch, so XLA cannot move any of its work out of the loop.
            draw = jax.jit(jax.vmap(replay.sample, (None, 0)))
            keys = jax.random.split(jax.random.key(1), (updates, turns))
            ready = functools.partial(turn_on_ready, learner)
            found["ready batch"] = scanned(ready, untrained(), [draw(state, x) for x in keys])
        steps = jax.tree.map(lambda x: x[:turns], replay.steps)
        turn = functools.partial(turn_with, replay, learner)
        found[name] = scanned(turn, (state, untrained()), steps)
    return found


def _jobs(
    small: bool, workload: Workload, learner: Callable[..., Learner], turns: int, *tasks: w.Task
) -> list[Job]:
    """`turns` are those of a chunk on a CPU. An accelerator runs the whole stream."""
    workload = workload.sized(small)
    turns = 1 if small else turns if jax.default_backend() == "cpu" else workload.period

    def job(task: w.Task) -> Iterator[Benchmark]:
        replays = {name: make(workload, task) for name, make in LIBRARIES.items()}
        found = cases(learner(workload), replays, workload, turns)
        rounds = (3, 3) if turns == 1 else (9, 21)
        yield Benchmark(workload.name, task.name, "whole update", found, rounds)

    return [functools.partial(job, task) for task in tasks[-1 if small else 0 :]]


def small_network(small: bool) -> list[Job]:
    return _jobs(small, w.VECTOR, learners.small_network, 200, w.THREE_STEP, w.PRIORITIZED)


def td3(small: bool) -> list[Job]:
    return _jobs(small, w.TD3, learners.td3, 5, w.ONE_STEP, w.PRIORITIZED_ONE_STEP)


def dqn(small: bool) -> list[Job]:
    return _jobs(small, w.DQN, learners.dqn, 2, w.ONE_STEP, w.PRIORITIZED_ONE_STEP)


def fast_td3(small: bool) -> list[Job]:
    return _jobs(small, w.FAST_TD3, learners.fast_td3, 1, w.ONE_STEP)


def dqn_round(small: bool) -> Iterator[Benchmark]:
    """An update in the `dqn` example's round, which samples, beside one on a ready batch."""
    atari = example.ATARI
    sizes = {"envs": atari.num_envs, "capacity": 4096, "batch": atari.batch_size}
    workload = dataclasses.replace(w.ATARI, **sizes).sized(small)
    settings = atari._replace(
        capacity=workload.capacity,
        num_envs=workload.envs,
        batch_size=workload.batch,
        updates=2 if small else atari.updates,
    )
    steps, key = w.stream(workload), jax.random.key(0)
    step = jax.tree.map(lambda x: x[0, 0], steps)
    envs = SimpleNamespace(
        single_observation_space=step.obs, single_action_space=SimpleNamespace(n=6)
    )
    learner = example.make_learner(envs, settings, key)
    buffer = example.make_buffer(settings, True, False)
    state = buffer.extend(buffer.init(step), steps)
    batch = buffer.sample(state, key, settings.batch_size)
    update = jax.jit(lambda learner, batch: learner.apply(example.gradient(learner, batch)[0]))

    def alone() -> int:
        updated = learner
        for _ in range(settings.updates):
            updated = update(updated, batch)
        jax.block_until_ready(updated)
        return settings.updates

    def in_a_round() -> int:
        nonlocal state
        state, _ = jax.block_until_ready(example.learn(settings, buffer, state, learner, key, None))
        return settings.updates

    pair = {"alone": alone, "in a round": in_a_round}
    yield Benchmark(workload.name, "dqn example", "update", pair, (5, 9))
