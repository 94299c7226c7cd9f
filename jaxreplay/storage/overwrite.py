"""Changing leaves of steps that are already stored."""

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay.backend.bits import to_bits
from jaxreplay.backend.scatter import put
from jaxreplay.records import Index
from jaxreplay.storage.ring import SlotWrite
from jaxreplay.storage.rows import leaf_words
from jaxreplay.storage.steps import locate, slots
from jaxreplay.storage.store import Store


def overwrite(store: Store, index: Index, values: dict[int, Array], mask: Array | None) -> Store:
    """Sets the leaves that `values` numbers, at the held steps of `index`."""
    steps = locate(store, index, mask)
    env, slot, held = (x.ravel() for x in (*slots(steps), steps.held))
    if held.size == 0:
        return store
    wanted = held & is_last_for_its_step(jnp.where(held, env, -1), slot)
    return write_slots(store, env, slot, values, wanted)


def write_slots(
    store: Store, env: Array, slot: Array, values: dict[int, Array], wanted: Array
) -> Store:
    """Sets the leaves that `values` numbers, at vectors of slots that differ where `wanted`."""
    layout = store.layout
    rows, columns = store.rows, dict(layout.columns)
    if small := [number for number in values if number in columns]:
        # A TPU writes only whole rows without a loop.
        words = rows.read_once(env, slot, wanted)
        for number in small:
            size, start = layout.schema.leaves[number].size, columns[number]
            new = leaf_words(values[number], wanted.shape, size)
            words = jnp.concatenate([words[:, :start], new, words[:, start + size :]], axis=1)
        rows = rows.write(SlotWrite(env, slot, words, wanted))

    def packed(number: int) -> Array:
        return layout.packings[number].pack(to_bits(values[number]).reshape(wanted.size, -1))

    large = tuple(
        ring.write(SlotWrite(env, slot, packed(i), wanted)) if i in values else ring
        for i, ring in zip(layout.large_leaves, store.large_leaves, strict=True)
    )
    return store.replace(rows=rows, large_leaves=large)


def is_last_for_its_step(env: Array, slot: Array) -> Array:
    """Whether no later row names the same step. A scatter's own order is unspecified."""
    env, slot, row = lax.sort((env, slot, jnp.arange(len(env), dtype=jnp.int32)), num_keys=3)
    last = jnp.append((env[1:] != env[:-1]) | (slot[1:] != slot[:-1]), True).astype(jnp.int32)
    return put(jnp.zeros_like(last), row, last, row >= 0) != 0
