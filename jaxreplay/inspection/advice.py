"""The warnings of `check`: steps that do not follow each other, and a buffer that stays short."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxreplay.core.calls import Calls
from jaxreplay.core.state import State, host_cursor
from jaxreplay.inspection.frame_use import FrameUse
from jaxreplay.storage.layout import Layout
from jaxreplay.views import Items, NStep

_LEAST_MISMATCH_LEAD = 8
"""A few resets among a buffer's first steps prove nothing."""
_LEAST_SHORTFALL = 0.05
"""A buffer that lacks less of its capacity than this is not worth a warning."""
_MARGIN = 0.8
"""Advice keeps to this share of what was seen, since later data will differ."""

_MISMATCH = (
    "most steps start a new episode with no flag, because their obs differs from the last "
    "next_obs of their env. No n-step window or sequence goes on past such a step. This happens "
    "when a running normaliser or a random augmentation treats one observation twice, when rows "
    "come in another order than their envs, or when an env changes an array in place. Store raw "
    "observations, and transform the batch. If the steps really are unrelated, add them with "
    "first=True, to a Buffer with mean_episode_length=1."
)


def advice(calls: Calls, state: State) -> Iterator[str]:
    """Yields what is wrong with how a state, or a batch of them, is being filled."""
    cursor, layout = host_cursor(state), state.store.layout
    if cursor.mismatch_lead.sum() >= _LEAST_MISMATCH_LEAD and not _is_declared(calls, layout):
        yield _MISMATCH  # It also explains any shortfall, and other advice would hide it.
    elif (short := (cursor.left_early > 0) & (cursor.size < layout.capacity)).any():
        yield from _shortfalls(FrameUse.of("check", calls, state), cursor.size, short)


def _is_declared(calls: Calls, layout: Layout) -> bool:
    """Whether the settings say that steps are unrelated, and the view does not need them joined."""
    view = calls.operations.view
    one_step = isinstance(view, Items) or (isinstance(view, NStep) and view.n + view.sarsa == 1)
    return one_step and (layout.mean_episode_length or math.inf) <= 1


def _shortfalls(use: FrameUse, size: Any, short: Any) -> Iterator[str]:
    capacity, causes = use.layout.capacity, []
    if (envs := short & use.lacks_frames()).any():
        causes.append((envs, _reserve_ran_out(use.layout, max(int(size[envs].min()), 1))))
    for leaf in use.tiles:
        if (envs := short & ~use.lacks_frames() & use.lacks_tiles(leaf)).any():
            causes.append((envs, _compression_fell_short(use, leaf, envs)))
    for envs, cause in causes:
        lacking, total = int((capacity - size[envs]).sum()), capacity * size.size
        if lacking >= _LEAST_SHORTFALL * total:
            yield (
                f"the buffer is {lacking:,} steps ({lacking / total:.0%}) short of its capacity of "
                f"{total:,}. Its oldest steps leave early, because {cause}"
            )


def _reserve_ran_out(layout: Layout, size: int) -> str:
    # Such an env has used every frame, so its size gives the frames per step.
    length = layout.depth * size / max(layout.frames - layout.depth - size, 1)
    setting = max(math.floor(length * _MARGIN), 1) if length >= 0.9 else 0.5
    return (
        "episodes' first observations have used up their reserve. "
        f"Pass mean_episode_length={setting} to Buffer."
        + (" Also check that the frames overlap as frame_stack says." if layout.depth > 1 else "")
    )


def _compression_fell_short(use: FrameUse, leaf: int, envs: np.ndarray) -> str:
    tiles = use.tiles[leaf] / np.maximum(use.frames, 1)
    reached = use.ratio(leaf, envs & (tiles == tiles[envs].max()))
    ratio = math.floor(reached * _MARGIN * 10) / 10
    return (
        f"record{use.layout.schema.leaves[leaf].path} compresses less than its ratio: "
        f"{reached:.3g} times in the worst env. Pass "
        f"{f'rp.ChangedTiles({ratio:g})' if ratio > 1 else 'None'} as its compression."
    )
