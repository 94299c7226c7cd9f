"""Checks of settings and scalar arguments, shared by every layer."""

import math
import numbers
from typing import Any

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

with jax.core.eval_context():
    _EAGER = get_opaque_trace_state()


def is_eager() -> bool:
    """Whether the caller is outside every JAX transformation, so that arrays have values."""
    return bool(get_opaque_trace_state() == _EAGER)


def whole(where: str, name: str, value: Any, minimum: int = 1) -> int:
    """Returns a setting that decides shapes as a Python int, or raises."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{where}: {name} is traced, but it decides shapes. Pass a Python int, "
            "or mark it static in your jit."
        )
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{where}: {name} must be an int, but is {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"{where}: {name} must be at least {minimum}, but is {value}.")
    return int(value)


def real(where: str, name: str, value: Any, low: float = 0.0, high: float = math.inf) -> float:
    """Returns a setting as a finite Python float in `[low, high]`, or raises."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{where}: {name} must be a Python number, but is {value!r}.")
    in_range(where, name, value, low, high)
    return float(value)


def in_range(where: str, name: str, value: Any, low: float, high: float = math.inf) -> None:
    """Raises if a value is outside `[low, high]`. A traced one cannot be checked."""
    if value is None or isinstance(value, jax.core.Tracer):
        return
    if isinstance(value, jax.Array) and not value.is_fully_addressable:
        return
    array = np.asarray(value)
    if not np.all((array >= low) & (array <= high) & np.isfinite(array)):
        bounds = f"finite and at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{where}: {name} must be {bounds}, but is {value}.")


def one_of(where: str, name: str, value: Any, choices: tuple[Any, ...]) -> None:
    """Raises unless `value` is among `choices`."""
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{where}: {name} must be one of {listed}, but is {value!r}.")


def settle(frozen: Any, **values: Any) -> None:
    """Stores checked settings on a frozen dataclass, from its `__post_init__`."""
    for name, value in values.items():
        object.__setattr__(frozen, name, value)
