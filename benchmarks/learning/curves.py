"""Draws the examples' learning curves."""

from pathlib import Path
from typing import Any

from benchmarks.learning.goals import GOALS

FIGURE = Path(__file__).resolve().parents[2] / "docs/img/learning.png"


def draw(results: dict[str, Any]) -> None:
    """One panel per goal, with anakin's modes in one, and her with its control."""
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.ticker import EngFormatter, MaxNLocator

    panels: dict[str, list[str]] = {}
    for name in results:
        family = name.split("-")[0]
        panels.setdefault(family if family in ("anakin", "her") else name, []).append(name)
    figure = Figure(figsize=(11, 7), layout="constrained")
    *grid, key = figure.subplots(len(panels) // 4 + 1, 4).flat
    for axes in [*grid[len(panels) :], key]:
        axes.set_axis_off()
    for axes, (title, names) in zip(grid, panels.items(), strict=False):
        for colour, name in enumerate(names):
            goal = GOALS[name]
            for run in results[name]:
                label = name.removeprefix("anakin-") if run["seed"] == 0 else None
                steps, scores = zip(*run["curve"], strict=True)
                axes.plot(steps, scores, f"C{colour}", alpha=0.6, linewidth=1.2, label=label)
                axes.plot(steps[-1], run["score"], f"C{colour}o", markersize=4)
                if run["baseline"] is not None:
                    axes.axhline(run["baseline"], color="0.5", linestyle=":", linewidth=1)
        if run["baseline"] is None:
            axes.axhline(goal.target, color="0.3", linestyle="--", linewidth=1)
        if len(names) > 1:
            axes.legend(frameon=False, fontsize=9, loc="lower right")
        axes.set_title(f"{title}\n{goal.task}", fontsize=10)
        axes.set_xlim(left=0)
        axes.xaxis.set(major_formatter=EngFormatter(sep=""), major_locator=MaxNLocator(4))
        axes.spines[["top", "right"]].set_visible(False)
    marks = {
        "validation, one line per seed": {"alpha": 0.6},
        "final evaluation": {"marker": "o", "markersize": 4, "linestyle": ""},
        "target": {"color": "0.3", "linestyle": "--"},
        "random policy or constant guess": {"color": "0.5", "linestyle": ":"},
    }
    handles = [Line2D([], [], label=label, **style) for label, style in marks.items()]
    key.legend(handles=handles, frameon=False, fontsize=9, loc="center")
    figure.supxlabel("Env steps (pixels: steps learned from)", fontsize=10)
    figure.supylabel("Mean return (pixels: accuracy)", fontsize=10)
    FIGURE.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(FIGURE, dpi=100)
