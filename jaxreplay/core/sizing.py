"""About how many steps an eager call reads or writes, from its arguments. It only steers speed."""

import math
from typing import Any

from jaxreplay.samplers.prioritized import Prioritized
from jaxreplay.samplers.uniform import Uniform
from jaxreplay.validation.schema import Schema
from jaxreplay.views.base import View
from jaxreplay.views.nstep import NStep
from jaxreplay.views.windows import window_of


def added(schema: Schema, given: list[Any], static: dict[str, Any]) -> float:
    """For `add`. A first leaf that is a Python scalar counts as one step."""
    return math.prod(getattr(given[0].leaves[0], "shape", ())) / max(schema.leaves[0].size, 1)


def at_index(schema: Schema, given: list[Any], static: dict[str, Any]) -> float:
    """For a call whose first argument is an index, with its `view` or `span`, if any."""
    rows = max(math.prod(given[0].env.shape), math.prod(given[0].position.shape))
    if "span" in static:
        return rows * (static["span"].length or 1)
    return rows * (_per_row(static["view"]) if "view" in static else 1)


def drawn(request: Any) -> float:
    """For `sample`. Without replacement, or with a user's sampler, it may go over every step."""
    if not request.replace or type(request.sampler) not in (Uniform, Prioritized):
        return math.inf
    return math.prod(request.shape) * _per_row(request.view)


def _per_row(view: View) -> float:
    if type(view) is NStep:  # It reads only the small leaves of the steps between.
        return 1
    return math.inf if (window := window_of(view)) is None else len(window)
