"""Behaviour cloning of action chunks from a short history, on demonstrations that it records."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import jaxreplay as rp
from jaxreplay.examples import common
from jaxreplay.examples.networks import Learner, Network, masked_mean

ENV, NUM_ENVS, BATCH_SIZE = "Pendulum-v1", 20, 256
HISTORY, CHUNK, EXECUTED = 2, 8, 4
VIEW = rp.Window({"obs": range(1 - HISTORY, 1), "action": range(CHUNK)})


def seen(obs: Any) -> Any:
    """The policy sees the pendulum's tip but not its speed, so it needs a history."""
    return obs[..., :2]


@jax.jit
def demonstrator(_: None, obs: jax.Array, key: jax.Array) -> tuple[jax.Array, None]:
    """Pumps energy into the pendulum, and balances it near the top, with a shaky hand."""
    cos, sin, speed = obs.T
    lacking = 15 * (1 - cos) - speed**2 / 2
    balance = -10 * jnp.arctan2(sin, cos) - 2 * speed
    torque = jnp.where(cos > 0.85, balance, jnp.tanh(4 * speed) * lacking).clip(-2, 2)
    return (torque + 0.5 * jax.random.normal(key, torque.shape)).clip(-2, 2)[:, None], None


def record(steps: int, seed: int) -> rp.Replay:
    """Stores demonstrations as a robot's log has them: with no `next_obs`."""
    per_env = max(steps // NUM_ENVS, CHUNK)
    with rp.Collector(common.make_envs(ENV, NUM_ENVS), demonstrator, seed=seed) as collector:
        rollout = collector.collect(None, per_env)
    replay = rp.Replay(rp.Buffer(per_env * NUM_ENVS, NUM_ENVS, view=VIEW), seed=seed)
    replay.extend(rollout.replace(obs=seen(rollout.obs), next_obs=None))
    return replay


class Scales(NamedTuple):
    obs: rp.Normalizer
    action: rp.Normalizer


def predict(net: Network, scales: Scales, history: jax.Array) -> jax.Array:
    """Returns normalised chunks `[B, CHUNK, 1]` for histories `[B, HISTORY, 2]`."""
    x = scales.obs.normalize(history)
    features = jnp.concatenate([x[:, -1:], 5 * jnp.diff(x, axis=1)], axis=1)
    return net(features.reshape(len(x), -1))[..., None]


@jax.jit
def loss(net: Network, scales: Scales, batch: rp.Batch) -> jax.Array:
    target = scales.action.normalize(batch.data["action"])
    error = jnp.square(predict(net, scales, batch.data["obs"]) - target).sum(-1)
    return masked_mean(error, ~batch.is_pad["action"])


@jax.jit
def learn(learner: Learner, scales: Scales, batch: rp.Batch) -> Learner:
    return learner.apply(jax.grad(loss)(learner.net, scales, batch))


class Memory(NamedTuple):
    """What the policy carries from step to step. It is zeros as an episode starts."""

    time: jax.Array
    history: jax.Array
    chunk: jax.Array


@jax.jit
def policy(params: Any, memory: Memory, obs: jax.Array, key: jax.Array) -> tuple[Any, None, Memory]:
    """Plans a chunk, and executes the first of its actions before it plans again."""
    (net, scales), now, time = params, seen(obs)[:, None], memory.time[:, None, None]
    # Like the view, it pads an episode's first history with the first observation.
    history = jnp.where(time == 0, now, jnp.concatenate([memory.history[:, 1:], now], axis=1))
    planned = scales.action.denormalize(predict(net, scales, history))
    chunk = jnp.where(time % EXECUTED == 0, planned, jnp.roll(memory.chunk, -1, axis=1))
    return chunk[:, 0].clip(-2, 2), None, Memory(memory.time + 1, history, chunk)


def mean_return(params: Any, *, episodes: int, seed: int) -> float:
    envs = common.make_envs(ENV, min(episodes, 20))
    memory = Memory(jnp.zeros(1, int), jnp.zeros((1, HISTORY, 2)), jnp.zeros((1, CHUNK, 1)))
    returns = rp.evaluate(envs, policy, params, episodes, seed=seed, carry=memory).returns
    envs.close()
    return float(returns.mean())


def main(argv: common.Argv = None) -> common.TrainingResult:
    options = common.parser(__doc__, None, 40_000, evaluates=False)
    options.add_argument("--epochs", type=common.at_least(1), default=30, help="(default: 30)")
    options.add_argument("--episodes", type=common.at_least(1), default=20, help="per evaluation")
    args = options.parse_args(argv)
    score = partial(mean_return, episodes=args.episodes)
    with record(args.steps, common.env_seed(args)) as replay:
        train, held_out = replay.split(0.1)
        scales = Scales(replay.normalizer("obs"), replay.normalizer("action"))
        updates = args.epochs * math.ceil(len(train) / BATCH_SIZE)
        learner = Learner.create(
            lambda rngs: Network((2 * HISTORY,), CHUNK, rngs, width=128),
            jax.random.key(args.seed),
            optax.cosine_decay_schedule(3e-3, updates),
        )
        curve = []
        for epoch in range(1, args.epochs + 1):
            for batch in replay.batches(BATCH_SIZE, among=train, epochs=1):
                learner = learn(learner, scales, batch)
            if epoch % 5 == 0:
                error = loss(learner.net, scales, replay.read(held_out))
                seed = common.env_seed(args) + common.VALIDATION
                curve.append((epoch * len(train), score((learner.net, scales), seed=seed)))
                print(f"Epoch {epoch}: held-out loss {error:.3f}, return {curve[-1][1]:.0f}")
    result = score((learner.net, scales), seed=common.env_seed(args) + common.TEST)
    print(f"Mean return of {args.episodes} evaluation episodes: {result:.2f}")
    return common.TrainingResult(result, curve)


if __name__ == "__main__":
    main()
