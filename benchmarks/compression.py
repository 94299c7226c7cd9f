"""`ChangedTiles` on real observations: the memory that it saves, and the time that it costs."""

import argparse
import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import jax
import numpy as np

import jaxreplay as rp
from benchmarks import device, workloads
from benchmarks.loops import Loops
from benchmarks.timing import Contender, race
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


def games(steps: int = 2_500) -> None:
    """The ratio that each game reaches, and the memory of a million steps at that ratio."""
    print("| Env | Ratio reached | 1,000,000 steps | Times smaller |\n|---|---|---|---|")
    probe = dataclasses.replace(PLAIN, capacity=ENVS * steps, compression=rp.ChangedTiles(1))
    savings = []
    for game in GAMES.split():
        example, state = filled(probe, atari(game), steps)
        ratio = probe.describe(state).ratios[".obs"]
        size = dataclasses.replace(PLAIN, compression=rp.ChangedTiles(ratio)).nbytes(example)
        savings.append(PLAIN.nbytes(example) / size)
        print(f"| {game} | {ratio:.1f} | {size / 1e9:.2f} GB | {savings[-1]:.1f} |", flush=True)
    print(f"Plain: {PLAIN.nbytes(example) / 1e9:.2f} GB. Median: {np.median(savings):.1f} times.")


def others(steps: int = 500) -> None:
    """A picture that turns with a car, and a robot's joints. They need Box2D and MuJoCo."""
    probe = rp.Buffer(2 * steps, 2, compression=rp.ChangedTiles(1))
    for name in "CarRacing-v3", "HalfCheetah-v5":
        _, state = filled(probe, gym.make_vec(name, 2), steps)
        print(f"{name} reaches {probe.describe(state).ratios['.obs']:.2f}")


def million() -> None:
    """Really holds 1,000,000 steps of Breakout."""
    buffer = dataclasses.replace(PLAIN, compression=rp.ChangedTiles(10))
    _, state = filled(buffer, atari("Breakout"), buffer.steps_per_env)
    with warnings.catch_warnings(action="error"):
        buffer.check(state)
    summary = buffer.describe(state)
    print(f"{summary.size:,} steps in {summary.nbytes / 1e9:.2f} GB, ratios {summary.ratios}")


def cycle() -> None:
    """The speed benchmark's Atari cycle, on Breakout's frames."""
    workload = dataclasses.replace(workloads.ATARI, game="Breakout")
    for task in (workloads.ONE_STEP, workloads.THREE_STEP, workloads.PRIORITIZED):
        plain, small = (
            Loops(device.ours(workload, task, compression=x), workload)
            for x in (None, rp.ChangedTiles(8))
        )
        for work in ("cycle", "add", "sample"):
            times = race({"plain": plain.scanned(work), "compressed": small.scanned(work)})
            us = " and ".join(f"{x['us']:.0f}" for x in times.values())
            print(f"{task.name}, {work}: {us} us, {times['compressed']['ratio']:.2f} times")


def training() -> None:
    """Rounds of the `dqn` example on Breakout: collecting, adding and learning."""
    settings, key = dqn.ATARI, jax.random.key(0)

    def contender(ratio: float | None) -> Contender:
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

    contenders = {"plain": contender(None), "compressed": contender(6)}
    for _ in range(3):
        times = race(contenders)
        rates = " and ".join(f"{1e6 / x['us']:.1f}" for x in times.values())
        print(f"{rates} steps a second, {times['compressed']['ratio']:.3f} times as long")


def main() -> None:
    parts = {x.__name__: x for x in (games, others, million, cycle, training)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    for name in parser.parse_args().parts:
        print(f"{name}, with jax {jax.__version__}")
        parts[name]()


if __name__ == "__main__":
    main()
