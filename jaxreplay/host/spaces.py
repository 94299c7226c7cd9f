"""Checks an env's observations and actions against their spaces, and converts them to arrays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

import jax
import numpy as np

from jaxreplay.backend.memory import empty_aligned
from jaxreplay.policies.spaces import Spec
from jaxreplay.records import PyTree
from jaxreplay.validation.casting import to_stored
from jaxreplay.validation.settings import describe

Channels: TypeAlias = Literal["first", "last"] | None
Leaves: TypeAlias = list[np.ndarray]

LARGE_BYTES = 2**17
"""From this size on, a transfer's time depends more on its bytes than on its fixed overhead."""


def stored_dtype(dtype: Any) -> np.dtype:
    """Returns the dtype that JAX gives a host array: 32 bits unless `jax_enable_x64` is set."""
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def as_stored(name: str, value: Any, dtype: Any = None) -> np.ndarray:
    """Returns `value` as an array of `dtype`, by default the one that JAX would give it."""
    array = np.asarray(value)
    dtype = stored_dtype(array.dtype) if dtype is None else dtype
    if array.dtype == dtype or dtype.kind == "c":  # `to_stored` lets only real numbers round.
        return array.astype(dtype, copy=False)
    return to_stored(f"Collector: {name}", array, dtype, "For 64 bits, set jax_enable_x64.")


def _copy(array: np.ndarray) -> np.ndarray:
    """Copies an array. A large copy is aligned, so that a CPU device can read it in place."""
    if array.nbytes < LARGE_BYTES:
        return array.copy()
    copy = empty_aligned(array.shape, array.dtype)
    copy[...] = array
    return copy


def convert(value: Any, shape: tuple[int, ...], dtype: np.dtype, name: str) -> np.ndarray:
    """Checks an env's `value`, and returns a copy as `dtype`. Only floats may lose precision."""
    array = np.asarray(value)
    if array.shape != shape:
        raise ValueError(
            f"Collector: the env's {name} has shape {array.shape}, but {shape} was declared. "
            "Correct the env's space, or the wrapper that changed the shape."
        )
    if array.dtype == dtype:
        return _copy(array)
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"Collector: the env's {name} has dtype {array.dtype}, but {dtype} was declared. "
            "Make the env return numbers."
        )
    fix = "Declare a dtype that holds it (64 bits need jax_enable_x64)."
    return to_stored(f"Collector: the env's {name}", array, dtype, fix)


class SpaceLayout:
    """Flattens the values of one space into checked arrays, in JAX's leaf order."""

    def __init__(self, specs: PyTree, name: str, channels: Channels = None):
        with_paths, treedef = jax.tree.flatten_with_path(specs)
        self.treedef: Any = treedef
        self.specs: list[Spec] = [spec for _, spec in with_paths]
        self.names = [name + jax.tree_util.keystr(path) for path, _ in with_paths]
        self.dtypes = [stored_dtype(spec.dtype) for spec in self.specs]
        self._tree, self._name = specs, name
        self._channel_moves = [
            _channel_move(spec, channels, leaf)
            for spec, leaf in zip(self.specs, self.names, strict=True)
        ]
        self._is_one_array = isinstance(specs, Spec) and not self._channel_moves[0]
        if channels and not any(map(_is_image, self.specs)):
            raise ValueError(
                f"Collector: channels={channels!r} needs an image, with three axes or more, but "
                f"{name} has shapes {[spec.shape for spec in self.specs]}. Leave channels out."
            )

    def parts(self, value: Any) -> list[Any]:
        """Returns the leaves of `value`, unchecked. A list is accepted in place of a tuple."""
        return _parts(self._tree, value, self._name)

    def read(self, value: Any, batch: tuple[int, ...] = ()) -> Leaves:
        """Returns checked copies of the leaves of `value`, whose leading axes are `batch`."""
        if self._is_one_array and type(value) is np.ndarray:  # The fast path.
            spec = self.specs[0]
            if value.dtype is self.dtypes[0] and value.shape == batch + spec.shape:
                return [_copy(value)]
        leaves = []
        for i, part in enumerate(_parts(self._tree, value, self._name)):
            leaf = convert(part, batch + self.specs[i].shape, self.dtypes[i], self.names[i])
            if move := self._channel_moves[i]:
                leaf = np.ascontiguousarray(np.moveaxis(leaf, *move))
            leaves.append(leaf)
        return leaves

    def for_env(self, leaves: Leaves) -> PyTree:
        """Converts actions to what envs take: writable NumPy arrays of the declared dtypes."""
        specs = self.specs
        if self._is_one_array:
            return leaves[0].astype(specs[0].dtype)
        return self.treedef.unflatten([x.astype(specs[i].dtype) for i, x in enumerate(leaves)])


def _parts(specs: PyTree, value: Any, name: str) -> list[Any]:
    if isinstance(specs, Spec):
        return [value]
    keys: Sequence[Any]
    if isinstance(specs, dict):
        keys, expected = sorted(specs), f"a dict with keys {sorted(specs)}"
        fits = isinstance(value, Mapping) and value.keys() == specs.keys()
    else:
        keys, expected = range(len(specs)), f"a tuple of {len(specs)}"
        fits = isinstance(value, tuple | list) and len(value) == len(specs)
    if not fits:
        raise ValueError(
            f"Collector: {name} is {describe(value)}, but its space is {expected}. "
            "Give it the structure of the space."
        )
    return [leaf for key in keys for leaf in _parts(specs[key], value[key], f"{name}[{key!r}]")]


def _is_image(spec: Spec) -> bool:
    return len(spec.shape) - spec.agent_axes >= 3


def _channel_move(spec: Spec, channels: Channels, name: str) -> tuple[int, int] | None:
    """Returns the `moveaxis` arguments for an image's channels: the shorter of its outer axes."""
    if channels is None or not _is_image(spec):
        return None
    if spec.shape[-3] == spec.shape[-1]:
        raise ValueError(
            f"Collector: {name} has shape {spec.shape}, so either end could be its channels. "
            "Leave channels out, and transpose it with a wrapper or in the policy."
        )
    if spec.shape[-1] < spec.shape[-3]:
        return (-1, -3) if channels == "first" else None
    return (-3, -1) if channels == "last" else None
