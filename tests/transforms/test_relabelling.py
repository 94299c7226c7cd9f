"""Hindsight, on a walk along a line: step t goes from t to t + 1, and the goal was 99."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as rp
from tests.helpers import KEY, episode, filled

pytestmark = pytest.mark.usefixtures("quick_compiles")


def walk(start, end):
    steps = episode(range(start, start + 7), [-1] * 6, end)
    obs, next_obs = (
        {"achieved_goal": x[..., None], "desired_goal": np.full((6, 1, 1), 99, np.float32)}
        for x in (steps.obs, steps.next_obs)
    )
    return steps.replace(obs=obs, next_obs=next_obs)


def reached(achieved, goal):
    return jnp.all(achieved == goal)


def relabelled(view, sampling=(), **options):
    buffer = rp.Buffer(16, view=view)
    state = filled(buffer, walk(0, "terminated"), walk(10, "truncated"))
    options = {"reward_fn": lambda a, g: reached(a, g) - 1.0, "terminated_fn": reached} | options
    batch = buffer.sample(state, KEY, 400, **dict(sampling))
    batch = jax.jit(lambda: rp.hindsight(buffer, state, KEY, batch, **options))()
    return jax.device_get(batch)


def here_goal_there(data):
    np.testing.assert_array_equal(data.obs["desired_goal"], data.next_obs["desired_goal"])
    return (x[..., 0] for x in (*data.obs.values(), data.next_obs["achieved_goal"]))


def test_items():
    data = relabelled(rp.Items(), ratio=0.75).data
    here, goal, there = here_goal_there(data)
    changed = goal != 99
    assert 0.68 < changed.mean() < 0.82
    assert ((goal > here) & (goal // 10 == here // 10))[changed].all()
    np.testing.assert_array_equal(data.reward, (there == goal) - 1)
    np.testing.assert_array_equal(data.terminated, np.where(changed, there == goal, there == 6))


@pytest.mark.parametrize("sarsa", [False, True])
def test_an_nstep_window_stops_at_the_new_goal(sarsa):
    batch = relabelled(rp.NStep(4, 0.9, sarsa=sarsa), {"gamma": 0.5, "horizon": 3}, ratio=1.0)
    data = jax.tree.map(lambda x: x[batch.valid], batch.data)
    here, goal, there = here_goal_there(data)
    longest = np.minimum(3, np.where(sarsa & (here >= 10), 15 - here, 3))
    steps = np.minimum(goal - here, longest).astype(int)
    arrived = here + steps == goal
    np.testing.assert_array_equal(there, here + steps)
    np.testing.assert_array_equal(data.reward, np.array([0, -1, -1.5, -1.75])[steps - arrived])
    np.testing.assert_array_equal(data.discount, np.where(arrived, 0, 0.5**steps))
    if sarsa:
        np.testing.assert_array_equal(data.next_action, np.where(arrived, 0, there % 10 + 1))


def test_without_terminated_fn_the_stored_endings_stand():
    data = relabelled(rp.NStep(2, 1.0), ratio=1.0, terminated_fn=None).data
    here, goal, there = here_goal_there(data)
    np.testing.assert_array_equal(data.discount, there != 6)
    np.testing.assert_array_equal(data.reward, (goal <= there) - (there - here))


def test_a_sequence_ends_at_the_new_goal_and_other_episodes_stay():
    data = relabelled(rp.Sequences(4, time_major=True), ratio=1.0).data
    here, goal, _ = here_goal_there(data)
    time = here[0] + np.arange(4)[:, None]
    same = time % 10 < 6
    np.testing.assert_array_equal(data.valid, ~same | (time < goal[0]))
    np.testing.assert_array_equal(goal, np.where(same, goal[0], 99) * data.valid)
    np.testing.assert_array_equal(data.terminated, same & (time + 1 == goal[0]))


def test_bad_arguments():
    with pytest.raises(ValueError, match="achieved_key="):
        relabelled(rp.Items(), achieved_key="reached")
    with pytest.raises(ValueError, match=r"reward_fn returned shape \(1,\)"):
        relabelled(rp.Items(), reward_fn=lambda a, g: a - g)
