"""What the rings hold, in small literal cases."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as rp
from jaxreplay.backend.versions import enable_x64
from tests.helpers import EXAMPLE, KEY, at, column, episode, filled, held, starting_at


@pytest.mark.parametrize(("count", "expected"), [(8, range(8)), (11, range(3, 11))])
def test_one_extend_keeps_the_newest(count, expected):
    buffer = rp.Buffer(8)
    assert held(buffer, filled(buffer, column(range(count)))) == list(expected)


def test_sizes_grow_to_the_capacity():
    buffer, sizes = rp.Buffer(12, 3), []
    state = buffer.init(0)
    for step in range(5):
        state = buffer.add(state, np.full(3, step))
        sizes.append(int(buffer.size(state)))
    assert sizes == [3, 6, 9, 12, 12]


def test_capacity_rounds_up_per_env():
    buffer = rp.Buffer(10, 4)
    assert buffer.sizes(filled(buffer, np.zeros((9, 4)))).tolist() == [3] * 4


def test_arrays_changed_in_place_are_stored_as_they_were():
    buffer, obs = rp.Buffer(4), np.ones((1, 4096), np.float32)
    state = buffer.init({"obs": obs[0]})
    for value in (1, 2):
        obs[:] = value
        state = buffer.add(state, {"obs": obs})
    obs[:] = 3
    assert [set(row) for row in held(buffer, state)["obs"]] == [{1}, {2}]


@pytest.mark.thorough
@pytest.mark.parametrize("size", [1, 40], ids=["packed", "apart"])
def test_every_dtype_comes_back_bit_for_bit(size):
    nan = np.array([0x7FC12345], np.uint32).view(np.float32)[0]
    values = [np.uint8(255), np.int8(-128), np.int32(16777217), np.bool_(True), nan]
    values += [
        np.float32(-0.0),
        np.float32(1e-45),
        np.float16(np.nan),
        jnp.bfloat16.dtype.type(0.1),
    ]
    tree = [np.full((1, 1, size), value) for value in values] + [np.zeros((1, 1, 0), np.float32)]
    no = np.zeros((1, 1), bool)
    step = rp.Transition(tree, tree, np.ones((1, 1)), no, no, tree)
    buffer = rp.Buffer(2)
    data = buffer.read(filled(buffer, step), at(0)).data
    for got, wanted in zip(data.obs + data.action + data.next_obs, tree * 3, strict=True):
        assert got.dtype == wanted.dtype and np.array(got).tobytes() == wanted.tobytes()


def test_an_observation_with_nan_continues_its_episode():
    buffer = rp.Buffer(4, view=rp.NStep(2))
    assert buffer.read(filled(buffer, episode([0, np.nan, 2])), at(0)).data.steps == 2


@pytest.mark.thorough
def test_64_bit_leaves_keep_their_width_when_jax_does():
    with enable_x64():
        buffer = rp.Buffer(80, view=rp.NStep(2, 1.0), sampler=rp.Prioritized())
        steps = episode([0, 1, 2]).replace(action=column([2**40, 1], np.int64))
        state = filled(buffer, steps.replace(reward=column([1e-12, 1], np.float64)))
        state = buffer.update_priorities(state, at(1), np.zeros(1))
        data = buffer.sample(state, KEY, 1).data
        assert data.action[0] == 2**40 and data.reward[0] == 1 + 1e-12


def test_read_all_is_oldest_first_for_any_envs_and_either_layout():
    buffer = rp.Buffer(6, 2)
    mask = np.array([[True, True]] + [[True, False]] * 3)
    state = filled(buffer, np.arange(1, 9).reshape(4, 2), mask=mask)
    batch = buffer.read_all(state)
    assert batch.data.tolist() == [[3, 5, 7], [2, 0, 0]]
    assert batch.valid.tolist() == [[True] * 3, [True, False, False]]
    assert batch.index.position[batch.valid].tolist() == [1, 2, 3, 0]
    assert buffer.read_all(state, env_ids=[1], time_major=True).data.tolist() == [[2], [0], [0]]


@pytest.mark.parametrize("time_major", [False, True])
def test_a_reset_with_no_flag_is_a_truncation_in_a_trajectory_only(time_major):
    buffer = rp.Buffer(4)
    state = filled(buffer, episode([0, 1, 2]), episode([10, 11, 12]))
    assert held(buffer, state).truncated == [False] * 4
    steps = buffer.read_all(state, trajectory=True, time_major=time_major).data
    assert steps.time_major == time_major
    assert steps.with_time_major(False).truncated.tolist() == [[False, True, False, False]]
    assert steps.with_time_major(False).first.tolist() == [[True, False, True, False]]


@pytest.mark.parametrize("time_major", [False, True])
def test_extend_honours_a_trajectory(time_major):
    steps = rp.Trajectory(
        **vars(episode([0, 1, 2, 3])), valid=column([1, 1, 0], bool), first=column([1, 1, 0], bool)
    )
    buffer = rp.Buffer(4, view=rp.NStep(2))
    state = buffer.extend(buffer.init(EXAMPLE), steps.with_time_major(time_major))
    assert buffer.read(state, at(0, 1, 2)).data.steps.tolist() == [1, 1, 0]


@pytest.mark.thorough
def test_positions_wrap_at_2_to_the_31():
    buffer = rp.Buffer(5, view=rp.NStep(3, 1.0))
    state = starting_at(buffer.init(EXAMPLE), 2**31 - 2)
    state = buffer.extend(state, episode(range(5), [1, 2, 4, 8]))
    first, newest = at(2**31 - 2), buffer.newest(state)
    assert newest.position == 1 and first.shift(3).position == 1
    assert newest.shift(-3).position == 2**31 - 2
    assert buffer.offset(first, newest) == 3 and buffer.offset(newest, first) == -3
    assert buffer.read(state, first).data.reward == 7
    later = buffer.future(state, KEY, first.shift(np.zeros(64, int)))
    assert set(buffer.offset(first, later).tolist()) == {0, 1, 2, 3}


def test_clear_keeps_positions_and_makes_indices_stale():
    buffer = rp.Buffer(8)
    state = buffer.extend(buffer.clear(filled(buffer, column([1, 2]))), column([3, 4]))
    assert buffer.read(state, at(0, 1, 2, 3, 4)).data.tolist() == [0, 0, 3, 4, 0]


def test_an_empty_block_changes_nothing():
    buffer = rp.Buffer(8)
    state = buffer.extend(filled(buffer, column([1, 2])), column([]))
    assert held(buffer, buffer.add(state, np.zeros(0, int), env_ids=[])) == [1, 2]


def test_nbytes_is_what_init_takes():
    buffer = rp.Buffer(1000, 4, view=rp.Episodes(5), sampler=rp.Prioritized(normalize="buffer"))
    assert buffer.nbytes(EXAMPLE) == sum(x.nbytes for x in jax.tree.leaves(buffer.init(EXAMPLE)))


def test_wide_rows_keep_every_bit_pattern_and_skip_masked_steps():
    """They are enough for a CPU to copy them one by one, and would be signalling NaNs as floats."""
    words = np.random.default_rng(0).integers(2**32, size=(8, 2, 2**14), dtype=np.uint32)
    words[..., :3] = 0x7F800001, 0x80000000, 1
    buffer, mask = rp.Buffer(16, 2), np.arange(16).reshape(8, 2) % 3 > 0
    state = buffer.extend(buffer.init(words[0, 0]), words, mask=mask)
    for env, rows in enumerate(np.asarray(buffer.read_all(state).data)):
        np.testing.assert_array_equal(rows[:5], words[mask[:, env], env])
