"""Finds the files of a folder, and opens each as a mapping of arrays, whatever its kind."""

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
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxreplay.backend.memory import format_bytes
from jaxreplay.io import streams
from jaxreplay.io.datasets import shards
from jaxreplay.io.datasets.columns import concatenated, problem, reading
from jaxreplay.io.streams import require_memory
from jaxreplay.validation.settings import require

# Reads a flashbax Vault: a TensorStore array of `[envs, time, ...]` for each leaf of a pytree.


def structure_at(folder: Path) -> Any:
    """The pytree of the Vault whose version folder this is, or None."""
    try:
        metadata = json.loads((folder / "metadata.json").read_bytes())
    except (OSError, ValueError):
        return None
    return metadata.get("structure_shape") if isinstance(metadata, dict) else None


@contextlib.contextmanager
def open_vault(folder: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """The leaves as columns in which env follows env, and the rows of each env."""
    label, structure = f"'{folder}'", structure_at(folder)
    if not isinstance(structure, dict):
        raise problem(label, "the Vault's leaves have no names. Pass its episodes as dicts.")
    with _reading(label):
        length = int(_open(folder, "vault_index").read().result()[0])
    with contextlib.ExitStack() as files:

        def columns(node: Any, name: str) -> Any:
            if isinstance(node, dict):
                return {key: columns(x, f"{name}{key}.") for key, x in node.items()}
            if isinstance(node, list):  # flashbax names no index
                return tuple(columns(x, f"{name}.") for x in node)
            with _reading(label):
                return node and _VaultColumn(label, _open(folder, name)[:, :length], files)

        yield columns(structure, ""), length


def _open(folder: Path, name: str) -> Any:
    base = {"driver": "file", "path": f"{folder.absolute()}/"}
    spec = {"driver": "zarr", "kvstore": {"driver": "ocdbt", "base": base, "path": name}}
    return require("tensorstore", "datasets").open(spec, read=True).result()


def _reading(label: str) -> contextlib.AbstractContextManager[None]:
    return reading(label, "the Vault is damaged", ValueError, IndexError)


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
            raise problem(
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
            with _reading(self._label):
                values[part] = store[part].read().result()
        return values.reshape(self.shape)

    def __getitem__(self, rows: slice) -> np.ndarray:
        return np.array(self._rows[rows])


# Finds the files of a folder, and opens each as a mapping of arrays, whatever its kind.


# Reads an `.npz` file a few rows at a time, where `np.load` would take whole arrays.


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
def open_npz(path: Path) -> Iterator[dict[str, Any]]:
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


# Reads a Parquet file's columns a few rows at a time, through pyarrow.


def damage(label: str) -> contextlib.AbstractContextManager[None]:
    errors = OSError, require("pyarrow", "lerobot").ArrowException
    return reading(label, "the Parquet file is truncated or damaged", *errors)


def file_at(path: Path) -> Any:
    with damage(f"'{path}'"):
        return require("pyarrow.parquet", "lerobot").ParquetFile(
            path.absolute(), buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
        )


@contextlib.contextmanager
def open_parquet(path: Path) -> Iterator[dict[str, Any]]:
    """The file's columns by name. A struct is a dict, a list is an axis, and a null is masked."""
    with file_at(path) as file:

        def node(kind: Any, keys: tuple[str, ...]) -> Any:
            if require("pyarrow", "lerobot").types.is_struct(kind):
                return {x.name: node(x.type, (*keys, x.name)) for x in kind}
            return _ParquetColumn(f"'{path}'", file, keys)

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


class _ParquetColumn:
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


# Reads a Zarr store, in a folder or a zip file, through TensorStore.


_ROOTS = (".zgroup", "zarr.json")
_CACHE = {"cache_pool": {"total_bytes_limit": 32 * 2**20}}  # A chunk may span many reads.


def is_at(path: Path) -> bool:
    if path.suffix.lower() == ".zip" and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return not set(archive.namelist()).isdisjoint(_ROOTS)
    return any((path / name).is_file() for name in _ROOTS)


def arrays_in(path: Path) -> dict[str, Any]:
    """The store's arrays, with a dict for each group."""
    file = {"driver": "file", "path": str(path.absolute())}

    def node(folder: Any, name: str) -> Any:
        store = file | {"path": f"{file['path']}/{name}"}
        if not path.is_dir():
            store = {"driver": "zip", "base": file, "path": name}  # type: ignore[dict-item]
        if (folder / ".zarray").exists():
            return _Array(f"'{path}'", name[:-1], {"driver": "zarr", "kvstore": store})
        if (about := folder / "zarr.json").exists() and "shape" in json.loads(about.read_bytes()):
            return _Array(f"'{path}'", name[:-1], {"driver": "zarr3", "kvstore": store})
        return {x.name: node(x, f"{name}{x.name}/") for x in folder.iterdir() if x.is_dir()}

    if path.is_dir():
        return dict(node(path, ""))
    with zipfile.ZipFile(path) as archive:
        return dict(node(zipfile.Path(archive), ""))


class _Array:
    """It is opened only if it is used, since TensorStore lacks some codecs."""

    def __init__(self, label: str, name: str, spec: dict[str, Any]) -> None:
        self._label, self._name, self._spec = label, name, spec | {"context": _CACHE}

    @functools.cached_property
    def _store(self) -> Any:
        name = self._name.removeprefix("data/")
        text = f"{name!r} cannot be read. Leave it out with ignore=[{name!r}], or save it anew"
        with reading(self._label, text, ValueError):
            return require("tensorstore", "datasets").open(self._spec, read=True).result()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._store.shape)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self._store.dtype.numpy_dtype)

    def __getitem__(self, rows: slice) -> np.ndarray:
        with reading(self._label, f"{self._name!r} is damaged", ValueError):
            return np.asarray(self._store[slice(*rows.indices(self.shape[0]))].read().result())


# Finds the files of a folder, and opens each as a mapping of arrays, whatever its kind.


KINDS = (
    "an HDF5, .npz or Parquet file or a folder of them, a Zarr store, a Minari dataset or its id, "
    "the folder of a LeRobot dataset or a Vault, a list of any of these, a dict of columns, or an "
    "iterable of episodes"
)
_SUFFIXES = {".npz": "NumPy", ".hdf5": "HDF5", ".h5": "HDF5", ".parquet": "Parquet"}


def at(path: Path) -> list[Path]:
    """A file itself, or the files of a folder, which must be of one kind."""
    if not path.exists():
        raise FileNotFoundError(f"load_dataset: there is no '{path}'. Pass {KINDS}.")
    if not path.is_dir() or is_at(path):
        return [path]
    entries = sorted((x for x in path.iterdir() if x.name[0] != "."), key=natural_order)
    kinds = {x: kind for x in entries if (kind := _kind(x))}
    if len(examples := {kind: x.name for x, kind in kinds.items()}) > 1:
        raise problem(
            f"'{path}'",
            f"the files are of several kinds, such as {list(examples.values())}, and may be copies "
            "of each other. Pass those to read as a list.",
        )
    if kinds:
        return list(kinds)
    versions = [str(x) for x in entries if structure_at(x) is not None]
    fix = f"one of the Vault's versions: {versions}" if versions else KINDS
    raise FileNotFoundError(
        f"load_dataset: '{path}' has no .npz, HDF5 or Parquet files, and its subfolders are not "
        f"searched. Pass {fix}."
    )


def _kind(path: Path) -> str | None:
    return "Zarr" if is_at(path) else _SUFFIXES.get(path.suffix.lower())


def natural_order(name: Any) -> list[Any]:
    """Sorts episode 2 before episode 10."""
    return [int(x) if i % 2 else x for i, x in enumerate(re.split(r"(\d+)", str(name)))]


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Mapping[str, Any]]:
    # h5py reports a broken header in all of these ways, and only when it is reached.
    damage = reading(f"'{path}'", "the file is damaged", OSError, KeyError, RuntimeError)
    with _arrays_in(path) as arrays, damage:
        yield shards.written_rows(path, arrays)


def _arrays_in(path: Path) -> contextlib.AbstractContextManager[Any]:
    if is_at(path):
        return contextlib.nullcontext(arrays_in(path))
    with path.open("rb") as file:
        start, suffix = file.read(4), path.suffix.lower()
    if start[:2] == b"PK" or suffix == ".npz":
        return open_npz(path)
    if start == b"PAR1" or suffix == ".parquet":
        return open_parquet(path)
    with reading(f"'{path}'", "the file is truncated, or is not HDF5, .npz or Parquet", OSError):
        # The cache holds a compressed file's chunks, which may span many reads.
        return require("h5py", "datasets").File(path, "r", rdcc_nbytes=32 * 2**20)
