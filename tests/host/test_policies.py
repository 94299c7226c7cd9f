"""Each kind of policy acts as it would in a plain loop, or is told why it cannot."""

import gc
import itertools
import weakref

import chex
import equinox as eqx
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from scipy import stats

import jaxreplay as rp
from tests.host.envs import coin, counters, counting, first_action, weigh

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

ENVS, STEPS = 3, 40


def cartpoles():
    envs = gym.make_vec("CartPole-v1", ENVS)
    envs.action_space.seed(0)
    return envs


def keys(seed):
    """The keys that a collector with this seed gives its policy."""

    def tell(params, obs, key):
        return jnp.zeros(1, int), jax.random.key_data(key)[None]

    steps = rp.Collector(counters(lengths=[9]), tell, seed=seed).collect(None, STEPS)
    return jax.random.wrap_key_data(steps.extras[:, 0])


def plain_loop(envs, policy, params, seed):
    obs, _ = envs.reset(seed=seed)
    actions = []
    for key in keys(seed):
        actions.append(np.asarray(policy(params, obs, key)[0]))
        obs, *_ = envs.step(actions[-1])
    return np.array(actions)


def sample_space(envs):
    return lambda params, obs, key: (envs.action_space.sample(), None), None


def epsilon_greedy_in_numpy(envs):
    def policy(rng, obs, key):
        assert type(obs) is np.ndarray
        if rng.random() < 0.5:
            return rng.integers(2, size=len(obs)), {"greedy": np.zeros(len(obs), bool)}
        return (obs[:, 2] > 0).astype(int), {"greedy": np.ones(len(obs), bool)}

    return policy, np.random.default_rng(0)


def scripted(envs):
    moves = itertools.cycle([0, 1, 1, 0, 0])
    return lambda params, obs, key: ([next(moves)] * len(obs), None), None


def in_linen(envs):
    net = linen.Sequential(
        [linen.Dense(8), linen.Dropout(0.5, deterministic=False), linen.Dense(2)]
    )

    def policy(params, obs, key):
        return net.apply(params, obs, rngs={"dropout": key}).argmax(-1), None

    return policy, net.init(jax.random.key(0), jnp.zeros(4))


def in_equinox(envs):
    def policy(net, obs, key):
        logits = jax.vmap(net)(obs, key=jax.random.split(key, len(obs)))
        return logits.argmax(-1), None

    head = eqx.nn.Lambda(lambda x: jnp.stack([x[:4].var(), x[4:].var()]))
    layers = [
        eqx.nn.MLP(4, 8, 8, 1, final_activation=jnp.sign, key=jax.random.key(0)),
        eqx.nn.Dropout(0.5),
    ]
    return policy, eqx.nn.Sequential([*layers, head])


def in_nnx(envs):
    def policy(net, obs, key):
        return jax.random.categorical(key, net(obs)), None

    return policy, nnx.Sequential(nnx.Linear(4, 2, rngs=nnx.Rngs(0)), nnx.tanh)


class Noisy(nnx.Module):
    """Draws from its own stream, and drops out through two layers that share another."""

    def __init__(self):
        self.rngs = nnx.Rngs(0)
        self.first = self.second = nnx.Dropout(0.5, rngs=nnx.Rngs(1))

    def act(self, obs, key):
        kept = [layer(jnp.ones(len(obs))) > 0 for layer in (self.first, self.second)]
        return jax.random.randint(self.rngs(), (len(obs),), 0, 2), kept


def with_own_rngs(envs):
    return Noisy.act, Noisy()


def uniform(envs):
    return rp.random_policy(envs.single_action_space), None


def wrapped(wrap, make):
    def make_wrapped(envs):
        policy, params = make(envs)
        return wrap(policy), params

    return make_wrapped


def with_a_static_argument(envs):
    def policy(sign, obs, key):
        return (obs[:, 2] > 0 if sign > 0 else obs[:, 2] < 0).astype(int), None

    return jax.jit(policy, static_argnums=0), 1


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("make", "jit"),
    [
        *((make, False) for make in (sample_space, epsilon_greedy_in_numpy, scripted)),
        *((make, False) for make in (with_own_rngs, uniform, with_a_static_argument)),
        *((wrapped(jax.jit, make), False) for make in (in_linen, in_nnx)),
        *((wrapped(nnx.jit, make), False) for make in (in_nnx, with_own_rngs)),
        (wrapped(eqx.filter_jit, in_equinox), False),
        *((make, True) for make in (in_linen, in_equinox, in_nnx, uniform)),
    ],
)
def test_actions_equal_a_plain_loop_with_the_same_randomness(make, jit):
    envs = cartpoles()
    expected = plain_loop(envs, *make(envs), seed=5)
    assert 0.1 < expected.mean() < 0.9
    envs = cartpoles()
    policy, params = make(envs)
    collector = rp.Collector(envs, policy, seed=5, jit=jit)
    collector.example(params)
    actions = [collector.collect(params, n).action for n in (1, STEPS - 1)]
    np.testing.assert_array_equal(np.concatenate(actions), expected)


def test_a_torch_policy_equals_a_plain_loop():
    torch = pytest.importorskip("torch")

    def policy(net, obs, key):
        choice = torch.distributions.Categorical(logits=net(torch.as_tensor(obs)))
        action = choice.sample()
        return action, {"log_prob": choice.log_prob(action)}

    net = torch.nn.Linear(4, 2)
    torch.manual_seed(0)
    expected = plain_loop(cartpoles(), policy, net, seed=5)
    torch.manual_seed(0)
    steps = rp.Collector(cartpoles(), policy, seed=5, jit=False).collect(net, STEPS)
    np.testing.assert_array_equal(steps.action, expected)
    for params, act in (net, policy), (None, lambda _, obs, key: policy(net, obs, key)):
        with pytest.raises(TypeError, match="jit=False"):
            rp.Collector(cartpoles(), act, jit=True).collect(params, 1)


def assert_fair_coins(*flips):
    """Each sequence is uniform, and independent of the others and of its own last flip."""
    flips = np.array(flips, int)
    bits = np.concatenate([flips[:, 0::2], flips[:, 1::2]])
    counts = np.bincount(2 ** np.arange(len(bits)) @ bits, minlength=2 ** len(bits))
    assert stats.chisquare(counts).pvalue > 1e-3


@pytest.mark.thorough
def test_an_nnx_module_draws_anew_at_every_step_and_in_every_call():
    net = Noisy()
    collector = rp.Collector(counters(lengths=[9]), Noisy.act, seed=0, jit=True)
    calls = jax.device_get([collector.collect(net, 1) for _ in range(1000)])
    steps = jax.tree.map(lambda *x: np.ravel(x), *calls)
    assert_fair_coins(steps.action, *steps.extras)
    collector.reset(seed=0)
    np.testing.assert_array_equal(collector.collect(net, 1000).action[:, 0], steps.action)
    assert net.rngs.default.count[...] == 0
    net.eval()
    assert np.all(collector.collect(net, 20).extras)


@pytest.mark.thorough
@pytest.mark.parametrize("jit", [True, False])
@pytest.mark.parametrize("make", [with_own_rngs, epsilon_greedy_in_numpy, in_equinox])
def test_actors_draw_anew_after_each_set_params(make, jit):
    if jit and make is epsilon_greedy_in_numpy:
        with pytest.raises(TypeError, match=r"params is a Generator.*jit=False"):
            rp.Actors([rp.Collector(cartpoles(), make(None)[0], jit=True)], make(None)[1], 16)
        return
    policy, params = make(None)
    collector = rp.Collector(cartpoles(), policy, seed=0, jit=jit)
    seen = []
    with rp.Actors([collector], params, 16, queue_size=1) as actors:
        for _ in range(5):
            steps = actors.get().steps
            seen.append(np.asarray(jax.tree.leaves([steps.extras, steps.action])[0]).tobytes())
            actors.set_params(params)
    assert len(set(seen)) == 5


@pytest.mark.parametrize("make", [with_own_rngs, epsilon_greedy_in_numpy, sample_space, in_equinox])
def test_evaluate_takes_the_same_policies(make):
    envs = cartpoles()
    policy, params = make(envs)
    jit = make in (with_own_rngs, in_equinox)
    # One repeated action ends an episode within 11 steps.
    assert rp.evaluate(envs, policy, params, 12, seed=0, jit=jit).lengths.mean() > 14


class Agent:
    move = 0

    def act(self, params, obs, key):
        return jnp.full(len(obs), self.move), None


def closure_over_a_net():
    net = nnx.Linear(4, 2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(net, optax.sgd(1.0), wrt=nnx.Param)

    def learn():
        optimizer.update(net, jax.tree.map(lambda x: 2 * x, nnx.state(net)))  # Signs flip.

    return lambda params, obs, key: (net(obs).argmax(-1), None), learn


def attribute_of_self():
    agent = Agent()
    return agent.act, lambda: setattr(agent, "move", 1 - agent.move)


def a_global():
    names = {"np": np, "move": 0}
    policy = eval("lambda params, obs, key: (np.full(len(obs), move), None)", names)
    return policy, lambda: names.update(move=1 - names["move"])


def numpys_generator():
    rng = np.random.default_rng(0)
    return lambda params, obs, key: (rng.integers(2, size=len(obs)), None), rng.random


CHANGING = [closure_over_a_net, attribute_of_self, a_global, numpys_generator]


@pytest.mark.parametrize("make", CHANGING)
def test_by_default_a_policy_sees_what_changes_around_it_as_in_a_plain_loop(make):
    (policy, change), envs, expected = make(), cartpoles(), []
    obs, _ = envs.reset(seed=5)
    for _ in range(4):
        for _ in range(5):
            expected.append(np.asarray(policy(None, obs, None)[0]))
            obs, *_ = envs.step(expected[-1])
        change()
    assert 0.1 < np.mean(expected) < 0.9
    (policy, change), actions = make(), []
    collector = rp.Collector(cartpoles(), policy, seed=5)
    collector.example(None)
    for _ in range(4):
        actions.extend(collector.collect(None, 5).action)
        change()
    np.testing.assert_array_equal(actions, expected)


def test_by_default_actors_and_a_critic_freeze_nothing():
    agent = Agent()
    critic = lambda params, obs: np.full(len(obs), float(agent.move))  # noqa: E731
    with rp.Actors([rp.Collector(cartpoles(), agent.act, critic=critic)], None, 4) as actors:
        assert not actors.get().steps.action.any()
        agent.move = 1
        *_, last = itertools.islice(actors, 4)
    assert last.steps.action.all() and last.steps.extras["value"].all()


@pytest.mark.parametrize("counter", ["policy", "critic"])
def test_a_jitted_policy_or_critic_sees_what_the_other_does_to_params(counter):
    def count(params, obs):
        params["count"] += 1
        return np.zeros(len(obs))

    def tell(params, obs):
        return jnp.full(len(obs), params["count"])

    def acting(extra):
        return lambda params, obs, key: ([0, 0], {"seen": extra(params, obs)})

    policy, critic, name = {
        "policy": (acting(count), jax.jit(tell), "value"),
        "critic": (jax.jit(acting(tell)), count, "seen"),
    }[counter]
    collector, params = rp.Collector(counters(), policy, critic=critic), {"count": 0}
    collector.collect(params, 1)  # Both were called ahead of this step, for their shapes.
    steps = collector.collect(params, 4)
    assert np.diff(steps.extras[name][:, 0]).tolist() == [1, 1, 1]


def test_nnx_jit_writes_its_changes_back_to_the_module():
    net = Noisy()
    rp.Collector(cartpoles(), nnx.jit(Noisy.act)).collect(net, 7)
    assert net.rngs.default.count[...] == 7


@pytest.mark.parametrize(
    "choose",
    [
        lambda obs: np.argmax(np.asarray(obs)[:, :2], -1),
        lambda obs: [1 if row[2] > 0 else 0 for row in obs],
        lambda obs: np.array([0, 1])[(obs[:, 2] > 0).astype(int)],
        lambda obs: [int(float(row[2]) > 0) for row in obs],
    ],
)
def test_a_policy_that_cannot_be_traced_is_refused_with_advice_that_works(choose):
    def policy(params, obs, key):
        return choose(obs), None

    with pytest.raises(TypeError, match=r"Collector: the policy is jitted.*jit=False"):
        rp.Collector(cartpoles(), policy, jit=True).collect(None, 1)
    steps = rp.Collector(cartpoles(), policy).collect(None, 5)
    np.testing.assert_array_equal(steps.action, [choose(x) for x in np.asarray(steps.obs)])


def test_params_that_change_in_place_after_the_example_decide_the_first_action():
    collector = rp.Collector(cartpoles(), lambda move, obs, key: (move.repeat(len(obs)), None))
    move = np.zeros(1, int)
    collector.example(move)
    move[0] = 1
    assert collector.collect(move, 1).action.all()


def test_a_warm_up_without_params_is_told_that_the_main_policy_needs_them():
    collector = rp.Collector(
        cartpoles(), jax.jit(lambda params, obs, key: (obs @ params > 0, None))
    )
    with pytest.raises(TypeError, match=r"(?s)^unsupported operand.*collector\.example"):
        collector.collect(None, 1, policy=coin)
    collector.example(jnp.zeros(4))
    assert collector.collect(None, 1, policy=coin).valid.all()


def test_a_closed_over_nnx_module_that_draws_is_refused():
    net = Noisy()
    with pytest.raises(TypeError, match="Pass the module as params"):
        rp.Collector(cartpoles(), lambda _, obs, key: net.act(obs, key), jit=True).collect(None, 1)


def test_with_jit_a_changed_attribute_is_seen_by_a_new_collector_by_evaluate_and_on_assignment():
    agent = Agent()

    def push(params, obs, key):
        return (obs[:, 2] + obs[:, 3] > 0) * agent.move, None

    collector = rp.Collector(cartpoles(), agent.act, jit=True)
    assert not collector.collect(None, 2).action.any()
    assert rp.evaluate(cartpoles(), push, None, 3, seed=0, jit=True).lengths.max() < 12
    agent.move = 1
    assert rp.Collector(cartpoles(), agent.act, jit=True).collect(None, 2).action.all()
    assert rp.evaluate(cartpoles(), push, None, 3, seed=0, jit=True).lengths.min() > 100
    collector.policy = agent.act
    assert collector.collect(None, 2).action.all()
    with pytest.raises(TypeError, match="must be a function"):
        collector.policy = None


def test_nothing_keeps_a_policy_after_its_collector():
    agent = Agent()
    alive = weakref.ref(agent)
    rp.Collector(cartpoles(), agent.act).collect(None, 1, policy=agent.act)
    rp.evaluate(cartpoles(), agent.act, None, 1)
    del agent
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("jit", [True, False])
def test_another_policy_for_one_call_leaves_zeros_and_a_standing_carry(jit):
    envs = counters(lengths=[50, 50])
    collector = rp.Collector(envs, counting, carry=np.zeros(1, int), critic=weigh, jit=jit, seed=0)
    example = collector.example(None)
    before = collector.collect(None, 2)
    other = collector.collect(None, 20, policy=rp.random_policy(envs.single_action_space))
    after = collector.collect(None, 2)
    chex.assert_trees_all_equal_shapes_and_dtypes(before, after)
    chex.assert_trees_all_equal_structs(other.transitions(), example)
    assert 10 < other.action.sum() < 30
    assert not after.action.any()
    assert not other.extras["seen"].any()
    assert (other.extras["carry"] == 2).all()
    assert after.extras["carry"][:, 0].tolist() == [2, 3]
    np.testing.assert_array_equal(other.extras["value"], weigh(None, other.obs))
    np.testing.assert_array_equal(after.obs[0], other.next_obs[-1])


def test_another_policy_may_not_add_extras():
    collector = rp.Collector(counters(), first_action)
    with pytest.raises(ValueError, match=r"extras\['seen'\] is new"):
        collector.collect(None, 1, policy=lambda _, obs, key: (jnp.zeros(2, int), {"seen": obs}))


def test_an_unjitted_policy_may_write_into_its_observation_and_reuse_its_action():
    action = np.zeros(2, int)

    def policy(params, obs, key):
        action[:], obs[:] = obs[:, 2] % 2, -1
        return action, action

    steps = rp.Collector(counters(lengths=[9, 9]), policy, jit=False).collect(None, 4)
    assert steps.obs[:, 0, 2].tolist() == [0, 1, 2, 3]
    assert steps.action[:, 0].tolist() == steps.extras[:, 0].tolist() == [0, 1, 0, 1]


def test_an_unjitted_policy_whose_extras_stop_fitting_is_refused():
    values = iter([1, 0.5])

    def policy(params, obs, key):
        return [0, 0], {"epsilon": np.full(2, next(values))}

    with pytest.raises(ValueError, match=r"extras\['epsilon'\] holds 0.5"):
        rp.Collector(counters(), policy, jit=False).collect(None, 2)


@pytest.mark.parametrize("jit", [True, False])
def test_a_list_of_numbers_is_an_array_with_a_row_for_each_env(jit):
    def policy(params, carry, obs, key):
        extras = {"q": [[1, 2], [3, 4]], "v": [np.float32(5), jnp.float32(6)]}
        return [0, 1], extras, [row + 1 for row in carry]

    collector = rp.Collector(
        counters(), policy, carry=np.eye(2), critic=lambda params, obs: [0.5, 0.25], jit=jit
    )
    first_env = {key: x[1, 0].tolist() for key, x in collector.collect(None, 2).extras.items()}
    assert first_env == {"q": [1, 2], "v": 5, "carry": [2, 1], "value": 0.5, "next_value": 0.5}


@pytest.mark.parametrize("array", [np.array, jnp.array])
def test_a_list_of_arrays_is_refused_where_it_could_be_the_envs_rows(array):
    def extras_of(q, wrap=lambda policy: policy):
        policy = wrap(lambda params, obs, key: ([0, 0], {"q": q}))
        steps = rp.Collector(counters(), policy).collect(None, 1)
        return jax.tree.map(lambda x: x[0, 0].tolist(), steps.extras["q"])

    rows = [array([1, 2]), array([3, 4])]
    with pytest.raises(TypeError, match=r"list of 2 arrays.*np\.stack\(rows\), or a tuple"):
        extras_of(rows)
    with pytest.raises(TypeError, match="the critic's value holds a list of 2 arrays"):
        rp.Collector(counters(), first_action, critic=lambda params, obs: rows).collect(None, 1)
    assert extras_of(np.stack(rows)) == [1, 2]
    assert extras_of(tuple(rows)) == (1, 3)
    assert extras_of(rows, jax.jit) == [1, 3]  # To JAX, a list is a pytree.
    assert extras_of([*rows, rows[0]]) == [1, 3, 1]
