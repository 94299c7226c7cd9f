"""The signatures of a policy and a critic, with and without a carry."""

import inspect
from collections.abc import Callable
from typing import Any

from jaxreplay.records import PyTree
from jaxreplay.validation.describing import describe


def check_function(where: str, who: str, function: Any) -> None:
    """Raises unless the policy or critic that `who` names can be called."""
    if not callable(function):
        raise TypeError(f"{where}: the {who} is {describe(function)}, but must be a function.")


def takes_carry(policy: Callable[..., Any]) -> bool:
    """Whether a policy needs more arguments than `(params, obs, key)`."""
    try:
        inspect.signature(policy).bind(None, None, None)
    except TypeError:
        return True
    return False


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


def _unpack(where: str, who: str, result: Any, names: tuple[str, ...]) -> tuple[Any, ...]:
    if not isinstance(result, tuple | list) or len(result) != len(names):
        hint = " With no extras, return None for them." if "extras" in names else ""
        raise TypeError(
            f"{where}: the {who} returned {describe(result)}, but must return "
            f"({', '.join(names)}).{hint}"
        )
    return tuple(result)
