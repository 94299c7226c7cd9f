"""A part: a few tens of megabytes of steps, as arrays that need no other part to be read.

Observations are a stream of frames, in which each is the last `depth` frames so far. The counts,
`[S, 2]`, say how many frames each step adds for its `obs`, and then for its `next_obs`.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxreplay.backend.bits import bits_dtype
from jaxreplay.io.checkpoints.arrays import Arrays
from jaxreplay.storage.stacks import FrameSplit
from jaxreplay.validation.schema import Schema

Headers = dict[str, tuple[tuple[int, ...], np.dtype]]
"""Each array's shape and dtype, by its name."""


@dataclass(frozen=True)
class PartFormat:
    """Which arrays a part has."""

    schema: Schema
    splits: tuple[FrameSplit, ...]
    has_masses: bool = False
    """In format 1, the parts held those of `Prioritized`."""

    @property
    def observed(self) -> dict[int, FrameSplit]:
        """The split of each leaf of `obs`, by its number."""
        return dict(zip(self.schema.under("obs"), self.splits, strict=True))

    @property
    def others(self) -> list[int]:
        """The numbers of the leaves outside `obs` and `next_obs`."""
        apart = {*self.schema.under("obs"), *self.schema.under("next_obs")}
        return [i for i in range(len(self.schema.leaves)) if i not in apart]

    @property
    def names(self) -> list[str]:
        """The arrays that are stored, which are those with elements."""
        return [name for name, (shape, _) in self._headers(1).items() if math.prod(shape)]

    def vet(self, steps: int, size: int, found: Headers) -> None:
        """Raises unless a part's headers say what the manifest implies."""
        implied = self._headers(steps)
        for name, header in found.items():
            shape, dtype = implied[name]
            if name.startswith("frames"):
                shape = (min(shape[0], header[0][0]), *shape[1:])
            if header != (shape, dtype):
                raise ValueError(
                    f"the array {name} is {header[1]} of shape {header[0]}, "
                    f"not {dtype} of shape {shape}"
                )
        if (claimed := sum(math.prod(x) * dtype.itemsize for x, dtype in found.values())) != size:
            raise ValueError(f"a part's arrays claim {claimed} bytes, not {size}")

    def completed(self, steps: int, stored: Arrays) -> Arrays:
        """Adds the arrays that have no elements. Raises if the frames contradict their counts."""
        empty = {k: np.zeros(*x) for k, x in self._headers(steps).items() if k not in stored}
        part = stored | empty
        for i, split in self.observed.items():
            counts = part[f"counts_{i}"]
            possible = ((counts == split.depth) | (counts == (0, 1))).all() and counts[0, 0]
            if not possible or (split.frame_size and counts.sum() != len(part[f"frames_{i}"])):
                raise ValueError("its frames do not match their counts")
        return part

    def _headers(self, steps: int) -> Headers:
        """For frames, the length is the most that there can be."""
        leaves = self.schema.leaves
        found: dict[str, Any] = {
            f"leaf_{i}": ((steps, *leaves[i].shape), leaves[i].dtype) for i in self.others
        }
        for i, split in self.observed.items():
            found[f"frames_{i}"] = (2 * steps * split.depth, split.frame_size), leaves[i].dtype
            found[f"counts_{i}"] = (steps, 2), np.uint32
        if self.schema.episodic:
            found["first"] = (steps,), bool
        if self.has_masses:
            found["mass"] = (steps,), np.float32
        return {name: (shape, bits_dtype(dtype)) for name, (shape, dtype) in found.items()}


def stream_ends(counts: np.ndarray) -> np.ndarray:
    """`[S, 2]`: the length of the stream of frames after each `obs` and each `next_obs`."""
    return np.cumsum(counts, dtype=np.int32).reshape(-1, 2)
