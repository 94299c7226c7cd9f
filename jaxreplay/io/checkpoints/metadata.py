"""What a checkpoint holds beside the steps: cursors, sampler state and an archive's ledger."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay.archive.archive import Archive
from jaxreplay.archive.keeping import WideCount
from jaxreplay.backend.bits import bits_dtype
from jaxreplay.core import base
from jaxreplay.core.setup import Setup
from jaxreplay.core.state import State, host_cursor
from jaxreplay.io.checkpoints import arrays
from jaxreplay.io.checkpoints.folder import Folder
from jaxreplay.io.streams import bits
from jaxreplay.records import POSITION_MASK, Index, PyTree
from jaxreplay.storage.steps import locate
from jaxreplay.storage.store import FAULTS, Store
from jaxreplay.validation.arguments import Contract

# Reads each env's place and counters out of a state for saving, and puts them back.


_IN_CURSOR = ("cuts", "left_early")
COUNTERS = (*_IN_CURSOR, *FAULTS)


class EnvRanges(NamedTuple):
    """The steps that are saved of each env, as `[N]` integers."""

    position: Any
    """Of the oldest."""
    slot: Any
    """The steps ever added before the oldest, modulo the env's capacity."""
    episode: Any
    """The position at which the oldest step's episode began."""
    size: Any
    consumed: Any
    """1 if the only step is one that a queue has given out, but the next step may continue."""


def read_cursors(state: State) -> tuple[State, EnvRanges, dict[str, np.ndarray]]:
    """Returns a state that holds every step to be saved, with their ranges and the counters."""
    cursors, found = _read_cursors(state.store)
    ranges, counters = jax.device_get(found)
    return state.replace(store=state.store.replace(cursors=cursors)), ranges, counters


@jax.jit
def _read_cursors(store: Store) -> tuple[Array, tuple[EnvRanges, dict[str, Array]]]:
    consumed = ((store.cursor.size == 0) & (store.cursor.running != 0)).astype(jnp.int32)
    store = store.with_cursor(size=store.cursor.size + consumed)
    cursor = store.cursor
    episode = cursor.tail
    if store.layout.schema.episodic:
        oldest = locate(store, Index(store.envs, cursor.tail))
        episode = jnp.where(cursor.size > 0, oldest.episode, cursor.tail)
    slot = (cursor.slot - cursor.size) % store.layout.capacity
    ranges = EnvRanges(cursor.tail, slot, episode, cursor.size, consumed)
    return store.cursors, (ranges, {x: getattr(cursor, x) for x in _IN_CURSOR} | store.fault_counts)


def start_at(state: State, ranges: EnvRanges) -> State:
    """Moves an empty state to where the oldest steps of `ranges` were added."""
    columns = {"head": ranges.position, "slot": ranges.slot, "episode": ranges.episode}
    return state.replace(store=_donated_with_cursor(state.store, **columns))


@functools.partial(jax.jit, donate_argnums=0)
def restore_counters(state: State, consumed: Array, counters: dict[str, Array]) -> State:
    """Sets the counters, and drops the steps that were `consumed`, once all have been added."""
    columns = {name: counters[name] for name in _IN_CURSOR}
    store = state.store.with_cursor(size=state.store.cursor.size - consumed, **columns)
    return state.replace(store=store.with_fault_counts(counters))


_donated_with_cursor = jax.jit(Store.with_cursor, donate_argnums=0)


# Saves what a sampler exports of its state, and fits it to the buffer that loads it.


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


# What an archive's checkpoint has beyond that of a buffer with one env: its ledger.


class SavedLedger(NamedTuple):
    """One state's entry in the manifest's `ledgers`, and its arrays."""

    offered: np.uint64
    nan_scores: np.int32
    by_slot: arrays.Arrays


def setup_of(where: str, buffer: Any) -> Setup:
    """Returns the `Setup` of anything that has checkpoints."""
    return base.setup_of(where, buffer, archives=True)


def write_ledger(writer: arrays.Writer, data: str, name: str, state: State) -> dict[str, Any]:
    """Writes the positions and scores of the held records, and returns the manifest's entry."""
    ledger, size = jax.device_get(state.ledger), int(host_cursor(state).size[0])
    names = _array_names(size, ledger.scores is not None)
    content = {x: getattr(ledger, x).ravel()[:size] for x in names}
    return {
        "name": name,
        "offered": int(ledger.offered.high[0]) << 32 | int(ledger.offered.low[0]),
        "nan_scores": int(ledger.nan_scores[0]),
        "arrays": writer.write(f"{data}/{name}", content),
    }


def read_ledger(
    folder: Folder, path: str, entry: dict[str, Any], settings: dict[str, Any], size: int
) -> SavedLedger:
    """Undoes `write_ledger`, for a state of `size` records."""
    names = _array_names(size, settings["keep"] == "best")
    if size != min(entry["offered"], settings["capacity"]):
        raise ValueError(f"an archive that was offered {entry['offered']} records holds {size}")

    def vet(found: dict[str, Any]) -> None:
        if found != dict.fromkeys(names, ((size,), np.dtype(np.uint32))):
            raise ValueError(f"the arrays of {path} do not have a word for each record")

    by_slot = arrays.start_reading(folder, path, names, vet, entry["arrays"])()
    return SavedLedger(np.uint64(entry["offered"]), np.int32(entry["nan_scores"]), by_slot)


def with_ledger(state: State, saved: SavedLedger) -> State:
    """Gives a state, to which the saved records were added, their ledger."""
    empty = state.ledger
    words = divmod(int(saved.offered), 2**32)
    ledger = empty._replace(
        offered=WideCount(*np.array(words, np.uint32)[:, None]),
        nan_scores=np.array([saved.nan_scores]),
        **{
            name: np.pad(x, (0, empty.positions.size - len(x))).reshape(empty.positions.shape)
            for name, x in saved.by_slot.items()
        },
    )
    device = empty.positions.sharding if empty.positions.committed else None
    return state.replace(ledger=jax.device_put(ledger, device, may_alias=False))


def kind_mismatch(settings: dict[str, Any], buffer: Any) -> str | None:
    """Says why `buffer` cannot take the checkpoint, if either is an archive's."""
    saved, given = settings.get("keep"), getattr(buffer, "keep", None)
    if saved == given:
        return None
    kinds = (
        f"an Archive with keep={keep!r}" if keep else f"a {kind}"
        for keep, kind in ((saved, settings["kind"]), (given, type(buffer).__name__))
    )
    return (
        f"the checkpoint is of {', not '.join(kinds)}. Load it as it was saved, and add what "
        "read_all() gives to the other."
    )


def capacity_mismatch(manifest: dict[str, Any], archive: Archive) -> str | None:
    """Says why the saved records cannot go on in an archive of this capacity, if they cannot."""
    saved = manifest["settings"]["capacity"]
    offered = max(entry["offered"] for entry in manifest["ledgers"])
    if (held := min(offered, saved)) > archive.capacity:
        return (
            f"there are {held:,} records, but the archive holds {archive.capacity:,}. Raise its "
            "capacity, or load it as it was saved and add what read_all() gives to the smaller."
        )
    if offered > saved and archive.capacity > saved and archive.keep == "uniform":
        return (
            f"the reservoir has kept {saved:,} of {offered:,} records, so a larger one would "
            f"favour those that come next. Use a capacity of {saved:,}."
        )
    return None


def _array_names(size: int, scored: bool) -> list[str]:
    return ["positions", "scores"][: 1 + scored] if size else []
