"""`hindsight` against a HER of Python lists, on episodes of Gymnasium-Robotics."""

import functools
from collections import Counter

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxreplay as rp
from tests.helpers import KEY, filled

pytest.importorskip("gymnasium_robotics")
pytestmark = [pytest.mark.usefixtures("quick_compiles"), pytest.mark.slow]

# The oldest episode has lost its start, and the newest has not ended.
PLAYED, HELD, DRAWS = 140, 130, 1000
N, GAMMA = 3, 0.5


def fetch_reward(achieved, goal):
    return jnp.where(jnp.linalg.norm(achieved - goal) > 0.05, -1.0, 0.0)


def maze_reached(achieved, goal):
    return jnp.linalg.norm(achieved - goal) <= 0.45


TASKS = {
    "FetchReach-v4": ({}, {"reward_fn": fetch_reward}),
    "PointMaze_Open-v3": (
        {"continuing_task": False},
        {"reward_fn": maze_reached, "terminated_fn": maze_reached},
    ),
}


@functools.cache
def play(task):
    """The env, and the steps of each episode, under a noisy policy that seeks the goal."""
    try:
        env = gymnasium.make(task, max_episode_steps=50, **TASKS[task][0])
    except AssertionError:
        pytest.skip(f"{task} cannot be built with this version of MuJoCo. 3.7 works.")
    rng, episodes = np.random.default_rng(0), [[]]
    obs, _ = env.reset(seed=0)
    for _ in range(PLAYED):
        action = rng.uniform(-1, 1, env.action_space.shape)
        action[:2] += np.sign(obs["desired_goal"] - obs["achieved_goal"])[:2]
        next_obs, reward, terminated, truncated, _ = env.step(action.clip(-1, 1))
        episodes[-1].append(rp.Transition(obs, action, reward, terminated, truncated, next_obs))
        obs = next_obs
        if terminated or truncated:
            obs, _ = env.reset()
            episodes.append([])
    env.close()
    assert len(episodes) > 2 and len(episodes[0]) > PLAYED - HELD and episodes[-1]
    return env.unwrapped, episodes


def plain_her(env, episode, time, strategy):
    """Each equally likely (*goal, reward, discount) of the n-step transition at `time`."""
    sources = {"future": episode[time:], "final": episode[-1:], "episode": episode}[strategy]
    for source in sources:
        goal, reward, discount = source.next_obs["achieved_goal"], 0.0, 1.0
        for step in episode[time : time + N]:
            achieved = step.next_obs["achieved_goal"]
            reward += discount * float(env.compute_reward(achieved, goal, {}))
            discount *= GAMMA
            if env.compute_terminated(achieved, goal, {}):
                discount = 0.0
                break
        yield (*goal.astype(np.float32).tolist(), reward, discount)


@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
@pytest.mark.parametrize("task", TASKS)
def test_goals_and_rewards_are_those_of_a_plain_her(task, strategy):
    env, episodes = play(task)
    steps = [step for episode in episodes for step in episode]
    buffer = rp.Buffer(HELD, view=rp.NStep(N, GAMMA))
    state = filled(buffer, jax.tree.map(lambda *x: np.stack(x)[:, None], *steps))

    @jax.jit
    def relabel(state):
        batch = buffer.read(state, rp.Index(0, np.arange(PLAYED - HELD, PLAYED).repeat(DRAWS)))
        options = {"strategy": strategy, "ratio": 1.0, **TASKS[task][1]}
        data = rp.hindsight(buffer, state, KEY, batch, **options).data
        return jnp.column_stack([data.obs["desired_goal"], data.reward, data.discount])

    found = iter(np.array(relabel(state)).reshape(HELD, DRAWS, -1).tolist())
    counts, expected_counts, rewards = [], [], set()
    for episode in [episodes[0][PLAYED - HELD :], *episodes[1:]]:
        for time in range(len(episode)):
            expected = Counter(plain_her(env, episode, time, strategy))
            drawn = Counter(map(tuple, next(found)))
            assert drawn.keys() == expected.keys()
            counts += [drawn[outcome] for outcome in expected]
            expected_counts += [DRAWS * n / expected.total() for n in expected.values()]
            rewards |= {outcome[-2] for outcome in expected}
    assert len(rewards) >= 4
    if strategy != "final":
        assert stats.chisquare(counts, expected_counts, ddof=HELD - 1).pvalue > 1e-3
