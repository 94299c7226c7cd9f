"""`Prioritized`: samples steps in proportion to their priority, through a sum tree."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay.backend.bits import to_bits, zero_unless
from jaxreplay.backend.indexing import put_elements, take_elements, take_elements_once
from jaxreplay.backend.ordering import materialize_on_accelerator, materialize_on_cpu, ordered_after
from jaxreplay.backend.random import random_exponentials
from jaxreplay.backend.reductions import count, reduce_axis, smaller_positive
from jaxreplay.samplers.base import (
    AddedSteps,
    BatchProbabilities,
    Draw,
    Pool,
    Sampler,
    Slots,
    steps_to_open,
)
from jaxreplay.samplers.sum_tree import (
    CLOSED,
    HIDDEN,
    DrawnLeaves,
    Masses,
    SumTree,
    has_reason,
    mass_of_leaf,
    only_hidden,
    reasons_of,
    rounded_bits,
    with_reason,
    with_reasons,
)
from jaxreplay.validation.settings import check_choice, check_float, set_frozen_fields

_LARGEST_MASS = 2.0**80
"""2**31 steps on each of 2**16 devices can have this mass, and the sum is still a float32."""
_TINY, _HUGE = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)
_MOST_REFRESHED_SINGLY = 4
"""Beyond this many leaves of an env, one leaf of each group stands for the rest."""


@dataclass(frozen=True)
class Prioritized(Sampler):
    """Samples a step with probability proportional to `(abs(priority) + epsilon) ** alpha`.

    A new step gets the largest priority seen so far, which starts at 1, unless `add` is given one.
    A window's priority is its start's. `weight`, `[B]`, is `(count * probability) ** -beta`.

    Args:
        alpha: 0 is uniform, and 1 is proportional to the priority.
        beta: From 0, no correction, to 1, a full one. `sample(beta=)` replaces it.
        epsilon: Lets a step of priority 0 still be sampled.
        normalize: Divide weights by the largest in the `"batch"`, by the largest possible in the
            `"buffer"`, or by nothing (`None`).

    Example:
        >>> buffer = rp.Buffer(2, sampler=rp.Prioritized(alpha=1.0, epsilon=0.0))
        >>> state = buffer.extend(buffer.init(0), np.array([[5], [6]]), priority=[[0.0], [3.0]])
        >>> buffer.sample(state, jax.random.key(0), 3).data.tolist()
        [6, 6, 6]
    """

    alpha: float = 0.6
    beta: float = 0.4
    epsilon: float = 1e-6
    _: KW_ONLY
    normalize: Literal["batch", "buffer"] | None = "batch"

    def __post_init__(self) -> None:
        check_choice("Prioritized", "normalize", self.normalize, ("batch", "buffer", None))
        set_frozen_fields(
            self,
            alpha=check_float("Prioritized", "alpha", self.alpha),
            beta=check_float("Prioritized", "beta", self.beta, 0, 1),
            epsilon=check_float("Prioritized", "epsilon", self.epsilon),
        )

    def draw(self, pool: Pool, key: Array, batch_size: int) -> Draw:
        leaves = pool.state.tree.draw(key, batch_size, pool.num_envs)
        return _as_draw(pool, leaves)._replace(mass=leaves.total)

    def draw_per_env(self, pool: Pool, key: Array, rows: int) -> Draw:
        envs = jnp.repeat(jnp.arange(pool.num_envs, dtype=jnp.int32), rows)
        return _as_draw(pool, pool.state.tree.draw_in_envs(key, envs, pool.num_envs))

    def draw_distinct(self, pool: Pool, key: Array, rows: int, per_env: bool) -> Draw:
        """Each step arrives after an exponential wait, at the rate of its mass. The first win.

        A row's probability is its step's chance to arrive before the first loser, shared among
        the rows. Its inverse is an unbiased weight (Cohen and Kaplan, 2007).
        """
        tree, envs = pool.state.tree, pool.num_envs
        mass = tree.leaf_masses.reshape(envs if per_env else 1, -1)
        per_group = mass.shape[1]
        mass = jnp.pad(mass, ((0, 0), (0, max(rows + 1 - per_group, 0))))
        waits = random_exponentials(key, mass.shape)
        speed, place = lax.top_k(jnp.log(mass) - jnp.log(waits), rows + 1)
        drawn, place = speed[:, :-1] > -jnp.inf, jnp.minimum(place[:, :-1], per_group - 1)
        # A row that is not sampled makes no NaN either, which `jax_debug_nans` would stop at.
        own = jnp.where(drawn, jnp.take_along_axis(mass, place, 1), 1)
        included = -jnp.expm1(-jnp.exp(jnp.log(own) - speed[:, -1:]))
        rows_drawn = jnp.maximum(count(drawn, 1), 1)[:, None].astype(jnp.float32)
        chance = jnp.maximum(included / rows_drawn, _TINY)
        number = place + per_group * lax.broadcasted_iota(jnp.int32, place.shape, 0)
        index = pool.index_at_slot(*jnp.divmod(number.ravel(), tree.leaves.size // envs))
        return Draw(index, zero_unless(drawn, chance).ravel(), None if per_env else tree.top.sum())

    def importance_weights(self, pool: Pool, chances: BatchProbabilities) -> Array:
        probability = chances.draw.probability * chances.share
        if self.normalize is None:
            scale = 1 / jnp.maximum(chances.count, 1)
        else:
            if self.normalize == "batch":
                scale = reduce_axis(zero_unless(chances.valid, probability), smaller_positive)
            else:
                tree, envs = pool.state.tree, pool.num_envs
                totals = tree.env_masses(envs) if chances.per_env else chances.draw.mass
                scale = jnp.maximum((tree.smallest(envs) / totals).min() * chances.share, _TINY)
            scale = jnp.where(scale > 0, scale, jnp.inf)
            scale = scale if pool.axis_name is None else lax.pmin(scale, pool.axis_name)
        beta = jnp.asarray(self.beta if chances.beta is None else chances.beta).astype(jnp.float32)
        return (scale / jnp.maximum(probability, _TINY)) ** beta

    def can_draw(self, pool: Pool) -> Array:
        return (pool.state.tree.top > 0).any()

    @property
    def always_draws(self) -> bool:
        least_mass = min(self.epsilon, min(self.epsilon, 1) ** self.alpha)
        return type(self) is Prioritized and least_mass > 2 * _TINY  # A subclass may differ.

    def init_state(self, num_envs: int, capacity: int) -> Masses:
        tree = SumTree.empty(capacity, num_envs, least=self.normalize == "buffer")
        return Masses(tree, jnp.ones(num_envs, jnp.float32), jnp.zeros(num_envs, jnp.int32))

    def on_add(self, pool: Pool, added: AddedSteps) -> Masses:
        state: Masses = pool.state
        largest, new, left = state.largest, added.steps, added.left
        priority = jnp.broadcast_to(largest[0], new.mask.shape)
        if added.priority is not None:
            seen = jnp.maximum(lax.cummax(added.priority.max(axis=1)), largest[0])
            seen_before = jnp.concatenate([largest[:1], seen[:-1]])
            priority = jnp.where(added.priority < 0, seen_before[:, None], added.priority)
            largest = _updated_largest(pool, seen[-1])

        # One scatter writes the new steps' masses, and zeros for the steps that were evicted.
        env, slot, mask = map(jnp.concatenate, zip(_fields(left), _fields(new), strict=True))
        number = materialize_on_cpu(state.leaf_numbers(env, slot, mask))
        bits = self._leaf_of(priority)
        bits = bits if pool.allows_all else with_reason(bits, CLOSED, True)
        bits = jnp.pad(bits, ((len(left.mask), 0), (0, 0)))
        old = take_elements(state.tree.leaves, state.after_earlier_calls(number))
        lost = zero_unless(mask, only_hidden(old))
        hidden = state.hidden.at[env[0]].add(-reduce_axis(lost, lax.add, 0))
        leaves = put_elements(state.tree.leaves, ordered_after(number, [hidden[:1]]), bits, mask)
        is_long = len(number) > _MOST_REFRESHED_SINGLY
        touched = [_leaves_to_refresh(pool, added) if is_long else number]
        for steps, closes in ((added.opened, False), (added.closed, True)):
            if steps is not None:
                number = state.leaf_numbers(*_fields(steps))
                if closes or not is_long or steps_to_open(pool) is None:
                    touched.append(number)
                old = take_elements_once(leaves, number)
                bits = with_reason(old, CLOSED, closes)
                change = zero_unless(steps.mask, only_hidden(bits) - only_hidden(old))
                hidden = hidden.at[env[0]].add(reduce_axis(change, lax.add, 0))
                leaves = put_elements(leaves, ordered_after(number, [hidden[:1]]), bits, steps.mask)
        tree = state.tree._replace(leaves=leaves).refreshed(jnp.concatenate(touched))
        return Masses(tree, largest, hidden)

    def on_update(self, pool: Pool, steps: Slots, priority: Array) -> Masses:
        state: Masses = pool.state
        number = materialize_on_cpu(state.after_earlier_calls(state.leaf_numbers(*_fields(steps))))
        seen = reduce_axis(zero_unless(steps.mask, priority).ravel(), lax.max)
        reasons = reasons_of(take_elements(state.tree.leaves, number))
        number, bits, mask, seen = materialize_on_accelerator(
            (number, with_reasons(self._leaf_of(priority), reasons), steps.mask, seen)
        )
        # Of duplicates the largest wins: floats of one sign are ordered like their bits.
        leaves = put_elements(state.tree.leaves, number, bits, mask, repeats_agree=False)
        tree = state.tree._replace(leaves=leaves).refreshed(number)
        return Masses(tree, _updated_largest(pool, seen), state.hidden)

    def on_clear(self, pool: Pool) -> Masses:
        return jax.tree.map(jnp.zeros_like, pool.state)._replace(largest=pool.state.largest)

    def can_use_state_of(self, other: Sampler) -> bool:
        return (
            isinstance(other, Prioritized)
            and (self.alpha, self.epsilon) == (other.alpha, other.epsilon)
            and (self.normalize != "buffer" or other.normalize == "buffer")
        )

    def read_priorities(self, pool: Pool, steps: Slots) -> Array | None:
        if self.alpha == 0:  # Every mass is then 1.
            return None
        return _priority_of(self.read_masses(pool, steps), self.alpha, self.epsilon)

    def read_masses(self, pool: Pool, steps: Slots) -> Array:
        number = pool.state.leaf_numbers(*_fields(steps))
        return mass_of_leaf(take_elements(pool.state.tree.leaves, number))

    def state_stats(self, state: Masses) -> dict[str, Array]:
        return {"largest_priority": state.largest.max(), "total_mass": state.tree.top.sum()}

    def export_state(self, pool: Pool) -> dict[str, Array]:
        """A hidden step's mass has its sign bit set."""
        leaves = pool.state.tree.leaves.reshape(pool.num_envs, -1)[:, : pool.capacity]
        mass = mass_of_leaf(leaves)
        return {
            "mass": jnp.where(has_reason(leaves, HIDDEN), -mass, mass),
            "largest": pool.state.largest,
            "alpha": jnp.full(pool.num_envs, self.alpha, jnp.float32),
            "epsilon": jnp.full(pool.num_envs, self.epsilon, jnp.float32),
        }

    def import_state(self, pool: Pool, saved: dict[str, Array]) -> Masses:
        tree, old = pool.state.tree, pool.state.tree.leaves.reshape(pool.num_envs, -1)
        signed = jnp.pad(saved["mass"], ((0, 0), (0, old.shape[1] - pool.capacity)))
        alpha, epsilon, largest = (saved[name][0] for name in ("alpha", "epsilon", "largest"))
        priority = jnp.minimum(_priority_of(abs(signed), alpha, epsilon), largest)
        converted = self._leaf_of(jnp.where(alpha == 0, largest, priority))
        same = (alpha == self.alpha) & (epsilon == self.epsilon)
        bits = with_reasons(jnp.where(same, to_bits(abs(signed)), converted), reasons_of(old))
        # Each step that was added again has a mass, and is closed if it should be.
        bits = zero_unless(old != 0, with_reason(bits, HIDDEN, jnp.signbit(signed)))
        tree = tree._replace(leaves=bits.reshape(tree.leaves.shape)).rebuilt()
        return Masses(tree, saved["largest"], only_hidden(bits).sum(axis=1, dtype=jnp.int32))

    def _leaf_of(self, priority: Array) -> Array:
        base = priority + self.epsilon
        mass = base if self.alpha == 1 else base**self.alpha
        return rounded_bits(jnp.minimum(mass, _LARGEST_MASS))


def _priority_of(mass: Array, alpha: Any, epsilon: Any) -> Array:
    priority = jnp.minimum(mass ** (1 / alpha), _HUGE) - epsilon
    return zero_unless(priority > 1e-4 * epsilon, priority)  # Less is the mass's rounding.


def _as_draw(pool: Pool, leaves: DrawnLeaves) -> Draw:
    probability = zero_unless(leaves.mass > 0, jnp.maximum(leaves.mass / leaves.total, _TINY))
    return Draw(pool.index_at_slot(leaves.env, leaves.slot), probability)


def _fields(steps: Slots) -> tuple[Array, Array, Array]:
    return steps.env, steps.slot, steps.mask


def _updated_largest(pool: Pool, seen: Array) -> Array:
    seen = seen if pool.axis_name is None else lax.pmax(seen, pool.axis_name)
    return jnp.maximum(pool.state.largest, seen)


def _leaves_to_refresh(pool: Pool, added: AddedSteps) -> Array:
    """The number of a leaf in each group of leaves that has a new, opened or evicted step."""

    def every_group(newest: Array, length: int) -> Array:
        if not length:  # In `shard_map`, an empty NumPy constant crashes jax 0.11's compiler.
            return newest[:0]
        back = sorted({*range(0, length, pool.state.tree.leaf_fan), length - 1})
        return (newest - np.array(back, np.int32)[:, None]) % pool.capacity

    newest, left = added.newest[None], added.left.slot
    slots = [
        every_group(newest, min(len(added.steps.slot), pool.capacity)),
        every_group(left[:1], len(left)),
        jnp.full_like(newest, pool.capacity - 1),  # The last group may be too short to be hit.
    ]
    if added.opened is not None and (later := steps_to_open(pool)) is not None:
        slots.append(every_group(newest - later, min(len(added.steps.slot) + 1, pool.capacity)))
    return pool.state.leaf_numbers(added.steps.env[:1], jnp.concatenate(slots))
