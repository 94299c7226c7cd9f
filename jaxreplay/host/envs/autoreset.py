"""Reads the steps of vector envs that reset themselves, in each of Gymnasium's autoreset modes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxreplay.host.envs.base import (
    NO_INFOS,
    EnvInfos,
    ResetResult,
    StepResult,
    check_step_result,
    env_info,
    read_flags,
    read_reward,
    wrapper_chain,
)
from jaxreplay.host.spaces import Leaves, SpaceLayout

_MODES_HELP = (
    "'NextStep' if the step after an episode's last only resets the env; 'SameStep' if the last "
    "step returns the next episode's first observation, and the final one in info['final_obs']; "
    "or 'Disabled' if the env waits for reset(options={'reset_mask': m})"
)


def declared_mode(envs: Any, given: Any, library_mode: str | None = None) -> str:
    """Returns the name of the envs' `AutoresetMode`. Raises if it is missing or ambiguous.

    Args:
        given: The user's `autoreset_mode=`.
        library_mode: The mode that the envs' library always uses, if there is one.
    """
    kind = type(envs).__name__
    own, given = _mode_name(_own_mode(envs) or library_mode), _mode_name(given)
    if own and given and own != given:
        raise ValueError(
            f"Collector: autoreset_mode is {given}, but this {kind} declares {own}. The argument "
            "does not change the envs: leave it out, and set the mode when you build them."
        )
    if not (mode := own or given):
        raise ValueError(
            f"Collector: this {kind} declares no autoreset mode, so it is unknown where its "
            f"episodes begin. Pass autoreset_mode={_MODES_HELP}."
        )
    if mode == "SAME_STEP":
        _refuse_observation_wrappers(envs)
    if mode == "DISABLED" and not given:
        _refuse_unknown_resets(envs)
    return mode


def _mode_name(mode: Any) -> str | None:
    from gymnasium.vector import AutoresetMode

    if mode is None:
        return None
    if not any(mode in (known, known.value) for known in AutoresetMode):
        raise ValueError(f"Collector: the autoreset_mode is {mode!r}, but must be {_MODES_HELP}.")
    return AutoresetMode(mode).name


def _own_mode(envs: Any) -> Any:
    """Returns the mode of the outermost wrapper that changes it, or else that of the env."""
    from gymnasium.vector import VectorWrapper

    while isinstance(envs, VectorWrapper):
        if _in_metadata(envs) not in (None, _in_metadata(envs.env)):
            return _in_metadata(envs)
        envs = envs.env
    # The attribute comes before the metadata, which instances of one class may share.
    return getattr(getattr(envs, "unwrapped", envs), "autoreset_mode", None) or _in_metadata(envs)


def _in_metadata(envs: Any) -> Any:
    from gymnasium.vector import VectorEnv

    metadata = getattr(envs, "metadata", {})
    # ALE writes its mode into the dict that every env with no metadata of its own inherits.
    return None if metadata is VectorEnv.metadata else metadata.get("autoreset_mode")


def _refuse_unknown_resets(envs: Any) -> None:
    """Raises for a wrapper whose `reset` may ignore the mask and clear every env's state."""
    from gymnasium.vector import VectorWrapper

    for layer in wrapper_chain(envs):
        if isinstance(layer, VectorWrapper) and not layer.reset.__module__.startswith("gymnasium."):
            raise ValueError(
                f"Collector: {type(layer).__name__} has a reset of its own, which in DISABLED mode "
                "is called whenever one env ends, and may clear its state for the other envs. "
                "Build the envs with autoreset_mode='NextStep'. Or, if it resets only the envs of "
                "options['reset_mask'], pass autoreset_mode='Disabled' to the Collector."
            )


def _refuse_observation_wrappers(envs: Any) -> None:
    from gymnasium.vector import VectorObservationWrapper

    for layer in wrapper_chain(envs):
        resets_at_once = _mode_name(_own_mode(layer)) in (None, "SAME_STEP")
        if resets_at_once and isinstance(layer, VectorObservationWrapper):
            raise ValueError(
                f"Collector: {type(layer).__name__} changes the observations of envs in SAME_STEP "
                "mode, but not their info['final_obs']. Build the envs with "
                "autoreset_mode='NextStep', or change the observations in the policy."
            )


class Autoreset:
    """Converts what a vector env returns to `StepResult`s, in any autoreset mode."""

    def __init__(
        self,
        envs: Any,
        mode: str,
        obs: SpaceLayout,
        num_envs: int,
        reward_shape: tuple[int, ...],
    ):
        self._envs, self._obs, self._reward_shape = envs, obs, reward_shape
        self._mode = mode
        self._ended = np.zeros(num_envs, bool)
        self._game: np.ndarray | None = None
        self._is_wrapped = getattr(envs, "unwrapped", envs) is not envs
        self._reset_keys: set[Any] = set()

    def start(self, obs: Any, info: Any, ids: np.ndarray | None = None) -> ResetResult:
        """Reads what `reset` returned. A pool's other envs will return their resets later."""
        rows = slice(None) if ids is None else ids
        self._ended = np.ones_like(self._ended)
        self._ended[rows] = False
        self._game = None
        self._reset_keys.update(*(info if isinstance(info, list) else [info]))
        if _is_ale(self._envs):
            self._game = np.full(self._ended.shape, -1, np.int64)
            self._game[rows] = _game_start(info)
        return ResetResult(self._obs.read(obs, self._ended[rows].shape), info, ids)

    def step(self, result: Any, ids: np.ndarray | None = None) -> StepResult:
        """Reads what `step` or `recv` returned, for all envs or for those of `ids`."""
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
            # With `life_loss_info`, ALE sets `terminated` mid-game. Its frame counters show that.
            rows, game = slice(None) if ids is None else ids, _game_start(info)
            new_game = game != self._game[rows]
            self._game[rows] = game
            resetting, ended = resetting & new_game, done & new_game

        finals = firsts = NO_INFOS
        if self._mode == "NEXT_STEP":
            if ids is None:
                self._ended = done
        elif ended.any():
            if self._mode == "SAME_STEP":
                next_obs = self._with_final_obs(obs, ended, info)
                finals = self._final_infos(info, ended)
            else:
                # The reset may overwrite the arrays that the step returned.
                reward, terminated, truncated = map(np.copy, (reward, terminated, truncated))
                finals = _split_infos(info, ended)
                obs, firsts = self._reset_ended(next_obs, ended)
        flags = terminated, truncated, done | resetting, ~resetting
        if self._mode == "NEXT_STEP" and "final_obs" in info:
            self._check_no_reset_yet(obs, done, info)
        return StepResult(obs, next_obs, reward, *flags, info, (), ids, finals, firsts)

    def _final_obs(self, info: Any, batch_size: int) -> Any:
        """Returns each env's entry of `info["final_obs"]`, or `None` where it has none."""
        if isinstance(info, list):  # As `DictInfoToList` makes it.
            return [own.get("final_obs") for own in info]
        finals, layout = info.get("final_obs"), self._obs
        if isinstance(finals, Mapping):  # A whole batch of a Dict space.
            return list(map(layout.treedef.unflatten, zip(*layout.parts(finals), strict=True)))
        return [None] * batch_size if finals is None else finals

    def _check_no_reset_yet(self, obs: Leaves, done: np.ndarray, info: Any) -> None:
        finals = self._final_obs(info, len(done))
        for i in done.nonzero()[0]:
            pairs = () if finals[i] is None else zip(obs, self._obs.read(finals[i]), strict=True)
            if any(leaf[i].tobytes() != final.tobytes() for leaf, final in pairs):
                raise ValueError(
                    "Collector: the autoreset mode is declared as NEXT_STEP, but an episode's last "
                    f"observation differs from its info['final_obs']. Declare {_MODES_HELP}."
                )

    def _with_final_obs(self, obs: Leaves, ended: np.ndarray, info: Any) -> Leaves:
        finals = self._final_obs(info, len(ended))
        next_obs = [leaf.copy() for leaf in obs]
        for i in ended.nonzero()[0]:
            if finals[i] is None:
                raise ValueError(
                    "Collector: the env's autoreset mode is SAME_STEP and an episode ended, but "
                    "its info has no 'final_obs', so the final observation is lost. Have the env "
                    "put a copy of its observations in info['final_obs'] before it resets, or "
                    "remove the wrapper that drops them."
                )
            for leaf, final in zip(next_obs, self._obs.read(finals[i]), strict=True):
                leaf[i] = final
        return next_obs

    def _final_infos(self, info: Any, ended: np.ndarray) -> EnvInfos:
        """Returns the info of each ended env's last step, in SAME_STEP mode.

        That is `info["final_info"]`, plus the entries that vector wrappers added beside it. The
        reset's entries lie there too, and are recognised by their mask of envs. A wrapper may mask
        its own entries too, so under a wrapper only keys that `reset` also returns are left out.
        """

        def is_of_reset(key: Any) -> bool:
            is_masked = isinstance(info, list) or f"_{key}" in info
            return is_masked and (key in self._reset_keys or not self._is_wrapped)

        found = {}
        for row, outer in _split_infos(info, ended).items():
            if "final_info" in outer:
                own = outer.pop("final_info") or {}
                added = {k: v for k, v in outer.items() if k != "final_obs" and not is_of_reset(k)}
                found[row] = added | own
        return found

    def _reset_ended(self, next_obs: Leaves, ended: np.ndarray) -> tuple[Leaves, EnvInfos]:
        with _preserving_statistics(self._envs, ~ended):
            raw_obs, info = self._envs.reset(options={"reset_mask": ended.copy()})
        obs = self._obs.read(raw_obs, ended.shape)
        # A wrapper that keeps statistics or adds noise may have changed the other envs' obs.
        for leaf, before in zip(obs, next_obs, strict=True):
            leaf[~ended] = before[~ended]
        return obs, _split_infos(info, ended)


@contextlib.contextmanager
def _preserving_statistics(envs: Any, running: np.ndarray) -> Iterator[None]:
    """Restores the running envs' statistics, which Gymnasium's wrappers clear at any reset."""
    from gymnasium.wrappers.vector import NormalizeReward, RecordEpisodeStatistics

    sums = {
        NormalizeReward: ["accumulated_reward"],
        RecordEpisodeStatistics: ["episode_returns", "episode_lengths", "episode_start_times"],
    }
    kept = [
        (layer, name, getattr(layer, name)[running])
        for layer in wrapper_chain(envs)
        for kind, names in sums.items()
        if isinstance(layer, kind)
        for name in names
    ]
    yield
    for layer, name, values in kept:
        getattr(layer, name)[running] = values


def _split_infos(info: Any, ended: np.ndarray) -> EnvInfos:
    return {row: env_info(info, row, len(ended)) for row in ended.nonzero()[0].tolist()}


def _is_ale(envs: Any) -> bool:
    return hasattr(getattr(envs, "unwrapped", envs), "ale")


def _game_start(info: Any) -> np.ndarray:
    """Returns the emulator frame at which each env's current game began."""
    return np.asarray(info["frame_number"] - info["episode_frame_number"])
