"""Hidden steps, and draws among the newest. The list model has them under every view."""

import jax
import numpy as np
import pytest

import jaxreplay as rp
from jaxreplay.core.base import setup_of
from tests.helpers import EXAMPLE, KEY, at, column, episode, filled, quick_for

pytestmark = pytest.mark.usefixtures("quick_compiles")
MASKABLE, PRIORITIZED = rp.Uniform(maskable=True), rp.Prioritized(normalize=None)
both_samplers = pytest.mark.parametrize("sampler", [MASKABLE, PRIORITIZED], ids=str)


def drawn(buffer, state, **options):
    batch = jax.device_get(buffer.sample(state, KEY, 400, **options))
    return set(batch.data[batch.valid].tolist())


def with_hidden_evens(sampler):
    buffer, numbers = rp.Buffer(6, sampler=sampler), column(range(6))
    return buffer, filled(buffer, numbers, priority=0.3 + numbers, drawable=numbers % 2 == 1)


@pytest.mark.thorough
@both_samplers
def test_a_hidden_step_is_held_and_read_but_not_drawn(sampler):
    buffer, state = with_hidden_evens(sampler)
    assert drawn(buffer, state) == {1, 3, 5} and buffer.num_drawable(state) == 3
    assert buffer.read(state, at(2)).data == 2 and buffer.size(state) == 6
    assert buffer.can_sample(state, 3) and not buffer.can_sample(state, 4)

    state = buffer.set_drawable(state, at(0, 0, 1, 1, 9), [False, True, True, False, False])
    assert drawn(buffer, state) == {0, 3, 5} and buffer.num_drawable(state) == 3
    state = buffer.extend(state, column([6, 7]))  # A hidden step's slot does not hide the next.
    assert drawn(buffer, state) == {3, 5, 6, 7} and buffer.num_drawable(state) == 4


def test_a_hidden_step_keeps_its_priority_and_takes_a_new_one():
    buffer = rp.Buffer(6, sampler=PRIORITIZED)
    state, every = filled(buffer, column(range(6)), priority=column(range(6)) / 7), at(*range(6))
    before = buffer.priorities(state, every).tolist()
    state = buffer.set_drawable(state, every, np.arange(6) == 5)
    assert buffer.priorities(state, every).tolist() == before
    state = buffer.update_priorities(state, every, np.full(6, 9.0))
    assert drawn(buffer, state) == {5}
    np.testing.assert_allclose(buffer.priorities(state, every), 9, rtol=1e-5)


@both_samplers
@pytest.mark.parametrize("how", quick_for(["set_drawable", "add"], 0))
def test_with_every_step_hidden_it_is_as_if_empty(sampler, how):
    buffer, state = with_hidden_evens(sampler)
    buffer.sample(state, KEY, 400)  # What this found out must not be trusted afterwards.
    if how == "add":
        state = buffer.extend(state, column(range(6)), drawable=False)
    else:
        state = buffer.set_drawable(state, at(1, 3, 5), False)
    assert not buffer.can_sample(state)
    with pytest.raises(ValueError, match=r"nothing to sample.*6 are hidden"):
        buffer.sample(state, KEY, 400)
    batch = jax.jit(lambda state: buffer.sample(state, KEY, 4))(state)
    assert not (batch.valid.any() or batch.weight.any() or batch.data.any())


@both_samplers
def test_another_sampler_gives_no_hidden_step(sampler):
    buffer, state = with_hidden_evens(sampler)
    batch = buffer.sample(state, KEY, 400, sampler=rp.Uniform(), newest=4)
    assert set(batch.data[batch.valid].tolist()) == {3, 5}
    assert batch.valid.all() == (sampler is MASKABLE)
    assert ((batch.weight > 0) == batch.valid).all()
    state = buffer.set_drawable(state, at(1, 3, 5), False)
    with pytest.raises(ValueError, match="nothing to sample"):
        buffer.sample(state, KEY, 400, sampler=rp.Uniform(), newest=4)


def test_a_sampler_that_cannot_hide_says_which_can():
    buffer = rp.Buffer(6)
    state = filled(buffer, column(range(6)))
    with pytest.raises(ValueError, match=r"set_drawable: Uniform\(\) cannot.*maskable=True"):
        buffer.set_drawable(state, at(0), False)
    with pytest.raises(ValueError, match=r"add: drawable=: .*maskable=True"):
        buffer.add(state, np.array([7]), drawable=False)
    assert buffer.num_drawable(state) == 6 and state.sampler_state is None


def test_a_subclass_cannot_replace_the_state_that_hides():
    class Counting(rp.Uniform):
        def init_state(self, num_envs, capacity):
            return np.zeros((num_envs, capacity), np.int32)

    with pytest.raises(ValueError, match="has maskable=True, but its init_state replaces"):
        rp.Buffer(6, sampler=Counting(maskable=True)).init(0)


@pytest.mark.thorough
def test_a_draw_without_replacement_makes_no_nan_on_the_way():
    """In search of a user's NaN, `jax_debug_nans` runs each operation alone."""
    buffer, state = with_hidden_evens(PRIORITIZED)
    pool = setup_of("sample", buffer).pool(state)
    with jax.debug_nans(True):
        draw = PRIORITIZED.draw_distinct(pool, KEY, 5, per_env=False)
    np.testing.assert_allclose(draw.probability, [1 / 3, 1 / 3, 1 / 3, 0, 0], rtol=1e-6)


def test_newest_is_checked_at_every_call():
    buffer = rp.Buffer(6)
    state = filled(buffer, column(range(9)))
    assert drawn(buffer, state, newest=2) == {7, 8}
    assert drawn(buffer, state, newest=2**31 - 1) == {3, 4, 5, 6, 7, 8}
    with pytest.raises(ValueError, match=r"nothing to sample.*0 newest"):
        drawn(buffer, state, newest=0)
    with pytest.raises(ValueError, match=r"newest must be .* but is -1"):
        drawn(buffer, state, newest=-1)
    with pytest.raises(TypeError, match=r"newest.*integers"):
        drawn(buffer, state, newest=0.5)
    with pytest.raises(ValueError, match=r"does not support newest=.*rp.Uniform"):
        drawn(*with_hidden_evens(PRIORITIZED), newest=2)


@pytest.mark.thorough
@pytest.mark.parametrize(("saved", "other"), [(MASKABLE, PRIORITIZED), (PRIORITIZED, MASKABLE)])
def test_a_checkpoint_keeps_steps_hidden(saved, other, tmp_path):
    buffer = rp.Buffer(6, view=rp.Sequences(2), sampler=saved)
    state = filled(buffer, column(range(9)), drawable=column(range(9)) % 2 == 1)
    rp.save(tmp_path, buffer, state)

    def starts(buffer, state):
        state = buffer.add(state, np.array([9]))  # Step 8 was hidden before its window was whole.
        found = set(buffer.sample(state, KEY, 200).index.position.tolist())
        assert buffer.num_drawable(state) == len(found)
        return found

    assert starts(*rp.load(tmp_path)) == {5, 7}
    larger = rp.Buffer(20, view=rp.Items(), sampler=other)
    assert starts(*rp.load(tmp_path, larger, sampler_state="restore")) == {3, 5, 7, 9}
    with pytest.raises(ValueError, match="some steps are hidden"):
        rp.load(tmp_path, rp.Buffer(6))
    assert starts(*rp.load(tmp_path, rp.Buffer(6), sampler_state="reset")) == set(range(4, 10))


@pytest.mark.thorough
@both_samplers
@pytest.mark.parametrize("view", quick_for([rp.NStep(3), rp.Sequences(2, stride=2)], 1), ids=str)
def test_it_works_in_place_in_a_scan(sampler, view):
    buffer, block = rp.Buffer(1_000_000, view=view, sampler=sampler), episode(range(4))

    def turn(state, key):
        state = buffer.extend(state, block, drawable=block.action > 1)
        batch = buffer.sample(state, key, 16, newest=None if sampler is PRIORITIZED else 5)
        state = buffer.update_priorities(state, batch.index, batch.weight)
        state = buffer.set_drawable(state, buffer.episode_bounds(state, batch.index)[1], False)
        return state, buffer.num_drawable(state)

    train = jax.jit(lambda x: jax.lax.scan(turn, x, jax.random.split(KEY, 3)), donate_argnums=0)
    rp.assert_in_place(train, buffer.init(EXAMPLE))
