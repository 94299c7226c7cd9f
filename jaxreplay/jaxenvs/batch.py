"""Many copies of one env, and the checks of what its two functions return."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import keystr

from jaxreplay.backend.tracing import strongly_typed
from jaxreplay.jaxenvs.env import JaxEnv
from jaxreplay.records import PyTree
from jaxreplay.validation.describing import describe


class Situation(NamedTuple):
    """An env's state, and what the policy sees of it."""

    state: PyTree
    obs: PyTree


class Outcome(NamedTuple):
    """What a step led to, before any reset."""

    situation: Situation
    reward: Array
    terminated: Array
    truncated: Array


class EnvBatch:
    """The env's functions over a first axis of envs. Each is traced once for a size of batch."""

    def __init__(self, env: JaxEnv):
        self._env = env
        self.reset = jax.jit(jax.vmap(self._reset))
        self.step = jax.jit(jax.vmap(self._step))

    def _reset(self, key: Array) -> Situation:
        return strongly_typed(Situation(*_returned("reset", self._env.reset(key), "state, obs")))

    def _step(self, before: Situation, action: PyTree, key: Array) -> Outcome:
        # A copy of the containers, since some envs change the dicts in their state.
        state = jax.tree.map(lambda x: x, before.state)
        shapes = jax.tree.map(_type_of, action)
        try:
            result = self._env.step(state, action, key)
        except Exception as error:
            error.add_note(f"Rollout called step(state, action, key) with one action: {shapes}.")
            raise
        state, obs, reward, *flags = _returned(
            "step", result, "state, obs, reward, terminated, truncated"
        )
        hint = "" if self._env.action_space is not None else f" The action was {shapes}."
        after = Situation(
            _like_reset("state", before.state, state, hint),
            _like_reset("obs", before.obs, obs, hint),
        )
        terminated, truncated = map(_flag, ("terminated", "truncated"), flags)
        if not jax.tree_util.all_leaves([reward]):
            raise TypeError(
                f"Rollout: the env's reward is {describe(reward)}, but must be one array. "
                "Stack the rewards of several agents or objectives."
            )
        return Outcome(after, strongly_typed(jnp.asarray(reward, float)), terminated, truncated)


def _returned(name: str, result: Any, expected: str) -> tuple[Any, ...]:
    """The values that `reset` or `step` returned, with arrays as their leaves."""
    if not isinstance(result, tuple | list) or len(result) != len(expected.split()):
        raise TypeError(
            f"Rollout: the env's {name} returned {describe(result)}, but must return ({expected})."
        )
    for part, tree in zip(expected.split(", "), result, strict=True):
        for path, leaf in jax.tree.leaves_with_path(tree):
            if not (hasattr(leaf, "dtype") or isinstance(leaf, int | float)):
                raise TypeError(
                    f"Rollout: the env's {name} returned {describe(leaf)} as {part}{keystr(path)}, "
                    "but only arrays can change in a compiled loop. Close over it, or make it a "
                    "pytree of arrays."
                )
    return jax.tree.map(jnp.asarray, tuple(result))


def _like_reset(name: str, first: PyTree, later: PyTree, hint: str) -> PyTree:
    """`later`, which `step` returned, if it has the structure, shapes and dtypes of `first`."""
    came: Any = jax.tree.structure(later)
    if came != (expected := jax.tree.structure(first)):
        raise TypeError(
            f"Rollout: the env's reset returns its {name} as {expected}, but its step as {came}. "
            "Return the same structure from both. reset gives (state, obs), in that order."
        )

    def fitted(path: Any, old: Array, new: Any) -> Array:
        # A Python number has no dtype of its own.
        fits = new.dtype == old.dtype or (new.weak_type and jnp.result_type(old, new) == old.dtype)
        if new.shape != old.shape or not fits:
            raise ValueError(
                f"Rollout: the env's reset returns {name}{keystr(path)} as {_type_of(old)}, but "
                f"its step as {_type_of(new)}. Make them the same.{hint}"
            )
        return strongly_typed(new if new.dtype == old.dtype else new.astype(old.dtype))

    return jax.tree.map_with_path(fitted, first, later)


def _flag(name: str, value: Any) -> Array:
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
