"""The records that go into and come out of a buffer.

Axes: `T` is time, `N` envs, `B` batch and `L` sequence length.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike

from jaxreplay.backend.devices import allowing_transfers, indexed

PyTree: TypeAlias = Any

POSITION_MASK = 2**31 - 1
"""Positions count modulo 2**31: after this one comes 0."""


class Transition(struct.PyTreeNode):
    """One step of an env. Every leaf has the same leading axes, such as `[N]` or `[T, N]`.

    Attributes:
        obs: `[...]`, any pytree. What the agent saw.
        action: `[...]`, any pytree. What it did.
        reward: `[]`, or with trailing axes for agents or objectives.
        terminated: `[]` bool. The episode ended, and nothing follows `next_obs`.
        truncated: `[]` bool. The episode was cut short, so `next_obs` still has a value.
            If both flags are set, `terminated` wins.
        next_obs: Like `obs`. What the action led to: at an episode's end, the final observation.
            If a buffer's steps have None, it is the `obs` of the episode's following step.
        extras: Any pytree: logits, values, recurrent state, masks, latents.
        env_discount: `[]` or like `reward`. The env's own factor on top of gamma.
        active: Bool, like `reward`. The agents that took part in the step.

    Example:
        >>> step = rp.Transition(obs=jnp.zeros(3), action=0, reward=1.0, terminated=False,
        ...                      truncated=False, next_obs=jnp.ones(3))
        >>> step.replace(reward=2.0).reward
        2.0
    """

    obs: PyTree
    action: PyTree
    reward: Any
    terminated: Any
    truncated: Any
    next_obs: PyTree = None
    extras: PyTree = None
    env_discount: Any = None
    active: Any = None


def has_shared_state(obs: Any) -> bool:
    """Whether `obs` is a collector's multi-agent observation, whose `"state"` has no agent axis."""
    return isinstance(obs, Mapping) and {"observation", "active", "state"} <= obs.keys()


class Trajectory(struct.PyTreeNode):
    """Consecutive steps: the fields of a `Transition` with leading axes `[T, N]` or `[N, T]`.

    A slice at one time, with leaves `[N, ...]`, is ready for `Buffer.add`.

    Attributes:
        valid: `[T, N]` bool. A real step, not padding or an env's reset. `None` means all.
        first: `[T, N]` bool. The step starts an episode. `None` means that only the flags tell.
        time_major: Static. Whether time is the first axis or the second.

    Example:
        >>> x, no = jnp.zeros((5, 2)), jnp.zeros((5, 2), bool)
        >>> steps = rp.Trajectory(x, x, x, no, no, x, valid=~no, first=no)
        >>> steps.with_time_major(False).reward.shape
        (2, 5)
    """

    obs: PyTree
    action: PyTree
    reward: Any
    terminated: Any
    truncated: Any
    next_obs: PyTree = None
    extras: PyTree = None
    env_discount: Any = None
    active: Any = None
    valid: Any = None
    first: Any = None
    time_major: bool = struct.field(pytree_node=False, default=True)

    def with_time_major(self, time_major: bool) -> Trajectory:
        """The same steps with time as the first axis (`True`) or the second (`False`)."""
        if time_major == self.time_major:
            return self
        swapped: Trajectory = jax.tree.map(lambda x: x.swapaxes(0, 1), self)
        return swapped.replace(time_major=time_major)

    def transitions(self) -> Transition:
        """The same leaves as a `Transition`, without `valid` and `first`."""
        return Transition(**{name: getattr(self, name) for name in Transition.__dataclass_fields__})


class NStepTransition(struct.PyTreeNode):
    """What `NStep` reads. The target is always `reward + discount * V(next_obs)`.

    Attributes:
        obs: `[B, ...]`, of the window's first step, as are `action`, `extras` and `active`.
        reward: `[B, ...]`. The discounted sum of the window's rewards.
        discount: `[B]`, or like `reward` if that has trailing axes. The bootstrap factor, with
            gamma, `env_discount` and termination included.
        next_obs: `[B, ...]`. What the window's last step led to.
        steps: `[B]` int32. How many rewards were summed.
        gamma: `[B]`. The discount that was used, with which `hindsight` sums again.
        next_action: `[B, ...]`, with `sarsa`. The action taken at `next_obs`; zeros after a
            termination. `next_extras` goes with it.

    Example:
        >>> x, ends = np.arange(4.0)[:, None], np.arange(4)[:, None] == 3  # One episode.
        >>> buffer = rp.Buffer(8, view=rp.NStep(2, gamma=0.5))
        >>> state = buffer.init(rp.Transition(0.0, 0.0, 0.0, False, False, 0.0))
        >>> state = buffer.extend(state, rp.Transition(x, x, x, ends, False, x + 1))
        >>> data = buffer.read(state, rp.Index(0, 1)).data
        >>> float(data.reward + data.discount * data.next_obs)  # 1 + 0.5 * 2 + 0.25 * V(3)
        2.75
    """

    obs: PyTree
    action: PyTree
    reward: jax.Array
    discount: jax.Array
    next_obs: PyTree
    extras: PyTree
    active: Any
    steps: jax.Array
    next_action: PyTree = None
    next_extras: PyTree = None
    gamma: Any = None


class Index(struct.PyTreeNode):
    """Names steps in a buffer. It stays safe to use after they have been overwritten.

    Attributes:
        env: int32, of any shape.
        position: int32, of the same shape. The env's steps counted from 0, modulo 2**31.

    Example:
        >>> index = rp.Index(env=jnp.array([0, 1]), position=jnp.array([5, 9]))
        >>> index.shift(-1).position.tolist()
        [4, 8]
        >>> index[:, None].shift(jnp.arange(3)).env.shape
        (2, 3)
    """

    env: Any
    position: Any

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `env` and `position`, broadcast together."""
        return jnp.broadcast_shapes(jnp.shape(self.env), jnp.shape(self.position))

    def shift(self, steps: ArrayLike) -> Index:
        """The index `steps` later in the same env, or earlier if negative. It broadcasts."""
        with allowing_transfers():
            steps = jnp.asarray(steps)
            if not jnp.issubdtype(steps.dtype, jnp.integer):
                raise TypeError(f"shift: steps has dtype {steps.dtype}, but must be an integer.")
            env, position, steps = jnp.broadcast_arrays(
                *(jnp.asarray(x, jnp.int32) for x in (self.env, self.position, steps))
            )
            return self.replace(env=env, position=(position + steps) & POSITION_MASK)

    def __getitem__(self, item: Any) -> Index:
        with allowing_transfers():
            env, position = jnp.broadcast_arrays(jnp.asarray(self.env), jnp.asarray(self.position))
            return self.replace(env=indexed(env, item), position=indexed(position, item))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("An Index of a single step has no length.")
        return self.shape[0]

    # Without this, Python would iterate through __getitem__, which clamps and so never ends.
    def __iter__(self) -> Any:
        return (self[i] for i in range(len(self)))


class MixedIndex(Index):
    """An index from `mix`. Its rows may be of several states, so changing one needs a mask."""

    # Without a field of its own, JAX takes its structure for an `Index`'s, as in `lax.cond`.
    _is_mixed: bool = struct.field(pytree_node=False, default=True, repr=False)


def stale_unless(valid: jax.Array, index: Index, recent: jax.Array) -> Index:
    """`index`, with the rows that are not `valid` moved as far from the stored steps as can be.

    `recent` is a position near each env's newest. Only 2**30 more steps would reach such a row.
    """
    stale = (recent - 2**30 - 1) & POSITION_MASK
    return index.replace(position=jnp.where(valid, index.position, stale))


Offsets: TypeAlias = int | range | tuple[int, ...]
"""Steps from an index. A sequence of them gives the data a time axis, and an int does not."""
FieldOffsets: TypeAlias = tuple[tuple[tuple[Any, ...], Offsets], ...]
"""For some fields, the keys that lead to each, and its offsets."""


class Span(NamedTuple):
    """Which steps the data of a batch's row are of, so that `write` can put them back."""

    offsets: Offsets = 0
    axes_after_time: int = 0
    """How many axes of the rows follow time. Stacking batches or taking one leaves that alone."""
    stored_rewards: bool = True
    """False if the rewards were summed."""
    by_field: FieldOffsets = ()
    """A `Window`'s, in place of `offsets`."""

    def offsets_of(self, keys: tuple[Any, ...]) -> Offsets:
        """Those of the leaf that these keys lead to."""
        return next((x for field, x in self.by_field if keys[: len(field)] == field), self.offsets)


class Batch(struct.PyTreeNode):
    """What `sample`, `read` and `pop` return, whatever the sampler.

    Attributes:
        data: What the view reads, with leaves `[B, ...]`.
        index: `[B]`. The step of each row, or the start of its window. It is stale where the row
            is not `valid`, so no call changes a step through that row.
        probability: `[B]` float32. The chance that one draw gives this step; 1 if not sampled.
        weight: `[B]` float32. The importance weight to put on the row's loss; 0 if not `valid`.
        valid: `[B]` bool. False where there was nothing to read; such a row holds zeros.
        window: Static. The offsets from `index` that a row may cover, for `hindsight`: `range(n)`
            under `NStep(n)`, and `range(-burn_in, length)` under `Sequences`.
        is_pad: Under a `Window`, the structure of `data` with bools of `[B]` or `[B, K]`: true for
            padding, and throughout a row that is not `valid`. Otherwise None.

    Example:
        >>> buffer = rp.Buffer(8)
        >>> state = buffer.add(buffer.init(0.0), np.array([3.0]))
        >>> batch = buffer.sample(state, jax.random.key(0), 4)
        >>> float(jnp.mean(batch.weight * batch.data**2))
        9.0
    """

    data: PyTree
    index: Index
    probability: jax.Array
    weight: jax.Array
    valid: jax.Array
    window: range | None = struct.field(pytree_node=False, default=None)
    is_pad: PyTree = None
    _span: Span | None = struct.field(pytree_node=False, default=None, repr=False)


def span_of(batch: Batch) -> Span | None:
    """Returns which steps a batch's rows hold, or None if its view does not say."""
    return batch._span  # noqa: SLF001
