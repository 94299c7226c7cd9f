"""Jumanji's time limits, discounts and keys."""

import inspect

import jax
import jax.numpy as jnp
import jumanji
import numpy as np
import pytest
from jumanji import environments, wrappers
from jumanji.environments.routing.maze.generator import ToyGenerator
from jumanji.environments.routing.sokoban.generator import SimpleSolveGenerator

import jaxreplay as rp
from tests.jaxenvs.libraries.comparing import beside, compare, played
from tests.jaxenvs.walk import assert_close

pytestmark = pytest.mark.usefixtures("quick_compiles")

TIMED = [
    kind
    for kind in vars(environments).values()
    if inspect.isclass(kind) and "time_limit" in inspect.signature(kind).parameters
]


class OneStart(wrappers.Wrapper):
    def reset(self, key):
        return self._env.reset(jax.random.PRNGKey(0))


def harmless(space):
    """Takes the first action that is available, or else zeros."""

    def policy(params, obs, key):
        shape = (len(jax.tree.leaves(obs)[0]), *space.shape)
        mask = getattr(obs, "action_mask", None)
        if mask is None:
            return jnp.zeros(shape, space.dtype), None
        if mask.shape[:-1] == shape:
            return mask.argmax(-1), None
        first = mask.reshape(len(mask), -1).argmax(-1)
        return jnp.stack(jnp.unravel_index(first, mask.shape[1:]), -1), None

    return policy


def test_the_envs_with_a_time_limit_are_found():
    assert len(TIMED) >= 13 and environments.Snake in TIMED


@pytest.mark.parametrize("kind", TIMED, ids=lambda kind: kind.__name__)
def test_a_time_limit_truncates(kind):
    # Sokoban's default levels are downloaded.
    options = {"generator": SimpleSolveGenerator()} if kind is environments.Sokoban else {}
    env = rp.JaxEnv.from_jumanji(kind(time_limit=3, **options))
    steps = played(env, 6, policy=harmless(env.action_space))
    assert steps.truncated[:, 0].tolist() == [False, False, True] * 2
    assert not steps.terminated.any()
    assert steps.env_discount is None or steps.env_discount[2].any()


def test_a_true_ending_on_the_last_step_terminates():
    def up(params, obs, key):
        return jnp.zeros(len(obs.grid), int), None

    env = rp.JaxEnv.from_jumanji(jumanji.make("Snake-v1", num_rows=6, time_limit=3))
    steps = played(env, 3, 32, up)
    row = steps.obs.grid[0, ..., 1].any(-1).argmax(-1)  # Of the head.
    assert set(row) == set(range(6))
    assert steps.terminated[2, row == 2].all() and not steps.truncated[2, row == 2].any()
    assert steps.truncated[2, row > 2].all() and not steps.terminated[2, row > 2].any()


def test_the_final_observation_is_the_bare_envs():
    env = environments.Maze(ToyGenerator(), time_limit=4)
    reset, step = jax.jit(env.reset), jax.jit(env.step)

    def plain_step(state, action, key):
        state, timestep = step(state, action)
        return state, timestep.observation, timestep.reward, False, timestep.last()

    plain_reset = lambda key: ((both := reset(key))[0], both[1].observation)  # noqa: E731
    compare(rp.JaxEnv.from_jumanji(env), plain_reset, plain_step, {"truncated"}, num_steps=9)


def as_trained(env, num_steps):
    wrapped = wrappers.VmapAutoResetWrapper(OneStart(env), next_obs_in_extras=True)

    def step(state, action, keys):
        state, x = wrapped.step(state, action)
        return state, x.observation, x.reward, x.last(), x.discount, x.extras["next_obs"]

    reset = lambda keys: ((both := wrapped.reset(keys))[0], both[1].observation)  # noqa: E731
    adapted = rp.JaxEnv.from_jumanji(wrapped)
    steps, discount, next_obs = beside(adapted, reset, step, num_steps, num_envs=4)
    assert_close(steps.next_obs[0], next_obs)
    return steps, discount


def test_snake_as_trained():
    steps, discount = as_trained(jumanji.make("Snake-v1", time_limit=4), 12)
    assert steps.truncated.any()
    np.testing.assert_array_equal(np.where(steps.truncated, 0, ~steps.terminated), discount)


def test_a_connector_agent_that_has_finished_does_not_bootstrap():
    steps, discount = as_trained(jumanji.make("Connector-v3", time_limit=12), 24)
    np.testing.assert_array_equal(steps.env_discount, discount)
    time, env = np.argwhere(np.ptp(discount, axis=-1) > 0)[0]
    buffer = rp.Buffer(96, 4, view=rp.NStep(1, gamma=0.5))
    state = buffer.init(jax.tree.map(lambda x: x[0, 0], steps.transitions()))
    data = buffer.read(buffer.extend(state, steps), rp.Index(env, time)).data
    assert data.discount.tolist() == (0.5 * discount[time, env]).tolist()
    assert set(data.discount.tolist()) == {0, 0.5}


def test_a_wrapper_that_merges_agents_keeps_the_time_limit_and_its_discount():
    env = jumanji.make("SearchAndRescue-v0", time_limit=2)
    merged = wrappers.MultiToSingleWrapper(env, discount_aggregator=lambda x: 0.5 * x.max())
    steps = played(rp.JaxEnv.from_jumanji(merged), 2)
    assert steps.truncated[:, 0].tolist() == [False, True]
    assert steps.env_discount[:, 0].tolist() == [0.5, 0.5]


def test_two_envs_that_share_a_pooled_start_play_different_games():
    def policy(params, obs, key):
        return obs.action_mask.argmax(-1), None

    rollout = rp.Rollout(
        rp.JaxEnv.from_jumanji(environments.Game2048(board_size=2)), policy, 4, reset_pool=1
    )
    state, steps = rollout.collect(rollout.init(jax.random.PRNGKey(0)), None, 60)
    games, boards = [], np.asarray(steps.obs.board)
    for env in range(4):
        games += np.split(boards[:, env], np.flatnonzero(steps.first[:, env]))[2:-1]
    assert len({game[0].tobytes() for game in games}) == 1
    assert len({game.tobytes() for game in games}) > len(games) / 2 > 4
    assert jax.tree.map(np.asarray, state).env_state.key.shape == (4, 2)


def test_what_hides_the_time_limit_or_is_not_jumanjis_own_is_refused():
    class Mine(wrappers.AutoResetWrapper):
        pass

    env, jitted = jumanji.make("Snake-v1"), jumanji.make("Snake-v1")
    jitted.step = jax.jit(jitted.step)
    for given, message in [
        (Mine(env), "not exactly the library's own"),
        (jitted, "step of this Snake was replaced"),
        (wrappers.JumanjiToGymWrapper(env), "GymWrapper has a step of its own"),
    ]:
        with pytest.raises(ValueError, match=message):
            rp.JaxEnv.from_jumanji(given)


def test_a_random_policy_keeps_to_jumanjis_masks():
    steps = played(rp.JaxEnv.from_jumanji(jumanji.make("TSP-v1")), 20, 4)
    assert jnp.take_along_axis(steps.obs.action_mask, steps.action[..., None], -1).all()
