"""Interleaved timing: contenders take turns, so that a noisy machine treats them alike."""

import time
from collections.abc import Callable

import numpy as np

Contender = Callable[[], int]
"""Does a chunk of work, waits for it, and returns how many units that was."""


class NotRun(Exception):
    """Why a race cannot be run here."""


def race(contenders: dict[str, Contender], rounds: int = 21) -> dict[str, dict[str, float]]:
    """Microseconds per unit, and each one's time over the first contender's in the same round.

    Slow contenders get fewer `rounds`, but at least 5 if that many were asked for.
    """
    names = list(contenders)
    for name in names:
        contenders[name]()
    times: dict[str, list[float]] = {name: [] for name in names}
    deadline = time.perf_counter() + 5
    for turn in range(rounds):
        if turn >= 5 and time.perf_counter() > deadline:
            break
        shift = turn % len(names)
        for name in names[shift:] + names[:shift]:
            start = time.perf_counter()
            units = contenders[name]()
            times[name].append((time.perf_counter() - start) / units * 1e6)
    results = {}
    for name in names:
        own = np.array(times[name])
        results[name] = _spread("us", own) | _spread("ratio", own / np.array(times[names[0]]))
    return results


def _spread(name: str, values: np.ndarray) -> dict[str, float]:
    low, median, high = (float(f"{x:.4g}") for x in np.percentile(values, [25, 50, 75]))
    return {name: median, f"{name}_q1": low, f"{name}_q3": high}
