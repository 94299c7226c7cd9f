"""Calls a policy or a critic, with or without a carry, and checks what it returns."""

import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.dtypes import canonicalize_dtype
from jax.tree_util import keystr

from jaxreplay.policies.uniform import RandomPolicy
from jaxreplay.records import PyTree
from jaxreplay.validation.settings import describe

_MANY_ARGUMENTS = 99
"""Only `*args` accepts this many arguments, and it does not show whether a carry is expected."""


class PolicyIdentity:
    """Makes any policy hashable. Two are equal if they may share a compiled program."""

    def __init__(self, policy: Any):
        self.policy = policy
        # These are new objects at each call, as in `policy=agent.explore`.
        by_value = isinstance(policy, types.MethodType | RandomPolicy)
        self._key = policy if by_value else id(policy)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PolicyIdentity) and self._key == other._key


def _check_callable(where: str, role: str, function: Any) -> None:
    if not callable(function):
        raise TypeError(f"{where}: the {role} is {describe(function)}, but must be a function.")


def takes_carry(where: str, policy: Any, has_carry: bool) -> bool:
    """Returns whether there is a carry and the policy takes more than `(params, obs, key)`."""
    _check_callable(where, "policy", policy)
    if has_carry:
        return not accepts_arguments(policy, 3, unwrap=True) or accepts_arguments(
            policy, _MANY_ARGUMENTS, unwrap=True
        )
    check_signature(where, "policy", policy, has_carry=False)
    return False


def check_signature(where: str, role: str, function: Any, has_carry: bool) -> None:
    """Raises unless the policy or critic takes the arguments that it will be called with."""
    _check_callable(where, role, function)
    names = ["params", *["carry"] * has_carry, "obs", *["key"] * (role == "policy")]
    if not accepts_arguments(function, len(names)):
        option = "carry=" if role == "policy" else "critic_carry="
        raise TypeError(
            f"{where}: the {role} takes {inspect.signature(function)}, but with"
            f"{'' if has_carry else 'out'} {option} it is called as {role}({', '.join(names)}). "
            f"Give it those arguments, or {'leave out' if has_carry else 'pass'} {option}."
        )


def accepts_arguments(function: Any, num_arguments: int, unwrap: bool = False) -> bool:
    """Returns whether `function` can be called with that many positional arguments.

    `unwrap` looks through decorators, which is a guess: they may add arguments.
    """
    try:
        inspect.signature(function, follow_wrapped=unwrap).bind(*[None] * num_arguments)
    except TypeError:
        return False
    except ValueError:  # Native code may have no signature.
        pass
    return True


def call_policy(
    where: str, policy: Callable[..., Any], params: PyTree, carry: PyTree, obs: PyTree, key: Any
) -> tuple[Any, ...]:
    """Returns `(action, extras, carry)`. A carry of `None` is not passed to the policy."""
    if carry is None:
        return *_unpack(where, "policy", policy(params, obs, key), ("action", "extras")), None
    return _unpack(where, "policy", policy(params, carry, obs, key), ("action", "extras", "carry"))


def call_critic(
    where: str, critic: Callable[..., Any], params: PyTree, carry: PyTree, obs: PyTree
) -> tuple[Any, ...]:
    """Returns `(value, carry)`. A carry of `None` is not passed to the critic."""
    if carry is None:
        return critic(params, obs), None
    return _unpack(where, "critic", critic(params, carry, obs), ("value", "carry"))


def _unpack(where: str, role: str, result: Any, names: tuple[str, ...]) -> tuple[Any, ...]:
    if not isinstance(result, tuple | list) or len(result) != len(names):
        hint = " With no extras, return None for them." if "extras" in names else ""
        raise TypeError(
            f"{where}: the {role} returned {describe(result)}, but must return "
            f"({', '.join(names)}).{hint}"
        )
    return tuple(result)


def one_env_zeros(where: str, name: str, tree: PyTree, batch_size: int) -> PyTree:
    """Checks that the leaves of `tree` are `[batch_size, ...]`, and returns zeros for one env."""

    def example(path: Any, leaf: Any) -> np.ndarray:
        place = name + keystr(path)
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            raise TypeError(
                f"{where}: {place} is a PRNG key, but only numbers can be stored. "
                "Return jax.random.key_data(key)."
            )
        if leaf.shape[:1] != (batch_size,):
            raise ValueError(
                f"{where}: {place} has shape {leaf.shape}, but needs a first axis of "
                f"{batch_size} envs. The function is called on a batch: jax.vmap one that is "
                "written for a single env, and broadcast a value that all envs share."
            )
        return np.zeros(leaf.shape[1:], canonicalize_dtype(leaf.dtype))

    return jax.tree.map_with_path(example, tree)


def leaves_like(where: str, name: str, example: PyTree, tree: PyTree, batch_size: int) -> list[Any]:
    """Returns the leaves of `tree` in the order of one env's `example`, with zeros if missing."""
    treedef: Any
    leaves, treedef = jax.tree.flatten(tree)
    zeros, expected = jax.tree.flatten(example)
    if treedef == expected and [x.shape for x in leaves] == [(batch_size, *x.shape) for x in zeros]:
        return leaves  # Paths are slow, and an unjitted policy comes here at every step.
    given = {keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}
    stored = {keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(example)}
    for path, leaf in given.items():
        if path not in stored:
            raise ValueError(
                f"{where}: {name}{path} is new, but the steps store only "
                f"{[name + path for path in stored]}, which the first policy returned. Leave it "
                "out, or have that policy return it too."
            )
        if leaf.shape != (shape := (batch_size, *stored[path].shape)):
            raise ValueError(
                f"{where}: {name}{path} has shape {leaf.shape}, but had {shape} at first. "
                "Return the same shape at every step."
            )
    return [
        given[path] if path in given else np.zeros((batch_size, *zero.shape), zero.dtype)
        for path, zero in stored.items()
    ]


def check_action(where: str, policy: Any, name: str, leaf: Any, spec: Any, batch_size: int) -> None:
    """Raises unless `leaf` holds an action for each env, of the shape and kind of `spec`."""
    shape = (batch_size, *spec.shape)
    if getattr(leaf, "shape", None) != shape:
        fix = "Reshape it in the policy."
        if isinstance(policy, RandomPolicy):
            fix = "Give random_policy one env's space, such as envs.single_action_space."
        raise ValueError(
            f"{where}: the policy's {name} is {describe(leaf)}, but the envs take "
            f"{shape}: {batch_size} envs of {spec.shape}. {fix}"
        )
    if spec.dtype.kind in "biu" and leaf.dtype.kind not in "biu":
        raise TypeError(
            f"{where}: the policy's {name} has dtype {leaf.dtype}, but the envs take "
            f"{spec.dtype}. Return the chosen action, not logits or a float."
        )


def check_initial_carry(where: str, name: str, carry: PyTree, num_envs: int) -> None:
    """Raises unless each leaf has a row for each env, or one row for all."""
    for path, leaf in jax.tree.leaves_with_path(carry):
        if np.shape(leaf)[:1] not in ((num_envs,), (1,)):
            raise ValueError(
                f"{where}: {name}{keystr(path)} has shape {np.shape(leaf)}, but needs a first axis "
                f"of {num_envs} envs, or of 1 if they share it. Pass {name}{keystr(path)}[None]."
            )


def check_carry(where: str, name: str, given: PyTree, returned: PyTree) -> None:
    """Raises unless the returned carry has the structure, shapes and dtypes of the given one."""
    came: Any
    (olds, expected), (news, came) = jax.tree.flatten_with_path(given), jax.tree.flatten(returned)
    if came != expected:
        raise TypeError(
            f"{where}: the {name} was returned as {came}, but passed in as {expected}. "
            "Return the same structure."
        )
    for (path, old), new in zip(olds, news, strict=True):
        if (old.shape, old.dtype) != (new.shape, canonicalize_dtype(new.dtype)):
            raise ValueError(
                f"{where}: {name}{keystr(path)} was returned as {new.dtype}{list(new.shape)}, "
                f"but passed in as {old.dtype}{list(old.shape)}. Make {name}= match what is "
                "returned."
            )


def merge_extras(where: str, extras: PyTree, added: list[dict[str, Any]]) -> PyTree:
    """Returns the policy's extras, with the entries of each dict in `added`."""
    additions = [item for part in added for item in part.items()]
    if not additions:
        return extras
    if not isinstance(extras, Mapping) and jax.tree.leaves(extras):
        raise TypeError(
            f"{where}: the policy's extras are {describe(extras)}, but must be a dict or None "
            f"for {[key for key, _ in additions]} to be added. Return {{'name': extras}}."
        )
    merged = dict(extras) if isinstance(extras, Mapping) else {}
    for key, names in additions:
        if key in merged:
            raise ValueError(
                f"{where}: extras[{key!r}] would be filled twice: the policy, the carries, the "
                "critic and info_keys all share one dict. Use another name in the policy."
            )
        merged[key] = names
    return merged
