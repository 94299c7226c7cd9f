"""Each library's env as the `reset`, `step` and `action_space` of a `JaxEnv`."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay.jaxenvs.libraries import (
    import_library,
    is_one_of,
    layers,
    step_is_from,
    unknown_wrapper,
    unwrap,
)
from jaxreplay.validation.settings import check_int

Parts: TypeAlias = tuple[Callable[..., Any], Callable[..., Any], Any]

_NO_LIMIT = np.iinfo(np.int32).max
_BRAX_WRAPPERS = (
    "AutoResetWrapper",
    "BraxAutoResetWrapper",
    "EpisodeWrapper",
    "EvalWrapper",
    "VmapWrapper",
)
_BRAX_RANDOMIZERS = ("DomainRandomizationVmapWrapper", "BraxDomainRandomizationVmapWrapper")


def gymnax(env: Any, params: Any) -> Parts:
    where = "JaxEnv.from_gymnax"
    base = import_library(where, "gymnax.environments.environment", "gymnax").Environment
    if not hasattr(base, "is_truncated"):
        raise ImportError(
            f"{where}: this gymnax does not tell a time limit from a termination. "
            'Run: pip install "gymnax>=1.1"'
        )
    *wrappers, bare = layers(where, env, base, "gymnax.make")
    # An env that was written for an older gymnax counts its time limit in `is_terminal`.
    is_older = type(bare).is_terminal is not base.is_terminal
    for layer in wrappers:
        if is_older or not step_is_from(layer, "gymnax.wrappers.purerl"):
            raise unknown_wrapper(where, layer)
    if not step_is_from(bare, "gymnax"):
        raise unknown_wrapper(where, bare)
    params = env.default_params if params is None else params

    def step_bare(state: Any, action: Any, key: Array) -> tuple[Any, ...]:
        # This is `env.step` and its key, without the reset that it would draw.
        obs, state, reward, ended, _ = env.step_env(jax.random.split(key)[0], state, action, params)
        terminated, truncated = ended != 0, env.is_truncated(state, params)
        if is_older:
            endless = params.replace(max_steps_in_episode=_NO_LIMIT)
            terminated = jnp.where(truncated, env.is_terminal(state, endless) != 0, terminated)
        return state, obs, reward, terminated, truncated

    def step_wrapped(state: Any, action: Any, key: Array) -> tuple[Any, ...]:
        _, state, reward, *_, info = env.step(key, state, action, params)
        return state, info["final_observation"], reward, info["terminated"] != 0, info["truncated"]

    step = step_wrapped if wrappers else step_bare
    return lambda key: env.reset(key, params)[::-1], step, env.action_space(params)


def brax(env: Any, episode_length: int | None, trust: bool) -> Parts:
    where = "JaxEnv.from_brax"
    base = import_library(where, "brax.envs", "brax").Env
    chain = layers(where, env, base, "brax.envs.create or get_environment")
    return _like_brax(where, chain, episode_length, {}, trust)


def playground(env: Any, episode_length: int | None, trust: bool) -> Parts:
    where = "JaxEnv.from_playground"
    base = import_library(where, "mujoco_playground", "playground").MjxEnv
    chain = layers(where, env, base, "mujoco_playground.registry.load")
    return _like_brax(where, chain, episode_length, chain[-1]._config, trust)  # noqa: SLF001


def _like_brax(where: str, chain: list[Any], length: int | None, config: Any, trust: bool) -> Parts:
    """The bare env's `done` is a termination unless it says otherwise. Time is counted here."""
    for layer in chain:
        if is_one_of(layer, _BRAX_RANDOMIZERS):
            raise ValueError(
                f"{where}: {type(layer).__name__} steps a whole batch of models, but a JaxEnv is "
                "one env. Write a JaxEnv(reset, step) that keeps its model's numbers in its state."
            )
        if is_one_of(layer, ["EpisodeWrapper"]):
            config = vars(layer)
    env, repeat = unwrap(where, chain, _BRAX_WRAPPERS, trust), config.get("action_repeat", 1)
    length = config.get("episode_length", 1000) if length is None else length
    length = check_int(where, "episode_length", length)

    def reset(key: Array) -> tuple[Any, Any]:
        state = env.reset(key)
        return (state, jnp.int32(0)), state.obs

    def step(both: Any, action: Array, key: Array) -> tuple[Any, ...]:
        def once(state: Any, _: None) -> tuple[Any, Array]:
            state = env.step(state, action)
            return state, state.reward

        state, time = both
        # An env may read the count that `EpisodeWrapper` would keep.
        lent = {} if "steps" in state.info else {"steps": time.astype(float)}
        state, rewards = jax.lax.scan(once, state.replace(info=state.info | lent), length=repeat)
        state = state.replace(info={k: v for k, v in state.info.items() if k not in lent})
        done, own_limit = state.done != 0, jnp.asarray(state.info.get("truncation", 0)) != 0
        ends = done & ~own_limit, (done & own_limit) | (time + repeat >= length)
        return (state, time + repeat), state.obs, rewards.sum(0), *ends

    return reset, step, _spaces().Box(-1, 1, (env.action_size,), np.float32)


def jumanji(env: Any, trust: bool) -> Parts:
    where = "JaxEnv.from_jumanji"
    base = import_library(where, "jumanji", "jumanji dm-tree").Environment
    needless = "AutoResetWrapper", "VmapAutoResetWrapper", "VmapWrapper"
    env = unwrap(where, layers(where, env, base, "jumanji.make"), needless, trust)

    def reset(key: Array) -> tuple[Any, Any]:
        state, timestep = env.reset(key)
        return state, timestep.observation

    def step(state: Any, action: Array, key: Array) -> tuple[Any, ...]:
        state, timestep = env.step(state, action)
        return state, *_like_dm_env(timestep)

    return reset, step, env.action_spec


def craftax(env: Any, params: Any) -> Parts:
    where = "JaxEnv.from_craftax"
    bases = import_library(where, "craftax.environment_base.environment_bases", "craftax")
    base = bases.EnvironmentAutoReset | bases.EnvironmentNoAutoReset
    if len(layers(where, env, base, "make_craftax_env_from_name")) > 1:
        raise unknown_wrapper(where, env)
    params = env.default_params if params is None else params
    endless = params.replace(max_timesteps=_NO_LIMIT)

    def step(state: Any, action: Array, key: Array) -> tuple[Any, ...]:
        obs, state, reward, *_ = env.step_env(key, state, action, params)
        truncated = state.timestep >= params.max_timesteps
        return state, obs, reward, env.is_terminal(state, endless), truncated

    return lambda key: env.reset_env(key, params)[::-1], step, _spaces().Discrete(env.num_actions)


def navix(env: Any) -> Parts:
    where = "JaxEnv.from_navix"
    base = import_library(where, "navix.environments", "navix").Environment
    if len(layers(where, env, base, "navix.make")) > 1:
        raise unknown_wrapper(where, env)

    def reset(key: Array) -> tuple[Any, Any]:
        timestep = env.reset(key)
        return timestep, timestep.observation

    def step(timestep: Any, action: Array, key: Array) -> tuple[Any, ...]:
        # Navix resets after a last step. With a constant type, XLA drops that branch.
        timestep = env.step(timestep.replace(step_type=np.int32(0)), action)
        ends = timestep.is_termination(), timestep.is_truncation()
        return timestep, timestep.observation, timestep.reward, *ends

    return reset, step, _spaces().Discrete(len(env.action_set))


def xminigrid(env: Any, params: Any, trust: bool) -> Parts:
    where = "JaxEnv.from_xminigrid"
    base = import_library(where, "xminigrid.environment", "xminigrid").Environment
    needless = "GymAutoResetWrapper", "DmEnvAutoResetWrapper"
    env = unwrap(where, layers(where, env, base, "xminigrid.make"), needless, trust)

    def reset(key: Array) -> tuple[Any, Any]:
        timestep = env.reset(params, key)
        return timestep, timestep.observation

    def step(timestep: Any, action: Array, key: Array) -> tuple[Any, ...]:
        timestep = env.step(params, timestep, action)
        return timestep, *_like_dm_env(timestep)

    return reset, step, _spaces().Discrete(env.num_actions(params))


def pgx(env: Any) -> Parts:
    where = "JaxEnv.from_pgx"
    if len(layers(where, env, import_library(where, "pgx", "pgx").Env, "pgx.make")) > 1:
        raise unknown_wrapper(where, env)

    def observe(state: Any) -> dict[str, Array]:
        mask, player = state.legal_action_mask, state.current_player
        return {"observation": state.observation, "action_mask": mask, "player": player}

    def reset(key: Array) -> tuple[Any, Any]:
        state = env.init(key)
        return state, observe(state)

    def step(state: Any, action: Array, key: Array) -> tuple[Any, ...]:
        state = env.step(state, action, key)
        return state, observe(state), state.rewards, state.terminated, state.truncated

    # `env.num_actions` would run a reset.
    (actions,) = jax.eval_shape(env.init, jax.random.key(0)).legal_action_mask.shape
    return reset, step, _spaces().Discrete(actions)


def _like_dm_env(timestep: Any) -> tuple[Any, ...]:
    """The observation, the reward and both flags. A last step with no discount left terminates."""
    last, goes_on = timestep.last(), jnp.any(timestep.discount != 0)
    return timestep.observation, timestep.reward, last & ~goes_on, last & goes_on


def _spaces() -> Any:
    """Gymnasium's spaces, which `import jaxreplay` does not load."""
    from gymnasium import spaces

    return spaces
