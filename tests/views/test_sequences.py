import dataclasses

import jax
import numpy as np
import pytest

import jaxreplay as rp
from tests.helpers import KEY, at, column, episode, filled

pytestmark = pytest.mark.usefixtures("quick_compiles")
both_samplers = pytest.mark.parametrize("sampler", [rp.Uniform(), rp.Prioritized()], ids=str)


@both_samplers
def test_no_window_joins_the_newest_and_the_oldest(sampler):
    buffer = rp.Buffer(5, view=rp.Sequences(3), sampler=sampler)
    batch = buffer.sample(filled(buffer, *(column([k]) for k in range(7))), KEY, 3000)
    windows, counts = np.unique(batch.data, axis=0, return_counts=True)
    assert windows.tolist() == [[2, 3, 4], [3, 4, 5], [4, 5, 6]] and counts.min() > 900
    np.testing.assert_allclose(batch.probability, 1 / 3, rtol=1e-6)


@pytest.mark.thorough
@both_samplers
def test_within_an_episode_after_wrapping(sampler):
    buffer = rp.Buffer(8, view=rp.Sequences(3, episodes="within"), sampler=sampler)
    episodes = episode(range(7), end="terminated"), episode(range(10, 17), end="terminated")
    starts = buffer.sample(filled(buffer, *episodes), KEY, 200).data.obs[:, 0]
    assert set(starts.tolist()) == {10, 11, 12, 13}


@both_samplers
def test_strides_survive_wrapping(sampler):
    buffer = rp.Buffer(18, view=rp.Sequences(4, stride=4), sampler=sampler)
    state = filled(buffer, *(column(range(k, k + 9)) for k in range(0, 45, 9)))
    assert set(buffer.sample(state, KEY, 200).data[:, 0].tolist()) == {28, 32, 36, 40}


def test_one_time_major_sequence_from_each_env():
    buffer = rp.Buffer(30, 3, view=rp.Sequences(4, time_major=True))
    batch = buffer.sample(filled(buffer, np.arange(30).reshape(10, 3)), KEY, 3, per_env=True)
    assert batch.index.env.tolist() == [0, 1, 2]
    expected = (np.array(batch.index.position) + np.arange(4)[:, None]) * 3 + np.arange(3)
    np.testing.assert_array_equal(batch.data, expected)


def test_a_view_at_sample_draws_its_own_steps():
    buffer = rp.Buffer(8, view=rp.Episodes(9))
    state = filled(buffer, episode(range(6)))
    assert not buffer.can_sample(state)
    batch = buffer.sample(state, KEY, 100, view=rp.Sequences(4))
    assert set(batch.index.position.tolist()) == {0, 1} and batch.data.valid.all()


def test_read_keeps_any_index_shape():
    buffer = rp.Buffer(8)
    index = at(0, 2)[:, None].shift(np.arange(3))
    view = rp.Sequences(2, time_major=True)
    data = buffer.read(filled(buffer, column(range(10, 18))), index, view=view).data
    assert data.tolist() == [[[10, 11, 12], [12, 13, 14]], [[11, 12, 13], [13, 14, 15]]]


@pytest.mark.thorough
@both_samplers
def test_a_users_view_gets_its_own_starts(sampler):
    @dataclasses.dataclass(frozen=True)
    class Pairs(rp.custom.View):
        starts = rp.custom.Starts(2, within=True)

        def read(self, steps):
            return (steps.field("obs"), steps.shift(1).field("obs")), steps.held

    buffer = rp.Buffer(8, view=Pairs(), sampler=sampler)
    a, b = buffer.sample(filled(buffer, episode([0, 1, 2]), episode([5, 6, 7])), KEY, 50).data
    assert set(zip(a.tolist(), b.tolist(), strict=True)) == {(0, 1), (5, 6)}


@pytest.mark.thorough
@pytest.mark.parametrize("time_major", [False, True])
def test_the_last_step_that_fits_of_a_longer_episode_is_truncated(time_major):
    buffer = rp.Buffer(32, view=rp.Episodes(4, time_major=time_major))
    episodes = (episode(range(steps + 1), end="terminated") for steps in (10, 4, 3))
    data = buffer.read(filled(buffer, *episodes), at(0, 10, 14)).data.with_time_major(False)
    assert data.truncated.tolist() == [[0, 0, 0, 1], [0, 0, 0, 0], [0, 0, 0, 0]]
    assert data.terminated.tolist() == [[0, 0, 0, 0], [0, 0, 0, 1], [0, 0, 1, 0]]


@pytest.mark.thorough
@pytest.mark.parametrize("view", [rp.Sequences(3, burn_in=1), rp.Episodes(4)], ids=str)
def test_next_obs_can_be_left_out(view, tmp_path):
    buffer = rp.Buffer(32, view=dataclasses.replace(view, next_obs=False))
    state = filled(buffer, episode(range(6), end="terminated"), episode(range(10, 14)))
    batch = buffer.sample(state, jax.random.key(0), 8)
    whole = buffer.read(state, batch.index, view=view).data
    assert batch.data.next_obs is None
    jax.tree.map(np.testing.assert_array_equal, batch.data, whole.replace(next_obs=None))
    rp.save(tmp_path, buffer, state)
    assert rp.load(tmp_path)[0] == buffer
    with pytest.raises(ValueError, match="sample with next_obs=True"):
        rp.hindsight(buffer, state, jax.random.key(0), batch, reward_fn=np.equal)
