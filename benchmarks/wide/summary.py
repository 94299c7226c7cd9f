"""What the docs show of the wide benchmark's results."""

import statistics

from benchmarks.formatting import Row

COPY = "copy"
"""The case that only copies as many bytes as a turn adds and returns."""
_NEAR_COPY = 2


def speed(row: Row) -> float:
    """Ours over the peer's, which is the second case."""
    return list(row["results"].values())[1]["ratio"]


def is_bound_by_copying(row: Row) -> bool:
    """Whether the peer is so near to a bare copy that nothing could be twice as fast."""
    return speed(row) < _NEAR_COPY * row["results"][COPY]["ratio"]


def median_and_worst(rows: list[Row]) -> tuple[float, Row]:
    return statistics.median(map(speed, rows)), min(rows, key=speed)


def by_feature(rows: list[Row]) -> tuple[list[str], list[list[str]]]:
    """The interfaces, and a line for each feature with its speed through each."""
    cells = {
        (x["task"], x["work"]): f"{speed(x):.2f}" + " †" * is_bound_by_copying(x) for x in rows
    }
    features, interfaces = (list(dict.fromkeys(names)) for names in zip(*cells, strict=True))
    lines = [[name, *(cells.get((name, x), "") for x in interfaces)] for name in features]
    medians = (median_and_worst([row for row in rows if row["work"] == x])[0] for x in interfaces)
    return interfaces, [*lines, ["**Median**", *(f"**{x:.2f}**" for x in medians)]]
