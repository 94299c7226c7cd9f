"""`Window` in cases that the list model does not reach: plain records, layouts and bad input."""

import collections
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as rp
from tests.helpers import EXAMPLE, KEY, at, column, episode, filled, held

pytestmark = pytest.mark.usefixtures("quick_compiles")
CHUNKS = rp.Window({"obs": [-1, 0], "action": range(3)})


def lists(tree):
    return jax.tree.map(lambda x: np.asarray(x).tolist(), tree)


def two_episodes(buffer):
    return filled(buffer, episode([1, 2, 3, 4], end="truncated"), episode([7, 8, 9]))


def test_padding_repeats_the_edges_of_the_episode_or_is_zero():
    buffer = rp.Buffer(8, view=CHUNKS)
    state = two_episodes(buffer)
    batch = buffer.read(state, at(0, 2, 3, 5))
    is_pad = {
        "obs": [[1, 0], [0, 0], [1, 0], [1, 1]],
        "action": [[0, 0, 0], [0, 1, 1], [0, 0, 1], [1, 1, 1]],
    }
    assert lists(batch.is_pad) == is_pad and lists(batch.valid) == [1, 1, 1, 0]
    assert lists(batch.data["obs"]) == [[1, 1], [2, 3], [7, 7], [0, 0]]
    assert lists(batch.data["action"]) == [[1, 2, 3], [3, 3, 3], [1, 2, 2], [0, 0, 0]]
    zeros = buffer.read(state, at(0, 2, 3, 5), view=rp.Window(CHUNKS.offsets, pad="zeros"))
    assert lists(zeros.is_pad) == is_pad
    assert lists(zeros.data["obs"]) == [[0, 1], [2, 3], [0, 7], [0, 0]]
    last = buffer.read(state, at(1), view=rp.Window({"next_obs": 5}))
    assert lists((last.data, last.is_pad)) == ({"next_obs": [4]}, {"next_obs": [True]})


@pytest.mark.parametrize("sampler", [rp.Uniform(), rp.Prioritized()], ids=str)
def test_plain_records_are_bounded_by_what_is_stored(sampler):
    point = collections.namedtuple("point", "x y")
    view = rp.Window({"a": [-2, 0, 2], "b": {"y": 1}, "wide": 0}, min_ahead=2)
    x = column(range(7))
    records = {"a": x, "b": point(x, -x), "unread": x, "wide": x[..., None].repeat(50, -1)}
    buffer = rp.Buffer(5, view=view, sampler=sampler)
    batch = buffer.sample(filled(buffer, records), KEY, 64)
    rows = {tuple(a) for a in lists(batch.data["a"])}
    assert rows == {(2, 2, 4), (2, 3, 5), (2, 4, 6), (3, 5, 6)}
    assert set(batch.data) == {"a", "b", "wide"} and set(batch.data["b"]) == {"y"}
    assert (batch.data["b"]["y"] == -1 - batch.data["wide"][:, 0]).all()


def test_stacked_batches_and_read_all_keep_the_offsets_after_the_rows():
    buffer = rp.Buffer(8, view=CHUNKS)
    state = two_episodes(buffer)
    batch = buffer.sample(state, KEY, (2, 5))
    assert batch.data["action"].shape == batch.is_pad["action"].shape == (2, 5, 3)
    every = buffer.read_all(state, view=rp.Window({"action": 0}), time_major=True)
    assert lists(every.data) == {"action": [[x] for x in (1, 2, 3, 1, 2, 0, 0, 0)]}
    state = buffer.write(state, every, {"action": 10 * every.data["action"]})
    assert held(buffer, state).action == [10, 20, 30, 10, 20]
    with pytest.raises(ValueError, match="not both"):
        buffer.read_all(state, view=CHUNKS, trajectory=True)


def test_writing_back_skips_padding_and_gives_each_field_its_own_steps():
    buffer = rp.Buffer(8, view=rp.Window({"reward": -1, "action": range(3), "obs": 0}))
    state = two_episodes(buffer)
    batch = buffer.read(state, at(1, 3))
    fields = {"action": np.array([[11, 12, 13], [21, 22, 23]]), "reward": np.array([5.0, 6.0])}
    state = buffer.write(state, batch, fields)
    assert (held(buffer, state).action, held(buffer, state).reward) == (
        [1, 11, 12, 21, 22],
        [5, 1, 1, 1, 1],
    )
    state = buffer.write(state, batch, {"action": 0}, mask=np.array([[False, True, True]]))
    assert held(buffer, state).action == [1, 11, 0, 21, 0]
    narrow = buffer.read(state, at(1), view=rp.Window({"obs": 0}))
    with pytest.raises(ValueError, match=r"fields\.action is not in this batch's Window"):
        buffer.write(state, narrow, {"action": 0})


def test_mixed_windows_keep_their_padding_and_write_back():
    buffer = rp.Buffer(8, view=CHUNKS)
    state = two_episodes(buffer)
    batch, source = rp.mix(KEY, buffer.read(state, at(2, 2)), buffer.read(state, at(0, 0, 0)))
    assert (batch.is_pad["action"][:, 1] == (source == 0)).all()
    state = buffer.write(state, batch, {"action": 9}, mask=source == 0)
    assert held(buffer, state).action == [1, 2, 9, 1, 2]
    plain = rp.Buffer(8, view=rp.Sequences(2))
    records = filled(plain, {"x": column(range(4))})
    views = None, rp.Window({"x": [0, 1]})
    with pytest.raises(ValueError, match="only one comes from a Window"):
        rp.mix(KEY, *(plain.read(records, at(0), view=view) for view in views))


def test_equal_offsets_are_equal_views_however_they_are_written():
    a = rp.Window({"obs": np.arange(-3, 1), "extras": {"b": [0, 1], "a": np.int32(0)}})
    b = rp.Window({"extras": {"a": 0, "b": range(2)}, "obs": [-3, -2, -1, 0]})
    assert a == b == pickle.loads(pickle.dumps(a)) and hash(a) == hash(b) and repr(a) == repr(b)
    assert "'obs': range(-3, 1)" in repr(a)
    assert rp.Window({"obs": 0}) != rp.Window({"obs": [0]})


@pytest.mark.parametrize(
    ("offsets", "error", "message"),
    [
        ([0, 1], TypeError, "must be a dict from fields"),
        ({}, ValueError, "offsets is empty"),
        ({"obs": []}, ValueError, r"offsets\['obs'\] is empty"),
        ({"obs": [0, 0.1]}, TypeError, r"offsets\['obs'\] is \[0, 0.1\], but must be an int"),
        ({"obs": True}, TypeError, "must be an int"),
        ({"obs": [-8, 0]}, ValueError, "reads 8 steps away, but each env holds only 8"),
        ({"action": range(10**12)}, ValueError, "reads 999999999999 steps away"),
        (
            {"actions": 0},
            ValueError,
            "record has no field 'actions'. Its fields are 'obs', 'action'",
        ),
        ({"extras": 0}, ValueError, "no field 'extras'"),
        (
            {"obs": {"image": 0}},
            ValueError,
            r"record\['obs'\] has no field 'image'. It is one array",
        ),
    ],
)
def test_bad_offsets_are_refused_by_name(offsets, error, message):
    with pytest.raises(error, match=message):
        rp.Buffer(8, view=rp.Window(offsets)).init(EXAMPLE)
    with pytest.raises(error, match=message):
        rp.Buffer(8).read(rp.Buffer(8).init(EXAMPLE), at(0), view=rp.Window(offsets))


WIDE = EXAMPLE.replace(extras={"carry": np.zeros(1000, np.float32), "small": 0.0})
VIEWS = [rp.Items(), rp.NStep(2, sarsa=True), rp.Sequences(4), rp.Window({"extras": [0, 1]})]


def extras_of(batch):
    return batch.data["extras"] if isinstance(batch.data, dict) else batch.data.extras


@pytest.mark.parametrize("view", [*VIEWS, None], ids=str)
def test_a_large_leaf_that_is_not_used_is_not_read(view):
    buffer = rp.Buffer(500, view=view or rp.Items(), sampler=rp.Prioritized())

    def step(state):
        batch = buffer.read_all(state) if view is None else buffer.sample(state, KEY, 64)
        state = buffer.write(state, batch, {"extras": {"small": extras_of(batch)["small"] + 1}})
        return buffer.update_priorities(state, batch.index, batch.weight)

    state = jax.eval_shape(lambda: buffer.init(WIDE))
    compiled = jax.jit(step, donate_argnums=0).lower(state).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 64 * 4000
    assert "slice_sizes={1,1000}" not in compiled.as_text()


def test_a_large_leaf_is_read_under_vmap_and_grad():
    buffer = rp.Buffer(4, view=rp.NStep(2))
    step = jax.tree.map(lambda x: np.ones((2, 1, *np.shape(x)), np.asarray(x).dtype), WIDE)
    never = np.zeros((2, 1), bool)
    state = filled(buffer, step.replace(terminated=never, truncated=never))

    def target(gamma, position):
        batch = buffer.read(state, rp.Index(0, position), gamma=gamma)
        return batch.data.reward * batch.data.extras["carry"].sum() + batch.index.position

    slopes = jax.jit(jax.vmap(jax.grad(target), (None, 0)))(0.5, jnp.arange(2))
    assert slopes.tolist() == [1000, 0]


@pytest.mark.parametrize("form", ["batch", "index", "shifted", "mixed", "jitted", "reread"])
@pytest.mark.parametrize("view", VIEWS, ids=str)
def test_a_large_leaf_that_is_read_and_written_is_not_copied(view, form):
    buffer = rp.Buffer(500, view=view)

    def step(state, new):
        batch = buffer.sample(state, KEY, 8)
        batch = rp.mix(KEY, batch)[0] if form == "mixed" else batch
        target = {
            "index": batch.index,
            "shifted": batch.index[:, None].shift(1),
            "jitted": jax.jit(lambda x: x.shift(1))(batch.index),
            "reread": buffer.read(state, batch.index.shift(1)).index,
        }.get(form, batch)
        shape = extras_of(batch)["carry"].shape if target is batch else (*target.shape, 1000)
        fields = {"extras": {"carry": jnp.broadcast_to(new, shape)}}
        return buffer.write(state, target, fields, mask=True), batch.data

    jitted = jax.jit(step, donate_argnums=0)
    with jax.checking_leaks():
        rp.assert_in_place(jitted, buffer.init(WIDE), jnp.ones(1000))
