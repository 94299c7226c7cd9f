"""Envs that come one at a time: Gymnasium's single envs and dm_env's, and lists of them."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay.host.envs.answers import (
    check_step_result,
    read_flag,
    read_reward,
    reset_result,
    reward_shape,
)
from jaxreplay.host.envs.base import EnvSource, ResetResult, StepResult
from jaxreplay.host.infos import copied_info
from jaxreplay.host.spaces import Channels, Leaves, SpaceLayout, Spec, space_specs
from jaxreplay.records import PyTree


class Outcome(NamedTuple):
    """One env's answer to an action."""

    obs: PyTree
    reward: Any
    terminated: bool
    truncated: bool
    info: dict[Any, Any]
    optional: tuple[Any, ...] = ()


class SingleEnv(abc.ABC):
    """One env, which does not reset itself. Its specs are known after the first `reset`."""

    obs_specs: PyTree
    action_specs: PyTree
    reward_shape: tuple[int, ...] = ()
    agents: tuple[Any, ...] | None = None

    def __init__(self, env: Any):
        self.env = env
        self.optional_fields: dict[str, np.ndarray] = {}

    @abc.abstractmethod
    def reset(self, seed: int | None) -> tuple[PyTree, dict[Any, Any]]:
        """The first observation and the info of a new episode."""

    @abc.abstractmethod
    def step(self, action: PyTree) -> Outcome:
        """Takes one action."""


class GymnasiumEnv(SingleEnv):
    """A `gymnasium.Env`."""

    def __init__(self, env: Any):
        super().__init__(env)
        self.obs_specs = space_specs(env.observation_space, "obs")
        self.action_specs = space_specs(env.action_space, "action")
        self._is_new = True

    def reset(self, seed: int | None) -> tuple[PyTree, dict[Any, Any]]:
        if self._is_new:
            self.reward_shape = tuple(n for n in reward_shape(self.env, (), seed) if n != 1)
            self._is_new = False
        obs, info = reset_result(self.env, seed)
        return obs, dict(info)

    def step(self, action: PyTree) -> Outcome:
        obs, reward, terminated, truncated, info = check_step_result(self.env.step(action))
        flags = read_flag(terminated, "terminated"), read_flag(truncated, "truncated")
        # Continuous-control envs often compute a reward of shape (1,) from their action.
        return Outcome(obs, np.squeeze(reward), *flags, dict(info))


class DmEnv(SingleEnv):
    """A `dm_env.Environment`. It has no infos, and takes its seed when it is built."""

    def __init__(self, env: Any):
        super().__init__(env)
        self.obs_specs = _dm_specs(env.observation_spec(), "obs")
        self.action_specs = _dm_specs(env.action_spec(), "action")
        reward = _dm_specs(env.reward_spec(), "reward")
        discount = _dm_specs(env.discount_spec(), "discount")
        if not isinstance(reward, Spec) or getattr(discount, "shape", 0) not in ((), reward.shape):
            raise TypeError(
                f"Collector: the env's reward is {reward} and its discount {discount}, but the "
                "reward must be one array, and the discount a scalar or of the same shape. "
                "Stack them with a wrapper."
            )
        self.reward_shape = reward.shape
        self.optional_fields = {"env_discount": np.zeros(discount.shape)}

    def reset(self, seed: int | None) -> tuple[PyTree, dict[Any, Any]]:
        return self.env.reset().observation, {}

    def step(self, action: PyTree) -> Outcome:
        step = self.env.step(action)
        terminated = step.last() and not np.any(step.discount)
        truncated = step.last() and not terminated
        discount = np.array(step.discount)
        return Outcome(step.observation, step.reward, terminated, truncated, {}, (discount,))


def _dm_specs(spec: Any, name: str) -> PyTree:
    if isinstance(spec, Mapping):
        return {key: _dm_specs(part, f"{name}[{key!r}]") for key, part in spec.items()}
    if isinstance(spec, tuple | list):
        parts = [_dm_specs(part, f"{name}[{i}]") for i, part in enumerate(spec)]
        return type(spec)(*parts) if hasattr(spec, "_fields") else type(spec)(parts)
    if np.dtype(spec.dtype).kind not in "biuf":
        raise TypeError(
            f"Collector: {name} is {spec!r}, but JAX arrays hold only numbers. "
            "Drop or encode it with a wrapper."
        )
    return Spec(tuple(spec.shape), np.dtype(spec.dtype))


class SingleEnvs(EnvSource):
    """Steps envs one after another, and resets each as soon as its episode ends."""

    def __init__(self, envs: list[SingleEnv], channels: Channels):
        self._envs, self._channels = envs, channels
        self.num_envs = self.batch_size = len(envs)
        self.agents, self.optional_fields = envs[0].agents, envs[0].optional_fields

    def reset(self, seed: int | None) -> ResetResult:
        results = [e.reset(None if seed is None else seed + i) for i, e in enumerate(self._envs)]
        first = self._envs[0]
        for i, env in enumerate(self._envs):
            for name in "agents", "obs_specs", "action_specs", "reward_shape":
                if getattr(env, name) != getattr(first, name):
                    raise ValueError(
                        f"Collector: env {i} has {name} {getattr(env, name)}, but env 0 has "
                        f"{getattr(first, name)}. Give each kind of env a Collector of its own."
                    )
        self.obs = SpaceLayout(first.obs_specs, "obs", self._channels)
        self.action = SpaceLayout(first.action_specs, "action")
        self.reward_shape = first.reward_shape
        obs = _stack([self.obs.read(obs) for obs, _ in results])
        return ResetResult(obs, [info for _, info in results])

    def step(self, action: Leaves) -> StepResult:
        actions = jax.tree.leaves(self.action.for_env(action))
        outcomes, rewards, next_obs, obs = [], [], [], []
        reset_infos = {}
        for i, env in enumerate(self._envs):
            outcome = env.step(self.action.treedef.unflatten([leaf[i] for leaf in actions]))
            outcomes.append(outcome)
            # Copy first: the reset may write into the same arrays.
            rewards.append(read_reward(outcome.reward, (), self.reward_shape).copy())
            next_obs.append(self.obs.read(outcome.obs))
            obs.append(next_obs[-1])
            if outcome.terminated or outcome.truncated:
                outcomes[-1] = outcome._replace(info=copied_info(outcome.info))
                first, reset_infos[i] = env.reset(None)
                obs[-1] = self.obs.read(first)
        terminated = np.array([outcome.terminated for outcome in outcomes])
        truncated = np.array([outcome.truncated for outcome in outcomes])
        done = terminated | truncated
        stacked = _stack(next_obs)
        return StepResult(
            _stack(obs) if done.any() else stacked,
            stacked,
            np.array(rewards),
            terminated,
            truncated,
            done,
            np.ones(self.num_envs, bool),
            [outcome.info for outcome in outcomes],
            tuple(_stack([outcome.optional for outcome in outcomes])),
            reset_infos=reset_infos,
        )

    def close(self) -> None:
        for env in self._envs:
            env.env.close()


def _stack(rows: list[Any]) -> Leaves:
    return [np.array(column) for column in zip(*rows, strict=True)]
