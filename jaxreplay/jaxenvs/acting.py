"""The policy and the critic at one step of a rollout, and the extras that they give it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import keystr

from jaxreplay.backend.tracing import strongly_typed
from jaxreplay.policies.bounds import action_bounds, map_spaces, stacked_over_agents
from jaxreplay.policies.calling import call_critic, call_policy, takes_carry
from jaxreplay.policies.outputs import check_action, check_carry, leaves_like, one_env_zeros
from jaxreplay.policies.params import StaticParams, with_fresh_rngs
from jaxreplay.policies.tracing import tracing_explained
from jaxreplay.records import PyTree


class Params(NamedTuple):
    """The user's `params`, as `split_params` returns them."""

    traced: list[Any]
    static: StaticParams


class Choice(NamedTuple):
    """What a policy returned."""

    action: PyTree
    extras: PyTree
    carry: PyTree


def act(policy: Any, params: Params, carry: PyTree, obs: PyTree, key: Array) -> Choice:
    """Calls the policy. If it takes no carry, the carry stands still."""
    given = carry if takes_carry("Rollout", policy, carry is not None) else None

    def call(merged: PyTree, carry: PyTree, obs: PyTree, key: Array) -> Any:
        return call_policy("Rollout", policy, merged, carry, obs, key)

    action, extras, new = _checked_call("policy", params, call, given, obs, key)
    check_carry("Rollout", "carry", given, new)
    return Choice(action, extras, carry if given is None else new)


def criticize(
    critic: Any, params: Params, carry: PyTree, obs: PyTree, next_obs: PyTree, key: Array
) -> tuple[dict[str, PyTree], PyTree]:
    """The values of both observations, as extras, and the carry that follows `obs`."""

    def call(merged: PyTree, carry: PyTree, both: PyTree, key: Array) -> Any:
        value, new = strongly_typed(call_critic("Rollout", critic, merged, carry, both[0]))
        check_carry("Rollout", "critic_carry", carry, new)
        next_value, _ = call_critic("Rollout", critic, merged, new, both[1])
        return {"value": value, "next_value": next_value}, new

    return _checked_call("critic", params, call, carry, (obs, next_obs), key)


def _checked_call(who: str, params: Params, call: Callable[..., Any], *args: Any) -> Any:
    """`call(params, carry, obs, key)`, with advice if the function cannot be traced."""

    def body(traced: list[Any], carry: PyTree, obs: PyTree, key: Array) -> Any:
        merged = with_fresh_rngs(params.static.merge(traced), key)
        return strongly_typed(call(merged, carry, obs, key))

    with tracing_explained("Rollout", who):
        return jax.jit(body)(params.traced, *args)


def action_for_env(policy: Any, space: Any, action: PyTree, num_envs: int) -> PyTree:
    """Checks the action. Returns it in the dtypes of the env's `space`, if that is known."""
    if space is not None:
        specs = action_shapes(space)
        came: Any = jax.tree.structure(action)
        if came != (expected := jax.tree.structure(specs)):
            raise TypeError(
                f"Rollout: the policy's action is {came}, but the envs take {expected}. "
                "Return the structure of the env's action_space."
            )

        def cast(path: Any, spec: Any, leaf: Array) -> Array:
            check_action("Rollout", policy, "action" + keystr(path), leaf, spec, num_envs)
            return leaf.astype(spec.dtype)

        action = jax.tree.map_with_path(cast, specs, action)
    one_env_zeros("Rollout", "action", action, num_envs)
    return action


def action_shapes(space: Any, *batch: int) -> PyTree:
    """The shape and dtype of each array of an action. The space's bounds may be traced."""

    def of(part: Any) -> jax.ShapeDtypeStruct:
        dtype = jax.dtypes.canonicalize_dtype(part.dtype)
        return jax.ShapeDtypeStruct((*batch, *part.shape), dtype)

    if agents := getattr(getattr(space, "__self__", None), "possible_agents", None):
        each = [action_bounds("Rollout", space(agent)) for agent in agents]
        return jax.tree.map(of, stacked_over_agents(each))
    return map_spaces("Rollout", of, space)


def like_own_policy(own: Choice, other: Choice, num_envs: int) -> Choice:
    """Another policy's choice, with the leaves and dtypes of the rollout's own policy."""

    def fitted(name: str, example: PyTree, tree: PyTree) -> PyTree:
        def cast(path: Any, zero: np.ndarray, leaf: Any) -> Array:
            if zero.dtype.kind in "biu" and not np.can_cast(leaf.dtype, zero.dtype):
                raise TypeError(
                    f"Rollout: policy= returned {name}{keystr(path)} as {leaf.dtype}, but the "
                    f"steps hold {zero.dtype}, as the rollout's own policy returns. Cast it."
                )
            return jnp.asarray(leaf, zero.dtype)

        example = one_env_zeros("Rollout", name, example, num_envs)
        leaves = leaves_like("Rollout", name, example, tree, num_envs)
        given = jax.tree.unflatten(jax.tree.structure(example), leaves)
        return jax.tree.map_with_path(cast, example, given)

    came: Any = jax.tree.structure(other.action)
    if came != (expected := jax.tree.structure(own.action)):
        raise TypeError(
            f"Rollout: policy= returned its action as {came}, but the rollout's own policy as "
            f"{expected}. Return the same structure."
        )
    action = fitted("action", own.action, other.action)
    return Choice(action, fitted("extras", own.extras, other.extras), other.carry)
