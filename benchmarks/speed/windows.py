"""A diffusion policy's batches, called from Python, beside the NumPy that a user would write."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import jaxreplay as rp
from benchmarks.measuring import Benchmark, repeated

CALLS, EPISODE = 8, 125
SHAPES = {
    "2 images of 96 x 96, 16 actions": ((96, 96, 3), np.uint8, 2, 16, 256, 25_000),
    "1 image of 224 x 224, 50 actions": ((224, 224, 3), np.uint8, 1, 50, 32, 4_000),
    "2 vectors of 20, 16 actions": ((20,), np.float32, 2, 16, 256, 250_000),
}
"""An observation's shape and dtype, the history, the chunk, the batch size and the steps."""


def by_hand(obs: np.ndarray, action: np.ndarray, view: rp.Window, rows: int) -> Callable[[], Any]:
    """Looks up each row's episode in tables, clips its offsets to that, and takes the rows."""
    rng, first = np.random.default_rng(0), np.arange(len(obs)) // EPISODE * EPISODE
    last, offsets = first + EPISODE - 1, {k: np.array(x) for k, x in view.offsets.items()}

    def sample() -> dict[str, Any]:
        now, batch = rng.integers(len(obs), size=(rows, 1)), {}
        for name, array in ("obs", obs), ("action", action):
            wanted = now + offsets[name]
            nearest = wanted.clip(first[now], last[now])
            batch[name] = array.take(nearest, axis=0), nearest != wanted
        return batch

    return sample


def compared(name: str, small: bool) -> Benchmark:
    shape, dtype, history, chunk, rows, steps = SHAPES[name]
    rng, steps = np.random.default_rng(0), 2 * EPISODE if small else steps
    obs = rng.integers(0, 256, (steps, *shape), np.uint8).astype(dtype, copy=False)
    action, ends = rng.standard_normal((steps, 7), np.float32), np.arange(1, steps + 1) % EPISODE
    view = rp.Window({"obs": range(1 - history, 1), "action": range(chunk)})
    buffer, keys = (
        rp.Buffer(steps, view=view),
        itertools.cycle(jax.random.split(jax.random.key(0), 512)),
    )
    replay = rp.Replay(buffer, seed=0)
    state = buffer.init(rp.Transition(obs[0], action[0], 0.0, False, False))
    for part in np.split(np.arange(steps)[:, None], steps // EPISODE):
        block = rp.Transition(obs[part], action[part], 0.0, False, ends[part] == 0)
        state = buffer.extend(state, block)
        replay.extend(block)
    numpy, epochs = by_hand(obs, action, view, rows), replay.batches(rows, 0, epochs=10**9)
    cases = {
        "NumPy": numpy,
        "NumPy and device_put": lambda: jax.device_put(numpy()),
        "Buffer.sample": lambda: buffer.sample(state, next(keys), rows),
        "Replay.sample": lambda: replay.sample(rows),
        "Replay.batches(epochs=)": lambda: next(epochs),
    }
    return Benchmark(
        name, f"batch of {rows}", "window", {k: repeated(x, CALLS) for k, x in cases.items()}
    )


def suite(small: bool) -> Iterator[Benchmark]:
    for name in list(SHAPES)[-1 if small else 0 :]:
        yield compared(name, small)
