"""`mix`: shuffles several batches into one."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxreplay.backend.devices import allowing_transfers, replicated
from jaxreplay.records import Batch, MixedIndex, Span, Trajectory, span_of
from jaxreplay.validation.arguments import check_key, check_options, fraction_from_host


def mix(
    key: Array, *batches: Batch, fraction: ArrayLike | None = None, time_major: bool = False
) -> tuple[Batch, Array]:
    """Shuffles batches of `[B_i]` into one of `[sum(B_i)]`, such as online with offline data.

    Each row keeps the `index`, `probability` and `weight` that its own buffer gave it. The
    batches may come from different views, so the result has no `window`. Of batches of `[K, B_i]`,
    as `sample` gives for `(K, B_i)`, each of the `K` is mixed on its own.

    Args:
        key: A PRNG key.
        *batches: With data of one structure, shape and dtype.
        fraction: Instead, make one batch of `[B]` out of two of `[B]`. This share of its rows,
            rounded to a whole number, comes from the first, at random. It may be traced.
        time_major: The data are plain records of `[L, B_i]`. A `Trajectory` needs no flag.

    Returns:
        The batch, and each row's `source`. A call that changes buffer i through this batch or its
        index, such as `update_priorities` or `write`, needs `mask=source == i`. The rows are
        shuffled, so a sharded buffer cannot take them as `local`.

    Example:
        >>> buffer, key = rp.Buffer(8), jax.random.key(0)
        >>> state = buffer.add(buffer.init(0.0), np.ones(1))
        >>> batch, source = rp.mix(key, buffer.sample(state, key, 3), buffer.sample(state, key, 5))
        >>> int((source == 1).sum())
        5
    """
    check_key("mix", key)
    if not batches:
        raise ValueError("mix: no batches were given. Call it as mix(key, a, b).")
    for number, batch in enumerate(batches):
        if not isinstance(batch, Batch) or not batch.valid.ndim:
            raise TypeError(
                f"mix: argument {number + 1} must be a Batch of [B] or [K, B], as sample() gives."
            )
        if batch.valid.shape[:-1] != batches[0].valid.shape[:-1]:
            raise ValueError(
                f"mix: batch {number} has rows of shape {batch.valid.shape}, and batch 0 of "
                f"{batches[0].valid.shape}, but only the last axis may differ. Sample (K, B) from "
                "each buffer, with the same K."
            )
    fraction = None if fraction is None else fraction_from_host("mix", "fraction", fraction)
    with allowing_transfers():
        return _mixed(key, batches, fraction, bool(time_major))  # type: ignore[no-any-return]


@functools.partial(jax.jit, static_argnums=3)
def _mixed(
    key: Array, batches: tuple[Batch, ...], fraction: Array | None, time_major: bool
) -> tuple[Batch, Array]:
    if stacked := batches[0].valid.shape[:-1]:
        each = functools.partial(_mixed, fraction=fraction, time_major=time_major)
        return jax.vmap(each)(jax.random.split(key, stacked[0]), batches)  # type: ignore[no-any-return]
    data = batches[0].data
    axis = int(data.time_major if isinstance(data, Trajectory) else time_major)
    for number, batch in enumerate(batches):
        _check_alike(batches[0], batch, number, axis)
    sizes = [len(batch.valid) for batch in batches]
    join = _shuffler(key, sizes) if fraction is None else _chooser(key, sizes, fraction)
    rows = jax.tree.map(join, *map(_rows_of, batches))
    data = jax.tree.map(lambda *x: join(*x, axis=axis), *(batch.data for batch in batches))
    sources = (jnp.full(size, number, jnp.int32) for number, size in enumerate(sizes))
    return rows.replace(data=data, _span=_shared_span(batches)), join(*sources)


def _rows_of(batch: Batch) -> Batch:
    """Returns a batch without its data, in a structure that all batches share."""
    index = MixedIndex(batch.index.env, batch.index.position)
    return Batch(None, index, batch.probability, batch.weight, batch.valid, is_pad=batch.is_pad)


def _shared_span(batches: tuple[Batch, ...]) -> Span | None:
    """Returns the `Span` that describes the rows of all the batches, if there is one."""
    spans = [span for span in map(span_of, batches) if span is not None]
    stored_rewards = all(span.stored_rewards for span in spans)
    shared = {span._replace(stored_rewards=stored_rewards) for span in spans}
    return shared.pop() if len(shared) == 1 and len(spans) == len(batches) else None


def _shuffler(key: Array, sizes: list[int]) -> Callable[..., Array]:
    order = jax.random.permutation(key, sum(sizes))

    def shuffled(*parts: Array, axis: int = 0) -> Array:
        whole = jnp.concatenate(replicated(parts), axis)
        return jnp.take(whole, order, axis, mode="clip")

    return shuffled


def _chooser(key: Array, sizes: list[int], fraction: Any) -> Callable[..., Array]:
    if len(sizes) != 2 or sizes[0] != sizes[1]:
        raise ValueError(
            f"mix: the batches have {sizes} rows, but fraction= needs two batches of one size. "
            "Sample that many rows from each buffer."
        )
    check_options("mix", (), fraction=fraction)
    rows = jnp.round(fraction.astype(jnp.float32) * sizes[0]).astype(jnp.int32)
    from_first = jax.random.permutation(key, sizes[0]).astype(jnp.int32) < rows

    def chosen(*parts: Array, axis: int = 0) -> Array:
        first, second = replicated(parts)
        others = [k for k in range(first.ndim) if k != axis]
        return jnp.where(jnp.expand_dims(from_first, others), first, second)

    return chosen


def _check_alike(first: Batch, batch: Batch, number: int, axis: int) -> None:
    expected, structure = jax.tree.flatten(first.data)
    came: object = jax.tree.structure(batch.data)
    if came != structure:
        raise ValueError(
            f"mix: batch {number} has data {came}, but batch 0 has "
            f"{structure}. Give the buffers the same example and view."
        )
    if (batch.is_pad is None) != (first.is_pad is None):
        raise ValueError(
            f"mix: of batches 0 and {number}, only one comes from a Window. Give the buffers the "
            "same view."
        )
    for (path, leaf), like in zip(jax.tree.leaves_with_path(batch.data), expected, strict=True):
        shape = (*like.shape[:axis], len(batch.valid), *like.shape[axis + 1 :])
        if (leaf.shape, leaf.dtype) != (shape, like.dtype):
            raise ValueError(
                f"mix: batch {number}'s data{jax.tree_util.keystr(path)} is {leaf.dtype}"
                f"{list(leaf.shape)}, but must be {like.dtype}{list(shape)}. Give the buffers the "
                "same example and view, and pass time_major=True for time-major plain records."
            )
