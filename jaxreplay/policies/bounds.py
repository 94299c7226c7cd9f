"""The least and greatest action of a Gymnasium space or a dm_env spec."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxreplay.records import PyTree


@dataclasses.dataclass(frozen=True)
class Bounds:
    """Inclusive bounds for each entry of one array. They are tuples, so that it hashes."""

    shape: tuple[int, ...]
    dtype: np.dtype
    _low: tuple[Any, ...]
    _high: tuple[Any, ...]

    @classmethod
    def of(cls, shape: Sequence[int], dtype: Any, low: Any, high: Any) -> Bounds:
        """From arrays that broadcast to `shape`."""
        low, high = (tuple(np.broadcast_to(x, shape).ravel().tolist()) for x in (low, high))
        return cls(tuple(shape), np.dtype(dtype), low, high)

    @property
    def low(self) -> np.ndarray:
        return np.reshape(self._low, self.shape)

    @property
    def high(self) -> np.ndarray:
        return np.reshape(self._high, self.shape)


def action_bounds(where: str, space: Any) -> PyTree:
    """A pytree of `Bounds`."""
    return map_spaces(where, lambda x: Bounds.of(x.shape, x.dtype, *_limits(x)), space)


def map_spaces(
    where: str, function: Callable[[Any], Any], space: Any, name: str = "action_space"
) -> PyTree:
    """Applies `function` to the space of each array in `space`.

    Spaces are known by their attributes, so no library is imported.
    """
    parts = getattr(space, "spaces", space)
    if isinstance(parts, Mapping):
        return {key: map_spaces(where, function, x, f"{name}[{key!r}]") for key, x in parts.items()}
    if isinstance(parts, tuple | list) and isinstance(space, Sequence):
        return tuple(map_spaces(where, function, x, f"{name}[{i}]") for i, x in enumerate(parts))
    if getattr(space, "shape", None) is None or not hasattr(space, "dtype"):
        raise TypeError(
            f"{where}: {name} is {space!r}, but must be a Box, Discrete, MultiDiscrete or "
            "MultiBinary space, a dm_env spec, or a dict or tuple of them. For a vector env, "
            "pass envs.single_action_space."
        )
    return function(space)


def _limits(space: Any) -> tuple[Any, Any]:
    start = getattr(space, "start", 0)
    if hasattr(space, "nvec"):
        return start, start + (space.nvec - 1)
    if hasattr(space, "n"):
        return (0, 1) if space.shape else (start, start + (space.n - 1))
    if hasattr(space, "low"):
        return space.low, space.high
    return getattr(space, "minimum", -np.inf), getattr(space, "maximum", np.inf)


def stacked_over_agents(trees: Sequence[PyTree]) -> PyTree:
    """Gives the bounds an agent axis. Smaller agents are padded with bounds of zero."""

    def stack(*agents: Bounds) -> Bounds:
        shape = tuple(map(max, zip(*(agent.shape for agent in agents), strict=True)))
        low, high = np.zeros((2, len(agents), *shape))
        for i, agent in enumerate(agents):
            region = (i, *map(slice, agent.shape))
            low[region], high[region] = agent.low, agent.high
        return Bounds.of(low.shape, np.result_type(*(agent.dtype for agent in agents)), low, high)

    return jax.tree.map(stack, *trees)
