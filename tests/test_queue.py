import jax
import numpy as np
import pytest
from hypothesis import given

import jaxreplay as rp
from tests.helpers import EXAMPLE, column, episode
from tests.twin import SEEDS


@given(seed=SEEDS)
def test_every_step_comes_exactly_once_with_its_overlap(seed):
    rng, queue = np.random.default_rng(seed), rp.Queue(3 * 7, 3)
    state, lists, count = queue.init(0), [[], [], []], 0
    for _ in range(40):
        ids, mask = rng.permutation(3)[:2], rng.random((3, 2)) < 0.8
        block, count = count + np.arange(6).reshape(3, 2), count + 6
        if all(len(lists[env]) + n <= 7 for env, n in zip(ids, mask.sum(0), strict=True)):
            state = queue.extend(state, block, env_ids=ids, mask=mask)
            for k, env in enumerate(ids):
                lists[env] += block[mask[:, k], k].tolist()
        else:
            assert not queue.can_add(state, 3, env_ids=ids)
            with pytest.raises(ValueError, match="queue is full"):
                queue.extend(state, block, env_ids=ids, mask=mask)
        fullest = sorted(sorted(range(3), key=lambda env: -len(lists[env]))[:2])
        ready = all(len(lists[env]) >= 3 for env in fullest)
        assert queue.can_pop(state, 2, overlap=1, num_envs=2) == ready
        if ready and rng.random() < 0.7:
            state, batch = queue.pop(state, 2, overlap=1, num_envs=2)
            assert batch.index.env.tolist() == fullest
            assert batch.data.tolist() == [lists[env][:3] for env in fullest]
            for env in fullest:
                del lists[env][:2]
        assert queue.sizes(state).tolist() == [len(x) for x in lists]


def test_unrelated_steps_all_keep_their_observations():
    queue = rp.Queue(50)
    state = queue.init(EXAMPLE)
    for start in (0, 100):
        steps = episode(range(start, start + 51))
        steps = steps.replace(next_obs=-steps.obs - 1)
        state, batch = queue.pop(queue.extend(state, steps), 50, time_major=True)
        np.testing.assert_array_equal(batch.data.obs, steps.obs)
        np.testing.assert_array_equal(batch.data.next_obs, steps.next_obs)
        assert batch.data.first.all() and batch.data.truncated[:-1].all()


def test_an_episode_goes_on_across_pops():
    queue = rp.Queue(2)
    state, _ = queue.pop(queue.extend(queue.init(EXAMPLE), episode([0, 1, 2])), 2)
    _, batch = queue.pop(queue.extend(state, episode([2, 3, 4])), 2)
    assert batch.data.obs.tolist() == [[2, 3]] and not batch.data.first.any()


def test_full_and_empty_under_a_trace():
    queue = rp.Queue(3)
    extend, pop = jax.jit(queue.extend), jax.jit(lambda state: queue.pop(state, 2))
    state, batch = pop(extend(extend(queue.init(0), column([1, 2])), column([3, 4])))
    assert batch.data.tolist() == [[1, 2]] and batch.valid.all()
    with pytest.raises(ValueError, match="2 steps were refused"):
        queue.check(state)
    state, batch = pop(queue.add(state, np.array([5])))
    assert not batch.valid.any() and not batch.data.any() and queue.size(state) == 1
    with pytest.raises(ValueError, match="must hold 2 steps"):
        queue.pop(state, 2)
    with pytest.raises(ValueError, match="each env holds 3"):
        queue.pop(state, 3, overlap=1)
    assert queue.size(queue.clear(state)) == 0
