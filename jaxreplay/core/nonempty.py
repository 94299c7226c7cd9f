"""Remembers that a state has a step to draw, so that an eager `sample` need not wait to learn it.

A step that was drawn can be drawn again until it leaves, and an add drops only so many steps. The
notes hang on the `State` object, outside its pytree, so a state from the user's own `jit` has none.
"""

import math
from typing import Any, NamedTuple

from jaxreplay.core.sampling import Request
from jaxreplay.core.state import State
from jaxreplay.storage.starts import Starts

_KEY = "_known_nonempty"


class _Note(NamedTuple):
    lost: int
    """The most steps that an env may have lost so far."""
    limits: dict[Request, float]
    """For each request, how many it may lose."""

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # A pickle leaves it out, since a request's view may not pickle.


def is_known(state: State, request: Request) -> bool:
    """Whether `request` is sure to draw something."""
    note = vars(state).get(_KEY)
    return bool(note and note.lost <= note.limits.get(request, -1))


def remember(state: State, request: Request, spare: float) -> None:
    """Notes that `request` draws something until an env has lost more than `spare` steps."""
    if request.view.starts == Starts() and not request.skip_oldest:
        spare = math.inf  # An env always keeps its newest step.
    lost, limits = vars(state).get(_KEY) or _Note(0, {})
    vars(state)[_KEY] = _Note(lost, limits | {request: lost + spare})


def carried_over(old: State, new: State, steps_added: int = 0) -> State:
    """Returns `new`, with what is still known after `old` got up to `steps_added` in each env."""
    if note := vars(old).get(_KEY):
        early = old.store.layout.most_evicted_early(steps_added)
        vars(new)[_KEY] = _Note(note.lost + steps_added + early, note.limits)
    return new
