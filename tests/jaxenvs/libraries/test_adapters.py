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
from tests.jaxenvs.walk import assert_equals_plain_loop, showing_keys

pytestmark = pytest.mark.usefixtures("quick_compiles")
BOTH = {"terminated", "truncated"}


def compare(env, reset, step, ends=BOTH, policy=None, num_steps=24, tolerance=1e-5, **options):
    """`ends` are the kinds that must occur. The steps must also come back from a buffer."""
    policy = policy or rp.random_policy(env.action_space)
    shown = lambda params, obs, key: policy(params, obs[0], key)  # noqa: E731
    rollout = rp.Rollout(showing_keys(env), shown, 4, **options)
    _, steps = rollout.collect(rollout.init(KEY), None, num_steps)
    found = {"terminated": steps.terminated, "truncated": steps.truncated & ~steps.terminated}
    assert {name for name, flags in found.items() if flags.any()} == set(ends)
    assert_equals_plain_loop(steps, reset, step, tolerance)
    rp.Buffer(64, 4).nbytes(rollout.example(None))
    return steps


def with_clock(reset, step, limit):
    """For a `step` that gives `(state, obs, reward, done)`: it is truncated after `limit` calls."""

    def timed_reset(key):
        state, obs = reset(key)
        return (state, 0), obs

    def timed_step(both, action, key):
        state, obs, reward, done = step(both[0], action, key)
        return (state, both[1] + 1), obs, reward, done, both[1] + 1 == limit

    return timed_reset, timed_step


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


def test_gymnax_params_may_be_traced():
    import gymnax

    env, params = gymnax.make("Pendulum-v1")

    def speed(torque):
        push = lambda params, obs, key: (jnp.full((1, 1), 9.0), None)  # noqa: E731
        rollout = rp.Rollout(rp.JaxEnv.from_gymnax(env, params.replace(max_torque=torque)), push)
        return rollout.collect(rollout.init(KEY), None, 1)[1].next_obs[0, 0, 2]

    slow, fast = jax.vmap(speed)(jnp.array([1.0, 3.0]))
    assert fast - slow == pytest.approx(2 * 3 * params.dt, abs=1e-5)


def played(env, num_steps, num_envs=1):
    rollout = rp.Rollout(env, rp.random_policy(env.action_space), num_envs)
    return rollout.collect(rollout.init(KEY), None, num_steps)[1]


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


def test_a_brax_env_may_read_its_steps_and_have_a_limit_of_its_own():
    from brax import envs
    from brax.envs.fast import Fast

    class Clock(Fast):
        def reset(self, key):
            return super().reset(key).replace(info={"truncation": 0.0})

        def step(self, state, action):
            over = (state.info["steps"] == 2) * 1.0
            obs, info = state.obs * 0 + state.info["steps"], state.info | {"truncation": over}
            return state.replace(obs=obs, done=over, info=info)

    steps = played(rp.JaxEnv.from_brax(envs.training.wrap(Clock(), 9)), 4)
    assert steps.next_obs[:, 0, 0].tolist() == [0, 1, 2, 0]
    assert steps.truncated[:, 0].tolist() == [False, False, True, False]
    assert not steps.terminated.any()


def test_a_random_policy_keeps_to_jumanjis_masks():
    import jumanji

    steps = played(rp.JaxEnv.from_jumanji(jumanji.make("TSP-v1")), 20, 4)
    assert jnp.take_along_axis(steps.obs.action_mask, steps.action[..., None], -1).all()


def like_brax(env, limit, repeat=1):
    reset, step = jax.jit(env.reset), jax.jit(env.step)

    def repeated(state, action, key):
        total = 0
        for _ in range(repeat):
            state = step(state, action)
            total += state.reward
        return state, state.obs, total, state.done

    return with_clock(lambda key: (state := reset(key), state.obs), repeated, limit)


def test_brax():
    from brax import envs

    bare = envs.get_environment("inverted_pendulum", backend="spring")
    env = rp.JaxEnv.from_brax(envs.training.wrap(bare, episode_length=12, action_repeat=2))
    steps = compare(env, *like_brax(bare, 6, repeat=2), tolerance=1e-3)
    # Brax's own wrapper would go back to the same first state.
    starts = np.asarray(steps.obs[0][:, 0])[np.asarray(steps.first[:, 0])]
    assert len(np.unique(starts, axis=0)) == len(starts) > 2


@pytest.mark.parametrize("maker", ["get_environment", "create"])
def test_brax_takes_the_length_that_it_is_given(maker):
    from brax import envs

    env = rp.JaxEnv.from_brax(getattr(envs, maker)("fast"), episode_length=3)
    compare(env, *like_brax(envs.get_environment("fast"), 3), {"truncated"}, num_steps=7)


def test_playground():
    from mujoco_playground import registry, wrapper

    changes = {"impl": "jax", "episode_length": 5}
    bare = registry.load("PendulumSwingup", config_overrides=changes)

    class Fragile(wrapper.Wrapper):
        """These tasks terminate only at a NaN."""

        def step(self, state, action):
            return self.env.step(state, action).replace(done=(action[0] > 0.7).astype(float))

    with pytest.raises(ValueError, match=r"Fragile has a step of its own.*trust_wrappers=True"):
        rp.JaxEnv.from_playground(Fragile(bare))
    env = rp.JaxEnv.from_playground(Fragile(bare), trust_wrappers=True)
    compare(env, *like_brax(Fragile(bare), 5), tolerance=1e-3)


def test_playgrounds_training_wrappers_come_off():
    from mujoco_playground import registry, wrapper

    bare = registry.load("PendulumSwingup", config_overrides={"impl": "jax"})
    env = rp.JaxEnv.from_playground(wrapper.wrap_for_brax_training(bare, episode_length=7))
    state, obs = jax.eval_shape(env.reset, KEY)
    assert obs.shape == (3,) and state[0].info.keys() == {"rng"}


def like_dm_env(timestep):
    terminated = timestep.last() and not np.any(timestep.discount)
    return timestep.observation, timestep.reward, terminated, timestep.last()


@pytest.mark.parametrize("name", ["Snake-v1", "LevelBasedForaging-v0"])
def test_jumanji(name):
    import jumanji
    from jumanji import wrappers

    env = jumanji.make(name, time_limit=4)
    reset, step = jax.jit(env.reset), jax.jit(env.step)

    def plain_step(state, action, key):
        state, timestep = step(state, action)
        return state, *like_dm_env(timestep)

    # Snake shows its step count, and calls its time limit a termination.
    compare(
        rp.JaxEnv.from_jumanji(wrappers.VmapAutoResetWrapper(env)),
        lambda key: ((both := reset(key))[0], both[1].observation),
        plain_step,
        {"terminated" if name == "Snake-v1" else "truncated"},
        num_steps=10,
    )


def test_craftax():
    from craftax.craftax_classic.envs import craftax_symbolic_env as classic

    class Frail(classic.CraftaxClassicSymbolicEnv):
        """A player who lives for thousands of steps would leave terminations untried."""

        def step_env(self, key, state, action, params):
            health = jnp.where(action < 2, -9, state.player_health)
            return super().step_env(key, state.replace(player_health=health), action, params)

    env = Frail(Frail.default_static_params().replace(map_size=(16, 16)))
    params = env.default_params.replace(max_timesteps=5)
    reset, step = (jax.jit(functools.partial(f, params=params)) for f in (env.reset, env.step_env))

    def plain_step(state, action, key):
        obs, state, reward, done, _ = step(key, state, action)
        return state, obs, reward, state.player_health <= 0, done

    adapted = rp.JaxEnv.from_craftax(env, params)
    compare(adapted, lambda key: reset(key)[::-1], plain_step, num_steps=12, reset_pool=4)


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

    def seen(x):
        mask, player = x.legal_action_mask, x.current_player
        return x, {"observation": x.observation, "action_mask": mask, "player": player}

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
    for module in "brax.envs", "gymnax", "jumanji", "navix", "pgx", "xminigrid":
        names[module.split(".")[0]] = __import__(module)
    page = (Path(__file__).parents[3] / "docs/jax-envs.md").read_text("utf-8")
    lines = re.findall(r"`(rp\.JaxEnv\.from_.*)`", page)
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
    pendulum = envs.get_environment("inverted_pendulum")
    varied = envs.training.wrap(pendulum, randomization_fn=lambda sys: (sys, None))
    craftax = make_craftax_env_from_name("Craftax-Classic-Symbolic-v1", True)
    for adapter, args, message in [
        ("gymnax", [Mine(gymnax.make("CartPole-v1")[0])], "Mine has a step of its own"),
        ("gymnax", [GymnaxToGymWrapper(*gymnax.make("CartPole-v1"))], "GymWrapper has a step"),
        ("brax", [Mine(pendulum)], "Mine has a step of its own"),
        ("jumanji", [Mine(jumanji.make("Snake-v1"))], "Mine has a step of its own"),
        ("pgx", [Mine(pgx.make("tic_tac_toe"))], "Mine has a step of its own"),
        ("craftax", [Mine(craftax)], "Mine has a step of its own"),
        ("navix", [ToGymnax(navix.make("Navix-Empty-5x5-v0"))], "ToGymnax has a step of its own"),
        ("brax", [envs.Wrapper(envs.create("fast"))], "AutoResetWrapper cannot be taken off"),
        ("brax", [varied], "a whole batch of models"),
        ("xminigrid", [grid, params], "GymAutoResetWrapper cannot be taken off"),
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
