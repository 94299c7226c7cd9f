"""`Starts`: a view's rule for the steps at which it can be drawn."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxreplay.records import POSITION_MASK
from jaxreplay.storage.append import AppendResult
from jaxreplay.validation.settings import check_int, set_frozen_fields


@dataclasses.dataclass(frozen=True)
class Starts:
    """A view's rule for the steps at which it can be drawn. The default is every step.

    Args:
        length: A start needs this many stored steps, counting itself.
        within: They must be of one episode, and `stride` counts from that episode's first step
            and not from position 0.
        stride: Only every `stride`-th step is a start.
        episodes: Instead of all that: the first step of each ended episode that is held whole.

    Example:
        >>> rp.Sequences(2, episodes="within").starts == rp.custom.Starts(2, within=True)
        True
    """

    length: int = 1
    within: bool = False
    stride: int = 1
    episodes: bool = False

    def __post_init__(self) -> None:
        length = check_int("Starts", "length", self.length)
        stride = check_int("Starts", "stride", self.stride)
        # Rules that allow the same steps compare equal.
        set_frozen_fields(
            self, length=length, stride=stride, within=self.within and length * stride > 1
        )


def has_gaps(rule: Starts) -> bool:
    """Whether the starts have gaps, so that arithmetic cannot find the k-th."""
    return rule.within or rule.episodes or rule.stride > 1


def find_new_starts(rule: Starts, added: AppendResult) -> tuple[Array, Array]:
    """The positions that new steps turned into starts, in order, and a mask; both `[K, M]`.

    A step becomes a start once, and stays one until it leaves.
    """
    valid, bounds = added.steps.valid, added.boundaries
    if rule.episodes:
        assert bounds is not None
        shape = (-1, valid.shape[1])
        position = jnp.stack([bounds.previous_episode, bounds.episode], axis=1).reshape(shape)
        mask = jnp.stack([bounds.cut, valid & bounds.ended], axis=1).reshape(shape)
    else:
        position = offset = (added.position - (rule.length - 1)) & POSITION_MASK
        mask = valid
        if rule.within:
            assert bounds is not None
            offset = ((added.position - bounds.episode) & POSITION_MASK) - (rule.length - 1)
            mask &= offset >= 0
        if rule.stride > 1:
            mask &= offset % rule.stride == 0
    return position, mask & added.cursor.with_time_axis().holds(position)
