"""`MeshAxis`: the devices that a sharded buffer's envs are split across."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxreplay.backend.versions import reshard
from jaxreplay.core.state import State
from jaxreplay.records import PyTree


@dataclasses.dataclass(frozen=True)
class MeshAxis:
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

    @property
    def sharding(self) -> NamedSharding:
        """How each array of a state is placed."""
        return NamedSharding(self.mesh, P(self.axis_name))

    def divide(self, where: str, name: str, number: int) -> int:
        """Returns each shard's part of `number`, or raises."""
        if number % self.size:
            raise ValueError(
                f"{where}: {name} is {number}, which does not divide among the {self.size} "
                f"devices of mesh axis {self.axis_name!r}. Make it a multiple of {self.size}."
            )
        return number // self.size

    def require_placed(self, where: str, state: State) -> None:
        """Raises if the state's arrays lie elsewhere than along this axis."""
        cursors = state.store.cursors
        if isinstance(cursors, jax.core.Tracer) or not isinstance(cursors, jax.Array):
            return
        if getattr(cursors.sharding, "mesh", None) != self.mesh or not (
            cursors.sharding.is_equivalent_to(self.sharding, cursors.ndim)
        ):
            raise ValueError(
                f"{where}: this state is placed as {cursors.sharding}, not on this buffer's mesh. "
                "Use its init(), or move the state with "
                f"jax.device_put(state, NamedSharding(mesh, PartitionSpec({self.axis_name!r})))."
            )

    def move_onto_mesh(self, args: PyTree) -> PyTree:
        """Moves onto the mesh whatever is committed to other devices."""

        def move(x: Any) -> Any:
            if isinstance(x, jax.core.Tracer) or not isinstance(x, jax.Array):
                return x
            if not x.committed or getattr(x.sharding, "mesh", None) == self.mesh:
                return x
            return jax.device_put(x, NamedSharding(self.mesh, P()))

        return jax.tree.map(move, args)

    def shard_map(
        self, local: Callable[..., Any], args: tuple[Any, ...], specs: Any, out: Any
    ) -> Any:
        """Runs `local` on each device, once `args` are sharded as an Explicit mesh insists."""
        types = dict(zip(self.mesh.axis_names, self.mesh.axis_types, strict=True))
        if AxisType.Explicit in types.values():

            def place(spec: P, tree: PyTree) -> PyTree:
                spec = spec if types[self.axis_name] == AxisType.Explicit else P()
                return reshard(tree, NamedSharding(self.mesh, spec))

            args = jax.tree.map(place, specs, args, is_leaf=lambda x: isinstance(x, P))
        return jax.shard_map(local, mesh=self.mesh, in_specs=specs, out_specs=out)(*args)
