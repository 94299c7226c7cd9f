"""Runs of consecutive steps."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

from jax import Array

from jaxreplay import checks
from jaxreplay.records import PyTree
from jaxreplay.storage.starts import Starts
from jaxreplay.storage.steps import Steps, sequence_window
from jaxreplay.views.base import View


@dataclass(frozen=True)
class Sequences(View):
    """Reads a `Trajectory`, or plain records, of `[B, burn_in + length]` steps of one env.

    Args:
        length: Steps from the start, which is `batch.index`.
        episodes: `"cross"`: real steps throughout, with `first` marking episode starts.
            `"within"`: the same, inside one episode. `"pad"`: from any step to its episode's end
            or the newest step, then zeros that are not `valid`.
        stride: Starts are this far apart, from the episode's first step; under `"cross"`, from
            position 0.
        burn_in: Steps before the start. They are zeros, and not `valid`, where they are gone or,
            unless `"cross"`, of another episode.
        time_major: Give `[burn_in + length, B]`.

    Example:
        >>> r2d2 = rp.Sequences(80, episodes="pad", stride=40, burn_in=40)
    """

    length: int
    _: KW_ONLY
    episodes: Literal["cross", "within", "pad"] = "cross"
    stride: int = 1
    burn_in: int = 0
    time_major: bool = False

    def __post_init__(self) -> None:
        checks.one_of("Sequences", "episodes", self.episodes, ("cross", "within", "pad"))
        checks.settle(
            self,
            length=checks.whole("Sequences", "length", self.length),
            stride=checks.whole("Sequences", "stride", self.stride),
            burn_in=checks.whole("Sequences", "burn_in", self.burn_in, minimum=0),
        )

    @property
    def starts(self) -> Starts:
        length = 1 if self.episodes == "pad" else self.length
        return Starts(length, within=self.needs_episodes, stride=self.stride)

    @property
    def needs_episodes(self) -> bool:
        return self.episodes != "cross"

    def read(self, steps: Steps) -> tuple[PyTree, Array]:
        if self.episodes != "pad":
            last = steps.shift(self.length - 1)
            if self.episodes == "within":
                last = last.where(last.episode == steps.episode)
            steps = steps.where(last.held)
        window = sequence_window(steps, self.burn_in + self.length, -self.burn_in)
        if self.episodes != "cross":
            window = window.where(window.episode == steps.episode[..., None])
        return window.sequence(self.time_major), steps.held
