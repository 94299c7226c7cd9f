"""Batches of envs that reset themselves, in each of Gymnasium's autoreset modes."""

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

# The autoreset mode of a batch of envs, as the envs or the user declare it.


MODES = (
    "'NextStep' if the step after an episode's last only resets the env; 'SameStep' if the last "
    "step returns the next episode's first observation, and the final one in info['final_obs']; "
    "or 'Disabled' if the env waits for reset(options={'reset_mask': m})"
)


def declared_mode(envs: Any, given: Any, of_library: str | None = None) -> str:
    """The name of the `AutoresetMode`. Raises unless there is exactly one.

    Args:
        given: The user's `autoreset_mode=`.
        of_library: The one mode that these envs' library has.
    """
    kind = type(envs).__name__
    own, given = _name(_own_mode(envs) or of_library), _name(given)
    if own and given and own != given:
        raise ValueError(
            f"Collector: autoreset_mode is {given}, but this {kind} declares {own}. The argument "
            "changes no env: leave it out, and choose the mode when you build the envs."
        )
    if not (mode := own or given):
        raise ValueError(
            f"Collector: this {kind} declares no autoreset mode, so its steps could be read in "
            f"several ways. Pass autoreset_mode={MODES}."
        )
    if mode == "SAME_STEP":
        _refuse_observation_wrappers(envs)
    if mode == "DISABLED" and not given:
        _refuse_unknown_resets(envs)
    return mode


def _name(mode: Any) -> str | None:
    from gymnasium.vector import AutoresetMode

    if mode is None:
        return None
    if not any(mode in (known, known.value) for known in AutoresetMode):
        raise ValueError(f"Collector: the autoreset_mode is {mode!r}, but must be {MODES}.")
    return AutoresetMode(mode).name


def _own_mode(envs: Any) -> Any:
    """That of the outermost wrapper that declares another than what it wraps, or else the env's."""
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
    """A wrapper's `reset` may clear what it keeps for every env, whatever the mask."""
    from gymnasium.vector import VectorWrapper

    for layer in wrapper_chain(envs):
        if isinstance(layer, VectorWrapper) and not layer.reset.__module__.startswith("gymnasium."):
            raise ValueError(
                f"Collector: {type(layer).__name__} has a reset of its own, which in DISABLED mode "
                "is called whenever one env ends, and may clear what it keeps for the others. "
                "Build the envs with autoreset_mode='NextStep'. Or, if it resets only the envs of "
                "options['reset_mask'], pass autoreset_mode='Disabled' to the Collector."
            )


def _refuse_observation_wrappers(envs: Any) -> None:
    from gymnasium.vector import VectorObservationWrapper

    for layer in wrapper_chain(envs):
        resets_at_once = _name(_own_mode(layer)) in (None, "SAME_STEP")
        if resets_at_once and isinstance(layer, VectorObservationWrapper):
            raise ValueError(
                f"Collector: {type(layer).__name__} changes the observations of envs in SAME_STEP "
                "mode, but not their info['final_obs']. Build the envs with "
                "autoreset_mode='NextStep', or change the observations in the policy."
            )


# Reading the steps of a batch of envs that reset themselves, in each of Gymnasium's modes.


class Autoreset:
    """Turns what a vector env returns into `StepResult`s, whenever it is that its envs reset."""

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
        """Takes what `reset` returned. A pool's other envs will answer with a reset later."""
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
        """Takes what `step` or `recv` returned, for all envs or for those of `ids`."""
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
        elif ended.any():
            if self._mode == "SAME_STEP":
                next_obs = self._with_final_obs(obs, ended, info)
                finals = self._final_infos(info, ended)
            else:
                # The reset may clear the very arrays that the step returned.
                reward, terminated, truncated = map(np.copy, (reward, terminated, truncated))
                finals = _split_infos(info, ended)
                obs, firsts = self._reset_some(next_obs, ended)
        flags = terminated, truncated, done | resetting, ~resetting
        if self._mode == "NEXT_STEP" and "final_obs" in info:
            self._check_no_reset_yet(obs, done, info)
        return StepResult(obs, next_obs, reward, *flags, info, (), ids, finals, firsts)

    def _final_obs(self, info: Any, batch_size: int) -> Any:
        """Each env's entry of `info["final_obs"]`, or `None` where it has none."""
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
                    "Collector: the autoreset mode is declared as NEXT_STEP, but an episode ended "
                    f"on another observation than its info['final_obs']. Declare {MODES}."
                )

    def _with_final_obs(self, obs: Leaves, ended: np.ndarray, info: Any) -> Leaves:
        finals = self._final_obs(info, len(ended))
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
        return next_obs

    def _final_infos(self, info: Any, ended: np.ndarray) -> EnvInfos:
        """The info of each ended env's last step, in SAME_STEP mode.

        It is under `"final_info"`. Beside it lie the reset's entries, which come with a mask of
        envs. A wrapper may mask its own too, so under one they are those that `reset` also gives.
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

    def _reset_some(self, next_obs: Leaves, ended: np.ndarray) -> tuple[Leaves, EnvInfos]:
        with _keeping_sums(self._envs, ~ended):
            raw_obs, info = self._envs.reset(options={"reset_mask": ended.copy()})
        obs = self._obs.read(raw_obs, ended.shape)
        # A wrapper that keeps statistics or adds noise may show the other envs differently now.
        for leaf, before in zip(obs, next_obs, strict=True):
            leaf[~ended] = before[~ended]
        return obs, _split_infos(info, ended)


@contextlib.contextmanager
def _keeping_sums(envs: Any, running: np.ndarray) -> Iterator[None]:
    """Gymnasium's wrappers clear every env's sums at a partial reset. This restores the others'."""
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
    """The emulator frame at which each env's present game began."""
    return np.asarray(info["frame_number"] - info["episode_frame_number"])
