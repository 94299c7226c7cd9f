"""`evaluate`: runs a policy for a number of whole episodes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxreplay.backend.devices import allowing_transfers
from jaxreplay.host.envs import adapt
from jaxreplay.host.envs.base import Claim, InfoKeys
from jaxreplay.host.spaces import Channels
from jaxreplay.host.steppers import Episode, StepperSettings, make_stepper
from jaxreplay.records import PyTree
from jaxreplay.validation.settings import check_int


class Evaluation(NamedTuple):
    """The `E` episodes that `evaluate` ran, sorted by env.

    Attributes:
        returns: `[E]`, or `[E, ...]` for agents or objectives. Their undiscounted returns.
        lengths: `[E]`. Their numbers of steps.
        infos: The info of each one's last step.

    Example:
        >>> result = rp.Evaluation(np.array([1.0, 3.0]), np.array([5, 7]), [{}, {}])
        >>> float(result.returns.mean())
        2.0
    """

    returns: np.ndarray
    lengths: np.ndarray
    infos: list[dict[Any, Any]]


def evaluate(
    envs: Any,
    policy: Callable[..., Any],
    params: PyTree,
    num_episodes: int,
    *,
    seed: int | None = None,
    carry: PyTree = None,
    channels: Channels = None,
    obs_info_keys: InfoKeys = (),
    jit: bool = False,
    autoreset_mode: Any = None,
) -> Evaluation:
    """Resets `envs` and runs a policy in them for `num_episodes` episodes. *Host.*

    Each env's share of the episodes is fixed beforehand, since taking the first to end would
    favour short ones. So the episodes of every env must end. The envs are left open. With
    `jit=True` each call compiles the policy again; a policy in `jax.jit` is compiled only once.

    Args:
        envs: Anything that `Collector` takes. A collector that shares them starts new episodes.
        policy: As for `Collector`, as are `seed`, `carry`, `channels`, `obs_info_keys`,
            `jit` and `autoreset_mode`.
        params: The policy's parameters.
        num_episodes: How many episodes to run, over all envs.

    Example:
        >>> import gymnasium
        >>> push_left = lambda params, obs, key: (jnp.zeros(len(obs), int), None)
        >>> envs = gymnasium.make_vec("CartPole-v1", 4)
        >>> rp.evaluate(envs, push_left, None, 10, seed=1000).returns.shape
        (10,)
    """
    check_int("evaluate", "num_episodes", num_episodes)
    source = adapt(envs, channels, obs_info_keys, autoreset_mode)
    # Inlining a jitted policy would compile it again at each call.
    settings = StepperSettings(policy, carry=carry, jit=jit, inline=False)
    shares = [len(range(env, num_episodes, source.num_envs)) for env in range(source.num_envs)]
    episodes: list[Episode] = []
    with allowing_transfers():
        stepper = make_stepper(source, Claim(envs), settings, seed, first_env=0)
        stepper.bind(params)
        while len(episodes) < num_episodes:
            ended = stepper.run(stepper.begin(1)).episodes
            for episode in ended:
                if shares[episode.env]:
                    shares[episode.env] -= 1
                    episodes.append(episode)
    returns, lengths, _, infos = zip(*sorted(episodes, key=lambda e: e.env), strict=True)
    return Evaluation(np.array(returns), np.array(lengths), list(infos))
