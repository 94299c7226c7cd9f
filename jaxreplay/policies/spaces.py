"""Reads the shapes, dtypes and bounds of Gymnasium spaces and dm_env specs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxreplay.records import PyTree


@dataclasses.dataclass(frozen=True)
class Spec:
    """The shape and dtype of one array of one env. Its first `agent_axes` axes index agents."""

    shape: tuple[int, ...]
    dtype: np.dtype
    agent_axes: int = 0


@dataclasses.dataclass(frozen=True)
class Bounds:
    """Inclusive bounds for each entry of one array. They are kept as tuples, to be hashable."""

    shape: tuple[int, ...]
    dtype: np.dtype
    _low: tuple[Any, ...]
    _high: tuple[Any, ...]

    @classmethod
    def of(cls, shape: Sequence[int], dtype: Any, low: Any, high: Any) -> Bounds:
        """Builds the bounds from arrays that broadcast to `shape`."""
        low, high = (tuple(np.broadcast_to(x, shape).ravel().tolist()) for x in (low, high))
        return cls(tuple(shape), np.dtype(dtype), low, high)

    @property
    def low(self) -> np.ndarray:
        return np.reshape(self._low, self.shape)

    @property
    def high(self) -> np.ndarray:
        return np.reshape(self._high, self.shape)


def map_space(
    function: Callable[[Any, str], Any], space: Any, name: str, keep_types: bool = False
) -> PyTree:
    """Calls `function(part, its name)` on each part of a nested space, and returns the pytree.

    Mappings become dicts. Sequences become tuples, or with `keep_types` stay lists or named tuples.
    """
    parts = getattr(space, "spaces", space)
    if isinstance(parts, Mapping):
        return {k: map_space(function, x, f"{name}[{k!r}]", keep_types) for k, x in parts.items()}
    if not (isinstance(parts, tuple | list) and isinstance(space, Sequence)):
        return function(space, name)
    results = [map_space(function, x, f"{name}[{i}]", keep_types) for i, x in enumerate(parts)]
    kind: Any = type(parts) if keep_types else tuple
    return kind(*results) if hasattr(kind, "_fields") else kind(results)


def gymnasium_specs(space: Any, name: str) -> PyTree:
    """Converts a Gymnasium space to a pytree of `Spec`s."""
    from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

    def spec(part: Any, name: str) -> Spec:
        if isinstance(part, Box | Discrete | MultiDiscrete | MultiBinary):
            return Spec(tuple(part.shape or ()), np.dtype(part.dtype))
        if type(part).__module__.startswith("gym."):
            raise TypeError(
                f"Collector: {name} is a space of the old `gym` package, but must be Gymnasium's. "
                "Wrap the env in Shimmy's GymV26CompatibilityV0, or GymV21CompatibilityV0 for an "
                "older gym."
            )
        raise TypeError(
            f"Collector: {name} is {part!r}, but only Box, Discrete, MultiDiscrete and MultiBinary "
            "spaces, and Dicts and Tuples of them, have the fixed shapes that JAX needs. "
            "Drop or encode it with a wrapper, such as FilterObservation or TransformObservation."
        )

    return map_space(spec, space, name)


def dm_env_specs(specs: Any, name: str) -> PyTree:
    """Converts nested dm_env specs to a pytree of `Spec`s."""

    def spec(part: Any, name: str) -> Spec:
        if np.dtype(part.dtype).kind not in "biuf":
            raise TypeError(
                f"Collector: {name} is {part!r}, but JAX arrays hold only numbers. "
                "Drop or encode it with a wrapper."
            )
        return Spec(tuple(part.shape), np.dtype(part.dtype))

    return map_space(spec, specs, name, keep_types=True)


def possible_agents(space: Any) -> Sequence[Any] | None:
    """Returns the env's agents if `space` is a PettingZoo `action_space` method, or else None."""
    return getattr(getattr(space, "__self__", None), "possible_agents", None)


def action_specs(where: str, space: Any) -> PyTree:
    """Converts any library's action space to a pytree of `Spec`s. Its bounds may be traced."""
    if possible_agents(space):
        return jax.tree.map(lambda x: Spec(x.shape, x.dtype, 1), action_bounds(where, space))
    return _map_actions(where, lambda x: Spec(tuple(x.shape), x.dtype), space)


def action_bounds(where: str, space: Any) -> PyTree:
    """Converts any library's action space to a pytree of `Bounds`, stacked over any agents."""
    if (agents := possible_agents(space)) is None:
        return _map_actions(where, lambda x: Bounds.of(x.shape, x.dtype, *_limits(x)), space)

    def stack(*each: Bounds) -> Bounds:
        low = stack_agents(where, [bounds.low for bounds in each])
        high = stack_agents(where, [bounds.high for bounds in each])
        return Bounds.of(low.shape, np.result_type(*(bounds.dtype for bounds in each)), low, high)

    return jax.tree.map(stack, *(action_bounds(where, space(agent)) for agent in agents))


def stack_agents(where: str, arrays: Sequence[Any], xp: Any = np) -> Any:
    """Stacks one array per agent, padding the smaller ones with zeros. `xp` is `np` or `jnp`."""
    if len({x.ndim for x in arrays}) > 1:
        raise ValueError(
            f"{where}: the agents' arrays have the shapes {[x.shape for x in arrays]}, but must "
            "have the same number of axes to be stacked. Flatten them in the env."
        )
    shape = np.max([x.shape for x in arrays], 0)
    return xp.stack([xp.pad(x, [(0, n) for n in shape - x.shape]) if x.ndim else x for x in arrays])


def _map_actions(where: str, function: Callable[[Any], Any], space: Any) -> PyTree:
    """Maps over an action space. Its parts are recognised by attribute, so nothing is imported."""

    def checked(part: Any, name: str) -> Any:
        if getattr(part, "shape", None) is None or not hasattr(part, "dtype"):
            raise TypeError(
                f"{where}: {name} is {part!r}, but must be a Box, Discrete, MultiDiscrete or "
                "MultiBinary space, a dm_env spec, or a dict or tuple of them. For a vector env, "
                "pass envs.single_action_space."
            )
        return function(part)

    return map_space(checked, space, "action_space")


def _limits(space: Any) -> tuple[Any, Any]:
    start = getattr(space, "start", 0)
    if hasattr(space, "nvec"):
        return start, start + (space.nvec - 1)
    if hasattr(space, "n"):
        return (0, 1) if space.shape else (start, start + (space.n - 1))
    if hasattr(space, "low"):
        return space.low, space.high
    return getattr(space, "minimum", -np.inf), getattr(space, "maximum", np.inf)
