"""Finds hidden copies of a buffer's storage in a compiled function."""

import math
import re
from collections.abc import Iterator
from typing import Any

import jax

from jaxreplay.state import State

_INSTRUCTION = re.compile(
    r"= \(?(\w+)\[([\d,]*)\][^=]*? (copy|copy-start|transpose|select|convert|all-gather)\("
)
_HLO_TYPES = {"uint": "u", "int": "s", "float": "f"}
_SMALL = 64
"""Entries per env up to which an array is bookkeeping, whose copy costs nothing to speak of."""

_CAUSES = {
    "donation": "Its argument is not donated: pass donate_argnums to your jit.",
    "select": (
        "A lax.cond or jnp.where chooses between two states, which copies them, above all under "
        "vmap. Pass mask= to the call instead."
    ),
    "copy": (
        "The old state is still needed when it is written: it is returned too, kept by a "
        "lax.cond, or read by a call whose result the write does not wait for. Put `state = "
        "buffer.after(state, batch)` between the two; with scan's unroll, at the body's end."
    ),
}


def assert_in_place(jitted_fn: Any, *args: Any, **kwargs: Any) -> None:
    """*Host.* Compiles `jitted_fn(*args)` and raises if it would copy a buffer's storage.

    Nothing is run or donated. Use a realistic capacity: copies are recognised by their shape.

    Args:
        jitted_fn: The result of `jax.jit` or `jax.pmap`.
        *args: Its arguments, with at least one `State` among their leaves.
        **kwargs: Its keyword arguments.

    Raises:
        AssertionError: Names the leaf that is copied, and the likely cause.

    Example:
        >>> buffer = rp.Buffer(1000)
        >>> add = jax.jit(buffer.add, donate_argnums=0)
        >>> rp.assert_in_place(add, buffer.init(0.0), jnp.ones(1))
    """
    if not hasattr(jitted_fn, "lower"):
        raise TypeError(
            f"assert_in_place: {jitted_fn!r} is not jitted. Pass jax.jit(fn, donate_argnums=...)."
        )
    states = _states((args, kwargs))
    if not states:
        raise ValueError(
            "assert_in_place: no argument holds a buffer's state. A state that the function "
            "closes over is a constant, and always copied: pass it as an argument."
        )
    compiled = jitted_fn.lower(*args, **kwargs).compile()
    found: dict[tuple[str, tuple[int, ...]], set[str]] = {}
    for kind, dims, operation in _INSTRUCTION.findall(compiled.as_text()):
        shape = _squeezed([int(size) for size in dims.split(",") if size])
        found.setdefault((kind, shape), set()).add(operation)

    for path, state in states:
        for name, leaf in _storage(state):
            kind = f"{_HLO_TYPES[leaf.dtype.name.rstrip('0123456789')]}{8 * leaf.dtype.itemsize}"
            sharding = getattr(leaf, "sharding", None)
            shard = sharding.shard_shape(leaf.shape) if sharding else leaf.shape
            operations = {
                x for s in (leaf.shape, shard) for x in found.get((kind, _squeezed(s)), ())
            }
            if operations:
                size = math.prod(shard) * leaf.dtype.itemsize
                donated = compiled.memory_analysis().alias_size_in_bytes >= size
                cause = "select" if "select" in operations else "copy" if donated else "donation"
                raise AssertionError(
                    f"assert_in_place: the function would copy the array that holds {name} in "
                    f"{path}, {size:,} bytes. {_CAUSES[cause]}"
                )


def _states(arguments: Any) -> list[tuple[str, Any]]:
    pairs = jax.tree.leaves_with_path(arguments, is_leaf=lambda x: isinstance(x, State))
    return [
        (f"args{jax.tree_util.keystr(path[1:])}", x) for path, x in pairs if isinstance(x, State)
    ]


def _squeezed(shape: Any) -> tuple[int, ...]:
    return tuple(sorted(size for size in shape if size != 1))


def _storage(state: State) -> Iterator[tuple[str, Any]]:
    """Each array that grows with the capacity, and what it holds."""
    store, schema = state.store, state.store.layout.schema

    def paths(numbers: Any) -> list[str]:
        return [f"record{schema.leaves[i].path}" for i in numbers]

    yield from zip(paths(schema.under("obs")), store.frames, strict=True)
    yield from zip(paths(store.layout.blocks), store.blocks, strict=True)
    yield ", ".join(paths(i for i, _ in store.layout.columns)) or "the rows", store.rows
    others = [] if state.starts is None else [("the list of starts", state.starts.positions)]
    if state.priorities is not None:
        others += [("the priorities", level) for level in jax.tree.leaves(state.priorities.tree)]
    yield from (pair for pair in others if pair[1].shape[-1] > _SMALL * store.num_envs)
