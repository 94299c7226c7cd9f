"""One checkpoint holds the batch of states that `vmap` or `pmap` gives."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

import jaxreplay as rp
from jaxreplay.backend.memory import default_device
from tests.helpers import KEY
from tests.io.scene import EXAMPLE, assert_same, make, stream

BUFFER = make(sampler=rp.Prioritized())
STEPS = jax.tree.map(lambda *x: np.stack(x, 1), stream(0, 20), stream(1, 20))


def started(steps):
    priority = steps + np.arange(40.0).reshape(20, 2)
    mask = np.arange(20)[:, None] < steps - np.arange(2)
    return BUFFER.extend(BUFFER.init(EXAMPLE), STEPS, mask=mask, priority=priority)


def trained(state):
    state = BUFFER.add(state, jax.tree.map(lambda x: x[3], STEPS))
    return BUFFER.sample(state, KEY, 16)


@pytest.mark.thorough
@pytest.mark.parametrize("background", [False, True])
def test_the_states_of_pmap_go_back_to_their_devices(tmp_path, background):
    states = jax.pmap(started)(np.array([20, 0, 7]))
    rp.save(tmp_path, BUFFER, states, background=background)
    loaded, restored = rp.load(tmp_path)
    assert loaded == BUFFER
    for x in jax.tree.leaves(restored):
        assert [shard.device for shard in x.addressable_shards] == jax.devices()[:3]
    assert_same(*map(jax.pmap(trained), (restored, states)))


@pytest.mark.thorough
def test_the_states_of_nested_vmaps_keep_their_axes(tmp_path):
    states = jax.jit(jax.vmap(jax.vmap(started)))(np.array([[20, 3, 0], [7, 13, 1]]))
    rp.save(tmp_path, BUFFER, states)
    _, restored = rp.load(tmp_path)
    assert not any(x.committed for x in jax.tree.leaves(restored))  # so pmap takes them too
    assert_same(*map(jax.jit(jax.vmap(jax.vmap(trained))), (restored, states)))
    rp.save(tmp_path, BUFFER, jax.device_get(states), background=True).result()
    assert_same(rp.load(tmp_path)[1], restored)

    with pytest.raises(ValueError, match=r"batch of states.* before shard"):
        rp.load(tmp_path, BUFFER.shard(Mesh(jax.devices()[:2], ("envs",)), "envs"))
    with pytest.raises(ValueError, match="not 3 envs of 12"):
        rp.save(tmp_path, make(3, sampler=rp.Prioritized()), states)
    with pytest.raises(ValueError, match="has no states"):
        rp.save(tmp_path, BUFFER, jax.tree.map(lambda x: np.asarray(x)[:0], states))


def test_with_fewer_devices_than_states_they_are_loaded_on_one(tmp_path, monkeypatch):
    states = jax.pmap(started)(np.array([20, 0, 7]))
    rp.save(tmp_path, BUFFER, states)
    monkeypatch.setattr(jax, "local_devices", lambda **_: jax.devices()[:1])
    _, restored = rp.load(tmp_path)
    assert restored.store.cursors.devices() == {default_device()}
    assert jax.vmap(BUFFER.sizes)(restored).tolist() == [[12, 12], [0, 0], [7, 6]]
