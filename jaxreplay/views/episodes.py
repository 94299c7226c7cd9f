"""Whole episodes."""

from dataclasses import KW_ONLY, dataclass

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay.records import PyTree
from jaxreplay.storage.starts import Starts
from jaxreplay.storage.steps import Steps
from jaxreplay.validation.settings import check_int, set_frozen_fields
from jaxreplay.views.base import View
from jaxreplay.views.sequences import Sequences


@dataclass(frozen=True)
class Episodes(View):
    """Reads a `Trajectory` of `[B, max_length]`: an episode, then zeros that are not `valid`.

    The first step of each ended episode that is held whole can be drawn. A longer episode gives
    its first `max_length` steps, and the last of them is `truncated`. With `time_major`, the axes
    are `[max_length, B]`. With `next_obs=False`, that field is None.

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
