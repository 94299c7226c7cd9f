"""`JaxEnv`: one env as two pure functions. `EnvBatch` runs and checks many copies of it."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import keystr

from jaxreplay.backend.tracing import strongly_typed
from jaxreplay.jaxenvs import adapters, physics
from jaxreplay.jaxenvs.libraries import ENV_AXIS, ResetAndMerge
from jaxreplay.records import PyTree
from jaxreplay.validation.settings import describe


@dataclasses.dataclass(frozen=True, eq=False)
class JaxEnv:
    """One env, with no batch axis, that does not reset itself. A `Rollout` steps many of them.

    Args:
        reset: `reset(key) -> (state, obs)`. Both are pytrees of arrays.
        step: `step(state, action, key) -> (state, obs, reward, terminated, truncated)`. At an
            episode's end, `obs` is the final observation. A sixth result may be a dict with any of
            `env_discount`, `active` and `extras` (a dict), which go into the `Trajectory`.
        action_space: Any space that `random_policy` takes. If it is given, the policy's actions
            are checked against its shapes. Every adapter sets it.
        reset_from: `reset_from(state, key) -> (state, obs)` begins each episode after an env's
            first, from the state in which the last one ended. A curriculum needs this.
        with_state: The policy and the critic also see the env's state, as `obs["state"]`, for a
            search. It is not stored. `obs` must be a dict.

    Example:
        >>> def reset(key):
        ...     return 0, 0
        >>> def step(count, action, key):
        ...     return count + 1, count + 1, action * 1.0, False, count + 1 == 3
        >>> rp.JaxEnv(reset, step).step(2, 1, jax.random.key(0))
        (3, 3, 1.0, False, True)
    """

    reset: Callable[[Array], tuple[PyTree, PyTree]]
    step: Callable[[PyTree, PyTree, Array], tuple[Any, ...]]
    action_space: Any = None
    reset_from: Callable[[PyTree, Array], tuple[PyTree, PyTree]] | None = None
    with_state: bool = False

    def __post_init__(self) -> None:
        for name in ("reset", "step", *["reset_from"] * (self.reset_from is not None)):
            if not callable(function := getattr(self, name)):
                raise TypeError(
                    f"JaxEnv: {name} is {describe(function)}, but must be a function. For a "
                    "library's env, use its adapter, such as JaxEnv.from_gymnax(env, params)."
                )

    @classmethod
    def from_gymnax(cls, env: Any, params: Any = None) -> Self:
        """Adapts an env of gymnax 1.1 or newer, bare or in gymnax's own wrappers."""
        return cls(*adapters.gymnax(env, params))

    @classmethod
    def from_brax(
        cls, env: Any, *, episode_length: int | None = None, trust_wrappers: bool = False
    ) -> Self:
        """Adapts a Brax env, and removes the wrappers that batch it and reset it.

        Episodes are truncated at `episode_length`: by default the wrapped env's, or else 1,000.
        With a `randomization_fn`, env `i` keeps model `i`. A wrapper with a `step` of your own is
        refused, unless `trust_wrappers` says that it never resets the env. The same holds for
        Playground, Jumanji and XLand-MiniGrid.
        """
        return cls(*physics.brax(env, episode_length, trust_wrappers))

    @classmethod
    def from_playground(
        cls, env: Any, *, episode_length: int | None = None, trust_wrappers: bool = False
    ) -> Self:
        """Adapts a MuJoCo Playground env, like `from_brax`. The default length is its config's."""
        return cls(*physics.playground(env, episode_length, trust_wrappers))

    @classmethod
    def from_jumanji(cls, env: Any, *, trust_wrappers: bool = False) -> Self:
        """Adapts a Jumanji env. Its `time_limit` truncates, and each agent has its own discount."""
        return cls(*adapters.jumanji(env, trust_wrappers))

    @classmethod
    def from_craftax(cls, env: Any, params: Any = None) -> Self:
        """Adapts a Craftax env, made with either `auto_reset`. `max_timesteps` truncates."""
        return cls(*adapters.craftax(env, params))

    @classmethod
    def from_navix(cls, env: Any) -> Self:
        """Adapts a Navix env."""
        return cls(*adapters.navix(env))

    @classmethod
    def from_xminigrid(cls, env: Any, params: Any, *, trust_wrappers: bool = False) -> Self:
        """Adapts an XLand-MiniGrid env, and removes the wrappers that reset it."""
        return cls(*adapters.xminigrid(env, params, trust_wrappers))

    @classmethod
    def from_pgx(cls, env: Any, *, with_state: bool = False) -> Self:
        """Adapts a Pgx game, in which the policy makes every player's moves.

        The observation is a dict of `"observation"`, `"action_mask"` and `"player"`, the one to
        move. The reward has an entry for each player. `with_state` adds the game's `"state"` for
        the policy and the critic, and does not store it.
        """
        return dataclasses.replace(cls(*adapters.pgx(env)), with_state=with_state)

    @classmethod
    def from_jaxmarl(cls, env: Any) -> Self:
        """Adapts a JaxMARL env, with `env.agents` along one axis, as `Collector` does PettingZoo's.

        `max_steps` truncates. As in PettingZoo, `action_space` is a method that takes an agent.
        """
        return cls(*adapters.jaxmarl(env))


class StateAndObs(NamedTuple):
    """An env's state and its observation."""

    state: PyTree
    obs: PyTree


class JaxStepResult(NamedTuple):
    """The result of a step, before any reset."""

    state_and_obs: StateAndObs
    reward: Array
    terminated: Array
    truncated: Array
    extras: dict[str, PyTree]
    env_discount: Array | None
    active: Array | None


class EnvBatch:
    """The env's functions, mapped over a first axis of envs. Each is traced once per batch size."""

    def __init__(self, env: JaxEnv):
        self._env = env
        self.reset = jax.jit(jax.vmap(self._reset, axis_name=ENV_AXIS))
        self.step = jax.jit(jax.vmap(self._step))

    def pool(self, keys: Array) -> StateAndObs:
        """Computes the initial states of a reset pool, which belong to no env yet."""
        try:
            return jax.vmap(self._reset)(keys)
        except Exception as error:
            error.add_note(
                "With reset_pool, reset gets a typed key, so that Rollout can find the keys in the "
                "state and reseed them. Use jax.random.key_data on it, or leave out reset_pool."
            )
            raise

    def restart(self, before: StateAndObs, keys: Array) -> StateAndObs:
        """Returns the start of each env's next episode."""
        reset_from = self._env.reset_from
        if reset_from is None or isinstance(reset_from, ResetAndMerge):
            return self.merge_reset(before, self.reset(keys))

        def one(before: StateAndObs, key: Array) -> StateAndObs:
            start = _check_returned(
                "reset_from", reset_from(_copied(before.state), key), "state, obs"
            )
            return _match_reset("reset_from", before, StateAndObs(*start))

        return jax.vmap(one)(before, keys)

    def merge_reset(self, before: StateAndObs, start: StateAndObs) -> StateAndObs:
        """Merges what persists from `before` into a reset's `start`, in the dtypes of `before`."""
        if isinstance(reset_from := self._env.reset_from, ResetAndMerge):
            start = StateAndObs(*jax.vmap(reset_from.keep)(before.state, *start))
        return _match_reset("reset_from", before, start)

    def promote_dtypes(self, start: StateAndObs, action: PyTree, keys: Array) -> StateAndObs:
        """Casts each Python int in `start` to the dtype that `step` gives it, as `scan` would."""
        while any(map(_is_python_int, leaves := jax.tree.leaves(start))):
            later = jax.eval_shape(self.step, start, action, keys).state_and_obs
            if [x.dtype for x in leaves] == [x.dtype for x in jax.tree.leaves(later)]:
                break
            start = jax.tree.map(lambda x, like: _cast(x, like.dtype), start, later)
        return strongly_typed(start)

    def _reset(self, key: Array) -> StateAndObs:
        start = StateAndObs(*_check_returned("reset", self._env.reset(key), "state, obs"))
        return jax.tree.map(lambda x: x if _is_python_int(x) else strongly_typed(x), start)

    def _step(self, before: StateAndObs, action: PyTree, key: Array) -> JaxStepResult:
        shapes = jax.tree.map(_type_of, action)
        try:
            result = self._env.step(_copied(before.state), action, key)
        except Exception as error:
            error.add_note(f"Rollout called step(state, action, key) with one action: {shapes}.")
            raise
        if isinstance(result, tuple | list) and len(result) == 5:
            result = *result, {}
        state, obs, reward, *flags, more = _check_returned(
            "step", result, "state, obs, reward, terminated, truncated, an optional dict"
        )
        hint = "" if self._env.action_space is not None else f" The action was {shapes}."
        after = _match_reset("step", before, StateAndObs(state, obs), hint)
        terminated, truncated = map(_check_flag, ("terminated", "truncated"), flags)
        if not jax.tree_util.all_leaves([reward]):
            raise TypeError(
                f"Rollout: the env's reward is {describe(reward)}, but must be one array. "
                "Stack the rewards of several agents or objectives."
            )
        reward = jnp.asarray(reward, float)
        return strongly_typed(
            JaxStepResult(after, reward, terminated, truncated, *_optional_fields(more, reward))
        )


def _copied(state: PyTree) -> PyTree:
    """Copies the containers of `state`, since some envs change its dicts in place."""
    return jax.tree.map(lambda x: x, state)


def _check_returned(name: str, result: Any, expected: str) -> tuple[Any, ...]:
    """Checks the values that one of the env's functions returned, and makes their leaves arrays."""
    parts = expected.split(", ")
    if not isinstance(result, tuple | list) or len(result) != len(parts):
        raise TypeError(
            f"Rollout: the env's {name} returned {describe(result)}, but must return ({expected})."
        )
    for part, tree in zip(parts, result, strict=True):
        for path, leaf in jax.tree.leaves_with_path(tree):
            if not (hasattr(leaf, "dtype") or isinstance(leaf, int | float)):
                place = part.split()[-1] + keystr(path)
                raise TypeError(
                    f"Rollout: the env's {name} returned {describe(leaf)} as {place}, but only "
                    "arrays can change in a compiled loop. Close over it, or make it a pytree of "
                    "arrays."
                )
    return jax.tree.map(jnp.asarray, tuple(result))


def _match_reset(
    source: str, first: StateAndObs, later: StateAndObs, hint: str = ""
) -> StateAndObs:
    """Checks that `later`, from `source`, has the structure, shapes and dtypes of `first`."""
    for name, old, new in zip(StateAndObs._fields, first, later, strict=True):
        came: Any = jax.tree.structure(new)
        if came != (expected := jax.tree.structure(old)):
            raise TypeError(
                f"Rollout: the env's reset returns its {name} as {expected}, but its {source} as "
                f"{came}. Return the same structure from both: (state, obs), in that order."
            )

    def fitted(path: Any, old: Array, new: Any) -> Array:
        # A Python number has no dtype of its own.
        fits = new.dtype == old.dtype or (new.weak_type and jnp.result_type(old, new) == old.dtype)
        if new.shape != old.shape or not (fits or _is_python_int(old)):
            raise ValueError(
                f"Rollout: the env's reset returns {keystr(path)[1:]} as {_type_of(old)}, but "
                f"its {source} as {_type_of(new)}. Make them the same.{hint}"
            )
        return strongly_typed(_cast(new, old.dtype) if fits else new)

    return jax.tree.map_with_path(fitted, first, later)


def _is_python_int(x: Any) -> bool:
    return getattr(x, "weak_type", False) and jnp.issubdtype(x.dtype, jnp.integer)


def _cast(x: Array, dtype: Any) -> Array:
    return x if x.dtype == dtype else x.astype(dtype)


def _optional_fields(
    more: Any, reward: Array
) -> tuple[dict[str, PyTree], Array | None, Array | None]:
    """Checks the sixth result of `step`, and returns its `extras`, `env_discount`, `active`."""
    if not isinstance(more, dict) or not more.keys() <= {"extras", "env_discount", "active"}:
        came = f"a dict of {list(more)}" if isinstance(more, dict) else describe(more)
        raise TypeError(
            f"Rollout: the sixth result of the env's step is {came}, but must be a dict with any "
            "of 'env_discount', 'active' and 'extras'. To store an info, return {'extras': info}."
        )
    extras, discount, active = more.get("extras", {}), more.get("env_discount"), more.get("active")
    if not isinstance(extras, dict):
        raise TypeError(
            f"Rollout: the env's extras are {describe(extras)}, but must be a dict, since they "
            "join the policy's. Return {'extras': {'name': value}}."
        )
    if discount is not None and getattr(discount, "shape", None) not in ((), reward.shape):
        raise ValueError(
            f"Rollout: the env's env_discount is {describe(discount)}, but must be one number, or "
            f"have the reward's shape {reward.shape}."
        )
    if active is not None and not (isinstance(active, Array) and active.dtype == bool):
        raise TypeError(f"Rollout: the env's active is {describe(active)}, but must hold bools.")
    if active is not None and active.shape != reward.shape:
        raise ValueError(
            f"Rollout: the env's active has shape {active.shape}, but must have the reward's, "
            f"{reward.shape}. Give each agent a reward."
        )
    return extras, None if discount is None else discount.astype(float), active


def _check_flag(name: str, value: Any) -> Array:
    if getattr(value, "shape", None) != ():
        raise ValueError(
            f"Rollout: the env's {name} is {describe(value)}, but must be one bool. step returns "
            "(state, obs, reward, terminated, truncated) for one env. If it has several agents, "
            "the episode ends for all of them at once."
        )
    if jnp.issubdtype(value.dtype, jnp.inexact):
        raise TypeError(
            f"Rollout: the env's {name} is {value.dtype}, but must be a bool, since a NaN or a "
            f"reward in its place would end the episode. Return `{name} != 0`."
        )
    return value.astype(bool)


def _type_of(x: Array) -> str:
    return f"{x.dtype}{list(x.shape)}"
