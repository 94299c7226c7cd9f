"""Turns whatever `load_dataset` is given into a stream of blocks, which can be gone over twice."""

import contextlib
import functools
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import jax
import numpy as np

from jaxreplay.io import streams
from jaxreplay.io.datasets import minari_format, npz
from jaxreplay.io.datasets.columns import Column, problem, read, require_length
from jaxreplay.io.datasets.tables import Block, Findings, Options, Table
from jaxreplay.records import Trajectory, Transition
from jaxreplay.validation.optional import require

Source = Callable[[Findings], Iterator[Block]]

_KINDS = (
    "an HDF5 or .npz file, a folder of .npz episodes, a Minari dataset or its id, a dict of "
    "columns, or an iterable of episodes"
)


@contextlib.contextmanager
def opened(source: Any, options: Options) -> Iterator[Source]:
    if isinstance(source, str | os.PathLike):
        source = _at_path(source)
    minari = sys.modules.get("minari")
    if minari is not None and isinstance(source, minari.MinariDataset):
        yield functools.partial(_minari, source, options)
    elif isinstance(source, Path):
        yield functools.partial(_files, source, options)
    elif isinstance(source, Mapping):
        yield Table("the dict", source, options, episode=False, exact=False).blocks
    elif isinstance(source, Transition | Trajectory):
        yield functools.partial(_episodes, [source], options)
    elif isinstance(source, list | tuple):
        yield functools.partial(_episodes, source, options)
    elif isinstance(source, Iterable):
        with tempfile.TemporaryFile() as file:
            yield _Spool(functools.partial(_episodes, source, options), file)
    else:
        raise TypeError(f"load_dataset: source is a {type(source).__name__}, but must be {_KINDS}.")


def _at_path(name: str | os.PathLike[str]) -> Any:
    """The Minari dataset that `name` stands for, or else a path that exists."""
    path = Path(name).expanduser()
    if not path.exists():
        if isinstance(name, str) and re.fullmatch(r"[\w-]+(/[\w-]+)*-v\d+", name):
            return minari_format.by_id(name)
        raise FileNotFoundError(f"load_dataset: there is no '{path}'. Pass {_KINDS}.")
    return minari_format.at_path(path) or path


def _files(path: Path, options: Options, findings: Findings) -> Iterator[Block]:
    files = [path]
    if path.is_dir():
        files = [x for x in path.iterdir() if x.suffix.lower() == ".npz" and x.name[0] != "."]
        if not files:
            raise FileNotFoundError(f"load_dataset: '{path}' has no .npz files. Pass {_KINDS}.")
    for file in sorted(files, key=_natural):
        with _table_in(file) as table:
            try:
                yield from Table(f"'{file}'", table, options, file != path, False).blocks(findings)
            except (OSError, KeyError, RuntimeError) as error:  # as h5py reports a broken header
                raise problem(f"'{file}'", f"the file is damaged: {error}") from error


def _natural(path: Path) -> list[Any]:
    """Sorts episode 2 before episode 10."""
    return [int(x) if i % 2 else x for i, x in enumerate(re.split(r"(\d+)", path.name))]


def _table_in(path: Path) -> contextlib.AbstractContextManager[Any]:
    with path.open("rb") as file:
        if file.read(2) == b"PK" or path.suffix.lower() == ".npz":
            return npz.opened(path)
    try:
        # The cache holds a compressed file's chunks, which may span many reads.
        return require("h5py", "datasets").File(path, "r", rdcc_nbytes=32 * 2**20)
    except OSError as error:
        text = f"the file is truncated, or is neither HDF5 nor .npz ({error})."
        raise problem(f"'{path}'", text) from error


def _minari(dataset: Any, options: Options, findings: Findings) -> Iterator[Block]:
    restore = minari_format.restorer(dataset, options)
    yield from _episodes(map(restore, minari_format.episodes(dataset)), options, findings)


def _episodes(episodes: Iterable[Any], options: Options, findings: Findings) -> Iterator[Block]:
    for number, episode in enumerate(episodes):
        label = f"episode {number}"
        if isinstance(episode, Transition | Trajectory):
            findings.discounts |= episode.env_discount is not None
            yield from _records(label, episode)
            continue
        table = episode._asdict() if hasattr(episode, "_asdict") else episode
        table = table if isinstance(table, Mapping) else getattr(table, "__dict__", None)
        if table is None:
            raise TypeError(
                f"load_dataset: {label} is a {type(episode).__name__}, but must be a dict of "
                "columns, or an rp.Transition with leaves [T, ...]."
            )
        exact = not isinstance(episode, Mapping)
        yield from Table(label, table, options, True, exact).blocks(findings)


def _records(label: str, episode: Transition | Trajectory) -> Iterator[Block]:
    """Our own records, which are taken as they are."""
    valid = marked = None
    if isinstance(episode, Trajectory):
        valid, marked, episode = episode.valid, episode.first, episode.transitions()
    table = jax.tree.map_with_path(
        lambda path, x: Column(label, jax.tree_util.keystr(path), x), episode
    )
    if table.terminated.shape:
        shape = (table.terminated.length, *table.terminated.shape)
        raise problem(
            label,
            f"terminated has shape {shape}, but must have only a time axis. "
            "Pass each env's steps apart, as jax.tree.map(lambda x: x[:, env], steps) gives them.",
        )
    require_length(label, table, table.reward)
    steps = read(table, 0, table.reward.length)
    steps = steps.replace(terminated=table.terminated.flags(), truncated=table.truncated.flags())
    first = np.zeros_like(steps.terminated) if marked is None else np.array(marked, bool)
    if valid is not None:
        steps, first = jax.tree.map(lambda x: x[np.asarray(valid, bool)], (steps, first))
    first[:1] = True
    first[1:] |= (steps.terminated | steps.truncated)[:-1]
    for obs, next_obs in zip(*map(jax.tree.leaves, (steps.obs, steps.next_obs)), strict=True):
        first[1:] |= streams.rows_differ(obs[1:], next_obs[:-1].astype(obs.dtype, copy=False))
    length = streams.chunk_length(sum(x.row_bytes for x in jax.tree.leaves(table)))
    for start in range(0, len(first), length):
        yield Block(label, *streams.slice_leaves((steps, first), start, start + length))


class _Spool:
    """Repeats a source that can be read only once, from a file rather than from memory."""

    def __init__(self, source: Source, file: IO[bytes]) -> None:
        self._source, self._file = source, file
        self._outlines: list[tuple[str, Any, list[tuple[Any, Any]]]] | None = None

    def __call__(self, findings: Findings) -> Iterator[Block]:
        if self._outlines is None:
            self._outlines = []
            for block in self._source(findings):
                leaves, structure = jax.tree.flatten(block[1:])
                self._outlines.append(
                    (block.label, structure, [(x.shape, x.dtype) for x in leaves])
                )
                self._file.writelines(x.tobytes() for x in leaves)
                yield block
            return
        self._file.seek(0)
        for label, structure, outline in self._outlines:
            leaves = [np.empty(*x) for x in outline]
            for x in leaves:
                self._file.readinto(x.reshape(-1).view(np.uint8))  # type: ignore[attr-defined]
            yield Block(label, *structure.unflatten(leaves))
