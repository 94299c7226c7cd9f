"""Reads a Parquet file's columns a few rows at a time, through pyarrow."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxreplay.io import streams
from jaxreplay.io.datasets.columns import concatenated, problem, reading
from jaxreplay.validation.optional import require


def damage(label: str) -> contextlib.AbstractContextManager[None]:
    errors = OSError, require("pyarrow", "lerobot").ArrowException
    return reading(label, "the Parquet file is truncated or damaged", *errors)


def file_at(path: Path) -> Any:
    with damage(f"'{path}'"):
        return require("pyarrow.parquet", "lerobot").ParquetFile(
            path.absolute(), buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
        )


@contextlib.contextmanager
def opened(path: Path) -> Iterator[dict[str, Any]]:
    """The file's columns by name. A struct is a dict, a list is an axis, and a null is masked."""
    with file_at(path) as file:

        def node(kind: Any, keys: tuple[str, ...]) -> Any:
            if require("pyarrow", "lerobot").types.is_struct(kind):
                return {x.name: node(x.type, (*keys, x.name)) for x in kind}
            return _Leaf(f"'{path}'", file, keys)

        yield {x.name: node(x.type, (x.name,)) for x in file.schema_arrow}


def _values(array: Any) -> np.ndarray:
    """A flat array with no nulls. pyarrow's `to_numpy` would import pandas, which takes 50 MB."""
    types = require("pyarrow", "lerobot").types
    if types.is_dictionary(array.type):
        return _values(array.dictionary_decode())
    if types.is_boolean(array.type):
        return _values(array.cast("uint8")).view(bool)
    if types.is_integer(array.type) or types.is_floating(array.type):
        return np.from_dlpack(array)
    return np.fromiter(array.to_pylist(), object)


class _Leaf:
    """One column. Reading on from the last rows that were read is fast."""

    def __init__(self, label: str, file: Any, keys: tuple[str, ...]) -> None:
        self._label, self._file, self._keys = label, file, keys
        self._batches: Iterator[Any] | None = None
        self._start, self._held = 0, list[np.ndarray]()

    def _read(self, length: int) -> Iterator[Any]:
        for batch in self._file.iter_batches(length, columns=self._keys[:1], use_threads=False):
            array = batch.column(self._keys[0])
            for key in self._keys[1:]:
                array = array.flatten()[array.type.get_field_index(key)]
            yield array

    @functools.cached_property
    def _like(self) -> np.ndarray:
        """The first row that has a value, as `[1, ...]`."""
        with damage(self._label):
            arrays = (x.drop_null()[:1] for x in self._read(16) if x.null_count < len(x))
            return next(map(self._as_numpy, arrays), np.zeros(1, np.float32))

    @property
    def shape(self) -> tuple[int, ...]:
        return (self._file.metadata.num_rows, *self._like.shape[1:])

    @property
    def dtype(self) -> np.dtype:
        return self._like.dtype

    def _as_numpy(self, array: Any) -> np.ndarray:
        if array.null_count:
            rows = np.ma.masked_all((len(array), *self.shape[1:]), self.dtype)
            if array.null_count < len(array):
                present = self._as_numpy(array.drop_null())
                rows[_values(array.is_valid())] = self._checked(present)
            return rows
        if hasattr(array, "to_numpy_ndarray"):  # a tensor of a fixed shape
            return np.asarray(array.to_numpy_ndarray())
        if not hasattr(array := getattr(array, "storage", array), "value_lengths"):
            return _values(array)
        if (values := array.flatten()).null_count or np.ptp(_values(array.value_lengths())):
            raise self._ragged()
        inner = self._as_numpy(values) if len(values) else np.zeros(0, np.float32)
        return inner.reshape(len(array), len(values) // len(array), *inner.shape[1:])

    def _checked(self, rows: np.ndarray) -> np.ndarray:
        if rows.shape[1:] != self.shape[1:]:
            raise self._ragged()
        return rows

    def _ragged(self) -> ValueError:
        name = "/".join(self._keys)
        return problem(self._label, f"the rows of {name!r} differ in shape, or hold nulls.")

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        if self._batches is None or start < self._start:
            first = self._like.flat[0] if self._like.size else None
            size = len(first) if isinstance(first, bytes) else self._like.nbytes
            self._batches = self._read(streams.chunk_length(4 * size))
            self._start, self._held = 0, []
        with damage(self._label):
            while True:
                while self._held and self._start + len(self._held[0]) <= start:
                    self._start += len(self._held.pop(0))
                if self._start + sum(map(len, self._held)) >= stop:
                    break
                self._held.append(self._checked(self._as_numpy(next(self._batches))))
        offsets = np.cumsum([self._start, *map(len, self._held)])
        pieces = [
            x[max(start - offset, 0) : max(stop - offset, 0)]
            for x, offset in zip(self._held, offsets, strict=False)
        ]
        return concatenated([self._like[:0], *pieces])
