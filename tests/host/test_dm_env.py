"""dm_env environments and their discounts."""

import dm_env
import jax
import numpy as np
import pytest
from dm_env import specs

from jaxreplay.host.collector import Collector
from tests.host.envs import of_env


class Walk(dm_env.Environment):
    """Terminates below -1, and is cut short after four steps."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def observation_spec(self):
        return {"x": specs.Array((1,), np.float32), "clock": [specs.Array((), np.int32)]}

    def action_spec(self):
        return specs.BoundedArray((1,), np.float32, -1, 1)

    def observe(self):
        return {"x": self.x, "clock": [self.clock]}

    def reset(self):
        self.x, self.clock = self.rng.random(1, np.float32) - 1, 0
        return dm_env.restart(self.observe())

    def step(self, action):
        self.action_spec().validate(action)
        self.x += action
        self.clock += 1
        if self.x[0] < -1:
            return dm_env.termination(-1.0, self.observe())
        if self.clock == 4:
            return dm_env.truncation(2.0, self.observe(), discount=0.75)
        return dm_env.transition(1.0, self.observe(), discount=0.0 if self.clock == 2 else 0.5)


def wander(params, obs, key):
    return jax.random.uniform(key, obs["x"].shape, minval=-1), None


def test_steps_equal_a_plain_loop():
    steps = Collector([Walk(0), Walk(1)], wander, seed=0).collect(None, 30)
    assert steps.valid.all()
    assert set(np.unique(steps.env_discount)) == {0, 0.5, 0.75}
    assert steps.terminated.any()
    for seed in range(2):
        own, env = of_env(steps, seed), Walk(seed)
        now = env.reset()
        for t in range(30):
            assert own.first[t] == now.first()
            assert own.obs["x"][t] == now.observation["x"]
            now = env.step(own.action[t])
            assert own.next_obs["x"][t] == now.observation["x"]
            assert own.next_obs["clock"][0][t] == now.observation["clock"][0]
            assert (own.reward[t], own.env_discount[t]) == (now.reward, now.discount)
            assert (own.terminated[t], own.truncated[t]) == (now.reward == -1, now.reward == 2)
            if now.last():
                now = env.reset()


@pytest.mark.parametrize(
    ("method", "spec", "message"),
    [
        ("observation_spec", {"text": specs.StringArray(())}, r"obs\['text'\].*only numbers"),
        ("reward_spec", {"a": specs.Array((), float)}, "reward must be one array"),
    ],
)
def test_specs_that_cannot_be_stored_are_refused(method, spec, message):
    env = Walk(0)
    setattr(env, method, lambda: spec)
    with pytest.raises(TypeError, match=message):
        Collector(env, wander)
