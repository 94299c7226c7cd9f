"""A policy's compiled program is reused when it may be, and never for another policy."""

import equinox as eqx
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest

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


def test_evaluate_compiles_a_program_once(compilations):
    def policy(params, obs, key):
        return (obs[:, 0] + 0.125 < params).astype(int), None

    assert rewarded_actions(policy, np.float32(0)) == 0
    before = compilations()
    assert rewarded_actions(policy, np.float32(1)) == 1
    assert compilations() == before > 0


def choosing(kind, move):
    """Policies that differ only in `move`, which a program's text could leave out."""
    table = np.zeros(5000, np.int32)
    table[2500] = move
    on_device = jnp.asarray(table)
    choose = {
        "argument": lambda params, zeros: zeros + params[move],
        "numpy": lambda params, zeros: jnp.asarray(table)[zeros + 2500],
        "jax": lambda params, zeros: on_device[zeros + 2500],
        "callback": lambda params, zeros: jax.pure_callback(lambda x: x + move, zeros, zeros),
    }[kind]
    return lambda params, obs, key: (choose(params, obs[:, 0].astype(int)), None)


@pytest.mark.parametrize("kind", ["argument", "numpy", "jax", "callback"])
def test_evaluate_never_takes_another_policys_program(kind):
    params = np.int32(0), np.int32(1)
    assert [rewarded_actions(choosing(kind, move), params) for move in (0, 1)] == [0, 1]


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
    collector = rp.Collector(gym.make_vec("CartPole-v1", 3), Threshold.__call__)
    assert not np.any(collector.collect(Threshold(0.2, 2), 1).action.tolist())
    before = compilations()
    assert np.all(collector.collect(Threshold(0.3, 3), 1).action.tolist())
    assert compilations() == before > 0


def test_an_equinox_module_may_use_its_numbers_in_python():
    collector = rp.Collector(gym.make_vec("CartPole-v1", 3), Threshold.in_python)
    assert not collector.collect(Threshold(0.2, 2), 1).action.any()
    assert collector.collect(Threshold(0.2, 3), 1).action.all()
