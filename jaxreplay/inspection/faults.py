"""`check`: reports what traced calls left out, and steps that left the buffer early."""

import math
import warnings

import jax
import numpy as np

from jaxreplay.backend.memory import to_host
from jaxreplay.core.calls import Calls
from jaxreplay.core.state import State, host_cursor, require_usable
from jaxreplay.inspection.ratios import TileUse, tile_use
from jaxreplay.storage.cursor import FAULTS
from jaxreplay.storage.layout import Layout
from jaxreplay.validation.arguments import require_eager

_MARGIN = 0.8
"""Advice leaves this share of what was seen, since later data will differ."""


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


def warn_of_early_leavers(calls: Calls, state: State) -> None:
    """Warns if steps left early, with the setting that would have been enough."""
    cursor, layout = host_cursor(state), state.store.layout
    if not (short := cursor.left_early > 0).any():
        return
    uses = tile_use("check", calls, state)
    # The frames since an env's oldest step nearly fill its ring if the reserve is what ran out.
    frames = max((use.frames.max() for use in uses.values()), default=layout.frames)
    ring_is_full = (
        frames > layout.frames - 4 * layout.depth and (cursor.size[short] < layout.capacity).any()
    )
    cause = (
        _compression_fell_short(layout, uses)
        if uses and not ring_is_full
        else _reserve_ran_out(layout, max(int(cursor.size[short].min()), 1))
    )
    warnings.warn(
        f"check: {cursor.left_early.sum()} steps left the buffer early, because {cause}",
        stacklevel=3,
    )


def _reserve_ran_out(layout: Layout, size: int) -> str:
    # An env whose ring is short has used every frame, so its size gives the frames per step.
    length = layout.depth * size / max(layout.frames - layout.depth - size, 1)
    setting = max(math.floor(length * _MARGIN), 1) if length >= 0.9 else 0.5
    return (
        "episodes' first observations used up their reserve. "
        f"Pass mean_episode_length={setting} to Buffer."
        + (" Also check that the frames overlap as frame_stack says." if layout.depth > 1 else "")
    )


def _compression_fell_short(layout: Layout, uses: dict[int, TileUse]) -> str:
    settings = dict(zip(layout.schema.under("obs"), layout.compressions, strict=True))
    asked = {i: x.ratio for i, x in settings.items() if x}
    number = min(uses, key=lambda i: uses[i].lowest_ratio() / asked[i])
    reached = uses[number].lowest_ratio()
    ratio = math.floor(min(reached, asked[number]) * _MARGIN * 10) / 10
    return (
        f"record{layout.schema.leaves[number].path} compressed less than "
        f"ChangedTiles({asked[number]:g}) allows for. The frames that are held now reach "
        f"{reached:.3g} in the worst env. Pass "
        f"{f'rp.ChangedTiles({ratio:g})' if ratio > 1 else 'None'} as its compression."
    )
