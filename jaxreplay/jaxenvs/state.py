"""What a `Rollout` keeps between calls, and what it tells of episodes."""

from typing import Any, NamedTuple

from flax import struct
from jax import Array

from jaxreplay.records import PyTree


class Keys(NamedTuple):
    """A key, or its data, for each use. A step's has the step's number folded in."""

    policy: Array
    step: Array
    reset: Array


class RolloutState(struct.PyTreeNode):
    """Where the envs of a `Rollout` stand. Every leaf is `[N, ...]`, so it shards by envs.

    Attributes:
        env_state: The states that the env's `step` gets next.
        obs: The observations that the policy sees next.
        carry: The policy's, or `None`.
        critic_carry: The critic's, or `None`.
        return_: The sum of the open episode's rewards.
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
    key_data: Keys
    key_impl: Any = struct.field(pytree_node=False)
    has_raw_keys: bool = struct.field(pytree_node=False, default=False)


class EpisodeEnds(NamedTuple):
    """The episodes that ended in one call of `Rollout.collect`, each at its last step.

    Attributes:
        ended: `[T, N]` bool. The step is an episode's last. Elsewhere the others are zero.
        return_: Like the steps' `reward`. The plain sum over the episode, earlier calls included.
        length: `[T, N]` int32. Its number of steps.
    """

    ended: Array
    return_: Array
    length: Array
