"""The benchmarks keep each result as it comes, and `make card` runs as a rehearsal."""

import json
import os
import subprocess
import sys

import pytest

from benchmarks import report, speed
from benchmarks.suites import Race
from benchmarks.timing import NotRun

MACHINE = speed.machine(small=True)


def job_of(workload):
    field = {name: lambda: 1 for name in ("ready batch", "jaxreplay")}
    return lambda: [Race(workload, "1-step", "whole update", field)]


def lacking_a_peer():
    raise NotRun("a peer is not installed")


def test_a_suite_replaces_only_its_own_results(tmp_path):
    path = tmp_path / "results.json"
    for suite, jobs in [
        ("first", [job_of("old")]),
        ("second", [job_of("DQN")]),
        ("first", [lacking_a_peer, job_of("TD3")]),
        ("second", [lacking_a_peer]),
    ]:
        speed.Results(path, MACHINE, keep=True).measure(suite, jobs)
    run = json.loads(path.read_text())
    assert [row["workload"] for row in report.rows(run)] == ["TD3", "DQN"]
    assert run["not run"]["first"] == ["a peer is not installed"]
    missing = [line.count("not run") for line in report.shares_table([run]).splitlines()[2:]]
    assert missing == [1, 3, 1, 3, 3]
    with pytest.raises(SystemExit, match="cores"):
        speed.Results(path, MACHINE | {"cores": 0}, keep=True)


def test_a_race_is_saved_before_the_next_starts(tmp_path):
    path = tmp_path / "results.json"
    with pytest.raises(ZeroDivisionError):
        speed.Results(path, MACHINE, keep=False).measure("only", [job_of("TD3"), lambda: 1 / 0])
    assert report.results(json.loads(path.read_text()), "TD3", "1-step", "whole update")


@pytest.mark.slow
def test_the_card_is_rehearsed_on_a_cpu(tmp_path):
    parts = ["bandwidth", "tests", "--test", "tests/core/test_call.py"]
    command = [sys.executable, "-m", "benchmarks.card", *parts, "--small", "--jobs", "2"]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    subprocess.run([*command, "--out", tmp_path], cwd=report.ROOT, env=environment, check=True)
    run = json.loads((tmp_path / "card-cpu-small.json").read_text())
    assert (run["parts"]["compiling"], run["parts"]["bandwidth"]) == ("1 of 1 jobs", "done")
    assert " passed, " in run["parts"]["tests"] and " skipped" in run["parts"]["tests"]
    assert "jaxreplay / bare copy" in (tmp_path / "card-cpu-small.md").read_text("utf-8")
