"""How much memory arrays take and devices have, and copies to the host."""

import math
import os
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.backend.versions import no_mesh

# The array shapes that a TPU reads and writes in place, and how much memory they take there.
#
# A TPU keeps an array in tiles of 128 lanes. Its compiler gathers and scatters rows in place if
# they fill whole tiles, or if they are 2 or 4 elements wide. Any other width it copies whole into
# another layout: at each call, or under `vmap`, or once a call has some thousands of rows.


_LANES = 128
_MOST_PADDING = 1 / 8


class Tiling(NamedTuple):
    """A row of `width` elements, kept as `pieces` consecutive array rows of `piece` elements."""

    width: int
    pieces: int
    piece: int

    @property
    def padded_width(self) -> int:
        return self.pieces * self.piece

    def shape(self, rows: int) -> tuple[int, int]:
        """The shape of the array that holds `rows` rows."""
        return rows * self.pieces, self.piece


def tiling_for(width: int, dtype: Any) -> Tiling:
    """The widest pieces that add at most an eighth of padding, or else the narrowest ones."""
    if width == 0:
        return Tiling(0, 1, 0)
    narrow = (4,) if np.dtype(dtype).itemsize == 1 else (4, 2)
    choices = [Tiling(width, -(-width // p), p) for p in (_round_up(width, _LANES), *narrow)]
    return next((x for x in choices if x.padded_width <= width * (1 + _MOST_PADDING)), choices[-1])


def padded_rows(rows: int) -> int:
    """`rows` and up to 1/128 more, so that an array that is large ends with a whole tile.

    Otherwise a TPU would copy it to join the arrays of a `vmap`.
    """
    return _round_up(rows, min(_LANES, 2 ** (rows // (2 * _LANES)).bit_length()))


def vector_shape(num_envs: int, per_env: int) -> tuple[int, ...]:
    """The shape for a vector of each env's elements: whole lanes, if an env's part fills them.

    Under `vmap`, a TPU copies a long flat vector to scatter more than some hundreds of elements.
    """
    size = num_envs * per_env
    return (size,) if per_env % _LANES else (size // _LANES, _LANES)


def bytes_on_tpu(shape: tuple[int, ...], dtype: Any) -> int:
    """At least the memory that a TPU gives one of a state's arrays, in whole tiles."""
    itemsize, rows, width = np.dtype(dtype).itemsize, shape[0], math.prod(shape[1:])
    if len(shape) == 1:
        return _round_up(rows * itemsize, 4096)
    if width % _LANES == 0:
        return _round_up(rows, 32) * width * itemsize
    return _round_up(rows, _LANES) * (width if width in (2, 4) else _round_up(width, 8)) * itemsize


def _round_up(number: int, multiple: int) -> int:
    return number + -number % multiple


# How much memory arrays take and devices have, and copies to the host.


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


_copied = jax.jit(jnp.copy)


def to_host(array: Any) -> np.ndarray:
    """A small array's value, even if other processes hold parts of it. All must then call."""
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        from jax.experimental import multihost_utils

        return np.array(multihost_utils.process_allgather(array, tiled=True))
    # Through a copy: a host view of the array itself would stop its donation.
    with no_mesh():  # The array may lie outside it.
        return np.array(fetch(_copied(array)))
