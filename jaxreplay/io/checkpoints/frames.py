"""Observations as a stream of frames, which leaves out those that the storage found repeated."""

import numpy as np

from jaxreplay.io.streams import bits
from jaxreplay.storage.stacks import FrameSplit


def pack_frames(
    split: FrameSplit, obs: np.ndarray, next_obs: np.ndarray, whole: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the stream, and how many frames each step's `obs` and `next_obs` add, as `[T, 2]`.

    `whole`, `[T, 2]`, says which of the two share no frames with what comes before.
    """
    counts = np.where(whole, split.depth, [0, 1]).astype(np.uint32)
    ends = _ends(counts)
    stacks = [np.asarray(split.frames(bits(x), (len(x),))) for x in (obs, next_obs)]  # type: ignore[arg-type]
    frames = np.empty((ends[-1, 1], split.frame_size), stacks[0].dtype)
    frames[ends[:, 1] - 1] = stacks[1][:, -1]
    for stack, end, wanted in zip(stacks, ends.T, whole.T, strict=True):
        frames[_stack_before(end[wanted], split.depth)] = stack[wanted]
    return frames, counts


class PackedFrames:
    """Gives back what `pack_frames` was given, a range of steps at a time."""

    def __init__(self, split: FrameSplit, frames: np.ndarray, counts: np.ndarray) -> None:
        self._split, self._frames, self._ends = split, frames, _ends(counts)
        if self._ends[0, 0] != split.depth or self._ends[-1, 1] != len(frames):
            raise ValueError("its frames do not match their counts")

    def read(self, start: int, stop: int) -> list[np.ndarray]:
        """Returns the bits of `obs` and `next_obs`, each `[stop - start, elements]`."""
        split = self._split
        stacks = (self._frames[_stack_before(x, split.depth)] for x in self._ends[start:stop].T)
        return [np.asarray(split.join(x, (split.depth * split.frame_size,))) for x in stacks]


def _ends(counts: np.ndarray) -> np.ndarray:
    return np.cumsum(counts, dtype=np.int64).reshape(-1, 2)


def _stack_before(ends: np.ndarray, depth: int) -> np.ndarray:
    return ends[:, None] + np.arange(-depth, 0)
