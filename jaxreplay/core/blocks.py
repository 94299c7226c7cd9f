"""Blocks of steps from the host, which reach the device as one array and are added by one program.

A block is a structured NumPy array with a row for each time step and a column `[N, ...]` for each
leaf. A transfer costs about as much for a small block as for a single leaf. `Collector` and
`Replay` both gather their steps in one.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay.backend.bits import from_words
from jaxreplay.backend.memory import total_bytes
from jaxreplay.core import calls, sampling
from jaxreplay.core.call import Change, call
from jaxreplay.core.setup import Setup
from jaxreplay.core.sharding import WHOLE, Result
from jaxreplay.core.state import State
from jaxreplay.records import Batch, PyTree
from jaxreplay.storage.append import cast_and_mask
from jaxreplay.storage.observations import UnsharedFrames, find_whole_next_obs, stacks_of
from jaxreplay.validation.records import add_arguments_from_host
from jaxreplay.validation.schema import Schema

SEPARATE = ""
"""In place of a column's name: the leaf is large, and is transferred as an array of its own."""


def row_dtype(columns: Sequence[tuple[np.dtype, tuple[int, ...]]]) -> np.dtype:
    """Returns the dtype of a block with these dtypes and shapes, named "0", "1" and so on."""
    # Each column starts on a whole word, and is aligned for any dtype.
    sizes = [-(-dtype.itemsize * math.prod(shape) // 8) * 8 for dtype, shape in columns]
    return np.dtype(
        {
            "names": [str(i) for i in range(len(sizes))],
            "formats": list(columns),
            "offsets": [sum(sizes[:i]) for i in range(len(sizes))],
            "itemsize": sum(sizes),
        }
    )


def as_words(block: np.ndarray, time_axis: bool = True) -> np.ndarray:
    """Views a block as 32-bit words `[T, W]`, or without `time_axis` its first row as `[W]`."""
    words = block.dtype.itemsize // 4
    return np.ndarray((len(block), words) if time_axis else words, np.uint32, block)


class Unpacker:
    """Rebuilds a pytree of `structure` from a block's words, on a device.

    `names` has the name of each leaf's column in `row`, or `SEPARATE`.
    """

    def __init__(self, row: np.dtype, names: tuple[str, ...], structure: Any) -> None:
        self._fields: Any = row.fields
        self._names, self._structure = names, structure

    def __call__(self, words: Array, separate: Sequence[Array] = ()) -> PyTree:
        """`separate` has the leaves that are not in the block, in order."""
        others = iter(separate)

        def leaf(name: str) -> Array:
            if name == SEPARATE:
                return next(others)
            column, offset = self._fields[name]
            return from_words(words, column.base, column.shape, offset)

        return self._structure.unflatten(map(leaf, self._names))


unpacker_for = functools.lru_cache(maxsize=64)(Unpacker)
"""Gives equal arguments the same `Unpacker`, so that they share their compilations."""


class BlockAdd(NamedTuple):
    """The static arguments of `add_block`."""

    unpack: Unpacker
    """Gives the records, and a dict of any of `mask`, `first`, `priority` and `drawable`."""
    continues: bool = False
    """Each valid `obs` is known to be its env's newest `next_obs`, so they are not compared."""
    request: sampling.Request | None = None
    """What to sample after the add."""


def _change(schema: Schema, given: list[Any], static: dict[str, Any]) -> Change:
    steps = len(given[0]) if given[0].ndim == 2 else 1
    return Change(adds=steps, may_warn=False)


@call(
    words=WHOLE,
    separate=WHOLE,
    key=WHOLE,
    scalars=WHOLE,
    returns=Result.GLOBAL,
    changes=_change,
    size=lambda schema, given, _: total_bytes(given) / schema.nbytes,
)
def add_block(
    setup: Setup,
    state: State,
    words: Array,
    separate: Sequence[Array],
    key: Array | None = None,
    scalars: dict[str, Array] | None = None,
    *,
    plan: BlockAdd,
) -> tuple[State, Batch | None]:
    """Adds the steps of a block, and samples a batch if the plan asks for one.

    `key`, and any `beta` and `gamma` in `scalars`, are for that sample. An eager call must not be
    given `drawable`.
    """
    records, options = plan.unpack(words, separate)
    where, schema = "extend" if words.ndim == 2 else "add", state.store.layout.schema
    # These are tracers, so this only flattens them.
    given, time_axis = add_arguments_from_host(where, schema, records, **options)
    if plan.continues:
        store, new = cast_and_mask(state.store, given, time_axis)
        whole = find_whole_next_obs(store, stacks_of(store, new.leaves))
        new = new._replace(known_frames=UnsharedFrames(jnp.zeros_like(whole), whole))
        state = calls.add_checked(setup, state.replace(store=store), new)
    else:
        state = calls.add(setup, state, given, where=where, time_axis=time_axis)
    if plan.request is None:
        return state, None
    view_options = dict(scalars or {})
    beta = view_options.pop("beta", None)
    return state, sampling.sample(setup, state, key, view_options, beta, request=plan.request)[0]
