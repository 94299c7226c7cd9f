"""Adapters that make each env library an `EnvSource`."""

from __future__ import annotations

from typing import Any

from jaxreplay.host.envs.agents import ParallelEnv
from jaxreplay.host.envs.base import EnvSource
from jaxreplay.host.envs.pool import AsyncPool
from jaxreplay.host.envs.single import DmEnv, GymnasiumEnv, SingleEnv, SingleEnvs
from jaxreplay.host.envs.vector import VectorEnvs
from jaxreplay.host.spaces import Channels
from jaxreplay.validation.settings import check_choice


def adapt(envs: Any, channels: Channels) -> EnvSource:
    """Recognises `envs` by its methods, so that no optional library has to be imported."""
    check_choice("Collector", "channels", channels, ("first", "last", None))
    if _is_pool(envs):
        return AsyncPool(envs, channels)
    if _is_vector(envs):
        return VectorEnvs(envs, channels)
    members = list(envs) if isinstance(envs, list | tuple) else [envs]
    if not members:
        raise ValueError("Collector: envs is empty, but must hold at least one env.")
    if len({id(env) for env in members}) < len(members):
        raise ValueError(
            "Collector: envs holds the same env more than once, but each needs its own state. "
            "Build them one by one: [make_env() for _ in range(n)]."
        )
    return SingleEnvs([_adapt_single(env) for env in members], channels)


def _is_pool(envs: Any) -> bool:
    return any(
        hasattr(env, "send") and hasattr(env, "recv")
        for env in (envs, getattr(envs, "unwrapped", None))
    )


def _is_vector(envs: Any) -> bool:
    return hasattr(envs, "single_observation_space")


def _adapt_single(env: Any) -> SingleEnv:
    if _is_vector(env) or _is_pool(env):
        raise TypeError(
            "Collector: a list must hold single envs, but this one holds a vector env. "
            "Pass the vector env itself, or give each one a Collector of its own."
        )
    if hasattr(env, "agent_iter"):
        raise TypeError(
            "Collector: this is a turn-based PettingZoo env, but only parallel ones have steps "
            "of one shape. Build it with parallel_env(), or pettingzoo.utils.aec_to_parallel."
        )
    if hasattr(env, "possible_agents"):
        return ParallelEnv(env)
    if hasattr(env, "observation_spec"):
        return DmEnv(env)
    if hasattr(env, "observation_space"):
        return GymnasiumEnv(env)
    raise TypeError(
        f"Collector: envs is {env!r}, but must be a Gymnasium, dm_env or PettingZoo env, a list "
        "of them, a vector env or a pool. Build one with gymnasium.make_vec(env_id, num_envs)."
    )
