"""Reading the steps of a batch of envs that reset themselves, in each of Gymnasium's modes."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxreplay.host.envs.answers import check_step_result, read_flags, read_reward
from jaxreplay.host.envs.base import NO_INFOS, ResetResult, StepResult
from jaxreplay.host.envs.final_infos import final_infos, split_infos
from jaxreplay.host.infos import EnvInfos
from jaxreplay.host.spaces import Leaves, SpaceLayout

_SUSPICIOUS = 4
"""How many episodes must end on the next one's first observation before that is a warning."""


def autoreset_mode(envs: Any) -> str:
    """The name of the `AutoresetMode` that `envs` must declare."""
    from gymnasium.vector import AutoresetMode

    # The attribute comes first because instances of one class may share their metadata.
    mode = getattr(getattr(envs, "unwrapped", envs), "autoreset_mode", None)
    mode = mode or (AutoresetMode.NEXT_STEP if is_functional(envs) else None)
    mode = mode or getattr(envs, "metadata", {}).get("autoreset_mode")
    if not any(mode in (known, known.value) for known in AutoresetMode):
        declared = "no autoreset mode" if mode is None else f"the unknown autoreset mode {mode!r}"
        raise ValueError(
            f"Collector: this {type(envs).__name__} declares {declared}, so its final "
            f"observations cannot be told from its first ones. Set {_mode_attribute(envs)} to "
            "'NextStep' if the step after an episode's last only resets the env; to 'SameStep' if "
            "the last step returns the next episode's first observation, and the final one in "
            "info['final_obs']; or to 'Disabled' if it waits for reset(options={'reset_mask': m})."
        )
    return AutoresetMode(mode).name


def _mode_attribute(envs: Any) -> str:
    return "envs.unwrapped.autoreset_mode" if hasattr(envs, "unwrapped") else "envs.autoreset_mode"


class Autoreset:
    """Turns what a vector env returns into `StepResult`s, whenever it is that its envs reset."""

    def __init__(
        self, envs: Any, mode: str, obs: SpaceLayout, num_envs: int, reward_shape: tuple[int, ...]
    ):
        self._envs, self._mode, self._obs, self._reward_shape = envs, mode, obs, reward_shape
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

    def step(
        self, result: Any, ids: np.ndarray | None = None, resets: EnvInfos | None = None
    ) -> StepResult:
        """Takes what `step` or `recv` returned, for all envs or for those of `ids`.

        Args:
            resets: As for `final_infos`.
        """
        raw_obs, reward, terminated, truncated, info = check_step_result(result)
        batch = self._ended.shape if ids is None else ids.shape
        obs = next_obs = self._obs.read(raw_obs, batch)
        reward = read_reward(reward, batch, self._reward_shape)
        terminated = read_flags(terminated, batch, "terminated")
        truncated = read_flags(truncated, batch, "truncated")
        done = np.logical_or(terminated, truncated)
        if ids is None:
            resetting = self._ended
        else:
            resetting, self._ended[ids] = self._ended[ids], done & (self._mode == "NEXT_STEP")

        ended = done
        if self._game is not None:
            # With `life_loss_info`, ALE sets `terminated` yet plays on. Its counters tell.
            rows, game = slice(None) if ids is None else ids, _game_start(info)
            new_game = game != self._game[rows]
            self._game[rows] = game
            resetting, ended = resetting & new_game, done & new_game

        finals = firsts = NO_INFOS
        if self._mode == "NEXT_STEP":
            if ids is None:
                self._ended = done
            if "final_obs" in info and ended.any():
                raise ValueError(
                    "Collector: the env's autoreset mode is NEXT_STEP, but its info has a "
                    "'final_obs', as only an env that resets in the same step gives. Set "
                    f"{_mode_attribute(self._envs)} = 'SameStep', or drop that key."
                )
        elif ended.any():
            if self._mode == "SAME_STEP":
                next_obs = self._with_final_obs(obs, ended, info)
                finals = final_infos(info, ended, resets)
            else:
                # The reset may clear the very arrays that the step returned.
                reward, terminated, truncated = map(np.copy, (reward, terminated, truncated))
                finals = split_infos(info, ended)
                obs, firsts = self._reset_some(next_obs, ended)
        flags = terminated, truncated, done | resetting, ~resetting
        return StepResult(obs, next_obs, reward, *flags, info, (), ids, finals, firsts)

    def _with_final_obs(self, obs: Leaves, ended: np.ndarray, info: Any) -> Leaves:
        if isinstance(info, list):  # As `DictInfoToList` makes it.
            finals: Any = [own.get("final_obs") for own in info]
        else:
            finals = info.get("final_obs", [None] * len(ended))
        if isinstance(finals, Mapping):  # A whole batch of a Dict space.
            finals = list(
                map(self._obs.treedef.unflatten, zip(*self._obs.parts(finals), strict=True))
            )
        next_obs = [leaf.copy() for leaf in obs]
        for i in ended.nonzero()[0]:
            if finals[i] is None:
                raise ValueError(
                    "Collector: the env's autoreset mode is SAME_STEP and an episode ended, but "
                    "its info has no 'final_obs', so that step's outcome is lost. Have the env put "
                    "a copy of its observations in info['final_obs'] before it resets, or remove "
                    "the wrapper that drops them."
                )
            for leaf, final in zip(next_obs, self._obs.read(finals[i]), strict=True):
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

    def _reset_some(self, next_obs: Leaves, ended: np.ndarray) -> tuple[Leaves, EnvInfos]:
        raw_obs, info = self._envs.reset(options={"reset_mask": ended.copy()})
        obs = self._obs.read(raw_obs, ended.shape)
        # A wrapper that keeps statistics or adds noise may show the other envs differently now.
        for leaf, before in zip(obs, next_obs, strict=True):
            leaf[~ended] = before[~ended]
        return obs, split_infos(info, ended)


def is_functional(envs: Any) -> bool:
    """Whether these are Gymnasium's own JAX envs, not all of which declare their mode."""
    return hasattr(getattr(envs, "unwrapped", envs), "func_env")


def _is_ale(envs: Any) -> bool:
    return hasattr(getattr(envs, "unwrapped", envs), "ale")


def _game_start(info: Any) -> np.ndarray:
    """The emulator frame at which each env's present game began."""
    return np.asarray(info["frame_number"] - info["episode_frame_number"])
