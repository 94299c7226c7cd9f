"""Compares the values of an unused marker with how its table was read."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxreplay.io.datasets import marker_names
from jaxreplay.io.datasets.ends import Ends, changes, later, restarts, skips
from jaxreplay.io.datasets.roles import FLAGS
from jaxreplay.io.datasets.tables import Table


class Reading(NamedTuple):
    """How the table was read, with a bool for each row."""

    roles: set[str]
    ends: Ends
    breaks: np.ndarray
    """The next row is not joined to it."""
    ended: np.ndarray
    final_rows: bool

    @classmethod
    def of(cls, table: Table, ends: Ends) -> "Reading":
        ended = ~ends.is_step | ends.closing | ends.terminated | ends.truncated
        if "next_obs" in table.found:
            breaks = ended
        else:
            breaks = ~ends.is_step if table.format.final_rows else ~ends.continues | ends.closing
        return cls({*table.found}, ends, breaks, ended, table.format.final_rows)

    @property
    def flagged(self) -> np.ndarray:
        return np.asarray(self.ends.terminated | self.ends.truncated)

    @property
    def flags_time_limits(self) -> bool:
        """Whether the file has a column that tells time limits from terminations."""
        return "truncated" in self.roles or {"terminated", "done"} <= self.roles

    def placings(self, steps: np.ndarray) -> list[np.ndarray]:
        """`steps` in each of the rows in which a file could mark them."""
        return [steps, later(steps)][: 1 + self.final_rows]

    def unlike(self, marks: np.ndarray, steps: np.ndarray) -> np.ndarray:
        return min((marks != x for x in self.placings(steps)), key=np.count_nonzero)


def contradictions(name: str, kind: str, values: np.ndarray, read: Reading) -> np.ndarray:
    """The rows in which the values say something else than was read."""
    if kind in FLAGS and values.dtype.kind == "f" and (values % 1 > 0).any():
        return _nothing(values)  # A measurement, such as a terminal cost.
    if marker_names.has_other_subject(name) and not _looks_like_marker(kind, values, read):
        return _nothing(values)
    either_way = kind != "discount" and marker_names.is_mask(name)
    readings = [values, values == 0] if either_way else [values]
    checks = [CHECKS[kind]]
    if kind == "first" and marker_names.may_precede_reset(name):
        checks.append(lambda x, read: (x != 0) & ~read.ended)
    return min((check(x, read) for x in readings for check in checks), key=np.count_nonzero)


def harmless_meanings(name: str, values: np.ndarray, read: Reading) -> set[str]:
    """What else than a bootstrap mask a mask could be, in a file that flags both kinds of end."""
    ends, zeros = read.ends, values == 0
    meanings = {
        "0 at every flagged end": not read.unlike(zeros, read.flagged).any(),
        "1 in every real row": name.rpartition("/")[2].lower() == "mask"
        and not (zeros | (ends.terminated & ends.truncated)).any(),
    }
    return {meaning for meaning, fits in meanings.items() if fits and read.flags_time_limits}


def _looks_like_marker(kind: str, values: np.ndarray, read: Reading) -> bool:
    """Whether it varies, and is set at each known start or end if it is named for them."""
    if kind == "first":
        return bool(values[later(read.breaks, True)].all() and not values.all())
    if kind == "last":
        known = np.append(read.breaks[:-1], read.flagged[-1])
        return bool(values[known].all() and not values.all())
    return bool((values != values[0]).any())


def _check_truncated(values: np.ndarray, read: Reading) -> np.ndarray:
    terminations = np.any(read.placings(read.ends.terminated), axis=0)
    return np.asarray((values != 0) & ~read.ends.truncated & (~read.ended | terminations))


def _check_done(values: np.ndarray, read: Reading) -> np.ndarray:
    marks = values != 0
    if read.roles.isdisjoint({"terminated", "done", "discount"}):
        return np.asarray(marks)
    terminations = read.placings(read.ends.terminated & read.ends.resets)
    missed = min((x & ~marks for x in terminations), key=np.count_nonzero)
    return np.asarray((marks & ~read.ended) | missed)


def _check_mask(values: np.ndarray, read: Reading) -> np.ndarray:
    is_gamma = (values == values[0]).all() and values[0] not in (0, 1)
    if is_gamma or not ((values >= 0) & (values <= 1)).all():
        return _nothing(values)
    return read.unlike(values == 0, read.ends.terminated)


def _check_step(values: np.ndarray, read: Reading) -> np.ndarray:
    ever_goes_back = (values[1:] < values[:-1]).any()
    # Next observations show for themselves whether rows are missing.
    gaps = skips(values) & ("next_obs" not in read.roles)
    return np.asarray(((restarts(values) & ever_goes_back) | gaps) & ~read.breaks)


def _check_first(values: np.ndarray, read: Reading) -> np.ndarray:
    return np.asarray((values == 1) & ~later(read.breaks, True) & np.isin(values, (0, 1)).all())


def _nothing(values: np.ndarray, *_: Reading) -> np.ndarray:
    return np.zeros(len(values), bool)


CHECKS: dict[str, Callable[[np.ndarray, Reading], np.ndarray]] = {
    "terminated": lambda x, read: read.unlike(x != 0, read.ends.terminated),
    "truncated": _check_truncated,
    "done": _check_done,
    "last": lambda x, read: (x == 1) & ~read.ended & np.isin(x, (0, 1)).all(),
    "first": _check_first,
    "step_type": lambda x, read: (x == 0) & ~later(read.breaks, True),
    "episode": lambda x, read: changes(x) & ~read.breaks,
    "step": _check_step,
    "discount": _check_mask,
    "valid": lambda x, read: (x == 0) & read.ends.is_step,
    "padding": lambda x, read: (x != 0) & read.ends.is_step,
    "lengths": _nothing,
}
"""For each kind of column, the rows in which its values contradict the reading."""
