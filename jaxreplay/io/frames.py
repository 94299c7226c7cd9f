"""Observations as a stream of frames, in which none comes twice."""

import numpy as np

from jaxreplay.backend.bits import bits_dtype
from jaxreplay.records import PyTree
from jaxreplay.storage.schema import Schema
from jaxreplay.storage.stacks import FrameStack, Split, stack_per_leaf


def stacks_of(schema: Schema, frame_stack: PyTree) -> list[FrameStack | None]:
    """The setting of each leaf of `obs`."""
    return stack_per_leaf(frame_stack, schema.example().obs) if schema.episodic else []


def splits_of(schema: Schema, stacks: list[FrameStack | None]) -> list[Split]:
    leaves = [schema.leaves[i] for i in schema.under("obs")]
    return [Split.of(x.path, x.shape, stack) for x, stack in zip(leaves, stacks, strict=True)]


def bits(x: np.ndarray) -> np.ndarray:
    """A view as unsigned integers, in which a NaN equals itself."""
    return x.view(bits_dtype(x.dtype))


def differs(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`[T]`: whether two arrays of one dtype differ in any bit of each row."""
    return np.asarray((bits(a) != bits(b)).any(axis=tuple(range(1, a.ndim))))


def as_frames(split: Split, obs: np.ndarray) -> np.ndarray:
    """`[T, ...]` as the bits of `[T, depth, frame_size]`."""
    return np.asarray(split.frames(bits(obs), (len(obs),)))  # type: ignore[arg-type]


def jumps(obs: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
    """`[T]`: where the frames of `next_obs` are not those of `obs` moved on by one."""
    return differs(obs[:, 1:], next_obs[:, :-1])


def pack(
    split: Split, obs: np.ndarray, next_obs: np.ndarray, previous: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """The new frames, and how many are for each step's `obs` and `next_obs`, as `[T, 2]`.

    `previous`, `[1, ...]`, is the `next_obs` that the stream ends with so far.
    """
    fresh = np.ones(len(obs), bool)
    fresh[1:] = differs(obs[1:], next_obs[:-1])
    if previous is not None:
        fresh[:1] = differs(obs[:1], previous)
    obs, next_obs, depth = as_frames(split, obs), as_frames(split, next_obs), split.depth
    whole = jumps(obs, next_obs)
    counts = np.stack([fresh * depth, np.where(whole, depth, 1)], axis=1).astype(np.uint32)
    ends = _ends(counts)
    frames = np.empty((ends[-1, 1], split.frame_size), obs.dtype)
    frames[ends[:, 1] - 1] = next_obs[:, -1]
    frames[_stacks(ends[fresh, 0], depth)] = obs[fresh]
    frames[_stacks(ends[whole, 1], depth)] = next_obs[whole]
    return frames, counts


class Unpacker:
    """Gives back what `pack` was given, a range of steps at a time."""

    def __init__(self, split: Split, frames: np.ndarray, counts: np.ndarray) -> None:
        self._split, self._frames, self._ends = split, frames, _ends(counts)
        if self._ends[0, 0] != split.depth or self._ends[-1, 1] != len(frames):
            raise ValueError("its frames do not match their counts")

    def read(self, start: int, stop: int) -> list[np.ndarray]:
        """The bits of `obs` and `next_obs`, each `[stop - start, elements]`."""
        split = self._split
        stacks = (self._frames[_stacks(ends, split.depth)] for ends in self._ends[start:stop].T)
        return [np.asarray(split.join(x, (split.depth * split.frame_size,))) for x in stacks]


def _ends(counts: np.ndarray) -> np.ndarray:
    return np.cumsum(counts, dtype=np.int64).reshape(-1, 2)


def _stacks(ends: np.ndarray, depth: int) -> np.ndarray:
    return ends[:, None] + np.arange(-depth, 0)
