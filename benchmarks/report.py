"""Tables and plots from the JSON of `benchmarks.speed`.

`python -m benchmarks.report` rewrites those of docs/performance.md and
benchmarks/results/races.md from the files in benchmarks/results/.
"""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jaxreplay.backend.memory import format_bytes

Run = dict[str, Any]
ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks/results"
BOTH = ("vector", "Atari")
CYCLES = ("1-step", "3-step", "prioritized 3-step")
EAGER = ("vector", CYCLES[1]), ("vector", CYCLES[2]), ("Atari", CYCLES[1])
SHARES = [
    *((name, task) for name in ("TD3", "DQN") for task in ("1-step", "prioritized 1-step")),
    ("FastTD3", "1-step"),
]


def line(row: dict[str, Any]) -> str:
    """One race, with each contender's time over the first one's."""
    parts = [f"{name} {x['us']:g} us ({x['ratio']:.2f}x)" for name, x in row["results"].items()]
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


Figure = Callable[[Run], float]
Figures = Iterator[tuple[str, Figure]]
"""Labels, and how to get each figure from a run."""


def _ratio(*key: str, peer: str = "flashbax", invert: bool = False) -> Figure:
    return lambda run: results(run, *key)[peer]["ratio"] ** (-1 if invert else 1)


def _pipeline_figures() -> Figures:
    for way in ("collect and extend", "fill"):
        over = _ratio("32 Atari envs", "32 a call", "collect", peer=way, invert=True)
        yield f"Pixels from the host, {way}: speed over a flashbax loop", over
    over = _ratio("Atari", "dqn example", "update", peer="in a round", invert=True)
    yield "An update in `dqn`'s Atari round: speed over the same update alone", over


def cpu_figures() -> Figures:
    def nearest(workload: str, kind: str) -> Figure:
        return lambda run: min(
            x["ratio"]
            for row in rows(run)
            for name, x in row["results"].items()
            if row["workload"] == workload and name.endswith(kind)
        )

    tasks = (*CYCLES, "sequences", "plain records")
    for workload, count in (("vector", 5), ("Atari", 5), ("4,096 envs", 2)):
        for task in tasks[:count]:
            yield f"Speed over flashbax: {workload}, {task}", _ratio(workload, task, "cycle")
    for workload, task in EAGER:
        label = f"Speed over flashbax, called from Python: {workload}, {task}"
        yield label, _ratio(workload, task, "eager")
    for workload in BOTH:
        yield f"Speed over flashbax, adding alone: {workload}", _ratio(workload, "1-step", "add")
    for workload in BOTH:
        label = "Speed over the nearest host peer"
        yield f"{label} with its transfer: {workload}", nearest(workload, "transfer")
        yield f"{label}, bare: {workload}", nearest(workload, " bare")
    for workload in BOTH:
        over = _ratio(workload, "1-step", "sample", peer="bare gather", invert=True)
        yield f"Uniform sampling's time over a bare gather's: {workload}", over
    for steps, peer in (("128", "bare loop"), ("1", "bare loop"), ("1", "flashbax loop")):
        over = _ratio("16 CartPole envs", f"{steps} a call", "collect", peer=peer)
        yield f"Collect and store, {steps} a call: speed over a {peer}", over
    for steps in (128, 1):
        key = "16 CartPole envs", f"{steps} a call", "collect"
        bare, fill = _ratio(*key, peer="bare loop"), _ratio(*key, peer="fill")
        label = f"Collect and store with `fill`, {steps} a call: speed over a bare loop"
        yield label, lambda run, bare=bare, fill=fill: bare(run) / fill(run)
    yield from _pipeline_figures()
    for work in ("add", "sample"):
        yield (
            f"Growth of {work} from 1e4 to 1e7 steps, over a bare gather's",
            lambda run, work=work: (
                _growth(run, "capacity", work) / _growth(run, "capacity", "bare")
            ),
        )
    over = _ratio("vector", CYCLES[2], "sample and update, by envs", peer="65536")
    yield "Prioritized sample and update: time with 65,536 envs over 1,024", over
    for workload in BOTH:
        over = _ratio(workload, CYCLES[2], "compile", invert=True)
        yield f"Compile time over flashbax's: {workload}, prioritized", over
    over = _ratio("vector", "n-step", "compile, by n", peer="NStep(1000)")
    yield "Compile time of `NStep(1000)` over `NStep(3)`", over


def accelerator_figures() -> Figures:
    for workload in BOTH:
        for task in CYCLES:
            yield f"Speed over flashbax: {workload}, {task}", _ratio(workload, task, "cycle")
    share = _ratio("Atari, batch of 1,024", "3-step", "sample", peer="bare copy")
    yield "A large Atari batch's share of the copy bandwidth", share
    for workload in (*BOTH, "FastTD3"):
        for task in ("1-step", "prioritized 1-step"):
            over = _ratio(workload, task, "eager beside TorchRL", peer="TorchRL")
            yield f"Speed over TorchRL on the device, called from Python: {workload}, {task}", over
    for workload in BOTH:
        for task in ("1 a call", "16 a call"):
            over = _ratio(workload, task, "host buffer", peer="bare device_put")
            yield f"Batches from the host: speed over a bare `device_put`: {workload}, {task}", over
    yield from _pipeline_figures()


def figures_table(runs: list[Run], figures: Callable[[], Figures] = cpu_figures) -> str:
    def cell(run: Run, figure: Figure) -> str:
        try:
            return f"{figure(run):.2f}"
        except (KeyError, IndexError, ValueError):
            return "not run"

    body = [[label, *(cell(run, figure) for run in runs)] for label, figure in figures()]
    return table(["Measure", *map(name_of, runs)], body)


def shares_table(runs: list[Run]) -> str:
    """A whole update's time on a ready batch, and the time with each buffer over that."""

    def cells(found: dict[str, Any]) -> list[str]:
        ready = f"{found['ready batch']['us'] / 1000:,.2f}" if found else "not run"
        return [ready, *(_spread(found.get(name)) for name in ("jaxreplay", "flashbax"))]

    body = [
        [", ".join(key), name_of(run), *cells(results(run, *key, "whole update"))]
        for key in SHARES
        for run in runs
    ]
    return table(["Learner", "Version", "Ready batch, ms", "With ours", "With flashbax"], body)


def _spread(x: dict[str, float] | None) -> str:
    return f"{x['ratio']:.2f} ({x['ratio_q1']:.2f} to {x['ratio_q3']:.2f})" if x else "not run"


def times_table(runs: list[Run]) -> str:
    """Every race of any run: the first contender's time, each other's, and their ratio."""

    def cell(found: dict[str, Any], *pair: str) -> str:
        if not set(pair) <= set(found):
            return "not run"
        times = (found[name]["us"] for name in pair)
        first, other = (f"{us:,.0f}" if us >= 10 else f"{us:.1f}" for us in times)
        return f"{first} / {other}: {_spread(found[pair[1]])}"

    pairs = dict.fromkeys(
        ((row["workload"], row["task"], row["work"]), (next(iter(row["results"])), other))
        for run in runs
        for row in rows(run)
        for other in list(row["results"])[1:] or row["results"]
    )
    body = [
        [
            *key[:2],
            key[2].partition(" beside")[0],
            " / ".join(pair),
            *(cell(results(run, *key), *pair) for run in runs),
        ]
        for key, pair in pairs
    ]
    legend = (
        "Each cell is the two contenders' times in µs, then the second's over the first's, with "
        "its quartiles. Above 1, the first is faster."
    )
    header = ["Workload", "Task", "Work", "Contenders", *map(name_of, runs)]
    return f"{legend}\n\n{table(header, body)}"


def kernels_table(kernels: list[dict[str, Any]]) -> str:
    """From `benchmarks.kernels`, the slowest first."""
    total = {"kernel": "All", "result": ""}
    total |= {key: sum(x[key] for x in kernels) for key in ("launches", "us")}
    body = [
        [x["kernel"], x["result"], f"{x['launches']:g}", f"{x['us']:.1f}"]
        for x in [total, *sorted(kernels, key=lambda x: -x["us"])]
    ]
    return table(["Kernel", "Result", "Launches a cycle", "µs a cycle"], body)


def compiled_table(chips: list[dict[str, Any]]) -> str:
    """From the JSON of `benchmarks.accelerators`. Each cell is ours / flashbax's."""

    def pair(cycle: dict[str, Any], fact: str, show: Callable[[Any], str] = str) -> str:
        return " / ".join(show(cycle[name][fact]) for name in ("jaxreplay", "flashbax"))

    body = [
        [
            chip["chip"],
            cycle["cycle"],
            *(pair(cycle, fact, format_bytes) for fact in ("state", "scratch")),
            pair(cycle, "loops"),
            pair(cycle, "launches") if chip["chip"] == "h100" else "",
        ]
        for chip in chips
        for cycle in chip["cycles"]
    ]
    return table(["Compiled for", "Cycle", "State", "Scratch", "Loops", "Launches"], body)


def plot(runs: list[Run], path: Path) -> None:
    import matplotlib.figure

    figure = matplotlib.figure.Figure(figsize=(12, 4.6), layout="constrained")
    bars, *sweeps = figure.subplots(1, 3, width_ratios=(1.3, 1, 1))
    for number, run in enumerate(runs):
        races = [r for r in rows(run) if r["work"] == "cycle" and "flashbax" in r["results"]]
        peer = [row["results"]["flashbax"] for row in races]
        spread = [[abs(x[end] - x["ratio"]) for x in peer] for end in ("ratio_q1", "ratio_q3")]
        places = [k + (number - (len(runs) - 1) / 2) * 0.3 for k in range(len(races))]
        bars.errorbar([x["ratio"] for x in peer], places, xerr=spread, fmt="o", label=name_of(run))
        bars.set_yticks(range(len(races)), [f"{r['workload']}: {r['task']}" for r in races])
    bars.axvline(1, color="gray", label="as fast")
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
            axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
    figure.savefig(path, dpi=90)


def main() -> None:
    def saved(pattern: str) -> list[dict[str, Any]]:
        return [json.loads(path.read_text()) for path in sorted(RESULTS.glob(pattern))]

    runs, page = saved("speed-cpu-*.json"), ROOT / "docs/performance.md"
    text = page.read_text()
    tables = {
        "speed": figures_table(runs),
        "shares": shares_table(runs),
        "compiled": compiled_table(saved("compiled-*.json")),
    }
    for name, content in tables.items():
        marked = rf"(<!-- {name} -->\n).*?(<!-- end -->)"
        text = re.sub(marked, rf"\g<1>\n{content}\n\n\g<2>", text, count=1, flags=re.DOTALL)
    page.write_text(text)
    method = "[Performance](../../docs/performance.md) has the method and the hardware."
    (RESULTS / "races.md").write_text(f"# Every race\n\n{method}\n{times_table(runs)}\n")
    plot(runs, ROOT / "docs/img/speed.png")


if __name__ == "__main__":
    main()
