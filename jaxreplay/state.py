"""The state of a buffer or a queue, and the guards around it."""

import math
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.ad_checkpoint import checkpoint_name

from jaxreplay import checks
from jaxreplay.backend.ordering import ordered_after
from jaxreplay.records import PyTree
from jaxreplay.samplers.priorities import Priorities
from jaxreplay.storage.cursor import FAULTS, Cursor
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.ring import Zeros
from jaxreplay.storage.starts import StartList
from jaxreplay.storage.store import Store

STORAGE_TAG = "jaxreplay."
_FEW_STEPS = 64
"""Up to this many an env, a number per step is bookkeeping, whose copy costs next to nothing."""


class State(struct.PyTreeNode):
    """What `init` returns: an opaque pytree of arrays, each with the envs along its first axis.

    Pass it through `jit`, `scan`, `vmap` and `pmap`. Its fields may change between releases.

    Example:
        >>> state = rp.Buffer(100, num_envs=4).init(jnp.zeros(3))
        >>> isinstance(state, rp.State)
        True
    """

    store: Store
    starts: StartList | None
    priorities: Priorities | None
    upkeep: Any = struct.field(pytree_node=False)
    """The settings that decide how the state is kept up, which every user of it must share."""

    def __repr__(self) -> str:
        leaves = jax.tree.leaves(self)
        if not leaves or not all(hasattr(x, "dtype") and np.ndim(x) for x in leaves):
            return "State(...)"
        layout, cursors = self.store.layout, self.store.cursors
        parts = [f"{self.store.num_envs} envs of {layout.capacity:,} steps"]
        if cursors.ndim > 2:
            parts.append(f"batched {cursors.shape[:-2]}")
        if isinstance(cursors, jax.Array) and checks.is_eager():
            if cursors.is_deleted():
                parts.append("donated")
            elif cursors.is_fully_addressable:
                parts.append(f"{host_cursor(self).size.sum():,} held")
        return f"State({', '.join(parts)}, {in_units(total_bytes(self))})"


def storage_of(state: State) -> Iterator[tuple[str, Any]]:
    """What each array that grows with the capacity holds, and the array."""
    store, layout = state.store, state.store.layout

    def paths(numbers: Any) -> list[str]:
        return [f"record{layout.schema.leaves[i].path}" for i in numbers]

    parts: list[tuple[str, Any]] = [
        *zip(paths(layout.schema.under("obs")), store.frames, strict=True),
        *zip(paths(layout.large_leaves), store.large_leaves, strict=True),
        (", ".join(paths(i for i, _ in layout.columns)) or "the rows", store.rows),
    ]
    if state.starts is not None and layout.capacity > _FEW_STEPS:
        parts.append(("the list of starts", state.starts.positions))
    if state.priorities is not None and layout.capacity > _FEW_STEPS:
        parts.append(("the priorities", state.priorities.tree.large_levels))
    return ((name, x) for name, part in parts for x in jax.tree.leaves(part) if x.size)


def tagged(state: State, call: str) -> State:
    """The same state, with its storage named in the jaxpr, where `assert_in_place` finds it.

    `init` tags it to show that a function makes a state, and `add` because `vmap` batches it later.
    """
    names = {id(x): f"{STORAGE_TAG}{call}:{name}" for name, x in storage_of(state)}
    return jax.tree.map(lambda x: checkpoint_name(x, names[id(x)]) if id(x) in names else x, state)


def waiting_for(state: State, reads: list[jax.Array]) -> State:
    """Every write's address comes from the cursor's slots, so make those wait for `reads`."""
    store = state.store
    zero = ordered_after(jnp.int32(0), reads)
    return state.replace(store=store.replace(cursors=store.cursors + zero))


def total_bytes(tree: PyTree) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def in_units(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def to_host(array: Any) -> np.ndarray:
    """A small array's value, even if other processes hold parts of it. All must then call."""
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        from jax.experimental import multihost_utils

        return np.array(multihost_utils.process_allgather(array, tiled=True))
    # Through a copy: a host view of the array itself would stop its donation.
    return np.array(jnp.copy(array))


def host_cursor(state: State) -> Cursor:
    """The cursor as int64 NumPy columns."""
    if not checks.is_eager():
        raise TypeError(
            "This call runs on the host and needs the state's values. Call it outside jit, "
            "scan, vmap and pmap."
        )
    return Cursor.unpack(to_host(state.store.cursors).astype(np.int64))  # type: ignore[arg-type]


def host_faults(state: State) -> dict[str, int]:
    """The faults that were counted, over all envs and any batch of states."""
    counts = {name: int(to_host(state.store.faults[name]).sum(dtype=np.int64)) for name in FAULTS}
    return {name: number for name, number in counts.items() if number}


def require_live(where: str, state: Any, batched: bool = False) -> None:
    """Raises unless `state` is a single state that can still be used."""
    if not isinstance(state, State):
        raise TypeError(
            f"{where}: state is a {type(state).__name__}, but must be what init() returned."
        )
    cursors = state.store.cursors
    if (
        isinstance(cursors, jax.Array)
        and not isinstance(cursors, jax.core.Tracer)
        and cursors.is_deleted()
    ):
        raise RuntimeError(
            f"{where}: this state was donated to an earlier call, which reused its memory. Use the "
            "state that it returned, as in `state = buffer.add(state, ...)`, or pass donate=False."
        )
    if cursors.ndim != 2 and not batched:
        raise ValueError(
            f"{where}: this is a batch of states, with leading axes {cursors.shape[:-2]}. Call it "
            "under vmap or pmap, or take one with jax.tree.map(lambda x: x[0], state)."
        )


def require_own(where: str, state: Any, num_envs: int, capacity: int, upkeep: Any) -> None:
    """Raises unless `state` is usable, and was made with settings like the caller's."""
    require_live(where, state)
    held = state.store.num_envs, state.store.layout.capacity
    if held != (num_envs, capacity):
        problem = f"has {held[0]} envs of {held[1]} steps, not {num_envs} of {capacity}"
    elif state.upkeep != upkeep:
        problem = f"is kept up as {state.upkeep}, not as {upkeep}"
    else:
        return
    raise ValueError(f"{where}: this state {problem}. Use it with the object whose init() made it.")


def raise_faults(state: State) -> Cursor:
    """Raises if the state, or any of a batch of states, has counted a fault."""
    require_live("check", state, batched=True)
    cursor = host_cursor(state)
    if found := [f"{number} {FAULTS[name]}" for name, number in host_faults(state).items()]:
        raise ValueError(f"check: {'. '.join(found)}.")
    return cursor


def warn_of_early_leavers(cursor: Cursor, layout: Layout) -> None:
    """Warns if the frame reserve ran out, with the setting that would have been enough."""
    if not cursor.left_early.any():
        return
    # An env whose ring is short has used every frame, so its size gives the frames per step.
    size = max(int(cursor.size[cursor.left_early > 0].min()), 1)
    length = layout.depth * size / max(layout.frames - layout.depth - size, 1)
    setting = max(math.floor(length * 0.8), 1) if length >= 0.9 else 0.5
    warnings.warn(
        f"check: {cursor.left_early.sum()} steps left the buffer early, because episodes' first "
        f"observations used up their reserve. Pass mean_episode_length={setting} to Buffer."
        + (" Also check that the frames overlap as frame_stack says." if layout.depth > 1 else ""),
        stacklevel=3,
    )


def zeros_beside(anchor: jax.Array | None) -> Zeros:
    """Makes zeros that vary over the same `shard_map` axes as `anchor`, as a scan's carry must."""
    if anchor is None:
        return jnp.zeros
    return lambda shape, dtype: jnp.zeros_like(anchor, dtype, shape)


def anchor_of(example: PyTree, axis_name: str | None) -> jax.Array | None:
    """A scalar that varies over `axis_name`, and wherever a leaf of the example does."""
    traced: list[Any] = [x for x in jax.tree.leaves(example) if isinstance(x, jax.core.Tracer)]
    traced += [] if axis_name is None else [jax.lax.axis_index(axis_name)]
    return sum(jnp.zeros_like(x, jnp.int32, ()) for x in traced) if traced else None  # type: ignore[return-value]
