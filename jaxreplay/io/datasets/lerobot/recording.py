"""`Recording`: one LeRobot dataset, which gives the picture of any camera at any row."""

import collections
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxreplay.io.datasets.lerobot.decoders import DecoderPool
from jaxreplay.io.datasets.lerobot.images import ImageCache, ImageCamera
from jaxreplay.io.datasets.lerobot.metadata import Metadata, lerobot_error
from jaxreplay.io.datasets.lerobot.pixels import Converter, Form, Size
from jaxreplay.io.datasets.lerobot.rows import Rows
from jaxreplay.io.datasets.lerobot.videos import VideoCamera


class OpenFiles:
    """What stays open between reads of pictures.

    Args:
        in_order: Whether one thread reads the rows from first to last, rather than several threads
            at random.
    """

    def __init__(self, cameras: list[str], in_order: bool) -> None:
        self.decoders = DecoderPool(in_order, len(cameras) if in_order else None)
        self.images = {name: ImageCache(name, keeps_all=not in_order) for name in cameras}

    def close(self) -> None:
        self.decoders.close()
        for cache in self.images.values():
            cache.close()


class Recording:
    """One dataset. Its rows count from 0 over all the episodes that its metadata lists."""

    def __init__(self, folder: Path, size: Size | None) -> None:
        self.metadata = metadata = Metadata(folder)
        self.rows, self._size = Rows(metadata), size
        self.first_rows = np.cumsum(metadata.lengths) - metadata.lengths
        self.num_rows = int(metadata.lengths.sum())
        self._cameras = {
            name: (VideoCamera if x["dtype"] == "video" else ImageCamera)(metadata, self.rows, name)
            for name, x in metadata.cameras.items()
        }

    def check(self, name: str, episodes: list[int], opens_videos: bool) -> None:
        """Raises unless every row of these episodes has a picture of its own."""
        if isinstance(camera := self._cameras[name], VideoCamera):
            for episode in episodes:
                camera.check(episode, opens_videos)

    def rows_on_disk(self, name: str) -> Iterator[int]:
        """Yields the first row of each episode that has its files for a camera."""
        metadata, is_video = self.metadata, isinstance(self._cameras[name], VideoCamera)
        for episode in np.flatnonzero(metadata.lengths).tolist():
            has_video = not is_video or metadata.clip(name, episode).path.is_file()
            if has_video and metadata.data_file(episode).is_file():
                yield int(self.first_rows[episode])

    def converter(self, name: str) -> Converter:
        return Converter(self.metadata.label, name, self.metadata.cameras[name], self._size)

    def form(self, name: str, row: int, opened: OpenFiles) -> Form:
        """Returns the shape and dtype of a row's picture."""
        (frame,) = self._frames(name, np.array([row]), opened)
        return self.converter(name).form(frame)

    def pictures(
        self, name: str, rows: np.ndarray, form: Form, convert: Converter, opened: OpenFiles
    ) -> Iterator[np.ndarray]:
        """Yields the picture of each of `rows`, which must rise. All must have that `form`."""
        for frame in self._frames(name, rows, opened):
            picture = convert(frame)
            if (picture.shape, picture.dtype) != form:
                raise lerobot_error(
                    self.metadata.label,
                    f"a picture of {name!r} is {picture.dtype}{list(picture.shape)}, but "
                    f"another is {form[1]}{list(form[0])}. To resize them, pass image_size=.",
                )
            yield picture

    def _frames(self, name: str, rows: np.ndarray, opened: OpenFiles) -> Iterator[Any]:
        episodes = np.searchsorted(self.first_rows, rows, "right") - 1
        offsets, by_episode = rows - self.first_rows[episodes], collections.defaultdict(list)
        for episode, offset in zip(episodes.tolist(), offsets.tolist(), strict=True):
            by_episode[episode].append(offset)
        for episode, own in by_episode.items():
            if isinstance(camera := self._cameras[name], VideoCamera):
                yield from camera.frames(episode, own, opened.decoders)
            else:
                yield from camera.frames(episode, own, opened.images[name])
