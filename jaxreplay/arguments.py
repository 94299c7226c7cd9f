"""Checks of the arguments to `Buffer`'s calls that concern its view and sampler."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay import checks
from jaxreplay.drawing import Request
from jaxreplay.engine import Engine
from jaxreplay.records import Index, PyTree
from jaxreplay.samplers import Prioritized
from jaxreplay.storage import conform
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.schema import Schema
from jaxreplay.storage.starts import is_listed
from jaxreplay.views import NStep, View


def check_part(where: str, name: str, value: Any, kinds: Any, example: str) -> None:
    """Raises unless `value` is a view or a sampler that can be a static argument."""
    if not isinstance(value, kinds):
        raise TypeError(f"{where}: {name} is {value!r}, but must be a {name}, such as {example}.")
    try:
        hash(value)
    except TypeError as error:
        raise TypeError(
            f"{where}: {name} {value!r} is not hashable. Make it a @dataclass(frozen=True) of "
            "hashable settings."
        ) from error


def check_fits(where: str, view: View, capacity: int) -> None:
    if view.starts.length > capacity:
        raise ValueError(
            f"{where}: {view} needs {view.starts.length} consecutive steps, but each env holds "
            f"{capacity}, its share of the capacity. Raise the capacity, or shorten the view."
        )


def view_for(where: str, view: View | None, own: View, layout: Layout) -> View:
    if view is not None:
        check_part(where, "view", view, View, "rp.NStep(3)")
        check_fits(where, view, layout.capacity)
    view = own if view is None else view
    if view.needs_episodes and not layout.schema.episodic:
        layout.schema.require_episodes(f"{where}: {view}")
    return view


def view_options(
    where: str, view: View, shape: tuple[int, ...], gamma: Any, horizon: Any
) -> dict[str, Any]:
    """The keywords for `view.read`: scalars, or one per row of `shape`."""
    options = {}
    if gamma is not None:
        options["gamma"] = scalar_or_rows(where, "gamma", gamma, shape, 0, 1)
    if horizon is not None:
        longest = view.n if isinstance(view, NStep) else np.inf
        horizon = conform.integers(where, "horizon", horizon)
        options["horizon"] = scalar_or_rows(where, "horizon", horizon, shape, 1, longest)
    for name in options:
        if not isinstance(view, NStep) and name not in inspect.signature(view.read).parameters:
            raise ValueError(f"{where}: {view} has no use for {name}=. It belongs with rp.NStep.")
    return options


def scalar_or_rows(
    where: str, name: str, value: Any, shape: tuple[int, ...], low: float, high: float = np.inf
) -> Any:
    if value is None:
        return None
    checks.in_range(where, name, value, low, high)
    value = value if isinstance(value, jax.Array) else np.array(value)
    if value.shape not in ((), shape):
        rows = f", or one per row with shape {shape}" if shape else ""
        raise ValueError(f"{where}: {name} has shape {value.shape}, but must be a scalar{rows}.")
    return value


def check_key(where: str, key: Any) -> None:
    dtype = getattr(key, "dtype", None)
    typed = dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
    if not (key.ndim == 0 if typed else dtype == np.uint32 and key.ndim == 1):
        raise TypeError(f"{where}: key is {key!r}, but must be one key, as from jax.random.key(0).")


def check_request(engine: Engine, request: Request, num_envs: int) -> None:
    """Raises for a `sample` that could not be served exactly."""
    rule, own = request.view.starts, engine.view
    prioritized = isinstance(engine.sampler, Prioritized)
    if rule != own.starts and (prioritized or is_listed(rule)):
        raise ValueError(
            f"sample: {request.view} can be drawn at other steps than this buffer's {own}, and "
            "only those are kept up. Make it the buffer's view, or pass batch.index to read()."
        )
    if prioritized and (request.skip_oldest or not request.replace):
        name = "skip_oldest" if request.skip_oldest else "replace=False"
        raise ValueError(f"sample: Prioritized cannot serve {name} exactly. Use rp.Uniform().")
    if request.per_env and request.batch_size % num_envs:
        raise ValueError(
            f"sample: with per_env=True, batch_size {request.batch_size} must be a multiple of "
            f"the {num_envs} envs."
        )


def written_values(schema: Schema, index: Index, fields: PyTree) -> dict[int, Any]:
    """The arrays of `write`'s partial record, by leaf number."""
    values = {}
    for number, given in conform.field_leaves(schema, fields):
        leaf = schema.leaves[number]
        name = f"fields{leaf.path}"
        value = conform.from_host("write", name, given, leaf.dtype)
        if conform.is_scalar(given) and leaf.shape == ():
            value = conform.spread(value, index.shape)
        conform.check_shape("write", name, value, index.shape, leaf.shape, "a row per index")
        values[number] = value
    return values


def broadcast_pair(where: str, index: Index, other: Index) -> tuple[Index, Index]:
    try:
        env, position, *others = jnp.broadcast_arrays(*jax.tree.leaves((index, other)))
    except ValueError as error:
        raise ValueError(
            f"{where}: indices of shapes {index.shape} and {other.shape} do not broadcast. "
            "Add an axis, as in index[:, None]."
        ) from error
    return Index(env, position), Index(*others)
