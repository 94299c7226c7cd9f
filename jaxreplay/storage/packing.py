"""Packs narrow elements into 32-bit words: bools always, and pixels that are cut into tiles."""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay.backend.bits import bits_dtype
from jaxreplay.backend.reductions import reduce_axis

_WORD_BITS = 32
_MOST_UNPACKED_BOOLS = 8
"""A ring pads a row to two words, so packing fewer saves nothing."""
_TILE_WIDTHS = (12, 16, 8)
"""In words. On Atari, 12 saves the most; the others serve where they need less padding."""
_LEAST_COLUMNS = 32


@dataclass(frozen=True)
class Packing:
    """How `size` elements, given as `to_bits` gives them, become the `width` numbers of a row.

    The elements are taken as lines of `columns`. A word holds one column of `per_word` lines, and
    these lines make a band. So a run of words is a rectangle of a picture, and neither way needs a
    transpose on an accelerator.

    Attributes:
        element: The elements' own dtype.
        tile: A band is padded to a multiple of this many words.
    """

    size: int
    element: np.dtype
    columns: int
    per_word: int = 1
    tile: int = 1

    @classmethod
    def of(cls, size: int, element: Any) -> "Packing":
        """A bit for each of many bools. Other elements stay as they are."""
        if element == np.bool_ and size > _MOST_UNPACKED_BOOLS:
            return cls(size, element, -(-size // _WORD_BITS), _WORD_BITS)
        return cls(size, element, size)

    @classmethod
    def in_tiles(cls, shape: tuple[int, ...], element: Any) -> "Packing":
        """Tiles of neighbouring elements: 4 lines of 12 pixels, or else consecutive ones."""
        size = math.prod(shape)
        per_word = _WORD_BITS if element == np.bool_ else max(4 // element.itemsize, 1)
        lines = (math.prod(shape[axis:]) for axis in reversed(range(len(shape))))
        columns = next((x for x in lines if x >= _LEAST_COLUMNS), size)
        if size < max(per_word, 2) * max(columns, 1):
            columns = _TILE_WIDTHS[0]
        return cls(size, element, columns, per_word, min(_TILE_WIDTHS, key=lambda x: -columns % x))

    @property
    def dtype(self) -> np.dtype:
        """That of a row."""
        return bits_dtype(self.element) if self.per_word == 1 else np.dtype(np.uint32)

    @property
    def width(self) -> int:
        return self._bands * self._band_width

    @property
    def nbytes(self) -> int:
        return self.width * self.dtype.itemsize

    def pack(self, bits: Array) -> Array:
        """`[..., size]` as `[..., width]`."""
        if self.per_word == self.tile == 1:
            return bits
        if self.element == np.bool_:  # NumPy can view any byte as a bool.
            bits = jnp.minimum(bits, np.uint8(1))
        lead, shape = bits.shape[:-1], (self._bands, self.per_word, self.columns)
        lines = _padded(bits, math.prod(shape)).reshape(*lead, *shape)

        def by_shifts(lines: Array) -> Array:
            shifted = lines.astype(self.dtype) << self._shifts(lines.ndim)
            return reduce_axis(shifted, lax.bitwise_or, axis=-2)

        def by_cast(lines: Array) -> Array:
            # The same words, in less time on jax 0.10.
            return lax.bitcast_convert_type(lines.swapaxes(-1, -2), self.dtype)

        on_cpu = by_shifts if self.per_word in (1, _WORD_BITS) else by_cast
        words = lax.platform_dependent(lines, cpu=on_cpu, default=by_shifts)
        return _padded(words, self._band_width).reshape(*lead, self.width)

    def unpack(self, row: Array) -> Array:
        """Undoes `pack`."""
        if self.per_word == self.tile == 1:
            return row
        lead = row.shape[:-1]
        words = row.reshape(*lead, self._bands, 1, self._band_width)[..., : self.columns]
        lines = (words >> self._shifts(words.ndim)).astype(bits_dtype(self.element))
        lines = lines & np.uint8(1) if self.element == np.bool_ else lines
        return lines.reshape(*lead, math.prod(lines.shape[-3:]))[..., : self.size]

    @property
    def _bands(self) -> int:
        return -(-self.size // max(self.per_word * self.columns, 1))

    @property
    def _band_width(self) -> int:
        return self.columns + -self.columns % self.tile

    def _shifts(self, ndim: int) -> np.ndarray:
        shifts = np.arange(0, _WORD_BITS, _WORD_BITS // self.per_word, dtype=self.dtype)
        return shifts.reshape((1,) * (ndim - 2) + (-1, 1))


def _padded(x: Array, length: int) -> Array:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, length - x.shape[-1])])
