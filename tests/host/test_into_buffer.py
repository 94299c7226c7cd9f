"""What a collector gives, a buffer reads back."""

import chex
import jax
import numpy as np
import pytest

import jaxreplay as rp
from tests.host.envs import Counter, counters, first_action, joined, of_env
from tests.host.test_agents import Relay, masked
from tests.host.test_pools import Shuffled, joystick
from tests.packages import optional

AtariVectorEnv = optional("ale_py.vector_env", "AtariVectorEnv")


def assert_reads_back(buffer, state, steps):
    stored = jax.device_get(buffer.read_all(state, time_major=True))
    assert stored.valid.sum() == steps.valid.sum()
    for env in range(buffer.num_envs):
        own = jax.tree.map(lambda leaf, env=env: leaf[stored.valid[:, env], env], stored.data)
        chex.assert_trees_all_equal(own, of_env(steps, env).transitions())
    buffer.check(state)


def fill(buffer, collector, calls, num_steps):
    state, chunks = buffer.init(collector.example(None)), []
    for _ in range(calls):
        chunks.append(collector.collect(None, num_steps))
        state = buffer.extend(state, chunks[-1])
    return state, joined(*chunks)


def test_steps_that_only_reset_are_not_stored():
    buffer, collector = rp.Buffer(32, 2), rp.Collector(counters(), first_action)
    state = buffer.init(collector.example(None))
    for step in collector.steps(None, 6):
        state = buffer.add(state, step)
    assert buffer.sizes(state).tolist() == [4, 5]
    # The envs change one array in place, and yet each pair is one step of one episode.
    stored = jax.device_get(buffer.read_all(state))
    moves = (stored.data.next_obs - stored.data.obs)[stored.valid]
    assert moves.tolist() == [[0, 0, 1]] * 9


@pytest.mark.parametrize("life_loss_info", [False, True])
@pytest.mark.slow
def test_every_atari_stack_reads_back_as_the_env_gave_it(life_loss_info):
    envs = AtariVectorEnv("breakout", 2, life_loss_info=life_loss_info)
    buffer = rp.Buffer(2**12, 2, frame_stack=rp.FrameStack(4))
    with rp.Collector(envs, joystick, seed=0) as collector:
        state, steps = fill(buffer, collector, calls=5, num_steps=50)
    assert not steps.valid.all()
    assert steps.terminated.sum() >= (10 if life_loss_info else 1)
    assert_reads_back(buffer, state, steps)
    large = rp.Buffer(2**15, 2, frame_stack=rp.FrameStack(4), mean_episode_length=1000)
    padded_frame = 7168  # 84 * 84, in a TPU's lanes of 128
    assert large.nbytes(collector.example(None)) <= 1.05 * 2**15 * padded_frame


@pytest.mark.thorough
def test_no_stored_step_joins_two_envs_of_a_pool():
    buffer = rp.Buffer(8 * 32, 8)
    state, steps = fill(buffer, rp.Collector(Shuffled(), first_action), calls=6, num_steps=5)
    assert_reads_back(buffer, state, steps)
    assert (steps.next_obs[..., 0] == np.arange(8))[steps.valid].all()


@pytest.mark.thorough
def test_multi_agent_steps_read_back():
    buffer = rp.Buffer(16)
    state, steps = fill(buffer, rp.Collector(Relay(), masked, seed=0), calls=2, num_steps=5)
    assert_reads_back(buffer, state, steps)


@pytest.mark.thorough
def test_actors_fill_their_own_rows_of_a_buffer():
    collectors = [rp.Collector(Counter(name), first_action) for name in range(2)]
    buffer = rp.Buffer(128, 2)
    with rp.Actors(collectors, None, 4) as actors:
        state, seen = buffer.init(actors.example()), set()
        while len(seen) < 2:
            delivery = actors.get(60)
            state = buffer.extend(state, delivery.steps, env_ids=delivery.env_ids)
            seen.update(delivery.env_ids.tolist())
    stored = jax.device_get(buffer.read_all(state))
    assert stored.valid.any(1).all()
    assert (stored.data.obs[..., 0] == np.arange(2)[:, None])[stored.valid].all()
