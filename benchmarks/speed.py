"""Runs the speed benchmark on whatever device JAX has, and writes JSON and plots.

python -m benchmarks.speed [SUITE...] [--out DIR] [--small]

Suites that are named replace their own results in DIR, and leave the others'.
"""

import argparse
import gc
import importlib.metadata
import json
import os
import platform
import re
import sys
from pathlib import Path
from typing import Any

import jax

from benchmarks import report
from benchmarks.suites import INSTALLED, MODULES, Job, speed_suites
from benchmarks.timing import NotRun, race

_SAME_MACHINE = ("device", "cpu", "cores", "jax", "small")


def machine(small: bool) -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return {
        "device": jax.devices()[0].device_kind,
        "cpu": model[1] if model else platform.processor(),
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "jax": jax.__version__,
        "peers": {name: importlib.metadata.version(MODULES[name]) for name in sorted(INSTALLED)},
        "skipped": sorted(set(MODULES) - INSTALLED),
        "small": small,
    }


class Results:
    """A JSON file of one machine's races, which is written after each."""

    def __init__(self, path: Path, machine: dict[str, Any], keep: bool) -> None:
        self.path, self.run = path, {"suites": {}, "not run": {}, "machine": machine}
        if keep and path.exists():
            self.run |= json.loads(path.read_text())
            saved = self.run["machine"]
            for fact in _SAME_MACHINE:
                if saved[fact] != machine[fact]:
                    sys.exit(
                        f"{path} has results with {fact}={saved[fact]}, and here it is "
                        f"{machine[fact]}. Pass another --out, or name no suite to replace all."
                    )
            peers = saved["peers"] | machine["peers"]
            skipped = sorted(set(MODULES) - set(peers))
            self.run["machine"] = machine | {"peers": peers, "skipped": skipped}

    def measure(self, suite: str, jobs: list[Job]) -> None:
        """A suite of which nothing can run keeps the results that it has."""
        rows, reasons = [], set()
        for job in jobs:
            try:
                for workload, task, work, contenders, rounds in job():
                    results = race(contenders, 1 if self.run["machine"]["small"] else rounds)
                    rows.append(
                        {"workload": workload, "task": task, "work": work, "results": results}
                    )
                    print(report.line(rows[-1]), flush=True)
                    self.run["suites"][suite] = rows
                    self.save()
                    del contenders
            except NotRun as reason:
                reasons.add(str(reason))
            gc.collect()
        self.run["not run"][suite] = sorted(reasons)
        for reason in sorted(reasons):
            print(f"{suite}, not run: {reason}", flush=True)
        self.save()

    def save(self) -> None:
        text = json.dumps(self.run, separators=(",", ":")).replace('{"workload', '\n{"workload')
        self.path.parent.mkdir(parents=True, exist_ok=True)
        (draft := self.path.with_suffix(".draft")).write_text(text + "\n")
        draft.replace(self.path)


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    known = ", ".join(speed_suites())
    options.add_argument("suites", nargs="*", help=f"any of {known}; by default, all")
    options.add_argument("--out", type=Path, default=Path("benchmarks/out"))
    options.add_argument("--small", action="store_true", help="only see that the races run")
    args = options.parse_args()
    suites = speed_suites(args.small)
    if unknown := set(args.suites) - set(suites):
        options.error(f"no suite is called {min(unknown)}. There are {known}")
    if "compile" in (args.suites or suites):
        jax.config.update("jax_enable_compilation_cache", False)

    version = jax.__version__.rpartition(".")[0]
    name = f"{'small' if args.small else 'speed'}-{jax.default_backend()}-jax{version}.json"
    results = Results(args.out / name, machine(args.small), keep=bool(args.suites))
    print(machine(args.small))
    for suite in args.suites or suites:
        results.measure(suite, suites[suite])
    report.plot([results.run], results.path.with_suffix(".png"))
    print(report.figures_table([results.run]), report.shares_table([results.run]), sep="\n\n")


if __name__ == "__main__":
    main()
