"""An eager `sample` seldom waits for the device, and always raises if it has nothing to sample."""

import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxreplay as rp
from tests.helpers import KEY, at, column, episode, filled

pytestmark = pytest.mark.usefixtures("quick_compiles")


def assert_nothing_to_draw(buffer, state, **options):
    with pytest.raises(ValueError, match="nothing to sample"):
        buffer.sample(state, KEY, 4, **options)


@pytest.mark.thorough
@pytest.mark.parametrize("sampler", [rp.Uniform(), rp.Prioritized()], ids=str)
def test_a_training_loop_waits_a_few_times(sampler, monkeypatch):
    buffer, waits, fetch = rp.Buffer(1000, sampler=sampler), [], jax.device_get
    monkeypatch.setattr(jax, "device_get", lambda x: waits.append(x) or fetch(x))
    state = buffer.init(0)
    for _ in range(500):
        state = buffer.add(state, np.array([1]))
        batch = buffer.sample(state, KEY, 32)
        state = buffer.write(buffer.update_priorities(state, batch.index, 1.0), batch.index, 2)
    assert 1 <= len(waits) <= 12


def test_the_last_whole_episode_is_pushed_out():
    buffer = rp.Buffer(30, view=rp.Episodes(3))
    state = filled(buffer, *[episode([0, 1], end="terminated")] * 20)
    for step in range(29):
        state = buffer.extend(state, episode([step + 5, step + 6]))
        assert buffer.sample(state, KEY, 4).valid.all()
    assert_nothing_to_draw(buffer, buffer.extend(state, episode([34, 35])))


def test_what_was_known_of_one_state_or_request_is_not_assumed_of_another():
    buffer = rp.Buffer(8, donate=False)
    empty = buffer.init(0)
    state = buffer.extend(empty, column([1, 2, 3]))
    buffer.sample(state, KEY, 4)
    for other in (empty, buffer.clear(state), jax.jit(buffer.clear)(state)):
        assert_nothing_to_draw(buffer, other)
    assert_nothing_to_draw(buffer, state, skip_oldest=3)
    assert_nothing_to_draw(buffer, state, view=rp.Sequences(4))


@pytest.mark.parametrize("sampler", [rp.Prioritized(epsilon=0), rp.Prioritized(alpha=9)], ids=str)
def test_every_mass_falls_to_zero(sampler):
    buffer = rp.Buffer(8, sampler=sampler)
    state = filled(buffer, column([1, 2]))
    buffer.sample(state, KEY, 4)
    assert_nothing_to_draw(buffer, buffer.update_priorities(state, at(0, 1), 0.0))


@pytest.mark.parametrize("base", [rp.Uniform, rp.Prioritized])
def test_a_subclass_is_not_assumed_to_draw(base):
    class OnlyAtFirst(base):
        def draw_per_env(self, pool, key, rows):
            draw = super().draw_per_env(pool, key, rows)
            return draw._replace(probability=draw.probability * (pool.counts[0] < 9))

    buffer = rp.Buffer(16, sampler=OnlyAtFirst())
    state = filled(buffer, column(range(8)))
    buffer.sample(state, KEY, 4, per_env=True)
    assert_nothing_to_draw(buffer, buffer.extend(state, column([8])), per_env=True)


@pytest.mark.thorough
def test_a_batch_that_cannot_be_allocated_raises():
    script = """
import jax, numpy as np, jaxreplay as rp
buffer, x = rp.Buffer(2), np.zeros((1, 2**22), np.float32)
state = buffer.add(buffer.init(x[0]), x)
try:
    buffer.sample(state, jax.random.key(0), 2**24)  # 281 TB, which no address space has
except jax.errors.JaxRuntimeError as error:
    print(error)
"""
    ran = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=300
    )
    assert "out of memory" in ran.stdout.lower(), ran
