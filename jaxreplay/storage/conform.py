"""Checks what callers pass against the schema, and gives it the stored dtypes.

The checks read only shapes and dtypes, so they cost nothing once a call is compiled. Values on the
host are the exception: `from_host` looks at them on every call.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay.records import Index, PyTree
from jaxreplay.storage.schema import FLAGS, Leaf, Schema, plain_keys

_WRITABLE = ("action", "reward", "extras")
_EXTRA_AXIS = {
    "add": "For steps with a time axis, use extend().",
    "write": "To write along sequences, pass batch.index[:, None].shift(jnp.arange(length)).",
    "update_priorities": "A sequence has one priority: reduce over time, as with max(axis=1).",
}


def is_flag(schema: Schema, leaf: Leaf) -> bool:
    return schema.episodic and leaf.keys[0] in FLAGS


def record_leaves(where: str, schema: Schema, record: PyTree) -> list[Any]:
    """What `record` has at each of the schema's leaves."""
    try:
        return list(schema.structure.flatten_up_to(record))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{where}: {_mismatch(schema, record)}") from error


def _mismatch(schema: Schema, record: PyTree) -> str:
    stored = [leaf.path for leaf in schema.leaves]
    given = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(record)]
    kind = type(schema.example())
    if type(record) is not kind and len(stored) > 1:
        problem = f"the record is a {type(record).__name__}, but this buffer stores {kind.__name__}"
    else:
        parts = [f"record{path} is missing" for path in stored if path not in given]
        parts += [f"record{path} is not stored" for path in given if path not in stored]
        problem = "; ".join(parts) or (
            f"the record's structure is {jax.tree.structure(record)}, not {schema.structure}"
        )
    return f"{problem}. Match the structure of the example given to init(), or change that."


def field_leaves(schema: Schema, fields: PyTree) -> Iterator[tuple[int, Any]]:
    """The leaf number and value of everything in the partial record that `write` was given."""
    allowed = {
        leaf.keys: i
        for i, leaf in enumerate(schema.leaves)
        if not schema.episodic or leaf.keys[0] in _WRITABLE
    }
    pairs = jax.tree.leaves_with_path(
        fields, is_leaf=lambda path, _: plain_keys(path) in allowed, is_leaf_takes_path=True
    )
    for path, value in pairs:
        if plain_keys(path) not in allowed:
            names = ", ".join(f"record{schema.leaves[i].path}" for i in allowed.values())
            raise ValueError(
                f"write: fields{jax.tree_util.keystr(path)} is not a leaf that can be written. "
                f"Those are: {names}."
            )
        yield allowed[plain_keys(path)], value


def from_host(where: str, name: str, value: Any, dtype: Any, flag: bool = False) -> Any:
    """A host value as a private NumPy array of `dtype`. A JAX array passes through.

    It is a copy because JAX may read it later, when the env has already reused its own.
    """
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, list | tuple) and any(isinstance(x, jax.Array) for x in value):
        return jnp.asarray(value)
    if type(value) is np.ndarray and value.dtype == dtype:
        return value.copy()
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{where}: {name} is not a rectangular array: {error}") from error
    floating = jnp.issubdtype(array.dtype, jnp.floating)
    if not (floating or array.dtype.kind in "biu"):
        raise TypeError(f"{where}: {name} is {value!r}, but must be an array of {np.dtype(dtype)}.")
    if floating and not flag:
        # Python floats have no width of their own, and float64 narrows as in JAX.
        loose = not hasattr(value, "dtype") and jnp.issubdtype(dtype, jnp.floating)
        if not (loose or _is_exact(jax.dtypes.canonicalize_dtype(array.dtype), dtype)):
            raise _wrong_dtype(where, name, array.dtype, dtype)
        return array.astype(dtype)
    with np.errstate(invalid="ignore", over="ignore"):
        cast = array.astype(dtype)
        lost = (cast.astype(array.dtype) != array) | ((cast < 0) != (array < 0))
    if lost.any():
        fix = "Flags are bools, or 0 and 1." if flag else "Use a wider dtype in the example."
        raise ValueError(
            f"{where}: {name} holds {array[lost].flat[0]}, which does not fit {np.dtype(dtype)}. "
            + fix
        )
    return cast


def _is_exact(source: Any, target: Any) -> bool:
    if jnp.issubdtype(source, jnp.integer) and jnp.issubdtype(target, jnp.floating):
        return bool(jnp.iinfo(source).bits <= jnp.finfo(target).nmant + 1)
    return bool(np.can_cast(source, target, "safe"))


def _wrong_dtype(where: str, name: str, came: Any, expected: Any) -> TypeError:
    return TypeError(
        f"{where}: {name} has dtype {came}, but this buffer stores {np.dtype(expected)}, which "
        "cannot hold it exactly. Cast it, or change the example given to init()."
    )


def is_scalar(value: Any) -> bool:
    """Whether it is a Python scalar, which stands for every row, or was one before a `jit`."""
    if isinstance(value, jax.core.Tracer):
        return value.ndim == 0 and (value.weak_type or value.dtype == bool)
    return type(value) in (bool, int, float)


def spread(scalar: Any, lead: tuple[int, ...]) -> Any:
    return (jnp if isinstance(scalar, jax.Array) else np).broadcast_to(scalar, lead)


def check_shape(
    where: str, name: str, value: Any, lead: tuple[int, ...], shape: tuple[int, ...], axes: str
) -> None:
    """Raises unless `value` is `[*lead, *shape]`. `axes` says in words what `lead` is."""
    if value.shape != lead + shape:
        fix = "Reshape it, or change the example given to init()." if shape else "Reshape it."
        if value.shape in (shape, lead[1:] + shape):
            fix = "Add the missing leading axis, as with x[None]."
        elif value.ndim == len(lead + shape) + 1 and value.shape[-1:] != (1,):
            fix = _EXTRA_AXIS.get(where, fix)
        raise ValueError(
            f"{where}: {name} has shape {value.shape}, but must have shape {lead + shape}: "
            f"{axes} of {shape}. {fix}"
        )


def cast(where: str, name: str, value: Array, dtype: Any) -> Array:
    """`value` as `dtype`, if nothing is lost."""
    # A Python scalar that passed through the caller's jit has a weak type.
    weak = getattr(value, "weak_type", False) and np.dtype(dtype).itemsize >= 4
    if not jnp.issubdtype(dtype, jnp.floating):
        weak &= jnp.issubdtype(value.dtype, jnp.integer) and _is_exact(np.int32, dtype)
    if not (weak or _is_exact(value.dtype, dtype)):
        raise _wrong_dtype(where, name, value.dtype, dtype)
    return jnp.asarray(value).astype(dtype)


def integers(where: str, name: str, value: Any) -> Any:
    """Env ids, positions or offsets as int32."""
    array = value if hasattr(value, "dtype") else _as_array(value)
    if array.size and not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{where}: {name} has dtype {array.dtype}, but must be integers.")
    if isinstance(array, jax.Array):
        return array if array.dtype == np.int32 else array.astype(np.int32)
    return from_host(where, name, array if array.size else array.astype(np.int32), np.int32)


def _as_array(value: Any) -> Any:
    on_device = any(isinstance(x, jax.Array) for x in jax.tree.leaves(value))
    return jnp.asarray(value) if on_device else np.asarray(value)


def env_ids_of(where: str, env_ids: Any) -> Any:
    env_ids = integers(where, "env_ids", env_ids)
    if env_ids.ndim != 1:
        raise ValueError(
            f"{where}: env_ids has shape {env_ids.shape}, but must have one axis, "
            "with the env of each row."
        )
    return env_ids


def index_of(where: str, name: str, index: Any) -> Index:
    """An `Index` as two int32 arrays of one shape."""
    if not isinstance(index, Index):
        raise TypeError(
            f"{where}: {name} is a {type(index).__name__}, but must be an rp.Index, "
            "such as batch.index."
        )
    env = integers(where, f"{name}.env", index.env)
    position = integers(where, f"{name}.position", index.position)
    if env.shape == position.shape:
        return Index(env, position)
    try:
        return Index(*jnp.broadcast_arrays(env, position))
    except ValueError as error:
        raise ValueError(
            f"{where}: {name}.env has shape {env.shape} and {name}.position {position.shape}, "
            "which do not broadcast."
        ) from error


def per_row(where: str, name: str, value: Any, lead: tuple[int, ...], dtype: Any) -> Any:
    """A mask or priority with one entry per row; a Python scalar stands for all of them."""
    if value is None:
        return None
    if not isinstance(value, jax.Array):
        value = from_host(where, name, value, bool, flag=True) if dtype is bool else _floats(value)
    if value.shape == ():
        return spread(value, lead)
    check_shape(where, name, value, lead, (), "one per row,")
    return value


def _floats(value: Any) -> Any:
    """Host priorities as float32, in which a finite one, however huge, stays finite."""
    if isinstance(value := _as_array(value), jax.Array):
        return value
    limit, wide = np.finfo(np.float32).max, value.astype(np.float64)
    return np.where(np.isfinite(wide), np.clip(wide, -limit, limit), wide).astype(np.float32)
