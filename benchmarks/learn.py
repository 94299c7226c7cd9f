"""Runs the examples in full, checks that they learn, and draws their curves.

Usage: python -m benchmarks.learn [name ...]
"""

import argparse
import importlib
import json
import multiprocessing
import os
import platform
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "benchmarks" / "results" / "learning.json"
FIGURE = ROOT / "docs" / "img" / "learning.png"


class Goal(NamedTuple):
    """`needed` of `seeds` runs must score `target`, on top of their baseline if they give one."""

    command: str
    task: str
    target: float
    seeds: int = 3
    needed: int = 2
    control: bool = False  # Its runs must stay below the target instead.

    def bar(self, run: dict[str, Any]) -> float:
        return self.target + (run["baseline"] or 0)

    def reached(self, runs: list[dict[str, Any]]) -> int:
        return sum((run["score"] >= self.bar(run)) != self.control for run in runs)


OWN_GOALS = {
    "dqn": Goal("dqn", "CartPole-v1", 475, seeds=5, needed=4),
    "dqn-prioritized": Goal("dqn --prioritized", "CartPole-v1", 475),
    "dqn-host-buffer": Goal("dqn --host-buffer", "CartPole-v1", 475),
    "offline": Goal("offline", "CartPole-v1", 475),
    "acer": Goal("acer", "CartPole-v1", 475),
    "impala": Goal("impala", "CartPole-v1", 475),
    "ppo": Goal("ppo", "CartPole-v1", 475),
    "ppo-pendulum": Goal("ppo --env Pendulum-v1 --steps 80000", "Pendulum-v1", -250),
    "sac": Goal("sac", "Pendulum-v1", -200),
    "her": Goal("her", "Reach", -10),
    "her-control": Goal("her --ratio 0", "Reach", -10, needed=3, control=True),
    "mappo": Goal("mappo", "simple_spread", 3),
    "pixels": Goal("pixels", "Breakout, held-out accuracy", 0.15),
    "anakin-mesh": Goal("anakin --mode mesh", "Catch", 0.9),
    "anakin-pmap": Goal("anakin --mode pmap", "Catch", 0.9),
    "anakin-seeds": Goal("anakin --mode seeds", "Catch", 0.9),
}
# These need env libraries that have an environment of their own.
ADAPTER_GOALS = {
    "anakin_gymnax": Goal("anakin --env gymnax:CartPole-v1", "gymnax CartPole", 475),
    "sac_brax": Goal("sac_brax", "Brax inverted pendulum", 950),
}
GOALS = OWN_GOALS | ADAPTER_GOALS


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
        "machine": f"{jax.devices()[0].device_kind}, {platform.machine()}, cores: {cores}",
        "jax": version("jax"),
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


def draw(results: dict[str, Any]) -> None:
    """One panel per goal, with anakin's modes in one, and her with its control."""
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.ticker import EngFormatter, MaxNLocator

    panels: dict[str, list[str]] = {}
    for name in results:
        family = name.split("-")[0]
        panels.setdefault(family if family in ("anakin", "her") else name, []).append(name)
    figure = Figure(figsize=(11, 7), layout="constrained")
    *grid, key = figure.subplots(len(panels) // 4 + 1, 4).flat
    for axes in [*grid[len(panels) :], key]:
        axes.set_axis_off()
    for axes, (title, names) in zip(grid, panels.items(), strict=False):
        for colour, name in enumerate(names):
            goal = GOALS[name]
            for run in results[name]:
                label = name.removeprefix("anakin-") if run["seed"] == 0 else None
                steps, scores = zip(*run["curve"], strict=True)
                axes.plot(steps, scores, f"C{colour}", alpha=0.6, linewidth=1.2, label=label)
                axes.plot(steps[-1], run["score"], f"C{colour}o", markersize=4)
                if run["baseline"] is not None:
                    axes.axhline(run["baseline"], color="0.5", linestyle=":", linewidth=1)
        if run["baseline"] is None:
            axes.axhline(goal.target, color="0.3", linestyle="--", linewidth=1)
        if len(names) > 1:
            axes.legend(frameon=False, fontsize=9, loc="lower right")
        axes.set_title(f"{title}\n{goal.task}", fontsize=10)
        axes.set_xlim(left=0)
        axes.xaxis.set(major_formatter=EngFormatter(sep=""), major_locator=MaxNLocator(4))
        axes.spines[["top", "right"]].set_visible(False)
    marks = {
        "validation, one line per seed": {"alpha": 0.6},
        "final evaluation": {"marker": "o", "markersize": 4, "linestyle": ""},
        "target": {"color": "0.3", "linestyle": "--"},
        "random policy or constant guess": {"color": "0.5", "linestyle": ":"},
    }
    handles = [Line2D([], [], label=label, **style) for label, style in marks.items()]
    key.legend(handles=handles, frameon=False, fontsize=9, loc="center")
    figure.supxlabel("Env steps (pixels: steps learned from)", fontsize=10)
    figure.supylabel("Mean return (pixels: accuracy)", fontsize=10)
    FIGURE.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(FIGURE, dpi=100)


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
    print("\n".join(lines))
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
