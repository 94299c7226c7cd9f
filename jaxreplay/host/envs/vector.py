"""Gymnasium vector envs, in each autoreset mode."""

from __future__ import annotations

import contextlib
import copy
import multiprocessing
import warnings
from typing import Any

import numpy as np

from jaxreplay.host.envs.base import EnvSource, ResetResult, StepResult
from jaxreplay.host.spaces import Channels, Leaves, SpaceLayout, convert, space_specs

_PATIENCE = 2.0
"""Seconds to wait for worker processes to finish a step that was interrupted."""

_SUSPICIOUS = 4
"""How many episodes must end on the next one's first observation before that is a warning."""


class Autoreset:
    """Turns what a vector env returns into `StepResult`s, whenever it is that its envs reset."""

    def __init__(self, envs: Any, obs: SpaceLayout, num_envs: int):
        from gymnasium.vector import AutoresetMode

        # The attribute comes first because instances of one class may share their metadata.
        mode = getattr(getattr(envs, "unwrapped", envs), "autoreset_mode", None)
        mode = mode or getattr(envs, "metadata", {}).get("autoreset_mode", "NextStep")
        self.mode = AutoresetMode(mode).name
        self._envs, self._obs = envs, obs
        self._ended = np.zeros(num_envs, bool)
        self._game: np.ndarray | None = None
        self._repeats = 0

    def start(self, obs: Any, info: Any, ids: np.ndarray | None = None) -> ResetResult:
        """Takes what `reset` returned. A pool's other envs will answer with a reset later."""
        rows = slice(None) if ids is None else ids
        self._ended = np.ones_like(self._ended)
        self._ended[rows] = False
        self._game = None
        if _is_ale(self._envs):
            self._game = np.full(self._ended.shape, -1, np.int64)
            self._game[rows] = _game_start(info)
        return ResetResult(self._obs.read(obs, self._ended[rows].shape), info, ids)

    def step(self, result: tuple[Any, ...], ids: np.ndarray | None = None) -> StepResult:
        """Takes what `step` or `recv` returned, for all envs or for those of `ids`."""
        raw_obs, reward, terminated, truncated, info = result
        batch = self._ended.shape if ids is None else ids.shape
        obs = next_obs = self._obs.read(raw_obs, batch)
        if not getattr(reward, "shape", 0) == batch == getattr(terminated, "shape", 0):
            reward = convert(reward, batch, np.dtype(float), "reward")
            terminated = convert(terminated, batch, np.dtype(bool), "terminated")
        done = np.logical_or(terminated, truncated)
        if ids is None:
            resetting = self._ended
        else:
            resetting, self._ended[ids] = self._ended[ids], done & (self.mode == "NEXT_STEP")

        ended = done
        if self._game is not None:
            # With `life_loss_info`, ALE sets `terminated` yet plays on. Its counters tell.
            rows, game = slice(None) if ids is None else ids, _game_start(info)
            new_game = game != self._game[rows]
            self._game[rows] = game
            resetting, ended = resetting & new_game, done & new_game

        if self.mode == "NEXT_STEP":
            if ids is None:
                self._ended = done
        elif ended.any():
            if self.mode == "SAME_STEP":
                next_obs = self._with_final_obs(obs, ended, info)
            else:
                # The reset may clear the very arrays that the step returned.
                reward, terminated, truncated = map(np.copy, (reward, terminated, truncated))
                obs = self._reset_some(next_obs, ended)
        restarts, valid = done | resetting, ~resetting
        return StepResult(
            obs, next_obs, reward, terminated, truncated, restarts, valid, info, (), ids
        )

    def _with_final_obs(self, obs: Leaves, ended: np.ndarray, info: Any) -> Leaves:
        if "final_obs" not in info:
            raise ValueError(
                "Collector: the env's autoreset mode is SAME_STEP and an episode ended, but its "
                "info has no 'final_obs'. Remove the wrapper that drops it, or use NEXT_STEP."
            )
        next_obs = [leaf.copy() for leaf in obs]
        for i in ended.nonzero()[0]:
            for leaf, final in zip(next_obs, self._obs.read(info["final_obs"][i]), strict=True):
                leaf[i] = final
            if self._repeats < _SUSPICIOUS:
                self._watch_for_overwrites([x[i] for x in next_obs], [x[i] for x in obs])
        return next_obs

    def _watch_for_overwrites(self, final: Leaves, first: Leaves) -> None:
        """Warns if a worker process overwrites final observations, where none can be copied."""
        if not any(x.ndim for x in final) or not all(map(np.array_equal, final, first)):
            self._repeats = _SUSPICIOUS
            return
        self._repeats += 1
        if self._repeats == _SUSPICIOUS:
            warnings.warn(
                "Collector: every final observation so far equals the next episode's first. If "
                "the env reuses its observation array, SAME_STEP mode has overwritten them: use "
                "NEXT_STEP, or make the env return a copy.",
                RuntimeWarning,
                stacklevel=2,
            )

    def _reset_some(self, next_obs: Leaves, ended: np.ndarray) -> Leaves:
        raw_obs, _ = self._envs.reset(options={"reset_mask": ended.copy()})
        obs = self._obs.read(raw_obs, ended.shape)
        # A wrapper that keeps statistics or adds noise may show the other envs differently now.
        for leaf, before in zip(obs, next_obs, strict=True):
            leaf[~ended] = before[~ended]
        return obs


def _is_ale(envs: Any) -> bool:
    return hasattr(getattr(envs, "unwrapped", envs), "ale")


def _game_start(info: Any) -> np.ndarray:
    """The emulator frame at which each env's present game began."""
    return np.asarray(info["frame_number"] - info["episode_frame_number"])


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
    """A `gymnasium.vector.VectorEnv`: sync, async or native."""

    def __init__(self, envs: Any, channels: Channels):
        from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

        self._envs = envs
        self.num_envs = self.batch_size = envs.num_envs
        self.obs = SpaceLayout(space_specs(envs.single_observation_space, "obs"), "obs", channels)
        self.action = SpaceLayout(space_specs(envs.single_action_space, "action"), "action")
        self.optional_fields = {}
        self._autoreset = Autoreset(envs, self.obs, self.num_envs)
        self._stepping = False
        base = getattr(envs, "unwrapped", None)
        self._workers: Any = base if isinstance(base, AsyncVectorEnv) else None
        at_risk = isinstance(base, SyncVectorEnv) and self._autoreset.mode == "SAME_STEP"
        self._members = envs.unwrapped.envs if at_risk else []
        self._keepers = [_CopyFinalObs(env) for env in self._members]

    def reset(self, seed: int | None) -> ResetResult:
        if self._stepping and not self._settle_workers():
            raise RuntimeError(
                "Collector: a worker process of this AsyncVectorEnv ended with the last error, "
                "so its env is gone. Close the collector and build new envs."
            )
        self._stepping = False
        return self._autoreset.start(*self._envs.reset(seed=seed))

    def step(self, action: Leaves) -> StepResult:
        self._stepping = True
        actions = self.action.for_env(action)
        result = self._step_keeping_final(actions) if self._keepers else self._envs.step(actions)
        self._stepping = False
        return self._autoreset.step(result)

    def close(self) -> None:
        if self._stepping and self._workers is not None:
            # A polite close would wait for answers that may never come.
            self._workers.close(terminate=True)
        self._envs.close()

    def _step_keeping_final(self, actions: Any) -> Any:
        base = self._envs.unwrapped
        try:
            base.envs = self._keepers
            return self._envs.step(actions)
        finally:
            base.envs = self._members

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
