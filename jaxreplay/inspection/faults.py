"""The faults that traced calls have counted, for `check` and `describe`."""

import jax
import numpy as np

from jaxreplay.backend.memory import to_host
from jaxreplay.core.state import State, require_usable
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
        raise ValueError(f"check: {'. '.join(found)}. clear_faults() resets these counts.")
