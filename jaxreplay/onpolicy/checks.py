"""Checks of the on-policy tools' scalar settings."""

from typing import Any

import jax
import numpy as np


def check_count(place: str, name: str, value: Any) -> None:
    """Raises unless `value` is a positive integer that is known before tracing."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(
            f"{place}: {name} must be a Python int, as it sets a shape, but is {value!r}. "
            "Under jit, make it a static argument."
        )
    if value < 1:
        raise ValueError(f"{place}: {name} must be at least 1, but is {value}.")


def check_fraction(place: str, name: str, value: Any) -> None:
    """Raises unless `value` is a scalar and, where it is known, from 0 to 1."""
    is_number = isinstance(value, int | float | np.number | np.ndarray | jax.Array)
    if not is_number or np.ndim(value) != 0:
        came = f"has shape {np.shape(value)}" if is_number else f"is {value!r}"
        raise TypeError(
            f"{place}: {name} must be one number, but {came}. "
            "A discount that differs by step goes in trajectory.env_discount."
        )
    if not isinstance(value, jax.core.Tracer) and not 0 <= float(value) <= 1:
        raise ValueError(f"{place}: {name} must be from 0 to 1, but is {value}.")
