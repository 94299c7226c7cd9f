"""`flatten` and `minibatches`: merge a rollout's leading axes, in order or shuffled."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay.backend.devices import allowing_transfers, replicated
from jaxreplay.records import PyTree, Trajectory, has_shared_state
from jaxreplay.validation.arguments import as_array
from jaxreplay.validation.settings import check_int


def flatten(tree: PyTree, *, batch_axes: int = 2) -> PyTree:
    """Merges the leading axes of every leaf: `[T, N, ...]` becomes `[T * N, ...]`.

    Args:
        tree: Any pytree, such as a `Trajectory` with its advantages.
        batch_axes: How many axes to merge: 3 for `[T, N, agents]`. Leaves are broadcast as in
            `minibatches`.

    Returns:
        The same structure, with rows in row-major order. Those that are not `valid` stay in.

    Example:
        >>> rp.flatten({"obs": jnp.zeros((5, 2, 3))})["obs"].shape
        (10, 3)
    """
    with allowing_transfers():
        return _flatten(
            jax.tree.map(as_array, tree), check_int("flatten", "batch_axes", batch_axes)
        )


@functools.partial(jax.jit, static_argnums=1)
def _flatten(tree: PyTree, batch_axes: int) -> PyTree:
    tree, shape = _align_batch_axes("flatten", tree, batch_axes)

    def merge(x: jax.Array) -> jax.Array:
        item = x.shape[batch_axes:]
        return jnp.broadcast_to(x, shape + item).reshape(math.prod(shape), *item)

    return jax.tree.map(merge, replicated(tree))


def minibatches(
    key: jax.Array,
    tree: PyTree,
    *,
    num_minibatches: int | None = None,
    batch_size: int | None = None,
    batch_axes: int | None = None,
    chunk_length: int | None = None,
) -> PyTree:
    """Shuffles `tree` into one epoch of minibatches `[M, B, ...]`, ready for `jax.lax.scan`.

    No item appears twice, and those that do not fill a minibatch are dropped. Rows that are not
    `valid` stay in, so mask the loss by it.

    Args:
        key: A PRNG key.
        tree: Any pytree, such as `(trajectory, advantage, target)`.
        num_minibatches: `M`. Give either this or `batch_size`.
        batch_size: `B`, in items, or in chunks with `chunk_length`.
        batch_axes: How many leading axes to shuffle over: 2 for `[T, N]`, 3 for `[T, N, agents]`.
            By default 2 if `tree` holds a time-major `Trajectory`, and otherwise 1.
            A leaf with fewer axes is broadcast, as an env's flags are over its agents. So is an
            axis of size 1 after the first, and the `"state"` in a collector's multi-agent
            observation. Pass any other array that agents share as `x[:, :, None]`.
        chunk_length: For recurrent policies: shuffle runs of this many steps, and drop the last
            `T % chunk_length`. Time is one of the `batch_axes`: the first, or the second if
            `tree` holds a `Trajectory` that is not `time_major`.

    Returns:
        The same structure, with leaves `[M, B, ...]`, or `[M, chunk_length, B, ...]`.

    Example:
        >>> key, obs = jax.random.key(0), jnp.zeros((16, 4, 3))
        >>> rp.minibatches(key, obs, num_minibatches=2, batch_axes=2).shape
        (2, 32, 3)
        >>> rp.minibatches(key, obs, batch_size=4, batch_axes=2, chunk_length=8).shape
        (2, 8, 4, 3)
    """
    sizes = {
        "num_minibatches": num_minibatches,
        "batch_size": batch_size,
        "batch_axes": batch_axes,
        "chunk_length": chunk_length,
    }
    checked = (x if x is None else check_int("minibatches", name, x) for name, x in sizes.items())
    with allowing_transfers():
        return _minibatches(key, jax.tree.map(as_array, tree), *checked)


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _minibatches(
    key: jax.Array,
    tree: PyTree,
    num_minibatches: int | None,
    batch_size: int | None,
    batch_axes: int | None,
    chunk_length: int | None,
) -> PyTree:
    nodes = jax.tree.leaves(tree, is_leaf=_is_trajectory)
    time_leads = any(
        _is_trajectory(x) and x.time_major and jnp.ndim(x.terminated) > 1 for x in nodes
    )
    if batch_axes == 1 and time_leads and chunk_length is None:
        raise ValueError(
            "minibatches: batch_axes=1 would shuffle slices of time, since tree holds a time-major "
            "Trajectory. Leave it out to shuffle steps, or pass chunk_length= for sequences."
        )
    tree, shape = _align_batch_axes(
        "minibatches", tree, 1 + time_leads if batch_axes is None else batch_axes
    )
    grid = list(shape)
    if chunk_length is not None:
        time = _time_axis(nodes, shape, chunk_length)
        grid[time] //= chunk_length
    unit = "items" if chunk_length is None else f"chunks of {chunk_length} steps"
    count, size = _epoch_shape(math.prod(grid), num_minibatches, batch_size, f"{unit} in {shape}")

    order = jax.random.permutation(key, math.prod(grid))[: count * size].reshape(count, size)
    index = list(jnp.unravel_index(order, grid))
    if chunk_length is not None:
        index = [jnp.repeat(i[:, None], chunk_length, axis=1) for i in index]
        index[time] = index[time] * chunk_length + jnp.arange(chunk_length)[None, :, None]
        tree = jax.tree.map(_marked_time_major, tree, is_leaf=_is_trajectory)

    # Indexing each axis separately never builds the broadcast copy of a shared leaf.
    def gather(x: jax.Array) -> jax.Array:
        return x[tuple(i if n > 1 else 0 * i for i, n in zip(index, x.shape, strict=False))]

    return jax.tree.map(gather, replicated(tree))


def _is_trajectory(node: Any) -> bool:
    return isinstance(node, Trajectory)


def _marked_time_major(node: Any) -> Any:
    return node.replace(time_major=True) if _is_trajectory(node) else node


def _time_axis(nodes: list[Any], shape: tuple[int, ...], chunk_length: int) -> int:
    """Returns the batch axis to cut into chunks."""
    axes = {0 if node.time_major else 1 for node in nodes if _is_trajectory(node)} or {0}
    if len(axes) > 1:
        raise ValueError(
            "minibatches: tree holds both time-major and batch-major trajectories. "
            "Give them one layout, with trajectory.with_time_major(True)."
        )
    (axis,) = axes
    if axis >= len(shape):
        raise ValueError(
            "minibatches: time is this trajectory's second axis, but batch_axes is 1. "
            "Set batch_axes=2 to cut it into chunks."
        )
    if chunk_length > shape[axis]:
        raise ValueError(
            f"minibatches: chunk_length is {chunk_length}, but there are only {shape[axis]} "
            "steps. Shorten the chunks, or collect longer rollouts."
        )
    return axis


def _epoch_shape(items: int, count: int | None, size: int | None, what: str) -> tuple[int, int]:
    """Returns the number of minibatches and their size, from whichever of the two was given."""
    sizes = {"num_minibatches": count, "batch_size": size}
    given = [(name, value) for name, value in sizes.items() if value is not None]
    if len(given) != 1:
        raise ValueError(
            "minibatches: give exactly one of num_minibatches and batch_size, but got "
            f"{'both' if given else 'neither'}."
        )
    ((name, value),) = given
    if value > items:
        raise ValueError(
            f"minibatches: {name} is {value}, but there are only {items} {what}. "
            "Lower it, or raise batch_axes: 2 shuffles over both time and envs."
        )
    return (items // value, value) if count is None else (value, items // value)


def _align_batch_axes(where: str, tree: PyTree, batch_axes: int) -> tuple[PyTree, tuple[int, ...]]:
    """Gives each leaf at least `batch_axes` axes. Also returns the shape they broadcast to."""
    tree = _with_agent_axes(tree, batch_axes)
    shapes = {jax.tree_util.keystr(path): x.shape for path, x in jax.tree.leaves_with_path(tree)}
    most = max(map(len, shapes.values()), default=0)
    if most < batch_axes:
        raise ValueError(
            f"{where}: batch_axes is {batch_axes}, but no leaf of tree has more than {most} axes. "
            "Pass a tree of arrays that start with the axes to merge."
        )
    shape = []
    for axis in range(batch_axes):
        sizes = {path: s[axis] for path, s in shapes.items() if len(s) > axis}
        if axis > 0:
            sizes = {path: n for path, n in sizes.items() if n != 1} or sizes
        (first, size), *others = sizes.items()
        for path, other in others:
            if other != size:
                raise ValueError(
                    f"{where}: tree{path} has shape {shapes[path]} and tree{first} has "
                    f"{shapes[first]}, but with batch_axes={batch_axes} they must agree on axis "
                    f"{axis}. Lower batch_axes, or give a shared leaf an axis of size 1 there, "
                    "as in state[:, :, None]."
                )
        shape.append(size)
    padded = jax.tree.map(lambda x: x.reshape(x.shape + (1,) * (batch_axes - x.ndim)), tree)
    return padded, tuple(shape)


def _with_agent_axes(tree: PyTree, batch_axes: int) -> PyTree:
    """Gives the `"state"` of each multi-agent observation an agent axis of size 1."""
    axis = batch_axes - 1

    def expand(x: jax.Array) -> jax.Array:
        return jnp.expand_dims(x, axis) if x.ndim > axis else x

    def visit(obs: Any) -> Any:
        if not (has_shared_state(obs) and getattr(obs["active"], "ndim", 0) == batch_axes > 1):
            return obs
        return {**obs, "state": jax.tree.map(expand, obs["state"])}

    return jax.tree.map(visit, tree, is_leaf=has_shared_state)
