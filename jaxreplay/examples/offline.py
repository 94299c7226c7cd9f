"""DQN on batches that are half from a dataset and half from its own play, as in RLPD."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np

import jaxreplay as rp
from jaxreplay.examples import common, dqn
from jaxreplay.examples.networks import Learner

SETTINGS = dqn.Settings(validate_every=2_000)
RECORDED_STEPS = 20_000


@jax.jit
def demonstrator(_: None, obs: jax.Array, key: jax.Array) -> tuple[jax.Array, None]:
    """Balances CartPole by a linear rule, but pushes the wrong way three times in ten."""
    right = obs @ jnp.array([0.1, 0.5, 10.0, 2.0]) > 0
    return (right ^ jax.random.bernoulli(key, 0.3, right.shape)).astype(int), None


def record(path: Path, seed: int) -> None:
    """Writes the demonstrator's steps as flat columns, one env after another, as D4RL does."""
    envs = common.make_envs("CartPole-v1", SETTINGS.num_envs)
    with rp.Collector(envs, demonstrator, seed=seed) as collector:
        rollout = collector.collect(None, RECORDED_STEPS // SETTINGS.num_envs)
    steps = jax.device_get(rollout).with_time_major(False)
    np.savez(
        path,
        observations=steps.obs[steps.valid],
        actions=steps.action[steps.valid],
        rewards=steps.reward[steps.valid],
        next_observations=steps.next_obs[steps.valid],
        terminals=steps.terminated[steps.valid],
        timeouts=steps.truncated[steps.valid],
    )


@partial(jax.jit, static_argnums=0)
def learn(buffers: tuple[rp.Buffer, ...], states: Any, learner: Learner, key: jax.Array) -> Learner:
    def update(learner: Learner, keys: jax.Array) -> tuple[Learner, None]:
        halves = [buffers[i].sample(states[i], keys[i], SETTINGS.batch_size // 2) for i in (0, 1)]
        batch, _ = rp.mix(keys[2], *halves)
        return learner.apply(dqn.gradient(learner, batch)[0]), None

    return jax.lax.scan(update, learner, jax.random.split(key, (SETTINGS.updates, 3)))[0]


def main(argv: common.Argv = None) -> common.TrainingResult:
    options = common.parser(__doc__, "CartPole-v1", 100_000)
    options.add_argument("--dataset", help="a path or a Minari id (default: record one)")
    args = options.parse_args(argv)
    if args.dataset is None and args.env != "CartPole-v1":
        options.error(f"only CartPole-v1 has a demonstrator to record: {args.env} needs --dataset")
    envs = common.make_envs(args.env, SETTINGS.num_envs, gym.spaces.Discrete)
    key, init_key = jax.random.split(jax.random.key(args.seed))
    learner = dqn.make_learner(envs, SETTINGS, init_key)
    online = rp.Buffer(SETTINGS.capacity, SETTINGS.num_envs, view=SETTINGS.view)
    with rp.Collector(envs, dqn.policy, seed=common.env_seed(args)) as collector:
        example = collector.example((learner.net, 0.1))
        with tempfile.TemporaryDirectory() as folder:
            source = args.dataset or Path(folder) / "demonstrations.npz"
            if args.dataset is None:
                record(source, common.env_seed(args) + SETTINGS.num_envs)
            offline, dataset = rp.load_dataset(source, example=example, view=SETTINGS.view)
        print(f"Loaded {offline.size(dataset)} offline steps.")

        state = online.init(example)
        progress = common.Progress(args, dqn.greedy, every=SETTINGS.validate_every)
        while not progress.done(collector.num_steps, learner.net):
            state = collector.fill(online, state, (learner.net, 0.1), SETTINGS.rollout)
            key, learn_key = jax.random.split(key)
            learner = learn((offline, online), (dataset, state), learner, learn_key)
    return progress.finish()


if __name__ == "__main__":
    main()
