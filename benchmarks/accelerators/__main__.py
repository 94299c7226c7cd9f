"""Prints what each call compiles to, and fails on a copy of the storage, a loop or a missed target.

python -m benchmarks.accelerators CHIP... [--full] [--only REGEX] [--out DIR]
"""

import argparse
import dataclasses
import functools
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# Set before JAX is imported. Without them, libtpu may ask a cloud's metadata server where it is.
os.environ.update(
    JAX_PLATFORMS="cpu",
    TPU_SKIP_MDS_QUERY="1",
    TPU_ACCELERATOR_TYPE="v5litepod-4",
    TPU_WORKER_HOSTNAMES="localhost",
)
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import jax

import jaxreplay as rp
from benchmarks import runner
from benchmarks import workloads as w
from benchmarks.accelerators import cases
from benchmarks.accelerators.chips import CHIPS, devices_of
from benchmarks.accelerators.programs import Facts, compile_program, in_mode, mesh_for
from benchmarks.formatting import size
from benchmarks.peers.flashbax_calls import flashbax_calls
from benchmarks.speed import buffers
from jaxreplay.backend.memory import bytes_on

MOST_SCRATCH = 0.01
"""Of the state, beyond the call's own inputs and outputs."""
FIXED_SCRATCH = 2 * 10**6
"""What a TPU may take at any capacity, which is over 1% of the vector cycle's small state. A copy
of that state's tree would take twice as much."""
ATARI = dataclasses.replace(w.ATARI, capacity=1_000_000)
MOST_LAUNCHES = {
    (w.VECTOR, w.THREE_STEP, None): 11,
    (ATARI, w.THREE_STEP, None): 12,
    (ATARI, w.THREE_STEP, rp.ChangedTiles(8)): 19,
    (w.VECTOR, w.PRIORITIZED, None): 25,
}
"""For a cycle on the H100."""


def faults(facts: Facts) -> list[str]:
    found = [facts.copy] if facts.copy else []
    if facts.loops:
        found.append(f"{facts.loops} loops")
    if facts.scratch - facts.exchanged > max(MOST_SCRATCH * facts.state, FIXED_SCRATCH):
        found.append(f"scratch of {facts.scratch / facts.state:.1%} of the state")
    return found


def size_faults(state: Any, facts: Facts) -> list[str]:
    """`init` refuses a state by what it expects a TPU to take, which must be right."""
    expected = bytes_on("tpu", state, 1)
    return [] if 0.999 < facts.state / expected <= 1 else [f"init expects {expected:,} bytes"]


def show(name: str, facts: Facts, found: list[str]) -> None:
    sizes = f"{size(facts.state):>9} {size(facts.scratch):>10}"
    verdict = f"  FAILED: {'; '.join(found)}" if found else ""
    print(f"{name:70} {sizes} {facts.loops:6} {facts.launches:9}{verdict}", flush=True)


def cycles(chip: str) -> Iterator[dict[str, Any]]:
    """The benchmark's cycles, beside flashbax's."""
    mesh, platform = mesh_for(devices_of(chip), "alone"), "gpu" if chip == "h100" else "tpu"
    for (workload, task, compression), most in MOST_LAUNCHES.items():
        name = f"{workload.name}, {task.name}{', compressed' * bool(compression)}"
        make = functools.partial(buffers.ours, compression=compression)
        ours = compile_program(cases.cycle(make, workload, task, platform), mesh)
        found = faults(ours)
        if chip == "h100" and ours.launches > most:
            found.append(f"more than {most} launches")
        show(f"{name}: cycle", ours, found)
        # flashbax stores whole stacks, of which a million would fit no TPU.
        smaller = dataclasses.replace(workload, capacity=125_000) if workload.depth else workload
        peer = compile_program(cases.cycle(flashbax_calls, smaller, task, platform), mesh)
        show(f"    flashbax, with {smaller.capacity:,} steps", peer, [])
        yield {
            "cycle": name,
            "jaxreplay": ours._asdict(),
            "flashbax": peer._asdict(),
            "faults": found,
        }


def checks(chip: str, full: bool, only: str) -> Iterator[list[str]]:
    devices = devices_of(chip)
    for case in cases.checks(full, turn=CHIPS.index(chip)):
        if re.search(only, name := f"{case.name}, {case.mode}"):
            mesh = mesh_for(devices, case.mode)
            program = in_mode(case.make(mesh), case.mode)
            facts = compile_program(program, mesh)
            found = faults(facts)
            if case.copies:
                found = [] if facts.copy else ["assert_in_place missed the copy"]
            elif case.mode == "alone" and chip != "h100":
                found += size_faults(program.state, facts)
            most = MOST_LAUNCHES[w.VECTOR, w.THREE_STEP, None]
            if chip == "h100" and case.like_a_cycle and facts.launches > most:
                found.append(f"more than {most} launches")
            show(name, facts, found)
            yield found


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("chips", nargs="+", choices=CHIPS)
    options.add_argument("--full", action="store_true", help="every setting in every mode")
    options.add_argument("--only", default="", metavar="REGEX", help="the lines that match")
    options.add_argument("--out", type=Path, default=Path("benchmarks/out"))
    args = options.parse_args()
    failed = 0
    for chip in args.chips:
        title = f"Compiled for {chip} by jax {jax.__version__}, not run"
        print(f"{title:70}     state    scratch  loops  launches")
        compared = list(cycles(chip)) if re.search(args.only, "cycle") else []
        checked = list(checks(chip, args.full, args.only))
        wrong = sum(bool(x["faults"]) for x in compared) + sum(map(bool, checked))
        print(f"{chip}: {len(compared) + len(checked) - wrong} passed, {wrong} failed\n")
        failed += wrong
        if not args.only:
            args.out.mkdir(parents=True, exist_ok=True)
            run = {
                "chip": chip,
                "jax": jax.__version__,
                "commit": runner.commit(),
                "checked": len(checked),
                "cycles": compared,
            }
            (args.out / f"compiled-{chip}.json").write_text(json.dumps(run, indent=1) + "\n")
    sys.exit(bool(failed))


main()
