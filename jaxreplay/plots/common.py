"""What the plots share: their axes, their checks and how an episode's end looks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxreplay.buffer import Buffer
from jaxreplay.core.base import setup_of
from jaxreplay.core.state import State
from jaxreplay.inspection.survey import Survey, survey
from jaxreplay.validation.optional import require

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BLUE, PALE, ORANGE, GREY, RED = "#4477aa", "#bbd3ea", "#ee7733", "#bbbbbb", "#cc3311"
_END_STYLES = (
    ("terminated", "X", RED),
    ("truncated", ">", "#009988"),
    ("ended with no flag", "D", "#aa3377"),
)
"""In the order of the survey's `ENDS`."""


def surveyed(where: str, buffer: Buffer, state: State) -> Survey:
    """Surveys the state, after naming a missing extra or a wrong argument."""
    require("matplotlib", "plots")
    if not isinstance(buffer, Buffer):
        raise TypeError(
            f"{where}: buffer is a {type(buffer).__name__}, but must be an rp.Buffer. "
            f"Call it as {where}(buffer, state, ...)."
        )
    return survey(where, setup_of(where, buffer), state)


def priorities_of(where: str, buffer: Buffer, steps: Survey) -> np.ndarray:
    """Those of the drawable steps, by env, oldest first."""
    if steps.priority is None:
        raise ValueError(
            f"{where}: {buffer.sampler} keeps no priorities. Use rp.Prioritized with an alpha "
            "above 0, or see what is drawn with plots.ages."
        )
    return steps.priority[steps.drawable].astype(float)


def panel(ax: Axes | None, height: float = 2.8) -> Axes:
    if ax is not None:
        return ax
    pyplot = require("matplotlib.pyplot", "plots")
    return pyplot.subplots(figsize=(8, height), layout="constrained")[1]


def panels(where: str, axes: Sequence[Axes] | None, count: int) -> list[Axes]:
    """The caller's axes, or a new figure's, one above the other."""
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


def finish(ax: Axes, title: str, columns: int = 1, **labels: Any) -> Axes:
    """The title on the left, and the legend beside the axes, where it hides nothing."""
    ax.set(**labels)
    ax.set_title(title, loc="left", fontsize="medium")
    ax.spines[["top", "right"]].set_visible(False)
    if ax.get_legend_handles_labels()[0]:
        look: dict[str, Any] = {"frameon": False, "fontsize": "small", "ncols": columns}
        ax.legend(loc="upper left", bbox_to_anchor=(1.01, 1), borderaxespad=0, **look)
    return ax
