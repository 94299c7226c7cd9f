"""Each example, run briefly. The full runs and their targets are in benchmarks/learn.py."""

import re
import threading
import types
from functools import partial

import chex
import gymnasium as gym
import jax
import numpy as np
import pytest
from flax import nnx

import jaxreplay as rp
from jaxreplay.examples import (
    acer,
    anakin,
    common,
    dqn,
    her,
    imitation,
    impala,
    mappo,
    offline,
    pixels,
    ppo,
    sac,
)
from jaxreplay.examples.networks import ActorCritic, convolve

pytestmark = pytest.mark.usefixtures("quick_compiles")

# On CartPole a random policy lasts about 22 steps, and one that always pushes one way about 9.
LEARNED = 60


@pytest.mark.parametrize(
    ("example", "options", "least"),
    [
        (ppo, "--steps 8000", LEARNED),
        (acer, "--steps 5000", LEARNED),
        (offline, "--steps 4000", LEARNED),
        (sac, "--steps 4000", -800),  # A random policy gets about -1200.
        (imitation, "--steps 16000 --epochs 8", -500),
        (anakin, "--steps 6400 --mode pmap", 0.3),  # A random policy gets -0.6.
        (anakin, "--steps 6400 --mode mesh", 0.3),
        (anakin, "--steps 4800 --mode seeds", 0.3),
    ],
    ids=[
        "ppo",
        "acer",
        "offline",
        "sac",
        "imitation",
        "anakin-pmap",
        "anakin-mesh",
        "anakin-seeds",
    ],
)
@pytest.mark.slow
def test_learns_and_prints_its_result_last(example, options, least, capsys):
    result = example.main(options.split())
    assert result.score > least
    last_line = capsys.readouterr().out.splitlines()[-1]
    assert last_line == f"Mean return of 20 evaluation episodes: {result.score:.2f}"


@pytest.mark.thorough
def test_dqn_learns_and_resumes_with_its_replay(tmp_path, capsys):
    options = ["--prioritized", "--checkpoint", str(tmp_path / "my run")]
    before = dqn.main([*options, "--steps", "4000"])
    assert before.score > LEARNED
    steps = before.curve[-1][0]
    after = dqn.main([*options, "--steps", str(steps + 1)])
    assert f"Resumed at step {steps}, with {steps} steps of replay." in capsys.readouterr().out
    assert after.curve[:-1] == before.curve
    assert steps < after.curve[-1][0] <= steps + dqn.Settings().num_envs * dqn.Settings().rollout
    assert after.curve[-1][1] > LEARNED  # One round from scratch would not get there.
    with pytest.raises(SystemExit, match="holds a run on CartPole-v1"):
        dqn.main([*options, "--env", "Acrobot-v1"])
    (tmp_path / "my run" / "learner.npz").write_bytes(b"PK")
    with pytest.raises(SystemExit, match="is damaged"):
        dqn.main(options)


@pytest.mark.slow
def test_dqn_learns_from_a_buffer_on_another_device(monkeypatch):
    host, learner = jax.devices()[-1], jax.devices()[0]
    learn_from, sample, rounds = dqn.learn_from, rp.Buffer.sample, []

    def watched_sample(buffer, state, *args, **options):
        assert {x.device for x in jax.tree.leaves(state)} == {host}
        return sample(buffer, state, *args, **options)

    def watched_learning(*args):
        rounds.append({x.device for x in jax.tree.leaves(args) if isinstance(x, jax.Array)})
        return learn_from(*args)

    monkeypatch.setattr(rp.Buffer, "sample", watched_sample)
    monkeypatch.setattr(dqn, "learn_from", watched_learning)
    assert dqn.main(["--host-buffer", "--prioritized", "--steps", "5000"]).score > LEARNED
    assert len(rounds) > 20 and all(devices == {learner} for devices in rounds)


@pytest.mark.slow
def test_dqn_trains_a_conv_net_on_stacked_atari_frames(monkeypatch):
    monkeypatch.setattr(
        dqn, "ATARI", dqn.ATARI._replace(capacity=256, warm_up=1, updates=1, batch_size=2)
    )
    rounds, learn = [], dqn.learn

    def spy(settings, buffer, state, learner, *args):
        state, after = learn(settings, buffer, state, learner, *args)
        rounds.append((buffer, learner.net.convs[0].kernel, after.net.convs[0].kernel))
        return state, after

    monkeypatch.setattr(dqn, "learn", spy)
    monkeypatch.setattr(common, "mean_return", lambda *args, **options: 0.0)  # Games are long.
    dqn.main(["--env", "ALE/Pong-v5", "--steps", "64", "--compress"])
    ((buffer, before, after),) = rounds
    assert buffer.frame_stack.depth == 4 and buffer.compression == rp.ChangedTiles(6)
    assert before.shape == (8, 8, 4, 32)
    assert 0 < abs(after[...] - before[...]).max() < 1e-3


@pytest.mark.slow
def test_impala_learns_and_leaves_no_thread():
    # Threads make each run differ, so it goes on until it has learned.
    result = impala.main(["--stop-at", str(LEARNED)])
    assert result.curve[-1][1] >= LEARNED
    assert not [thread for thread in threading.enumerate() if "actor" in thread.name]


@pytest.mark.thorough
def test_impalas_policy_gradient_ignores_an_offset_in_the_advantages_of_an_older_policy():
    rng, ends = np.random.default_rng(0), np.ones((8, 4), bool)
    obs, draw = rng.normal(size=(8, 4, 3)), (rng.random((8, 4)) < 0.8).astype(int)
    extras = {"raw_action": draw, "log_prob": np.log(np.where(draw, 0.8, 0.2))}
    net = ActorCritic((3,), gym.spaces.Discrete(2), nnx.Rngs(0))

    @jax.jit
    def gradient(reward):
        steps = rp.Trajectory(obs, draw, reward, ends, ~ends, obs, extras, valid=ends)
        batch = types.SimpleNamespace(data=steps, weight=np.ones(8))
        return jax.tree.leaves(jax.grad(impala.loss)(net, batch).actor)

    reward = rng.normal(size=(8, 4))
    assert abs(gradient(reward)[-1]).max() > 1e-3
    chex.assert_trees_all_close(gradient(reward + 100), gradient(reward), atol=1e-5)


@pytest.mark.parametrize(("size", "stride"), [(8, 4), (4, 2), (3, 1)])
def test_a_convolutions_gradient_is_jaxs_own_and_keeps_the_fast_layout_in_a_loop(size, stride):
    rng = np.random.default_rng(0)
    x, kernel = (np.float32(rng.normal(size=s)) for s in [(2, 43, 38, 3), (size, size, 3, 5)])

    def plain(x, kernel, stride):
        layouts = "NHWC", "HWIO", "NHWC"
        return jax.lax.conv_general_dilated(x, kernel, [stride] * 2, "VALID", None, None, layouts)

    def in_a_loop(conv):
        gradient = jax.grad(lambda args: (conv(*args, stride) ** 2).mean())
        return jax.jit(lambda *args: jax.lax.fori_loop(0, 2, lambda _, x: gradient(x), args))

    chex.assert_trees_all_close(
        in_a_loop(convolve)(x, kernel), in_a_loop(plain)(x, kernel), atol=1e-3
    )
    program = in_a_loop(convolve).lower(x, kernel).compile().as_text()
    assert set(re.findall(r"dim_labels=([\w>-]+)", program)) == {"b01f_01io->b01f"}


@pytest.mark.thorough
def test_rows_of_no_weight_add_nothing_to_the_gradient():
    rng, flags = np.random.default_rng(0), np.zeros((2, 2), bool)
    obs, action = rng.normal(size=(2, 2, 3)), np.zeros((2, 2), int)
    extras = {"raw_action": action, "log_prob": action - 1.0, "logits": np.full((2, 2, 2), -0.7)}
    steps = rp.Trajectory(obs, action, obs[..., 0], flags, flags, obs, extras, valid=~flags)
    rows = types.SimpleNamespace(
        obs=obs[0], action=obs[0, :, :1], reward=1.0, discount=0.9, next_obs=obs[1]
    )
    net = ActorCritic((3,), gym.spaces.Discrete(2), nnx.Rngs(0), values=2)
    agent = sac.Agent(3, gym.spaces.Box(-1, 1, (1,)), nnx.Rngs(0))

    @jax.jit
    def sizes(weight):
        batch, key = partial(types.SimpleNamespace, weight=weight), jax.random.key(0)
        gradients = (
            jax.grad(acer.loss)(net, net, steps, weight),
            jax.grad(impala.loss)(net, batch(data=steps)),
            jax.grad(sac.loss)(agent, agent, batch(data=rows), key),
        )
        return [sum(abs(x).sum() for x in jax.tree.leaves(grads)) for grads in gradients]

    assert all(sizes(np.ones(2))) and not any(sizes(np.zeros(2)))


@pytest.mark.slow
def test_her_learns_only_with_relabelling():
    # A policy that never gets to the goal scores -50.
    assert her.main(["--steps", "8000"]).score > -15
    assert her.main(["--steps", "8000", "--ratio", "0"]).score < -40


def test_her_refuses_an_env_whose_reward_is_not_its_own(monkeypatch):
    her.make_goal_envs("jaxreplay/Reach-v0")[0].close()
    monkeypatch.setattr(her.Reach, "compute_reward", lambda self, a, g, info: -abs(a - g).sum(-1))
    for env in "jaxreplay/Reach-v0", "Pendulum-v1":
        with pytest.raises(SystemExit, match="needs a goal env like Fetch's"):
            her.main(["--env", env])


@pytest.mark.thorough
def test_mappo_trains_agents_of_different_sizes_and_reports_a_random_policy(capsys):
    # The speaker has 3 actions and the listener 5: the collector raises on one that is masked.
    result = mappo.main(["--env", "simple_speaker_listener", "--steps", "1", "--episodes", "2"])
    assert result.curve[0][0] == ppo.NUM_ENVS * ppo.ROLLOUT
    assert f"random policy: {result.baseline:.2f}" in capsys.readouterr().out


@pytest.mark.slow
def test_mappo_beats_a_random_policy():
    result = mappo.main(["--steps", "16000", "--episodes", "40"])
    assert result.score > result.baseline + 2


@pytest.mark.slow
def test_pixels_beats_the_best_constant_guess():
    result = pixels.main(["--steps", "2000", "--epochs", "3"])
    assert 0.25 <= result.baseline < result.score
