"""Tables and plots from the JSON of `benchmarks.speed`.

`python -m benchmarks.report` rewrites those in docs/performance.md from benchmarks/results/.
"""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Run = dict[str, Any]
ROOT = Path(__file__).parents[1]
BOTH = ("vector", "Atari")
CYCLES = ("1-step", "3-step", "prioritized 3-step")


def line(row: dict[str, Any]) -> str:
    """One race, with each contender's time over the first one's."""
    parts = [
        f"{name} {x['us']:g} us ({x['ratio']:.2f}x)" if "us" in x else f"{name} {x}"
        for name, x in row["results"].items()
    ]
    return f"{row['workload']}, {row['task']}, {row['work']}: {'; '.join(parts)}"


def rows(run: Run) -> Iterator[dict[str, Any]]:
    return (row for suite in run["suites"].values() for row in suite)


def results(run: Run, *key: str) -> dict[str, Any]:
    """Empty if that race was not run."""
    found = (row for row in rows(run) if (row["workload"], row["task"], row["work"]) == key)
    return next(found, {"results": {}})["results"]


def table(header: list[str], body: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *body]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def name_of(run: Run) -> str:
    return f"jax {run['machine']['jax']}"


def _growth(run: Run, sweep: str, work: str) -> float:
    times = [
        x["us"] for k, x in results(run, "vector", sweep, "growth").items() if k.startswith(work)
    ]
    return times[-1] / times[0]


def _targets() -> Iterator[tuple[str, str, float, Callable[[Run], float]]]:
    """A label, whether the figure must be at least or at most the target, and how to get it."""

    def ratio(*key: str, peer: str = "flashbax", invert: bool = False) -> Callable[[Run], float]:
        return lambda run: results(run, *key)[peer]["ratio"] ** (-1 if invert else 1)

    def nearest(workload: str, kind: str) -> Callable[[Run], float]:
        return lambda run: min(
            x["ratio"]
            for row in rows(run)
            for name, x in row["results"].items()
            if row["workload"] == workload and name.endswith(kind)
        )

    for task, goal in [
        ("3-step", 2),
        (CYCLES[2], 2),
        ("1-step", 1.3),
        ("sequences", 1.3),
        ("plain records", 1.3),
    ]:
        for workload in (*BOTH, "4,096 envs")[: 3 if task in CYCLES[:2] else 2]:
            label, least = (
                f"Speed over flashbax: {task}, {workload}",
                goal if workload in BOTH else 1.3,
            )
            yield label, "≥", least, ratio(workload, task, "cycle")
    for workload in BOTH:
        yield (
            f"Speed over the nearest host peer with its transfer: {workload}",
            "≥",
            3,
            nearest(workload, "transfer"),
        )
        yield (
            f"Speed over the nearest host peer, bare: {workload}",
            "≥",
            1,
            nearest(workload, " bare"),
        )
    for workload in BOTH:
        over = ratio(workload, "1-step", "sample", peer="bare gather", invert=True)
        yield f"Uniform sampling's time over a bare gather's: {workload}", "≤", 1.5, over
    envs = "16 CartPole envs"
    yield (
        "Collect and store, 128 steps a call: speed over a bare loop",
        "≥",
        0.85,
        ratio(envs, "128 a call", "collect", peer="bare loop"),
    )
    yield (
        "Collect and store, 1 step a call: speed over a flashbax loop",
        "≥",
        1.5,
        ratio(envs, "1 a call", "collect", peer="flashbax loop"),
    )
    for work in ("add", "sample"):
        yield (
            f"Growth of {work} from 1e4 to 1e7 steps, over a bare gather's",
            "≤",
            1,
            lambda run, work=work: (
                _growth(run, "capacity", work) / _growth(run, "capacity", "bare")
            ),
        )
        yield (
            f"Growth of {work} from 1 to 4,096 envs",
            "≤",
            4096,
            lambda run, work=work: _growth(run, "envs", work),
        )
    for workload in BOTH:
        over = ratio(workload, CYCLES[2], "compile", invert=True)
        yield f"Compile time over flashbax's: prioritized, {workload}", "≤", 1.5, over


def targets_table(runs: list[Run]) -> str:
    def cell(run: Run, sign: str, goal: float, figure: Callable[[Run], float]) -> str:
        try:
            value = figure(run)
        except (KeyError, IndexError, ValueError):
            return "not run"
        met = value >= goal if sign == "≥" else value <= goal
        return f"{value:.2f}" + ("" if met else " **missed**")

    body = [
        [label, f"{sign} {goal:g}", *(cell(run, sign, goal, figure) for run in runs)]
        for label, sign, goal, figure in _targets()
    ]
    return table(["Measure", "Target", *map(name_of, runs)], body)


def times_table(runs: list[Run]) -> str:
    """Every race against a peer: our time, the peer's, and the ratio with its quartiles."""

    def cell(found: dict[str, Any], peer: str) -> str:
        if peer not in found:
            return "not run"
        x = found[peer]
        ours, theirs = (
            f"{us:,.0f}" if us >= 10 else f"{us:.1f}" for us in (found["jaxreplay"]["us"], x["us"])
        )
        return f"{ours} / {theirs}: {x['ratio']:.2f} ({x['ratio_q1']:.2f} to {x['ratio_q3']:.2f})"

    body = []
    for row in rows(runs[0]):
        key = row["workload"], row["task"], row["work"]
        if row["work"] not in ("growth", "census"):
            for peer in list(row["results"])[1:]:
                cells = (cell(results(run, *key), peer) for run in runs)
                body.append([*key[:2], key[2].partition(" beside")[0], peer, *cells])
    return table(["Workload", "Task", "Work", "Peer", *map(name_of, runs)], body)


def census_table(runs: list[Run]) -> str:
    def pair(found: dict[str, Any], fact: str) -> str:
        return " / ".join(f"{x[fact]:,.0f}" for x in found.values())

    body = [
        [workload, task, pair(results(runs[0], workload, task, "census"), "bytes per step")]
        + [
            pair(results(run, workload, task, "census"), fact)
            for run in runs
            for fact in ("kernels", "loops")
        ]
        for workload in BOTH
        for task in CYCLES
    ]
    counts = [f"{fact}, {name_of(run)}" for run in runs for fact in ("Kernels", "Loops")]
    return table(["Workload", "Cycle", "Bytes per step", *counts], body)


def plot(runs: list[Run], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 4.6), layout="constrained")
    bars, *sweeps = figure.subplots(1, 3, width_ratios=(1.3, 1, 1))
    for number, run in enumerate(runs):
        races = [r for r in rows(run) if r["work"] == "cycle" and "flashbax" in r["results"]]
        peer = [row["results"]["flashbax"] for row in races]
        spread = [[abs(x[end] - x["ratio"]) for x in peer] for end in ("ratio_q1", "ratio_q3")]
        places = [k + (number - (len(runs) - 1) / 2) * 0.3 for k in range(len(races))]
        bars.errorbar([x["ratio"] for x in peer], places, xerr=spread, fmt="o", label=name_of(run))
        bars.set_yticks(range(len(races)), [f"{r['workload']}: {r['task']}" for r in races])
    bars.axvline(1, color="gray")
    bars.set(xscale="log", xlabel="cycle speed over flashbax's", yinverted=True)
    bars.set_xticks([0.5, 1, 2, 4, 8], ["0.5", "1", "2", "4", "8"])
    bars.minorticks_off()
    for axes, sweep in zip(sweeps, ("capacity", "envs"), strict=True):
        curves: dict[str, dict[int, float]] = {}
        for name, x in results(runs[-1], "vector", sweep, "growth").items():
            work, _, size = name.rpartition(" ")
            curves.setdefault(work, {})[int(size)] = x["us"]
        for work, curve in curves.items():
            axes.loglog(list(curve), list(curve.values()), "o-", label=work)
        axes.set(xlabel=sweep, ylabel=f"µs a call, {name_of(runs[-1])}")
    for axes in (bars, *sweeps):
        if axes.get_legend_handles_labels()[0]:
            axes.legend()
    figure.savefig(path, dpi=90)


def main() -> None:
    runs = [json.loads(p.read_text()) for p in sorted(ROOT.glob("benchmarks/results/speed-*.json"))]
    page = ROOT / "docs/performance.md"
    text = page.read_text()
    for name, make in {
        "targets": targets_table,
        "times": times_table,
        "census": census_table,
    }.items():
        marked = rf"(<!-- {name} -->\n).*?(<!-- end -->)"
        text = re.sub(marked, rf"\g<1>\n{make(runs)}\n\n\g<2>", text, count=1, flags=re.DOTALL)
    page.write_text(text)
    plot(runs, ROOT / "docs/img/speed.png")


if __name__ == "__main__":
    main()
