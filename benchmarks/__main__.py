"""Runs benchmark suites on the device that JAX finds, and writes their results as JSON.

Each suite replaces its own results in the output folder, and leaves the others'.
"""

import argparse
import sys
import time
from pathlib import Path

from benchmarks import baseline, report, runner
from benchmarks.measuring import in_fresh_process, workers
from benchmarks.suites import GROUPS, SUITES, expand


def parse_arguments() -> argparse.Namespace:
    groups = "; ".join(f"{name} ({meaning})" for name, meaning in GROUPS.items())
    known = f"The groups are {groups}. The suites are {', '.join(SUITES)}."
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__, epilog=known)
    add = parser.add_argument
    add("suites", nargs="*", help="suites or groups; by default, timed")
    add("--out", type=Path, default=report.ROOT / "benchmarks/out", help="the output folder")
    add("--seconds", type=float, default=runner.SECONDS, help="each benchmark's time budget")
    add("--small", action="store_true", help="use tiny sizes, only to see that the suites run")
    add("--compile-only", action="store_true", help="fill the compilation cache for a later run")
    add("--baseline", type=Path, metavar="CHECKOUT", help="compare with that checkout's package")
    args = parser.parse_args()
    if args.baseline:
        if not (args.baseline / "jaxreplay/__init__.py").exists():
            parser.error(f"--baseline needs a checkout, but {args.baseline} has no jaxreplay/")
        if args.compile_only:
            parser.error("--compile-only does not work with --baseline")
        if unknown := set(args.suites) - set(baseline.TOPICS):
            parser.error(f"--baseline compares {', '.join(baseline.TOPICS)}, not {min(unknown)}")
    elif unknown := set(args.suites) - {*SUITES, *GROUPS}:
        parser.error(f"no suite is called {min(unknown)}. {known}")
    return args


def main() -> int:
    args = parse_arguments()
    runner.configure_workers(report.ROOT / "benchmarks/out/cache")
    if args.baseline:
        baseline.compare(args.baseline, args.suites, args.small, args.seconds)
        return 0
    names = expand(args.suites or ["timed"])
    if args.compile_only:
        with workers(1) as pool:
            for name, number in pool.submit(runner.list_jobs, names, args.small).result():
                print(f"Compiling {name}, job {number + 1}", flush=True)
                pool.submit(runner.compile_job, name, number, args.small).result()
        return 0

    machine = in_fresh_process(runner.machine)
    print(machine, flush=True)
    kind, version = "small" if args.small else "speed", ".".join(machine["jax"].split(".")[:2])
    path = args.out / f"{kind}-{machine['backend']}-jax{version}.json"
    start, failed = time.monotonic(), []
    for name, outcome in runner.run_suites(names, path, args.small, args.seconds):
        print(f"After {time.monotonic() - start:.0f} s, {name}: {outcome}", flush=True)
        failed += [name] * (outcome != runner.DONE)
    print(f"The results are in {path}.")
    if args.out.resolve() == report.RESULTS:
        print("Run `python -m benchmarks.report` to write them into the docs.")
    else:
        with runner.editing(path) as run:
            print(f"Their tables are in {report.write_summary(run, path)}.")
    if failed:
        print(f"These suites failed: {', '.join(failed)}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
