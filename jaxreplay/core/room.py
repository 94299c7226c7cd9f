"""Refuses a state that cannot be addressed, or does not fit on its device."""

import math
from typing import Any

import jax

from jaxreplay.backend.memory import bytes_on, format_bytes, memory_of
from jaxreplay.backend.tracing import is_eager
from jaxreplay.core.state import State
from jaxreplay.storage.ring import Ring


def require_room(one_env: State, num_envs: int, device: Any, in_files: int = 0) -> None:
    """Raises unless a device can address and hold `num_envs` times the shapes `one_env`.

    The bytes `in_files` need no memory.
    """
    layout, size = one_env.store.layout, bytes_on(device.platform, one_env, num_envs) - in_files
    is_archive = one_env.ledger is not None
    held = f"{num_envs * layout.capacity:,} {'records' if is_archive else 'steps'}"
    needs = f"init: {held} need {size:,} bytes ({format_bytes(size)})"
    parts = jax.tree.leaves(one_env, is_leaf=lambda x: isinstance(x, Ring))
    addresses = max(_count_addresses(device.platform, part) for part in parts)
    slots = max(layout.frames, layout.capacity, *(x.slots for x in layout.tile_plans.values()))
    if num_envs * addresses >= 2**31 or slots > 2**30:
        rest = (
            "2**30 records. Lower the capacity."
            if is_archive
            else "2**30 steps, frames or tiles in an env. Lower the capacity, or use "
            "buffer.shard()."
        )
        raise ValueError(
            f"{needs}, and pass what int32 indices can address: 2**31 rows of an array on a "
            f"device, and {rest}"
        )
    # A trace allocates nothing, and may be for another machine.
    if is_eager() and (limit := memory_of(device)) is not None and size > limit:
        ways = (
            "or keep smaller records"
            if is_archive
            else "declare stacked frames with frame_stack=, pass compression=, keep it in the "
            "host's memory with buffer.on(), or spread the envs with buffer.shard()"
        )
        raise ValueError(
            f"{needs}, but the device has {format_bytes(limit)}. Lower the capacity, {ways}."
        )


def _count_addresses(platform: str, part: Any) -> int:
    """How many rows, or on a TPU pieces of rows, or elements one env's part is indexed by."""
    if isinstance(part, Ring):
        return part.array.shape[0] if platform == "tpu" else part.rows_per_env
    return math.prod(part.shape)
