"""Gymnasium's own vector envs in JAX, such as `phys2d/CartPole-v1`."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def is_functional(envs: Any) -> bool:
    """Whether `envs` is one of them, or wraps one."""
    return hasattr(getattr(envs, "unwrapped", None), "func_env")


class FunctionalEnvs:
    """Wraps one, so that each env moves while another resets. Gymnasium's hold all still then."""

    def __init__(self, envs: Any):
        if envs is not envs.unwrapped:
            raise ValueError(
                f"Collector: a {type(envs.unwrapped).__name__} holds all its envs still while any "
                f"one resets, and {type(envs).__name__} would take that for their steps. Pass it "
                "without wrappers, or pass vectorization_mode='sync' to make_vec."
            )
        self._envs = envs

    def reset(self, *, seed: int | None) -> Any:
        self._envs.prev_done = jnp.zeros_like(self._envs.prev_done)  # Its `reset` leaves them due.
        return self._envs.reset(seed=seed)

    def step(self, actions: Any) -> Any:
        """Takes a step twice from one state, with the resets and without. Each env keeps one."""
        envs, due = self._envs, np.asarray(self._envs.prev_done)
        if due.all() or not due.any():
            return envs.step(actions)
        before, outcomes = (envs.state, envs.steps), []
        for resets in due, np.zeros_like(due):
            (envs.state, envs.steps), envs.prev_done = before, resets
            *answer, info = envs.step(actions)
            outcomes.append((answer, envs.state, envs.steps, envs.prev_done))

        def own(reset: jax.Array, moved: jax.Array) -> jax.Array:
            return jnp.where(due.reshape(-1, *[1] * (moved.ndim - 1)), reset, moved)

        answer, envs.state, envs.steps, envs.prev_done = jax.tree.map(own, *outcomes)
        return *answer, info
