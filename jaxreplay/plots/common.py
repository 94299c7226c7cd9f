"""What the plots share: their axes, their checks and how an episode's end looks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxreplay.backend.memory import to_host
from jaxreplay.buffer import Buffer
from jaxreplay.core.base import setup_of
from jaxreplay.core.state import State
from jaxreplay.inspection.step_table import ENDS, OPEN, StepTable, read_step_table
from jaxreplay.records import POSITION_MASK, Index
from jaxreplay.validation.arguments import check_index, index_from_host
from jaxreplay.validation.settings import check_range, require

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BLUE, PALE, ORANGE, GREY, RED = "#4477aa", "#bbd3ea", "#ee7733", "#bbbbbb", "#cc3311"
_END_STYLES = (
    ("terminated", "X", RED),
    ("truncated", ">", "#009988"),
    ("ended with no flag", "D", "#aa3377"),
)
"""In the order of `ENDS`."""


def step_table_of(where: str, buffer: Buffer, state: State) -> StepTable:
    """Checks for Matplotlib and a `Buffer`, and reads the state's rewards, flags and priorities."""
    require("matplotlib", "plots")
    if not isinstance(buffer, Buffer):
        raise TypeError(
            f"{where}: buffer is a {type(buffer).__name__}, but must be an rp.Buffer. "
            f"Call it as {where}(buffer, state, ...)."
        )
    return read_step_table(where, setup_of(where, buffer), state)


def priorities_of(where: str, buffer: Buffer, steps: StepTable) -> np.ndarray:
    """Returns the priorities of the steps that can be sampled, by env, oldest first."""
    if steps.priority is None:
        raise ValueError(
            f"{where}: {buffer.sampler} keeps no priorities. Use rp.Prioritized with an alpha "
            "above 0, or see what is sampled with plots.ages."
        )
    return steps.priority[steps.drawable].astype(float)


def axes_or_new(ax: Axes | None, height: float = 2.8) -> Axes:
    if ax is not None:
        return ax
    pyplot = require("matplotlib.pyplot", "plots")
    return pyplot.subplots(figsize=(8, height), layout="constrained")[1]


def stacked_axes(where: str, axes: Sequence[Axes] | None, count: int) -> list[Axes]:
    """Returns the caller's `count` axes, or those of a new figure, one above the other."""
    if axes is None:
        pyplot, size = require("matplotlib.pyplot", "plots"), (8, 0.8 + 1.2 * count)
        axes = pyplot.subplots(count, sharex=True, figsize=size, layout="constrained")[1]
    if len(found := list(np.ravel(np.array(axes, object)))) != count:
        raise ValueError(
            f"{where}: axes has {len(found)}, but there are {count} panels to draw. Pass that "
            f"many, as from plt.subplots({count}), or leave it out."
        )
    return found


def mark_ends(ax: Axes, x: np.ndarray, y: np.ndarray, end: np.ndarray, **style: Any) -> None:
    look: dict[str, Any] = {"mec": "white", "mew": 0.5, "ms": 8, "clip_on": False} | style
    for number, (label, marker, color) in enumerate(_END_STYLES):
        if (chosen := end == number).any():
            ax.plot(x[chosen], y[chosen], marker, color=color, label=label, **look)


def mark_above(ax: Axes, x: np.ndarray, label: str, marker: str = "v", color: str = RED) -> None:
    """Marks the top edge at `x`, for values that have no place on the axis."""
    if len(x):
        above: dict[str, Any] = {"transform": ax.get_xaxis_transform(), "clip_on": False}
        ax.plot(x, np.full(len(x), 1.0), marker, color=color, label=label, **above)


def label_axes(ax: Axes, title: str, columns: int = 1, **labels: Any) -> Axes:
    """Puts the title on the left, and the legend beside the axes, where it hides nothing."""
    ax.set(**labels)
    ax.set_title(title, loc="left", fontsize="medium")
    ax.spines[["top", "right"]].set_visible(False)
    if ax.get_legend_handles_labels()[0]:
        look: dict[str, Any] = {"frameon": False, "fontsize": "small", "ncols": columns}
        ax.legend(loc="upper left", bbox_to_anchor=(1.01, 1), borderaxespad=0, **look)
    return ax


class StepInEpisode(NamedTuple):
    """A stored step, and its episode. An env's plain records are taken as one open episode."""

    steps: StepTable
    env: int
    rank: int
    start: int
    length: int
    end: int
    has_first_step: bool

    def at(self, rank: Any) -> Index:
        return self.steps.index(self.env, rank)

    def rewards(self, start: int, stop: int) -> np.ndarray:
        """Returns the env's rewards between two ranks, as `[stop - start, parts]`."""
        assert self.steps.reward is not None
        return self.steps.reward[self.env, start:stop].reshape(stop - start, -1)

    @property
    def title(self) -> str:
        part = "" if self.has_first_step else "the last "
        ending = "" if self.steps.first is None else f", {ENDS[self.end]}"
        return f"env {self.env}: {part}{self.length:,} steps{ending}"


def find_step(
    where: str, buffer: Buffer, state: State, index: Index, *, needs_episodes: bool = True
) -> StepInEpisode:
    """Finds the step at `index` and its episode. Raises unless it names one stored step."""
    steps = step_table_of(where, buffer, state)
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
        return StepInEpisode(steps, env, rank, 0, size, OPEN, True)
    spans = steps.spans
    span = np.flatnonzero((spans.env == env) & (spans.start <= rank))[-1]
    facts = (x[span].item() for x in (spans.start, spans.length, spans.end, spans.has_first_step))
    return StepInEpisode(steps, env, rank, *facts)
