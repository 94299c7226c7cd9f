"""What a step's row holds: a header, then the record's small leaves, in 32-bit words.

The header is the position of the episode's first step, the env's count of frames after the step,
and six flags. The flags take the count's low bits, or in a huge ring a word of their own.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay.backend.bits import from_bits, to_bits
from jaxreplay.storage.layout import FLAG_BITS, Layout

_EPISODE, _FRAME = range(2)


class HeaderFlags(NamedTuple):
    """The flags that a step's row keeps in its header."""

    stored: Array
    """True, which tells a step's row from the zero row."""
    terminated: Array
    truncated: Array
    first: Array
    whole_next_obs: Array
    """`next_obs` does not overlap `obs`, so all its frames were written. See `UnsharedFrames`."""
    restarts: Array
    """`obs` is not the last `next_obs`, or `first=` said that the step starts an episode."""


def header_words(layout: Layout, episode: Array, frame: Array, flags: HeaderFlags) -> list[Array]:
    """The header's words, each `[*S, 1]`."""
    bits = sum(flag.astype(jnp.int32) << bit for bit, flag in enumerate(flags))
    words = [frame << FLAG_BITS | bits] if _frame_shift(layout) else [frame, bits]
    return [to_bits(word)[..., None] for word in (episode, *words)]


def leaf_words(x: Array, lead: tuple[int, ...], size: int) -> Array:
    """A small leaf as `[*lead, size]` words."""
    return to_bits(x).astype(jnp.uint32).reshape(*lead, size)


def episode_of(row: Array) -> Array:
    """The position of the first step of each row's episode."""
    return from_bits(row[..., _EPISODE], jnp.int32)


def header_flag(layout: Layout, row: Array, name: str) -> Array:
    """One of the `HeaderFlags`."""
    return row[..., layout.header - 1] & np.uint32(1 << HeaderFlags._fields.index(name)) != 0


def frames_since(layout: Layout, row: Array, frame: Array, field: str) -> Array:
    """How many frames came after each row's `obs` or `next_obs`, if its env has had `frame`."""
    shift = _frame_shift(layout)
    since = (frame - from_bits(row[..., _FRAME] >> shift, jnp.int32)) & (2**31 - 1 >> shift)
    if field == "next_obs" or layout.schema.lacks_next_obs:
        return since
    if layout.depth == 1:
        return since + 1
    return jnp.where(header_flag(layout, row, "whole_next_obs"), since + layout.depth, since + 1)


def _frame_shift(layout: Layout) -> int:
    return FLAG_BITS if layout.header == 2 else 0
