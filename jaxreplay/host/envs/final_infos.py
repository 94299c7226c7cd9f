"""The info of an episode's last step, where the env is reset in that same step."""

from __future__ import annotations

from typing import Any

import numpy as np

from jaxreplay.host.infos import EnvInfos, env_info


def split_infos(info: Any, ended: np.ndarray) -> EnvInfos:
    """The whole info of each env that ended, with its step's own under `"final_info"`."""
    return {row: env_info(info, row, len(ended)) for row in ended.nonzero()[0].tolist()}


def reset_entries(info: Any, ended: np.ndarray) -> EnvInfos:
    """What the resets put in an unwrapped env's info: entries that come with a mask of envs."""
    return {
        row: {key: value for key, value in own.items() if f"_{key}" in info}
        for row, own in split_infos(info, ended).items()
    }


def final_infos(info: Any, ended: np.ndarray, resets: EnvInfos | None) -> EnvInfos:
    """The info of each ended env's last step.

    The env's own is under `"final_info"`. Beside it lie the reset's entries, mixed with those
    that vector wrappers added for the step.

    Args:
        resets: The `reset_entries` from beneath the wrappers, or `None` if there are no wrappers.
    """
    is_wrapped = resets is not None
    resets = reset_entries(info, ended) if resets is None else resets
    found = {}
    for row, outer in split_infos(info, ended).items():
        if "final_info" in outer:
            own, reset = outer.pop("final_info") or {}, resets.get(row, {})
            outer.pop("final_obs", None)
            added = {k: v for k, v in outer.items() if k not in reset or not _equal(v, reset[k])}
            found[row] = {**own, **added} if is_wrapped else {**added, **own}
    return found


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_equal(first[k], second[k]) for k in first)
    if isinstance(first, np.ndarray | np.generic) and isinstance(second, np.ndarray | np.generic):
        return first.tobytes() == second.tobytes()  # A NaN equals itself.
    return first is second
