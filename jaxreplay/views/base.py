"""The interface of a view, and the checks around a call of one."""

import abc
from dataclasses import dataclass
from typing import Any

from jax import Array

from jaxreplay.records import PyTree
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.starts import Starts
from jaxreplay.storage.steps import Steps
from jaxreplay.validation.arguments import Contract


class View(abc.ABC):
    """What a buffer reads at a step. Subclass it as a frozen dataclass.

    Example:
        >>> import dataclasses
        >>> @dataclasses.dataclass(frozen=True)
        ... class Doubled(rp.custom.View):
        ...     def read(self, steps):
        ...         return 2 * steps.record(), steps.held
        >>> buffer = rp.Buffer(8, view=Doubled())
        >>> state = buffer.add(buffer.init(0), np.array([7]))
        >>> buffer.sample(state, jax.random.key(0), 2).data.tolist()
        [14, 14]
    """

    @property
    def starts(self) -> Starts:
        """The steps at which it can be sampled. By default, all."""
        return Starts()

    @property
    def needs_episodes(self) -> bool:
        """Whether it refuses plain records. By default, only if `starts` looks at episodes."""
        return self.starts.within or self.starts.episodes

    @abc.abstractmethod
    def read(self, steps: Steps) -> tuple[PyTree, Array]:
        """Returns the data at `steps`, of any shape `S`, and `[S]` bools for the valid rows."""


def read_view(
    where: str, view: View, layout: Layout, steps: Steps, options: dict[str, Any] | None
) -> tuple[PyTree, Array]:
    """Calls `view.read`, if it can read such steps, and checks what it returns."""
    check_view(where, view, layout)
    result = view.read(steps, **options or {})
    return Contract(where, view, "read").check_data_and_valid(result, steps.held.shape)


def check_view(where: str, view: View, layout: Layout) -> None:
    """Raises unless `view` can read from a state of this layout."""
    check_view_fits(where, view, layout.capacity)
    if view.needs_episodes:
        layout.schema.require_episodes(f"{where}: {view}")


def check_view_fits(where: str, view: View, capacity: int, skip_oldest: int = 0) -> None:
    """Raises if an env of `capacity` steps could never hold a step at which `view` is sampled."""
    if view.starts.length + skip_oldest > capacity:
        skipped = f" after the {skip_oldest} of skip_oldest" if skip_oldest else ""
        raise ValueError(
            f"{where}: {view} needs {view.starts.length} consecutive steps{skipped}, but each env "
            f"holds {capacity}, its share of the capacity. Raise the capacity, or shorten the view."
        )


@dataclass(frozen=True)
class Items(View):
    """Reads each record as it was added, with leaves `[B, ...]`. Every step can be sampled.

    Example:
        >>> buffer = rp.Buffer(8, view=rp.Items())
        >>> state = buffer.add(buffer.init({"x": 0}), {"x": np.array([7])})
        >>> buffer.sample(state, jax.random.key(0), 2).data["x"].tolist()
        [7, 7]
    """

    def read(self, steps: Steps) -> tuple[PyTree, Array]:
        return steps.record(), steps.held
