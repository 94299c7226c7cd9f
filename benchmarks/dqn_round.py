"""An update inside a round of the `dqn` example on Atari, beside the same update jitted alone."""

import dataclasses
from types import SimpleNamespace

import jax

from benchmarks.timing import Contender
from benchmarks.workloads import ATARI, Workload, stream
from jaxreplay.examples import dqn

WORKLOAD = dataclasses.replace(
    ATARI, envs=dqn.ATARI.num_envs, capacity=4096, batch=dqn.ATARI.batch_size
)
UPDATES = dqn.ATARI.updates


def contenders(workload: Workload, updates: int) -> dict[str, Contender]:
    """The round also draws its batches. The lone update has one that is ready."""
    settings = dqn.ATARI._replace(
        capacity=workload.capacity,
        num_envs=workload.envs,
        batch_size=workload.batch,
        updates=updates,
    )
    steps, key = stream(workload), jax.random.key(0)
    example = jax.tree.map(lambda x: x[0, 0], steps)
    envs = SimpleNamespace(
        single_observation_space=example.obs, single_action_space=SimpleNamespace(n=6)
    )
    learner, buffer = dqn.make_learner(envs, settings, key), dqn.make_buffer(settings, True, False)
    state = buffer.extend(buffer.init(example), steps)
    batch = buffer.sample(state, key, settings.batch_size)
    update = jax.jit(lambda learner, batch: learner.apply(dqn.gradient(learner, batch)[0]))

    def alone() -> int:
        updated = learner
        for _ in range(updates):
            updated = update(updated, batch)
        jax.block_until_ready(updated)
        return updates

    def in_a_round() -> int:
        nonlocal state
        state, _ = jax.block_until_ready(dqn.learn(settings, buffer, state, learner, key, None))
        return updates

    return {"alone": alone, "in a round": in_a_round}
