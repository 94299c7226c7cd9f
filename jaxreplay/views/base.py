"""The interface of a view."""

import abc

from jax import Array

from jaxreplay.records import PyTree
from jaxreplay.storage.starts import Starts
from jaxreplay.storage.steps import Steps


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
        """The steps at which it can be drawn. By default, all."""
        return Starts()

    @property
    def needs_episodes(self) -> bool:
        """Whether it refuses plain records. By default, only if `starts` looks at episodes."""
        return self.starts.within or self.starts.episodes

    @abc.abstractmethod
    def read(self, steps: Steps) -> tuple[PyTree, Array]:
        """Returns the data at `steps`, of any shape `S`, and `[S]` bools for the valid rows."""
