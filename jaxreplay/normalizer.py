"""`Normalizer`: running statistics of each element of a pytree."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jax.typing import ArrayLike

from jaxreplay.backend.bits import expand, zero_unless
from jaxreplay.backend.devices import allowing_transfers
from jaxreplay.records import PyTree
from jaxreplay.validation.arguments import mask_from_host
from jaxreplay.validation.schema import ordered_like

_LEAST_STD = 1e-8
"""An element that varies less, or by less than the spacing of floats at its mean, is constant."""


class _Rounding(NamedTuple):
    """What rounding took from the values of these names. Without it, small updates would vanish."""

    count: Any
    mean: PyTree
    std: PyTree
    not_finite: PyTree


class Normalizer(struct.PyTreeNode):
    """The statistics of each element of a pytree, such as an observation, over all seen so far.

    It is a pytree, so it can be a scan's carry, or part of a policy's parameters. It stays accurate
    in float32, with a large mean and over billions of updates.

    Attributes:
        count: `[]` float32. The values seen of each element, `not_finite` ones included.
        mean: Like the example, in float32, or in float64 for a leaf of that type.
        std: Likewise: the standard deviation, as `np.std` gives it.
        min: Likewise. It is infinite until a value is seen, as is `max`.
        not_finite: Likewise. How many NaNs and infinities were left out.

    Example:
        >>> normalizer = rp.Normalizer.init(jnp.zeros(2))
        >>> normalizer = normalizer.update(jnp.array([[1.0, 5.0], [5.0, 5.0]]))
        >>> normalizer.mean.tolist(), normalizer.std.tolist()
        ([3.0, 5.0], [2.0, 0.0])
        >>> normalizer.normalize(jnp.array([7.0, 6.0])).tolist()
        [2.0, 1.0]
    """

    count: Any
    mean: PyTree
    std: PyTree
    min: PyTree
    max: PyTree
    not_finite: PyTree = None
    _rounding: Any = struct.field(default=None, repr=False)

    @classmethod
    def init(cls, example: PyTree) -> Normalizer:
        """Returns one that has seen nothing, from a value without batch axes, or its shapes."""
        if not jax.tree.leaves(example):
            raise ValueError("Normalizer.init: the example holds no arrays. Pass one value.")

        def full(value: float) -> PyTree:
            return jax.tree.map(lambda x: jnp.full(np.shape(x), value, _float_type(x)), example)

        with allowing_transfers():
            count = functools.partial(jnp.zeros, (), jnp.float32)
            rounding = _Rounding(count(), full(0), full(0), full(0))
            return cls(count(), full(0), full(0), full(np.inf), full(-np.inf), full(0), rounding)

    def update(
        self, x: PyTree, mask: ArrayLike | None = None, axis_name: str | None = None
    ) -> Normalizer:
        """Returns the statistics with `x` included.

        Args:
            x: Like the example, with any leading axes, which all its leaves share.
            mask: Bools for those axes, or for the first of them. False leaves a value out.
            axis_name: In your own `pmap` or `shard_map`, includes the `x` of all devices.
        """
        x, mask = self._checked("update", x), mask_from_host("update", "mask", mask)
        pairs = zip(jax.tree.leaves(x), jax.tree.leaves(self.mean), strict=True)
        leads = sorted({a.shape[: a.ndim - np.ndim(b)] for a, b in pairs})
        if len(leads) > 1:
            raise ValueError(
                f"update: the leaves of x have the leading axes {leads[0]} and {leads[1]}, but "
                "must all have the same. Give each its own Normalizer."
            )
        if mask is not None and mask.shape != leads[0][: mask.ndim]:
            raise ValueError(
                f"update: mask has shape {mask.shape}, but x has the leading axes {leads[0]}. Give "
                "it those, or the first of them."
            )
        with allowing_transfers():
            return _updated(self, x, mask, leads[0], axis_name)  # type: ignore[no-any-return]

    def normalize(self, x: PyTree) -> PyTree:
        """Returns `(x - mean) / std`, for any leading axes. A constant element is divided by 1."""
        with allowing_transfers():
            return _rescaled(self, self._checked("normalize", x), inverse=False)

    def denormalize(self, x: PyTree) -> PyTree:
        """Undoes `normalize`."""
        with allowing_transfers():
            return _rescaled(self, self._checked("denormalize", x), inverse=True)

    def _checked(self, where: str, x: PyTree) -> PyTree:
        """Returns `x` with arrays as its leaves, or raises if they are not like the example's."""
        paths = jax.tree.leaves_with_path(self.mean)
        structure: Any = jax.tree.structure(self.mean)
        try:
            leaves = structure.flatten_up_to(ordered_like(self.mean, x))
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"{where}: x has the structure {jax.tree.structure(x)}, but this Normalizer is for "
                f"{structure}. Pass the same part of each record as you gave to init()."
            ) from error
        leaves = [a if isinstance(a, jax.Array) else np.array(a) for a in leaves]
        for (path, mean), leaf in zip(paths, leaves, strict=True):
            if leaf.dtype == object or leaf.shape[leaf.ndim - np.ndim(mean) :] != np.shape(mean):
                raise ValueError(
                    f"{where}: x{jax.tree_util.keystr(path)} is {leaf.dtype} of shape {leaf.shape}"
                    f", but must be numbers whose shape ends in the example's, {np.shape(mean)}."
                )
        # A window's fields may differ by their time axis. Anything more is another kind of value.
        leading = {
            jax.tree_util.keystr(path): leaf.ndim - np.ndim(mean)
            for (path, mean), leaf in zip(paths, leaves, strict=True)
        }
        for name, axes in leading.items():
            if axes > min(leading.values()) + 1:
                raise ValueError(
                    f"{where}: x{name} has {axes} axes before the example's shape, but another "
                    f"leaf has {min(leading.values())}. If it holds pictures that were stored as "
                    "frame numbers, leave it out of the Normalizer."
                )
        return structure.unflatten(leaves)


def _float_type(x: Any) -> Any:
    dtype = jax.dtypes.canonicalize_dtype(getattr(x, "dtype", np.float32))
    return np.float64 if dtype == np.float64 else np.float32


def _rounding_of(normalizer: Normalizer) -> _Rounding:
    """One that was built from known statistics has none."""
    values = _Rounding(normalizer.count, normalizer.mean, normalizer.std, normalizer.mean)
    return normalizer._rounding or jax.tree.map(jnp.zeros_like, values)  # type: ignore[no-any-return]


@functools.partial(jax.jit, static_argnames="inverse")
def _rescaled(normalizer: Normalizer, x: PyTree, inverse: bool) -> PyTree:
    def rescaled(x: Array, *statistics: Array) -> Array:
        mean, rounding, std = (jnp.broadcast_to(y, x.shape) for y in statistics)
        least = jnp.maximum(jnp.finfo(mean.dtype).eps * jnp.abs(mean), _LEAST_STD)
        x, scale = x.astype(mean.dtype), jnp.where(std < least, 1, std)
        return x * scale + rounding + mean if inverse else (x - mean - rounding) / scale

    return jax.tree.map(rescaled, x, normalizer.mean, _rounding_of(normalizer).mean, normalizer.std)


class _Sum(NamedTuple):
    """A number with about twice the digits of one float."""

    value: Array
    rounding: Array


class _Statistics(NamedTuple):
    """Those of one leaf."""

    mean: _Sum
    std: _Sum
    not_finite: _Sum
    min: Array
    max: Array


@functools.partial(jax.jit, static_argnums=(3, 4))
def _updated(
    old: Normalizer, x: PyTree, mask: Array | None, lead: tuple[int, ...], axis_name: Any
) -> Normalizer:
    def overall(join: Any, value: Array) -> Array:
        return value if axis_name is None else join(value, axis_name)

    given, rounding = jnp.ones(lead, bool), _rounding_of(old)
    if mask is not None:
        given &= expand(mask != 0, given)
    rows = overall(lax.psum, given.sum(dtype=jnp.int32))
    count = _exact_sum(old.count, rows.astype(jnp.float32) + rounding.count)

    left_out = rounding.not_finite if old.not_finite is None else old.not_finite
    sums = (old.mean, rounding.mean), (old.std, rounding.std), (left_out, rounding.not_finite)
    before = jax.tree.map(
        lambda *y: _Statistics(_Sum(*y[:2]), _Sum(*y[2:4]), _Sum(*y[4:6]), *y[6:]),
        *(tree for pair in sums for tree in pair),
        old.min,
        old.max,
    )
    after = jax.tree.map(functools.partial(_with_values, given, rows, count, overall), x, before)

    def of_each(get: Callable[[_Statistics], Array]) -> PyTree:
        return jax.tree.map(lambda _, found: get(found), x, after)

    rounding = _Rounding(
        count.rounding,
        of_each(lambda y: y.mean.rounding),
        of_each(lambda y: y.std.rounding),
        of_each(lambda y: y.not_finite.rounding),
    )
    # One that was built from known statistics keeps its structure, as a scan's carry must.
    return Normalizer(
        count.value,
        of_each(lambda y: y.mean.value),
        of_each(lambda y: y.std.value),
        of_each(lambda y: y.min),
        of_each(lambda y: y.max),
        None if old.not_finite is None else of_each(lambda y: y.not_finite.value),
        None if old._rounding is None else rounding,
    )


def _with_values(
    given: Array,
    rows: Array,
    count: _Sum,
    overall: Callable[..., Array],
    x: Array,
    old: _Statistics,
) -> _Statistics:
    """Adds the `rows` values of one leaf that are `given`, which `count` includes."""
    (mean, mean_rounding), (std, std_rounding) = old.mean, old.std
    x, axes = lax.stop_gradient(x).astype(mean.dtype), tuple(range(given.ndim))
    counted = expand(given, x) & jnp.isfinite(x)
    number = overall(lax.psum, counted.sum(axes, jnp.int32))
    left_out = (rows - number).astype(mean.dtype) + old.not_finite.rounding
    not_finite, number = _exact_sum(old.not_finite.value, left_out), number.astype(mean.dtype)
    total = sum(a.astype(mean.dtype) - b for a, b in zip(count, not_finite, strict=True))

    low = overall(lax.pmin, jnp.where(counted, x, np.inf).min(axes, initial=np.inf))
    high = overall(lax.pmax, jnp.where(counted, x, -np.inf).max(axes, initial=-np.inf))
    low, high = jnp.minimum(old.min, low), jnp.maximum(old.max, high)

    def average(values: Array) -> Array:
        return overall(lax.psum, zero_unless(counted, values).sum(axes)) / jnp.maximum(number, 1)

    # The batch's mean is `rough + rest`, which keeps digits that one float cannot.
    rough = average(x)
    centred = x - jnp.broadcast_to(rough, x.shape)
    rest = average(centred)
    variance = average(jnp.square(centred - jnp.broadcast_to(rest, x.shape)))

    weight, gap = number / jnp.maximum(total, 1), (rough - mean) + (rest - mean_rounding)
    spread = variance + (1 - weight) * gap * gap
    direct = jnp.sqrt((1 - weight) * std * std + weight * spread)
    growth = zero_unless(direct + std > 0, weight * (spread - std * std) / (direct + std))
    # Start from the side that weighs more, and add a small change to it.
    is_most = weight > 0.5
    new_mean = _exact_sum(
        jnp.where(is_most, rough, mean),
        jnp.where(is_most, rest - (1 - weight) * gap, weight * gap + mean_rounding),
    )
    new_std = _exact_sum(
        jnp.where(is_most, direct, std), jnp.where(is_most, 0, growth + std_rounding)
    )
    new_std = _Sum(*(zero_unless(low != high, y) for y in new_std))
    return _Statistics(new_mean, new_std, not_finite, low, high)


def _exact_sum(a: Array, b: Array) -> _Sum:
    """`a + b` as it is rounded, and what that left out: Knuth's two-sum."""
    total = a + b
    of_b = total - a
    return _Sum(total, (a - (total - of_b)) + (b - of_b))
