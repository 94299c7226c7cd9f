"""Adapters for single Gymnasium, dm_env and PettingZoo envs, and for lists of them."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay.host.envs.base import (
    EnvSource,
    ResetResult,
    StepResult,
    check_step_result,
    checked_reset,
    copied_info,
    read_flag,
    read_reward,
    reward_shape,
)
from jaxreplay.host.spaces import Channels, Leaves, SpaceLayout, convert
from jaxreplay.policies.spaces import Spec, dm_env_specs, gymnasium_specs, stack_agents
from jaxreplay.records import PyTree

_MASK = "action_mask"


class SingleStepResult(NamedTuple):
    """The result of one step of one env."""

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
        """Starts a new episode, and returns its first observation and its info."""

    @abc.abstractmethod
    def step(self, action: PyTree) -> SingleStepResult:
        """Takes one action."""


class GymnasiumEnv(SingleEnv):
    """Adapts a `gymnasium.Env`."""

    def __init__(self, env: Any):
        super().__init__(env)
        self.obs_specs = gymnasium_specs(env.observation_space, "obs")
        self.action_specs = gymnasium_specs(env.action_space, "action")
        self._is_new = True

    def reset(self, seed: int | None) -> tuple[PyTree, dict[Any, Any]]:
        if self._is_new:
            self.reward_shape = tuple(n for n in reward_shape(self.env, (), seed) if n != 1)
            self._is_new = False
        obs, info = checked_reset(self.env, seed)
        return obs, dict(info)

    def step(self, action: PyTree) -> SingleStepResult:
        obs, reward, terminated, truncated, info = check_step_result(self.env.step(action))
        flags = read_flag(terminated, "terminated"), read_flag(truncated, "truncated")
        # Continuous-control envs often compute a reward of shape (1,) from their action.
        return SingleStepResult(obs, np.squeeze(reward), *flags, dict(info))


class DmEnv(SingleEnv):
    """Adapts a `dm_env.Environment`, which has no infos, and is seeded only when it is built."""

    def __init__(self, env: Any):
        super().__init__(env)
        self.obs_specs = dm_env_specs(env.observation_spec(), "obs")
        self.action_specs = dm_env_specs(env.action_spec(), "action")
        reward = dm_env_specs(env.reward_spec(), "reward")
        discount = dm_env_specs(env.discount_spec(), "discount")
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

    def step(self, action: PyTree) -> SingleStepResult:
        step = self.env.step(action)
        terminated = step.last() and not np.any(step.discount)
        truncated = step.last() and not terminated
        discount = np.array(step.discount)
        return SingleStepResult(
            step.observation, step.reward, terminated, truncated, {}, (discount,)
        )


class SingleEnvList(EnvSource):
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
        results, rewards, next_obs, obs = [], [], [], []
        reset_infos = {}
        for i, env in enumerate(self._envs):
            result = env.step(self.action.treedef.unflatten([leaf[i] for leaf in actions]))
            results.append(result)
            # Copy first: the reset may write into the same arrays.
            rewards.append(read_reward(result.reward, (), self.reward_shape).copy())
            next_obs.append(self.obs.read(result.obs))
            obs.append(next_obs[-1])
            if result.terminated or result.truncated:
                results[-1] = result._replace(info=copied_info(result.info))
                first, reset_infos[i] = env.reset(None)
                obs[-1] = self.obs.read(first)
        terminated = np.array([result.terminated for result in results])
        truncated = np.array([result.truncated for result in results])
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
            [result.info for result in results],
            tuple(_stack([result.optional for result in results])),
            reset_infos=reset_infos,
        )

    def close(self) -> None:
        for env in self._envs:
            env.env.close()


def _stack(rows: list[Any]) -> Leaves:
    return [np.array(column) for column in zip(*rows, strict=True)]


class _AgentStacker:
    """Stacks the values of agents, padding with zeros where their arrays differ in size."""

    def __init__(self, specs: dict[Any, PyTree], name: str):
        self.layouts = [SpaceLayout(tree, f"{name}[{agent!r}]") for agent, tree in specs.items()]
        self.treedef = self.layouts[0].treedef
        kinds = [
            (layout.treedef, [(len(s.shape), s.dtype.kind == "f") for s in layout.specs])
            for layout in self.layouts
        ]
        for agent, kind in zip(specs, kinds, strict=True):
            if kind != kinds[0]:
                first = next(iter(specs))
                raise ValueError(
                    f"Collector: the {name} of {agent!r} is {specs[agent]}, but that of {first!r} "
                    f"is {specs[first]}. Agents may differ in size, which is padded, but not in "
                    "structure, number of axes or kind of number. Wrap the env so that they "
                    "agree: flatten each space, or group them in a Dict with an entry per kind."
                )
        self.specs, masks = [], []
        for each in zip(*(layout.specs for layout in self.layouts), strict=True):
            masks.append(stack_agents("Collector", [np.ones(spec.shape, bool) for spec in each]))
            dtype = np.result_type(*(spec.dtype for spec in each))
            self.specs.append(Spec(masks[-1].shape, dtype, agent_axes=1))
        self._regions: list[list[Any]] = [
            [(i, *map(slice, spec.shape)) for spec in layout.specs]
            for i, layout in enumerate(self.layouts)
        ]
        self.mask = None if all(mask.all() for mask in masks) else self.treedef.unflatten(masks)

    def stack(self, values: dict[int, Any]) -> PyTree:
        """Stacks the values of some agents into leaves `[A, ...]`. The other agents get zeros."""
        leaves = [np.zeros(spec.shape, spec.dtype) for spec in self.specs]
        for i, value in values.items():
            for j, part in enumerate(self.layouts[i].read(value)):
                leaves[j][self._regions[i][j]] = part
        return self.treedef.unflatten(leaves)

    def pick(self, leaves: list[np.ndarray], i: int) -> PyTree:
        """Extracts agent `i`'s value, without padding, from leaves `[A, ...]`."""
        parts = zip(leaves, self._regions[i], self.layouts[i].specs, strict=True)
        return self.treedef.unflatten([x[region].astype(spec.dtype) for x, region, spec in parts])


class ParallelEnv(SingleEnv):
    """Adapts a `pettingzoo.ParallelEnv`, whose dicts of agents become an axis.

    An episode lasts until no agent is left.
    """

    agents: tuple[Any, ...]

    def __init__(self, env: Any):
        from gymnasium.spaces import Discrete

        super().__init__(env)
        self.agents = tuple(env.possible_agents)
        self._row = {agent: i for i, agent in enumerate(self.agents)}
        self.reward_shape = (len(self.agents),)
        self.optional_fields = {
            "env_discount": np.zeros(self.reward_shape),
            "active": np.zeros(self.reward_shape, bool),
        }
        spaces = {agent: env.action_space(agent) for agent in self.agents}
        self._actions = _AgentStacker(
            {a: gymnasium_specs(space, f"action[{a!r}]") for a, space in spaces.items()}, "action"
        )
        self.action_specs = self._actions.treedef.unflatten(self._actions.specs)
        self._discrete_spaces: list[Any] = []
        self._action_mask: Any = self._actions.mask
        if all(isinstance(space, Discrete) for space in spaces.values()):
            self._discrete_spaces = list(spaces.values())
            counts = np.array([space.n for space in self._discrete_spaces])
            self._action_mask = np.arange(counts.max()) < counts[:, None]
        specs = {a: gymnasium_specs(env.observation_space(a), f"obs[{a!r}]") for a in self.agents}
        self._observations = _AgentStacker(
            {a: self._split_mask(x)[0] for a, x in specs.items()}, "obs"
        )
        self._has_state = callable(getattr(env, "state", None))
        self.obs_specs = None

    def reset(self, seed: int | None) -> tuple[PyTree, dict[Any, Any]]:
        observations, infos = self.env.reset(seed=seed)
        obs = self._observe(observations, infos)
        if self.obs_specs is None:
            # Many envs have a state but no state_space, so the specs come from a value.
            self.obs_specs = {key: _specs_of(x, int(key != "state")) for key, x in obs.items()}
        return obs, _copy_infos(infos)

    def step(self, action: PyTree) -> SingleStepResult:
        leaves, active = jax.tree.leaves(action), self._active
        actions = {agent: self._actions.pick(leaves, self._row[agent]) for agent in self.env.agents}
        if self._discrete_spaces:
            self._check_actions(actions)
        result = check_step_result(self.env.step(actions))
        observations, rewards, terminations, truncations, infos = result
        died = active & self._flags(terminations, "terminations")
        cut = active & ~died & self._flags(truncations, "truncations")
        ended = not self.env.agents
        # If any agent was only truncated, the learner must bootstrap from the last observation.
        truncated = ended and bool(cut.any())
        return SingleStepResult(
            self._observe(observations, infos),
            np.array([np.squeeze(rewards.get(agent, 0)) for agent in self.agents], float),
            ended and not truncated,
            truncated,
            _copy_infos(infos),
            (active & ~died, active),
        )

    def _flags(self, values: Mapping[Any, Any], name: str) -> np.ndarray:
        return np.array([read_flag(values.get(agent, False), name) for agent in self.agents])

    def _split_mask(self, obs: Any) -> tuple[Any, Any]:
        """Returns an agent's observation, or its specs, without the action mask; and the mask."""
        if not (self._discrete_spaces and isinstance(obs, Mapping) and _MASK in obs):
            return obs, None
        rest = {key: value for key, value in obs.items() if key != _MASK}
        return rest["observation"] if list(rest) == ["observation"] else rest, obs[_MASK]

    def _observe(self, observations: Mapping[Any, Any], infos: Mapping[Any, Any]) -> PyTree:
        self._active = np.zeros(len(self.agents), bool)
        for agent in self.env.agents:
            if agent not in self._row or agent not in observations:
                raise ValueError(
                    f"Collector: {agent!r} is in env.agents, so it must be in possible_agents and "
                    f"have an observation, but those are {list(self.agents)} and "
                    f"{list(observations)}. Correct the env."
                )
            self._active[self._row[agent]] = True
        action_mask = self._action_mask.copy() if self._discrete_spaces else self._action_mask
        seen = {}
        for agent, i in self._row.items():
            if agent not in observations:
                continue
            seen[i], mask = self._split_mask(observations[agent])
            mask = infos.get(agent, {}).get(_MASK) if mask is None else mask
            # An absent agent keeps all its actions, so that a masked softmax stays finite.
            if self._discrete_spaces and mask is not None and self._active[i]:
                count = int(self._discrete_spaces[i].n)
                name = f"{_MASK} of {agent!r}"
                action_mask[i, :count] = convert(mask, (count,), np.dtype(bool), name)
        obs = {
            "observation": self._observations.stack(seen),
            "observation_mask": self._observations.mask,
            _MASK: action_mask,
            "active": self._active,
            "state": self._state(),
        }
        return {key: value for key, value in obs.items() if value is not None}

    def _state(self) -> PyTree:
        if self._has_state:
            try:
                return self.env.state()
            except NotImplementedError:
                self._has_state = False
            except TypeError:
                # PettingZoo's rock-paper-scissors shadows the method with an attribute.
                self._has_state = callable(getattr(self.env, "unwrapped", self.env).state)
                if self._has_state:
                    raise
        return None

    def _check_actions(self, actions: dict[Any, Any]) -> None:
        for agent, action in actions.items():
            space = self._discrete_spaces[self._row[agent]]
            if not space.start <= action < space.start + space.n:
                raise ValueError(
                    f"Collector: the policy chose action {action} for {agent!r}, whose space is "
                    f"{space}. Mask the logits with obs['action_mask']."
                )


def _specs_of(value: PyTree, agent_axes: int) -> PyTree:
    if isinstance(value, Mapping):
        return {key: _specs_of(part, agent_axes) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(_specs_of(part, agent_axes) for part in value)
    array = np.asarray(value)
    return Spec(array.shape, array.dtype, agent_axes)


def _copy_infos(infos: Mapping[Any, Any]) -> dict[Any, Any]:
    """Copies each agent's info, because envs tend to keep one dict per agent and update it."""
    return {key: dict(info) if isinstance(info, dict) else info for key, info in infos.items()}
