"""The signatures of a policy and a critic, with and without a carry."""

import inspect
import types
from collections.abc import Callable
from typing import Any

from jaxreplay.policies.uniform import RandomPolicy
from jaxreplay.records import PyTree
from jaxreplay.validation.describing import describe

_MANY = 99
"""Only `*args` takes so many, and says nothing of a carry."""


class PolicyIdentity:
    """Equal for two policies that may share a compilation. Any policy hashes this way."""

    def __init__(self, policy: Any):
        self.policy = policy
        # These are built anew for each call, as in `policy=agent.explore`.
        by_value = isinstance(policy, types.MethodType | RandomPolicy)
        self._key = policy if by_value else id(policy)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PolicyIdentity) and self._key == other._key


def _check_callable(where: str, who: str, function: Any) -> None:
    if not callable(function):
        raise TypeError(f"{where}: the {who} is {describe(function)}, but must be a function.")


def takes_carry(where: str, policy: Any, has_carry: bool) -> bool:
    """Whether to pass the carry: there is one, and the policy is not `(params, obs, key)`."""
    _check_callable(where, "policy", policy)
    if has_carry:
        return not _accepts(policy, 3, unwrap=True) or _accepts(policy, _MANY, unwrap=True)
    check_signature(where, "policy", policy, has_carry=False)
    return False


def check_signature(where: str, who: str, function: Any, has_carry: bool) -> None:
    """Raises unless the policy or critic that `who` names takes the arguments that it will get."""
    _check_callable(where, who, function)
    names = ["params", *["carry"] * has_carry, "obs", *["key"] * (who == "policy")]
    if not _accepts(function, len(names)):
        option = "carry=" if who == "policy" else "critic_carry="
        raise TypeError(
            f"{where}: the {who} takes {inspect.signature(function)}, but with"
            f"{'' if has_carry else 'out'} {option} it is called as {who}({', '.join(names)}). "
            f"Give it those arguments, or {'leave out' if has_carry else 'pass'} {option}."
        )


def _accepts(function: Any, num_arguments: int, unwrap: bool = False) -> bool:
    """`unwrap` looks through decorators, which is a guess: they may add arguments."""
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


def _unpack(where: str, who: str, result: Any, names: tuple[str, ...]) -> tuple[Any, ...]:
    if not isinstance(result, tuple | list) or len(result) != len(names):
        hint = " With no extras, return None for them." if "extras" in names else ""
        raise TypeError(
            f"{where}: the {who} returned {describe(result)}, but must return "
            f"({', '.join(names)}).{hint}"
        )
    return tuple(result)
