import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as rp
from tests.helpers import EXAMPLE, KEY, at, column, episode, filled

BUFFER = rp.Buffer(8, view=rp.NStep(3, 0.5))


def test_a_time_limit_bootstraps_from_the_final_observation():
    state = filled(BUFFER, episode([10, 11, 12], end="truncated"), episode([20, 21, 22]))
    data = BUFFER.read(state, at(1)).data
    assert (data.obs, data.next_obs, data.discount, data.steps) == (11, 12, 0.5, 1)


def test_terminated_wins_over_truncated():
    data = BUFFER.read(filled(BUFFER, episode([0, 1], end="both")), at(0)).data
    assert data.reward + data.discount * 10 == 1


@pytest.mark.parametrize(
    ("end", "discounts"),
    [("terminated", [0.125, 0, 0, 0]), ("truncated", [0.125, 0.125, 0.25, 0.5])],
)
def test_returns_and_discounts(end, discounts):
    data = BUFFER.read(filled(BUFFER, episode(range(5), [1, 2, 4, 8], end)), at(0, 1, 2, 3)).data
    assert data.reward.tolist() == [3, 6, 8, 8] and data.discount.tolist() == discounts


@pytest.mark.parametrize("order", [(0, 1, 0, 1), (1, 1, 0, 0), (0, 1, 1, 0)])
def test_envs_never_mix_however_adds_interleave(order):
    buffer, seen = rp.Buffer(8, 2, view=rp.NStep(2, 1.0)), [0, 0]
    state = buffer.init(EXAMPLE)
    for env in order:
        t, seen[env] = seen[env], seen[env] + 1
        step = rp.Transition(t, 0, (t + 1) * 100**env, False, False, t + 1)
        state = buffer.add(state, step, mask=np.arange(2) == env)
    assert buffer.read(state, rp.Index([0, 1], 0)).data.reward.tolist() == [3, 300]


def test_gamma_and_horizon_anneal_without_a_new_trace():
    state, traces = filled(BUFFER, episode(range(5), [1, 2, 4, 8])), []

    @jax.jit
    def first_row(gamma, horizon):
        traces.append(1)
        batch = BUFFER.sample(state, KEY, 64, gamma=gamma, horizon=horizon)
        row = jnp.argmin(batch.index.position)
        return jnp.stack(
            [x[row] for x in (batch.data.reward, batch.data.discount, batch.data.next_obs)]
        )

    assert first_row(1.0, 3).tolist() == [7, 1, 3]
    assert first_row(0.25, 2).tolist() == [1.5, 0.0625, 2]
    assert len(traces) == 1


def test_sarsa_with_a_horizon():
    buffer = rp.Buffer(8, view=rp.NStep(3, 0.5, sarsa=True))
    batch = buffer.read(filled(buffer, episode(range(5), end="truncated")), at(0, 2, 3), horizon=2)
    assert batch.data.steps.tolist() == [2, 1, 0] and batch.data.next_action.tolist() == [3, 4, 0]
    assert batch.valid.tolist() == [True, True, False] and batch.weight.tolist() == [1, 1, 0]


def test_an_agent_that_died_stops_earning_and_bootstrapping():
    steps = episode(range(4)).replace(
        reward=np.array([[[1, 1]], [[2, 2]], [[4, np.nan]]], np.float32),
        env_discount=np.array([[[1, 1]], [[1, 0]], [[1, 0]]], np.float32),
        active=np.array([[[1, 1]], [[1, 1]], [[1, 0]]], bool),
    )
    data = BUFFER.read(filled(BUFFER, steps), at(0, 2)).data
    assert data.reward[0].tolist() == [3, 2] and data.discount[0].tolist() == [0.125, 0]
    assert data.active.tolist() == [[True, True], [True, False]]


def test_integer_rewards_are_discounted_as_floats():
    steps = episode(range(3)).replace(reward=column([1, 1]))
    assert BUFFER.read(filled(BUFFER, steps), at(0)).data.reward == 1.5


def test_an_agent_that_is_cut_short_bootstraps_from_its_last_observation():
    steps = episode(range(4)).replace(
        reward=np.array([[[1, 1]], [[2, 9]], [[4, 9]]], np.float32),
        active=np.array([[[1, 1]], [[1, 0]], [[1, 0]]], bool),
    )
    data = BUFFER.read(filled(BUFFER, steps), at(0, 1)).data
    assert data.reward.tolist() == [[1, 1], [4, 0]] and data.next_obs.tolist() == [1, 3]
    assert data.discount[0].tolist() == [0.5, 0.5]


def test_a_pick_outside_its_window_stays_in_its_own_env():
    class Picks(rp.custom.View):
        def read(self, steps):
            return steps.window(2).pick(jnp.array([2, -1])).record(), steps.held

    buffer = rp.Buffer(8, 2)
    state = filled(buffer, np.arange(4)[:, None] + [0, 100])
    assert buffer.read(state, rp.Index([0, 1], 0), view=Picks()).data.tolist() == [1, 100]


@pytest.mark.thorough
@pytest.mark.parametrize("last", [np.nan, np.inf])
def test_a_final_observation_that_is_not_finite_reads_as_0_after_a_termination(last):
    buffer = rp.Buffer(8, view=rp.NStep(2, gamma=0.5))
    state = filled(buffer, episode([0, 1, 2, last], end="terminated"))
    data = buffer.read(state, at(0, 1, 2)).data
    assert (data.reward + data.discount * data.next_obs).tolist() == [2, 1.5, 1]
    assert not np.isfinite(buffer.read(state, at(2), view=rp.Items()).data.next_obs)
    state = filled(buffer, episode([0, last], end="truncated"), episode([4, 5], end="terminated"))
    np.testing.assert_array_equal(buffer.read(state, at(0, 1)).data.next_obs, [last, 5])


def two_agents(obs):
    """Two steps through `obs`, `[3, 2]`. The second agent finishes in the first."""
    discount = np.array([[[1, 0]], [[1, 0]]], np.float32)
    return episode(obs, [[1, 2], [4, 0]]).replace(env_discount=discount)


@pytest.mark.parametrize("n", [1, 2])
def test_a_finished_agents_target_is_its_reward(n):
    buffer = rp.Buffer(8, view=rp.NStep(n, 0.5))
    steps = two_agents([[0, 0], [8, np.nan], [np.inf, np.nan]])
    data = buffer.read(filled(buffer, steps), at(0)).data
    target = data.reward + data.discount * data.next_obs
    assert target.tolist() == [[5 if n == 1 else np.inf, 2]]  # The other's infinity is its own.


def test_a_finished_agents_stored_value_and_next_action_are_not_used():
    buffer = rp.Buffer(8, view=rp.NStep(1, 0.5, sarsa=True))
    steps = two_agents([[0, 0], [8, np.nan], [6, np.nan]])
    data = buffer.read(
        filled(buffer, steps.replace(action=steps.obs, extras=steps.obs)), at(0)
    ).data
    assert data.next_extras.tolist() == data.next_action.tolist() == [[8, 0]]


def test_what_agents_share_reads_as_stored_while_one_bootstraps():
    def observed(x):
        own = np.stack([x] * 3, -1)
        return {"observation": own, "active": x == x, "state": x, "other": own[..., 1, :]}

    buffer, steps = rp.Buffer(8, view=rp.NStep(1)), two_agents([[0, 0], [8, np.nan], [6, np.nan]])
    steps = steps.replace(obs=observed(steps.obs), next_obs=observed(steps.next_obs))
    next_obs = buffer.read(filled(buffer, steps), at(0)).data.next_obs
    assert next_obs["observation"].tolist() == [[[8] * 3, [0] * 3]]
    assert np.isnan(next_obs["state"][0, 1]) and np.isnan(next_obs["other"]).all()
