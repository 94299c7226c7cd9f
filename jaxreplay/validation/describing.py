"""Short descriptions of values, for errors."""

from collections.abc import Mapping
from typing import Any


def describe(value: Any) -> str:
    """A few words on the outermost structure of `value`."""
    if isinstance(value, Mapping):
        return f"a dict with keys {list(value)}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    if hasattr(value, "shape"):
        return f"an array of shape {value.shape}"
    return "None" if value is None else f"a {type(value).__name__}"
