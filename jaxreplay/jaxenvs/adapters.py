"""Adapters from gymnax, Jumanji, Craftax, Navix, XLand-MiniGrid, Pgx and JaxMARL to `JaxEnv`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay.backend.bits import zero_unless
from jaxreplay.jaxenvs.libraries import (
    JaxEnvArgs,
    ResetAndMerge,
    gymnasium_spaces,
    is_exactly,
    step_is_from,
    unknown_wrapper_error,
    unwrap,
    with_later_limit,
    wrapper_layers,
)
from jaxreplay.policies.spaces import stack_agents
from jaxreplay.validation.settings import require

_NO_LIMIT = np.iinfo(np.int32).max
_FROM_JAXMARL = "JaxEnv.from_jaxmarl"


def gymnax(env: Any, params: Any) -> JaxEnvArgs:
    where = "JaxEnv.from_gymnax"
    base = require("gymnax.environments.environment", package="gymnax", where=where).Environment
    if not hasattr(base, "is_truncated"):
        raise ImportError(
            f"{where}: this gymnax does not separate truncation from termination. "
            'Run: pip install "gymnax>=1.1"'
        )
    *wrappers, bare = wrapper_layers(where, env, base, "gymnax.make")
    # An env that was written for an older gymnax counts its time limit in `is_terminal`.
    is_older = type(bare).is_terminal is not base.is_terminal
    for layer in wrappers:
        if is_older or not step_is_from(layer, "gymnax.wrappers.purerl"):
            raise unknown_wrapper_error(where, layer)
    if not step_is_from(bare, "gymnax"):
        raise unknown_wrapper_error(where, bare)
    params = env.default_params if params is None else params

    def step_bare(state: Any, action: Any, key: Array) -> tuple[Any, ...]:
        # This is `env.step` and its key, without the reset that it would compute.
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
        """Keeps each wrapper's own state, since gymnax resets only the env inside it."""
        if type(old).__module__ != purerl.__name__:
            return fresh
        return old.replace(env_state=keep(old.env_state, fresh.env_state))

    reset_from = ResetAndMerge(reset, lambda old, fresh, obs: (keep(old, fresh), obs))
    return reset, step_wrapped, env.action_space(params), reset_from


def jumanji(env: Any, trust: bool) -> JaxEnvArgs:
    where = "JaxEnv.from_jumanji"
    module = require("jumanji.wrappers", package="jumanji dm-tree", where=where)
    redundant = module.AutoResetWrapper, module.VmapAutoResetWrapper, module.VmapWrapper
    chain = wrapper_layers(where, env, module.Environment, "jumanji.make")
    chain = unwrap(where, chain, redundant, [module.__name__], trust)
    _refuse_host_wrappers(where, chain, module.Environment)
    env, later = chain[0], with_later_limit(where, chain, "time_limit")
    is_builtin = all(step_is_from(layer, "jumanji.environments") for layer in chain)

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
        return state, *_from_timestep(timestep, is_builtin)

    return reset, step, env.action_spec


def craftax(env: Any, params: Any) -> JaxEnvArgs:
    where = "JaxEnv.from_craftax"
    bases = require("craftax.environment_base.environment_bases", package="craftax", where=where)
    base = bases.EnvironmentAutoReset | bases.EnvironmentNoAutoReset
    if len(wrapper_layers(where, env, base, "make_craftax_env_from_name")) > 1:
        raise unknown_wrapper_error(where, env)
    if not step_is_from(env, "craftax"):
        raise unknown_wrapper_error(where, env, "Put your change in its step_env.")
    params = env.default_params if params is None else params
    endless = params.replace(max_timesteps=_NO_LIMIT)

    def step(state: Any, action: Array, key: Array) -> tuple[Any, ...]:
        obs, state, reward, ended, _ = env.step_env(key, state, action, params)
        truncated = state.timestep >= params.max_timesteps
        terminated = jnp.where(truncated, env.is_terminal(state, endless), ended)
        return state, obs, reward, terminated, truncated

    return (
        lambda key: env.reset(key, params)[::-1],
        step,
        gymnasium_spaces().Discrete(env.num_actions),
    )


def navix(env: Any) -> JaxEnvArgs:
    where = "JaxEnv.from_navix"
    base = require("navix.environments", package="navix", where=where).Environment
    if len(wrapper_layers(where, env, base, "navix.make")) > 1:
        raise unknown_wrapper_error(where, env)

    def reset(key: Array) -> tuple[Any, Any]:
        timestep = env.reset(key)
        return timestep, timestep.observation

    def step(timestep: Any, action: Array, key: Array) -> tuple[Any, ...]:
        # Navix resets after a last step. With a constant type, XLA drops that branch.
        timestep = env.step(timestep.replace(step_type=np.int32(0)), action)
        ends = timestep.is_termination(), timestep.is_truncation()
        return timestep, timestep.observation, timestep.reward, *ends

    return reset, step, gymnasium_spaces().Discrete(len(env.action_set))


def xminigrid(env: Any, params: Any, trust: bool) -> JaxEnvArgs:
    where = "JaxEnv.from_xminigrid"
    module = require("xminigrid.wrappers", package="xminigrid", where=where)
    redundant = module.GymAutoResetWrapper, module.DmEnvAutoResetWrapper
    chain = wrapper_layers(where, env, module.Environment, "xminigrid.make")
    chain = unwrap(where, chain, redundant, ["xminigrid"], trust)
    env, is_builtin = chain[0], all(step_is_from(layer, "xminigrid") for layer in chain)

    def reset(key: Array) -> tuple[Any, Any]:
        timestep = env.reset(params, key)
        return timestep, timestep.observation

    def step(timestep: Any, action: Array, key: Array) -> tuple[Any, ...]:
        timestep = env.step(params, timestep, action)
        return timestep, *_from_timestep(timestep, is_builtin)

    return reset, step, gymnasium_spaces().Discrete(env.num_actions(params))


def pgx(env: Any) -> JaxEnvArgs:
    where = "JaxEnv.from_pgx"
    base = require("pgx", package="pgx", where=where).Env
    if len(wrapper_layers(where, env, base, "pgx.make")) > 1:
        raise unknown_wrapper_error(where, env)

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
    return reset, step, gymnasium_spaces().Discrete(actions)


def _refuse_host_wrappers(where: str, chain: list[Any], functional: type) -> None:
    """Raises for Jumanji's Gymnasium and dm_env wrappers, which keep their state on the host."""
    for layer in chain:
        if step_is_from(layer, "jumanji") and not isinstance(layer, functional):
            raise unknown_wrapper_error(where, layer)


def _from_timestep(timestep: Any, is_builtin: bool) -> tuple[Any, ...]:
    """Converts a dm_env-style timestep to what `step` returns after the state.

    A last step with a discount of zero terminates. The scalar discount of one of the library's own
    envs follows from the flags, so it is not stored.
    """
    last, continues = timestep.last(), jnp.any(timestep.discount != 0)
    results = timestep.observation, timestep.reward, last & ~continues, last & continues
    if is_builtin and jnp.ndim(timestep.discount) == 0:
        return results
    return *results, {"env_discount": timestep.discount}


@dataclasses.dataclass(frozen=True, eq=False)
class AgentSpaces:
    """A JaxMARL env's action spaces, in the PettingZoo form that `random_policy` takes."""

    possible_agents: list[str]
    spaces: dict[str, Any]

    def action_space(self, agent: str) -> Any:
        return self.spaces[agent]


def jaxmarl(env: Any) -> JaxEnvArgs:
    chain = _without_logging(env)
    env, later = chain[0], with_later_limit(_FROM_JAXMARL, chain, "max_steps")
    names = list(env.agents)
    agents = AgentSpaces(names, {name: env.action_space(name) for name in names})
    legal_actions = _legal_actions(env, agents)
    padded = functools.partial(stack_agents, _FROM_JAXMARL, xp=jnp)

    def stacked(each: dict[str, Any]) -> Array:
        return jnp.stack([jnp.reshape(each[name], ()) for name in names])

    def observe(obs: dict[str, Array], state: Any, present: Array, active: Array) -> Any:
        each = [zero_unless(present[i], obs[name]) for i, name in enumerate(names)]
        seen = {"observation": padded(each), "active": active}
        if len({x.shape for x in each}) > 1:
            seen["observation_mask"] = padded([np.ones(x.shape, bool) for x in each])
        if "world_state" in obs:
            seen["state"] = obs["world_state"]
        if legal_actions is not None:
            seen["action_mask"] = padded(legal_actions(state))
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
            # This is `env.step` and its key, without the reset that it would compute.
            return env.step_env(step_key, jax.tree.map(lambda x: x, both[0]), actions)

        active, step_key = both[1], jax.random.split(key)[0]
        obs, state, rewards, dones, info = step_env(env)
        true_dones = dones if later is None else step_env(later)[3]
        terminated = true_dones["__all__"] & dones["__all__"]
        continues = active & ~stacked(true_dones).astype(bool) & ~terminated
        more = {"active": active, "env_discount": continues}
        if "shaped_reward" in info:
            more["extras"] = {"shaped_reward": stacked(info["shaped_reward"])}
        obs = observe(obs, state, active, continues)
        ends = terminated, dones["__all__"] & ~terminated
        return (state, continues), obs, stacked(rewards), *ends, more

    return reset, step, agents.action_space


def _without_logging(env: Any) -> list[Any]:
    """Lists the layers of `env` inside JaxMARL's logging wrappers. SMAX's enemies are a layer."""
    module = require("jaxmarl.wrappers.baselines", package="jaxmarl", where=_FROM_JAXMARL)
    logging = (
        module.LogWrapper,
        module.MPELogWrapper,
        module.SMAXLogWrapper,
        module.OvercookedV2LogWrapper,
    )
    while is_exactly(env, logging):
        env = env._env  # noqa: SLF001
    if isinstance(env, module.JaxMARLWrapper):
        raise unknown_wrapper_error(_FROM_JAXMARL, env)
    resets_inside = [f"jaxmarl.environments.{name}" for name in ("coin_game", "storm", "mabrax")]
    if any(kind.__module__.startswith(tuple(resets_inside)) for kind in type(env).__mro__):
        raise ValueError(
            f"{_FROM_JAXMARL}: {type(env).__name__} resets itself inside step_env, so its final "
            "observations are lost. Write a JaxEnv(reset, step) that says how its episodes end."
        )
    chain = wrapper_layers(_FROM_JAXMARL, env, module.MultiAgentEnv, "jaxmarl.make")
    if not step_is_from(env, "jaxmarl.environments"):
        raise unknown_wrapper_error(_FROM_JAXMARL, env, "Put your change in the env's step_env.")
    return chain


def _legal_actions(env: Any, agents: AgentSpaces) -> Callable[[Any], list[Any]] | None:
    """Returns a function from a state to each agent's action mask, or None if none is needed.

    For continuous actions, the mask marks the entries that are not padding.
    """
    spaces = agents.spaces
    if not all(hasattr(space, "n") for space in spaces.values()):
        real = [np.ones(space.shape, bool) for space in spaces.values()]
        return (lambda state: real) if len({x.shape for x in real}) > 1 else None

    def legal(state: Any) -> list[Any]:
        try:
            masks = getattr(env, "get_legal_moves", env.get_avail_actions)(state)
        except NotImplementedError:
            masks = {}
        # JaxNav returns a mask of two ones, whatever its action space is.
        return [
            masks[name] != 0 if np.shape(masks.get(name)) == (x.n,) else np.ones(x.n, bool)
            for name, x in spaces.items()
        ]

    return legal
