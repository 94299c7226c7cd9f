"""Soft actor-critic, with twin critics and a learned temperature."""

from functools import partial
from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
from flax import nnx

import jaxreplay as rp
from jaxreplay.examples import common
from jaxreplay.examples.networks import Actor, Learner, Network, exploit, explore

NUM_ENVS, ROLLOUT, UPDATES, BATCH_SIZE, WARM_UP = 8, 16, 64, 128, 1_000
GAMMA, RATE, REWARD_SCALE = 0.98, 3e-3, 0.1


class Agent(nnx.Module):
    def __init__(self, obs_size: int, space: Any, rngs: nnx.Rngs) -> None:
        self.actor = Actor((obs_size,), space, rngs)
        self.critics = nnx.List([Network((obs_size + space.shape[0],), 1, rngs) for _ in range(2)])
        self.log_temperature = nnx.Param(jnp.full((), -3, jnp.float32))

    def q(self, obs: jax.Array, action: jax.Array) -> jax.Array:
        """Both critics' values, as `[2, B]`."""
        x = jnp.concatenate([obs, action], axis=-1)
        return jnp.stack([critic(x)[:, 0] for critic in self.critics])

    def act(self, obs: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        """An action, and its log-density after the tanh that bounds it."""
        choice = self.actor(obs)
        raw_action = choice.sample(key)
        log_slope = 2 * (jnp.log(2) - raw_action - nnx.softplus(-2 * raw_action))
        return self.actor.action(raw_action), choice.log_prob(raw_action) - log_slope.sum(-1)


def loss(net: Agent, slow: Agent, batch: rp.Batch, key: jax.Array) -> jax.Array:
    """The three losses in one sum: each sees the other two's parameters frozen."""
    data, weight = batch.data, batch.weight
    frozen, (key, next_key) = jax.lax.stop_gradient(net), jax.random.split(key)
    temperature = jnp.exp(frozen.log_temperature[...])
    next_action, next_log_prob = frozen.act(data.next_obs, next_key)
    next_value = slow.q(data.next_obs, next_action).min(0) - temperature * next_log_prob
    target = REWARD_SCALE * data.reward + data.discount * next_value
    critic_loss = ((net.q(data.obs, data.action) - target) ** 2).mean(0)

    action, log_prob = net.act(data.obs, key)
    actor_loss = temperature * log_prob - frozen.q(data.obs, action).min(0)
    spare_entropy = jax.lax.stop_gradient(action.shape[-1] - log_prob)
    return jnp.mean(weight * (critic_loss + actor_loss + net.log_temperature[...] * spare_entropy))


@partial(jax.jit, static_argnums=0)
def learn(buffer: rp.Buffer, state: Any, learner: Learner, key: jax.Array) -> Learner:
    def update(learner: Learner, keys: jax.Array) -> tuple[Learner, None]:
        batch = buffer.sample(state, keys[0], BATCH_SIZE)
        return learner.apply(jax.grad(loss)(learner.net, learner.target, batch, keys[1])), None

    return jax.lax.scan(update, learner, jax.random.split(key, (UPDATES, 2)))[0]


def main(argv: common.Argv = None) -> common.TrainingResult:
    args = common.parser(__doc__, "Pendulum-v1", 20_000).parse_args(argv)
    envs = common.make_envs(args.env, NUM_ENVS, gym.spaces.Box)
    build = partial(Agent, envs.single_observation_space.shape[0], envs.single_action_space)
    key, init_key = jax.random.split(jax.random.key(args.seed))
    learner = Learner.create(build, init_key, RATE)
    buffer = rp.Buffer(200_000, num_envs=NUM_ENVS, view=rp.NStep(1, GAMMA))
    progress = common.Progress(args, exploit, every=2_000)
    with rp.Collector(envs, explore, seed=common.env_seed(args)) as collector:
        state = buffer.init(collector.example(learner.net))
        while not progress.done(collector.num_steps, learner.net):
            state = collector.fill(buffer, state, learner.net, ROLLOUT)
            if buffer.can_sample(state, WARM_UP):
                key, learn_key = jax.random.split(key)
                learner = learn(buffer, state, learner, learn_key)
    return progress.finish()


if __name__ == "__main__":
    main()
