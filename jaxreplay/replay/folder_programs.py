"""The jitted programs that change a state whose large arrays are files, without copying those.

Each takes the state in two parts: what is `Resident` in memory, which may be donated, and the
arrays that alias the files.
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
from jaxreplay.records import POSITION_MASK, Index
from jaxreplay.storage import external
from jaxreplay.storage.append import AppendResult, Boundaries, CheckedSteps
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.ring import Ring, wrap
from jaxreplay.storage.steps import Steps, locate
from jaxreplay.storage.store import Store
from jaxreplay.storage.valid_steps import ValidSteps
from jaxreplay.validation.arguments import Contract

Arrays = dict[int, Any]
"""An array for some of the rings, each by its place in the store."""


class Resident(NamedTuple):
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
    """What a call of the buffer would write to each file."""
    state = call(setup, with_arrays(resident.state, files, external.RecordingRing), args, static)
    rings: Any = external.rings_at(state.store, files)
    return {place: ring.writes for place, ring in rings.items()}


def _resident_after_call(
    call: Any, setup: Setup, static: Any, resident: Resident, files: Arrays, args: Any
) -> Resident:
    state = call(setup, _joined(resident, files, external.RecordingRing), args, static)
    return _resident_of(state, files)


def _users_function(function: Any, resident: Resident, files: Arrays, args: Any) -> Any:
    state = lent_state(resident, files)
    returned = function(state, *args)
    structure: Any = jax.tree.structure(state)
    is_pair = isinstance(returned, tuple) and len(returned) == 2
    if not is_pair or structure != jax.tree.structure(returned[0]) or _differ(state, returned[0]):
        raise TypeError("run: function must return (state, result), with the state's settings.")
    return _resident_of(returned[0], files), returned[1]


@functools.cache
def resident_after_call(donates: bool) -> Any:
    """The other half of `writes_of_call`. XLA drops the unused half of each."""
    donated = 3 if donates else ()
    return jax.jit(_resident_after_call, static_argnums=(0, 1, 2), donate_argnums=donated)


@functools.cache
def users_function(donates: bool) -> Any:
    """Runs `Replay.run`'s function, and gives the new `Resident` and the result."""
    return jax.jit(_users_function, static_argnums=0, donate_argnums=1 if donates else ())


def lent_state(resident: Resident, files: Arrays) -> State:
    """The state as `Replay.run`'s function gets it."""
    return _joined(resident, files, external.ReadOnlyRing)


def _joined(resident: Resident, files: Arrays, kind: type[Ring]) -> State:
    state = with_arrays(resident.state, files, kind)
    return state.replace(store=external.with_tracking(state.store, resident.changed))


def _resident_of(state: State, files: Arrays) -> Resident:
    store, changed = external.without_tracking(state.store)
    return Resident(with_arrays(state.replace(store=store), dict.fromkeys(files)), changed)


def _differ(old: State, new: State) -> bool:
    pairs = zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True)
    return any((x.shape, x.dtype) != (y.shape, y.dtype) for x, y in pairs)


# Makes a state of a stored `Store`: the list of starts and the sampler are told its steps again.
#
# So a folder, like a checkpoint, keeps only what a sampler exports, and pins the layout of neither.


_MOST_STEPS, _MOST_BYTES = 2**16, 2**28
"""Of one block. The records are read only if the sampler uses them."""

Followers = tuple[Any, Any]
"""A state's list of starts and its sampler's state."""


@functools.partial(jax.jit, static_argnums=0)
def exported(setup: Setup, state: State) -> dict[str, Array]:
    """The arrays that the sampler exports, each by `sampler` and its path."""
    return _by_name(setup.sampler.export_state(setup.pool(state)))


def state_of(setup: Setup, store: Store, saved: dict[str, Any]) -> State:
    """Undoes `exported`."""
    layout, followers = store.layout, _empty_followers(setup, store)
    if jax.tree.leaves(followers):
        steps = min(_MOST_BYTES // max(total_bytes(layout.schema.leaves), 1), _MOST_STEPS)
        length = max(min(steps // store.num_envs, layout.capacity), 1)
        for done in range(0, host_cursor(_state(setup, store, followers)).size.max(), length):
            followers = _told_of_steps(setup, store, followers, done, length)
        followers = _imported(setup, store, followers, saved)
    return _state(setup, store, jax.device_put(followers, store.cursors.device))


def _state(setup: Setup, store: Store, followers: Followers) -> State:
    return State(store, *followers, settings=setup.state_settings)


def _by_name(tree: Any) -> dict[str, Any]:
    return {f"sampler{jax.tree_util.keystr(k)}": x for k, x in jax.tree.leaves_with_path(tree)}


@functools.partial(jax.jit, static_argnums=0)
def _empty_followers(setup: Setup, store: Store) -> Followers:
    state = calls.empty_state(setup, store.layout, store.num_envs)
    return state.starts, state.sampler_state


@functools.partial(jax.jit, static_argnums=(0, 4), donate_argnums=2)
def _told_of_steps(
    setup: Setup, store: Store, followers: Followers, done: Array, length: int
) -> Followers:
    """Acts as if each env had got `length` more steps after its `done` oldest, or all it holds."""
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
    state = _state(setup, store.replace(cursors=cursor.pack()), followers)
    state = calls.after_append(setup, state, new, appended)
    return state.starts, state.sampler_state


def _boundaries(steps: Steps) -> Boundaries:
    def ended(steps: Steps) -> Array:
        return steps.field("terminated") | steps.field("truncated")

    before = steps.shift(-1)
    cut = steps.first & before.held & ~ended(before)
    return Boundaries(steps.first, steps.episode, ended(steps), cut, before.episode)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2, keep_unused=True)
def _imported(setup: Setup, store: Store, followers: Followers, saved: dict[str, Any]) -> Followers:
    sampler, pool = setup.sampler, setup.pool(_state(setup, store, followers))
    own = sampler.export_state(pool)
    tree = jax.tree.unflatten(jax.tree.structure(own), [saved[name] for name in _by_name(own)])
    imported = sampler.import_state(pool, tree)
    Contract("Replay", sampler, "import_state").check_like(imported, pool.state)
    return followers[0], imported
