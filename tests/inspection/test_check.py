"""`check` names causes, warns only where it matters, and `clear_faults` resets it."""

import re
import warnings

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

import jaxreplay as rp
from tests.helpers import at, episode, filled

pytestmark = pytest.mark.usefixtures("quick_compiles")


def advice(buffer, state):
    with warnings.catch_warnings(record=True, action="always") as caught:
        buffer.check(state)
    assert all(x.filename == __file__ for x in caught)
    return [str(x.message) for x in caught]


def episodes(steps, length):
    """Each starts from a new observation."""
    time = np.arange(steps, dtype=np.float32)[:, None]
    obs, ends = time + time // length, time % length == length - 1
    return episode(range(steps + 1)).replace(obs=obs, next_obs=obs + 1, terminated=ends)


def normalised_twice(steps=300):
    return episode(range(steps + 1)).replace(obs=np.arange(steps, dtype=np.float32)[:, None] + 0.01)


@pytest.mark.thorough
@pytest.mark.parametrize("view", [rp.NStep(3), rp.Items()], ids=str)
def test_an_obs_that_differs_from_the_last_next_obs_is_refused(view):
    buffer = rp.Buffer(100, view=view)
    state = filled(buffer, normalised_twice())
    with pytest.raises(ValueError, match=r"obs differs from the last next_obs.*normaliser"):
        buffer.check(state)
    state = buffer.extend(buffer.clear_faults(state), episodes(300, 50))
    assert not advice(buffer, state)


def test_unrelated_steps_that_were_declared_get_no_warning():
    steps, buffer = normalised_twice(), rp.Buffer(100, view=rp.NStep(3))
    assert not advice(buffer, filled(buffer, steps, first=True))
    assert not advice(buffer, filled(buffer, steps.replace(truncated=~steps.truncated)))


@pytest.mark.thorough
@pytest.mark.parametrize("make", [rp.Buffer, rp.Queue])
def test_the_steps_in_which_a_vector_env_only_resets_are_refused(make):
    envs = pytest.importorskip("gymnasium").make_vec("CartPole-v1", 4)
    obs, ended, rows = envs.reset(seed=0)[0].copy(), np.zeros(4, bool), []
    for action in np.random.default_rng(0).integers(2, size=(200, 4)):
        next_obs, reward, terminated, truncated, _ = envs.step(action)
        rows.append((rp.Transition(obs, action, reward, terminated, truncated, next_obs), ended))
        obs, ended = next_obs.copy(), terminated | truncated
    steps, ended = jax.tree.map(lambda *x: np.stack(x), *rows)
    buffer = make(800, 4)
    with pytest.raises(
        ValueError, match=r"final_obs.*NextStep.*only resets.*mask=~ended.*first=ended"
    ):
        buffer.check(filled(buffer, steps))
    assert not advice(buffer, filled(buffer, steps, mask=~ended))
    assert not advice(buffer, filled(buffer, steps, first=ended))
    assert not advice(buffer, filled(buffer, steps.replace(reward=steps.reward + 1)))


def same_step_loop(limit, steps=120):
    """CartPole's steps with what `step` returned as their `next_obs`, and the right `next_obs`."""
    gymnasium = pytest.importorskip("gymnasium")
    options = {"vector_kwargs": {"autoreset_mode": "SameStep"}, "max_episode_steps": limit}
    envs = gymnasium.make_vec("CartPole-v1", 2, "sync", **options)
    obs, rows = envs.reset(seed=0)[0], []
    for action in np.random.default_rng(0).integers(2, size=(steps, 2)):
        next_obs, reward, terminated, truncated, info = envs.step(action)
        final = next_obs.copy()
        for env in np.flatnonzero(terminated | truncated):
            final[env] = info["final_obs"][env]
        rows.append((rp.Transition(obs, action, reward, terminated, truncated, next_obs), final))
        obs = next_obs
    return jax.tree.map(lambda *x: np.stack(x), *rows)


@pytest.mark.thorough
@pytest.mark.parametrize("make", [rp.Buffer, rp.Queue])
@pytest.mark.parametrize("limit", [5, 15, 30])
def test_a_reset_observation_as_the_next_obs_of_a_time_limit_is_named(make, limit):
    (steps, final), buffer = same_step_loop(limit), make(240, 2)
    with pytest.raises(ValueError, match=r"reset observation.*final_obs") as paid:
        buffer.check(filled(buffer, steps))
    assert "mask=" not in str(paid.value) and "first=" not in str(paid.value)
    with pytest.raises(ValueError, match=r"final_obs.*only hides.*NextStep.*mode alone") as sparse:
        buffer.check(filled(buffer, steps.replace(reward=0 * steps.reward)))
    assert "first=" not in str(sparse.value)
    assert not advice(buffer, filled(buffer, steps.replace(next_obs=final)))
    # Nothing bootstraps after a termination, so many loops correct only the time limits.
    corrected = np.where(steps.truncated[..., None], final, steps.next_obs)
    assert not advice(buffer, filled(buffer, steps.replace(next_obs=corrected)))


def test_time_limits_are_judged_apart_from_terminations():
    (steps, final), buffer = same_step_loop(15), rp.Buffer(240, 2)
    assert steps.terminated.any()
    corrected = np.where(steps.terminated[..., None], final, steps.next_obs)
    with pytest.raises(ValueError, match="reset observation"):
        buffer.check(filled(buffer, steps.replace(next_obs=corrected)))


def test_an_agent_that_is_stuck_at_its_start_is_no_sign_of_a_reset_observation():
    stuck, won = episode([0, 0, 0], end="truncated"), episode([0, 1, 2], end="terminated")
    buffer, back = rp.Buffer(100), episode([0, 1, 0], end="truncated")
    assert not advice(buffer, filled(buffer, won, back, *[stuck] * 5))


@pytest.mark.parametrize("value", [0.0, np.inf])
def test_an_observation_that_never_changes_is_no_sign_of_stored_resets(value):
    steps, buffer = episodes(40, 4), rp.Buffer(100)
    obs = {"x": np.full((40, 1, 2), value, np.float32), "none": np.zeros((40, 1, 0), bool)}
    steps = steps.replace(obs=obs, next_obs=obs, reward=steps.terminated * np.float32(1))
    assert not advice(buffer, filled(buffer, steps))


def test_resets_with_no_flag_now_and_then_get_no_warning():
    steps, buffer = episodes(300, 3), rp.Buffer(1000)
    assert not advice(buffer, filled(buffer, steps.replace(terminated=steps.truncated)))


@pytest.mark.thorough
def test_a_small_shortfall_gets_no_warning():
    buffer = rp.Buffer(8000, mean_episode_length=32)
    state = filled(buffer, episodes(20_000, 22))
    assert 7600 < buffer.size(state) < 8000
    assert not advice(buffer, state)


def test_a_large_shortfall_is_measured_and_its_advice_fills_the_buffer():
    buffer, steps = rp.Buffer(8000, mean_episode_length=32), episodes(20_000, 5)
    state = filled(buffer, steps)
    (message,) = advice(buffer, state)
    assert f"is {8000 - buffer.size(state):,} steps (14%) short of its capacity of 8,000" in message
    state = buffer.clear(state)
    assert not advice(buffer, state)
    assert advice(buffer, buffer.extend(state, steps)) == [message]
    length = int(re.search(r"mean_episode_length=(\d+)", message)[1])
    buffer = rp.Buffer(8000, mean_episode_length=length)
    assert length >= 3 and buffer.size(filled(buffer, steps)) == 8000


def test_a_buffer_that_has_filled_again_gets_no_warning():
    buffer = rp.Buffer(1000, mean_episode_length=32)
    assert not advice(buffer, filled(buffer, episodes(2000, 2), episodes(2000, 100)))


@pytest.mark.thorough
@pytest.mark.parametrize("sharded", [False, True])
def test_clear_faults_resets_the_counts_and_keeps_the_steps(sharded):
    buffer = rp.Buffer(8, 2, sampler=rp.Prioritized())
    buffer = buffer.shard(Mesh(jax.devices()[:2], "x"), "x") if sharded else buffer
    state = filled(buffer, np.arange(6).reshape(3, 2))
    state = jax.jit(buffer.add)(state, np.arange(2), env_ids=np.array([5, 7]))
    state = buffer.update_priorities(state, at(0, 1), np.array([np.nan, 2]))
    with pytest.raises(ValueError, match=r"2 steps were left out.*1 priorities.*clear_faults"):
        buffer.check(state)
    state = jax.jit(buffer.clear_faults)(state)
    assert not advice(buffer, state) and buffer.stats(state)["faults"] == 0
    assert buffer.size(state) == 6 and buffer.priorities(state, at(1))[0] == pytest.approx(2)
