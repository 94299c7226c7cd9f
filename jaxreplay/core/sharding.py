"""The operations of a buffer whose envs are split across devices: each in a `shard_map`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from jaxreplay.backend.bits import from_bits, to_bits, zero_unless
from jaxreplay.backend.random import key_of_device
from jaxreplay.backend.reductions import count
from jaxreplay.core.mesh_axis import MeshAxis
from jaxreplay.core.operations import Operations, Reader, Request
from jaxreplay.core.row_axes import find_row_axes
from jaxreplay.core.state import State
from jaxreplay.records import Batch, Index, PyTree
from jaxreplay.samplers.base import has_state
from jaxreplay.storage.layout import Layout
from jaxreplay.validation.records import AddArguments
from jaxreplay.views import View, window_of


@dataclasses.dataclass(frozen=True)
class ShardedOperations:
    """The methods of `Operations`, on global arrays and global env numbers."""

    one_device: Operations
    mesh_axis: MeshAxis

    @property
    def _axis(self) -> str:
        return self.mesh_axis.axis_name

    def _along(self, dimension: int) -> P:
        return P(*[None] * dimension, self._axis)

    def _on_each_shard(
        self, local: Callable[..., Any], state: State, args: Any, specs: Any, out: Any
    ) -> Any:
        return self.mesh_axis.shard_map(local, (state, *args), (self._along(0), *specs), out)

    def _first_env(self, shard: State) -> Array:
        return lax.axis_index(self._axis) * shard.store.num_envs

    def _renumbered(self, index: Any, by: Array) -> Any:
        return None if index is None else index.replace(env=index.env + by)

    def _refuse_axis_name(self, axis_name: Any) -> None:
        if axis_name is not None:
            raise ValueError(
                "axis_name= is for an unsharded buffer inside your own pmap or shard_map. "
                "A sharded buffer is global already: leave it out."
            )

    def init(self, varying: Array | None, *, layout: Layout, num_envs: int) -> State:
        envs = num_envs // self.mesh_axis.size
        local = functools.partial(self.one_device.init, None, layout=layout, num_envs=envs)
        return self.mesh_axis.shard_map(local, (), (), self._along(0))

    def add(
        self, state: State, given: AddArguments, *, time_axis: int | None, axis_name: Any
    ) -> State:
        self._refuse_axis_name(axis_name)

        def local(shard: State, given: AddArguments) -> State:
            if given.env_ids is not None:
                ids = given.env_ids - self._first_env(shard)
                mine = (ids >= 0) & (ids < shard.store.num_envs)
                # The first shard counts the ids that are nobody's.
                unknown = (given.env_ids < 0) | (given.env_ids >= state.store.num_envs)
                mine |= unknown & (lax.axis_index(self._axis) == 0)
                lead = given.leaves[0].shape[: 1 if time_axis is None else 2]
                mine = mine if time_axis is None else jnp.expand_dims(mine, time_axis)
                masks = given.masks | {"on this shard": jnp.broadcast_to(mine, lead)}
                given = given._replace(env_ids=ids, masks=masks)
            return self.one_device.add(shard, given, time_axis=time_axis, axis_name=self._axis)

        spec = self._along(int(time_axis == 0)) if given.env_ids is None else P()
        return self._on_each_shard(local, state, (given,), (spec,), self._along(0))

    def sample(self, state: State, *args: Any, request: Request) -> tuple[Batch, Array]:
        self._refuse_axis_name(request.axis_name)
        rows = self.mesh_axis.divide("sample", "batch_size", request.shape[-1])
        request = request._replace(shape=(*request.shape[:-1], rows), axis_name=self._axis)

        def local(shard: State, *args: Any) -> tuple[Batch, Array]:
            batch, spare = self.one_device.sample(shard, *args, request=request)
            batch = batch.replace(index=self._renumbered(batch.index, self._first_env(shard)))
            return batch, lax.pmax(spare, self._axis)

        axes = find_row_axes("sample", self.one_device, state, request.view, args[-1], (rows,))
        out = self._batch_spec(axes, request.view, len(request.shape) - 1), P()
        return self._on_each_shard(local, state, args, (P(),) * len(args), out)

    def _batch_spec(self, axes: PyTree, view: View, batch_axes: int = 0) -> Batch:
        """How a batch is split along its first axis of rows, which follows `batch_axes` others."""
        rows: Any = self._along(batch_axes)
        data = jax.tree.map(lambda found: self._along(batch_axes + found.places[0]), axes)
        return Batch(data, rows, rows, rows, rows, window_of(view))

    def _row_specs(self, index: Index, args: tuple[Any, ...], local: bool) -> tuple[Any, bool]:
        """How to hand out per-row arguments: each shard its own rows, or all rows to all."""
        local = local and bool(index.shape) and index.shape[0] % self.mesh_axis.size == 0
        return jax.tree.map(lambda x: self._along(0) if local and x.ndim else P(), args), local

    def _from_owners(self, tree: PyTree) -> PyTree:
        """Joins the shards' rows, bit for bit, where all but the owner's are zero."""
        return jax.tree.map(lambda x: from_bits(lax.psum(to_bits(x), self._axis), x.dtype), tree)

    def read(self, state: State, index: Index, *args: Any, view: View, local: bool) -> Batch:
        specs, local = self._row_specs(index, (index, *args), local)
        axes = find_row_axes("read", self.one_device, state, view, args[-1], index.shape)

        def read(shard: State, index: Index, other: Any, options: Any) -> Batch:
            first = self._first_env(shard)
            here = self._renumbered(index, -first), self._renumbered(other, -first)
            batch = self.one_device.read(shard, *here, options, view=view)
            if local:
                return batch.replace(index=self._renumbered(batch.index, first))
            # A view of the user's need not give zeros for a step that is not held.
            owner = jnp.clip(index.env // shard.store.num_envs, 0, self.mesh_axis.size - 1)
            mine = owner == lax.axis_index(self._axis)
            rows = jax.tree.map(lambda found, x: found.zero_unless(mine, x), axes, batch.data)
            valid, weight = batch.valid & mine, zero_unless(mine, batch.weight)
            batch = batch.replace(data=rows, valid=valid, weight=weight)
            return self._batch_from_owners(batch, index)

        out = self._batch_spec(axes, view) if local else P()
        return self._on_each_shard(read, state, (index, *args), specs, out)

    def _batch_from_owners(self, batch: Batch, index: Index) -> Batch:
        # The positions agree everywhere. Going through the shards keeps a later write in order.
        position = lax.pmax(batch.index.position, self._axis)
        data, weight, valid = self._from_owners((batch.data, batch.weight, batch.valid))
        return Batch(
            data, Index(index.env, position), jnp.ones_like(weight), weight, valid, batch.window
        )

    def read_all(self, state: State, env_ids: Array | None, **static: Any) -> Batch:
        axis = int(static["time_major"])

        def local(shard: State, ids: Array | None) -> Batch:
            first = self._first_env(shard)
            batch = self.one_device.read_all(shard, None if ids is None else ids - first, **static)
            if ids is None:
                return batch.replace(index=self._renumbered(batch.index, first))
            mine = (batch.index.env >= 0) & (batch.index.env < shard.store.num_envs)
            batch = batch.replace(
                index=batch.index.replace(position=zero_unless(mine, batch.index.position))
            )
            env = jnp.broadcast_to(jnp.expand_dims(ids, 1 - axis), mine.shape)
            return self._batch_from_owners(batch, Index(env, None))

        out = self._along(axis) if env_ids is None else P()
        return self._on_each_shard(local, state, (env_ids,), (P(),), out)

    def inspect(self, state: State, index: Index, *, reader: Reader) -> PyTree:
        def local(shard: State, index: Index) -> PyTree:
            here = self._renumbered(index, -self._first_env(shard))
            return self._from_owners(self.one_device.inspect(shard, here, reader=reader))

        return self._on_each_shard(local, state, (index,), (P(),), P())

    def _change_rows(
        self, method: Callable[..., State], state: State, args: Any, local: bool
    ) -> State:
        """Runs `method(shard, index, values, mask)` where the steps are."""
        specs, local = self._row_specs(args[0], args, local)

        def change(shard: State, index: Index, values: Any, mask: Array | None) -> State:
            here = self._renumbered(index, -self._first_env(shard))
            shard = method(shard, here, values, mask)
            if not local:
                return shard
            foreign = (here.env < 0) | (here.env >= shard.store.num_envs)
            foreign &= (index.env >= 0) & (index.env < state.store.num_envs)
            foreign = foreign if mask is None else foreign & mask
            return shard.replace(store=shard.store.with_fault("foreign_indices", count(foreign)))

        return self._on_each_shard(change, state, args, specs, self._along(0))

    def write(self, state: State, *args: Any, local: bool) -> State:
        return self._change_rows(self.one_device.write, state, args, local)

    def update_priorities(self, state: State, *args: Any, axis_name: Any, local: bool) -> State:
        self._refuse_axis_name(axis_name)
        if not has_state(self.one_device.sampler):
            return state
        update = functools.partial(self.one_device.update_priorities, axis_name=self._axis)
        return self._change_rows(update, state, args, local)

    def future(
        self, state: State, index: Index, key: Array, *args: Any, clip: bool, local: bool
    ) -> Index:
        specs, local = self._row_specs(index, (index, *args), local)

        def future(shard: State, key: Array, index: Index, *args: Any) -> Index:
            here = self._renumbered(index, -self._first_env(shard))
            if local:
                key = key_of_device(key, self._axis)
            later = self.one_device.future(shard, here, key, *args, clip=clip)
            offset = later.position - index.position
            if not local:
                return index.shift(lax.psum(offset, self._axis))
            mine = (here.env >= 0) & (here.env < shard.store.num_envs)
            return index.shift(offset).replace(env=jnp.where(mine, index.env, -1))

        out = self._along(0) if local else P()
        return self._on_each_shard(future, state, (key, index, *args), (P(), *specs), out)

    def after(self, state: State, batches: tuple[Batch, ...]) -> State:
        def specs(batch: Batch) -> Batch:
            """Each shard waits for its own rows, which need not travel."""
            rows = batch.valid.shape[0] if batch.valid.ndim else 0
            split = rows and rows % self.mesh_axis.size == 0
            return jax.tree.map(lambda x: self._along(x.shape.index(rows)) if split else P(), batch)

        return self._on_each_shard(
            self.one_device.after, state, (batches,), (tuple(map(specs, batches)),), self._along(0)
        )

    def newest(self, state: State) -> Index:
        def local(shard: State) -> Index:
            return self._renumbered(self.one_device.newest(shard), self._first_env(shard))

        return self._on_each_shard(local, state, (), (), self._along(0))

    def sizes(self, state: State) -> Array:
        return self._on_each_shard(self.one_device.sizes, state, (), (), self._along(0))

    def can_sample(self, state: State, min_size: Any, *, axis_name: Any) -> Array:
        self._refuse_axis_name(axis_name)
        local = functools.partial(self.one_device.can_sample, axis_name=self._axis)
        return self._on_each_shard(local, state, (min_size,), (P(),), P())

    def clear_faults(self, state: State) -> State:
        return self._on_each_shard(self.one_device.clear_faults, state, (), (), self._along(0))

    def clear(self, state: State) -> State:
        return self._on_each_shard(self.one_device.clear, state, (), (), self._along(0))
