"""Views of consecutive steps: fixed-length sequences, and whole episodes."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay.records import PyTree, Trajectory
from jaxreplay.storage.starts import Starts
from jaxreplay.storage.steps import Steps, sequence_window
from jaxreplay.validation.settings import check_choice, check_int, set_frozen_fields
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
        next_obs: If false, a `Trajectory`'s `next_obs` is None, which halves a batch of images.
            It is None too if the steps were added without one.

    Example:
        >>> x, ends = np.arange(4.0)[:, None], np.arange(4)[:, None] == 3  # One episode.
        >>> buffer = rp.Buffer(8, view=rp.Sequences(3, episodes="pad", burn_in=1))
        >>> state = buffer.init(rp.Transition(0.0, 0.0, 0.0, False, False, 0.0))
        >>> state = buffer.extend(state, rp.Transition(x, x, x, ends, False, x + 1))
        >>> data = buffer.read(state, rp.Index(0, 2)).data
        >>> data.obs.tolist(), data.valid.tolist()
        ([1.0, 2.0, 3.0, 0.0], [True, True, True, False])
    """

    length: int
    _: KW_ONLY
    episodes: Literal["cross", "within", "pad"] = "cross"
    stride: int = 1
    burn_in: int = 0
    time_major: bool = False
    next_obs: bool = True

    def __post_init__(self) -> None:
        check_choice("Sequences", "episodes", self.episodes, ("cross", "within", "pad"))
        set_frozen_fields(
            self,
            length=check_int("Sequences", "length", self.length),
            stride=check_int("Sequences", "stride", self.stride),
            burn_in=check_int("Sequences", "burn_in", self.burn_in, minimum=0),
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
        data = window.sequence(self.time_major)
        if not self.next_obs and isinstance(data, Trajectory):
            data = data.replace(next_obs=None)  # XLA drops the gather.
        return data, steps.held


@dataclass(frozen=True)
class Episodes(View):
    """Reads a `Trajectory` of `[B, max_length]`: an episode, then zeros that are not `valid`.

    The first step of each ended episode that is stored whole can be sampled. A longer episode gives
    its first `max_length` steps, and the last of them is `truncated`. With `time_major`, the axes
    are `[max_length, B]`. With `next_obs=False`, or if none was added, that field is None.

    Example:
        >>> x, ends = np.arange(4.0)[:, None], np.arange(4)[:, None] == 3  # One episode.
        >>> buffer = rp.Buffer(8, view=rp.Episodes(5))
        >>> state = buffer.init(rp.Transition(0.0, 0.0, 0.0, False, False, 0.0))
        >>> state = buffer.extend(state, rp.Transition(x, x, x, ends, False, x + 1))
        >>> buffer.sample(state, jax.random.key(0), 1).data.next_obs.tolist()
        [[1.0, 2.0, 3.0, 4.0, 0.0]]
    """

    max_length: int
    _: KW_ONLY
    time_major: bool = False
    next_obs: bool = True

    def __post_init__(self) -> None:
        set_frozen_fields(self, max_length=check_int("Episodes", "max_length", self.max_length))

    @property
    def starts(self) -> Starts:
        return Starts(episodes=True)

    def read(self, steps: Steps) -> tuple[PyTree, Array]:
        length = self.max_length
        padded = Sequences(
            length, episodes="pad", time_major=self.time_major, next_obs=self.next_obs
        )
        data, valid = padded.read(steps)
        time = lax.broadcasted_iota(
            jnp.int32, data.valid.shape, 0 if self.time_major else valid.ndim
        )
        cut = (time == length - 1) & data.valid & ~data.terminated
        return data.replace(truncated=data.truncated | cut), valid
