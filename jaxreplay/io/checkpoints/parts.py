"""A part: a few tens of megabytes of steps, as arrays that need no other part to be read."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxreplay.backend.bits import bits_dtype
from jaxreplay.io import frames
from jaxreplay.io.checkpoints.arrays import Arrays
from jaxreplay.io.internals import Run
from jaxreplay.io.streams import concatenated
from jaxreplay.state import total_bytes
from jaxreplay.storage.schema import Schema
from jaxreplay.storage.stacks import Split

PART_BYTES = 32 * 2**20


class Codec:
    """Turns runs of steps into parts, and back."""

    def __init__(self, schema: Schema, splits: list[Split], masses: bool) -> None:
        self.schema, self.masses = schema, masses
        self.observed = list(
            zip(schema.under("obs"), schema.under("next_obs"), splits, strict=True)
        )
        """The two leaf numbers, and the split, of each leaf of an observation."""
        apart = {*schema.under("obs"), *schema.under("next_obs")}
        self.others = [i for i in range(len(schema.leaves)) if i not in apart]
        self.names = tuple(self._shapes(1))

    def pack(self, runs: Iterable[Run]) -> Iterator[tuple[int, Arrays]]:
        """Each part's number of steps, and its arrays."""
        chunks: list[Arrays] = []
        steps, previous = 0, None
        for run in runs:
            chunks.append(self._packed(run, previous))
            steps, previous = steps + len(run.leaves[0]), run
            if total_bytes(chunks) >= PART_BYTES:
                part, chunks = concatenated(chunks), []
                yield steps, part
                steps, previous = 0, None
        if chunks:
            yield steps, concatenated(chunks)

    def _packed(self, run: Run, previous: Run | None) -> Arrays:
        arrays = {f"leaf_{i}": run.leaves[i] for i in self.others}
        for i, j, split in self.observed:
            last = None if previous is None else previous.leaves[j][-1:]
            packed = frames.pack(split, run.leaves[i], run.leaves[j], last)
            arrays[f"frames_{i}"], arrays[f"counts_{i}"] = packed
        arrays |= {"first": run.first, "mass": run.mass}
        return {name: frames.bits(x) for name, x in arrays.items() if x is not None and x.size}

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

    def __init__(self, codec: Codec, arrays: Arrays) -> None:
        self._codec, self._arrays = codec, arrays
        self._observations = {
            (i, j): frames.Unpacker(split, arrays[f"frames_{i}"], arrays[f"counts_{i}"])
            for i, j, split in codec.observed
            if split.frame_size
        }

    def read(self, start: int, stop: int) -> Run:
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
        return Run(values, column("first", bool), column("mass", np.float32))
