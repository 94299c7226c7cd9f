"""The examples' shared command line and evaluation, and the check of their full runs."""

import importlib
import json
import sys

import pytest

import jaxreplay.examples
from benchmarks import learn
from jaxreplay.examples import common, dqn, mappo, pixels, sac


def test_progress_tests_the_best_network_on_seeds_of_its_own():
    args = common.parser(None, "CartPole-v1", 100).parse_args(["--seed", "1"])
    seeds = []

    def score(net, *, episodes, seed):
        seeds.append(seed)
        return net

    progress = common.Progress(args, None, every=40, score=score)
    history = {0: 0, 30: 999, 60: 300, 90: 200, 120: 100}
    assert [progress.done(*point) for point in history.items()] == [False] * 4 + [True]
    assert progress.finish() == (300, [(60, 300), (90, 200), (120, 100)], None)
    training, validation, test = common.env_seed(args), *dict.fromkeys(seeds)
    assert min(validation - training, test - validation, 2 * training - test) >= 1000
    assert common.Progress(args, None, every=40, score=score).done(40, 500)


@pytest.mark.parametrize(
    ("example", "options", "message"),
    [
        (dqn, "--env Pendulum-v1", "needs Discrete"),
        (sac, "--env CartPole-v1", "needs Box"),
        (dqn, "--env Nothing-v0", "--env Nothing-v0: .*doesn't exist"),
        (pixels, "--env CartPole-v1", "not an Atari game"),
        (mappo, "--env CartPole-v1", "none of: .*simple_spread"),
        (dqn, "--steps 0", "2"),
        (dqn, "--compress", "2"),
    ],
)
def test_a_bad_option_is_named(example, options, message):
    with pytest.raises(SystemExit, match=message):
        example.main(options.split())


@pytest.mark.parametrize(
    ("module", "use", "extra"),
    [
        ("optax", lambda: importlib.reload(jaxreplay.examples), "examples"),
        ("tqdm", lambda: importlib.reload(jaxreplay.examples), "examples"),
        ("ale_py", lambda: dqn.main(["--env", "ALE/Unregistered-v5"]), "examples"),
        ("mpe2.all_modules", lambda: mappo.main([]), "multiagent"),
    ],
)
def test_a_missing_library_names_its_extra(module, use, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=f"'{extra}' extra"):
        use()


def test_the_full_runs_fail_when_too_few_seeds_learn(tmp_path, monkeypatch):
    monkeypatch.setattr(learn, "RESULTS", tmp_path / "learning.json")
    monkeypatch.setattr(learn, "draw", lambda results: None)

    def runs(*scores, baseline=None):
        return [{"score": score, "baseline": baseline, "seconds": 1} for score in scores]

    learn.store("ppo", runs(500, 475, 20))
    learn.store("dqn", runs(500, 500, 500, 474, 20))
    learn.store("mappo", runs(-24, -24, -19, baseline=-25))
    assert set(json.loads(learn.RESULTS.read_text())) == {"ppo", "dqn", "mappo"}
    codes = [learn.main(["--stored", name]) for name in ("ppo", "dqn", "mappo", "sac")]
    assert codes == [0, 1, 1, 1]
