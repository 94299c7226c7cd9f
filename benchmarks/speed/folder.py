"""DreamerV3's replay of 5,000,000 steps in a folder: opening, memory, disk, batches and flushes.

Only 39,936 steps are added, which a buffer in memory and TorchRL's `LazyMemmapStorage` store too.
TorchRL is given the addresses of its sequences, which can only favour it. Before a cold batch, the
files are dropped from the page cache. It needs Linux, and 5 GB on the disk that TMPDIR names.
"""

import contextlib
import ctypes
import functools
import importlib.util
import itertools
import math
import mmap
import os
import resource
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np

import jaxreplay as rp
from benchmarks.measuring import Benchmark, Case, Figures, Job, memory, repeated, time_case
from benchmarks.workloads import VECTOR, stream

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


def buffer_of(small: bool) -> rp.Buffer:
    return rp.Buffer(2**12 if small else CAPACITY, ENVS, view=VIEW)


def disk(folder: Path) -> int:
    return sum(512 * x.stat().st_blocks for x in folder.iterdir())


def microseconds(work: Callable[[], object], times: int = 1) -> float:
    return time_case(repeated(work, times))["us"]


def write_back(replay: rp.Replay) -> None:
    batch = replay.sample(ROWS)
    replay.write(batch, {"extras": batch.data.extras})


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


def bytes_read_from_disk() -> int:
    return 512 * resource.getrusage(resource.RUSAGE_SELF).ru_inblock


def scattered_rows(small: bool, root: Path) -> Iterator[Benchmark]:
    """Single steps from all over a file that is not in the page cache."""
    steps, blocks = block_of_steps().replace(extras=None), 5 if small else 400
    with rp.Replay(rp.Buffer(blocks * BLOCK * ENVS, ENVS), seed=0, folder=root) as replay:
        repeated(lambda: replay.extend(steps), blocks)()
        replay.flush()
        own = sum(x.nbytes for x in jax.tree.leaves(replay.sample(32).data))

        def cold() -> dict[str, float]:
            drop_from_cache(root)
            before, time = bytes_read_from_disk(), microseconds(lambda: replay.sample(32))
            return {"us": time, "read": (bytes_read_from_disk() - before) / own}

        task = "32 single steps with 64 x 64 images, from the disk"
        yield Benchmark("images", task, "batch", {"folder": cold}, (9, 9), False)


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


def fill_and_sample(small: bool, root: Path) -> Iterator[Benchmark | Figures]:
    steps, ours, blocks = block_of_steps(), root / "ours", 5 if small else 156
    buffer, count = buffer_of(small), blocks * BLOCK * ENVS
    example = jax.tree.map(lambda x: x[0, 0], steps)
    step_bytes = sum(x.nbytes for x in jax.tree.leaves(example.replace(next_obs=None)))
    found = {"capacity": buffer.capacity, "in_memory": buffer.nbytes(example)}
    found |= {"steps": count, "data": count * step_bytes}
    jax.devices()
    with rp.Replay(buffer, seed=0, folder=ours) as replay:
        found |= {"create_us": microseconds(lambda: replay.init(example)), "empty": disk(ours)}
        replay.extend(steps)
        found["step_us"] = microseconds(lambda: replay.extend(steps), blocks - 1) / (BLOCK * ENVS)
        found["flush_us"] = microseconds(replay.flush)
    found["disk"] = disk(ours)

    jax.clear_caches()
    start = time.perf_counter()
    with rp.Replay(buffer, folder=ours) as replay:
        assert len(replay) == count
        found |= {"reopen_us": (time.perf_counter() - start) * 1e6, "peak": memory("VmHWM")}
        repeated(lambda: replay.sample(ROWS), 20)()
        found["after_sampling"] = memory("RssAnon")
        yield Figures("DreamerV3", "sequences", "folder", {"folder": found})

        in_memory = rp.Replay(rp.Buffer(count, ENVS, view=VIEW).on(jax.devices("cpu")[0]), seed=0)
        repeated(lambda: in_memory.extend(steps), blocks)()
        samplers = {"memory": lambda: in_memory.sample(ROWS), "folder": lambda: replay.sample(ROWS)}
        folders = {"folder": ours}
        if importlib.util.find_spec("torchrl"):
            folders["TorchRL"] = root / "torchrl"
            samplers["TorchRL"] = torchrl(folders["TorchRL"], steps, blocks)
        for sample in samplers.values():
            repeated(sample, 3 * count // (ROWS * LENGTH))()
        cases = {name: repeated(sample, 5) for name, sample in samplers.items()}
        yield Benchmark("DreamerV3", "A batch from the page cache", "batch", cases)

        def cold(name: str) -> dict[str, float]:
            drop_from_cache(folders[name])
            before, time = bytes_read_from_disk(), microseconds(samplers[name])
            read = bytes_read_from_disk() - before
            return {"us": time, "read": read / (ROWS * LENGTH * step_bytes)}

        cases = {name: functools.partial(cold, name) for name in folders}
        yield Benchmark("DreamerV3", "A batch from the disk", "batch", cases, (9, 9), False)
        write_back(replay)
        cases = {"folder": repeated(lambda: write_back(replay), 1 if small else 20)}
        task = "A batch and a `write` of its latents, with their flushes"
        yield Benchmark("DreamerV3", task, "batch", cases, (1, 3), False)


def flushing_cases(
    replay: rp.Replay, add: Callable[[], None], steps: int, calls: float, seconds: float
) -> dict[str, Case]:
    """Adds for so many `calls` or `seconds`, with automatic flushing held off and then on.

    Both cases use the same replay. Each ends with a flush that is not timed, so that it leaves no
    writing to slow the other's turn.
    """

    def case(context: Callable[[], contextlib.AbstractContextManager[None]]) -> dict[str, float]:
        with context():
            made, start = 0, time.perf_counter()
            while made < calls and time.perf_counter() - start < seconds:
                add()
                made += 1
            len(replay)
            spent = time.perf_counter() - start
        replay.flush()
        return {"us": spent / made * 1e6, "steps": steps}

    add()
    replay.flush()
    # No public setting turns automatic flushing off.
    contexts = {"held off": replay._all_or_nothing, "automatic": contextlib.nullcontext}
    return {name: functools.partial(case, context) for name, context in contexts.items()}


@contextlib.contextmanager
def vector_folder(small: bool, path: Path) -> Iterator[tuple[rp.Replay, Callable[[], None]]]:
    """Opens a replay of the vector workload, and gives a function that adds its next step."""
    workload = VECTOR.sized(small)
    block = stream(workload)
    rows = [jax.tree.map(lambda x, t=t: x[t], block) for t in range(workload.period)]
    steps = itertools.cycle(rows)
    with rp.Replay(rp.Buffer(workload.capacity, workload.envs), folder=path) as replay:
        yield replay, lambda: replay.add(next(steps))


def flushing(small: bool, root: Path) -> Iterator[Benchmark]:
    """A flush begins 5 s after a change or after 268 MB of changes, so each turn exceeds one."""
    benchmark = functools.partial(Benchmark, work="flushing", rounds=(3, 6), warm_up=False)
    with vector_folder(small, root / "vector") as (replay, add):
        cases = flushing_cases(replay, add, replay.buffer.num_envs, math.inf, 0.1 if small else 6)
        yield benchmark("vector", "add", cases=cases)
    with rp.Replay(buffer_of(small), folder=root / "dreamer") as replay:
        extend = functools.partial(replay.extend, block_of_steps())
        cases = flushing_cases(replay, extend, BLOCK * ENVS, 1 if small else 48, math.inf)
        yield benchmark("DreamerV3", "extend", cases=cases, rounds=(3, 3))


def suite(small: bool) -> list[Job]:
    def job(benchmarks: Callable[..., Iterator[Benchmark]]) -> Iterator[Benchmark]:
        with tempfile.TemporaryDirectory() as root:
            yield from benchmarks(small, Path(root).resolve())

    return [functools.partial(job, x) for x in (fill_and_sample, scattered_rows, flushing)]


def main_paths(small: bool) -> Iterator[tuple[str, Case]]:
    """Each chunk of changes ends with a flush, so that no thread writes in the other's turn."""

    def flushed(replay: rp.Replay, work: Callable[[], object], times: int) -> Case:
        def case() -> int:
            repeated(work, times)()
            replay.flush()
            return times

        return case

    with tempfile.TemporaryDirectory() as root:
        with vector_folder(small, Path(root, "vector")) as (replay, add):
            yield "Folder: add and flush", flushed(replay, add, 2 if small else 200)
        with rp.Replay(buffer_of(small), seed=0, folder=Path(root, "dreamer")) as replay:
            extend = functools.partial(replay.extend, block_of_steps())
            yield "Folder: extend and flush", flushed(replay, extend, 5)
            yield "Folder: sample", repeated(lambda: replay.sample(ROWS), 5)
