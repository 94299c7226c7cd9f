"""Gymnasium vector envs: sync, async or native."""

from __future__ import annotations

import contextlib
import copy
import functools
import multiprocessing
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxreplay.host.envs.answers import reset_result, reward_shape
from jaxreplay.host.envs.autoreset import Autoreset, autoreset_mode, is_functional
from jaxreplay.host.envs.base import EnvSource, ResetResult, StepResult
from jaxreplay.host.envs.final_infos import reset_entries
from jaxreplay.host.spaces import Channels, Leaves, SpaceLayout, space_specs

_PATIENCE = 2.0
"""Seconds to wait for worker processes to finish a step that was interrupted."""


class _CopyFinalObs:
    """Wraps an env to copy its final observation, before a SAME_STEP reset overwrites it."""

    def __init__(self, env: Any):
        self._env = env

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def step(self, action: Any) -> tuple[Any, ...]:
        obs, reward, terminated, truncated, info = self._env.step(action)
        if terminated or truncated:
            obs = copy.deepcopy(obs)
        return obs, reward, terminated, truncated, info


class VectorEnvs(EnvSource):
    """A `gymnasium.vector.VectorEnv`."""

    def __init__(self, envs: Any, channels: Channels):
        from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

        self._envs, self._base = envs, getattr(envs, "unwrapped", None)
        self.num_envs = self.batch_size = envs.num_envs
        self.obs = SpaceLayout(space_specs(envs.single_observation_space, "obs"), "obs", channels)
        self.action = SpaceLayout(space_specs(envs.single_action_space, "action"), "action")
        self.optional_fields = {}
        self._mode = autoreset_mode(envs)
        self._is_new, self._stepping = True, False
        self._workers: Any = self._base if isinstance(self._base, AsyncVectorEnv) else None
        at_risk = isinstance(self._base, SyncVectorEnv) and self._mode == "SAME_STEP"
        self._keepers = [_CopyFinalObs(env) for env in envs.unwrapped.envs] if at_risk else []

    def reset(self, seed: int | None) -> ResetResult:
        if self._stepping and not self._settle_workers():
            raise RuntimeError(
                "Collector: a worker process of this AsyncVectorEnv ended with the last error, "
                "so its env is gone. Close the collector and build new envs."
            )
        if self._is_new:
            self.reward_shape = shape = reward_shape(self._envs, (self.num_envs,), seed)
            self._autoreset = Autoreset(self._envs, self._mode, self.obs, self.num_envs, shape)
            self._is_new = False
        if self._mode == "NEXT_STEP":
            self._drop_pending_autoresets()
        self._stepping = False
        return self._autoreset.start(*reset_result(self._envs, seed))

    def step(self, action: Leaves) -> StepResult:
        self._stepping = True
        actions = self.action.for_env(action)
        if self._mode == "SAME_STEP":
            result, resets = self._step_watching_resets(actions)
        else:
            result, resets = self._envs.step(actions), None
        self._stepping = False
        return self._autoreset.step(result, None, resets)

    def close(self) -> None:
        if self._stepping and self._workers is not None:
            # A polite close would wait for answers that may never come.
            self._workers.close(terminate=True)
        self._envs.close()

    def abort(self) -> None:
        for process in getattr(self._workers, "processes", ()):
            process.kill()

    def _step_watching_resets(self, actions: Any) -> tuple[Any, Any]:
        """Steps. Also returns the resets' infos, as they were before any vector wrapper's."""
        base: Any = self._base
        is_wrapped = base is not None and base is not self._envs
        resets: dict[int, Any] = {}

        def watched(step: Any, actions: Any) -> Any:
            *_, terminated, truncated, info = result = step(actions)
            resets.update(reset_entries(info, np.logical_or(terminated, truncated)))
            return result

        stand_ins: dict[str, Any] = {"envs": self._keepers} if self._keepers else {}
        if is_wrapped:
            stand_ins["step"] = functools.partial(watched, base.step)
        with _attributes_replaced(base, stand_ins):
            return self._envs.step(actions), resets if is_wrapped else None

    def _drop_pending_autoresets(self) -> None:
        """Two of Gymnasium's envs keep a due autoreset across `reset`, and so lose a step."""
        workers = self._workers
        if is_functional(self._envs):
            self._envs.unwrapped.prev_done = np.zeros(self.num_envs, bool)
        elif workers is not None and not workers.shared_memory:
            # Only a step clears a worker's flag, so take one in which `step` does nothing.
            obs, actions = (
                copy.deepcopy(space).sample()
                for space in (workers.single_observation_space, workers.action_space)
            )
            idle = obs, np.zeros(self.reward_shape)[()], False, False, {}  # type: ignore[var-annotated]
            self._stepping = True
            workers.call("__setattr__", "step", functools.partial(next, iter([idle])))
            workers.step(actions)
            workers.call("__delattr__", "step")

    def _settle_workers(self) -> bool:
        """Discards the answers to an interrupted step. Returns whether all workers live."""
        from gymnasium.error import NoAsyncCallError

        workers = self._workers
        if workers is None:
            return True
        if None in workers.parent_pipes or not all(p.is_alive() for p in workers.processes):
            return False
        with contextlib.suppress(NoAsyncCallError, multiprocessing.TimeoutError):
            workers.step_wait(timeout=_PATIENCE)
        for pipe in workers.parent_pipes:
            while pipe.poll():
                pipe.recv()
        return True


@contextlib.contextmanager
def _attributes_replaced(env: Any, stand_ins: dict[str, Any]) -> Iterator[None]:
    attributes = vars(env) if stand_ins else {}
    originals = {name: attributes[name] for name in stand_ins if name in attributes}
    try:
        attributes.update(stand_ins)
        yield
    finally:
        attributes.update(originals)
        for name in stand_ins.keys() - originals.keys():
            attributes.pop(name, None)
