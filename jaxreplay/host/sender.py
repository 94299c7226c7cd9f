"""Large observations, each sent to the device once: for the policy, as `obs` and as `next_obs`."""

from __future__ import annotations

import contextlib
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.backend.memory import default_device
from jaxreplay.backend.versions import no_mesh
from jaxreplay.host.envs.base import StepResult
from jaxreplay.host.spaces import Leaves

Sent: TypeAlias = list[Any]

_STEPS_PER_STACK = 32
"""More would save few dispatches, and make a program with as many arguments slow to compile."""


class ObsSender:
    """Sends each step's observations, and gathers a call's `obs` and `next_obs` on the device.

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
