"""A dict of host arrays as one Orbax checkpoint, whose files have checksums.

Orbax makes the index and does the reading. The arrays are written straight to TensorStore, on which
it is built: its own writer skips host arrays in every process but 0, and starts threads, which a
background save may not do once Python is exiting.
"""

import functools
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxreplay.io.checkpoints.folder import flush
from jaxreplay.validation.optional import require

Arrays = dict[str, np.ndarray]
Files = dict[str, list[int]]
"""Each file's size and CRC-32, by its relative path."""

_INDEX = "_METADATA"
_CHUNK_BYTES = 4 * 2**20


def orbax() -> Any:
    return require("orbax.checkpoint", "checkpoint")


@functools.cache
def index_of(names: tuple[str, ...]) -> bytes:
    """Orbax's index of arrays with these names, which does not depend on their shapes or dtypes."""
    with tempfile.TemporaryDirectory() as folder:
        stand_ins = {name: np.zeros(1) for name in names}
        _handler().save(_epath(Path(folder)), args=orbax().args.PyTreeSave(stand_ins))
        return Path(folder, _INDEX).read_bytes()


def write(path: Path, arrays: Arrays, index: bytes) -> Files:
    """Writes arrays, none of them empty, to a new folder."""
    path.mkdir()
    (path / _INDEX).write_bytes(index)
    for name, value in arrays.items():
        store = require("tensorstore", "checkpoint").open(_zarr(path / name, value)).result()
        store.write(value, can_reference_source_data_indefinitely=True).result()
    entries = sorted(path.rglob("*"))
    for entry in (*entries, path):
        flush(entry)
    return {x.relative_to(path).as_posix(): _fingerprint(x) for x in entries if x.is_file()}


def read(path: Path, files: Files, vet: Callable[[dict[str, Any]], None]) -> Arrays:
    """Undoes `write`. `vet` sees each array's `shape` and `dtype` before it is allocated."""
    for name, (size, checksum) in files.items():
        file, label = path / name, f"{path.name}/{name}"
        if Path(name).is_absolute() or ".." in Path(name).parts or not file.is_file():
            raise ValueError(f"the file {label} is missing")
        if (found := file.stat().st_size) != size:
            raise ValueError(f"the file {label} has {found} bytes, not {size}")
        if _fingerprint(file) != [size, checksum]:
            raise ValueError(f"the file {label} does not match its checksum")
    vet(dict(_handler().metadata(_epath(path)).tree))
    return dict(_handler().restore(_epath(path)))


def _epath(path: Path) -> Any:
    return require("etils.epath", "checkpoint").Path(path)


def _fingerprint(file: Path) -> list[int]:
    size = checksum = 0
    with file.open("rb") as stream:
        while block := stream.read(2**20):
            size, checksum = size + len(block), zlib.crc32(block, checksum)
    return [size, checksum]


@functools.cache
def _handler() -> Any:
    """An Orbax handler that waits for no other process, since each has parts of its own."""
    me = jax.process_index()
    alone = orbax().options.MultiprocessingOptions(primary_host=me, active_processes={me})
    return orbax().PyTreeCheckpointHandler(
        use_ocdbt=False, use_zarr3=True, multiprocessing_options=alone
    )


def _zarr(path: Path, value: np.ndarray) -> dict[str, Any]:
    chunks = -(-value.nbytes // _CHUNK_BYTES)
    shape = [-(-len(value) // chunks), *value.shape[1:]]
    return {
        "driver": "zarr3",
        "kvstore": {"driver": "file", "path": str(path)},
        "create": True,
        "store_data_equal_to_fill_value": True,
        "context": {"file_io_sync": False},  # `write` does that, once
        "metadata": {
            "shape": value.shape,
            "data_type": value.dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shape}},
            "codecs": [
                {"name": "bytes", "configuration": {"endian": "little"}},
                {"name": "zstd", "configuration": {"level": 1}},
            ],
        },
    }
