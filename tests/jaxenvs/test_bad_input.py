"""Each mistake in an env, a policy or a call is named."""

import sys

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as rp
from tests.helpers import KEY
from tests.jaxenvs import walk
from tests.jaxenvs.walk import WALK

pytestmark = pytest.mark.usefixtures("quick_compiles")


def zeros(params, obs, key):
    return jnp.zeros(len(obs), int), None


def trace(env=WALK, policy=zeros, other=None, **options):
    rollout = rp.Rollout(env, policy, 4, **options)
    jax.eval_shape(lambda: rollout.collect(rollout.init(KEY), None, 2, policy=other))


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (({"t": 0, "u": 0}, 0.0, 0, 0, 0), r"reset returns its state as .*'t'.*step as .*'u'"),
        (({"t": 0.5}, 0.0, 0, 0, 0), r"state\['t'\] as int32\[\], but its step as float32\[\]"),
        (({"t": 0}, np.float16(0), 0, 0, 0), r"obs as float32\[\], but its step as float16\[\]"),
        (({"t": 0}, np.zeros(3), 0, 0, 0), r"obs as float32\[\], but its step as float32\[3\]"),
        ((0.0, {"t": 0}, 0, 0, 0), r"\(state, obs\), in that order"),
        (({"t": 0}, 0.0, 0, 0), r"a tuple of 4, but must return \(state, obs, reward, terminated"),
        (({"t": 0}, 0.0, 0, 0, {}), "truncated is a dict"),
        (({"t": 0}, 0.0, 0, np.zeros(2), 0), r"terminated is an array of shape \(2,\)"),
        (({"t": 0}, 0.0, 0, np.nan, 0), "terminated is float32, but must be a bool"),
        (({"t": 0}, 0.0, {"a": 1}, 0, 0), "reward is a dict"),
        (({"t": 0}, 0.0, None, 0, 0), "reward is None"),
        (({"t": 0}, 0.0, 0, 0, 0, {"score": 1}), r"a dict of \['score'\].*\{'extras': info\}"),
        (({"t": 0}, 0.0, 0, 0, 0, 1.0), "sixth result .* must be a dict"),
        (({"t": 0}, 0.0, 0, 0, 0, {"extras": 1}), "extras are .* must be a dict"),
        (({"t": 0}, 0.0, 0, 0, 0, {"env_discount": np.ones(2)}), r"the reward's shape \(\)"),
        (({"t": 0}, 0.0, 0, 0, 0, {"active": 1.0}), "must hold bools"),
        (({"t": 0}, 0.0, 0, 0, 0, {"active": np.ones(2, bool)}), r"active has shape \(2,\)"),
        (({"t": "left"}, 0.0, 0, 0, 0), r"a str as state\['t'\]"),
    ],
)
def test_a_step_that_disagrees_with_reset(result, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trace(rp.JaxEnv(lambda key: ({"t": 0}, 0.0), lambda *_: result))


def test_a_wrong_reset_from():
    with pytest.raises(TypeError, match=r"reset returns its state as .* its reset_from as"):
        trace(rp.JaxEnv(walk.reset, walk.step, reset_from=lambda _, key: walk.reset(key)[::-1]))
    with pytest.raises(ValueError, match=r"through reset_from.*Leave out reset_pool"):
        trace(rp.JaxEnv(walk.reset, walk.step, reset_from=lambda *_: None), reset_pool=2)
    with pytest.raises(TypeError, match="reset_from is a str"):
        rp.JaxEnv(walk.reset, walk.step, reset_from="last")


def test_the_envs_extras_and_state_overwrite_nothing():
    env = rp.JaxEnv(walk.reset, lambda *x: (*walk.step(*x), {"extras": {"logit": 0.0}}))
    with pytest.raises(ValueError, match=r"extras\['logit'\] would be filled twice"):
        trace(env, lambda _, *x: walk.policy(1.0, *x))
    with pytest.raises(TypeError, match="obs must be a dict without that key"):
        trace(rp.JaxEnv(walk.reset, walk.step, with_state=True))


def test_a_pool_of_an_env_that_takes_only_raw_keys():
    env = rp.JaxEnv(lambda key: (key[0], 0), lambda x, *_: (x, 0, 0, 0, 0))
    rollout = rp.Rollout(env, lambda *_: (np.zeros(1), None), reset_pool=1)
    with pytest.raises(IndexError) as caught:
        rollout.collect(rollout.init(jax.random.PRNGKey(0)), None, 1)
    assert "reset gets a typed key" in " ".join(caught.value.__notes__)


def test_a_reset_of_one_value():
    with pytest.raises(TypeError, match=r"reset returned an array .* must return \(state, obs\)"):
        trace(rp.JaxEnv(lambda key: jnp.zeros(2), walk.step))


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (np.zeros(4, int), r"must return \(action, extras\)"),
        ((np.zeros((4, 1), int), None), r"shape \(4, 1\), but the envs take \(4,\)"),
        ((0, None), r"shape \(\), but the envs take \(4,\)"),
        ((np.zeros(4), None), "float32, but the envs take int32"),
        (({"a": np.zeros(4, int)}, None), "structure of the env's action_space"),
        ((np.zeros(4, int), {"q": 1.0}), r"extras\['q'\] has shape \(\), but needs a first axis"),
    ],
)
def test_a_policy_of_the_wrong_shape(result, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trace(policy=lambda params, obs, key: result)


def test_a_wrong_action_where_the_env_has_no_space():
    env = rp.JaxEnv(walk.reset, walk.step)
    with pytest.raises(ValueError, match=r"action has shape .*needs a first axis of 4"):
        trace(env, lambda *_: (0, None))
    with pytest.raises((TypeError, ValueError)) as caught:
        trace(env, lambda *_: (np.zeros((4, 3)), None))
    assert "with one action: float32[3]" in " ".join(caught.value.__notes__)
    with pytest.raises(ValueError, match=r"The action was float32\[1\]"):
        adding = rp.JaxEnv(lambda key: (0.0, 0.0), lambda x, a, key: (x + a, x, 0, 0, 0))
        trace(adding, lambda *_: (np.zeros((4, 1)), None))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env": gymnasium.spaces.Discrete(2)}, "must be an rp.JaxEnv"),
        ({"policy": lambda obs: obs}, r"called as policy\(params, obs, key\)"),
        ({"policy": lambda params, obs, key: (np.asarray(obs), None)}, r"with jax\.numpy\."),
        ({"reset_pool": 0}, "reset_pool must be at least 1"),
        ({"reset_pool": True}, "reset_pool must be an int"),
        ({"critic_carry": np.zeros(1)}, "no critic"),
        ({"critic": lambda params, obs: obs.sum()}, r"critic's value has shape \(\)"),
        ({"policy": lambda p, c, o, k: (), "carry": np.zeros(3)}, r"carry has shape \(3,\)"),
        (
            {"policy": lambda p, c, o, k: (*zeros(p, o, k), o), "carry": np.zeros(1)},
            r"carry was returned as float32\[4, 2\]",
        ),
        ({"other": lambda p, o, k: (zeros(p, o, k)[0], {"q": o})}, r"extras\['q'\] is new"),
        (
            {"policy": lambda *_: (np.zeros(4, np.int8), None), "other": zeros},
            "as int32, but the steps hold int8",
        ),
    ],
)
def test_wrong_settings(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trace(**options)


def test_wrong_calls():
    rollout = rp.Rollout(WALK, zeros, 4)
    state = rollout.init(KEY)
    with pytest.raises(TypeError, match="must be one key"):
        rollout.init(0)
    with pytest.raises(TypeError, match="state is a tuple of 2"):
        rollout.collect((state, None), None, 1)
    with pytest.raises(ValueError, match=r"envs of shape \(4,\), but the rollout has \(2,\)"):
        rp.Rollout(WALK, zeros, 2).collect(state, None, 1)
    with pytest.raises(ValueError, match="this state's carry"):
        rollout.collect(state.replace(carry=state.obs), None, 1)
    with pytest.raises(TypeError, match="num_steps is traced"):
        jax.jit(rollout.collect)(state, None, 1)
    with pytest.raises(TypeError, match="reset is a str, but must be a function"):
        rp.JaxEnv("CartPole-v1", None)


@pytest.mark.parametrize(
    "library", [name[5:] for name in vars(rp.JaxEnv) if name.startswith("from_")]
)
def test_a_missing_library(library, monkeypatch):
    top = "mujoco_playground" if library == "playground" else library
    for name in {top, *(name for name in sys.modules if name.startswith(f"{top}."))}:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ModuleNotFoundError, match=f"from_{library} needs.*pip install {library}"):
        getattr(rp.JaxEnv, f"from_{library}")(*[None] * (1 + (library == "xminigrid")))
