"""Every plot draws the same wherever the state is, and leaves the storage there."""

import jax
import numpy as np
import pytest
from matplotlib import pyplot

import jaxreplay as rp
from jaxreplay import plots
from jaxreplay.backend.memory import total_bytes
from tests import helpers
from tests.inspection.scene import BUFFER, empty, filled, steps

pytestmark = pytest.mark.usefixtures("quick_compiles")
INDEX = rp.Index(1, 4)
BATCH = rp.Batch(None, helpers.at(3, 8), np.ones(2), np.ones(2), np.ones(2, bool))
ARGUMENTS = dict.fromkeys(["episode", "frames", "timeline", "window"], (INDEX,)) | {"ages": [BATCH]}


def draw(name, buffer, state):
    """The numbers in a plot's lines, images and bars."""
    axes, found = getattr(plots, name)(buffer, state, *ARGUMENTS.get(name, ())), []
    for ax in np.ravel(axes):
        found += [x.get_xydata() for x in ax.lines] + [x.get_array() for x in ax.images]
        found += [x.get_patch_transform().transform(x.get_path().vertices) for x in ax.patches]
    pyplot.close()
    return np.concatenate([np.ravel(x) for x in found])


@pytest.fixture(scope="module")
def expected(state):
    return {name: draw(name, BUFFER, state) for name in plots.__all__}


def assert_draws(expected, buffer, state):
    for name, numbers in expected.items():
        np.testing.assert_allclose(draw(name, buffer, state), numbers, rtol=1e-6, err_msg=name)


@pytest.mark.thorough
def test_sharded(expected):
    buffer = BUFFER.shard(jax.make_mesh((4,), ("envs",)), "envs")
    assert_draws(expected, buffer, filled(buffer))


@pytest.mark.slow
def test_on_a_device_outside_the_learners_mesh(expected):
    buffer = BUFFER.on(jax.devices()[3], jax.devices()[0])
    state = filled(buffer)
    with jax.set_mesh(jax.make_mesh((2,), ("learner",), devices=jax.devices()[:2])):
        assert_draws(expected, buffer, state)


@pytest.mark.thorough
def test_one_state_of_a_pmap(expected):
    def fill(scale):
        block = steps().replace(reward=steps().reward * scale)
        return BUFFER.extend(empty(), block, priority=block.reward**2)

    states = jax.pmap(fill)(np.float32([5, 1]))
    with pytest.raises(ValueError, match="batch of states"):
        plots.envs(BUFFER, states)
    second = jax.tree.map(lambda x: x[1], states)
    assert_draws(expected, BUFFER, second)
    assert BUFFER.describe(second).returns.tolist() == [15, 15]


@pytest.mark.thorough
def test_the_storage_stays_on_the_devices(monkeypatch):
    # On a CPU, only an array that is split over devices must be copied to be read.
    buffer = rp.Buffer(4096, 4, view=rp.NStep(2), sampler=rp.Prioritized())
    buffer = buffer.shard(jax.make_mesh((2,), ("envs",)), "envs")
    obs, zeros = np.ones((1024, 4, 48, 48), np.float32), np.zeros((1024, 4), np.float32)
    ends = np.arange(4096).reshape(1024, 4) % 799 == 798
    block = rp.Transition(obs, zeros, zeros + 1, ends, zeros > 0, obs, {"latent": obs[:, :, :16]})
    state = helpers.filled(buffer, block)
    array_type, fetched = type(state.store.cursors), []
    fetch = array_type._value.fget
    counted = property(lambda array: fetched.append(array.nbytes) or fetch(array))
    monkeypatch.setattr(array_type, "_value", counted)

    def share_fetched(call, *args):
        fetched.clear()
        call(*args)
        return sum(fetched) / total_bytes(state)

    for name in plots.__all__:
        assert 0 < share_fetched(draw, name, buffer, state) < 0.02, name
    assert 0 < share_fetched(buffer.describe, state) < 0.02
    assert share_fetched(buffer.check, state) < 0.001
    assert share_fetched(jax.tree.map, np.asarray, state) == 1  # The count misses nothing.
