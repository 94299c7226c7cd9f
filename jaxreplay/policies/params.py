"""Passing any library's network through `jit` as `params`.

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


def or_unjitted(where: str) -> str:
    """The end of the advice for a policy that cannot be jitted. A `Rollout` has no other way."""
    return "" if where == "Rollout" else ", or pass jit=False to Collector or evaluate"


class StaticParams(NamedTuple):
    """The part of `params` that is compiled into a function. It hashes and compares by value."""

    treedef: Any
    leaves: tuple[tuple[int, type, Any], ...] = ()
    """The place, type and value of each leaf that is not traced. The type tells 1 from True."""

    def merge(self, traced: list[Any]) -> PyTree:
        """The whole of `params` again."""
        leaves = list(traced)
        for place, _, leaf in self.leaves:
            leaves.insert(place, leaf)
        return self.treedef.unflatten(leaves)


def split_params(
    where: str, params: PyTree, trace_fields: bool = False
) -> tuple[list[Any], StaticParams]:
    """Separates the leaves to trace from the rest.

    Arrays are traced, and so are Python numbers. An Equinox module's layers may branch on theirs,
    so its ints and floats are traced only with `trace_fields`, and its bools never. An object
    that could change unseen after it was compiled in is refused.
    """
    leaves, treedef = jax.tree.flatten(params)
    if all(isinstance(leaf, _ARRAYS) for leaf in leaves):
        return leaves, StaticParams(treedef)
    traced, static = [], []
    for place, (leaf, in_module) in enumerate(zip(leaves, _in_equinox_module(params), strict=True)):
        is_fixed = in_module and not (trace_fields and type(leaf) in (int, float))
        if isinstance(leaf, _ARRAYS) or (isinstance(leaf, int | float | complex) and not is_fixed):
            traced.append(leaf)
        elif isinstance(leaf, Hashable) and (in_module or _is_constant(leaf)):
            static.append((place, type(leaf), leaf))
        else:
            path, _ = jax.tree.leaves_with_path(params)[place]
            raise TypeError(
                f"{where}: params{jax.tree_util.keystr(path)} is a {type(leaf).__name__}, but a "
                "jitted policy takes a pytree of arrays, or an NNX or Equinox module. Pass its "
                f"arrays{or_unjitted(where)}."
            )
    return traced, StaticParams(treedef, tuple(static))


def _is_constant(leaf: Any) -> bool:
    """A string or a function, of which JAX has several kinds."""
    is_function = inspect.isroutine(leaf) or type(leaf).__module__.startswith("jax")
    return is_function or isinstance(leaf, str)


def _in_equinox_module(params: PyTree) -> list[bool]:
    """A flag for each leaf."""
    if "equinox" not in sys.modules:
        return [False] * len(jax.tree.leaves(params))
    module = sys.modules["equinox"].Module
    nodes = jax.tree.leaves(params, is_leaf=lambda node: isinstance(node, module))
    return [isinstance(node, module) for node in nodes for _ in jax.tree.leaves(node)]


def with_fresh_rngs(params: PyTree, key: Array) -> PyTree:
    """Mixes `key` into each NNX random stream in `params`.

    A stream counts its draws, but that count is lost with the copy of the module that `jit` makes.
    """
    if "flax.nnx" not in sys.modules:
        return params
    stream_key, numbers = sys.modules["flax.nnx"].RngKey, itertools.count()

    def mix(own: Array) -> Array:
        if own.ndim:
            return jax.vmap(mix)(own)
        # The number parts two layers that shared one stream, and now have a copy each.
        for word in (*jax.random.key_data(key), next(numbers)):
            own = jax.random.fold_in(own, word)
        return own

    return jax.tree.map(
        lambda node: jax.tree.map(mix, node) if isinstance(node, stream_key) else node,
        params,
        is_leaf=lambda node: isinstance(node, stream_key),
    )


# Saying what to do when a user's function cannot be traced.


@contextlib.contextmanager
def explain_tracing_errors(where: str, who: str) -> Iterator[None]:
    """Replaces the errors of code that cannot be traced with one that gives the fix."""
    try:
        yield
    except Exception as error:
        if type(error).__name__ == "TraceContextError":
            raise TypeError(
                f"{where}: the {who} is jitted, but changes an NNX module that it closes over, as "
                f"Rngs and Dropout do. Pass the module as params{or_unjitted(where)}."
            ) from error
        from_jax = isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError)
        cause = str(error).partition("\n")[0]
        # An operation between a traced array and None is an ordinary mistake.
        if from_jax or (re.search("Tracer|traced array", cause) and "NoneType" not in cause):
            raise TypeError(
                f"{where}: the {who} is jitted, but fails on traced arrays, as NumPy, PyTorch and "
                f"a Python `if` do. Write it with jax.numpy{or_unjitted(where)}. It raised: {cause}"
            ) from error
        raise
