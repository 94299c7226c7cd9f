"""`random_policy`: uniform actions, as for a warm-up or a baseline."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay.policies.spaces import Bounds, action_bounds, possible_agents
from jaxreplay.records import PyTree


def random_policy(action_space: Any) -> Callable[[PyTree, PyTree, Array], tuple[PyTree, None]]:
    """Returns a jittable policy that samples each action uniformly, and ignores its `params`.

    Where the observation has an `action_mask`, as a key or a field, a `Discrete` action is one of
    those available. As in Gymnasium, a float with no bounds is sampled from a normal
    distribution, and a float with one bound from an exponential one.

    Args:
        action_space: One env's Gymnasium space, such as `envs.single_action_space`, or a dm_env
            `action_spec()`. For PettingZoo, the method `env.action_space` itself, or the one space
            that all agents have.

    Example:
        >>> import gymnasium
        >>> envs = gymnasium.make_vec("Pendulum-v1", 4)
        >>> with rp.Collector(envs, rp.random_policy(envs.single_action_space)) as collector:
        ...     action = collector.collect(None, 8).action
        >>> action.shape, bool((abs(action) <= 2).all())
        ((8, 4, 1), True)
    """
    leaves, treedef = jax.tree.flatten(action_bounds("random_policy", action_space))
    return RandomPolicy(tuple(leaves), treedef, possible_agents(action_space) is not None)


@dataclasses.dataclass(frozen=True)
class RandomPolicy:
    """A uniform policy. Those of equal spaces compare equal, and so share a compiled program."""

    bounds: tuple[Bounds, ...]
    treedef: Any
    has_agent_axis: bool

    def __call__(self, params: PyTree, obs: PyTree, key: Array) -> tuple[PyTree, None]:
        batch = jax.tree.leaves(obs)[0].shape[:1]
        if not isinstance(obs, Mapping):
            return _sample_action(self, batch, getattr(obs, "action_mask", None), key), None
        if {"observation", "active"} <= obs.keys() and not self.has_agent_axis:
            batch = obs["active"].shape
        return _sample_action(self, batch, obs.get("action_mask"), key), None


@functools.partial(jax.jit, static_argnums=(0, 1))
def _sample_action(policy: RandomPolicy, batch: tuple[int, ...], mask: Any, key: Array) -> PyTree:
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
        (_sample_floats if bounds.dtype.kind == "f" else _sample_integers)(bounds, batch, key)
        for bounds, key in zip(policy.bounds, keys, strict=True)
    )


def _device_dtype(bounds: Bounds) -> np.dtype:
    return np.dtype(jax.dtypes.canonicalize_dtype(bounds.dtype))


def _sample_integers(bounds: Bounds, batch: tuple[int, ...], key: Array) -> Array:
    dtype = _device_dtype(bounds)
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    # `randint` leaves out its upper bound, which must itself fit 32 bits.
    least, most = max(least, -(2**31)), min(most, 2**31 - 2)
    low, high = (np.clip(x + 0.0, least, most).astype(np.int32) for x in (bounds.low, bounds.high))
    shape = batch + bounds.shape
    low, high = jnp.broadcast_to(low, shape), jnp.broadcast_to(high + 1, shape)
    return jax.random.randint(key, shape, low, high, np.int32).astype(dtype)


def _sample_floats(bounds: Bounds, batch: tuple[int, ...], key: Array) -> Array:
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
