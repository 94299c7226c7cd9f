"""n-step transitions."""

import inspect
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay.backend.bits import expand, zero_unless
from jaxreplay.backend.ordering import materialize_on_cpu
from jaxreplay.backend.reductions import running_product
from jaxreplay.records import NStepTransition, has_shared_state
from jaxreplay.storage.starts import Starts
from jaxreplay.storage.steps import Steps, obs_and_next_obs, schema_of
from jaxreplay.validation.arguments import fraction_from_host, integers_from_host
from jaxreplay.validation.schema import plain_keys
from jaxreplay.validation.settings import check_float, check_int, check_range, set_frozen_fields
from jaxreplay.views.base import View


@dataclass(frozen=True)
class NStep(View):
    """Reads an `NStepTransition` of `[B, ...]`: up to `n` rewards, summed at sample time.

    A window stops early at its episode's end or at the newest step. Reward k is weighted by
    `gamma**k` and the earlier steps' `env_discount`. With `active`, it also stops where an agent
    leaves with an `env_discount` other than 0, so that it bootstraps from its last observation.
    Where `discount` is 0, a NaN or an infinity in `next_obs`, `next_action` or `next_extras` reads
    as 0. In a leaf whose leading axes are the agents', that holds for each agent.

    Without a stored `next_obs`, a window stops before a step that is neither terminated nor
    followed by another of its episode. Such a step is not sampled.

    Args:
        n: The most steps in a window. `sample(horizon=)` shortens it.
        gamma: The discount, from 0 to 1. `sample(gamma=)` replaces it.
        sarsa: Also read `next_action` and `next_extras`. A window that would bootstrap with no
            next action is one step shorter; if none is left, the row is not `valid`.
        partial: If false, only steps with `n` steps ahead in their episode can be sampled.

    Example:
        >>> x, ends = np.arange(4.0)[:, None], np.arange(4)[:, None] == 3  # One episode.
        >>> buffer = rp.Buffer(8, view=rp.NStep(2, gamma=0.5))
        >>> state = buffer.init(rp.Transition(0.0, 0.0, 0.0, False, False, 0.0))
        >>> state = buffer.extend(state, rp.Transition(x, x, x, ends, False, x + 1))
        >>> data = buffer.read(state, rp.Index(0, np.arange(4))).data
        >>> data.reward.tolist(), data.discount.tolist()
        ([0.5, 2.0, 3.5, 3.0], [0.25, 0.25, 0.0, 0.0])
    """

    n: int
    gamma: float = 0.99
    _: KW_ONLY
    sarsa: bool = False
    partial: bool = True

    def __post_init__(self) -> None:
        n, gamma = check_int("NStep", "n", self.n), self.gamma
        set_frozen_fields(self, n=n, gamma=check_float("NStep", "gamma", gamma, 0, 1))

    @property
    def starts(self) -> Starts:
        return Starts(1 if self.partial else self.n, within=True, next_obs=True)

    @property
    def needs_episodes(self) -> bool:
        return True

    def read(
        self, steps: Steps, gamma: Any = None, horizon: Any = None
    ) -> tuple[NStepTransition, Array]:
        lacks_next_obs = schema_of(steps).lacks_next_obs
        needs_following = self.sarsa or lacks_next_obs
        window = steps.window(self.n + needs_following)
        inside = (window.episode == window.episode[..., :1]) & window.held
        if not self.partial:
            needed = self.n if horizon is None else jnp.clip(horizon, 1, self.n)
            usable = inside.sum(-1, dtype=jnp.int32)
            if lacks_next_obs:
                usable -= (~(inside & window.field("terminated")).any(-1)).astype(jnp.int32)
            inside &= (usable >= needed)[..., None]
        gamma = self.gamma if gamma is None else gamma
        folded = fold(self, inside, window.field, gamma, horizon)
        length = folded.steps
        start, last = window.pick(0), window.pick(length - 1)
        if needs_following or not self.partial:
            start, last = start.where(length > 0), last.where(length > 0)
        valid = start.held
        then = window.pick(length).where(valid & ~folded.terminated) if needs_following else last
        obs, next_obs = obs_and_next_obs(start, then if lacks_next_obs else last)
        data = NStepTransition(
            obs=obs,
            **{name: start.field(name) for name in ("action", "extras", "active")},
            reward=folded.reward,
            discount=folded.discount,
            next_obs=next_obs,
            steps=length,
            gamma=zero_unless(valid, jnp.full(valid.shape, gamma, folded.reward.dtype)),
        )
        if self.sarsa:
            data = data.replace(next_action=then.field("action"), next_extras=then.field("extras"))
        return finite_where_unused(data), valid


def read_options(where: str, view: View, gamma: Any, horizon: Any) -> dict[str, Any]:
    """Checks the `gamma` and `horizon` of a call, and returns the keywords for `view.read`."""
    options = {}
    if gamma is not None:
        options["gamma"] = fraction_from_host(where, "gamma", gamma)
    if horizon is not None:
        options["horizon"] = integers_from_host(where, "horizon", horizon)
        check_range(where, "horizon", horizon, 1, view.n if isinstance(view, NStep) else np.inf)
    for name in options:
        if not isinstance(view, NStep) and name not in inspect.signature(view.read).parameters:
            raise ValueError(f"{where}: {view} has no use for {name}=. It belongs with rp.NStep.")
    return options


def finite_where_unused(data: NStepTransition) -> NStepTransition:
    """Zeroes what is not finite and is not bootstrapped from, since NaN times 0 is NaN."""
    discount, row_axes = data.discount, data.steps.ndim

    def finite(x: Array, is_shared: bool = False) -> Array:
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return x
        # What lacks an axis of the discount, such as the agents', serves all entries along it.
        axes = row_axes if is_shared else discount.ndim
        while x.shape[:axes] != discount.shape[:axes]:
            axes -= 1
        used = (discount != 0).any(tuple(range(axes, discount.ndim)))
        return jnp.where(expand(used, x) | jnp.isfinite(x), x, jnp.zeros_like(x))

    shared = has_shared_state(data.next_obs)
    return data.replace(
        next_obs=jax.tree.map_with_path(
            lambda path, x: finite(x, shared and plain_keys(path)[0] == "state"), data.next_obs
        ),
        next_action=jax.tree.map(finite, data.next_action),
        next_extras=jax.tree.map(finite, data.next_extras),
    )


class Folded(NamedTuple):
    reward: Array
    discount: Array
    steps: Array
    terminated: Array


def fold(
    view: NStep, inside: Array, field: Callable[[str], Any], gamma: Any, horizon: Any
) -> Folded:
    """Collapses windows `[*S, n, ...]`, whose steps count while they are `inside`.

    In windows of `n + 1`, a step must also be terminated, or the next must be inside.
    """
    names = "reward", "env_discount", "terminated", "active"
    reward, env_discount, terminated, active = map(field, names)
    time = inside.ndim - 1
    dtype = np.float64 if reward.dtype == np.float64 else np.float32
    reward = reward.astype(dtype)
    gamma = jnp.asarray(gamma).astype(dtype)
    step = lax.broadcasted_iota(jnp.int32, (*inside.shape[:-1], view.n), time)

    def first_n(x: Array, start: int = 0) -> Array:
        return lax.slice_in_dim(x, start, start + view.n, axis=time)

    def before(x: Array, initial: Any) -> Array:
        """`x` at the step before each."""
        opening = jnp.full_like(lax.index_in_dim(x, 0, time), initial)
        return first_n(jnp.concatenate([opening, x], axis=time))

    reward, terminated = first_n(reward), first_n(terminated)
    factor = jnp.broadcast_to(expand(gamma, reward), reward.shape)
    if env_discount is not None:
        factor = factor * expand(first_n(env_discount).astype(dtype), reward)
    carried = running_product(factor, time)
    weight = before(carried, 1)
    # A reward after an agent's death may be anything, and NaN times 0 is NaN.
    earns = weight != 0

    goes_on = first_n(inside) & ~before(terminated, False)
    if inside.shape[-1] > view.n:
        goes_on &= first_n(inside, 1) | terminated
    if horizon is not None:
        goes_on &= step < jnp.maximum(expand(jnp.asarray(horizon), step), 1)
    if active is not None:
        left = earns & before(active, False) & ~first_n(active)
        goes_on &= ~left.any(axis=tuple(range(time + 1, left.ndim)))
        earns &= first_n(active)
    steps = materialize_on_cpu(jnp.where(goes_on, view.n, step).min(axis=time))

    last = step == steps[..., None] - 1
    earned = zero_unless(step < steps[..., None], zero_unless(earns, weight * reward))
    return Folded(
        reward=earned.sum(time),
        discount=zero_unless(last & ~terminated, carried).sum(time),
        steps=steps,
        terminated=(last & terminated).any(time),
    )
