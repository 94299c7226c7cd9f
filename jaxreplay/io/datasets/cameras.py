"""Decodes a camera's pictures as a stream, through PyAV: from videos, or a column of images."""

import abc
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxreplay.backend.memory import empty_aligned
from jaxreplay.io.datasets.columns import problem, reading
from jaxreplay.validation.optional import require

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
    def _own_size(self) -> tuple[int, int]:
        """The first picture's height and width. It raises if a file is missing."""

    @abc.abstractmethod
    def _frames_from(self, row: int) -> Iterator[Any]:
        """PyAV's frames, one for each row."""

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        own_size = self._own_size()
        return (self._rows, *(self._size or own_size), 3)

    @functools.cached_property
    def _convert(self) -> Any:
        """One converter serves every frame, since setting it up costs as much as using it."""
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
                raise problem(self._label, text)
            pictures[row - start] = self._last
        return pictures

    def close(self) -> None:
        self._frames = None


class Video(Camera):
    """The frames at the `times` of each row, in seconds, of the MP4 file of each row."""

    def __init__(self, files: Sequence[Path], times: np.ndarray, fps: float, **camera: Any) -> None:
        super().__init__(rows=len(times), **camera)
        self._files, self._times, self._slack = files, times, 0.5 / fps

    def _damage(self, file: Path) -> Any:
        return reading(
            f"'{file}'", "the video is missing or damaged", _av().FFmpegError, IndexError
        )

    def _own_size(self) -> tuple[int, int]:
        sizes = []
        for file in dict.fromkeys(self._files):
            with self._damage(file), _av().open(str(file), format="mp4") as container:
                codec = container.streams.video[0].codec_context
                sizes.append((codec.height, codec.width))
        return next(iter(sizes), (0, 0))

    def _frames_from(self, row: int) -> Iterator[Any]:
        while row < self._rows:
            file = self._files[row]
            with self._damage(file), _av().open(str(file), format="mp4") as container:
                stream = container.streams.video[0]
                stream.codec_context.thread_type = "AUTO"
                # A second early, since a frame may be shown before the key frame that it follows.
                container.seek(int(max(self._times[row] - 1, 0) / stream.time_base), stream=stream)
                frames = container.decode(stream)
                frame = next(frames, None)
                while True:
                    time = self._times[row]
                    while frame is not None and frame.time < time - self._slack:
                        frame = next(frames, None)
                    if frame is None or not frame.time <= time + self._slack:
                        text = f"{self._name!r} has no frame at {time:.3f} s. The video is damaged."
                        raise problem(f"'{file}'", text)
                    yield frame
                    row += 1
                    if row == self._rows or self._files[row] != file or self._times[row] < time:
                        break


class Images(Camera):
    """A column that holds each picture as the bytes of a PNG or JPEG file."""

    def __init__(self, column: Any, **camera: Any) -> None:
        super().__init__(rows=column.shape[0], **camera)
        self._column = column

    def _own_size(self) -> tuple[int, int]:
        return next(((x.height, x.width) for x in self._frames_from(0)), (0, 0))

    def _frames_from(self, row: int) -> Iterator[Any]:
        av, name = _av(), self._name
        for number in range(row, self._rows):
            data = self._column[number : number + 1][0]
            frames = []
            with reading(self._label, f"{name!r} is damaged in row {number}", av.FFmpegError):
                if isinstance(data, bytes) and data[:2] in _CODECS:
                    # A decoder that is used again takes a PNG for a change to the one before.
                    decoder = av.CodecContext.create(_CODECS[data[:2]], "r")
                    decoder.thread_count = 1
                    frames = decoder.decode(av.Packet(data))
            if not frames or frames[0].format.components[0].bits > 8:
                text = f"row {number} of {name!r} is no 8-bit PNG or JPEG. Pass ignore=[{name!r}]."
                raise problem(self._label, text)
            yield frames[0]
