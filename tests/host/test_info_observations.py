"""`obs_info_keys`: parts of the info, such as an action mask, in the observation."""

import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers.vector import DictInfoToList

import jaxreplay as rp
from tests.host.envs import MODES, Counter, counters, first_action, joined
from tests.host.test_agents import Relay, masked
from tests.host.test_pools import Shuffled


def taxi():
    return gym.make(next(name for name in gym.registry if "Taxi" in name), max_episode_steps=5)


@pytest.mark.parametrize("kind", [*MODES, "list", ("NextStep",), ("Disabled",)], ids=str)
def test_each_observation_has_its_own_mask_and_the_policy_obeys_it(kind):
    if kind == "list":
        envs = [taxi(), taxi()]
    elif isinstance(kind, tuple):
        envs = DictInfoToList(SyncVectorEnv([taxi] * 2, autoreset_mode=kind[0]))
    else:
        envs = SyncVectorEnv([taxi] * 2, autoreset_mode=kind)
    policy, rules = rp.random_policy(taxi().action_space), taxi().unwrapped
    collector = rp.Collector(envs, policy, seed=0, obs_info_keys=["action_mask"])
    steps = joined(collector.collect(None, 7), collector.collect(None, 20))
    assert steps.truncated.sum() >= 8
    steps = jax.tree.map(lambda leaf: leaf[steps.valid], steps)
    for obs in steps.obs, steps.next_obs:
        expected = [rules.action_mask(state) for state in obs["observation"].tolist()]
        np.testing.assert_array_equal(obs["action_mask"], expected)
    assert np.take_along_axis(steps.obs["action_mask"], steps.action[:, None], 1).all()
    result = rp.evaluate(envs, policy, None, 8, seed=0, obs_info_keys=["action_mask"])
    assert (result.returns == -5).all()  # An illegal pickup would cost 10.


def test_a_pools_infos_follow_their_envs():
    steps = joined(
        rp.Collector(Shuffled(), first_action, obs_info_keys=["env_id"]).collect(None, 6)
    )
    for obs in steps.obs, steps.next_obs:
        np.testing.assert_array_equal(obs["env_id"], obs["observation"][..., 0])


def test_agents_gain_the_key_beside_their_own():
    collector = rp.Collector(Relay("info"), masked, obs_info_keys=["clock", "action_mask"])
    obs = collector.collect(None, 5).obs
    assert obs["clock"][:, 0, 1].tolist() == [0, 1, 2, 3, 0]
    assert obs["action_mask"][1, 0, 1].tolist() == [True, False, True]


@pytest.mark.parametrize("kind", [*MODES, "list"])
def test_a_key_that_is_sometimes_missing_needs_a_default(kind):
    with pytest.raises(ValueError, match=r"obs_info_keys=\{'score': 0.0\}"):
        rp.Collector(counters(kind), first_action, obs_info_keys=["score"])
    collector = rp.Collector(counters(kind), first_action, obs_info_keys={"score": -1.0})
    steps = collector.collect(None, 2)
    assert steps.obs["score"][:, 0].tolist() == [-1, -1]
    assert steps.next_obs["score"][:, 0].tolist() == [-1, 0.5]


@pytest.mark.parametrize("kind", ["list", *MODES])
def test_a_reset_does_not_overwrite_the_last_steps_info(kind):
    class Reusing(Counter):
        def reset(self, **options):
            return super().reset()[0], {"mask": self.state}

        def step(self, action):
            return *super().step(action)[:4], {"mask": self.state}

    envs = [Reusing()] if kind == "list" else SyncVectorEnv([Reusing], autoreset_mode=kind)
    collector = rp.Collector(envs, first_action, obs_info_keys=["mask"], info_keys=["mask"])
    steps = collector.collect(None, 3)
    for mask in steps.next_obs["mask"], steps.extras["mask"]:
        assert mask[:, 0, 2].tolist() == [1, 2, 3]
    assert collector.episodes[0].info["mask"].tolist() == [0, 0, 3]
