"""Double DQN on n-step returns. An Atari id, such as ALE/Pong-v5, gets a conv net."""

import argparse
import contextlib
import itertools
import math
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp

import jaxreplay as rp
from jaxreplay.examples import checkpoint, common
from jaxreplay.examples.networks import Learner, Network, pick


class Settings(NamedTuple):
    """The defaults suit small vector observations. All counts of steps are over all envs."""

    steps: int = 250_000
    capacity: int = 100_000
    num_envs: int = 16
    rollout: int = 8  # Steps of each env between rounds of learning.
    updates: int = 32  # Gradient steps in a round.
    batch_size: int = 128
    warm_up: int = 1_000
    explore_steps: int = 20_000
    validate_every: int = 4_000
    rate: float = 2e-3
    tau: float = 0.04
    view: rp.NStep = rp.NStep(5, gamma=0.995)


ATARI = Settings(
    steps=5_000_000,
    capacity=250_000,
    num_envs=8,
    updates=16,
    batch_size=32,
    warm_up=5_000,
    explore_steps=250_000,
    validate_every=250_000,
    rate=1e-4,
    tau=0.001,
    view=rp.NStep(3, gamma=0.99),
)


@jax.jit
def policy(params: tuple[Any, Any], obs: jax.Array, key: jax.Array) -> tuple[jax.Array, None]:
    """Epsilon-greedy. Epsilon is among the parameters, so changing it compiles nothing."""
    net, epsilon = params
    q = net(obs)
    coin, die = jax.random.uniform(key, (2, len(q)))
    return jnp.where(coin < epsilon, (die * q.shape[-1]).astype(int), q.argmax(-1)), None


@jax.jit
def greedy(net: Any, obs: jax.Array, key: jax.Array) -> tuple[jax.Array, None]:
    # A little noise keeps an Atari agent from waiting forever on one screen.
    return policy((net, 0.001), obs, key)


def gradient(learner: Learner, batch: rp.Batch) -> tuple[Any, jax.Array]:
    """The gradient of the TD loss, and each row's TD error."""
    data = batch.data
    next_value = pick(learner.target(data.next_obs), learner.net(data.next_obs).argmax(-1))
    target = data.reward + data.discount * next_value

    def loss(net: Any) -> tuple[jax.Array, jax.Array]:
        error = target - pick(net(data.obs), data.action)
        return jnp.mean(batch.weight * error**2), error

    return jax.grad(loss, has_aux=True)(learner.net)


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def learn(
    settings: Settings, buffer: rp.Buffer, state: Any, learner: Learner, key: jax.Array, beta: Any
) -> tuple[Any, Learner]:
    """One round: sampling, learning and new priorities in one loop, with the buffer in place."""

    def update(carry: tuple[Any, Learner], key: jax.Array) -> tuple[tuple[Any, Learner], None]:
        state, learner = carry
        batch = buffer.sample(state, key, settings.batch_size, beta=beta)
        grads, error = gradient(learner, batch)
        if isinstance(buffer.sampler, rp.Prioritized):
            state = buffer.update_priorities(state, batch.index, error)
        return (state, learner.apply(grads)), None

    return jax.lax.scan(update, (state, learner), jax.random.split(key, settings.updates))[0]


@jax.jit
def learn_from(learner: Learner, batches: rp.Batch) -> tuple[Learner, jax.Array]:
    """One round on `(K, B)` rows that a buffer in the host's memory sent, and their TD errors."""

    def update(learner: Learner, batch: rp.Batch) -> tuple[Learner, jax.Array]:
        grads, error = gradient(learner, batch)
        return learner.apply(grads), error

    return jax.lax.scan(update, learner, batches)


def make_learner(envs: Any, settings: Settings, key: jax.Array) -> Learner:
    shape, actions = envs.single_observation_space.shape, int(envs.single_action_space.n)
    return Learner.create(partial(Network, shape, actions), key, settings.rate, settings.tau)


def make_buffer(
    settings: Settings, atari: bool, prioritized: bool, ratio: float | None = None
) -> rp.Buffer:
    return rp.Buffer(
        settings.capacity,
        num_envs=settings.num_envs,
        view=settings.view,
        sampler=rp.Prioritized(alpha=0.6) if prioritized else rp.Uniform(),
        frame_stack=rp.FrameStack(4) if atari else None,
        compression=None if ratio is None else rp.ChangedTiles(ratio),
    )


class RayWorkers:
    """Splits the envs over Ray workers, behind the methods of a `Collector` that `main` calls."""

    def __init__(self, args: argparse.Namespace, settings: Settings):
        each = settings.num_envs // args.ray_workers
        # NumPy steps go straight to the buffer, wherever that is.
        make = partial(common.make_collector, args.env, each, policy, device="host")
        seeds = [common.env_seed(args) + i * each for i in range(args.ray_workers)]
        self.collectors = [rp.RayCollector(make, seed) for seed in seeds]
        self.actors: rp.Actors | None = None
        self.num_steps = 0

    def example(self, params: Any) -> rp.Transition:
        return self.collectors[0].example(params)

    def fill(self, buffer: rp.Buffer, state: Any, params: Any, num_steps: int) -> Any:
        """Stores as many deliveries as there are workers, which step on during the next round."""
        if self.actors is None:  # Only now, so that `set_state` can come first.
            self.actors = rp.Actors(self.collectors, params, num_steps, queue_size=1)
        self.actors.set_params(params)
        for delivery in itertools.islice(self.actors, len(self.collectors)):
            state = buffer.extend(state, delivery.steps, env_ids=delivery.env_ids)
            self.num_steps += delivery.num_steps
        return state

    def get_state(self) -> dict[str, Any]:
        return {"num_steps": self.num_steps, "workers": [c.get_state() for c in self.collectors]}

    def set_state(self, state: dict[str, Any]) -> None:
        for collector, own in zip(self.collectors, state["workers"], strict=True):
            collector.set_state(own)
        self.num_steps = state["num_steps"]

    def close(self) -> None:
        for part in [self.actors] if self.actors else self.collectors:
            part.close()


def main(argv: common.Argv = None) -> common.TrainingResult:
    options = common.parser(__doc__, "CartPole-v1", None)
    options.add_argument("--prioritized", action="store_true", help="sample by TD error")
    options.add_argument("--checkpoint", type=Path, metavar="DIR", help="save to and resume from")
    options.add_argument(
        "--compress", type=float, nargs="?", const=6, metavar="RATIO", help="shrink Atari frames"
    )
    options.add_argument("--host-buffer", action="store_true", help="keep replay in host memory")
    common.add_ray_workers(options)
    args = options.parse_args(argv)
    atari = common.is_atari(args.env)
    if args.compress is not None and not (atari and args.compress >= 1):
        options.error("--compress needs an Atari --env, and a RATIO of at least 1")
    settings = ATARI if atari else Settings()
    if workers := args.ray_workers:  # Each gets as many envs, and at least one.
        settings = settings._replace(num_envs=workers * math.ceil(settings.num_envs / workers))
    args.steps = args.steps or settings.steps

    envs = common.make_envs(args.env, settings.num_envs, gym.spaces.Discrete)
    key, init_key = jax.random.split(jax.random.key(args.seed))
    learner = make_learner(envs, settings, init_key)
    buffer = make_buffer(settings, atari, args.prioritized, args.compress)
    host: Any = None
    batches: Any = None
    if args.host_buffer:
        host = jax.devices("cpu")[-1]
        buffer, key = buffer.on(host, batches_to=jax.devices()[0]), jax.device_put(key, host)
    progress = common.Progress(args, greedy, every=settings.validate_every)

    collector: Any
    if args.ray_workers:
        envs.close()
        collector = RayWorkers(args, settings)
    else:
        collector = rp.Collector(envs, policy, seed=common.env_seed(args), device=host)

    with contextlib.closing(collector):
        state, folder = None, args.checkpoint
        if folder:
            state, learner = checkpoint.resume(folder, collector, buffer, learner, progress)
        if state is None:
            state = buffer.init(collector.example((learner.net, 1.0)))
        steps, validations = collector.num_steps, len(progress.curve)
        while True:
            done = progress.done(steps, learner.net)
            if len(progress.curve) > validations:
                buffer.check(state)
                if folder:
                    checkpoint.save(folder, collector, buffer, state, learner, progress)
                validations = len(progress.curve)
            if done:
                return progress.finish()
            epsilon = max(0.05, 1 - steps / settings.explore_steps)
            state = collector.fill(buffer, state, (learner.net, epsilon), settings.rollout)
            steps = collector.num_steps
            if steps < settings.warm_up:
                continue
            beta = min(1.0, 0.4 + 0.6 * steps / args.steps) if args.prioritized else None
            round_key = jax.random.fold_in(key, steps)
            if not args.host_buffer:
                state, learner = learn(settings, buffer, state, learner, round_key, beta)
                continue
            # The next round's batches are sampled and sent while the learner works on these.
            current = batches
            if current is not None:
                learner, errors = learn_from(learner, current)
            shape = settings.updates, settings.batch_size
            batches = buffer.sample(state, round_key, shape, beta=beta)
            if current is not None and args.prioritized:
                state = buffer.update_priorities(state, current.index, errors)


if __name__ == "__main__":
    main()
