"""What eager calls learn about evicted steps without waiting for the device.

An eager `sample` must raise if there is nothing to sample, and an eager `add` should warn if steps
are evicted early. Asking the device at each call would stall it.
"""

import warnings
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxreplay.core.state import State

_NOTE = "_known_nonempty"
_PROBES_PER_CAPACITY = 16


class _Note(NamedTuple):
    """Says which requests of `sample` are sure to succeed on the state that carries it.

    A step that was sampled can be sampled again until it is evicted, and an add evicts only so many
    steps. The note is outside the state's pytree, so a state from the user's own `jit` has none.
    """

    evicted: int
    """The most steps that an env may have lost so far."""
    limits: dict[Hashable, float]
    """For each request, how many it may lose."""

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # A pickle leaves it out, since a request's view may not pickle.


def is_known_nonempty(state: State, request: Hashable, steps_added: int = 0) -> bool:
    """Whether `request` is sure to find a step, also once each env has got `steps_added` more."""
    if not (note := vars(state).get(_NOTE)):
        return False
    return bool(note.evicted + _most_evicted(state, steps_added) <= note.limits.get(request, -1))


def note_nonempty(state: State, request: Hashable, margin: float) -> None:
    """Notes that `request` finds a step until an env has lost more than `margin` steps."""
    evicted, limits = vars(state).get(_NOTE) or _Note(0, {})
    vars(state)[_NOTE] = _Note(evicted, limits | {request: evicted + margin})


def copy_nonempty_note(old: State, new: State, steps_added: int) -> None:
    """Gives `new` what is still known after each env of `old` got up to `steps_added` steps."""
    if note := vars(old).get(_NOTE):
        vars(new)[_NOTE] = _Note(note.evicted + _most_evicted(old, steps_added), note.limits)


def _most_evicted(state: State, steps_added: int) -> int:
    return steps_added + state.store.layout.most_evicted_early(steps_added)


class EarlyEvictionWatch:
    """Asks the device now and then whether steps were evicted early, and reads the answer later.

    It belongs to the buffer, since a note on a state would be lost in the user's own `jit`.
    """

    def __init__(self) -> None:
        self._steps_since_probe = 0
        self._answer: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return EarlyEvictionWatch, ()

    def warn_if_evicted(self, stacklevel: int) -> None:
        """Call it before the state is donated, so that a warning that raises loses nothing."""
        if (answer := self._answer) is None or not answer.is_ready():
            return
        self._answer = None
        if any(jax.device_get(shard.data).any() for shard in answer.addressable_shards):
            warnings.warn(
                "add: old steps are being evicted early: short episodes filled the space reserved "
                "for reset observations. Pass mean_episode_length= to Buffer. buffer.check(state) "
                "gives the number.",
                RuntimeWarning,
                stacklevel=stacklevel,
            )

    def note_added(self, state: State, steps: int) -> None:
        """Counts the `steps` that each env of `state` may have got, and asks if it is time."""
        self._steps_since_probe += steps
        if self._steps_since_probe * _PROBES_PER_CAPACITY >= state.store.layout.capacity:
            # It runs even if an answer is pending, so that all processes run the same programs.
            self._steps_since_probe, answer = 0, _evicted_early(state)
            self._answer = answer if self._answer is None else self._answer


@jax.jit
def _evicted_early(state: State) -> Array:
    return state.store.cursor.left_early
