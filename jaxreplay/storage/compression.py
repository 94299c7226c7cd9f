"""`ChangedTiles`, and the sizes of the rings that it leads to."""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay.backend.bits import bits_dtype
from jaxreplay.backend.reductions import reduce_axis
from jaxreplay.storage.stacks import PerLeafSetting
from jaxreplay.validation.settings import check_float, set_frozen_fields

# Packs narrow elements into 32-bit words: bools always, and pixels that are cut into tiles.


_WORD_BITS = 32
_MOST_UNPACKED_BOOLS = 8
"""A ring pads a row to two words, so packing fewer saves nothing."""
_TILE_WIDTHS = (12, 16, 8)
"""In words. On Atari, 12 saves the most; the others are used where they need less padding."""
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


# `ChangedTiles`, and the sizes of the rings that it leads to.


MARK_WORDS = 2
_MOST_PUSHED_OUT = 64
"""One frame takes the room of at most this many, which bounds the work of an `add`."""
_MOST_TILES_FOR_SHORT_POINTERS = 4096


@dataclass(frozen=True)
class ChangedTiles:
    """Lossless compression: only the tiles of a frame that differ from the frame before are kept.

    If the frames change more than `ratio` allows, the oldest steps are evicted, and nothing reads
    back wrong. `describe` gives the ratio reached, and `check` the one to pass.

    Args:
        ratio: The frames get about `1 / ratio` of the memory that they would take whole.

    Example:
        >>> obs = np.zeros((4, 84, 84), np.uint8)
        >>> stack, tiles = rp.FrameStack(4), rp.ChangedTiles(8)
        >>> buffer = rp.Buffer(1_000_000, 8, frame_stack=stack, compression=tiles)
        >>> round(buffer.nbytes(rp.Transition(obs, 0, 0.0, False, False, obs)) / 1e9, 1)
        1.0
    """

    ratio: float

    def __post_init__(self) -> None:
        set_frozen_fields(self, ratio=check_float("ChangedTiles", "ratio", self.ratio, 1))


COMPRESSION = PerLeafSetting("compression", ChangedTiles, "rp.ChangedTiles(8)")


@dataclass(frozen=True)
class TileCosts:
    """What a frame of one leaf costs, in tiles and in bytes.

    Attributes:
        tiles: In a frame.
        tile_bytes: In a tile.
        whole_bytes: What the frame would take with no compression.
    """

    tiles: int
    tile_bytes: int
    whole_bytes: int

    @classmethod
    def of(cls, packing: Packing) -> "TileCosts":
        whole = Packing.of(packing.size, packing.element).nbytes
        return cls(packing.width // packing.tile, packing.tile * packing.dtype.itemsize, whole)

    @property
    def least(self) -> int:
        """A frame counts for this many tiles even if fewer changed."""
        return -(-self.tiles // _MOST_PUSHED_OUT)

    @property
    def pointer_dtype(self) -> np.dtype:
        return np.dtype(np.uint16 if self.tiles <= _MOST_TILES_FOR_SHORT_POINTERS else np.uint32)

    def ratio_at(self, tiles: float) -> float:
        """The ratio reached if frames count for this many tiles on average."""
        return self.whole_bytes / (self._fixed_bytes + tiles * self.tile_bytes)

    def tiles_at(self, ratio: float) -> float:
        """Undoes `ratio_at`."""
        return (self.whole_bytes / ratio - self._fixed_bytes) / self.tile_bytes

    @property
    def _fixed_bytes(self) -> int:
        return self.tiles * self.pointer_dtype.itemsize + 4 * MARK_WORDS


@dataclass(frozen=True)
class TilePlan:
    """The size of each env's ring of tiles, for one leaf.

    Each env has a clock, which goes on by the tiles that a frame counts for. A frame is kept until
    the clock has gone on by `room`. Whenever it passes a multiple of `interval`, a frame is written
    whole, so that no pointer reaches further back than that. Such a frame counts only for its
    changes. So which frames are kept depends on the frames alone, and a buffer that is loaded from
    a checkpoint keeps them all.
    """

    costs: TileCosts
    room: int

    @classmethod
    def of(cls, path: str, packing: Packing, ratio: float, slots: int, sure: int) -> "TilePlan":
        """The plan for a ring of `slots` frames, of which `sure` are kept whatever they hold."""
        costs = TileCosts.of(packing)
        if ratio > (best := costs.ratio_at(costs.least)):
            fix = f"Pass a ratio of at most {math.floor(best * 10) / 10}, or" if best >= 1 else ""
            raise ValueError(
                f"init: example{path} cannot reach ChangedTiles({ratio:g}). Its frames of "
                f"{costs.whole_bytes:,} bytes would shrink {best:.3g} times if they never changed. "
                f"{fix or 'Leave out compression, or'} give None for this leaf, as in "
                "compression={'camera': rp.ChangedTiles(8), 'joints': None}."
            )
        room = max(math.ceil(slots * costs.tiles_at(ratio)), sure * costs.tiles)
        return cls(costs, min(room, slots * costs.tiles))

    @property
    def interval(self) -> int:
        """A power of two. It weighs the whole frames against the tiles that wait for one."""
        reach = min(np.iinfo(self.costs.pointer_dtype).max, 2**30) - 2 * self.costs.tiles
        return 2 ** (min(math.isqrt(self.costs.tiles * self.room), reach).bit_length() - 1)

    @property
    def slots(self) -> int:
        """Enough for `room`, the whole frames within it, and those back to the one before."""
        whole_frames = self.room // self.interval + 2
        return self.room + self.interval + whole_frames * self.costs.tiles
