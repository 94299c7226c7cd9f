"""`ChangedTiles`, and the sizes of the rings that it leads to."""

import math
from dataclasses import dataclass

import numpy as np

from jaxreplay.storage.packing import Packing
from jaxreplay.storage.per_leaf import PerLeafSetting
from jaxreplay.validation.settings import check_float, set_frozen_fields

MARK_WORDS = 2
_MOST_PUSHED_OUT = 64
"""One frame takes the room of at most this many, which bounds the work of an `add`."""
_MOST_TILES_FOR_SHORT_POINTERS = 4096


@dataclass(frozen=True)
class ChangedTiles:
    """Lossless compression: only the tiles of a frame that differ from the frame before are kept.

    If the frames change more than `ratio` allows, the oldest steps leave early, and nothing reads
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
