"""Operations that change no value, but decide what XLA computes when, and in which kernel."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay.backend.bits import to_bits
from jaxreplay.backend.versions import KEEPS_CPU_BARRIERS

Tree = TypeVar("Tree")


def ordered_after(value: Array, reads: Sequence[Array]) -> Array:
    """The integers `value` unchanged, but computed after `reads`.

    XLA copies an array unless each read of it is ordered before the next write. A write whose
    address comes from `value` is so ordered. `optimization_barrier` is gone by the time that XLA
    decides, so this adds a zero that is made of each read, by two shifts that XLA does not merge.
    """
    for read in reads:
        if read.size:
            shared = value.shape if read.shape[: value.ndim] == value.shape else ()
            # Sliced first, since a TPU would go through all of it to flatten it.
            corner = lax.slice(read, (0,) * read.ndim, shared + (1,) * (read.ndim - len(shared)))
            corner = to_bits(corner).reshape(shared).astype(jnp.uint32)
            value = value + (corner >> 16 >> 16).astype(value.dtype)
    return value


def materialize_on_cpu(x: Array) -> Array:
    """The int32 `x`, which must not be -2**31. A CPU computes it once and keeps it.

    XLA repeats cheap arithmetic in every kernel that uses its result, and for every element of a
    gather that it addresses. It does not repeat a remainder, and this one costs a comparison.
    """
    return lax.platform_dependent(
        x, cpu=lambda x: lax.rem(x, np.int32(-(2**31))), default=lambda x: x
    )


def prevent_fusion_on_cpu(x: Array) -> Array:
    """The integers `x`. On a CPU they share a kernel neither with their makers nor their users.

    XLA fuses nothing with a windowed reduction, and this one joins each entry with a zero.
    """

    def windowed(x: Array) -> Array:
        ones, zero = (1,) * x.ndim, np.zeros((), x.dtype)
        padding = ((0, 1), *((0, 0) for _ in ones))
        return lax.reduce_window(x[None], zero, lax.bitwise_or, (2, *ones), (1, *ones), padding)[0]

    return lax.platform_dependent(x, cpu=windowed, default=lambda x: x)


def materialize_on_accelerator(arrays: Tree) -> Tree:
    """The same arrays. A GPU or a TPU computes them once and keeps them.

    Otherwise a GPU repeats a gather in each kernel that uses it, and `ordered_after` misses those.
    """
    barriers = functools.partial(jax.tree.map, lax.optimization_barrier)
    return lax.platform_dependent(arrays, cpu=lambda x: x, default=barriers)


def end_of_cpu_kernel(x: Array) -> Array:
    """The same rows. From jax 0.12, a CPU writes them to memory before anything uses them."""
    if not KEEPS_CPU_BARRIERS or not x.size:
        return x

    def barrier(x: Array) -> Array:
        # With an axis of size 1, XLA may choose another layout, and copy the result bytewise.
        return lax.optimization_barrier(x.reshape(-1, x.shape[-1])).reshape(x.shape)

    return lax.platform_dependent(x, cpu=barrier, default=lambda x: x)


def materialize_on_tpu(x: Array) -> Array:
    """The same array. A TPU computes it once, and a GPU may repeat it to spare a launch."""
    return lax.platform_dependent(x, tpu=lax.optimization_barrier, default=lambda x: x)


def materialize(x: Array) -> Array:
    """The int32 `x`, which must not be -2**31. Every platform computes it once and keeps it."""
    return materialize_on_accelerator(materialize_on_cpu(x))


def materialize_together(table: Array, flags: Sequence[Array]) -> tuple[Array, list[Array]]:
    """An int32 `[M, columns]` and bools `[T, M]`, which a GPU keeps as one array of one kernel."""
    joined = jnp.concatenate([table, *(x.T.astype(jnp.int32) for x in flags)], axis=1)
    joined, columns = materialize_on_accelerator(joined), table.shape[1]
    return joined[:, :columns], jnp.split(joined[:, columns:].T != 0, len(flags))


def materialize_side_by_side(arrays: Sequence[Array]) -> list[Array]:
    """The same `[M, ...]` arrays, whose values fit int32. A GPU keeps all from one kernel."""

    def joined(arrays: list[Array]) -> list[Array]:
        columns = [x.reshape(len(x), -1).astype(jnp.int32) for x in arrays]
        table = lax.optimization_barrier(jnp.concatenate(columns, axis=1))
        parts = lax.split(table, [x.shape[1] for x in columns], axis=1)
        return [a.reshape(b.shape).astype(b.dtype) for a, b in zip(parts, arrays, strict=True)]

    return lax.platform_dependent(list(arrays), cpu=lambda x: x, tpu=lambda x: x, default=joined)


def stack_columns(columns: Sequence[Array]) -> Array:
    """`jnp.stack(columns, -1)` in one kernel, where a CPU would give each column its own."""
    shape = (*columns[0].shape, len(columns))
    number = lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1)
    return lax.select_n(number, *(jnp.broadcast_to(x[..., None], shape) for x in columns))


# Work that a CPU does faster on one thread: small gathers, and long reductions.


_MOST_KEPT_APART = 2048
"""Elements. Fused with its user, a small gather would be split among threads after all."""


@jax.custom_batching.custom_vmap
def gathered_serially(rows: Array, address: Array) -> Array:
    """The integers `rows`, `[K, width]`, but one thread gathers them from the addresses `[K]`.

    This serves where a whole call is not one kernel. The rows go into a constant, at an offset that
    XLA cannot see is 0. Unless it `SPLITS_UPDATES`, it leaves such a kernel whole. Otherwise a
    small gather still gains by having a kernel of its own.
    """
    room = np.zeros((len(rows) + 1, rows.shape[1]), rows.dtype)
    room[-1, 0] = 1  # XLA copies a constant faster than it broadcasts a zero.
    zero = ordered_after(jnp.int32(0), [address])
    placed = lax.dynamic_update_slice_in_dim(room, rows, zero, 0, allow_negative_indices=False)
    return (prevent_fusion_on_cpu(placed) if rows.size <= _MOST_KEPT_APART else placed)[:-1]


@gathered_serially.def_vmap
def _gathered_as_they_are(
    size: int, batched: list[bool], rows: Array, _: Array
) -> tuple[Array, bool]:
    """A batched update would be a scatter."""
    return rows, batched[0]


def reduce_serially(
    x: Array, join: Callable[[Array, Array], Array], axes: tuple[int, ...]
) -> Array:
    """Reduces `axes` with `join`, for which 0 is neutral.

    XLA's CPU backend cuts a long reduction into windows, up to six times slower than one
    vectorised pass, and hands one that gathers from a large array to its thread pool. It leaves
    a reduction of two operands alone, so zeros are reduced beside `x`.
    """
    operands, zeros = (x, jnp.zeros_like(x)), (np.zeros((), x.dtype),) * 2
    return join(*lax.reduce(operands, zeros, lambda a, b: tuple(map(join, a, b)), axes))
