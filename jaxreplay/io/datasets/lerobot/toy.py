"""Writes a small LeRobot dataset, with which the manual and the notebook run on any machine."""

import json
import os
from pathlib import Path

import numpy as np

from jaxreplay.io.datasets.lerobot.decoders import import_av
from jaxreplay.validation.settings import require

_FPS, _SIDE, _SPEED = 10, 96, 0.03
_CAMERA = "observation.images.top"
_DOTS = {"red": (220, 50, 50), "blue": (50, 90, 220)}
_DATA = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
_VIDEO = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"


def write_toy_dataset(folder: str | os.PathLike[str], episodes: int = 20, seed: int = 0) -> Path:
    """Records a white gripper that moves to a red or a blue dot, in a new folder, and returns that.

    The state is the gripper's position, and the action is its velocity. Only the camera shows where
    the dots are, and only the task says which is the target.
    """
    folder, rng = Path(folder), np.random.default_rng(seed)
    (folder / "meta").mkdir(parents=True)
    lengths = [_write_episode(folder, number, rng) for number in range(episodes)]
    vector = {"dtype": "float32", "shape": [2]}
    features = {"observation.state": vector, "action": vector}
    features[_CAMERA] = {"dtype": "video", "shape": [_SIDE, _SIDE, 3]}
    info = {"codebase_version": "v2.1", "fps": _FPS, "features": features, "chunks_size": 1000}
    info |= {"total_frames": sum(lengths), "data_path": _DATA, "video_path": _VIDEO}
    listed = [{"episode_index": i, "length": x} for i, x in enumerate(lengths)]
    tasks = [{"task_index": i, "task": f"reach the {x} dot"} for i, x in enumerate(_DOTS)]
    (folder / "meta/info.json").write_text(json.dumps(info))
    (folder / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, listed)))
    (folder / "meta/tasks.jsonl").write_text("\n".join(map(json.dumps, tasks)))
    return folder


def _write_episode(folder: Path, number: int, rng: np.random.Generator) -> int:
    start, *dots = rng.uniform(0.1, 0.9, (1 + len(_DOTS), 2))
    task = number % len(_DOTS)
    length = 2 + int(np.linalg.norm(dots[task] - start) / _SPEED)
    path = np.linspace(start, dots[task], length + 1, dtype=np.float32)
    columns = {"observation.state": list(path[:-1]), "action": list(np.diff(path, axis=0) * _FPS)}
    counts = {"episode_index": [number] * length, "task_index": [task] * length}

    place = {"episode_chunk": number // 1000, "episode_index": number, "video_key": _CAMERA}
    data, video = (folder / x.format(**place) for x in (_DATA, _VIDEO))
    for file in (data, video):
        file.parent.mkdir(parents=True, exist_ok=True)
    timestamps = {"timestamp": np.arange(length) / _FPS}
    table = require("pyarrow", "lerobot").table(columns | counts | timestamps)
    require("pyarrow.parquet", "lerobot").write_table(table, data)
    _write_video(video, [_picture(dots, position) for position in path[:-1]])
    return length


def _picture(dots: list[np.ndarray], gripper: np.ndarray) -> np.ndarray:
    picture = np.full((_SIDE, _SIDE, 3), 60, np.uint8)
    y, x = np.indices((_SIDE, _SIDE)) / _SIDE
    for centre, colour in zip([*dots, gripper], [*_DOTS.values(), (255, 255, 255)], strict=True):
        picture[np.hypot(x - centre[0], y - centre[1]) < 0.07] = colour
    return picture


def _write_video(path: Path, pictures: list[np.ndarray]) -> None:
    av = import_av()
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", _FPS, {"g": "2"})
        stream.codec_context.height = stream.codec_context.width = _SIDE
        for picture in pictures:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
        container.mux(stream.encode())
