"""Time and peak memory to save, load and import an Atari buffer of 2 GB, and of a tenth of that.

Frames are noise, which does not compress. Each measurement has a fresh process, and includes its
compilations. Peak memory is the most resident memory above that of the process with its libraries
imported and no state. It needs Linux, and about 10 GB of disk.
"""

from __future__ import annotations

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

import jaxreplay as rp
from jaxreplay.validation.optional import require

FRAME = (84, 84)
EPISODE = 1000
STACK = rp.FrameStack(4)
TASKS = ("save", "background save", "load", "import")


def episodes(count: int) -> Iterator[np.ndarray]:
    """Each episode's `EPISODE + 1` stacked observations."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        frames = rng.integers(0, 256, (EPISODE + 4, *FRAME), np.uint8)
        yield np.moveaxis(np.lib.stride_tricks.sliding_window_view(frames, 4, axis=0), -1, 1)


def write_dataset(path: Path, count: int) -> None:
    """Flat columns in HDF5, with every stack written out. Each episode terminates."""
    steps = count * EPISODE
    with require("h5py", "datasets").File(path, "w") as file:
        column = file.create_dataset("observations", (steps, 4, *FRAME), np.uint8)
        for i, obs in enumerate(episodes(count)):
            column[i * EPISODE : (i + 1) * EPISODE] = obs[:-1]
        file["actions"], file["rewards"] = np.arange(steps) % 6, np.ones(steps)
        file["terminals"] = np.arange(1, steps + 1) % EPISODE == 0
        file["timeouts"] = np.zeros(steps, bool)


def memory(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return 1024 * int(found[1])


def measure(task: str, folder: Path) -> dict[str, float]:
    """Runs in a process of its own. "import" also leaves the checkpoint that the others read."""
    require("orbax.checkpoint", "checkpoint")
    require("h5py", "datasets")
    jax.jit(lambda x: x + 1)(1).block_until_ready()
    before = memory("VmRSS")
    if "save" in task:
        buffer, state = rp.load(folder / "checkpoint")
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    start, cpu, result = time.perf_counter(), time.process_time(), {}
    if task == "import":
        buffer, state = rp.load_dataset(folder / "data.hdf5", frame_stack=STACK, progress=False)
    elif task == "load":
        buffer, state = rp.load(folder / "checkpoint")
    else:
        saving = rp.save(folder / "checkpoint", buffer, state, background=task != "save")
        result["blocked"] = time.perf_counter() - start
        saving.result()
    jax.block_until_ready(state)
    result |= {
        "seconds": time.perf_counter() - start,
        "cpu": time.process_time() - cpu,
        "peak": memory("VmHWM") - before,
        "bytes": sum(x.nbytes for x in jax.tree.leaves(state)),
    }
    if task == "import":
        rp.save(folder / "checkpoint", buffer, state)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2.0)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        print(json.dumps(measure(args.measure[0], Path(args.measure[1]))))
        return

    print("| Call | State | Time | CPU time | Rate | Peak memory above the state |")
    print("|---|---|---|---|---|---|")
    for size in (args.gigabytes * 1e8, args.gigabytes * 1e9):
        with tempfile.TemporaryDirectory() as folder:
            count = max(round(size / (EPISODE * np.prod(FRAME))), 1)
            write_dataset(Path(folder, "data.hdf5"), count)
            for task in reversed(TASKS):
                command = [sys.executable, __file__, "--measure", task, folder]
                x = json.loads(subprocess.check_output(command).splitlines()[-1])
                blocked = f", blocking for {x['blocked']:.1f} s" if "background" in task else ""
                extra = x["peak"] - x["bytes"]
                print(
                    f"| {task} | {x['bytes'] / 1e9:.2f} GB | {x['seconds']:.1f} s{blocked} "
                    f"| {x['cpu']:.1f} s | {x['bytes'] / 1e6 / x['seconds']:.0f} MB/s "
                    f"| {extra / 1e6:.0f} MB, {extra / x['bytes']:.0%} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
