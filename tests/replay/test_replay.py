"""`Replay` gives what its `Buffer` would, however the records come."""

import collections
import dataclasses
import inspect
import warnings

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

import jaxreplay as rp
from jaxreplay.backend.memory import empty_aligned
from jaxreplay.storage import layout
from tests.helpers import compiled_programs
from tests.twin import Twin

pytestmark = pytest.mark.usefixtures("quick_compiles")

PLAIN = rp.Buffer(400, 2)


def pair(a, b):
    return {"x": np.array([a, b], np.int32)}


def contents(replay):
    batch = jax.device_get(replay.read_all())
    return [x[valid].tolist() for x, valid in zip(batch.data["x"], batch.valid, strict=True)]


def test_it_has_every_call_and_argument_of_buffer():
    of_the_settings = {"shard", "on", "nbytes"}
    only_under_a_trace = {"after", "axis_name"}
    for name, call in inspect.getmembers(rp.Buffer, inspect.isfunction):
        if name.startswith("_") or name in of_the_settings | only_under_a_trace:
            continue
        own = inspect.signature(getattr(rp.Replay, name)).parameters
        theirs = inspect.signature(call).parameters.values()
        theirs = [x for x in theirs if x.name not in {"state", "key"} | only_under_a_trace]
        positional = [(x.name, x.default) for x in theirs if x.kind is not x.KEYWORD_ONLY]
        assert positional == [
            (x.name, x.default) for x in own.values() if x.kind is x.POSITIONAL_OR_KEYWORD
        ], name
        assert "options" in own or len(theirs) == len(positional), name


class ThroughReplay:
    """A replay with the signatures of its buffer, so that the twin can drive it."""

    def __init__(self, replay, rng):
        self.replay, self.rng = replay, rng

    def __getattr__(self, name):
        if not callable(value := getattr(self.replay.buffer, name)):
            return value
        return lambda state, *args, **options: getattr(self.replay, name)(*args, **options)

    def add(self, state, record, **options):
        way = self.rng.integers(4)
        if way == 0:
            for env in self.rng.permutation(self.num_envs):
                one, own = jax.tree.map(lambda x, env=env: x[env], (record, options))
                self.replay.add(one, env=env, **own)
        elif way == 1:
            flags = {"valid": options.get("mask"), "first": options.get("first")}
            step = rp.Trajectory(**vars(record), **flags)
            step = jax.device_put(step) if self.rng.random() < 0.5 else step
            self.replay.add(step, drawable=options.get("drawable"))
        elif way == 2:
            for ids in np.split(self.rng.permutation(self.num_envs), [1]):
                some, own = jax.tree.map(lambda x, ids=ids: x[ids], (record, options))
                self.replay.add(some, env_ids=ids, **own)
        else:
            self.replay.add(record, **options)

    def sample(self, state, key, size, sampler, skip_oldest):
        return self.replay.sample(size)


def placed(buffer, place):
    if place == "sharded":
        return buffer.shard(Mesh(np.array(jax.devices()[:2]), ("envs",)), "envs")
    return buffer.on(jax.devices()[1], batches_to=jax.devices()[2]) if place == "on" else buffer


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("place", "sampler"),
    [(None, rp.Prioritized()), ("sharded", rp.Uniform()), ("on", rp.Uniform())],
)
def test_it_matches_the_list_model(place, sampler):
    stack = rp.FrameStack(3, axis=-1)
    stacks = {"pixels": stack, "state": None}
    buffer = rp.Buffer(48, 4, view=rp.NStep(3, 0.5), sampler=sampler, frame_stack=stacks)
    twin = Twin(placed(buffer, place), seed=1, long=4, hides=place is None)
    replay = rp.Replay(twin.buffer, seed=0)
    replay.init(twin.example)
    replay.run(lambda _: (twin.state, None))
    twin.buffer = ThroughReplay(replay, np.random.default_rng(0))
    twin.play(["add", "extend", "add", "update", "write", "extend_unmasked", "clear"])
    twin.play(["add_unmasked", "add", "hide" if twin.hides else "add"])
    for _ in range(3):  # One add and then a sample go in one dispatch.
        records, _ = twin.block(1, range(4), False, masked=False)
        replay.add(jax.tree.map(lambda x: x[0], records))
        twin.sample()
    if place == "on":
        replay.add(jax.tree.map(lambda x: x[0], records))
        assert replay.sample(2048).valid.devices() == {jax.devices()[2]}


def test_every_dtype_and_size_is_kept_bit_for_bit():
    rng = np.random.default_rng(0)
    kinds = [("u1", (3,)), ("f2", ()), (jnp.bfloat16, (5,)), ("i2", (0,)), ("u1", (40, 41))]

    def record():
        leaves = [rng.integers(0, 256, (2, *shape)).astype(dtype) for dtype, shape in kinds]
        return [*leaves, rng.random((2, 7)) < 0.5, np.array([np.nan, -0.0], np.float32)]

    replay, added = rp.Replay(rp.Buffer(6, 2)), [record() for _ in range(3)]
    for one in added:
        replay.add(one)
    for got, *given in zip(replay.read_all(time_major=True).data, *added, strict=True):
        assert np.array(got).tobytes() == np.stack(given).tobytes()


def test_steps_too_large_to_wait_go_straight_to_the_buffer():
    replay, row = rp.Replay(rp.Buffer(4, 2)), np.ones(2**18, np.int32)
    replay.add({"x": row, "y": 0.5}, env=1)
    replay.add({"x": np.stack([2 * row, 3 * row]), "y": 1.5})
    data = replay.read_all().data
    assert data["x"][..., -1].tolist() == [[2, 0], [1, 3]]
    assert data["y"].tolist() == [[1.5, 0], [0.5, 1.5]]


def test_the_caller_may_reuse_or_delete_its_arrays_at_once():
    replay, record = rp.Replay(PLAIN), pair(0, 0)
    for step in range(150):
        record["x"][:] = step, -step
        replay.add(record)
    on_device = jax.device_put(pair(150, -150))
    replay.add(on_device)
    on_device["x"].delete()
    assert contents(replay) == [list(range(151)), list(range(0, -151, -1))]


def test_the_caller_may_reuse_memory_that_a_jax_array_aliases():
    replay, row = rp.Replay(rp.Buffer(64)), empty_aligned((1, 2**16), np.dtype(np.int32))
    for step in range(64):
        row[:] = step
        replay.add(jax.device_put(row, may_alias=True).block_until_ready())
    assert (replay.read_all().data[0] == np.arange(64)[:, None]).all()


@pytest.mark.thorough
def test_a_scheduled_beta_and_gamma_share_the_dispatch_of_an_add():
    buffer = rp.Buffer(16, view=rp.NStep(2), sampler=rp.Prioritized())
    fused, apart = rp.Replay(buffer, 0), rp.Replay(buffer, 0)
    for step in range(6):
        for replay in apart, fused:
            replay.add(rp.Transition(step, 0, 1, False, False, step + 1), env=0, priority=step + 1)
        if len(apart) > 1:
            options = {"beta": step / 7, "gamma": np.float64(step / 9)}
            with compiled_programs() as compiled:
                batches = apart.sample(8, **options), fused.sample(8, **options)
            assert step == 1 or compiled == ["add_staged"] * (step == 2)
            jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, 1e-6), *batches)
    fused.add(rp.Transition(6, 0, 1, False, False, 7), env=0)
    with pytest.raises(ValueError, match="beta"):
        fused.sample(8, beta=1.5)


@pytest.mark.thorough
def test_few_programs_serve_any_number_of_adds_and_one_add_shares_the_samples():
    replay = rp.Replay(rp.Buffer(202, 2))
    replay.init({"x": np.int32(0)})

    def compiled_for(*numbers_of_adds):
        with compiled_programs() as compiled:
            for adds in numbers_of_adds:
                for _ in range(adds):
                    replay.add(pair(adds, adds))
                replay.sample(8)
        return compiled

    assert compiled_for(*range(64, 1, -1)) == ["add_staged", "sample", "add_staged", "add_staged"]
    assert compiled_for(1) == ["add_staged"]
    assert compiled_for(*range(1, 71)) == []


def test_a_record_class_may_look_at_its_leaves():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Checked:
        x: np.ndarray

        def __post_init__(self):
            assert self.x.shape[-1] == 2

    replay = rp.Replay(rp.Buffer(4))
    replay.add(Checked(np.array([[1, 2]])))
    assert replay.sample(1).data.x.tolist() == [[1, 2]]


def test_the_seed_decides_the_draws_and_each_has_its_own_key():
    def draws(seed):
        replay = rp.Replay(PLAIN, seed)
        replay.extend({"x": np.arange(100, dtype=np.int32).reshape(50, 2)})
        return [tuple(replay.sample(8).data["x"].tolist()) for _ in range(4)]

    assert draws(0) == draws(0)
    assert len({*draws(0), *draws(1), *draws(None), *draws(None)}) == 16


@pytest.mark.parametrize(
    ("record", "options", "message"),
    [
        ({"x": np.zeros(3, np.int32)}, {}, r"record\['x'\] has shape \(3,\)"),
        ({"x": np.zeros(1, np.int32)}, {}, r"record\['x'\] has shape \(1,\)"),
        ({"x": np.array([0.5, 1])}, {}, "has dtype float64"),
        ({"x": jnp.array([0.5, 1])}, {}, "has dtype float32"),
        ({"x": np.array([2**40, 1])}, {}, "does not fit int32"),
        ({"y": np.zeros(2, np.int32)}, {}, "is missing"),
        (pair(1, 1), {"mask": [2, 0]}, "Flags are bools"),
        (pair(1, 1), {"mask": np.ones(3, bool)}, "mask has shape"),
        (pair(1, 1), {"priority": np.ones(3)}, "priority has shape"),
        (pair(1, 1), {"drawable": np.ones(2, bool)}, "maskable"),
        ({"x": 1}, {"env": 0, "drawable": False}, "maskable"),
        (pair(1, 1), {"first": True}, "needs episodes"),
        (pair(1, 1), {"env_ids": [1, 1]}, "more than once"),
        (pair(1, 1), {"env_ids": [0, -1]}, "the envs are 0 to 1"),
        (pair(1, 1), {"maks": True}, "maks"),
        (pair(1, 1), {"env": 0}, r"with env= it must have shape \(\)"),
        ({"x": 1}, {"env": 0, "mask": [True]}, r"mask has shape \(1,\), but with env="),
        ({"x": 1}, {"env": 2}, "the envs are 0 to 1"),
        ({"x": 1}, {"env": -1}, "at least 0"),
        ({"x": 1}, {"env": True}, "must be an int"),
        ({"x": 1}, {"env": 0, "env_ids": [0]}, "not both"),
    ],
)
def test_a_wrong_record_raises_in_its_own_add_and_loses_nothing(record, options, message):
    replay = rp.Replay(PLAIN)
    replay.add(pair(1, 2))
    with pytest.raises((ValueError, TypeError), match=message):
        replay.add(record, **options)
    replay.add({"x": 3}, env=1)
    assert contents(replay) == [[1], [2, 3]]


def test_a_refused_first_record_sets_no_shapes():
    replay = rp.Replay(PLAIN)
    with pytest.raises(ValueError, match=r"use add\(record, env=i\)"):
        replay.add({"x": np.zeros(3)})
    with pytest.raises(ValueError, match="mask has shape"):
        replay.add({"x": np.zeros((2, 3))}, mask=[True])
    replay.add(pair(1, 2))
    assert contents(replay) == [[1], [2]]
    with pytest.raises(ValueError, match="has its shapes already"):
        replay.init({"x": 0.0})


def test_an_empty_replay():
    replay = rp.Replay(PLAIN)
    with pytest.raises(ValueError, match="does not know its shapes yet"):
        replay.read_all()
    for _ in "before the first record", "after clear":
        replay.clear()
        assert (len(replay), replay.sizes().tolist(), replay.can_sample()) == (0, [0, 0], False)
        with pytest.raises(ValueError, match="nothing to sample"):
            replay.sample(8)
        replay.add(pair(1, 2), mask=False)
        with pytest.raises(ValueError, match="nothing to sample"):
            replay.sample(8)
        replay.add(pair(1, 2))
        assert replay.sample(8).valid.all()


def test_a_sample_raises_once_the_last_whole_window_has_left():
    replay = rp.Replay(rp.Buffer(4, view=rp.Sequences(2, episodes="within")))
    for step in range(6):
        replay.add(rp.Transition(float(step), 0, 0.0, step > 0, False, step + 1.0), env=0)
        if 0 < step < 4:
            assert replay.sample(2).data.obs.tolist() == [[0, 1], [0, 1]]
        else:
            with pytest.raises(ValueError, match="nothing to sample"):
                replay.sample(2)


def test_a_sample_raises_once_hidden_steps_have_pushed_out_the_others():
    replay = rp.Replay(rp.Buffer(2, sampler=rp.Uniform(maskable=True)))
    for step in range(2):
        replay.add(step, env=0, drawable=step == 0)
        assert replay.sample(4).data.tolist() == [0] * 4
    replay.add(2, env=0, drawable=False)
    with pytest.raises(ValueError, match="2 are hidden"):
        replay.sample(4)
    replay.set_drawable(replay.newest(), True)
    assert replay.num_drawable() == 1 and replay.sample(4, newest=1).data.tolist() == [2] * 4


@pytest.mark.thorough
def test_a_collectors_steps_are_stored_as_the_buffer_stores_them():
    envs = gymnasium.make_vec("CartPole-v1", 2)
    policy = rp.random_policy(envs.single_action_space)
    replay, collector = rp.Replay(PLAIN), rp.Collector(envs, policy, seed=0, device="host")
    state = PLAIN.init(collector.example(None))
    for t, step in enumerate(collector.steps(None, 100)):
        step = step.replace(first=step.first | (t == 3))
        replay.add(step)
        state = PLAIN.add(state, step)
    assert len(replay) == collector.num_steps < 200
    got, expected = replay.read_all(trajectory=True), PLAIN.read_all(state, trajectory=True)
    jax.tree.map(np.testing.assert_array_equal, got, expected)


def test_a_failed_add_leaves_no_flag_for_the_next():
    replay = rp.Replay(rp.Buffer(8))
    replay.add(rp.Transition(0.0, 0, 0, False, False, 1.0), env=0)  # Later rewards are floats.
    with pytest.raises(TypeError):
        replay.add(rp.Transition(1.0, 0.5, 0.0, False, False, 2.0), env=0, first=True)
    for step, first in (1.0, None), (2.0, True), (3.0, None):
        replay.add(rp.Transition(step, 0, 0.0, False, False, step + 1), env=0, first=first)
        len(replay)
    assert replay.read_all(trajectory=True).data.first[0, :4].tolist() == [1, 0, 1, 0]


def test_steps_with_and_without_priorities_keep_their_order():
    replay = rp.Replay(rp.Buffer(8, sampler=rp.Prioritized()))
    for priority in None, 5.0, None, 2.0:
        replay.add(0, env=0, priority=priority)
    np.testing.assert_allclose(replay.priorities(rp.Index(0, np.arange(4))), [1, 5, 5, 2], 1e-4)


def test_it_cannot_be_traced():
    replay = rp.Replay(PLAIN)
    replay.add(pair(1, 2))
    batches = replay.batches(8)
    for call in lambda: replay.add(pair(3, 4)), lambda: replay.sample(8), batches.__next__:
        with pytest.raises(TypeError, match=r"replay\.run"):
            jax.jit(call)()
    assert contents(replay) == [[1], [2]]


def test_it_works_under_a_transfer_guard():
    replay = rp.Replay(PLAIN)
    with jax.transfer_guard("disallow"):
        for step in range(3):
            replay.add(pair(step, step))
            replay.sample(8)
        assert len(replay) == 6 and replay.can_sample(6)


def test_run_sees_earlier_adds_and_survives_mistakes():
    replay = rp.Replay(PLAIN)
    replay.add(pair(1, 2))
    assert replay.run(lambda state, x: (PLAIN.add(state, x), "result"), pair(3, 4)) == "result"
    with pytest.raises(TypeError, match=r"must return \(state, result\)"):
        replay.run(PLAIN.add, pair(5, 6))
    with pytest.raises(TypeError, match="of the same settings and shapes"):
        replay.run(lambda state: (PLAIN.init(0.0), None))
    with pytest.raises(RuntimeError, match=r"inside run\(\)"):
        replay.run(lambda state: (state, replay.add(pair(0, 0))))
    assert contents(replay) == [[1, 3, 5], [2, 4, 6]]


@pytest.mark.thorough
def test_run_on_a_folder_reads_the_files_and_copies_none(tmp_path):
    buffer = rp.Buffer(2**18, sampler=rp.Prioritized())  # A terabyte.

    @jax.jit
    def train(state, key):
        def update(state, key):
            batch = buffer.sample(state, key, 2)
            state = buffer.write(state, batch.index, {"y": batch.data["x"][:, -1]})
            return buffer.update_priorities(state, batch.index, 7.0), batch.data["x"].max()

        return jax.lax.scan(update, state, jax.random.split(key, 3))

    record = {"x": np.full((1, 2**20), 3.0, np.float32), "y": np.zeros(1)}
    with rp.Replay(buffer, folder=tmp_path) as replay:
        replay.add(record)
        assert replay.run(train, jax.random.key(0)).tolist() == [3, 3, 3]
        for function, message in [
            (lambda state: (state, None), r"made by jax\.jit"),
            (jax.jit(lambda state: state), r"must return \(state, result\)"),
            (jax.jit(lambda state: (buffer.add(state, record), None)), "may not change the leaves"),
        ]:
            with pytest.raises(TypeError, match=message):
                replay.run(function)
    with rp.Replay(buffer, folder=tmp_path) as replay:
        batch = replay.sample(2)
        assert len(replay) == 1 and batch.data["y"].tolist() == [3, 3]
        np.testing.assert_allclose(replay.priorities(batch.index), 7, 1e-4)


def test_a_state_that_was_donated_twice_names_replay():
    state = PLAIN.init({"x": 0})
    PLAIN.add(state, pair(1, 2))
    with pytest.raises(RuntimeError, match=r"rp\.Replay"):
        PLAIN.add(state, pair(1, 2))


@pytest.mark.thorough
def test_a_checkpoint_has_the_waiting_steps_and_the_keys(tmp_path):
    replay = rp.Replay(PLAIN)
    for step in range(20):
        replay.add(pair(step, -step))
    replay.sample(8)
    replay.add({"x": 99}, env=1)
    replay.save(tmp_path)
    loaded, reseeded = rp.Replay.load(tmp_path), rp.Replay.load(tmp_path, seed=1)
    assert contents(loaded) == contents(replay) and loaded.buffer == PLAIN
    drawn = [x.sample(8).data["x"].tolist() for x in (replay, loaded, reseeded)]
    assert drawn[0] == drawn[1] != drawn[2]
    rp.save(tmp_path, *rp.load(tmp_path))
    loaded = rp.Replay.load(tmp_path, rp.Buffer(4, 2), drop_oldest=True)
    loaded.add(pair(7, 8))
    assert contents(loaded) == [[19, 7], [99, 8]]


def test_it_shows_itself_and_closes():
    with rp.Replay(PLAIN) as replay:
        assert "0 steps" in replay._repr_html_()
        replay.add(pair(1, 2))
        assert repr(replay) == f"Replay(2 steps, {PLAIN})"
        assert replay._repr_html_() == replay.describe()._repr_html_()
    replay.close()
    assert "closed" in replay._repr_html_()
    with pytest.raises(RuntimeError, match="add: this Replay cannot be used, since it has been cl"):
        replay.add(pair(1, 2))
    with pytest.raises(TypeError, match=r"must be an rp\.Buffer"):
        rp.Replay(rp.Queue(8))


def test_staged_adds_say_that_a_large_buffer_falls_short_and_lose_nothing(monkeypatch):
    monkeypatch.setattr(layout, "_CAPPED_RESERVE_BYTES", 0)
    replay, added = rp.Replay(rp.Buffer(640, frame_stack=rp.FrameStack(1))), 0
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning, match="reserve"):
        for added in range(1000):
            obs = np.array([2.0 * added])
            replay.add(rp.Transition(obs, 0, 0.0, True, False, obs + 1), env=0)
            if added % 50 == 49:
                len(replay)
    assert 0 < len(replay) < added and replay.newest().position == added - 1


Point = collections.namedtuple("Point", "x")


def test_a_folder_resumes_with_its_keys_and_asks_for_a_class_that_it_cannot_rebuild(tmp_path):
    in_memory, example = rp.Replay(PLAIN, seed=0), Point(np.zeros(300, np.int32))
    with rp.Replay(PLAIN, seed=0, folder=tmp_path) as replay:
        for one in replay, in_memory:
            for step in range(9):
                one.add(Point(example.x + step), env=step % 2)
            one.sample(8)
    with rp.Replay(PLAIN, seed=0, folder=tmp_path) as replay:
        with pytest.raises(ValueError, match=r"hold a .*Point.* Call init"):
            len(replay)
        assert repr(replay) == f"Replay({PLAIN})"
        replay.init(example)
        np.testing.assert_array_equal(replay.sample(8).data.x, in_memory.sample(8).data.x)
