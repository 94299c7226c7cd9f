"""Reads an `.npz` file a few rows at a time, where `np.load` would take whole arrays."""

import contextlib
import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxreplay.io.datasets.columns import problem, reading
from jaxreplay.io.limits import require_memory

_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    ValueError,
    NotImplementedError,
    tokenize.TokenError,
    SyntaxError,
)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[dict[str, Any]]:
    """The file's arrays by name. Names with "/" become nested dicts."""
    with reading(f"'{path}'", "the file is truncated or is not .npz", *_DAMAGE):
        archive = zipfile.ZipFile(path)
    with archive, contextlib.ExitStack() as streams:
        table: dict[str, Any] = {}
        for info in archive.infolist():
            with reading(f"'{path}'", "the file is damaged", *_DAMAGE):
                archive.open(info).close()  # Compares the two copies of its name.
            if info.filename.endswith(".npy"):
                *groups, name = info.filename.removesuffix(".npy").split("/")
                node = table
                for group in groups:
                    node = node.setdefault(group, {}) if isinstance(node, dict) else node
                if isinstance(node, dict):
                    node[name] = Member(archive, info, streams)
        yield table


class Member:
    """One array. Reading on from the last row that was read is fast."""

    def __init__(
        self, archive: zipfile.ZipFile, info: zipfile.ZipInfo, streams: contextlib.ExitStack
    ) -> None:
        self._archive, self._info, self._streams = archive, info, streams
        self._label = f"'{archive.filename}'"
        self._last: tuple[int, bytes] = (-1, b"")

    def _reading(self) -> contextlib.AbstractContextManager[None]:
        return reading(self._label, f"{self._info.filename} is damaged", *_DAMAGE)

    @cached_property
    def _stream(self) -> IO[bytes]:
        return self._streams.enter_context(self._archive.open(self._info))

    @cached_property
    def _header(self) -> tuple[tuple[int, ...], np.dtype, bool, int]:
        """The shape, the dtype, whether the order is Fortran's, and where the data starts."""
        with self._reading():
            formats = np.lib.format
            old = formats.read_magic(self._stream) == (1, 0)
            read = formats.read_array_header_1_0 if old else formats.read_array_header_2_0
            shape, fortran, dtype = read(self._stream)
            offset, size = self._stream.tell(), math.prod(shape) * dtype.itemsize
            if not dtype.hasobject and size != self._info.file_size - offset:
                raise ValueError(
                    f"its header claims the shape {shape}, which is {size:,} bytes, but it has "
                    f"{self._info.file_size - offset:,}"
                )
        return shape, dtype, fortran, offset

    @property
    def shape(self) -> tuple[int, ...]:
        return self._header[0]

    @property
    def dtype(self) -> np.dtype:
        return self._header[1]

    @cached_property
    def _whole(self) -> np.ndarray:
        what = f"{self._info.filename} of {self._label}"
        require_memory("load_dataset", what, self._info.file_size, "Save it in C order.")
        with self._reading():
            return np.frombuffer(self._stream.read(), self.dtype).reshape(self.shape, order="F")

    def __getitem__(self, rows: slice) -> np.ndarray:
        shape, dtype, fortran, offset = self._header
        if dtype.hasobject:
            name = self._info.filename.removesuffix(".npy")
            raise problem(
                self._label,
                f"{name!r} holds pickled objects, which could run code and are not loaded. Pass "
                "dict(np.load(path, allow_pickle=True)) if you trust the file.",
            )
        if fortran:
            return self._whole[rows]
        start, stop, _ = rows.indices(shape[0])
        size = math.prod(shape[1:]) * dtype.itemsize
        # Reads overlap by a row, and going back would decompress from the start.
        known = self._last[1] if start == self._last[0] and start < stop else b""
        with self._reading():
            self._stream.seek(offset + start * size + len(known))
            data = known + self._stream.read((stop - start) * size - len(known))
            self._last = stop - 1, data[len(data) - size :]
            return np.frombuffer(data, dtype).reshape(stop - start, *shape[1:])
