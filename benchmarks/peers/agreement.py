"""Our n-step targets and weights beside cpprb's and Stable-Baselines3's, on real episodes.

The env is CartPole with a limit of 20 steps, so both kinds of ending are common. The suite fails
if anything differs, other than in the two ways that it reports.
"""

from collections.abc import Iterator
from typing import Any

import cpprb
import gymnasium as gym
import jax
import numpy as np
from stable_baselines3.common.buffers import NStepReplayBuffer

import jaxreplay as rp
from benchmarks.measuring import Figures
from benchmarks.workloads import ALPHA, BETA, GAMMA

N, EPSILON = 3, 1e-4


def episodes(env: gym.Env, count: int) -> list[rp.Transition]:
    rng, steps = np.random.default_rng(0), []
    for seed in range(count):
        obs, over = env.reset(seed=seed)[0], False
        while not over:
            action = rng.integers(2)
            after, reward, terminated, truncated, _ = env.step(action)
            # CartPole's rewards are all 1, which would hide a wrong order.
            reward = np.float32(reward + after[2])
            steps.append(rp.Transition(obs, action, reward, terminated, truncated, after))
            obs, over = after, terminated or truncated
    return steps


def target(reward: Any, discount: Any, next_obs: Any) -> np.ndarray:
    """With an arbitrary value function."""
    return np.ravel(reward) + np.ravel(discount) * (10 + np.asarray(next_obs) @ [1, 2, 3, 4])


def compare(peer: str, what: str, ours: Any, theirs: Any) -> Figures:
    differ = ~np.isclose(ours, theirs, rtol=1e-4, atol=1e-5)
    found = {"rows": len(ours), "differ": int(differ.sum())}
    found["largest"] = float(np.abs(ours - theirs).max(initial=0))
    return Figures("CartPole", what, "agreement", {peer: found})


def agree(peer: str, what: str, ours: Any, theirs: Any) -> Figures:
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, err_msg=f"{peer}: {what}")
    return compare(peer, what, ours, theirs)


def with_stable_baselines3(env: gym.Env, steps: list[rp.Transition], ours: np.ndarray) -> Figures:
    spaces = env.observation_space, env.action_space
    peer = NStepReplayBuffer(len(steps) + 1, *spaces, "cpu", n_steps=N, gamma=GAMMA)
    for s in steps:
        info = {"TimeLimit.truncated": s.truncated and not s.terminated}
        over = s.terminated or s.truncated
        peer.add(*map(np.array, (s.obs, s.next_obs, s.action, s.reward, over)), [info])
    batch = peer._get_samples(np.arange(len(steps)))
    theirs = target(batch.rewards, batch.discounts * (1 - batch.dones), batch.next_observations)
    return agree("Stable-Baselines3", "Every target", ours, theirs)


def with_cpprb(
    steps: list[rp.Transition], data: Any, buffer: rp.Buffer, state: rp.State
) -> Iterator[Figures]:
    fields = {"obs": {"shape": 4}, "rew": {}, "next_obs": {"shape": 4}, "done": {}}
    nstep = {"size": N, "gamma": GAMMA, "rew": "rew", "next": "next_obs"}
    peer = cpprb.PrioritizedReplayBuffer(len(steps), fields, alpha=ALPHA, eps=EPSILON, Nstep=nstep)
    for s in steps:
        peer.add(obs=s.obs, rew=s.reward, next_obs=s.next_obs, done=s.terminated)
        if s.terminated or s.truncated:
            peer.on_episode_end()
    stored = peer.get_all_transitions()
    np.testing.assert_array_equal(stored["obs"], data.obs)
    yield agree("cpprb", "Every summed reward", data.reward, stored["rew"].ravel())
    theirs = target(stored["rew"], GAMMA**N * (1 - stored["done"]), stored["next_obs"])
    ours = target(data.reward, data.discount, data.next_obs)
    # cpprb gives no discount per row, and its `done` leaves out the window's last step.
    short, ends = data.steps < N, data.discount == 0
    known = {
        "cut short by a time limit": short & ~ends,
        "whose last step terminates": ~short & ends,
    }
    rest = ~np.any(list(known.values()), axis=0)
    yield agree("cpprb", "Targets, but for the two kinds below", ours[rest], theirs[rest])
    for kind, rows in known.items():
        yield compare("cpprb", f"Targets of windows {kind}", ours[rows], theirs[rows])

    priority = np.random.default_rng(1).uniform(0.1, 5, len(steps))
    peer.update_priorities(np.arange(len(steps)), priority)
    state = buffer.update_priorities(state, rp.Index(0, np.arange(len(steps))), priority)
    batch, drawn = buffer.sample(state, jax.random.key(0), 200_000), peer.sample(20_000, BETA)
    weights = np.full(len(steps), np.nan)
    weights[np.array(batch.index.position)] = batch.weight
    yield agree("cpprb", "Prioritized weights", weights[drawn["indexes"]], drawn["weights"])


def suite(small: bool) -> Iterator[Figures]:
    env = gym.make("CartPole-v1", max_episode_steps=20)
    steps = episodes(env, 100)
    sampler = rp.Prioritized(ALPHA, BETA, EPSILON, normalize="buffer")
    buffer = rp.Buffer(len(steps), view=rp.NStep(N, GAMMA), sampler=sampler, mean_episode_length=8)
    block = jax.tree.map(lambda *x: np.stack(x)[:, None], *steps)
    state = buffer.extend(buffer.init(steps[0]), block)
    data = jax.device_get(buffer.read(state, rp.Index(0, np.arange(len(steps)))).data)
    yield with_stable_baselines3(env, steps, target(data.reward, data.discount, data.next_obs))
    yield from with_cpprb(steps, data, buffer, state)
