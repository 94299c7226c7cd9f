"""Adapters that turn each env library's envs into an `EnvSource`."""

from __future__ import annotations

from typing import Any

from jaxreplay.host.envs.base import EnvSource, InfoKeys, InfoObservations, wrapper_chain
from jaxreplay.host.envs.pool import AsyncPool
from jaxreplay.host.envs.single import DmEnv, GymnasiumEnv, ParallelEnv, SingleEnv, SingleEnvList
from jaxreplay.host.envs.vector import VectorEnvs
from jaxreplay.host.spaces import Channels
from jaxreplay.validation.settings import check_choice


def adapt(envs: Any, channels: Channels, obs_info_keys: InfoKeys, autoreset_mode: Any) -> EnvSource:
    """Wraps `envs` in its adapter. Libraries are recognised by attribute, so none is imported."""
    check_choice("Collector", "channels", channels, ("first", "last", None))
    source = _adapt_batch(envs, channels, autoreset_mode)
    return InfoObservations(source, obs_info_keys) if obs_info_keys else source


def _adapt_batch(envs: Any, channels: Channels, autoreset_mode: Any) -> EnvSource:
    if _is_pool(envs):
        return AsyncPool(envs, channels, autoreset_mode)
    if _is_vector(envs):
        return VectorEnvs(envs, channels, autoreset_mode)
    if autoreset_mode is not None:
        raise ValueError(
            "Collector: autoreset_mode declares how a vector env or a pool resets itself, but the "
            "collector resets single envs. Leave it out."
        )
    members = list(envs) if isinstance(envs, list | tuple) else [envs]
    if not members:
        raise ValueError("Collector: envs is empty, but must hold at least one env.")
    if len({id(env) for env in members}) < len(members):
        raise ValueError(
            "Collector: envs holds the same env more than once, but each needs its own state. "
            "Build them one by one: [make_env() for _ in range(n)]."
        )
    return SingleEnvList([_adapt_single(env) for env in members], channels)


def _is_pool(envs: Any) -> bool:
    return any(
        hasattr(env, "send") and hasattr(env, "recv")
        for env in (envs, getattr(envs, "unwrapped", None))
    )


def _is_vector(envs: Any) -> bool:
    return hasattr(envs, "single_observation_space")


def _adapt_single(env: Any) -> SingleEnv:
    import gymnasium

    if _is_vector(env) or _is_pool(env):
        raise TypeError(
            "Collector: a list must hold single envs, but this one holds a vector env. "
            "Pass the vector env itself, or give each one a Collector of its own."
        )
    if hasattr(env, "step_async") and hasattr(env, "num_envs"):
        raise TypeError(
            f"Collector: envs is a {type(env).__name__}, a VecEnv as in Stable-Baselines3, which "
            "does not follow Gymnasium's API. Pass gymnasium.make_vec(env_id, num_envs), or "
            "the list of single envs, which a DummyVecEnv has as .envs."
        )
    _refuse_turn_based(env)
    if hasattr(env, "possible_agents"):
        return ParallelEnv(env)
    # Shimmy's Gymnasium envs pass on the attributes of the dm_env inside them.
    if hasattr(env, "observation_spec") and not isinstance(env, gymnasium.Env):
        return DmEnv(env)
    if hasattr(env, "observation_space"):
        return GymnasiumEnv(env)
    raise TypeError(
        f"Collector: envs is {env!r}, but must be a Gymnasium, dm_env or PettingZoo env, a list "
        "of them, a vector env or a pool. Build one with gymnasium.make_vec(env_id, num_envs)."
    )


def _refuse_turn_based(env: Any) -> None:
    """Raises for a turn-based env. In a step, all active agents must act and get rewards."""
    names = [type(layer).__name__ for layer in wrapper_chain(env)]
    if not (hasattr(env, "agent_iter") or "turn_based_aec_to_parallel_wrapper" in names):
        return
    if getattr(env, "metadata", {}).get("is_parallelizable"):
        raise TypeError(
            "Collector: this PettingZoo env takes one agent's action at a step, but the collector "
            "needs them all at once. Build it with parallel_env(), or wrap its env() in "
            "pettingzoo.utils.aec_to_parallel."
        )
    raise TypeError(
        "Collector: this is a turn-based PettingZoo game. A player's reward can come on another "
        "player's move, so one step cannot hold both an action and its reward. Make it a Gymnasium "
        "env whose step is your move and the opponents' replies: copy OnePlayer from the manual, "
        "under 'Multi-agent envs: Turn-based games'."
    )
