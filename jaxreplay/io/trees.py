"""Encodes a pytree's structure as JSON. Decoding it runs no code that a file could choose."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import jax

from jaxreplay.records import (
    Batch,
    Index,
    MixedIndex,
    NStepTransition,
    PyTree,
    Span,
    Trajectory,
    Transition,
)

_RECORDS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (Transition, Trajectory, NStepTransition, Index, MixedIndex, Batch)
}
_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict}
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "list": list}


class UnknownClass(Exception):
    """The tree has a node of a user's class. The argument is the class's name."""


def encode(tree: PyTree, leaf: Callable[[Any], Any] = lambda _: True) -> Any:
    """Returns `tree` as JSON, with `leaf(x)` for each leaf."""
    kind = type(tree)
    if tree is None:
        return None
    if kind in _SEQUENCES.values():
        return {kind.__name__: [encode(x, leaf) for x in tree]}
    if kind in _MAPPINGS.values() and all(type(key) in (str, int, bool) for key in tree):
        return {kind.__name__: [[key, encode(x, leaf)] for key, x in tree.items()]}
    if kind in _RECORDS.values():
        return {
            kind.__name__: {
                field.name: encode(value, leaf) if _is_node(field) else _encode_static(value)
                for field in dataclasses.fields(tree)
                for value in [getattr(tree, field.name)]
            }
        }
    if jax.tree_util.all_leaves([tree]):
        return {"leaf": leaf(tree)}
    return {"class": class_name(kind)}


def class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def decode(node: Any, leaf: Callable[[Any], Any] = lambda x: x) -> PyTree:
    """Undoes `encode`, or raises `UnknownClass`."""
    if node is None:
        return None
    ((name, content),) = node.items()
    if name == "leaf":
        return leaf(content)
    if name in _SEQUENCES:
        return _SEQUENCES[name](decode(x, leaf) for x in content)
    if name in _MAPPINGS:
        return _MAPPINGS[name]((key, decode(x, leaf)) for key, x in content)
    if name in _RECORDS:
        static = {f.name for f in dataclasses.fields(_RECORDS[name]) if not _is_node(f)}
        fields = {
            k: _decode_static(x) if k in static else decode(x, leaf) for k, x in content.items()
        }
        return _RECORDS[name](**fields)
    raise UnknownClass(content)


def decode_with_leaves(node: Any, leaves: Iterable[Any]) -> PyTree:
    """Decodes a tree, and gives it `leaves`, in the order in which JAX flattens it."""
    return jax.tree.unflatten(jax.tree.structure(decode(node)), leaves)


def _encode_static(value: Any) -> Any:
    if isinstance(value, range):
        return {"range": [value.start, value.stop, value.step]}
    if isinstance(value, tuple):
        return {"Span" if isinstance(value, Span) else "tuple": list(map(_encode_static, value))}
    return value


def _decode_static(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    ((name, content),) = node.items()
    values = tuple(map(_decode_static, content))
    return values if name == "tuple" else {"Span": Span, "range": range}[name](*values)


def _is_node(field: dataclasses.Field[Any]) -> bool:
    return bool(field.metadata.get("pytree_node", True))
