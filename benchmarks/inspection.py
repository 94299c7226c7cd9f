"""Times `describe`, `check` and each plot on a buffer of 10 million steps.

A plot's time includes drawing it. The first call also compiles.
"""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib import pyplot

import jaxreplay as rp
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


def seconds(call: Callable[[], Any]) -> np.ndarray:
    """On the clock, and of CPU time over all threads."""
    start = np.array([time.perf_counter(), time.process_time()])
    call()
    return np.array([time.perf_counter(), time.process_time()]) - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000_000)
    parser.add_argument("--envs", type=int, default=16)
    options = parser.parse_args()
    pyplot.switch_backend("agg")
    capacity = options.steps // options.envs * options.envs
    buffer = rp.Buffer(capacity, options.envs, view=rp.NStep(3), sampler=rp.Prioritized())
    state = filled(buffer)
    print(f"{state} on {jax.devices()[0].device_kind}, jax {jax.__version__}\n")
    print("| Call | First call, s | Later calls, s | Their CPU time, s |\n|---|---|---|---|")
    for name, call in calls(buffer, state).items():
        first, later = seconds(call)[0], np.median([seconds(call) for _ in range(3)], axis=0)
        print(f"| `{name}` | {first:.2f} | {later[0]:.2f} | {later[1]:.2f} |", flush=True)


if __name__ == "__main__":
    main()
