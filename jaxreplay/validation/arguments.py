"""Checks of keys, indices, masks and priorities, and of what users' samplers and views return.

A `*_from_host` function runs on every call, since it looks at the values of lists and NumPy arrays.
It lets JAX arrays through. A `check_*` function looks at shapes and dtypes, and runs while tracing.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.backend.tracing import is_eager
from jaxreplay.records import Index, MixedIndex, PyTree
from jaxreplay.validation.casting import cast_host_value
from jaxreplay.validation.settings import check_range

_FIX_FOR_AN_EXTRA_AXIS = {
    "add": "For steps with a time axis, use extend().",
    "write": "To write along sequences, pass the batch itself: write(state, batch, fields).",
    "update_priorities": "A sequence has one priority: reduce over time, as with max(axis=1).",
    "set_drawable": (
        "To reach along sequences, pass index[:, None].shift(jnp.arange(length)), with "
        "mask=batch.data.valid so that padding does not reach the next episode."
    ),
}


def require_eager(where: str) -> None:
    if not is_eager():
        raise TypeError(
            f"{where}: this call runs on the host and needs the state's values. Call it outside "
            "jit, scan, vmap and pmap."
        )


def key_from_host(where: str, key: Any) -> Any:
    if not isinstance(key, jax.Array):
        check_key(where, key)
    return key


def integers_from_host(where: str, name: str, value: Any) -> Any:
    """Env ids, positions or offsets, as int32 unless they are on a device."""
    if isinstance(value, jax.Array):
        return value
    array = value if hasattr(value, "dtype") else _as_array(value)
    _require_integers(where, name, array)
    return cast_host_value(where, name, array if array.size else array.astype(np.int32), np.int32)


def env_ids_from_host(where: str, env_ids: Any) -> Any:
    return None if env_ids is None else integers_from_host(where, "env_ids", env_ids)


def index_from_host(where: str, name: str, index: Any) -> Index:
    if not isinstance(index, Index):
        raise TypeError(
            f"{where}: {name} is a {type(index).__name__}, but must be an rp.Index, "
            "such as batch.index."
        )
    if isinstance(index.env, jax.Array) and isinstance(index.position, jax.Array):
        return index
    return index.replace(
        env=integers_from_host(where, f"{name}.env", index.env),
        position=integers_from_host(where, f"{name}.position", index.position),
    )


def mask_from_host(where: str, name: str, mask: Any) -> Any:
    return None if mask is None else cast_host_value(where, name, mask, bool, flag=True)


def priority_from_host(priority: Any) -> Any:
    """Priorities as float32, in which a finite one, however huge, stays finite."""
    if priority is None or isinstance(priority, jax.Array):
        return priority
    if isinstance(array := _as_array(priority), jax.Array):
        return array
    limit, wide = np.finfo(np.float32).max, array.astype(np.float64)
    return np.where(np.isfinite(wide), np.clip(wide, -limit, limit), wide).astype(np.float32)


def fraction_from_host(where: str, name: str, value: Any) -> Any:
    """An option such as `gamma`, which must lie from 0 to 1."""
    check_range(where, name, value, 0, 1)
    return value if isinstance(value, jax.Array) else np.array(value)


def count_from_host(where: str, name: str, value: Any) -> Any:
    """A number of steps, from 0."""
    value = integers_from_host(where, name, value)
    check_range(where, name, value, 0)
    return value


def as_array(x: Any) -> Any:
    """What a `jit` takes. `jnp.asarray` is slower than a small call, even for an array."""
    return x if isinstance(x, jax.Array) or type(x) is np.ndarray else jnp.asarray(x)


def check_key(where: str, key: Any) -> None:
    dtype = getattr(key, "dtype", None)
    typed = dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
    if not (key.ndim == 0 if typed else dtype == np.uint32 and key.ndim == 1):
        came = repr(key) if dtype is None else f"an array of {dtype} with shape {key.shape}"
        raise TypeError(f"{where}: key is {came}, but must be one key, as from jax.random.key(0).")


def check_integers(where: str, name: str, array: Any) -> Any:
    """Returns the array as int32."""
    if array is None:
        return None
    _require_integers(where, name, array)
    return array.astype(np.int32)


def check_env_ids(where: str, env_ids: Any) -> Any:
    """Returns them as a vector of int32."""
    if env_ids is not None and env_ids.ndim != 1:
        raise ValueError(
            f"{where}: env_ids has shape {env_ids.shape}, but must have one axis, "
            "with the env of each row."
        )
    return check_integers(where, "env_ids", env_ids)


def check_index(where: str, name: str, index: Index) -> Index:
    """Returns it as two int32 arrays of one shape."""
    env = check_integers(where, f"{name}.env", index.env)
    position = check_integers(where, f"{name}.position", index.position)
    try:
        return type(index)(*jnp.broadcast_arrays(env, position))
    except ValueError as error:
        raise ValueError(
            f"{where}: {name}.env has shape {env.shape} and {name}.position {position.shape}, "
            "which do not broadcast."
        ) from error


def check_index_pair(where: str, index: Index, other: Index) -> tuple[Index, Index]:
    """Returns the two, broadcast to one shape."""
    try:
        np.broadcast_shapes(index.shape, other.shape)
    except ValueError as error:
        raise ValueError(
            f"{where}: indices of shapes {index.shape} and {other.shape} do not broadcast. "
            "Add an axis, as in index[:, None]."
        ) from error
    env, position, *others = jnp.broadcast_arrays(*jax.tree.leaves((index, other)))
    return type(index)(env, position), Index(*others)


def require_mask_if_mixed(where: str, index: Index, mask: Any) -> None:
    """Raises if rows that `mix` took from another state could change this one."""
    if isinstance(index, MixedIndex) and mask is None:
        raise ValueError(
            f"{where}: these rows come from mix(), so some may name steps of another buffer, but "
            "no mask was given. With `batch, source = rp.mix(...)`, pass mask=source == i, where "
            "i is the place of this buffer's batch in that call. If all rows are of this state, "
            "pass mask=True."
        )


def check_options(where: str, shape: tuple[int, ...], **options: Any) -> None:
    """Raises unless each option is None, a scalar, or one per row of `shape`."""
    check_integers(where, "horizon", options.get("horizon"))
    for name, value in options.items():
        if value is not None and value.shape not in ((), shape):
            rows = f", or one per row with shape {shape}" if shape else ""
            raise ValueError(
                f"{where}: {name} has shape {value.shape}, but must be a scalar{rows}."
            )


def check_per_row(where: str, name: str, value: Any, rows: tuple[int, ...]) -> Any:
    """Returns a mask or priority with one entry per row. A scalar stands for all of them."""
    if value is None:
        return None
    if value.shape == ():
        return broadcast(value, rows)
    check_shape(where, name, value, rows, (), "one per row,")
    return value


def check_shape(
    where: str, name: str, value: Any, rows: tuple[int, ...], shape: tuple[int, ...], axes: str
) -> None:
    """Raises unless `value` is `[*rows, *shape]`. `axes` says in words what `rows` is."""
    if value.shape != rows + shape:
        fix = "Reshape it, or change the example given to init()." if shape else "Reshape it."
        if value.shape in (shape, rows[1:] + shape):
            fix = "Add the missing leading axis, as with x[None]."
        elif value.ndim == len(rows + shape) + 1 and value.shape[-1:] != (1,):
            fix = _FIX_FOR_AN_EXTRA_AXIS.get(where, fix)
        raise ValueError(
            f"{where}: {name} has shape {value.shape}, but must have shape {rows + shape}: "
            f"{axes} of {shape}. {fix}"
        )


def broadcast(scalar: Any, shape: tuple[int, ...]) -> Any:
    """`broadcast_to`, which leaves a host value on the host."""
    return (jnp if isinstance(scalar, jax.Array) else np).broadcast_to(scalar, shape)


def _require_integers(where: str, name: str, array: Any) -> None:
    if array.size and not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{where}: {name} has dtype {array.dtype}, but must be integers.")


def _as_array(value: Any) -> Any:
    on_device = any(isinstance(x, jax.Array) for x in jax.tree.leaves(value))
    return jnp.asarray(value) if on_device else np.asarray(value)


class Contract(NamedTuple):
    """Checks what one method of a sampler or a view returned, in the public call `where`."""

    where: str
    owner: Any
    method: str

    def check_rows(self, shape: tuple[int, ...], **arrays: Any) -> None:
        """Raises unless each of the arrays has this shape."""
        for name, array in arrays.items():
            with self._blaming(f"{name} as {_types(array)}", f"an array of shape {shape}"):
                chex.assert_shape([array], shape)

    def check_draw(self, draw: Any, batch_size: int) -> None:
        """Raises unless it is a `Draw` of `batch_size` rows."""
        if not isinstance(getattr(draw, "index", None), Index):
            wanted = "rp.custom.Draw(index, probability), with an rp.Index from the pool"
            raise self._broken(f"a {type(draw).__name__} of {_types(draw)}", wanted)
        rows = {"index.env": draw.index.env, "index.position": draw.index.position}
        self.check_rows((batch_size,), **rows, probability=draw.probability)
        if draw.mass is not None:
            self.check_rows((), mass=jnp.asarray(draw.mass))

    def check_data_and_valid(self, result: Any, shape: tuple[int, ...]) -> tuple[PyTree, Any]:
        """Returns a view's data and which rows are valid, where a scalar array stands for all."""
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise self._broken(_types(result), "a pair: the data, and which rows are valid")
        data, valid = result
        valid = jnp.broadcast_to(valid, shape) if getattr(valid, "shape", None) == () else valid
        self.check_rows(shape, valid=valid)
        return data, valid

    def check_envs_lead(self, one_env: PyTree, state: PyTree, num_envs: int) -> None:
        """Raises unless `state` is `num_envs` times `one_env` along each leaf's first axis."""
        came = f"{_types(state)} for {num_envs} envs"
        wanted = "arrays of numbers, with the envs along their first axis, such as [num_envs, ...]"
        with self._blaming(came, wanted):
            tiled = jax.tree.map(lambda x: jnp.asarray(x).repeat(num_envs, 0), one_env)
            chex.assert_trees_all_equal_shapes_and_dtypes(state, tiled)
        if any(jnp.issubdtype(x.dtype, jax.dtypes.prng_key) for x in jax.tree.leaves(state)):
            raise self._broken(came, wanted)

    def check_like(self, returned: PyTree, state: PyTree) -> PyTree:
        """Returns the state that a hook gave, if it has the shapes and dtypes of the old one."""
        with self._blaming(_types(returned), f"the state, as {_types(state)}"):
            chex.assert_trees_all_equal_shapes_and_dtypes(returned, state)
        return returned

    @contextlib.contextmanager
    def _blaming(self, came: str, wanted: str) -> Iterator[None]:
        try:
            yield
        except (AssertionError, AttributeError, TypeError, ValueError) as error:
            raise self._broken(came, wanted) from error

    def _broken(self, came: str, wanted: str) -> ValueError:
        return ValueError(
            f"{self.where}: {type(self.owner).__name__}.{self.method} returned {came}, but must "
            f"return {wanted}."
        )


def _types(tree: PyTree) -> str:
    """Such as `float32[4, 8]`, for each leaf."""
    names = [
        f"{x.dtype}{list(x.shape)}" if hasattr(x, "dtype") else repr(x)
        for x in jax.tree.leaves(tree)
    ]
    return ", ".join(names) or "None"
