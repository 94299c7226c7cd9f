"""Host arrays as Zarr arrays, which TensorStore compresses and checks on threads of its own."""

import functools
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jaxreplay.io.checkpoints.folder import CheckpointFolder, context, tensorstore

Arrays = dict[str, np.ndarray]

_CHUNK_BYTES = 4 * 2**20


class Writer:
    """Writes each set of arrays while the caller prepares the next. Exiting waits for the last."""

    def __init__(self, folder: CheckpointFolder) -> None:
        self._folder = folder
        self._writes: list[Any] = []

    def write(self, path: str, arrays: Arrays) -> dict[str, int]:
        """Starts to write arrays, which are not empty and will not change, each under its name.

        Returns their checksums, by which `load` can tell them from any other save's.
        """
        self._finish()
        opening = [
            _open(self._folder, f"{path}/{name}", _new_spec(x)) for name, x in arrays.items()
        ]
        for store, value in zip(_results(opening), arrays.values(), strict=True):
            self._writes.append(store.write(value, can_reference_source_data_indefinitely=True))
        return {name: _checksum(x) for name, x in arrays.items()}

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, *_: object) -> None:
        self._finish()

    def _finish(self) -> None:
        writes, self._writes = self._writes, []
        _results(writes)


def start_reading(
    folder: CheckpointFolder,
    path: str,
    names: Iterable[str],
    check_headers: Callable[[dict[str, Any]], None],
    checksums: dict[str, int] | None,
) -> Callable[[], Arrays]:
    """Starts to read arrays, and returns a function that waits for them.

    `check_headers` first gets their shapes and dtypes, so that it can refuse a damaged size.
    """
    strictly = {"open": True, "fill_missing_data_reads": False}
    opening = {name: _open(folder, f"{path}/{name}", strictly) for name in names}
    stores = {name: x.result() for name, x in opening.items()}
    check_headers({name: (x.shape, x.dtype.numpy_dtype) for name, x in stores.items()})
    reads = {name: x.read() for name, x in stores.items()}

    @functools.cache
    def finish() -> Arrays:
        found = {name: x.result() for name, x in reads.items()}
        for name, x in found.items():
            if checksums is not None and _checksum(x) != checksums[name]:
                raise ValueError(f"the array {path}/{name} is not the one that was saved")
        return found

    return finish


def _checksum(value: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(value, value.dtype.newbyteorder("<")).data)


def _results(futures: list[Any]) -> list[Any]:
    """Waits for all futures before raising, so that none writes to a folder after its removal."""
    for future in futures:
        future.exception()
    return [future.result() for future in futures]


def _open(folder: CheckpointFolder, path: str, spec: dict[str, Any]) -> Any:
    spec = spec | {"driver": "zarr3"}
    return tensorstore().open(spec, kvstore=folder.store / f"{path}/", context=context())


def _new_spec(value: np.ndarray) -> dict[str, Any]:
    chunks = -(-value.nbytes // _CHUNK_BYTES)
    shape = [-(-len(value) // chunks), *value.shape[1:]]
    return {
        "create": True,
        "store_data_equal_to_fill_value": True,
        "metadata": {
            "shape": value.shape,
            "data_type": value.dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shape}},
            "codecs": [
                {"name": "bytes", "configuration": {"endian": "little"}},
                {"name": "zstd", "configuration": {"level": 1}},
                {"name": "crc32c"},
            ],
        },
    }
