"""Time to import and export datasets, as envs multiply and episodes shorten, and peak memory.

The Atari dataset's frames are noise, and the LeRobot dataset has two AV1 cameras. Each of them is
imported in a fresh process. Peak memory is the most resident memory above that of the process with
its libraries imported. Those two need Linux, 8 GB of disk, and the `datasets` and `lerobot` extras.
"""

import functools
import operator
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import h5py
import jax
import numpy as np

import jaxreplay as rp
from benchmarks.measuring import Benchmark, Case, in_fresh_process, time_and_memory
from benchmarks.speed.recordings import CAMERA, CAMERAS, write_clip, write_version_2

ENVS = (1, 64, 8192)
FRAME = (84, 84)
EPISODE = 1000
CLIP = 150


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


def separate_episodes(small: bool) -> Case:
    """Each dict, file or group is checked apart, which episodes of one step show best."""
    count = 20 if small else 2000
    table = walks(count, 1)
    episodes = [{name: x[t : t + 1] for name, x in table.items()} for t in range(count)]
    return functools.partial(load, episodes, 1, False)


def _sizes(small: bool) -> tuple[int, tuple[int, ...]]:
    """Returns the number of steps and the numbers of envs."""
    return (200, (1, 2)) if small else (1_000_000, ENVS)


def _imports(small: bool, length: int, compiling: bool) -> Benchmark:
    steps, envs = _sizes(small)
    table = walks(steps, length)
    cases = {str(x): functools.partial(load, table, x, compiling) for x in envs}
    work = f"import {'with' if compiling else 'without'} compiling"
    return Benchmark("flat columns", f"{length}-step episodes", work, cases, (1, 3), not compiling)


def columns(small: bool) -> Iterator[Benchmark]:
    cases = {"1": separate_episodes(small)}
    yield Benchmark("list of dicts", "1-step episodes", "import without compiling", cases, (1, 3))
    yield _imports(small, 50, compiling=True)


def short_episodes(small: bool) -> Iterator[Benchmark]:
    for length, compiling in ((50, False), (1, True), (1, False))[: 1 if small else None]:
        yield _imports(small, length, compiling)
    steps, envs = _sizes(small)
    table = walks(steps, 50)
    loaded = {str(x): rp.load_dataset(table, num_envs=x, progress=False) for x in envs}
    cases = {name: functools.partial(export, *pair) for name, pair in loaded.items()}
    yield Benchmark("flat columns", "50-step episodes", "export", cases, (1, 3))


def main_paths(small: bool) -> Iterator[tuple[str, Case]]:
    table = walks(_sizes(small)[0], 50)
    yield (
        "load_dataset: flat columns, 64 envs",
        functools.partial(load, table, 2 if small else 64, False),
    )
    yield "load_dataset: a list of dicts", separate_episodes(small)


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


def decode(folder: str, image_size: tuple[int, int] | None) -> None:
    """Every video to RGB arrays, which are thrown away, with PyAV on all cores."""
    height, width = image_size or CAMERA
    for path in Path(folder).glob("videos/**/*.mp4"):
        reformat = av.video.reformatter.VideoReformatter().reformat
        resize = {"interpolation": "AREA"} if image_size else {}
        with av.open(str(path)) as container:
            container.streams.video[0].codec_context.thread_type = "AUTO"
            for frame in container.decode(video=0):
                reformat(frame, width, height, "rgb24", **resize).to_ndarray()


def measure(path: str, arguments: dict[str, Any]) -> dict[str, float]:
    """Measures one import. Its "peak" is the memory above the state."""
    jax.jit(lambda x: x + 1)(1).block_until_ready()
    sizes = []

    def work() -> None:
        _, state = rp.load_dataset(path, progress=False, **arguments)
        sizes.extend(x.nbytes for x in jax.tree.leaves(jax.block_until_ready(state)))

    found = time_and_memory(work)
    return found | {"peak": found["peak"] - sum(sizes), "bytes": sum(sizes)}


def frames(small: bool) -> Iterator[Benchmark]:
    for size in (0,) if small else (0.2e9, 2e9):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "data.hdf5")
            write_atari(path, max(round(size / (EPISODE * np.prod(FRAME))), 1))
            arguments = {"frame_stack": rp.FrameStack(4)}
            cases = {
                "jaxreplay": functools.partial(in_fresh_process, measure, str(path), arguments)
            }
            task = f"{path.stat().st_size / 1e9:.1f} GB of HDF5"
            yield Benchmark("Atari stacks", task, "import files", cases, (1, 3), warm_up=False)


def _videos(small: bool, size: tuple[int, int] | None) -> Iterator[Benchmark]:
    """Imports enough episodes for a state of 1 GB, beside only decoding their videos."""
    height, width = size or CAMERA
    episodes = 1 if small else round(1e9 / (CLIP * len(CAMERAS) * height * width * 3))
    run = operator.call if small else in_fresh_process
    with tempfile.TemporaryDirectory() as folder:
        write_version_2(Path(folder), write_clip(Path(folder, "clip.mp4"), CLIP), episodes, CLIP)
        decoding = functools.partial(decode, folder, size)
        cases = {
            "jaxreplay": functools.partial(run, measure, folder, {"image_size": size}),
            "decoding alone": functools.partial(run, time_and_memory, decoding),
        }
        videos = sum(x.stat().st_size for x in Path(folder).glob("videos/**/*.mp4"))
        task = f"{videos / 1e6:,.0f} MB of video, stored as {height} x {width}"
        yield Benchmark("LeRobot", task, "import files", cases, (1, 3), warm_up=False)


def videos(small: bool) -> Iterator[Benchmark]:
    for size in ((32, 32),) if small else (None, (224, 224)):
        yield from _videos(small, size)


def long_videos(small: bool) -> Iterator[Benchmark]:
    yield from _videos(small, (64, 64))
