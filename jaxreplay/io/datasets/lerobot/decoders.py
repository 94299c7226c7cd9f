"""Decodes the frames of MP4 files at given times, with a bounded number of files open."""

import contextlib
import math
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxreplay.validation.settings import require

_MOST_IDLE_DECODERS = 32
"""Each holds several decoded frames, and opening one again takes less time than decoding those."""


def import_av() -> Any:
    return require("av", "lerobot")


def open_video(path: Path) -> Any:
    av = import_av()
    # Before version 19, a tag that is not UTF-8 would stop the video from opening.
    lenient = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    return av.open(str(path), format="mp4", options={"threads": "1"}, **lenient)


class Decoder:
    """One open video. It decodes on from its last frame where that is quicker than a seek."""

    def __init__(self, path: Path, uses_all_cores: bool) -> None:
        self.path, self._container = path, open_video(path)
        self._stream = self._container.streams.video[0]
        if (codec := self._stream.codec_context) is None:
            self._container.close()
            raise LookupError("PyAV has no decoder for its codec")
        codec.options = {"err_detect": "explode"}  # Or H.264 would paint over damage.
        codec.thread_type, codec.thread_count = "AUTO", 0 if uses_all_cores else 1
        self._frames: Iterator[Any] = iter(())
        self._time = -math.inf
        """That of the frame last returned."""
        self._longest_run_up = 0.0
        """The most seconds of video that a seek has had to decode before its target."""

    def frame_at(self, time: float, tolerance: float, period: float) -> Any:
        """Returns PyAV's frame within `tolerance` of `time`, or None. Frames are `period` apart."""
        if tolerance < time - self._time <= self._longest_run_up + 1.5 * period:
            frame = next(self._frames, None)
        elif (frame := self._seek(time + tolerance)) is not None:
            self._longest_run_up = max(self._longest_run_up, time - frame.time)
        while frame is not None and frame.time < time - tolerance:
            frame = next(self._frames, None)
        if frame is None or frame.time > time + tolerance or frame.is_corrupt:
            self._time = -math.inf
            return None
        self._time = frame.time
        return frame

    def _seek(self, time: float) -> Any:
        """Returns the first frame that can be decoded on the way to `time`."""
        margin = 0.0
        while True:
            target = max(time - margin, 0)
            self._container.seek(int(target / self._stream.time_base), stream=self._stream)
            self._frames = self._container.decode(self._stream)
            frame = next(self._frames, None)
            # A frame may be shown before the key frame that it follows in the file.
            if not target or (frame is not None and frame.time <= time):
                return frame
            margin = max(2 * margin, 0.25)

    def close(self) -> None:
        self._frames = iter(())
        self._container.close()


class DecoderPool:
    """Lends decoders to threads, and keeps open those that were used last."""

    def __init__(self, uses_all_cores: bool, most_idle: int | None = None) -> None:
        self._uses_all_cores, self._most_idle = uses_all_cores, most_idle or _MOST_IDLE_DECODERS
        self._idle: list[Decoder] = []
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def borrow(self, path: Path) -> Iterator[Decoder]:
        """Yields a decoder that no other thread has. After an error it is closed."""
        with self._lock:
            if decoder := next((x for x in reversed(self._idle) if x.path == path), None):
                self._idle.remove(decoder)
        decoder = decoder or Decoder(path, self._uses_all_cores)
        try:
            yield decoder
        except BaseException:
            decoder.close()
            raise
        with self._lock:
            self._idle.append(decoder)
            oldest = self._idle.pop(0) if len(self._idle) > self._most_idle else None
        if oldest:
            oldest.close()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()
