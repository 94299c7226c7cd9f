"""Times `describe`, `check` and each plot on a buffer of 10 million steps.

A plot's time includes drawing it. The first call also compiles.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib import pyplot

import jaxreplay as rp
from benchmarks.measuring import Benchmark, time_and_memory
from jaxreplay import plots

OBS, ACTION, MEAN_LENGTH, STEPS_AT_ONCE = 17, 6, 200, 2**17
EXAMPLE = rp.Transition(
    np.zeros(OBS, "f4"), np.zeros(ACTION, "f4"), 0.0, False, False, np.zeros(OBS, "f4")
)


def filled(buffer: rp.Buffer) -> rp.State:
    """A full buffer of HalfCheetah's shapes, with episodes of random length and priorities."""
    shape = min(max(STEPS_AT_ONCE // buffer.num_envs, 1), buffer.steps_per_env), buffer.num_envs

    @functools.partial(jax.jit, donate_argnums=0)
    def extend(state: rp.State, key: jax.Array, start: jax.Array) -> rp.State:
        reward, priority, end = jax.random.uniform(key, (3, *shape))
        clock = start + jnp.arange(shape[0] + 1)[:, None, None]
        obs = jnp.broadcast_to(clock % 1000 + jnp.arange(OBS), (shape[0] + 1, shape[1], OBS))
        obs, ends = obs.astype(jnp.float32), end < 1 / MEAN_LENGTH
        steps = rp.Transition(obs[:-1], obs[1:, :, :ACTION], reward, ends, False, obs[1:])
        return buffer.extend(state, steps, priority=priority)

    state = buffer.init(EXAMPLE)
    for start in range(0, buffer.steps_per_env, shape[0]):
        state = extend(state, jax.random.key(start), start)
    return jax.block_until_ready(state)


def calls(buffer: rp.Buffer, state: rp.State) -> dict[str, Callable[[], Any]]:
    """By name, every call that is timed."""
    batch = buffer.sample(state, jax.random.key(0), 256, beta=0.5)
    index = jax.device_get(batch.index[0])
    arguments = dict.fromkeys(["episode", "frames", "timeline", "window"], (index,))
    arguments |= {"ages": (batch,)}

    def draw(name: str) -> None:
        options = {"image": lambda obs: np.outer(obs, obs)} if name == "frames" else {}
        getattr(plots, name)(buffer, state, *arguments.get(name, ()), **options)
        pyplot.gcf().canvas.draw()
        pyplot.close()

    return {
        "describe": lambda: repr(buffer.describe(state)),
        "check": lambda: buffer.check(state),
        **{f"plots.{name}": functools.partial(draw, name) for name in plots.__all__},
    }


def suite(small: bool) -> Iterator[Benchmark]:
    pyplot.switch_backend("agg")
    steps = 2**12 if small else 10_000_000
    buffer = rp.Buffer(steps, 16, view=rp.NStep(3), sampler=rp.Prioritized())
    for name, call in calls(buffer, filled(buffer)).items():
        cases = {"jaxreplay": functools.partial(time_and_memory, call)}
        yield Benchmark(f"{steps:,} steps", name, "first call", cases, (1, 1), warm_up=False)
        yield Benchmark(f"{steps:,} steps", name, "later calls", cases, (1, 3), warm_up=False)
