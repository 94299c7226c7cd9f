"""Checks of settings: the Python values that configure an object or decide a call's shapes."""

import importlib
import math
import numbers
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import jax
import numpy as np


def check_int(where: str, name: str, value: Any, minimum: int = 1) -> int:
    """Returns a setting that decides shapes as a Python int, or raises."""
    if type(value) is int and value >= minimum:
        return value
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


def check_shape_setting(where: str, name: str, value: Any) -> tuple[int, ...]:
    """Returns an int, or a sequence of ints, as a shape."""
    if isinstance(value, (tuple, list)) and value:
        return tuple(check_int(where, name, size) for size in value)
    return (check_int(where, name, value),)


def check_float(
    where: str, name: str, value: Any, low: float = 0.0, high: float = math.inf
) -> float:
    """Returns a setting as a finite Python float in `[low, high]`, or raises."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{where}: {name} must be a Python number, but is {value!r}.")
    check_range(where, name, value, low, high)
    return float(value)


def check_range(where: str, name: str, value: Any, low: float, high: float = math.inf) -> None:
    """Raises if a value is outside `[low, high]`.

    A JAX array is not checked, traced or not: fetching it would stall the device.
    """
    if value is None or isinstance(value, jax.Array):
        return
    if type(value) in (int, float) and low <= value <= high and value != math.inf:
        return
    array = np.asarray(value)
    if not np.all((array >= low) & (array <= high) & np.isfinite(array)):
        bounds = f"finite and at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{where}: {name} must be {bounds}, but is {value}.")


def check_choice(where: str, name: str, value: Any, choices: tuple[Any, ...]) -> None:
    """Raises unless `value` is among `choices`."""
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{where}: {name} must be one of {listed}, but is {value!r}.")


def check_hashable_instance(where: str, name: str, value: Any, kind: type, example: str) -> None:
    """Raises unless `value` is a view or a sampler that can be a static argument of `jit`."""
    if not isinstance(value, kind):
        raise TypeError(f"{where}: {name} is {value!r}, but must be a {name}, such as {example}.")
    try:
        hash(value)
    except TypeError as error:
        raise TypeError(
            f"{where}: {name} {value!r} is not hashable. Make it a @dataclass(frozen=True) of "
            "hashable settings."
        ) from error


def set_frozen_fields(frozen: Any, **values: Any) -> None:
    """Stores checked settings on a frozen dataclass, from its `__post_init__`."""
    for name, value in values.items():
        object.__setattr__(frozen, name, value)


def describe(value: Any) -> str:
    """A few words on the outermost structure of `value`."""
    if isinstance(value, Mapping):
        return f"a dict with keys {list(value)}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    if hasattr(value, "shape"):
        return f"an array of shape {value.shape}"
    return "None" if value is None else f"a {type(value).__name__}"


def require(module: str, extra: str = "", *, package: str = "", where: str = "This") -> ModuleType:
    """Imports `module`, or raises an error that names the extra or the package to install."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{where} needs {package}, but there is no module {error.name}. "
            f"Run: pip install {package}"
            if package
            else f"{where} needs {error.name}, which comes with jaxreplay's '{extra}' extra. "
            f'In a clone of jaxreplay, run: pip install ".[{extra}]"',
            name=error.name,
        ) from error
