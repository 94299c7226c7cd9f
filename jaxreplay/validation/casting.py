"""Casts that refuse to change a value: on the host by the values, on the device by the dtypes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def to_stored(
    name: str, array: np.ndarray, dtype: Any, fix: str | None = None, exact: bool = False
) -> np.ndarray:
    """Returns a copy of `array` as `dtype`. Every value from the host is cast here.

    If a value would change, it raises and suggests `fix`. A float `dtype` may round values, unless
    `exact`, but never makes a finite one infinite.
    """
    with np.errstate(invalid="ignore", over="ignore"):
        cast = array.astype(dtype)
        if exact or not jnp.issubdtype(dtype, jnp.floating):
            changed = (cast.astype(array.dtype) != array) | ((cast < 0) != (array < 0))
            lost = changed & ((cast == cast) | (array == array))  # NaN may stay NaN.
        elif (finite := np.isfinite(cast)).all():
            return cast
        else:
            lost = np.isfinite(array) & ~finite
    if lost.any():
        raise ValueError(
            f"{name} holds {array[lost].flat[0]}, which does not fit {np.dtype(dtype)}. "
            f"{fix or _how_to_widen(dtype)}"
        )
    return cast


def cast_host_value(where: str, name: str, value: Any, dtype: Any, flag: bool = False) -> Any:
    """A host value as a private NumPy array of `dtype`. A JAX array passes through.

    It is a copy because JAX may read it later, when the env has already reused its own.
    """
    if isinstance(value, jax.Array):
        return value
    if type(value) is np.ndarray and value.dtype == dtype:
        return value.copy()
    if isinstance(value, list | tuple) and any(isinstance(x, jax.Array) for x in value):
        return jnp.asarray(value)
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
        if not (loose or _always_fits(jax.dtypes.canonicalize_dtype(array.dtype), dtype)):
            raise _wrong_dtype(where, name, array.dtype, dtype)
    fix = "Flags are bools, or 0 and 1." if flag else None
    return to_stored(f"{where}: {name}", array, dtype, fix, exact=not floating)


def _how_to_widen(dtype: Any) -> str:
    if np.dtype(dtype).itemsize < 4 or jax.config.jax_enable_x64:  # type: ignore[attr-defined]
        return "Use a wider dtype in the example."
    return (
        'For 64 bits, call jax.config.update("jax_enable_x64", True), and use them in the example.'
    )


def cast_device_value(where: str, name: str, value: Array, dtype: Any) -> Array:
    """A traced `value` as `dtype`, if its own dtype guarantees that nothing is lost."""
    # A Python scalar that passed through the caller's jit has a weak type.
    weak = getattr(value, "weak_type", False) and np.dtype(dtype).itemsize >= 4
    if not jnp.issubdtype(dtype, jnp.floating):
        weak &= jnp.issubdtype(value.dtype, jnp.integer) and _always_fits(np.int32, dtype)
    if not (weak or _always_fits(value.dtype, dtype)):
        raise _wrong_dtype(where, name, value.dtype, dtype)
    return jnp.asarray(value).astype(dtype)


def _always_fits(source: Any, target: Any) -> bool:
    if jnp.issubdtype(source, jnp.integer) and jnp.issubdtype(target, jnp.floating):
        return bool(jnp.iinfo(source).bits <= jnp.finfo(target).nmant + 1)
    return bool(np.can_cast(source, target, "safe"))


def _wrong_dtype(where: str, name: str, came: Any, expected: Any) -> TypeError:
    return TypeError(
        f"{where}: {name} has dtype {came}, but this buffer stores {np.dtype(expected)}, which "
        "cannot hold it exactly. Cast it, or change the example given to init()."
    )
