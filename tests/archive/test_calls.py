"""An archive's calls: records, indices, samplers, mistakes, and the contract with JAX."""

import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxreplay as rp
from tests.archive.parts import ByValue, held
from tests.helpers import KEY, quick_for

pytestmark = pytest.mark.usefixtures("quick_compiles")
BEST = rp.Archive(3, keep="best")
THREE = np.arange(3)


def scored(archive, numbers, state=None, **options):
    """Adds numbers that are their own scores."""
    state = archive.init(0) if state is None else state
    return archive.add(state, np.array(numbers), score=numbers, **options)


def noise(shape, dtype, seed=0):
    """Any bits, NaNs included."""
    dtype = jnp.dtype(dtype)
    raw = np.random.default_rng(seed).integers(256, size=(*shape, dtype.itemsize), dtype=np.uint8)
    return raw[..., 0] > 127 if dtype == np.bool_ else raw.view(dtype)[..., 0]


def sequence(rows):
    obs, flag = noise((rows, 5, 9), "uint8"), noise((rows, 5), bool)
    extras = {"z": noise((rows, 5, 2), "bfloat16"), "none": noise((rows, 0), "float32")}
    fields = obs, noise((rows, 5), "int32"), noise((rows, 5), "float32"), flag, ~flag, ~obs, extras
    return rp.Trajectory(*fields, valid=flag, first=~flag, time_major=False)


def transition(rows):
    obs, next_obs = (noise((rows, 40), "float32", seed) for seed in (0, 1))
    flag = noise((rows,), "float32")
    return rp.Transition(obs, noise((rows,), "int8"), flag, flag, flag, next_obs)


@pytest.mark.thorough
@pytest.mark.parametrize("make", quick_for([sequence, transition], 0))
def test_records_come_back_bit_for_bit(make, tmp_path):
    archive, records = rp.Archive(4), make(9)
    state = archive.add(archive.init(jax.tree.map(lambda x: x[0], records)), records, KEY)
    rp.save(tmp_path, archive, state)
    for batch in archive.sample(state, KEY, (2, 3)), archive.read_all(rp.load(tmp_path)[1]):
        expected = jax.tree.map(lambda x, rows=batch.index.position: x[rows], records)
        chex.assert_trees_all_equal_shapes_and_dtypes(batch.data, expected)
        assert jax.tree.map(lambda x: x.tobytes(), batch.data) == jax.tree.map(
            lambda x: x.tobytes(), expected
        )


@pytest.mark.thorough
def test_a_stale_index_never_names_the_successor():
    archive = rp.Archive(3, keep="best", sampler=rp.Prioritized(alpha=1.0, epsilon=0.0))
    state = scored(archive, [10, 30, 20])
    old = archive.read_all(state).index
    state = scored(archive, [40, 5, 5], state)
    batch = archive.read(state, old)
    assert (batch.data.tolist(), batch.valid.tolist()) == ([0, 30, 20], [False, True, True])
    state = archive.write(state, old, np.array([1, 2, 3]))
    state = archive.update_scores(state, old, [-1.0, -2.0, -3.0])
    state = archive.update_priorities(state, old, [100.0, 3.0, 0.0])
    assert held(archive, state) == [40, 2, 3]
    assert archive.scores(state, archive.read_all(state).index).tolist() == [40, -2, -3]
    batch = archive.sample(state, KEY, 64)
    drawn = set(zip(batch.data.tolist(), batch.probability.tolist(), strict=True))
    assert drawn == {(40, 0.25), (2, 0.75)}


def test_an_empty_archive_gives_nothing_and_indices_that_stay_stale():
    state = BEST.init(0)
    with pytest.raises(ValueError, match="The archive has 0 records"):
        BEST.sample(state, KEY, 3)
    empty = jax.jit(lambda x: BEST.sample(x, KEY, 3))(state), BEST.read_all(state)
    state = scored(BEST, [1, 2, 3], state)
    for batch in empty:
        assert not (batch.valid.any() or batch.weight.any())
        assert not BEST.read(state, batch.index).valid.any()
    assert not BEST.read(state, rp.Index(np.array([-1, 3, 200]), np.array([0, 0, 0]))).valid.any()


@pytest.mark.parametrize(
    "sampler", quick_for([rp.Uniform(), rp.Uniform(maskable=True), rp.Prioritized()], 0), ids=repr
)
def test_without_replacement_each_record_comes_once(sampler):
    archive = rp.Archive(3, "best", sampler=sampler)
    state = scored(archive, [7, 8, 9], mask=[1, 0, 1])
    batch = archive.sample(state, KEY, 3, replace=False)
    assert sorted(batch.data.tolist()) == [0, 7, 9]
    assert batch.valid.tolist() == (batch.data > 0).tolist()
    batch = archive.sample(scored(archive, [8, 1, 10], state), KEY, 3, replace=False)
    assert sorted(batch.data.tolist()) == [8, 9, 10]


def test_a_sampler_sees_a_write_but_not_a_stale_one():
    archive = rp.Archive(3, "best", sampler=ByValue())
    state = scored(archive, [10, 30, 20])
    old = archive.read_all(state).index
    state = archive.write(scored(archive, [40, 0, 0], state), old, np.array([99, 0, 24]))
    batch = archive.sample(state, KEY, 64)
    drawn = set(zip(batch.data.tolist(), batch.probability.tolist(), strict=True))
    assert drawn == {(40, 40 / 64), (24, 24 / 64)}


@pytest.mark.thorough
@pytest.mark.parametrize("keep", quick_for(["uniform", "best"], 0))
@pytest.mark.parametrize("sampler", [ByValue(), rp.Prioritized(1.0, epsilon=0.0)], ids=repr)
def test_a_sampler_sees_each_record_that_enters(sampler, keep):
    archive, rng = rp.Archive(600, keep, sampler=sampler), np.random.default_rng(0)
    state = archive.init(0)
    for key in jax.random.split(KEY, 8):
        numbers, mask = rng.integers(1, 1000, 250), rng.random(250) < 0.9
        score = rng.normal(size=250) if keep == "best" else None
        state = archive.add(state, numbers, key, score=score, mask=mask, priority=numbers)
        batch = archive.sample(state, key, 2000)
        assert batch.valid.all()
        expected = np.asarray(batch.data) / sum(held(archive, state))
        np.testing.assert_allclose(batch.probability, expected, rtol=1e-5)


def test_nan_scores_are_left_out_and_counted():
    state = BEST.add(BEST.init(0), THREE, score=[np.nan, -4.0, np.nan], mask=[True, True, False])
    state = BEST.update_scores(state, BEST.read_all(state).index, np.nan)
    assert held(BEST, state) == [1]
    assert BEST.scores(state, BEST.read_all(state).index).tolist() == [-4, -np.inf, -np.inf]
    expected = {"size": 1, "fill": pytest.approx(1 / 3), "offered": 1, "faults": 2}
    assert jax.device_get(BEST.stats(state)) == expected
    with pytest.raises(ValueError, match="check: 2 scores were left out"):
        BEST.check(state)
    BEST.check(BEST.clear_faults(state))


def test_a_mask_that_is_neither_0_nor_1_is_left_out_and_counted():
    state = scored(BEST, [7, 8, 9], mask=jnp.array([0.5, 1, 0]))
    assert held(BEST, state) == [8]
    with pytest.raises(ValueError, match="neither 0 nor 1"):
        BEST.check(state)


def test_wide_scores_are_rounded_as_under_jit():
    state = BEST.add(BEST.init(0), THREE, score=np.array([1e300, 2**24 + 1, 0.1]))
    scores = BEST.scores(state, BEST.read_all(state).index)
    assert scores.tolist() == [np.inf, 2**24, np.float32(0.1)]


PAIR = {"x": np.zeros((2, 3), np.float32), "n": np.zeros(2, np.int8)}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a, s: a.add(s, PAIR, KEY), "needs score="),
        (lambda a, s: a.add(s, PAIR, score=[1, 2, 3]), r"score has shape \(3,\).* \(2,\)"),
        (lambda a, s: a.add(s, PAIR, score="high"), "score is 'high'"),
        (lambda a, s: a.add(s, PAIR, score=1, mask=[True]), "mask has shape"),
        (lambda a, s: a.add(s, PAIR, score=1, priority=[[1]]), "priority has shape"),
        (lambda a, s: a.add(s, {"x": PAIR["x"]}, score=1), r"\['n'\] is missing"),
        (lambda a, s: a.add(s, PAIR | {"x": np.zeros((3, 3))}, score=1), "2 records of"),
        (lambda a, s: a.add(s, {"x": np.zeros(3), "n": 0}, score=1), "missing leading axis"),
        (lambda a, s: a.add(s, PAIR | {"n": jnp.zeros(2)}, score=1), "has dtype float32"),
        (lambda a, s: a.add(s, PAIR | {"n": [1, 300]}, score=1), "300, which does not fit"),
        (lambda a, s: a.add(s, {"x": np.zeros((4, 2, 3)), "n": 0}, score=1), "rp.flatten"),
        (lambda a, s: a.add(s, PAIR, 0, score=1), "must be one key"),
        (lambda a, s: a.update_scores(s, THREE, 1.0), "must be an rp.Index"),
        (lambda a, s: a.update_scores(s, rp.Index(0, 0), None), "score is None"),
        (lambda a, s: a.update_priorities(s, rp.Index(0, 0), None), "priority is None"),
        (lambda a, s: a.write(s, rp.Index(0, 0), {"y": 0}), "not a leaf that can be written"),
        (lambda a, s: rp.Archive(3).add(s, PAIR), "needs a new key"),
        (lambda a, s: rp.Archive(3).add(s, PAIR, KEY, score=1), "has no scores"),
        (lambda a, s: rp.Archive(3).update_scores(s, rp.Index(0, 0), 1), "has no scores"),
        (lambda a, s: rp.Archive(3).add(s, PAIR, KEY), "made for an Archive with keep='best'"),
        (lambda a, s: rp.Buffer(3).clear(s), "keep='best', not a Buffer"),
        (lambda a, s: a.check(rp.Buffer(3).init(0)), "made for a Buffer"),
        (lambda a, s: rp.Archive(3, keep="top"), "'uniform', 'best'"),
        (lambda a, s: rp.Archive(2**30 + 1).init(0), r"records need.*Lower the capacity\.$"),
        (lambda a, s: rp.Archive(10**8).init(np.zeros(10**5)), r"or keep smaller records\.$"),
        (lambda a, s: rp.Archive(5, keep="best").size(s), "is for 3 records, not 5 records"),
        (lambda a, s: rp.Buffer(8, 2).size(s), "keep='best', not a Buffer"),
    ],
)
def test_a_mistake_is_named_before_anything_is_donated(call, message):
    state = BEST.init(jax.tree.map(lambda x: x[0], PAIR))
    with pytest.raises((ValueError, TypeError), match=message):
        call(BEST, state)
    assert BEST.size(state) == 0


def test_a_state_is_shown_in_records():
    assert repr(scored(BEST, [1, 2])).startswith("State(3 records, 2 held, ")


def test_an_eager_call_donates_unless_told_not_to():
    old = BEST.init(0)
    state = scored(BEST, [1, 2, 3], old)
    assert all(x.is_deleted() for x in jax.tree.leaves(old))
    with pytest.raises(RuntimeError, match=r"was donated.*donate=False\.$"):
        BEST.size(old)
    keeping = rp.Archive(3, "best", donate=False)
    assert held(BEST, scored(keeping, [4, 0, 0], state)) == [4, 2, 3]
    assert held(BEST, pickle.loads(pickle.dumps(state))) == [1, 2, 3]


def test_a_reservoir_consumes_its_key():
    archive = rp.Archive(3)

    def twice(state, key):
        return archive.add(archive.add(state, THREE, key), THREE, key)

    with jax.debug_key_reuse(True), pytest.raises(jax.errors.KeyReuseError):
        jax.jit(twice)(archive.init(0), jax.random.key(0))


def cycle(archive, state, key, records):
    keys, is_best = jax.random.split(key, 3), archive.keep == "best"
    score = records["x"][:, 0] if is_best else None
    batch = archive.sample(state, keys[0], 8)
    state = archive.add(archive.after(state, batch), records, keys[1], score=score)
    later = archive.sample(state, keys[2], 8)
    state = archive.update_priorities(state, later.index, later.data["x"][:, 1])
    state = archive.write(state, later.index, {"n": later.data["n"] + 1})
    state = archive.update_scores(state, later.index, later.data["x"][:, 2]) if is_best else state
    return state, (batch, later)


EXAMPLE = {"x": np.zeros(50, np.float32), "n": 0}


def stream(*lead):
    x = np.random.default_rng(0).normal(size=(*lead, 50)).astype(np.float32)
    return jax.random.split(KEY, lead[:-1]), {"x": x, "n": np.zeros(lead, np.int32)}


@pytest.mark.thorough
@pytest.mark.parametrize(
    "setting",
    quick_for(
        [
            ("uniform", rp.Uniform(), "scan"),
            ("uniform", rp.Prioritized(), "vmap"),
            ("best", rp.Prioritized(), "scan"),
        ],
        0,
    ),
    ids=str,
)
def test_a_loop_runs_in_place(setting):
    keep, sampler, mode = setting
    archive = rp.Archive(50_001, keep, sampler=sampler)

    def run(state, *inputs):
        return jax.lax.scan(lambda state, x: cycle(archive, state, *x), state, inputs)

    lead = (3,) if mode == "vmap" else ()
    state = jax.eval_shape(lambda: archive.init(EXAMPLE))
    state = jax.tree.map(lambda x: jax.ShapeDtypeStruct(lead + x.shape, x.dtype), state)
    jitted = jax.jit(jax.vmap(run) if lead else run, donate_argnums=0)
    rp.assert_in_place(jitted, state, *stream(*lead, 4, 16))


@pytest.mark.slow
@pytest.mark.parametrize("archive", [rp.Archive(10), rp.Archive(10, "best")], ids=repr)
def test_transformations_change_no_result(archive):
    inputs = stream(2, 5, 6)

    def run(keys, records, axis_name=None):
        state = first(archive, archive.init(EXAMPLE, axis_name=axis_name))
        state, _ = jax.lax.scan(lambda state, x: cycle(archive, state, *x), state, (keys, records))
        return archive.read_all(state)

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        mapped = jax.jit(jax.vmap(run))(*inputs)
    mesh = jax.sharding.Mesh(jax.devices()[:2], "d")
    local = jax.vmap(lambda *x: run(*x, "d"))
    sharded = jax.shard_map(local, mesh=mesh, in_specs=P("d"), out_specs=P("d"))
    chex.assert_trees_all_equal(*jax.device_get((jax.jit(sharded)(*stream(2, 5, 6)), mapped)))

    state = first(archive, archive.init(EXAMPLE))
    for turn in range(5):
        state, _ = cycle(archive, state, *jax.tree.map(lambda x, k=turn: x[1, k], stream(2, 5, 6)))
    chex.assert_trees_all_equal(archive.read_all(state), jax.tree.map(lambda x: x[1], mapped))


def first(archive, state):
    """One record, so that an eager `sample` does not raise."""
    score = 0.0 if archive.keep == "best" else None
    return archive.add(state, {"x": np.ones((1, 50)), "n": 0}, jax.random.key(1), score=score)
