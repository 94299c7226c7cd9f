"""Ray workers against threads, the bytes that they send, and what one learner can take in."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

import jaxreplay as rp
from benchmarks.loopback import is_isolated
from benchmarks.measuring import Benchmark, Case, Figures, NotRun
from jaxreplay.host.ray_messages import StepPacker

Space = gymnasium.spaces.Box
OBSERVATIONS = {
    "Vectors of 64 floats": Space(0, 1, (64,), np.float32),
    "Atari stacks": Space(0, 255, (4, 84, 84), np.uint8),
}
EPISODE_LENGTH, ROLLOUT, LONG_ROLLOUT, QUEUE_SIZE = 100, 32, 256, 2
STEP_SECONDS = 1e-3


def spin() -> None:
    """Holds the interpreter's lock for a step's worth of this thread's CPU time."""
    end = time.thread_time() + STEP_SECONDS
    while time.thread_time() < end:
        sum(range(2000))


def sleep() -> None:
    time.sleep(STEP_SECONDS)


class Envs(VectorEnv):
    """Envs that do nothing but `work`, once for each step of them all."""

    single_action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, space: Space, num_envs: int, work: Callable[[], None]):
        self.single_observation_space, self.num_envs, self._work = space, num_envs, work
        self.metadata = {"autoreset_mode": AutoresetMode.DISABLED}
        space.seed(0)
        self._obs = itertools.cycle(
            [np.stack([space.sample() for _ in range(num_envs)]) for _ in range(3)]
        )

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, ...]:
        self._time = 0
        return next(self._obs), {}

    def step(self, actions: np.ndarray) -> tuple[Any, ...]:
        self._work()
        self._time += 1
        ended = np.full(self.num_envs, self._time == EPISODE_LENGTH)
        return next(self._obs), np.ones(self.num_envs), ended, np.zeros_like(ended), {}


@jax.jit
def policy(params: Any, obs: jax.Array, key: jax.Array) -> tuple[jax.Array, None]:
    return (obs.reshape(len(obs), -1)[:, 0] > params).astype(int), None


def make_collector(space: Space, num_envs: int, work: Any, seed: int) -> rp.Collector:
    return rp.Collector(Envs(space, num_envs, work), policy, seed=seed)


@contextlib.contextmanager
def learner(collectors: list[Any], rollout: int, deliveries: int) -> Iterator[Case]:
    """Yields a case that stores deliveries, and sets the parameters after each round of them."""
    params = np.float32(0.5)
    with rp.Actors(collectors, params, rollout, queue_size=QUEUE_SIZE) as actors:
        buffer = rp.Buffer(4 * rollout * actors.num_envs, actors.num_envs)
        state = buffer.init(actors.example())

        def store(count: int) -> None:
            nonlocal state
            for number, delivery in enumerate(itertools.islice(actors, count)):
                state = buffer.extend(state, delivery.steps, env_ids=delivery.env_ids)
                if number % len(collectors) == 0:
                    actors.set_params(params)
            jax.block_until_ready(state)

        def case() -> dict[str, float]:
            store(QUEUE_SIZE * len(collectors))  # The queues filled before the clock started.
            before, start, cpu = actors.num_steps, time.perf_counter(), time.process_time()
            store(deliveries)
            microseconds = 1e6 / (actors.num_steps - before)
            figures = {
                "us": (time.perf_counter() - start) * microseconds,
                "cpu_us": (time.process_time() - cpu) * microseconds,
                "obs_bytes": actors.example().obs.nbytes,
            }
            time.sleep(2 * QUEUE_SIZE * rollout * STEP_SECONDS)  # Until the actors have paused.
            return figures

        yield case


def workers_against_threads(rollout: int, small: bool) -> Iterator[Benchmark]:
    make = functools.partial(make_collector, OBSERVATIONS["Vectors of 64 floats"], 1, spin)
    sizes = rollout, 2 if small else 2048 // rollout
    with (
        learner([rp.RayCollector(make, seed) for seed in range(2)], *sizes) as workers,
        learner([make(seed) for seed in range(2)], *sizes) as threads,
    ):
        cases = {"workers": workers, "threads": threads}
        task = f"2 actors, {rollout} steps a delivery"
        yield Benchmark("1 ms of Python in each step", task, "scaling", cases, (5, 5))


def bytes_sent(name: str, space: Space, small: bool) -> Figures:
    """Pickles what a worker would send, with the other fields of the steps included."""
    from ray import cloudpickle

    collector, packer, sent, own = make_collector(space, 8, lambda: None, 0), StepPacker(), 0, 0
    for _ in range(2 if small else 25):
        steps = jax.device_get(collector.collect(0.5, ROLLOUT))
        sent += len(cloudpickle.dumps(packer.pack(steps)))
        own += steps.obs.nbytes
    task = f"episodes of {EPISODE_LENGTH} steps"
    return Figures(name, task, "bytes", {"workers": {"sent": sent, "own": own}})


def intake(name: str, space: Space, small: bool) -> Iterator[Benchmark]:
    num_envs, rounds = (2, 6) if space.dtype == np.uint8 else (64, 12)
    num_workers, deliveries = (1, 2) if small else (16, 16 * rounds)
    make = functools.partial(make_collector, space, num_envs, sleep)
    collectors = [rp.RayCollector(make, i * num_envs) for i in range(num_workers)]
    with learner(collectors, ROLLOUT, deliveries) as case:
        task = f"{num_workers} workers of {num_envs} envs"
        yield Benchmark(name, task, "intake", {"workers": case}, (5, 5))


def suite(small: bool) -> Iterator[Benchmark | Figures]:
    if not is_isolated():
        raise NotRun("Ray starts only under benchmarks/loopback.py, as in `make bench-ray`")
    import ray

    try:
        for rollout in ROLLOUT, LONG_ROLLOUT:
            yield from workers_against_threads(rollout, small)
        for name, space in OBSERVATIONS.items():
            yield bytes_sent(name, space, small)
            yield from intake(name, space, small)
    finally:
        ray.shutdown()
