"""DreamerV3's replay of 5,000,000 steps in a folder: opening, memory, disk and batches of 16 x 64.

Only `--steps` are added, which a buffer in memory and TorchRL's `LazyMemmapStorage` hold too.
TorchRL is given the addresses of its sequences, which can only favour it. Before a cold batch, the
files are dropped from the page cache. It needs Linux, and about 130 kB of disk for each step.
"""

import argparse
import ctypes
import importlib.util
import mmap
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

import jaxreplay as rp
from benchmarks.timing import race

CAPACITY, ENVS, ROWS, LENGTH = 5_000_000, 16, 16, 64
VIEW = rp.Sequences(LENGTH, next_obs=False)
BLOCK = 16
"""Steps of each env in one `extend`."""


def block_of_steps() -> rp.Transition:
    """`[BLOCK, ENVS]` steps, whose last `next_obs` is their first `obs`."""
    rng, lead = np.random.default_rng(0), (BLOCK, ENVS)
    obs, no = rng.integers(0, 256, (*lead, 64, 64, 3), np.uint8), np.zeros(lead, bool)
    latent = {
        "deter": rng.random((*lead, 8192), np.float32),
        "stoch": rng.random((*lead, 32, 64), np.float32),
    }
    action, reward = np.zeros(lead, np.int32), np.zeros(lead, np.float32)
    return rp.Transition(obs, action, reward, no, no, np.roll(obs, -1, 0), extras=latent)


def memory(field: str) -> str:
    (size,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return f"{int(size) * 1024 / 1e9:.2f} GB"


def disk(folder: Path) -> str:
    return f"{sum(512 * x.stat().st_blocks for x in folder.iterdir()) / 1e9:.3f} GB"


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - start


def drop_from_cache(folder: Path) -> None:
    """Linux keeps a page that is mapped or dirty, so they are first unmapped and written."""
    madvise = ctypes.CDLL(None).madvise
    for line in Path("/proc/self/maps").read_text().splitlines():
        if f"{folder}/" in line:
            start, stop = (int(x, 16) for x in line.split()[0].split("-"))
            madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)
    for path in filter(Path.is_file, folder.rglob("*")):
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def torchrl(folder: Path, steps: rp.Transition, blocks: int) -> Callable[[], object]:
    """Fills its storage env after env, so that a sequence is contiguous, as ours is."""
    from tensordict import TensorDict
    from torchrl.data import LazyMemmapStorage, ReplayBuffer

    fields = {"obs": steps.obs, "action": steps.action, "reward": steps.reward, **steps.extras}
    fields = {name: x.reshape(BLOCK * ENVS, *x.shape[2:]) for name, x in fields.items()}
    size, rng = blocks * BLOCK * ENVS, np.random.default_rng(0)
    buffer = ReplayBuffer(storage=LazyMemmapStorage(size, scratch_dir=str(folder)))
    for _ in range(blocks):
        buffer.extend(TensorDict(fields, [BLOCK * ENVS]))

    def sample() -> object:
        index = rng.integers(size - LENGTH, size=(ROWS, 1)) + np.arange(LENGTH)
        return [x.numpy() for x in buffer[index.ravel()].values()]

    return sample


def measure(root: Path, blocks: int) -> None:
    steps, ours, count = block_of_steps(), root / "ours", blocks * BLOCK * ENVS
    example = jax.tree.map(lambda x: x[0, 0], steps)
    buffer = rp.Buffer(CAPACITY, ENVS, view=VIEW)
    jax.devices()
    with rp.Replay(buffer, seed=0, folder=ours) as replay:
        print(f"In memory it would take {buffer.nbytes(example) / 1e9:.0f} GB.")
        print(f"Created in {seconds(lambda: replay.init(example)):.2f} s, on {disk(ours)} of disk.")
        replay.extend(steps)
        spent = sum(seconds(lambda: replay.extend(steps)) for _ in range(blocks - 1))
        print(f"Added {count - BLOCK * ENVS:,} steps at {(count - BLOCK * ENVS) / spent:,.0f}/s.")
        print(f"Flushed in {seconds(replay.flush):.2f} s.")
    data = count * sum(x.nbytes for x in jax.tree.leaves(example.replace(next_obs=None)))
    print(f"{count:,} steps of {data / 1e9:.3f} GB take {disk(ours)} of disk.")

    jax.clear_caches()
    start = time.perf_counter()
    with rp.Replay(buffer, folder=ours) as replay:
        print(f"Reopened with {len(replay):,} steps in {time.perf_counter() - start:.2f} s.")
        print(f"Peak resident memory so far: {memory('VmHWM')}.")
        for _ in range(20):
            replay.sample(ROWS)
        print(f"After 20 batches, beside the page cache: {memory('RssAnon')}.")

        in_memory = rp.Replay(rp.Buffer(count, ENVS, view=VIEW).on(jax.devices("cpu")[0]), seed=0)
        for _ in range(blocks):
            in_memory.extend(steps)
        samplers = {"memory": lambda: in_memory.sample(ROWS), "folder": lambda: replay.sample(ROWS)}
        folders = {"folder": ours}
        if importlib.util.find_spec("torchrl"):
            folders["TorchRL"] = root / "torchrl"
            samplers["TorchRL"] = torchrl(folders["TorchRL"], steps, blocks)

        def batches(sample: Callable[[], object], number: int = 5) -> int:
            for _ in range(number):
                jax.block_until_ready(sample())
            return number

        for sample in samplers.values():
            batches(sample, 3 * count // (ROWS * LENGTH))
        warm = race({name: lambda x=x: batches(x) for name, x in samplers.items()})
        for name, x in warm.items():
            print(f"Warm, {name}: {x['us'] / 1e3:.1f} ms, {1 / x['ratio']:.0%} of memory's speed.")
        cold: dict[str, list[float]] = {name: [] for name in folders}
        for _ in range(9):
            for name, folder in folders.items():
                drop_from_cache(folder)
                cold[name].append(seconds(samplers[name]))
        for name, times in cold.items():
            print(f"Cold, {name}: {statistics.median(times) * 1e3:.0f} ms.")

        def write_back() -> None:
            batch = replay.sample(ROWS)
            replay.write(batch, {"extras": batch.data.extras})

        write_back()
        each = seconds(lambda: [write_back() for _ in range(20)]) / 20
        print(f"A batch and a write of its latents, with their flushes: {each * 1e3:.0f} ms.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40_000)
    parser.add_argument("--disk", help="a folder on the disk to measure; by default, the temporary")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.disk) as root:
        measure(Path(root).resolve(), max(arguments.steps // (BLOCK * ENVS), 8))


if __name__ == "__main__":
    main()
