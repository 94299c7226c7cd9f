"""An engine whose envs are split across a mesh axis: each call is the local one in `shard_map`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxreplay.backend.bits import from_bits, to_bits, zero_unless
from jaxreplay.backend.random import key_of_device
from jaxreplay.backend.reductions import count
from jaxreplay.drawing import Request
from jaxreplay.engine import Engine
from jaxreplay.records import Batch, Index, PyTree
from jaxreplay.state import State
from jaxreplay.storage.intake import AddArguments
from jaxreplay.storage.layout import Layout
from jaxreplay.views import View


@dataclasses.dataclass(frozen=True)
class Placement:
    """The mesh axis that a buffer's envs are split across."""

    mesh: Mesh
    axis_name: str

    def __post_init__(self) -> None:
        if not isinstance(self.mesh, Mesh):
            raise TypeError(f"shard: mesh is {self.mesh!r}, but must be a jax.sharding.Mesh.")
        if self.axis_name not in self.mesh.axis_names:
            raise ValueError(
                f"shard: the mesh has no axis {self.axis_name!r}. Its axes: {self.mesh.axis_names}."
            )

    @property
    def size(self) -> int:
        return self.mesh.shape[self.axis_name]

    def divide(self, where: str, name: str, number: int) -> int:
        """Each shard's part of `number`."""
        if number % self.size:
            raise ValueError(
                f"{where}: {name} is {number}, which does not divide among the {self.size} "
                f"devices of mesh axis {self.axis_name!r}. Make it a multiple of {self.size}."
            )
        return number // self.size

    def require_state(self, where: str, state: State) -> None:
        cursors = state.store.cursors
        if isinstance(cursors, jax.core.Tracer) or not isinstance(cursors, jax.Array):
            return
        wanted = NamedSharding(self.mesh, P(self.axis_name))
        if getattr(cursors.sharding, "mesh", None) != self.mesh or not (
            cursors.sharding.is_equivalent_to(wanted, cursors.ndim)
        ):
            raise ValueError(
                f"{where}: this state is placed as {cursors.sharding}, not on this buffer's mesh. "
                "Use its init(), or move the state with "
                f"jax.device_put(state, NamedSharding(mesh, PartitionSpec({self.axis_name!r})))."
            )

    def bring(self, args: PyTree) -> PyTree:
        """Moves onto the mesh whatever is committed to other devices."""

        def move(x: Any) -> Any:
            if isinstance(x, jax.core.Tracer) or not isinstance(x, jax.Array):
                return x
            if not x.committed or getattr(x.sharding, "mesh", None) == self.mesh:
                return x
            return jax.device_put(x, NamedSharding(self.mesh, P()))

        return jax.tree.map(move, args)

    def map(self, local: Callable[..., Any], args: tuple[Any, ...], specs: Any, out: Any) -> Any:
        """`shard_map`, first giving `args` the shardings that an Explicit mesh insists on."""
        types = dict(zip(self.mesh.axis_names, self.mesh.axis_types, strict=True))
        if AxisType.Explicit in types.values():

            def place(spec: P, tree: PyTree) -> PyTree:
                spec = spec if types[self.axis_name] == AxisType.Explicit else P()
                return jax.sharding.reshard(tree, NamedSharding(self.mesh, spec))

            args = jax.tree.map(place, specs, args, is_leaf=lambda x: isinstance(x, P))
        return jax.shard_map(local, mesh=self.mesh, in_specs=specs, out_specs=out)(*args)


@dataclasses.dataclass(frozen=True)
class ShardedEngine:
    """The methods of `Engine`, on global arrays and global env numbers."""

    engine: Engine
    placement: Placement

    @property
    def _axis(self) -> str:
        return self.placement.axis_name

    def _along(self, dimension: int) -> P:
        return P(*[None] * dimension, self._axis)

    def _run(self, local: Callable[..., Any], state: State, args: Any, specs: Any, out: Any) -> Any:
        return self.placement.map(local, (state, *args), (self._along(0), *specs), out)

    def _first_env(self, shard: State) -> Array:
        return lax.axis_index(self._axis) * shard.store.num_envs

    def _moved(self, index: Any, by: Array) -> Any:
        return None if index is None else index.replace(env=index.env + by)

    def _refuse(self, axis_name: Any) -> None:
        if axis_name is not None:
            raise ValueError(
                "axis_name= is for an unsharded buffer inside your own pmap or shard_map. "
                "A sharded buffer is global already: leave it out."
            )

    def init(self, anchor: None, *, layout: Layout, num_envs: int) -> State:
        envs = num_envs // self.placement.size
        local = functools.partial(self.engine.init, None, layout=layout, num_envs=envs)
        return self.placement.map(local, (), (), self._along(0))

    def add(
        self, state: State, given: AddArguments, *, time_axis: int | None, axis_name: Any
    ) -> State:
        self._refuse(axis_name)

        def local(shard: State, given: AddArguments) -> State:
            if given.env_ids is not None:
                ids = given.env_ids - self._first_env(shard)
                mine = (ids >= 0) & (ids < shard.store.num_envs)
                # The first shard counts the ids that are nobody's.
                unknown = (given.env_ids < 0) | (given.env_ids >= state.store.num_envs)
                mine |= unknown & (lax.axis_index(self._axis) == 0)
                lead = given.leaves[0].shape[: 1 if time_axis is None else 2]
                mine = mine if time_axis is None else jnp.expand_dims(mine, time_axis)
                masks = (*given.masks, jnp.broadcast_to(mine, lead))
                given = given._replace(env_ids=ids, masks=masks)
            return self.engine.add(shard, given, time_axis=time_axis, axis_name=self._axis)

        spec = self._along(int(time_axis == 0)) if given.env_ids is None else P()
        return self._run(local, state, (given,), (spec,), self._along(0))

    def sample(self, state: State, *args: Any, request: Request) -> tuple[Batch, Array]:
        self._refuse(request.axis_name)
        rows = self.placement.divide("sample", "batch_size", request.batch_size)
        request = request._replace(batch_size=rows, axis_name=self._axis)

        def local(shard: State, *args: Any) -> tuple[Batch, Array]:
            batch, drawn = self.engine.sample(shard, *args, request=request)
            batch = batch.replace(index=self._moved(batch.index, self._first_env(shard)))
            return batch, lax.psum(drawn.astype(jnp.int32), self._axis) > 0

        out = self._batch_spec(request.view), P()
        return self._run(local, state, args, (P(),) * len(args), out)

    def _batch_spec(self, view: View) -> Batch:
        rows: Any = self._along(0)
        data = self._along(1) if getattr(view, "time_major", False) else rows
        return Batch(data, rows, rows, rows, rows)

    def _row_specs(self, index: Index, args: tuple[Any, ...], local: bool) -> tuple[Any, bool]:
        """How to hand out per-row arguments: each shard its own rows, or all rows to all."""
        local = local and bool(index.shape) and index.shape[0] % self.placement.size == 0
        return jax.tree.map(lambda x: self._along(0) if local and x.ndim else P(), args), local

    def _summed(self, tree: PyTree) -> PyTree:
        """Joins the shards' rows, bit for bit, where all but the owner's are zero."""
        return jax.tree.map(lambda x: from_bits(lax.psum(to_bits(x), self._axis), x.dtype), tree)

    def read(self, state: State, index: Index, *args: Any, view: View, local: bool) -> Batch:
        specs, local = self._row_specs(index, (index, *args), local)

        def read(shard: State, index: Index, other: Any, options: Any) -> Batch:
            first = self._first_env(shard)
            here = self._moved(index, -first), self._moved(other, -first)
            batch = self.engine.read(shard, *here, options, view=view)
            if local:
                return batch.replace(index=self._moved(batch.index, first))
            return self._joined(batch, index)

        out = self._batch_spec(view) if local else P()
        return self._run(read, state, (index, *args), specs, out)

    def _joined(self, batch: Batch, index: Index) -> Batch:
        # The positions agree everywhere. Going through the shards keeps a later write in order.
        position = lax.pmax(batch.index.position, self._axis)
        data, weight, valid = self._summed((batch.data, batch.weight, batch.valid))
        return Batch(data, Index(index.env, position), jnp.ones_like(weight), weight, valid)

    def read_all(self, state: State, env_ids: Array | None, **static: Any) -> Batch:
        axis = int(static["time_major"])

        def local(shard: State, ids: Array | None) -> Batch:
            first = self._first_env(shard)
            batch = self.engine.read_all(shard, None if ids is None else ids - first, **static)
            if ids is None:
                return batch.replace(index=self._moved(batch.index, first))
            mine = (batch.index.env >= 0) & (batch.index.env < shard.store.num_envs)
            batch = batch.replace(
                index=batch.index.replace(position=zero_unless(mine, batch.index.position))
            )
            env = jnp.broadcast_to(jnp.expand_dims(ids, 1 - axis), mine.shape)
            return self._joined(batch, Index(env, None))

        out = self._along(axis) if env_ids is None else P()
        return self._run(local, state, (env_ids,), (P(),), out)

    def _change(self, method: Callable[..., State], state: State, args: Any, local: bool) -> State:
        """Runs `method(shard, index, values, mask)` where the steps are."""
        specs, local = self._row_specs(args[0], args, local)

        def change(shard: State, index: Index, values: Any, mask: Array | None) -> State:
            here = self._moved(index, -self._first_env(shard))
            shard = method(shard, here, values, mask)
            if not local:
                return shard
            foreign = (here.env < 0) | (here.env >= shard.store.num_envs)
            foreign &= (index.env >= 0) & (index.env < state.store.num_envs)
            foreign = foreign if mask is None else foreign & mask.astype(bool)
            return shard.replace(store=shard.store.with_fault("foreign_indices", count(foreign)))

        return self._run(change, state, args, specs, self._along(0))

    def write(self, state: State, *args: Any, local: bool) -> State:
        return self._change(self.engine.write, state, args, local)

    def update_priorities(self, state: State, *args: Any, axis_name: Any, local: bool) -> State:
        self._refuse(axis_name)
        if state.priorities is None:
            return state
        update = functools.partial(self.engine.update_priorities, axis_name=self._axis)
        return self._change(update, state, args, local)

    def future(self, state: State, index: Index, key: Array, *args: Any, local: bool) -> Index:
        specs, local = self._row_specs(index, (index, *args), local)

        def future(shard: State, key: Array, index: Index, *args: Any) -> Index:
            here = self._moved(index, -self._first_env(shard))
            if local:
                key = key_of_device(key, self._axis)
            offset = self.engine.future(shard, here, key, *args).position - index.position
            if not local:
                return index.shift(lax.psum(offset, self._axis))
            mine = (here.env >= 0) & (here.env < shard.store.num_envs)
            return index.shift(offset).replace(env=jnp.where(mine, index.env, -1))

        out = self._along(0) if local else P()
        return self._run(future, state, (key, index, *args), (P(), *specs), out)

    def after(self, state: State, batches: tuple[Batch, ...]) -> State:
        def specs(batch: Batch) -> Batch:
            """Each shard waits for its own rows, which need not travel."""
            rows = batch.valid.shape[0] if batch.valid.ndim else 0
            split = rows and rows % self.placement.size == 0
            return jax.tree.map(lambda x: self._along(x.shape.index(rows)) if split else P(), batch)

        return self._run(
            self.engine.after, state, (batches,), (tuple(map(specs, batches)),), self._along(0)
        )

    def newest(self, state: State) -> Index:
        def local(shard: State) -> Index:
            return self._moved(self.engine.newest(shard), self._first_env(shard))

        return self._run(local, state, (), (), self._along(0))

    def sizes(self, state: State) -> Array:
        return self._run(self.engine.sizes, state, (), (), self._along(0))

    def can_sample(self, state: State, min_size: Any, *, axis_name: Any) -> Array:
        self._refuse(axis_name)
        local = functools.partial(self.engine.can_sample, axis_name=self._axis)
        return self._run(local, state, (min_size,), (P(),), P())

    def clear(self, state: State) -> State:
        return self._run(self.engine.clear, state, (), (), self._along(0))
