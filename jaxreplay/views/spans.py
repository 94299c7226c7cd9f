"""Which steps the rows of each built-in view cover."""

import math
from collections.abc import Callable

from jaxreplay.records import PyTree, Span
from jaxreplay.storage.steps import Steps
from jaxreplay.views.base import AsAdded, Items, View
from jaxreplay.views.nstep import NStep
from jaxreplay.views.sequences import Episodes, Sequences
from jaxreplay.views.window import Window, field_offsets, find_padding

_BUILT_IN = AsAdded, Items, NStep, Sequences, Episodes, Window


def window_of(view: View | None) -> range | None:
    """The offsets from a sampled step that a built-in view's row may cover: `Batch.window`."""
    if isinstance(view, Sequences):
        return range(-view.burn_in, view.length)
    if isinstance(view, Episodes):
        return range(view.max_length)
    if isinstance(view, NStep):
        return range(view.n)
    return range(1) if isinstance(view, Items) else None


def span_read_by(view: View, row_axes: int) -> Span | None:
    """The `Span` of what `view` reads at an index with so many axes. None for a user's `read`."""
    if type(view).read not in (x.read for x in _BUILT_IN):
        return None
    if isinstance(view, Window):
        return Span(by_field=field_offsets(view))
    if isinstance(view, Sequences | Episodes) and (window := window_of(view)):
        return Span(window, row_axes if view.time_major else 0)
    return Span(stored_rewards=not isinstance(view, NStep) or view.n == 1)


def padding_of(view: View, steps: Steps) -> PyTree:
    """`Batch.is_pad` for what `view` reads at `steps`."""
    return find_padding(view, steps) if isinstance(view, Window) else None


def steps_per_row(view: View, of_fields: Callable[..., int] = min) -> float:
    """About how many whole steps the view reads for a row. It only steers speed.

    For a `Window`, that is `of_fields` of their lengths. Its long fields tend to be the small ones.
    """
    if type(view) is NStep:  # It reads only the small leaves of the steps between.
        return 1
    if type(view) is Window:
        return of_fields(1 if isinstance(x, int) else len(x) for _, x in field_offsets(view))
    return math.inf if (window := window_of(view)) is None else len(window)
