"""What a suite yields, and how its time and memory are measured."""

import contextlib
import multiprocessing
import re
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Case = Callable[[], int | dict[str, float]]
"""Does a chunk of work, waits for it, and returns how many units of work that was.

A case that times itself returns its figures instead, with its microseconds under "us".
"""


class NotRun(Exception):
    """Says why a benchmark cannot run on this machine."""


class Benchmark(NamedTuple):
    """Cases that are timed in turns. Each is compared with the first."""

    workload: str
    task: str
    work: str
    cases: dict[str, Case]
    rounds: tuple[int, int] = (5, 21)
    """The fewest and the most. The time budget decides between them."""
    warm_up: bool = True


class Figures(NamedTuple):
    """Results that need no turns, such as sizes."""

    workload: str
    task: str
    work: str
    results: dict[str, dict[str, Any]]


Job = Callable[[], Iterator[Benchmark | Figures]]
"""Yields benchmarks that share their buffers."""


def time_case(case: Case) -> dict[str, float]:
    start = time.perf_counter()
    done = case()
    return done if isinstance(done, dict) else {"us": (time.perf_counter() - start) / done * 1e6}


def repeated(work: Callable[[], object], times: int) -> Case:
    """A case that waits for the arrays that `work` returns."""
    import jax  # Only a worker may.

    def case() -> int:
        for _ in range(times):
            jax.block_until_ready(work())
        return times

    return case


def interleave(benchmark: Benchmark, seconds: float) -> dict[str, dict[str, float]]:
    """Returns each case's microseconds per unit, and its time over the first case's.

    The cases take turns, so that a noisy machine treats them alike. Each figure is a median over
    the rounds, and a ratio compares times of the same round.
    """
    cases, (fewest, most) = benchmark.cases, benchmark.rounds
    for case in cases.values() if benchmark.warm_up else ():
        case()
    names, deadline = list(cases), time.perf_counter() + seconds
    found: dict[str, list[dict[str, float]]] = {name: [] for name in names}
    for turn in range(most):
        if turn >= fewest and time.perf_counter() > deadline:
            break
        shift = turn % len(names)
        for name in names[shift:] + names[:shift]:
            found[name].append(time_case(cases[name]))
    times = {name: np.array([x["us"] for x in found[name]]) for name in names}
    return {
        name: {key: statistics.median(x[key] for x in rounds) for key in rounds[0]}
        | _quartiles("us", times[name])
        | _quartiles("ratio", times[name] / times[names[0]])
        | {"rounds": len(rounds)}
        for name, rounds in found.items()
    }


def _quartiles(name: str, values: np.ndarray) -> dict[str, float]:
    low, median, high = (float(f"{x:.4g}") for x in np.percentile(values, [25, 50, 75]))
    return {name: median, f"{name}_q1": low, f"{name}_q3": high}


def memory(field: str) -> int:
    """Returns this process's resident bytes: "VmRSS" now, or "VmHWM" at their peak."""
    status = Path("/proc/self/status")
    if not status.exists():
        raise NotRun("measuring memory needs Linux")
    (size,) = re.findall(rf"{field}:\s+(\d+) kB", status.read_text())
    return 1024 * int(size)


def time_and_memory(work: Callable[[], object]) -> dict[str, float]:
    """Runs `work` once. "peak" is the most resident memory above what there was before it."""
    before = memory("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # Resets this process's peak.
    start, cpu = time.perf_counter(), time.process_time()
    work()
    return {
        "us": (time.perf_counter() - start) * 1e6,
        "cpu_us": (time.process_time() - cpu) * 1e6,
        "peak": memory("VmHWM") - before,
    }


@contextlib.contextmanager
def workers(count: int) -> Iterator[futures.Executor]:
    """Starts fresh processes, and kills any that are still at work when the block ends."""
    pool = futures.ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))
    others = set(multiprocessing.active_children())
    try:
        yield pool
    finally:
        for process in set(multiprocessing.active_children()) - others:
            process.kill()
        pool.shutdown(cancel_futures=True)


def in_fresh_process(function: Callable[..., Any], *args: Any) -> Any:
    with workers(1) as pool:
        return pool.submit(function, *args).result()
