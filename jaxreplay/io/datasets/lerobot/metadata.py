"""What the `meta/` folder of one LeRobot dataset declares: episodes, files, features and tasks.

In this package, an `episode` is a place in the sorted list of episodes. LeRobot's own number for
it, which messages use, is its `number`.
"""

import contextlib
import functools
import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxreplay.io.datasets import files
from jaxreplay.io.datasets.columns import dataset_error, reporting_errors

_VERSIONS = ("v2.0", "v2.1", "v3.0")


def is_dataset_folder(folder: Path) -> bool:
    return (folder / "meta/info.json").is_file()


def lerobot_error(label: str, text: str) -> ValueError:
    return dataset_error(label, text, where="LeRobot")


class Clip(NamedTuple):
    """The part of a video that is one episode's, in seconds."""

    path: Path
    start: float
    stop: float
    """Infinite if the episode has the video to itself."""


class Metadata:
    """One dataset's declarations. Making it opens no file outside `meta/`.

    Attributes:
        label: How messages name the dataset.
        cameras: Those of the `features` that are videos or images.
        numbers: Each episode's `episode_index`, in rising order.
        lengths: Each episode's rows.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self.label = folder, f"'{folder}'"
        if not is_dataset_folder(folder):
            raise FileNotFoundError(
                f"LeRobot: there is no '{folder / 'meta/info.json'}'. Pass the folder of a dataset "
                "that is on this machine. Nothing is downloaded."
            )
        with self._reporting_damage():
            self._info = info = json.loads((folder / "meta/info.json").read_bytes())
            version, storage = info["codebase_version"], info.get("storage_format") or "lerobot"
            if version not in _VERSIONS or storage != "lerobot":
                raise lerobot_error(
                    self.label,
                    f"the dataset is of version {version}, stored as {storage!r}. Convert it with "
                    f"LeRobot to Parquet and MP4 files of one of the versions {_VERSIONS}.",
                )
            self._shares_files = version == "v3.0"
            self.fps, self.features = info["fps"], info["features"]
            if not 0 < self.fps < np.inf:
                raise ValueError(f"fps is {self.fps}")
            self.cameras = {
                name: x for name, x in self.features.items() if x["dtype"] in ("video", "image")
            }
            self._entries = self._read_episodes()
            self.numbers: list[int] = [int(x["episode_index"]) for x in self._entries]
            self.lengths = np.array([x["length"] for x in self._entries], np.int64)
            if (self.lengths < 0).any():
                raise ValueError(f"an episode's length is {self.lengths.min()}")

    def require_all_listed(self) -> None:
        """Raises if the list of episodes is not whole, as after a recording that was killed."""
        if (total := self._info.get("total_frames")) not in (None, listed := self.lengths.sum()):
            raise lerobot_error(
                self.label,
                f"meta/info.json counts {total:,} frames, but the {len(self.numbers):,} episodes "
                f"that meta/ lists have {listed:,}. Download all of meta/, or finalize() the "
                "recording. To load listed episodes anyway, name them with episodes=.",
            )

    def data_file(self, episode: int) -> Path:
        return self._file("data_path", episode, "data")

    def clip(self, camera: str, episode: int) -> Clip:
        path = self._file("video_path", episode, f"videos/{camera}", video_key=camera)
        if not self._shares_files:
            return Clip(path, 0.0, np.inf)
        with self._reporting_damage():
            entry, prefix = self._entries[episode], f"videos/{camera}"
            return Clip(path, *(float(entry[f"{prefix}/{x}_timestamp"]) for x in ("from", "to")))

    @functools.cached_property
    def tasks(self) -> dict[int, str]:
        """The text of each `task_index`."""
        with self._reporting_damage():
            if not self._shares_files:
                return {int(x["task_index"]): str(x["task"]) for x in self._lines("tasks.jsonl")}
            table = _read_parquet(self._folder / "meta/tasks.parquet")
            # LeRobot saves the texts as a DataFrame's index, which some releases leave unnamed.
            texts = table["task" if "task" in table.column_names else "__index_level_0__"]
            numbers = table["task_index"].to_pylist()
            return dict(zip(numbers, map(str, texts.to_pylist()), strict=True))

    def digest(self) -> bytes:
        """Returns bytes that tell this recording from others, wherever its folder is."""
        digest = hashlib.sha256(json.dumps([self.numbers, self.lengths.tolist()]).encode())
        for name in ("stats.json", "episodes_stats.jsonl"):  # Episodes are often all one length.
            if (path := self._folder / "meta" / name).is_file():
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.digest()

    def _reporting_damage(self) -> contextlib.AbstractContextManager[None]:
        errors = ValueError, LookupError, TypeError, AttributeError, ArithmeticError, OSError
        text = "the metadata is damaged, or lacks an entry"
        return reporting_errors(self.label, text, *errors, where="LeRobot")

    def _lines(self, name: str) -> list[dict[str, Any]]:
        lines = (self._folder / "meta" / name).read_bytes().splitlines()
        return [json.loads(line) for line in lines if line.strip()]

    def _read_episodes(self) -> list[dict[str, Any]]:
        if self._shares_files:
            paths = self._folder.glob("meta/episodes/*/[!.]*.parquet")
            wanted = ("episode_index", "length", "data/", "videos/")
            entries = [row for path in paths for row in _read_parquet(path, wanted).to_pylist()]
        else:
            entries = self._lines("episodes.jsonl")
        by_number: dict[int, dict[str, Any]] = {}
        for entry in entries:
            if by_number.setdefault(entry["episode_index"], entry) != entry:
                raise ValueError(f"episode {entry['episode_index']} has two entries that differ")
        return [by_number[number] for number in sorted(by_number)]

    def _file(self, template: str, episode: int, prefix: str, **fields: Any) -> Path:
        with self._reporting_damage():
            if self._shares_files:
                entry = self._entries[episode]
                fields |= {x: int(entry[f"{prefix}/{x}"]) for x in ("chunk_index", "file_index")}
            else:
                fields["episode_index"] = number = self.numbers[episode]
                fields["episode_chunk"] = number // self._info["chunks_size"]
            path = Path(self._info[template].format(**fields))
        if path.is_absolute() or ".." in path.parts:
            raise lerobot_error(self.label, f"the file '{path}' lies outside the dataset's folder.")
        return self._folder / path


def _read_parquet(path: Path, prefixes: tuple[str, ...] = ("",)) -> Any:
    with files.open_parquet_file(path) as file, files.reporting_parquet_damage(f"'{path}'"):
        return file.read([x for x in file.schema_arrow.names if x.startswith(prefixes)])
