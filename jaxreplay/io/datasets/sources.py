"""Turns whatever `load_dataset` is given into a stream of blocks, which can be read twice."""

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
    Column,
    Options,
    ReadPass,
    StepBlock,
    as_group,
    as_mapping,
    dataset_error,
    join_small_blocks,
    node_at,
    read,
    require_length,
)
from jaxreplay.io.datasets.tables import USUAL_NAMES, Origin, Table, as_list
from jaxreplay.io.streams import require_memory
from jaxreplay.records import Trajectory, Transition


def _read_transitions(label: str, episode: Transition | Trajectory) -> Iterator[StepBlock]:
    """Yields the steps of an `rp.Transition` or `rp.Trajectory`, whose fields need no roles."""
    valid = marked = None
    if isinstance(episode, Trajectory):
        valid, marked, episode = episode.valid, episode.first, episode.transitions()
    table = jax.tree.map_with_path(
        lambda path, x: Column(label, jax.tree_util.keystr(path), x), episode
    )
    if table.terminated.shape:
        shape = (table.terminated.length, *table.terminated.shape)
        raise dataset_error(
            label,
            f"terminated has shape {shape}, but must have only a time axis. Pass each env's steps "
            "separately, as jax.tree.map(lambda x: x[:, env], steps) gives them.",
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
        yield StepBlock(label, steps, first)
        return
    for start in range(0, len(first), length):
        yield StepBlock(label, *streams.slice_leaves((steps, first), start, start + length))


Source = Callable[[ReadPass], Iterator[StepBlock]]
_Reader = Callable[[Options, ReadPass], Iterator[StepBlock]]
_Groups = dict[str, Callable[[], Any]]
"""Numbered groups that are episodes, in order: each one's path, and a way to open it."""


@contextlib.contextmanager
def open_source(source: Any, options: Options) -> Iterator[Source]:
    """Yields a function that makes one pass over the source's steps."""
    source = as_mapping(source)
    is_list = isinstance(source, list | tuple)
    if _is_on_disk(source):
        on_disk = [source]
    else:
        on_disk = source if is_list and all(map(_is_on_disk, source)) else []
    on_disk = [_resolve(x) if isinstance(x, str | os.PathLike) else x for x in on_disk]
    lerobots = [x for x in on_disk if isinstance(x, Path) and lerobot_format.is_dataset_folder(x)]
    if options.image_size and not lerobots:
        raise ValueError("load_dataset: image_size= is only for the cameras of a LeRobot dataset.")
    if len(lerobots) > 1 and not options.ignores("task_index"):
        raise ValueError(
            "load_dataset: each LeRobot dataset numbers its own tasks, so their 'task_index' would "
            "be confused. Pass ignore=['task_index'], or merge the datasets with LeRobot."
        )
    with contextlib.ExitStack() as stack:
        is_single_use = False
        if on_disk:
            readers = list(_readers(on_disk, stack))
        elif isinstance(source, Mapping):
            readers = [functools.partial(_read_tables, Origin("the dict"), source)]
            is_single_use = _has_rlds_steps(source)
        elif isinstance(source, Transition | Trajectory):
            readers = [functools.partial(_read_episodes, [source])]
        elif isinstance(source, Iterable):
            is_single_use = not is_list or any(map(_has_rlds_steps, source[:1]))  # type: ignore[index]
            are_dicts = not is_single_use and all(isinstance(x, Mapping) for x in source)
            readers = [functools.partial(_read_dicts if are_dicts else _read_episodes, source)]
        else:
            kind = type(source).__name__
            raise TypeError(
                f"load_dataset: source is a {kind}, but must be {files.SUPPORTED_SOURCES}."
            )

        def blocks(this_pass: ReadPass) -> Iterator[StepBlock]:
            return join_small_blocks(
                block for read in readers for block in read(options, this_pass)
            )

        if is_single_use:
            yield _SpooledSource(blocks, stack.enter_context(tempfile.TemporaryFile()))
        else:
            yield blocks


def _is_on_disk(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) or minari_format.is_dataset(source)


def _readers(on_disk: list[Any], stack: contextlib.ExitStack) -> Iterator[_Reader]:
    """Yields a reader per dataset. Consecutive files share one, since they may be one stream."""
    own = [_dataset_reader(x, stack) for x in on_disk]
    for reader, pairs in itertools.groupby(zip(own, on_disk, strict=True), lambda x: x[0]):
        yield reader or functools.partial(
            _read_files, [x for _, path in pairs for x in files.list_files(path)]
        )


def _dataset_reader(on_disk: Any, stack: contextlib.ExitStack) -> _Reader | None:
    """Returns the reader of a Minari, LeRobot or Vault dataset, or None for plain files."""
    if not isinstance(on_disk, Path):
        return functools.partial(_read_minari, on_disk)
    if lerobot_format.is_dataset_folder(on_disk):
        return functools.partial(_read_lerobot, lerobot_format.LeRobotDataset(on_disk))
    if files.vault_structure(on_disk) is None:
        return None
    arrays, length = stack.enter_context(files.open_vault(on_disk))
    origin = Origin(f"'{on_disk}'", place="vault", run_length=length)
    return functools.partial(_read_table, origin, arrays)


def _resolve(name: str | os.PathLike[str]) -> Any:
    """Returns the Minari dataset that `name` stands for, or else a path."""
    path = Path(name).expanduser()
    if not path.exists() and isinstance(name, str) and re.fullmatch(r"[\w-]+(/[\w-]+)*-v\d+", name):
        return minari_format.open_by_id(name)
    return minari_format.open_at_path(path) or path


def _read_files(
    paths: Sequence[Path], options: Options, this_pass: ReadPass
) -> Iterator[StepBlock]:
    for run in shards.group_into_streams(paths, files.open_file, options):
        label = f"'{run[0]}'" + f" and the {len(run) - 1} files that continue it" * (len(run) > 1)
        with shards.open_stream(label, run, files.open_file) as arrays:
            yield from _read_tables(Origin(label, may_continue=True), arrays, options, this_pass)


def _read_dicts(tables: Any, options: Options, this_pass: ReadPass) -> Iterator[StepBlock]:
    def opener(number: int) -> Any:
        return contextlib.nullcontext(tables[number])

    for run in shards.group_into_streams(range(len(tables)), opener, options):
        with shards.open_stream(label := f"episode {run[0]}", run, opener) as arrays:
            yield from _read_tables(Origin(label), arrays, options, this_pass)


def _read_lerobot(
    dataset: lerobot_format.LeRobotDataset, options: Options, this_pass: ReadPass
) -> Iterator[StepBlock]:
    for origin, arrays in dataset.tables(options.image_size, this_pass.decodes):
        yield from _read_table(origin, arrays, options, this_pass)


def _read_minari(dataset: Any, options: Options, this_pass: ReadPass) -> Iterator[StepBlock]:
    this_pass.formats.add("minari")
    restore = minari_format.episode_restorer(dataset, options)
    yield from _read_episodes(map(restore, minari_format.episodes(dataset)), options, this_pass)


def _read_episodes(
    episodes: Iterable[Any], options: Options, this_pass: ReadPass
) -> Iterator[StepBlock]:
    for number, episode in enumerate(map(as_mapping, episodes)):
        label = f"episode {number}"
        if isinstance(episode, Transition | Trajectory):
            this_pass.has_discounts |= episode.env_discount is not None
            yield from _read_transitions(label, episode)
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
        origin = Origin(label, known, keeps_unit_axes=not isinstance(episode, Mapping))
        yield from _read_tables(origin, arrays, options, this_pass)


def _read_tables(
    origin: Origin, arrays: Mapping[str, Any], options: Options, this_pass: ReadPass
) -> Iterator[StepBlock]:
    """Reads flat columns, RLDS's `steps`, diffusion-policy's `data`, or a group per episode."""
    if _has_rlds_steps(arrays):
        rows = arrays["steps"]
        if rows := rows if isinstance(rows, Mapping) else as_group(list(rows)):
            yield from _read_table(origin._replace(format="rlds"), rows, options, this_pass)
    elif _has_actions(arrays, options):
        yield from _read_table(origin, arrays, options, this_pass)
    elif "data" in arrays and (ends := node_at(arrays, "meta/episode_ends")) is not None:
        data = dict(arrays["data"]) | {"episode_ends": _episode_numbers(origin.label, ends)}
        yield from _read_table(origin._replace(format="diffusion-policy"), data, options, this_pass)
    elif groups := _episode_groups(arrays, options):
        _match_ignores(arrays, this_pass)
        stray_arrays = tuple(_stray_arrays(origin.label, arrays, "", groups, options))
        for path in groups:
            label, place = f"{path!r} of {origin.label}", path.rstrip("0123456789")
            group = Origin(label, place=place, may_continue=True, stray_arrays=stray_arrays)
            yield from _read_table(group, dict(groups[path]()), options, this_pass)
    else:
        yield from _read_table(origin, arrays, options, this_pass)


def _read_table(
    origin: Origin, arrays: Mapping[str, Any], options: Options, this_pass: ReadPass
) -> Iterator[StepBlock]:
    _match_ignores(arrays, this_pass)
    table = Table(origin, arrays, options)
    this_pass.formats.add(table.format.name)
    return steps.read_table(table, this_pass)


def _match_ignores(arrays: Mapping[str, Any], this_pass: ReadPass) -> None:
    this_pass.unmatched_ignores -= {
        x for x in this_pass.unmatched_ignores if x in arrays or node_at(arrays, x) is not None
    }


def _has_rlds_steps(episode: Any) -> bool:
    if not isinstance(episode, Mapping) or not episode.keys().isdisjoint(USUAL_NAMES["action"]):
        return False
    rows = episode.get("steps")
    return isinstance(rows, Iterable) and not hasattr(rows, "shape")


def _has_actions(group: Any, options: Options) -> bool:
    if not isinstance(group, Mapping):
        return False
    if names := as_list(options.columns.get("action")):
        return node_at(group, names[0]) is not None
    return any(str(key).lower() in USUAL_NAMES["action"] for key in group)


def _episode_numbers(label: str, episode_ends: Any) -> np.ndarray:
    """Returns the episode of each row, given the number of rows up to each episode's end."""
    column = Column(label, "meta/episode_ends", episode_ends)
    lengths: np.ndarray = np.diff(
        column.read_raw(0, column.length).ravel().astype(np.int64), prepend=0
    )
    if column.dtype.kind not in "iu" or (lengths < 0).any():
        raise dataset_error(
            label, "'meta/episode_ends' must be whole numbers that rise. Correct it."
        )
    rows = int(lengths.sum())
    require_memory("load_dataset", f"the {rows:,} rows of {label}", 16 * rows, "Check the file.")
    return np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)


def _episode_groups(root: Mapping[str, Any], options: Options) -> _Groups:
    nested = (_numbered_groups(root[key], f"{key}/", options) for key in root)
    return _numbered_groups(root, "", options) or next(filter(None, nested), {})


def _numbered_groups(group: Any, prefix: str, options: Options) -> _Groups:
    keys = [x for x in group if re.search(r"\d", str(x))] if isinstance(group, Mapping) else []
    keys = [key for key in keys if not options.ignores(f"{prefix}{key}")]
    if not any(_has_actions(group[key], options) for key in keys):
        return {}
    keys = sorted((x for x in keys if isinstance(group[x], Mapping)), key=files.natural_order)
    return {f"{prefix}{key}": functools.partial(group.get, key) for key in keys}


def _stray_arrays(
    label: str, group: Mapping[Any, Any], prefix: str, episodes: _Groups, options: Options
) -> Iterator[str]:
    """Yields the arrays that are in no episode's group. Raises for another group with actions."""
    for key in group:
        if (path := f"{prefix}{key}") in episodes or options.ignores(path):
            continue
        if not isinstance(node := group.get(key), Mapping):
            yield path
        elif _has_actions(node, options):
            has_more = prefix and _numbered_groups(group, prefix, options).keys() - episodes
            raise dataset_error(
                label,
                f"{path!r} has actions, but is not among the numbered groups that are read. If it "
                "is an episode, pass the groups as a list. If not, pass "
                f"ignore=[{prefix[:-1] if has_more else path!r}].",
            )
        else:
            yield from _stray_arrays(label, node, f"{path}/", episodes, options)


class _SpooledSource:
    """Repeats a source that can be read only once, from a file rather than from memory."""

    def __init__(self, source: Source, file: IO[bytes]) -> None:
        self._source, self._file = source, file
        self._outlines: list[tuple[str, Any, list[tuple[Any, Any]]]] | None = None

    def __call__(self, this_pass: ReadPass) -> Iterator[StepBlock]:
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
            yield StepBlock(label, *structure.unflatten(leaves))
