"""A camera that is stored as MP4: which frame of which video is each row's own."""

import collections
import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxreplay.io.datasets.lerobot.decoders import DecoderPool, import_av, open_video
from jaxreplay.io.datasets.lerobot.metadata import Clip, Metadata, lerobot_error
from jaxreplay.io.datasets.lerobot.rows import SLACK, Rows, counts_from_zero


class _Disagreement(Exception):
    """Says how the metadata, the timestamps and a video contradict each other."""


class _Timeline(NamedTuple):
    """When a video shows its frames."""

    frames: int
    period: float
    """The seconds between two frames, or the least of them."""
    times: np.ndarray | None
    """None if the frames are evenly spaced from 0 on, at the dataset's `fps`."""

    def within(self, clip: Clip) -> np.ndarray:
        """Returns the times of a clip's frames."""
        slack = SLACK * self.period
        bounds = np.array([clip.start, clip.stop]) - slack
        if self.times is None:
            return np.arange(*np.ceil(bounds / self.period).clip(0, self.frames)) * self.period
        return self.times[slice(*np.searchsorted(self.times, bounds))]


class VideoCamera:
    """Gives rows their frames.

    If an episode's clip has a frame for each row, they pair up in order, whatever the timestamps
    say. Otherwise each row's timestamp must point to a frame of its own.
    """

    def __init__(self, metadata: Metadata, rows: Rows, name: str) -> None:
        self._metadata, self._rows, self._name = metadata, rows, name
        self._timelines: dict[Path, _Timeline] = {}

    def check(self, episode: int, opens_video: bool) -> None:
        """Raises if a row has no frame of its own.

        Without `opens_video`, the video is opened only if the timestamps are uneven.
        """
        with self._reporting(episode):
            self._require_own_clip(episode)
            if opens_video or self._rows.uneven_timestamps(episode) is not None:
                self._times(episode)

    def frames(self, episode: int, rows: list[int], decoders: DecoderPool) -> Iterator[Any]:
        """Yields PyAV's frame for each of an episode's `rows`, which should rise."""
        path = self._clips[episode].path
        with self._reporting(episode, rows[0]), decoders.borrow(path) as decoder:
            self._require_own_clip(episode)
            times, period = self._times(episode)
            for row in rows:
                with self._reporting(episode, row):
                    if (frame := decoder.frame_at(times[row], SLACK * period, period)) is None:
                        raise _Disagreement(
                            f"the video has no whole frame at {times[row]:.3f} s, so it is damaged"
                        )
                yield frame

    @contextlib.contextmanager
    def _reporting(self, episode: int, row: int | None = None) -> Iterator[None]:
        try:
            yield
        except (_Disagreement, import_av().FFmpegError, LookupError) as error:
            number = self._metadata.numbers[episode]
            what = f"episode {number}" if row is None else f"frame {row} of episode {number}"
            cause = str(error)
            if not isinstance(error, _Disagreement):
                cause = f"the video is missing or damaged ({getattr(error, 'strerror', error)})"
            raise lerobot_error(
                f"'{self._clips[episode].path}'",
                f"{what} cannot be read: {cause}. Repair the dataset, or load it without this "
                f"episode, with episodes=, or without this camera, with ignore=[{self._name!r}].",
            ) from error

    @functools.cached_property
    def _clips(self) -> list[Clip]:
        return [self._metadata.clip(self._name, x) for x in range(len(self._metadata.numbers))]

    @functools.cached_property
    def _episodes_by_video(self) -> dict[Path, list[int]]:
        """Each video's episodes, by when they start."""
        episodes = collections.defaultdict(list)
        for episode in sorted(np.flatnonzero(self._metadata.lengths), key=lambda x: self._clips[x]):
            episodes[self._clips[episode].path].append(int(episode))
        return episodes

    @functools.cached_property
    def _overlaps(self) -> dict[int, int]:
        """For each episode whose clip is not its alone, another that claims some of it."""
        overlaps: dict[int, int] = {}
        clips, slack = self._clips, SLACK / self._metadata.fps
        for farthest, *others in self._episodes_by_video.values():
            for episode in others:
                if clips[episode].start < clips[farthest].stop - slack:
                    overlaps |= {episode: farthest, farthest: episode}
                farthest = max(farthest, episode, key=lambda x: clips[x].stop)
        return overlaps

    def _require_own_clip(self, episode: int) -> None:
        metadata, clip = self._metadata, self._clips[episode]
        if (other := self._overlaps.get(episode)) is not None:
            raise _Disagreement(
                f"meta/ gives it {_span(clip)} of the video, and also gives episode "
                f"{metadata.numbers[other]} {_span(self._clips[other])}"
            )
        frames, length = (clip.stop - clip.start) * metadata.fps, metadata.lengths[episode]
        if not (clip.start >= 0 and frames > length - SLACK):
            raise _Disagreement(
                f"meta/ gives it {_span(clip)} of the video, which is {frames:,.0f} frames at "
                f"{metadata.fps:g} fps, but says that it has {length:,} rows"
            )

    def _times(self, episode: int) -> tuple[np.ndarray, float]:
        """Returns the time of each row's frame, and the video's `period`."""
        clip, length = self._clips[episode], self._metadata.lengths[episode]
        timestamps = self._rows.uneven_timestamps(episode)
        timeline = self._timeline(clip.path)
        times = timeline.within(clip)
        if len(times) < length:
            raise _Disagreement(f"it has {length:,} rows, but {len(times):,} frames in the video")
        if timestamps is None:
            timestamps = np.arange(length) / self._metadata.fps
        elif (falls := np.flatnonzero(np.diff(timestamps) < 0)).size:
            before, after = timestamps[falls[0] :][:2]
            raise _Disagreement(f"its timestamps go back from {before:.3f} to {after:.3f} s")
        if len(times) == length:
            return times, timeline.period
        wanted, slack = clip.start + timestamps, SLACK * timeline.period
        found = np.searchsorted(times, wanted - slack).clip(max=len(times) - 1)
        is_own = (abs(times[found] - wanted) <= slack) & (np.diff(found, prepend=-1) > 0)
        if not is_own.all():
            row = is_own.argmin()
            raise _Disagreement(
                f"it has {length:,} rows and {len(times):,} frames in the video, and the timestamp "
                f"of row {row}, {timestamps[row]:.3f} s, is not that of a frame of its own"
            )
        return times[found], timeline.period

    def _timeline(self, path: Path) -> _Timeline:
        if path not in self._timelines:
            timeline = _read_timeline(path, self._metadata.fps)
            if len(episodes := self._episodes_by_video[path]) > 1:
                self._require_no_shift(episodes, timeline)
            self._timelines[path] = timeline
        return self._timelines[path]

    def _require_no_shift(self, episodes: list[int], timeline: _Timeline) -> None:
        """Raises unless a shared video begins and ends with its episodes.

        Otherwise it may lack or gain frames anywhere, which would shift those of later episodes.
        """
        metadata, first, last = self._metadata, episodes[0], episodes[-1]
        for episode, end, problem in ((first, "first", "begins late"), (last, "last", "is short")):
            clip, length = self._clips[episode], metadata.lengths[episode]
            due = min(length, (clip.stop - clip.start) * metadata.fps - SLACK)
            if (found := len(timeline.within(clip))) < due:
                raise _Disagreement(
                    f"the video {problem}, with {timeline.frames:,} frames. Its {end} episode, "
                    f"{metadata.numbers[episode]}, has {length:,} rows, but {found:,} frames in "
                    f"{_span(clip)}"
                )
        claimed = sum(len(timeline.within(self._clips[x])) for x in episodes)
        has_gaps = claimed < len(timeline.within(self._clips[last]._replace(start=0.0)))
        # Gaps show that meta/ allows for spare frames. Many may be an unlisted episode.
        if not has_gaps and 0 < timeline.frames - claimed < metadata.lengths[episodes].min():
            raise _Disagreement(
                f"the video is long, with {timeline.frames:,} frames, of which meta/ gives its "
                f"episodes only the first {claimed:,}"
            )


def _span(clip: Clip) -> str:
    return "all" if clip.stop == np.inf else f"{clip.start:.3f} to {clip.stop:.3f} s"


def _runs_at(stream: Any, fps: float) -> bool:
    """Whether a video's header puts each frame at its place at `fps`. Older PyAVs cannot tell."""
    seconds = float((stream.duration or 0) * stream.time_base)
    if stream.start_time or not abs(seconds * fps - stream.frames) < SLACK:
        return False
    entries = getattr(stream, "index_entries", ())
    ticks = np.fromiter((x.timestamp for x in entries if not x.is_discard), np.int64)
    places = (ticks - ticks[:1]) * float(stream.time_base) * fps
    return 0 < len(ticks) == stream.frames and counts_from_zero(places)


def _read_timeline(path: Path, fps: float) -> _Timeline:
    """Reads the whole file, unless its header says that the video runs at `fps`."""
    with open_video(path) as container:
        stream = container.streams.video[0]
        if _runs_at(stream, fps):
            return _Timeline(stream.frames, 1 / fps, None)
        shown = (x.pts for x in container.demux(stream) if x.pts is not None and not x.is_discard)
        times = np.unique(np.fromiter(shown, np.int64)) * float(stream.time_base)
    return _Timeline(len(times), float(np.diff(times).min(initial=1 / fps)), times)
