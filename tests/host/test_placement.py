"""Steps land on the device, or the shards, that were asked for."""

import contextlib
import functools

import chex
import gymnasium as gym
import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxreplay as rp
from jaxreplay import Buffer
from jaxreplay.backend.versions import set_mesh
from jaxreplay.host.collector import Collector
from tests.host.envs import Counter, coin, counters, first_action, joined
from tests.processes import run_pair

LENGTHS = (2, 3, 4, 5)


def linear(params, obs, key):
    return jax.random.categorical(key, obs @ params), {"logits": obs @ params}


def test_a_device_gets_every_leaf():
    device = jax.devices()[2]
    collector = Collector(counters(), first_action, device=device)
    for tree in collector.collect(None, 6), next(collector.steps(None)), collector.obs:
        assert all(leaf.devices() == {device} for leaf in jax.tree.leaves(tree))


@pytest.mark.parametrize("large", [False, True])
def test_steps_that_stay_on_the_host_are_numpy_arrays_that_never_change(large, monkeypatch):
    if large:
        monkeypatch.setattr("jaxreplay.host.steppers.LARGE_BYTES", 0)

    def run(device):
        collector = Collector(counters(), coin, seed=0, device=device)
        return collector.obs, collector.collect(None, 6), list(collector.steps(None, 3))

    steps = run("host")
    assert all(type(leaf) is np.ndarray for leaf in jax.tree.leaves(steps))
    chex.assert_trees_all_equal(steps, jax.device_get(run(None)), strict=True)


@pytest.mark.parametrize("is_set", [False, True])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_envs_are_split_over_a_mesh_axis(axis_type, is_set):
    if axis_type == AxisType.Explicit and jax.__version_info__ < (0, 7):
        pytest.skip("This jax cannot multiply a host array by one on an Explicit mesh.")
    mesh = jax.make_mesh((2, 2), ("envs", "model"), axis_types=(axis_type,) * 2)
    params = np.ones((3, 2), np.float32)
    expected = Collector(counters(lengths=LENGTHS), linear, seed=0).collect(params, 6)
    with set_mesh(mesh) if is_set else contextlib.nullcontext():
        device = NamedSharding(mesh, P("envs"))
        collector = Collector(counters(lengths=LENGTHS), linear, seed=0, device=device)
        params = jax.device_put(params, NamedSharding(mesh, P()))
        steps, step = collector.collect(params, 6), next(collector.steps(params))
    chex.assert_trees_all_equal(jax.device_get(steps), jax.device_get(expected))
    for tree, spec in (steps, P(None, "envs")), (step, P("envs")), (collector.obs, P("envs")):
        assert all(leaf.sharding == NamedSharding(mesh, spec) for leaf in jax.tree.leaves(tree))


@pytest.mark.parametrize(
    ("spec", "message"), [(P("envs"), "multiple of 4"), (P(None, "envs"), "Time is added")]
)
def test_a_sharding_that_does_not_fit_is_refused(spec, message):
    with pytest.raises(ValueError, match=message):
        Collector(
            counters(), first_action, device=NamedSharding(jax.make_mesh((4,), ("envs",)), spec)
        )


@pytest.mark.slow
def test_each_process_steps_its_own_envs():
    run_pair("tests.host.two_processes")


@pytest.mark.thorough
@pytest.mark.parametrize("order", [[0, 1, 2, 3], [3, 1]])
def test_a_list_of_devices_gives_each_its_part_ready_for_pmap(order):
    devices, lengths, params = [jax.devices()[i] for i in order], 2 * LENGTHS, np.ones((3, 2))
    share = len(lengths) // len(devices)
    whole = joined(Collector(counters(lengths=lengths), linear, seed=0).collect(params, 6))
    collector = Collector(counters(lengths=lengths), linear, seed=0, device=devices)
    steps = collector.collect(params, 6)
    for leaf, expected in zip(jax.tree.leaves(steps), jax.tree.leaves(whole), strict=True):
        parts = {shard.device: shard.data for shard in leaf.addressable_shards}
        for i, device in enumerate(devices):
            np.testing.assert_array_equal(parts[device][0], expected[:, i * share :][:, :share])
    assert collector.obs.shape == (len(devices), share, 3)

    buffer, example = Buffer(16 * share, num_envs=share), collector.example(params)
    pmap = functools.partial(jax.pmap, devices=devices)
    state = pmap(lambda _: buffer.init(example))(np.zeros(len(devices)))
    step = next(collector.steps(params))
    with jax.transfer_guard("disallow"):
        state = pmap(buffer.add)(pmap(buffer.extend)(state, steps), step)
    assert np.sum(pmap(buffer.size)(state)) == collector.num_steps


@pytest.mark.parametrize(
    ("order", "message"), [([0, 1, 2], "multiple of 3"), ([0, 0], "each once"), ([], "must hold")]
)
def test_a_list_of_devices_that_does_not_fit_is_refused(order, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Collector(counters(), first_action, device=[jax.devices()[i] for i in order])


@pytest.mark.thorough
@pytest.mark.parametrize("size", [3, 2**15], ids=["small", "large"])
@pytest.mark.parametrize("wrap", [lambda policy: policy, jax.jit], ids=["plain", "jitted"])
def test_a_transfer_guard_lets_the_collectors_transfers_pass(wrap, size):
    def make():
        space = gym.spaces.Box(0, np.inf, (size,))
        return [gym.wrappers.TransformObservation(Counter(), lambda x: np.resize(x, size), space)]

    policy, params = wrap(coin), {"scale": np.ones(2), "on device": jax.numpy.ones(2)}
    with jax.transfer_guard("disallow"):
        collector = rp.Collector(make(), policy, seed=0, critic=wrap(lambda _, obs: obs[:, 2]))
        collector.example(params)
        steps = collector.collect(params, 4)
        collector.collect(params, 1, policy=rp.random_policy(Counter.action_space))
        collector.set_state(collector.get_state())
        assert collector.obs.shape == next(collector.steps(params)).obs.shape
        assert rp.evaluate(make(), policy, params, 1).lengths.tolist() == [3]
        with rp.Actors([collector], params, 2) as actors:
            assert actors.get().num_steps == 2
    assert steps.extras["next_value"][:, 0].tolist() == [1, 2, 3, 1]
