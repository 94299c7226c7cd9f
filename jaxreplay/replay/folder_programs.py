"""The jitted functions that change a state whose large arrays are files, without copying those.

Each takes the state in two parts: what is `Resident` in memory, which may be donated, and the
arrays that map the files.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay.backend.memory import total_bytes
from jaxreplay.core import calls
from jaxreplay.core.setup import Setup
from jaxreplay.core.state import State, host_cursor
from jaxreplay.io.persistence import import_sampler_state
from jaxreplay.records import POSITION_MASK, Index
from jaxreplay.storage import external
from jaxreplay.storage.append import AppendResult, Boundaries, CheckedSteps
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.ring import Ring, wrap
from jaxreplay.storage.steps import Steps, locate
from jaxreplay.storage.store import Store
from jaxreplay.storage.valid_steps import ValidSteps

Arrays = dict[int, Any]
"""An array for some of the rings, each by the ring's number among the store's leaves."""


class Resident(NamedTuple):
    """The part of a state that is in memory."""

    state: State
    """It has None for each array that is a file."""
    changed: Arrays
    """For each of its rings, the pieces that were written since the last snapshot."""


def with_arrays(state: State, arrays: Arrays, kind: type[Ring] = Ring) -> State:
    return state.replace(store=external.with_arrays(state.store, arrays, kind))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def empty_state(setup: Setup, layout: Layout, files: tuple[int, ...]) -> State:
    return with_arrays(calls.empty_state(setup, layout, setup.num_envs), dict.fromkeys(files))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def writes_of_call(
    call: Any, setup: Setup, static: Any, resident: Resident, files: Arrays, args: Any
) -> Arrays:
    """Returns what a call of the buffer would write to each file."""
    state = call(setup, with_arrays(resident.state, files, external.RecordingRing), args, static)
    rings: Any = external.rings_at(state.store, files)
    return {place: ring.writes for place, ring in rings.items()}


def _resident_after_call(
    call: Any, setup: Setup, static: Any, resident: Resident, files: Arrays, args: Any
) -> Resident:
    state = call(setup, _state_with_files(resident, files, external.RecordingRing), args, static)
    return _resident_of(state, files)


def _users_function(function: Any, resident: Resident, files: Arrays, args: Any) -> Any:
    state = state_for_user_function(resident, files)
    returned = function(state, *args)
    is_pair = isinstance(returned, tuple) and len(returned) == 2
    if not is_pair or _shapes_differ(state, returned[0]):
        raise TypeError("run: function must return (state, result), with the state's settings.")
    return _resident_of(returned[0], files), returned[1]


@functools.cache
def resident_after_call(donates: bool) -> Any:
    """Returns the jitted function that gives the `Resident` after a call of the buffer.

    It traces the same call as `writes_of_call`. XLA drops the half that each does not use.
    """
    donated = 3 if donates else ()
    return jax.jit(_resident_after_call, static_argnums=(0, 1, 2), donate_argnums=donated)


@functools.cache
def users_function(donates: bool) -> Any:
    """Returns the jitted wrapper of `Replay.run`'s function. It gives `(Resident, result)`."""
    return jax.jit(_users_function, static_argnums=0, donate_argnums=1 if donates else ())


def state_for_user_function(resident: Resident, files: Arrays) -> State:
    """Returns the state as `Replay.run`'s function gets it, with its files read-only."""
    return _state_with_files(resident, files, external.ReadOnlyRing)


def _state_with_files(resident: Resident, files: Arrays, kind: type[Ring]) -> State:
    state = with_arrays(resident.state, files, kind)
    return state.replace(store=external.with_tracking(state.store, resident.changed))


def _resident_of(state: State, files: Arrays) -> Resident:
    store, changed = external.without_tracking(state.store)
    return Resident(with_arrays(state.replace(store=store), dict.fromkeys(files)), changed)


def _shapes_differ(old: State, new: State) -> bool:
    structure: Any = jax.tree.structure(old)
    if structure != jax.tree.structure(new):
        return True
    pairs = zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True)
    return any((x.shape, x.dtype) != (y.shape, y.dtype) for x, y in pairs)


_MAX_BLOCK_STEPS, _MAX_BLOCK_BYTES = 2**16, 2**28
"""Limits on the steps that `rebuild_state` handles at once. The records are read only if the
sampler uses them."""

_StartsAndSampler = tuple[Any, Any]
"""A state's list of starts and its sampler's state."""


def rebuild_state(setup: Setup, store: Store, saved: dict[str, Any]) -> State:
    """Makes a state from a stored `Store` and the arrays that its sampler exported.

    The list of valid starts and the sampler's state are not stored as they are. They are rebuilt by
    passing them every stored step again.
    """
    layout, derived = store.layout, _empty_starts_and_sampler(setup, store)
    if jax.tree.leaves(derived):
        steps = min(_MAX_BLOCK_BYTES // max(total_bytes(layout.schema.leaves), 1), _MAX_BLOCK_STEPS)
        length = max(min(steps // store.num_envs, layout.capacity), 1)
        for done in range(0, host_cursor(_state(setup, store, derived)).size.max(), length):
            derived = _rebuild_sampler_and_starts(setup, store, derived, done, length)
        state = import_sampler_state("Replay", setup, _state(setup, store, derived), saved)
        derived = state.starts, state.sampler_state
    if layout.schema.lacks_next_obs:
        store = store.replace(cursors=_resumed_cursors(store))
    return _state(setup, store, jax.device_put(derived, store.cursors.device))


@jax.jit
def _resumed_cursors(store: Store) -> Array:
    return store.resumed().cursors


def _state(setup: Setup, store: Store, derived: _StartsAndSampler) -> State:
    return State(store, *derived, settings=setup.state_settings(store.layout.schema))


@functools.partial(jax.jit, static_argnums=0)
def _empty_starts_and_sampler(setup: Setup, store: Store) -> _StartsAndSampler:
    state = calls.empty_state(setup, store.layout, store.num_envs)
    return state.starts, state.sampler_state


@functools.partial(jax.jit, static_argnums=(0, 4), donate_argnums=2)
def _rebuild_sampler_and_starts(
    setup: Setup, store: Store, derived: _StartsAndSampler, done: Array, length: int
) -> _StartsAndSampler:
    """Updates them as if each env had just added up to `length` steps after its `done` oldest."""
    final, rank = store.cursor, done + jnp.arange(length, dtype=jnp.int32)[:, None]
    later = jnp.maximum(final.size - done - length, 0)
    cursor = final._replace(
        head=(final.head - later) & POSITION_MASK,
        slot=wrap(final.slot - later, store.layout.capacity),
        size=final.size - later,
    )
    position, valid = (final.tail[None] + rank) & POSITION_MASK, rank < final.size[None]
    steps = locate(store, Index(jnp.broadcast_to(store.envs, valid.shape), position), valid)
    boundaries = _boundaries(steps) if store.layout.schema.episodic else None
    added = ValidSteps(valid, dense=False)
    appended = AppendResult(store.envs, added, position, boundaries, cursor, jnp.zeros_like(later))
    new = CheckedSteps(jax.tree.leaves(steps.record()), None, valid, None, None)
    state = _state(setup, store.replace(cursors=cursor.pack()), derived)
    state = calls.after_append(setup, state, new, appended)
    return state.starts, state.sampler_state


def _boundaries(steps: Steps) -> Boundaries:
    def ended(steps: Steps) -> Array:
        return steps.field("terminated") | steps.field("truncated")

    before = steps.shift(-1)
    cut = steps.first & before.held & ~ended(before)
    terminated = steps.field("terminated")
    return Boundaries(steps.first, steps.episode, terminated, ended(steps), cut, before.episode)
