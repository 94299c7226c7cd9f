"""Runs the speed benchmark on whatever device JAX has, and writes JSON and plots.

python -m benchmarks.speed [SUITE...] [--out DIR]
"""

import argparse
import dataclasses
import gc
import importlib.metadata
import importlib.util
import itertools
import json
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from benchmarks import collect, compiled, device, host_peers, report
from benchmarks import workloads as w
from benchmarks.loops import Loops
from benchmarks.timing import Contender, race

Row = dict[str, Any]
MODULES = {
    "flashbax": "flashbax",
    "cpprb": "cpprb",
    "Stable-Baselines3": "stable_baselines3",
    "TorchRL": "torchrl",
}
INSTALLED = {name for name, module in MODULES.items() if importlib.util.find_spec(module)}
MAKERS = {"jaxreplay": device.ours} | (
    {"flashbax": device.flashbax} if "flashbax" in INSTALLED else {}
)
PARTS = {
    w.ONE_STEP: ["add", "extend", "sample"],
    w.THREE_STEP: ["sample"],
    w.PRIORITIZED: ["add", "sample", "update"],
}


def row(workload: str, task: str, work: str, contenders: dict[str, Contender], **more: Any) -> Row:
    return {"workload": workload, "task": task, "work": work, "results": race(contenders, **more)}


def on_device(workload: w.Workload, task: w.Task, works: list[str]) -> Iterator[Row]:
    loops = {name: Loops(make(workload, task), workload) for name, make in MAKERS.items()}
    for work in works:
        if work == "host":
            for name in sorted(INSTALLED & set(host_peers.PEERS)):
                if peers := host_peers.contenders(name, workload, task):
                    ours = {"jaxreplay": loops["jaxreplay"].scanned("cycle")}
                    yield row(workload.name, task.name, f"cycle beside {name}", ours | peers)
                del peers
                gc.collect()
            continue
        field = {k: x.eager() if work == "eager" else x.scanned(work) for k, x in loops.items()}
        if work == "sample" and task == w.ONE_STEP:
            field["bare gather"] = device.bare_gather(workload)
        yield row(workload.name, task.name, work, field)


def cycles(*tasks: w.Task) -> Iterator[Row]:
    for workload in (w.VECTOR, w.ATARI):
        for task in tasks:
            more = [*PARTS[task], "eager", "host"] if task in PARTS else []
            yield from on_device(workload, task, ["cycle", *more])


def large() -> Iterator[Row]:
    for task in (w.ONE_STEP, w.THREE_STEP):
        yield from on_device(w.WIDE, task, ["cycle"])
    for workload in (w.PUBLISHED, w.PUBLISHED_WIDE):
        yield from on_device(workload, w.ONE_STEP, ["cycle", "add", "sample"])


def collecting() -> Iterator[Row]:
    for steps in (128, 1):
        yield row("16 CartPole envs", f"{steps} a call", "collect", collect.contenders(steps))


def growth() -> Iterator[Row]:
    """Every size of one sweep takes turns in the same race, so that they can be compared."""
    sweeps = {"capacity": [10**k for k in range(4, 8)], "envs": [1, 16, 256, 4096]}
    for setting, sizes in sweeps.items():
        field = {}
        for size in sizes:
            workload = dataclasses.replace(w.VECTOR, period=100, **{setting: size})
            loops = Loops(device.ours(workload, w.ONE_STEP), workload)
            field |= {f"{work} {size}": loops.scanned(work) for work in ("add", "sample")}
            if setting == "capacity":
                field[f"bare gather {size}"] = device.bare_gather(workload)
        yield row(w.VECTOR.name, setting, "growth", field)


def many_envs() -> Iterator[Row]:
    """A prioritized sample and update, with the same steps spread over more envs."""
    field = {}
    for envs in (1024, 65_536):
        workload = dataclasses.replace(w.VECTOR, envs=envs, period=20)
        field[str(envs)] = Loops(device.ours(workload, w.PRIORITIZED), workload).scanned("learn")
    yield row(w.VECTOR.name, w.PRIORITIZED.name, "sample and update, by envs", field)


def bandwidth() -> Iterator[Row]:
    """A large batch of pixels, beside a plain copy of as many bytes."""
    workload = dataclasses.replace(w.ATARI, batch=1024, period=20)
    ours = Loops(device.ours(workload, w.THREE_STEP), workload).scanned("sample")
    field = {"jaxreplay": ours, "bare copy": device.bare_copy(workload)}
    yield row("Atari, batch of 1,024", w.THREE_STEP.name, "sample", field)


def compiling() -> Iterator[Row]:
    for workload in (w.VECTOR, w.ATARI):
        field = {k: compiled.compiling(make(workload, w.PRIORITIZED)) for k, make in MAKERS.items()}
        yield row(workload.name, w.PRIORITIZED.name, "compile", field, rounds=3)
    tasks = [w.Task(f"NStep({n})", n) for n in (3, 120, 1000)]
    field = {task.name: compiled.compiling(device.ours(w.VECTOR, task)) for task in tasks}
    yield row(w.VECTOR.name, "n-step", "compile, by n", field, rounds=3)


SUITES = {
    "uniform": lambda: cycles(w.ONE_STEP, w.THREE_STEP, w.SEQUENCES, w.PLAIN),
    "prioritized": lambda: cycles(w.PRIORITIZED),
    "large": large,
    "collect": collecting,
    "growth": lambda: itertools.chain(growth(), many_envs()),
    "bandwidth": bandwidth,
    "compile": compiling,
}


def machine() -> dict[str, Any]:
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
    }


def measure(suites: list[str], folder: Path) -> report.Run:
    """Runs the suites, or all of them, into the folder's JSON file for this backend and jax."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"speed-{jax.default_backend()}-jax{jax.__version__.rpartition('.')[0]}.json"
    run = json.loads(path.read_text()) if suites and path.exists() else {"suites": {}}
    run["machine"] = machine()
    print(run["machine"])
    for name in suites or SUITES:
        run["suites"][name] = []
        for result in SUITES[name]():
            print(report.line(result), flush=True)
            gc.collect()
            run["suites"][name].append(result)
        path.write_text(
            json.dumps(run, separators=(",", ":")).replace('{"workload', '\n{"workload') + "\n"
        )
    report.plot([run], path.with_suffix(".png"))
    return run


def check_suites(options: argparse.ArgumentParser, suites: list[str]) -> None:
    if unknown := set(suites) - set(SUITES):
        options.error(f"no suite is called {min(unknown)}")


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; by default, all")
    options.add_argument("--out", type=Path, default=Path("benchmarks/out"))
    args = options.parse_args()
    check_suites(options, args.suites)
    print(report.figures_table([measure(args.suites, args.out)]))


if __name__ == "__main__":
    main()
