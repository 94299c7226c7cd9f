"""The recurrent state of a policy or a critic, kept on the host between steps."""

from typing import Any

import jax
import numpy as np

from jaxreplay.host.spaces import Leaves, stored_dtype
from jaxreplay.policies.outputs import check_initial_carry
from jaxreplay.records import PyTree


class Carry:
    """A recurrent state `[N, ...]`. With `initial=None` it has no leaves."""

    def __init__(self, initial: PyTree, num_envs: int, name: str):
        self.name, self.is_given = name, initial is not None
        check_initial_carry("Collector", name, initial, num_envs)
        leaves, treedef = jax.tree.flatten(initial)
        self.treedef: Any = treedef
        self._initial = []
        for leaf in leaves:
            array = np.array(leaf, stored_dtype(np.asarray(leaf).dtype))
            self._initial.append(np.broadcast_to(array, (num_envs, *array.shape[1:])).copy())
        self.leaves = self._initial

    def examples(self) -> dict[str, PyTree]:
        """What it adds to one env's `extras`."""
        example = self.treedef.unflatten([leaf[0] for leaf in self._initial])
        return {} if example is None else {self.name: example}

    def get(self, ids: np.ndarray | None) -> Leaves:
        """The rows of some envs, or of all."""
        return self.leaves if ids is None else [leaf[ids] for leaf in self.leaves]

    def set(self, ids: np.ndarray | None, rows: list[Any]) -> None:
        """Replaces rows. It writes no array in place, as a running computation may read it."""
        if ids is None:
            self.leaves = [
                np.asarray(x, old.dtype) for old, x in zip(self.leaves, rows, strict=True)
            ]
            return
        self.leaves = [leaf.copy() for leaf in self.leaves]
        for leaf, new in zip(self.leaves, rows, strict=True):
            leaf[ids] = new

    def restart(self, envs: np.ndarray) -> None:
        """Returns the envs of a mask `[N]` to the initial state."""
        if self.leaves and envs.any():
            self.set(envs, [leaf[envs] for leaf in self._initial])
