"""Turns whatever `load_dataset` is given into a stream of blocks, which can be read twice."""

import contextlib
import functools
import itertools
import operator
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import jax
import numpy as np

from jaxreplay.io import streams
from jaxreplay.io.datasets import files, formats, minari_format, shards, steps
from jaxreplay.io.datasets.choosing import EpisodeChoice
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
from jaxreplay.io.datasets.lerobot.metadata import is_dataset_folder
from jaxreplay.io.datasets.lerobot.source import LeRobot, table_readers
from jaxreplay.io.datasets.lerobot.tables import TableReader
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
    if steps.next_obs is not None:
        for obs, following in zip(*map(jax.tree.leaves, (steps.obs, steps.next_obs)), strict=True):
            first[1:] |= streams.rows_differ(obs[1:], following[:-1].astype(obs.dtype, copy=False))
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
    robots = _lerobot_source(source, on_disk, options)
    with contextlib.ExitStack() as stack:
        is_single_use = False
        if isinstance(source, LeRobot):
            readers = list(_lerobot_readers(robots))
        elif on_disk:
            readers = list(_readers(on_disk, _lerobot_readers(robots), stack))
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
            this_pass.choice = EpisodeChoice(options.episodes, by_own_numbers=len(readers) == 1)
            parts = (block for reader in readers for block in reader(options, this_pass))
            for block in join_small_blocks(parts):
                if options.final_obs == "missing":
                    block = block._replace(steps=block.steps.replace(next_obs=None))
                yield block
            this_pass.choice.require_all_found()

        if is_single_use:
            yield _SpooledSource(blocks, stack.enter_context(tempfile.TemporaryFile()))
        else:
            yield blocks


def _is_on_disk(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) or minari_format.is_dataset(source)


def _is_lerobot(on_disk: Any) -> bool:
    return isinstance(on_disk, Path) and is_dataset_folder(on_disk)


def _lerobot_source(source: Any, on_disk: list[Any], options: Options) -> LeRobot | None:
    """Returns one `LeRobot` for all such datasets in the source, so that they share their tasks."""
    is_given, paths = isinstance(source, LeRobot), list(filter(_is_lerobot, on_disk))
    if isinstance(source, list | tuple) and any(isinstance(x, LeRobot) for x in source):
        raise TypeError(
            "load_dataset: an rp.LeRobot cannot be in a list. Give one of them all the paths, as "
            "in rp.LeRobot([a, b])."
        )
    if not (is_given or paths) and (options.image_size or not options.decode):
        name = "image_size=" if options.image_size else "decode=False"
        raise ValueError(f"load_dataset: {name} is only for the cameras of a LeRobot dataset.")
    if options.image_size and (is_given or not options.decode):
        raise ValueError(
            "load_dataset: here the source resizes the pictures. Pass image_size= to rp.LeRobot, "
            "and not to load_dataset."
        )
    return source if is_given else LeRobot(paths, options.image_size) if paths else None


def _lerobot_readers(source: LeRobot | None) -> Iterator[_Reader]:
    for reader in table_readers(source) if source else ():
        yield functools.partial(_read_lerobot, reader)


def _readers(
    on_disk: list[Any], lerobots: Iterator[_Reader], stack: contextlib.ExitStack
) -> Iterator[_Reader]:
    """Yields a reader per dataset. Consecutive files share one, since they may be one stream."""
    own = [next(lerobots) if _is_lerobot(x) else _dataset_reader(x, stack) for x in on_disk]
    for reader, pairs in itertools.groupby(zip(own, on_disk, strict=True), lambda x: x[0]):
        yield reader or functools.partial(
            _read_files, [x for _, path in pairs for x in files.list_files(path)]
        )


def _dataset_reader(on_disk: Any, stack: contextlib.ExitStack) -> _Reader | None:
    """Returns the reader of a Minari dataset or a Vault, or None for plain files."""
    if not isinstance(on_disk, Path):
        return functools.partial(_read_minari, on_disk)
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
    this_pass.choice.by_own_numbers &= len(paths) == 1
    for run in shards.group_into_streams(paths, files.open_file, options):
        label = f"'{run[0]}'" + f" and the {len(run) - 1} files that continue it" * (len(run) > 1)
        with shards.open_stream(label, run, files.open_file) as arrays:
            yield from _read_tables(Origin(label, may_continue=True), arrays, options, this_pass)
        if this_pass.choice.has_all:
            return


def _read_dicts(tables: Any, options: Options, this_pass: ReadPass) -> Iterator[StepBlock]:
    def opener(number: int) -> Any:
        return contextlib.nullcontext(tables[number])

    this_pass.choice.by_own_numbers &= len(tables) == 1
    for run in shards.group_into_streams(range(len(tables)), opener, options):
        with shards.open_stream(label := f"episode {run[0]}", run, opener) as arrays:
            yield from _read_tables(Origin(label), arrays, options, this_pass)


def _read_lerobot(
    reader: TableReader, options: Options, this_pass: ReadPass
) -> Iterator[StepBlock]:
    for origin, arrays in reader.tables(options, this_pass):
        yield from _read_whole_table(origin, arrays, options, this_pass)


def _read_minari(dataset: Any, options: Options, this_pass: ReadPass) -> Iterator[StepBlock]:
    this_pass.formats.add("minari")
    restore = minari_format.episode_restorer(dataset, options)
    ids = [x for x in map(int, dataset.episode_indices) if this_pass.choice.keeps(x)]
    for number, episode in zip(ids, minari_format.episodes(dataset, ids), strict=True):
        label = f"episode {number}"
        if isinstance(episode := restore(episode), Transition):
            yield from _read_transitions(label, episode)
        else:
            origin = Origin(label, "minari", keeps_unit_axes=True)
            yield from _read_whole_table(origin, vars(episode), options, this_pass)


def _read_episodes(
    episodes: Iterable[Any], options: Options, this_pass: ReadPass
) -> Iterator[StepBlock]:
    this_pass.choice.by_own_numbers = False
    for number, episode in enumerate(map(as_mapping, episodes)):
        yield from _read_episode(f"episode {number}", episode, options, this_pass)
        if this_pass.choice.has_all:
            return


def _read_episode(
    label: str, episode: Any, options: Options, this_pass: ReadPass
) -> Iterator[StepBlock]:
    if isinstance(episode, Transition | Trajectory):
        return _chosen_by_order(_read_transitions(label, episode), this_pass.choice)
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
    return _read_tables(origin, arrays, options, this_pass)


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
            yield from _read_group(group, path, dict(groups[path]()), options, this_pass)
    else:
        yield from _read_table(origin, arrays, options, this_pass)


def _read_group(
    origin: Origin, path: str, arrays: Mapping[str, Any], options: Options, this_pass: ReadPass
) -> Iterator[StepBlock]:
    """Reads a numbered group, unless its format makes it an episode that was not chosen."""
    if options.episodes is not None and (number := path.removeprefix(origin.place)):
        outline = formats.Outline.of(arrays, options, origin.place)
        if formats.detect_format(origin.label, outline, None).group_is_episode:
            is_kept = this_pass.choice.keeps(int(number))
            return _read_whole_table(origin, arrays, options, this_pass) if is_kept else iter(())
    return _read_table(origin, arrays, options, this_pass)


def _chosen_by_order(blocks: Iterator[StepBlock], choice: EpisodeChoice) -> Iterator[StepBlock]:
    for block in blocks:
        if choice.wanted is None:
            yield block
        elif (kept := choice.kept_steps(block.first)).any():
            yield StepBlock(block.label, *jax.tree.map(operator.itemgetter(kept), block[1:]))


def _read_table(
    origin: Origin, arrays: Mapping[str, Any], options: Options, this_pass: ReadPass
) -> Iterator[StepBlock]:
    return _chosen_by_order(_read_whole_table(origin, arrays, options, this_pass), this_pass.choice)


def _read_whole_table(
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
