"""A dict of host arrays as one Orbax checkpoint, whose files have checksums."""

import functools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxreplay.io.checkpoints.folder import flush
from jaxreplay.optional import require

Arrays = dict[str, np.ndarray]
Files = dict[str, list[int]]
"""Each file's size and CRC-32, by its relative path."""

_CHUNK_BYTES = 4 * 2**20


def orbax() -> Any:
    return require("orbax.checkpoint", "checkpoint")


def write(path: Path, arrays: Arrays) -> Files:
    """Writes arrays, none of them empty, to a new folder."""
    path.mkdir()
    _handler().save(_epath(path), args=orbax().args.PyTreeSave(arrays))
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
    """Not a `Checkpointer`: the folder has its own commit, and those count their saves in a global
    that must agree between processes, which write different numbers of parts."""
    ocp, tensorstore = orbax(), require("tensorstore", "checkpoint")

    class LocalArrays(ocp.type_handlers.NumpyHandler):  # type: ignore[name-defined]
        """Writes in any process. Orbax's own takes host arrays to be process 0's."""

        async def serialize(self, values: Any, infos: Any, args: Any = None) -> list[Any]:
            for value, info in zip(values, infos, strict=True):
                store = await tensorstore.open(_zarr(info.parent_dir / info.name, value))
                await store.write(value, can_reference_source_data_indefinitely=True)
            return []

    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    return ocp.PyTreeCheckpointHandler(
        use_ocdbt=False,
        use_zarr3=True,
        multiprocessing_options=alone,
        type_handler_registry=ocp.type_handlers.create_type_handler_registry(
            (np.ndarray, LocalArrays()),
            (jax.Array, ocp.type_handlers.ArrayHandler()),  # unused, but Orbax warns without it
        ),
    )


def _zarr(path: Any, value: np.ndarray) -> dict[str, Any]:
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
