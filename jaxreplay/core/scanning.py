"""Reads every step of a state to the host, in chunks of one shape, so that it compiles once."""

from collections.abc import Iterator

import jax
import numpy as np

from jaxreplay.backend.memory import fetch
from jaxreplay.core import calls
from jaxreplay.core.calls import Reader
from jaxreplay.core.setup import Setup
from jaxreplay.core.state import State, host_cursor
from jaxreplay.records import POSITION_MASK, Index, PyTree
from jaxreplay.storage.store import Cursor


def index_of_numbers(cursor: Cursor, number: np.ndarray) -> Index:
    """The stored steps of these numbers, counted env after env, oldest first."""
    ends = np.cumsum(cursor.size)
    env = np.searchsorted(ends, number, side="right")
    position = (cursor.head[env] - (ends[env] - number)) & POSITION_MASK
    return Index(env.astype(np.int32), position.astype(np.int32))


def scan_steps(
    where: str, setup: Setup, state: State, reader: Reader, most: int
) -> Iterator[PyTree]:
    """Yields what `reader` gives for up to `most` steps at a time: env after env, oldest first.

    An empty state gives one chunk of no steps. With several processes, all must call it.
    """
    cursor = host_cursor(state)
    total = int(cursor.size.sum())
    # Rounded up, so that scans of a buffer that is filling share their compilations.
    length = min(most, max(256, 1 << total.bit_length()))
    for start in range(0, max(total, 1), length):
        index = index_of_numbers(cursor, np.minimum(np.arange(start, start + length), total - 1))
        chunk = fetch(calls.inspect(setup, state, index, where=where, reader=reader))
        yield jax.tree.map(lambda x, steps=total - start: x[:steps], chunk)
