"""Finding the host's random generators that a function can draw from."""

import contextlib
import functools
import itertools
import pickle
import random
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)

_PURE_LIBRARIES = {"jax", "jaxlib", "numpy", "flax", "equinox", "optax", "chex", "haiku"}
"""Their code draws nothing on the host, and is too large to search."""

_MOST_OBJECTS = 5_000
_MOST_ITEMS = 64
"""Of one list or dict."""


def generator_states(*roots: Any) -> dict[int, bytes]:
    """The state of each generator that the code in `roots` names, by the generator's id.

    Looking no further than those names leaves out the generators of envs on other threads.
    """
    found = {id(root): root for root in roots}
    names = {"__call__", "__wrapped__"}
    sizes = None
    while sizes != (len(found), len(names)) and len(found) < _MOST_OBJECTS:
        sizes = len(found), len(names)
        for value in list(found.values()):
            found.update((id(part), part) for part in _parts(value, names))
    return {
        key: pickle.dumps(value)
        for key, value in found.items()
        if issubclass(type(value), GENERATORS) and type(value) is not random.SystemRandom
    }


def _parts(value: Any, names: set[str]) -> Iterator[Any]:
    """What code that uses only `names` can get from `value`. A function adds its own names."""
    kind = type(value)
    if kind is types.FunctionType:
        if value.__globals__.get("__name__", "").partition(".")[0] not in _PURE_LIBRARIES:
            own = set(_names_in(value.__code__))
            names |= own
            yield from _named(value.__globals__, own)
            yield from (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
            for cell in value.__closure__ or ():
                with contextlib.suppress(ValueError):  # It is not assigned yet.
                    yield cell.cell_contents
    elif kind in (types.MethodType, types.BuiltinMethodType):
        yield from (value.__self__, getattr(value, "__func__", None))
    elif issubclass(kind, functools.partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif kind is property:
        yield value.fget
    elif issubclass(kind, list | tuple | dict):
        yield from list(
            itertools.islice(dict.values(value) if issubclass(kind, dict) else value, _MOST_ITEMS)
        )
    with contextlib.suppress(AttributeError):
        yield from _named(object.__getattribute__(value, "__dict__"), names)
    yield from value.__bases__ if issubclass(kind, type) else (kind,)


def _named(namespace: Any, names: Iterable[str]) -> list[Any]:
    return [namespace[name] for name in namespace.keys() & names]


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
