"""The adapter for Gymnasium vector envs: sync, async or native."""

from __future__ import annotations

import contextlib
import copy
import multiprocessing
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.host.envs.autoreset import Autoreset, declared_mode
from jaxreplay.host.envs.base import EnvSource, ResetResult, StepResult, checked_reset, reward_shape
from jaxreplay.host.spaces import Channels, Leaves, SpaceLayout
from jaxreplay.policies.spaces import gymnasium_specs

_INTERRUPTED_STEP_TIMEOUT = 2.0
"""Seconds to wait for worker processes to finish a step that was interrupted."""


def is_functional(envs: Any) -> bool:
    """Returns whether `envs` is a Gymnasium vector env in JAX, such as `phys2d/CartPole-v1`."""
    return hasattr(getattr(envs, "unwrapped", None), "func_env")


class FunctionalEnvs:
    """Wraps a Gymnasium vector env in JAX, so that the other envs keep stepping while one resets.

    Gymnasium itself pauses all of them for that step.
    """

    def __init__(self, envs: Any):
        if envs is not envs.unwrapped:
            raise ValueError(
                f"Collector: a {type(envs.unwrapped).__name__} pauses all its envs while one "
                f"resets, and {type(envs).__name__} would count the pause as a step. Pass it "
                "without wrappers, or pass vectorization_mode='sync' to make_vec."
            )
        self._envs = envs

    def reset(self, *, seed: int | None) -> Any:
        self._envs.prev_done = jnp.zeros_like(self._envs.prev_done)  # `reset` does not clear it.
        return self._envs.reset(seed=seed)

    def step(self, actions: Any) -> Any:
        """Steps twice from one state, with and without the resets, and picks one result per env."""
        envs, due = self._envs, np.asarray(self._envs.prev_done)
        if due.all() or not due.any():
            return envs.step(actions)
        before, outcomes = (envs.state, envs.steps), []
        for resets in due, np.zeros_like(due):
            (envs.state, envs.steps), envs.prev_done = before, resets
            *result, info = envs.step(actions)
            outcomes.append((result, envs.state, envs.steps, envs.prev_done))

        def pick(reset: jax.Array, moved: jax.Array) -> jax.Array:
            return jnp.where(due.reshape(-1, *[1] * (moved.ndim - 1)), reset, moved)

        result, envs.state, envs.steps, envs.prev_done = jax.tree.map(pick, *outcomes)
        return *result, info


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

    def close(self) -> None:
        """Does nothing: the user's own vector env closes the env."""


class VectorEnvs(EnvSource):
    """Adapts a `gymnasium.vector.VectorEnv`."""

    def __init__(self, envs: Any, channels: Channels, autoreset_mode: Any):
        from gymnasium.vector import AsyncVectorEnv

        base = getattr(envs, "unwrapped", None)
        self._user_envs, self._envs = envs, _envs_to_step(envs, base)
        library_mode = "NextStep" if is_functional(envs) else None
        self._mode = declared_mode(envs, autoreset_mode, library_mode)
        self.num_envs = self.batch_size = envs.num_envs
        self.obs = SpaceLayout(
            gymnasium_specs(envs.single_observation_space, "obs"), "obs", channels
        )
        self.action = SpaceLayout(gymnasium_specs(envs.single_action_space, "action"), "action")
        self.optional_fields = {}
        self._is_new, self._stepping = True, False
        self._workers: Any = base if isinstance(base, AsyncVectorEnv) else None

    def reset(self, seed: int | None) -> ResetResult:
        if self._stepping and not self._drain_workers():
            raise RuntimeError(
                "Collector: a worker process of this AsyncVectorEnv died with the last error, "
                "so its env is gone. Close the collector and build new envs."
            )
        if self._is_new:
            self.reward_shape = shape = reward_shape(self._envs, (self.num_envs,), seed)
            self._autoreset = Autoreset(self._envs, self._mode, self.obs, self.num_envs, shape)
            self._is_new = False
        self._stepping = False
        return self._autoreset.start(*checked_reset(self._envs, seed))

    def step(self, action: Leaves) -> StepResult:
        self._stepping = True
        result = self._envs.step(self.action.for_env(action))
        self._stepping = False
        return self._autoreset.step(result)

    def close(self) -> None:
        if self._stepping and self._workers is not None:
            # A normal close would wait for results that may never come.
            self._workers.close(terminate=True)
        self._user_envs.close()

    def abort(self) -> None:
        for process in getattr(self._workers, "processes", ()):
            process.kill()

    def _drain_workers(self) -> bool:
        """Discards the results of an interrupted step. Returns whether all workers are alive."""
        from gymnasium.error import NoAsyncCallError

        workers = self._workers
        if workers is None:
            return True
        if None in workers.parent_pipes or not all(p.is_alive() for p in workers.processes):
            return False
        with contextlib.suppress(NoAsyncCallError, multiprocessing.TimeoutError):
            workers.step_wait(timeout=_INTERRUPTED_STEP_TIMEOUT)
        for pipe in workers.parent_pipes:
            while pipe.poll():
                pipe.recv()
        return True


def _envs_to_step(envs: Any, base: Any) -> Any:
    """Returns the vector env to step. Refuses the settings in which Gymnasium loses steps."""
    from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

    if is_functional(envs):
        return FunctionalEnvs(envs)
    if not isinstance(base, SyncVectorEnv | AsyncVectorEnv):
        return envs
    workers = base if isinstance(base, AsyncVectorEnv) else None
    if base.autoreset_mode == AutoresetMode.SAME_STEP:
        if workers or envs is not base:
            raise ValueError(
                "Collector: in SAME_STEP mode, Gymnasium resets an env before it copies the final "
                "observation, which is lost if the env reuses its array. That cannot be prevented "
                f"{'in worker processes' if workers else 'beneath a vector wrapper'}. Build the "
                "envs with autoreset_mode='NextStep', the default, or 'Disabled'."
            )
        copied: Any = copy.copy(envs)
        copied.envs = [_CopyFinalObs(env) for env in copied.envs]
        return copied
    if workers and base.autoreset_mode == AutoresetMode.NEXT_STEP and not workers.shared_memory:
        raise ValueError(
            "Collector: with shared_memory=False, an AsyncVectorEnv keeps a pending autoreset "
            "across reset(), and then ignores an action. Build it with shared_memory=True, the "
            "default, or with autoreset_mode='Disabled'."
        )
    return envs
