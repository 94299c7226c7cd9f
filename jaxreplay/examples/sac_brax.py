"""SAC on Brax, all in one program: many envs, a small buffer, n-step returns and large batches."""

from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxreplay as rp
from jaxreplay.examples import common, jax_envs, sac
from jaxreplay.examples.networks import Learner, exploit, explore

NUM_ENVS, STEPS_PER_ENV, BATCH_SIZE, UPDATES = 1024, 25, 1024, 8
WARM_UP, ROUND = 8, 25  # Steps of each env: before learning, and between validations.
VIEW, RATE, TAU = rp.NStep(3, gamma=0.98), 3e-3, 0.05
RESETS = 128  # Computed at each step, for the envs that end there.


class SacState(NamedTuple):
    learner: Learner
    state: rp.State
    envs: Any


def policy(net: sac.Agent, obs: jax.Array, key: jax.Array) -> tuple[jax.Array, None]:
    return explore(net, obs, key)[0], None


@partial(jax.jit, static_argnums=(0, 1))
def start(rollout: rp.Rollout, buffer: rp.Buffer, key: jax.Array) -> SacState:
    """An untrained policy is close to uniform, so it also collects the warm-up steps."""
    net_key, env_key = jax.random.split(key)
    build = partial(sac.Agent, jax_envs.obs_size(rollout.env), rollout.env.action_space)
    learner = Learner.create(build, net_key, RATE, TAU)
    envs, steps = rollout.collect(rollout.init(env_key), learner.net, WARM_UP)
    return SacState(learner, buffer.extend(buffer.init(rollout.example(learner.net)), steps), envs)


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def advance(rollout: rp.Rollout, buffer: rp.Buffer, run: SacState, key: jax.Array) -> SacState:
    """`ROUND` times: one step of every env, then `UPDATES` gradient steps."""

    def once(run: SacState, keys: jax.Array) -> tuple[SacState, None]:
        envs, steps = rollout.collect(run.envs, run.learner.net, 1)
        state = buffer.extend(run.state, steps)

        def update(learner: Learner, keys: jax.Array) -> tuple[Learner, None]:
            batch = buffer.sample(state, keys[0], BATCH_SIZE)
            grads = jax.grad(sac.loss)(learner.net, learner.target, batch, keys[1])
            return learner.apply(grads), None

        return SacState(jax.lax.scan(update, run.learner, keys)[0], state, envs), None

    return jax.lax.scan(once, run, jax.random.split(key, (ROUND, UPDATES, 2)))[0]


def main(argv: common.Argv = None) -> common.TrainingResult:
    args = common.parser(__doc__, "brax:inverted_pendulum", 1_000_000).parse_args(argv)
    env = jax_envs.make_env(args.env, discrete=False)
    rollout = rp.Rollout(env, policy, NUM_ENVS, reset_pool=RESETS)
    buffer = rp.Buffer(NUM_ENVS * STEPS_PER_ENV, NUM_ENVS, view=VIEW)
    key, init_key = jax.random.split(jax.random.key(args.seed))
    run, steps = start(rollout, buffer, init_key), NUM_ENVS * WARM_UP
    score = jax.jit(partial(jax_envs.mean_return, env, exploit), static_argnames="episodes")
    progress = common.Progress(args, None, every=NUM_ENVS * ROUND, score=score)
    # `progress` keeps the best network, so it gets a copy: the next round donates `run`.
    while not progress.done(steps, jax.tree.map(np.array, run.learner.net)):
        run = advance(rollout, buffer, run, jax.random.fold_in(key, steps))
        steps += NUM_ENVS * ROUND
    return progress.finish()


if __name__ == "__main__":
    main()
