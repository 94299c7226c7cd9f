"""Reads a LeRobot dataset: a table for each of its Parquet files, with its cameras."""

import abc
import contextlib
import functools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxreplay.backend.memory import empty_aligned
from jaxreplay.io.datasets import files
from jaxreplay.io.datasets.columns import dataset_error, reporting_errors
from jaxreplay.io.datasets.files import natural_order
from jaxreplay.io.datasets.tables import Origin
from jaxreplay.validation.settings import require

_VERSIONS = ("v2.0", "v2.1", "v3.0")
_CODECS = {b"\x89P": "png", b"\xff\xd8": "mjpeg"}


def _av() -> Any:
    return require("av", "lerobot")


class Camera(abc.ABC):
    """A column of `[rows, height, width, 3]` uint8. Each picture is decoded once if read in order.

    Args:
        size: The height and width to resize to.
        decodes: If false, every picture is read as zeros.
    """

    dtype = np.dtype(np.uint8)

    def __init__(
        self, label: str, name: str, rows: int, size: tuple[int, int] | None, decodes: bool
    ) -> None:
        self._label, self._name = label, name
        self._rows, self._size, self._decodes = rows, size, decodes
        self._frames: Iterator[Any] | None = None
        self._next, self._last = 0, np.zeros((), np.uint8)

    @abc.abstractmethod
    def _stored_size(self) -> tuple[int, int]:
        """Returns the first picture's height and width. Raises if a file is missing."""

    @abc.abstractmethod
    def _frames_from(self, row: int) -> Iterator[Any]:
        """Yields PyAV's frames from `row` on, one for each row."""

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        stored_size = self._stored_size()
        return (self._rows, *(self._size or stored_size), 3)

    @functools.cached_property
    def _convert(self) -> Any:
        """The converter to RGB. It is shared, since making one costs as much as using it."""
        resize = {}
        if self._size:
            resize = {"height": self._size[0], "width": self._size[1], "interpolation": "AREA"}
        reformat = _av().video.reformatter.VideoReformatter().reformat
        return functools.partial(reformat, format="rgb24", **resize)

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self._rows)
        shape = (stop - start, *self.shape[1:])
        if not self._decodes:
            return np.broadcast_to(np.uint8(0), shape)
        if self._frames is None or start not in (self._next - 1, self._next):
            self._frames, self._next = self._frames_from(start), start
        pictures = empty_aligned(shape, np.uint8)
        for row in range(start, stop):
            if row == self._next:  # Otherwise it is the row that two reads share.
                self._last, self._next = self._convert(next(self._frames)).to_ndarray(), row + 1
            if self._last.shape != shape[1:]:
                text = f"the pictures of {self._name!r} differ in size. Pass image_size=."
                raise dataset_error(self._label, text)
            pictures[row - start] = self._last
        return pictures

    def close(self) -> None:
        self._frames = None


class Video(Camera):
    """A camera stored as MP4. Each row has a file in `paths`, and a time in seconds in `times`."""

    def __init__(self, paths: Sequence[Path], times: np.ndarray, fps: float, **camera: Any) -> None:
        super().__init__(rows=len(times), **camera)
        self._files, self._times, self._tolerance = paths, times, 0.5 / fps

    def _reporting_damage(self, file: Path) -> Any:
        return reporting_errors(
            f"'{file}'", "the video is missing or damaged", _av().FFmpegError, IndexError
        )

    def _stored_size(self) -> tuple[int, int]:
        sizes = []
        for file in dict.fromkeys(self._files):
            with self._reporting_damage(file), _av().open(str(file), format="mp4") as container:
                codec = container.streams.video[0].codec_context
                sizes.append((codec.height, codec.width))
        return next(iter(sizes), (0, 0))

    def _frames_from(self, row: int) -> Iterator[Any]:
        while row < self._rows:
            file = self._files[row]
            with self._reporting_damage(file), _av().open(str(file), format="mp4") as container:
                stream = container.streams.video[0]
                stream.codec_context.thread_type = "AUTO"
                # A second early, since a frame may be shown before the key frame that it follows.
                container.seek(int(max(self._times[row] - 1, 0) / stream.time_base), stream=stream)
                frames = container.decode(stream)
                frame = next(frames, None)
                while True:
                    time = self._times[row]
                    while frame is not None and frame.time < time - self._tolerance:
                        frame = next(frames, None)
                    if frame is None or not frame.time <= time + self._tolerance:
                        text = f"{self._name!r} has no frame at {time:.3f} s. The video is damaged."
                        raise dataset_error(f"'{file}'", text)
                    yield frame
                    row += 1
                    if row == self._rows or self._files[row] != file or self._times[row] < time:
                        break


class Images(Camera):
    """A column that holds each picture as the bytes of a PNG or JPEG file."""

    def __init__(self, column: Any, **camera: Any) -> None:
        super().__init__(rows=column.shape[0], **camera)
        self._column = column

    def _stored_size(self) -> tuple[int, int]:
        return next(((x.height, x.width) for x in self._frames_from(0)), (0, 0))

    def _frames_from(self, row: int) -> Iterator[Any]:
        av, name = _av(), self._name
        for number in range(row, self._rows):
            data = self._column[number : number + 1][0]
            frames = []
            with reporting_errors(
                self._label, f"{name!r} is damaged in row {number}", av.FFmpegError
            ):
                if isinstance(data, bytes) and data[:2] in _CODECS:
                    # A decoder that is used again takes a PNG for a change to the one before.
                    decoder = av.CodecContext.create(_CODECS[data[:2]], "r")
                    decoder.thread_count = 1
                    frames = decoder.decode(av.Packet(data))
            if not frames or frames[0].format.components[0].bits > 8:
                text = f"row {number} of {name!r} is not an 8-bit PNG or JPEG."
                raise dataset_error(self._label, f"{text} Pass ignore=[{name!r}].")
            yield frames[0]


def is_dataset_folder(folder: Path) -> bool:
    return (folder / "meta/info.json").is_file()


class LeRobotDataset:
    """A LeRobot dataset. Opening it reads the metadata, and checks that no frame is missing."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._label = folder.absolute(), f"'{folder}'"
        with self._reporting_bad_metadata():
            self._info = info = json.loads((folder / "meta/info.json").read_bytes())
            version, storage = info["codebase_version"], info.get("storage_format") or "lerobot"
            if version not in _VERSIONS or storage != "lerobot":
                raise dataset_error(
                    self._label,
                    f"the dataset is of version {version}, stored as {storage!r}. Convert it with "
                    f"LeRobot to Parquet and MP4 files of one of the versions {_VERSIONS}.",
                )
            self._files = sorted(self._folder.glob("data/*/[!.]*.parquet"), key=natural_order)
            self._rows = 0
            for path in self._files:
                with files.open_parquet_file(path) as file:
                    self._rows += file.metadata.num_rows
            if self._rows != info["total_frames"]:
                raise dataset_error(
                    self._label,
                    f"meta/info.json counts {info['total_frames']:,} frames, but the files in "
                    f"data/ have {self._rows:,}. Download them all, or finalize() the recording.",
                )
            self._cameras = {
                name: x for name, x in info["features"].items() if x["dtype"] in ("video", "image")
            }
            self._episodes = self._read_episode_table() if version == "v3.0" else None

    def _reporting_bad_metadata(self) -> contextlib.AbstractContextManager[None]:
        errors = ValueError, LookupError, TypeError, AttributeError, ArithmeticError
        return reporting_errors(
            self._label, "LeRobot's metadata is damaged, or lacks an entry", *errors
        )

    def _read_episode_table(self) -> dict[int, dict[str, Any]]:
        """Reads where each episode begins in its video, which in version 3 holds many."""
        episodes: dict[int, dict[str, Any]] = {}
        for path in self._folder.glob("meta/episodes/*/[!.]*.parquet"):
            with files.open_parquet_file(path) as file, files.reporting_parquet_damage(f"'{path}'"):
                names = [x for x in file.schema_arrow.names if x.startswith("videos/")]
                rows = file.read(["episode_index", *names]).to_pylist()
            episodes |= {row["episode_index"]: row for row in rows}
        return episodes

    def tables(
        self, image_size: tuple[int, int] | None, decodes: bool
    ) -> Iterator[tuple[Origin, dict[str, Any]]]:
        """Yields a table for each Parquet file. It can be read until the next is yielded."""
        rows = self._rows if self._cameras else None
        for path in self._files:
            label = f"{path.name!r} of {self._label}"
            with files.open_parquet(path) as arrays, contextlib.ExitStack() as cameras:
                for name in self._cameras:
                    settings = {"label": label, "size": image_size, "decodes": decodes}
                    with self._reporting_bad_metadata():
                        arrays[name] = camera = self._camera(
                            name, arrays, settings | {"name": name}
                        )
                    if isinstance(camera, Camera):
                        cameras.callback(camera.close)
                yield Origin(label, "lerobot", keeps_unit_axes=True, rows_in_all=rows), arrays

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
        """Returns the file that holds a camera's episode, and the time at which that begins."""
        if self._episodes is None:
            chunk, start = episode // self._info["chunks_size"], 0.0
            fields = {"episode_chunk": chunk, "episode_index": episode}
        else:
            row = self._episodes[episode]
            fields = {x: row[f"videos/{name}/{x}"] for x in ("chunk_index", "file_index")}
            start = row[f"videos/{name}/from_timestamp"]
        path = Path(self._info["video_path"].format(video_key=name, **fields))
        if path.is_absolute() or ".." in path.parts:
            raise dataset_error(
                self._label, f"the video '{path}' lies outside the dataset's folder."
            )
        return self._folder / path, start


class _DepthMap:
    """A column that raises if it is used, since decoding it as colours would lose its depths."""

    dtype = np.dtype(np.uint16)

    def __init__(self, label: str, name: str) -> None:
        self._label, self._name = label, name

    @property
    def shape(self) -> tuple[int, ...]:
        text = f"{self._name!r} is a depth map, which is not read. Pass ignore=[{self._name!r}]."
        raise dataset_error(self._label, text)
