"""Runs the examples in full, checks that they learn, and draws their curves.

Usage: python -m benchmarks.learn [name ...]
"""

import argparse
import importlib
import json
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from benchmarks import report, runner
from benchmarks.learning.curves import draw
from benchmarks.learning.goals import ADAPTER_GOALS, GOALS, OWN_GOALS

RESULTS = report.RESULTS / "learning.json"


def run_once(command: str, seed: int) -> dict[str, Any]:
    """Runs in a process of its own, so that the time includes imports and compilation."""
    start = time.perf_counter()
    import jax

    name, *argv = command.split()
    example = importlib.import_module(f"jaxreplay.examples.{name}")
    if name == "anakin":
        jax.config.update("jax_num_cpu_devices", example.CPU_DEVICES)
    if "--host-buffer" in argv:  # The storage on one, and the learner on the other.
        jax.config.update("jax_num_cpu_devices", 2)
    result = example.main([*argv, "--seed", str(seed)])
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    return {
        "seed": seed,
        "score": round(result.score, 4),
        "baseline": None if result.baseline is None else round(result.baseline, 4),
        "seconds": round(time.perf_counter() - start, 1),
        "cpu_seconds": round(time.process_time(), 1),
        "machine": runner.machine() | {"cores": cores},
        "curve": [[steps, round(score, 4)] for steps, score in result.curve],
    }


def stored() -> dict[str, Any]:
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else {}


def store(name: str, runs: list[dict[str, Any]]) -> None:
    """Replaces one example's runs and keeps the others', one run to a line."""
    results = stored() | {name: runs}
    blocks = [
        f'"{key}": [\n  ' + ",\n  ".join(map(json.dumps, results[key])) + "\n]"
        for key in GOALS
        if key in results
    ]
    RESULTS.parent.mkdir(parents=True, exist_ok=True)
    RESULTS.write_text("{\n" + ",\n".join(blocks) + "\n}\n")


def main(argv: list[str] | None = None) -> int:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("names", nargs="*", help=f"default: all of {', '.join(OWN_GOALS)}")
    options.add_argument("--adapters", action="store_true", help=f"run {', '.join(ADAPTER_GOALS)}")
    options.add_argument("--stored", action="store_true", help="check and draw; run nothing")
    args = options.parse_args(argv)
    if unknown := set(args.names) - set(GOALS):
        options.error(f"no example is called {min(unknown)}; choose from {', '.join(GOALS)}")
    importlib.import_module("matplotlib")  # Better to miss it now than after the runs.

    lines, missed = [], False
    for name in args.names or (ADAPTER_GOALS if args.adapters else OWN_GOALS):
        goal = GOALS[name]
        if not args.stored:
            spawn = multiprocessing.get_context("spawn")
            with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
                jobs = (pool.submit(run_once, goal.command, seed) for seed in range(goal.seeds))
                store(name, [job.result() for job in jobs])
        runs = stored().get(name, [])
        reached = goal.reached(runs)
        missed |= reached < goal.needed
        scores = ", ".join(f"{r['score']:.4g} ({r['seconds']:.0f} s)" for r in runs)
        verdict = "ok  " if reached >= goal.needed else "MISS"
        lines.append(f"{verdict} {name}: {reached} of {goal.seeds} on target: {scores}")
    draw(stored())
    if not args.stored:
        report.write_pages()
    print("\n".join(lines))
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
