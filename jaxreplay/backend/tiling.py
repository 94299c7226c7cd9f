"""The array shapes that a TPU reads and writes in place, and how much memory they take there.

A TPU keeps an array in tiles of 128 lanes. Its compiler gathers and scatters rows in place if they
fill whole tiles, or if they are 2 or 4 elements wide. Any other width it copies whole into another
layout: at each call, or under `vmap`, or once a call has some thousands of rows.
"""

import math
from typing import Any, NamedTuple

import numpy as np

_LANES = 128
_MOST_PADDING = 1 / 8


class Tiling(NamedTuple):
    """A row of `width` elements, kept as `pieces` consecutive array rows of `piece` elements."""

    width: int
    pieces: int
    piece: int

    @property
    def padded_width(self) -> int:
        return self.pieces * self.piece

    def shape(self, rows: int) -> tuple[int, int]:
        """The shape of the array that holds `rows` rows."""
        return rows * self.pieces, self.piece


def tiling_for(width: int, dtype: Any) -> Tiling:
    """The widest pieces that add at most an eighth of padding, or else the narrowest ones."""
    if width == 0:
        return Tiling(0, 1, 0)
    narrow = (4,) if np.dtype(dtype).itemsize == 1 else (4, 2)
    choices = [Tiling(width, -(-width // p), p) for p in (_round_up(width, _LANES), *narrow)]
    return next((x for x in choices if x.padded_width <= width * (1 + _MOST_PADDING)), choices[-1])


def padded_rows(rows: int) -> int:
    """`rows` and up to 1/128 more, so that an array that is large ends with a whole tile.

    Otherwise a TPU would copy it to join the arrays of a `vmap`.
    """
    return _round_up(rows, min(_LANES, 2 ** (rows // (2 * _LANES)).bit_length()))


def vector_shape(num_envs: int, per_env: int) -> tuple[int, ...]:
    """The shape for a vector of each env's elements: whole lanes, if an env's part fills them.

    Under `vmap`, a TPU copies a long flat vector to scatter more than some hundreds of elements.
    """
    size = num_envs * per_env
    return (size,) if per_env % _LANES else (size // _LANES, _LANES)


def bytes_on_tpu(shape: tuple[int, ...], dtype: Any) -> int:
    """At least the memory that a TPU gives one of a state's arrays, in whole tiles."""
    itemsize, rows, width = np.dtype(dtype).itemsize, shape[0], math.prod(shape[1:])
    if len(shape) == 1:
        return _round_up(rows * itemsize, 4096)
    if width % _LANES == 0:
        return _round_up(rows, 32) * width * itemsize
    return _round_up(rows, _LANES) * (width if width in (2, 4) else _round_up(width, 8)) * itemsize


def _round_up(number: int, multiple: int) -> int:
    return number + -number % multiple
