"""Time and peak memory of `save` and `load`, beside Orbax's own on the same state.

Observations are noise, which does not compress. Each measurement has a fresh process, and includes
its compilations. The calls take turns, and each figure is the median of its rounds. Peak memory is
the most resident memory above the state and the imported libraries. It needs Linux.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp

import jaxreplay as rp

EPISODE = 1000
ENVS = {"atari": 8, "vector": 8, "8 envs": 8, "8,192 envs": 8192}
CALLS = ("save", "orbax save", "background save", "load", "orbax load")


def settings(workload: str, gigabytes: float) -> tuple[rp.Buffer, rp.Transition]:
    if workload == "atari":
        obs, action, stack = np.zeros((4, 84, 84), np.uint8), np.int32(0), rp.FrameStack(4)
    else:
        obs, action, stack = np.zeros(17, np.float32), np.zeros(6, np.float32), None
    example = rp.Transition(obs, action, np.float32(0), False, False, obs)
    if workload in ("atari", "vector"):
        steps = 10**6
        for _ in range(6):  # The reserve does not grow in proportion.
            size = rp.Buffer(steps, ENVS[workload], frame_stack=stack).nbytes(example)
            steps = max(int(steps * gigabytes * 1e9 / size), 1)
    else:
        steps = 8192 * 128
    return rp.Buffer(steps, ENVS[workload], frame_stack=stack), example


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


def memory(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return 1024 * int(found[1])


def measure(call: str, workload: str, gigabytes: float, folder: Path) -> dict[str, float]:
    """Runs in a process of its own. Each load reads what the save of the same library wrote."""
    buffer, example = settings(workload, gigabytes)
    path, orbax = folder / ("orbax" if "orbax" in call else "ours"), ocp.StandardCheckpointer()
    jax.jit(lambda x: x + 1)(1).block_until_ready()
    size = buffer.nbytes(example)
    if "save" in call:
        shutil.rmtree(path, ignore_errors=True)
        state = filled(buffer, example)
        before = memory("VmRSS") - size
    else:
        device = jax.sharding.NamedSharding(jax.make_mesh((1,), ("x",)), jax.P())
        target = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=device),
            jax.eval_shape(buffer.init, example),
        )
        before = memory("VmRSS")
    jax.clear_caches()
    os.sync()
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    start, blocked = time.perf_counter(), 0.0
    if call == "load":
        jax.block_until_ready(rp.load(path)[1])
    elif call == "orbax load":
        jax.block_until_ready(orbax.restore(path, target))
    elif call == "orbax save":
        orbax.save(path, state)
        orbax.wait_until_finished()
    else:
        saving = rp.save(path, buffer, state, background=call != "save")
        blocked = time.perf_counter() - start
        saving.result()
    seconds = time.perf_counter() - start
    extra = memory("VmHWM") - before - size
    return {"seconds": seconds, "blocked": blocked, "extra": extra, "bytes": size}


def race(
    entries: list[tuple[str, str]], gigabytes: float, rounds: int
) -> dict[tuple[str, str], dict[str, float]]:
    """The medians of each call on each workload."""
    found: dict[tuple[str, str], list[dict[str, float]]] = {entry: [] for entry in entries}
    with tempfile.TemporaryDirectory() as folder:
        for entry in entries * rounds:
            options = ["--gigabytes", str(gigabytes), "--measure", *entry, f"{folder}/{entry[1]}"]
            output = subprocess.check_output([sys.executable, __file__, *options])
            found[entry].append(json.loads(output.splitlines()[-1]))
    return {
        entry: {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        for entry, runs in found.items()
    }


def print_beside_orbax(workload: str, gigabytes: float, rounds: int) -> None:
    found = race([(call, workload) for call in CALLS], gigabytes, rounds)
    for call in (x for x in CALLS if "orbax" not in x):
        ours, theirs = found[call, workload], found[f"orbax {call.split()[-1]}", workload]
        blocked = f", blocking for {ours['blocked']:.1f} s" if "background" in call else ""
        print(
            f"| {workload}, {ours['bytes'] / 1e9:.1f} GB | {call} | {ours['seconds']:.1f} s"
            f"{blocked} | {theirs['seconds']:.1f} s | {ours['seconds'] / theirs['seconds']:.2f} "
            f"| {ours['extra'] / ours['bytes']:.0%} | {theirs['extra'] / ours['bytes']:.0%} |",
            flush=True,
        )


def print_by_envs(rounds: int) -> None:
    workloads = ("8 envs", "8,192 envs")
    found = race([(call, x) for call in ("save", "load") for x in workloads], 0, rounds)
    for call in ("save", "load"):
        few, many = (found[call, x]["seconds"] for x in workloads)
        print(f"{call} of 2**20 steps: {many:.1f} s with 8,192 envs, {many / few:.2f} of 8 envs'")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2.0)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        call, workload, folder = args.measure
        print(json.dumps(measure(call, workload, args.gigabytes, Path(folder))))
        return
    print("| State | Call | Time | Orbax's | Ratio | Memory above the state | Orbax's |")
    print("|---|---|---|---|---|---|---|")
    for workload in ("atari", "vector"):
        print_beside_orbax(workload, args.gigabytes, args.rounds)
    print_by_envs(args.rounds)


if __name__ == "__main__":
    main()
