"""IMPALA: background actors fill a queue, and V-trace corrects for their older policies."""

import contextlib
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

ACTORS, ENVS_PER_ACTOR, UNROLL, BATCH_ENVS = 2, 16, 32, 16
GAMMA, RATE, ENTROPY, REWARD_SCALE = 0.99, 1e-3, 0.01, 0.02


def loss(net: ActorCritic, batch: rp.Batch) -> jax.Array:
    steps = batch.data
    choice, value = net.actor(steps.obs), net.value(steps.obs)
    log_prob = choice.log_prob(steps.extras["raw_action"])

    # V-trace is GAE with each step's clipped ratio as its lambda, times that ratio once more.
    ratio = jnp.exp(log_prob - steps.extras["log_prob"]).clip(max=1)
    steps = steps.replace(reward=steps.reward * REWARD_SCALE)
    advantage, _ = rp.gae(steps, value, net.value(steps.next_obs), gamma=GAMMA, lam=ratio)
    # The ratio must weigh the mean that is subtracted too. Otherwise each update also pushes the
    # policy away from the actors' older one, and it swings from one action to the other.
    push = ratio * standardize(advantage, steps.valid)
    push, target = jax.lax.stop_gradient((push, value + ratio * advantage))

    gain = push * log_prob + ENTROPY * choice.entropy()
    return masked_mean(batch.weight[:, None] * ((value - target) ** 2 - gain), steps.valid)


@partial(jax.jit, static_argnums=0, donate_argnums=1)
def learn(queue: rp.Queue, state: Any, learner: Learner) -> tuple[Any, Learner]:
    """Learns once from each whole unroll in the queue."""

    def update(carry: tuple[Any, Learner]) -> tuple[Any, Learner]:
        state, learner = carry
        state, batch = queue.pop(state, UNROLL, num_envs=BATCH_ENVS)
        return state, learner.apply(jax.grad(loss)(learner.net, batch))

    def ready(carry: tuple[Any, Learner]) -> jax.Array:
        return queue.can_pop(carry[0], UNROLL, num_envs=BATCH_ENVS)

    return jax.lax.while_loop(ready, update, (state, learner))


def main(argv: common.Argv = None) -> common.TrainingResult:
    options = common.parser(__doc__, "CartPole-v1", 400_000)
    common.add_ray_workers(options)
    args = options.parse_args(argv)
    with contextlib.closing(common.make_envs(args.env, 1)) as envs:
        shape, space = envs.single_observation_space.shape, envs.single_action_space
    rate = optax.linear_schedule(RATE, 0, args.steps // (UNROLL * BATCH_ENVS) + 1)
    build = partial(ActorCritic, shape, space)
    learner = Learner.create(build, jax.random.key(args.seed), rate)
    make = partial(common.make_collector, args.env, ENVS_PER_ACTOR, explore)
    seeds = [common.env_seed(args) + i * ENVS_PER_ACTOR for i in range(args.ray_workers or ACTORS)]
    collectors = [rp.RayCollector(make, seed) if args.ray_workers else make(seed) for seed in seeds]
    progress = common.Progress(args, exploit, every=16_000)
    with rp.Actors(collectors, learner.net, UNROLL, queue_size=1) as actors:
        queue = rp.Queue(8 * UNROLL * actors.num_envs, actors.num_envs)
        state = queue.init(actors.example())
        while not progress.done(actors.num_steps, learner.net):
            delivery = actors.get()
            state = queue.extend(state, delivery.steps, env_ids=delivery.env_ids)
            state, learner = learn(queue, state, learner)
            actors.set_params(learner.net)
    return progress.finish()


if __name__ == "__main__":
    main()
