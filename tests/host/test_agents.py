"""PettingZoo parallel envs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from jaxreplay.host.collector import Collector
from jaxreplay.host.evaluation import evaluate
from tests.host.envs import noise, of_env
from tests.packages import optional

speaker_listener = optional("mpe2.simple_speaker_listener_v4")
spread = optional("mpe2.simple_spread_v4")
ParallelEnv = optional("pettingzoo", "ParallelEnv")
zombies = optional("pettingzoo.butterfly.knights_archers_zombies.knights_archers_zombies")


def masked(params, obs, key):
    mask = obs["action_mask"]
    return jnp.argmax(jnp.where(mask, noise(key, mask.shape), -1), -1), None


class Relay(ParallelEnv):
    """`early` dies in step 2 and `late` joins after step 1. Step 4 is the last."""

    possible_agents = ("early", "steady", "late")

    def __init__(self, mask_in="obs"):
        self.mask_in, self.episode = mask_in, -1

    def observation_space(self, agent):
        space = spaces.Dict(clock=spaces.Box(0, 9, (1,)), who=spaces.Discrete(4))
        if self.mask_in == "info":
            return space
        return spaces.Dict(observation=space, action_mask=spaces.MultiBinary(3))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def state(self):
        return {"clock": np.float32(self.clock), "alive": len(self.agents)}

    def observe(self, agents):
        mask = np.arange(3) != self.clock % 3
        obs = {a: {"clock": [self.clock], "who": 1 + self.possible_agents.index(a)} for a in agents}
        infos = {a: {"clock": self.clock} for a in agents}
        if self.mask_in == "info":
            return obs, {a: info | {"action_mask": mask} for a, info in infos.items()}
        return {a: {"observation": o, "action_mask": mask} for a, o in obs.items()}, infos

    def reset(self, seed=None, options=None):
        self.clock, self.episode, self.agents = 0, self.episode + 1, ["early", "steady"]
        return self.observe(self.agents)

    def step(self, actions):
        assert set(actions) == set(self.agents)
        assert all(action != self.clock % 3 for action in actions.values())
        self.clock += 1
        present = self.agents + ["late"] * (self.clock == 1)
        dying = {2: ["early"], 4: present if self.episode % 2 else ["late"]}.get(self.clock, [])
        terminations = {a: a in dying for a in present}
        truncations = dict.fromkeys(present, self.clock == 4)
        self.agents = [a for a in present if not (terminations[a] or truncations[a])]
        obs, infos = self.observe(present)
        return (
            obs,
            {a: 1.0 + action for a, action in actions.items()},
            terminations,
            truncations,
            infos,
        )


@pytest.mark.parametrize("mask_in", ["obs", "info"])
def test_agents_that_leave_and_join(mask_in):
    collector = Collector([Relay(mask_in), Relay(mask_in)], masked, seed=0, info_keys=["clock"])
    own = of_env(collector.collect(None, 8), 1)
    active = np.array([[1, 1, 0], [1, 1, 1], [0, 1, 1], [0, 1, 1]] * 2)
    assert collector.agents == ("early", "steady", "late")
    np.testing.assert_array_equal(own.active, active)
    np.testing.assert_array_equal(own.obs["active"], active)
    np.testing.assert_array_equal(own.reward, (1 + own.action) * active)
    assert own.env_discount[:4].tolist() == [[1, 1, 0], [0, 1, 1], [0, 1, 1], [0, 1, 0]]
    assert own.env_discount[7].tolist() == [0, 0, 0]
    assert own.truncated.tolist() == [0, 0, 0, 1, 0, 0, 0, 0]
    assert own.terminated.tolist() == [0, 0, 0, 0, 0, 0, 0, 1]
    assert own.first.tolist() == [1, 0, 0, 0] * 2
    who = own.next_obs["observation"]["who"]
    assert who[:4].tolist() == [[1, 2, 3], [1, 2, 3], [0, 2, 3], [0, 2, 3]]
    assert own.obs["state"]["clock"].tolist() == [0, 1, 2, 3] * 2
    assert own.next_obs["state"]["alive"].tolist() == [3, 2, 2, 0] * 2
    assert own.obs["action_mask"][2].tolist() == [[1, 1, 1], [1, 1, 0], [1, 1, 0]]
    assert own.extras["clock"][:3].tolist() == [[1, 1, 1], [2, 2, 2], [0, 3, 3]]
    for obs, next_obs in zip(jax.tree.leaves(own.obs), jax.tree.leaves(own.next_obs), strict=True):
        np.testing.assert_array_equal(obs[1:4], next_obs[:3])
    np.testing.assert_array_equal(collector.episodes[1].return_, own.reward[:4].sum(0))


def assert_replays(own, env, seed):
    """A plain loop over a PettingZoo env gives the same steps."""

    def assert_observed(obs, t, expected):
        for i, agent in enumerate(env.possible_agents):
            seen = obs["observation"][t, i]
            value = expected.get(agent, np.zeros_like(seen)).astype(seen.dtype)
            np.testing.assert_array_equal(seen[: len(value)], value)
            assert not seen[len(value) :].any()
        np.testing.assert_array_equal(obs["state"][t], env.state().astype(np.float32))

    expected, _ = env.reset(seed=seed)
    for t in range(len(own.reward)):
        agents = env.possible_agents
        assert_observed(own.obs, t, expected)
        assert own.active[t].tolist() == [agent in env.agents for agent in agents]
        actions = {a: own.action[t, agents.index(a)] for a in env.agents}
        expected, rewards, terminations, _, _ = env.step(actions)
        assert_observed(own.next_obs, t, expected)
        assert own.reward[t].tolist() == [np.float32(rewards.get(a, 0)) for a in agents]
        assert own.env_discount[t].tolist() == [not terminations.get(a, True) for a in agents]
        assert (own.terminated[t] | own.truncated[t]) == (not env.agents)
        if not env.agents:
            expected, _ = env.reset()


@pytest.mark.parametrize("game", [spread, speaker_listener])
def test_steps_equal_a_plain_loop(game):
    collector = Collector([game.parallel_env(max_cycles=5) for _ in range(2)], masked, seed=3)
    steps = collector.collect(None, 12)
    assert steps.truncated.sum() == 4
    assert not steps.terminated.any()
    for env in range(2):
        assert_replays(of_env(steps, env), game.parallel_env(max_cycles=5), 3 + env)


def test_steps_equal_a_plain_loop_where_agents_die_early():
    settings = {"spawn_delay": 2, "max_zombies": 20}
    steps = Collector(zombies.parallel_env(**settings), masked, seed=0).collect(None, 200)
    own = of_env(steps, 0)
    assert not own.active.all()
    assert own.first.sum() > 1
    assert_replays(own, zombies.parallel_env(**settings), 0)


def test_agents_of_differing_sizes_are_padded_and_masked():
    collector = Collector(speaker_listener.parallel_env(), lambda *_: (jnp.array([[4, 4]]), None))
    assert collector.obs["observation_mask"][0].sum(-1).tolist() == [3, 11]
    assert collector.obs["action_mask"][0].sum(-1).tolist() == [3, 5]
    with pytest.raises(ValueError, match=r"action 4 for 'speaker_0'.*action_mask"):
        collector.collect(None, 1)


def test_continuous_actions_of_differing_sizes_are_cut_to_size():
    def policy(params, obs, key):
        return jnp.where(obs["action_mask"], 0.5, jnp.nan), None

    env = speaker_listener.parallel_env(max_cycles=3, continuous_actions=True)
    returns = evaluate(env, policy, None, 3, seed=0).returns
    assert returns.shape == (3, 2)
    assert np.isfinite(returns).all()


def test_a_state_with_as_many_rows_as_agents_is_kept_whole():
    env = spread.parallel_env()
    flat, env.state = env.state, lambda: flat().reshape(3, 18)
    steps = Collector(env, masked, seed=0).collect(None, 2)
    assert steps.obs["state"].shape == (2, 1, 3, 18)
    np.testing.assert_array_equal(steps.next_obs["state"][-1, 0], env.state())


def test_the_state_is_optional():
    class Stateless(Relay):
        def state(self):
            raise NotImplementedError

    switched_off = Relay()
    switched_off.state = None
    for env in Stateless(), switched_off:
        assert set(Collector(env, masked).obs) == {"observation", "action_mask", "active"}


def test_agents_that_padding_cannot_reconcile_are_refused():
    env = Relay()
    env.action_space = lambda a: spaces.Box(0, 1, (2,)) if a == "late" else spaces.Discrete(3)
    with pytest.raises(ValueError, match=r"action of 'late'.*group them"):
        Collector(env, masked)


def test_a_turn_based_env_is_refused():
    with pytest.raises(TypeError, match="parallel_env"):
        Collector(spread.env(), masked)
