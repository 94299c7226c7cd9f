"""Reads a LeRobot dataset: a table for each of its Parquet files, with its cameras."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxreplay.io.datasets import parquet
from jaxreplay.io.datasets.cameras import Camera, Images, Video
from jaxreplay.io.datasets.columns import problem, reading
from jaxreplay.io.datasets.files import natural_order
from jaxreplay.io.datasets.tables import Origin

_VERSIONS = ("v2.0", "v2.1", "v3.0")


def is_at(folder: Path) -> bool:
    return (folder / "meta/info.json").is_file()


class Dataset:
    """Making it reads the metadata, and checks that the Parquet files hold every frame."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._label = folder.absolute(), f"'{folder}'"
        with self._metadata():
            self._info = info = json.loads((folder / "meta/info.json").read_bytes())
            version, storage = info["codebase_version"], info.get("storage_format") or "lerobot"
            if version not in _VERSIONS or storage != "lerobot":
                raise problem(
                    self._label,
                    f"the dataset is of version {version}, stored as {storage!r}. Convert it with "
                    f"LeRobot to Parquet and MP4 files of one of the versions {_VERSIONS}.",
                )
            self._files = sorted(self._folder.glob("data/*/[!.]*.parquet"), key=natural_order)
            self._rows = 0
            for path in self._files:
                with parquet.file_at(path) as file:
                    self._rows += file.metadata.num_rows
            if self._rows != info["total_frames"]:
                raise problem(
                    self._label,
                    f"meta/info.json counts {info['total_frames']:,} frames, but the files in "
                    f"data/ have {self._rows:,}. Download them all, or finalize() the recording.",
                )
            self._cameras = {
                name: x for name, x in info["features"].items() if x["dtype"] in ("video", "image")
            }
            self._episodes = self._places_in_videos() if version == "v3.0" else None

    def _metadata(self) -> contextlib.AbstractContextManager[None]:
        errors = ValueError, LookupError, TypeError, AttributeError, ArithmeticError
        return reading(self._label, "LeRobot's metadata is damaged, or lacks an entry", *errors)

    def _places_in_videos(self) -> dict[int, dict[str, Any]]:
        """In version 3 a video holds many episodes, and a table says where each one begins."""
        episodes: dict[int, dict[str, Any]] = {}
        for path in self._folder.glob("meta/episodes/*/[!.]*.parquet"):
            with parquet.file_at(path) as file, parquet.damage(f"'{path}'"):
                names = [x for x in file.schema_arrow.names if x.startswith("videos/")]
                rows = file.read(["episode_index", *names]).to_pylist()
            episodes |= {row["episode_index"]: row for row in rows}
        return episodes

    def tables(
        self, image_size: tuple[int, int] | None, decodes: bool
    ) -> Iterator[tuple[Origin, dict[str, Any]]]:
        """Each table can be read until the next is asked for."""
        rows = self._rows if self._cameras else None
        for path in self._files:
            label = f"{path.name!r} of {self._label}"
            with parquet.opened(path) as arrays, contextlib.ExitStack() as cameras:
                for name in self._cameras:
                    settings = {"label": label, "size": image_size, "decodes": decodes}
                    with self._metadata():
                        arrays[name] = camera = self._camera(
                            name, arrays, settings | {"name": name}
                        )
                    if isinstance(camera, Camera):
                        cameras.callback(camera.close)
                yield Origin(label, "lerobot", exact=True, rows_in_all=rows), arrays

    def _camera(self, name: str, arrays: dict[str, Any], settings: dict[str, Any]) -> Any:
        feature = self._cameras[name]
        about = (feature.get("info") or {}) | (feature.get("video_info") or {})
        if about.get("is_depth_map") or about.get("video.is_depth_map"):
            return _DepthMap(self._label, name)
        if feature["dtype"] == "image":
            return Images(arrays[name]["bytes"], **settings)
        episodes, rows = np.unique(arrays["episode_index"][:].ravel(), return_inverse=True)
        places = [self._video_of(name, episode) for episode in episodes.tolist()]
        times = np.array([start for _, start in places])[rows] + arrays["timestamp"][:].ravel()
        return Video([places[i][0] for i in rows], times, self._info["fps"], **settings)

    def _video_of(self, name: str, episode: int) -> tuple[Path, float]:
        """The file that holds a camera's episode, and the time at which that begins."""
        if self._episodes is None:
            chunk, start = episode // self._info["chunks_size"], 0.0
            fields = {"episode_chunk": chunk, "episode_index": episode}
        else:
            row = self._episodes[episode]
            fields = {x: row[f"videos/{name}/{x}"] for x in ("chunk_index", "file_index")}
            start = row[f"videos/{name}/from_timestamp"]
        path = Path(self._info["video_path"].format(video_key=name, **fields))
        if path.is_absolute() or ".." in path.parts:
            raise problem(self._label, f"the video '{path}' lies outside the dataset's folder.")
        return self._folder / path, start


class _DepthMap:
    """Refuses to be used, since decoding it as colours would lose its depths."""

    dtype = np.dtype(np.uint16)

    def __init__(self, label: str, name: str) -> None:
        self._label, self._name = label, name

    @property
    def shape(self) -> tuple[int, ...]:
        text = f"{self._name!r} is a depth map, which is not read. Pass ignore=[{self._name!r}]."
        raise problem(self._label, text)
