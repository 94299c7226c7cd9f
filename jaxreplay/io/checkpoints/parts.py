"""A part: a few tens of megabytes of steps, as arrays that need no other part to be read."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxreplay.backend.bits import bits_dtype
from jaxreplay.backend.memory import total_bytes
from jaxreplay.io.checkpoints.arrays import Arrays
from jaxreplay.io.checkpoints.frames import PackedFrames, pack_frames
from jaxreplay.io.streams import StepRun, bits, concatenated
from jaxreplay.storage.stacks import FrameSplit
from jaxreplay.validation.schema import Schema

PART_BYTES = 32 * 2**20


class PartCodec:
    """Turns runs of steps into parts, and back."""

    def __init__(self, schema: Schema, splits: Sequence[FrameSplit], masses: bool = False) -> None:
        """`masses` is for format 1, whose parts held those of `Prioritized`."""
        self.schema, self.masses = schema, masses
        self.observed = list(
            zip(schema.under("obs"), schema.under("next_obs"), splits, strict=True)
        )
        """The two leaf numbers, and the split, of each leaf of an observation."""
        apart = {*schema.under("obs"), *schema.under("next_obs")}
        self.others = [i for i in range(len(schema.leaves)) if i not in apart]
        self.names = tuple(self._shapes(1))

    def pack(self, runs: Iterable[StepRun]) -> Iterator[tuple[int, Arrays]]:
        """Each part's number of steps, and its arrays."""
        chunks: list[Arrays] = []
        steps = 0
        for run in runs:
            chunks.append(self._packed(run, opens_part=not chunks))
            steps += len(run.leaves[0])
            if total_bytes(chunks) >= PART_BYTES:
                part, chunks = concatenated(chunks), []
                yield steps, part
                steps = 0
        if chunks:
            yield steps, concatenated(chunks)

    def _packed(self, run: StepRun, opens_part: bool) -> Arrays:
        arrays = {f"leaf_{i}": run.leaves[i] for i in self.others}
        for i, j, split in self.observed:
            whole = run.whole.copy()
            whole[0, 0] |= opens_part
            packed = pack_frames(split, run.leaves[i], run.leaves[j], whole)
            arrays[f"frames_{i}"], arrays[f"counts_{i}"] = packed
        arrays["first"] = run.first
        return {name: bits(x) for name, x in arrays.items() if x is not None and x.size}

    def _shapes(self, steps: int) -> dict[str, tuple[tuple[int, ...], Any]]:
        """Each array's shape and dtype. For frames, the length is the most that there can be."""
        leaves = self.schema.leaves
        shapes = {f"leaf_{i}": ((steps, *leaves[i].shape), leaves[i].dtype) for i in self.others}
        for i, _, split in self.observed:
            shapes[f"frames_{i}"] = (2 * steps * split.depth, split.frame_size), leaves[i].dtype
            shapes[f"counts_{i}"] = (steps, 2), np.dtype(np.uint32)
        if self.schema.episodic:
            shapes["first"] = (steps,), np.dtype(bool)
        if self.masses:
            shapes["mass"] = (steps,), np.dtype(np.float32)
        return {name: x for name, x in shapes.items() if math.prod(x[0])}

    def vet(self, steps: int, size: int, headers: dict[str, Any]) -> None:
        """Raises unless a part's headers say what the manifest implies."""
        shapes = self._shapes(steps)
        if set(headers) != set(shapes):
            raise ValueError(f"a part has the arrays {sorted(headers)}, not {sorted(shapes)}")
        for name, (shape, dtype) in shapes.items():
            found = tuple(headers[name].shape)
            if name.startswith("frames"):
                shape = (min(shape[0], found[0]), *shape[1:])
            if (found, headers[name].dtype) != (shape, bits_dtype(dtype)):
                raise ValueError(
                    f"the array {name} is {headers[name].dtype} of shape {found}, "
                    f"not {bits_dtype(dtype)} of shape {shape}"
                )
        if (claimed := total_bytes(list(headers.values()))) != size:
            raise ValueError(f"a part's arrays claim {claimed} bytes, not {size}")


class Part:
    """The steps of a part that has been read."""

    def __init__(self, codec: PartCodec, arrays: Arrays) -> None:
        self._codec, self._arrays = codec, arrays
        self._observations = {
            (i, j): PackedFrames(split, arrays[f"frames_{i}"], arrays[f"counts_{i}"])
            for i, j, split in codec.observed
            if split.frame_size
        }

    def read(self, start: int, stop: int) -> tuple[StepRun, np.ndarray | None]:
        """Returns the steps, and in format 1 their masses."""

        def column(name: str, dtype: Any) -> Any:
            return self._arrays[name][start:stop].view(dtype) if name in self._arrays else None

        leaves = self._codec.schema.leaves
        found = {i: column(f"leaf_{i}", leaves[i].dtype) for i in self._codec.others}
        for numbers, unpacker in self._observations.items():
            found.update(zip(numbers, unpacker.read(start, stop), strict=True))
        values = [
            (found[i].view(leaf.dtype) if leaf.size else np.zeros(0, leaf.dtype)).reshape(
                stop - start, *leaf.shape
            )
            for i, leaf in enumerate(leaves)
        ]
        return StepRun(values, column("first", bool)), column("mass", np.float32)
