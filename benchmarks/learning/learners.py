"""The updates of TD3, DQN and FastTD3, with their papers' networks, for timing a buffer beside."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.workloads import Workload
from jaxreplay.examples.networks import convolve, pick

Batch = dict[str, jax.Array]
ACTIONS = 6


class Learner(NamedTuple):
    state: Any
    updates: list[Callable[[Any, Batch, jax.Array], tuple[Any, jax.Array]]]
    """What follows each add, in order. Each gives the new state and the rows' errors."""


class Trained(NamedTuple):
    """A network, its target and Adam's state."""

    net: Any
    target: Any
    moments: Any

    @classmethod
    def of(cls, net: Any) -> "Trained":
        return jax.device_put(cls(net, net, _ADAM.init(net)))

    def descend(self, grads: Any) -> "Trained":
        updates, moments = _ADAM.update(grads, self.moments)
        return self._replace(net=optax.apply_updates(self.net, updates), moments=moments)

    def follow(self, tau: float) -> "Trained":
        return self._replace(target=optax.incremental_update(self.net, self.target, tau))


_ADAM = optax.adam(1e-4)


def _layer(rng: np.random.Generator, *shape: int) -> tuple[np.ndarray, np.ndarray]:
    weights = rng.standard_normal(shape, np.float32) / np.float32(np.prod(shape[:-1]) ** 0.5)
    return weights, np.zeros(shape[-1], np.float32)


def _layers(rng: np.random.Generator, *sizes: int) -> list[Any]:
    return [_layer(rng, *shape) for shape in itertools.pairwise(sizes)]


def _mlp(layers: list[Any], x: jax.Array) -> jax.Array:
    for weights, bias in layers[:-1]:
        x = jax.nn.relu(x @ weights + bias)
    return x @ layers[-1][0] + layers[-1][1]


def dqn(workload: Workload) -> Learner:
    """Three convolutions and a layer of 512. The rare copy to the target network is left out."""
    rng = np.random.default_rng(0)
    convs = [_layer(rng, *x) for x in ((8, 8, workload.depth, 32), (4, 4, 32, 64), (3, 3, 64, 64))]

    def q(net: Any, obs: jax.Array) -> jax.Array:
        x = jnp.moveaxis(obs, 1, -1) / 255
        # JAX's own gradient is slow in a CPU's loop, which would hide the buffer's time.
        conv = convolve if jax.default_backend() == "cpu" else convolve.fun
        for (kernel, bias), stride in zip(net[0], (4, 2, 1), strict=True):
            x = jax.nn.relu(conv(x, kernel, stride) + bias)
        return _mlp(net[1], x.reshape(len(x), -1))

    def update(state: Trained, batch: Batch, _: jax.Array) -> tuple[Trained, jax.Array]:
        target = batch["reward"] + batch["discount"] * q(state.target, batch["next_obs"]).max(-1)

        def loss(net: Any) -> tuple[jax.Array, jax.Array]:
            error = pick(q(net, batch["obs"]), batch["action"]) - target
            return jnp.mean(batch.get("weight", 1) * optax.huber_loss(error)), error

        grads, error = jax.grad(loss, has_aux=True)(state.net)
        return state.descend(grads), error

    return Learner(Trained.of((convs, _layers(rng, 7 * 7 * 64, 512, ACTIONS))), [update])


def small_network(workload: Workload) -> Learner:
    """A value network with two layers of 64, as small tasks use."""

    def update(state: Trained, batch: Batch, _: jax.Array) -> tuple[Trained, jax.Array]:
        target = batch["reward"] + batch["discount"] * _mlp(state.target, batch["next_obs"]).max(-1)

        def loss(net: Any) -> tuple[jax.Array, jax.Array]:
            error = (_mlp(net, batch["obs"]) * batch["action"]).sum(-1) - target
            return jnp.mean(batch.get("weight", 1) * error**2), error

        grads, error = jax.grad(loss, has_aux=True)(state.net)
        return state.descend(grads), error

    layers = _layers(np.random.default_rng(0), *workload.obs, 64, 64, ACTIONS)
    return Learner(Trained.of(layers), [update])


def td3(workload: Workload) -> Learner:
    """Layers of 400 and 300 in the actor and in both critics."""

    def target(batch: Batch, outputs: jax.Array) -> jax.Array:
        return batch["reward"] + batch["discount"] * outputs[..., 0].min(0)

    critic = _Critic((400, 300, 1), lambda x: x[..., 0], target, lambda x, y: (x[..., 0] - y) ** 2)
    return _twin_delayed(workload, (400, 300), critic)


def fast_td3(workload: Workload) -> Learner:
    """An actor of 512, 256 and 128, and critics of 1,024, 512 and 256 over 101 atoms."""
    atoms = np.linspace(-10, 10, 101, dtype=np.float32)

    def value(logits: jax.Array) -> jax.Array:
        return jax.nn.softmax(logits) @ atoms

    def target(batch: Batch, logits: jax.Array) -> jax.Array:
        """The distribution of the critic that expects less, moved and put back on the atoms."""
        mass = jax.nn.softmax(jnp.where(jnp.less(*value(logits))[:, None], *logits))
        moved = batch["reward"][:, None] + batch["discount"][:, None] * atoms
        place = (moved.clip(atoms[0], atoms[-1]) - atoms[0]) / (atoms[1] - atoms[0])
        below = place.astype(jnp.int32).clip(max=len(atoms) - 2)
        row, above = jnp.arange(len(mass))[:, None], mass * (place - below)
        return jnp.zeros_like(mass).at[row, below].add(mass - above).at[row, below + 1].add(above)

    critic = _Critic((1024, 512, 256, len(atoms)), value, target, optax.softmax_cross_entropy)
    state, updates = _twin_delayed(workload, (512, 256, 128), critic)
    # A CPU takes seconds for each, so it runs only the lighter one, which shows more of a buffer.
    return Learner(state, updates[:1] if jax.default_backend() == "cpu" else updates)


class _Critic(NamedTuple):
    """The functions take both critics' outputs, `[2, B, sizes[-1]]`."""

    sizes: tuple[int, ...]
    value: Callable[[jax.Array], jax.Array]
    target: Callable[[Batch, jax.Array], jax.Array]
    loss: Callable[[jax.Array, jax.Array], jax.Array]


def _twin_delayed(workload: Workload, actor_sizes: tuple[int, ...], critic: _Critic) -> Learner:
    """Two updates of the critics, of which the second also moves the actor and the targets."""
    rng, (inputs,) = np.random.default_rng(0), workload.obs
    actor = Trained.of(_layers(rng, inputs, *actor_sizes, ACTIONS))
    critics = Trained.of([_layers(rng, inputs + ACTIONS, *critic.sizes) for _ in range(2)])

    def outputs(nets: Any, obs: jax.Array, action: jax.Array) -> jax.Array:
        return jnp.stack([_mlp(net, jnp.concatenate([obs, action], -1)) for net in nets])

    def update_critics(state: Any, batch: Batch, key: jax.Array) -> tuple[Any, jax.Array]:
        actor, critics = state
        noise = (0.2 * jax.random.normal(key, batch["action"].shape)).clip(-0.5, 0.5)
        action = (jnp.tanh(_mlp(actor.target, batch["next_obs"])) + noise).clip(-1, 1)
        target = critic.target(batch, outputs(critics.target, batch["next_obs"], action))

        def loss(nets: Any) -> tuple[jax.Array, jax.Array]:
            rows = critic.loss(outputs(nets, batch["obs"], batch["action"]), target[None]).sum(0)
            return jnp.mean(batch.get("weight", 1) * rows), jnp.sqrt(rows)

        grads, error = jax.grad(loss, has_aux=True)(critics.net)
        return (actor, critics.descend(grads)), error

    def update_all(state: Any, batch: Batch, key: jax.Array) -> tuple[Any, jax.Array]:
        (actor, critics), error = update_critics(state, batch, key)

        def loss(net: Any) -> jax.Array:
            action = jnp.tanh(_mlp(net, batch["obs"]))
            return -critic.value(outputs(critics.net[:1], batch["obs"], action)).mean()

        actor = actor.descend(jax.grad(loss)(actor.net))
        return (actor.follow(0.005), critics.follow(0.005)), error

    return Learner((actor, critics), [update_critics, update_all])
