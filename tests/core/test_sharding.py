"""A sharded buffer behaves as one buffer, on four CPU devices."""

import dataclasses
import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxreplay as rp
from jaxreplay.backend.versions import set_mesh
from tests.core import test_jax_contract as contract
from tests.core.test_model import HIDING_CALLS, STACKS, twin_that_hides, twin_with_options
from tests.helpers import KEY, filled, quick_for
from tests.transforms.test_relabelling import reached, walk
from tests.twin import EVERY_CALL, VIEWS, Twin

pytestmark = pytest.mark.usefixtures("quick_compiles")


def mesh_of(kind, shape=(4,), names=("data",)):
    return jax.make_mesh(shape, names, axis_types=(kind,) * len(shape))


MESHES = {
    "auto": lambda: mesh_of(AxisType.Auto),
    "explicit": lambda: mesh_of(AxisType.Explicit),
    "auto, two axes": lambda: mesh_of(AxisType.Auto, (2, 2), ("model", "data")),
    "explicit, two axes": lambda: mesh_of(AxisType.Explicit, (2, 2), ("data", "model")),
}
_KINDS = ["auto", "explicit, two axes"]  # The list model takes turns on all four.
both_meshes = pytest.mark.parametrize(
    "mesh", quick_for([MESHES[kind] for kind in _KINDS], 1), ids=_KINDS
)


def assert_equal(a, b):
    jax.tree.map(np.testing.assert_array_equal, jax.device_get(a), jax.device_get(b))


@pytest.mark.thorough
@pytest.mark.parametrize("number", quick_for(range(len(VIEWS)), 4), ids=lambda k: str(VIEWS[k]))
def test_it_agrees_with_the_list_model(number):
    samplers = [rp.Uniform(), *(rp.Prioritized(normalize=n) for n in ("batch", "buffer", None))]
    buffer = rp.Buffer(
        4 * 9, 4, view=VIEWS[number], sampler=samplers[number % 4], frame_stack=STACKS
    )
    mesh = list(MESHES.values())[(number + number // 4) % 4]()
    calls = [
        "extend",
        "update",
        "add",
        "write",
        "add",
        "update",
        "clear",
        "add",
        "add_unmasked",
        "extend",
        "update",
    ]
    Twin(buffer.shard(mesh, "data"), seed=number).play(calls)


@pytest.mark.thorough
@pytest.mark.parametrize("number", quick_for([5, 8, 6], 0), ids=lambda k: str(VIEWS[k]))
def test_the_sampling_options_agree_with_the_list_model(number):
    mesh = list(MESHES.values())[(number + number // 4) % 4]()
    buffer = rp.Buffer(4 * 9, 4, view=VIEWS[number]).shard(mesh, "data")
    twin_with_options(buffer, prioritized=number != 8, seed=number).play(EVERY_CALL)


@pytest.mark.slow
@pytest.mark.parametrize("number", range(len(VIEWS)), ids=lambda k: str(VIEWS[k]))
def test_hiding_and_newest_agree_with_the_list_model(number):
    mesh = list(MESHES.values())[(number + number // 4) % 4]()
    buffer = rp.Buffer(4 * 9, 4, view=VIEWS[number]).shard(mesh, "data")
    twin_that_hides(buffer, prioritized=False, seed=number).play(HIDING_CALLS)
    if number % 3 == 0:
        twin_that_hides(buffer, prioritized=True, seed=number).play(HIDING_CALLS)


def test_priorities_of_several_batches_go_back_under_jit():
    buffer = rp.Buffer(16, 4, sampler=rp.Prioritized(1.0, epsilon=0))
    buffer = buffer.shard(mesh_of(AxisType.Auto), "data")
    state = filled(buffer, np.arange(16.0).reshape(4, 4))
    batch = buffer.sample(state, KEY, (4, 8))
    state = jax.jit(buffer.update_priorities)(state, batch.index, batch.data)
    assert_equal(buffer.priorities(state, batch.index), batch.data)


@dataclasses.dataclass(frozen=True)
class RowsAnywhere(rp.custom.View):
    """Its leaves have their rows in different places, and one is never zero."""

    def read(self, steps):
        window = steps.window(2)
        data = {"time first": window.sequence(time_major=True), "next": window.record() + 0.5}
        return data, jnp.ones_like(steps.held)


@pytest.mark.thorough
@both_meshes
def test_a_views_rows_may_lie_along_any_axis(mesh):
    one = rp.Buffer(16, 4, view=RowsAnywhere())
    many, x = one.shard(mesh(), "data"), np.arange(1.0, 17).reshape(4, 4)
    whole, spread = filled(one, x), filled(many, x)
    for shape in (8, (3, 8)):
        batch = jax.device_get(many.sample(spread, KEY, shape))
        read = functools.partial(one.read, whole)
        assert_equal(batch.data, (read if shape == 8 else jax.vmap(read))(batch.index).data)
    index = jax.tree.map(np.transpose, batch.index)
    for local in (False, True):
        assert_equal(many.read(spread, index, local=local), one.read(whole, index))
    nowhere = rp.Index(np.array([-1, 9]), np.array([0, 0]))
    assert_equal(many.read(spread, nowhere), one.read(whole, nowhere))


@pytest.mark.parametrize("change", [jnp.ravel, jnp.mean])
def test_a_view_whose_rows_cannot_be_joined_is_refused(change):
    @dataclasses.dataclass(frozen=True)
    class Merged(rp.custom.View):
        def read(self, steps):
            return change(steps.window(2).sequence(time_major=True)), steps.held

    buffer = rp.Buffer(16, 4, view=Merged()).shard(mesh_of(AxisType.Auto), "data")
    with pytest.raises(ValueError, match=r"Merged\.read returned data of shape .*cannot be joined"):
        buffer.sample(buffer.init(0.0), KEY, 8)


@pytest.mark.parametrize("under", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_an_index_on_an_explicit_mesh_can_be_indexed(under):
    buffer = rp.Buffer(16, 4).shard(mesh_of(AxisType.Explicit), "data")
    index = buffer.sample(filled(buffer, np.zeros((4, 4))), KEY, 8).index
    for item in (0, slice(1, 4), np.array([7, 0]), (slice(None), None), (None, -1), ...):
        picked = under(lambda index, item=item: index[item])(index)
        assert_equal(picked, jax.tree.map(lambda x, item=item: np.asarray(x)[item], index))
    assert index[:, None].env.sharding.spec[0] == "data"
    assert [int(one.env) for one in index] == [0, 0, 1, 1, 2, 2, 3, 3]


@pytest.mark.thorough
@both_meshes
def test_the_other_calls_give_what_one_buffer_gives(mesh):
    one = rp.Buffer(32, 4)
    many = one.shard(mesh(), "data")
    x = np.arange(44, dtype=np.float32).reshape(11, 4)
    steps = rp.Transition(x, x, x, x % 7 == 0, x < 0, x + 4)
    index = rp.Index(np.array([3, 0, 2, 2, 9]), np.array([4, 5, 3, 20, 4]))

    def facts(buffer):
        state = filled(buffer, steps, mask=x != 30)
        return [
            buffer.read_all(state),
            buffer.read_all(state, env_ids=[3, 0, 1], time_major=True, trajectory=True),
            buffer.read(state, index.shift(1), same_episode_as=index, view=rp.NStep(2), gamma=0.5),
            buffer.future(state, KEY, index, max_offset=np.arange(5)),
            buffer.split(state, KEY, 0.5),
            (buffer.newest(state), buffer.size(state), buffer.can_sample(state, 33)),
            buffer.sample(state, KEY, 8, per_env=True).index.env,
        ]

    assert_equal(facts(many), facts(one))


def skewed(sampler):
    """Four shards filled 1:2:3:4, whose priorities are 100 times apart, and the true mean."""
    value = np.arange(100, dtype=np.float32)[:, None] / 100 + np.arange(4)
    mask = np.arange(100)[:, None] < [25, 50, 75, 100]
    priority = (1 + value % 1) * [1e6, 1, 1e4, 1e2]
    return rp.Buffer(400, 4, sampler=sampler), value, mask, priority, value[mask].mean()


SAMPLERS = [rp.Uniform(), rp.Prioritized(1.0, 1.0, normalize=None)]


@pytest.mark.thorough
@pytest.mark.parametrize("sampler", SAMPLERS, ids=str)
@pytest.mark.parametrize("way", quick_for(["shard", "pmap", "shard_map", "vmap"], 0, 1))
def test_the_weighted_mean_is_unbiased(sampler, way):
    buffer, value, mask, priority, truth = skewed(sampler)
    mesh, local = mesh_of(AxisType.Auto), rp.Buffer(100, sampler=sampler)

    def own(value, mask, priority):
        state = local.extend(local.init(value[0, 0]), value, mask=mask, priority=priority)
        return local.sample(state, KEY, 10_000, axis_name="data")

    if way == "shard":
        buffer = buffer.shard(mesh, "data")
        batch = buffer.sample(filled(buffer, value, mask=mask, priority=priority), KEY, 40_000)
        assert batch.data.sharding.is_equivalent_to(NamedSharding(mesh, P("data")), 1)
    elif way == "shard_map":
        batch = jax.jit(
            jax.shard_map(own, mesh=mesh, in_specs=P(None, "data"), out_specs=P("data"))
        )(value, mask, priority)
    else:
        batch = getattr(jax, way)(own, axis_name="data")(
            *(x.T[..., None] for x in (value, mask, priority))
        )
    terms = (np.array(batch.weight, float) * np.array(batch.data)).reshape(4, -1)
    error = math.sqrt(terms.var(axis=1).sum() / terms.size / 4)
    assert abs(terms.mean() - truth) < 4 * error < abs(np.mean(batch.data) - truth) / 10


def test_devices_draw_different_rows_from_one_key():
    buffer = rp.Buffer(400, 4).shard(mesh_of(AxisType.Auto), "data")
    position = buffer.sample(filled(buffer, np.zeros((100, 4))), KEY, 32).index.position
    assert len({tuple(rows) for rows in np.reshape(position, (4, 8)).tolist()}) == 4


@pytest.mark.thorough
@both_meshes
def test_the_compiled_cycle_exchanges_only_scalars_and_copies_nothing(mesh):
    mesh = mesh()
    buffer, shards = contract.SEQUENCES.shard(mesh, "data"), mesh.shape["data"]

    @functools.partial(jax.jit, donate_argnums=0)
    def run(state, step, keys):
        def cycle(state, key):
            state = buffer.add(state, step)
            batch = buffer.sample(state, key, 64)
            later = buffer.future(state, key, batch.index, local=True)
            ahead = buffer.read(state, later, view=rp.Items(), local=True)
            state, reward = buffer.after(state, ahead), batch.weight
            state = buffer.update_priorities(state, batch.index, reward, local=True)
            return buffer.write(state, batch.index, {"reward": reward}, local=True), batch

        return lax.scan(cycle, state, keys)

    step = jax.device_put(contract.STEP, NamedSharding(mesh, P("data")))
    args = buffer.init(contract.EXAMPLE), step, jax.random.split(KEY, 5)
    for leaf in jax.tree.leaves(args[0]):
        assert {shard.data.nbytes for shard in leaf.addressable_shards} == {leaf.nbytes // shards}
    rp.assert_in_place(run, *args)
    text = run.lower(*args).compile().as_text()
    found = re.findall(
        r"= ([^=]*?) (?:all-\w+|all-to-all|collective-\w+|reduce-scatter)(?:-start)?\(", text
    )
    assert found and all(dims == "" for shape in found for dims in re.findall(r"\[(.*?)\]", shape))
    state, batches = run(*args)
    assert np.array(batches.valid)[-1].all()
    buffer.check(state)


def test_init_builds_each_shard_on_its_own_device():
    buffer = contract.PRIORITIZED.shard(mesh_of(AxisType.Auto), "data")
    memory = jax.jit(lambda: buffer.init(contract.EXAMPLE)).lower().compile().memory_analysis()
    taken = memory.output_size_in_bytes + memory.temp_size_in_bytes
    assert taken == pytest.approx(buffer.nbytes(contract.EXAMPLE) / 4, rel=0.01)


@pytest.mark.thorough
@both_meshes
def test_another_shards_index_is_served_or_reported(mesh):
    buffer = rp.Buffer(4, 4, sampler=rp.Prioritized(1.0, epsilon=0), donate=False).shard(
        mesh(), "data"
    )
    state = filled(buffer, np.arange(4)[None])
    index, priority = rp.Index(np.arange(4)[::-1], np.zeros(4, int)), np.array([8.0, 4, 2, 2])

    def shares(state):
        batch = jax.device_get(buffer.sample(state, KEY, 256, beta=0.0))
        chance = dict(zip(batch.data.tolist(), batch.probability * batch.weight, strict=True))
        return pytest.approx([chance[env] for env in range(4)])

    served = buffer.update_priorities(state, index, priority)
    assert shares(served) == [1 / 8, 1 / 8, 1 / 4, 1 / 2]
    # Every shard knows the largest priority.
    assert shares(buffer.add(served, np.array([0]), env_ids=[0])) == [
        8 / 22,
        2 / 22,
        4 / 22,
        8 / 22,
    ]
    assert_equal(jax.jit(buffer.update_priorities)(state, index, priority), served)
    skipped = buffer.update_priorities(state, index, priority, local=True)
    assert shares(skipped) == [1 / 4] * 4
    with pytest.raises(ValueError, match="4 rows were skipped because their index belongs"):
        buffer.check(skipped)
    assert not buffer.read(state, index, local=True).valid.any()
    batch, source = rp.mix(KEY, buffer.sample(state, KEY, 4), buffer.sample(state, KEY, 8))
    assert_equal(buffer.read(state, batch.index).data, batch.data)
    assert int(source.sum()) == 8


def test_bad_input():
    mesh, buffer = mesh_of(AxisType.Auto), rp.Buffer(8, 4)
    with pytest.raises(ValueError, match="num_envs is 6, which does not divide"):
        rp.Buffer(12, 6).shard(mesh, "data")
    with pytest.raises(ValueError, match="no axis 'envs'"):
        buffer.shard(mesh, "envs")
    sharded = buffer.shard(mesh, "data")
    state = sharded.add(sharded.init(0), jax.device_put(np.arange(4), jax.devices()[2]))
    with pytest.raises(ValueError, match="batch_size is 6, which does not divide"):
        sharded.sample(state, KEY, 6)
    other = buffer.shard(Mesh(np.array(jax.devices()[:2]), ("data",)), "data")
    for stranger in (buffer, other):
        with pytest.raises(ValueError, match="not on this buffer's mesh"):
            sharded.size(stranger.init(0))
    add = jax.jit(lambda state, ids: sharded.add(state, jnp.arange(4), env_ids=ids))
    state = add(state, np.array([7, 2, 2, 3]))
    assert sharded.sizes(state).tolist() == [1, 1, 1, 2]
    with pytest.raises(ValueError, match="3 steps were left out"):
        sharded.check(state)


@pytest.mark.thorough
@pytest.mark.parametrize("way", quick_for(["pmap", "shard_map"], 1))
def test_every_call_works_in_the_users_own_map(way):
    buffer = rp.Buffer(64, contract.ENVS, view=rp.NStep(2, partial=False), sampler=rp.Prioritized())
    queue = rp.Queue(16, contract.ENVS)

    def own(step):
        example = jax.tree.map(lambda x: x[0], step)

        def body(carry, key):
            state, batch, *_ = contract.every_call(buffer, carry[0], step, key)
            waiting, popped = queue.pop(queue.add(carry[1], step), 2)
            ready = queue.can_add(waiting) & ~buffer.can_sample(carry[0], axis_name="data")
            return (state, waiting), jnp.stack([batch.valid[0], popped.valid.all(), ready])

        carry = buffer.init(example), queue.init(contract.EXAMPLE, axis_name="data")
        return lax.scan(body, carry, jax.random.split(KEY, 2))[1]

    steps = jax.tree.map(lambda x: np.stack([x] * 4), contract.STEP)
    if way == "pmap":
        facts = jax.pmap(own, axis_name="data")(steps)
    else:
        mapped = jax.shard_map(
            own, mesh=mesh_of(AxisType.Auto), in_specs=P("data"), out_specs=P("data")
        )
        facts = jax.jit(mapped)(jax.tree.map(np.concatenate, steps))
    assert np.reshape(facts, (4, 2, 3)).tolist() == [[[True, False, True], [True, True, True]]] * 4


def test_pmap_states_take_one_line_and_share_the_largest_priority():
    buffer = rp.Buffer(2, sampler=rp.Prioritized(1.0, epsilon=0))
    states = jax.pmap(lambda _: buffer.init(0))(jnp.arange(4))

    @functools.partial(jax.pmap, axis_name="data", donate_argnums=0)
    def run(state, priority):
        state = buffer.add(state, jnp.zeros(1, int))
        state = buffer.update_priorities(state, buffer.newest(state), priority, axis_name="data")
        state = buffer.add(state, jnp.ones(1, int))
        batch = buffer.sample(state, KEY, 64)
        return state, jnp.where(batch.data == 1, batch.probability, 0).max()

    priority = np.array([[2.0], [4.0], [6.0], [np.nan]])
    rp.assert_in_place(run, states, priority)
    states, newest = run(states, priority)
    np.testing.assert_allclose(newest, [6 / 8, 6 / 10, 6 / 12, 6 / 7], rtol=1e-6)
    with pytest.raises(ValueError, match="1 priorities"):
        buffer.check(states)


def test_weights_without_replacement_when_a_shard_runs_out():
    buffer = rp.Buffer(20, 2).shard(mesh_of(AxisType.Auto, (2, 2), ("data", "model")), "data")
    state = filled(buffer, np.tile([1.0, 0.0], (10, 1)), mask=np.arange(10)[:, None] < [2, 10])
    batch = buffer.sample(state, KEY, 12, replace=False)
    assert np.mean(batch.weight * batch.data) == pytest.approx(2 / 12)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("view", "strategy", "local"),
    [
        (rp.Items(), "episode", False),
        (rp.Items(), "episode", True),
        (rp.NStep(2), "future", False),
        (rp.Sequences(2), "final", False),
    ],
    ids=str,
)
def test_hindsight_on_an_explicit_mesh(view, strategy, local):
    buffer = rp.Buffer(32, 4, view=view).shard(mesh_of(AxisType.Explicit), "data")
    state = filled(buffer, jax.tree.map(lambda x: np.repeat(x, 4, 1), walk(0, "truncated")))

    @jax.jit
    def goals(state):
        batch, options = buffer.sample(state, KEY, 128), {"strategy": strategy, "local": local}
        batch = rp.hindsight(buffer, state, KEY, batch, reward_fn=reached, ratio=1.0, **options)
        return batch.data.obs["achieved_goal"], batch.data.obs["desired_goal"]

    here, goal = (np.reshape(np.array(x), (128, -1))[:, 0] for x in goals(state))
    assert set(goal) == ({6} if strategy == "final" else {1, 2, 3, 4, 5, 6})
    assert (here < goal).all() == (strategy != "episode")


@pytest.mark.thorough
def test_a_rollout_on_an_explicit_mesh():
    mesh, x = mesh_of(AxisType.Explicit), np.arange(12, dtype=np.float32).reshape(3, 4)
    steps = rp.Trajectory(x, x, x, x == 5, x == 6, x)
    spread = jax.device_put(steps, NamedSharding(mesh, P(None, "data")))

    def learn(steps):
        targets = rp.gae(steps, steps.obs, steps.obs, gamma=0.9, lam=0.5)
        returns = rp.nstep_returns(steps, steps.obs, n=2, gamma=0.9)
        return rp.flatten(returns), rp.minibatches(KEY, targets, batch_size=4, batch_axes=2)

    expected = learn(steps)
    with set_mesh(mesh):
        jax.tree.map(np.testing.assert_allclose, jax.device_get(jax.jit(learn)(spread)), expected)
    with pytest.raises(ValueError, match="sharded across a mesh, but this state is not"):
        filled(rp.Buffer(16, 4), steps, spread)
