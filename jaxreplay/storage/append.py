"""Writing a block of new steps."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxreplay.records import POSITION_MASK
from jaxreplay.storage import layout as words
from jaxreplay.storage.arrays import NOWHERE, count, differs, keep, put, take, to_bits, wrap
from jaxreplay.storage.block import Block
from jaxreplay.storage.cursor import Cursor
from jaxreplay.storage.frames import stack_addresses, write_run
from jaxreplay.storage.steps import frame_ends
from jaxreplay.storage.store import Store
from jaxreplay.storage.tuning import after, once


class Incoming(NamedTuple):
    """Checked steps for `M` envs."""

    leaves: list[Array]
    """`[T, M, ...]`, in the schema's order and dtypes."""
    env: Array | None
    """`[M]`, in range, and distinct among columns with a valid step. None means every env."""
    valid: Array | None
    first: Array | None
    priority: Array | None


class Boundaries(NamedTuple):
    """Where the episodes of a block start and end. Each is `[T, M]`."""

    first: Array
    episode: Array
    """The position of the episode's first step."""
    ended: Array
    """The step has a flag."""
    cut: Array
    """The step follows an episode that ended with no flag."""
    previous_episode: Array


class Added(NamedTuple):
    """What an append did, for the parts that follow the storage."""

    env: Array
    """`[M]`."""
    block: Block
    position: Array
    """`[T, M]`."""
    boundaries: Boundaries | None
    cursor: Cursor
    """`[M]`, afterwards."""
    left_early: Array
    """`[M]`: steps just before the oldest that lost their frames but not their slot."""


def append(store: Store, incoming: Incoming) -> tuple[Store, Added]:
    """Equal to adding the block's steps one at a time, whatever its length."""
    layout, leaves, capacity = store.layout, incoming.leaves, store.layout.capacity
    dense = incoming.valid is None
    block = Block(jnp.ones(leaves[0].shape[:2], bool) if dense else incoming.valid, dense)  # type: ignore[arg-type]
    env = store.envs if incoming.env is None else incoming.env
    table = store.table if incoming.env is None else take(store.table, env)
    old = Cursor.unpack(table)
    # If the record came of learning from a sample, no part of it is written before that was read.
    wait = once(after(store.zero, leaves, store.zero))
    old = old._replace(slot=old.slot + wait, frame_slot=old.frame_slot + wait)
    position = (old.head[None] + block.rank) & POSITION_MASK
    new = old._replace(
        head=(old.head + block.total) & POSITION_MASK,
        slot=_advance(old.slot, block.total, capacity, block.length),
        size=jnp.minimum(old.size + block.total, capacity),
    )

    header, boundaries, counted = [], None, {}
    if layout.schema.episodic:
        store, new, end, joins, whole = _append_frames(store, leaves, env, block, new)
        terminated, truncated = (
            leaves[layout.schema.under(name)[0]] for name in ("terminated", "truncated")
        )
        joins = joins if incoming.first is None else joins & ~incoming.first
        boundaries = _boundaries(block, old, joins, terminated | truncated)
        new = new._replace(
            episode=block.closing(boundaries.episode, old.episode),
            running=block.closing((~boundaries.ended).astype(jnp.int32), old.running),
        )
        counted["cuts"] = count(boundaries.cut, axis=0)
        marks = (
            terminated.astype(jnp.int32) * words.TERMINATED
            + truncated.astype(jnp.int32) * words.TRUNCATED
            + boundaries.first.astype(jnp.int32) * words.FIRST
            + whole.astype(jnp.int32) * words.WHOLE
        )
        header = [end, boundaries.episode, marks]

    # Of a block longer than the ring, only the newest steps are written.
    age = block.total[None] - 1 - block.rank
    slot = wrap(new.slot[None] - 1 - age, capacity)
    kept = block.valid & (age < capacity)
    store = _write_rows(
        store, jnp.where(kept, env[None] * layout.rows_per_env + slot, NOWHERE), header, leaves
    )

    lost = _without_frames(store, env, new, block.length)
    # The next add's addresses come from the slot, so that they wait for this read of the rows.
    new = new._replace(size=new.size - lost, slot=after(new.slot, [lost], store.zero))
    table = new.pack_counting(table, left_early=lost, **counted)
    table = write_envs(store.table, incoming.env, block, table)
    return store.replace(table=table), Added(env, block, position, boundaries, new, lost)


def write_envs(table: Array, env: Array | None, block: Block, rows: Array) -> Array:
    """`table`, `[N, ...]`, with new `rows` for the envs that the block has steps of."""
    if env is None:
        return rows
    return put(table, jnp.where(block.total > 0, env, NOWHERE), rows)


def _advance(slot: Array, steps: Array, length: int, most: int) -> Array:
    return wrap(slot + steps - length, length) if most <= length else (slot + steps) % length


def _append_frames(
    store: Store, leaves: list[Array], env: Array, block: Block, cursor: Cursor
) -> tuple[Store, Cursor, Array, Array, Array]:
    """Also returns, as `[T, M]`: the frame count after each step, whether its `obs` is the
    previous `next_obs`, and whether its `next_obs` had to be written whole."""
    layout, lead, depth = store.layout, block.valid.shape, store.layout.depth
    obs, next_obs = (
        [
            split.frames(to_bits(leaves[i]), lead)
            for i, split in zip(layout.schema.under(field), layout.splits, strict=True)
        ]
        for field in ("obs", "next_obs")
    )
    fresh = whole = jnp.zeros(lead, bool)
    for ring, split, before, then in zip(store.frames, layout.splits, obs, next_obs, strict=True):
        stored = take(ring, stack_addresses(layout, split, env, cursor.frame_slot))
        changed = differs(block.opening(before), stored, 1)[None]
        if block.length > 1:
            changed = jnp.where(block.rank == 0, changed, differs(before, block.earlier(then), 2))
        fresh |= changed
        if split.depth > 1:
            whole |= differs(before[:, :, 1:], then[:, :, :-1], 2)

    own = jnp.where(whole, jnp.int32(depth), jnp.int32(1))
    written = block.running_sum(own + fresh.astype(jnp.int32) * depth)
    most = 2 * depth * block.length
    frame_slot = _advance(cursor.frame_slot, written[-1], layout.ring, most)
    later = written[-1:] - written

    rings = []
    for ring, split, before, then in zip(store.frames, layout.splits, obs, next_obs, strict=True):
        runs = [(before, later + own, fresh), (then[:, :, -1:], later, block.valid)]
        if split.depth > 1:
            runs[1:] = [(then[:, :, -1:], later, ~whole), (then, later, whole)]
        for run, behind, wanted in runs:
            wanted = wanted & block.valid
            if most > layout.frames:
                wanted &= behind < layout.frames
            ring = write_run(ring, layout, split, env[None], frame_slot[None] - behind, run, wanted)
        rings.append(ring)
    end = cursor.frame[None] + written
    cursor = cursor._replace(frame=end[-1], frame_slot=frame_slot)
    return store.replace(frames=tuple(rings)), cursor, end, ~fresh, whole


def _boundaries(block: Block, old: Cursor, joins: Array, ended: Array) -> Boundaries:
    running = block.previous(~ended, old.running != 0)
    first = ~(running & joins)
    start = block.running_max(jnp.where(first, block.rank, -1))
    episode = jnp.where(start < 0, old.episode[None], (old.head[None] + start) & POSITION_MASK)
    cut = block.valid & first & running
    return Boundaries(first, episode, ended, cut, block.previous(episode, old.episode))


def as_words(x: Array, lead: tuple[int, ...], size: int) -> Array:
    """A small leaf as `[*lead, size]` words of a row."""
    return to_bits(x).astype(jnp.uint32).reshape(*lead, size)


def _write_rows(store: Store, address: Array, header: list[Array], leaves: list[Array]) -> Store:
    layout, lead, schema = store.layout, address.shape, store.layout.schema
    parts = [as_words(word, lead, 1) for word in header]
    parts += [as_words(leaves[i], lead, schema.leaves[i].size) for i, _ in layout.columns]
    rows = store.rows
    if any(part.size for part in parts):
        rows = put(rows, address, jnp.concatenate(parts, axis=-1))
    blocks = tuple(
        put(array, address, to_bits(leaves[i]).reshape(*lead, -1))
        for i, array in zip(layout.blocks, store.blocks, strict=True)
    )
    return store.replace(rows=rows, blocks=blocks)


def _without_frames(store: Store, env: Array, cursor: Cursor, steps: int) -> Array:
    """How many of each env's oldest steps have had a frame overwritten."""
    layout = store.layout
    if not layout.schema.episodic:
        return jnp.zeros_like(cursor.size)
    rank = jnp.arange(layout.most_evicted_early(steps), dtype=jnp.int32)[:, None]
    held = rank < cursor.size[None]
    slot = keep(held, wrap((cursor.slot - cursor.size)[None] + rank, layout.capacity))
    obs_end, _ = frame_ends(take(store.rows, env[None] * layout.rows_per_env + slot), layout)
    return count(held & (cursor.frame[None] - obs_end + layout.depth > layout.frames), axis=0)
