"""Finds the step that a plot is about, and the episode that it is in."""

from typing import Any, NamedTuple

import numpy as np

from jaxreplay.backend.memory import to_host
from jaxreplay.buffer import Buffer
from jaxreplay.core.state import State
from jaxreplay.inspection.survey import ENDS, OPEN, Survey
from jaxreplay.plots.common import surveyed
from jaxreplay.records import POSITION_MASK, Index
from jaxreplay.validation.arguments import check_index, index_from_host
from jaxreplay.validation.settings import check_range


class Place(NamedTuple):
    """A held step, and its episode. An env's plain records are taken as one open episode."""

    steps: Survey
    env: int
    rank: int
    start: int
    length: int
    end: int
    begun: bool

    def at(self, rank: Any) -> Index:
        return self.steps.index(self.env, rank)

    def rewards(self, start: int, stop: int) -> np.ndarray:
        """`[stop - start, parts]`."""
        assert self.steps.reward is not None
        return self.steps.reward[self.env, start:stop].reshape(stop - start, -1)

    @property
    def title(self) -> str:
        part = "" if self.begun else "the last "
        ending = "" if self.steps.first is None else f", {ENDS[self.end]}"
        return f"env {self.env}: {part}{self.length:,} steps{ending}"


def find_step(
    where: str, buffer: Buffer, state: State, index: Index, *, needs_episodes: bool = True
) -> Place:
    """Raises unless `index` names one step that is held."""
    steps = surveyed(where, buffer, state)
    if needs_episodes:
        state.store.layout.schema.require_episodes(where)
    index = check_index(where, "index", index_from_host(where, "index", index))
    if np.prod(index.shape) != 1:
        raise ValueError(
            f"{where}: index has shape {index.shape}, but must name one step: pass index[0]."
        )
    env, position = (to_host(x).item() for x in (index.env, index.position))
    check_range(where, "index.env", env, 0, buffer.num_envs - 1)
    tail, size = int(steps.cursor.tail[env]), int(steps.cursor.size[env])
    if (rank := (position - tail) & POSITION_MASK) >= size:
        raise ValueError(
            f"{where}: env {env} holds {size} steps from position {tail}, and none at {position}. "
            "Take the index from a new sample(), or from newest()."
        )
    if steps.first is None:
        return Place(steps, env, rank, 0, size, OPEN, True)
    spans = steps.spans
    span = np.flatnonzero((spans.env == env) & (spans.start <= rank))[-1]
    facts = (x[span].item() for x in (spans.start, spans.length, spans.end, spans.begun))
    return Place(steps, env, rank, *facts)
