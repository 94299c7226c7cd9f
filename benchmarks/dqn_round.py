"""An update inside a round of the `dqn` example on Atari, beside the same update jitted alone."""

import argparse

import jax

import jaxreplay as rp
from benchmarks.collect import show
from benchmarks.timing import Contender
from jaxreplay.examples import common, dqn


def contenders() -> dict[str, Contender]:
    """The round also draws its batches. The lone update has one that is ready."""
    settings, key = dqn.ATARI._replace(capacity=4096), jax.random.key(0)
    envs = common.make_envs("ALE/Breakout-v5", settings.num_envs)
    learner, buffer = dqn.make_learner(envs, settings, key), dqn.make_buffer(settings, True, False)
    with rp.Collector(envs, rp.random_policy(envs.single_action_space), seed=0) as collector:
        state = buffer.extend(buffer.init(collector.example(None)), collector.collect(None, 32))
    batch = buffer.sample(state, key, settings.batch_size)
    update = jax.jit(lambda learner, batch: learner.apply(dqn.gradient(learner, batch)[0]))

    def alone() -> int:
        updated = learner
        for _ in range(settings.updates):
            updated = update(updated, batch)
        jax.block_until_ready(updated)
        return settings.updates

    def in_a_round() -> int:
        nonlocal state
        state, _ = jax.block_until_ready(dqn.learn(settings, buffer, state, learner, key, None))
        return settings.updates

    return {"alone": alone, "in a round": in_a_round}


if __name__ == "__main__":
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--rounds", type=int, default=5)
    show("One update", contenders(), options.parse_args().rounds)
