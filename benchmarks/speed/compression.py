"""`ChangedTiles` on real observations: the memory that it saves, and the time that it costs."""

import dataclasses
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import jax
import numpy as np

import jaxreplay as rp
from benchmarks import workloads
from benchmarks.measuring import Benchmark, Case, Figures, Job, NotRun
from benchmarks.speed import buffers
from benchmarks.speed.loops import Loops
from jaxreplay.examples import common, dqn

GAMES = "Breakout Qbert Pong MsPacman SpaceInvaders Asterix Seaquest Freeway Enduro BeamRider"
ENVS, BLOCK = 8, 25
PLAIN = rp.Buffer(1_000_000, ENVS, frame_stack=rp.FrameStack(4), mean_episode_length=128)


def random_play(envs: Any, steps: int) -> Iterator[Any]:
    """Yields an example, and then blocks with `steps` valid steps in each env."""
    with rp.Collector(envs, rp.random_policy(envs.single_action_space), seed=0) as collector:
        yield collector.example(None)
        played = np.zeros(envs.num_envs, int)
        while played.min() < steps:
            block = collector.collect(None, BLOCK)
            played += np.asarray(block.valid).sum(axis=0)
            yield block


def filled(buffer: rp.Buffer, envs: Any, steps: int) -> tuple[Any, rp.State]:
    blocks = random_play(envs, steps)
    state = buffer.init(example := next(blocks))
    for block in blocks:
        state = buffer.extend(state, block)
    return example, state


def atari(game: str) -> Any:
    return common.make_envs(f"ALE/{game}-v5", ENVS)


def ratios(small: bool) -> list[Job]:
    """The ratio that each env reaches, and for a game the size of a million steps at that ratio."""

    def game(name: str) -> Iterator[Figures]:
        steps = 50 if small else 2_500
        probe = dataclasses.replace(PLAIN, capacity=ENVS * steps, compression=rp.ChangedTiles(1))
        example, state = filled(probe, atari(name), steps)
        ratio = float(probe.describe(state).ratios[".obs"])
        size = dataclasses.replace(PLAIN, compression=rp.ChangedTiles(ratio)).nbytes(example)
        found = {"reached": ratio, "bytes": size, "plain": PLAIN.nbytes(example)}
        yield Figures(name, "random play", "compression ratio", {"jaxreplay": found})

    def other(name: str) -> Iterator[Figures]:
        """A picture that turns with a car, or a robot's joints. They need Box2D and MuJoCo."""
        steps = 25 if small else 500
        probe = rp.Buffer(2 * steps, 2, compression=rp.ChangedTiles(1))
        try:
            envs = gym.make_vec(name, 2)
        except gym.error.DependencyNotInstalled as error:
            raise NotRun(f"the simulator of {name} is not installed") from error
        found = {"reached": float(probe.describe(filled(probe, envs, steps)[1]).ratios[".obs"])}
        yield Figures(name, "random play", "compression ratio", {"jaxreplay": found})

    jobs = [functools.partial(game, name) for name in GAMES.split()[: 1 if small else None]]
    return jobs + [functools.partial(other, name) for name in ("CarRacing-v3", "HalfCheetah-v5")]


def million(small: bool) -> Iterator[Figures]:
    """Stores 1,000,000 real steps of Breakout, and fails if any was evicted early."""
    capacity, ratio = (400, 1) if small else (PLAIN.capacity, 10)
    buffer = dataclasses.replace(PLAIN, capacity=capacity, compression=rp.ChangedTiles(ratio))
    _, state = filled(buffer, atari("Breakout"), buffer.steps_per_env)
    with warnings.catch_warnings(action="error"):
        buffer.check(state)
    summary = buffer.describe(state)
    found = {"steps": int(summary.size), "bytes": int(summary.nbytes)}
    found["reached"] = float(summary.ratios[".obs"])
    yield Figures("Breakout", f"ChangedTiles({ratio})", "full buffer", {"jaxreplay": found})


def cycles(small: bool) -> Iterator[Benchmark]:
    """The Atari cycle on Breakout's frames, plain and compressed."""
    workload = dataclasses.replace(workloads.ATARI.sized(small), game="Breakout")
    tasks = workloads.ONE_STEP, workloads.THREE_STEP, workloads.PRIORITIZED
    for task in tasks[: 1 if small else None]:
        loops = {
            name: Loops(buffers.ours(workload, task, compression=x), workload)
            for name, x in (("plain", None), ("compressed", rp.ChangedTiles(8)))
        }
        for work in ("cycle", "add", "sample") if task == workloads.THREE_STEP else ("cycle",):
            cases = {name: x.scanned(work) for name, x in loops.items()}
            yield Benchmark("Breakout", task.name, work, cases)


def training(small: bool) -> Iterator[Benchmark]:
    """Rounds of the `dqn` example on Breakout: collecting, adding and learning."""
    settings, key = dqn.ATARI, jax.random.key(0)
    if small:
        settings = settings._replace(capacity=2**11, batch_size=2, updates=1)

    def case(ratio: float | None) -> Case:
        envs, buffer = atari("Breakout"), dqn.make_buffer(settings, True, False, ratio)
        collector, learner = rp.Collector(envs, dqn.policy), dqn.make_learner(envs, settings, key)
        state = buffer.init(collector.example((learner.net, 1.0)))

        def one_round() -> int:
            nonlocal state, learner
            state = buffer.extend(state, collector.collect((learner.net, 1.0), settings.rollout))
            round_key = jax.random.fold_in(key, collector.num_steps)
            state, learner = dqn.learn(settings, buffer, state, learner, round_key, None)
            jax.block_until_ready(learner)
            return settings.rollout * settings.num_envs

        return one_round

    cases = {"plain": case(None), "compressed": case(6)}
    yield Benchmark("Breakout", "dqn example", "env step with learning", cases)
