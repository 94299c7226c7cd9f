"""MAPPO on an MPE task: agents share an actor, and the critic also sees the env's state."""

import re
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxreplay as rp
from jaxreplay.examples import common, ppo
from jaxreplay.examples.networks import Categorical, Network, exploit
from jaxreplay.validation.settings import require

Obs = dict[str, jax.Array]
"""A collector's multi-agent observation: leaves of `[..., agents, ...]`, and a shared `state`."""


class TeamActor(nnx.Module):
    def __init__(self, obs_size: int, actions: int, rngs: nnx.Rngs) -> None:
        self.network = Network((obs_size,), actions, rngs, last_scale=1e-4)

    def __call__(self, obs: Obs) -> Categorical:
        logits = self.network(obs["observation"])
        return Categorical(nnx.log_softmax(jnp.where(obs["action_mask"], logits, -1e9)))

    def action(self, raw_action: jax.Array) -> jax.Array:
        return raw_action


class Team(nnx.Module):
    def __init__(self, env: Any, rngs: nnx.Rngs) -> None:
        # The collector pads smaller agents to the largest.
        obs_size = max(env.observation_space(agent).shape[0] for agent in env.possible_agents)
        actions = max(int(env.action_space(agent).n) for agent in env.possible_agents)
        self.actor = TeamActor(obs_size, actions, rngs)
        self.critic = Network((obs_size + env.state_space.shape[0],), 1, rngs)

    def value(self, obs: Obs) -> jax.Array:
        own = obs["observation"]
        state = jnp.repeat(obs["state"][..., None, :], own.shape[-2], axis=-2)
        return self.critic(jnp.concatenate([own, state], axis=-1))[..., 0]


def make_envs(name: str) -> list[Any]:
    """`name` is without its version, which depends on the release of mpe2."""
    modules = require("mpe2.all_modules", "multiagent").mpe_environments
    tasks = {re.sub(r"^mpe/|_v\d+$", "", task): module for task, module in modules.items()}
    if name not in tasks:
        raise SystemExit(f"--env {name} is none of: {', '.join(tasks)}.")
    return [tasks[name].parallel_env() for _ in range(ppo.NUM_ENVS)]


def mean_return(envs: list[Any], policy: Any, net: Any, *, episodes: int, seed: int) -> float:
    """Per agent."""
    return float(np.mean(rp.evaluate(envs[:episodes], policy, net, episodes, seed=seed).returns))


def main(argv: common.Argv = None) -> common.TrainingResult:
    args = common.parser(__doc__, "simple_spread", 40_000).parse_args(argv)
    envs, score = make_envs(args.env), partial(mean_return, make_envs(args.env))
    progress = common.Progress(args, None, every=4096, score=partial(score, exploit))
    ppo.train(envs, partial(Team, envs[0]), progress)
    uniform = rp.random_policy(envs[0].action_space)
    return progress.finish(baseline=progress.test(None, partial(score, uniform)))


if __name__ == "__main__":
    main()
