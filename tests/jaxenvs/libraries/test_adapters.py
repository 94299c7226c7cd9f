"""Each adapter's steps against a plain loop over the library's bare env, at both kinds of end."""

import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as rp
from jaxreplay.examples import anakin, sac_brax
from tests.helpers import KEY
from tests.jaxenvs.libraries.comparing import BOTH, beside, compare, like_dm_env, played
from tests.jaxenvs.walk import assert_close

pytestmark = pytest.mark.usefixtures("quick_compiles")
MANUAL = (Path(__file__).parents[3] / "docs/jax-envs.md").read_text("utf-8")
ONE_KEY = jax.random.PRNGKey(0)


@pytest.mark.parametrize(
    ("name", "wrapped"), [("CartPole-v1", False), ("CartPole-v1", True), ("FourRooms-misc", False)]
)
def test_gymnax(name, wrapped):
    import gymnax
    from gymnax.wrappers import purerl

    env, params = gymnax.make(name)
    params = params.replace(max_steps_in_episode=14)

    def step(state, action, key):
        _, state, reward, terminated, truncated, info = env.step(key, state, action, params)
        return state, info["final_observation"], reward, terminated, truncated

    given = purerl.LogWrapper(purerl.FlattenObservationWrapper(env)) if wrapped else env
    ends = BOTH if name == "CartPole-v1" else {"truncated"}
    adapted = rp.JaxEnv.from_gymnax(given, params)
    compare(adapted, lambda key: env.reset(key, params)[::-1], step, ends, num_steps=30)


def test_gymnax_as_trained():
    from gymnax.environments.classic_control import CartPole
    from gymnax.wrappers import purerl

    class OneStart(CartPole):
        def reset_env(self, key, params):
            return super().reset_env(ONE_KEY, params)

    # The last action sticks from one episode to the next.
    env = purerl.LogWrapper(purerl.StickyActionWrapper(OneStart(), 0.6))
    params = env.default_params.replace(max_steps_in_episode=12)

    @jax.vmap
    def step(state, action, key):
        obs, state, reward, terminated, truncated, _ = env.step(key, state, action, params)
        return state, obs, reward, terminated | truncated, terminated

    reset = jax.vmap(lambda key: env.reset(key, params)[::-1])
    steps, terminated = beside(rp.JaxEnv.from_gymnax(env, params), reset, step, 60)
    assert (steps.terminated == terminated).all() and terminated.any() and steps.truncated.any()


def test_gymnax_params_may_be_traced():
    import gymnax

    env, params = gymnax.make("Pendulum-v1")

    def speed(torque):
        push = lambda params, obs, key: (jnp.full((1, 1), 9.0), None)  # noqa: E731
        rollout = rp.Rollout(rp.JaxEnv.from_gymnax(env, params.replace(max_torque=torque)), push)
        return rollout.collect(rollout.init(KEY), None, 1)[1].next_obs[0, 0, 2]

    slow, fast = jax.vmap(speed)(jnp.array([1.0, 3.0]))
    assert fast - slow == pytest.approx(2 * 3 * params.dt, abs=1e-5)


@pytest.mark.parametrize("falls_at", [2, 3, 9])
def test_an_older_gymnax_envs_time_limit_is_no_termination(falls_at):
    from gymnax.environments.classic_control import Pendulum

    class Older(Pendulum):
        def step_env(self, key, state, action, params):
            obs, state, reward, _, info = super().step_env(key, state, action, params)
            return obs, state, reward, self.is_terminal(state, params), info

        def is_terminal(self, state, params):
            return (state.time >= params.max_steps_in_episode) | (state.time == falls_at)

    params = Older().default_params.replace(max_steps_in_episode=3)
    steps = played(rp.JaxEnv.from_gymnax(Older(), params), 3)
    assert steps.terminated[:, 0].tolist() == [False, falls_at == 2, falls_at == 3]
    assert steps.truncated[:, 0].tolist() == [False, False, falls_at > 2]


def test_craftax_as_trained():
    from craftax.craftax_classic.envs import craftax_symbolic_env as classic

    small = classic.CraftaxClassicSymbolicEnv.default_static_params().replace(map_size=(16, 16))
    bare = classic.CraftaxClassicSymbolicEnv(small)
    params = bare.default_params.replace(max_timesteps=5)
    start = bare.reset(ONE_KEY, params)

    class Frail(classic.CraftaxClassicSymbolicEnv):
        """A player who lives for thousands of steps would leave terminations untried."""

        def reset_env(self, key, params):
            return start

        def step_env(self, key, state, action, params):
            health = jnp.where(action < 2, -9, state.player_health)
            state = state.replace(player_health=health)
            obs, state, *rest, _ = super().step_env(ONE_KEY, state, action, params)
            return obs, state, *rest, (obs, state.player_health <= 0)

    env = Frail(small)

    @jax.vmap
    def step(state, action, key):
        obs, state, reward, done, info = env.step(key, state, action, params)
        return state, obs, reward, done, *info

    reset = jax.vmap(lambda key: env.reset(key, params)[::-1])
    steps, next_obs, is_dead = beside(rp.JaxEnv.from_craftax(env, params), reset, step, 24)
    assert_close((steps.next_obs[0], steps.terminated), (next_obs, is_dead))
    assert is_dead.any() and (steps.truncated & ~is_dead).any()


def test_navix():
    import navix

    env = navix.make("Navix-Empty-Random-5x5-v0", max_steps=12)
    reset, step = jax.jit(env.reset), jax.jit(env.step)

    def plain_step(timestep, action, key):
        timestep = step(timestep, action)
        ends = timestep.step_type == 2, timestep.step_type == 1
        return timestep, timestep.observation, timestep.reward, *ends

    plain_reset = lambda key: (timestep := reset(key), timestep.observation)  # noqa: E731
    compare(rp.JaxEnv.from_navix(env), plain_reset, plain_step, policy=wander(3), num_steps=60)


def test_navix_as_trained():
    import navix
    from navix.environments import Room

    class OneStart(Room):
        def reset(self, key, cache=None):
            return super().reset(ONE_KEY, cache)

    env = OneStart.create(
        height=4, width=4, max_steps=6, observation_fn=navix.observations.symbolic
    )

    @jax.vmap
    def step(timestep, action, key):
        """Navix spends a step on each reset, which is no transition."""
        last = env.step(timestep, action)
        timestep = jax.lax.cond(last.is_done(), env.step, lambda x, _: x, last, action)
        return timestep, timestep.observation, last.reward, last.is_done(), last.is_termination()

    reset = jax.vmap(lambda key: (timestep := env.reset(key), timestep.observation))
    steps, terminated = beside(rp.JaxEnv.from_navix(env), reset, step, 60, wander(3), 4)
    assert (steps.terminated == terminated).all() and terminated.any() and steps.truncated.any()


def wander(actions):
    return lambda params, obs, key: (jax.random.randint(key, (4,), 0, actions), None)


def test_xminigrid():
    import xminigrid
    from xminigrid import wrappers

    env, params = xminigrid.make("MiniGrid-EmptyRandom-5x5", max_steps=12)
    env = wrappers.DirectionObservationWrapper(env)
    reset, step = (jax.jit(functools.partial(f, params)) for f in (env.reset, env.step))

    def plain_step(timestep, action, key):
        timestep = step(timestep, action)
        return timestep, *like_dm_env(timestep)

    adapted = rp.JaxEnv.from_xminigrid(wrappers.GymAutoResetWrapper(env), params)
    plain_reset = lambda key: (timestep := reset(key), timestep.observation)  # noqa: E731
    compare(adapted, plain_reset, plain_step, policy=wander(3), num_steps=60)


def test_xminigrid_as_trained():
    import xminigrid
    from xminigrid import wrappers

    class OneStart(wrappers.Wrapper):
        def reset(self, params, key):
            return self._env.reset(params, ONE_KEY)

    env, params = xminigrid.make("MiniGrid-Empty-5x5", height=4, width=4, max_steps=6)
    env = wrappers.GymAutoResetWrapper(OneStart(env))

    @jax.vmap
    def step(timestep, action, key):
        timestep = env.step(params, timestep, action)
        return timestep, timestep.observation, timestep.reward, timestep.last(), timestep.discount

    reset = jax.vmap(lambda key: (timestep := env.reset(params, key), timestep.observation))
    steps, discount = beside(rp.JaxEnv.from_xminigrid(env, params), reset, step, 60, wander(3), 4)
    assert (steps.terminated == (discount == 0)).all()
    assert steps.terminated.any() and steps.truncated.any()


def test_pgx_as_trained():
    from pgx.experimental import auto_reset
    from pgx.tic_tac_toe import TicTacToe

    class OneStart(TicTacToe):
        def _init(self, key):
            return super()._init(ONE_KEY)

    env = OneStart()

    @jax.vmap
    def step(*args):
        state = auto_reset(env.step, env.init)(*args)
        return *seen(state), state.rewards, state.terminated

    reset = jax.vmap(lambda key: seen(env.init(key)))
    assert not beside(rp.JaxEnv.from_pgx(env), reset, step, 24)[0].truncated.any()


def test_the_timer_of_pgxs_freeway_truncates():
    import pgx

    steps = played(rp.JaxEnv.from_pgx(pgx.make("minatar-freeway")), 2501)
    assert np.flatnonzero(steps.truncated).tolist() == [2500] and not steps.terminated.any()


def test_the_manuals_alphazero_gives_each_mover_the_outcome_of_the_game():
    names = {}
    exec(re.search(r"```py\n(.*?)```", MANUAL, re.DOTALL)[1], names)
    steps, target = jax.device_get((names["steps"], names["value_target"]))
    assert "state" not in steps.obs
    outcome, decided = np.full((target.shape[1], 2), np.nan), 0
    for t in reversed(range(len(target))):
        outcome[steps.terminated[t]] = steps.reward[t][steps.terminated[t]]
        expected = outcome[np.arange(len(outcome)), steps.obs["player"][t]]
        known = ~np.isnan(expected)
        assert_close(target[t, known], expected[known])
        decided += (expected[known] != 0).sum()
    assert decided > 100 and set(steps.obs["player"][0]) == {0, 1}

    # The search takes a win, and blocks a loss, as either player.
    game, keys = names["game"], jax.random.split(KEY, 16)
    for moves, best in ([0, 3, 1, 4], 2), ([0, 3, 8, 4], 5):
        state = jax.vmap(game.init)(keys)
        for move in moves:
            state = jax.jit(jax.vmap(game.step))(state, jnp.full(16, move))
        _, extras = jax.jit(names["policy"])(
            names["params"], seen(state)[1] | {"state": state}, KEY
        )
        assert set(state.current_player.tolist()) == {0, 1}
        assert (extras["weights"].argmax(-1) == best).mean() > 0.9


def seen(state):
    mask, player = state.legal_action_mask, state.current_player
    return state, {"observation": state.observation, "action_mask": mask, "player": player}


def test_pgx():
    import pgx
    from pgx.tic_tac_toe import TicTacToe

    class Hurried(TicTacToe):
        """Pgx's own games terminate at their limits, but its states may be truncated."""

        def _step(self, state, action, key):
            return super()._step(state, action, key).replace(truncated=state._step_count == 7)

    env = Hurried()
    assert isinstance(env, pgx.Env)
    reset, step = jax.jit(env.init), jax.jit(env.step)

    def plain_step(state, action, key):
        assert state.legal_action_mask[action]
        state = step(state, action, key)
        return *seen(state), state.rewards, state.terminated, state.truncated

    steps = compare(rp.JaxEnv.from_pgx(env), lambda key: seen(reset(key)), plain_step)
    assert steps.reward.shape == (24, 4, 2)


def test_each_line_of_the_manual_makes_an_env():
    from craftax.craftax_env import make_craftax_env_from_name
    from mujoco_playground import registry

    names = {"registry": registry, "make_craftax_env_from_name": make_craftax_env_from_name}
    for module in "brax.envs", "gymnax", "jaxmarl", "jumanji", "navix", "pgx", "xminigrid":
        names[module.split(".")[0]] = __import__(module)
    lines = re.findall(r"`(rp\.JaxEnv\.from_.*)`", MANUAL)
    assert len(lines) == sum(name.startswith("from_") for name in vars(rp.JaxEnv))
    for line in lines:
        env = eval(line, names | {"rp": rp})
        example = rp.Rollout(env, rp.random_policy(env.action_space), 2).example(None)
        assert example.terminated.shape == ()


@pytest.mark.parametrize(
    ("example", "options", "least"),
    [
        (anakin, "--env gymnax:CartPole-v1 --mode seeds --steps 16000", 60),
        (sac_brax, "--steps 30000", 30),
    ],
    ids=["anakin", "sac_brax"],
)
def test_an_example_learns(example, options, least):
    assert example.main(options.split()).score > least


def test_a_wrapper_that_could_lose_the_final_observation_is_refused():
    import gymnax
    import jumanji
    import navix
    import pgx
    import xminigrid
    from brax import envs
    from craftax.craftax_env import make_craftax_env_from_name
    from gymnax.wrappers.gym import GymnaxToGymWrapper
    from gymnax.wrappers.purerl import GymnaxWrapper
    from navix.environments.wrappers import ToGymnax
    from xminigrid import wrappers

    class Mine(GymnaxWrapper):
        def step(self, *args):
            return self._env.step(*args)

    grid, params = xminigrid.make("MiniGrid-Empty-5x5")
    grid = wrappers.DirectionObservationWrapper(wrappers.GymAutoResetWrapper(grid))
    craftax = make_craftax_env_from_name("Craftax-Classic-Symbolic-v1", True)

    class Stepping(type(craftax)):
        def step(self, *args):
            return super().step(*args)

    for adapter, args, message in [
        ("gymnax", [Mine(gymnax.make("CartPole-v1")[0])], "Mine has a step of its own"),
        ("gymnax", [GymnaxToGymWrapper(*gymnax.make("CartPole-v1"))], "GymWrapper has a step"),
        ("brax", [Mine(envs.get_environment("fast"))], "Mine has a step of its own"),
        ("jumanji", [Mine(jumanji.make("Snake-v1"))], "Mine has a step of its own"),
        ("pgx", [Mine(pgx.make("tic_tac_toe"))], "Mine has a step of its own"),
        ("craftax", [Mine(craftax)], "Mine has a step of its own"),
        ("navix", [ToGymnax(navix.make("Navix-Empty-5x5-v0"))], "ToGymnax has a step of its own"),
        ("brax", [envs.Wrapper(envs.create("fast"))], "AutoResetWrapper cannot be removed"),
        ("craftax", [Stepping()], "Stepping has a step of its own"),
        ("xminigrid", [grid, params], "GymAutoResetWrapper cannot be removed"),
    ]:
        with pytest.raises(ValueError, match=message):
            getattr(rp.JaxEnv, f"from_{adapter}")(*args)


def test_another_librarys_env_is_refused():
    import gymnax
    import pgx
    from pgx.experimental import auto_reset

    game = pgx.make("tic_tac_toe")
    with pytest.raises(TypeError, match=r"a tuple of 2, but must come from gymnax\.make\. Unpack"):
        rp.JaxEnv.from_gymnax(gymnax.make("CartPole-v1"))
    with pytest.raises(TypeError, match="a TicTacToe, but must come from brax"):
        rp.JaxEnv.from_brax(game)
    with pytest.raises(TypeError, match="a function, but must come from pgx"):
        rp.JaxEnv.from_pgx(auto_reset(game.step, game.init))
