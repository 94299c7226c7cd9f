"""Reduces a column that could be a marker, of any dtype or shape, to one number for each row."""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxreplay.io.datasets.columns import is_numeric
from jaxreplay.io.datasets.ends import changes, later

_WIDEST_ROW_BYTES = 256
"""Wider rows are taken for images or features."""
_UNSET = ("", "false", "no", "none", "nan", "0", "0.0")
_SET = ("true", "yes", "1", "1.0")


class Marker(NamedTuple):
    values: np.ndarray
    kind: str
    """What the values are to be checked as."""
    fits_role: bool = False
    """Whether `columns=` could use the column as it is."""


def is_wide(array: Any) -> bool:
    """Whether a row has several entries."""
    return math.prod(array.shape[1:]) != 1


def marker_in(array: Any, kind: str) -> Marker | None:
    """None if the values show that the column is no marker."""
    width = math.prod(array.shape[1:])
    if width != 1 and not 0 < width * array.dtype.itemsize <= _WIDEST_ROW_BYTES:
        return None
    rows = np.asarray(array[0 : array.shape[0]]).reshape(-1, width)
    rows = rows.astype(np.int64) if rows.dtype.kind in "mM" else rows
    numeric = is_numeric(array.dtype)
    if kind == "episode":
        if width > 1 and rows.dtype.kind == "f" and (rows % 1 > 0).any():
            return None
        return Marker(np.cumsum(later(changes(rows))), kind, numeric)
    if width > 1:
        return _shared(rows, kind) if numeric else None
    if is_numeric(rows.dtype):
        return Marker(rows[:, 0], kind, numeric)
    return _in_text(rows[:, 0], kind)


def _shared(rows: np.ndarray, kind: str) -> Marker | None:
    """What all entries of a row say, as when each agent has a flag."""
    if kind in ("step", "step_type"):
        return Marker(rows[:, 0], kind) if (rows == rows[:, :1]).all() else None
    if not np.isin(rows, (0, 1)).all():
        return None
    return Marker(rows.any(1) if kind in ("discount", "valid") else rows.all(1), kind)


def _in_text(values: np.ndarray, kind: str) -> Marker | None:
    words = [x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in values]
    text = np.char.lower(words)
    unset = np.isin(text, _UNSET)
    if (unset | np.isin(text, _SET)).all():
        return Marker(~unset, kind)
    if kind == "step_type":
        return Marker(~np.char.endswith(text, "first") & (text != "0"), kind)
    if kind == "step":
        return Marker(text.astype(float), kind) if np.char.isdecimal(text).all() else None
    if kind in ("terminated", "truncated", "done", "last") and unset.any():
        return Marker(~unset, "last")  # It gives the reason for each end.
    return None
