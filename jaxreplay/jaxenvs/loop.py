"""The compiled functions behind a `Rollout`: the first reset, and the loop over steps."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.tree_util import keystr

from jaxreplay.backend.bits import zero_unless
from jaxreplay.backend.devices import in_auto_mode
from jaxreplay.backend.random import folded_in
from jaxreplay.backend.tracing import is_typed_key, strongly_typed, vary_like, varying_zero
from jaxreplay.jaxenvs.env import EnvBatch, JaxEnv, StateAndObs
from jaxreplay.jaxenvs.libraries import from_pool, where_ended, with_own_keys
from jaxreplay.policies.calling import (
    PolicyIdentity,
    call_critic,
    call_policy,
    check_action,
    check_carry,
    leaves_like,
    merge_extras,
    one_env_zeros,
    takes_carry,
)
from jaxreplay.policies.params import StaticParams, explain_tracing_errors, with_fresh_rngs
from jaxreplay.policies.spaces import action_specs
from jaxreplay.records import PyTree, Trajectory


class SplitParams(NamedTuple):
    """The user's `params`, as `split_params` returns them."""

    traced: list[Any]
    static: StaticParams


class PolicyOutput(NamedTuple):
    """What a policy returned."""

    action: PyTree
    extras: PyTree
    carry: PyTree


def run_policy(
    policy: Any, params: SplitParams, carry: PyTree, obs: PyTree, key: Array
) -> PolicyOutput:
    """Calls the policy. If it takes no carry, the carry stays unchanged."""
    given = carry if takes_carry("Rollout", policy, carry is not None) else None

    def call(merged: PyTree, carry: PyTree, obs: PyTree, key: Array) -> Any:
        return call_policy("Rollout", policy, merged, carry, obs, key)

    action, extras, new = _checked_call("policy", params, call, given, obs, key)
    check_carry("Rollout", "carry", given, new)
    return PolicyOutput(action, extras, carry if given is None else new)


def run_critic(
    critic: Any, params: SplitParams, carry: PyTree, obs: PyTree, next_obs: PyTree, key: Array
) -> tuple[dict[str, PyTree], PyTree]:
    """Returns the values of both observations, as extras, and the carry that follows `obs`."""

    def call(merged: PyTree, carry: PyTree, both: PyTree, key: Array) -> Any:
        value, new = strongly_typed(call_critic("Rollout", critic, merged, carry, both[0]))
        check_carry("Rollout", "critic_carry", carry, new)
        next_value, _ = call_critic("Rollout", critic, merged, new, both[1])
        return {"value": value, "next_value": next_value}, new

    return _checked_call("critic", params, call, carry, (obs, next_obs), key)


def _checked_call(role: str, params: SplitParams, call: Callable[..., Any], *args: Any) -> Any:
    """Runs `call(params, carry, obs, key)`, and explains the error if it cannot be traced."""

    def body(traced: list[Any], carry: PyTree, obs: PyTree, key: Array) -> Any:
        merged = with_fresh_rngs(params.static.merge(traced), key)
        return strongly_typed(call(merged, carry, obs, key))

    with explain_tracing_errors("Rollout", role):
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
    """Returns the shape and dtype of each array of an action, with leading axes `batch`."""

    def of(part: Any) -> jax.ShapeDtypeStruct:
        dtype = jax.dtypes.canonicalize_dtype(part.dtype)
        return jax.ShapeDtypeStruct((*batch, *part.shape), dtype)

    return jax.tree.map(of, action_specs("Rollout", space))


def match_own_policy(own: PolicyOutput, other: PolicyOutput, num_envs: int) -> PolicyOutput:
    """Gives another policy's output the leaves and dtypes of the rollout's own policy."""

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
    return PolicyOutput(action, fitted("extras", own.extras, other.extras), other.carry)


class RolloutKeys(NamedTuple):
    """A base key, or its data, for each use. A step folds its own number into them."""

    policy: Array
    step: Array
    reset: Array


class RolloutState(struct.PyTreeNode):
    """The state of a `Rollout` between calls. Every leaf is `[N, ...]`, so it shards by env.

    Attributes:
        env_state: The states that the env's `step` gets next.
        obs: The observations that the policy sees next.
        carry: The policy's, or `None`.
        critic_carry: The critic's, or `None`.
        return_: The sum of the current episode's rewards.
        length: int32. Its steps so far.
        num_steps: uint32. Each env's steps since `init`.
    """

    env_state: PyTree
    obs: PyTree
    carry: PyTree
    critic_carry: PyTree
    return_: Array
    length: Array
    num_steps: Array
    key_data: RolloutKeys
    key_impl: Any = struct.field(pytree_node=False)
    has_raw_keys: bool = struct.field(pytree_node=False, default=False)


class EpisodeEnds(NamedTuple):
    """The episodes that ended in one call of `Rollout.collect`, each at its last step.

    Attributes:
        ended: `[T, N]` bool. The step is an episode's last. Elsewhere the other fields are 0.
        return_: Like the steps' `reward`. The undiscounted return, earlier calls included.
        length: `[T, N]` int32. Its number of steps.
    """

    ended: Array
    return_: Array
    length: Array


class RolloutLoop:
    """The jitted `init` and `collect` of one `Rollout`.

    Loops share no compiled program, since what their functions close over may differ.
    """

    def __init__(
        self,
        env: JaxEnv,
        policy: Any,
        critic: Any,
        carries: tuple[PyTree, PyTree],
        num_envs: int,
        reset_pool: int | None,
    ):
        self._envs, self._space, self._num_envs = EnvBatch(env), env.action_space, num_envs
        self._policy, self._critic, self._carries = policy, critic, carries
        self._pool_size, self._with_state = reset_pool, env.with_state
        self.init = jax.jit(self._init)
        self.collect = jax.jit(self.collect_unjitted, static_argnums=(2, 3, 4, 5))

    def _init(self, key: Array) -> RolloutState:
        is_raw = not is_typed_key(key)
        key = jax.random.wrap_key_data(key) if is_raw else key
        first, *keys = jax.random.split(key, (4, self._num_envs))
        first = jax.random.key_data(first) if is_raw else first
        start, reward_shape = self._envs.reset(first), (self._num_envs,)
        if self._space is None:
            start = strongly_typed(start)
        else:
            action = action_shapes(self._space, self._num_envs)
            start = self._envs.promote_dtypes(start, action, first)
            reward_shape = jax.eval_shape(self._envs.step, start, action, first).reward.shape
        state = RolloutState(
            start.state,
            start.obs,
            *self._initial_carries(),
            return_=jnp.zeros(reward_shape, float),
            length=jnp.zeros(self._num_envs, jnp.int32),
            num_steps=jnp.zeros(self._num_envs, jnp.uint32),
            key_data=RolloutKeys(*map(jax.random.key_data, keys)),
            key_impl=jax.random.key_impl(key),
            has_raw_keys=is_raw,
        )
        return vary_like(varying_zero(key), state)

    def _initial_carries(self) -> tuple[PyTree, PyTree]:
        carries = strongly_typed(self._carries)
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (self._num_envs, *x.shape[1:])), carries)

    def collect_unjitted(
        self,
        state: RolloutState,
        traced: list[Any],
        static: StaticParams,
        num_steps: int,
        other: PolicyIdentity | None,
        episodes: bool,
    ) -> tuple[Any, ...]:
        def run(state: RolloutState, traced: list[Any]) -> tuple[Any, ...]:
            return self._run(state, SplitParams(traced, static), num_steps, other, episodes)

        return in_auto_mode(run, state.length, (0, 1, 1) if episodes else (0, 1))(state, traced)

    def _run(
        self,
        state: RolloutState,
        params: SplitParams,
        num_steps: int,
        other: PolicyIdentity | None,
        episodes: bool,
    ) -> tuple[Any, ...]:
        keys = _keys_of_steps(state, num_steps)
        pool = None
        if self._pool_size is not None:
            first = jax.random.clone(keys.reset[0, 0])
            pool = self._envs.pool(jax.random.split(first, self._pool_size))
        if state.has_raw_keys:
            keys = RolloutKeys(*map(jax.random.key_data, keys))

        def scan_step(carried: tuple[RolloutState, Array], keys: RolloutKeys) -> tuple[Any, Any]:
            state, cursor = carried
            state, step = self._step(state, params, other, keys)
            ended = step.terminated | step.truncated
            final = StateAndObs(state.env_state, state.obs)
            if self._pool_size is None:
                start = self._envs.restart(final, keys.reset)
            else:
                start, cursor = from_pool(pool, self._pool_size, cursor, ended)
                start = self._envs.merge_reset(final, with_own_keys(start, keys.reset, final))
            ends = _episode_ends(state, step, ended) if episodes else None
            return (self._restart(state, ended, start), cursor), (step, ends)

        carried = vary_like(varying_zero((state, params.traced)), (state, jnp.int32(0)))
        (last, _), (steps, ends) = jax.lax.scan(scan_step, carried, keys)
        ended = steps.terminated | steps.truncated
        first = jnp.concatenate([state.length[None] == 0, ended[:-1]])
        steps = steps.replace(valid=jnp.ones_like(ended), first=first)
        state = last.replace(num_steps=state.num_steps + num_steps)
        return (state, steps, ends) if episodes else (state, steps)

    def _step(
        self,
        state: RolloutState,
        params: SplitParams,
        other: PolicyIdentity | None,
        keys: RolloutKeys,
    ) -> tuple[RolloutState, Trajectory]:
        """Steps every env once, and returns the state before any reset."""
        action, output = self._act(state, params, other, keys.policy)
        after = self._envs.step(StateAndObs(state.env_state, state.obs), action, keys.step)
        env_state, next_obs = after.state_and_obs
        values: dict[str, PyTree] = {}
        critic_carry = None
        if self._critic is not None:
            seen = (
                self._policy_obs(state.env_state, state.obs),
                self._policy_obs(env_state, next_obs),
            )
            values, critic_carry = run_critic(
                self._critic, params, state.critic_carry, *seen, keys.policy
            )
            one_env_zeros("Rollout", "the critic's value", values["value"], self._num_envs)
        carries = {"carry": state.carry, "critic_carry": state.critic_carry}
        carries = {name: carry for name, carry in carries.items() if carry is not None}
        step = Trajectory(
            state.obs,
            output.action,
            after.reward,
            after.terminated,
            after.truncated,
            next_obs,
            merge_extras("Rollout", output.extras, [carries, values, after.extras]),
            after.env_discount,
            after.active,
        )
        tracks_return = state.return_.shape == after.reward.shape
        return state.replace(
            env_state=env_state,
            obs=next_obs,
            carry=output.carry,
            critic_carry=critic_carry,
            return_=state.return_ + after.reward if tracks_return else state.return_,
            length=state.length + 1,
        ), step

    def _act(
        self, state: RolloutState, params: SplitParams, other: PolicyIdentity | None, key: Array
    ) -> tuple[PyTree, PolicyOutput]:
        """Returns the action to send to the envs, and the policy's output to store."""

        def checked(policy: Any) -> tuple[PyTree, PolicyOutput]:
            output = run_policy(
                policy, params, state.carry, self._policy_obs(state.env_state, state.obs), key
            )
            one_env_zeros("Rollout", "extras", output.extras, self._num_envs)
            return action_for_env(policy, self._space, output.action, self._num_envs), output

        if other is None:
            action, output = checked(self._policy)
        else:
            _, own = jax.eval_shape(lambda: checked(self._policy))
            output = match_own_policy(own, checked(other.policy)[1], self._num_envs)
            action = action_for_env(other.policy, self._space, output.action, self._num_envs)
        return action, output

    def _policy_obs(self, env_state: PyTree, obs: PyTree) -> PyTree:
        """Returns the observation that the policy and the critic get."""
        if not self._with_state:
            return obs
        if not isinstance(obs, dict) or "state" in obs:
            raise TypeError(
                "Rollout: with_state adds obs['state'], so the env's obs must be a dict without "
                f"that key, but it is {jax.tree.structure(obs)}. Return {{'observation': obs}}."
            )
        return obs | {"state": env_state}

    def _restart(self, state: RolloutState, ended: Array, start: StateAndObs) -> RolloutState:
        carry, critic_carry = self._initial_carries()
        fresh = {
            "env_state": start.state,
            "obs": start.obs,
            "carry": carry,
            "critic_carry": critic_carry,
            "return_": jnp.zeros_like(state.return_),
            "length": jnp.zeros_like(state.length),
        }
        current = {name: getattr(state, name) for name in fresh}
        return state.replace(**where_ended(ended, fresh, current))


def _keys_of_steps(state: RolloutState, num_steps: int) -> RolloutKeys:
    """Returns keys `[T]` for the policy and `[T, N]` for the envs.

    A step's keys depend only on its number, and not on how the steps are split into calls.
    """
    data, impl = state.key_data, state.key_impl
    numbers = state.num_steps[None] + jnp.arange(num_steps, dtype=jnp.uint32)[:, None]

    def keys(numbers: Array) -> RolloutKeys:
        return RolloutKeys(
            folded_in(data.policy[0], numbers[..., 0], impl),
            folded_in(data.step, numbers, impl),
            folded_in(data.reset, numbers, impl),
        )

    # `unsafe_rbg` makes a whole batch of keys from the first, so each step's are made alone.
    return jax.lax.map(keys, numbers) if impl == "unsafe_rbg" else keys(numbers)


def _episode_ends(state: RolloutState, step: Trajectory, ended: Array) -> EpisodeEnds:
    if state.return_.shape != step.reward.shape:
        raise ValueError(
            f"collect: one env's reward has shape {step.reward.shape[1:]}, but init() assumed a "
            "scalar, because it cannot trace a step without knowing the action's shape. For "
            "episodes=True, give the JaxEnv its action_space."
        )
    return EpisodeEnds(ended, zero_unless(ended, state.return_), zero_unless(ended, state.length))
