"""Reads a Zarr store, in a folder or a zip file, through TensorStore."""

import functools
import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from jaxreplay.io.datasets.columns import reading
from jaxreplay.validation.optional import require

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
