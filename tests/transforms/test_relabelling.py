"""Hindsight, on a walk along a line: step t goes from t to t + 1, and the goal was 99."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as rp
from tests.helpers import KEY, at, episode, filled, quick_for, starting_at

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


def flat(steps):
    """With observations of [achieved, goal]."""
    obs, next_obs = (np.concatenate([*x.values()], -1) for x in (steps.obs, steps.next_obs))
    return steps.replace(obs=obs, next_obs=next_obs)


FLAT = {"achieved_fn": lambda obs: obs[:1], "with_goal_fn": lambda obs, goal: obs.at[1:].set(goal)}


def relabelled(view, sampling=(), change=lambda steps: steps, **options):
    buffer = rp.Buffer(16, view=view)
    state = filled(buffer, change(walk(0, "terminated")), change(walk(10, "truncated")))
    options = {"reward_fn": lambda a, g: reached(a, g) - 1.0, "terminated_fn": reached} | options
    batch = buffer.sample(state, KEY, 400, **dict(sampling))
    batch = jax.jit(lambda: rp.hindsight(buffer, state, KEY, batch, **options))()
    return jax.device_get(batch)


def here_goal_there(data):
    np.testing.assert_array_equal(data.obs["desired_goal"], data.next_obs["desired_goal"])
    return (x[..., 0] for x in (*data.obs.values(), data.next_obs["achieved_goal"]))


@pytest.mark.thorough
def test_items():
    data = relabelled(rp.Items(), ratio=0.75).data
    here, goal, there = here_goal_there(data)
    changed = goal != 99
    assert 0.68 < changed.mean() < 0.82
    assert ((goal > here) & (goal // 10 == here // 10))[changed].all()
    np.testing.assert_array_equal(data.reward, (there == goal) - 1)
    np.testing.assert_array_equal(data.terminated, np.where(changed, there == goal, there == 6))


@pytest.mark.thorough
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


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("strategy", "goals"),
    [
        ("future", [{4, 5, 6}, {6}, {13, 14, 15, 16}, {22, 23}, {0}]),
        ("final", [{6}, {6}, {16}, {23}, {0}]),
        ("episode", [{3, 4, 5, 6}, {3, 4, 5, 6}, {11, 12, 13, 14, 15, 16}, {21, 22, 23}, {0}]),
    ],
)
def test_a_strategy_picks_among_the_held_steps_of_the_episode(strategy, goals):
    """Two steps are overwritten, the last episode goes on, and the positions wrap around."""
    buffer, start = rp.Buffer(13), 2**31 - 4
    unfinished = jax.tree.map(lambda x: x[:3], walk(20, None))
    state = starting_at(buffer.init(jax.tree.map(lambda x: x[0, 0], unfinished)), start)
    for steps in walk(0, "terminated"), walk(10, "truncated"), unfinished:
        state = buffer.extend(state, steps)

    @jax.jit
    def relabel(state):
        batch = buffer.read(state, at(*np.repeat([3, 5, 8, 13, 1], 100)).shift(start))
        return rp.hindsight(
            buffer, state, KEY, batch, reward_fn=reached, ratio=1.0, strategy=strategy
        )

    found = np.reshape(relabel(state).data.obs["desired_goal"], (5, 100))
    assert [set(row.tolist()) for row in found] == goals


@pytest.mark.thorough
@pytest.mark.parametrize(
    "view",
    quick_for([rp.NStep(3), rp.Items(), rp.Sequences(3, burn_in=1), rp.Episodes(7)], 0),
    ids=str,
)
def test_flat_observations_are_relabelled_as_dicts_are(view):
    found, expected = relabelled(view, change=flat, **FLAT), relabelled(view)
    assert 0.1 < np.isin(found.data.obs[..., 1], [0, 99]).mean() < 0.8
    jax.tree.map(np.testing.assert_array_equal, found, expected.replace(data=flat(expected.data)))


def test_a_with_goal_fn_may_assign_to_its_dict():
    def with_goal(obs, goal):
        obs["desired_goal"] = goal
        return obs

    found, expected = relabelled(rp.Items(), with_goal_fn=with_goal), relabelled(rp.Items())
    jax.tree.map(np.testing.assert_array_equal, found, expected)


def costly(steps):
    return steps.replace(extras={"cost": np.full((6, 1), 0.25, np.float32)})


def test_a_reached_goal_pays_less_the_cost_in_the_steps_extras():
    data = relabelled(
        rp.Items(),
        change=costly,
        ratio=1.0,
        with_step=True,
        reward_fn=lambda achieved, goal, step: reached(achieved, goal) - step.extras["cost"],
        terminated_fn=lambda achieved, goal, step: step.action == 2,
    ).data
    _, goal, there = here_goal_there(data)
    assert set(data.reward) == {0.75, -0.25}
    np.testing.assert_array_equal(data.reward, np.where(there == goal, 0.75, -0.25))
    np.testing.assert_array_equal(data.terminated, data.action == 2)


def test_each_step_of_a_window_is_passed_as_it_was_stored():
    def reward_fn(achieved, goal, step):
        return step.action + 100 * step.next_obs["desired_goal"][0] + step.reward

    options = {"reward_fn": reward_fn, "terminated_fn": None, "with_step": True, "ratio": 1.0}
    data = relabelled(rp.NStep(2, 1.0), **options).data
    own = data.action + 9900 - 1
    np.testing.assert_array_equal(data.reward, np.where(data.steps == 2, 2 * own + 1, own))


def whole_numbers(steps):
    steps = flat(steps)
    return steps.replace(obs=steps.obs.astype(np.int32), next_obs=steps.next_obs.astype(np.int32))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"achieved_key": "reached"}, "entry 'reached'.*achieved_key="),
        ({"change": flat}, r"has shape \(2,\).*pass achieved_fn"),
        ({"change": flat, "achieved_fn": FLAT["achieved_fn"]}, "pass with_goal_fn"),
        ({**FLAT, "achieved_key": "x"}, "achieved_fn replaces achieved_key"),
        ({**FLAT, "desired_key": "x"}, "with_goal_fn replaces desired_key"),
        ({"achieved_fn": lambda obs: None}, "achieved_fn returned None"),
        ({"achieved_fn": lambda obs: obs["achieved_goal"][0]}, r"achieved goal has shape \(\)"),
        ({"with_goal_fn": lambda obs, goal: goal}, r"with_goal_fn returned shape \(1,\)"),
        ({"with_goal_fn": lambda obs, goal: None}, "with_goal_fn returned None"),
        (
            {**FLAT, "change": whole_numbers, "with_goal_fn": lambda obs, goal: obs / 2},
            "with_goal_fn returned float32, but must fit the int32",
        ),
        ({"reward_fn": lambda a, g: a - g}, r"reward_fn returned shape \(1,\)"),
        ({"reward_fn": lambda a, g: np.linalg.norm(a - g)}, "reward_fn must be JAX code"),
        ({"terminated_fn": lambda a, g: bool(a[0] == g[0])}, "terminated_fn must be JAX code"),
        ({"terminated_fn": lambda a, g: a[0]}, "terminated_fn returned float32"),
        (
            {"reward_fn": lambda a, g, step: 0.0},
            r"reward_fn must take \(achieved, goal\).*with_step",
        ),
        ({"with_step": True}, r"terminated_fn must take \(achieved, goal, step\)"),
        ({"reward_fn": lambda a, g: len(3)}, "^object of type 'int' has no len"),
        ({"strategy": "random"}, "strategy must be one of 'future', 'final', 'episode'"),
        ({"strategy": "final", "max_offset": 3}, "max_offset limits only the strategy 'future'"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        relabelled(rp.Items(), **options)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("own", "view"),
    [(rp.NStep(1), rp.NStep(3)), (rp.Sequences(5), rp.Sequences(3, burn_in=2))],
    ids=str,
)
def test_a_batch_knows_the_view_that_it_was_sampled_with(own, view):
    batch = relabelled(own, {"view": view}, ratio=1.0)
    jax.tree.map(np.testing.assert_array_equal, batch, relabelled(view, ratio=1.0))
    start = batch.data.obs["desired_goal"].reshape(400, -1)[:, -batch.window.start]
    assert (start != 99).all()


@pytest.mark.thorough
def test_batches_of_different_n_are_mixed_and_then_relabelled():
    buffer = rp.Buffer(16, view=rp.NStep(1))
    state = filled(buffer, walk(0, "truncated"))
    batches = (buffer.read(state, at(0, 1), view=rp.NStep(n)) for n in (1, 3))
    mixed, source = rp.mix(KEY, *batches)
    options = {"reward_fn": reached, "ratio": 1.0, "view": rp.NStep(3)}
    data = rp.hindsight(buffer, state, KEY, mixed, **options).data
    assert (data.obs["desired_goal"] != 99).all() and (data.steps == 1 + 2 * source).all()


@pytest.mark.parametrize("view", [rp.Items(), rp.NStep(1)], ids=str)
def test_a_mixed_batch_is_refused_since_its_rows_may_be_of_another_state(view):
    buffer = rp.Buffer(16, view=view)
    states = [filled(buffer, walk(start, "truncated")) for start in (0, 10)]
    mixed, _ = rp.mix(KEY, *(buffer.read(state, at(1)) for state in states))
    with pytest.raises(ValueError, match="Relabel each batch before you mix"):
        rp.hindsight(buffer, states[0], KEY, mixed, reward_fn=reached)


@pytest.mark.thorough
def test_a_batch_whose_layout_is_unknown_is_refused():
    buffer = rp.Buffer(16, view=rp.Sequences(3))
    state = filled(buffer, walk(0, "truncated"))
    batch = buffer.read(state, at(1))
    mixed, _ = rp.mix(KEY, batch, buffer.read(state, at(1), view=rp.Sequences(2, burn_in=1)))
    with pytest.raises(ValueError, match="as view="):
        rp.hindsight(buffer, state, KEY, mixed, reward_fn=reached)
    cut = batch.replace(data=jax.tree.map(lambda x: x[:, 1:], batch.data))
    with pytest.raises(ValueError, match="sequences of 2 steps, but its view gives 3"):
        rp.hindsight(buffer, state, KEY, cut, reward_fn=reached)
    own = batch.replace(window=None)
    new = rp.hindsight(buffer, state, KEY, own, reward_fn=reached, ratio=1.0, view=buffer.view)
    assert (new.data.obs["desired_goal"] != 99).all()


def test_from_python_it_sees_new_values_that_the_reward_closes_over():
    buffer, bonus = rp.Buffer(16), [0.0]
    state = filled(buffer, walk(0, "terminated"))
    batch = buffer.sample(state, KEY, 8)

    def reward(achieved, goal):
        return 0 * achieved[0] + bonus[0]

    for bonus[0] in (1.0, 2.0):
        data = rp.hindsight(buffer, state, KEY, batch, reward_fn=reward, ratio=1.0).data
        assert data.reward.tolist() == [bonus[0]] * 8
