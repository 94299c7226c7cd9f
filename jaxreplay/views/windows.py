"""Which steps the rows of each built-in view cover."""

from jaxreplay.views.base import View
from jaxreplay.views.episodes import Episodes
from jaxreplay.views.items import Items
from jaxreplay.views.nstep import NStep
from jaxreplay.views.sequences import Sequences


def window_of(view: View | None) -> range | None:
    """The offsets from a drawn step that a built-in view's row may cover: `Batch.window`."""
    if isinstance(view, Sequences):
        return range(-view.burn_in, view.length)
    if isinstance(view, Episodes):
        return range(view.max_length)
    if isinstance(view, NStep):
        return range(view.n)
    return range(1) if isinstance(view, Items) else None
