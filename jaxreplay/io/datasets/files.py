"""Finds the files of a folder, and opens each as a mapping of arrays, whatever its kind."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxreplay.io.datasets import npz, parquet, shards, vault, zarr_store
from jaxreplay.io.datasets.columns import problem, reading
from jaxreplay.validation.optional import require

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
    if not path.is_dir() or zarr_store.is_at(path):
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
    versions = [str(x) for x in entries if vault.structure_at(x) is not None]
    fix = f"one of the Vault's versions: {versions}" if versions else KINDS
    raise FileNotFoundError(
        f"load_dataset: '{path}' has no .npz, HDF5 or Parquet files, and its subfolders are not "
        f"searched. Pass {fix}."
    )


def _kind(path: Path) -> str | None:
    return "Zarr" if zarr_store.is_at(path) else _SUFFIXES.get(path.suffix.lower())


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
    if zarr_store.is_at(path):
        return contextlib.nullcontext(zarr_store.arrays_in(path))
    with path.open("rb") as file:
        start, suffix = file.read(4), path.suffix.lower()
    if start[:2] == b"PK" or suffix == ".npz":
        return npz.opened(path)
    if start == b"PAR1" or suffix == ".parquet":
        return parquet.opened(path)
    with reading(f"'{path}'", "the file is truncated, or is not HDF5, .npz or Parquet", OSError):
        # The cache holds a compressed file's chunks, which may span many reads.
        return require("h5py", "datasets").File(path, "r", rdcc_nbytes=32 * 2**20)
