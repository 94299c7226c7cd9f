"""`Buffer.on`: the state stays on its device, the batches go to the learner, and nothing waits."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxreplay as rp
from jaxreplay import plots
from jaxreplay.backend.versions import set_mesh
from jaxreplay.io.checkpoints import loading
from tests.core.test_model import STACKS
from tests.helpers import EXAMPLE, KEY, episode, filled
from tests.twin import EVERY_CALL, TILES, Twin

pytestmark = pytest.mark.usefixtures("quick_compiles")
PLAIN = rp.Buffer(64, view=rp.NStep(2), sampler=rp.Prioritized())
STEPS = episode(range(21), end="truncated")


@pytest.fixture
def host():
    return jax.devices()[3]


def learners():
    """The default device, and two devices that split each of `K` batches."""
    mesh = Mesh(np.array(jax.devices()[:2]), "data")
    return {"device": jax.devices()[0], "sharding": NamedSharding(mesh, P(None, "data"))}


def devices_of(tree):
    return set().union(*(x.devices() for x in jax.tree.leaves(tree)))


@pytest.mark.thorough
def test_it_agrees_with_the_list_model(host):
    settings = {"sampler": rp.Prioritized(), "frame_stack": STACKS, "compression": TILES}
    buffer = rp.Buffer(3 * 21, 3, view=rp.NStep(3, 0.5), **settings)
    twin = Twin(buffer.on(host, batches_to=jax.devices()[0]), seed=2)
    twin.play(EVERY_CALL)
    assert devices_of(twin.state) == {host}


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["device", "sharding"])
def test_arguments_come_from_the_learner_and_batches_go_there(host, kind):
    learner = learners()[kind]
    buffer = PLAIN.on(host, batches_to=learner)
    state, plain = filled(buffer, jax.device_put(STEPS, jax.devices()[1])), filled(PLAIN, STEPS)
    for _ in range(2):
        batch = buffer.sample(state, jax.device_put(KEY, jax.devices()[2]), (3, 8))
        expected = PLAIN.sample(plain, KEY, (3, 8))
        jax.tree.map(np.testing.assert_array_equal, batch, expected)
        state = buffer.update_priorities(state, batch.index, batch.data.obs)
        state = buffer.write(state, batch.index, {"reward": batch.data.obs})
        plain = PLAIN.update_priorities(plain, expected.index, expected.data.obs)
        plain = PLAIN.write(plain, expected.index, {"reward": expected.data.obs})
    later = buffer.future(state, KEY, batch.index)
    rows = batch, later, buffer.read(state, later), buffer.priorities(state, later)
    assert (buffer.offset(batch.index, buffer.newest(state)[0]) >= 0).all()
    wanted = jax.device_put(jnp.zeros((3, 8)), learner).sharding
    assert all(x.sharding == wanted for x in jax.tree.leaves(rows))
    assert devices_of((state, buffer.read_all(state), buffer.stats(state))) == {host}
    assert buffer.describe(state).settings["device"] == str(host)
    assert "2 of 2 steps" in plots.window(buffer, state, rp.Index(0, 3)).get_title("left")


@contextlib.contextmanager
def busy_learner(batch):
    """Yields TD errors whose computation spins until the block ends, on memory that it shares."""
    memory = np.ones(256, np.uint8)
    flags = memory[-memory.ctypes.data % 64 :][:128]  # JAX shares only aligned memory.

    def learn(flags, obs):
        def spins(carry):
            return (flags[carry[0] % 128] == 1) & (carry[0] < 10**6)

        def turn(carry):
            return carry[0] + 1, jnp.tanh(carry[1] @ carry[1])

        return obs + jax.lax.while_loop(spins, turn, (0, jnp.ones((128, 128))))[1].min()

    place = batch.data.obs.sharding
    everywhere = NamedSharding(place.mesh, P()) if isinstance(place, NamedSharding) else place
    try:
        yield jax.jit(learn)(jax.device_put(flags, everywhere, may_alias=True), batch.data.obs)
    finally:
        flags[:] = 0


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["device", "sharding"])
@pytest.mark.skipif(jax.__version_info__ < (0, 7), reason="Its transfers between CPUs wait.")
def test_no_call_waits_for_the_learner(host, kind):
    buffer, key = PLAIN.on(host, batches_to=learners()[kind]), jax.device_put(KEY, host)
    state = filled(buffer, STEPS)
    batch = buffer.sample(state, key, (3, 8))
    with busy_learner(batch) as errors:
        state = buffer.extend(state, STEPS)
        assert np.asarray(buffer.sample(state, key, (3, 8)).valid).all()
        state = buffer.update_priorities(state, batch.index, errors)
        for _ in range(5):  # The ring goes round.
            state = buffer.extend(state, STEPS)
        following = buffer.sample(state, key, (3, 8))
        assert not errors.is_ready()
    assert following.valid.all()


@pytest.mark.thorough
def test_files_fill_it_without_passing_through_another_device(host, tmp_path, monkeypatch):
    buffer = PLAIN.on(host, batches_to=jax.devices()[0])
    state = filled(buffer, STEPS)
    rp.save(tmp_path, buffer, state)
    episodes = list(rp.export_episodes(buffer, state))
    monkeypatch.setattr(loading, "allowing_transfers", contextlib.nullcontext)
    with jax.transfer_guard_device_to_device("disallow_explicit"):
        states = rp.load(tmp_path, buffer)[1], rp.load_dataset(episodes, buffer)[1]
    for loaded in states:
        assert devices_of(loaded) == {host}
        assert all(x.committed for x in jax.tree.leaves(loaded))
        jax.tree.map(np.testing.assert_array_equal, *map(buffer.read_all, (loaded, state)))


@pytest.mark.thorough
def test_hindsight_takes_a_key_on_either_device(host):
    obs = {"achieved_goal": STEPS.obs, "desired_goal": STEPS.obs * 0}
    steps = STEPS.replace(obs=obs, next_obs=obs | {"achieved_goal": STEPS.next_obs})

    def relabelled(buffer, key):
        state = filled(buffer, steps)
        batch = buffer.sample(state, key, 8)
        return rp.hindsight(
            buffer, state, key, batch, reward_fn=lambda a, b: a - b, strategy="episode"
        )

    found = relabelled(PLAIN.on(host, jax.devices()[0]), jax.device_put(KEY, host))
    jax.tree.map(np.testing.assert_array_equal, found, relabelled(PLAIN, KEY))
    assert devices_of(found) == {jax.devices()[0]}


@pytest.mark.thorough
def test_it_works_while_the_learners_mesh_is_set(host):
    sharding = learners()["sharding"]
    buffer = PLAIN.on(host, batches_to=sharding)
    with set_mesh(sharding.mesh):
        state = filled(buffer, STEPS)
        batch = buffer.sample(state, jax.random.key(0), (3, 8))
        state = buffer.update_priorities(state, batch.index, batch.data.obs * 2)
        assert buffer.can_sample(state)
        assert int(buffer.size(state)) == int(buffer.stats(state)["size"]) == 20
        assert buffer.describe(state).size == 20
        buffer.check(state)
    assert devices_of(state) == {host}


@pytest.mark.thorough
def test_a_jit_that_runs_elsewhere_is_shown_the_right_loop(host):
    default = jax.devices()[0]
    for buffer in (PLAIN.on(host), PLAIN.on(host, default), PLAIN.on(default, batches_to=host)):
        state = filled(buffer, STEPS)
        for call in (
            lambda s, b=buffer: b.sample(s, KEY, 4),
            lambda s, b=buffer: b.extend(s, STEPS),
            lambda s, b=buffer: b.init(EXAMPLE),
        ):
            with pytest.raises(TypeError, match=r"runs elsewhere(.|\n)*jitted_learn\(learner"):
                jax.jit(call)(state)
        assert devices_of(jax.jit(PLAIN.extend)(state, STEPS)) == devices_of(state)
    with jax.default_device(host):
        buffer = PLAIN.on(host)
        assert devices_of(jax.jit(buffer.extend)(buffer.init(EXAMPLE), STEPS)) == {host}


def test_mistakes_are_named(host):
    sharding = learners()["sharding"]
    with pytest.raises(TypeError, match="device is 'cpu', but must be one JAX device"):
        PLAIN.on("cpu")
    with pytest.raises(TypeError, match="batches_to is 0"):
        PLAIN.on(host, 0)
    with pytest.raises(ValueError, match="either sharded or on one device"):
        rp.Buffer(8, 2).on(host).shard(sharding.mesh, "data")
    with jax.default_device(host):
        uncommitted = PLAIN.init(EXAMPLE)
    for state in (PLAIN.init(EXAMPLE), jax.device_get(PLAIN.init(EXAMPLE)), uncommitted):
        with pytest.raises(ValueError, match=r"not committed to .*jax.device_put\(state"):
            PLAIN.on(host).extend(state, STEPS)
        assert devices_of(PLAIN.on(host).extend(jax.device_put(state, host), STEPS)) == {host}
    buffer = PLAIN.on(host, sharding)
    for size in (8, (2, 3)):
        with pytest.raises(ValueError, match="cannot split"):
            buffer.sample(filled(buffer, STEPS), KEY, size)
