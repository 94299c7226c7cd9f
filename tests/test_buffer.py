"""Write-back, future steps, splits and mixes."""

import pickle

import jax
import numpy as np
import pytest
from scipy import stats

import jaxreplay as rp
from tests.helpers import KEY, at, column, episode, filled, held

BUFFER = rp.Buffer(40)


@pytest.fixture
def state():
    """Positions 0-9, 10-19 and 20-29 are episodes; the last is still running."""
    ends = "terminated", None, None
    return filled(BUFFER, *(episode(np.arange(11) + 100 * k, end=e) for k, e in enumerate(ends)))


def test_settings_compare_and_hash_by_value():
    def make(depth):
        return rp.Buffer(8, view=rp.NStep(2), frame_stack={"a": rp.FrameStack(depth), "b": None})

    assert len({make(2), make(2), make(3)}) == 2


def test_a_state_pickles_though_its_view_does_not():
    class Doubled(rp.custom.View):
        def read(self, steps):
            return 2 * steps.record(), np.True_

    buffer = rp.Buffer(4, view=Doubled())
    state = filled(buffer, column([5]))
    batch = buffer.sample(state, KEY, 2)
    assert batch.data.tolist() == [10, 10] and batch.valid.tolist() == [True, True]
    assert buffer.size(pickle.loads(pickle.dumps(state))) == 1


def test_write_to_plain_records_takes_any_leaf_and_the_last_duplicate():
    buffer = rp.Buffer(4)
    state = filled(buffer, {"a": column([1, 2]), "b": (np.zeros((2, 1, 50)), column([3, 4]))})
    rows = np.arange(5, 8)
    fields = {"a": rows, "b": {0: np.repeat(rows[:, None], 50, 1)}}
    data = held(buffer, buffer.write(state, at(1, 1, 2), fields))
    assert data == {"a": [1, 6], "b": ([[0] * 50, [6] * 50], [3, 4])}


def test_write_back_along_a_padded_sequence(state):
    batch = BUFFER.read(state, at(8), view=rp.Sequences(4, episodes="pad"))
    index = batch.index[:, None].shift(np.arange(4))
    state = BUFFER.write(state, index, {"action": -batch.data.action}, mask=batch.data.valid)
    assert held(BUFFER, state).action[7:12] == [8, -9, -10, 1, 2]


def test_the_previous_step_of_the_same_episode(state):
    index = at(0, 10, 20, 21)
    batch = BUFFER.read(state, index.shift(-1), same_episode_as=index)
    assert batch.valid.tolist() == [False, False, False, True]
    assert batch.data.obs.tolist() == [0, 0, 0, 200]
    assert not BUFFER.read(state, at(1), same_episode_as=at(1, env=1)).valid


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("start", "options", "chances"),
    [
        (3, {}, [1] * 7),
        (17, {}, [1] * 3),
        (25, {}, [1] * 5),
        (3, {"max_offset": 2}, [1] * 3),
        (5, {"gamma": 0.5}, 0.5 ** np.arange(5)),
        (5, {"gamma": 1.0}, [1] * 5),
        (5, {"gamma": 0.8, "clip": True}, [0.2, 0.16, 0.128, 0.1024, 0.4096]),
        (17, {"max_offset": 5, "clip": True}, [1, 1, 4]),
        (3, {"max_offset": 2, "clip": True}, [1] * 3),
        (17, {"max_offset": 3, "gamma": 0.5, "clip": True}, [8, 4, 2 + 1]),
    ],
)
def test_future_offsets(state, start, options, chances):
    index = at(*[start] * 5000)
    counts = np.bincount(BUFFER.offset(index, BUFFER.future(state, KEY, index, **options)))
    assert len(counts) == len(chances)
    assert stats.chisquare(counts, np.divide(chances, np.sum(chances)) * 5000).pvalue > 1e-3


@pytest.mark.parametrize("options", [{}, {"gamma": 1.0}, {"max_offset": 2**31 - 1}], ids=str)
def test_an_unbounded_future_is_clipped_to_the_last_stored_step(state, options):
    later = BUFFER.future(state, KEY, at(3, 9, 17, 25, 35), clip=True, **options)
    assert later.position.tolist() == [9, 9, 19, 29, 35]


def test_future_with_nowhere_to_go(state):
    index = at(9, 29, 35, 3)
    later = BUFFER.future(state, KEY, index, max_offset=np.array([5, 5, 5, 0]))
    assert later.position.tolist() == [9, 29, 35, 3]
    assert BUFFER.future(state, KEY, index, gamma=0.0).position.tolist() == [9, 29, 35, 3]


@pytest.mark.parametrize("by", ["episode", "step"])
def test_split(state, by):
    rest, out = (x.position.tolist() for x in BUFFER.split(state, KEY, 1 / 3, by=by))
    assert sorted(rest + out) == list(range(30)) and len(out) == 10
    assert (len({position // 10 for position in out}) == 1) == (by == "episode")


@pytest.mark.thorough
def test_a_mix_reaches_every_step_and_priorities_go_home():
    buffer = rp.Buffer(8, sampler=rp.Prioritized(1.0, epsilon=0))
    states = [filled(buffer, column(range(k, k + 8))) for k in (0, 10)]
    batch, source = rp.mix(KEY, *(buffer.sample(state, KEY, 128) for state in states))
    assert set(batch.data.tolist()) == {*range(8), *range(10, 18)} and batch.valid.shape == (256,)
    assert (source == (batch.data >= 10)).all() and 40 < source[:128].sum() < 88
    state = buffer.update_priorities(states[0], batch.index, batch.data + 1.0, mask=source == 0)
    batch = buffer.sample(state, KEY, 128)
    np.testing.assert_allclose(batch.probability, (batch.data + 1) / 36, rtol=1e-5)


@pytest.mark.thorough
def test_a_fraction_takes_that_share_of_random_rows_from_the_first_batch(state):
    view = rp.Sequences(2, time_major=True)
    a, b = (BUFFER.read(state, at(*range(k, k + 8)), view=view) for k in (0, 20))
    mixed = jax.jit(lambda key, fraction: rp.mix(key, a, b, fraction=fraction))
    for fraction, rows in (0.0, 0), (0.3, 2), (0.35, 3), (1.0, 8):
        batch, source = mixed(KEY, fraction)
        assert (source == 0).sum() == rows
        np.testing.assert_array_equal(batch.index.position, np.arange(8) + 20 * source)
        np.testing.assert_array_equal(batch.data.obs[1], np.arange(1, 9) + 200 * source)
    sources = jax.vmap(mixed, (0, None))(jax.random.split(KEY, 2000), 0.25)[1]
    np.testing.assert_allclose(sources.mean(0), 0.75, atol=0.04)
    with pytest.raises(ValueError, match="fraction must be from 0 to 1"):
        rp.mix(KEY, a, b, fraction=1.5)
    with pytest.raises(ValueError, match="two batches of one size"):
        rp.mix(KEY, a, b, a, fraction=0.5)


def test_episode_bounds_stop_at_what_is_held(state):
    state = BUFFER.extend(state, episode(np.arange(14) + 300))  # Positions 0-2 leave.
    first, last = BUFFER.episode_bounds(state, at(2, 3, 9, 10, 25, 42, 43))
    assert first.position.tolist() == [2, 3, 3, 10, 20, 30, 43]
    assert last.position.tolist() == [2, 9, 9, 19, 29, 42, 43]


@pytest.mark.thorough
def test_mix_keeps_time_major_sequences_whole(state):
    view = rp.Sequences(3, time_major=True)
    batch, _ = rp.mix(KEY, *(BUFFER.sample(state, KEY, rows, view=view) for rows in (3, 4)))
    again = BUFFER.read(state, batch.index, view=view)
    assert jax.tree.all(jax.tree.map(np.array_equal, batch.data, again.data))
    with pytest.raises(ValueError, match="same example and view"):
        rp.mix(KEY, batch, BUFFER.sample(state, KEY, 2))
