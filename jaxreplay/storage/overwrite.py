"""Changing leaves of steps that are already stored."""

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay.records import Index
from jaxreplay.storage.append import as_words
from jaxreplay.storage.arrays import NOWHERE, put, to_bits
from jaxreplay.storage.steps import locate, slots
from jaxreplay.storage.store import Store


def overwrite(store: Store, index: Index, values: dict[int, Array], mask: Array | None) -> Store:
    """Sets the leaves that `values` numbers, at the held steps of `index`."""
    layout = store.layout
    steps = locate(store, index, mask)
    env, slot = slots(steps)
    address = jnp.where(steps.held, env * layout.rows_per_env + slot, NOWHERE).ravel()
    if address.size == 0:
        return store
    address = _last_of_each(address)
    rows, blocks, columns = store.rows, list(store.blocks), dict(layout.columns)
    for number, value in values.items():
        size = layout.schema.leaves[number].size
        if number not in columns:
            at = layout.blocks.index(number)
            blocks[at] = put(blocks[at], address, to_bits(value).reshape(-1, size))
        elif size:
            rows = put(rows, address, as_words(value, address.shape, size), column=columns[number])
    return store.replace(rows=rows, blocks=tuple(blocks))


def _last_of_each(address: Array) -> Array:
    """Drops all but the last of equal addresses: a scatter's own order is unspecified."""
    row = jnp.arange(address.size, dtype=jnp.int32)
    ordered, row = lax.sort((address, row), num_keys=2)
    following = jnp.append(ordered[1:], jnp.int32(NOWHERE))
    return put(address, row, jnp.where(ordered == following, NOWHERE, ordered))
