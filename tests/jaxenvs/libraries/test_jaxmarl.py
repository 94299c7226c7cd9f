"""JaxMARL's agents along one axis."""

import jax
import jax.numpy as jnp
import jaxmarl
import numpy as np
import pytest
from jaxmarl.environments.smax import map_name_to_scenario
from jaxmarl.wrappers import baselines

import jaxreplay as rp
from tests.jaxenvs.libraries.comparing import played
from tests.jaxenvs.walk import assert_close, showing_keys

pytestmark = pytest.mark.usefixtures("quick_compiles")


def as_trained(bare, wrapper, num_steps):
    """Replays a rollout in the library's loop. Gives the steps, and each agent's `done`."""
    reset = bare.reset
    bare.reset = lambda key: reset(jax.random.PRNGKey(0))
    wrapped = wrapper(bare)
    env = rp.JaxEnv.from_jaxmarl(wrapped)
    policy = rp.random_policy(env.action_space)
    steps = played(showing_keys(env), num_steps, 2, lambda _, obs, key: policy(_, obs[0], key))

    def once(both, given):
        actions = {
            name: given[0][i, *map(slice, bare.action_space(name).shape)]
            for i, name in enumerate(bare.agents)
        }
        obs, state, reward, done, info = wrapped.step(given[1], both[1], actions)
        return (obs, state), (both[0], reward, done, info)

    run = lambda *given: jax.lax.scan(once, wrapped.reset(given[1][0]), given)[1]  # noqa: E731
    obs, reward, done, info = jax.jit(jax.vmap(run, 1, 1))(steps.action, steps.next_obs[1])
    steps = steps.replace(obs=steps.obs[0], next_obs=steps.next_obs[0])
    for i, name in enumerate(bare.agents):
        active, own = steps.active[..., i], steps.obs["observation"][:, :, i]
        assert_close(own[active, ..., : obs[name].shape[-1]], obs[name][active], 1e-4)
        assert_close(steps.reward[..., i], reward[name], 1e-4)
    assert_close(steps.obs.get("state"), obs.get("world_state"), 1e-4)
    np.testing.assert_array_equal(steps.obs["active"], steps.active)
    np.testing.assert_array_equal(steps.terminated | steps.truncated, done["__all__"])
    assert done["__all__"].sum(0).min() >= 2
    rp.Buffer(64, 2).nbytes(rp.Rollout(env, policy).example(None))
    return steps, np.stack([done[name] for name in bare.agents], -1), info


@pytest.mark.parametrize("action_type", ["Discrete", "Continuous"])
def test_agents_that_differ_are_padded_and_bootstrap_at_the_time_limit(action_type):
    bare = jaxmarl.make("MPE_simple_speaker_listener_v4", action_type=action_type, max_steps=3)
    steps, _, _ = as_trained(bare, baselines.MPELogWrapper, 8)
    assert not steps.terminated.any() and steps.env_discount.all()
    assert steps.obs["observation_mask"][0, 0].sum(-1).tolist() == [3, 11]
    assert steps.obs["action_mask"][0, 0].sum(-1).tolist() == [3, 5]
    assert not steps.obs["observation"][~steps.obs["observation_mask"]].any()


def test_smax_units_die_one_by_one_and_the_survivors_bootstrap():
    scenario = map_name_to_scenario("3m")
    bare = jaxmarl.make("HeuristicEnemySMAX", scenario=scenario, max_steps=15)
    steps, done, _ = as_trained(bare, baselines.SMAXLogWrapper, 64)
    np.testing.assert_array_equal(steps.env_discount, ~done)
    np.testing.assert_array_equal(steps.terminated, done.all(-1))
    np.testing.assert_array_equal(steps.active[1:], ~done[:-1] | steps.first[1:, :, None])
    assert steps.terminated.any() and (done.any(-1) & steps.truncated).any()
    assert np.take_along_axis(steps.obs["action_mask"], steps.action[..., None], -1).all()
    assert not steps.next_obs["observation"][~steps.active].any()


def test_overcooked_stores_its_shaped_reward():
    steps, _, info = as_trained(jaxmarl.make("overcooked", max_steps=20), baselines.LogWrapper, 40)
    shaped = jnp.stack(list(info["shaped_reward"].values()), -1)
    assert_close(steps.extras["shaped_reward"], shaped)
    assert not steps.terminated.any()


def test_hanabi_terminates_and_shows_its_legal_moves():
    steps = played(rp.JaxEnv.from_jaxmarl(jaxmarl.make("hanabi")), 40)
    assert steps.terminated.any() and not steps.truncated.any()
    assert (steps.obs["action_mask"].sum(-1).min(-1) == 1).all()  # One player waits.


def test_what_would_lose_the_final_observation_is_refused():
    class Mine(baselines.LogWrapper):
        pass

    spread = jaxmarl.make("MPE_simple_spread_v3")
    for env, message in [
        (Mine(spread), "Mine has a step of its own"),
        (baselines.CTRolloutManager(spread, 2), "CTRolloutManager has a step of its own"),
        (jaxmarl.make("coin_game"), "CoinGame resets itself inside step_env"),
    ]:
        with pytest.raises(ValueError, match=message):
            rp.JaxEnv.from_jaxmarl(env)
