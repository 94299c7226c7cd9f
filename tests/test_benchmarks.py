"""Every suite runs and keeps its results, and the docs' tables are those of the saved results."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from benchmarks import baseline, report, runner
from benchmarks.measuring import Benchmark, NotRun, interleave
from benchmarks.suites import SUITES, expand
from benchmarks.tables import TABLES


def job_of(workload):
    cases = dict.fromkeys(["ready batch", "jaxreplay"], lambda: 1)
    return lambda: [Benchmark(workload, "1-step", "whole update", cases)]


def lacking_a_peer():
    raise NotRun("a peer is not installed")


def measure(path, suite, *jobs):
    runner.measure(suite, lambda: jobs, path, small=True, seconds=0)
    return json.loads(path.read_text())


def run_module(*arguments):
    # JAX does not write its cache atomically, so these processes share none with other tests.
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    options = {"cwd": report.ROOT, "env": environment, "text": True}
    return subprocess.check_output([sys.executable, "-m", *arguments], **options)


@pytest.mark.thorough
def test_a_suite_replaces_only_its_own_results(tmp_path):
    path = tmp_path / "results.json"
    measure(path, "td3", job_of("old"))
    measure(path, "dqn", job_of("DQN"))
    measure(path, "td3", lacking_a_peer, job_of("TD3"))
    run = measure(path, "dqn", lacking_a_peer)
    assert [row["workload"] for row in report.rows(run, "td3", "dqn")] == ["TD3", "DQN"]
    assert run["suites"]["td3"]["not run"] == ["a peer is not installed"]
    assert {"cpu", "cores", "jax", "peers", "commit"} <= set(run["suites"]["td3"]["machine"])
    assert report.suite_table(TABLES["updates"], [run]).count("not run") == 2
    assert report.suite_table(TABLES["archive"], [run]).startswith("Not measured yet")


def test_a_benchmark_is_saved_before_the_next_starts(tmp_path):
    path = tmp_path / "results.json"
    with pytest.raises(ZeroDivisionError):
        measure(path, "td3", job_of("TD3"), lambda: 1 / 0)
    assert report.rows(json.loads(path.read_text()), "td3")


@pytest.mark.parametrize(("seconds", "order"), [(-1, "abba"), (60, "abbaab")])
def test_cases_take_turns_for_as_long_as_the_budget_allows(seconds, order):
    calls = []

    def case(name, us):
        return lambda: calls.append(name) or {"us": us}

    cases = {"a": case("a", 2), "b": case("b", 6)}
    results = interleave(Benchmark("", "", "", cases, rounds=(2, 3), warm_up=False), seconds)
    assert "".join(calls) == order
    assert (results["b"]["us"], results["b"]["ratio"]) == (6, 3)


def test_the_docs_have_the_tables_of_the_saved_results():
    for path, text in report.pages().items():
        assert path.read_text("utf-8") == text, f"{path.name}: run python -m benchmarks.report"


def test_the_docs_show_every_table_and_every_suite_of_their_groups():
    marked = {name for x in report.PAGES for name in report.MARKED.findall(x.read_text("utf-8"))}
    assert marked == set(report.all_tables([]))
    shown = {suite for table in TABLES.values() for suite in table.suites} | {report.WIDE_SUITE}
    assert set(expand(["timed", "untimed"])) <= shown <= set(SUITES)


@pytest.mark.slow
@pytest.mark.parametrize("name", SUITES)
def test_suite_runs_and_fills_its_tables(name, tmp_path):
    run_module("benchmarks", name, "--small", "--out", tmp_path)
    (path,) = tmp_path.glob("*.json")
    run = json.loads(path.read_text())
    if not report.rows(run, name):
        pytest.skip(run["suites"][name]["not run"][0])
    for table in TABLES.values():
        assert name not in table.suites or report.suite_table(table, [run]).startswith("|")
    assert name != report.WIDE_SUITE or report.wide_table([run]).startswith("|")


@pytest.mark.slow
def test_the_main_paths_are_compared_with_another_checkout(tmp_path):
    shutil.copytree(report.ROOT / "jaxreplay", tmp_path / "jaxreplay")
    lines = run_module("benchmarks", "--baseline", tmp_path, "--small").splitlines()
    assert len(lines) > 2 + len(baseline.TOPICS)
    assert lines[-1].startswith("| load_dataset")


@pytest.mark.slow
def test_the_accelerator_run_works_on_a_cpu(tmp_path):
    parts = ["bandwidth", "tests", "--test", "tests/core/test_call.py"]
    run_module("benchmarks.accelerators.run", *parts, "--small", "--jobs", "2", "--out", tmp_path)
    run = json.loads((tmp_path / "accelerator-cpu-small.json").read_text())
    assert (run["parts"]["compiling"], run["parts"]["bandwidth"]) == ("1 of 1 jobs", "done")
    assert " passed, " in run["parts"]["tests"] and " skipped" in run["parts"]["tests"]
    assert "bare copy" in (tmp_path / "accelerator-cpu-small.md").read_text("utf-8")
