"""Gymnasium vector envs: sync, async or native."""

from __future__ import annotations

import contextlib
import copy
import multiprocessing
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.host.envs.autoreset import Autoreset, declared_mode
from jaxreplay.host.envs.base import EnvSource, ResetResult, StepResult, reset_result, reward_shape
from jaxreplay.host.spaces import Channels, Leaves, SpaceLayout
from jaxreplay.policies.spaces import gymnasium_specs

# Gymnasium's own vector envs in JAX, such as `phys2d/CartPole-v1`.


def is_functional(envs: Any) -> bool:
    """Whether `envs` is one of them, or wraps one."""
    return hasattr(getattr(envs, "unwrapped", None), "func_env")


class FunctionalEnvs:
    """Wraps one, so that each env moves while another resets. Gymnasium's hold all still then."""

    def __init__(self, envs: Any):
        if envs is not envs.unwrapped:
            raise ValueError(
                f"Collector: a {type(envs.unwrapped).__name__} holds all its envs still while any "
                f"one resets, and {type(envs).__name__} would take that for their steps. Pass it "
                "without wrappers, or pass vectorization_mode='sync' to make_vec."
            )
        self._envs = envs

    def reset(self, *, seed: int | None) -> Any:
        self._envs.prev_done = jnp.zeros_like(self._envs.prev_done)  # Its `reset` leaves them due.
        return self._envs.reset(seed=seed)

    def step(self, actions: Any) -> Any:
        """Takes a step twice from one state, with the resets and without. Each env keeps one."""
        envs, due = self._envs, np.asarray(self._envs.prev_done)
        if due.all() or not due.any():
            return envs.step(actions)
        before, outcomes = (envs.state, envs.steps), []
        for resets in due, np.zeros_like(due):
            (envs.state, envs.steps), envs.prev_done = before, resets
            *answer, info = envs.step(actions)
            outcomes.append((answer, envs.state, envs.steps, envs.prev_done))

        def own(reset: jax.Array, moved: jax.Array) -> jax.Array:
            return jnp.where(due.reshape(-1, *[1] * (moved.ndim - 1)), reset, moved)

        answer, envs.state, envs.steps, envs.prev_done = jax.tree.map(own, *outcomes)
        return *answer, info


# Gymnasium vector envs: sync, async or native.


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

    def close(self) -> None:
        """The vector env that the user built closes the env."""


class VectorEnvs(EnvSource):
    """A `gymnasium.vector.VectorEnv`."""

    def __init__(self, envs: Any, channels: Channels, autoreset_mode: Any):
        from gymnasium.vector import AsyncVectorEnv

        base = getattr(envs, "unwrapped", None)
        self._given, self._envs = envs, _readable(envs, base)
        of_library = "NextStep" if is_functional(envs) else None
        self._mode = declared_mode(envs, autoreset_mode, of_library)
        self.num_envs = self.batch_size = envs.num_envs
        self.obs = SpaceLayout(
            gymnasium_specs(envs.single_observation_space, "obs"), "obs", channels
        )
        self.action = SpaceLayout(gymnasium_specs(envs.single_action_space, "action"), "action")
        self.optional_fields = {}
        self._is_new, self._stepping = True, False
        self._workers: Any = base if isinstance(base, AsyncVectorEnv) else None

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
        self._stepping = False
        return self._autoreset.start(*reset_result(self._envs, seed))

    def step(self, action: Leaves) -> StepResult:
        self._stepping = True
        result = self._envs.step(self.action.for_env(action))
        self._stepping = False
        return self._autoreset.step(result)

    def close(self) -> None:
        if self._stepping and self._workers is not None:
            # A polite close would wait for answers that may never come.
            self._workers.close(terminate=True)
        self._given.close()

    def abort(self) -> None:
        for process in getattr(self._workers, "processes", ()):
            process.kill()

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


def _readable(envs: Any, base: Any) -> Any:
    """What to step for `envs`. Refuses the settings in which Gymnasium itself loses steps."""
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
        own: Any = copy.copy(envs)
        own.envs = [_CopyFinalObs(env) for env in own.envs]
        return own
    if workers and base.autoreset_mode == AutoresetMode.NEXT_STEP and not workers.shared_memory:
        raise ValueError(
            "Collector: with shared_memory=False, an AsyncVectorEnv keeps a due autoreset across "
            "reset(), and then ignores an action. Build it with shared_memory=True, the default, "
            "or with autoreset_mode='Disabled'."
        )
    return envs
