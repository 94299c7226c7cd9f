"""What is particular to Minari: finding a dataset, its spaces, and our other fields in `infos`."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.io import streams, trees
from jaxreplay.io.datasets.columns import problem
from jaxreplay.io.datasets.tables import Options
from jaxreplay.records import PyTree, Transition
from jaxreplay.validation.optional import require

METADATA_KEY = "jaxreplay"
_OTHER_FIELDS = ("extras", "env_discount", "active")


def library() -> Any:
    return require("minari", "datasets")


def by_id(name: str) -> Any:
    try:
        return library().load_dataset(name, download=False)
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"load_dataset: {name!r} is neither a path nor a Minari dataset on this machine. "
            f"To fetch one, run: minari download {name}"
        ) from error


def at_path(path: Path) -> Any:
    """The dataset that `path` is the folder, the data folder or the main file of, or None."""
    for data in (path / "data", path.parent if path.name == "main_data.hdf5" else path):
        if (data / "metadata.json").is_file() and not any(data.glob("*.npz")):
            try:
                return library().MinariDataset(data)
            except (ValueError, LookupError, AssertionError) as error:
                raise problem(f"'{data}'", f"Minari cannot open the dataset: {error!r}") from error
    return None


def episodes(dataset: Any) -> Iterator[Any]:
    try:
        yield from dataset.iterate_episodes()
    except (OSError, KeyError, MemoryError) as error:
        raise problem(repr(dataset.id), f"Minari cannot read an episode: {error}") from error


def _others(steps: Transition) -> dict[str, PyTree]:
    return {name: x for name in _OTHER_FIELDS if (x := getattr(steps, name)) is not None}


def _info_names(others: PyTree) -> list[str]:
    paths = [path for path, _ in jax.tree.leaves_with_path(others)]
    names = [jax.tree_util.keystr(path, simple=True, separator=".") for path in paths]
    names = [re.sub(r"[/\0]", "_", name) for name in names]  # HDF5 would read "/" as a group
    return names if len(set(names)) == len(names) else [f"{x}.{i}" for i, x in enumerate(names)]


def metadata(example: Transition) -> str:
    """What `restorer` needs to undo `episode_buffer`."""
    others = _others(example)
    dtypes = [x.dtype.name for x in jax.tree.leaves(others)]
    infos = dict(zip(_info_names(others), dtypes, strict=True))
    return json.dumps({"structure": trees.encode(others), "infos": infos})


def episode_buffer(steps: Transition) -> Any:
    """One episode as Minari's. Like its observations, its infos have a row for the reset."""
    others = _others(steps)
    infos = [np.concatenate([np.zeros_like(x[:1]), x]) for x in jax.tree.leaves(others)]
    truncated = steps.truncated.copy()
    truncated[-1] |= not steps.terminated[-1]
    observations = streams.concatenated([streams.slice_leaves(steps.obs, 0, 1), steps.next_obs])
    return require("minari.data_collector", "datasets").EpisodeBuffer(
        observations=_plain(observations),
        actions=_plain(steps.action),
        rewards=_plain(steps.reward),
        terminations=steps.terminated,
        truncations=truncated,
        infos=_plain(dict(zip(_info_names(others), infos, strict=True))),
    )


def restorer(dataset: Any, options: Options) -> Callable[[Any], Any]:
    """A function that gives an episode back the fields that `export_minari` put in its infos."""
    note = dataset.storage.metadata.get(METADATA_KEY)
    if note is None or options.extras or options.columns:
        return lambda episode: episode
    note = json.loads(note)

    def restore(episode: Any) -> Transition:
        infos = {k: episode.infos[k][1:].astype(jnp.dtype(x)) for k, x in note["infos"].items()}
        try:
            others = trees.filled(note["structure"], infos.values())
        except trees.UnknownClass:
            others = {name: infos.pop(name, None) for name in _OTHER_FIELDS[1:]}
            others["extras"] = {name.removeprefix("extras."): x for name, x in infos.items()}
        return Transition(
            streams.slice_leaves(episode.observations, 0, -1),
            episode.actions,
            episode.rewards,
            episode.terminations,
            episode.truncations,
            streams.slice_leaves(episode.observations, 1, None),
            **others,
        )

    return restore


def _widened(dtype: Any) -> np.dtype:
    """HDF5 and Gymnasium lack types such as bfloat16, whose values all fit in 32 bits."""
    if np.dtype(dtype).kind in "biuf" and np.dtype(dtype).isbuiltin == 1:
        return np.dtype(dtype)
    return np.dtype(np.float32 if jnp.issubdtype(dtype, jnp.floating) else np.int32)


def _plain(tree: PyTree) -> PyTree:
    if isinstance(tree, Mapping):
        return {key: _plain(x) for key, x in tree.items()}
    if isinstance(tree, tuple | list):
        return tuple(_plain(x) for x in tree)
    return tree.astype(_widened(tree.dtype), copy=False)


def space_of(name: str, example: PyTree) -> Any:
    """The widest Gymnasium space that holds values like `example`."""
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
