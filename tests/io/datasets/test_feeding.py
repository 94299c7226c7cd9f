"""Episodes reach their envs whole and in order, in calls that follow the bytes."""

import jax
import numpy as np
import pytest

import jaxreplay as rp
from jaxreplay.io.datasets import sources
from jaxreplay.io.datasets.columns import Options, ReadPass


def table_of(lengths):
    """Row `t` has the action `t`, and every observation is the same."""
    rows = np.arange(sum(lengths))
    zeros, ends = np.zeros(len(rows), np.float32), np.isin(rows + 1, np.cumsum(lengths))
    return {"obs": zeros, "action": rows, "terminated": ends, "truncated": zeros}


def dealt(lengths, num_envs):
    envs, start = [[] for _ in range(num_envs)], 0
    for length in lengths:
        min(envs, key=len).extend(range(start, start := start + length))
    return envs


@pytest.fixture
def shapes(monkeypatch, shrink):
    """The `[T, M]` of each call of `extend`, with chunks of 64 steps."""
    shrink(chunk_steps=64, calls_per_compilation=4)
    seen, extend = [], rp.Buffer.extend

    def spy(self, state, records, **options):
        seen.append(records.reward.shape)
        return extend(self, state, records, **options)

    monkeypatch.setattr(rp.Buffer, "extend", spy)
    return seen


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("lengths", "num_envs", "most_shapes"),
    [
        ([5] * 400, 8, 1),
        ([1] * 2000, 500, 1),
        ([150] * 12, 4, 1),
        ([1] * 700 + [600] + [2] * 350, 100, 2),
        (np.random.default_rng(0).geometric(0.1, 200).tolist(), 30, 2),
    ],
    ids=["short", "single steps", "long", "mixed", "random"],
)
def test_many_envs_take_few_calls_and_shapes(shapes, lengths, num_envs, most_shapes):
    buffer, state = rp.load_dataset(table_of(lengths), num_envs=num_envs)
    assert len(shapes) <= 2.5 * sum(lengths) / 64
    assert len(set(shapes)) <= most_shapes
    assert max(steps * envs for steps, envs in shapes) <= 64

    expected = dealt(lengths, num_envs)
    assert buffer.sizes(state).tolist() == [len(x) for x in expected]
    episodes = list(rp.export_episodes(buffer, state))
    assert [t for x in episodes for t in x.action.tolist()] == [t for x in expected for t in x]
    assert sorted(len(x.action) for x in episodes) == sorted(lengths)


def test_short_episodes_are_joined_even_from_a_source_that_reuses_its_arrays():
    def episodes():
        seen = np.zeros(3, np.float32)
        for number in range(100):
            seen[:] = number
            yield {"obs": seen, "action": seen[1:], "terminated": [0, 1]}

    with sources.open_source(episodes(), Options()) as blocks:
        for _ in range(2):
            (block,) = blocks(ReadPass())
            assert block.steps.obs.tolist() == np.repeat(range(100), 2).tolist()
            assert block.first.tolist() == [True, False] * 100


def test_a_state_that_is_donated_during_an_export_is_named(shrink):
    shrink(chunk_steps=64)
    buffer, state = rp.load_dataset(table_of([5] * 400), num_envs=8)
    episodes = rp.export_episodes(buffer, state)
    next(episodes)
    jax.block_until_ready(buffer.clear(state))
    with pytest.raises((ValueError, RuntimeError), match=r"export_episodes: .*donated"):
        list(episodes)
