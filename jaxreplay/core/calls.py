"""The jitted function behind each public call. It checks shapes while it traces, then operates."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import jax
from jax import Array

from jaxreplay.backend.tracing import is_eager
from jaxreplay.backend.transfers import moved_to
from jaxreplay.backend.versions import no_mesh
from jaxreplay.core.mesh_axis import MeshAxis
from jaxreplay.core.on_device import OnDevice
from jaxreplay.core.operations import Operations, Reader, Request
from jaxreplay.core.sharding import ShardedOperations
from jaxreplay.core.state import State, require_usable
from jaxreplay.records import Batch, Index, PyTree
from jaxreplay.samplers.base import has_state
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.starts import has_gaps
from jaxreplay.validation import arguments, records
from jaxreplay.validation.schema import Schema
from jaxreplay.views import View

Method = TypeVar("Method", bound=Callable[..., Any])
Rows = TypeVar("Rows")


def jitted(method: Method, donates: bool = False) -> Method:
    """Jits a method of `Calls`. `self` and the keyword-only arguments are static."""
    static = ("self", *inspect.getfullargspec(method).kwonlyargs)
    keeping = jax.jit(method, static_argnames=static)
    donating = jax.jit(method, static_argnames=static, donate_argnames="state" if donates else ())

    @functools.wraps(method)
    def call(self: "Calls", state: State, *args: Any, **static: Any) -> Any:
        # Under the caller's transformation, only their own donation counts.
        function = donating if donates and self.donate and is_eager() else keeping
        if self.mesh_axis is not None:
            args = self.mesh_axis.move_onto_mesh(args)
        if self.home is None or not is_eager():
            return function(self, state, *args, **static)
        with self.apart_from_learner():
            return function(self, state, *moved_to(self.home.device, args), **static)

    return cast(Method, call)


def jitted_donating(method: Method) -> Method:
    """Like `jitted`, but an eager call reuses the state's memory, unless `donate` is false."""
    return jitted(method, donates=True)


@dataclass(frozen=True)
class Calls:
    """The jitted calls of a buffer or a queue. Equal instances share their compilations."""

    operations: Operations
    num_envs: int
    steps_per_env: int
    donate: bool
    mesh_axis: MeshAxis | None = None
    home: OnDevice | None = None

    def check_state(self, where: str, state: State) -> Schema:
        """Raises unless `state` can be used here, and returns its schema. Each call does this."""
        require_usable(where, state)
        if (placement := self.mesh_axis or self.home) is not None:
            placement.require_placed(where, state)
        return state.store.layout.schema

    def check_state_on_host(self, where: str, state: State) -> Schema:
        """Does the checks of `check_state` and `require_own`, for a call that cannot be traced."""
        schema = self.check_state(where, state)
        self.require_own(where, state)
        arguments.require_eager(where)
        return schema

    def apart_from_learner(self) -> AbstractContextManager[Any]:
        """Hides any mesh that is set, if the state lives on a device of its own."""
        return no_mesh() if self.home and is_eager() else nullcontext()

    def deliver(self, where: str, rows: Rows) -> Rows:
        """Sends a result that has a row per step to where the batches go."""
        return rows if self.home is None else self.home.deliver(where, rows)

    def require_own(self, where: str, state: State) -> Operations | ShardedOperations:
        """Raises unless `state` was made with settings like these. Returns its operations."""
        held = state.store.num_envs, state.store.layout.capacity
        if held != (self.num_envs, self.steps_per_env):
            problem = (
                f"has {held[0]} envs of {held[1]} steps, not {self.num_envs} of "
                f"{self.steps_per_env}"
            )
        elif difference := state.settings.mismatch_with(self.operations.settings):
            problem = f"was made for {difference}"
        else:
            return self._placed_operations()
        raise ValueError(
            f"{where}: this state {problem}. Use it with the object whose init() made it."
        )

    @jitted
    def init(self, varying: Array | None, *, layout: Layout) -> State:
        return self._placed_operations().init(varying, layout=layout, num_envs=self.num_envs)

    @jitted_donating
    def add(
        self, state: State, given: records.AddArguments, *, time_axis: int | None, axis_name: Any
    ) -> State:
        operations = self.require_own("add" if time_axis is None else "extend", state)
        schema = state.store.layout.schema
        given = records.check_add_arguments(schema, self.num_envs, given, time_axis)
        return operations.add(state, given, time_axis=time_axis, axis_name=axis_name)

    @jitted
    def sample(
        self, state: State, key: Array, beta: Any, options: dict[str, Any], *, request: Request
    ) -> tuple[Batch, Array]:
        operations = self.require_own("sample", state)
        arguments.check_key("sample", key)
        arguments.check_options("sample", (), beta=beta, **options)
        check_view("sample", request.view, state.store.layout)
        self._check_request(state, request)
        return operations.sample(state, key, beta, options, request=request)

    @jitted
    def read(
        self,
        state: State,
        index: Index,
        same_episode_as: Index | None,
        options: dict[str, Any],
        *,
        view: View,
        local: bool,
    ) -> Batch:
        operations = self.require_own("read", state)
        check_view("read", view, state.store.layout)
        index = arguments.check_index("read", "index", index)
        if same_episode_as is not None:
            state.store.layout.schema.require_episodes("read: same_episode_as")
            other = arguments.check_index("read", "same_episode_as", same_episode_as)
            index, same_episode_as = arguments.check_index_pair("read", index, other)
        arguments.check_options("read", index.shape, **options)
        return operations.read(state, index, same_episode_as, options, view=view, local=local)

    @jitted
    def read_all(self, state: State, env_ids: Any, *, time_major: bool, trajectory: bool) -> Batch:
        operations = self.require_own("read_all", state)
        if trajectory:
            state.store.layout.schema.require_episodes("read_all: trajectory=True")
        env_ids = arguments.check_env_ids("read_all", env_ids)
        return operations.read_all(state, env_ids, time_major=time_major, trajectory=trajectory)

    @jitted
    def inspect(self, state: State, index: Index, *, where: str, reader: Reader) -> PyTree:
        index = arguments.check_index(where, "index", index)
        return self.require_own(where, state).inspect(state, index, reader=reader)

    @jitted_donating
    def write(
        self, state: State, index: Index, values: dict[int, Any], mask: Any, *, local: bool
    ) -> State:
        operations = self.require_own("write", state)
        index = arguments.check_index("write", "index", index)
        values = records.check_fields(state.store.layout.schema, values, index.shape)
        mask = arguments.check_mask("write", mask, index.shape)
        return operations.write(state, index, values, mask, local=local)

    @jitted_donating
    def update_priorities(
        self, state: State, index: Index, priority: Any, mask: Any, *, axis_name: Any, local: bool
    ) -> State:
        where = "update_priorities"
        operations = self.require_own(where, state)
        index = arguments.check_index(where, "index", index)
        priority = arguments.check_per_row(where, "priority", priority, index.shape)
        mask = arguments.check_mask(where, mask, index.shape)
        return operations.update_priorities(
            state, index, priority, mask, axis_name=axis_name, local=local
        )

    @jitted
    def future(
        self,
        state: State,
        key: Array,
        index: Index,
        max_offset: Any,
        gamma: Any,
        *,
        clip: bool,
        local: bool,
    ) -> Index:
        operations = self.require_own("future", state)
        state.store.layout.schema.require_episodes("future")
        arguments.check_key("future", key)
        index = arguments.check_index("future", "index", index)
        max_offset = arguments.check_integers("future", "max_offset", max_offset)
        arguments.check_options("future", index.shape, max_offset=max_offset, gamma=gamma)
        return operations.future(state, index, key, max_offset, gamma, clip=clip, local=local)

    @jitted_donating
    def pop(
        self, state: State, *, length: int, span: int, envs: int, time_major: bool
    ) -> tuple[State, Batch]:
        self.require_own("pop", state)
        return self.operations.pop(
            state, length=length, span=span, envs=envs, time_major=time_major
        )

    @jitted
    def after(self, state: State, batches: tuple[Batch, ...]) -> State:
        return self.require_own("after", state).after(state, batches)

    @jitted
    def newest(self, state: State) -> Index:
        return self.require_own("newest", state).newest(state)

    @jitted
    def sizes(self, state: State) -> Array:
        return self.require_own("sizes", state).sizes(state)

    @jitted
    def size(self, state: State) -> Array:
        return self.require_own("size", state).sizes(state).sum(dtype="int32")

    @jitted
    def can_sample(self, state: State, min_size: Any, *, axis_name: Any) -> Array:
        operations = self.require_own("can_sample", state)
        return operations.can_sample(state, min_size, axis_name=axis_name)

    @jitted_donating
    def clear(self, state: State) -> State:
        return self.require_own("clear", state).clear(state)

    @jitted_donating
    def clear_faults(self, state: State) -> State:
        return self.require_own("clear_faults", state).clear_faults(state)

    def _placed_operations(self) -> Operations | ShardedOperations:
        if self.mesh_axis is None:
            return self.operations
        return ShardedOperations(self.operations, self.mesh_axis)

    def _check_request(self, state: State, request: Request) -> None:
        """Raises if this state cannot serve the view, sampler, `skip_oldest` or `per_env`."""
        own, sampler, rule = self.operations, request.sampler, request.view.starts
        if has_state(sampler) and not state.settings.has_state_for(sampler):
            raise ValueError(
                f"sample: {sampler} needs a state of its own, but this buffer was made with "
                f"{own.sampler}. Make it the buffer's sampler, or pass one that keeps no state, "
                "such as rp.Uniform()."
            )
        if rule != own.view.starts and (has_state(sampler) or has_gaps(rule)):
            raise ValueError(
                f"sample: {request.view} can be drawn at other steps than this buffer's "
                f"{own.view}, and only those are tracked. Make it the buffer's view, or pass "
                "batch.index to read()."
            )
        if request.skip_oldest != own.skip_oldest and has_state(sampler):
            raise ValueError(
                f"sample: {sampler} cannot serve skip_oldest for one call. Pass "
                f"skip_oldest={request.skip_oldest} to Buffer."
            )
        if request.per_env and request.shape[-1] % self.num_envs:
            raise ValueError(
                f"sample: with per_env=True, batch_size {request.shape[-1]} must be a multiple of "
                f"the {self.num_envs} envs."
            )


def check_view(where: str, view: View, layout: Layout) -> None:
    """Raises unless `view` can read from a state of this layout."""
    check_view_fits(where, view, layout.capacity)
    if view.needs_episodes:
        layout.schema.require_episodes(f"{where}: {view}")


def check_view_fits(where: str, view: View, capacity: int, skip_oldest: int = 0) -> None:
    """Raises if an env of `capacity` steps could never hold a step at which `view` is drawn."""
    if view.starts.length + skip_oldest > capacity:
        skipped = f" after the {skip_oldest} of skip_oldest" if skip_oldest else ""
        raise ValueError(
            f"{where}: {view} needs {view.starts.length} consecutive steps{skipped}, but each env "
            f"holds {capacity}, its share of the capacity. Raise the capacity, or shorten the view."
        )
