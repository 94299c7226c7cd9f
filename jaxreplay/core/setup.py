"""`Setup`: the static settings that every call takes, among them where the state lives."""

import dataclasses
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, Sharding
from jax.sharding import PartitionSpec as P

from jaxreplay.backend.fusing import MOST_SERIAL_BYTES, cost_of_rows
from jaxreplay.backend.memory import default_device
from jaxreplay.backend.tracing import is_eager
from jaxreplay.backend.versions import no_mesh, reshard
from jaxreplay.core.eviction import EarlyEvictionWatch
from jaxreplay.core.state import Kind, State, StateSettings, describe_room, pool_of, require_usable
from jaxreplay.records import PyTree
from jaxreplay.samplers.base import Pool, Sampler
from jaxreplay.validation.arguments import require_eager
from jaxreplay.validation.schema import Schema
from jaxreplay.views.base import View
from jaxreplay.views.sequences import Episodes

_RIGHT_LOOP = """\
    batches = buffer.sample(state, key, (K, B))
    learner, errors = jitted_learn(learner, batches)
    state = buffer.update_priorities(state, batches.index, errors)"""


@dataclasses.dataclass(frozen=True)
class OnDevice:
    """Where `Buffer.on` keeps a state."""

    device: Any
    batches_to: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.device, jax.Device):
            raise TypeError(
                f"on: device is {self.device!r}, but must be one JAX device, such as "
                'jax.devices("cpu")[0].'
            )
        if not isinstance(self.batches_to, jax.Device | Sharding | None):
            raise TypeError(
                f"on: batches_to is {self.batches_to!r}, but must be a JAX device or a sharding, "
                "such as jax.devices()[0]."
            )

    def require_runs_here(self, where: str) -> None:
        """Raises under a trace, unless nothing says that the program is for another device."""
        if is_eager() or (default_device() == self.device == (self.batches_to or self.device)):
            return
        raise TypeError(
            f"{where}: this buffer lives on {self.device}, so it cannot be called inside a jit, "
            "scan or vmap that runs elsewhere. Call it from Python, and pass its batches to your "
            f"jitted function:\n{_RIGHT_LOOP}\nFor a function that runs on {self.device}, use the "
            "buffer as it was before on(), which takes the same state."
        )

    def require_placed(self, where: str, state: State) -> None:
        """Raises unless a call with this state would run on the device."""
        self.require_runs_here(where)
        cursors = state.store.cursors
        if not is_eager() or isinstance(cursors, jax.ShapeDtypeStruct):
            return
        # JAX would move a state that is not committed to the default device.
        if not (getattr(cursors, "committed", False) and cursors.devices() == {self.device}):
            raise ValueError(
                f"{where}: this state is not committed to {self.device}, where the buffer lives. "
                "Use its init(), or state = jax.device_put(state, device), which copies nothing "
                "that is there already."
            )

    def run(self, call: Callable[..., Any], *args: Any, changes: bool) -> Any:
        """Runs an eager call, which returns the state if it `changes` it. A folder overrides it."""
        return call(*args)

    def deliver(self, where: str, rows: PyTree) -> PyTree:
        """Starts to move a call's result to `batches_to`."""
        if self.batches_to is None or not is_eager():
            return rows
        if isinstance(self.batches_to, NamedSharding):
            for shape in {x.shape for x in jax.tree.leaves(rows)}:
                self._require_divides(where, shape)
        return jax.device_put(rows, self.batches_to)

    def _require_divides(self, where: str, shape: tuple[int, ...]) -> None:
        try:
            self.batches_to.check_compatible_aval(shape)
            self.batches_to.shard_shape(shape)
        except ValueError as error:
            raise ValueError(
                f"{where}: the result has a leaf of shape {shape}, which batches_to="
                f"{self.batches_to} cannot split. Its axes are those of batch_size or of the "
                "index: (K, B) goes with PartitionSpec(None, axis), and a B that divides among "
                "the devices."
            ) from error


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


Rows = TypeVar("Rows")


@dataclass(frozen=True)
class Setup:
    """The static first argument of every call. Equal ones share their compilations."""

    view: View
    sampler: Sampler
    num_envs: int
    """Over all shards."""
    steps_per_env: int
    donate: bool
    skip_oldest: int = 0
    kind: Kind = Kind.BUFFER
    mesh_axis: MeshAxis | None = None
    on_device: OnDevice | None = None
    in_serial_program: bool = False
    """The calls are traced for a `SERIAL` program, which fusing them would only slow down."""

    def __hash__(self) -> int:
        # Every eager call hashes it. Those that differ only in their parts still compare unequal.
        return hash((self.num_envs, self.steps_per_env, self.skip_oldest))

    def state_settings(self, schema: Schema) -> StateSettings:
        return StateSettings.of(schema, self.view, self.sampler, self.skip_oldest, self.kind)

    @functools.cached_property
    def eviction_watch(self) -> EarlyEvictionWatch:
        return EarlyEvictionWatch()

    @functools.cached_property
    def for_serial_program(self) -> "Setup":
        """The same settings and `eviction_watch`, but `in_serial_program`."""
        serial = dataclasses.replace(self, in_serial_program=True)
        vars(serial)["eviction_watch"] = self.eviction_watch
        return serial

    @property
    def steps_needed_to_sample(self) -> int:
        """How many steps an env must hold, so that the view can be sampled at one of them."""
        rule = self.view.starts
        span = 2 * self.view.max_length if isinstance(self.view, Episodes) else rule.length
        return span + rule.stride - 1 + self.skip_oldest

    def per_shard(self, where: str, name: str, number: int) -> int:
        """Returns each shard's part of `number`, or raises if it does not divide."""
        return number if self.mesh_axis is None else self.mesh_axis.divide(where, name, number)

    def pool(self, state: State, axis_name: Any = None) -> Pool:
        """What the buffer's own sampler sees."""
        return pool_of(state, self.view.starts, self.skip_oldest, axis_name)

    def check_state(self, where: str, state: State) -> Schema:
        """Raises unless `state` can be used here, and returns its schema. Each call does this."""
        require_usable(where, state)
        if (placement := self.mesh_axis or self.on_device) is not None:
            placement.require_placed(where, state)
        return state.store.layout.schema

    def check_state_on_host(self, where: str, state: State) -> Schema:
        """Does the checks of `check_state` and `require_own`, for a call that cannot be traced."""
        schema = self.check_state(where, state)
        self.require_own(where, state)
        require_eager(where)
        return schema

    def require_own(self, where: str, state: State) -> None:
        """Raises unless `state` was made with settings like these, JAX's 64-bit mode among them."""
        schema = state.store.layout.schema
        schema.require_representable(where)
        held = state.store.num_envs, state.store.layout.capacity
        own = self.num_envs, self.steps_per_env
        if held != own and state.settings.kind is self.kind:
            problem = f"is for {describe_room(state, *held)}, not {describe_room(state, *own)}"
        elif difference := state.settings.mismatch_with(self.state_settings(schema)):
            problem = f"was made for {difference}"
        else:
            return
        raise ValueError(
            f"{where}: this state {problem}. Use it with the object whose init() made it."
        )

    def outside_any_mesh(self) -> AbstractContextManager[Any]:
        """Hides any mesh that is set, if the state lives on a device of its own."""
        return no_mesh() if self.on_device and is_eager() else nullcontext()

    def is_best_serial(self, steps: float, schema: Schema) -> bool:
        """Whether an eager call that reads or writes so many steps should run on one thread."""
        if self.mesh_axis is not None or cost_of_rows(steps, schema.nbytes) > MOST_SERIAL_BYTES:
            return False
        return (
            self.on_device.device.platform if self.on_device else jax.default_backend()
        ) == "cpu"

    def deliver(self, where: str, rows: Rows) -> Rows:
        """Sends a result that has a row per step to where the batches go."""
        return rows if self.on_device is None else self.on_device.deliver(where, rows)
