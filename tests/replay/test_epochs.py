"""`Replay.batches` with `among`, `epochs` and `transform`, and the `split` that feeds it."""

import itertools
import threading
from collections import Counter

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jaxreplay as rp
from tests.helpers import KEY

pytestmark = pytest.mark.usefixtures("quick_compiles")
X = np.arange(30).reshape(2, 15).T
STEPS = rp.Transition(X, X, 0.0, False, X % 5 == 4)
"""Two envs of three episodes of five steps, each with a number of its own."""
VIEW = rp.Window({"obs": 0, "action": [0, 1]})


def replay_of(buffer=None, **options):
    replay = rp.Replay(buffer or rp.Buffer(30, 2, view=VIEW), seed=0, **options)
    replay.extend(STEPS)
    return replay


def numbers(batches):
    return [np.asarray(x.data["obs"])[np.asarray(x.valid)].tolist() for x in batches]


@pytest.mark.parametrize("kept", ["memory", "folder", "sharded"])
def test_each_step_comes_once_an_epoch_in_a_new_order(kept, tmp_path):
    buffer = rp.Buffer(30, 2, view=VIEW, sampler=rp.Prioritized())
    if kept == "sharded":
        buffer = buffer.shard(jax.make_mesh((2,), ("envs",), devices=jax.devices()[:2]), "envs")
    with replay_of(buffer, folder=tmp_path if kept == "folder" else None) as replay:
        batches = replay.batches(8, epochs=2)
        rows = numbers(batches)
        assert list(map(len, rows)) == [8, 8, 8, 6] * 2 and next(batches, None) is None
        first, second = (list(itertools.chain(*x)) for x in (rows[:4], rows[4:]))
        assert sorted(first) == sorted(second) == list(range(30)) and first != second
        assert numbers(replay.batches(8, epochs=1)) != rows[:4]
        batch = next(replay.batches(8, epochs=1))
        pairs = zip(jax.tree.leaves(batch), jax.tree.leaves(replay.sample(8)), strict=True)
        assert all(a.sharding.is_equivalent_to(b.sharding, a.ndim) for a, b in pairs)
        assert np.allclose(batch.probability, 1 / 30) and np.all(np.asarray(batch.weight) == 1)


def test_a_run_resumes_in_the_middle_of_an_epoch(tmp_path):
    with replay_of() as replay:
        train, _ = replay.split(0.3)
        whole = numbers(replay.batches(6, among=train, epochs=3, seed=7))
        endless = numbers(itertools.islice(replay.batches(6, among=train, seed=7), 9))
        replay.save(tmp_path)
    with rp.Replay.load(tmp_path) as replay:
        assert numbers(replay.batches(6, among=train, epochs=3, seed=7, start=5)) == whole[5:]
        assert numbers([next(replay.batches(6, among=train, seed=7, start=8))]) == endless[8:]
        assert numbers(replay.batches(6, among=train, epochs=3, seed=7, start=99)) == []


@pytest.mark.parametrize(
    ("view", "times"),
    [
        (rp.Sequences(3, episodes="within"), {0, 1, 2}),
        (rp.NStep(1), {0, 1, 2, 3}),
        (rp.Episodes(5), {0}),
    ],
    ids=str,
)
def test_split_and_epochs_have_only_steps_that_the_view_can_sample(view, times):
    with replay_of(rp.Buffer(30, 2, view=view)) as replay:
        parts = [15 * np.asarray(x.env) + np.asarray(x.position) for x in replay.split(1 / 3)]
        assert [len(set(x // 5)) for x in parts] == [4, 2]
        expected = [x for x in range(30) if x % 5 in times]
        assert sorted(np.concatenate(parts)) == expected
        (batch,) = replay.batches(99, among=replay.read_all().index, epochs=1)
        assert sorted(np.asarray(batch.data.obs).reshape(len(expected), -1)[:, 0]) == expected


def test_among_samples_uniformly_and_leaves_out_hidden_and_unknown_steps():
    with replay_of(rp.Buffer(30, 2, view=VIEW, sampler=rp.Uniform(maskable=True))) as replay:
        replay.set_drawable(rp.Index(0, 3), False)
        among = rp.Index(np.array([0, 0, 0, 1, 1, 5]), np.array([1, 2, 3, 0, 99, 0]))
        (rows,) = numbers([next(replay.batches(6000, among=among))])
        counts = Counter(rows)
        assert set(counts) == {1, 2, 15} and all(abs(x - 2000) < 150 for x in counts.values())


def test_stacked_and_split_batches_are_filled_up_and_laid_out_as_sample_does():
    view = rp.Sequences(2, episodes="pad", time_major=True)
    with replay_of(rp.Buffer(30, 2, view=view)) as replay:
        _, last = replay.batches((4, 5), epochs=1)
        assert jax.tree.structure(last) == jax.tree.structure(replay.sample((4, 5)))
        assert last.data.obs.shape == (4, 2, 5) and last.valid.sum(1).tolist() == [5, 5, 0, 0]
    mesh = jax.make_mesh((4,), ("rows",))
    to = NamedSharding(mesh, PartitionSpec("rows"))
    with replay_of(rp.Buffer(30, 2, view=VIEW).on(jax.devices()[0], to)) as replay:
        _, last = replay.batches(20, epochs=1)
        assert last.valid.sharding == to and np.asarray(last.valid).sum() == 10


def test_transforms_run_at_once_and_come_in_order():
    together, calls = threading.Barrier(3, timeout=60), itertools.count()

    def transform(batch):
        if next(calls) < 3:
            together.wait()
        return numbers([batch])[0]

    with replay_of() as replay:
        plain = numbers(replay.batches(4, epochs=2, seed=1))
        assert list(replay.batches(4, epochs=2, seed=1, transform=transform)) == plain
        assert len(next(replay.batches(4, transform=transform))) == 4


@pytest.mark.parametrize("error", [OSError, StopIteration])
def test_an_error_in_a_transform_costs_only_its_batch(error):
    def transform(batch):
        if 7 in (rows := numbers([batch])[0]):
            raise error
        return rows

    with replay_of() as replay:
        plain = numbers(replay.batches(4, epochs=1, seed=1))
        batches = replay.batches(4, epochs=1, seed=1, transform=transform)
        for rows in plain:
            if 7 in rows:
                with pytest.raises(OSError if error is OSError else RuntimeError):
                    next(batches)
            else:
                assert next(batches) == rows
        assert next(batches, None) is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"among": rp.Index(0, 99)}, "among names 1 steps, and none can be sampled"),
        ({"among": rp.Index(*np.zeros((2, 0), int))}, "among names 0 steps"),
        ({"among": [1, 2]}, "must be an rp.Index"),
        ({"among": rp.Index(0, 1), "sampler": rp.Recency(2)}, "the same chance"),
        ({"epochs": 0}, "epochs must be at least 1"),
        ({"epochs": 1, "newest": 3}, "newest= does not go with"),
        ({"epochs": 1, "view": rp.Episodes(3)}, "batches: .* can be sampled at other steps"),
        ({"epochs": 1, "start": 3}, "needs the seed="),
        ({"seed": 1}, "seed= goes with among= or epochs="),
        ({"transform": 3}, "not a function"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(options, message):
    with replay_of() as replay, pytest.raises((TypeError, ValueError), match=message):
        replay.batches(4, **options)


@pytest.mark.parametrize("fraction", [None, 0.25])
def test_stacked_batches_are_mixed_one_by_one(fraction):
    with replay_of(rp.Buffer(30, 2, view=rp.Sequences(2, time_major=True))) as replay:
        parts = [replay.sample((3, 8)) for _ in range(2)]
        batch, source = rp.mix(KEY, *parts, fraction=fraction)
        assert (source == 0).sum(1).tolist() == [2 if fraction else 8] * 3
        assert len(set(map(tuple, source.tolist()))) > 1
        assert (batch.data.obs[:, 0] == 15 * batch.index.env + batch.index.position).all()
        for k, (i, part) in itertools.product(range(3), enumerate(parts)):
            assert set(batch.data.obs[k, 0][source[k] == i].tolist()) <= set(
                part.data.obs[k, 0].tolist()
            )
        with pytest.raises(ValueError, match="only the last axis may differ"):
            rp.mix(KEY, parts[0], replay.sample((2, 8)))
