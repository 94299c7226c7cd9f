"""ACER: each rollout is learned from while fresh, then replayed, with the same loss."""

from functools import partial
from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp

import jaxreplay as rp
from jaxreplay.examples import common
from jaxreplay.examples.networks import ActorCritic, Learner, exploit, masked_mean, pick

NUM_ENVS, ROLLOUT, REPLAYS, WARM_UP = 16, 16, 8, 1_000
GAMMA, RATE, ENTROPY, REWARD_SCALE = 0.99, 2e-3, 0.01, 0.1
TRUNCATION, TRUST = 10.0, 1.0


@jax.jit
def policy(net: ActorCritic, obs: jax.Array, key: jax.Array) -> tuple[jax.Array, Any]:
    choice = net.actor(obs)
    return choice.sample(key), {"logits": choice.log_probs}


def loss(net: ActorCritic, average: ActorCritic, steps: rp.Trajectory, weight: Any) -> jax.Array:
    choice, q = net.actor(steps.obs), net.critic(steps.obs)
    frozen, fixed_q, log_probs = jax.lax.stop_gradient((net, q, choice.log_probs))
    probs, ratio = jnp.exp(log_probs), jnp.exp(log_probs - steps.extras["logits"])
    value = (probs * fixed_q).sum(-1, keepdims=True)
    next_probs = jnp.exp(frozen.actor(steps.next_obs).log_probs)
    next_value = (next_probs * frozen.critic(steps.next_obs)).sum(-1)

    # Retrace is GAE on the action's value, with each step's clipped ratio as its lambda.
    steps = steps.replace(reward=steps.reward * REWARD_SCALE)
    trace = pick(ratio, steps.action).clip(max=1)
    _, target = rp.gae(steps, pick(fixed_q, steps.action), next_value, gamma=GAMMA, lam=trace)

    # The direction to move the probabilities in: the action taken, with its ratio truncated,
    # and every action, to correct for that. Then it is cut back to stay near the average policy.
    taken = jax.nn.one_hot(steps.action, q.shape[-1]) * ratio.clip(max=TRUNCATION)
    correction = probs * (1 - TRUNCATION / ratio.clip(min=TRUNCATION)) * (fixed_q - value)
    direction = (taken * (target[..., None] - value) + correction) / (probs + 1e-6)
    away = -jnp.exp(average.actor(steps.obs).log_probs) / (probs + 1e-6)
    excess = ((away * direction).sum(-1) - TRUST).clip(min=0) / (away**2).sum(-1)
    gain = ((direction - excess[..., None] * away) * jnp.exp(choice.log_probs)).sum(-1)
    error = pick(q, steps.action) - target
    return masked_mean(weight * (error**2 - gain - ENTROPY * choice.entropy()), steps.valid)


@jax.jit
def update(learner: Learner, steps: rp.Trajectory, weight: Any = 1.0) -> Learner:
    return learner.apply(jax.grad(loss)(learner.net, learner.target, steps, weight))


@partial(jax.jit, static_argnums=0)
def replay(buffer: rp.Buffer, state: Any, learner: Learner, key: jax.Array) -> Learner:
    def once(learner: Learner, key: jax.Array) -> tuple[Learner, None]:
        batch = buffer.sample(state, key, NUM_ENVS, per_env=True)
        return update(learner, batch.data, batch.weight), None

    return jax.lax.scan(once, learner, jax.random.split(key, REPLAYS))[0]


def main(argv: common.Argv = None) -> common.TrainingResult:
    args = common.parser(__doc__, "CartPole-v1", 300_000).parse_args(argv)
    envs = common.make_envs(args.env, NUM_ENVS, gym.spaces.Discrete)
    shape, space = envs.single_observation_space.shape, envs.single_action_space
    key, init_key = jax.random.split(jax.random.key(args.seed))
    build = partial(ActorCritic, shape, space, values=int(space.n))
    learner = Learner.create(build, init_key, RATE)
    view = rp.Sequences(ROLLOUT, time_major=True)
    buffer = rp.Buffer(20_000, num_envs=NUM_ENVS, view=view)
    progress = common.Progress(args, exploit, every=5_000)
    with rp.Collector(envs, policy, seed=common.env_seed(args)) as collector:
        state = buffer.init(collector.example(learner.net))
        while not progress.done(collector.num_steps, learner.net):
            rollout = collector.collect(learner.net, ROLLOUT)
            learner = update(learner, rollout)
            state = buffer.extend(state, rollout)
            if buffer.can_sample(state, WARM_UP):
                key, replay_key = jax.random.split(key)
                learner = replay(buffer, state, learner, replay_key)
    return progress.finish()


if __name__ == "__main__":
    main()
