"""A camera whose pictures are PNG, JPEG or TIFF files inside the rows of the Parquet files."""

import contextlib
import io
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxreplay.io.datasets import files
from jaxreplay.io.datasets.lerobot.decoders import import_av
from jaxreplay.io.datasets.lerobot.metadata import Metadata, lerobot_error
from jaxreplay.io.datasets.lerobot.rows import Rows, require_column
from jaxreplay.validation.settings import require

_CODECS = {b"\x89P": "png", b"\xff\xd8": "mjpeg", b"II": "tiff", b"MM": "tiff"}


class ImageCache:
    """One column's encoded pictures, in a temporary file.

    Parquet can reach a row only by reading its whole row group, so each group is copied once.

    Args:
        keeps_all: If false, only the newest group is kept, which suits reading in order.
    """

    def __init__(self, name: str, keeps_all: bool) -> None:
        self._name, self._keeps_all = name, keeps_all
        self._file: IO[bytes] | None = None
        self._groups: dict[Path, list[tuple[range, np.ndarray]]] = {}
        """For each group that was copied, its rows and where their bytes begin and end."""
        self._end = 0
        """Where the last whole group ends. What a failed copy left after that is written over."""
        self._lock = threading.Lock()

    def read(self, path: Path, row: int) -> bytes:
        with self._lock:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            known = (x for x in self._groups.get(path, ()) if row in x[0])
            rows, bounds = next(known, None) or self._copy_group(self._file, path, row)
            start, stop = bounds[row - rows.start :][:2].tolist()
            self._file.seek(start)
            return self._file.read(stop - start)

    def _copy_group(self, cache: IO[bytes], path: Path, row: int) -> tuple[range, np.ndarray]:
        if not self._keeps_all:
            self._groups.clear()
            self._end = 0
        bounds = [cache.seek(self._end)]
        with files.open_parquet_file(path) as file:
            sizes = [file.metadata.row_group(x).num_rows for x in range(file.num_row_groups)]
            ends = np.cumsum(sizes).tolist()
            group = int(np.searchsorted(ends, row, "right"))
            for encoded in self._pictures_in(path, file, group):
                try:
                    bounds.append(bounds[-1] + cache.write(encoded))
                except OSError as error:
                    error.add_note("LeRobot's images go in a temporary file. TMPDIR sets where.")
                    raise
        copied = range(ends[group] - sizes[group], ends[group]), np.array(bounds)
        self._groups.setdefault(path, []).append(copied)
        self._end = bounds[-1]
        return copied

    def _pictures_in(self, path: Path, file: Any, group: int) -> Iterator[bytes]:
        name = self._name
        require_column(path, file.schema_arrow.names, name)
        with files.reporting_parquet_damage(f"'{path}'"):
            for batch in file.iter_batches(16, [group], [name], use_threads=False):
                for cell in batch.column(name).to_pylist():
                    encoded = cell.get("bytes") if isinstance(cell, dict) else cell
                    yield encoded if isinstance(encoded, bytes) else b""

    def close(self) -> None:
        if self._file:
            self._file.close()


class ImageCamera:
    """Gives rows the pictures that they hold."""

    def __init__(self, metadata: Metadata, rows: Rows, name: str) -> None:
        self._metadata, self._rows, self._name = metadata, rows, name

    def frames(self, episode: int, rows: list[int], cache: ImageCache) -> Iterator[Any]:
        """Yields PyAV's frame for each of an episode's `rows`."""
        path, place = self._rows.place(episode)
        for row in rows:
            if (frame := _decode(cache.read(path, place[row]))) is None:
                raise lerobot_error(
                    f"'{path}'",
                    f"frame {row} of episode {self._metadata.numbers[episode]} is not a whole PNG, "
                    f"JPEG or TIFF file. Repair the dataset, or pass ignore=[{self._name!r}].",
                )
            yield frame


def _decode(encoded: bytes) -> Any:
    av = import_av()
    with contextlib.suppress(av.FFmpegError, LookupError):
        # A decoder that is used again takes a PNG for a change to the one before.
        decoder = av.CodecContext.create(_CODECS[encoded[:2]], "r")
        decoder.thread_count, decoder.options = 1, {"err_detect": "explode"}
        return decoder.decode(av.Packet(encoded))[0]
    return _decode_floats(encoded) if _CODECS.get(encoded[:2]) == "tiff" else None


def _decode_floats(tiff: bytes) -> Any:
    """LeRobot saves depths in metres as a TIFF file of floats, which FFmpeg cannot read."""
    pillow = require("PIL.Image", "lerobot")
    with contextlib.suppress(OSError), pillow.open(io.BytesIO(tiff), formats=["TIFF"]) as image:
        if image.mode == "F":
            return import_av().VideoFrame.from_ndarray(np.array(image), "grayf32le")
    return None
