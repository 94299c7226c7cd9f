"""Turns whatever `load_dataset` is given into a stream of blocks, which can be gone over twice."""

import contextlib
import functools
import itertools
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import jax
import numpy as np

from jaxreplay.io import streams
from jaxreplay.io.datasets import files, lerobot_format, minari_format, shards, steps
from jaxreplay.io.datasets.columns import (
    Block,
    Column,
    Options,
    Pass,
    as_group,
    as_mapping,
    joined,
    node_at,
    problem,
    read,
    require_length,
)
from jaxreplay.io.datasets.roles import USUAL, listed
from jaxreplay.io.datasets.tables import Origin, Table
from jaxreplay.io.streams import require_memory
from jaxreplay.records import Trajectory, Transition

# Reads our own records, which are taken as they are.


def blocks_of_episode(label: str, episode: Transition | Trajectory) -> Iterator[Block]:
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
    first = np.zeros_like(steps.terminated)
    if marked is not None:
        first = Column(label, ".first", marked).flags()
    if valid is not None:
        keep = Column(label, ".valid", valid).flags()
        steps, first = jax.tree.map(lambda x: x[keep], (steps, first))
    first[:1] = True
    first[1:] |= (steps.terminated | steps.truncated)[:-1]
    for obs, next_obs in zip(*map(jax.tree.leaves, (steps.obs, steps.next_obs)), strict=True):
        first[1:] |= streams.rows_differ(obs[1:], next_obs[:-1].astype(obs.dtype, copy=False))
    length = streams.chunk_length(sum(x.row_bytes for x in jax.tree.leaves(table)))
    if 0 < len(first) <= length:
        yield Block(label, steps, first)
        return
    for start in range(0, len(first), length):
        yield Block(label, *streams.slice_leaves((steps, first), start, start + length))


# Turns whatever `load_dataset` is given into a stream of blocks, which can be gone over twice.


Source = Callable[[Pass], Iterator[Block]]
_Reader = Callable[[Options, Pass], Iterator[Block]]
_Groups = dict[str, Callable[[], Any]]
"""Numbered groups that are episodes, in order: each one's path, and a way to open it."""


@contextlib.contextmanager
def opened(source: Any, options: Options) -> Iterator[Source]:
    source = as_mapping(source)
    is_list = isinstance(source, list | tuple)
    if _is_saved(source):
        saved = [source]
    else:
        saved = source if is_list and all(map(_is_saved, source)) else []
    saved = [_at_path(x) if isinstance(x, str | os.PathLike) else x for x in saved]
    robots = [x for x in saved if isinstance(x, Path) and lerobot_format.is_at(x)]
    if options.image_size and not robots:
        raise ValueError("load_dataset: image_size= is only for the cameras of a LeRobot dataset.")
    if len(robots) > 1 and not options.ignores("task_index"):
        raise ValueError(
            "load_dataset: each LeRobot dataset numbers its own tasks, so their 'task_index' would "
            "be confused. Pass ignore=['task_index'], or merge the datasets with LeRobot."
        )
    with contextlib.ExitStack() as stack:
        once = False
        if saved:
            readers = list(_readers(saved, stack))
        elif isinstance(source, Mapping):
            readers = [functools.partial(_tables_in, Origin("the dict"), source)]
            once = _has_rlds_steps(source)
        elif isinstance(source, Transition | Trajectory):
            readers = [functools.partial(_episodes, [source])]
        elif isinstance(source, Iterable):
            once = not is_list or any(map(_has_rlds_steps, source[:1]))  # type: ignore[index]
            are_dicts = not once and all(isinstance(x, Mapping) for x in source)
            readers = [functools.partial(_dicts if are_dicts else _episodes, source)]
        else:
            kind = type(source).__name__
            raise TypeError(f"load_dataset: source is a {kind}, but must be {files.KINDS}.")

        def blocks(this_pass: Pass) -> Iterator[Block]:
            return joined(block for read in readers for block in read(options, this_pass))

        yield _Spool(blocks, stack.enter_context(tempfile.TemporaryFile())) if once else blocks


def _is_saved(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) or minari_format.is_dataset(source)


def _readers(saved: list[Any], stack: contextlib.ExitStack) -> Iterator[_Reader]:
    """One for each dataset. Files that follow each other share one, since they may be shards."""
    own = [_dataset_reader(x, stack) for x in saved]
    for reader, pairs in itertools.groupby(zip(own, saved, strict=True), lambda x: x[0]):
        yield reader or functools.partial(_files, [x for _, path in pairs for x in files.at(path)])


def _dataset_reader(saved: Any, stack: contextlib.ExitStack) -> _Reader | None:
    """None for a plain file, or a folder of them."""
    if not isinstance(saved, Path):
        return functools.partial(_minari, saved)
    if lerobot_format.is_at(saved):
        return functools.partial(_lerobot, lerobot_format.Dataset(saved))
    if files.structure_at(saved) is None:
        return None
    arrays, length = stack.enter_context(files.open_vault(saved))
    return functools.partial(_table, Origin(f"'{saved}'", place="vault", run_length=length), arrays)


def _at_path(name: str | os.PathLike[str]) -> Any:
    """The Minari dataset that `name` stands for, or else a path."""
    path = Path(name).expanduser()
    if not path.exists() and isinstance(name, str) and re.fullmatch(r"[\w-]+(/[\w-]+)*-v\d+", name):
        return minari_format.by_id(name)
    return minari_format.at_path(path) or path


def _files(paths: Sequence[Path], options: Options, this_pass: Pass) -> Iterator[Block]:
    for run in shards.runs(paths, files.opened, options):
        label = f"'{run[0]}'" + f" and the {len(run) - 1} files that go on from it" * (len(run) > 1)
        with shards.joined(label, run, files.opened) as arrays:
            yield from _tables_in(Origin(label, shard=True), arrays, options, this_pass)


def _dicts(tables: Any, options: Options, this_pass: Pass) -> Iterator[Block]:
    def opener(number: int) -> Any:
        return contextlib.nullcontext(tables[number])

    for run in shards.runs(range(len(tables)), opener, options):
        with shards.joined(label := f"episode {run[0]}", run, opener) as arrays:
            yield from _tables_in(Origin(label), arrays, options, this_pass)


def _lerobot(dataset: lerobot_format.Dataset, options: Options, this_pass: Pass) -> Iterator[Block]:
    for origin, arrays in dataset.tables(options.image_size, this_pass.decodes):
        yield from _table(origin, arrays, options, this_pass)


def _minari(dataset: Any, options: Options, this_pass: Pass) -> Iterator[Block]:
    this_pass.formats.add("minari")
    restore = minari_format.restorer(dataset, options)
    yield from _episodes(map(restore, minari_format.episodes(dataset)), options, this_pass)


def _episodes(episodes: Iterable[Any], options: Options, this_pass: Pass) -> Iterator[Block]:
    for number, episode in enumerate(map(as_mapping, episodes)):
        label = f"episode {number}"
        if isinstance(episode, Transition | Trajectory):
            this_pass.discounts |= episode.env_discount is not None
            yield from blocks_of_episode(label, episode)
            continue
        arrays = episode._asdict() if hasattr(episode, "_asdict") else episode
        arrays = arrays if isinstance(arrays, Mapping) else getattr(arrays, "__dict__", None)
        if arrays is None:
            raise TypeError(
                f"load_dataset: {label} is a {type(episode).__name__}, but must be a dict of "
                "columns, or an rp.Transition with leaves [T, ...]. Paths must come in a list of "
                "their own, as from sorted(folder.glob(...))."
            )
        known = "minari" if minari_format.is_episode(episode) else None
        origin = Origin(label, known, exact=not isinstance(episode, Mapping))
        yield from _tables_in(origin, arrays, options, this_pass)


def _tables_in(
    origin: Origin, arrays: Mapping[str, Any], options: Options, this_pass: Pass
) -> Iterator[Block]:
    """Reads flat columns, RLDS's `steps`, diffusion-policy's `data`, or a group per episode."""
    if _has_rlds_steps(arrays):
        rows = arrays["steps"]
        if rows := rows if isinstance(rows, Mapping) else as_group(list(rows)):
            yield from _table(origin._replace(format="rlds"), rows, options, this_pass)
    elif _has_actions(arrays, options):
        yield from _table(origin, arrays, options, this_pass)
    elif "data" in arrays and (ends := node_at(arrays, "meta/episode_ends")) is not None:
        data = dict(arrays["data"]) | {"episode_ends": _episode_numbers(origin.label, ends)}
        yield from _table(origin._replace(format="diffusion-policy"), data, options, this_pass)
    elif groups := _episode_groups(arrays, options):
        _note_names(arrays, this_pass)
        beside = tuple(_arrays_beside(origin.label, arrays, "", groups, options))
        for path in groups:
            label, place = f"{path!r} of {origin.label}", path.rstrip("0123456789")
            group = Origin(label, place=place, shard=True, beside=beside)
            yield from _table(group, dict(groups[path]()), options, this_pass)
    else:
        yield from _table(origin, arrays, options, this_pass)


def _table(
    origin: Origin, arrays: Mapping[str, Any], options: Options, this_pass: Pass
) -> Iterator[Block]:
    _note_names(arrays, this_pass)
    table = Table(origin, arrays, options)
    this_pass.formats.add(table.format.name)
    return steps.blocks_of(table, this_pass)


def _note_names(arrays: Mapping[str, Any], this_pass: Pass) -> None:
    this_pass.unmet -= {x for x in this_pass.unmet if x in arrays or node_at(arrays, x) is not None}


def _has_rlds_steps(episode: Any) -> bool:
    if not isinstance(episode, Mapping) or not episode.keys().isdisjoint(USUAL["action"]):
        return False
    rows = episode.get("steps")
    return isinstance(rows, Iterable) and not hasattr(rows, "shape")


def _has_actions(group: Any, options: Options) -> bool:
    if not isinstance(group, Mapping):
        return False
    if names := listed(options.columns.get("action")):
        return node_at(group, names[0]) is not None
    return any(str(key).lower() in USUAL["action"] for key in group)


def _episode_numbers(label: str, episode_ends: Any) -> np.ndarray:
    """The episode of each row, from the number of rows up to each one's end."""
    column = Column(label, "meta/episode_ends", episode_ends)
    lengths: np.ndarray = np.diff(
        column.stored(0, column.length).ravel().astype(np.int64), prepend=0
    )
    if column.dtype.kind not in "iu" or (lengths < 0).any():
        raise problem(label, "'meta/episode_ends' must be whole numbers that rise. Correct it.")
    rows = int(lengths.sum())
    require_memory("load_dataset", f"the {rows:,} rows of {label}", 16 * rows, "Check the file.")
    return np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)


def _episode_groups(root: Mapping[str, Any], options: Options) -> _Groups:
    nested = (_numbered(root[key], f"{key}/", options) for key in root)
    return _numbered(root, "", options) or next(filter(None, nested), {})


def _numbered(group: Any, prefix: str, options: Options) -> _Groups:
    keys = [x for x in group if re.search(r"\d", str(x))] if isinstance(group, Mapping) else []
    keys = [key for key in keys if not options.ignores(f"{prefix}{key}")]
    if not any(_has_actions(group[key], options) for key in keys):
        return {}
    keys = sorted((x for x in keys if isinstance(group[x], Mapping)), key=files.natural_order)
    return {f"{prefix}{key}": functools.partial(group.get, key) for key in keys}


def _arrays_beside(
    label: str, group: Mapping[Any, Any], prefix: str, episodes: _Groups, options: Options
) -> Iterator[str]:
    """The arrays that are in none of the episodes. It raises for a further group with actions."""
    for key in group:
        if (path := f"{prefix}{key}") in episodes or options.ignores(path):
            continue
        if not isinstance(node := group.get(key), Mapping):
            yield path
        elif _has_actions(node, options):
            has_more = prefix and _numbered(group, prefix, options).keys() - episodes
            raise problem(
                label,
                f"{path!r} has actions, but is not among the numbered groups that are read. If it "
                "is an episode, pass the groups as a list. If not, pass "
                f"ignore=[{prefix[:-1] if has_more else path!r}].",
            )
        else:
            yield from _arrays_beside(label, node, f"{path}/", episodes, options)


class _Spool:
    """Repeats a source that can be read only once, from a file rather than from memory."""

    def __init__(self, source: Source, file: IO[bytes]) -> None:
        self._source, self._file = source, file
        self._outlines: list[tuple[str, Any, list[tuple[Any, Any]]]] | None = None

    def __call__(self, this_pass: Pass) -> Iterator[Block]:
        if self._outlines is None:
            self._outlines = []
            for block in self._source(this_pass):
                leaves, structure = jax.tree.flatten(block[1:])
                outline = [(x.shape, x.dtype) for x in leaves]
                self._outlines.append((block.label, structure, outline))
                self._file.writelines(x.tobytes() for x in leaves)
                yield block
            return
        self._file.seek(0)
        for label, structure, outline in self._outlines:
            leaves = [np.empty(*x) for x in outline]
            for x in leaves:
                self._file.readinto(x.reshape(-1).view(np.uint8))  # type: ignore[attr-defined]
            yield Block(label, *structure.unflatten(leaves))
