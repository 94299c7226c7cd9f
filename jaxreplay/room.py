"""Whether a state can be addressed, and fits on its device."""

import math
import os
from typing import Any

import jax

from jaxreplay.backend.tiling import bytes_on_tpu
from jaxreplay.records import PyTree
from jaxreplay.state import State, in_units, total_bytes
from jaxreplay.storage.ring import Ring


def require_room(one_env: State, num_envs: int, device: Any = None) -> None:
    """Raises unless a device can address and hold `num_envs` times the shapes `one_env`."""
    device = _default_device() if device is None else device
    layout, size = one_env.store.layout, bytes_on(device.platform, one_env, num_envs)
    needs = f"init: {num_envs * layout.capacity:,} steps need {size:,} bytes ({in_units(size)})"
    parts = jax.tree.leaves(one_env, is_leaf=lambda x: isinstance(x, Ring))
    addresses = max(_addresses(device.platform, part) for part in parts)
    if num_envs * addresses >= 2**31 or max(layout.frames, layout.capacity) > 2**30:
        raise ValueError(
            f"{needs}, and pass what int32 indices can address: 2**31 rows of an array on a "
            "device, and 2**30 steps or frames in an env. Lower the capacity, or use "
            "buffer.shard()."
        )
    if (limit := memory_of(device)) is not None and size > limit:
        raise ValueError(
            f"{needs}, but the device has {in_units(limit)}. Lower the capacity, declare stacked "
            "frames with frame_stack=, or spread the envs with buffer.shard()."
        )


def bytes_on(platform: str, one_env: PyTree, num_envs: int) -> int:
    """The memory that a state of `num_envs` takes, with the padding that a TPU adds."""
    if platform != "tpu":
        return num_envs * total_bytes(one_env)
    leaves = jax.tree.leaves(one_env)
    return sum(bytes_on_tpu((num_envs * x.shape[0], *x.shape[1:]), x.dtype) for x in leaves)


def memory_of(device: Any) -> int | None:
    """The bytes that a device has, if it says. None stands for the default device."""
    device = _default_device() if device is None else device
    if device.platform != "cpu":
        try:
            return (device.memory_stats() or {}).get("bytes_limit")
        except jax.errors.JaxRuntimeError:  # A device that can only be compiled for.
            return None
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return None


def _addresses(platform: str, part: Any) -> int:
    """How many rows, or on a TPU pieces of rows, or elements one env's part is indexed by."""
    if isinstance(part, Ring):
        return part.array.shape[0] if platform == "tpu" else part.rows_per_env
    return math.prod(part.shape)


def _default_device() -> Any:
    device = jax.config.jax_default_device
    if device is None or isinstance(device, str):
        return jax.local_devices(backend=device)[0]
    return device
