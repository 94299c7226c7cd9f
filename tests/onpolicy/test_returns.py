"""`gae` and `nstep_returns`, against literal values, a naive twin and rlax."""

import chex
import gymnasium as gym
import jax
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from jaxreplay import Trajectory
from jaxreplay.onpolicy.returns import gae, nstep_returns
from tests.packages import optional

rlax = optional("rlax")

GAMMA, LAM = 0.9, 0.8


def column(*values):
    return np.array(values)[:, None]


def stream(reward, terminated=(), truncated=(), **fields):
    time = np.arange(len(reward))[:, None]
    flags = np.isin(time, terminated), np.isin(time, truncated)
    return Trajectory(None, None, column(*reward), *flags, None, **fields)


def messy(seed, agents=()):
    """Every kind of ending and gap, with NaN and random flags in the steps that do not count."""
    rng, flags = np.random.default_rng(seed), (14, 8)
    shape = flags + agents
    valid, active = rng.random(flags) < 0.75, rng.random(shape) < 0.85
    live = (valid.T & active.T).T
    reward, value, next_value = np.where(live, rng.normal(size=(3, *shape)), np.nan)
    terminated, truncated, first = rng.random((3, *flags)) < 0.1
    env_discount = np.where(live, rng.choice([1, 1, 0.5, 0], shape), np.nan)
    steps = Trajectory(
        None, None, reward, terminated, truncated, None, None, env_discount, active, valid, first
    )
    return steps, value, next_value


def windows(steps):
    """For each live step: its index, and the indices from it to where its episode stops."""
    for t, env, *agent in np.ndindex(steps.reward.shape):
        window = []
        for u in range(t, len(steps.valid)):
            if not steps.valid[u, env]:
                if u == t:
                    break
                continue
            if not steps.active[(u, env, *agent)] or (u > t and steps.first[u, env]):
                break
            window.append((u, env, *agent))
            if steps.terminated[u, env] or steps.truncated[u, env]:
                break
        if window:
            yield window[0], window


def naive_return(steps, next_value, window):
    total, weight = 0.0, 1.0
    for at in window:
        total += weight * steps.reward[at]
        weight *= GAMMA * steps.env_discount[at] * (not steps.terminated[at[:2]])
    return total + weight * next_value[window[-1]]


def naive_gae(steps, value, next_value):
    advantage, target = np.zeros((2, *value.shape))
    for start, window in windows(steps):
        weight = 1.0
        for at in window:
            advantage[start] += weight * (naive_return(steps, next_value, [at]) - value[at])
            weight *= GAMMA * LAM * steps.env_discount[at]
        target[start] = advantage[start] + value[start]
    return advantage, target


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected, atol=2e-5, rtol=1e-5, equal_nan=False)


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ({"truncated": 1}, [3, 2, -1]),
        ({"first": column(True, False, True)}, [3, 2, -1]),
        ({"terminated": 1}, [0.5, -3, -1]),
        ({"terminated": 1, "truncated": 1}, [0.5, -3, -1]),
    ],
)
def test_a_time_limit_bootstraps_and_a_termination_does_not(ending, expected):
    value = column(1, 4, 6)
    advantage, target = gae(stream([1, 1, 1], **ending), value, column(4, 10, 8), gamma=0.5, lam=1)
    assert advantage[:, 0].tolist() == expected
    assert_close(target, column(*expected) + value)


@pytest.mark.parametrize(
    ("ending", "discounts"),
    [("terminated", [0.125, 0, 0, 0]), ("truncated", [0.125, 0.125, 0.25, 0.5])],
)
def test_three_step_targets(ending, discounts):
    steps = stream([1, 2, 4, 8], **{ending: 3})
    target = nstep_returns(steps, np.full((4, 1), 16.0), n=3, gamma=0.5)
    assert_close(target, column(3, 6, 8, 8) + 16 * column(*discounts))


def test_the_value_after_a_termination_is_never_read():
    steps, next_value = stream([1, 1, 1], terminated=2), column(0, 0, np.nan)
    assert_close(gae(steps, column(0, 0, 0), next_value, gamma=1, lam=1)[0], column(3, 2, 1))


@pytest.mark.thorough
@pytest.mark.parametrize("agents", [(), (3,)])
@pytest.mark.parametrize("time_major", [True, False])
def test_agrees_with_a_naive_twin(agents, time_major):
    def lay(x):
        return x if time_major else x.swapaxes(0, 1)

    for seed in range(4):
        steps, value, next_value = messy(seed, agents)
        laid = steps.with_time_major(time_major)
        got = gae(laid, lay(value), lay(next_value), gamma=GAMMA, lam=LAM)
        assert_close([lay(x) for x in got], naive_gae(steps, value, next_value))
        n = 3 if time_major else 100 if agents else 1
        expected = np.zeros_like(value)
        for start, window in windows(steps):
            expected[start] = naive_return(steps, next_value, window[:n])
        assert_close(lay(nstep_returns(laid, lay(next_value), n=n, gamma=GAMMA)), expected)


def test_agrees_with_rlax_on_real_rollouts_with_time_limits():
    envs = gym.make_vec("CartPole-v1", 3, "sync", max_episode_steps=18)
    rng, rows = np.random.default_rng(0), []
    obs, ended = envs.reset(seed=0)[0], np.zeros(3, bool)
    for _ in range(150):
        next_obs, reward, terminated, truncated, _ = envs.step(rng.integers(2, size=3))
        rows.append(Trajectory(obs, None, reward, terminated, truncated, next_obs, valid=~ended))
        obs, ended = next_obs, terminated | truncated
    steps = jax.tree.map(lambda *x: np.stack(x), *rows)
    assert min(steps.terminated.sum(), (steps.truncated & ~steps.terminated).sum()) >= 5
    weights = rng.normal(size=4)
    value, next_value = 5 + steps.obs @ weights, 5 + steps.next_obs @ weights
    advantage, _ = gae(steps, value, next_value, gamma=GAMMA, lam=LAM)
    target = nstep_returns(steps, next_value, n=4, gamma=GAMMA)

    # rlax sees a reset as a step from the final obs, so each ending's trace is cut by lambda.
    # It shares nothing with our skipping of those steps.
    discount = GAMMA * ~steps.terminated
    goes_on = 1.0 * ~(steps.terminated | steps.truncated)
    values = np.concatenate([value, next_value[-1:]])
    theirs = jax.jit(jax.vmap(rlax.truncated_generalized_advantage_estimation, 1, 1))(
        steps.reward, discount, LAM * goes_on, values
    )
    assert_close(advantage, np.where(steps.valid, theirs, 0))
    their_target = jax.jit(
        jax.vmap(lambda r, d, v, c: rlax.n_step_bootstrapped_returns(r, d, v, 4, c), 1, 1)
    )(steps.reward, discount, next_value, goes_on)
    assert_close(target, np.where(steps.valid, their_target, 0))


def test_a_lam_per_step_gives_rlax_vtrace():
    rng = np.random.default_rng(0)
    reward, value, ratio = rng.normal(size=9), rng.normal(size=10), rng.lognormal(size=9)
    steps, clipped = stream(reward, terminated=4), np.minimum(ratio, 1)[:, None]
    advantage, _ = gae(steps, value[:-1, None], value[1:, None], gamma=GAMMA, lam=clipped)
    theirs = jax.jit(rlax.vtrace_td_error_and_advantage)(
        value[:-1], value[1:], reward, GAMMA * ~steps.terminated[:, 0], ratio
    )
    assert_close((clipped * advantage)[:, 0], theirs.errors)
    assert_close((clipped * advantage)[:, 0], theirs.pg_advantage)


def test_traces_once_under_strict_promotion_with_finite_gradients():
    steps, value, next_value = messy(0, (3,))

    @jax.jit
    @jax.value_and_grad
    @chex.assert_max_traces(n=1)
    def total(settings):
        gamma, lam, value = settings
        advantage, _ = gae(steps, value, next_value, gamma=gamma, lam=lam)
        return advantage.sum() + nstep_returns(steps, value, n=2, gamma=gamma).sum()

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        results = [total((gamma, LAM, value)) for gamma in (0.5, GAMMA)]
    assert results[0][0] != results[1][0]
    chex.assert_tree_all_finite(results)


def test_works_on_single_streams_inside_shard_map():
    steps, value, next_value = messy(1)
    by_env = PartitionSpec("envs")
    one_stream = jax.vmap(lambda *args: gae(*args, gamma=GAMMA, lam=LAM)[0])
    mesh = Mesh(jax.devices(), "envs")
    sharded = jax.jit(jax.shard_map(one_stream, mesh=mesh, in_specs=by_env, out_specs=by_env))
    got = sharded(steps.with_time_major(False), value.T, next_value.T)
    assert_close(got.T, naive_gae(steps, value, next_value)[0])


STEPS, VALUE = stream([1, 1, 1]), column(1, 2, 3)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"value": VALUE[..., None]}, ValueError, r"value has shape \(3, 1, 1\).*\(3, 1\)"),
        ({"next_value": VALUE[0]}, ValueError, "next_value has shape"),
        ({"value": None}, TypeError, "value must be an array"),
        ({"gamma": 1.5}, ValueError, "gamma must be from 0.0 to 1"),
        ({"lam": float("nan")}, ValueError, "lam must be from 0.0 to 1"),
        ({"lam": np.ones(3)}, ValueError, r"lam has shape \(3,\)"),
        ({"gamma": VALUE}, TypeError, "env_discount"),
        ({"trajectory": STEPS.transitions()}, TypeError, "expected a Trajectory"),
        ({"trajectory": STEPS.replace(valid=np.ones(3))}, ValueError, "trajectory.valid"),
        ({"trajectory": STEPS.replace(reward=np.ones(3))}, ValueError, "trajectory.reward"),
    ],
)
def test_gae_names_a_mistake(change, error, message):
    good = {"trajectory": STEPS, "value": VALUE, "next_value": VALUE, "gamma": 0.9, "lam": 0.9}
    with pytest.raises(error, match=message):
        gae(**good | change)


@pytest.mark.parametrize(("n", "error"), [(0, ValueError), (2.5, TypeError)])
def test_nstep_returns_names_a_bad_n(n, error):
    with pytest.raises(error, match="nstep_returns: n must be"):
        nstep_returns(STEPS, VALUE, n=n, gamma=0.9)


def test_a_value_that_is_discounted_to_nothing_may_be_nan():
    no, reward = np.zeros((2, 1), bool), np.array([[[1.0, 2.0]], [[4.0, 0.0]]])
    steps = Trajectory(None, None, reward, no, no, None, env_discount=np.ones((2, 1, 1)) * [1, 0])
    value, next_value = np.array([[[0, 0]], [[0, np.nan]]]), np.ones((2, 1, 1)) * [8, np.nan]
    assert gae(steps, value, next_value, gamma=0.5, lam=0.0)[1][0].tolist() == [[5, 2]]
    assert nstep_returns(steps, next_value, n=2, gamma=0.5)[0].tolist() == [[5, 2]]
    assert (nstep_returns(steps, next_value * np.nan, n=2, gamma=0.0) == reward).all()
    assert (gae(steps, 0 * reward, next_value * np.nan, gamma=0.0, lam=1.0)[1] == reward).all()
