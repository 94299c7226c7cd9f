"""n-step transitions."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay import checks
from jaxreplay.records import NStepTransition
from jaxreplay.storage.arrays import expand, keep
from jaxreplay.storage.starts import Starts
from jaxreplay.storage.steps import Steps
from jaxreplay.storage.tuning import once
from jaxreplay.views.base import View


@dataclass(frozen=True)
class NStep(View):
    """Reads an `NStepTransition` of `[B, ...]`: up to `n` rewards, summed at sample time.

    A window stops early at its episode's end or at the newest step. Reward k is weighted by
    `gamma**k` and the earlier steps' `env_discount`. With `active`, it also stops where an agent
    leaves with an `env_discount` other than 0, so that it bootstraps from its last observation.

    Args:
        n: The most steps in a window. `sample(horizon=)` shortens it.
        gamma: The discount, from 0 to 1. `sample(gamma=)` replaces it.
        sarsa: Also read `next_action` and `next_extras`. A window that would bootstrap with no
            next action is one step shorter; if none is left, the row is not `valid`.
        partial: If false, only steps with `n` steps ahead in their episode can be drawn.

    Example:
        >>> buffer = rp.Buffer(1000, view=rp.NStep(3, gamma=0.99))
    """

    n: int
    gamma: float = 0.99
    _: KW_ONLY
    sarsa: bool = False
    partial: bool = True

    def __post_init__(self) -> None:
        n, gamma = checks.whole("NStep", "n", self.n), self.gamma
        checks.settle(self, n=n, gamma=checks.real("NStep", "gamma", gamma, 0, 1))

    @property
    def starts(self) -> Starts:
        return Starts() if self.partial else Starts(self.n, within=True)

    @property
    def needs_episodes(self) -> bool:
        return True

    def read(
        self, steps: Steps, gamma: Any = None, horizon: Any = None
    ) -> tuple[NStepTransition, Array]:
        window = steps.window(self.n + self.sarsa)
        inside = window.held & (window.episode == window.episode[..., :1])
        if not self.partial:
            needed = self.n if horizon is None else jnp.clip(horizon, 1, self.n)
            inside &= (inside.sum(-1, dtype=jnp.int32) >= needed)[..., None]
        gamma = self.gamma if gamma is None else gamma
        folded = fold(self, inside, window.field, gamma, horizon)
        length = once(folded.steps)
        valid = length > 0 if self.sarsa or not self.partial else steps.held
        start = window.pick(0).where(valid)
        data = NStepTransition(
            **{name: start.field(name) for name in ("obs", "action", "extras", "active")},
            reward=folded.reward,
            discount=folded.discount,
            next_obs=window.pick(length - 1).where(valid).field("next_obs"),
            steps=length,
            gamma=keep(valid, jnp.full(valid.shape, gamma, folded.reward.dtype)),
        )
        if self.sarsa:
            then = window.pick(length).where(valid & ~folded.terminated)
            data = data.replace(next_action=then.field("action"), next_extras=then.field("extras"))
        return data, valid


class Folded(NamedTuple):
    reward: Array
    discount: Array
    steps: Array
    terminated: Array


def fold(
    view: NStep, inside: Array, field: Callable[[str], Any], gamma: Any, horizon: Any
) -> Folded:
    """Collapses windows `[*S, n + sarsa, ...]`, whose steps count while they are `inside`."""
    names = "reward", "env_discount", "terminated", "active"
    reward, env_discount, terminated, active = map(field, names)
    time = inside.ndim - 1
    dtype = np.float64 if reward.dtype == np.float64 else np.float32
    reward = reward.astype(dtype)
    gamma = jnp.asarray(gamma).astype(dtype)
    total = jnp.zeros(inside.shape[:-1] + reward.shape[time + 1 :], dtype)
    weight = jnp.ones_like(total)
    steps = jnp.zeros(inside.shape[:-1], jnp.int32)
    ended = jnp.zeros(steps.shape, bool)
    counts = ~ended

    def at(x: Array, k: int) -> Array:
        return x[(slice(None),) * time + (k,)]

    # Unrolled: n is small, and XLA then makes one kernel where cumprod would make several.
    for k in range(view.n):
        counts &= inside[..., k] & ~ended
        if view.sarsa:
            counts &= inside[..., k + 1] | terminated[..., k]
        if horizon is not None and k > 0:
            counts &= k < horizon
        # A reward after an agent's death may be anything, and NaN times 0 is NaN.
        earns = weight != 0
        if active is not None:
            if k > 0:
                left = earns & at(active, k - 1) & ~at(active, k)
                counts &= ~left.any(axis=tuple(range(time, left.ndim)))
            earns &= at(active, k)
        factor = expand(gamma, weight)
        if env_discount is not None:
            factor = factor * expand(at(env_discount, k).astype(dtype), weight)
        total += keep(counts, keep(earns, weight * at(reward, k)))
        weight = jnp.where(expand(counts, weight), weight * factor, weight)
        steps += counts.astype(jnp.int32)
        ended |= counts & terminated[..., k]
    return Folded(total, keep((steps > 0) & ~ended, weight), steps, ended)
