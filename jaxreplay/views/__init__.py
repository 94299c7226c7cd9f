"""What is read at a drawn step."""

from jaxreplay.views.base import View, check_view, check_view_fits, read_view
from jaxreplay.views.episodes import Episodes
from jaxreplay.views.items import Items
from jaxreplay.views.nstep import NStep
from jaxreplay.views.sequences import Sequences

__all__ = [
    "Episodes",
    "Items",
    "NStep",
    "Sequences",
    "View",
    "check_view",
    "check_view_fits",
    "read_view",
    "window_of",
]


def window_of(view: View | None) -> range | None:
    """The offsets from a drawn step that a built-in view's row may cover: `Batch.window`."""
    if isinstance(view, Sequences):
        return range(-view.burn_in, view.length)
    if isinstance(view, Episodes):
        return range(view.max_length)
    return range(view.n) if isinstance(view, NStep) else None
