"""The adapter for env pools with `send` and `recv`, such as ALE's and envpool's."""

from __future__ import annotations

import inspect
import weakref
from typing import Any

import jax
import numpy as np

from jaxreplay.backend.signals import SignalsHeld
from jaxreplay.host.envs.autoreset import Autoreset, declared_mode
from jaxreplay.host.envs.base import EnvSource, ResetResult, StepResult, usage_of
from jaxreplay.host.spaces import Channels, Leaves, SpaceLayout
from jaxreplay.policies.spaces import action_bounds, gymnasium_specs


class AsyncPool(EnvSource):
    """Envs that step on threads. Each step returns the first `batch_size` envs to finish."""

    def __init__(self, envs: Any, channels: Channels, autoreset_mode: Any):
        base = getattr(envs, "unwrapped", envs)
        if not hasattr(envs, "observation_space"):
            raise TypeError(
                "Collector: this pool has no observation_space, but it needs Gymnasium's API. "
                "With envpool, build it with env_type='gymnasium'."
            )
        self._envs, self._base, self._usage = envs, base, usage_of(base)
        self._is_envpool = isinstance(getattr(base, "config", None), dict)
        sizes = base.config if self._is_envpool else {}
        self.num_envs = sizes.get("num_envs") or base.num_envs
        self.batch_size = sizes.get("batch_size") or getattr(base, "batch_size", 0) or self.num_envs
        obs_space, action_space = (
            _single_space(envs, "observation_space"),
            _single_space(envs, "action_space"),
        )
        self.obs = SpaceLayout(gymnasium_specs(obs_space, "obs"), "obs", channels)
        self.action = SpaceLayout(gymnasium_specs(action_space, "action"), "action")
        self.optional_fields = {}
        bounds = jax.tree.leaves(action_bounds("Collector", action_space))
        self._discrete_bounds = [
            (i, x.low, x.high) for i, x in enumerate(bounds) if x.dtype.kind in "iu"
        ]
        mode = declared_mode(envs, autoreset_mode, "NextStep" if self._is_envpool else None)
        self._autoreset = Autoreset(envs, mode, self.obs, self.num_envs, reward_shape=())
        # If a wrapper only forwards `send`, calling that would skip the wrapper's `step`.
        self._steps_through_wrapper = envs is not base and not hasattr(type(envs), "send")
        if self._steps_through_wrapper and self._is_envpool and self.batch_size < self.num_envs:
            raise TypeError(
                f"Collector: this asynchronous envpool is wrapped in {type(envs).__name__}, whose "
                "step cannot say which envs its actions are for. Pass envs.unwrapped, or build "
                "the pool with batch_size equal to num_envs."
            )
        self._fixed_seed = sizes.get("seed")
        self._takes_ids = (
            not self._steps_through_wrapper and len(inspect.signature(envs.send).parameters) > 1
        )
        self._ids = np.arange(self.num_envs, dtype=np.int32)
        self._awaiting_recv = False

    def can_reset(self) -> bool:
        # ALE would mix the pending steps into the new episodes, and then crash the process.
        return not self._usage.has_pending_steps

    def fixed_seed(self) -> int | None:
        return self._fixed_seed if isinstance(self._fixed_seed, int) else None

    def reset(self, seed: int | None) -> ResetResult:
        if self.batch_size < self.num_envs:
            self._usage.has_pending_steps = True
            # The pool may outlive this collector, so the usage must last until the pool is freed.
            weakref.finalize(self._base, lambda usage: None, self._usage)
        if not (self._is_envpool or self.can_reset()):
            self._fixed_seed = seed
        with SignalsHeld():
            if self._awaiting_recv:
                self._receive()
            # envpool can be seeded only when it is built.
            obs, info = self._envs.reset() if self._is_envpool else self._envs.reset(seed=seed)
            self._latest = self._autoreset.start(obs, info, self._read_ids(info))
        return self._latest

    def step(self, action: Leaves) -> StepResult:
        # On an action outside the space, native code may hang or read out of bounds.
        for i, low, high in self._discrete_bounds:
            if (outside := (action[i] < low) | (action[i] > high)).any():
                raise ValueError(
                    f"Collector: the policy's {self.action.names[i]} is {action[i][outside][0]}, "
                    f"but the envs take {low} to {high}. Make the policy choose from "
                    "envs.single_action_space."
                )
        actions = self.action.for_env(action)
        with SignalsHeld():  # A result lost to an interrupt cannot be received again.
            if self._steps_through_wrapper:
                return self._read(self._envs.step(actions))
            self._envs.send(*((actions, self._ids) if self._takes_ids else (actions,)))
            self._awaiting_recv = True
            return self._receive()

    def recover(self) -> ResetResult:
        if self.batch_size == self.num_envs:
            return self.reset(None)
        with SignalsHeld():
            if self._awaiting_recv:
                self._receive()
        # If the last result failed its checks, its envs act once on stale observations. That step
        # is dropped, like all the other pending ones.
        return self._latest._replace(ids=self._ids)

    def close(self) -> None:
        if hasattr(self._envs, "close"):
            self._envs.close()

    def _receive(self) -> StepResult:
        result = self._envs.recv()
        self._awaiting_recv = False
        return self._read(result)

    def _read(self, result: tuple[Any, ...]) -> StepResult:
        step = self._autoreset.step(result, self._read_ids(result[-1]))
        self._latest = ResetResult(step.obs, step.info, step.ids)
        return step

    def _read_ids(self, info: Any) -> np.ndarray | None:
        if self.batch_size == self.num_envs:
            if "env_id" in info and (info["env_id"] != self._ids).any():
                raise ValueError(
                    f"Collector: the pool returned its envs in the order {info['env_id']}, but a "
                    "batch of all envs must be in order. Sort it by env_id in recv."
                )
            return None
        if "env_id" not in info:
            raise ValueError(
                f"Collector: the pool's info has keys {list(info)}, but needs 'env_id' to say "
                "which envs each result is from. Remove the wrapper that drops it."
            )
        self._ids = np.array(info["env_id"], np.int32)
        return self._ids


def _single_space(envs: Any, space: str) -> Any:
    """Returns one env's space. Older envpools give it without the `single_` prefix."""
    return getattr(envs, f"single_{space}" if hasattr(envs, f"single_{space}") else space)
