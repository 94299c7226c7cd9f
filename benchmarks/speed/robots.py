"""Training straight from a LeRobot dataset's videos: batches a second, opening time and memory.

A batch has 64 rows, each with 2 frames of two 480 x 640 cameras, resized to 224 x 224, and 16
actions. LeRobot's own loader is measured if `lerobot[dataset]` is installed, with the FFmpeg
libraries that TorchCodec needs. Memory and open files need Linux.
"""

import contextlib
import functools
import importlib.metadata
import operator
import os
import tempfile
import threading
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import av
import jax
import numpy as np

import jaxreplay as rp
from benchmarks.measuring import Benchmark, Case, Figures, NotRun, in_fresh_process, memory
from benchmarks.speed import recordings
from benchmarks.speed.recordings import CAMERAS, FPS

HISTORY, CHUNK, IMAGE_SIZE = (-1, 0), range(16), (224, 224)
VIEW = rp.Window({"obs": HISTORY, "action": CHUNK})
CORES = os.cpu_count() or 1
PER_VIDEO = 4


class Work(NamedTuple):
    """One timed epoch, over a dataset that has just that many rows."""

    folder: Path
    episodes: int
    length: int
    batch_size: int

    @property
    def rows(self) -> int:
        return self.episodes * self.length

    @property
    def batches(self) -> int:
        return self.rows // self.batch_size


def ours(work: Work, stack: contextlib.ExitStack) -> Case:
    source = rp.LeRobot(work.folder, IMAGE_SIZE)
    replay = stack.enter_context(rp.Replay(rp.Buffer(work.rows, view=VIEW), seed=0))
    rp.load_dataset(source, replay, decode=False, progress=False)

    def epoch() -> int:
        batches = replay.batches(work.batch_size, CORES, epochs=1, transform=source.decode)
        return sum(1 for _ in map(jax.block_until_ready, batches))

    return epoch


def decoding_alone(work: Work, stack: contextlib.ExitStack) -> Case:
    """The seeks and frames of an epoch, on a thread per core, with no conversion to RGB."""
    threads, local = stack.enter_context(ThreadPoolExecutor(CORES)), threading.local()
    path, rng = str(next(work.folder.glob("videos/**/*.mp4"))), np.random.default_rng(0)

    def decode(frame: int) -> None:
        if not hasattr(local, "video"):
            local.video = stack.enter_context(av.open(path))
            local.video.streams.video[0].codec_context.thread_count = 1
        stream, first = local.video.streams.video[0], frame - bool(frame % work.length)
        local.video.seek(round(first / FPS / stream.time_base), stream=stream)
        next(x for x in local.video.decode(stream) if round(x.time * FPS) >= frame)

    def epoch() -> int:
        frames = rng.integers(0, PER_VIDEO * work.length, work.rows * len(CAMERAS))
        list(threads.map(decode, frames.tolist()))
        return work.batches

    return epoch


def lerobots(work: Work, workers: int) -> Case:
    """With TorchCodec, uint8 pictures, and workers that keep their decoders between epochs."""
    os.environ["HF_HUB_OFFLINE"], os.environ["HF_HOME"] = "1", str(work.folder / "cache")
    import torch
    from lerobot.datasets.lerobot_dataset import LeRobotDataset
    from torchvision.transforms import v2

    offsets = dict.fromkeys((*CAMERAS, "observation.state"), HISTORY) | {"action": CHUNK}
    dataset = LeRobotDataset(
        "local/pans",
        root=work.folder,
        delta_timestamps={name: [k / FPS for k in x] for name, x in offsets.items()},
        image_transforms=v2.Resize(IMAGE_SIZE),
        video_backend="torchcodec",
        return_uint8=True,
    )
    warnings.filterwarnings("ignore", "This DataLoader will create")
    loader = torch.utils.data.DataLoader(
        dataset,
        work.batch_size,
        shuffle=True,
        num_workers=workers,
        persistent_workers=True,
        multiprocessing_context="spawn",  # JAX's threads do not survive a fork.
    )
    return lambda: sum(1 for _ in loader)


def batches(small: bool) -> Iterator[Benchmark]:
    """Each case is a whole epoch, so nothing decodes ahead while another is timed.

    The epoch's batches divide evenly among the workers of each setting of LeRobot's loader.
    """
    with tempfile.TemporaryDirectory() as root, contextlib.ExitStack() as stack:
        work = Work(Path(root), *((4, 20, 16) if small else (6 * CORES, 64, 64)))
        size = (64, 64) if small else recordings.CAMERA
        clip = recordings.write_clip(work.folder / "clip.mp4", PER_VIDEO * work.length, size)
        recordings.write_version_3(work.folder, clip, work.episodes, work.length, PER_VIDEO)
        cases = {"jaxreplay": ours(work, stack), "decoding alone": decoding_alone(work, stack)}
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            name = f"LeRobot {importlib.metadata.version('lerobot')}"
            for workers in dict.fromkeys((CORES, 3 * CORES // 2, 2 * CORES)):
                cases[f"{name}, {workers} workers"] = lerobots(work, workers)
        yield Benchmark("LeRobot", "batches from video", "epoch", cases, (5, 5))


def open_and_sample(folder: str, rows: int, batches: int) -> dict[str, float]:
    """Loads with `decode=False`, and samples. "peak" is all of the process's resident memory."""
    if not (descriptors := Path("/proc/self/fd")).exists():
        raise NotRun("counting open files needs Linux")
    start = time.perf_counter()
    source = rp.LeRobot(folder, IMAGE_SIZE)
    with rp.Replay(rp.Buffer(rows, view=VIEW), seed=0) as replay:
        rp.load_dataset(source, replay, decode=False, progress=False)
        seconds, most_open = time.perf_counter() - start, 0
        for _, batch in zip(
            range(batches), replay.batches(64, transform=source.decode), strict=False
        ):
            jax.block_until_ready(batch)
            most_open = max(most_open, len(os.listdir(descriptors)))
    return {"us": 1e6 * seconds, "peak": memory("VmHWM"), "open_files": most_open}


def _figures(folder: Path, rows: int, small: bool) -> dict[str, Any]:
    run = operator.call if small else in_fresh_process
    found = run(open_and_sample, str(folder), rows, 1 if small else 40)
    return found | {"rows": rows, "videos": len(list(folder.glob("videos/**/*.mp4")))}


def scale(small: bool) -> Iterator[Figures]:
    """A million rows in 2,000 videos, in a fresh process. The time includes compiling."""
    episodes, length, size = (2, 20, (64, 64)) if small else (1000, 1000, recordings.CAMERA)
    writers = {
        "2.1": recordings.write_version_2,
        "3.0": functools.partial(recordings.write_version_3, per_video=1),
    }
    with tempfile.TemporaryDirectory() as root:
        clip = recordings.write_clip(Path(root, "clip.mp4"), length, size)
        for version, write in writers.items():
            write(folder := Path(root, version), clip, episodes, length)
            results = {"jaxreplay": _figures(folder, episodes * length, small)}
            yield Figures("LeRobot", f"version {version}", "open and sample", results)
