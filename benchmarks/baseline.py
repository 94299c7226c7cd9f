"""Times the main paths with this checkout's package and with another's, in turns.

Each side has a worker process. Both run this checkout's benchmarks, so only the package differs.
Nothing here imports jaxreplay before a worker has chosen where to find it.
"""

import functools
import importlib
import os
import sys
from collections.abc import Iterator
from concurrent.futures import Executor
from pathlib import Path

from benchmarks import report
from benchmarks.formatting import duration, spread, table
from benchmarks.measuring import Benchmark, Case, interleave, time_case, workers

TOPICS = ("cycles", "replay", "collecting", "rollout", "archive", "folder", "saving", "datasets")
"""The modules in `speed/` that have a function `main_paths`, which yields labels and cases."""

_paths: Iterator[tuple[str, Case]]
_case: Case


def _start(side: str, checkout: Path, topics: list[str], small: bool) -> None:
    global _paths
    # The sides compile equal programs at once, and JAX does not write its cache atomically.
    os.environ["JAX_COMPILATION_CACHE_DIR"] += f"/{side}"
    sys.path.insert(0, str(checkout))
    import jaxreplay

    if Path(jaxreplay.__file__).parents[1] != checkout:
        raise RuntimeError(f"Expected jaxreplay from {checkout}, but got {jaxreplay.__file__}.")
    modules = (importlib.import_module(f"benchmarks.speed.{x}") for x in topics)
    _paths = (path for module in modules for path in module.main_paths(small))


def _prepare_next() -> str | None:
    """Builds and warms up the next case. Returns its label, or None after the last."""
    global _case
    for label, _case in _paths:
        _case()
        return label
    return None


def _time_here() -> dict[str, float]:
    return time_case(_case)


def _time_in(worker: Executor) -> dict[str, float]:
    return worker.submit(_time_here).result()


def compare(checkout: Path, topics: list[str], small: bool, seconds: float) -> None:
    """Prints a table of this checkout's time over the baseline's. Above 1, this one is slower."""
    with workers(1) as theirs, workers(1) as ours:
        sides = {"baseline": (theirs, checkout.resolve()), "here": (ours, report.ROOT)}
        for side, (worker, root) in sides.items():
            worker.submit(_start, side, root, topics or list(TOPICS), small).result()
        cases = {name: functools.partial(_time_in, worker) for name, (worker, _) in sides.items()}
        print(table(["Path", "Baseline", "Here", "Time over the baseline's", "Rounds"], []))
        while True:
            # The two sides compile at the same time, but only one is ever timed.
            preparing = [worker.submit(_prepare_next) for worker in (theirs, ours)]
            (label,) = {x.result() for x in preparing}
            if label is None:
                return
            benchmark = Benchmark(label, "", "", cases, (1, 1) if small else (5, 101), False)
            before, now = interleave(benchmark, 2 * seconds).values()
            times = f"{duration(before['us'])} | {duration(now['us'])}"
            print(f"| {label} | {times} | {spread(now)} | {now['rounds']} |", flush=True)
