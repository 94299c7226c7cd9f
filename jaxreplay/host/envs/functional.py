"""Gymnasium's own vector envs in JAX, such as `phys2d/CartPole-v1`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def is_functional(envs: Any) -> bool:
    """Whether `envs` is one of them, or wraps one."""
    base = getattr(envs, "unwrapped", envs)
    return hasattr(base, "func_env") and hasattr(base, "prev_done")


def step_every_env(base: Any, step: Callable[[Any], Any], actions: Any) -> Any:
    """Calls `base`'s own `step`, which in Gymnasium 1.4 holds all envs still while any resets.

    Such a step is taken twice from one state, with the resets and without, and each env keeps the
    outcome that is its own. That is right too if the envs are not held still.
    """
    due = np.asarray(base.prev_done)
    if due.all() or not due.any():
        return step(actions)
    before, outcomes = (base.state, base.steps), []
    for resets in due, np.zeros_like(due):
        (base.state, base.steps), base.prev_done = before, resets
        *answer, info = step(actions)
        outcomes.append((answer, base.state, base.steps, base.prev_done))

    def own(reset: jax.Array, moved: jax.Array) -> jax.Array:
        return jnp.where(due.reshape(-1, *[1] * (moved.ndim - 1)), reset, moved)

    answer, base.state, base.steps, base.prev_done = jax.tree.map(own, *outcomes)
    return *answer, info
