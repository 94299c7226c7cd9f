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

from jaxreplay.io.datasets import dreamer_chunks, minari_format, npz, records, steps, vault
from jaxreplay.io.datasets.blocks import Block, joined
from jaxreplay.io.datasets.columns import by_column, node_at, problem
from jaxreplay.io.datasets.findings import Findings
from jaxreplay.io.datasets.options import Options
from jaxreplay.io.datasets.roles import NAMES
from jaxreplay.io.datasets.tables import Origin, Table
from jaxreplay.records import Trajectory, Transition
from jaxreplay.validation.optional import require

Source = Callable[[Findings], Iterator[Block]]

_KINDS = (
    "an HDF5 or .npz file or a folder of them, a Minari dataset or its id, a Vault's folder, a "
    "dict of columns, or an iterable of episodes"
)
_GROUP_FORMATS = {"data/demo_": "robomimic", "traj_": "maniskill"}
"""The formats that are known by the path of their episodes' groups, without the number."""


@contextlib.contextmanager
def opened(source: Any, options: Options) -> Iterator[Source]:
    if isinstance(source, str | os.PathLike):
        source = _at_path(source)
    minari = sys.modules.get("minari")
    with contextlib.ExitStack() as stack:
        once = False
        if minari is not None and isinstance(source, minari.MinariDataset):
            read = functools.partial(_minari, source)
        elif isinstance(source, Path) and vault.structure_at(source) is not None:
            arrays, length = stack.enter_context(vault.opened(source))
            origin = Origin(f"'{source}'", format="vault", run_length=length)
            read = functools.partial(_table, origin, arrays)
        elif isinstance(source, Path):
            read = functools.partial(_files, source)
        elif isinstance(source, Mapping):
            read = functools.partial(_tables_in, Origin("the dict"), source)
            once = _has_rlds_steps(source)
        elif isinstance(source, Transition | Trajectory):
            read = functools.partial(_episodes, [source])
        elif isinstance(source, Iterable):
            read = functools.partial(_episodes, source)
            once = not isinstance(source, list | tuple) or any(map(_has_rlds_steps, source[:1]))
        else:
            kind = type(source).__name__
            raise TypeError(f"load_dataset: source is a {kind}, but must be {_KINDS}.")

        def blocks(findings: Findings) -> Iterator[Block]:
            return joined(read(options, findings))

        yield _Spool(blocks, stack.enter_context(tempfile.TemporaryFile())) if once else blocks


def _at_path(name: str | os.PathLike[str]) -> Any:
    """The Minari dataset that `name` stands for, or else a path that exists."""
    path = Path(name).expanduser()
    if not path.exists():
        if isinstance(name, str) and re.fullmatch(r"[\w-]+(/[\w-]+)*-v\d+", name):
            return minari_format.by_id(name)
        raise FileNotFoundError(f"load_dataset: there is no '{path}'. Pass {_KINDS}.")
    return path if vault.structure_at(path) is not None else minari_format.at_path(path) or path


def _files(path: Path, options: Options, findings: Findings) -> Iterator[Block]:
    for file in _files_in(path) if path.is_dir() else [path]:
        shard = file != path
        origin = Origin(f"'{file}'", shard and file.suffix.lower() == ".npz", shard=shard)
        with _arrays_in(file) as arrays:
            try:
                written = dreamer_chunks.written_rows(file, arrays)
                yield from _tables_in(origin, written, options, findings)
            except (OSError, KeyError, RuntimeError) as error:  # as h5py reports a broken header
                raise problem(origin.label, f"the file is damaged: {error}") from error


def _files_in(folder: Path) -> list[Path]:
    """A folder's `.npz` files, or failing those its HDF5 files."""
    entries = sorted(
        (x for x in folder.iterdir() if x.name[0] != "."), key=lambda x: _natural(x.name)
    )
    for suffixes in ((".npz",), (".hdf5", ".h5")):
        if files := [x for x in entries if x.suffix.lower() in suffixes]:
            return dreamer_chunks.without_superseded(files)
    versions = [str(x) for x in entries if vault.structure_at(x) is not None]
    fix = f"one of the Vault's versions: {versions}" if versions else _KINDS
    raise FileNotFoundError(
        f"load_dataset: '{folder}' has no .npz files or HDF5 files. Pass {fix}."
    )


def _natural(name: str) -> list[Any]:
    """Sorts episode 2 before episode 10."""
    return [int(x) if i % 2 else x for i, x in enumerate(re.split(r"(\d+)", name))]


def _arrays_in(path: Path) -> contextlib.AbstractContextManager[Any]:
    with path.open("rb") as file:
        if file.read(2) == b"PK" or path.suffix.lower() == ".npz":
            return npz.opened(path)
    try:
        # The cache holds a compressed file's chunks, which may span many reads.
        return require("h5py", "datasets").File(path, "r", rdcc_nbytes=32 * 2**20)
    except OSError as error:
        text = f"the file is truncated, or is neither HDF5 nor .npz ({error})."
        raise problem(f"'{path}'", text) from error


def _tables_in(
    origin: Origin, arrays: Mapping[str, Any], options: Options, findings: Findings
) -> Iterator[Block]:
    """Reads flat columns, RLDS's `steps`, or a group per episode."""
    if _has_rlds_steps(arrays):
        rows = arrays["steps"]
        rows = rows if isinstance(rows, Mapping) else by_column(list(rows)) or {}
        if rows:
            yield from _table(origin._replace(episode=True), rows, options, findings)
        return
    if _has_actions(arrays, options) or not (found := _episode_groups(origin, arrays, options)):
        yield from _table(origin, arrays, options, findings)
        return
    prefix, parent, keys = found
    _note_names(arrays, findings)
    _require_no_other_episodes(origin, arrays, {f"{prefix}{key}" for key in keys}, options)
    for key in keys:
        if options.ignores(path := f"{prefix}{key}"):
            continue
        known = _GROUP_FORMATS.get(path.rstrip("0123456789"))
        group = dict(parent[key])
        if known == "maniskill" and not {"terminated", "truncated"} & group.keys():
            known = None  # Others name their groups so too.
        episode = Origin(f"{path!r} of {origin.label}", episode=True, format=known, shard=not known)
        yield from _table(episode, group, options, findings)


def _has_rlds_steps(episode: Any) -> bool:
    if not isinstance(episode, Mapping) or not episode.keys().isdisjoint(NAMES["action"]):
        return False
    rows = episode.get("steps")
    return isinstance(rows, Iterable) and not hasattr(rows, "shape")


def _has_actions(group: Any, options: Options) -> bool:
    if not isinstance(group, Mapping):
        return False
    if name := options.columns.get("action"):
        return node_at(group, name) is not None
    return any(str(key).lower() in NAMES["action"] for key in group)


def _episode_groups(
    origin: Origin, root: Mapping[str, Any], options: Options
) -> tuple[str, Mapping[Any, Any], list[Any]] | None:
    """The path of the group whose numbered groups are episodes, that group, and their keys."""

    def numbered(group: Any) -> list[Any]:
        keys = [x for x in group if re.search(r"\d", str(x))] if isinstance(group, Mapping) else []
        if not any(_has_actions(group[key], options) for key in keys):
            return []
        keys = [key for key in keys if isinstance(group[key], Mapping)]
        return sorted(keys, key=lambda key: _natural(str(key)))

    if keys := numbered(root):
        return "", root, keys
    found = [(f"{key}/", group, keys) for key, group in root.items() if (keys := numbered(group))]
    if len(found) > 1:
        raise problem(
            origin.label,
            f"both {found[0][0]!r} and {found[1][0]!r} hold episodes. Pass one of those groups, "
            f"such as h5py.File(path)[{found[0][0][:-1]!r}].",
        )
    return found[0] if found else None


def _require_no_other_episodes(
    origin: Origin, group: Mapping[Any, Any], read: set[str], options: Options, prefix: str = ""
) -> None:
    """Raises for a group that has actions, and whose path is not among those that are `read`."""
    for key in group:
        path = f"{prefix}{key}"
        if path in read or options.ignores(path) or not isinstance(group.get(key), Mapping):
            continue
        if _has_actions(group[key], options):
            raise problem(
                origin.label,
                f"{path!r} has actions, but is not among the numbered groups. If it is an episode, "
                f"pass the groups as a list. If it is not, pass columns={{{path!r}: None}}.",
            )
        _require_no_other_episodes(origin, group[key], read, options, f"{path}/")


def _table(
    origin: Origin, arrays: Mapping[str, Any], options: Options, findings: Findings
) -> Iterator[Block]:
    _note_names(arrays, findings)
    return steps.blocks_of(Table(origin, arrays, options, findings), findings)


def _note_names(arrays: Mapping[str, Any], findings: Findings) -> None:
    """Strikes from `findings.unmet` the names that `arrays` has."""
    findings.unmet -= {name for name in findings.unmet if node_at(arrays, name) is not None}


def _minari(dataset: Any, options: Options, findings: Findings) -> Iterator[Block]:
    findings.formats.add("minari")
    restore = minari_format.restorer(dataset, options, findings)
    yield from _episodes(map(restore, minari_format.episodes(dataset)), options, findings)


def _episodes(episodes: Iterable[Any], options: Options, findings: Findings) -> Iterator[Block]:
    for number, episode in enumerate(episodes):
        label = f"episode {number}"
        if isinstance(episode, Transition | Trajectory):
            findings.discounts |= episode.env_discount is not None
            yield from records.blocks_of(label, episode)
            continue
        arrays = episode._asdict() if hasattr(episode, "_asdict") else episode
        arrays = arrays if isinstance(arrays, Mapping) else getattr(arrays, "__dict__", None)
        if arrays is None:
            raise TypeError(
                f"load_dataset: {label} is a {type(episode).__name__}, but must be a dict of "
                "columns, or an rp.Transition with leaves [T, ...]."
            )
        known = "minari" if minari_format.is_episode(episode) else None
        origin = Origin(label, True, not isinstance(episode, Mapping), known)
        yield from _tables_in(origin, arrays, options, findings)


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
