"""Presents a recording's chosen episodes to `load_dataset`, as tables with a column per feature."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxreplay.backend.memory import empty_aligned
from jaxreplay.io.datasets import files
from jaxreplay.io.datasets.columns import Options, ReadPass
from jaxreplay.io.datasets.lerobot.metadata import Metadata, lerobot_error
from jaxreplay.io.datasets.lerobot.pixels import Form
from jaxreplay.io.datasets.lerobot.recording import OpenFiles, Recording
from jaxreplay.io.datasets.lerobot.rows import read_column
from jaxreplay.io.datasets.tables import USUAL_NAMES, Origin
from jaxreplay.validation.settings import require

_MOST_FILES, _ENOUGH_ROWS = 32, 2**16
"""Small files are joined into a table of about this size, since each table has a fixed cost."""
_NOT_OBSERVED = {"timestamp", "frame_index", "episode_index", "index", "task_index", "next"} | {
    name for role, names in USUAL_NAMES.items() if role != "obs" for name in names
}

_Part = dict[Path, dict[int, range]]
"""Some files, and in each the rows of each chosen episode."""


@dataclasses.dataclass(frozen=True)
class TableReader:
    """Reads one of a source's recordings.

    Attributes:
        first_numbers: For each camera, the frame number of the recording's row 0.
        task_numbers: Returns the source's number for each of the recording's `task_index`.
    """

    recording: Recording
    first_numbers: dict[str, int]
    task_numbers: Callable[[], dict[int, int]]

    def tables(
        self, options: Options, this_pass: ReadPass
    ) -> Iterator[tuple[Origin, dict[str, Any]]]:
        """Yields tables, each of which can be read until the next is yielded."""
        metadata = self.recording.metadata
        _require_cameras_named(metadata, options)
        if options.episodes is None:
            metadata.require_all_listed()
        chosen = [i for i, x in enumerate(metadata.numbers) if this_pass.choice.keeps(x)]
        origin = Origin(
            metadata.label,
            "lerobot",
            keeps_unit_axes=True,
            rows_in_all=int(metadata.lengths[chosen].sum()) if metadata.cameras else None,
            observed=_observed(metadata),
            longest_episode=int(metadata.lengths.max(initial=0)),
        )
        with contextlib.closing(OpenFiles(list(metadata.cameras), in_order=True)) as opened:
            for part in self._parts([x for x in chosen if metadata.lengths[x]]):
                episodes = [x for places in part.values() for x in places]
                first, last = metadata.numbers[episodes[0]], metadata.numbers[episodes[-1]]
                label = f"the rows of episodes {first} to {last} of {metadata.label}"
                with _open_columns(label, part) as arrays:
                    self._add_declared_columns(arrays, episodes, options, this_pass, opened)
                    yield origin._replace(label=label), arrays
        require("pyarrow", "lerobot").default_memory_pool().release_unused()

    def _parts(self, episodes: list[int]) -> Iterator[_Part]:
        part: _Part = {}
        rows, newest = 0, None
        for episode in episodes:
            path, place = self.recording.rows.place(episode)
            is_full = len(part) == _MOST_FILES or rows >= _ENOUGH_ROWS
            if path != newest and (is_full or path in part):
                yield part
                part, rows = {}, 0
            part.setdefault(path, {})[episode] = place
            rows, newest = rows + len(place), path
        if part:
            yield part

    def _add_declared_columns(
        self,
        arrays: dict[str, Any],
        episodes: list[int],
        options: Options,
        this_pass: ReadPass,
        opened: OpenFiles,
    ) -> None:
        recording, metadata = self.recording, self.recording.metadata
        if "task_index" in arrays:
            arrays["task_index"] = _Computed(self._renumbered_tasks, arrays["task_index"])
        for name in metadata.features.keys() - arrays.keys():
            arrays[name] = _Computed(_refuse_missing_feature, metadata, name)
        starts, lengths = recording.first_rows[episodes], metadata.lengths[episodes]
        rows = np.arange(lengths.sum()) + np.repeat(starts - lengths.cumsum() + lengths, lengths)
        for name in metadata.cameras:
            if options.decode:
                arrays[name] = _Pictures(recording, name, episodes, rows, this_pass.decodes, opened)
            else:
                arrays[name] = _Computed(self._frame_numbers, name, episodes, rows)

    def _frame_numbers(self, name: str, episodes: list[int], rows: np.ndarray) -> np.ndarray:
        self.recording.check(name, episodes, opens_videos=False)
        return (self.first_numbers[name] + rows).astype(np.int32)

    def _renumbered_tasks(self, column: Any) -> np.ndarray:
        own, numbers = column[:], self.task_numbers()
        used, places = np.unique(own, return_inverse=True)
        if unknown := [x for x in used.tolist() if x not in numbers]:
            raise lerobot_error(
                self.recording.metadata.label,
                f"a row has the 'task_index' {unknown[0]}, which is not among the {len(numbers):,} "
                "tasks that meta/ lists. Correct one of them, or pass ignore=['task_index'].",
            )
        return np.array([numbers[x] for x in used.tolist()])[places].reshape(own.shape)


def _require_cameras_named(metadata: Metadata, options: Options) -> None:
    """`LeRobot.decode` knows a camera by its key, so a leaf of frame numbers needs one."""
    for role, name in options.columns.items():
        if not options.decode and isinstance(name, str) and name in metadata.cameras:
            raise lerobot_error(
                metadata.label,
                "with decode=False a camera must keep its name, as a key of a dict. Pass "
                f"columns={ {role: [name]} }.",
            )


def _refuse_missing_feature(metadata: Metadata, name: str) -> np.ndarray:
    raise lerobot_error(
        metadata.label,
        f"meta/info.json declares {name!r}, but the Parquet files have no such column. If it is "
        f"not needed, pass ignore=[{name!r}].",
    )


def _observed(metadata: Metadata) -> tuple[str, ...]:
    """Returns the cameras and LeRobot's `observation` features.

    If it has none of those, the names say nothing, so any feature of numbers may be observed.
    """
    names = [x for x in metadata.features if x.partition(".")[0] == "observation"] or [
        name
        for name, feature in metadata.features.items()
        if feature["dtype"] not in ("string", "language")
        and name.partition(".")[0].lower() not in _NOT_OBSERVED
    ]
    return (*names, *metadata.cameras)


@contextlib.contextmanager
def _open_columns(label: str, part: _Part) -> Iterator[dict[str, Any]]:
    """Yields the columns of the chosen rows. Each is read whole when it is first used."""
    with contextlib.ExitStack() as stack:
        opened = {path: stack.enter_context(files.open_parquet_file(path)) for path in part}

        @functools.cache
        def pieces(name: str) -> list[Any]:
            return [_select(read_column(x, opened[x], name), part[x]) for x in part]

        stack.callback(pieces.cache_clear)
        rows = sum(map(len, itertools.chain.from_iterable(x.values() for x in part.values())))
        schema = next(iter(opened.values())).schema_arrow
        yield files.arrow_columns(label, schema, rows, lambda name, _: iter(pieces(name)))


def _select(column: Any, places: dict[int, range]) -> Any:
    runs = list(places.values())
    if all(a.stop == b.start for a, b in itertools.pairwise(runs)):
        return column[runs[0].start : runs[-1].stop]
    return require("pyarrow", "lerobot").concat_arrays([column[x.start : x.stop] for x in runs])


class _Computed:
    """A column that is computed when it is first used, so nothing is asked of an unused one."""

    def __init__(self, function: Callable[..., np.ndarray], *arguments: Any) -> None:
        self._values = functools.cache(lambda: function(*arguments))

    @property
    def shape(self) -> tuple[int, ...]:
        return self._values().shape

    @property
    def dtype(self) -> np.dtype:
        return self._values().dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self._values()[rows]


@dataclasses.dataclass
class _Pictures:
    """A camera's column. Without `decodes`, it checks the videos and reads as zeros."""

    recording: Recording
    name: str
    episodes: list[int]
    rows: np.ndarray
    decodes: bool
    opened: OpenFiles

    def __post_init__(self) -> None:
        self._convert = self.recording.converter(self.name)

    @functools.cached_property
    def _form(self) -> Form:
        self.recording.check(self.name, self.episodes, opens_videos=True)
        return self.recording.form(self.name, self.rows[0], self.opened)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.rows), *self._form[0])

    @property
    def dtype(self) -> np.dtype:
        return self._form[1]

    def __getitem__(self, part: slice) -> np.ndarray:
        rows = self.rows[part]
        shape = (len(rows), *self._form[0])
        if not self.decodes:
            return np.broadcast_to(np.zeros((), self.dtype), shape)
        result = empty_aligned(shape, self.dtype)
        pictures = self.recording.pictures(self.name, rows, self._form, self._convert, self.opened)
        for place, picture in enumerate(pictures):
            result[place] = picture
        return result
