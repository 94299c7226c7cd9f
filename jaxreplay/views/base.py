"""The interface of a view, and the checks around a call of one."""

import abc
from dataclasses import dataclass
from typing import Any

from jax import Array

from jaxreplay.records import PyTree
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.starts import Starts
from jaxreplay.storage.steps import Steps, schema_of
from jaxreplay.validation.arguments import Contract
from jaxreplay.validation.schema import Schema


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

    @property
    def _farthest_offset(self) -> int:
        """How far from a step it is asked to read, if the capacity must allow for that."""
        return 0

    def _check_schema(self, where: str, schema: Schema) -> None:
        """Raises unless it can read such records."""
        if self.needs_episodes:
            schema.require_episodes(f"{where}: {self}")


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
    view._check_schema(where, layout.schema)


def least_capacity(view: View) -> int:
    """The fewest steps per env that `check_view_fits` accepts."""
    return max(view.starts.length, view._farthest_offset + 1)


def check_view_fits(where: str, view: View, capacity: int, skip_oldest: int = 0) -> None:
    """Raises if an env of `capacity` steps could never hold a step at which `view` is sampled."""
    if view.starts.length + skip_oldest > capacity:
        skipped = f" after the {skip_oldest} of skip_oldest" if skip_oldest else ""
        raise ValueError(
            f"{where}: {view} needs {view.starts.length} consecutive steps{skipped}, but each env "
            f"holds {capacity}, its share of the capacity. Raise the capacity, or shorten the view."
        )
    if view._farthest_offset >= capacity:
        raise ValueError(
            f"{where}: {view} reads {view._farthest_offset} steps away, but each env holds only "
            f"{capacity}, its share of the capacity. Raise the capacity, or use smaller offsets."
        )


@dataclass(frozen=True)
class Items(View):
    """Reads each record as it was added, with leaves `[B, ...]`. Every step can be sampled.

    If `Transition`s were added without `next_obs`, it gives the following step's `obs`, or zeros
    after a termination. Any other step that ends its episode, or is its env's newest, has nothing
    to bootstrap from. It is not sampled. `read` gives its other fields, but it is not `valid`.

    Example:
        >>> buffer = rp.Buffer(8, view=rp.Items())
        >>> state = buffer.add(buffer.init({"x": 0}), {"x": np.array([7])})
        >>> buffer.sample(state, jax.random.key(0), 2).data["x"].tolist()
        [7, 7]
    """

    @property
    def starts(self) -> Starts:
        return Starts(next_obs=True)

    def read(self, steps: Steps) -> tuple[PyTree, Array]:
        if not schema_of(steps).lacks_next_obs:
            return steps.record(), steps.held
        return steps.record().replace(next_obs=steps.field("next_obs")), steps.has_next_obs


@dataclass(frozen=True)
class AsAdded(View):
    """Reads every record just as it was added, or a `Trajectory` with the axes of the steps."""

    trajectory: bool = False
    time_major: bool = False

    def read(self, steps: Steps) -> tuple[PyTree, Array]:
        if not self.trajectory:
            return steps.record(), steps.held
        return steps.sequence().replace(time_major=self.time_major), steps.held
