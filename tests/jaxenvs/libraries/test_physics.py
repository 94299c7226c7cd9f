"""Brax and Playground: bare, in their training wrappers, and with randomised models."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from brax import envs
from brax.envs import training
from brax.envs.fast import Fast
from flax import serialization
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from mujoco_playground import MjxEnv, State, registry, wrapper

import jaxreplay as rp
from jaxreplay.examples.jax_envs import make_env
from tests.helpers import KEY
from tests.jaxenvs.libraries.comparing import beside, compare, played
from tests.jaxenvs.walk import assert_close

pytestmark = pytest.mark.usefixtures("quick_compiles")
PRESERVED = "AutoResetWrapper_preserve_info"


def with_clock(reset, step, limit):
    """For a `step` that gives `(state, obs, reward, done)`: it is truncated after `limit` calls."""

    def timed_reset(key):
        state, obs = reset(key)
        return (state, 0), obs

    def timed_step(both, action, key):
        state, obs, reward, done = step(both[0], action, key)
        return (state, both[1] + 1), obs, reward, done, both[1] + 1 == limit

    return timed_reset, timed_step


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
    bare = envs.get_environment("inverted_pendulum", backend="spring")
    env = rp.JaxEnv.from_brax(envs.training.wrap(bare, episode_length=12, action_repeat=2))
    steps = compare(env, *like_brax(bare, 6, repeat=2), tolerance=1e-3)
    # Brax's own wrapper would go back to the same first state.
    starts = np.asarray(steps.obs[0][:, 0])[np.asarray(steps.first[:, 0])]
    assert len(np.unique(starts, axis=0)) == len(starts) > 2


@pytest.mark.parametrize("maker", ["get_environment", "create"])
def test_brax_takes_the_length_that_it_is_given(maker):
    env = rp.JaxEnv.from_brax(getattr(envs, maker)("fast"), episode_length=3)
    compare(env, *like_brax(envs.get_environment("fast"), 3), {"truncated"}, num_steps=7)


def test_a_brax_env_may_read_its_steps_and_have_a_limit_of_its_own():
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


def as_trained(adapter, wrapped, num_steps, **options):
    """Both kinds of end must also be the wrapper's."""

    def step(state, action, keys):
        state = wrapped.step(state, action)
        return state, state.obs, state.reward, state.done, state.info["truncation"]

    reset = lambda keys: (state := wrapped.reset(keys), state.obs)  # noqa: E731
    steps, truncation = beside(adapter(wrapped), reset, step, num_steps, **options)
    return steps, truncation != 0


def from_one_start(env):
    reset = env.reset
    env.reset = lambda key: reset(jax.random.PRNGKey(0))
    return env


def push(params, obs, key):
    return jnp.full((len(obs), 1), 0.9), None


def heavier(sys):
    axes = jax.tree.map(lambda x: None, sys).tree_replace({"link.inertia.mass": 0})
    masses = jnp.array([[1.0], [5.0]]) * sys.link.inertia.mass
    return sys.tree_replace({"link.inertia.mass": masses}), axes


@pytest.fixture(scope="module")
def two_masses():
    bare = from_one_start(envs.get_environment("inverted_pendulum", backend="spring"))
    return training.wrap(bare, episode_length=7, randomization_fn=heavier)


def test_brax_envs_whose_masses_differ_fivefold_accelerate_as_braxs_own(two_masses):
    steps, truncation = as_trained(rp.JaxEnv.from_brax, two_masses, 14, policy=push, tolerance=1e-3)
    np.testing.assert_array_equal(steps.truncated & ~steps.terminated, truncation)
    assert steps.terminated[:, 0].any() and truncation[:, 1].any()
    light, heavy = steps.next_obs[0][0, :, 2] - steps.obs[0][0, :, 2]
    assert 4 < light / heavy < 6


class Weighed(Fast):
    """Its model is a number, which it shows at a reset and pays at a step."""

    sys = 0.0

    def reset(self, key):
        return super().reset(key).replace(obs=jnp.full(2, self.sys))

    def step(self, state, action):
        return state.replace(reward=self.sys)


def weighed(num_models, num_envs):
    models = lambda sys: (jnp.arange(num_models) + 1.0, 0)  # noqa: E731
    env = rp.JaxEnv.from_brax(training.wrap(Weighed(), 2, randomization_fn=models))
    return rp.Rollout(env, push, num_envs)


def assert_each_keeps(models, steps):
    expected = np.broadcast_to(models, steps.reward.shape)
    assert_close((steps.reward, steps.obs[..., 0]), (expected, expected))


def test_each_run_and_device_has_all_the_models():
    rollout = weighed(2, 2)
    run = lambda key, **options: rollout.collect(rollout.init(key, **options), None, 5)[1]  # noqa: E731
    for mapped in jax.vmap, jax.pmap:
        assert_each_keeps([1, 2], mapped(run)(jax.random.split(KEY, 3)))
    mesh = jax.make_mesh((2,), ("x",), axis_types=(AxisType.Auto,))
    run = functools.partial(run, axis_name="x")
    steps = jax.jit(jax.shard_map(run, mesh=mesh, in_specs=P(), out_specs=P(None, "x")))(KEY)
    assert_each_keeps([1, 2, 1, 2], steps)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_envs_keep_their_models(axis_type):
    mesh, rollout = jax.make_mesh((4,), ("x",), axis_types=(axis_type,)), weighed(8, 8)
    state = jax.device_put(rollout.init(KEY), NamedSharding(mesh, P("x")))
    assert_each_keeps(np.arange(1, 9), rollout.collect(state, None, 5)[1])
    own = lambda state: weighed(8, 2).collect(state, None, 5)[1]  # noqa: E731
    steps = jax.shard_map(own, mesh=mesh, in_specs=P("x"), out_specs=P(None, "x"))(state)
    assert_each_keeps(np.arange(1, 9), steps)


def test_what_randomised_models_cannot_do_is_refused():
    with pytest.raises(ValueError, match=r"num_envs is 3, but .* made 2 models"):
        weighed(2, 3).init(KEY)
    with pytest.raises(ValueError, match=r"a randomised model\. Leave out reset_pool"):
        rp.Rollout(weighed(2, 2).env, push, 2, reset_pool=1)
    skipped = training.wrap(envs.Wrapper(Weighed()), randomization_fn=lambda sys: (sys, None))
    with pytest.raises(ValueError, match="would skip Wrapper"):
        rp.JaxEnv.from_brax(skipped)


def test_outside_a_rollout_a_reset_draws_one_of_the_models():
    _, obs = jax.vmap(weighed(2, 2).env.reset)(jax.random.split(KEY, 16))
    assert set(obs[:, 0].tolist()) == {1, 2}


def test_playground_with_randomised_models():
    def stronger(model):
        axes = jax.tree.map(lambda x: None, model).tree_replace({"actuator_gear": 0})
        gears = jnp.stack([model.actuator_gear, 5 * model.actuator_gear])
        return model.tree_replace({"actuator_gear": gears}), axes

    bare = from_one_start(registry.load("PendulumSwingup", config_overrides={"impl": "jax"}))
    wrapped = wrapper.wrap_for_brax_training(bare, 6, 2, stronger)
    steps, truncation = as_trained(rp.JaxEnv.from_playground, wrapped, 7, policy=push)
    np.testing.assert_array_equal(steps.truncated, truncation)
    assert np.ptp(steps.next_obs[0][[0, 3, 6], :, 2], axis=1).min() > 0.1


class Curriculum(MjxEnv):
    """It pays what `pay` makes of its `info`. Each step adds to both of its counts."""

    action_size = 1
    mj_model = mjx_model = xml_path = None

    def __init__(self, pay, goal=lambda key: 0.0):
        self._config, self.pay, self.goal = {}, pay, goal

    def reset(self, key):
        goal, zero = jnp.float32(self.goal(key)), jnp.zeros(())
        return State(goal, goal[None], zero, zero, {}, {PRESERVED: 0, "count": 0, "goal": goal})

    def step(self, state, action):
        info = state.info | {name: state.info[name] + 0.5 for name in (PRESERVED, "count")}
        return state.replace(info=info, reward=jnp.float32(self.pay(state.info)))


LEVELS, NEVER = [0, 0, 1, 1, 2, 2], [0] * 6
# An entry of `info` in three episodes of two steps: by default, and with `full_reset`.
LASTING = {
    PRESERVED: (LEVELS, LEVELS),
    "count": (LEVELS, NEVER),
    "AutoResetWrapper_done_count": (LEVELS, LEVELS),
    "steps": ([0, 1] * 3, [0, 1] * 3),
    "episode_done": ([0, 0, 1, 0, 1, 0], NEVER),
    "truncation": ([0, 0, 1, 0, 1, 0], NEVER),
}


@pytest.mark.parametrize("full_reset", [False, True])
def test_what_playgrounds_wrapper_keeps_lasts(full_reset):
    bare = Curriculum(lambda info: sum(info[name] // 1 * 4**i for i, name in enumerate(LASTING)))
    wrapped = wrapper.wrap_for_brax_training(bare, 2, full_reset=full_reset)
    runs = [
        as_trained(rp.JaxEnv.from_playground, wrapped, 6)[0],
        played(rp.JaxEnv.from_playground(wrapped), 6, reset_pool=1),
    ]
    if full_reset:
        runs.append(played(rp.JaxEnv.from_playground(bare, episode_length=2), 6))
    for steps in runs:
        paid = {name: (steps.reward[:, 0] // 4**i % 4).tolist() for i, name in enumerate(LASTING)}
        assert paid == {name: both[full_reset] for name, both in LASTING.items()}


def test_a_playground_wrapper_of_ones_own_runs_if_it_is_trusted():
    class Fragile(wrapper.Wrapper):
        def step(self, state, action):
            return self.env.step(state, action).replace(done=(action[0] > 0.7).astype(float))

    bare = Curriculum(lambda info: 1, jax.random.uniform)
    bare._config = {"episode_length": 10, "action_repeat": 2}
    with pytest.raises(ValueError, match=r"Fragile has a step of its own.*trust_wrappers=True"):
        rp.JaxEnv.from_playground(Fragile(bare))
    env = rp.JaxEnv.from_playground(Fragile(bare), trust_wrappers=True)
    compare(env, *like_brax(Fragile(bare), 5, repeat=2))


def test_a_goal_that_step_writes_is_the_one_that_playground_shows():
    class Promoting(Curriculum):
        def step(self, state, action):
            state = super().step(state, action)
            return state.replace(info=state.info | {"goal": state.info["goal"] + (action[0] > 1)})

    bare = Promoting(lambda info: info["goal"], jax.random.uniform)
    env = rp.JaxEnv.from_playground(wrapper.wrap_for_brax_training(bare, 2))
    for options in {}, {"reset_pool": 1}:
        steps = played(env, 6, 2, **options)
        assert (steps.reward == steps.obs[..., 0]).all() and len(np.unique(steps.obs)) == 2


@pytest.mark.parametrize("randomised", [False, True])
def test_a_brax_env_with_info_restarts_as_its_wrapper_does(randomised):
    class Reach(Fast):
        """It shows its goal and its position, and pays the goal that is in `info`."""

        sys = 0.0

        def reset(self, key):
            goal, start = jax.random.uniform(key, (2,))
            state = super().reset(key).replace(info={"goal": goal})
            return state.replace(pipeline_state=start, obs=jnp.stack([goal, start]))

        def step(self, state, action):
            goal = jnp.where(action[0] > 2, 0, state.info["goal"])
            x = state.pipeline_state + 1
            state = state.replace(pipeline_state=x, obs=state.obs.at[1].set(x), reward=goal)
            return state.replace(info=state.info | {"goal": goal}, done=(x > 2.5) * 1.0)

    models = (lambda sys: (jnp.zeros(4), 0)) if randomised else None
    steps = played(rp.JaxEnv.from_brax(training.wrap(Reach(), 3, 1, models)), 12, 4, push)
    assert (steps.reward == steps.obs[..., 0]).all() and len(np.unique(steps.reward)) == 4
    lengths = np.where(steps.obs[0, :, 1] > 0.5, 2, 3)
    assert set(lengths) == {2, 3}
    assert_close(steps.obs[..., 1], steps.obs[0, :, 1] + np.arange(12)[:, None] % lengths)


def test_the_examples_keep_what_lasts(monkeypatch):
    bare = Curriculum(lambda info: info[PRESERVED] // 1)
    bare._config = {"episode_length": 2}
    monkeypatch.setattr(registry, "load", lambda *_: bare)
    steps = played(make_env("playground:Curriculum", discrete=False), 6, reset_pool=1)
    assert steps.reward[:, 0].tolist() == LEVELS


def test_a_saved_state_has_the_librarys_and_the_time_and_resumes():
    bare = Curriculum(lambda info: info[PRESERVED] + info["steps"])
    rollout = rp.Rollout(rp.JaxEnv.from_playground(bare, episode_length=3), push)
    template = rollout.init(KEY)
    state = serialization.to_state_dict(jax.vmap(bare.reset)(KEY[None]))
    state["info"] |= {"count": np.float32([5]), PRESERVED: np.float32([5])}
    saved = serialization.to_state_dict(template) | {"env_state": {"0": state, "1": np.int32([2])}}
    steps = rollout.collect(serialization.from_state_dict(template, saved), None, 2)[1]
    assert steps.reward[:, 0].tolist() == [7, 5.5] and steps.truncated[0, 0]


def test_a_raw_key_that_is_wrapped_gives_a_state_with_typed_keys_and_the_same_steps():
    class Noisy(Curriculum):
        def reset(self, key):
            state = super().reset(key)
            return state.replace(info=state.info | {"rng": key})

    bare, raw = Noisy(lambda info: jax.random.normal(info["rng"])), jax.random.PRNGKey(3)
    rollout = rp.Rollout(rp.JaxEnv.from_playground(bare, episode_length=2), push)
    states = rollout.init(raw), rollout.init(jax.random.wrap_key_data(raw))
    assert [x.env_state[0].info["rng"].dtype for x in states] == [raw.dtype, KEY.dtype]
    assert_close(*(rollout.collect(state, None, 4)[1].reward for state in states))


@pytest.mark.parametrize("jitted", [False, True])
@pytest.mark.parametrize("full_reset", [False, True])
def test_a_goal_in_info_comes_with_its_start(jitted, full_reset):
    bare = Curriculum(lambda info: info["goal"], jax.random.uniform)
    bare.step = jax.jit(bare.step) if jitted else bare.step
    wrapped = wrapper.wrap_for_brax_training(bare, 2, full_reset=full_reset)
    steps = played(rp.JaxEnv.from_playground(wrapped), 6)
    assert_close(steps.reward, steps.obs[..., 0])
    assert len(np.unique(steps.reward)) == (3 if full_reset else 1)


@pytest.mark.parametrize("key", [KEY, jax.random.PRNGKey(0)], ids=["typed", "raw"])
def test_playground_envs_that_share_a_pooled_start_draw_their_own_noise(key):
    class Noisy(Curriculum):
        def reset(self, key):
            return super().reset(key).replace(info={"rng": key})

        def step(self, state, action):
            state.info["rng"], use = jax.random.split(state.info["rng"])
            return state.replace(reward=jax.random.normal(use))

    for env in Noisy(None), wrapper.wrap_for_brax_training(Noisy(None)):
        adapted = rp.JaxEnv.from_playground(env, episode_length=2)
        assert len(np.unique(played(adapted, 6, 2, key=key, reset_pool=1).reward)) == 12


def test_brax_keeps_an_info_that_starts_as_a_python_int():
    class Tally(Fast):
        def reset(self, key):
            return super().reset(key).replace(info={"total": 0, "seed": key[0] * 0})

        def step(self, state, action):
            state.info["total"] += 0.5
            return state.replace(reward=state.reward * 0 + state.info["total"])

    steps, _ = as_trained(rp.JaxEnv.from_brax, training.wrap(Tally(), 4, 2), 4)
    assert steps.reward[:, 0].tolist() == [1.5, 3.5, 5.5, 7.5]


def test_the_wrapper_counts_steps_that_the_env_only_made_room_for():
    class Timed(Fast):
        def reset(self, key):
            return super().reset(key).replace(info={"steps": 0})

        def step(self, state, action):
            return state.replace(reward=state.info["steps"])

    steps, _ = as_trained(rp.JaxEnv.from_brax, training.wrap(Timed(), 3), 6)
    assert steps.reward[:, 0].tolist() == [0, 1, 2] * 2


def test_only_the_librarys_own_wrappers_come_off():
    class Hundredfold(training.EpisodeWrapper):
        def step(self, state, action):
            state = super().step(state, action)
            return state.replace(reward=100 * state.reward)

    class VmapWrapper(envs.Wrapper):
        def step(self, state, action):
            return self.env.step(state, action).replace(reward=7.0)

    class Resetting(training.AutoResetWrapper):
        pass

    patched = training.EpisodeWrapper(Fast(), 3, 1)
    patched.step = lambda state, action: state
    for env in Hundredfold(Fast(), 3, 1), Resetting(Fast()), patched:
        with pytest.raises(ValueError, match="not exactly the library's own"):
            rp.JaxEnv.from_brax(env, trust_wrappers=True)
    with pytest.raises(ValueError, match="VmapWrapper has a step of its own"):
        rp.JaxEnv.from_brax(VmapWrapper(Fast()))
    env = rp.JaxEnv.from_brax(training.wrap(VmapWrapper(Fast())), trust_wrappers=True)
    assert played(env, 1).reward.item() == 7
