"""Which records stay: frequencies for the reservoir, and a sorted list for the best."""

import collections
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxreplay as rp
from jaxreplay.archive.keeping import WideCount, wide_int_below
from tests.archive.parts import as_if_offered, held
from tests.helpers import KEY, quick_for

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.mark.thorough
@pytest.mark.parametrize("rows", quick_for([4, 1, 12], 0))
def test_every_subset_of_the_offered_records_is_equally_likely(rows):
    archive, mask = rp.Archive(3), ~np.isin(np.arange(12), [0, 5, 6, 11])

    def run(key):
        def add(state, x):
            return archive.add(state, x[0], x[2], mask=x[1]), None

        blocks = jnp.arange(12).reshape(-1, rows), mask.reshape(-1, rows)
        state, _ = jax.lax.scan(add, archive.init(0), (*blocks, jax.random.split(key, 12 // rows)))
        return archive.read_all(state)

    batch = jax.jit(jax.vmap(run))(jax.random.split(KEY, 30_000))
    counts = collections.Counter(map(tuple, np.sort(batch.data).tolist()))
    assert set(counts) == set(itertools.combinations(np.flatnonzero(mask).tolist(), 3))
    assert stats.chisquare(list(counts.values())).pvalue > 1e-3
    np.testing.assert_array_equal(batch.index.position, (np.cumsum(mask) - 1)[batch.data])


@pytest.mark.thorough
def test_records_enter_at_the_right_rate_past_32_bits():
    capacity, rows = 2**22, 2**15
    archive = rp.Archive(capacity)
    for before in 2**31 - rows, 2**32 - rows, 5 * 2**32 + 12345:
        state, full = as_if_offered(archive.init(0), before), jnp.array([capacity])
        state = state.replace(store=state.store.with_cursor(head=full, size=full))
        for k in range(8):
            numbers = 1 + k * rows + np.arange(rows)
            state = archive.add(state, numbers, jax.random.fold_in(KEY, k))
        batch = jax.device_get(archive.read_all(state))
        (slots,) = np.nonzero(batch.data)
        expected = capacity * 8 * rows / (before + 8 * rows)
        assert abs(len(slots) - expected) < 4 * math.sqrt(expected)
        assert stats.kstest(slots / capacity, "uniform").pvalue > 1e-3
        positions = (before + batch.data[slots].astype(np.int64) - 1) % 2**31
        np.testing.assert_array_equal(batch.index.position[slots], positions)
        assert float(archive.stats(state)["offered"]) == pytest.approx(before + 8 * rows)


def test_a_draw_below_a_64_bit_bound_is_exact():
    rng, most = np.random.default_rng(0), 2**30

    def numbers():
        return rng.integers(2**64, size=20_000, dtype=np.uint64) >> rng.integers(
            64, size=20_000, dtype=np.uint64
        )

    def words(x):
        return (x >> 32).astype(np.uint32), x.astype(np.uint32)

    edges = np.array([1, 2**31, 2**32 - 1, 2**32, 2**32 + 1, 2**64 - 1], np.uint64)
    chance, bound = np.append(numbers(), edges.repeat(6)), np.append(numbers(), np.tile(edges, 6))
    found = jax.jit(wide_int_below, static_argnums=2)(words(chance), WideCount(*words(bound)), most)
    pairs = zip(chance.tolist(), bound.tolist(), strict=True)
    assert found.tolist() == [min(a * b >> 64, most) for a, b in pairs]


def test_the_count_of_offers_carries_into_its_upper_word():
    count = WideCount(jnp.uint32(7), jnp.uint32(2**32 - 2)).plus(jnp.arange(4))
    assert count.high.tolist() == [7, 7, 8, 8]
    assert count.position.tolist() == [2**31 - 2, 2**31 - 1, 0, 1]


SCORES = np.array([-np.inf, -3e38, -2, -1, -0.0, 0.0, 1, 2, np.inf, np.nan], np.float32)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "sizes", quick_for([(7, 3, 0), (4, 9, 2**31 - 20), (1, 1, 0), (200, 40, 2**32 - 300)], 0, 1)
)
def test_the_best_are_those_of_a_sorted_list(sizes):
    capacity, rows, start = sizes
    archive = rp.Archive(capacity, keep="best")
    for seed in range(8):
        rng = np.random.default_rng(seed)
        state, model, offered, nans = as_if_offered(archive.init(0), start), {}, 0, 0
        known = []

        def scores(rng=rng, seed=seed):
            few = rng.choice(SCORES, rows)
            return few if seed % 2 else np.where(rng.random(rows) < 0.3, few, rng.normal(size=rows))

        for _ in range(25):
            score, mask = scores().astype(np.float32), rng.random(rows) < 0.8
            counts = mask & ~np.isnan(score)
            numbers = offered + np.cumsum(counts) - 1
            state = archive.add(state, np.where(counts, numbers, -1), score=score, mask=mask)
            model |= dict(zip(numbers[counts].tolist(), score[counts].tolist(), strict=True))
            model = dict(sorted(model.items(), key=lambda x: (-x[1], x[0]))[:capacity])
            offered, nans = offered + counts.sum(), nans + (mask & ~counts).sum()
            assert sorted(held(archive, state)) == sorted(model)

            # Indices of any age, with repeats, and those of empty slots.
            batch = jax.device_get(archive.read_all(state))
            number = np.where(batch.valid, batch.data, -1)
            known += zip(batch.index.env, batch.index.position, number, strict=True)
            recent = known[-3 * capacity :]
            *index, number = np.array(recent)[rng.integers(len(recent), size=rows)].T
            index, score = rp.Index(*index), scores().astype(np.float32)
            state = archive.update_scores(state, index, score, mask=mask)
            for k, x in zip(number[mask].tolist(), score[mask].tolist(), strict=True):
                if k in model and math.isnan(x):
                    nans += 1
                elif k in model:
                    model[k] = x
            assert archive.scores(state, index).tolist() == [model.get(k, -np.inf) for k in number]
            assert archive.read(state, index).valid.tolist() == [k in model for k in number]
        assert archive.stats(state)["faults"] == nans
