"""`check`: reports what traced calls left out, and steps that left the buffer early."""

import math
import warnings

import jax
import numpy as np

from jaxreplay.backend.memory import to_host
from jaxreplay.core.state import State, host_cursor, require_usable
from jaxreplay.storage.cursor import FAULTS
from jaxreplay.validation.arguments import require_eager


def count_faults(state: State) -> dict[str, int]:
    """Returns the faults that were counted, over all envs and any batch of states."""
    counts = {name: int(to_host(x).sum(dtype=np.int64)) for name, x in _counts(state).items()}
    return {name: number for name, number in counts.items() if number}


@jax.jit
def _counts(state: State) -> dict[str, jax.Array]:
    return state.store.fault_counts


def raise_faults(state: State) -> None:
    """Raises if the state, or any of a batch of states, has counted a fault."""
    require_usable("check", state, batched=True)
    require_eager("check")
    if found := [f"{number} {FAULTS[name]}" for name, number in count_faults(state).items()]:
        raise ValueError(f"check: {'. '.join(found)}.")


def warn_of_early_leavers(state: State) -> None:
    """Warns if the frame reserve ran out, with the setting that would have been enough."""
    cursor, layout = host_cursor(state), state.store.layout
    if not cursor.left_early.any():
        return
    # An env whose ring is short has used every frame, so its size gives the frames per step.
    size = max(int(cursor.size[cursor.left_early > 0].min()), 1)
    length = layout.depth * size / max(layout.frames - layout.depth - size, 1)
    setting = max(math.floor(length * 0.8), 1) if length >= 0.9 else 0.5
    warnings.warn(
        f"check: {cursor.left_early.sum()} steps left the buffer early, because episodes' first "
        f"observations used up their reserve. Pass mean_episode_length={setting} to Buffer."
        + (" Also check that the frames overlap as frame_stack says." if layout.depth > 1 else ""),
        stacklevel=3,
    )
