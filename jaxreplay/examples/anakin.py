"""DQN on Catch, with the env, the buffer and the learner in one compiled program."""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxreplay as rp
from jaxreplay.examples import common, dqn
from jaxreplay.examples.networks import Learner, Network

CPU_DEVICES = 4  # So that there is a mesh to see on a machine without accelerators.
ROWS, COLUMNS = 10, 5
CAPACITY, NUM_ENVS, BATCH_SIZE, ROUND, SEEDS = 16_384, 32, 128, 50, 4


def reset(key: jax.Array, num_envs: int) -> jax.Array:
    """Catch: a ball falls towards a paddle. A game is (ball's row, ball's column, paddle)."""
    ball = jax.random.randint(key, (num_envs,), 0, COLUMNS)
    return jnp.stack([0 * ball, ball, jnp.full_like(ball, COLUMNS // 2)], axis=-1)


def observe(game: jax.Array) -> jax.Array:
    return jax.nn.one_hot(game, ROWS, dtype=bool)


def play(net: Any, epsilon: float, game: jax.Array, key: jax.Array) -> tuple[Any, rp.Transition]:
    """One step of every game. A game that ends starts again."""
    act_key, reset_key = jax.random.split(key)
    action, _ = dqn.policy((net, epsilon), observe(game), act_key)
    row, ball, paddle = game[:, 0] + 1, game[:, 1], (game[:, 2] + action - 1).clip(0, COLUMNS - 1)
    after, ended = jnp.stack([row, ball, paddle], axis=-1), row == ROWS - 1
    reward = jnp.where(ball == paddle, 1.0, -1.0) * ended
    # next_obs is taken before the reset: at an episode's end it must be the final observation.
    step = rp.Transition(observe(game), action, reward, ended, ended & False, observe(after))
    return jnp.where(ended[:, None], reset(reset_key, len(game)), after), step


class Run(NamedTuple):
    learner: Learner
    state: Any
    game: jax.Array


def start(buffer: Any, num_envs: int, key: jax.Array) -> Run:
    learner = Learner.create(partial(Network, (3, ROWS), 3), key, rate=3e-3, tau=0.05)
    game = reset(key, num_envs)
    example = jax.tree.map(lambda x: x[0], play(learner.net, 1.0, game, key)[1])
    return Run(learner, buffer.init(example), game)


def advance(buffer: Any, axis_name: str | None, run: Run, key: jax.Array) -> Run:
    """`ROUND` times: step the envs, store, sample and learn."""

    def once(run: Run, key: jax.Array) -> tuple[Run, None]:
        play_key, sample_key = jax.random.split(key)
        if axis_name:
            play_key = jax.random.fold_in(play_key, jax.lax.axis_index(axis_name))
        game, step = play(run.learner.net, 0.2, run.game, play_key)
        state = buffer.add(run.state, step)
        if axis_name:
            share = BATCH_SIZE // jax.lax.axis_size(axis_name)
            batch = buffer.sample(state, sample_key, share, axis_name=axis_name)
            grads = jax.lax.pmean(dqn.gradient(run.learner, batch)[0], axis_name)
        else:
            grads, _ = dqn.gradient(run.learner, buffer.sample(state, sample_key, BATCH_SIZE))
        return Run(run.learner.apply(grads), state, game), None

    return jax.lax.scan(once, run, jax.random.split(key, ROUND))[0]


def make_buffer(parts: int = 1) -> rp.Buffer:
    view = rp.NStep(3, gamma=0.95)
    return rp.Buffer(CAPACITY // parts, NUM_ENVS // parts, view=view, mean_episode_length=8)


def with_pmap(devices: list[Any], key: jax.Array) -> tuple[Run, Any]:
    """Each device has a buffer of its own. `axis_name` makes them sample as one."""
    count = len(devices)
    buffer, same_key = make_buffer(count), (0, None)
    run = jax.pmap(lambda _, key: start(buffer, NUM_ENVS // count, key), in_axes=same_key)
    step = partial(advance, buffer, "devices")
    return run(jnp.arange(count), key), jax.pmap(
        step, "devices", in_axes=same_key, donate_argnums=0
    )


def with_mesh(devices: list[Any], key: jax.Array) -> tuple[Run, Any]:
    """One buffer, spread over a mesh: the program is the single-device one."""
    mesh = Mesh(devices, "envs")
    buffer = make_buffer().shard(mesh, "envs")
    run = jax.jit(partial(start, buffer, NUM_ENVS))(key)
    run = run._replace(game=jax.device_put(run.game, NamedSharding(mesh, PartitionSpec("envs"))))
    return run, jax.jit(partial(advance, buffer, None), donate_argnums=0)


def with_seeds(devices: list[Any], key: jax.Array) -> tuple[Run, Any]:
    """Independent runs side by side on one device, each with its own buffer."""
    buffer = make_buffer()
    run = jax.jit(jax.vmap(partial(start, buffer, NUM_ENVS)))(jax.random.split(key, SEEDS))

    def step(run: Run, key: jax.Array) -> Run:
        return jax.vmap(partial(advance, buffer, None))(run, jax.random.split(key, SEEDS))

    return run, jax.jit(step, donate_argnums=0)


@partial(jax.jit, static_argnames="episodes")
def mean_return(net: Any, *, episodes: int, seed: int) -> jax.Array:
    """Of one network, or over a stack of them."""

    def score(net: Any) -> jax.Array:
        keys = jax.random.split(jax.random.key(seed), ROWS)
        _, steps = jax.lax.scan(partial(play, net, 0.0), reset(keys[0], episodes), keys[1:])
        return steps.reward.sum(0).mean()

    return jax.vmap(score)(net).mean() if net.last.kernel.ndim == 3 else score(net)


def main(argv: common.Argv = None) -> common.Result:
    modes = {"pmap": with_pmap, "mesh": with_mesh, "seeds": with_seeds}
    options = common.parser(__doc__, None, 20_000)
    options.add_argument("--mode", choices=modes, default="mesh", help="(default: mesh)")
    args = options.parse_args(argv)
    # As many devices as can share the envs equally.
    devices = jax.local_devices()[: math.gcd(NUM_ENVS, jax.local_device_count())]
    key, init_key = jax.random.split(jax.random.key(args.seed))
    run, step = modes[args.mode](devices, init_key)
    progress = common.Progress(args, None, every=NUM_ENVS * ROUND, score=mean_return)
    steps = 0
    # `progress` keeps the best network, so it gets a copy: the next step donates `run`.
    while not progress.done(steps, jax.tree.map(np.array, run.learner.net)):
        run, steps = step(run, jax.random.fold_in(key, steps)), steps + NUM_ENVS * ROUND
    return progress.finish()


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", CPU_DEVICES)
    main()
