"""Turns numbers and rows of results into Markdown."""

from collections.abc import Iterable, Sequence
from typing import Any

Row = dict[str, Any]
"""One benchmark: its "workload", "task" and "work", and each case's figures under "results"."""


def table(header: Sequence[str], body: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *body]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _scaled(value: float, units: Sequence[str]) -> str:
    for unit in units[:-1]:
        if abs(value) < 999.5:  # More would round to 1e+03.
            return f"{value:.3g} {unit}"
        value /= 1000
    return f"{value:.3g} {units[-1]}" if value < 999.5 else f"{value:,.0f} {units[-1]}"


def duration(microseconds: float) -> str:
    return _scaled(microseconds, ("µs", "ms", "s"))


def size(count: float) -> str:
    return _scaled(count, ("bytes", "kB", "MB", "GB"))


def spread(case: dict[str, float] | None) -> str:
    """Returns a case's time over the first case's, with its quartiles."""
    if not case:
        return "not run"
    return f"{case['ratio']:.2f} ({case['ratio_q1']:.2f} to {case['ratio_q3']:.2f})"


def describe(case: dict[str, Any]) -> str:
    if "ratio" in case:
        return f"{duration(case['us'])}: {spread(case)}"
    return ", ".join(
        f"{k} {x:.4g}" if isinstance(x, float) else f"{k} {x}" for k, x in case.items()
    )


def line(row: Row) -> str:
    cases = "; ".join(f"{name} {describe(x)}" for name, x in row["results"].items())
    return f"{row['workload']}, {row['task']}, {row['work']}: {cases}"
