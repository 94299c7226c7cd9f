"""`minibatches` and `flatten`."""

from functools import partial

import jax
import numpy as np
import pytest

from jaxreplay import Trajectory
from jaxreplay.onpolicy.batching import flatten, minibatches

KEY = jax.random.key(0)


def labelled(steps=7, envs=4, agents=3):
    """Each obs is its own (time, env, agent), so a row tells where it came from."""
    obs = np.stack(np.indices((steps, envs, agents)), axis=-1)
    time, env = obs[:, :, 0, 0], obs[:, :, 0, 1]
    shared = obs[:, :, :1, :2]
    return Trajectory(obs, None, obs.sum(-1), time == 2, env == 1, None, {"state": shared})


def epoch(tree, key=KEY, **settings):
    return jax.device_get(jax.jit(partial(minibatches, **settings))(key, tree))


def assert_rows_are_whole(steps):
    time, env = steps.obs[..., 0], steps.obs[..., 1]
    np.testing.assert_array_equal(steps.reward, steps.obs.sum(-1))
    np.testing.assert_array_equal(steps.terminated, time == 2)
    np.testing.assert_array_equal(steps.truncated, env == 1)
    np.testing.assert_array_equal(steps.extras["state"], steps.obs[..., :2])


@pytest.mark.parametrize(
    ("size", "shape"), [({"num_minibatches": 4}, (4, 21)), ({"batch_size": 16}, (5, 16))]
)
def test_an_epoch_uses_no_item_twice_and_keeps_rows_whole(size, shape):
    steps = epoch(labelled(), batch_axes=3, **size)
    assert steps.obs.shape == (*shape, 3)
    assert len(np.unique(steps.obs.reshape(-1, 3), axis=0)) == np.prod(shape)
    assert_rows_are_whole(steps)


def test_each_item_is_as_likely_in_each_place_or_dropped():
    draw = jax.vmap(lambda key: minibatches(key, np.arange(5), batch_size=2))
    drawn = np.asarray(jax.jit(draw)(jax.random.split(KEY, 5000))).reshape(-1, 4)
    for place in drawn.T:
        np.testing.assert_allclose(np.bincount(place) / 5000, 0.2, atol=0.025)


@pytest.mark.parametrize("time_major", [True, False])
def test_chunks_keep_time_in_order(time_major):
    steps = labelled().with_time_major(time_major)
    steps, beside = epoch((steps, steps.reward), num_minibatches=2, batch_axes=3, chunk_length=3)
    assert steps.time_major
    assert steps.obs.shape == (2, 3, 12, 3)
    assert (np.diff(steps.obs, axis=1) == [1, 0, 0]).all()
    starts = steps.obs[:, 0].reshape(-1, 3)
    assert len(np.unique(starts, axis=0)) == 24
    assert set(starts[:, 0]) == {0, 3}
    assert_rows_are_whole(steps)
    np.testing.assert_array_equal(beside, steps.reward)


def test_flatten_merges_in_order_and_broadcasts():
    steps = labelled()
    np.testing.assert_array_equal(flatten(steps).obs, steps.obs.reshape(28, 3, 3))
    flat = flatten(steps, batch_axes=3)
    np.testing.assert_array_equal(flat.obs, steps.obs.reshape(84, 3))
    assert_rows_are_whole(flat)


X, STEPS = np.zeros((6, 2)), labelled(4, 4)


@pytest.mark.parametrize(
    ("tree", "settings", "message"),
    [
        (X, {}, "neither"),
        (X, {"batch_size": 2, "num_minibatches": 3}, "both"),
        (X, {"num_minibatches": 7}, "num_minibatches is 7, but there are only 6 items"),
        (X, {"batch_size": 13, "batch_axes": 2}, "only 12 items"),
        (X, {"batch_size": 0}, "at least 1"),
        (X, {"batch_size": 1, "batch_axes": 3}, "no leaf of tree has more than 2 axes"),
        ({}, {"batch_size": 1}, "tree of arrays"),
        ({"a": X, "b": X[:1]}, {"batch_size": 1}, r"tree\['b'\] has shape \(1, 2\)"),
        ((X, np.zeros((6, 5))), {"batch_size": 1, "batch_axes": 2}, "agree on axis 1"),
        (X, {"batch_size": 1, "chunk_length": 7}, "only 6 steps"),
        (STEPS.with_time_major(False), {"batch_size": 1, "chunk_length": 2}, "batch_axes=2"),
        ((STEPS, STEPS.with_time_major(False)), {"batch_size": 1, "chunk_length": 2}, "one layout"),
    ],
)
def test_minibatches_names_a_mistake(tree, settings, message):
    with pytest.raises(ValueError, match=message):
        minibatches(KEY, tree, **settings)


@pytest.mark.thorough
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [(), (1,), (3,), (5,), (4, 2), (3, 18), (1, 5)], ids=str)
def test_each_agents_row_gets_the_state_of_its_env(size):
    """Even if the state's first axis happens to be as long as that of the three agents."""
    env = np.arange(8).reshape(4, 2)
    own, offsets = np.repeat(env[..., None], 3, -1), np.arange(np.prod(size)).reshape(size)
    obs = {"observation": own, "active": own >= 0, "state": np.add.outer(100 * env, offsets)}
    steps = Trajectory(obs, own, own, env < 0, env < 0, obs)
    flat, _ = flatten((steps, own), batch_axes=3)
    epoch = minibatches(jax.random.key(0), steps, batch_size=6, batch_axes=3)
    for rows in flat.obs, epoch.next_obs, flatten(obs, batch_axes=3):
        expected = np.add.outer(100 * np.asarray(rows["observation"]), offsets)
        np.testing.assert_array_equal(rows["state"], expected)
        assert rows["state"].shape == expected.shape
    assert flatten(steps).obs["state"].shape == (8, *size)


@pytest.mark.thorough
def test_a_time_major_trajectory_is_shuffled_by_steps():
    step, key = np.arange(32 * 8).reshape(32, 8), jax.random.key(0)
    steps = Trajectory(step, step, step, step < 0, step < 0, step)
    epoch, extra = minibatches(key, (steps, step), num_minibatches=4)
    assert epoch.obs.shape == (4, 64) and (epoch.obs == extra).all()
    assert sorted(epoch.obs.ravel().tolist()) == list(range(256))
    assert minibatches(key, flatten(steps), num_minibatches=4).obs.shape == (4, 64)
    sequences = minibatches(key, steps.with_time_major(False), num_minibatches=4)
    assert sequences.obs.shape == (4, 2, 32) and (np.diff(sequences.obs) == 8).all()
    with pytest.raises(ValueError, match="would shuffle slices of time"):
        minibatches(key, steps, num_minibatches=4, batch_axes=1)


def test_a_leaf_may_be_anything_that_is_like_an_array():
    rows = minibatches(jax.random.key(0), range(8), batch_size=2)
    assert sorted(rows.ravel().tolist()) == list(range(8))
    assert flatten(memoryview(np.ones((2, 3), np.float32))).tolist() == [1] * 6
