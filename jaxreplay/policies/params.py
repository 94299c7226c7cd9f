"""Passes any library's network through `jit` as `params`, and explains tracing errors.

Neither Equinox nor NNX is imported: if `params` holds one of their modules, the user has done so.
"""

import contextlib
import inspect
import itertools
import re
import sys
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxreplay.records import PyTree

_ARRAYS = (Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)


def _or_disable_jit(where: str) -> str:
    """Returns the advice to turn `jit` off, except for a `Rollout`, which is always jitted."""
    return "" if where == "Rollout" else ", or pass jit=False to Collector or evaluate"


class StaticParams(NamedTuple):
    """The part of `params` that is compiled into a function. It hashes and compares by value."""

    treedef: Any
    leaves: tuple[tuple[int, type, Any], ...] = ()
    """The index, type and value of each leaf that is not traced. The type tells 1 from True."""

    def merge(self, traced: list[Any]) -> PyTree:
        """Rebuilds `params` from the traced leaves and these."""
        leaves = list(traced)
        for index, _, leaf in self.leaves:
            leaves.insert(index, leaf)
        return self.treedef.unflatten(leaves)


def split_params(
    where: str, params: PyTree, trace_fields: bool = False
) -> tuple[list[Any], StaticParams]:
    """Separates the leaves to trace from the rest.

    Arrays are traced, and so are Python numbers. An Equinox module's layers may branch on theirs,
    so its ints and floats are traced only with `trace_fields`, and its bools never. A mutable
    object is refused, because the compiled program would miss any later change to it.
    """
    leaves, treedef = jax.tree.flatten(params)
    if all(isinstance(leaf, _ARRAYS) for leaf in leaves):
        return leaves, StaticParams(treedef)
    traced, static = [], []
    for index, (leaf, in_module) in enumerate(zip(leaves, _in_equinox_module(params), strict=True)):
        is_static = in_module and not (trace_fields and type(leaf) in (int, float))
        if isinstance(leaf, _ARRAYS) or (isinstance(leaf, int | float | complex) and not is_static):
            traced.append(leaf)
        elif isinstance(leaf, Hashable) and (in_module or _is_constant(leaf)):
            static.append((index, type(leaf), leaf))
        else:
            path, _ = jax.tree.leaves_with_path(params)[index]
            raise TypeError(
                f"{where}: params{jax.tree_util.keystr(path)} is a {type(leaf).__name__}, but a "
                "jitted policy takes a pytree of arrays, or an NNX or Equinox module. Pass its "
                f"arrays{_or_disable_jit(where)}."
            )
    return traced, StaticParams(treedef, tuple(static))


def _is_constant(leaf: Any) -> bool:
    """Returns whether `leaf` is a string or a function, of which JAX has several kinds."""
    is_function = inspect.isroutine(leaf) or type(leaf).__module__.startswith("jax")
    return is_function or isinstance(leaf, str)


def _in_equinox_module(params: PyTree) -> list[bool]:
    """Returns, for each leaf, whether it is inside an Equinox module."""
    if "equinox" not in sys.modules:
        return [False] * len(jax.tree.leaves(params))
    module = sys.modules["equinox"].Module
    nodes = jax.tree.leaves(params, is_leaf=lambda node: isinstance(node, module))
    return [isinstance(node, module) for node in nodes for _ in jax.tree.leaves(node)]


def with_fresh_rngs(params: PyTree, key: Array) -> PyTree:
    """Mixes `key` into each NNX random stream in `params`.

    A stream counts its calls, but `jit` works on a copy of the module, so the count never advances.
    """
    if "flax.nnx" not in sys.modules:
        return params
    stream_key, numbers = sys.modules["flax.nnx"].RngKey, itertools.count()

    def mix(own: Array) -> Array:
        if own.ndim:
            return jax.vmap(mix)(own)
        # The number separates two layers that shared one stream, and now have a copy each.
        for word in (*jax.random.key_data(key), next(numbers)):
            own = jax.random.fold_in(own, word)
        return own

    return jax.tree.map(
        lambda node: jax.tree.map(mix, node) if isinstance(node, stream_key) else node,
        params,
        is_leaf=lambda node: isinstance(node, stream_key),
    )


@contextlib.contextmanager
def explain_tracing_errors(where: str, role: str) -> Iterator[None]:
    """Replaces the errors of code that cannot be traced with one that gives the fix."""
    try:
        yield
    except Exception as error:
        if type(error).__name__ == "TraceContextError":
            raise TypeError(
                f"{where}: the {role} is jitted, but changes an NNX module that it closes over, as "
                f"Rngs and Dropout do. Pass the module as params{_or_disable_jit(where)}."
            ) from error
        from_jax = isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError)
        cause = str(error).partition("\n")[0]
        # An operation between a traced array and None is an ordinary mistake.
        if from_jax or (re.search("Tracer|traced array", cause) and "NoneType" not in cause):
            raise TypeError(
                f"{where}: the {role} is jitted, but fails on traced arrays, as NumPy, PyTorch and "
                f"a Python `if` do. Write it with jax.numpy{_or_disable_jit(where)}. "
                f"It raised: {cause}"
            ) from error
        raise
