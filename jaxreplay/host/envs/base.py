"""The one interface behind which every env library sits."""

from __future__ import annotations

import abc
import types
from typing import Any, NamedTuple

import numpy as np

from jaxreplay.host.infos import EnvInfos
from jaxreplay.host.spaces import Leaves, SpaceLayout

NO_INFOS: EnvInfos = types.MappingProxyType({})


class ResetResult(NamedTuple):
    """First observations `[B, ...]`. `ids` names their envs, unless they are all, in order."""

    obs: Leaves
    info: Any
    ids: np.ndarray | None = None


class StepResult(NamedTuple):
    """What a batch of envs answered. Arrays are `[B, ...]`.

    Attributes:
        obs: What to act on next. It is the very list `next_obs` unless an env was reset.
        next_obs: What the action led to. Nobody writes either list's arrays again.
        restarts: The env's next step cannot continue this one, which ended or is not valid.
        valid: False where the env ignored the action and reset itself.
        info: A vector env's dict of arrays, or a list of one dict per env.
        optional: The values of the source's `optional_fields`.
        final_infos: The infos that go with `next_obs`, for envs whose part of `info` does not.
        reset_infos: The same for `obs`.
    """

    obs: Leaves
    next_obs: Leaves
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    restarts: np.ndarray
    valid: np.ndarray
    info: Any
    optional: tuple[np.ndarray, ...] = ()
    ids: np.ndarray | None = None
    final_infos: EnvInfos = NO_INFOS
    reset_infos: EnvInfos = NO_INFOS


class EnvSource(abc.ABC):
    """A batch of envs that reset themselves. Their shapes are known after the first `reset`.

    Attributes:
        batch_size: How many envs answer each step: fewer than `num_envs` in an asynchronous pool.
        optional_fields: One env's example of each further `Transition` field that it fills.
        agents: The names along the agent axis, if there is one.
    """

    num_envs: int
    batch_size: int
    obs: SpaceLayout
    action: SpaceLayout
    optional_fields: dict[str, np.ndarray]
    reward_shape: tuple[int, ...] = ()
    agents: tuple[Any, ...] | None = None

    @abc.abstractmethod
    def reset(self, seed: int | None) -> ResetResult:
        """Starts a new episode in every env; env `i` is seeded with `seed + i`."""

    @abc.abstractmethod
    def step(self, action: Leaves) -> StepResult:
        """Acts in the envs that answered last."""

    @abc.abstractmethod
    def close(self) -> None:
        """Releases the envs."""

    def abort(self) -> None:  # noqa: B027
        """Ends a step that hangs on another thread, if that can be done."""

    def can_reset(self) -> bool:
        """Whether `reset` may be called now."""
        return True

    def fixed_seed(self) -> int | None:
        """The first env's seed, if it is known and `reset` cannot change it."""
        return None

    def recover(self) -> ResetResult:
        """Something to act on after an error, which may have left a step half done."""
        return self.reset(None)
