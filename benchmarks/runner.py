"""Runs suites in worker processes, and keeps their results in a JSON file.

Only the workers use JAX, since a process keeps an accelerator's memory until it ends.
"""

import contextlib
import functools
import gc
import importlib.metadata
import json
import math
import os
import platform
import re
import subprocess
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks import report
from benchmarks.formatting import line
from benchmarks.measuring import Benchmark, Job, NotRun, interleave, workers
from benchmarks.suites import SUITES

SECONDS = 2.0
"""The default time budget of a benchmark."""
DONE, OUT_OF_TIME, FAILED = "done", "out of time", "FAILED"
_PEERS = {
    "flashbax": "flashbax",
    "Orbax": "orbax-checkpoint",
    "cpprb": "cpprb",
    "Stable-Baselines3": "stable_baselines3",
    "TorchRL": "torchrl",
}


def commit() -> str | None:
    """Returns this checkout's commit, with "+changes" if its Python files differ from that."""

    def git(*args: str) -> str:
        options = {"cwd": report.ROOT, "text": True, "stderr": subprocess.DEVNULL}
        return subprocess.check_output(["git", *args], **options).strip()

    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        changed = git("status", "--porcelain", "--", "jaxreplay", "benchmarks/*.py")
        return git("rev-parse", "--short", "HEAD") + "+changes" * bool(changed)
    return None


@functools.cache
def machine() -> dict[str, Any]:
    """Returns the hardware, the versions and the commit."""
    import jax

    info, peers = Path("/proc/cpuinfo"), {}
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    for name, package in _PEERS.items():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            peers[name] = importlib.metadata.version(package)
    return {
        "backend": jax.default_backend(),
        "device": jax.devices()[0].device_kind,
        "cpu": model[1] if model else platform.processor(),
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "jax": jax.__version__,
        "peers": peers,
        "commit": commit(),
    }


@contextlib.contextmanager
def editing(path: Path) -> Iterator[report.Run]:
    """Reads a file of results, and replaces it in one step when the block ends."""
    run = json.loads(path.read_text()) if path.exists() else {"suites": {}}
    yield run
    text = json.dumps(run, separators=(",", ":")).replace('{"workload', '\n{"workload')
    path.parent.mkdir(parents=True, exist_ok=True)
    (draft := path.with_suffix(".draft")).write_text(text + "\n")
    draft.replace(path)


@contextlib.contextmanager
def _noting_why_not_run(reasons: set[str]) -> Iterator[None]:
    try:
        yield
    except NotRun as reason:
        reasons.add(str(reason))
    except ModuleNotFoundError as error:
        if not error.name or error.name.startswith(("jaxreplay", "benchmarks")):
            raise
        reasons.add(f"{error.name.partition('.')[0]} is not installed")


def measure(
    name: str, jobs: Callable[[], list[Job]], path: Path, small: bool, seconds: float
) -> None:
    """Replaces one suite's results, saving each as it comes. If none can run, the old ones stay."""
    rows, reasons = [], set()

    def run_job(job: Job) -> None:
        for found in job():
            row = dict(zip(("workload", "task", "work"), found[:3], strict=True))
            if not isinstance(found, Benchmark):
                row["results"] = found.results
            else:
                once = found._replace(rounds=(1, 1), warm_up=False)
                row["results"] = interleave(once if small else found, seconds)
            rows.append(row)
            print(line(row), flush=True)
            with editing(path) as run:
                run["suites"][name] = {"machine": machine(), "rows": rows}

    with _noting_why_not_run(reasons):
        for job in jobs():
            with _noting_why_not_run(reasons):
                run_job(job)
            gc.collect()
    for reason in sorted(reasons):
        print(f"{name}, not run: {reason}", flush=True)
    with editing(path) as run:
        suite = run["suites"].setdefault(name, {"machine": machine(), "rows": []})
        if rows or not suite["rows"]:
            suite["not run"] = sorted(reasons)


def _run_suite(name: str, path: Path, small: bool, seconds: float) -> None:
    if SUITES[name].cold and not small:
        # JAX reads this on import, both here and in the processes that the suite starts.
        os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    measure(name, functools.partial(SUITES[name].jobs, small), path, small, seconds)


def seconds_until(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0)


def run_suites(
    names: list[str], path: Path, small: bool, seconds: float = SECONDS, deadline: float = math.inf
) -> Iterator[tuple[str, str]]:
    """Runs one suite at a time, and yields how each went. After a failure, a new worker goes on."""
    waiting = list(names)
    while waiting and seconds_until(deadline):
        with workers(1) as pool:
            while waiting:
                name, outcome = waiting.pop(0), DONE
                timeout = None if deadline == math.inf else seconds_until(deadline)
                try:
                    pool.submit(_run_suite, name, path, small, seconds).result(timeout)
                except TimeoutError:
                    outcome = OUT_OF_TIME
                except Exception as error:
                    traceback.print_exception(error)
                    outcome = f"{FAILED}: {error!r:.200}"
                yield name, outcome
                if outcome != DONE or any(SUITES[x].cold for x in (name, *waiting[:1])):
                    break
    yield from ((name, OUT_OF_TIME) for name in waiting)


def list_jobs(names: list[str], small: bool) -> list[tuple[str, int]]:
    """Returns the suite and number of each job whose programs can be compiled ahead."""
    jobs = []
    for name in names:
        if not SUITES[name].cold and "untimed" not in SUITES[name].groups:
            with _noting_why_not_run(set()):
                jobs += [(name, number) for number in range(len(SUITES[name].jobs(small)))]
    return jobs


def compile_job(name: str, number: int, small: bool) -> None:
    """Runs one job's cases once, which leaves their programs in the compilation cache."""
    with _noting_why_not_run(set()):
        for found in SUITES[name].jobs(small)[number]():
            for case in found.cases.values() if isinstance(found, Benchmark) else ():
                case()
    gc.collect()


def configure_workers(cache: Path | str) -> None:
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache))
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    # Workers share a GPU, and each would otherwise take three quarters of its memory at once.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
