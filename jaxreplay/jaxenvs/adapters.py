"""The envs of gymnax, Jumanji, Craftax, Navix, XLand-MiniGrid and Pgx as parts of a `JaxEnv`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay.jaxenvs.libraries import (
    Parts,
    import_library,
    layers,
    spaces,
    step_is_from,
    unknown_wrapper,
    unwrap,
    with_later_limit,
)
from jaxreplay.jaxenvs.resets import ResetKeeping

_NO_LIMIT = np.iinfo(np.int32).max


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

    def reset(key: Array) -> tuple[Any, Any]:
        return env.reset(key, params)[::-1]

    if not wrappers:
        return reset, step_bare, env.action_space(params)
    purerl = import_library(where, "gymnax.wrappers.purerl", "gymnax")

    def keep(old: Any, fresh: Any) -> Any:
        """A wrapper's own state lasts, since gymnax resets the env inside it."""
        if type(old).__module__ != purerl.__name__:
            return fresh
        return old.replace(env_state=keep(old.env_state, fresh.env_state))

    reset_from = ResetKeeping(reset, lambda old, fresh, obs: (keep(old, fresh), obs))
    return reset, step_wrapped, env.action_space(params), reset_from


def jumanji(env: Any, trust: bool) -> Parts:
    where = "JaxEnv.from_jumanji"
    own = import_library(where, "jumanji.wrappers", "jumanji dm-tree")
    needless = own.AutoResetWrapper, own.VmapAutoResetWrapper, own.VmapWrapper
    chain = layers(where, env, own.Environment, "jumanji.make")
    chain = unwrap(where, chain, needless, [own.__name__], trust)
    _refuse_host_wrappers(where, chain, own.Environment)
    env, later = chain[0], with_later_limit(where, chain, "time_limit")
    is_stock = all(step_is_from(layer, "jumanji.environments") for layer in chain)

    def reset(key: Array) -> tuple[Any, Any]:
        state, timestep = env.reset(key)
        return state, timestep.observation

    def step(state: Any, action: Array, key: Array) -> tuple[Any, ...]:
        copy = jax.tree.map(lambda x: x, state)  # Some envs change their state in place.
        state, timestep = env.step(state, action)
        if later is not None:
            # Most envs zero the discount at their time limit. XLA computes shared work once.
            true_discount = later.step(copy, action)[1].discount
            discount = jnp.where(timestep.last(), true_discount, timestep.discount)
            timestep = timestep.replace(discount=discount)
        return state, *_like_dm_env(timestep, is_stock)

    return reset, step, env.action_spec


def craftax(env: Any, params: Any) -> Parts:
    where = "JaxEnv.from_craftax"
    bases = import_library(where, "craftax.environment_base.environment_bases", "craftax")
    base = bases.EnvironmentAutoReset | bases.EnvironmentNoAutoReset
    if len(layers(where, env, base, "make_craftax_env_from_name")) > 1:
        raise unknown_wrapper(where, env)
    if not step_is_from(env, "craftax"):
        raise unknown_wrapper(where, env, "Put your change in its step_env.")
    params = env.default_params if params is None else params
    endless = params.replace(max_timesteps=_NO_LIMIT)

    def step(state: Any, action: Array, key: Array) -> tuple[Any, ...]:
        obs, state, reward, ended, _ = env.step_env(key, state, action, params)
        truncated = state.timestep >= params.max_timesteps
        terminated = jnp.where(truncated, env.is_terminal(state, endless), ended)
        return state, obs, reward, terminated, truncated

    return lambda key: env.reset(key, params)[::-1], step, spaces().Discrete(env.num_actions)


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

    return reset, step, spaces().Discrete(len(env.action_set))


def xminigrid(env: Any, params: Any, trust: bool) -> Parts:
    where = "JaxEnv.from_xminigrid"
    own = import_library(where, "xminigrid.wrappers", "xminigrid")
    needless = own.GymAutoResetWrapper, own.DmEnvAutoResetWrapper
    chain = layers(where, env, own.Environment, "xminigrid.make")
    chain = unwrap(where, chain, needless, ["xminigrid"], trust)
    env, is_stock = chain[0], all(step_is_from(layer, "xminigrid") for layer in chain)

    def reset(key: Array) -> tuple[Any, Any]:
        timestep = env.reset(params, key)
        return timestep, timestep.observation

    def step(timestep: Any, action: Array, key: Array) -> tuple[Any, ...]:
        timestep = env.step(params, timestep, action)
        return timestep, *_like_dm_env(timestep, is_stock)

    return reset, step, spaces().Discrete(env.num_actions(params))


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
        ends = state.terminated, state.truncated
        if env.id == "minatar-freeway":  # Only its timer ends it.
            ends = False, state.terminated | state.truncated
        return state, observe(state), state.rewards, *ends

    # `env.num_actions` would run a reset.
    (actions,) = jax.eval_shape(env.init, jax.random.key(0)).legal_action_mask.shape
    return reset, step, spaces().Discrete(actions)


def _refuse_host_wrappers(where: str, chain: list[Any], functional: type) -> None:
    """Jumanji's wrappers for Gymnasium and dm_env keep their state on the host."""
    for layer in chain:
        if step_is_from(layer, "jumanji") and not isinstance(layer, functional):
            raise unknown_wrapper(where, layer)


def _like_dm_env(timestep: Any, is_stock: bool) -> tuple[Any, ...]:
    """What `step` returns after the state. A last step with no discount left terminates.

    The flags tell all of a stock env's one discount, so that is not stored.
    """
    last, goes_on = timestep.last(), jnp.any(timestep.discount != 0)
    results = timestep.observation, timestep.reward, last & ~goes_on, last & goes_on
    if is_stock and jnp.ndim(timestep.discount) == 0:
        return results
    return *results, {"env_discount": timestep.discount}
