"""DQN on Catch or a library's env, with the envs, the buffer and the learner in one program."""

import math
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxreplay as rp
from jaxreplay.examples import common, dqn, jax_envs
from jaxreplay.examples.networks import Learner, Network

CPU_DEVICES = 4  # So that there is a mesh to see on a machine without accelerators.
ROWS, COLUMNS = 10, 5
NUM_ENVS, BATCH_SIZE, ROUND, SEEDS, EPSILON = 32, 128, 50, 4, 0.2


def reset(key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Catch: a ball falls towards a paddle. A game is (ball's row, ball's column, paddle)."""
    game = jnp.array([0, jax.random.randint(key, (), 0, COLUMNS), COLUMNS // 2])
    return game, observe(game)


def step(game: jax.Array, action: jax.Array, key: jax.Array) -> tuple[Any, ...]:
    row, ball, paddle = game[0] + 1, game[1], (game[2] + action - 1).clip(0, COLUMNS - 1)
    game, ended = jnp.array([row, ball, paddle]), row == ROWS - 1
    return game, observe(game), jnp.where(ball == paddle, 1.0, -1.0) * ended, ended, False


def observe(game: jax.Array) -> jax.Array:
    return jax.nn.one_hot(game, ROWS, dtype=bool).ravel()


class Task(NamedTuple):
    """An env and its settings. The defaults suit CartPole."""

    env: rp.JaxEnv
    capacity: int = 131_072
    view: rp.NStep = rp.NStep(5, gamma=0.995)
    validate_every: int = 5 * NUM_ENVS * ROUND


CATCH = Task(
    rp.JaxEnv(reset, step, gym.spaces.Discrete(3)), 16_384, rp.NStep(3, 0.95), NUM_ENVS * ROUND
)


class AnakinState(NamedTuple):
    learner: Learner
    state: Any
    envs: Any


def make_parts(task: Task, devices: int = 1) -> tuple[rp.Rollout, rp.Buffer]:
    """Builds one device's share of the envs and of the buffer."""
    capacity, num_envs = task.capacity // devices, NUM_ENVS // devices
    buffer = rp.Buffer(capacity, num_envs, view=task.view)
    return rp.Rollout(task.env, dqn.policy, num_envs), buffer


def start(
    rollout: rp.Rollout, buffer: rp.Buffer, axis_name: str | None, key: jax.Array
) -> AnakinState:
    (net_key, env_key), space = jax.random.split(key), rollout.env.action_space
    actions = int(space.n if hasattr(space, "n") else space.num_values)
    build = partial(Network, (jax_envs.obs_size(rollout.env),), actions)
    learner = Learner.create(build, net_key, rate=3e-3, tau=0.05)
    state = buffer.init(rollout.example((learner.net, EPSILON)))
    return AnakinState(learner, state, rollout.init(env_key, axis_name=axis_name))


def advance(
    rollout: rp.Rollout, buffer: rp.Buffer, axis_name: str | None, run: AnakinState, key: jax.Array
) -> AnakinState:
    """`ROUND` times: step the envs, store, sample and learn."""

    def once(run: AnakinState, key: jax.Array) -> tuple[AnakinState, None]:
        envs, steps = rollout.collect(run.envs, (run.learner.net, EPSILON), 1)
        state = buffer.extend(run.state, steps)
        if axis_name:
            share = BATCH_SIZE // jax.lax.axis_size(axis_name)
            batch = buffer.sample(state, key, share, axis_name=axis_name)
            grads = jax.lax.pmean(dqn.gradient(run.learner, batch)[0], axis_name)
        else:
            grads, _ = dqn.gradient(run.learner, buffer.sample(state, key, BATCH_SIZE))
        return AnakinState(run.learner.apply(grads), state, envs), None

    return jax.lax.scan(once, run, jax.random.split(key, ROUND))[0]


def with_pmap(task: Task, devices: list[Any], key: jax.Array) -> tuple[AnakinState, Any]:
    """Each device has envs and a buffer of its own. `axis_name` makes them sample as one."""
    parts = *make_parts(task, len(devices)), "devices"
    pmap = partial(jax.pmap, axis_name="devices", in_axes=(0, None))
    run = pmap(lambda _, key: start(*parts, key))(jnp.arange(len(devices)), key)
    return run, pmap(partial(advance, *parts), donate_argnums=0)


def with_mesh(task: Task, devices: list[Any], key: jax.Array) -> tuple[AnakinState, Any]:
    """The envs and one buffer, spread over a mesh: the program is the single-device one."""
    mesh, (rollout, buffer) = Mesh(devices, "envs"), make_parts(task)
    parts = rollout, buffer.shard(mesh, "envs"), None
    whole, by_env = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in ((), ("envs",)))
    jit = partial(jax.jit, out_shardings=AnakinState(whole, by_env, by_env))  # type: ignore[arg-type]
    return jit(partial(start, *parts))(key), jit(partial(advance, *parts), donate_argnums=0)


def with_seeds(task: Task, devices: list[Any], key: jax.Array) -> tuple[AnakinState, Any]:
    """Independent runs side by side on one device, each with its own envs and buffer."""
    parts = *make_parts(task), None
    run = jax.jit(jax.vmap(partial(start, *parts)))(jax.random.split(key, SEEDS))

    def advance_all(run: AnakinState, key: jax.Array) -> AnakinState:
        return jax.vmap(partial(advance, *parts))(run, jax.random.split(key, SEEDS))

    return run, jax.jit(advance_all, donate_argnums=0)


@partial(jax.jit, static_argnames=("env", "episodes"))
def mean_return(env: rp.JaxEnv, net: Any, *, episodes: int, seed: int) -> jax.Array:
    """Returns the mean return of one network, or of a stack of them."""

    def score(net: Any) -> jax.Array:
        return jax_envs.mean_return(env, dqn.policy, (net, 0.0), episodes=episodes, seed=seed)

    return jax.vmap(score)(net).mean() if net.last.kernel.ndim == 3 else score(net)


def main(argv: common.Argv = None) -> common.TrainingResult:
    modes = {"pmap": with_pmap, "mesh": with_mesh, "seeds": with_seeds}
    options = common.parser(__doc__, None, 20_000)
    options.add_argument("--mode", choices=modes, default="mesh", help="(default: mesh)")
    options.add_argument("--env", help="as in gymnax:CartPole-v1 (default: Catch, from this file)")
    args, task = options.parse_args(argv), CATCH
    if args.env:
        options.set_defaults(steps=500_000)
        args, task = options.parse_args(argv), Task(jax_envs.make_env(args.env, discrete=True))
    # As many devices as can share the envs equally.
    devices = jax.local_devices()[: math.gcd(NUM_ENVS, jax.local_device_count())]
    key, init_key = jax.random.split(jax.random.key(args.seed))
    run, advance_all = modes[args.mode](task, devices, init_key)
    score = partial(mean_return, task.env)
    progress, steps = common.Progress(args, None, every=task.validate_every, score=score), 0
    # `progress` keeps the best network, so it gets a copy: the next round donates `run`.
    while not progress.done(steps, jax.tree.map(np.array, run.learner.net)):
        run, steps = advance_all(run, jax.random.fold_in(key, steps)), steps + NUM_ENVS * ROUND
    return progress.finish()


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", CPU_DEVICES)
    main()
