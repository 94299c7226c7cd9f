"""Tests and times jaxreplay on the accelerator that JAX finds, and writes a report about it.

python -m benchmarks.card [PART...] [--minutes M] [--jobs N] [--out DIR] [--small]

Parts that are named replace their own results in DIR, and leave the others'.
"""

import argparse
import concurrent.futures as futures
import contextlib
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import card_parts, report, speed

TIMED = [
    *("td3", "dqn", "fasttd3", "pixels", "round", "kernels", "prioritized", "host-buffer"),
    *("uniform", "torchrl", "bandwidth", "large", "collect", "growth"),
]
"""In order, so that a lack of time costs the least important."""
TESTS = {"tests": "not slow and not thorough", "slow-tests": "slow or thorough"}
COMPILED_BY, TIMED_BY = 0.25, 0.6
"""The shares of the time after which compiling stops, and timing if there are tests to run."""
OUT_OF_TIME, FAILED = "out of time", "FAILED"
_SECONDS_TO_STOP = 15


@contextlib.contextmanager
def workers(count: int) -> Iterator[futures.Executor]:
    """Only they use JAX, since a process keeps an accelerator's memory until it ends."""
    pool = futures.ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))
    try:
        yield pool
    finally:
        for process in multiprocessing.active_children():
            process.kill()
        pool.shutdown(cancel_futures=True)


def left(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0)


def compile_all(jobs: list[tuple[str, int]], small: bool, count: int, deadline: float) -> str:
    """What fails or is late here is compiled when it is timed."""
    with workers(count) as pool:
        started = [pool.submit(card_parts.warm_up, *job, small) for job in jobs]
        ended = futures.wait(started, left(deadline)).done
        return f"{sum(not x.exception() for x in ended)} of {len(jobs)} jobs"


def time_parts(
    parts: list[str], path: Path, small: bool, deadline: float
) -> Iterator[tuple[str, str]]:
    """One process times part after part, alone on the machine. After a failure, another goes on."""
    waiting = list(parts)
    while waiting and left(deadline):
        with workers(1) as pool:
            while waiting:
                part = waiting.pop(0)
                try:
                    pool.submit(card_parts.measure, part, path, small).result(left(deadline))
                except TimeoutError:
                    outcome = OUT_OF_TIME
                    break
                except Exception as error:
                    traceback.print_exception(error)
                    outcome = f"{FAILED}: {error!r:.200}"
                    break
                yield part, "done"
            else:
                return
        yield part, outcome
    yield from ((part, OUT_OF_TIME) for part in waiting)


def run_tests(arguments: list[str], environment: dict[str, str], log: Path, deadline: float) -> str:
    """Returns pytest's summary. Each test's result goes to the log as it comes."""
    if left(deadline) <= _SECONDS_TO_STOP:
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
        process.wait(left(deadline - _SECONDS_TO_STOP))
    except subprocess.TimeoutExpired:
        late = True
        os.killpg(process.pid, signal.SIGINT)  # pytest then reports on the tests so far.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(left(deadline))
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
    yield from time_parts(timed, path, args.small, deadline(TIMED_BY if tests else 1))
    for part in tests:
        parallel = ["-n", str(count), "--dist=worksteal"] if count > 1 else []
        # A rehearsal has one device too, so that it skips what a card would.
        environment = {"JAX_NUM_CPU_DEVICES": "1" if backend == "cpu" else "4"}
        arguments = [*parallel, "-m", TESTS[part], *args.test]
        yield part, run_tests(arguments, environment, args.out / f"{part}.log", deadline(1))


def write_report(run: dict[str, Any], path: Path) -> None:
    machine, reasons = run["machine"], run["not run"]
    parts = [
        [part, "; ".join([outcome, *(f"not run: {x}" for x in reasons.get(part, []))])]
        for part, outcome in run["parts"].items()
    ]
    sections = [
        f"# {machine['device']}, {report.name_of(run)}",
        *["**A rehearsal at small sizes. Its times mean nothing.**"] * machine["small"],
        f"Peers that are not installed: {', '.join(machine['skipped']) or 'none'}.",
        report.table(["Part", "Outcome"], parts),
        "## The buffer's share of an update",
        report.shares_table([run]),
        "## Speed",
        report.figures_table([run], report.accelerator_figures),
        "## Every race",
        report.times_table([run]),
    ]
    for name, kernels in run.get("kernels", {}).items():
        sections += [f"## Kernels: {name}", report.kernels_table(kernels)]
    path.write_text("\n\n".join(sections) + "\n", encoding="utf-8")


def parse_arguments() -> argparse.Namespace:
    options, known = argparse.ArgumentParser(description=__doc__), [*TIMED, *TESTS]
    options.add_argument("parts", nargs="*", help=f"any of {', '.join(known)}; by default, all")
    options.add_argument("--minutes", type=float, default=9.5, help="after which it stops")
    options.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 16))
    options.add_argument("--out", type=Path, default=Path("benchmarks/out"))
    options.add_argument("--small", action="store_true", help="a rehearsal, which a CPU can run")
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
        backend, machine, jobs = pool.submit(card_parts.survey, timed, args.small).result()
    if backend == "cpu" and not args.small:
        sys.exit(
            "JAX finds no accelerator. Install its plugin, as with `make card JAX=cuda13`, or "
            "pass --small to rehearse on the CPU."
        )
    print(machine, flush=True)
    name = re.sub("[^a-z0-9]+", "-", machine["device"].lower())
    path = args.out / f"card-{name}{'-small' * args.small}.json"

    def record(parts: dict[str, str], keep: bool = True) -> None:
        results = speed.Results(path, machine, keep)
        results.run.setdefault("parts", {}).update(parts)
        results.save()
        write_report(results.run, path.with_suffix(".md"))

    record(dict.fromkeys(args.parts, "not finished"), args.keep)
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
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", cache)
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        # The workers share the card, of which each would otherwise take three quarters at once.
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        # Otherwise profiling turns CUDA graphs off, and times another program than users run.
        flags = os.environ.get("XLA_FLAGS", "")
        os.environ["XLA_FLAGS"] = f"--xla_enable_command_buffers_during_profiling=true {flags}"
        sys.exit(not run(args))


if __name__ == "__main__":
    main()
