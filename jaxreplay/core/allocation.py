"""Refuses a state that cannot be addressed or does not fit, and says what would fit."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax

from jaxreplay.backend.memory import bytes_on, format_bytes, memory_of
from jaxreplay.backend.tracing import is_eager
from jaxreplay.core.state import State
from jaxreplay.storage.layout import frames_for_episodes
from jaxreplay.storage.ring import Ring
from jaxreplay.storage.store import Store

_STEPS_PER_FRAME_OF_RESERVE = 32
"""Errors quote the size for episodes of this many steps, times the depth of the frame stack."""


def require_room(one_env: State, num_envs: int, device: Any, in_files: int = 0) -> None:
    """Raises unless a device can address and hold `num_envs` times the shapes `one_env`.

    The bytes `in_files` need no memory.
    """
    layout, size = one_env.store.layout, bytes_on(device.platform, one_env, num_envs) - in_files
    parts = jax.tree.leaves(one_env, is_leaf=lambda x: isinstance(x, Ring))
    addresses = max(_count_addresses(device.platform, part) for part in parts)
    slots = max(layout.frames, layout.capacity, *(x.slots for x in layout.tile_plans.values()))
    if num_envs * addresses >= 2**31 or slots > 2**30:
        rest = (
            "2**30 records. Lower the capacity."
            if one_env.ledger is not None
            else "2**30 steps, frames or tiles in an env. Lower the capacity, or use "
            "buffer.shard()."
        )
        rest += "" if in_files else _smaller_reserve(one_env, num_envs, device)
        raise ValueError(
            f"{_needs(one_env, num_envs, size)}, and pass what int32 indices can address: 2**31 "
            f"rows of an array on a device, and {rest}"
        )
    # A trace allocates nothing, and may be for another machine.
    if is_eager() and (limit := memory_of(device)) is not None and size > limit:
        raise _too_large(one_env, num_envs, device, f"has {format_bytes(limit)}", in_files)


@contextlib.contextmanager
def explaining_failed_allocation(one_env: State, num_envs: int, device: Any) -> Iterator[None]:
    """Turns an out-of-memory error into the one that `require_room` raises."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # JAX raises either.
        if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
            raise
        raise _too_large(one_env, num_envs, device, "could not allocate them") from error


def _too_large(
    one_env: State, num_envs: int, device: Any, problem: str, in_files: int = 0
) -> ValueError:
    needs = _needs(one_env, num_envs, bytes_on(device.platform, one_env, num_envs) - in_files)
    reserve = "" if in_files else _smaller_reserve(one_env, num_envs, device)
    ways = (
        "or keep smaller records"
        if one_env.ledger is not None
        else "declare stacked frames with frame_stack=, pass compression=, keep it in the "
        "host's memory with buffer.on(), or spread the envs with buffer.shard()"
    )
    lower = "Or lower" if reserve else "Lower"
    return ValueError(f"{needs}, but the device {problem}.{reserve} {lower} the capacity, {ways}.")


def _needs(one_env: State, num_envs: int, size: int) -> str:
    count = num_envs * one_env.store.layout.capacity
    unit = "steps" if one_env.ledger is None else "records"
    return f"init: {count:,} {unit} need {size:,} bytes ({format_bytes(size)})"


def _smaller_reserve(one_env: State, num_envs: int, device: Any) -> str:
    """A sentence with the size that `mean_episode_length` would give, if that is smaller."""
    layout = one_env.store.layout
    if not layout.schema.episodic or layout.mean_episode_length is not None:
        return ""
    length = _STEPS_PER_FRAME_OF_RESERVE * layout.depth
    smaller = dataclasses.replace(layout, frames=frames_for_episodes(layout, length))
    if smaller.frames >= layout.frames:
        return ""
    store = jax.eval_shape(lambda: Store.empty(smaller, 1))
    size = bytes_on(device.platform, one_env.replace(store=store), num_envs)
    return (
        f" If episodes average {length} steps or more, pass mean_episode_length={length} to "
        f"Buffer, which then needs {format_bytes(size)}."
    )


def _count_addresses(platform: str, part: Any) -> int:
    """How many rows, or on a TPU pieces of rows, or elements one env's part is indexed by."""
    if isinstance(part, Ring):
        return part.array.shape[0] if platform == "tpu" else part.rows_per_env
    return math.prod(part.shape)
