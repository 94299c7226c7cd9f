"""Whole episodes."""

from dataclasses import KW_ONLY, dataclass

from jax import Array

from jaxreplay import checks
from jaxreplay.records import PyTree
from jaxreplay.storage.starts import Starts
from jaxreplay.storage.steps import Steps
from jaxreplay.views.base import View
from jaxreplay.views.sequences import Sequences


@dataclass(frozen=True)
class Episodes(View):
    """Reads a `Trajectory` of `[B, max_length]`: an episode, then zeros that are not `valid`.

    The first step of each ended episode that is held whole can be drawn. A longer episode gives
    its first `max_length` steps. With `time_major`, the axes are `[max_length, B]`.

    Example:
        >>> buffer = rp.Buffer(10_000, view=rp.Episodes(200))
    """

    max_length: int
    _: KW_ONLY
    time_major: bool = False

    def __post_init__(self) -> None:
        checks.settle(self, max_length=checks.whole("Episodes", "max_length", self.max_length))

    @property
    def starts(self) -> Starts:
        return Starts(episodes=True)

    def read(self, steps: Steps) -> tuple[PyTree, Array]:
        return Sequences(self.max_length, episodes="pad", time_major=self.time_major).read(steps)
