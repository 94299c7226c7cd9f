"""How much memory arrays take and devices have, and copies to the host."""

import math
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.backend.tiling import bytes_on_tpu
from jaxreplay.backend.versions import no_mesh


def total_bytes(tree: Any) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def bytes_on(platform: str, one_env: Any, num_envs: int) -> int:
    """The memory that `num_envs` times the arrays `one_env` take, with a TPU's padding."""
    if platform != "tpu":
        return num_envs * total_bytes(one_env)
    leaves = jax.tree.leaves(one_env)
    return sum(bytes_on_tpu((num_envs * x.shape[0], *x.shape[1:]), x.dtype) for x in leaves)


def format_bytes(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.5:  # More would round to 1e+03.
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def memory_of(device: Any) -> int | None:
    """The bytes that a device has, if it says."""
    if device.platform != "cpu":
        try:
            return (device.memory_stats() or {}).get("bytes_limit")
        except jax.errors.JaxRuntimeError:  # A device that can only be compiled for.
            return None
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return None


def default_device() -> Any:
    device = jax.config.jax_default_device
    if device is None or isinstance(device, str):
        return jax.local_devices(backend=device)[0]
    return device


def host_device() -> Any:
    """The CPU, or None if JAX was started without it."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None


def empty_aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """`np.empty` on a multiple of 64 bytes, which a CPU device can take without a copy."""
    memory = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % 64)


def fetch(tree: Any) -> Any:
    """`jax.device_get`, which by itself hangs on a result that could not be allocated."""
    return jax.device_get(jax.block_until_ready(tree))


def to_host(array: Any) -> np.ndarray:
    """A small array's value, even if other processes hold parts of it. All must then call."""
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        from jax.experimental import multihost_utils

        return np.array(multihost_utils.process_allgather(array, tiled=True))
    # Through a copy: a host view of the array itself would stop its donation.
    with no_mesh():  # The array may lie outside it.
        return np.array(fetch(jnp.copy(array)))
