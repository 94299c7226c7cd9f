"""What a collector does with any env: carries, critics, counts and infos."""

import chex
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, struct

from jaxreplay import Transition
from jaxreplay.backend.versions import enable_x64
from jaxreplay.host.collector import Collector
from jaxreplay.host.evaluation import evaluate
from tests.host.envs import (
    MODES,
    coin,
    counters,
    counting,
    first_action,
    joined,
    of_env,
    weigh,
    weigh_and_count,
)

KINDS = [*MODES, "list"]


@pytest.mark.parametrize("kind", KINDS)
def test_carries_restart_with_each_episode_and_survive_between_calls(kind):
    collector = Collector(
        counters(kind),
        counting,
        carry=jnp.array([10, 20]),
        critic=weigh_and_count,
        critic_carry=jnp.array([50]),
    )
    steps = joined(*(collector.collect(None, 2) for _ in range(5)))
    for env, start in enumerate([10, 20]):
        own = of_env(steps, env)
        age = own.obs[:, 2]
        np.testing.assert_array_equal(own.extras["seen"], own.obs)
        np.testing.assert_array_equal(own.extras["carry"], start + age)
        np.testing.assert_array_equal(own.extras["critic_carry"], 50 + age)
        np.testing.assert_array_equal(own.extras["value"]["count"], 50 + age)
        # The final observation is valued with its own episode's carry, not a fresh one.
        np.testing.assert_array_equal(own.extras["next_value"]["count"], 51 + age)
        np.testing.assert_array_equal(own.extras["next_value"]["v"], weigh(None, own.next_obs))


@pytest.mark.parametrize("kind", KINDS)
def test_next_value_is_the_value_of_the_true_next_observation(kind):
    steps = jax.device_get(Collector(counters(kind), first_action, critic=weigh).collect(None, 7))
    assert steps.extras["next_value"][1, 0] == 2
    np.testing.assert_array_equal(steps.extras["value"], weigh(None, steps.obs))
    np.testing.assert_array_equal(steps.extras["next_value"], weigh(None, steps.next_obs))


@pytest.mark.parametrize("kind", KINDS)
def test_episodes_counts_and_infos(kind):
    collector = Collector(counters(kind), first_action)
    collector.collect(None, 1)
    assert collector.episodes == []
    steps = collector.collect(None, 2)
    assert collector.episodes == [
        (3.0, 2, 0, {"step": 2, "score": 0.5}),
        (6.0, 3, 1, {"step": 3, "score": 0.5}),
    ]
    assert collector.num_steps == 2 + steps.valid.sum()
    assert len(collector.infos) == 2
    collector.collect(None, 2)
    assert collector.episodes == [(3.0, 2, 0, {"step": 2, "score": 1.5})]
    assert collector.num_episodes == 3


@pytest.mark.parametrize("kind", KINDS)
def test_info_keys_are_those_of_the_step_not_of_the_reset(kind):
    keys = {"step": 0, "score": -1.0}
    own = of_env(Collector(counters(kind), first_action, info_keys=keys).collect(None, 6), 0)
    assert own.extras["step"][:4].tolist() == [1, 2, 1, 2]
    assert own.extras["score"][:4].tolist() == [-1, 0.5, -1, 1.5]


def test_info_keys_by_name_take_their_dtype_from_the_reset():
    collector = Collector(counters(), first_action, info_keys=["step"])
    assert collector.example(None).extras["step"].dtype == np.int32
    with pytest.raises(ValueError, match=r"info_keys=\{'score': 0.0\}"):
        Collector(counters(), first_action, info_keys=["score"])


def test_a_seed_fixes_the_steps_however_they_are_asked_for():
    whole = Collector(counters(), coin, seed=3).collect(None, 30)
    collector = Collector(counters(), coin, seed=3)
    single = [jax.tree.map(lambda x: np.asarray(x)[None], s) for s in collector.steps(None, 30)]
    chex.assert_trees_all_equal(joined(*single), jax.device_get(whole))
    assert 15 < whole.action.sum() < 45
    assert (collector.collect(None, 30).action != whole.action).any()
    collector.reset(seed=3)
    np.testing.assert_array_equal(collector.collect(None, 30).action, whole.action)
    other = Collector(counters(), coin, seed=4).collect(None, 30)
    assert (other.action != whole.action).any()


def test_steps_takes_the_latest_params_from_a_function():
    collector = Collector(counters(), lambda params, obs, key: (jnp.full(2, params), None))
    actions = []
    for step in collector.steps(lambda: len(actions) % 2, max_steps=3):
        actions.append(int(step.action[0]))
    assert actions == [0, 1, 0]


ODD = {
    "bool": np.array([[True, False, True]] * 2),
    "uint8": np.array([255, 1], np.uint8),
    "int32": np.array([16777217, -1], np.int32),
    "float16": np.array([[1.5, np.nan, -0.0]] * 2, np.float16),
    "nan": np.array([0x7FC00123, 1], np.uint32).view(np.float32),
    "empty": np.zeros((2, 0), np.float32),
}


@pytest.mark.parametrize(
    "extras",
    [
        ODD,
        ODD | {"large": np.ones((2, 2**16), np.float32)},
        {"bfloat16": np.array([1.5, 3], jnp.bfloat16), "complex": np.array([1j, 2], np.complex64)},
    ],
)
def test_leaves_reach_the_device_bit_for_bit_and_match_the_example(extras):
    collector = Collector(counters(), lambda params, obs, key: (jnp.zeros(2, int), params))
    example, steps = collector.example(extras), collector.collect(extras, 2)
    assert collector.num_steps == 4
    assert isinstance(example, Transition)
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(steps))
    one = jax.tree.map(lambda leaf: np.asarray(leaf)[1, 0], steps.transitions())
    chex.assert_trees_all_equal_shapes_and_dtypes(example, one)
    for name, leaf in extras.items():
        assert np.asarray(steps.extras[name])[1].tobytes() == leaf.tobytes()


def test_64_bit_leaves_are_kept_when_jax_has_them():
    extras = np.array([2**40 + 1, -3])
    with enable_x64(True):
        collector = Collector(counters(), lambda params, obs, key: (jnp.zeros(2, int), params))
        steps = collector.collect(extras, 2)
    assert steps.reward.dtype == np.float64
    assert steps.extras.tolist() == [extras.tolist()] * 2


@pytest.mark.parametrize("jit", [True, False])
def test_a_jitted_policy_is_traced_only_when_it_is_first_checked(jit):
    traces = []

    def policy(params, obs, key):
        traces.append(key.dtype)
        return first_action(params, obs, key)

    collector = Collector(counters(), policy if jit else jax.jit(policy), jit=jit)
    collector.example((jnp.zeros(3), 1.0))
    assert set(traces) == {jax.random.key(0).dtype}
    traces.clear()
    collector.collect((jnp.zeros(3), 0.5), 6)
    collector.collect((jnp.ones(3), 0.1), 1)
    assert traces == []


def test_modules_serve_as_params_and_objects_that_hold_arrays_as_policies():
    class Shifted(struct.PyTreeNode):
        shift: jax.Array

        def __call__(self, net, obs, key):
            return jnp.zeros(2, int), net(obs) + self.shift

    net = nnx.Linear(3, 1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    step = next(Collector(counters(), Shifted(jnp.array(10.0))).steps(net))
    assert step.extras.tolist() == [[10], [11]]


def test_reset_starts_new_episodes_and_obs_is_the_latest():
    collector = Collector(counters(), counting, carry=jnp.array([0, 0]))
    collector.collect(None, 1)
    assert collector.obs.tolist() == [[0, 0, 1], [1, 0, 1]]
    collector.reset()
    assert collector.obs.tolist() == [[0, 1, 0], [1, 1, 0]]
    step = collector.collect(None, 1)
    assert step.first.all()
    assert not step.extras["carry"].any()
    collector.collect(None, 1)
    assert [episode[:3] for episode in collector.episodes] == [(3.0, 2, 0)]


def test_closing_closes_the_envs_and_is_final():
    envs = counters("list")
    with Collector(envs, first_action) as collector:
        pass
    assert all(env.closed for env in envs)
    collector.close()
    with pytest.raises(RuntimeError, match="closed"):
        collector.collect(None, 1)


def test_the_progress_bar_counts_valid_steps(capsys):
    with Collector(counters(), first_action, progress=100) as collector:
        collector.collect(None, 6)
    shown = capsys.readouterr().err
    assert "9/100" in shown
    assert "return=4" in shown


@pytest.mark.parametrize("kind", KINDS)
def test_evaluation_does_not_favour_short_episodes(kind):
    result = evaluate(counters(kind, lengths=(1, 20)), first_action, None, 5)
    assert result.lengths.tolist() == [1, 1, 1, 20, 20]
    assert result.returns.tolist() == [1, 1, 1, 210, 210]
    assert [info["score"] for info in result.infos] == [0.5, 1.5, 2.5, 0.5, 1.5]


def test_evaluation_repeats_with_its_seed_and_takes_a_carry():
    def alternate(params, carry, obs, key):
        return carry, None, 1 - carry

    envs = gym.make_vec("CartPole-v1", 2)
    a, b, c = (
        evaluate(envs, alternate, None, 6, seed=seed, carry=np.zeros(1, int)).returns.tolist()
        for seed in (0, 0, 100)
    )
    assert a == b != c
    assert min(a) > 15  # Pushing one way ends an episode in about 10 steps.
