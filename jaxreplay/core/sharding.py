"""The kinds of a call's arguments and results: how each is checked, and split among shards."""

import dataclasses
import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from jaxreplay.backend.bits import from_bits, to_bits, zero_unless
from jaxreplay.backend.random import key_of_device
from jaxreplay.backend.reductions import count
from jaxreplay.core.setup import MeshAxis
from jaxreplay.core.state import State
from jaxreplay.records import Batch, Index, PyTree
from jaxreplay.storage.steps import locate
from jaxreplay.validation import arguments, records
from jaxreplay.validation.records import AddArguments
from jaxreplay.validation.schema import Schema
from jaxreplay.views.base import View, read_view
from jaxreplay.views.spans import span_read_by, window_of


class Site(NamedTuple):
    """What the checks of one call's arguments need to know."""

    where: str
    schema: Schema
    num_envs: int
    static: dict[str, Any]
    rows: tuple[int, ...] = ()
    """The shape of the call's index."""


class Split(enum.Enum):
    """What each shard gets of an argument."""

    WHOLE = "all of it"
    BY_ROW = "all rows of the index, or with `local` its own"
    BY_ENV = "the steps of its envs, or with `env_ids` all of them"
    BY_BATCH = "the rows that it sampled"


class Argument(NamedTuple):
    """A kind of argument that is not static."""

    split: Split
    from_host: Callable[[str, str, Any], Any] | None = None
    """`(where, name, value)`: checks a list or a NumPy array at every call, and copies it."""
    check: Callable[[Site, str, Any], Any] | None = None
    """Checks its shapes while the call is traced, and returns it as the call takes it."""


class Result(enum.Enum):
    """How the shards' results are joined. Any `Index` in them then names global envs."""

    BY_ENV = "a state, or arrays that the envs lead"
    SAME = "what is equal on all shards, as after a `psum` over `axis_name`"
    BY_ROW = "arrays that the axes of the index lead. Each row comes from the shard that holds it"
    READ = "likewise, a `Batch` that was read through the static `view`"
    SAMPLED = "a `Batch` of which each shard sampled a part, as the static `request` asks"
    GLOBAL = "the function is not run on each shard, but once, on global arrays"


def _check_key(site: Site, name: str, key: Any) -> Any:
    arguments.check_key(site.where, key)
    return key


def _check_option(site: Site, name: str, value: Any) -> Any:
    arguments.check_options(site.where, site.rows, **{name: value})
    return value


def _check_options(site: Site, name: str, options: dict[str, Any]) -> dict[str, Any]:
    arguments.check_options(site.where, site.rows, **options)
    return options


WHOLE = Argument(Split.WHOLE)
KEY = Argument(Split.WHOLE, lambda where, _, key: arguments.key_from_host(where, key), _check_key)
INDEX = Argument(
    Split.BY_ROW,
    arguments.index_from_host,
    lambda site, name, index: arguments.check_index(site.where, name, index),
)
"""It reaches the function as two int32 arrays of one shape. Two of them are broadcast together."""
MASK = Argument(
    Split.BY_ROW,
    arguments.mask_from_host,
    lambda site, name, x: arguments.check_per_row(site.where, name, x.astype(bool), site.rows),
)
"""A bool for each row of the index. A scalar is broadcast."""
FLAGS = Argument(Split.WHOLE, arguments.mask_from_host)
"""Bools whose shape the function checks."""
PRIORITY = Argument(
    Split.BY_ROW,
    lambda where, name, priority: arguments.priority_from_host(priority),
    lambda site, name, x: arguments.check_per_row(site.where, name, x, site.rows),
)
FRACTION = Argument(Split.BY_ROW, arguments.fraction_from_host, _check_option)
"""From 0 to 1: a scalar, or one for each row of the index."""
COUNT = Argument(
    Split.BY_ROW,
    arguments.count_from_host,
    lambda site, name, x: _check_option(site, name, arguments.check_integers(site.where, name, x)),
)
"""Likewise, an integer from 0."""
VIEW_OPTIONS = Argument(Split.BY_ROW, check=_check_options)
"""The keywords of `view.read`."""
FIELDS = Argument(
    Split.BY_ROW, check=lambda site, _, x: records.check_fields(site.schema, x, site.rows)
)
"""What `records.fields_from_host` gives."""
STEPS = Argument(
    Split.BY_ENV,
    check=lambda site, _, given: records.check_add_arguments(
        site.schema, site.num_envs, given, site.static["time_axis"]
    ),
)
"""What `records.add_arguments_from_host` gives."""
BATCHES = Argument(Split.BY_BATCH)


@dataclasses.dataclass(frozen=True)
class OnShards:
    """One call, with its checked arguments. Outside it envs have global numbers, inside local."""

    mesh_axis: MeshAxis
    site: Site
    kinds: dict[str, Argument]
    given: dict[str, Any]

    def run(
        self, function: functools.partial[Any], state: State, returns: Result | tuple[Result, ...]
    ) -> Any:
        """Calls `function(shard, **arguments)` in a `shard_map`, and joins the results."""
        if function.keywords.get("axis_name") is not None:
            raise ValueError(
                "axis_name= is for an unsharded buffer inside your own pmap or shard_map. "
                "A sharded buffer is global already: leave it out."
            )
        if "axis_name" in function.keywords:
            function = functools.partial(function, axis_name=self._axis)
        axes = self._row_axes_of_data(state)

        def on_shard(shard: State, given: dict[str, Any]) -> Any:
            own = {name: self._own(self.kinds[name], x) for name, x in given.items()}
            return jax.tree.map(
                lambda kind, x: self._joined(kind, x, given, axes), returns, function(shard, **own)
            )

        specs = {name: self._spec(self.kinds[name].split, x) for name, x in self.given.items()}
        out = jax.tree.map(lambda kind: self._result_spec(kind, axes), returns)
        return self.mesh_axis.shard_map(on_shard, (state, self.given), (self._along(0), specs), out)

    def _spec(self, split: Split, value: Any) -> Any:
        """How an argument is handed out."""
        if split is Split.BY_ENV and value.env_ids is None:
            return self._along(int(self.site.static["time_axis"] == 0))
        if split is Split.BY_ROW and self._local_axis is not None:
            return jax.tree.map(lambda x: self._along(self._local_axis) if x.ndim else P(), value)
        if split is Split.BY_BATCH:
            return tuple(map(self._spec_of_sampled, value))
        return P()

    def _spec_of_sampled(self, batch: Batch) -> Any:
        rows = batch.valid.shape[0] if batch.valid.ndim else 0
        if not rows or rows % self.mesh_axis.size:
            return P()
        return jax.tree.map(lambda x: self._along(x.shape.index(rows)), batch)

    def _own(self, kind: Argument, value: Any) -> Any:
        """An argument as this shard's function takes it."""
        if kind is INDEX:
            return _renumbered(value, -self._first_env())
        if kind is KEY and self._local_axis is not None:
            return key_of_device(value, self._axis)
        if kind.split is Split.BY_ENV and value.env_ids is not None:
            return self._own_steps(value)
        return value

    def _own_steps(self, given: AddArguments) -> AddArguments:
        """Masks the steps of other shards' envs. The first shard counts those of unknown ones."""
        time_axis, mine = self.site.static["time_axis"], self._holds(given.env_ids)
        mine |= ~self._exists(given.env_ids) & (lax.axis_index(self._axis) == 0)
        mine = mine if time_axis is None else jnp.expand_dims(mine, time_axis)
        mine = jnp.broadcast_to(mine, given.leaves[0].shape[: mine.ndim])
        ids = given.env_ids - self._first_env()
        return given._replace(env_ids=ids, masks=given.masks | {"on this shard": mine})

    def _result_spec(self, kind: Result, axes: PyTree) -> Any:
        if kind is Result.BY_ENV:
            return self._along(0)
        if kind is Result.SAMPLED:
            return self._batch_spec(axes, 0, len(self.site.static["request"].shape) - 1)
        if kind is Result.SAME or self._local_axis is None:
            return P()
        if kind is Result.READ:
            return self._batch_spec(axes, self._local_axis)
        return self._along(self._local_axis)

    def _batch_spec(self, axes: PyTree, axis: int, batch_axes: int = 0) -> Batch:
        """Splits a batch along an axis of its rows, which follow `batch_axes` others."""
        rows: Any = self._along(batch_axes + axis)
        data = jax.tree.map(lambda found: self._along(batch_axes + found.places[axis]), axes)
        span = span_read_by(self._view, len(self.site.rows) or 1)
        return Batch(data, rows, rows, rows, rows, window_of(self._view), rows, span)

    def _joined(self, kind: Result, result: Any, given: dict[str, Any], axes: PyTree) -> Any:
        """A shard's result, as `_result_spec` takes it."""
        result, index = _renumbered(result, self._first_env()), given.get("index")
        if index is None or kind is Result.SAME:
            return result
        if self._local_axis is None:
            return result if kind is Result.BY_ENV else self._from_owners(result, index, axes)
        if isinstance(result, State):
            foreign = self._exists(index.env) & ~self._holds(index.env)
            foreign = foreign if given.get("mask") is None else foreign & given["mask"]
            return result.replace(store=result.store.with_fault("foreign_indices", count(foreign)))
        if kind is Result.BY_ROW:
            mine = self._holds(index.env)
            return _map_indices(lambda x: x.replace(env=jnp.where(mine, x.env, -1)), result)
        return result

    def _from_owners(self, result: PyTree, index: Index, axes: PyTree) -> PyTree:
        """Gives all shards each row, bit for bit, as the shard of its env found it."""
        owner = jnp.clip(index.env // self._envs, 0, self.mesh_axis.size - 1)
        mine = owner == lax.axis_index(self._axis)
        if isinstance(result, Batch):
            data = jax.tree.map(lambda found, x: found.zero_unless(mine, x), axes, result.data)
            rest = jax.tree.map(lambda x: zero_unless(mine, x), result.replace(data=None))
            result = rest.replace(data=data)
        else:
            result = jax.tree.map(lambda x: zero_unless(mine, x), result)
        return jax.tree.map(lambda x: from_bits(lax.psum(to_bits(x), self._axis), x.dtype), result)

    def _row_axes_of_data(self, state: State) -> PyTree:
        if self._view is None:
            return None
        where, request = self.site.where, self.site.static.get("request")
        rows = self.site.rows
        if request is not None:
            rows = (self.mesh_axis.divide(where, "batch_size", request.shape[-1]),)
        return _find_row_axes(where, state, self._view, self.given["options"], rows)

    @property
    def _view(self) -> Any:
        static = self.site.static
        return static["request"].view if "request" in static else static.get("view")

    @property
    def _local_axis(self) -> Any:
        """The axis of the index along which each shard has its own rows, or None."""
        rows, axis = self.site.rows, self.site.static.get("local_axis", 0)
        divides = bool(rows) and rows[axis] % self.mesh_axis.size == 0
        return axis if self.site.static.get("local") and divides else None

    @property
    def _axis(self) -> str:
        return self.mesh_axis.axis_name

    @property
    def _envs(self) -> int:
        return self.site.num_envs // self.mesh_axis.size

    def _along(self, dimension: int) -> P:
        return P(*[None] * dimension, self._axis)

    def _first_env(self) -> Array:
        return lax.axis_index(self._axis) * self._envs

    def _holds(self, env: Array) -> Array:
        return (env >= self._first_env()) & (env < self._first_env() + self._envs)

    def _exists(self, env: Array) -> Array:
        return (env >= 0) & (env < self.site.num_envs)


def split_as_sampled(
    mesh_axis: MeshAxis, site: Site, state: State, options: dict[str, Any], batch: Batch
) -> Batch:
    """Gives each shard its part of the rows of a batch for `site`'s request, as `sample` does."""
    shards = OnShards(mesh_axis, site, {}, {"options": options})
    spec = shards._result_spec(Result.SAMPLED, shards._row_axes_of_data(state))  # noqa: SLF001
    return mesh_axis.shard_map(lambda own: own, (batch,), (spec,), spec)  # type: ignore[no-any-return]


def _map_indices(function: Callable[[Index], Index], tree: PyTree) -> PyTree:
    """Applies `function` to each `Index` in a result, but not to those in users' data."""
    if isinstance(tree, Batch):
        return tree.replace(index=function(tree.index))
    if isinstance(tree, tuple):
        return tuple(function(x) if isinstance(x, Index) else x for x in tree)
    return function(tree) if isinstance(tree, Index) else tree


def _renumbered(tree: PyTree, by: Array) -> PyTree:
    return _map_indices(lambda index: index.replace(env=index.env + by), tree)


@dataclasses.dataclass(frozen=True)
class _RowAxes:
    """For each axis of an index, the axis of one leaf of a view's data that runs along it."""

    places: tuple[int, ...]

    def zero_unless(self, mask: Array, leaf: Array) -> Array:
        """Zeroes the rows of `leaf` where `mask`, which has the index's shape, is false."""
        others = [axis for axis in range(leaf.ndim) if axis not in self.places]
        mask = jnp.expand_dims(mask.transpose(np.argsort(self.places).tolist()), others)
        return jnp.where(mask, leaf, jnp.zeros_like(leaf))


def _find_row_axes(
    where: str, state: State, view: View, options: dict[str, Any], shape: tuple[int, ...]
) -> PyTree:
    """`_RowAxes` for each leaf that `view` reads at an index of `shape`.

    It compares the data's shapes with those for an index whose k-th axis is k longer.
    """
    store = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), state.store)
    options = jax.tree.map(lambda x: jax.ShapeDtypeStruct((), x.dtype), options)
    growth = list(range(1, len(shape) + 1))

    def read(store: Any, numbers: Array, options: dict[str, Any]) -> PyTree:
        return read_view(
            where, view, store.layout, locate(store, Index(numbers, numbers)), options
        )[0]

    def data_at(shape: tuple[int, ...]) -> PyTree:
        return jax.eval_shape(read, store, jax.ShapeDtypeStruct(shape, jnp.int32), options)

    def axes(path: Any, leaf: Any, grown: Any) -> _RowAxes:
        changes = [b - a for a, b in zip(leaf.shape, grown.shape, strict=False)]
        if leaf.ndim != grown.ndim or sorted(filter(None, changes)) != growth:
            raise ValueError(
                f"{where}: {type(view).__name__}.read returned data{jax.tree_util.keystr(path)} "
                f"of shape {leaf.shape} for steps of shape {shape}, so the shards' rows cannot be "
                "joined. In a sharded buffer each leaf must have each axis of the steps once, in "
                "any place. Reshape or reduce the batch afterwards."
            )
        return _RowAxes(tuple(map(changes.index, growth)))

    longer = tuple(size + more for size, more in zip(shape, growth, strict=True))
    return jax.tree.map_with_path(axes, data_at(shape), data_at(longer))
