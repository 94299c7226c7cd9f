"""Checks of what an env's `reset` and `step` return, apart from the observation."""

from __future__ import annotations

import copy
import inspect
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxreplay.host.spaces import convert
from jaxreplay.validation.describing import describe

_OLD_GYM = "An env of the old `gym` package needs Shimmy's GymV21CompatibilityV0."


def wrapper_chain(env: Any) -> Iterator[Any]:
    """The env, and then each one that it wraps."""
    while env is not None:
        yield env
        env = getattr(env, "__dict__", {}).get("env")


def reset_result(env: Any, seed: int | None) -> tuple[Any, Any]:
    """Resets a Gymnasium env, and returns `(obs, info)`."""
    if not inspect.signature(env.reset).parameters:
        raise TypeError(
            "Collector: the env's reset takes no seed, but Gymnasium's is "
            f"reset(*, seed=None, options=None), and returns (obs, info). {_OLD_GYM}"
        )
    result = env.reset(seed=seed)
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if not (is_pair and (isinstance(result[1], list) or hasattr(result[1], "items"))):
        raise TypeError(
            f"Collector: the env's reset returned {describe(result)}, but must return "
            f"(obs, info). Return `obs, {{}}`. {_OLD_GYM}"
        )
    return result[0], result[1]


def check_step_result(result: Any) -> tuple[Any, ...]:
    """Returns what a Gymnasium `step` returned, if that is its five values."""
    if not isinstance(result, tuple | list) or len(result) != 5:
        raise TypeError(
            f"Collector: the env's step returned {describe(result)}, but must return (obs, reward, "
            "terminated, truncated, info). Four values with one `done` are converted by "
            "gymnasium.utils.step_api_compatibility.convert_to_terminated_truncated_step_api. "
            + _OLD_GYM
        )
    return tuple(result)


def read_flags(value: Any, batch: tuple[int, ...], name: str) -> np.ndarray:
    """`terminated` or `truncated` as bools. It refuses a NaN, which Python would take for true."""
    if type(value) is np.ndarray and value.dtype.kind == "b" and value.shape == batch:
        return value
    array = np.asarray(value)
    if array.dtype.kind not in "biuf" or (array != array).any() or array.size != math.prod(batch):
        raise ValueError(
            f"Collector: the env's {name} is {value!r}, but must be True or False for each env. "
            "Correct the env, or the wrapper that computes it."
        )
    return array.astype(bool).reshape(batch)


def read_flag(value: Any, name: str) -> bool:
    """The same for one env or agent."""
    return bool(value if isinstance(value, bool | np.bool_) else read_flags(value, (), name))


def read_reward(value: Any, batch: tuple[int, ...], shape: tuple[int, ...]) -> np.ndarray:
    """The rewards of `batch` envs, each of `shape`."""
    if type(value) is np.ndarray and value.dtype.kind == "f" and value.shape == batch + shape:
        return value
    if (came := np.shape(value)) != batch + shape:
        raise ValueError(
            f"Collector: the env's reward has shape {came}, but {batch + shape} was expected. "
            "Declare a vector reward by giving the env a reward_space, as in "
            f"env.reward_space = Box(-np.inf, np.inf, {came[len(batch) :]})."
        )
    return convert(value, batch + shape, np.dtype(float), "reward")


def reward_shape(env: Any, batch: tuple[int, ...], seed: int | None) -> tuple[int, ...]:
    """The shape of one env's reward: that of its `reward_space`, as MO-Gymnasium has, or `()`.

    A wrapper such as `LinearReward` may change the shape without saying so. Then one trial step
    settles it, before the reset that begins the first episode. It is seeded, as wrappers that
    keep statistics remember it.
    """
    wrapped = False
    for layer in wrapper_chain(env):
        space = getattr(layer, "single_reward_space", getattr(layer, "reward_space", None))
        if shape := getattr(space, "shape", None):
            if not wrapped:
                return tuple(shape)
            reset_result(env, seed)
            actions = copy.deepcopy(env.action_space)
            actions.seed(0)
            return np.shape(check_step_result(env.step(actions.sample()))[1])[len(batch) :]
        if space is not None:
            break
        wrapped |= type(layer).__module__ != "gymnasium.wrappers.common"
    return ()
