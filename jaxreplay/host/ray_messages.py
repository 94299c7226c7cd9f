"""The form in which parameters and steps travel between the learner and a Ray worker."""

from __future__ import annotations

import functools
import pickle
import threading
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay.backend.devices import allowing_transfers
from jaxreplay.host.ray_cluster import import_ray, pickled
from jaxreplay.records import PyTree, Trajectory


class PickledParams(NamedTuple):
    """Parameters in two parts: their structure with its functions, and the other leaves.

    The structure seldom changes, so a worker keeps its copy. A function that it unpickled again
    would be a new one to `jit`, and each version would compile the policy again.
    """

    values: bytes
    structure: bytes
    """The parameters with 0 for each value. Not every library's treedef survives pickling."""

    @classmethod
    def of(cls, params: PyTree) -> PickledParams:
        """Pickles `params`."""
        values = [leaf for leaf in jax.tree.leaves(params) if not callable(leaf)]
        structure = jax.tree.map(lambda leaf: leaf if callable(leaf) else 0, params)
        with allowing_transfers():
            return cls(pickled("params", values), pickled("params", structure))

    def load(self) -> PyTree:
        """Returns the parameters, with JAX's arrays on this process's default device."""
        leaves, treedef = jax.tree.flatten(_load_structure(self.structure))
        values = pickle.loads(self.values)
        places = [i for i, leaf in enumerate(leaves) if type(leaf) is int]
        if len(places) != len(values):
            raise TypeError(
                f"RayCollector: params has {len(values)} leaves, but a worker finds "
                f"{len(places)}. A pytree class that the main script defines loses its "
                "registration when it is pickled. Define it in a module that the worker can import."
            )
        for place, value in zip(places, values, strict=True):
            leaves[place] = value
        return jax.tree.unflatten(treedef, leaves)


_load_structure = functools.lru_cache(maxsize=2)(pickle.loads)


class SharedParams:
    """One version of the parameters, which goes into Ray's object store when first needed."""

    def __init__(self, params: PyTree):
        self._params, self._lock = params, threading.Lock()
        self._reference: Any = None

    @functools.cached_property
    def pickled(self) -> PickledParams:
        """The parameters as they are sent."""
        return PickledParams.of(self._params)

    def reference(self) -> Any:
        """Returns Ray's reference to the `PickledParams`, the same for all workers."""
        with self._lock:
            if self._reference is None:
                self._reference = import_ray().put(self.pickled)
            return self._reference


class PackedSteps(NamedTuple):
    """Steps without the observations that repeat the `next_obs` before them.

    Attributes:
        steps: `[T, N, ...]`, with None for `obs`.
        is_new: For each leaf of `obs`, `[T, N]` bool: where it does not repeat, as after a reset.
        new_obs: For each leaf, its values at those steps.
    """

    steps: Trajectory
    is_new: list[np.ndarray]
    new_obs: list[np.ndarray]


class StepPacker:
    """Packs or unpacks one worker's rollouts. Both ends must see the same ones, in order.

    Observations are compared byte by byte, so unpacking is exact whatever the envs do.
    """

    def __init__(self) -> None:
        self._last_obs: list[np.ndarray] = []

    def pack(self, steps: Trajectory) -> PackedSteps:
        """Packs a trajectory of NumPy arrays."""
        obs, next_obs = jax.tree.leaves(steps.obs), jax.tree.leaves(steps.next_obs)
        is_new = [np.ones(leaf.shape[:2], bool) for leaf in obs]
        for i, mask in enumerate(is_new):
            mask[1:] = _differs(obs[i][1:], next_obs[i][:-1])
            if self._last_obs:
                mask[:1] = _differs(obs[i][:1], self._last_obs[i])
        self._last_obs = [leaf[-1:].copy() for leaf in next_obs]
        new_obs = [leaf[mask] for leaf, mask in zip(obs, is_new, strict=True)]
        return PackedSteps(steps.replace(obs=None), is_new, new_obs)

    def unpack(self, packed: PackedSteps) -> Trajectory:
        """Returns the trajectory in new arrays. Ray's are read-only, and pin its object store."""
        steps: Trajectory = jax.tree.map(np.array, packed.steps)
        next_obs, treedef = jax.tree.flatten(steps.next_obs)
        obs = [np.empty_like(leaf) for leaf in next_obs]
        for i, leaf in enumerate(obs):
            leaf[1:] = next_obs[i][:-1]
            if self._last_obs:
                leaf[:1] = self._last_obs[i]
            leaf[packed.is_new[i]] = packed.new_obs[i]
        self._last_obs = [leaf[-1:].copy() for leaf in next_obs]
        return steps.replace(obs=jax.tree.unflatten(treedef, obs))


def _differs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compares two arrays `[T, N, ...]`, and returns `[T, N]`. Bytes tell 0.0 from -0.0."""
    first, second = (np.ascontiguousarray(x)[..., None].view(np.uint8) for x in (first, second))
    return np.any(first != second, axis=tuple(range(2, first.ndim)))
