"""A policy's compiled program is reused when it may be, and never for another policy."""

import equinox as eqx
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxreplay as rp
from tests.host.envs import Counter

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture
def compilations(caplog):
    """Counts the programs that XLA has compiled."""
    with jax.log_compiles():
        yield lambda: sum("Finished XLA compilation" in text for text in caplog.messages)


def rewarded_actions(policy, params=None):
    """The action that `evaluate` takes, as the return of an episode of one step."""
    env = Counter(length=1)
    env.step = lambda action: (env.state, float(action), True, False, {})
    return rp.evaluate(env, policy, params, 1).returns.item()


def test_evaluate_compiles_a_jitted_policy_once(compilations):
    @jax.jit
    def policy(params, obs, key):
        return (obs[:, 0] + 0.125 < params).astype(int), None

    assert rewarded_actions(policy, np.float32(0)) == 0
    before = compilations()
    assert rewarded_actions(policy, np.float32(1)) == 1
    assert compilations() == before > 0


@pytest.mark.thorough
@pytest.mark.parametrize("wrap", [jax.jit, nnx.jit, None])
def test_a_step_of_a_jitted_or_random_policy_is_one_program(wrap, compilations):
    envs, net = gym.make_vec("CartPole-v1", 3), nnx.Linear(4, 2, rngs=nnx.Rngs(0))
    policy = rp.random_policy(envs.single_action_space)
    if wrap:
        policy = wrap(lambda net, obs, key: (net(obs).argmax(-1), None))
    collector = rp.Collector(envs, policy, seed=0)
    jax.clear_caches()  # Now each program that runs is compiled, and so counted.
    before = compilations()
    collector.collect(net, 2)
    assert compilations() - before == 2  # One for the steps, and one that unpacks their block.
    net.bias[...] = np.float32([0, 100])
    before = compilations()
    steps = collector.collect(net, 2)
    assert compilations() == before > 0
    assert wrap is None or steps.action.all()


def test_a_step_of_a_policy_that_cannot_be_inlined_is_two_programs(compilations):
    policy = jax.jit(lambda n, obs, key: (sum([obs[:, 0] > 0] * n), None), static_argnums=0)
    collector = rp.Collector(gym.make_vec("CartPole-v1", 3), policy, seed=0)
    jax.clear_caches()
    before = compilations()
    collector.collect(1, 2)
    assert compilations() - before == 3  # The policy's key takes one of its own.


def test_evaluate_follows_params_to_another_device():
    def policy(params, obs, key):
        return params[None], None

    for move, device in enumerate(jax.devices()[:2]):
        assert rewarded_actions(policy, jax.device_put(move, device)) == move


class Threshold(eqx.Module):
    epsilon: float
    repeats: int

    def __call__(self, obs, key):
        return jnp.full(len(obs), self.epsilon * self.repeats > 0.5, int), None

    def in_python(self, obs, key):
        return jnp.full(len(obs), sum([self.epsilon] * self.repeats) > 0.5, int), None


def test_a_new_number_in_an_equinox_module_compiles_nothing(compilations):
    collector = rp.Collector(gym.make_vec("CartPole-v1", 3), Threshold.__call__, jit=True)
    assert not np.any(collector.collect(Threshold(0.2, 2), 1).action.tolist())
    before = compilations()
    assert np.all(collector.collect(Threshold(0.3, 3), 1).action.tolist())
    assert compilations() == before > 0


def test_an_equinox_module_may_use_its_numbers_in_python():
    collector = rp.Collector(gym.make_vec("CartPole-v1", 3), Threshold.in_python, jit=True)
    assert not collector.collect(Threshold(0.2, 2), 1).action.any()
    assert collector.collect(Threshold(0.2, 3), 1).action.all()
