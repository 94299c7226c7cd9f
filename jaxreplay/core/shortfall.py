"""Lets eager adds say that a buffer falls short of its capacity, without waiting for the device."""

import warnings
from typing import Any

import jax
from jax import Array

from jaxreplay.core.setup import Setup
from jaxreplay.core.state import State

_PROBES_PER_CAPACITY = 16


class ShortfallWatch:
    """Asks the device now and then whether steps left early, and reads the answer once it is there.

    It belongs to the buffer, since a note on a state would be lost in the user's own `jit`.
    """

    def __init__(self) -> None:
        self._steps_since_probe = 0
        self._answer: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return ShortfallWatch, ()

    def warn_if_short(self) -> None:
        """Call it before the state is donated, so that a warning that raises loses nothing."""
        if (answer := self._answer) is None or not answer.is_ready():
            return
        self._answer = None
        if any(jax.device_get(shard.data).any() for shard in answer.addressable_shards):
            warnings.warn(
                "add: old steps are being evicted early: short episodes filled the reserve for "
                "reset observations. Pass mean_episode_length= to Buffer. buffer.check(state) "
                "gives the number.",
                RuntimeWarning,
                stacklevel=4,
            )

    def note_added(self, setup: Setup, state: State, steps: int) -> None:
        """Counts the `steps` that each env of `state` may have got, and asks if it is time."""
        self._steps_since_probe += steps
        if self._steps_since_probe * _PROBES_PER_CAPACITY >= state.store.layout.capacity:
            # It runs even if an answer is pending, so that all processes run the same programs.
            with setup.outside_any_mesh():
                self._steps_since_probe, answer = 0, _left_early(state)
            self._answer = answer if self._answer is None else self._answer


@jax.jit
def _left_early(state: State) -> Array:
    return state.store.cursor.left_early
