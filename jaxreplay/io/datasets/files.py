"""Opens HDF5, `.npz`, Parquet, Zarr and Vault files as dicts of arrays that are read lazily."""

import contextlib
import functools
import itertools
import json
import math
import re
import shutil
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxreplay.backend.memory import format_bytes
from jaxreplay.io import streams
from jaxreplay.io.datasets import shards
from jaxreplay.io.datasets.columns import concatenate_rows, dataset_error, reporting_errors
from jaxreplay.validation.settings import require

# flashbax Vaults, which have a TensorStore array of `[envs, time, ...]` for each leaf of a pytree.


def vault_structure(folder: Path) -> Any:
    """Returns the pytree of a Vault, given the folder of one of its versions, or else None."""
    try:
        metadata = json.loads((folder / "metadata.json").read_bytes())
    except (OSError, ValueError):
        return None
    return metadata.get("structure_shape") if isinstance(metadata, dict) else None


@contextlib.contextmanager
def open_vault(folder: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Yields the leaves as columns, with the envs one after another, and the rows per env."""
    label, structure = f"'{folder}'", vault_structure(folder)
    if not isinstance(structure, dict):
        raise dataset_error(label, "the Vault's leaves have no names. Pass its episodes as dicts.")
    with _reporting_vault_damage(label):
        length = int(_vault_array(folder, "vault_index").read().result()[0])
    with contextlib.ExitStack() as files:

        def columns(node: Any, name: str) -> Any:
            if isinstance(node, dict):
                return {key: columns(x, f"{name}{key}.") for key, x in node.items()}
            if isinstance(node, list):  # flashbax names no index
                return tuple(columns(x, f"{name}.") for x in node)
            with _reporting_vault_damage(label):
                return node and _VaultColumn(label, _vault_array(folder, name)[:, :length], files)

        yield columns(structure, ""), length


def _vault_array(folder: Path, name: str) -> Any:
    base = {"driver": "file", "path": f"{folder.absolute()}/"}
    spec = {"driver": "zarr", "kvstore": {"driver": "ocdbt", "base": base, "path": name}}
    return require("tensorstore", "datasets").open(spec, read=True).result()


def _reporting_vault_damage(label: str) -> contextlib.AbstractContextManager[None]:
    return reporting_errors(label, "the Vault is damaged", ValueError, IndexError)


class _VaultColumn:
    """One leaf, as rows. A chunk of it spans many envs, so it is unpacked once, to a file."""

    def __init__(self, label: str, store: Any, files: contextlib.ExitStack) -> None:
        self._label, self._store, self._files = label, store, files
        envs, length, *rest = store.shape
        self.shape, self.dtype = (envs * length, *rest), store.dtype.numpy_dtype

    @functools.cached_property
    def _rows(self) -> np.ndarray:
        store, size = self._store, self._store.size * self.dtype.itemsize
        if not size:
            return np.zeros(self.shape, self.dtype)
        if size > (free := shutil.disk_usage(tempfile.gettempdir()).free):
            raise dataset_error(
                self._label,
                f"unpacking a leaf needs {format_bytes(size)}, but {tempfile.gettempdir()} has "
                f"{format_bytes(free)} free. Set TMPDIR to a folder with more room.",
            )
        file = self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        values = np.memmap(file, self.dtype, "w+", shape=store.shape)
        envs, steps = store.chunk_layout.read_chunk.shape[:2]
        starts = range(0, store.shape[0], envs), range(0, store.shape[1], steps)
        for env, step in itertools.product(*starts):
            part = np.s_[
                env : min(env + envs, len(values)), step : min(step + steps, store.shape[1])
            ]
            with _reporting_vault_damage(self._label):
                values[part] = store[part].read().result()
        return values.reshape(self.shape)

    def __getitem__(self, rows: slice) -> np.ndarray:
        return np.array(self._rows[rows])


# `.npz` files, which are read a few rows at a time, where `np.load` would read whole arrays.


_NPZ_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    ValueError,
    NotImplementedError,
    tokenize.TokenError,
    SyntaxError,
)


@contextlib.contextmanager
def open_npz(path: Path) -> Iterator[dict[str, Any]]:
    """Yields the file's arrays by name. Names with "/" become nested dicts."""
    with reporting_errors(f"'{path}'", "the file is truncated or is not .npz", *_NPZ_ERRORS):
        archive = zipfile.ZipFile(path)
    with archive, contextlib.ExitStack() as cleanup:
        table: dict[str, Any] = {}
        for info in archive.infolist():
            with reporting_errors(f"'{path}'", "the file is damaged", *_NPZ_ERRORS):
                archive.open(info).close()  # Compares the two copies of its name.
            if info.filename.endswith(".npy"):
                *groups, name = info.filename.removesuffix(".npy").split("/")
                node = table
                for group in groups:
                    node = node.setdefault(group, {}) if isinstance(node, dict) else node
                if isinstance(node, dict):
                    node[name] = _NpzColumn(archive, info, cleanup)
        yield table


class _NpzColumn:
    """One array of an `.npz` file. Reading its rows in order is fast."""

    def __init__(
        self, archive: zipfile.ZipFile, info: zipfile.ZipInfo, cleanup: contextlib.ExitStack
    ) -> None:
        self._archive, self._info, self._cleanup = archive, info, cleanup
        self._label = f"'{archive.filename}'"
        self._last: tuple[int, bytes] = (-1, b"")

    def _reporting_damage(self) -> contextlib.AbstractContextManager[None]:
        return reporting_errors(self._label, f"{self._info.filename} is damaged", *_NPZ_ERRORS)

    @functools.cached_property
    def _stream(self) -> IO[bytes]:
        return self._cleanup.enter_context(self._archive.open(self._info))

    @functools.cached_property
    def _header(self) -> tuple[tuple[int, ...], np.dtype, bool, int]:
        """The shape, the dtype, whether the order is Fortran's, and where the data starts."""
        with self._reporting_damage():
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

    @functools.cached_property
    def _whole_array(self) -> np.ndarray:
        what = f"{self._info.filename} of {self._label}"
        streams.require_memory("load_dataset", what, self._info.file_size, "Save it in C order.")
        with self._reporting_damage():
            return np.frombuffer(self._stream.read(), self.dtype).reshape(self.shape, order="F")

    def __getitem__(self, rows: slice) -> np.ndarray:
        shape, dtype, fortran, offset = self._header
        if dtype.hasobject:
            name = self._info.filename.removesuffix(".npy")
            raise dataset_error(
                self._label,
                f"{name!r} holds pickled objects, which could run code and are not loaded. Pass "
                "dict(np.load(path, allow_pickle=True)) if you trust the file.",
            )
        if fortran:
            return self._whole_array[rows]
        start, stop, _ = rows.indices(shape[0])
        size = math.prod(shape[1:]) * dtype.itemsize
        # Reads overlap by a row, and going back would decompress from the start.
        known = self._last[1] if start == self._last[0] and start < stop else b""
        with self._reporting_damage():
            self._stream.seek(offset + start * size + len(known))
            data = known + self._stream.read((stop - start) * size - len(known))
            self._last = stop - 1, data[len(data) - size :]
            return np.frombuffer(data, dtype).reshape(stop - start, *shape[1:])


# Parquet files, through pyarrow.


def reporting_parquet_damage(label: str) -> contextlib.AbstractContextManager[None]:
    errors = OSError, require("pyarrow", "lerobot").ArrowException
    return reporting_errors(label, "the Parquet file is truncated or damaged", *errors)


def open_parquet_file(path: Path) -> Any:
    with reporting_parquet_damage(f"'{path}'"):
        return require("pyarrow.parquet", "lerobot").ParquetFile(
            path.absolute(), buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
        )


@contextlib.contextmanager
def open_parquet(path: Path) -> Iterator[dict[str, Any]]:
    """Yields the columns by name. A struct is a dict, a list is an axis, and a null is masked."""
    with open_parquet_file(path) as file:

        def read(name: str, length: int) -> Iterator[Any]:
            batches = file.iter_batches(length, columns=[name], use_threads=False)
            return (batch.column(name) for batch in batches)

        yield arrow_columns(f"'{path}'", file.schema_arrow, file.metadata.num_rows, read)


_ReadArrow = Callable[[str, int], Iterator[Any]]
"""Yields the column of that name in pieces, which should be about that long."""


def arrow_columns(label: str, schema: Any, rows: int, read: _ReadArrow) -> dict[str, Any]:
    """Returns the columns of an Arrow schema by name. None is read until it is used."""

    def node(kind: Any, keys: tuple[str, ...]) -> Any:
        if require("pyarrow", "lerobot").types.is_struct(kind):
            return {x.name: node(x.type, (*keys, x.name)) for x in kind}
        return _ParquetColumn(label, rows, read, keys)

    return {x.name: node(x.type, (x.name,)) for x in schema}


def arrow_to_numpy(array: Any) -> np.ndarray:
    """Converts a flat array with no nulls. pyarrow's `to_numpy` would import pandas (50 MB)."""
    types = require("pyarrow", "lerobot").types
    if types.is_dictionary(array.type):
        return arrow_to_numpy(array.dictionary_decode())
    if types.is_boolean(array.type):
        return arrow_to_numpy(array.cast("uint8")).view(bool)
    if types.is_integer(array.type) or types.is_floating(array.type):
        return np.from_dlpack(array)
    return np.fromiter(array.to_pylist(), object)


class _ParquetColumn:
    """One column of a Parquet file. Reading its rows in order is fast."""

    def __init__(self, label: str, rows: int, read: _ReadArrow, keys: tuple[str, ...]) -> None:
        self._label, self._rows, self._read_arrow, self._keys = label, rows, read, keys
        self._batches: Iterator[Any] | None = None
        self._start, self._cached = 0, list[np.ndarray]()

    def _read(self, length: int) -> Iterator[Any]:
        for array in self._read_arrow(self._keys[0], length):
            for key in self._keys[1:]:
                array = array.flatten()[array.type.get_field_index(key)]
            yield array

    @functools.cached_property
    def _first_row(self) -> np.ndarray:
        """The first row that has a value, as `[1, ...]`."""
        with reporting_parquet_damage(self._label):
            arrays = (x.drop_null()[:1] for x in self._read(16) if x.null_count < len(x))
            return next(map(self._as_numpy, arrays), np.zeros(1, np.float32))

    @property
    def shape(self) -> tuple[int, ...]:
        return (self._rows, *self._first_row.shape[1:])

    @property
    def dtype(self) -> np.dtype:
        return self._first_row.dtype

    def _as_numpy(self, array: Any) -> np.ndarray:
        if array.null_count:
            rows = np.ma.masked_all((len(array), *self.shape[1:]), self.dtype)
            if array.null_count < len(array):
                present = self._as_numpy(array.drop_null())
                rows[arrow_to_numpy(array.is_valid())] = self._checked(present)
            return rows
        if hasattr(array, "to_numpy_ndarray"):  # a tensor of a fixed shape
            return np.asarray(array.to_numpy_ndarray())
        if not hasattr(array := getattr(array, "storage", array), "value_lengths"):
            return arrow_to_numpy(array)
        if (values := array.flatten()).null_count or np.ptp(arrow_to_numpy(array.value_lengths())):
            raise self._ragged()
        inner = self._as_numpy(values) if len(values) else np.zeros(0, np.float32)
        return inner.reshape(len(array), len(values) // len(array), *inner.shape[1:])

    def _checked(self, rows: np.ndarray) -> np.ndarray:
        if rows.shape[1:] != self.shape[1:]:
            raise self._ragged()
        return rows

    def _ragged(self) -> ValueError:
        name = "/".join(self._keys)
        return dataset_error(self._label, f"the rows of {name!r} differ in shape, or hold nulls.")

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        if self._batches is None or start < self._start:
            first = self._first_row.flat[0] if self._first_row.size else None
            size = len(first) if isinstance(first, bytes) else self._first_row.nbytes
            self._batches = self._read(streams.chunk_length(4 * size))
            self._start, self._cached = 0, []
        with reporting_parquet_damage(self._label):
            while True:
                while self._cached and self._start + len(self._cached[0]) <= start:
                    self._start += len(self._cached.pop(0))
                if self._start + sum(map(len, self._cached)) >= stop:
                    break
                self._cached.append(self._checked(self._as_numpy(next(self._batches))))
        offsets = np.cumsum([self._start, *map(len, self._cached)])
        pieces = [
            x[max(start - offset, 0) : max(stop - offset, 0)]
            for x, offset in zip(self._cached, offsets, strict=False)
        ]
        return concatenate_rows([self._first_row[:0], *pieces])


# Zarr stores, in a folder or a zip file, through TensorStore.


_ZARR_ROOT_FILES = (".zgroup", "zarr.json")
_ZARR_CACHE = {"cache_pool": {"total_bytes_limit": 32 * 2**20}}  # A chunk may span many reads.


def _is_zarr(path: Path) -> bool:
    if path.suffix.lower() == ".zip" and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return not set(archive.namelist()).isdisjoint(_ZARR_ROOT_FILES)
    return any((path / name).is_file() for name in _ZARR_ROOT_FILES)


def _open_zarr(path: Path) -> dict[str, Any]:
    """Returns the store's arrays, with a dict for each group."""
    file = {"driver": "file", "path": str(path.absolute())}

    def node(folder: Any, name: str) -> Any:
        store = file | {"path": f"{file['path']}/{name}"}
        if not path.is_dir():
            store = {"driver": "zip", "base": file, "path": name}  # type: ignore[dict-item]
        if (folder / ".zarray").exists():
            return _ZarrColumn(f"'{path}'", name[:-1], {"driver": "zarr", "kvstore": store})
        if (about := folder / "zarr.json").exists() and "shape" in json.loads(about.read_bytes()):
            return _ZarrColumn(f"'{path}'", name[:-1], {"driver": "zarr3", "kvstore": store})
        return {x.name: node(x, f"{name}{x.name}/") for x in folder.iterdir() if x.is_dir()}

    if path.is_dir():
        return dict(node(path, ""))
    with zipfile.ZipFile(path) as archive:
        return dict(node(zipfile.Path(archive), ""))


class _ZarrColumn:
    """One array of a Zarr store. It is opened only if used, since TensorStore lacks some codecs."""

    def __init__(self, label: str, name: str, spec: dict[str, Any]) -> None:
        self._label, self._name, self._spec = label, name, spec | {"context": _ZARR_CACHE}

    @functools.cached_property
    def _store(self) -> Any:
        name = self._name.removeprefix("data/")
        text = f"{name!r} cannot be read. Leave it out with ignore=[{name!r}], or save it again"
        with reporting_errors(self._label, text, ValueError):
            return require("tensorstore", "datasets").open(self._spec, read=True).result()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._store.shape)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self._store.dtype.numpy_dtype)

    def __getitem__(self, rows: slice) -> np.ndarray:
        with reporting_errors(self._label, f"{self._name!r} is damaged", ValueError):
            return np.asarray(self._store[slice(*rows.indices(self.shape[0]))].read().result())


# Files of any kind.


SUPPORTED_SOURCES = (
    "an HDF5, .npz or Parquet file or a folder of them, a Zarr store, a Minari dataset or its id, "
    "the folder of a LeRobot dataset or a Vault, a list of any of these, a dict of columns, or an "
    "iterable of episodes"
)
_SUFFIXES = {".npz": "NumPy", ".hdf5": "HDF5", ".h5": "HDF5", ".parquet": "Parquet"}


def list_files(path: Path) -> list[Path]:
    """Returns a file itself, or the data files of a folder, which must all be of one kind."""
    if not path.exists():
        raise FileNotFoundError(f"load_dataset: there is no '{path}'. Pass {SUPPORTED_SOURCES}.")
    if not path.is_dir() or _is_zarr(path):
        return [path]
    entries = sorted((x for x in path.iterdir() if x.name[0] != "."), key=natural_order)
    kinds = {x: kind for x in entries if (kind := _kind(x))}
    if len(examples := {kind: x.name for x, kind in kinds.items()}) > 1:
        raise dataset_error(
            f"'{path}'",
            f"the files are of several kinds, such as {list(examples.values())}, and may be copies "
            "of each other. Pass those to read as a list.",
        )
    if kinds:
        return list(kinds)
    versions = [str(x) for x in entries if vault_structure(x) is not None]
    fix = f"one of the Vault's versions: {versions}" if versions else SUPPORTED_SOURCES
    raise FileNotFoundError(
        f"load_dataset: '{path}' has no .npz, HDF5 or Parquet files, and its subfolders are not "
        f"searched. Pass {fix}."
    )


def _kind(path: Path) -> str | None:
    return "Zarr" if _is_zarr(path) else _SUFFIXES.get(path.suffix.lower())


def natural_order(name: Any) -> list[Any]:
    """Sorts episode 2 before episode 10."""
    return [int(x) if i % 2 else x for i, x in enumerate(re.split(r"(\d+)", str(name)))]


@contextlib.contextmanager
def open_file(path: Path) -> Iterator[Mapping[str, Any]]:
    """Yields the arrays of a file of any supported kind, by name."""
    # h5py reports a broken header in all of these ways, and only when it is reached.
    errors = reporting_errors(f"'{path}'", "the file is damaged", OSError, KeyError, RuntimeError)
    with _open_by_kind(path) as arrays, errors:
        yield shards.without_unwritten_rows(path, arrays)


def _open_by_kind(path: Path) -> contextlib.AbstractContextManager[Any]:
    if _is_zarr(path):
        return contextlib.nullcontext(_open_zarr(path))
    with path.open("rb") as file:
        start, suffix = file.read(4), path.suffix.lower()
    if start[:2] == b"PK" or suffix == ".npz":
        return open_npz(path)
    if start == b"PAR1" or suffix == ".parquet":
        return open_parquet(path)
    with reporting_errors(
        f"'{path}'", "the file is truncated, or is not HDF5, .npz or Parquet", OSError
    ):
        # The cache holds a compressed file's chunks, which may span many reads.
        return require("h5py", "datasets").File(path, "r", rdcc_nbytes=32 * 2**20)
