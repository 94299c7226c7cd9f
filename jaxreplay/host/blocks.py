"""The block into which a collector writes its steps, and the transfer of large observations."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.backend.memory import default_device
from jaxreplay.backend.versions import no_mesh, single_device_sharding
from jaxreplay.core.blocks import Unpacker, row_dtype, unpacker_for
from jaxreplay.host.envs.base import StepResult
from jaxreplay.host.spaces import Leaves, stored_dtype
from jaxreplay.records import PyTree, Trajectory, Transition
from jaxreplay.validation.casting import to_stored


class BlockLayout:
    """The columns of a block. They are declared with `add`, in the order that rows list them.

    Attributes:
        names: A `Trajectory` that has the name of each leaf's column.
        valid: The name of that column, as is `first`.
    """

    def __init__(self, num_envs: int):
        self._num_envs = num_envs
        self._columns: list[tuple[np.dtype, tuple[int, ...]]] = []

    def add(self, example: PyTree) -> PyTree:
        """Adds a column per leaf of one env's `example`. Returns their names, in its structure."""

        def column(leaf: np.ndarray) -> str:
            self._columns.append((stored_dtype(leaf.dtype), (self._num_envs, *leaf.shape)))
            return str(len(self._columns) - 1)

        return jax.tree.map(column, example)

    def finish(self, names: Trajectory) -> None:
        """Fixes the layout. `names` says which column is which leaf of a trajectory."""
        self.dtype, self.names = row_dtype(self._columns), names
        paths = jax.tree.leaves_with_path(names)
        self._labels = {name: jax.tree_util.keystr(path)[1:] for path, name in paths}
        self.valid, self.first = names.valid, names.first
        self._names = jax.tree.leaves(names)
        self.treedef: Any = jax.tree.structure(names)
        self.can_unpack = all(dtype.kind in "biuf" for dtype, _ in self._columns)
        self._unpackers: dict[Any, Callable[[np.ndarray], Trajectory]] = {}

    def example(self) -> Transition:
        """Zeros for one step of one env."""
        columns = (self._columns[int(name)] for name in self._names)
        zeros: Trajectory = self.treedef.unflatten([np.zeros(s[1:], d) for d, s in columns])
        return zeros.transitions()

    def empty(self, num_steps: int) -> np.ndarray:
        """A block of zeros. It must be new each time, as a device may alias it."""
        return np.zeros(num_steps, self.dtype)

    @np.errstate(over="raise")  # Several times quicker than looking at the values.
    def write(self, block: np.ndarray, t: int, row: tuple[Any, ...]) -> None:
        """Writes one row. It raises if a finite value would become infinite."""
        try:
            block[t] = row
        except FloatingPointError:
            block[t] = tuple(self.rounded(i, leaf) for i, leaf in enumerate(row))

    def rounded(self, column: int, leaf: Any) -> np.ndarray:
        """`leaf` on the host; for a column of floats, in its dtype, if the values fit that."""
        array, (dtype, _) = np.asarray(leaf), self._columns[column]
        if dtype.kind != "f" or array.dtype == dtype:
            return array
        return to_stored(f"Collector: a step's {self._labels[str(column)]}", array, dtype)

    def leaves(self, block: np.ndarray, time_axis: bool) -> Leaves:
        """The trajectory's leaves `[T, N, ...]`. Without `time_axis`, those of the first row."""
        if time_axis:
            return [np.ascontiguousarray(block[name]) for name in self._names]
        return [block[name][0] for name in self._names]

    def unpacker(self, device: Any) -> Callable[[np.ndarray], Trajectory]:
        """A jitted function from a block's words to its trajectory on `device`, by one transfer.

        `jit` moves a NumPy argument several times quicker than `device_put` does.
        """
        if device not in self._unpackers:
            self._unpackers[device] = _jitted(
                unpacker_for(self.dtype, tuple(self._names), self.treedef), device
            )
        return self._unpackers[device]


@functools.lru_cache(maxsize=64)
def _jitted(unpacker: Unpacker, device: Any) -> Callable[[np.ndarray], Trajectory]:
    placed: Any = {} if device is None else {"in_shardings": single_device_sharding(device)}
    return jax.jit(unpacker, **placed)


Sent: TypeAlias = list[Any]

_STEPS_PER_STACK = 32
"""More would save few dispatches, and make a program with as many arguments slow to compile."""


class ObsSender:
    """Sends each large observation to the device once, for the policy, `obs` and `next_obs`.

    Attributes:
        serves_policy: The copies are on the default device, and not committed to it, so they do
            not decide where the policy runs.
    """

    def __init__(self, device: Any):
        self._device, self.serves_policy = device, device in (None, default_device())
        self._target = None if self.serves_policy else device
        # A CPU's programs read an aligned NumPy array in place, so nothing need be sent.
        self._in_place = self.serves_policy and reads_host_memory()
        self._latest: tuple[Leaves, Sent] = [], []
        self.begin()

    def begin(self) -> None:
        """Starts a call."""
        self._steps: list[tuple[Sent, Sent]] = []
        self._stacks: list[tuple[Sent, Sent]] = []

    def send(self, obs: Leaves) -> Sent:
        """`obs` on the device. The latest list is not sent again."""
        if self._in_place:
            return obs
        if obs is not self._latest[0]:
            with mesh_hidden_for(self._device):
                self._latest = obs, jax.device_put(obs, self._target)
        return self._latest[1]

    def send_next(self, step: StepResult) -> Sent:
        """`step.next_obs` on the device: `step.obs`, but for the few envs that were reset."""
        following = self.send(step.obs)
        if step.obs is step.next_obs:
            return following
        if self._in_place:
            return step.next_obs
        (rows,) = step.restarts.nonzero()
        # Repeating rows up to a power of two keeps the compilations few.
        count = min(1 << (len(rows) - 1).bit_length(), len(step.restarts))
        rows = np.resize(rows, count).astype(np.int32)
        with mesh_hidden_for(self._device):
            return _with_rows(following, rows, [leaf[rows] for leaf in step.next_obs])

    def append(self, obs: Sent, next_obs: Sent) -> None:
        """Adds the call's next step."""
        if len(self._steps) == _STEPS_PER_STACK:
            with mesh_hidden_for(self._device):
                self._stacks.append(_stacked(self._steps))
            self._steps = []
        self._steps.append((obs, next_obs))

    def pop(self) -> tuple[Sent, Sent]:
        """Takes out the oldest step's `obs` and `next_obs`, which nobody may donate."""
        return self._steps.pop(0)

    def take(self, num_steps: int, time_axis: bool) -> tuple[Sent, Sent]:
        """The call's first `obs` and `next_obs`, in new arrays, which the user may donate."""
        steps, stacks = self._steps, self._stacks
        self.begin()
        with mesh_hidden_for(self._device):
            last = _stacked(steps) if time_axis else _copied(steps[0])
            taken = _joined([*stacks, last]) if stacks else last
            if len(stacks) * _STEPS_PER_STACK + len(steps) > num_steps:
                taken = jax.tree.map(lambda leaf: leaf[:num_steps], taken)
            return taken if self._device is None else jax.device_put(taken, self._device)


def reads_host_memory() -> bool:
    """Whether the default device does."""
    return bool(default_device().platform == "cpu")


def mesh_hidden_for(device: Any) -> contextlib.AbstractContextManager[Any]:
    """Hides the user's mesh if there is a `device`, as `jit` refuses one device under a mesh."""
    return contextlib.nullcontext() if device is None else no_mesh()


@jax.jit
def _with_rows(leaves: Sent, rows: jax.Array, values: Sent) -> Sent:
    return [leaf.at[rows].set(value) for leaf, value in zip(leaves, values, strict=True)]


@jax.jit
def _copied(step: tuple[Sent, Sent]) -> tuple[Sent, Sent]:
    return jax.tree.map(jnp.copy, step)


@jax.jit
def _stacked(steps: list[tuple[Sent, Sent]]) -> tuple[Sent, Sent]:
    return _joined(jax.tree.map(lambda leaf: leaf[None], steps))


@jax.jit
def _joined(stacks: list[tuple[Sent, Sent]]) -> tuple[Sent, Sent]:
    return jax.tree.map(lambda *leaves: jax.lax.concatenate(leaves, 0), *stacks)
