"""The settings and calls that `Buffer`, `Queue` and `Archive` have in common."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from jaxreplay.backend.devices import allowing_transfers
from jaxreplay.backend.memory import default_device, total_bytes
from jaxreplay.backend.tracing import is_eager, vary_like, varying_zero
from jaxreplay.core import calls
from jaxreplay.core.allocation import explaining_failed_allocation, require_room
from jaxreplay.core.setup import Setup
from jaxreplay.core.state import Kind, State, host_cursor, require_usable, tagged
from jaxreplay.records import PyTree
from jaxreplay.storage.layout import Layout
from jaxreplay.validation import records
from jaxreplay.validation.settings import check_int, set_frozen_fields


@dataclasses.dataclass(frozen=True)
class Container(abc.ABC):
    """Settings that make a `State`. A subclass gives its `Setup` and its `Layout`."""

    capacity: int

    _empty_state = staticmethod(calls.empty_state)

    def __post_init__(self) -> None:
        set_frozen_fields(self, capacity=check_int(type(self).__name__, "capacity", self.capacity))

    def init(self, example: PyTree, *, axis_name: str | None = None) -> State:
        """Returns an empty state, from one record without batch axes, or its `ShapeDtypeStruct`s.

        A buffer or a queue of `Transition`s knows episodes. Any other pytree is a plain record.
        Inside your own `shard_map`, `axis_name` marks the state as varying, as a scan's carry must
        be.
        """
        return self._init(self._layout(example), example, axis_name)

    def nbytes(self, example: PyTree) -> int:
        """*Host.* Returns the memory that `init(example)` would take, over all devices."""
        return self._setup.num_envs * total_bytes(self._one_env(self._layout(example)))

    def size(self, state: State) -> Array:
        """Returns the number of stored steps or records."""
        return calls.size(self._setup, state)

    def clear_faults(self, state: State) -> State:
        """Resets the counts that `check` reports. The stored data stay."""
        return calls.clear_faults(self._setup, state)

    @abc.abstractmethod
    def _make_setup(self) -> Setup: ...

    @abc.abstractmethod
    def _layout(self, example: PyTree) -> Layout: ...

    @functools.cached_property
    def _setup(self) -> Setup:
        return self._make_setup()

    def _init(self, layout: Layout, example: PyTree, axis_name: str | None) -> State:
        setup = self._setup
        on_device, mesh_axis = setup.on_device, setup.mesh_axis
        if on_device is not None:
            on_device.require_runs_here("init")
        device = on_device.device if on_device else default_device()
        device = mesh_axis.mesh.local_devices[0] if mesh_axis else device
        room = self._one_env(layout), setup.per_shard("init", "num_envs", setup.num_envs), device
        require_room(*room)
        varying = None if mesh_axis else varying_zero(example, axis_name)
        with explaining_failed_allocation(*room):
            if on_device is None:
                state = init(self._empty_state, setup, layout, varying)
            else:
                with jax.default_device(device), setup.outside_any_mesh():
                    state = init(self._empty_state, setup, layout, varying)
                state = jax.device_put(state, device)  # It commits the state, and copies nothing.
            # A failed allocation may show only when the result is awaited.
            return jax.block_until_ready(state) if is_eager() else state

    def _one_env(self, layout: Layout) -> State:
        """The shapes of a state with one env."""
        return jax.eval_shape(lambda: self._empty_state(self._setup, layout, 1))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def init(empty: Callable[..., State], setup: Setup, layout: Layout, varying: Array | None) -> State:
    """Makes each shard's `empty` state on its own device."""
    envs = setup.per_shard("init", "num_envs", setup.num_envs)
    if (axis := setup.mesh_axis) is None:
        return tagged(vary_like(varying, empty(setup, layout, envs)), "init")
    by_env = PartitionSpec(axis.axis_name)
    return axis.shard_map(lambda: tagged(empty(setup, layout, envs), "init"), (), (), by_env)


@dataclasses.dataclass(frozen=True)
class BufferOrQueue(Container):
    """A container with a ring of steps for each env."""

    num_envs: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        set_frozen_fields(self, num_envs=check_int(type(self).__name__, "num_envs", self.num_envs))

    @property
    def steps_per_env(self) -> int:
        """Each env's share of the capacity."""
        return -(-self.capacity // self.num_envs)

    def sizes(self, state: State) -> Array:
        """Returns each env's stored steps, as `[N]` int32. A queue counts only unread ones."""
        return calls.sizes(self._setup, state)

    def clear(self, state: State) -> State:
        """Drops every step, which makes earlier indices stale. Positions and counters go on."""
        return calls.clear(self._setup, state)

    def _add(
        self,
        where: str,
        state: State,
        record: PyTree,
        mask: Any,
        env_ids: Any,
        first: Any,
        priority: Any = None,
        drawable: Any = None,
        axis_name: str | None = None,
    ) -> State:
        """Does `add` or `extend`, whichever `where` names."""
        require_usable(where, state)
        setup, schema = self._setup, state.store.layout.schema
        given, time_axis = records.add_arguments_from_host(
            where, schema, record, mask, env_ids, first, priority, drawable
        )
        if (env_ids is not None or setup.kind is Kind.QUEUE) and is_eager():
            setup.check_state_on_host(where, state)
            with allowing_transfers():
                checked = records.check_add_arguments(schema, self.num_envs, given, time_axis)
                steps = records.count_steps_by_env(where, self.num_envs, checked, time_axis)
            require_room_in_queue(where, setup, state, steps)
        return calls.add(setup, state, given, where=where, time_axis=time_axis, axis_name=axis_name)


def setup_of(where: str, buffer: Any, archives: bool = False) -> Setup:
    """Returns the `Setup` of a buffer or a queue, or with `archives` of an archive too."""
    if not isinstance(buffer, Container if archives else BufferOrQueue):
        kinds = "rp.Buffer, rp.Queue or rp.Archive" if archives else "rp.Buffer or rp.Queue"
        raise TypeError(f"{where}: buffer is a {type(buffer).__name__}, but must be an {kinds}.")
    return buffer._setup


def layout_of(buffer: Container, example: PyTree) -> Layout:
    """Returns the layout that `buffer.init(example)` gives."""
    return buffer._layout(example)


def init_with_layout(buffer: Container, layout: Layout) -> State:
    """Returns an empty state for the envs of `buffer`, whose frames are kept as `layout` says."""
    return buffer._init(layout, None, None)


def require_room_in_queue(where: str, setup: Setup, state: State, steps: Any) -> None:
    """Raises if `steps` more, for all envs or for each, would overwrite a queue's unread ones."""
    if setup.kind is not Kind.QUEUE:
        return
    room, steps = np.broadcast_arrays(setup.steps_per_env - host_cursor(state).size, steps)
    if (full := np.flatnonzero(steps > room)).size:
        raise ValueError(
            f"{where}: the queue is full. Env {full[0]} has room for {room[full[0]]} steps, not "
            f"{steps[full[0]]}, so nothing was added. Call pop() first."
        )
