"""Plots of what a buffer stores. They need the `plots` extra, and all are *host* calls.

Each takes Matplotlib axes as `ax`, or makes a figure, and returns the axes. Those with several
panels take `axes` and return a list. Only rewards, flags and priorities leave the device, and the
few steps that are plotted.
"""

from jaxreplay.plots.closeups import episode, frames, timeline, window
from jaxreplay.plots.overview import ages, envs, priorities, returns, ring, top_priorities

__all__ = [
    "ages",
    "envs",
    "episode",
    "frames",
    "priorities",
    "returns",
    "ring",
    "timeline",
    "top_priorities",
    "window",
]
