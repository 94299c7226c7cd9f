"""One trace, real donation, no hidden copy, no callback, no loop, strict promotion."""

import contextlib
import dataclasses
import os
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax

import jaxreplay as rp
from jaxreplay.backend import hlo
from jaxreplay.backend.versions import CAN_FUSE_CALLS, enable_x64
from jaxreplay.core import call as call_module
from jaxreplay.core.setup import Setup
from tests.helpers import KEY, filled, quick_for

pytestmark = pytest.mark.usefixtures("quick_compiles")
ENVS = 4
OBS = {"pixels": np.zeros((4, 12, 12), np.uint8), "state": np.zeros(7, np.float32)}
EXTRAS = {"small": np.zeros(3, np.float32), "large": np.zeros(50, jnp.bfloat16)}
EXAMPLE = rp.Transition(OBS, np.int32(0), np.float32(0), False, False, OBS, EXTRAS)
STEP = jax.tree.map(lambda x: jnp.stack([x] * ENVS), EXAMPLE)
STACKS = {"pixels": rp.FrameStack(4), "state": None}
UNIFORM = rp.Buffer(2**16, ENVS, view=rp.NStep(3), frame_stack=STACKS)
PRIORITIZED = rp.Buffer(2**16, ENVS, view=rp.NStep(3), sampler=rp.Prioritized(), frame_stack=STACKS)
SEQUENCES = rp.Buffer(
    2**16,
    ENVS,
    view=rp.Sequences(4, episodes="within"),
    sampler=rp.Prioritized(normalize="buffer"),
    frame_stack=STACKS,
)
BUFFERS = pytest.mark.parametrize(
    "buffer", [UNIFORM, PRIORITIZED, SEQUENCES], ids=["uniform", "prioritized", "sequences"]
)


def cycle(buffer, state, step, key):
    """What is written back depends on nothing that was read, the hardest case for XLA."""
    state = buffer.add(state, step)
    batch = buffer.sample(state, key, 8)
    state = buffer.update_priorities(state, batch.index, jnp.ones(8, jnp.float32))
    extras = jax.tree.map(lambda x: jnp.ones((8, *x.shape), x.dtype), EXTRAS)
    return buffer.write(state, batch.index, {"extras": extras}), batch


def scanned(buffer):
    def run(state, step, key):
        return lax.scan(lambda s, k: cycle(buffer, s, step, k), state, jax.random.split(key, 3))

    return run


def shapes(make, *batch):
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(batch + x.shape, x.dtype), jax.eval_shape(make)
    )


@pytest.mark.thorough
@BUFFERS
@pytest.mark.parametrize("seeds", quick_for([(), (3,)], 0), ids=["scan", "vmap of scan"])
def test_no_copy_in_a_training_loop(buffer, seeds):
    run = jax.jit(jax.vmap(scanned(buffer)) if seeds else scanned(buffer), donate_argnums=0)
    args = shapes(lambda: (buffer.init(EXAMPLE), STEP, KEY), *seeds)
    rp.assert_in_place(run, *args)
    # A check that does not rest on reading HLO: the smallest array at stake is the tree's leaves.
    scratch = run.lower(*args).compile().memory_analysis().temp_size_in_bytes
    assert scratch < 4 * buffer.capacity * max(seeds, default=1)


@pytest.mark.thorough
def test_a_queue_is_not_copied_whichever_call_comes_first():
    queue = rp.Queue(2**12, ENVS)

    def run(state, step):
        state, batch = queue.pop(queue.add(state, step), 2, num_envs=2)
        return queue.add(state, step), batch

    rp.assert_in_place(jax.jit(run, donate_argnums=0), queue.init(EXAMPLE), STEP)


@pytest.mark.thorough
def test_eager_calls_reuse_the_memory_and_compile_once():
    def addresses(state):
        big = [x for x in jax.tree.leaves(state) if x.size > 10_000]
        return [x.unsafe_buffer_pointer() for x in big]

    state, _ = cycle(PRIORITIZED, PRIORITIZED.init(EXAMPLE), STEP, KEY)
    before, traces, require_own = addresses(state), [], Setup.require_own
    with pytest.MonkeyPatch.context() as patch:
        # Each call's checks of shapes begin with this one.
        patch.setattr(Setup, "require_own", lambda *a: traces.append(a) or require_own(*a))
        for key in jax.random.split(KEY, 3):
            state, _ = cycle(dataclasses.replace(PRIORITIZED), state, STEP, key)
        assert not traces
        PRIORITIZED.sample(state, KEY, 3)
        assert len(traces) == 1
    assert addresses(state) == before and PRIORITIZED.size(state) == 4 * ENVS


@pytest.mark.thorough
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="It is about a CPU's kernels.")
def test_an_eager_sample_reads_a_large_leaf_in_one_pass(monkeypatch):
    buffer, scratch = rp.Buffer(64).on(jax.devices()[0]), []
    state = buffer.add(buffer.init(np.zeros(4096, np.float32)), np.ones((1, 4096)))

    def run(self, jitted, *args, changes):
        scratch.append(jitted.lower(*args).compile().memory_analysis().temp_size_in_bytes)
        return jitted(*args)

    monkeypatch.setattr(type(buffer.placement), "run", run)
    batch = buffer.read(state, buffer.sample(state, KEY, 32).index)
    assert len(scratch) == 2 and max(scratch) < batch.data.nbytes / 10


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="It is about a CPU's threads.")
def test_only_a_large_eager_call_is_split_among_threads(monkeypatch):
    buffer, is_split = rp.Buffer(2**16).on(jax.devices()[0]), []
    state = buffer.add(buffer.init(np.zeros(1024, np.uint8)), np.ones((1, 1024), np.uint8))

    def run(self, jitted, *args, changes):
        is_split.append('partitions":["' in jitted.lower(*args).compile().as_text())
        return jitted(*args)

    monkeypatch.setattr(type(buffer.placement), "run", run)
    assert all(buffer.sample(state, KEY, rows).data.all() for rows in (256, 4096))
    assert is_split == [False, os.cpu_count() > 1]


@pytest.mark.thorough
def test_one_trace_and_strict_promotion():
    run = jax.jit(chex.assert_max_traces(scanned(SEQUENCES), n=1), donate_argnums=0)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        state = SEQUENCES.init(EXAMPLE)
        for _ in range(3):
            state, batches = run(state, STEP, KEY)
        for buffer in (UNIFORM, rp.Buffer(64, ENVS, view=rp.Episodes(3))):
            jax.eval_shape(lambda b=buffer: every_call(b, b.init(EXAMPLE), STEP, KEY))
    assert SEQUENCES.size(state) == 9 * ENVS and batches.valid.all()


def hide_and_keep(sampler, step, key):
    """The calls that control which steps are drawn, and which are kept."""
    buffer, keys = rp.Buffer(64, ENVS, view=rp.NStep(2), sampler=sampler), jax.random.split(key, 7)
    state = buffer.add(buffer.init(EXAMPLE), step, drawable=step.truncated)
    distinct = buffer.sample(state, keys[0], ENVS, replace=False)
    fresh = buffer.sample(state, keys[1], ENVS, sampler=rp.Uniform(), newest=jnp.array(3))
    state = buffer.set_drawable(state, buffer.episode_bounds(state, fresh.index)[0], fresh.valid)
    results = [state, buffer.num_drawable(state), rp.mix(keys[2], distinct, fresh, fraction=0.5)]
    for keep, score in ("uniform", None), ("best", step.reward):
        archive = rp.Archive(3, keep, sampler=sampler)
        kept = archive.add(archive.init(EXAMPLE), step, keys[3], score=score, mask=fresh.valid)
        batch = archive.sample(kept, keys[4], 2)
        kept = archive.update_priorities(kept, batch.index, batch.weight)
        kept = archive.write(kept, batch.index, {"reward": batch.weight})
        results += [archive.stats(kept), archive.read_all(kept)]
    return results, archive.update_scores(kept, batch.index, archive.scores(kept, batch.index))


@pytest.mark.thorough
@pytest.mark.parametrize("x64", [False, True], ids=["32 bits", "64 bits"])
@pytest.mark.parametrize("sampler", [rp.Uniform(maskable=True), rp.Prioritized()], ids=str)
def test_hiding_and_archives_under_strict_promotion(sampler, x64):
    with enable_x64(x64), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        results = jax.eval_shape(lambda *args: hide_and_keep(sampler, *args), STEP, KEY)
    assert max(x.dtype.itemsize for x in jax.tree.leaves(results)) == 4


def test_a_state_of_64_bits_is_refused_once_they_are_turned_off():
    buffer = rp.Buffer(4)
    with enable_x64(True):
        state = buffer.add(buffer.init({"id": 0}), {"id": np.array([2**40 + 1])})
    for call in lambda: buffer.sample(state, KEY, 2), lambda: buffer.add(state, {"id": [1]}):
        with pytest.raises(ValueError, match=r"\['id'\] is stored as int64, but jax_enable_x64"):
            call()
    with enable_x64(True):
        assert buffer.sample(state, KEY, 1).data["id"].tolist() == [2**40 + 1]


@pytest.mark.thorough
def test_hiding_and_archives_take_host_values_under_a_transfer_guard():
    buffer, archive = rp.Buffer(4, sampler=rp.Uniform(maskable=True)), rp.Archive(2, keep="best")
    with jax.transfer_guard("disallow"):
        state = buffer.extend(buffer.init(0), np.arange(3)[:, None], drawable=False)
        state = buffer.set_drawable(state, rp.Index(0, np.array([0, 2])), True)
        batch = buffer.sample(state, KEY, 4, newest=2)
        mixed, _ = rp.mix(KEY, batch, batch, fraction=0.5)
        kept = archive.add(archive.init(0), np.arange(3), score=[3, 1, 2])
        kept = archive.update_scores(kept, archive.sample(kept, KEY, 2).index, np.ones(2))
        archive.check(kept)
        held = archive.read_all(kept).data
    assert mixed.data.tolist() == [2] * 4 and held.tolist() == [0, 2]


def every_call(buffer, state, step, key):
    block = jax.tree.map(lambda x: jnp.stack([x[:2]] * 3), step)
    ids, mask = jnp.array([2, 0]), jnp.ones((3, 2), bool)
    state = buffer.extend(state, block, env_ids=ids, mask=mask, priority=jnp.ones((3, 2)))
    state, batch = cycle(buffer, state, step, key)
    later = buffer.future(state, key, batch.index, gamma=0.9, max_offset=5)
    rest = buffer.read(state, later, same_episode_as=batch.index), buffer.read_all(state)
    facts = buffer.can_sample(state), buffer.newest(state), buffer.offset(later, batch.index)
    return buffer.clear(state), buffer.sample(state, key, ENVS, per_env=True), rest, facts


@pytest.mark.thorough
@BUFFERS
def test_it_lowers_for_cuda_and_tpu_with_no_callback(buffer):
    def run(leaves, step, key):
        return jax.tree.leaves(
            every_call(buffer, structure.unflatten(leaves), structure_of_step.unflatten(step), key)
        )

    leaves, structure = jax.tree.flatten(shapes(lambda: buffer.init(EXAMPLE)))
    step, structure_of_step = jax.tree.flatten(STEP)
    text = export.export(jax.jit(run), platforms=("cuda", "tpu"))(leaves, step, KEY).mlir_module()
    assert "stablehlo.scatter" in text and not re.search(
        r"custom_call @\S*callback|stablehlo.send", text
    )


def test_a_compiled_cycle_has_no_conditional_and_no_loop_but_those_that_fuse_its_changes():
    def loops(fn, *args):
        return re.findall(r" (while|conditional)\(", jax.jit(fn).lower(*args).compile().as_text())

    state = shapes(lambda: PRIORITIZED.init(EXAMPLE))
    fused = 3 if CAN_FUSE_CALLS and jax.default_backend() == "cpu" else 0
    assert loops(lambda *args: cycle(PRIORITIZED, *args), state, STEP, KEY) == ["while"] * fused
    assert loops(lambda n: lax.fori_loop(0, n, lambda i, x: x + i, 0), 5) == ["while"]


@pytest.mark.parametrize(
    "make", [jax.random.PRNGKey, lambda seed: jax.random.key(seed, impl="rbg")]
)
def test_other_kinds_of_key(make):
    buffer = rp.Buffer(100)
    state = buffer.extend(buffer.init(0), np.arange(100)[:, None])
    a, b, again = (buffer.sample(state, make(seed), 8).data.tolist() for seed in (1, 2, 1))
    assert a == again != b


def test_no_gradient_flows_through_the_storage():
    buffer = rp.Buffer(4)

    def loss(x):
        return (x * buffer.sample(buffer.add(buffer.init(0.0), x), KEY, 1).data).sum()

    assert jax.grad(loss)(jnp.array([3.0])).tolist() == [3]


@pytest.mark.parametrize(
    ("run", "donate", "cause"),
    [
        (lambda b, s, x: b.add(s, x), (), "not donated"),
        (lambda b, s, x: (b.add(s, x), s), 0, "old state is still needed"),
        (
            lambda b, s, x: jax.tree.map(
                lambda new, old: jnp.where(x["a"][0] > 0, new, old), b.add(s, x), s
            ),
            0,
            "mask=",
        ),
    ],
)
def test_assert_in_place_names_the_leaf_and_the_cause(run, donate, cause):
    buffer = rp.Buffer(5000, 2)
    jitted = jax.jit(lambda s, x: run(buffer, s, x), donate_argnums=donate)
    with pytest.raises(AssertionError, match=rf"record\['a'\] in args\[0\].*{cause}"):
        rp.assert_in_place(jitted, buffer.init({"a": 0.0}), {"a": jnp.ones(2)})


@pytest.mark.thorough
@pytest.mark.parametrize("shape", [(256, 256), (512, 128), (2**16,)], ids=str)
def test_assert_in_place_tells_random_bits_from_a_tree_of_their_size(shape):
    buffer = rp.Buffer(2**16, sampler=rp.Prioritized())

    def step(state, key):
        return buffer.add(state, jnp.ones(1)), jax.random.normal(key, shape)

    rp.assert_in_place(jax.jit(step, donate_argnums=0), shapes(lambda: buffer.init(0.0)), KEY)


def test_assert_in_place_sees_a_sharded_state_being_gathered():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "envs")
    state = rp.Buffer(5000, 2).shard(mesh, "envs").init(0.0)
    everywhere = jax.NamedSharding(mesh, jax.sharding.PartitionSpec())
    with pytest.raises(AssertionError, match="would copy"):
        rp.assert_in_place(jax.jit(lambda x: x, out_shardings=everywhere), state)


def test_assert_in_place_refuses_what_it_cannot_check():
    with pytest.raises(TypeError, match="not jitted"):
        rp.assert_in_place(lambda x: x, 1)
    with pytest.raises(ValueError, match="no argument holds"):
        rp.assert_in_place(jax.jit(lambda x: x), 1)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "transform", [lambda f: jax.jit(jax.vmap(f)), jax.pmap], ids=["vmap", "pmap"]
)
def test_assert_in_place_follows_a_state_that_is_made_inside(transform):
    buffer = rp.Buffer(5000, 2)

    def train(key, guarded):
        def step(state, key):
            new = buffer.add(state, {"a": jax.random.normal(key, (2, 3))})
            if guarded:
                skip = jax.random.bernoulli(key)
                new = jax.tree.map(lambda old, new: jnp.where(skip, old, new), state, new)
            return new, buffer.sample(new, key, 4).data

        return lax.scan(step, buffer.init({"a": jnp.zeros(3)}), jax.random.split(key, 9))[1]

    keys = jax.random.split(KEY, 2)
    rp.assert_in_place(transform(lambda key: train(key, False)), keys)
    with pytest.raises(AssertionError, match=r"record\['a'\] in the state that it makes.*mask="):
        rp.assert_in_place(transform(lambda key: train(key, True)), keys)


SMALL = rp.Buffer(
    2**14, ENVS, view=rp.NStep(2, partial=False), sampler=rp.Prioritized(normalize="buffer")
)


def twice(state, step, key):
    state = SMALL.add(SMALL.add(state, step), step)
    index, one = SMALL.newest(state), jnp.ones(ENVS)
    state = SMALL.update_priorities(
        SMALL.update_priorities(state, index, one), index.shift(-1), one
    )
    return SMALL.add(state, step), None


def learn_then_act(state, step, key):
    batch = SMALL.sample(state, key, 8)
    loss = sum(x.astype(jnp.float32).sum() for x in jax.tree.leaves(batch))
    return SMALL.add(state, step.replace(action=step.action + (loss > 1))), None


def sample_then_add(state, step, key):
    batch = SMALL.sample(state, key, 8)
    return SMALL.add(SMALL.after(state, batch), step), batch


@pytest.mark.thorough
@pytest.mark.parametrize("body", [twice, learn_then_act, sample_then_add])
def test_no_copy_in_other_orders(body):
    args = shapes(lambda: (SMALL.init(EXAMPLE), STEP, KEY))
    rp.assert_in_place(jax.jit(body, donate_argnums=0), *args)


def test_a_state_that_a_trace_closes_over_is_neither_inspected_nor_donated():
    queue = rp.Queue(1)
    state = queue.add(queue.init(0), np.array([7]))
    full = lax.cond(queue.can_add(state), lambda: queue.add(state, np.array([8])), lambda: state)
    popped = jax.vmap(lambda _: queue.pop(full, 1)[1].data)(jnp.zeros(2))
    assert popped.ravel().tolist() == [7, 7] and queue.size(full) == 1


def test_python_scalars_survive_the_users_jit():
    buffer = rp.Buffer(4, 2)
    step = rp.Transition(np.ones(2), 3, 1, False, True, np.ones(2))
    state = jax.jit(buffer.add)(buffer.init(rp.Transition(0.0, 0, 0.0, False, False, 0.0)), step)
    data = buffer.read(state, buffer.newest(state)).data
    assert (
        data.action.tolist() == [3, 3] and data.reward.tolist() == [1, 1] and data.truncated.all()
    )


@pytest.mark.thorough
@pytest.mark.parametrize("sharded", [False, True], ids=["alone", "sharded"])
@pytest.mark.parametrize("sampler", [rp.Uniform(), rp.Prioritized()], ids=str)
def test_a_reused_key_is_caught_and_a_fresh_one_is_not(sampler, sharded):
    buffer = rp.Buffer(8, 2, sampler=sampler)
    if sharded:
        buffer = buffer.shard(jax.sharding.Mesh(jax.devices("cpu")[:2], "envs"), "envs")
    x = np.zeros((3, 2), np.float32)
    state = filled(buffer, rp.Transition(x, x, x, x > 0, x > 0, x))
    index = buffer.newest(state)
    with jax.debug_key_reuse(True):
        for call in (
            lambda k: buffer.sample(state, k, 2),
            lambda k: buffer.future(state, k, index),
        ):
            jax.jit(lambda key, call=call: [call(k) for k in jax.random.split(key)])(
                jax.random.key(0)
            )
            with pytest.raises(jax.errors.KeyReuseError):
                jax.jit(lambda key, call=call: (call(key), call(key)))(jax.random.key(0))
            call(key := jax.random.key(0))
            with pytest.raises(jax.errors.KeyReuseError):
                call(key)


@pytest.mark.thorough
def test_eager_calls_on_device_arrays_make_no_implicit_transfer(monkeypatch):
    monkeypatch.setattr(call_module, "allowing_transfers", contextlib.nullcontext)
    state, error = PRIORITIZED.init(EXAMPLE), jnp.ones(8)
    with jax.transfer_guard("disallow"):
        state = PRIORITIZED.add(state, STEP)
        ready = PRIORITIZED.can_sample(state)
        batch = PRIORITIZED.sample(state, KEY, 8)
        state = PRIORITIZED.update_priorities(state, batch.index, error)
        later = PRIORITIZED.future(state, KEY, PRIORITIZED.newest(state))
        facts = PRIORITIZED.read(state, later).valid, PRIORITIZED.size(state)
        PRIORITIZED.stats(PRIORITIZED.clear(state))
    assert ready and facts[0].all() and facts[1] == ENVS


@pytest.mark.thorough
@pytest.mark.parametrize("place", ["nowhere", "shard", "on"])
def test_host_values_are_taken_under_a_transfer_guard(place):
    buffer, queue = rp.Buffer(16, 2, view=rp.NStep(2), sampler=rp.Prioritized()), rp.Queue(8, 2)
    if place == "shard":
        buffer = buffer.shard(jax.sharding.Mesh(jax.devices()[:2], "x"), "x")
    elif place == "on":
        buffer = buffer.on(jax.devices()[1], batches_to=jax.devices()[0])
    x, example = np.ones(2), rp.Transition(0.0, 0.0, 0.0, False, False, 0.0)
    step = rp.Transition(x, x, 1.0, x < 0, False, x)
    with jax.transfer_guard("disallow"):
        state = buffer.add(buffer.add(buffer.init(example), step), step, env_ids=[1, 0])
        batch = buffer.sample(state, KEY, 4, beta=0.5, gamma=0.9)
        state = buffer.update_priorities(state, batch.index, np.ones(4))
        distance = buffer.offset(rp.Index(0, 0), batch.index[1:].shift(2))
        ready = buffer.can_sample(state, 4)
        buffer.check(state)
        assert buffer.describe(state).size == 4
        assert [x.shape for x in buffer.split(state, KEY, 0.5, by="step")] == [(2,), (2,)]
        waiting = queue.add(queue.init(example), step, mask=[True, True])
        answers = queue.can_add(waiting, 3, env_ids=[1]), queue.can_pop(waiting, 1)
        queue.pop(waiting, 1)
    assert ready and all(answers) and (np.asarray(distance) >= 2).all()


def test_the_shapes_of_a_state_too_large_for_this_machine_can_be_had():
    buffer, example = rp.Buffer(10**8, 64), np.zeros(10**5, np.float32)
    assert sum(x.size for x in jax.tree.leaves(jax.eval_shape(buffer.init, example))) > 10**13
    with pytest.raises(ValueError, match="but the device has"):
        buffer.init(example)


def test_a_long_window_is_no_larger_a_program_than_a_short_one():
    def lines(n):
        buffer = rp.Buffer(2**16, ENVS, view=rp.NStep(n))
        sample = jax.jit(lambda state: buffer.sample(state, KEY, 8))
        return sample.lower(shapes(lambda: buffer.init(EXAMPLE))).as_text().count("\n")

    assert lines(1000) < 1.1 * lines(3)


def test_a_prioritized_sample_and_update_go_over_a_few_bytes_per_env():
    buffer = rp.Buffer(2**20, 2**16, view=rp.NStep(3), sampler=rp.Prioritized())

    def learn(state, key):
        batch = buffer.sample(state, key, 8)
        return buffer.update_priorities(state, batch.index, batch.weight)

    state = shapes(lambda: buffer.init(EXAMPLE))
    text = jax.jit(learn, donate_argnums=0).lower(state, KEY).compile().as_text()
    computations = hlo.parse(text)
    fused = {x.computation("calls") for body in computations.values() for x in body}
    unfused = [x for name, body in computations.items() if name not in fused for x in body]
    working = [x for x in unfused if x.operation not in hlo.NO_WORK]
    made = [x for x in working if "scatter" not in f"{x.name} {x.computation('calls')}"]
    assert max(array.size for x in made for array in x.results) == buffer.num_envs
