"""Saves what a sampler exports of its state, and fits it to the buffer that loads it."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.backend.bits import bits_dtype
from jaxreplay.core.setup import Setup
from jaxreplay.core.state import State, host_cursor
from jaxreplay.io.checkpoints import arrays
from jaxreplay.io.checkpoints.cursors import EnvRanges
from jaxreplay.io.checkpoints.folder import Folder
from jaxreplay.io.streams import bits
from jaxreplay.records import POSITION_MASK, PyTree
from jaxreplay.validation.contracts import Contract

ByPath = dict[str, np.ndarray]
"""Each exported leaf as `[envs, ...]`, where the other axes are its shape for one env."""


def describe_leaves(setup: Setup, state: State) -> list[dict[str, Any]]:
    """Returns the manifest's `sampler_leaves`."""
    exported, envs = _export.eval_shape(setup, state), state.store.num_envs
    leaves = []
    for path, x in jax.tree.leaves_with_path(exported):
        if not x.ndim or len(x) % envs:
            raise ValueError(
                f"save: {setup.sampler} exports an array of shape {x.shape}, but its first "
                f"axis must run over the {envs} envs."
            )
        shape = [len(x) // envs, *x.shape[1:]]
        leaves.append({"path": jax.tree_util.keystr(path), "shape": shape, "dtype": x.dtype.name})
    return leaves


def exported_arrays(setup: Setup, state: State) -> arrays.Arrays:
    """One shard's exported state, as the arrays of its part. A sampler without state has none."""
    if state.sampler_state is None:
        return {}
    leaves = jax.device_get(jax.tree.leaves(_export(setup, state)))
    return {f"leaf_{i}": bits(x.ravel()) for i, x in enumerate(leaves) if x.size}


def read_part(
    folder: Folder,
    path: str,
    envs: int,
    leaves: list[dict[str, Any]],
    checksums: dict[str, int] | None,
) -> ByPath:
    """Reads what `exported_arrays` gave for `envs` envs."""
    named = {f"leaf_{i}": x for i, x in enumerate(leaves) if math.prod(x["shape"])}

    def vet(found: dict[str, Any]) -> None:
        if found != {
            name: ((envs * math.prod(x["shape"]),), bits_dtype(jnp.dtype(x["dtype"])))
            for name, x in named.items()
        }:
            raise ValueError(f"the arrays of {path} are not those that it lists")

    content = arrays.start_reading(folder, path, named, vet, checksums)()
    return {
        x["path"]: content[name].view(jnp.dtype(x["dtype"])).reshape(envs, *x["shape"])
        for name, x in named.items()
    }


def restored(
    setup: Setup, state: State, saved: ByPath, ranges: EnvRanges, capacity: int
) -> State | None:
    """Gives the sampler of `state`, to which the saved steps were added, its saved state.

    `ranges` and `capacity` are the saved ones. Returns None if the arrays are not the sampler's.
    """
    envs, own_capacity = state.store.num_envs, state.store.layout.capacity
    pairs, structure = jax.tree.flatten_with_path(jax.device_get(_export(setup, state)))
    own = {jax.tree_util.keystr(path): x for path, x in pairs}
    if {name: x.dtype for name, x in own.items() if x.size} != {
        name: x.dtype for name, x in saved.items()
    }:
        return None
    for name, old in saved.items():
        new = own[name].reshape(envs, -1, *own[name].shape[1:]).copy()
        if old.shape == new.shape:
            new = old
        elif old.shape == (envs, 1, capacity, *new.shape[3:]) and new.shape[1:3] == (
            1,
            own_capacity,
        ):
            # A value per slot moves with its step.
            cursor: Any = host_cursor(state)
            env, age = each_step(cursor.size)
            rank = (cursor.head[env] - 1 - age - ranges.position[env]) & POSITION_MASK
            old_slot = (ranges.slot[env] + rank) % capacity
            new[env, 0, (cursor.slot[env] - 1 - age) % own_capacity] = old[env, 0, old_slot]
        else:
            return None
        own[name] = new.reshape(own[name].shape)
    return _import(setup, state, jax.tree.unflatten(structure, own.values()))


def count_hidden(leaves: list[dict[str, Any]], read: Callable[[], ByPath]) -> int:
    """How many steps a saved state with these `sampler_leaves` hides."""
    if {x["path"] for x in leaves} != {f"[{x!r}]" for x in ("mass", "largest", "alpha", "epsilon")}:
        return 0
    return int(np.signbit(read()["['mass']"]).sum())


def each_step(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The env of each step, env after env, and its number within the env."""
    env = np.repeat(np.arange(len(sizes)), sizes)
    return env, np.arange(len(env)) - (np.cumsum(sizes) - sizes)[env]


@functools.partial(jax.jit, static_argnums=0)
def _export(setup: Setup, state: State) -> PyTree:
    return setup.sampler.export_state(setup.pool(state))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1, keep_unused=True)
def _import(setup: Setup, state: State, saved: PyTree) -> State:
    imported = setup.sampler.import_state(setup.pool(state), saved)
    Contract("load", setup.sampler, "import_state").check_like(imported, state.sampler_state)
    return state.replace(sampler_state=imported)
