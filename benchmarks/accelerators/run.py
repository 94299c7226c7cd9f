"""Tests and times jaxreplay on the accelerator that JAX finds, and writes a report about it.

python -m benchmarks.accelerators.run [PART...] [--minutes M] [--jobs N] [--out DIR] [--small]

Parts that are named replace their own results in DIR, and leave the others'.
"""

import argparse
import concurrent.futures as futures
import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import report, runner
from benchmarks.measuring import workers
from benchmarks.runner import FAILED, OUT_OF_TIME, seconds_until

TIMED = [
    *("td3", "dqn", "fasttd3", "pixels", "round", "kernels", "prioritized", "host-buffer"),
    *("uniform", "torchrl", "bandwidth", "large", "collect", "growth", "calls", "published"),
]
"""In order, so that a lack of time costs the least important."""
TESTS = {"tests": "not slow and not thorough", "slow-tests": "slow or thorough"}
COMPILED_BY, TIMED_BY = 0.25, 0.6
"""The shares of the time after which compiling stops, and timing if there are tests to run."""
_SECONDS_TO_STOP = 15


def compile_all(jobs: list[tuple[str, int]], small: bool, count: int, deadline: float) -> str:
    """What fails or is late here is compiled when it is timed."""
    with workers(count) as pool:
        started = [pool.submit(runner.compile_job, *job, small) for job in jobs]
        ended = futures.wait(started, seconds_until(deadline)).done
        return f"{sum(not x.exception() for x in ended)} of {len(jobs)} jobs"


def run_tests(arguments: list[str], environment: dict[str, str], log: Path, deadline: float) -> str:
    """Returns pytest's summary. Each test's result goes to the log as it comes."""
    if seconds_until(deadline) <= _SECONDS_TO_STOP:
        return OUT_OF_TIME
    command = [
        sys.executable,
        "-u",
        "-m",
        "pytest",
        "-v",
        "-rfEs",
        "--tb=short",
        "-p",
        "tests.one_device",
    ]
    with log.open("w") as output:
        process = subprocess.Popen(
            [*command, "--continue-on-collection-errors", "--color=no", *arguments],
            cwd=report.ROOT,
            env=os.environ | environment,
            stdout=output,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
    late = False
    try:
        process.wait(seconds_until(deadline - _SECONDS_TO_STOP))
    except subprocess.TimeoutExpired:
        late = True
        os.killpg(process.pid, signal.SIGINT)  # pytest then reports on the tests so far.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(seconds_until(deadline))
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    text = log.read_text(errors="replace")
    summaries = re.findall(r"^=+ (.* in [\d.]+s.*?) =+$", text, re.MULTILINE)
    failed = re.search(r"\b(FAILED|ERROR) ", text) if late else process.returncode not in (0, 5)
    missing = sorted(set(re.findall(r"(?:No module named|could not import) '(\w+)", text)))
    notes = [FAILED] * bool(failed) + [OUT_OF_TIME] * late + summaries[-1:]
    notes += [f"not installed: {', '.join(missing)}"] * bool(missing)
    return "; ".join([*notes, f"see {log.name}"])


def outcomes(
    args: argparse.Namespace, backend: str, jobs: list[tuple[str, int]], path: Path, start: float
) -> Iterator[tuple[str, str]]:
    """Runs the parts, and yields how each went."""

    def deadline(share: float) -> float:
        return start + 60 * args.minutes * share

    count = 1 if backend == "tpu" else args.jobs  # A TPU serves one process at a time.
    tests = [part for part in TESTS if part in args.parts]
    if jobs and count > 1:
        yield "compiling", compile_all(jobs, args.small, count, deadline(COMPILED_BY))
    timed = [part for part in TIMED if part in args.parts]
    yield from runner.run_suites(
        timed, path, args.small, deadline=deadline(TIMED_BY if tests else 1)
    )
    for part in tests:
        parallel = ["-n", str(count), "--dist=worksteal"] if count > 1 else []
        # A trial on a CPU has one device too, so that it skips what an accelerator would.
        environment = {"JAX_NUM_CPU_DEVICES": "1" if backend == "cpu" else "4"}
        arguments = [*parallel, "-m", TESTS[part], *args.test]
        yield part, run_tests(arguments, environment, args.out / f"{part}.log", deadline(1))


def parse_arguments() -> argparse.Namespace:
    options, known = argparse.ArgumentParser(description=__doc__), [*TIMED, *TESTS]
    options.add_argument("parts", nargs="*", help=f"any of {', '.join(known)}; by default, all")
    options.add_argument("--minutes", type=float, default=9.5, help="after which it stops")
    options.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 16))
    options.add_argument("--out", type=Path, default=Path("benchmarks/out"))
    options.add_argument("--small", action="store_true", help="tiny sizes, which a CPU can run")
    options.add_argument(
        "--test", action="append", default=[], metavar="PATH", help="run only these tests"
    )
    args = options.parse_args()
    if unknown := set(args.parts) - set(known):
        options.error(f"no part is called {min(unknown)}. There are {', '.join(known)}")
    if args.jobs < 1 or not args.minutes > 0:
        options.error("--jobs and --minutes must be positive")
    args.keep, args.parts = bool(args.parts), args.parts or known
    return args


def run(args: argparse.Namespace) -> bool:
    """Returns whether every part ran to its end and passed."""
    start, timed = time.monotonic(), [part for part in TIMED if part in args.parts]
    with workers(1) as pool:
        machine = pool.submit(runner.machine).result()
        jobs = pool.submit(runner.list_jobs, timed, args.small).result()
    backend = machine["backend"]
    if backend == "cpu" and not args.small:
        sys.exit(
            "JAX finds no accelerator. Install its plugin, as with `make card JAX=cuda13`, or "
            "pass --small to try it on the CPU."
        )
    print(machine, flush=True)
    name = re.sub("[^a-z0-9]+", "-", machine["device"].lower())
    path = args.out / f"accelerator-{name}{'-small' * args.small}.json"

    def record(parts: dict[str, str]) -> None:
        with runner.editing(path) as results:
            results.setdefault("parts", {}).update(parts)
        report.write_summary(results, path)

    if not args.keep:
        path.unlink(missing_ok=True)
    record(dict.fromkeys(args.parts, "not finished"))
    passed = True
    for part, outcome in outcomes(args, backend, jobs, path, start):
        print(f"After {time.monotonic() - start:.0f} s, {part}: {outcome}", flush=True)
        record({part: outcome})
        passed &= not outcome.startswith((FAILED, OUT_OF_TIME))
    print(f"The report is in {path.with_suffix('.md')}")
    return passed


def main() -> None:
    args = parse_arguments()
    with tempfile.TemporaryDirectory() as cache:
        runner.configure_workers(cache)
        # Otherwise profiling turns CUDA graphs off, and times another program than users run.
        flags = os.environ.get("XLA_FLAGS", "")
        os.environ["XLA_FLAGS"] = f"--xla_enable_command_buffers_during_profiling=true {flags}"
        sys.exit(not run(args))


if __name__ == "__main__":
    main()
