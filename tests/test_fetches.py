"""No call trips a guard on device-to-host transfers, and none fetches an option on the device.

`test_docs.py` runs every public name's example under the same guard.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as rp
from jaxreplay.backend.memory import fetch, format_bytes
from tests.helpers import KEY, episode, filled
from tests.host.envs import Counter, coin
from tests.stand_in import guarded_fetches

pytestmark = pytest.mark.usefixtures("quick_compiles")
BUFFER = rp.Buffer(32, view=rp.NStep(3), sampler=rp.Prioritized())
STEPS = episode(range(13), end="terminated")


def test_the_guard_tells_implicit_fetches_from_explicit_ones():
    x = jnp.ones(())
    with guarded_fetches() as fetched:
        assert fetch(x) == float(x)
    assert len(fetched) == 1 and fetched[0] is x
    with pytest.raises(AssertionError, match="at jaxreplay/backend/memory"), guarded_fetches():
        format_bytes(x)


@pytest.mark.thorough
@pytest.mark.skipif(sys.version_info < (3, 12), reason="The guard does not see np.asarray.")
@pytest.mark.parametrize("wrap", [lambda policy: policy, jax.jit], ids=["plain", "jitted"])
def test_the_collector_fetches_under_the_guard(wrap):
    policy, params, buffer = wrap(coin), {"scale": jnp.ones(2)}, rp.Buffer(16)
    with guarded_fetches() as fetched:
        critic = wrap(lambda _, obs: obs[:, 2])
        collector = rp.Collector([Counter()], policy, seed=0, critic=critic)
        state = buffer.init(collector.example(params))
        assert collector.collect(params, 4).valid.shape == (4, 1)
        collector.set_state(collector.get_state())
        assert collector.obs.shape == next(collector.steps(params)).obs.shape
        assert buffer.size(collector.fill(buffer, state, params, 3)) == 3
        assert rp.evaluate([Counter()], policy, params, 1).lengths.tolist() == [3]
        with rp.Actors([collector], params, 2) as actors:
            assert actors.get().num_steps == 2
    assert fetched


def sample(state, **options):
    return BUFFER.sample(state, KEY, 8, **options)


def mix(state, fraction):
    return rp.mix(KEY, sample(state), sample(state, gamma=0.1), fraction=fraction)


OPTIONS = {
    "beta": (0.3, lambda state, x: sample(state, beta=x)),
    "gamma": (0.5, lambda state, x: sample(state, gamma=x)),
    "horizon": (2, lambda state, x: sample(state, horizon=x)),
    "newest": (5, lambda state, x: sample(state, sampler=rp.Uniform(), newest=x)),
    "read": (0.5, lambda state, x: BUFFER.read(state, rp.Index(0, 1), gamma=x)),
    "read_all": ([0], lambda state, x: BUFFER.read_all(state, env_ids=x)),
    "mix": (0.5, mix),
    "gae": (0.5, lambda state, x: rp.gae(TRAJECTORY, VALUES, VALUES, gamma=x, lam=x)),
}
TRAJECTORY = rp.Trajectory(**{**vars(STEPS), "valid": np.ones((12, 1), bool)})
VALUES = np.ones((12, 1), np.float32)


@pytest.mark.thorough
@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_on_the_device_stays_there(name):
    (value, call), state = OPTIONS[name], filled(BUFFER, STEPS)
    on_device = jnp.asarray(np.array(value))
    with guarded_fetches() as fetched:
        result = call(state, on_device)
    assert not any(x is on_device for x in fetched)
    jax.tree.map(np.testing.assert_allclose, result, call(state, value))
