"""`EnvSource`, the interface over every host env library, and what its adapters share."""

from __future__ import annotations

import abc
import copy
import dataclasses
import inspect
import math
import types
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from jaxreplay.host.spaces import Leaves, SpaceLayout, as_stored, convert
from jaxreplay.policies.spaces import Spec
from jaxreplay.validation.settings import describe

InfoKeys: TypeAlias = Sequence[str] | Mapping[str, Any]
EnvInfos: TypeAlias = Mapping[int, dict[Any, Any]]
"""The infos of a few envs, by their rows in a batch."""


def env_info(info: Any, row: int, batch_size: int) -> dict[Any, Any]:
    """Extracts one env's info from a batch's: a dict of arrays, or a list of one dict per env."""
    if isinstance(info, list):
        return dict(info[row])
    picked = {}
    for key, value in info.items():
        is_mask = isinstance(key, str) and key.startswith("_") and key[1:] in info
        present = info.get(f"_{key}")
        if is_mask or key == "final_obs" or (present is not None and not present[row]):
            continue
        if isinstance(value, Mapping):
            picked[key] = env_info(value, row, batch_size)
        elif isinstance(value, np.ndarray | jax.Array) and value.shape[:1] == (batch_size,):
            value = np.asarray(value)
            picked[key] = value[row].copy() if value.ndim > 1 else value[row]
        else:
            picked[key] = value
    return picked


def copied_info(info: Any) -> Any:
    """Copies the dicts, lists and arrays of an info. Other objects may not be copyable."""
    if type(info) is dict:
        return {key: copied_info(value) for key, value in info.items()}
    if type(info) is list:
        return list(map(copied_info, info))
    return info.copy() if isinstance(info, np.ndarray) else info


class InfoColumns:
    """Reads some keys of the infos, each as an array `[B, ...]` or `[B, agents, ...]`.

    Args:
        argument: The name of the `Collector` argument that gave `keys`, for errors.
        info: The info of a reset. It gives the shape and dtype of keys that have no default.
    """

    def __init__(
        self,
        argument: str,
        keys: InfoKeys,
        info: Any,
        batch_size: int,
        agents: Sequence[Any] | None,
    ):
        self._argument, self._batch_size, self._agents = argument, batch_size, agents
        if not isinstance(keys, Mapping):
            names = [keys] if isinstance(keys, str) else keys
            keys = {key: self._infer_default(key, info) for key in names}
        self._defaults = {}
        for key, default in keys.items():
            array = np.asarray(default)
            if array.dtype.kind not in "biuf":
                raise TypeError(
                    f"Collector: {argument}[{key!r}] is {default!r}, but only numbers and arrays "
                    "of them can be stored. Read other infos from collector.infos."
                )
            self._defaults[key] = as_stored(f"{argument}[{key!r}]", array).copy()

    def examples(self) -> dict[str, np.ndarray]:
        """Returns one env's default for each key, in the order of `read`."""
        agents = () if self._agents is None else (len(self._agents),)
        return {key: np.broadcast_to(x, agents + x.shape) for key, x in self._defaults.items()}

    def read(self, info: Any, overrides: EnvInfos, required: np.ndarray | None = None) -> Leaves:
        """Returns one step's values, with the default where an env did not give the key.

        Args:
            overrides: Infos that replace some envs' parts of `info`.
            required: The envs that must give every key.
        """
        if isinstance(info, list):
            info, overrides = {}, {**dict(enumerate(info)), **overrides}
        return [self._column(key, info, overrides, required) for key in self._defaults]

    def _column(
        self, key: str, info: Mapping[Any, Any], overrides: EnvInfos, required: np.ndarray | None
    ) -> np.ndarray:
        default, name = self._defaults[key], f"info[{key!r}]"
        agents = () if self._agents is None else (len(self._agents),)
        column = np.full((self._batch_size, *agents, *default.shape), default)
        given = np.full(self._batch_size, key in info) & np.asarray(info.get(f"_{key}", True))
        given[list(overrides)] = False
        if given.any():
            values = np.asarray(info[key])[given]
            # Gymnasium keeps values of types that it does not know in object arrays.
            values = values.tolist() if values.dtype == object else values
            column[given] = convert(values, (len(values), *default.shape), default.dtype, name)
        for row, own in overrides.items():
            for agent, part in enumerate(self._per_agent(own)):
                if key in part:
                    given[row] = True
                    place = (row, agent) if agents else (row,)
                    column[place] = convert(part[key], default.shape, default.dtype, name)
        if required is not None and (required & ~given).any():
            raise ValueError(
                f"Collector: {self._argument} names {key!r}, but a step's info lacks it. Give a "
                f"default for such steps: {self._argument}={{{key!r}: default}}."
            )
        return column

    def _per_agent(self, info: Mapping[Any, Any]) -> list[Mapping[Any, Any]]:
        return [info] if self._agents is None else [info.get(a, {}) for a in self._agents]

    def _infer_default(self, key: str, info: Any) -> Any:
        rows = range(self._batch_size)
        parts = [part for i in rows for part in self._per_agent(env_info(info, i, len(rows)))]
        for part in parts:
            if key in part:
                value = np.asarray(part[key])
                return np.zeros_like(value) if value.dtype.kind in "biuf" else part[key]
        raise ValueError(
            f"Collector: {self._argument} names {key!r}, but the info of a reset has only "
            f"{list(parts[0])}, so its shape is unknown. Give a default for steps that lack it: "
            f"{self._argument}={{{key!r}: 0.0}}."
        )


NO_INFOS: EnvInfos = types.MappingProxyType({})


class ResetResult(NamedTuple):
    """The first observations `[B, ...]`. `ids` lists their envs; None means all, in order."""

    obs: Leaves
    info: Any
    ids: np.ndarray | None = None


class StepResult(NamedTuple):
    """The result of one step of a batch of envs. Arrays are `[B, ...]`.

    Attributes:
        obs: The observations to act on next. Unless an env was reset, `obs is next_obs`.
        next_obs: The observations that the actions led to. Neither list's arrays change later.
        restarts: The env's next step starts an episode, because this one ended it or is not valid.
        valid: False where the env ignored the action and reset itself.
        info: A vector env's dict of arrays, or a list of one dict per env.
        optional: The values of the source's `optional_fields`.
        ids: The envs in this batch. None means all, in order.
        final_infos: The infos that belong to `next_obs`, for envs where `info` holds another.
        reset_infos: The same for `obs`.
    """

    obs: Leaves
    next_obs: Leaves
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    restarts: np.ndarray
    valid: np.ndarray
    info: Any
    optional: tuple[np.ndarray, ...] = ()
    ids: np.ndarray | None = None
    final_infos: EnvInfos = NO_INFOS
    reset_infos: EnvInfos = NO_INFOS


class EnvSource(abc.ABC):
    """A batch of envs that reset themselves. Their shapes are known after the first `reset`.

    Attributes:
        batch_size: The envs in each step's result: fewer than `num_envs` in an asynchronous pool.
        optional_fields: One env's example of each optional `Transition` field that it fills.
        agents: The names along the agent axis, if there is one.
    """

    num_envs: int
    batch_size: int
    obs: SpaceLayout
    action: SpaceLayout
    optional_fields: dict[str, np.ndarray]
    reward_shape: tuple[int, ...] = ()
    agents: tuple[Any, ...] | None = None

    @abc.abstractmethod
    def reset(self, seed: int | None) -> ResetResult:
        """Starts a new episode in every env; env `i` is seeded with `seed + i`."""

    @abc.abstractmethod
    def step(self, action: Leaves) -> StepResult:
        """Steps the envs of the latest result."""

    @abc.abstractmethod
    def close(self) -> None:
        """Releases the envs."""

    def abort(self) -> None:  # noqa: B027
        """Interrupts a step that hangs on another thread, if possible."""

    def can_reset(self) -> bool:
        """Returns whether `reset` may be called now."""
        return True

    def fixed_seed(self) -> int | None:
        """Returns the first env's seed, if it is known and `reset` cannot change it."""
        return None

    def recover(self) -> ResetResult:
        """Returns observations to act on after an error, which may have interrupted a step."""
        return self.reset(None)


# Tracks who is stepping each env, so that two collectors never mix up their observations.


@dataclasses.dataclass
class EnvUsage:
    """What is known about one env across all collectors. It does not keep the env alive.

    Attributes:
        owner: The claim that reset the env last.
        has_pending_steps: The env is an asynchronous pool that has been started.
    """

    owner: weakref.ref[Claim] | None = None
    has_pending_steps: bool = False


_USAGES: weakref.WeakValueDictionary[int, EnvUsage] = weakref.WeakValueDictionary()
"""By the id of the env. Whoever holds a usage also holds its env, so that the id is not reused."""


def usage_of(env: Any) -> EnvUsage:
    """Returns the usage of an unwrapped env. It lasts as long as somebody holds it."""
    return _USAGES.setdefault(id(env), EnvUsage())


class Claim:
    """One collector's or evaluation's ownership of its envs.

    Attributes:
        lost: Someone else has reset the envs since `take`.
        exclusive: An actor's thread may step them at any moment, so nobody else may take them.
    """

    def __init__(self, envs: Any):
        self._envs = _unwrapped_envs(envs)
        self._usages = [usage_of(env) for env in self._envs]
        self.lost = self.exclusive = False

    def take(self) -> None:
        """Takes the envs from their present owners. Call it before resetting them."""
        owners = {usage.owner() for usage in self._usages if usage.owner}
        others = [owner for owner in owners if owner is not None and owner is not self]
        if any(other.exclusive for other in others):
            raise RuntimeError(
                "Collector: these envs are being stepped by Actors, on another thread. "
                "Build separate envs for evaluate, and for each collector."
            )
        for other in others:
            other.lost = True
        for usage in self._usages:
            usage.owner = weakref.ref(self)
        self.lost = False


def _unwrapped_envs(envs: Any) -> list[Any]:
    """Lists the envs beneath all wrappers, with the members of a list or a `SyncVectorEnv`."""
    if isinstance(envs, list | tuple):
        return [inner for env in envs for inner in _unwrapped_envs(env)]
    base = getattr(envs, "unwrapped", None)
    base = envs if base is None else base
    members = getattr(base, "envs", None)
    return [base, *(_unwrapped_envs(members) if isinstance(members, list | tuple) else ())]


# Checks of the rewards, flags and tuples that an env's `reset` and `step` return.


_OLD_GYM = "An env of the old `gym` package needs Shimmy's GymV21CompatibilityV0."


def wrapper_chain(env: Any) -> Iterator[Any]:
    """Yields `env`, and then each env that it wraps."""
    while env is not None:
        yield env
        env = getattr(env, "__dict__", {}).get("env")


def checked_reset(env: Any, seed: int | None) -> tuple[Any, Any]:
    """Resets a Gymnasium env, and returns `(obs, info)`."""
    if not inspect.signature(env.reset).parameters:
        raise TypeError(
            "Collector: the env's reset takes no seed, but Gymnasium's is "
            f"reset(*, seed=None, options=None), and returns (obs, info). {_OLD_GYM}"
        )
    result = env.reset(seed=seed)
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if not (is_pair and (isinstance(result[1], list) or hasattr(result[1], "items"))):
        raise TypeError(
            f"Collector: the env's reset returned {describe(result)}, but must return "
            f"(obs, info). Return `obs, {{}}`. {_OLD_GYM}"
        )
    return result[0], result[1]


def check_step_result(result: Any) -> tuple[Any, ...]:
    """Checks that a Gymnasium `step` returned five values, and returns them."""
    if not isinstance(result, tuple | list) or len(result) != 5:
        raise TypeError(
            f"Collector: the env's step returned {describe(result)}, but must return (obs, reward, "
            "terminated, truncated, info). Four values with one `done` are converted by "
            "gymnasium.utils.step_api_compatibility.convert_to_terminated_truncated_step_api. "
            + _OLD_GYM
        )
    return tuple(result)


def read_flags(value: Any, batch: tuple[int, ...], name: str) -> np.ndarray:
    """Converts `terminated` or `truncated` to bools. It refuses NaN, which would count as true."""
    if type(value) is np.ndarray and value.dtype.kind == "b" and value.shape == batch:
        return value
    array = np.asarray(value)
    if array.dtype.kind not in "biuf" or (array != array).any() or array.size != math.prod(batch):
        raise ValueError(
            f"Collector: the env's {name} is {value!r}, but must be True or False for each env. "
            "Correct the env, or the wrapper that computes it."
        )
    return array.astype(bool).reshape(batch)


def read_flag(value: Any, name: str) -> bool:
    """Converts one env's or agent's flag to a bool."""
    return bool(value if isinstance(value, bool | np.bool_) else read_flags(value, (), name))


def read_reward(value: Any, batch: tuple[int, ...], shape: tuple[int, ...]) -> np.ndarray:
    """Checks and returns the rewards of `batch` envs, each of `shape`."""
    if type(value) is np.ndarray and value.dtype.kind == "f" and value.shape == batch + shape:
        return value
    if (came := np.shape(value)) != batch + shape:
        raise ValueError(
            f"Collector: the env's reward has shape {came}, but {batch + shape} was expected. "
            "Declare a vector reward by giving the env a reward_space, as in "
            f"env.reward_space = Box(-np.inf, np.inf, {came[len(batch) :]})."
        )
    return convert(value, batch + shape, np.dtype(float), "reward")


def reward_shape(env: Any, batch: tuple[int, ...], seed: int | None) -> tuple[int, ...]:
    """Returns the shape of one env's reward: that of its `reward_space` (MO-Gymnasium), or `()`.

    A wrapper such as `LinearReward` may change the shape without updating the space, so a wrapped
    env takes one trial step before its first episode. That step is seeded, because wrappers that
    keep statistics will remember it.
    """
    wrapped = False
    for layer in wrapper_chain(env):
        space = getattr(layer, "single_reward_space", getattr(layer, "reward_space", None))
        if shape := getattr(space, "shape", None):
            if not wrapped:
                return tuple(shape)
            checked_reset(env, seed)
            actions = copy.deepcopy(env.action_space)
            actions.seed(0)
            return np.shape(check_step_result(env.step(actions.sample()))[1])[len(batch) :]
        if space is not None:
            break
        wrapped |= type(layer).__module__ != "gymnasium.wrappers.common"
    return ()


class InfoObservations(EnvSource):
    """Wraps a source, so that it observes `{"observation": obs, key: info[key]}`.

    A multi-agent observation is such a dict already, and gains the keys that it lacks.
    """

    def __init__(self, source: EnvSource, keys: InfoKeys):
        self._source, self._keys = source, [keys] if isinstance(keys, str) else keys
        self.num_envs, self.batch_size = source.num_envs, source.batch_size
        self.agents, self.optional_fields = source.agents, source.optional_fields
        self._columns: InfoColumns | None = None

    def reset(self, seed: int | None) -> ResetResult:
        return self._with_info_keys(self._source.reset(seed))

    def recover(self) -> ResetResult:
        return self._with_info_keys(self._source.recover())

    def step(self, action: Leaves) -> StepResult:
        step = self._source.step(action)
        # No action follows a termination, so many envs give no action mask there.
        ended = step.terminated
        obs = next_obs = self._join(step.next_obs, step.info, step.final_infos, ~ended)
        if step.obs is not step.next_obs:
            obs = self._join(step.obs, step.info, step.reset_infos, np.ones_like(ended))
        return step._replace(obs=obs, next_obs=next_obs)

    def can_reset(self) -> bool:
        return self._source.can_reset()

    def fixed_seed(self) -> int | None:
        return self._source.fixed_seed()

    def close(self) -> None:
        self._source.close()

    def abort(self) -> None:
        self._source.abort()

    def _with_info_keys(self, start: ResetResult) -> ResetResult:
        if self._columns is None:
            self._build_layout(start.info)
        # A pool that continues after an error may have just ended an episode.
        required = np.full(self.batch_size, start.ids is None)
        return start._replace(obs=self._join(start.obs, start.info, {}, required))

    def _build_layout(self, info: Any) -> None:
        inner, keys = self._source.obs, self._keys
        self.action, self.reward_shape = self._source.action, self._source.reward_shape
        leaf_numbers = inner.treedef.unflatten(range(len(inner.specs)))
        leaf_numbers = {"observation": leaf_numbers} if self.agents is None else leaf_numbers
        if self.agents is not None and "action_mask" in leaf_numbers and "action_mask" in keys:
            kept = [key for key in keys if key != "action_mask"]  # It is read from the info too.
            keys = {key: keys[key] for key in kept} if isinstance(keys, Mapping) else kept
        if taken := [key for key in keys if key in leaf_numbers]:
            raise ValueError(
                f"Collector: obs_info_keys names {taken[0]!r}, but the observation has that key "
                "already. Rename it in the info, with a wrapper."
            )
        self._columns = InfoColumns("obs_info_keys", keys, info, self.batch_size, self.agents)
        examples = self._columns.examples()
        leaf_numbers |= {key: len(inner.specs) + i for i, key in enumerate(examples)}
        specs = [*inner.specs, *(Spec(x.shape, x.dtype) for x in examples.values())]
        self._order = jax.tree.leaves(leaf_numbers)
        self.obs = SpaceLayout(jax.tree.map(specs.__getitem__, leaf_numbers), "obs")

    def _join(self, obs: Leaves, info: Any, overrides: Any, required: np.ndarray) -> Leaves:
        assert self._columns is not None
        has_defaults = isinstance(self._keys, Mapping)
        leaves = obs + self._columns.read(info, overrides, None if has_defaults else required)
        return [leaves[i] for i in self._order]
