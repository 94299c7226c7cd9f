"""Time and peak memory of `save` and `load`, beside Orbax's own on the same state.

Observations are noise, which does not compress. Each measurement has a fresh process, and includes
its compilations. Peak memory is the most resident memory above the state and the imported
libraries. It needs Linux.
"""

import functools
import operator
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxreplay as rp
from benchmarks.measuring import Benchmark, Case, in_fresh_process, repeated, time_and_memory

EPISODE = 1000
ENVS = {"Atari": 8, "vector": 8, "8 envs": 8, "8,192 envs": 8192}
"""The first two have a given number of bytes, and the others 2**20 steps."""


def settings(workload: str, gigabytes: float, **options: Any) -> tuple[rp.Buffer, rp.Transition]:
    if workload == "Atari":
        obs, action, stack = np.zeros((4, 84, 84), np.uint8), np.int32(0), rp.FrameStack(4)
    else:
        obs, action, stack = np.zeros(17, np.float32), np.zeros(6, np.float32), None
    example = rp.Transition(obs, action, np.float32(0), False, False, obs)
    if workload in ("Atari", "vector"):
        steps = 10**6
        for _ in range(6):  # The reserve does not grow in proportion.
            size = rp.Buffer(steps, ENVS[workload], frame_stack=stack, **options).nbytes(example)
            steps = max(int(steps * gigabytes * 1e9 / size), 1)
    else:
        steps = 8192 * 128
    return rp.Buffer(steps, ENVS[workload], frame_stack=stack, **options), example


def filled(buffer: rp.Buffer, example: rp.Transition) -> rp.State:
    rng, envs, state = np.random.default_rng(0), buffer.num_envs, buffer.init(example)
    stacked = buffer.frame_stack is not None
    length = min(buffer.steps_per_env, 100 if stacked else 20_000)
    seen = np.zeros((4, envs, 84, 84), np.uint8) if stacked else np.zeros((1, envs, 17), np.float32)
    for start in range(0, buffer.steps_per_env, length):
        shape = (length, *seen.shape[1:])
        new = rng.integers(0, 256, shape, np.uint8) if stacked else rng.random(shape, np.float32)
        obs = seen = np.concatenate([seen[-4 if stacked else -1 :], new])
        if stacked:
            obs = np.moveaxis(np.lib.stride_tricks.sliding_window_view(seen, 4, axis=0), -1, 2)
        action = (6 * rng.random((length, envs, *example.action.shape))).astype(
            example.action.dtype
        )
        ends = np.tile(np.arange(start, start + length)[:, None] % EPISODE == EPISODE - 1, envs)
        reward = rng.random(ends.shape, np.float32)
        steps = rp.Transition(obs[:-1], action, reward, ends, np.zeros_like(ends), obs[1:])
        state = jax.block_until_ready(buffer.extend(state, steps))
    return state


def measure(call: str, way: str, workload: str, gigabytes: float, root: Path) -> dict[str, float]:
    """Measures one save, or one load of what the same library saved."""
    import orbax.checkpoint as ocp

    buffer, example = settings(workload, gigabytes)
    path = root / workload / ("orbax" if way == "Orbax" else "ours")
    orbax, found = ocp.StandardCheckpointer(), {"bytes": buffer.nbytes(example)}
    jax.jit(lambda x: x + 1)(1).block_until_ready()
    if call == "save":
        shutil.rmtree(path, ignore_errors=True)
        state = filled(buffer, example)
    else:
        device = jax.sharding.NamedSharding(jax.make_mesh((1,), ("x",)), jax.P())
        target = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=device),
            jax.eval_shape(buffer.init, example),
        )

    def save() -> None:
        start = time.perf_counter()
        if way == "Orbax":
            orbax.save(path, state)
            orbax.wait_until_finished()
        else:
            saving = rp.save(path, buffer, state, background=way == "background")
            found["blocked_us"] = (time.perf_counter() - start) * 1e6
            saving.result()

    def load() -> None:
        jax.block_until_ready(orbax.restore(path, target) if way == "Orbax" else rp.load(path)[1])

    jax.clear_caches()
    os.sync()
    figures = time_and_memory(save if call == "save" else load)
    figures["peak"] -= found["bytes"] * (call == "load")
    return figures | found


def beside_numpy(small: bool) -> Iterator[Benchmark]:
    """100 MB of images, once compiled. `np.save` gets only the frames, and checks nothing."""
    buffer, example = settings("Atari", 0.002 if small else 0.1, mean_episode_length=EPISODE)
    state, rng = filled(buffer, example), np.random.default_rng(0)
    frames = rng.integers(0, 256, (buffer.capacity, 84, 84), np.uint8)

    def synced(path: Path) -> None:
        with open(path, "wb") as file:
            np.save(file, frames)
            os.fsync(file.fileno())

    with tempfile.TemporaryDirectory() as root:
        ours, theirs = Path(root, "checkpoint"), Path(root, "frames.npy")
        calls = {
            "save": {
                "jaxreplay": lambda: rp.save(ours, buffer, state).result(),
                "NumPy": lambda: np.save(theirs, frames),
                "NumPy and fsync": lambda: synced(theirs),
            },
            "load": {
                "jaxreplay": lambda: rp.load(ours)[1],
                "NumPy": lambda: np.load(theirs),
                "NumPy and device_put": lambda: jax.device_put(np.load(theirs)),
            },
        }
        for call, works in calls.items():
            cases = {name: repeated(work, 1) for name, work in works.items()}
            yield Benchmark("100 MB of images", call, "beside NumPy", cases)


def suite(small: bool) -> Iterator[Benchmark]:
    gigabytes, run = (0.002, operator.call) if small else (2.0, in_fresh_process)
    benchmark = functools.partial(Benchmark, rounds=(1, 3), warm_up=False)

    def case(call: str, way: str, workload: str, root: str) -> Case:
        return functools.partial(run, measure, call, way, workload, gigabytes, Path(root))

    ways = {"save": ("Orbax", "jaxreplay", "background"), "load": ("Orbax", "jaxreplay")}
    for workload in ("vector",) if small else ("Atari", "vector"):
        with tempfile.TemporaryDirectory() as root:
            for call in ways:
                cases = {way: case(call, way, workload, root) for way in ways[call]}
                yield benchmark(workload, call, "checkpoint", cases)
    workloads = ("vector",) if small else ("8 envs", "8,192 envs")
    with tempfile.TemporaryDirectory() as root:
        for call in ways:
            cases = {x: case(call, "jaxreplay", x, root) for x in workloads}
            yield benchmark("2**20 steps", call, "checkpoint, by envs", cases)


def main_paths(small: bool) -> Iterator[tuple[str, Case]]:
    """These stay in one process, so they leave out compiling."""

    def paths(workload: str, path: Path) -> Iterator[tuple[str, Case]]:
        buffer, example = settings(workload, 0.002 if small else 0.25)
        state = filled(buffer, example)

        def save() -> int:
            rp.save(path, buffer, state).result()
            return 1

        def load() -> int:
            jax.block_until_ready(rp.load(path)[1])
            return 1

        yield f"save: {workload}", save
        yield f"load: {workload}", load

    for workload in ("vector",) if small else ("Atari", "vector"):
        with tempfile.TemporaryDirectory() as root:
            yield from paths(workload, Path(root, "checkpoint"))
