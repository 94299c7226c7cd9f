"""Sampling in proportion to priority."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay import checks
from jaxreplay.backend.bits import zero_unless
from jaxreplay.backend.ordering import ordered_after
from jaxreplay.backend.reductions import reduce_axis, smaller_positive
from jaxreplay.samplers.base import Draw
from jaxreplay.samplers.priorities import Priorities
from jaxreplay.samplers.tree import Tree
from jaxreplay.storage.ring import Zeros
from jaxreplay.storage.starts import Pool, index_at_slot

_LARGEST_MASS = 2.0**80
"""2**31 steps on each of 2**16 devices can have this mass, and the sum is still a float32."""
_TINY = float(np.finfo(np.float32).tiny)


@dataclass(frozen=True)
class Prioritized:
    """Draws a step with probability proportional to `(abs(priority) + epsilon) ** alpha`.

    A new step gets the largest priority seen so far, which starts at 1, unless `add` is given one.
    A window's priority is its start's. `weight`, `[B]`, is `(count * probability) ** -beta`.

    Args:
        alpha: 0 is uniform, and 1 is proportional to the priority.
        beta: From 0, no correction, to 1, a full one. `sample(beta=)` replaces it.
        epsilon: Keeps a step of priority 0 in the draw.
        normalize: Divide weights by the largest in the `"batch"`, by the largest possible in the
            `"buffer"`, or by nothing (`None`).

    Example:
        >>> buffer = rp.Buffer(1000, sampler=rp.Prioritized(alpha=0.6, beta=0.4))
    """

    alpha: float = 0.6
    beta: float = 0.4
    epsilon: float = 1e-6
    _: KW_ONLY
    normalize: Literal["batch", "buffer"] | None = "batch"

    def __post_init__(self) -> None:
        checks.one_of("Prioritized", "normalize", self.normalize, ("batch", "buffer", None))
        checks.settle(
            self,
            alpha=checks.real("Prioritized", "alpha", self.alpha),
            beta=checks.real("Prioritized", "beta", self.beta, 0, 1),
            epsilon=checks.real("Prioritized", "epsilon", self.epsilon),
        )


def empty(sampler: Prioritized, capacity: int, num_envs: int, zeros: Zeros) -> Priorities:
    tree = Tree.empty(capacity, num_envs, sampler.normalize == "buffer", zeros)
    return Priorities(tree, zeros((num_envs,), jnp.float32) + 1)


def mass_of(sampler: Prioritized, priority: Array) -> Array:
    """The mass of absolute priorities."""
    base = priority + sampler.epsilon
    return jnp.minimum(base if sampler.alpha == 1 else base**sampler.alpha, _LARGEST_MASS)


def draw(
    state: Priorities, pool: Pool, key: Array, batch_size: int, per_env: bool
) -> tuple[Draw, Array | None]:
    """Also returns the smallest probability that a draw could have had, if the tree keeps it."""
    num_envs = len(pool.counts)
    if per_env:
        envs = jnp.repeat(jnp.arange(num_envs, dtype=jnp.int32), batch_size // num_envs)
        env, slot, mass, total = state.tree.draw_in_envs(key, envs, num_envs)
    else:
        env, slot, mass, total = state.tree.draw(key, batch_size, num_envs)
    probability = zero_unless(mass > 0, jnp.maximum(mass / total, _TINY))
    rarest = None
    if state.tree.least is not None:
        totals = state.tree.env_masses(num_envs) if per_env else total
        rarest = jnp.maximum((state.tree.smallest(num_envs) / totals).min(), _TINY)
    # A later update of these steps waits for every read of the tree.
    index = index_at_slot(
        pool, env, ordered_after(slot, [mass] if rarest is None else [mass, rarest])
    )
    return Draw(index, probability, None if per_env else total), rarest


def weigh(
    sampler: Prioritized,
    probability: Array,
    valid: Array,
    count: Array,
    rarest: Array | None,
    beta: Any,
    axis_name: str | None,
) -> Array:
    """The importance weights of rows, given their probabilities among `count` steps."""
    beta = jnp.asarray(sampler.beta if beta is None else beta).astype(jnp.float32)
    if sampler.normalize is None:
        scale = 1 / jnp.maximum(count, 1)
    else:
        if rarest is None:
            rarest = reduce_axis(zero_unless(valid, probability), smaller_positive)
            rarest = jnp.where(rarest > 0, rarest, jnp.inf)
        scale = rarest if axis_name is None else lax.pmin(rarest, axis_name)
    return zero_unless(valid, (scale / jnp.maximum(probability, _TINY)) ** beta)
