"""What the plots share: their axes, their checks and how an episode's end looks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxreplay.buffer import Buffer
from jaxreplay.core.base import calls_of
from jaxreplay.core.state import State
from jaxreplay.inspection.survey import Survey, survey
from jaxreplay.validation.optional import require

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BLUE, PALE, ORANGE, GREY = "#4477aa", "#bbd3ea", "#ee7733", "#bbbbbb"
_END_STYLES = (
    ("terminated", "X", "#cc3311"),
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
    return survey(where, calls_of(where, buffer), state)


def axes(ax: Axes | None, height: float = 2.8) -> Axes:
    if ax is not None:
        return ax
    pyplot = require("matplotlib.pyplot", "plots")
    return pyplot.subplots(figsize=(8, height), layout="constrained")[1]


def mark_ends(ax: Axes, x: np.ndarray, y: np.ndarray, end: np.ndarray, **style: Any) -> None:
    look: dict[str, Any] = {"mec": "white", "mew": 0.5, "ms": 8, "clip_on": False} | style
    for number, (label, marker, color) in enumerate(_END_STYLES):
        if (chosen := end == number).any():
            ax.plot(x[chosen], y[chosen], marker, color=color, label=label, **look)


def finish(ax: Axes, title: str, **labels: Any) -> Axes:
    """The title on the left, and the legend beside the axes, where it hides nothing."""
    ax.set(**labels)
    ax.set_title(title, loc="left", fontsize="medium")
    ax.spines[["top", "right"]].set_visible(False)
    if ax.get_legend_handles_labels()[0]:
        ax.legend(loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, fontsize="small")
    return ax
