"""Checkpoints of archives."""

import json
from pathlib import Path

import chex
import jax
import numpy as np
import pytest

import jaxreplay as rp
from tests import helpers
from tests.archive.parts import ByValue, as_if_offered, held
from tests.helpers import KEY, quick_for

pytestmark = pytest.mark.usefixtures("quick_compiles")


def offer(archive, state, key):
    numbers = jax.random.randint(key, (4,), 1, 6)
    score = numbers if archive.keep == "best" else None
    return archive.add(state, numbers, key, score=score, priority=numbers)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "archive",
    quick_for(
        [
            rp.Archive(6, "best", sampler=rp.Prioritized()),
            rp.Archive(6),
            rp.Archive(6, sampler=ByValue()),
        ],
        0,
    ),
    ids=repr,
)
def test_a_loaded_archive_goes_on_as_the_saved_one(archive, tmp_path):
    state = archive.init(0)
    for key in jax.random.split(KEY, 5):
        saving = rp.save(tmp_path, archive, state, background=True)
        state = offer(archive, state, key)
        saving.result()
        loaded, restored = rp.load(tmp_path, archive if archive.sampler == ByValue() else None)
        assert loaded == archive
        chex.assert_trees_all_equal(offer(archive, restored, key), state)


@pytest.mark.thorough
def test_a_batch_of_states_and_a_wide_count_are_restored(tmp_path):
    archive = rp.Archive(3, "best")
    states = jax.vmap(lambda key: offer(archive, archive.init(0), key))(jax.random.split(KEY, 2))
    states = as_if_offered(states, 2**40 + 3)
    rp.save(tmp_path, archive, states)
    chex.assert_trees_all_equal(rp.load(tmp_path)[1], states)


def test_the_saved_fixture_opens_whole():
    """It was offered the numbers 0 to 6, with the scores 3, -1, NaN, -2, 5, -1 and -7."""
    archive, state = rp.load(Path(__file__).with_name("format-3-archive"))
    assert archive == rp.Archive(3, "best", sampler=rp.Prioritized(alpha=1.0, epsilon=0.0))
    batch = archive.read_all(state)
    assert batch.data["n"].tolist() == [0, 1, 4]
    assert batch.data["x"].tolist() == [[0, 0.5], [1, 1.5], [4, 4.5]]
    assert batch.index.position.tolist() == [0, 1, 3]
    assert archive.scores(state, batch.index).tolist() == [3, -1, 5]
    found = archive.stats(state)
    assert (found["offered"], found["faults"], found["total_mass"]) == (6, 1, 1 + 2 + 5)


@pytest.mark.thorough
def test_another_capacity_is_taken_where_the_result_is_right(tmp_path):
    best, reservoir = rp.Archive(3, "best"), rp.Archive(3)
    for name, archive in ("best", best), ("full", reservoir), ("all", rp.Archive(6)):
        rp.save(tmp_path / name, archive, offer(archive, archive.init(0), KEY))
    for name, other in ("best", rp.Archive(6, "best")), ("all", rp.Archive(4)):
        assert held(*rp.load(tmp_path / name, other)) == held(*rp.load(tmp_path / name))
    rp.save(tmp_path / "buffer", rp.Buffer(3), rp.Buffer(3).init(0))
    for name, other, message in (
        ("full", rp.Archive(6), "would favour those that come next"),
        ("best", rp.Archive(2, "best"), "there are 3 records, but the archive holds 2"),
        ("best", reservoir, "keep='best', not an Archive with keep='uniform'"),
        ("best", rp.Buffer(3), "keep='best', not a Buffer"),
        ("buffer", best, "of a Buffer, not an Archive"),
    ):
        with pytest.raises(ValueError, match=message):
            rp.load(tmp_path / name, other, drop_oldest=True)


def test_a_lost_ledger_is_reported_as_damage(tmp_path):
    archive = rp.Archive(3, "best")
    rp.save(tmp_path, archive, offer(archive, archive.init(0), KEY))
    data = json.loads((tmp_path / "manifest.json").read_text())["data"]
    (tmp_path / data / "ledger-0/scores/c/0").unlink()
    with pytest.raises(ValueError, match="is damaged"):
        rp.load(tmp_path)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "view",
    [rp.Items(), rp.NStep(2, sarsa=True), rp.Sequences(2, burn_in=1), rp.Episodes(4)],
    ids=lambda x: type(x).__name__,
)
def test_records_that_are_batches_load_back_with_no_example(tmp_path, view):
    buffer = rp.Buffer(8, view=view)
    steps = helpers.episode(range(5)).replace(terminated=np.arange(4)[:, None] == 3)
    batch = buffer.sample(helpers.filled(buffer, steps), KEY, 3)
    for holder, key in (rp.Archive(4), [KEY]), (rp.Buffer(3, 3), []):
        batch = batch if key else rp.mix(KEY, batch)[0].replace(window=batch.window)
        state = holder.add(holder.init(jax.tree.map(lambda x: x[0], batch)), batch, *key)
        rp.save(tmp_path, holder, state)
        before, after = (holder.read_all(x).data for x in (state, rp.load(tmp_path)[1]))
        assert after.window == batch.window
        jax.tree.map(np.testing.assert_array_equal, after, before)


def test_records_with_our_other_classes_load_back_with_an_example(tmp_path):
    inner = rp.Buffer(2)
    example = {
        "state": inner.add(inner.init(0), np.array([7])),
        "episode": rp.Episode(*range(len(rp.Episode._fields))),
    }
    archive = rp.Archive(2)
    records = jax.tree.map(lambda x: np.array(x)[None], example)
    state = archive.add(archive.init(example), records, KEY)
    rp.save(tmp_path, archive, state)
    restored = rp.load(tmp_path, example=example)[1]
    jax.tree.map(np.testing.assert_array_equal, *(archive.read_all(x) for x in (state, restored)))
