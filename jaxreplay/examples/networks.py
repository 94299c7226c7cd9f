"""The examples' networks, and their optimizer step.

An NNX module is a pytree, so the examples pass a whole network wherever `params` is asked for.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx, struct

Shape = tuple[int, ...]


def _weights(scale: float = 1.0) -> Any:
    return nnx.initializers.variance_scaling(scale, "fan_in", "uniform")


def _nhwc_conv(x: jax.Array, kernel: jax.Array, stride: int, pad: Any = "VALID", **how: Any) -> Any:
    layouts = "NHWC", "HWIO", "NHWC"
    return jax.lax.conv_general_dilated(
        x, kernel, (stride,) * 2, pad, dimension_numbers=layouts, **how
    )


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def convolve(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """A convolution with no padding, whose gradient is as fast inside `scan` as outside.

    On a CPU, XLA's fast kernel takes only the layouts NHWC and HWIO. JAX's own gradient has others,
    which XLA converts everywhere but in a loop's body. So this gradient does the transposes itself.
    """
    return _nhwc_conv(x, kernel, stride)


def _convolve_backward(stride: int, inputs: Any, grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    (x, kernel), spread = inputs, (stride, stride)
    size = len(kernel)
    pad = [(size - 1, x.shape[i] - 1 - (grad.shape[i] - 1) * stride) for i in (1, 2)]
    of_x = _nhwc_conv(grad, kernel[::-1, ::-1].swapaxes(2, 3), 1, pad, lhs_dilation=spread)
    of_kernel = _nhwc_conv(x.swapaxes(0, 3), jnp.moveaxis(grad, 0, 2), 1, rhs_dilation=spread)
    return of_x, jnp.moveaxis(of_kernel[:, :size, :size], 0, 2)


convolve.defvjp(
    lambda x, kernel, stride: (convolve(x, kernel, stride), (x, kernel)), _convolve_backward
)


class Conv(nnx.Module):
    """A layer around `convolve`."""

    def __init__(self, inputs: int, outputs: int, size: int, stride: int, rngs: nnx.Rngs) -> None:
        kernel = nnx.initializers.lecun_normal()(rngs.params(), (size, size, inputs, outputs))
        self.kernel, self.bias, self.stride = (
            nnx.Param(kernel),
            nnx.Param(jnp.zeros(outputs)),
            stride,
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        return convolve(x, self.kernel[...], self.stride) + self.bias[...][None, None, None]


class Network(nnx.Module):
    """Two hidden layers on vectors, or DQN's conv net on images of `[channels, height, width]`."""

    def __init__(
        self, shape: Shape, outputs: int, rngs: nnx.Rngs, width: int = 64, last_scale: float = 1.0
    ) -> None:
        self.shape, self.convs, hidden = shape, nnx.List[Conv](), [width, width]
        if len(shape) == 3:
            channels, *sides = shape
            for features, size, stride in (32, 8, 4), (64, 4, 2), (64, 3, 1):
                self.convs.append(Conv(channels, features, size, stride, rngs))
                channels, sides = features, [(side - size) // stride + 1 for side in sides]
            shape, hidden = (channels, *sides), [512]
        sizes = itertools.pairwise([math.prod(shape), *hidden])
        self.hidden = nnx.List([nnx.Linear(*s, kernel_init=_weights(), rngs=rngs) for s in sizes])
        self.last = nnx.Linear(hidden[-1], outputs, kernel_init=_weights(last_scale), rngs=rngs)

    def __call__(self, obs: jax.Array) -> jax.Array:
        batch = obs.shape[: obs.ndim - len(self.shape)]
        x = obs.reshape(-1, *self.shape).astype(jnp.float32)
        if self.convs:
            x = jnp.moveaxis(x, 1, -1) / 255
        for conv in self.convs:
            x = nnx.relu(conv(x))
        x = x.reshape(len(x), -1)
        for layer in self.hidden:
            x = nnx.relu(layer(x))
        return self.last(x).reshape(*batch, -1)


class Categorical(NamedTuple):
    """A policy's choice among discrete actions."""

    log_probs: jax.Array

    def sample(self, key: jax.Array) -> jax.Array:
        return jax.random.categorical(key, self.log_probs)

    def mode(self) -> jax.Array:
        return self.log_probs.argmax(-1)

    def log_prob(self, raw_action: jax.Array) -> jax.Array:
        return pick(self.log_probs, raw_action)

    def entropy(self) -> jax.Array:
        return -(jnp.exp(self.log_probs) * self.log_probs).sum(-1)


class Gaussian(NamedTuple):
    """A policy's choice of a continuous action, before it is squashed into the env's bounds."""

    mean: jax.Array
    log_std: jax.Array

    def sample(self, key: jax.Array) -> jax.Array:
        return self.mean + jnp.exp(self.log_std) * jax.random.normal(key, self.mean.shape)

    def mode(self) -> jax.Array:
        return self.mean

    def log_prob(self, raw_action: jax.Array) -> jax.Array:
        return jax.scipy.stats.norm.logpdf(raw_action, self.mean, jnp.exp(self.log_std)).sum(-1)

    def entropy(self) -> jax.Array:
        return (self.log_std + math.log(2 * math.pi * math.e) / 2).sum(-1)


class Actor(nnx.Module):
    """Maps observations to a distribution that suits the action space."""

    def __init__(self, shape: Shape, space: Any, rngs: nnx.Rngs) -> None:
        self.discrete = isinstance(space, gym.spaces.Discrete)
        if not self.discrete:
            low, high = (np.broadcast_to(x, space.shape) for x in (space.low, space.high))
            self.bounds = tuple(low.tolist()), tuple(high.tolist())
        outputs = int(space.n) if self.discrete else 2 * space.shape[0]
        # Small last weights start the policy near uniform, so that it explores.
        self.network = Network(shape, outputs, rngs, last_scale=1e-4)

    def __call__(self, obs: jax.Array) -> Any:
        if self.discrete:
            return Categorical(nnx.log_softmax(self.network(obs)))
        mean, log_std = jnp.split(self.network(obs), 2, axis=-1)
        return Gaussian(mean, log_std.clip(-4, 1))

    def action(self, raw_action: jax.Array) -> jax.Array:
        """Converts a sample of the distribution to the action that the env takes."""
        if self.discrete:
            return raw_action
        low, high = map(jnp.array, self.bounds)
        return low + (high - low) * (jnp.tanh(raw_action) + 1) / 2


class ActorCritic(nnx.Module):
    """An actor, and a separate critic with `values` outputs on inputs of `critic_shape`."""

    def __init__(
        self, shape: Shape, space: Any, rngs: nnx.Rngs, critic_shape: Shape = (), values: int = 1
    ) -> None:
        self.actor = Actor(shape, space, rngs)
        self.critic = Network(critic_shape or shape, values, rngs)

    def value(self, obs: jax.Array) -> jax.Array:
        return self.critic(obs)[..., 0]


@jax.jit
def explore(net: Any, obs: jax.Array, key: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
    """The collector's policy for any network with an `actor`: it samples."""
    choice = net.actor(obs)
    raw_action = choice.sample(key)
    extras = {"raw_action": raw_action, "log_prob": choice.log_prob(raw_action)}
    return net.actor.action(raw_action), extras


@jax.jit
def exploit(net: Any, obs: jax.Array, key: jax.Array) -> tuple[jax.Array, None]:
    """The policy to evaluate: it takes the likeliest action."""
    return net.actor.action(net.actor(obs).mode()), None


def pick(values: jax.Array, action: jax.Array) -> jax.Array:
    """The entry of each row of `[..., actions]` at its action."""
    return jnp.take_along_axis(values, action[..., None], axis=-1)[..., 0]


def masked_mean(x: jax.Array, mask: jax.Array) -> jax.Array:
    """The mean where `mask` is true, or 0 if it is nowhere."""
    return jnp.where(mask, x, 0).sum() / jnp.maximum(mask.sum(), 1)


def standardize(x: jax.Array, mask: jax.Array) -> jax.Array:
    """`x` with mean 0 and variance 1 over the entries where `mask` is true."""
    x -= masked_mean(x, mask)
    return x / (jnp.sqrt(masked_mean(x**2, mask)) + 1e-8)


class Learner(struct.PyTreeNode):
    """A network, a slow copy of it that moves `tau` of the way each update, and Adam's state."""

    net: Any
    target: Any
    opt_state: Any
    optimizer: Any = struct.field(pytree_node=False)
    tau: float = struct.field(pytree_node=False)

    @classmethod
    def create(
        cls, build: Callable[[nnx.Rngs], Any], key: jax.Array, rate: Any, tau: float = 0.01
    ) -> Learner:
        """Starts from the network `build(rngs)`. `rate` is a learning rate or a schedule."""
        optimizer = optax.chain(optax.clip_by_global_norm(10), optax.adam(rate, eps=1e-5))

        @jax.jit
        def start(key: jax.Array) -> Learner:
            net = build(nnx.Rngs(key))
            return cls(net, net, optimizer.init(net), optimizer, tau)

        return start(key)

    def apply(self, grads: Any) -> Learner:
        """Takes one gradient step."""
        updates, opt_state = self.optimizer.update(grads, self.opt_state)
        net = optax.apply_updates(self.net, updates)
        target = optax.incremental_update(net, self.target, self.tau)
        return self.replace(net=net, target=target, opt_state=opt_state)
