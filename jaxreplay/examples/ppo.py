"""PPO, for discrete or continuous actions. Try --env Pendulum-v1."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxreplay as rp
from jaxreplay.examples import common
from jaxreplay.examples.networks import (
    ActorCritic,
    Learner,
    exploit,
    explore,
    masked_mean,
    standardize,
)

NUM_ENVS, ROLLOUT, EPOCHS, MINIBATCHES = 16, 128, 10, 8
GAMMA, LAM, CLIP, ENTROPY, RATE = 0.97, 0.9, 0.2, 0.003, 2e-3
REWARD_SCALE = 0.1  # Keeps values within reach of a fresh critic.


def loss(net: Any, steps: rp.Trajectory, advantage: jax.Array, target: jax.Array) -> jax.Array:
    live = steps.valid if steps.active is None else steps.valid[:, None] & steps.active
    advantage = standardize(advantage, live)
    choice = net.actor(steps.obs)
    ratio = jnp.exp(choice.log_prob(steps.extras["raw_action"]) - steps.extras["log_prob"])
    gain = jnp.minimum(ratio * advantage, ratio.clip(1 - CLIP, 1 + CLIP) * advantage)
    error = net.value(steps.obs) - target
    return masked_mean(error**2 - gain - ENTROPY * choice.entropy(), live)


@jax.jit
def learn(learner: Learner, rollout: rp.Trajectory, key: jax.Array) -> Learner:
    rollout = rollout.replace(reward=rollout.reward * REWARD_SCALE)
    value, next_value = rollout.extras["value"], rollout.extras["next_value"]
    data = rollout, *rp.gae(rollout, value, next_value, gamma=GAMMA, lam=LAM)

    def update(learner: Learner, batch: Any) -> tuple[Learner, None]:
        return learner.apply(jax.grad(loss)(learner.net, *batch)), None

    def epoch(learner: Learner, key: jax.Array) -> tuple[Learner, None]:
        batches = rp.minibatches(key, data, num_minibatches=MINIBATCHES, batch_axes=2)
        return jax.lax.scan(update, learner, batches)

    return jax.lax.scan(epoch, learner, jax.random.split(key, EPOCHS))[0]


def train(envs: Any, build: Any, progress: common.Progress) -> None:
    """Trains the network `build(rngs)` until `progress` says to stop."""
    args = progress.args
    updates = EPOCHS * MINIBATCHES * (args.steps // (NUM_ENVS * ROLLOUT) + 1)
    key, init_key = jax.random.split(jax.random.key(args.seed))
    learner = Learner.create(build, init_key, optax.linear_schedule(RATE, 0, updates))
    critic = jax.jit(type(learner.net).value)
    with rp.Collector(envs, explore, critic=critic, seed=common.env_seed(args)) as collector:
        while not progress.done(collector.num_steps, learner.net):
            key, learn_key = jax.random.split(key)
            learner = learn(learner, collector.collect(learner.net, ROLLOUT), learn_key)


def main(argv: common.Argv = None) -> common.TrainingResult:
    args = common.parser(__doc__, "CartPole-v1", 200_000).parse_args(argv)
    envs = common.make_envs(args.env, NUM_ENVS)
    build = partial(ActorCritic, envs.single_observation_space.shape, envs.single_action_space)
    progress = common.Progress(args, exploit, every=8192)
    train(envs, build, progress)
    return progress.finish()


if __name__ == "__main__":
    main()
