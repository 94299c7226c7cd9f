"""Names a state's large arrays, so that `assert_in_place` can say which one is copied."""

import math
from collections.abc import Iterator
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name

from jaxreplay.core.state import State

TAG_PREFIX = "jaxreplay."
_LEDGER = "the records' positions or scores"
_FEW_STEPS = 64
"""Up to this many an env, a number per step is bookkeeping, whose copy costs next to nothing."""
_FEW_NUMBERS = 1024
"""So is an array of a sampler's that has up to this many an env, and fewer than one per step."""


def large_arrays(state: State) -> Iterator[tuple[str, Any]]:
    """Yields what each array that grows with the capacity holds, and the array."""
    store, layout = state.store, state.store.layout

    def paths(numbers: Any) -> list[str]:
        return [f"record{layout.schema.leaves[i].path}" for i in numbers]

    parts: list[tuple[str, Any]] = [
        *zip(paths(layout.schema.under("obs")), store.frames, strict=True),
        *zip(paths(layout.large_leaves), store.large_leaves, strict=True),
        (", ".join(paths(i for i, _ in layout.columns)) or "the rows", store.rows),
    ]
    if layout.capacity > _FEW_STEPS:
        parts.append(("the list of starts", state.starts and state.starts.positions))
        least = math.prod(store.cursors.shape[:-1]) * min(layout.capacity, _FEW_NUMBERS + 1)
        for name, part in ("the sampler's state", state.sampler_state), (_LEDGER, state.ledger):
            parts.append((name, [x for x in jax.tree.leaves(part) if x.size >= least]))
    return ((name, x) for name, part in parts for x in jax.tree.leaves(part) if x.size)


def tagged(state: State, call: str) -> State:
    """Returns the same state, with its large arrays named in the jaxpr.

    `init` tags it to show that a function makes a state, and `add` because `vmap` batches it later.
    """
    names = {id(x): f"{TAG_PREFIX}{call}:{name}" for name, x in large_arrays(state)}
    return jax.tree.map(lambda x: checkpoint_name(x, names[id(x)]) if id(x) in names else x, state)
