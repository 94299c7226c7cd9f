"""The state of a buffer or a queue, and the guards around it."""

import math
import os
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxreplay import checks
from jaxreplay.records import PyTree
from jaxreplay.samplers.priorities import Priorities
from jaxreplay.storage.cursor import FAULTS, Cursor
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.starts import StartList
from jaxreplay.storage.store import Store, Zeros
from jaxreplay.storage.tuning import after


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
        layout, table = self.store.layout, self.store.table
        parts = [f"{self.store.num_envs} envs of {layout.capacity:,} steps"]
        if table.ndim > 2:
            parts.append(f"batched {table.shape[:-2]}")
        if isinstance(table, jax.Array) and checks.is_eager():
            if table.is_deleted():
                parts.append("donated")
            elif table.is_fully_addressable:
                parts.append(f"{host_cursor(self).size.sum():,} held")
        return f"State({', '.join(parts)}, {in_units(total_bytes(self))})"


def waiting_for(state: State, reads: list[jax.Array]) -> State:
    """Every write's address comes from the cursor's slots, so make those wait for `reads`."""
    store = state.store
    zero = after(store.zero, reads, store.zero)
    return state.replace(store=store.replace(table=store.table + zero))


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
    return Cursor.unpack(to_host(state.store.table).astype(np.int64))  # type: ignore[arg-type]


def require_live(where: str, state: Any, batched: bool = False) -> None:
    """Raises unless `state` is a single state that can still be used."""
    if not isinstance(state, State):
        raise TypeError(
            f"{where}: state is a {type(state).__name__}, but must be what init() returned."
        )
    table = state.store.table
    if (
        isinstance(table, jax.Array)
        and not isinstance(table, jax.core.Tracer)
        and table.is_deleted()
    ):
        raise RuntimeError(
            f"{where}: this state was donated to an earlier call, which reused its memory. Use the "
            "state that it returned, as in `state = buffer.add(state, ...)`, or pass donate=False."
        )
    if table.ndim != 2 and not batched:
        raise ValueError(
            f"{where}: this is a batch of states, with leading axes {table.shape[:-2]}. Call it "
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
    counts = {name: int(getattr(cursor, name).sum()) for name in FAULTS}
    if found := [f"{number} {FAULTS[name]}" for name, number in counts.items() if number]:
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


def require_room(layout: Layout, num_envs: int, size: int, device: Any = None) -> None:
    """Raises if a state of `size` bytes cannot be addressed or cannot fit on the device."""
    needs = f"init: {num_envs * layout.capacity:,} steps need {size:,} bytes ({in_units(size)})"
    ring = max((layout.frames_per_env(split) for split in layout.splits), default=0)
    # The sum tree pads each env's steps to a multiple of 16.
    if num_envs * max(ring, layout.capacity + 16) >= 2**31 or max(ring, layout.capacity) > 2**30:
        raise ValueError(
            f"{needs}, and pass what int32 indices can address: 2**31 steps or frames on a "
            "device, and 2**30 in an env. Lower the capacity, or use buffer.shard()."
        )
    if (limit := _memory_of(device)) is not None and size > limit:
        raise ValueError(
            f"{needs}, but the device has {in_units(limit)}. Lower the capacity, declare stacked "
            "frames with frame_stack=, or spread the envs with buffer.shard()."
        )


def _memory_of(device: Any) -> int | None:
    if device is None:
        device = jax.config.jax_default_device
        if device is None or isinstance(device, str):
            device = jax.local_devices(backend=device)[0]
    if device.platform != "cpu":
        return (device.memory_stats() or {}).get("bytes_limit")
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return None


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
