"""DQN over every device of several hosts. Run the same command on each.

Each process steps its own envs, and their steps stay on its own devices. The buffer is one, with
global priorities. Only gradients and a few scalars move between hosts.
"""

from typing import Any

import gymnasium as gym
import jax
from jax.experimental import multihost_utils
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxreplay as rp
from jaxreplay.examples import common, dqn


def connect(args: Any) -> None:
    """Joins the other processes. This must come before anything else uses JAX."""
    if args.cpu_devices:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", args.cpu_devices)
    if args.coordinator == "auto":
        jax.distributed.initialize()
    elif args.coordinator:
        jax.distributed.initialize(
            args.coordinator,
            args.processes,
            args.process_id,
            coordinator_bind_address=args.coordinator,
            cluster_detection_method="deactivate",
        )


def main(argv: common.Argv = None) -> common.TrainingResult:
    settings = dqn.Settings()
    options = common.parser(__doc__, "CartPole-v1", settings.steps)
    add = options.add_argument
    add("--coordinator", help="HOST:PORT of process 0, or 'auto' on Slurm and Cloud TPU")
    add("--processes", type=common.at_least(1), default=1, help="how many there are in all")
    add("--process-id", type=common.at_least(0), default=0, help="this one's number")
    add("--cpu-devices", type=common.at_least(1), help="try it on this many CPU devices a process")
    args = options.parse_args(argv)
    connect(args)

    devices = jax.device_count()
    mesh = jax.make_mesh((devices,), ("envs",), axis_types=(AxisType.Auto,))
    # Both must divide among the devices.
    num_envs, batch_size = (n + -n % devices for n in (settings.num_envs, settings.batch_size))
    settings = settings._replace(batch_size=batch_size)
    buffer = rp.Buffer(settings.capacity, num_envs, view=settings.view, sampler=rp.Prioritized())
    buffer = buffer.shard(mesh, "envs")

    envs = common.make_envs(args.env, num_envs // jax.process_count(), gym.spaces.Discrete)
    key, init_key = jax.random.split(jax.random.key(args.seed))
    learner = jax.device_get(dqn.make_learner(envs, settings, init_key))
    learner = jax.device_put(learner, NamedSharding(mesh, PartitionSpec()))
    progress = common.Progress(args, dqn.greedy, every=settings.validate_every)

    by_env = NamedSharding(mesh, PartitionSpec("envs"))
    with rp.Collector(envs, dqn.policy, seed=common.env_seed(args), device=by_env) as collector:
        state, steps = buffer.init(collector.example((learner.net, 1.0))), 0
        # Every process must make the same calls, so process 0 decides when to stop.
        while not multihost_utils.broadcast_one_to_all(
            progress.done(steps, jax.device_get(learner.net))
        ):
            epsilon = max(0.05, 1 - steps / settings.explore_steps)
            state = collector.fill(buffer, state, (learner.net, epsilon), settings.rollout)
            steps += settings.rollout * num_envs
            if steps >= settings.warm_up:
                beta, round_key = (
                    min(1.0, 0.4 + 0.6 * steps / args.steps),
                    jax.random.fold_in(key, steps),
                )
                state, learner = dqn.learn(settings, buffer, state, learner, round_key, beta)
    buffer.check(state)
    print(
        f"{int(buffer.size(state)):,} steps on {devices} devices of {jax.process_count()} processes"
    )
    return progress.finish()


if __name__ == "__main__":
    main()
