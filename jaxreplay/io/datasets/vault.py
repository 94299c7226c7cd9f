"""Reads a flashbax Vault: a TensorStore array of `[envs, time, ...]` for each leaf of a pytree."""

import contextlib
import functools
import itertools
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxreplay.backend.memory import format_bytes
from jaxreplay.io.datasets.columns import problem, reading
from jaxreplay.validation.optional import require


def structure_at(folder: Path) -> Any:
    """The pytree of the Vault whose version folder this is, or None."""
    try:
        metadata = json.loads((folder / "metadata.json").read_bytes())
    except (OSError, ValueError):
        return None
    return metadata.get("structure_shape") if isinstance(metadata, dict) else None


@contextlib.contextmanager
def opened(folder: Path) -> Iterator[tuple[dict[str, Any], int]]:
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
                return node and _Leaf(label, _open(folder, name)[:, :length], files)

        yield columns(structure, ""), length


def _open(folder: Path, name: str) -> Any:
    base = {"driver": "file", "path": f"{folder.absolute()}/"}
    spec = {"driver": "zarr", "kvstore": {"driver": "ocdbt", "base": base, "path": name}}
    return require("tensorstore", "datasets").open(spec, read=True).result()


def _reading(label: str) -> contextlib.AbstractContextManager[None]:
    return reading(label, "the Vault is damaged", ValueError, IndexError)


class _Leaf:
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
