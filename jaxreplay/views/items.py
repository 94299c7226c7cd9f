"""Single records."""

from dataclasses import dataclass

from jax import Array

from jaxreplay.records import PyTree
from jaxreplay.storage.steps import Steps
from jaxreplay.views.base import View


@dataclass(frozen=True)
class Items(View):
    """Reads each record as it was added, with leaves `[B, ...]`. Every step can be drawn.

    Example:
        >>> buffer = rp.Buffer(8, view=rp.Items())
        >>> state = buffer.add(buffer.init({"x": 0}), {"x": np.array([7])})
        >>> buffer.sample(state, jax.random.key(0), 2).data["x"].tolist()
        [7, 7]
    """

    def read(self, steps: Steps) -> tuple[PyTree, Array]:
        return steps.record(), steps.held
