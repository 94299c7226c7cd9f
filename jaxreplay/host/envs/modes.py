"""Which autoreset mode a batch of envs has: what it declares, and whether its steps agree."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from jaxreplay.host.envs.base import StepResult
from jaxreplay.host.envs.functional import is_functional
from jaxreplay.host.spaces import Leaves, SpaceLayout

_OTHER_FINAL_KEYS = ("final_observation", "terminal_observation")
"""What older versions of Gymnasium, and Stable-Baselines3, call `"final_obs"`."""


def declared_mode(envs: Any) -> str | None:
    """The name of the `AutoresetMode` that `envs` declares, if it does."""
    from gymnasium.vector import AutoresetMode

    mode = _of_a_wrapper(envs)
    # The attribute comes before the metadata, which instances of one class may share.
    mode = mode or getattr(getattr(envs, "unwrapped", envs), "autoreset_mode", None)
    mode = mode or (AutoresetMode.NEXT_STEP if is_functional(envs) else None)
    mode = mode or _in_metadata(envs)
    if mode is None:
        return None
    if not any(mode in (known, known.value) for known in AutoresetMode):
        raise ValueError(
            f"Collector: this {type(envs).__name__} declares the unknown autoreset mode {mode!r}. "
            + mode_advice(envs)
        )
    return AutoresetMode(mode).name


def _in_metadata(envs: Any) -> Any:
    from gymnasium.vector import AutoresetMode, VectorEnv

    metadata = getattr(envs, "metadata", {})
    mode = metadata.get("autoreset_mode")
    # ALE writes its mode into the dict that every env with no metadata of its own inherits.
    return None if metadata is VectorEnv.metadata and mode is AutoresetMode.NEXT_STEP else mode


def _of_a_wrapper(envs: Any) -> Any:
    """The mode of the outermost wrapper that declares another than what it wraps, if one does."""
    from gymnasium.vector import VectorWrapper

    while isinstance(envs, VectorWrapper):
        if _in_metadata(envs) not in (None, _in_metadata(envs.env)):
            return _in_metadata(envs)
        envs = envs.env
    return None


def mode_advice(envs: Any) -> str:
    """How to declare a mode."""
    owner = "envs.unwrapped" if hasattr(envs, "unwrapped") else "envs"
    return (
        f"Set {owner}.autoreset_mode to 'NextStep' if the step after an episode's last only resets "
        "the env; to 'SameStep' if the last step returns the next episode's first observation, "
        "and the final one in info['final_obs']; or to 'Disabled' if it waits for "
        "reset(options={'reset_mask': m})."
    )


def final_observations(info: Any, key: str, batch_size: int, layout: SpaceLayout) -> Any:
    """Each env's entry of `info[key]`, or `None` where it has none."""
    if isinstance(info, list):  # As `DictInfoToList` makes it.
        return [own.get(key) for own in info]
    finals = info.get(key)
    if isinstance(finals, Mapping):  # A whole batch of a Dict space.
        return list(map(layout.treedef.unflatten, zip(*layout.parts(finals), strict=True)))
    return [None] * batch_size if finals is None else finals


def check_no_reset_yet(envs: Any, layout: SpaceLayout, step: StepResult, key: str) -> None:
    """Raises if an episode ended on another observation than the final one in `info[key]`."""
    finals = final_observations(step.info, key, len(step.valid), layout)
    for row in (step.terminated | step.truncated).nonzero()[0]:
        if finals[row] is not None and not _same(layout.read(finals[row]), _row(step.obs, row)):
            raise ValueError(
                f"Collector: this {type(envs).__name__} is read in NEXT_STEP mode, but an episode "
                f"ended on another observation than its info[{key!r}], as when an env resets in "
                f"the same step. {mode_advice(envs)}"
            )


class AssumedNextStep:
    """Watches envs that declare no mode, and so are read in Gymnasium's default one.

    There the step after an episode's last only resets the env. An env that returns to the
    observation that it began with shows that. One that is paid in that step, or was back at its
    start a step sooner, is refused. If it shows neither, there is a warning.
    """

    def __init__(self, envs: Any, layout: SpaceLayout):
        self._envs, self._layout, self._warned = envs, layout, False
        self._starts: dict[int, Leaves] = {}
        self._latest: dict[int, Leaves] = {}
        self._jumped_to_start: set[int] = set()
        self._may_end_at_start = True

    def start(self, obs: Leaves, ids: np.ndarray | None) -> None:
        """Takes the observations of a reset."""
        self._starts = {env: _row(obs, row) for row, env in enumerate(_env_ids(obs, ids))}
        self._latest, self._jumped_to_start = dict(self._starts), set()

    def check(self, step: StepResult) -> None:
        """Takes a step, as it reads in NEXT_STEP mode."""
        if step.info and step.restarts.any():
            for key in _OTHER_FINAL_KEYS:
                check_no_reset_yet(self._envs, self._layout, step, key)
        envs = _env_ids(step.obs, step.ids)
        for row in step.restarts.nonzero()[0]:
            env, obs = envs[row], _row(step.obs, row)
            if env not in self._starts:  # A pool's env that had not answered yet.
                self._starts[env] = obs
            elif not step.valid[row]:
                self._check_reset(step, row, env, _same(obs, self._starts[env]))
            elif not _same(obs, self._starts[env]):
                self._may_end_at_start = False
            elif not _same(obs, self._latest[env]):
                self._jumped_to_start.add(env)
        if self._may_end_at_start:
            self._latest |= {env: _row(step.obs, row) for row, env in enumerate(envs)}

    def _check_reset(self, step: StepResult, row: int, env: int, at_start: bool) -> None:
        if step.terminated[row] or step.truncated[row]:
            self._refuse("the step after an episode's last ended one too")
        if at_start and not self._may_end_at_start:
            return
        if np.any(step.reward[row]):
            self._refuse(f"the step after an episode's last had a reward of {step.reward[row]}")
        if not at_start and self._may_end_at_start and env in self._jumped_to_start:
            self._refuse("an episode's last step returned the observation that it began with")
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"Collector: this {type(self._envs).__name__} declares no autoreset mode, and its "
                "steps do not show it. It is read as NEXT_STEP, which is wrong if it resets "
                f"sooner. {mode_advice(self._envs)}",
                RuntimeWarning,
                stacklevel=2,
            )

    def _refuse(self, evidence: str) -> NoReturn:
        raise ValueError(
            f"Collector: this {type(self._envs).__name__} declares no autoreset mode, and does not "
            f"seem to have the default one: {evidence}. {mode_advice(self._envs)}"
        )


def _env_ids(obs: Leaves, ids: np.ndarray | None) -> list[int]:
    return list(range(len(obs[0])) if ids is None else ids.tolist())


def _row(obs: Leaves, row: int) -> Leaves:
    return [leaf[row] for leaf in obs]


def _same(first: Leaves, second: Leaves) -> bool:
    return all(a.tobytes() == b.tobytes() for a, b in zip(first, second, strict=True))
