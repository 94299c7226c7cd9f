"""Pictures of what a buffer holds. They need the `plots` extra, and all are *host* calls.

Each takes Matplotlib axes as `ax`, or makes a figure, and returns the axes. Only rewards, flags
and priorities leave the device, and the few observations that are drawn.
"""

from jaxreplay.plots.closeups import episode, frames, window
from jaxreplay.plots.overview import ages, priorities, ring

__all__ = ["ages", "episode", "frames", "priorities", "ring", "window"]
