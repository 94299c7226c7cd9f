"""`get_state` and `set_state`: the counts go on, and no seed or key comes twice."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import jax
import numpy as np
import pytest

import jaxreplay as rp
from jaxreplay.host.policy import following_seed
from tests.host import resumed
from tests.host.envs import assert_untorn, coin, counters, counting, first_action, joined
from tests.host.test_pools import Shuffled

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:.*precision lowered")


def assert_one_run(folder):
    """Three legs count on from each other, and share no first observation and no key."""
    names = sorted((path.stem for path in folder.glob("*.npz")), key=lambda x: (len(x), x))
    legs = [np.load(folder / f"{name}.npz") for name in names]
    totals = np.cumsum([leg["counts"] for leg in legs], axis=0)
    assert names == [f"until-{steps}-{episodes}" for steps, episodes in totals]
    assert len(legs) == 3
    for name in "starts", "keys":
        rows = np.concatenate([leg[name] for leg in legs])
        assert len(np.unique(rows, axis=0)) == len(rows) > 40


def test_a_run_that_is_resumed_twice_repeats_nothing(tmp_path):
    for _ in range(3):
        resumed.leg(tmp_path)
    assert_one_run(tmp_path)


@pytest.mark.slow
def test_a_run_that_is_killed_goes_on_in_a_new_process(tmp_path):
    for _ in range(3):
        command = [sys.executable, "-m", resumed.__name__, tmp_path]
        assert subprocess.run(command, cwd=Path(__file__).parents[2]).returncode == -signal.SIGKILL
    assert_one_run(tmp_path)


def test_the_seeds_of_a_thousand_resumes_leave_room_for_many_envs():
    seeds = [0]
    for _ in range(1000):
        seeds.append(following_seed(seeds[-1]))
    assert np.diff(sorted(seeds)).min() > 100_000
    assert max(seeds) < 2**31 - 100_000


def test_one_state_gives_one_run_whatever_the_new_collectors_seed():
    def make(seed):
        return rp.Collector(gym.make_vec("CartPole-v1", 2), coin, seed=seed)

    state, collectors = json.loads(json.dumps(make(None).get_state())), [make(None), make(7)]
    for collector in collectors:
        collector.set_state(state)
    np.testing.assert_array_equal(*(collector.collect(None, 30).obs for collector in collectors))


@pytest.mark.parametrize("make", [counters, Shuffled])
def test_a_running_collector_begins_new_episodes_and_carries(make):
    collector = rp.Collector(make(), counting, carry=np.zeros(1, int), seed=0)
    before = collector.collect(None, 4)
    collector.set_state(collector.get_state() | {"num_steps": 1000})
    after = joined(collector.collect(None, 12))
    assert collector.num_steps == 1000 + after.valid.sum()
    assert after.first[0].all()
    assert not after.extras["carry"][0].any()
    assert_untorn(joined(before, after))


@pytest.mark.parametrize("batch_size", [2, 4])
def test_envpool_is_refused_unless_it_is_built_with_the_states_seed(batch_size):
    envpool = pytest.importorskip("envpool")

    def make(seed):
        envs = envpool.make_gymnasium("CartPole-v1", num_envs=4, batch_size=batch_size, seed=seed)
        return rp.Collector(envs, first_action, seed=seed)

    def starts(collector):
        steps = jax.device_get(collector.collect(None, 60))
        return {row.tobytes() for row in steps.obs[steps.first]}

    first = make(0)
    seen, state = starts(first), first.get_state()
    with pytest.raises(ValueError, match=r"seed=state\['seed'\]"):
        make(0).set_state(state)
    second = make(state["seed"])
    second.set_state(state)
    assert not seen & starts(second)
    assert second.get_state()["seed"] != state["seed"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (json.dumps, r"state is a str, but must be what get_state\(\) returned"),
        (lambda state: {"seed": 1}, "a dict with keys"),
        (lambda state: state | {"num_steps": -1}, r"state\['num_steps'\]"),
    ],
)
def test_what_get_state_did_not_return_is_refused(change, message):
    collector = rp.Collector(counters(), first_action)
    with pytest.raises((TypeError, ValueError), match=message):
        collector.set_state(change(collector.get_state()))
