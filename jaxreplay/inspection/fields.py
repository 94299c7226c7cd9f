"""The statistics of one field over all stored steps. It is read in chunks, and no other is."""

import contextlib
import dataclasses
import math
import tempfile
from collections.abc import Iterator
from typing import IO, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay.backend.memory import total_bytes
from jaxreplay.core.scanning import scan_steps
from jaxreplay.core.setup import Setup
from jaxreplay.core.state import State, host_cursor
from jaxreplay.normalizer import Normalizer
from jaxreplay.records import Index, PyTree
from jaxreplay.samplers.base import Pool, Sampler
from jaxreplay.storage.steps import Steps, read_leaf
from jaxreplay.validation.settings import check_range

_CHUNK_STEPS, _CHUNK_BYTES = 2**17, 2**24
_SORTED_AT_ONCE = 2**23
"""Elements. One element of all steps is sorted at once, even if that is more."""
_MOST_IN_MEMORY = 2**27
"""Bytes of a leaf. Beyond that, its values wait in a temporary file."""


def normalizer_of(setup: Setup, state: State, field: Any) -> Normalizer:
    """Does `Buffer.normalizer`."""
    example, chunks = _read_field("normalizer", setup, state, field)
    normalizer = Normalizer.init(example)
    for chunk in chunks:
        normalizer = normalizer.update(jax.tree.unflatten(jax.tree.structure(example), chunk))
    return normalizer


def quantiles_of(setup: Setup, state: State, field: Any, q: Any) -> PyTree:
    """Does `Buffer.quantiles`."""
    example, chunks = _read_field("quantiles", setup, state, field)
    q = np.asarray(q, float)
    check_range("quantiles", "q", q, 0, 1)
    leaves, structure = jax.tree.flatten(example)
    with contextlib.ExitStack() as stack:
        spooled = (tempfile.SpooledTemporaryFile(_MOST_IN_MEMORY) for _ in leaves)  # noqa: SIM115
        files, lengths = [stack.enter_context(x) for x in spooled], []
        for chunk in chunks:
            lengths.append(len(chunk[0]))
            for file, x in zip(files, chunk, strict=True):
                file.write(x.reshape(len(x), -1).T.tobytes())
        pairs = zip(files, leaves, strict=True)
        return jax.tree.unflatten(structure, [_quantiles(*x, lengths, q) for x in pairs])


def _quantiles(file: IO[bytes], leaf: Any, lengths: list[int], q: np.ndarray) -> Array:
    """`file` has a block of `[elements, length]` for each of `lengths`."""
    size, itemsize = math.prod(leaf.shape), leaf.dtype.itemsize
    found, width = np.empty((*q.shape, size)), max(_SORTED_AT_ONCE // sum(lengths), 1)
    for start in range(0, size, width):
        elements, blocks = min(width, size - start), []
        for before, length in zip(np.cumsum(lengths) - lengths, lengths, strict=True):
            file.seek((int(before) * size + start * length) * itemsize)
            block = np.frombuffer(file.read(elements * length * itemsize), leaf.dtype)
            blocks.append(block.reshape(elements, length).astype(float))
        values = np.concatenate(blocks, axis=1)
        found[..., start : start + elements] = _finite_quantiles(values, q)
    dtype = np.float64 if leaf.dtype == np.float64 else np.float32
    return jnp.asarray(found.reshape(q.shape + leaf.shape).astype(dtype))


def _finite_quantiles(values: np.ndarray, q: np.ndarray) -> Any:
    """Along the last axis. Like a `Normalizer`, it leaves out NaNs and infinities."""
    if (finite := np.isfinite(values)).all():  # This is many times quicker.
        return np.quantile(values, q, 1, overwrite_input=True)
    return np.nanquantile(np.where(finite, values, np.nan), q, 1)


def _read_field(
    where: str, setup: Setup, state: State, field: Any
) -> tuple[PyTree, Iterator[list[np.ndarray]]]:
    """Returns the shapes of one step's field, and chunks of its leaves."""
    schema = setup.check_state_on_host(where, state)
    numbers = schema.field(where, tuple(field) if isinstance(field, tuple | list) else (field,))
    if not host_cursor(state).size.any():
        raise ValueError(f"{where}: the buffer is empty. Add steps first.")
    example = jax.tree.map(jax.tree.leaves(schema.example()).__getitem__, numbers)
    steps = min(max(_CHUNK_BYTES // max(total_bytes(example), 1), 1), _CHUNK_STEPS)
    reader = _LeafReader(tuple(jax.tree.leaves(numbers)))
    return example, scan_steps(where, setup, state, reader, steps)


@dataclasses.dataclass(frozen=True)
class _LeafReader:
    numbers: tuple[int, ...]

    def __call__(self, sampler: Sampler, pool: Pool, index: Index, steps: Steps) -> list[Array]:
        return [read_leaf(steps, number) for number in self.numbers]
