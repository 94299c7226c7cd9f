"""ACRO's k-step inverse model on Atari frames: which action led from here to k steps later?"""

from functools import partial
from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from tqdm import trange

import jaxreplay as rp
from jaxreplay.examples import common
from jaxreplay.examples.networks import Learner, Network, pick

NUM_ENVS, BATCH_SIZE, MAX_K, LATENT, HELD_OUT, RATE = 8, 64, 3, 32, 0.2, 1e-3


class InverseModel(nnx.Module):
    def __init__(self, actions: int, rngs: nnx.Rngs) -> None:
        self.encoder = Network((2, 42 * 42), LATENT, rngs)
        self.head = Network((3 * LATENT + MAX_K,), actions, rngs)

    def encode(self, obs: jax.Array) -> jax.Array:
        """Looks at what moves, in grey and at half size, which a CPU can learn from in seconds."""
        x = obs / 255
        x = x[:, 0::3] + x[:, 1::3] + x[:, 2::3]
        x = x[:, :, 0::2] + x[:, :, 1::2]
        x = x[..., 0::2] + x[..., 1::2]
        return self.encoder(jnp.diff(x, axis=1).reshape(-1, 2, 42 * 42))


def make_envs(env_id: str) -> Any:
    """Three colour frames joined on channels, `(9, 84, 84)`, as DrQ-v2 has them."""
    if not common.is_atari(env_id):
        raise SystemExit(f"--env {env_id} is not an Atari game. Try ALE/Breakout-v5.")
    envs = common.make_envs(
        env_id, NUM_ENVS, grayscale=False, stack_num=3, repeat_action_probability=0.0
    )
    return gym.wrappers.vector.TransformObservation(
        envs,
        lambda obs: np.moveaxis(obs, -1, 2).reshape(-1, 9, 84, 84),
        single_observation_space=gym.spaces.Box(0, 255, (9, 84, 84), np.uint8),
    )


def random_policy(actions: int, _: None, obs: jax.Array, key: jax.Array) -> tuple[jax.Array, Any]:
    # The latent is a placeholder for the learner to fill in.
    extras = {"latent": jnp.zeros((len(obs), LATENT))}
    return jax.random.randint(key, obs.shape[:1], 0, actions), extras


@partial(jax.jit, static_argnames=("buffer", "train"), donate_argnames="state")
def epoch(
    buffer: rp.Buffer, state: Any, learner: Learner, index: rp.Index, key: jax.Array, train: bool
) -> tuple[Any, Learner, jax.Array]:
    """Goes once through the steps of `index`, and returns the accuracy on them."""

    def update(carry: tuple[Any, Learner], inputs: Any) -> tuple[tuple[Any, Learner], jax.Array]:
        (state, learner), (index, key) = carry, inputs
        batch = buffer.read(state, index)
        now = batch.data
        later = buffer.future(state, key, index, max_offset=MAX_K - 1)
        later_obs = buffer.read(state, later).data.next_obs
        k = jax.nn.one_hot(buffer.offset(index, later), MAX_K)
        # Zeros at an episode's first step, where the row is not valid.
        before = buffer.read(state, index.shift(-1), same_episode_as=index).data.extras["latent"]

        def loss(net: InverseModel) -> tuple[jax.Array, Any]:
            latent = net.encode(now.obs)
            logits = net.head(jnp.concatenate([before, latent, net.encode(later_obs), k], -1))
            log_prob = pick(nnx.log_softmax(logits), now.action)
            return -jnp.mean(batch.weight * log_prob), (latent, logits)

        grads, (latent, logits) = jax.grad(loss, has_aux=True)(learner.net)
        state = buffer.write(state, batch, {"extras": {"latent": latent}})
        return (state, learner.apply(grads) if train else learner), logits.argmax(-1) == now.action

    order_key, future_key = jax.random.split(key)
    batches = rp.minibatches(order_key, index, batch_size=min(BATCH_SIZE, len(index)))
    keys = jax.random.split(future_key, len(batches))
    (state, learner), correct = jax.lax.scan(update, (state, learner), (batches, keys))
    return state, learner, correct.mean()


def main(argv: common.Argv = None) -> common.TrainingResult:
    options = common.parser(__doc__, "ALE/Breakout-v5", 12_000, evaluates=False)
    options.add_argument("--epochs", type=common.at_least(1), default=8, help="(default: 8)")
    args = options.parse_args(argv)
    envs = make_envs(args.env)
    actions, calls = int(envs.single_action_space.n), -(-args.steps // (NUM_ENVS * 25))
    buffer = rp.Buffer(calls * 25 * NUM_ENVS, NUM_ENVS, frame_stack=rp.FrameStack(3))
    policy = jax.jit(partial(random_policy, actions))
    with rp.Collector(envs, policy, seed=common.env_seed(args)) as collector:
        state = buffer.init(collector.example(None))
        for _ in trange(calls, desc="Playing at random"):
            state = collector.fill(buffer, state, None, 25)

    # Whole episodes are held out, since neighbouring steps share their frames.
    split_key, init_key, key = jax.random.split(jax.random.key(args.seed), 3)
    train, held_out = buffer.split(state, split_key, HELD_OUT, by="episode")
    held_actions = jax.jit(lambda state: buffer.read(state, held_out).data.action)(state)
    constant = float(np.bincount(held_actions).max() / len(held_out))
    learner, curve = Learner.create(partial(InverseModel, actions), init_key, RATE), []
    for done in (bar := trange(1, args.epochs + 1, desc="Learning")):
        key, train_key, test_key = jax.random.split(key, 3)
        state, learner, _ = epoch(buffer, state, learner, train, train_key, train=True)
        state, _, accuracy = epoch(buffer, state, learner, held_out, test_key, train=False)
        curve.append((done * len(train), float(accuracy)))
        bar.set_postfix(held_out=f"{accuracy:.3f}")
    print(f"Held-out accuracy: {accuracy:.3f}; the best constant guess gets {constant:.3f}")
    return common.TrainingResult(float(accuracy), curve, constant)


if __name__ == "__main__":
    main()
