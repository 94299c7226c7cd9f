"""`random_policy`: uniform actions, as for a warm-up or a baseline."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay.records import PyTree

# The least and greatest action of a Gymnasium space or a dm_env spec.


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


# `random_policy`: uniform actions, as for a warm-up or a baseline.


def random_policy(action_space: Any) -> Callable[[PyTree, PyTree, Array], tuple[PyTree, None]]:
    """Returns a jittable policy that draws each action uniformly, and ignores its `params`.

    Where the observation has an `action_mask`, as a key or a field, a `Discrete` action is one of
    those available. As in Gymnasium, a float with no bounds is drawn from a normal distribution,
    and a float with one bound from an exponential one.

    Args:
        action_space: One env's: a Gymnasium space, such as `envs.single_action_space`, or a
            dm_env `action_spec()`. For PettingZoo, the method `env.action_space` itself, or the
            one space that all agents have.

    Example:
        >>> import gymnasium
        >>> envs = gymnasium.make_vec("Pendulum-v1", 4)
        >>> with rp.Collector(envs, rp.random_policy(envs.single_action_space)) as collector:
        ...     action = collector.collect(None, 8).action
        >>> action.shape, bool((abs(action) <= 2).all())
        ((8, 4, 1), True)
    """
    agents = getattr(getattr(action_space, "__self__", None), "possible_agents", None)
    if agents is None:
        bounds = action_bounds("random_policy", action_space)
    else:
        spaces = [action_space(agent) for agent in agents]
        bounds = stacked_over_agents([action_bounds("random_policy", space) for space in spaces])
    leaves, treedef = jax.tree.flatten(bounds)
    return RandomPolicy(tuple(leaves), treedef, has_agent_axis=agents is not None)


@dataclasses.dataclass(frozen=True)
class RandomPolicy:
    """Those of equal spaces are equal, so building one for each call compiles nothing new."""

    bounds: tuple[Bounds, ...]
    treedef: Any
    has_agent_axis: bool

    def __call__(self, params: PyTree, obs: PyTree, key: Array) -> tuple[PyTree, None]:
        batch = jax.tree.leaves(obs)[0].shape[:1]
        if not isinstance(obs, Mapping):
            return _draw_action(self, batch, getattr(obs, "action_mask", None), key), None
        if {"observation", "active"} <= obs.keys() and not self.has_agent_axis:
            batch = obs["active"].shape
        return _draw_action(self, batch, obs.get("action_mask"), key), None


@functools.partial(jax.jit, static_argnums=(0, 1))
def _draw_action(policy: RandomPolicy, batch: tuple[int, ...], mask: Any, key: Array) -> PyTree:
    first = policy.bounds[0]
    is_discrete = len(first.shape) == policy.has_agent_axis and first.dtype.kind in "iu"
    if is_discrete and isinstance(mask, Array) and jax.tree_util.treedef_is_leaf(policy.treedef):
        choices = int(np.max(first.high - first.low)) + 1
        if mask.shape != (*batch, *first.shape, choices):
            raise ValueError(
                f"random_policy: obs['action_mask'] has shape {mask.shape}, but the action space "
                f"needs {(*batch, *first.shape, choices)}. Pass one env's space, or for agents "
                "that differ, the method env.action_space."
            )
        choice = jax.random.categorical(key, jnp.where(mask, 0.0, -jnp.inf))
        return (choice + first.low.astype(choice.dtype)).astype(_device_dtype(first))
    keys = jax.random.split(key, len(policy.bounds))
    return policy.treedef.unflatten(
        (_draw_floats if bounds.dtype.kind == "f" else _draw_integers)(bounds, batch, key)
        for bounds, key in zip(policy.bounds, keys, strict=True)
    )


def _device_dtype(bounds: Bounds) -> np.dtype:
    return np.dtype(jax.dtypes.canonicalize_dtype(bounds.dtype))


def _draw_integers(bounds: Bounds, batch: tuple[int, ...], key: Array) -> Array:
    dtype = _device_dtype(bounds)
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    # `randint` leaves out its upper bound, which must itself fit 32 bits.
    least, most = max(least, -(2**31)), min(most, 2**31 - 2)
    low, high = (np.clip(x + 0.0, least, most).astype(np.int32) for x in (bounds.low, bounds.high))
    shape = batch + bounds.shape
    low, high = jnp.broadcast_to(low, shape), jnp.broadcast_to(high + 1, shape)
    return jax.random.randint(key, shape, low, high, np.int32).astype(dtype)


def _draw_floats(bounds: Bounds, batch: tuple[int, ...], key: Array) -> Array:
    shape, dtype = batch + bounds.shape, _device_dtype(bounds)
    bounded = [abs(x) <= np.finfo(dtype).max for x in (bounds.low, bounds.high)]
    low, high = (
        jnp.broadcast_to(np.where(is_bound, x, 0).astype(dtype), shape)
        for is_bound, x in zip(bounded, (bounds.low, bounds.high), strict=True)
    )
    u = jax.random.uniform(key, shape, dtype, minval=np.finfo(dtype).epsneg)
    between = jnp.clip(low * (1 - u) + high * u, low, high)  # `high - low` could overflow.
    if np.all(bounded):
        return between
    below, above = (np.broadcast_to(x, shape) for x in bounded)
    tail, normal = -jnp.log(u), jax.scipy.special.ndtri(u.astype(float)).astype(dtype)
    return jnp.select([below & above, below, above], [between, low + tail, high - tail], normal)
