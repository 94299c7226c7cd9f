"""Saves and restores all but the steps: cursors, the sampler's state and an archive's ledger."""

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
from jaxreplay.core.setup import Setup
from jaxreplay.core.state import State, host_cursor
from jaxreplay.io import persistence
from jaxreplay.io.checkpoints import arrays
from jaxreplay.io.checkpoints.folder import CheckpointFolder
from jaxreplay.io.streams import bits
from jaxreplay.records import POSITION_MASK, Index
from jaxreplay.storage.steps import locate
from jaxreplay.storage.store import FAULTS, Store

_CURSOR_COUNTERS = ("cuts", "left_early")
COUNTERS = (*_CURSOR_COUNTERS, *FAULTS)


class EnvRanges(NamedTuple):
    """The steps that are saved of each env, as `[N]` integers."""

    position: Any
    """The position of the oldest step."""
    slot: Any
    """The steps ever added before the oldest, modulo the env's capacity."""
    episode: Any
    """The position at which the oldest step's episode began."""
    size: Any
    consumed: Any
    """1 if the only step is one that a queue has popped. It is saved as its episode may go on."""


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
    counters = {name: getattr(cursor, name) for name in _CURSOR_COUNTERS} | store.fault_counts
    return store.cursors, (ranges, counters)


def start_at(state: State, ranges: EnvRanges) -> State:
    """Moves an empty state's cursors to where the oldest steps of `ranges` were added."""
    columns = {"head": ranges.position, "slot": ranges.slot, "episode": ranges.episode}
    return state.replace(store=_donated_with_cursor(state.store, **columns))


@functools.partial(jax.jit, donate_argnums=0)
def restore_counters(state: State, consumed: Array, counters: dict[str, Array]) -> State:
    """Sets the counters, and drops the steps that were `consumed`, once all have been added."""
    columns = {name: counters[name] for name in _CURSOR_COUNTERS}
    store = state.store.with_cursor(size=state.store.cursor.size - consumed, **columns)
    return state.replace(store=store.with_fault_counts(counters).resumed())


_donated_with_cursor = jax.jit(Store.with_cursor, donate_argnums=0)


SamplerArrays = dict[str, np.ndarray]
"""Each exported leaf as `[envs, ...]`, where the other axes are its shape for one env."""


def describe_sampler_leaves(setup: Setup, state: State) -> list[dict[str, Any]]:
    """Returns the manifest's `sampler_leaves`."""
    envs = state.store.num_envs
    leaves = []
    for path, x in persistence.exported_shapes(setup, state).items():
        if not x.ndim or len(x) % envs:
            raise ValueError(
                f"save: {setup.sampler} exports an array of shape {x.shape}, but its first "
                f"axis must run over the {envs} envs."
            )
        shape = [len(x) // envs, *x.shape[1:]]
        leaves.append({"path": path, "shape": shape, "dtype": x.dtype.name})
    return leaves


def sampler_part_arrays(setup: Setup, state: State) -> arrays.Arrays:
    """Returns the arrays to write for one shard's sampler. A sampler without state has none."""
    if state.sampler_state is None:
        return {}
    leaves = jax.device_get(list(persistence.export_sampler_state(setup, state).values()))
    return {f"leaf_{i}": bits(x.ravel()) for i, x in enumerate(leaves) if x.size}


def read_sampler_part(
    folder: CheckpointFolder,
    path: str,
    envs: int,
    leaves: list[dict[str, Any]],
    checksums: dict[str, int] | None,
) -> SamplerArrays:
    """Reads what `sampler_part_arrays` gave for `envs` envs."""
    named = {f"leaf_{i}": x for i, x in enumerate(leaves) if math.prod(x["shape"])}

    def check_headers(found: dict[str, Any]) -> None:
        if found != {
            name: ((envs * math.prod(x["shape"]),), bits_dtype(jnp.dtype(x["dtype"])))
            for name, x in named.items()
        }:
            raise ValueError(f"the arrays of {path} are not those that it lists")

    content = arrays.start_reading(folder, path, named, check_headers, checksums)()
    return {
        x["path"]: content[name].view(jnp.dtype(x["dtype"])).reshape(envs, *x["shape"])
        for name, x in named.items()
    }


def restore_sampler(
    setup: Setup, state: State, saved: SamplerArrays, ranges: EnvRanges, capacity: int
) -> State | None:
    """Gives the sampler of `state`, to which the saved steps were added, its saved state.

    `ranges` and `capacity` are the saved ones. Returns None if the arrays are not the sampler's.
    """
    envs, own_capacity = state.store.num_envs, state.store.layout.capacity
    own = jax.device_get(persistence.export_sampler_state(setup, state))
    own_dtypes = {name: x.dtype for name, x in own.items() if x.size}
    if own_dtypes != {name: x.dtype for name, x in saved.items()}:
        return None
    for name, old in saved.items():
        new = own[name].reshape(envs, -1, *own[name].shape[1:]).copy()
        was_per_slot = old.shape == (envs, 1, capacity, *new.shape[3:])
        if old.shape == new.shape:
            new = old
        elif was_per_slot and new.shape[1:3] == (1, own_capacity):
            # The capacity has changed, so each value moves to its step's new slot.
            cursor: Any = host_cursor(state)
            env, age = env_and_rank_of_steps(cursor.size)
            rank = (cursor.head[env] - 1 - age - ranges.position[env]) & POSITION_MASK
            old_slot = (ranges.slot[env] + rank) % capacity
            new[env, 0, (cursor.slot[env] - 1 - age) % own_capacity] = old[env, 0, old_slot]
        else:
            return None
        own[name] = new.reshape(own[name].shape)
    return persistence.import_sampler_state("load", setup, state, own)


def count_hidden(leaves: list[dict[str, Any]], read: Callable[[], SamplerArrays]) -> int:
    """Counts the hidden steps of a saved `Prioritized`. For any other sampler, returns 0."""
    if {x["path"] for x in leaves} != {f"[{x!r}]" for x in ("mass", "largest", "alpha", "epsilon")}:
        return 0
    return int(np.signbit(read()["['mass']"]).sum())


def env_and_rank_of_steps(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the env of each step, env after env, and the step's number within its env."""
    env = np.repeat(np.arange(len(sizes)), sizes)
    return env, np.arange(len(env)) - (np.cumsum(sizes) - sizes)[env]


class SavedLedger(NamedTuple):
    """One state's entry in the manifest's `ledgers`, and its arrays."""

    offered: np.uint64
    nan_scores: np.int32
    by_slot: arrays.Arrays


def write_ledger(writer: arrays.Writer, data: str, name: str, state: State) -> dict[str, Any]:
    """Writes the positions and scores of the stored records, and returns the manifest's entry."""
    ledger, size = jax.device_get(state.ledger), int(host_cursor(state).size[0])
    names = _ledger_array_names(size, ledger.scores is not None)
    content = {x: getattr(ledger, x).ravel()[:size] for x in names}
    return {
        "name": name,
        "offered": int(ledger.offered.high[0]) << 32 | int(ledger.offered.low[0]),
        "nan_scores": int(ledger.nan_scores[0]),
        "arrays": writer.write(f"{data}/{name}", content),
    }


def read_ledger(
    folder: CheckpointFolder, path: str, entry: dict[str, Any], settings: dict[str, Any], size: int
) -> SavedLedger:
    """Undoes `write_ledger`, for a state of `size` records."""
    names = _ledger_array_names(size, settings["keep"] == "best")
    if size != min(entry["offered"], settings["capacity"]):
        raise ValueError(f"an archive that was offered {entry['offered']} records holds {size}")

    def check_headers(found: dict[str, Any]) -> None:
        if found != dict.fromkeys(names, ((size,), np.dtype(np.uint32))):
            raise ValueError(f"the arrays of {path} do not have 32 bits for each record")

    by_slot = arrays.start_reading(folder, path, names, check_headers, entry["arrays"])()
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
    """Says why `buffer` cannot load the checkpoint, if only one is an archive or `keep` differs."""
    saved, given = settings.get("keep"), getattr(buffer, "keep", None)
    if saved == given:
        return None
    kinds = (
        f"an Archive with keep={keep!r}" if keep else f"a {kind}"
        for keep, kind in ((saved, settings["kind"]), (given, type(buffer).__name__))
    )
    return (
        f"the checkpoint is of {', not '.join(kinds)}. Load it as it was saved, and add the result "
        "of read_all() to the new one."
    )


def capacity_mismatch(manifest: dict[str, Any], archive: Archive) -> str | None:
    """Says why the saved records cannot be loaded into an archive of this capacity, if so."""
    saved = manifest["settings"]["capacity"]
    offered = max(entry["offered"] for entry in manifest["ledgers"])
    if (stored := min(offered, saved)) > archive.capacity:
        return (
            f"there are {stored:,} records, but the archive holds {archive.capacity:,}. Raise its "
            "capacity, or load it as it was saved and add the result of read_all() to the smaller "
            "one."
        )
    if offered > saved and archive.capacity > saved and archive.keep == "uniform":
        return (
            f"the reservoir has kept {saved:,} of {offered:,} records, so a larger one would "
            f"favour those that come next. Use a capacity of {saved:,}."
        )
    return None


def _ledger_array_names(size: int, scored: bool) -> list[str]:
    return ["positions", "scores"][: 1 + scored] if size else []
