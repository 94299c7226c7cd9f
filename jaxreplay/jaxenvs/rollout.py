"""`Rollout`: runs a policy in pure-JAX envs, as a function from one state to the next."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxreplay.backend.random import key_of_device
from jaxreplay.jaxenvs.env import JaxEnv
from jaxreplay.jaxenvs.libraries import ResetAndMerge
from jaxreplay.jaxenvs.loop import RolloutLoop, RolloutState
from jaxreplay.policies.calling import PolicyIdentity, check_initial_carry, check_signature
from jaxreplay.policies.params import split_params
from jaxreplay.records import PyTree, Transition
from jaxreplay.validation.arguments import check_key
from jaxreplay.validation.settings import check_int, describe, set_frozen_fields


@dataclasses.dataclass(frozen=True, eq=False)
class Rollout:
    """Steps `num_envs` copies of a `JaxEnv` with a policy, as pure functions.

    It resets each env itself, with a fresh key, so every step is `valid` and `next_obs` at an
    episode's end is the final observation. Each call works under `jit`, `scan`, `vmap`, `pmap`
    and `shard_map`. `collect` is jitted, so whatever changes must reach the policy in `params`.

    Args:
        env: One env.
        policy: `policy(params, obs, key) -> (action, extras)`, with leaves `[N, ...]`. With
            `carry`, `policy(params, carry, obs, key) -> (action, extras, carry)`.
        num_envs: `N`.
        critic: As for `Collector`. It fills `extras["value"]` and `extras["next_value"]`.
        carry: The policy's state at an episode's start: leaves `[N, ...]`, or `[1, ...]` for all
            envs. The one that went into each step is stored as `extras["carry"]`.
        critic_carry: The same for the critic, stored as `extras["critic_carry"]`.
        reset_pool: For costly resets: each `collect` computes this many initial states, and assigns
            them to the envs that end. If more episodes end in the call, some share an initial
            state, but with different keys. By default every env computes a reset at every step.

    Example:
        >>> def step(count, action, key):
        ...     return count + 1, count + 1, 1.0, False, count + 1 == 3
        >>> env = rp.JaxEnv(lambda key: (0, 0), step)
        >>> rollout = rp.Rollout(env, lambda params, obs, key: (obs % 2, None), num_envs=2)
        >>> state, steps = rollout.collect(rollout.init(jax.random.key(0)), None, 5)
        >>> steps.obs[:, 0].tolist(), steps.next_obs[:, 0].tolist()
        ([0, 1, 2, 0, 1], [1, 2, 3, 1, 2])
    """

    env: JaxEnv
    policy: Callable[..., Any]
    num_envs: int = 1
    _: dataclasses.KW_ONLY
    critic: Callable[..., Any] | None = None
    carry: PyTree = None
    critic_carry: PyTree = None
    reset_pool: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.env, JaxEnv):
            raise TypeError(
                f"Rollout: env is {describe(self.env)}, but must be an rp.JaxEnv. Use its "
                "library's adapter, such as rp.JaxEnv.from_gymnax(env, params), or "
                "rp.JaxEnv(reset, step). For an env on the host, use rp.Collector."
            )
        set_frozen_fields(self, num_envs=check_int("Rollout", "num_envs", self.num_envs))
        if self.reset_pool is not None:
            set_frozen_fields(self, reset_pool=check_int("Rollout", "reset_pool", self.reset_pool))
            if not isinstance(self.env.reset_from, ResetAndMerge | None):
                raise ValueError(
                    "Rollout: reset_pool gives any initial state to any env, but this env's resets "
                    "depend on its own state, through reset_from or a randomised model. Leave out "
                    "reset_pool."
                )
        check_signature("Rollout", "policy", self.policy, self.carry is not None)
        if self.critic is not None:
            check_signature("Rollout", "critic", self.critic, self.critic_carry is not None)
        elif self.critic_carry is not None:
            raise ValueError("Rollout: critic_carry is given, but no critic. Pass critic= too.")
        check_initial_carry("Rollout", "carry", self.carry, self.num_envs)
        check_initial_carry("Rollout", "critic_carry", self.critic_carry, self.num_envs)

    def init(self, key: Array, *, axis_name: str | None = None) -> RolloutState:
        """Resets every env. All later randomness, the policy's too, follows from `key`.

        The env and the policy get raw keys if `key` is a raw `PRNGKey`, and otherwise typed ones.
        In your own `pmap` or `shard_map`, `axis_name` derives a different key for each device.
        """
        check_key("init", key)
        return self._loop.init(key if axis_name is None else key_of_device(key, axis_name))

    def example(self, params: PyTree) -> Transition:
        """Returns zeros like one step of one env, for `Buffer.init`. No env is stepped."""
        traced, static = split_params("Rollout", params)

        def one_step(key: Array) -> Any:
            # Not through `collect`, whose cache would keep the policy as it is at this call.
            return self._loop.collect_unjitted(self.init(key), traced, static, 1, None, False)[1]

        try:
            shapes = jax.eval_shape(lambda: one_step(jax.random.key(0)))
        except (TypeError, IndexError, ValueError):  # Some envs take only raw keys.
            shapes = jax.eval_shape(lambda: one_step(jax.random.PRNGKey(0)))
        return jax.tree.map(lambda x: np.zeros(x.shape[2:], x.dtype), shapes.transitions())

    def collect(
        self,
        state: RolloutState,
        params: PyTree,
        num_steps: int,
        *,
        policy: Callable[..., Any] | None = None,
        episodes: bool = False,
    ) -> tuple[Any, ...]:
        """Steps each env `num_steps` times.

        Args:
            state: From `init` or the last call. It is not donated.
            params: The parameters of the policy and the critic.
            num_steps: `T`. Static.
            policy: Another policy for this call, as for a warm-up. Extras that it lacks are zeros.
                If it takes no carry, the carry stays unchanged.
            episodes: Also return the returns and lengths of the episodes that end.

        Returns:
            The next state and a `Trajectory` of `[T, N, ...]`; with `episodes`, also `EpisodeEnds`.
        """
        self._check_state(state)
        num_steps = check_int("collect", "num_steps", num_steps)
        traced, static = split_params("Rollout", params)
        other = None if policy is None else PolicyIdentity(policy)
        return self._loop.collect(state, traced, static, num_steps, other, bool(episodes))

    @functools.cached_property
    def _loop(self) -> RolloutLoop:
        carries = self.carry, self.critic_carry
        return RolloutLoop(
            self.env, self.policy, self.critic, carries, self.num_envs, self.reset_pool
        )

    def _check_state(self, state: Any) -> None:
        if not isinstance(state, RolloutState):
            raise TypeError(
                f"collect: state is {describe(state)}, but must be what the rollout's init() "
                "returned. Write: state, steps = rollout.collect(state, params, num_steps)."
            )
        if state.length.shape != (self.num_envs,):
            raise ValueError(
                f"collect: this state has envs of shape {state.length.shape}, but the rollout has "
                f"({self.num_envs},). Inside shard_map, num_envs counts one device's envs. For a "
                "batch of states, use vmap or pmap."
            )
        for name in ("carry", "critic_carry"):
            held, own = (jax.tree.structure(getattr(x, name)) for x in (state, self))
            if held != own:  # type: ignore[operator]
                raise ValueError(
                    f"collect: this state's {name} is {held}, but the rollout's is {own}. Use it "
                    "with the rollout whose init() made it."
                )
