"""Finds Minari datasets, and converts episodes and spaces. Fields it lacks go in its `infos`."""

import contextlib
import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.io import streams, trees
from jaxreplay.io.datasets.columns import Options, dataset_error
from jaxreplay.records import PyTree, Transition
from jaxreplay.validation.casting import to_stored
from jaxreplay.validation.settings import require

METADATA_KEY = "jaxreplay"
_OTHER_FIELDS = ("extras", "env_discount", "active")


def import_minari() -> Any:
    return require("minari", "datasets")


def open_by_id(name: str) -> Any:
    try:
        return import_minari().load_dataset(name, download=False)
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"load_dataset: {name!r} is neither a path nor a Minari dataset on this machine. "
            f"To fetch one, run: minari download {name}"
        ) from error


def open_at_path(path: Path) -> Any:
    """Opens the dataset whose folder, data folder or main file is at `path`, or returns None."""
    for data in (path / "data", path.parent if path.name == "main_data.hdf5" else path):
        has_episodes = (data / "main_data.hdf5").is_file() or (data / "0/metadata.json").is_file()
        if has_episodes and (data / "metadata.json").is_file():
            try:
                return import_minari().MinariDataset(data)
            except (ValueError, LookupError, AssertionError) as error:
                raise dataset_error(
                    f"'{data}'", f"Minari cannot open the dataset: {error!r}"
                ) from error
    return None


def is_dataset(source: Any) -> bool:
    minari = sys.modules.get("minari")
    return minari is not None and isinstance(source, minari.MinariDataset)


def is_episode(episode: Any) -> bool:
    minari = sys.modules.get("minari")
    return minari is not None and isinstance(episode, minari.EpisodeData)


def episodes(dataset: Any, ids: list[int]) -> Iterator[Any]:
    try:
        yield from dataset.iterate_episodes(ids) if ids else ()
    except (OSError, KeyError, MemoryError) as error:
        raise dataset_error(repr(dataset.id), f"Minari cannot read an episode: {error}") from error


def _other_fields(steps: Transition) -> dict[str, PyTree]:
    return {name: x for name in _OTHER_FIELDS if (x := getattr(steps, name)) is not None}


def _info_names(others: PyTree) -> list[str]:
    paths = [path for path, _ in jax.tree.leaves_with_path(others)]
    names = [jax.tree_util.keystr(path, simple=True, separator=".") for path in paths]
    names = [re.sub(r"[/\0]", "_", name) for name in names]  # HDF5 would read "/" as a group
    return names if len(set(names)) == len(names) else [f"{x}.{i}" for i, x in enumerate(names)]


def metadata(example: Transition) -> str:
    """Returns the note that `episode_restorer` needs to undo `episode_buffer`."""
    others = _other_fields(example)
    dtypes = [x.dtype.name for x in jax.tree.leaves(others)]
    infos = dict(zip(_info_names(others), dtypes, strict=True))
    return json.dumps({"structure": trees.encode(others), "infos": infos})


def episode_buffer(steps: Transition) -> Any:
    """Converts an episode for Minari. Like its observations, its infos get a row for the reset."""
    others = _other_fields(steps)
    infos = [np.concatenate([np.zeros_like(x[:1]), x]) for x in jax.tree.leaves(others)]
    truncated = steps.truncated.copy()
    truncated[-1] |= not steps.terminated[-1]
    observations = streams.concatenated([streams.slice_leaves(steps.obs, 0, 1), steps.next_obs])
    return require("minari.data_collector", "datasets").EpisodeBuffer(
        observations=_as_minari_tree(observations),
        actions=_as_minari_tree(steps.action),
        rewards=_as_minari_tree(steps.reward),
        terminations=steps.terminated,
        truncations=truncated,
        infos=_as_minari_tree(dict(zip(_info_names(others), infos, strict=True))),
    )


def episode_restorer(dataset: Any, options: Options) -> Callable[[Any], Any]:
    """Returns a function that restores the fields that `export_minari` put in the infos."""
    metadata = dataset.storage.metadata
    notes = _export_notes(metadata)
    note = json.loads(notes[0]) if notes[0] and len(set(notes)) == 1 else None
    if options.ignores("infos") or not (note or "combined_datasets" in metadata):
        return lambda episode: episode

    def restore(episode: Any) -> Any:
        names = list(note["infos"]) if note else _exported_info_names(episode.infos or {})
        if not note or options.extras or options.columns or options.ignore:
            if left_out := [x for x in names if f"infos/{x}" not in options.extras]:
                cause = (
                    "extras=, columns= or ignore= was given"
                    if note
                    else "the datasets that it combines are missing or differ"
                )
                raise dataset_error(
                    repr(dataset.id),
                    f"the exported infos {left_out} cannot be restored, because {cause}. Pass "
                    f"ignore=['infos'], or keep them as they are stored, with "
                    f"extras={ {f'infos/{x}': 'next_obs' for x in names} }.",
                )
            return episode
        return Transition(
            streams.slice_leaves(episode.observations, 0, -1),
            episode.actions,
            episode.rewards,
            episode.terminations,
            episode.truncations,
            streams.slice_leaves(episode.observations, 1, None),
            **_restore_fields({name: episode.infos[name][1:] for name in names}, note),
        )

    return restore


def _export_notes(metadata: Mapping[str, Any], seen: tuple[str, ...] = ()) -> list[str | None]:
    """Returns `export_minari`'s note for each dataset that was combined into this one."""
    notes: list[str | None] = []
    for name in metadata.get("combined_datasets", ()) if METADATA_KEY not in metadata else ():
        file = require("minari.storage", "datasets").get_dataset_path(name) / "data/metadata.json"
        is_there = file.is_file() and name not in seen
        notes += _export_notes(json.loads(file.read_bytes()), (*seen, name)) if is_there else [None]
    return notes or [metadata.get(METADATA_KEY)]


def _exported_info_names(infos: Mapping[str, Any]) -> list[str]:
    names = sorted(x for x in infos if x.split(".")[0] in _OTHER_FIELDS)
    return [] if names == ["active"] else names  # An env's own infos may have that one.


def _restore_fields(infos: dict[str, np.ndarray], note: Any) -> dict[str, PyTree]:
    dtypes, fix = note["infos"], "Pass ignore=['infos']."
    infos = {
        name: to_stored(f"load_dataset: infos[{name!r}]", x, jnp.dtype(dtypes[name]), fix)
        for name, x in infos.items()
    }
    with contextlib.suppress(trees.UnknownClass):
        return dict(trees.decode_with_leaves(note["structure"], infos.values()))
    others: dict[str, PyTree] = {name: infos.pop(name, None) for name in _OTHER_FIELDS}
    if infos:
        others["extras"] = {name.removeprefix("extras."): x for name, x in infos.items()}
    return others


def _widened(dtype: Any) -> np.dtype:
    """Returns a 32-bit dtype in place of one that HDF5 and Gymnasium lack, such as bfloat16."""
    if np.dtype(dtype).kind in "biuf" and np.dtype(dtype).isbuiltin == 1:
        return np.dtype(dtype)
    return np.dtype(np.float32 if jnp.issubdtype(dtype, jnp.floating) else np.int32)


def _as_minari_tree(tree: PyTree) -> PyTree:
    if isinstance(tree, Mapping):
        return {key: _as_minari_tree(x) for key, x in tree.items()}
    if isinstance(tree, tuple | list):
        return tuple(_as_minari_tree(x) for x in tree)
    return tree.astype(_widened(tree.dtype), copy=False)


def space_of(name: str, example: PyTree) -> Any:
    """Returns the widest Gymnasium space that holds values like `example`."""
    from gymnasium import spaces

    if isinstance(example, Mapping) and all(isinstance(k, str) and "/" not in k for k in example):
        return spaces.Dict({key: space_of(f"{name}[{key!r}]", x) for key, x in example.items()})
    if isinstance(example, tuple | list):
        return spaces.Tuple([space_of(f"{name}[{i}]", x) for i, x in enumerate(example)])
    if not isinstance(example, jax.ShapeDtypeStruct):
        raise TypeError(
            f"export_minari: {name} is {example!r}, but Minari stores arrays, tuples, and dicts "
            "whose keys are strings without '/'. Use export_episodes() instead."
        )
    dtype: Any = _widened(example.dtype)
    if dtype.kind in "iu":
        return spaces.Box(np.iinfo(dtype).min, np.iinfo(dtype).max, example.shape, dtype)
    low, high = (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)
    return spaces.Box(low, high, example.shape, dtype)
