"""Time to import and export datasets, as envs multiply and episodes shorten, and peak memory.

The contenders of each table take turns, and their compilations are included. The last table imports
an Atari dataset whose frames are noise, in a fresh process. Peak memory is the most resident memory
above that of the process with its libraries imported. It needs Linux, and about 8 GB of disk.
"""

from __future__ import annotations

import argparse
import functools
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import h5py
import jax
import numpy as np

import jaxreplay as rp
from benchmarks.timing import Contender, race

CASES = ((1, 50), (64, 50), (8192, 50), (1, 1), (64, 1), (8192, 1))
"""Envs, and steps per episode."""
FRAME = (84, 84)
EPISODE = 1000


def walks(steps: int, length: int) -> dict[str, np.ndarray]:
    """Flat columns of the sizes of HalfCheetah's."""
    rng = np.random.default_rng(0)
    seen = rng.random((steps // length, length + 1, 17), np.float32)
    steps -= steps % length
    return {
        "observations": seen[:, :-1].reshape(steps, 17),
        "next_observations": seen[:, 1:].reshape(steps, 17),
        "actions": rng.random((steps, 6), np.float32),
        "rewards": rng.random(steps, np.float32),
        "terminals": np.zeros(steps, bool),
        "timeouts": np.arange(steps) % length == length - 1,
    }


def load(source: Any, envs: int, compiling: bool = True) -> int:
    if compiling:
        jax.clear_caches()
    buffer, state = rp.load_dataset(source, num_envs=envs, progress=False)
    return int(buffer.size(state))


def export(buffer: rp.Buffer, state: rp.State) -> int:
    return sum(len(episode.reward) for episode in rp.export_episodes(buffer, state))


def report(title: str, contenders: dict[str, Contender], rounds: int) -> None:
    print(f"\n| {title} | Time per step | Over the first row |\n|---|---|---|")
    for name, x in race(contenders, rounds).items():
        print(f"| {name} | {x['us']:.2f} µs | {x['ratio']:.2f} times |", flush=True)


def compare(steps: int, rounds: int) -> None:
    tables = {length: walks(steps, length) for length in {length for _, length in CASES}}
    names = {case: "{:,} envs, episodes of {}".format(*case) for case in CASES}
    for title, compiling in (("Import, compiling", True), ("Import, compiled", False)):
        contenders = {
            name: functools.partial(load, tables[length], envs, compiling)
            for (envs, length), name in names.items()
        }
        report(title, contenders, rounds)
    contenders = {
        name: functools.partial(export, *rp.load_dataset(tables[n], num_envs=envs, progress=False))
        for (envs, n), name in names.items()
    }
    report("Export, compiled", contenders, rounds)

    contenders = {}
    for length in (1000, 50, 1):
        table = walks(min(steps, 2000 * length), length)
        starts = range(0, len(table["rewards"]), length)
        episodes = [{name: x[t : t + length] for name, x in table.items()} for t in starts]
        contenders[f"episodes of {length}"] = functools.partial(load, episodes, 1, False)
    report("Import of a list of dicts, compiled", contenders, rounds)


def write_atari(path: Path, count: int) -> None:
    """Flat columns in HDF5, with every stack written out. Each episode terminates."""
    rng, steps = np.random.default_rng(0), count * EPISODE
    with h5py.File(path, "w") as file:
        column = file.create_dataset("observations", (steps, 4, *FRAME), np.uint8)
        for start in range(0, steps, EPISODE):
            frames = rng.integers(0, 256, (EPISODE + 3, *FRAME), np.uint8)
            stacks = np.lib.stride_tricks.sliding_window_view(frames, 4, axis=0)
            column[start : start + EPISODE] = np.moveaxis(stacks, -1, 1)
        file["actions"], file["rewards"] = np.arange(steps) % 6, np.ones(steps)
        file["terminals"] = np.arange(1, steps + 1) % EPISODE == 0
        file["timeouts"] = np.zeros(steps, bool)


def memory(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return 1024 * int(found[1])


def measure_atari(path: str) -> dict[str, float]:
    """Runs in a process of its own."""
    jax.jit(lambda x: x + 1)(1).block_until_ready()
    before = memory("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    start, cpu = time.perf_counter(), time.process_time()
    _, state = rp.load_dataset(path, frame_stack=rp.FrameStack(4), progress=False)
    jax.block_until_ready(state)
    return {
        "seconds": time.perf_counter() - start,
        "cpu": time.process_time() - cpu,
        "peak": memory("VmHWM") - before,
        "bytes": sum(x.nbytes for x in jax.tree.leaves(state)),
    }


def report_atari(gigabytes: float) -> None:
    print("\n| State | Time | CPU time | Rate | Peak memory above the state |")
    print("|---|---|---|---|---|")
    for size in (gigabytes * 1e8, gigabytes * 1e9):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "data.hdf5")
            write_atari(path, max(round(size / (EPISODE * np.prod(FRAME))), 1))
            command = [sys.executable, "-m", "benchmarks.datasets", "--measure", str(path)]
            x = json.loads(subprocess.check_output(command).splitlines()[-1])
        extra = x["peak"] - x["bytes"]
        print(
            f"| {x['bytes'] / 1e9:.2f} GB | {x['seconds']:.1f} s | {x['cpu']:.1f} s "
            f"| {x['bytes'] / 1e6 / x['seconds']:.0f} MB/s "
            f"| {extra / 1e6:.0f} MB, {extra / x['bytes']:.0%} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000, help="0 skips the comparisons")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--gigabytes", type=float, default=2.0, help="0 skips Atari")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        print(json.dumps(measure_atari(args.measure)))
        return
    if args.steps:
        compare(args.steps, args.rounds)
    if args.gigabytes:
        report_atari(args.gigabytes)


if __name__ == "__main__":
    main()
