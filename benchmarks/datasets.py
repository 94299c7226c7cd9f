"""Time to import and export datasets, as envs multiply and episodes shorten, and peak memory.

The contenders of each row take turns. The last two tables import an Atari dataset whose frames are
noise, and a LeRobot dataset of two AV1 cameras, each in a fresh process. Peak memory is the most
resident memory above that of the process with its libraries imported. It needs Linux, and about
8 GB of disk. It also needs the `datasets` and `lerobot` extras.
"""

from __future__ import annotations

import argparse
import functools
import json
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import av
import h5py
import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import jaxreplay as rp
from benchmarks.timing import Contender, race

ENVS = (1, 64, 8192)
FRAME = (84, 84)
EPISODE = 1000
CAMERAS = ("observation.images.top", "observation.images.wrist")
CAMERA = (480, 640)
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


def report(title: str, contenders: dict[str, Contender], rounds: int) -> None:
    """One row: the first contender's time per step, and the others' over it."""
    first, *others = race(contenders, rounds).values()
    ratios = " | ".join(f"{x['ratio']:.2f} times" for x in others)
    print(f"| {title} | {first['us']:.2f} µs | {ratios} |", flush=True)


def compare_envs(steps: int, rounds: int) -> None:
    print("| Work | Time per step, 1 env |", *(f"{envs:,} envs |" for envs in ENVS[1:]))
    print("|---" * (len(ENVS) + 1) + "|")
    for length, compiling in ((50, True), (50, False), (1, True), (1, False)):
        table = walks(steps, length)
        contenders = {str(x): functools.partial(load, table, x, compiling) for x in ENVS}
        title = f"Import of {length}-step episodes, {'with' if compiling else 'without'} compiling"
        report(title, contenders, rounds)
    table = walks(steps, 50)
    contenders = {
        str(x): functools.partial(export, *rp.load_dataset(table, num_envs=x, progress=False))
        for x in ENVS
    }
    report("Export of 50-step episodes", contenders, rounds)


def report_separate_episodes(rounds: int) -> None:
    """Each dict, file or group is checked apart, which single steps show best."""
    table = walks(2000, 1)
    episodes = [{name: x[t : t + 1] for name, x in table.items()} for t in range(2000)]
    (x,) = race({"list": functools.partial(load, episodes, 1, False)}, rounds).values()
    print(f"\nA list of dicts takes {x['us'] / 1000:.2f} ms for each episode.")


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


def write_lerobot(folder: Path, episodes: int) -> None:
    """Version 2.1, with LeRobot's default encoding. Each video is one pan over a noisy texture."""
    rng, (height, width) = np.random.default_rng(0), CAMERA
    scene = av.VideoFrame.from_ndarray(rng.integers(0, 256, (40, 60, 3), np.uint8), "rgb24")
    pixels = scene.reformat(width + CLIP, height, interpolation="BICUBIC").to_ndarray()
    with av.open(str(clip := folder / "clip.mp4"), "w") as container:
        stream = container.add_stream("libsvtav1", 30, {"g": "2", "crf": "30", "preset": "12"})
        codec = stream.codec_context
        codec.height, codec.width, codec.pix_fmt = height, width, "yuv420p"
        for t in range(CLIP):
            noisy = pixels[:, t : t + width] + rng.normal(0, 3, (*CAMERA, 3))
            frame = av.VideoFrame.from_ndarray(np.uint8(noisy.clip(0, 255)), "rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    for name in ("meta", "data/chunk-000", "videos"):
        (folder / name).mkdir(parents=True)
    for episode in range(episodes):
        table = {name: rng.random((CLIP, 6)).tolist() for name in ("observation.state", "action")}
        table |= {"timestamp": np.arange(CLIP) / 30, "task_index": [0] * CLIP}
        table |= {"episode_index": [episode] * CLIP}
        pq.write_table(pa.table(table), folder / f"data/chunk-000/episode_{episode:06}.parquet")
        for name in CAMERAS:
            shutil.copy(clip, folder / f"videos/{name}-{episode}.mp4")
    info = {"codebase_version": "v2.1", "fps": 30, "total_frames": episodes * CLIP}
    info |= {"chunks_size": 1000, "video_path": "videos/{video_key}-{episode_index}.mp4"}
    info |= {"features": {name: {"dtype": "video"} for name in CAMERAS}}
    (folder / "meta/info.json").write_text(json.dumps(info))


def decode(folder: str, image_size: list[int] | None = None) -> None:
    """Every video to RGB arrays, which are thrown away, with PyAV on all cores."""
    height, width = image_size or CAMERA
    for path in Path(folder).glob("videos/*.mp4"):
        reformat = av.video.reformatter.VideoReformatter().reformat
        resize = {"interpolation": "AREA"} if image_size else {}
        with av.open(str(path)) as container:
            container.streams.video[0].codec_context.thread_type = "AUTO"
            for frame in container.decode(video=0):
                reformat(frame, width, height, "rgb24", **resize).to_ndarray()


def memory(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return 1024 * int(found[1])


def measure(work: str, path: str, arguments: dict[str, Any]) -> dict[str, float]:
    """Runs in a process of its own."""
    jax.jit(lambda x: x + 1)(1).block_until_ready()
    before = memory("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    start, cpu = time.perf_counter(), time.process_time()
    if work == "decode":
        state = decode(path, **arguments)
    else:
        stack = rp.FrameStack(4) if work == "atari" else None
        _, state = rp.load_dataset(path, frame_stack=stack, progress=False, **arguments)
    jax.block_until_ready(state)
    return {
        "seconds": time.perf_counter() - start,
        "cpu": time.process_time() - cpu,
        "peak": memory("VmHWM") - before,
        "bytes": sum(x.nbytes for x in jax.tree.leaves(state)),
    }


def measured(work: str, path: Path, **arguments: Any) -> dict[str, float]:
    job = json.dumps([work, str(path), arguments])
    command = [sys.executable, "-m", "benchmarks.datasets", "--measure", job]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


def report_lerobot(gigabytes: float, rounds: int) -> None:
    print(
        "\n| Cameras | Videos | State | Time | Speed over decoding alone | Peak above the state |"
    )
    print("|---" * 6 + "|")
    for size in (None, (224, 224), (64, 64)):
        height, width = size or CAMERA
        episodes = round(gigabytes * 1e9 / (CLIP * len(CAMERAS) * height * width * 3))
        with tempfile.TemporaryDirectory() as folder:
            write_lerobot(Path(folder), max(episodes, 1))
            videos = sum(x.stat().st_size for x in Path(folder).glob("videos/*"))
            runs = [
                [measured(work, Path(folder), image_size=size) for work in ("lerobot", "decode")]
                for _ in range(rounds)
            ]
        seconds = statistics.median(ours["seconds"] for ours, _ in runs)
        speed = statistics.median(alone["seconds"] / ours["seconds"] for ours, alone in runs)
        state = runs[0][0]["bytes"]
        extra = max(ours["peak"] for ours, _ in runs) - state
        print(
            f"| {CAMERA[0]}x{CAMERA[1]} as {height}x{width} | {videos / 1e9:.2f} GB "
            f"| {state / 1e9:.2f} GB | {seconds:.1f} s | {speed:.0%} "
            f"| {extra / 1e6:.0f} MB, {extra / state:.0%} |",
            flush=True,
        )


def report_atari(gigabytes: float) -> None:
    print("\n| State | Time | CPU time | Rate | Peak memory above the state |")
    print("|---|---|---|---|---|")
    for size in (gigabytes * 1e8, gigabytes * 1e9):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "data.hdf5")
            write_atari(path, max(round(size / (EPISODE * np.prod(FRAME))), 1))
            x = measured("atari", path)
        extra = x["peak"] - x["bytes"]
        print(
            f"| {x['bytes'] / 1e9:.2f} GB | {x['seconds']:.1f} s | {x['cpu']:.1f} s "
            f"| {x['bytes'] / 1e6 / x['seconds']:.0f} MB/s "
            f"| {extra / 1e6:.0f} MB, {extra / x['bytes']:.0%} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("envs", "atari", "lerobot"))
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--gigabytes", type=float, help="of the state: 2 for Atari, 1 for LeRobot")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        print(json.dumps(measure(*json.loads(args.measure))))
        return
    if args.only in (None, "envs"):
        compare_envs(args.steps, args.rounds)
        report_separate_episodes(args.rounds)
    if args.only in (None, "atari"):
        report_atari(args.gigabytes or 2)
    if args.only in (None, "lerobot"):
        report_lerobot(args.gigabytes or 1, args.rounds)


if __name__ == "__main__":
    main()
