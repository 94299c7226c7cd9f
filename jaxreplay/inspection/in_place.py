"""`assert_in_place`: finds hidden copies of a buffer's storage in a compiled function."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay.backend.hlo import ArrayType, copied_arrays
from jaxreplay.backend.tracing import equations_of
from jaxreplay.core.state import TAG_PREFIX, State, large_arrays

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


class _StorageArray(NamedTuple):
    holds: str
    dtype: np.dtype
    shapes: tuple[tuple[int, ...], ...]
    """Whole, and last as one device has it."""
    is_argument: bool


def assert_in_place(jitted_fn: Any, *args: Any, **kwargs: Any) -> None:
    """*Host.* Compiles `jitted_fn(*args)` and raises if it would copy a buffer's storage.

    Nothing is run or donated. It compiles for the devices that the arguments are on, which may be
    `ShapeDtypeStruct`s placed on a GPU or TPU that is not there. Use a realistic capacity: copies
    are recognised by their size, and those inside a TPU's fast memory are not counted.

    Args:
        jitted_fn: The result of `jax.jit` or `jax.pmap`. It takes a `State`, or calls `init`.
        *args: Its arguments.
        **kwargs: Its keyword arguments.

    Raises:
        AssertionError: Names the leaf that is copied, and the likely cause.

    Example:
        >>> buffer = rp.Buffer(1000)
        >>> add = jax.jit(buffer.add, donate_argnums=0)
        >>> rp.assert_in_place(add, buffer.init(0.0), jnp.ones(1))
        >>> rp.assert_in_place(jax.jit(buffer.add), buffer.init(0.0), jnp.ones(1))
        Traceback (most recent call last):
        AssertionError: assert_in_place: the function would copy ... is not donated: ...
    """
    if not hasattr(jitted_fn, "lower"):
        raise TypeError(
            f"assert_in_place: {jitted_fn!r} is not jitted. Pass jax.jit(fn, donate_argnums=...)."
        )
    arrays = list(_in_arguments((args, kwargs)))
    if hasattr(jitted_fn, "trace"):
        arrays += _made_inside(jitted_fn.trace(*args, **kwargs).jaxpr)
    elif not arrays:  # `pmap` has no `trace`.
        arrays += _made_inside(jax.make_jaxpr(jitted_fn)(*args, **kwargs))
    if not arrays:
        raise ValueError(
            "assert_in_place: no argument holds a buffer's state, and the function does not call "
            "init(). A state that it closes over is a constant, and always copied: pass it as an "
            "argument."
        )
    compiled = jitted_fn.lower(*args, **kwargs).compile()
    copied = copied_arrays(compiled.as_text())
    for holds, dtype, shapes, is_argument in arrays:
        types = [ArrayType.of(dtype, shape) for shape in shapes]
        if operations := {x for array in types for x in copied.get(array, ())}:
            size = types[-1].size * dtype.itemsize
            donated = not is_argument or compiled.memory_analysis().alias_size_in_bytes >= size
            cause = "select" if "select" in operations else "copy" if donated else "donation"
            raise AssertionError(
                f"assert_in_place: the function would copy the array that holds {holds}, "
                f"{size:,} bytes. {_CAUSES[cause]}"
            )


def _in_arguments(arguments: Any) -> Iterator[_StorageArray]:
    for path, state in jax.tree.leaves_with_path(arguments, is_leaf=lambda x: isinstance(x, State)):
        for name, x in large_arrays(state) if isinstance(state, State) else ():
            sharding = getattr(x, "sharding", None)
            shapes = x.shape, sharding.shard_shape(x.shape) if sharding else x.shape
            place = f"args{jax.tree_util.keystr(path[1:])}"
            yield _StorageArray(f"{name} in {place}", x.dtype, shapes, is_argument=True)


def _made_inside(jaxpr: Any) -> list[_StorageArray]:
    """Every shape that the storage takes in a function that calls `init`."""
    tags = list(_tags(jaxpr))
    made = {name for call, name, _ in tags if call == "init"}
    return [
        _StorageArray(f"{name} in the state that it makes", x.dtype, (x.shape,), is_argument=False)
        for _, name, x in tags
        if name in made
    ]


def _tags(jaxpr: Any) -> Iterator[tuple[str, str, Any]]:
    """The call, the name and the type of each array that was `tagged`, at any depth."""
    for equation in equations_of(jaxpr):
        if (tag := str(equation.params.get("name"))).startswith(TAG_PREFIX):
            call, _, name = tag.removeprefix(TAG_PREFIX).partition(":")
            yield call, name, equation.outvars[0].aval
