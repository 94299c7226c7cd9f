"""Tests and times jaxreplay on the accelerator that JAX finds, and writes a report about it.

python -m benchmarks.card [SUITE...] [--allow-cpu] [--out DIR]
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path

from benchmarks import report, speed

TESTS = {
    "The list model": ["tests/core/test_model.py", "tests/backend/test_platforms.py"],
    "The frequency tests": ["tests/samplers"],
}


def python(*arguments: str) -> subprocess.CompletedProcess[str]:
    """A process of its own, since one that has used a GPU or a TPU keeps it."""
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=report.ROOT, stdout=subprocess.PIPE, text=True, check=False)


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("suites", nargs="*", help="of the speed benchmark; by default, all")
    options.add_argument("--allow-cpu", action="store_true", help="go on with no accelerator")
    options.add_argument("--out", type=Path, default=Path("benchmarks/out"))
    args = options.parse_args()
    speed.check_suites(options, args.suites)
    backend = python("-c", "import jax; print(jax.default_backend())").stdout.strip()
    if backend in ("", "cpu") and not args.allow_cpu:
        sys.exit("JAX finds no accelerator. Install its plugin, as with: make card JAX=cuda13")

    verdicts, passed = [], True
    for name, paths in TESTS.items():
        print(f"{name}, on the {backend}", flush=True)
        done = python("-m", "pytest", "-q", *paths)
        print(done.stdout)
        verdicts.append([name, done.stdout.strip().rpartition("\n")[2]])
        passed &= done.returncode == 0

    run = speed.measure(args.suites, args.out)
    card = run["machine"]["device"]
    path = args.out / f"card-{re.sub('[^a-z0-9]+', '-', card.lower())}.md"
    parts = [
        f"# {card}, {report.name_of(run)}",
        report.table(["Tests", "Result"], verdicts),
        report.figures_table([run], report.accelerator_figures),
        report.times_table([run]),
    ]
    path.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    print(*parts[:3], f"The report is in {path}", sep="\n\n")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
