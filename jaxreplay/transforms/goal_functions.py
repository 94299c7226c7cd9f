"""Calls a user's goal functions on one step, and checks what they return."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay.records import PyTree, Transition

ACHIEVED_KEY, DESIRED_KEY = "achieved_goal", "desired_goal"


@dataclasses.dataclass(frozen=True)
class GoalFunctions:
    """Gets and sets an observation's goal, by a key or a function, as `hindsight` was told to."""

    achieved_key: str
    desired_key: str
    achieved_fn: Callable[[PyTree], PyTree] | None
    with_goal_fn: Callable[[PyTree, PyTree], PyTree] | None
    with_step: bool

    def __post_init__(self) -> None:
        if self.achieved_fn is not None and self.achieved_key != ACHIEVED_KEY:
            raise ValueError("hindsight: achieved_fn replaces achieved_key, so pass only one.")
        if self.with_goal_fn is not None and self.desired_key != DESIRED_KEY:
            raise ValueError("hindsight: with_goal_fn replaces desired_key, so pass only one.")

    def achieved(self, obs: PyTree) -> PyTree:
        """Returns the goal that `obs` achieved."""
        if self.achieved_fn is None:
            return _entry(obs, self.achieved_key, "achieved_key", "achieved_fn(obs)")
        achieved = _call("achieved_fn", self.achieved_fn, obs=obs)
        if not jax.tree.leaves(achieved):
            raise TypeError(f"hindsight: achieved_fn returned {achieved}, but must return a goal.")
        return achieved

    def with_goal(self, obs: PyTree, goal: PyTree) -> PyTree:
        """Returns `obs` with `goal` in place of its own."""
        if self.with_goal_fn is not None:
            copy = jax.tree.map(lambda x: x, obs)  # It may assign to a dict's entry.
            new = _call("with_goal_fn", self.with_goal_fn, obs=copy, goal=goal)
            return _cast_like("with_goal_fn", new, obs, "the observation")
        old = _entry(obs, self.desired_key, "desired_key", "with_goal_fn(obs, goal)")
        if _shapes(goal) != _shapes(old):
            raise ValueError(
                f"hindsight: an achieved goal has shape {_shapes(goal)}, but "
                f"obs[{self.desired_key!r}] has shape {_shapes(old)}. Make them alike with "
                "achieved_fn=, or set the goal with with_goal_fn=."
            )
        new = jax.tree.map(lambda a, b: a.astype(b.dtype), goal, old)
        kind: Any = type(obs)
        return kind({**obs, self.desired_key: new})

    def recompute(
        self, field: str, fn: Callable[..., Any], step: Transition, goal: PyTree
    ) -> Array:
        """Returns what `fn` makes the step's `reward` or `terminated`, had its goal been `goal`."""
        name, arguments = f"{field}_fn", {"achieved": self.achieved(step.next_obs), "goal": goal}
        if self.with_step:
            arguments["step"] = step
        advice = " With with_step=True, and only then, reward_fn and terminated_fn get the step."
        new = _call(name, fn, advice, **arguments)
        return _cast_like(name, new, getattr(step, field), f"the stored {field}")


def _entry(obs: PyTree, key: str, key_option: str, function: str) -> PyTree:
    if not isinstance(obs, Mapping) or key not in obs:
        raise ValueError(
            f"hindsight: obs must be a dict with the entry {key!r}, but has shape {_shapes(obs)}. "
            f"Name your entry with {key_option}=, or for any other observation pass {function}."
        )
    return obs[key]


def _call(name: str, fn: Callable[..., Any], advice: str = "", /, **arguments: PyTree) -> PyTree:
    """Calls `fn` with `arguments` by position, and names the cause if it cannot take them."""
    try:
        return fn(*arguments.values())
    except jax.errors.JAXTypeError as error:
        raise TypeError(
            f"hindsight: {name} must be JAX code, but it needs the value of an array, as NumPy, "
            "`if` and an env's own compute_reward do. Write it with jax.numpy and jnp.where."
        ) from error
    except TypeError as error:
        if _takes(fn, len(arguments)):
            raise
        raise TypeError(
            f"hindsight: {name} must take ({', '.join(arguments)}), but {error}.{advice}"
        ) from error


def _takes(fn: Callable[..., Any], count: int) -> bool:
    """Whether `fn` can be called with that many arguments, as far as its signature tells."""
    try:
        inspect.signature(fn).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # It has no signature.
        pass
    return True


def _cast_like(name: str, new: PyTree, old: PyTree, what: str) -> PyTree:
    """Returns `new` in the dtypes of `old`. Raises if shapes differ, or a fraction may be lost."""
    if new is None or _shapes(new) != _shapes(old):
        found = None if new is None else f"shape {_shapes(new)}"
        raise ValueError(
            f"hindsight: {name} returned {found} for one step, but must return shape "
            f"{_shapes(old)}, as {what} has."
        )

    def cast(path: Any, a: Any, b: Array) -> Array:
        a = jnp.asarray(a)
        if jnp.issubdtype(a.dtype, jnp.floating) and not jnp.issubdtype(b.dtype, jnp.floating):
            raise TypeError(
                f"hindsight: {name} returned {a.dtype}, but must fit the {b.dtype} of "
                f"{what}{jax.tree_util.keystr(path)}. Cast the result, or store floats."
            )
        return a.astype(b.dtype)

    return jax.tree.map_with_path(cast, new, old)


def _shapes(tree: PyTree) -> PyTree:
    return jax.tree.map(jnp.shape, tree)
