"""Writes LeRobot datasets of any size, in which one encoded clip stands for every video."""

import json
import os
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

CAMERAS = ("observation.images.top", "observation.images.wrist")
CAMERA = (480, 640)
FPS = 30
VECTORS = ("observation.state", "action")
_COUNTS = ("frame_index", "episode_index", "index", "task_index")


def write_clip(path: Path, frames: int, size: tuple[int, int] = CAMERA) -> Path:
    """A pan over a noisy texture, in LeRobot's default encoding: AV1, keyed every 2 frames."""
    rng, (height, width) = np.random.default_rng(0), size
    scene = av.VideoFrame.from_ndarray(rng.integers(0, 256, (40, 60, 3), np.uint8), "rgb24")
    pixels = scene.reformat(width + 150, height, interpolation="BICUBIC").to_ndarray()
    noise = rng.normal(0, 3, (2 * height, width, 3)).astype(np.float32)
    os.environ["SVT_LOG"] = "1"  # The encoder would print its settings.
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libsvtav1", FPS, {"g": "2", "crf": "30", "preset": "12"})
        codec = stream.codec_context
        codec.height, codec.width, codec.pix_fmt = height, width, "yuv420p"
        for t in range(frames):
            left, top = abs(t % 300 - 150), rng.integers(height)
            noisy = pixels[:, left : left + width] + noise[top : top + height]
            frame = av.VideoFrame.from_ndarray(np.uint8(noisy.clip(0, 255)), "rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def _rows(episodes: range, length: int) -> pa.Table:
    index = np.arange(episodes.start * length, episodes.stop * length)
    values = np.random.default_rng(episodes.start).random(6 * len(index), np.float32)
    columns = dict.fromkeys(VECTORS, pa.FixedSizeListArray.from_arrays(values, 6))
    counts = index % length, index // length, index, 0 * index
    columns |= {"timestamp": np.float32(index % length / FPS)}
    return pa.table(columns | dict(zip(_COUNTS, counts, strict=True)))


def _place(folder: Path, name: str) -> Path:
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    return folder / name


def _write_info(folder: Path, clip: Path, episodes: int, length: int, **entries: str) -> None:
    with av.open(str(clip)) as container:
        codec = container.streams.video[0].codec_context
        camera = {"dtype": "video", "shape": [codec.height, codec.width, 3]}
    features = dict.fromkeys(CAMERAS, camera | {"names": ["height", "width", "channels"]})
    features |= {x: {"dtype": "float32", "shape": [6], "names": None} for x in VECTORS}
    features |= {"timestamp": {"dtype": "float32", "shape": [1], "names": None}}
    features |= {x: {"dtype": "int64", "shape": [1], "names": None} for x in _COUNTS}
    info = {"fps": FPS, "total_episodes": episodes, "total_frames": episodes * length}
    info |= {"total_tasks": 1, "chunks_size": 1000, "features": features}
    _place(folder, "meta/info.json").write_text(json.dumps(info | entries))


def write_version_2(folder: Path, clip: Path, episodes: int, length: int) -> None:
    """Each episode has a Parquet file, and a video for each camera."""
    data = "data/chunk-000/episode_{episode_index:06d}.parquet"
    video = "videos/chunk-000/{video_key}/episode_{episode_index:06d}.mp4"
    paths = {"data_path": data, "video_path": video}
    _write_info(folder, clip, episodes, length, codebase_version="v2.1", **paths)
    lines = (json.dumps({"episode_index": x, "length": length}) for x in range(episodes))
    (folder / "meta/episodes.jsonl").write_text("\n".join(lines))
    (folder / "meta/tasks.jsonl").write_text(json.dumps({"task_index": 0, "task": "pan"}))
    for number in range(episodes):
        rows = _rows(range(number, number + 1), length)
        pq.write_table(rows, _place(folder, data.format(episode_index=number)))
        for name in CAMERAS:
            _place(folder, video.format(video_key=name, episode_index=number)).hardlink_to(clip)


def write_version_3(folder: Path, clip: Path, episodes: int, length: int, per_video: int) -> None:
    """One Parquet file has all rows, and each video has `per_video` episodes."""
    data = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
    video = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
    paths = {"data_path": data, "video_path": video}
    _write_info(folder, clip, episodes, length, codebase_version="v3.0", **paths)
    rows = _rows(range(episodes), length)
    pq.write_table(rows, _place(folder, data.format(chunk_index=0, file_index=0)))

    number, zeros = np.arange(episodes), np.zeros(episodes, int)
    table = {"episode_index": number, "length": zeros + length, "tasks": [["pan"]] * episodes}
    table |= {"dataset_from_index": number * length, "dataset_to_index": (number + 1) * length}
    table |= {"data/chunk_index": zeros, "data/file_index": zeros}
    for name in CAMERAS:
        start = number % per_video * length / FPS
        place = {"chunk_index": zeros, "file_index": number // per_video}
        place |= {"from_timestamp": start, "to_timestamp": start + length / FPS}
        table |= {f"videos/{name}/{key}": x for key, x in place.items()}
        for file in range(-(-episodes // per_video)):
            path = video.format(video_key=name, chunk_index=0, file_index=file)
            _place(folder, path).hardlink_to(clip)
    pq.write_table(pa.table(table), _place(folder, "meta/episodes/chunk-000/file-000.parquet"))
    text = {"name": "task", "field_name": "task", "pandas_type": "unicode", "numpy_type": "object"}
    pandas = {"index_columns": ["task"], "columns": [text | {"metadata": None}]}
    tasks = pa.table({"task_index": [0], "task": ["pan"]}, metadata={"pandas": json.dumps(pandas)})
    pq.write_table(tasks, folder / "meta/tasks.parquet")
