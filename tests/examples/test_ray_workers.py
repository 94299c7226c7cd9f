"""The examples that take --ray-workers, run briefly."""

import pytest

from jaxreplay.examples import dqn, impala

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("quick_compiles", "ray_is_shut_down")]

LEARNED = 60  # On CartPole, a random policy lasts about 22 steps.


def test_dqn_learns_and_resumes(tmp_path, capsys):
    options = ["--ray-workers", "2", "--checkpoint", str(tmp_path)]
    # Workers make each run differ, so it goes on until it has learned.
    steps, score = dqn.main([*options, "--stop-at", str(LEARNED)]).curve[-1]
    assert score >= LEARNED
    after = dqn.main([*options, "--steps", str(steps + 1), "--stop-at", "501"])
    assert f"Resumed at step {steps}, with {steps} steps of replay." in capsys.readouterr().out
    assert after.curve[-1][0] > steps
    for workers in ["--ray-workers", "1"], []:
        with pytest.raises(SystemExit, match="a run with 2 --ray-workers"):
            dqn.main([*workers, "--checkpoint", str(tmp_path)])


def test_impala_learns():
    assert impala.main(["--ray-workers", "1", "--stop-at", str(LEARNED)]).curve[-1][1] >= LEARNED
