"""Reads each env's place and counters out of a state for saving, and puts them back."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay.core.state import State
from jaxreplay.records import Index
from jaxreplay.storage.cursor import FAULTS
from jaxreplay.storage.steps import locate
from jaxreplay.storage.store import Store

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
