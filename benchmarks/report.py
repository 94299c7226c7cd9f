"""Writes the tables of the README and docs/performance.md from the JSON in benchmarks/results/.

A table goes between `<!-- its name -->` and `<!-- end -->`. Run `python -m benchmarks.report`.
"""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.formatting import Row, describe, size, table
from benchmarks.learning.goals import GOALS
from benchmarks.tables import CYCLE_SUITES, HEADLINE_SUITES, HEADLINES, TABLES, Table
from benchmarks.wide import summary

Run = dict[str, Any]
"""One file of results. Under "suites", each suite has its "machine", "rows" and "not run"."""
ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks/results"
PAGES = ROOT / "README.md", ROOT / "docs/performance.md"
MARKED = re.compile(r"<!-- ([\w-]+) -->\n.*?<!-- end -->", re.DOTALL)
NOT_MEASURED = "Not measured yet."
WIDE_SUITE = "wide"


def load(pattern: str) -> list[dict[str, Any]]:
    return [json.loads(path.read_text()) for path in sorted(RESULTS.glob(pattern))]


def _measured(run: Run, suites: Iterable[str]) -> list[dict[str, Any]]:
    return [run["suites"][x] for x in suites if run["suites"].get(x, {}).get("rows")]


def rows(run: Run, *suites: str) -> list[Row]:
    return [row for suite in _measured(run, suites) for row in suite["rows"]]


def name_of(run: Run, suites: Iterable[str]) -> str:
    return " or ".join(sorted({f"jax {x['machine']['jax']}" for x in _measured(run, suites)}))


def _at(commit: str | None) -> str:
    return f"at commit {commit}" if commit else "at a commit that was not recorded"


def provenance(machines: Iterable[dict[str, Any]]) -> str:
    """Returns a sentence with the hardware, the versions of jax and the commits."""
    versions: dict[tuple[str, str], set[str]] = {}
    for x in machines:
        cores = f"{x['cores']} core{'s' * (x['cores'] != 1)} of {x['cpu']}"
        hardware = cores if x["backend"] == "cpu" else x["device"]
        versions.setdefault((hardware, _at(x["commit"])), set()).add(x["jax"])
    places = (f"on {x} with jax {' and '.join(sorted(v))}, {at}" for (x, at), v in versions.items())
    return f"Measured {'; '.join(places)}."


def _machines(runs: list[Run], suites: Iterable[str]) -> list[dict[str, Any]]:
    return [suite["machine"] for run in runs for suite in _measured(run, suites)]


def suite_table(spec: Table, runs: list[Run]) -> str:
    command = f"`python -m benchmarks {' '.join(spec.suites)}`"
    found = {}
    for run in runs:
        keys = ("workload", "task", "work", "results")
        lines = [x for row in rows(run, *spec.suites) for x in spec.lines(*map(row.get, keys))]
        if lines:
            found[name_of(run, spec.suites)] = lines
    if not found:
        return f"{NOT_MEASURED} Run {command}."
    if not spec.header:
        columns = [dict(lines) for lines in found.values()]
        labels = dict.fromkeys(label for column in columns for label in column)
        body = [[label, *(x.get(label, "not run") for x in columns)] for label in labels]
        text = table(["Measure", *found], body)
    elif len(found) == 1:
        text = table(spec.header, *found.values())
    else:
        body = [[*line, name] for name, lines in found.items() for line in lines]
        text = table([*spec.header, "Version"], body)
    return f"{text}\n\n*{provenance(_machines(runs, spec.suites))} Command: {command}.*"


def _in_words(speeds: list[float]) -> str:
    def words(speed: float) -> tuple[str, str]:
        factor = f"{max(speed, 1 / speed):.1f}"
        return factor, "times as fast" if speed > 1 or factor == "1.0" else "times slower"

    if not speeds:
        return NOT_MEASURED.rstrip(".")
    (low, low_kind), (high, high_kind) = words(min(speeds)), words(max(speeds))
    if low_kind != high_kind:
        return f"From {low} {low_kind} to {high} {high_kind}"
    if low == high == "1.0":
        return "As fast"
    return f"{' to '.join(sorted({low, high}, key=float))} {low_kind}"


def headline_table(runs: list[Run]) -> str:
    found, body = [row for run in runs for row in rows(run, *HEADLINE_SUITES)], []
    if not found:
        return NOT_MEASURED
    for label, work, tasks, ours, peer, compare in HEADLINES:
        chosen = (x for x in found if x["work"] == work and (not tasks or x["task"] in tasks))
        speeds = [compare(x["results"], ours, peer) for x in chosen if peer in x["results"]]
        body.append([label, _in_words(speeds)])
    if wide := [summary.median_and_worst(x) for run in runs if (x := rows(run, WIDE_SUITE))]:
        label = "Random shapes of every feature, beside flashbax or plain JAX: the median"
        worst = min((row for _, row in wide), key=summary.speed)
        body.append([label, _in_words([median for median, _ in wide])])
        label = f"The worst of those: {worst['task']} through {worst['work']}"
        body.append([label, _in_words([summary.speed(worst)])])
    text = table(["Work", "Compared with flashbax"], body)
    return f"{text}\n\n*{provenance(_machines(runs, (*HEADLINE_SUITES, WIDE_SUITE)))}*"


def wide_table(runs: list[Run]) -> str:
    """The median and the worst on each jax, and then each case on the newest."""
    if not (runs := [run for run in runs if rows(run, WIDE_SUITE)]):
        return NOT_MEASURED
    interfaces, body = summary.by_feature(rows(runs[-1], WIDE_SUITE))
    totals = []
    for run in runs:
        median, worst = summary.median_and_worst(found := rows(run, WIDE_SUITE))
        bound = f"{sum(map(summary.is_bound_by_copying, found))} of {len(found)}"
        case = f"{summary.speed(worst):.2f}: {worst['task']} through {worst['work']}"
        totals.append([name_of(run, [WIDE_SUITE]), f"{median:.2f}", case, bound])
    parts = (
        table(["Version", "Median", "Worst", "Bound by copying"], totals),
        table([f"Feature, on {name_of(runs[-1], [WIDE_SUITE])}", *interfaces], body),
        f"*{provenance(_machines(runs, [WIDE_SUITE]))} Command: `python -m benchmarks wide`.*",
    )
    return "\n\n".join(parts)


def versions_table(runs: list[Run]) -> str:
    machines = [suite["machine"] for run in runs for suite in run["suites"].values()]
    peers = (", ".join(f"{name} {v}" for name, v in x["peers"].items()) for x in machines)
    body = {(x["jax"], x["python"], names) for x, names in zip(machines, peers, strict=True)}
    return table(["jax", "Python", "Other libraries"], sorted(body)) if body else NOT_MEASURED


def compiled_table(chips: list[dict[str, Any]]) -> str:
    """From the JSON of `benchmarks.accelerators`. Each cell is ours / flashbax's."""

    def pair(cycle: dict[str, Any], fact: str, show: Any = str) -> str:
        return " / ".join(show(cycle[name][fact]) for name in ("jaxreplay", "flashbax"))

    if not chips:
        return NOT_MEASURED
    body = [
        [
            chip["chip"],
            cycle["cycle"],
            *(pair(cycle, fact, size) for fact in ("state", "scratch")),
            pair(cycle, "loops"),
            pair(cycle, "launches") if chip["chip"] == "h100" else "",
        ]
        for chip in chips
        for cycle in chip["cycles"]
    ]
    text = table(["Compiled for", "Cycle", "State", "Scratch", "Loops", "Launches"], body)
    sources = "; ".join(dict.fromkeys(f"by jax {x['jax']}, {_at(x['commit'])}" for x in chips))
    return f"{text}\n\n*Compiled {sources}.*"


def learning_table(results: dict[str, list[dict[str, Any]]]) -> str:
    """From the JSON of `benchmarks.learn`."""

    def between(values: list[float]) -> str:
        return " to ".join(dict.fromkeys(f"{x:,.0f}" for x in (min(values), max(values))))

    body = []
    for name, runs in results.items():
        goal, scores = GOALS[name], ", ".join(f"{x['score']:.4g}" for x in runs)
        target = f"{'below ' * goal.control}{goal.target:g}"
        if runs[0]["baseline"] is not None:
            target = f"baseline + {target}"
            scores += "; baseline: " + ", ".join(f"{x['baseline']:.3g}" for x in runs)
        steps, seconds = [x["curve"][-1][0] for x in runs], [x["cpu_seconds"] for x in runs]
        body.append(
            [f"`{goal.command}`", goal.task, target, scores, *map(between, (steps, seconds))]
        )
    if not body:
        return f"{NOT_MEASURED} Run `make learn`."
    text = table(["Example", "Task", "Target", "Result by seed", "Env steps", "CPU seconds"], body)
    return f"{text}\n\n*{provenance(x['machine'] for runs in results.values() for x in runs)}*"


def every_result(run: Run) -> list[str]:
    """Returns a section for each suite, with every case of every benchmark."""
    sections = []
    for name, suite in run["suites"].items():
        body = [
            [row["workload"], row["task"], row["work"], case, describe(figures)]
            for row in suite["rows"]
            for case, figures in row["results"].items()
        ]
        sections += [f"### {name}", *(f"Not run: {x}." for x in suite.get("not run", []))]
        if body:
            header = ["Workload", "Task", "Work", "Case", "Result"]
            sections += [provenance([suite["machine"]]), table(header, body)]
    return sections


_LEGEND = (
    "A timed result is the case's time, and then that time over the first case's, with its "
    "quartiles. docs/performance.md describes the method."
)


def write_summary(run: Run, path: Path) -> Path:
    """Writes one file's results as Markdown beside it, and returns that path."""
    sections = [f"# {path.stem}"]
    if "small" in path.stem:
        sections.append("**This was a trial at tiny sizes. Its times mean nothing.**")
    if "parts" in run:
        sections.append(table(["Part", "Outcome"], run["parts"].items()))
    for name, spec in TABLES.items():
        if not (text := suite_table(spec, [run])).startswith(NOT_MEASURED):
            sections += [f"## {name}", text]
    sections += ["## Every result", _LEGEND, *every_result(run)]
    (page := path.with_suffix(".md")).write_text("\n\n".join(sections) + "\n", "utf-8")
    return page


def all_tables(runs: list[Run]) -> dict[str, str]:
    (learning,) = load("learning.json") or [{}]
    return {name: suite_table(spec, runs) for name, spec in TABLES.items()} | {
        "headlines": headline_table(runs),
        WIDE_SUITE: wide_table(runs),
        "versions": versions_table(runs),
        "compiled": compiled_table(load("compiled-*.json")),
        "learning": learning_table(learning),
    }


def pages() -> dict[Path, str]:
    """Returns the text that each file should have, given the saved results."""
    runs = load("speed-cpu-*.json")
    tables = all_tables(runs)

    def fill(match: re.Match[str]) -> str:
        return f"<!-- {match[1]} -->\n\n{tables[match[1]]}\n\n<!-- end -->"

    sections = ["# Every result", _LEGEND]
    for run in runs:
        sections += [f"## {name_of(run, run['suites'])}", *every_result(run)]
    texts = {page: MARKED.sub(fill, page.read_text("utf-8")) for page in PAGES}
    return texts | {RESULTS / "all.md": "\n\n".join(sections) + "\n"}


def write_pages() -> None:
    for path, text in pages().items():
        path.write_text(text, "utf-8")


def plot(runs: list[Run], path: Path) -> None:
    import matplotlib.figure

    figure = matplotlib.figure.Figure(figsize=(12, 4.6), layout="constrained")
    bars, *sweeps = figure.subplots(1, 3, width_ratios=(1.3, 1, 1))
    for number, run in enumerate(runs):
        cycles = [r for r in rows(run, *CYCLE_SUITES) if r["work"] == "cycle"]
        cycles = [r for r in cycles if "flashbax" in r["results"]]
        peer = [row["results"]["flashbax"] for row in cycles]
        errors = [[abs(x[end] - x["ratio"]) for x in peer] for end in ("ratio_q1", "ratio_q3")]
        places = [k + (number - (len(runs) - 1) / 2) * 0.3 for k in range(len(cycles))]
        label = name_of(run, CYCLE_SUITES)
        bars.errorbar([x["ratio"] for x in peer], places, xerr=errors, fmt="o", label=label)
        bars.set_yticks(range(len(cycles)), [f"{r['workload']}: {r['task']}" for r in cycles])
    bars.axvline(1, color="gray", label="as fast")
    bars.set(xscale="log", xlabel="cycle speed over flashbax's", yinverted=True)
    bars.set_xticks([0.5, 1, 2, 4, 8], ["0.5", "1", "2", "4", "8"])
    bars.minorticks_off()
    for axes, sweep in zip(sweeps, ("capacity", "envs"), strict=True):
        curves: dict[str, dict[int, float]] = {}
        found = [r["results"] for r in rows(runs[-1], "growth") if r["task"] == sweep]
        for name, x in found[0].items() if found else ():
            work, _, size = name.rpartition(" ")
            curves.setdefault(work, {})[int(size)] = x["us"]
        for work, curve in curves.items():
            axes.loglog(list(curve), list(curve.values()), "o-", label=work)
        axes.set(xlabel=sweep, ylabel=f"µs a call, {name_of(runs[-1], ['growth'])}")
    for axes in (bars, *sweeps):
        if axes.get_legend_handles_labels()[0]:
            axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
    figure.savefig(path, dpi=90)


def main() -> None:
    write_pages()
    if runs := load("speed-cpu-*.json"):
        plot(runs, ROOT / "docs/img/speed.png")


if __name__ == "__main__":
    main()
