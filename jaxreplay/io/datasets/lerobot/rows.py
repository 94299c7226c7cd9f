"""Finds each episode's rows in a dataset's Parquet files, and checks them against the metadata."""

import collections
import itertools
from pathlib import Path
from typing import Any

import numpy as np

from jaxreplay.io.datasets import files
from jaxreplay.io.datasets.lerobot.metadata import Metadata, lerobot_error

SLACK = 0.25
"""By how much of the time between two frames a time may miss the frame that it means."""


def counts_from_zero(places: np.ndarray) -> bool:
    """Whether times, in frames, are 0, 1, 2 and so on."""
    return bool((abs(places - np.arange(len(places))) < SLACK).all())


def require_column(path: Path, columns: list[str], name: str) -> None:
    if name not in columns:
        raise lerobot_error(
            f"'{path}'",
            f"there is no column {name!r}. If it is not needed, pass ignore=[{name!r}].",
        )


def read_column(path: Path, file: Any, name: str) -> Any:
    """Returns a whole column of an open Parquet file, as one Arrow array."""
    with files.reporting_parquet_damage(f"'{path}'"):
        table = file.read([name], use_threads=False)
    require_column(path, table.column_names, name)
    return table[name].combine_chunks()


def _read_numbers(path: Path, name: str) -> np.ndarray:
    """Returns a column as floats, which are all NaN unless it has one number in every row."""
    with files.open_parquet_file(path) as file:
        unknown = np.full(file.metadata.num_rows, np.nan)
        if name not in file.schema_arrow.names:
            return unknown
        column = read_column(path, file, name)
    if hasattr(column, "value_lengths"):  # Some converters write a list of one.
        column = column.flatten()
    if column.null_count or len(column) != len(unknown):
        return unknown
    values = files.arrow_to_numpy(column)
    return values.astype(float) if values.dtype.kind in "iuf" else unknown


class Rows:
    """One dataset's rows. A file is first opened when one of its episodes is asked for."""

    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self._runs: dict[Path, dict[int, list[range]]] = {}
        self._uneven_timestamps: dict[Path, dict[range, np.ndarray]] = {}

    def place(self, episode: int) -> tuple[Path, range]:
        """Returns an episode's file, and its rows in that file."""
        metadata = self._metadata
        path, number = metadata.data_file(episode), metadata.numbers[episode]
        if path not in self._runs:
            if not path.is_file():
                raise lerobot_error(
                    metadata.label,
                    f"episode {number} is in '{path}', which is missing. Download it, or choose "
                    "the episodes that are there with episodes=.",
                )
            if not np.isfinite(values := _read_numbers(path, "episode_index")).all():
                raise lerobot_error(f"'{path}'", "'episode_index' must have a number in every row.")
            self._runs[path] = _runs_by_value(values)
        runs, length = self._runs[path].get(number, []), metadata.lengths[episode]
        if list(map(len, runs)) != [length]:
            apart = f", in {len(runs)} separate runs" * (len(runs) > 1)
            raise lerobot_error(
                f"'{path}'",
                f"{sum(map(len, runs)):,} rows have the 'episode_index' {number}{apart}, but meta/ "
                f"says that episode {number} has {length:,} consecutive rows here. Correct one of "
                "them, or leave the episode out with episodes=.",
            )
        return path, runs[0]

    def uneven_timestamps(self, episode: int) -> np.ndarray | None:
        """Returns an episode's timestamps, or None if they just count its rows at the `fps`."""
        path, rows = self.place(episode)
        if path not in self._uneven_timestamps:
            times, fps = _read_numbers(path, "timestamp"), self._metadata.fps
            runs = itertools.chain.from_iterable(self._runs[path].values())
            self._uneven_timestamps[path] = {
                run: own
                for run in runs
                for own in [times[run.start : run.stop]]
                if not counts_from_zero(own * fps)
            }
        return self._uneven_timestamps[path].get(rows)


def _runs_by_value(values: np.ndarray) -> dict[int, list[range]]:
    starts = np.flatnonzero(np.diff(values, prepend=np.nan)).tolist()
    runs = collections.defaultdict(list)
    for start, stop in itertools.pairwise([*starts, len(values)]):
        runs[int(values[start])].append(range(start, stop))
    return dict(runs)
