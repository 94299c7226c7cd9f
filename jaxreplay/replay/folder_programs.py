"""The jitted programs that change a state whose large arrays are files, without copying those.

Each takes the state in two parts: what is `Resident` in memory, which may be donated, and the
arrays that alias the files.
"""

import functools
from typing import Any, NamedTuple

import jax

from jaxreplay.core import calls
from jaxreplay.core.setup import Setup
from jaxreplay.core.state import State
from jaxreplay.storage import external
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.ring import Ring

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
