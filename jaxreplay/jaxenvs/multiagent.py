"""A JaxMARL env as parts of a `JaxEnv`, with its dicts of agents as one axis."""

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
    import_library,
    is_exactly,
    layers,
    step_is_from,
    unknown_wrapper,
    with_later_limit,
)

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
    own = import_library(_WHERE, "jaxmarl.wrappers.baselines", "jaxmarl")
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
    """The arrays stacked, with zeros after those that are smaller."""
    if len({x.ndim for x in arrays}) > 1:
        raise ValueError(
            f"{_WHERE}: the agents' arrays have the shapes {[x.shape for x in arrays]}, but must "
            "have one number of axes to be stacked. Flatten them in the env."
        )
    shape = np.max([x.shape for x in arrays], 0)
    return jnp.stack(
        [jnp.pad(x, [(0, n) for n in shape - x.shape]) if x.ndim else x for x in arrays]
    )
