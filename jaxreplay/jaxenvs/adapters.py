"""The envs of gymnax, Jumanji, Craftax, Navix, XLand-MiniGrid and Pgx as parts of a `JaxEnv`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay.backend.bits import zero_unless
from jaxreplay.jaxenvs.libraries import (
    Parts,
    ResetKeeping,
    is_exactly,
    layers,
    spaces,
    step_is_from,
    unknown_wrapper,
    unwrap,
    with_later_limit,
)
from jaxreplay.policies.spaces import stack_agents
from jaxreplay.validation.settings import require

_NO_LIMIT = np.iinfo(np.int32).max


def gymnax(env: Any, params: Any) -> Parts:
    where = "JaxEnv.from_gymnax"
    base = require("gymnax.environments.environment", package="gymnax", where=where).Environment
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
    purerl = require("gymnax.wrappers.purerl", package="gymnax", where=where)

    def keep(old: Any, fresh: Any) -> Any:
        """A wrapper's own state lasts, since gymnax resets the env inside it."""
        if type(old).__module__ != purerl.__name__:
            return fresh
        return old.replace(env_state=keep(old.env_state, fresh.env_state))

    reset_from = ResetKeeping(reset, lambda old, fresh, obs: (keep(old, fresh), obs))
    return reset, step_wrapped, env.action_space(params), reset_from


def jumanji(env: Any, trust: bool) -> Parts:
    where = "JaxEnv.from_jumanji"
    own = require("jumanji.wrappers", package="jumanji dm-tree", where=where)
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
    bases = require("craftax.environment_base.environment_bases", package="craftax", where=where)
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
    base = require("navix.environments", package="navix", where=where).Environment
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
    own = require("xminigrid.wrappers", package="xminigrid", where=where)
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
    base = require("pgx", package="pgx", where=where).Env
    if len(layers(where, env, base, "pgx.make")) > 1:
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


# A JaxMARL env as parts of a `JaxEnv`, with its dicts of agents as one axis.


_WHERE = "JaxEnv.from_jaxmarl"


@dataclasses.dataclass(frozen=True, eq=False)
class Agents:
    """The agents' spaces, in the form in which `random_policy` takes PettingZoo's."""

    possible_agents: list[str]
    spaces: dict[str, Any]

    def action_space(self, agent: str) -> Any:
        return self.spaces[agent]


def jaxmarl(env: Any) -> Parts:
    chain = _without_logging(env)
    env, later = chain[0], with_later_limit(_WHERE, chain, "max_steps")
    names = list(env.agents)
    agents = Agents(names, {name: env.action_space(name) for name in names})
    legal_actions = _legal_actions(env, agents)

    def stacked(each: dict[str, Any]) -> Array:
        return jnp.stack([jnp.reshape(each[name], ()) for name in names])

    def observe(obs: dict[str, Array], state: Any, present: Array, active: Array) -> Any:
        own = [zero_unless(present[i], obs[name]) for i, name in enumerate(names)]
        seen = {"observation": _padded(own), "active": active}
        if len({x.shape for x in own}) > 1:
            seen["observation_mask"] = _padded([np.ones(x.shape, bool) for x in own])
        if "world_state" in obs:
            seen["state"] = obs["world_state"]
        if legal_actions is not None:
            seen["action_mask"] = _padded(legal_actions(state))
        return seen

    def reset(key: Array) -> tuple[Any, Any]:
        (obs, state), active = env.reset(key), jnp.ones(len(names), bool)
        return (state, active), observe(obs, state, active, active)

    def step(both: Any, action: Array, key: Array) -> tuple[Any, ...]:
        def step_env(env: Any) -> Any:
            actions = {
                name: action[i, *map(slice, agents.spaces[name].shape)]
                for i, name in enumerate(names)
            }
            # This is `env.step` and its key, without the reset that it would draw.
            return env.step_env(step_key, jax.tree.map(lambda x: x, both[0]), actions)

        active, step_key = both[1], jax.random.split(key)[0]
        obs, state, rewards, dones, info = step_env(env)
        true_dones = dones if later is None else step_env(later)[3]
        terminated = true_dones["__all__"] & dones["__all__"]
        goes_on = active & ~stacked(true_dones).astype(bool) & ~terminated
        more = {"active": active, "env_discount": goes_on}
        if "shaped_reward" in info:
            more["extras"] = {"shaped_reward": stacked(info["shaped_reward"])}
        obs = observe(obs, state, active, goes_on)
        ends = terminated, dones["__all__"] & ~terminated
        return (state, goes_on), obs, stacked(rewards), *ends, more

    return reset, step, agents.action_space


def _without_logging(env: Any) -> list[Any]:
    """The layers of `env` inside JaxMARL's wrappers that only log. SMAX's enemies are a layer."""
    own = require("jaxmarl.wrappers.baselines", package="jaxmarl", where=_WHERE)
    logging = own.LogWrapper, own.MPELogWrapper, own.SMAXLogWrapper, own.OvercookedV2LogWrapper
    while is_exactly(env, logging):
        env = env._env  # noqa: SLF001
    if isinstance(env, own.JaxMARLWrapper):
        raise unknown_wrapper(_WHERE, env)
    resets_inside = [f"jaxmarl.environments.{name}" for name in ("coin_game", "storm", "mabrax")]
    if any(kind.__module__.startswith(tuple(resets_inside)) for kind in type(env).__mro__):
        raise ValueError(
            f"{_WHERE}: {type(env).__name__} resets itself inside step_env, so its final "
            "observations are lost. Write a JaxEnv(reset, step) that says how its episodes end."
        )
    chain = layers(_WHERE, env, own.MultiAgentEnv, "jaxmarl.make")
    if not step_is_from(env, "jaxmarl.environments"):
        raise unknown_wrapper(_WHERE, env, "Put your change in the env's step_env.")
    return chain


def _legal_actions(env: Any, agents: Agents) -> Callable[[Any], list[Any]] | None:
    """Gives each agent's available discrete actions, or else the real entries of its action."""
    spaces = agents.spaces
    if not all(hasattr(space, "n") for space in spaces.values()):
        real = [np.ones(space.shape, bool) for space in spaces.values()]
        return (lambda state: real) if len({x.shape for x in real}) > 1 else None

    def legal(state: Any) -> list[Any]:
        try:
            masks = getattr(env, "get_legal_moves", env.get_avail_actions)(state)
        except NotImplementedError:
            masks = {}
        # JaxNav gives two ones, whatever its actions are.
        return [
            masks[name] != 0 if np.shape(masks.get(name)) == (x.n,) else np.ones(x.n, bool)
            for name, x in spaces.items()
        ]

    return legal


def _padded(arrays: list[Any]) -> Array:
    return stack_agents(_WHERE, arrays, jnp)
