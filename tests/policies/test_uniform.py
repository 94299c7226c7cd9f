"""`random_policy` is uniform over every kind of action space."""

import jax
import numpy as np
import pytest
from gymnasium import spaces
from scipy import stats

import jaxreplay as rp
from tests.packages import optional

specs = optional("dm_env.specs")
simple_speaker_listener_v4 = optional("mpe2.simple_speaker_listener_v4")

DRAWS = 4000


def draw(space, obs=None):
    obs = np.zeros((DRAWS, 1)) if obs is None else obs
    with jax.numpy_rank_promotion("raise"):
        action, extras = jax.jit(rp.random_policy(space))(None, obs, jax.random.key(0))
    assert extras is None
    return jax.device_get(action)


def assert_uniform(drawn, choices):
    values, counts = np.unique(drawn, return_counts=True)
    assert values.tolist() == list(choices)
    assert stats.chisquare(counts).pvalue > 1e-3


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("space", "choices"),
    [
        (spaces.Discrete(3, start=-1), [[-1, 0, 1]]),
        (spaces.MultiDiscrete([2, 3], start=[0, 5]), [[0, 1], [5, 6, 7]]),
        (spaces.MultiBinary(2), [[0, 1], [0, 1]]),
        (spaces.Box(253, 255, (1,), np.uint8), [[253, 254, 255]]),
        (spaces.Box(0, 1, (1,), bool), [[0, 1]]),
    ],
    ids=str,
)
def test_each_choice_is_as_likely(space, choices):
    action = draw(space)
    assert action.shape == (DRAWS, *space.shape)
    for column, own in zip(action.reshape(DRAWS, -1).T, choices, strict=True):
        assert_uniform(column, own)


@pytest.mark.thorough
def test_each_choice_of_a_dm_env_spec_is_as_likely():
    test_each_choice_is_as_likely(specs.DiscreteArray(4), [[0, 1, 2, 3]])


@pytest.mark.thorough
def test_floats_are_drawn_as_gymnasium_draws_them():
    low, high = np.float32([-2, 1, -np.inf, -np.inf]), np.float32([6, np.inf, -1, np.inf])
    between, above, below, free = draw(spaces.Box(low, high)).T
    assert stats.kstest(between, stats.uniform(-2, 8).cdf).pvalue > 1e-3
    assert stats.kstest(above - 1, stats.expon.cdf).pvalue > 1e-3
    assert stats.kstest(-1 - below, stats.expon.cdf).pvalue > 1e-3
    assert stats.kstest(free, stats.norm.cdf).pvalue > 1e-3


def test_the_parts_of_a_space_are_independent():
    coin = spaces.Discrete(2)
    action = draw(spaces.Dict(b=spaces.Tuple([coin, coin]), a=coin))
    assert_uniform(4 * action["a"] + 2 * action["b"][0] + action["b"][1], range(8))


def test_only_available_actions_are_drawn():
    obs = {"observation": np.zeros(DRAWS), "action_mask": np.tile([1, 0, 0, 1], (DRAWS, 1))}
    assert_uniform(draw(spaces.Discrete(4, start=10), obs), [10, 13])
    with pytest.raises(ValueError, match="action_mask"):
        draw(spaces.Discrete(3), obs)


def test_agents_that_differ_each_draw_from_their_own_space():
    env = simple_speaker_listener_v4.parallel_env()
    steps = rp.Collector(env, rp.random_policy(env.action_space), seed=0).collect(None, 300)
    assert_uniform(steps.action[:, 0, 0], range(3))
    assert_uniform(steps.action[:, 0, 1], range(5))


@pytest.mark.parametrize("space", [spaces.Text(3), spaces.Dict(a=spaces.Text(3)), 4, None], ids=str)
def test_what_is_no_action_space_is_refused(space):
    with pytest.raises(TypeError, match=r"random_policy: action_space.* must be a Box"):
        rp.random_policy(space)
