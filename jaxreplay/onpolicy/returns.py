"""`gae` and `nstep_returns`: the advantages and n-step targets of a `Trajectory`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxreplay.backend.versions import varying_zeros_like
from jaxreplay.records import Trajectory
from jaxreplay.validation.arguments import as_array
from jaxreplay.validation.settings import check_float, check_int, check_range


def gae(
    trajectory: Trajectory,
    value: ArrayLike,
    next_value: ArrayLike,
    *,
    gamma: ArrayLike,
    lam: ArrayLike,
) -> tuple[jax.Array, jax.Array]:
    """Computes generalized advantage estimates, and their value targets.

    A terminated step does not bootstrap. A step bootstraps from its own `next_value` if it is
    truncated, is its env's last, or comes before a step that is `first` or not `active`.
    Steps that are not `valid` are skipped over, whatever they hold.

    Args:
        trajectory: Steps of `[T, N]`, or `[N, T]` if it is not `time_major`.
        value: Shaped like `trajectory.reward`. The value of each step's `obs`.
        next_value: The same, of each step's `next_obs`.
        gamma: The discount, on top of `env_discount`. It may be traced.
        lam: From 0, the one-step error, to 1, the whole return. It may be traced. Or one per
            step, shaped like `reward`: the share of that step's advantage that the step before
            it gets. Clipped importance ratios there give V-trace and Retrace.

    Returns:
        `(advantage, target)`, shaped like `reward`, where `target = advantage + value`. Both
        are 0 where a step is not `valid` or an agent not `active`. Gradients are not stopped.

    Example:
        >>> ones, no = jnp.ones((3, 1)), jnp.zeros((3, 1), bool)
        >>> steps = rp.Trajectory(None, None, ones, no, no.at[1].set(True), None)
        >>> value, next_value = jnp.array([[1], [4], [6]]), jnp.array([[4], [10], [8]])
        >>> advantage, target = rp.gae(steps, value, next_value, gamma=0.5, lam=1.0)
        >>> advantage[:, 0].tolist(), target[:, 0].tolist()
        ([3.0, 2.0, -1.0], [4.0, 6.0, 5.0])
    """
    _check_fraction("gae", "gamma", gamma)
    if getattr(lam, "ndim", 0):
        lam = _checked("gae", trajectory, lam=lam)[1]
    else:
        _check_fraction("gae", "lam", lam)
    return _gae(*_checked("gae", trajectory, value=value, next_value=next_value), gamma, lam)


def nstep_returns(
    trajectory: Trajectory, next_value: ArrayLike, *, n: int, gamma: ArrayLike
) -> jax.Array:
    """Computes the n-step target of every step: up to `n` rewards, then a bootstrap.

    A window stops early wherever `gae` does. Steps that are not `valid` do not count towards `n`.

    Args:
        trajectory: Steps of `[T, N]`, or `[N, T]` if it is not `time_major`.
        next_value: Shaped like `trajectory.reward`. The value of each step's `next_obs`.
        n: The most rewards to sum. Static.
        gamma: The discount, on top of `env_discount`. It may be traced.

    Returns:
        Targets shaped like `reward`; 0 where a step is not `valid` or an agent not `active`.

    Example:
        >>> reward, no = jnp.array([[1], [2], [4], [8]]), jnp.zeros((4, 1), bool)
        >>> steps = rp.Trajectory(None, None, reward, no.at[3].set(True), no, None)
        >>> rp.nstep_returns(steps, jnp.full((4, 1), 8.0), n=3, gamma=0.5)[:, 0].tolist()
        [4.0, 6.0, 8.0, 8.0]
    """
    check_int("nstep_returns", "n", n)
    _check_fraction("nstep_returns", "gamma", gamma)
    return _nstep_returns(*_checked("nstep_returns", trajectory, next_value=next_value), gamma, n)


class _ReturnInputs(NamedTuple):
    """The inputs of the recursions: time first, shaped like the reward, zero where not `live`."""

    reward: jax.Array
    discount: jax.Array
    value: jax.Array
    next_value: jax.Array
    lam: jax.Array
    valid: jax.Array
    live: jax.Array  # Valid and active.
    joins_earlier: jax.Array  # It continues the episode of the step before it.
    joins_later: jax.Array  # Its return may include the step after it.


@jax.jit
def _gae(
    trajectory: Trajectory, value: Any, next_value: Any, gamma: Any, lam: Any
) -> tuple[jax.Array, jax.Array]:
    steps = _prepare(trajectory, value, next_value, gamma, lam)

    # Row 0 of a step's result is what it passes to the step before it, row 1 its advantage.
    def recur(step: _ReturnInputs, later: jax.Array, joined: jax.Array) -> jax.Array:
        ahead = step.next_value + jnp.where(joined, later[0], 0)
        advantage = step.reward + step.discount * ahead - step.value
        return jnp.stack([step.lam * advantage, advantage])

    advantage, axis = _scan_back(recur, steps, rows=2), _time_axis(trajectory)
    return advantage.swapaxes(0, axis), (advantage + steps.value).swapaxes(0, axis)


@partial(jax.jit, static_argnums=3)
def _nstep_returns(trajectory: Trajectory, next_value: Any, gamma: Any, n: int) -> jax.Array:
    steps = _prepare(trajectory, next_value, next_value, gamma, lam=1)

    # Row k of a step's result is its (k + 1)-step target, built on row k - 1 of the next step's.
    def recur(step: _ReturnInputs, later: jax.Array, joined: jax.Array) -> jax.Array:
        own = step.next_value[None]
        ahead = jnp.concatenate([own, jnp.where(joined[None], later[:-1], own)])
        return step.reward[None] + step.discount[None] * ahead

    rows = max(1, min(n, len(steps.reward)))
    return _scan_back(recur, steps, rows).swapaxes(0, _time_axis(trajectory))


def _scan_back(
    recur: Callable[[_ReturnInputs, jax.Array, jax.Array], jax.Array],
    steps: _ReturnInputs,
    rows: int,
) -> jax.Array:
    """Runs `recur(step, result of the next valid step, whether they join)` backwards in time.

    A step's result is `[rows, N, ...]`. Its last row is returned, as `[T, N, ...]`.
    """

    def body(carry: tuple[Any, Any], step: _ReturnInputs) -> tuple[tuple[Any, Any], jax.Array]:
        later, later_joins = carry
        result = recur(step, later, later_joins & step.joins_later)
        later = jnp.where(step.valid[None], result, later)
        later_joins = jnp.where(step.valid, step.joins_earlier, later_joins)
        return (later, later_joins), jnp.where(step.live, result[-1], 0)

    # Made from the inputs, so that the carry is sharded, and varies under shard_map, as they do.
    like = varying_zeros_like(sum(x.astype(steps.reward.dtype).sum(axis=0) for x in steps))
    start = jnp.broadcast_to(like, (rows, *like.shape)), like.astype(bool)
    return jax.lax.scan(body, start, steps, reverse=True)[1]


def _time_axis(trajectory: Trajectory) -> int:
    # Under vmap, one row of a batch-major trajectory has only its time axis left.
    return 0 if trajectory.time_major or trajectory.terminated.ndim == 1 else 1


def _prepare(
    trajectory: Trajectory, value: Any, next_value: Any, gamma: Any, lam: Any
) -> _ReturnInputs:
    shape = trajectory.reward.shape
    is_double = any(x.dtype == jnp.float64 for x in (trajectory.reward, value, next_value))
    real = jnp.float64 if is_double else jnp.float32

    def broadcast(x: Any, dtype: Any, default: bool = True) -> jax.Array:
        x = jnp.asarray(default if x is None else x).astype(dtype)
        # Adding zeros gives it the reward's shape and, on a mesh, its sharding.
        x = x.reshape(x.shape + (1,) * (len(shape) - x.ndim))
        x = x + jnp.zeros_like(trajectory.reward, dtype)
        return x.swapaxes(0, _time_axis(trajectory))

    valid = broadcast(trajectory.valid, bool)
    live = valid & broadcast(trajectory.active, bool)
    gamma, env_discount = jnp.asarray(gamma, real), broadcast(trajectory.env_discount, real)
    bootstraps = live & ~broadcast(trajectory.terminated, bool) & (gamma * env_discount != 0)
    # Selected rather than multiplied by zero: a masked value may be NaN.
    return _ReturnInputs(
        reward=jnp.where(live, broadcast(trajectory.reward, real), 0),
        discount=gamma * jnp.where(bootstraps, env_discount, 0),
        value=jnp.where(live, broadcast(value, real), 0),
        next_value=jnp.where(bootstraps, broadcast(next_value, real), 0),
        lam=jnp.where(live, broadcast(lam, real), 0),
        valid=valid,
        live=live,
        joins_earlier=live & ~broadcast(trajectory.first, bool, default=False),
        joins_later=bootstraps & ~broadcast(trajectory.truncated, bool),
    )


def _check_fraction(where: str, name: str, value: Any) -> None:
    if not isinstance(value, jax.Array | np.ndarray):
        check_float(where, name, value, high=1)
    elif value.ndim:
        raise TypeError(
            f"{where}: {name} must be one number, but has shape {value.shape}. "
            "A discount that differs by step goes in trajectory.env_discount."
        )
    check_range(where, name, value, 0.0, 1)


def _checked(where: str, trajectory: Trajectory, **values: ArrayLike) -> tuple[Any, ...]:
    """Checks the shapes. Returns the fields of `trajectory` that returns need, then `values`."""
    if not isinstance(trajectory, Trajectory):
        raise TypeError(
            f"{where}: expected a Trajectory, but got a {type(trajectory).__name__}. Pass what "
            "Collector.collect returns, or batch.data of a sampled sequence."
        )
    required = ("reward", "terminated", "truncated")
    for name, x in {**{name: getattr(trajectory, name) for name in required}, **values}.items():
        if x is None or isinstance(x, dict):
            raise TypeError(f"{where}: {name} must be an array, but is a {type(x).__name__}.")
    fields = {
        name: as_array(getattr(trajectory, name))
        for name in (*required, "valid", "first", "active", "env_discount")
        if getattr(trajectory, name) is not None
    }
    flags, reward = fields["terminated"].shape, fields["reward"].shape
    if not flags or reward[: len(flags)] != flags:
        raise ValueError(
            f"{where}: trajectory.reward has shape {reward} and trajectory.terminated {flags}, "
            "but both must start with the same time and env axes. Only reward may have more."
        )
    allowed = {"reward": [reward], "active": [flags, reward], "env_discount": [(), flags, reward]}
    for name, x in fields.items():
        shapes = dict.fromkeys(allowed.get(name, [flags]))
        if x.shape not in shapes:
            raise ValueError(
                f"{where}: trajectory.{name} has shape {x.shape}, but must be "
                f"{' or '.join(map(str, shapes))}, to go with terminated and reward. Reshape it."
            )
    arrays = {name: as_array(x) for name, x in values.items()}
    for name, x in arrays.items():
        if x.shape != reward:
            raise ValueError(
                f"{where}: {name} has shape {x.shape}, but must be shaped like trajectory.reward, "
                f"{reward}: one value per step, in the same layout. Drop a critic's last axis "
                "with [..., 0]; share a team's value among its agents with jnp.broadcast_to."
            )
    bare = Trajectory(None, None, next_obs=None, time_major=trajectory.time_major, **fields)
    return bare, *arrays.values()
