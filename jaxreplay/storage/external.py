"""Rings whose memory belongs to the host, as a mapped file's does.

A jitted call reads such a ring as it reads any other. But it would copy the array to change it, or
even to return it. So the array goes in apart from the store, and what comes out are the rows to be
written, which the host then puts in place. The rings beside them, which stay in memory, note where
they change, so that the host need not copy them whole to the disk.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay.backend.indexing import RowWrite
from jaxreplay.backend.memory import tiling_for
from jaxreplay.storage.frames import TiledFrames
from jaxreplay.storage.ring import Ring
from jaxreplay.storage.store import Store

_MOST_SMALL_BYTES = 128

Rings = dict[int, Ring]
"""Some of a store's rings, each by its place among the store's arrays."""


class RecordingRing(Ring):
    """Keeps a list of the writes, and leaves its array as it is."""

    writes: tuple[RowWrite, ...] = ()

    def read(self, env: Array, slot: Array, mask: Array | None = None) -> Array:
        assert not self.writes, "The array lacks the rows that this call has written."
        return super().read(env, slot, mask)

    def read_once(self, env: Array, slot: Array, mask: Array | None = None) -> Array:
        assert not self.writes, "The array lacks the rows that this call has written."
        return super().read_once(env, slot, mask)

    def _with_rows(self, rows: Sequence[RowWrite]) -> Ring:
        return self.replace(writes=(*self.writes, *rows))


class ReadOnlyRing(Ring):
    """Refuses writes, since those made inside a user's loop could not be recorded."""

    def _with_rows(self, rows: Sequence[RowWrite]) -> Ring:
        raise TypeError(
            "run: with folder=, function may not change the leaves that are in files. Return the "
            "values, and give them to the replay's add() or write()."
        )


class TrackedRing(Ring):
    """Also notes which pieces of its array are written. They are of equal size, in whole rows."""

    changed: Array

    def _with_rows(self, rows: Sequence[RowWrite]) -> Ring:
        changed, pieces = self.changed, len(self.changed)
        for x in rows:
            piece = jnp.where(x.wanted, x.address // (_count_rows(self) // pieces), pieces)
            changed = changed.at[piece].set(True, mode="drop")
        return super()._with_rows(rows).replace(changed=changed)


def count_pieces(ring: Ring, piece_bytes: int) -> int:
    """For a `TrackedRing` whose pieces are no larger than that, or else are single rows."""
    rows = _count_rows(ring)
    most_rows = max(piece_bytes // row_bytes(ring), 1)
    return rows // math.gcd(rows, 2 ** (most_rows.bit_length() - 1))


def small_rings(store: Store) -> Rings:
    """The rings that are not `large_rings`, nor without a byte."""
    large, parts = large_rings(store), enumerate(_flatten(store)[0])
    return {k: x for k, x in parts if isinstance(x, Ring) and x.width and k not in large}


def with_tracking(store: Store, changed: dict[int, Array]) -> Store:
    parts, structure = _flatten(store)
    for place, flags in changed.items():
        parts[place] = TrackedRing(
            parts[place].array, parts[place].slots, parts[place].width, flags
        )
    return structure.unflatten(parts)


def without_tracking(store: Store) -> tuple[Store, dict[int, Array]]:
    """Undoes `with_tracking`."""
    rings = {k: x for k, x in enumerate(_flatten(store)[0]) if isinstance(x, TrackedRing)}
    plain = with_arrays(store, {place: x.array for place, x in rings.items()})
    return plain, {place: x.changed for place, x in rings.items()}


def large_rings(store: Store) -> Rings:
    """The rings of tiles, and those of leaves, frames or pointers that have long rows."""
    tiles = [x.tiles for x in store.frames if isinstance(x, TiledFrames)]
    return {
        place: x
        for place, x in enumerate(_flatten(store)[0])
        if isinstance(x, Ring)
        and x is not store.rows
        and (x.width * x.array.dtype.itemsize > _MOST_SMALL_BYTES or any(x is y for y in tiles))
    }


def rings_at(store: Store, places: Iterable[int]) -> Rings:
    parts = _flatten(store)[0]
    return {place: parts[place] for place in places}


def with_arrays(store: Store, arrays: dict[int, Any], kind: type[Ring] = Ring) -> Store:
    """Makes each of these rings a `kind` with the given array, or with None."""
    parts, structure = _flatten(store)
    for place, array in arrays.items():
        parts[place] = kind(array, parts[place].slots, parts[place].width)
    return structure.unflatten(parts)


def runs_of_bytes(ring: Ring, writes: Sequence[RowWrite]) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each run of wanted rows as its offset in the ring's array and its bytes, in order."""
    tiling = tiling_for(ring.width, ring.array.dtype)
    wanted = [np.flatnonzero(np.asarray(x.wanted)) for x in writes]
    pairs = list(zip(writes, wanted, strict=True))
    address = np.concatenate([np.asarray(x.address).ravel()[k] for x, k in pairs], dtype=np.int64)
    order = np.argsort(address, kind="stable")
    rows = np.zeros((len(order), tiling.padded_width), ring.array.dtype)
    places = np.split(np.argsort(order), np.cumsum([len(k) for k in wanted])[:-1])
    for (write, chosen), place in zip(pairs, places, strict=True):
        values = np.asarray(write.values).reshape(-1, ring.width)
        rows[place, : ring.width] = values if len(chosen) == len(values) else values[chosen]
    address = address[order]
    starts = np.flatnonzero(np.diff(address, prepend=-2) != 1)
    for start, run in zip(starts, np.split(rows, starts[1:]), strict=False):
        yield int(address[start]) * rows[0].nbytes, run.ravel().view(np.uint8)


def bytes_read_unwritten(store: Store, ring: Ring) -> Iterator[tuple[int, int]]:
    """Yields the offset and the length of what calls read of a ring before any step is there.

    That is the zero row, and the frames before an env's first, which an add compares with.
    """
    row = row_bytes(ring)
    yield ring.slots * row, row
    if ring.slots == store.layout.frames:
        depth = store.layout.depth
        for env in range(store.num_envs):
            yield (env * ring.rows_per_env + ring.slots - depth) * row, depth * row


def row_bytes(ring: Ring) -> int:
    return tiling_for(ring.width, ring.array.dtype).padded_width * ring.array.dtype.itemsize


def _count_rows(ring: Ring) -> int:
    return len(ring.array) // tiling_for(ring.width, ring.array.dtype).pieces


def _flatten(store: Store) -> tuple[list[Any], Any]:
    return jax.tree.flatten(store, is_leaf=lambda x: isinstance(x, Ring))
