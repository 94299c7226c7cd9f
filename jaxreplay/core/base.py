"""`BufferOrQueue`: the settings and calls that `Buffer` and `Queue` have in common."""

import abc
import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxreplay.backend.memory import default_device, total_bytes
from jaxreplay.backend.tracing import is_eager, varying_zero
from jaxreplay.backend.transfers import allowing_transfers
from jaxreplay.core import calls, nonempty
from jaxreplay.core.room import explaining_failed_allocation, require_room
from jaxreplay.core.setup import Setup
from jaxreplay.core.shortfall import ShortfallWatch
from jaxreplay.core.state import State, host_cursor, require_usable
from jaxreplay.records import PyTree
from jaxreplay.storage.layout import Layout
from jaxreplay.validation import records
from jaxreplay.validation.settings import check_int, set_frozen_fields


@dataclasses.dataclass(frozen=True)
class BufferOrQueue(abc.ABC):
    """A ring of steps for each env. A subclass gives its `Setup` and its `Layout`."""

    capacity: int
    num_envs: int = 1

    def __post_init__(self) -> None:
        where = type(self).__name__
        set_frozen_fields(
            self,
            capacity=check_int(where, "capacity", self.capacity),
            num_envs=check_int(where, "num_envs", self.num_envs),
        )

    @property
    def steps_per_env(self) -> int:
        """Each env's share of the capacity."""
        return -(-self.capacity // self.num_envs)

    def init(self, example: PyTree, *, axis_name: str | None = None) -> State:
        """Returns an empty state, from one record without batch axes, or its `ShapeDtypeStruct`s.

        With a `Transition` it knows episodes. Any other pytree is a plain record. Inside your own
        `shard_map`, `axis_name` marks the state as varying, as a scan's carry must be.
        """
        return self._init(self._layout(example), example, axis_name)

    def _init(self, layout: Layout, example: PyTree, axis_name: str | None) -> State:
        setup = self._setup
        home, mesh_axis = setup.home, setup.mesh_axis
        if home is not None:
            home.require_runs_here("init")
        device = home.device if home else default_device()
        device = mesh_axis.mesh.local_devices[0] if mesh_axis else device
        room = self._one_env(layout), setup.per_shard("init", "num_envs", self.num_envs), device
        require_room(*room)
        varying = None if mesh_axis else varying_zero(example, axis_name)
        with explaining_failed_allocation(*room):
            if home is None:
                state = calls.init(setup, layout, varying)
            else:
                with jax.default_device(device), setup.outside_any_mesh():
                    state = calls.init(setup, layout, varying)
                state = jax.device_put(state, device)  # It commits the state, and copies nothing.
            # A failed allocation may show only when the result is awaited.
            return jax.block_until_ready(state) if is_eager() else state

    def nbytes(self, example: PyTree) -> int:
        """*Host.* Returns the memory that `init(example)` would take, over all devices."""
        return self.num_envs * total_bytes(self._one_env(self._layout(example)))

    def sizes(self, state: State) -> Array:
        """Returns the steps that each env holds, as `[N]` int32. A queue holds only unread ones."""
        return calls.sizes(self._setup, state)

    def size(self, state: State) -> Array:
        """Returns the steps held in all."""
        return calls.size(self._setup, state)

    def clear(self, state: State) -> State:
        """Drops every step, which makes earlier indices stale. Positions and counters go on."""
        return calls.clear(self._setup, state)

    def clear_faults(self, state: State) -> State:
        """Resets the counts that `check` reports. The steps stay."""
        return nonempty.carried_over(state, calls.clear_faults(self._setup, state))

    @abc.abstractmethod
    def _make_setup(self) -> Setup: ...

    @abc.abstractmethod
    def _layout(self, example: PyTree) -> Layout: ...

    @functools.cached_property
    def _setup(self) -> Setup:
        return self._make_setup()

    @functools.cached_property
    def _shortfall_watch(self) -> ShortfallWatch:
        return ShortfallWatch()

    def _one_env(self, layout: Layout) -> State:
        """The shapes of a state with one env."""
        return jax.eval_shape(lambda: calls.empty_state(self._setup, layout, 1))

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
        setup, layout = self._setup, state.store.layout
        given, time_axis = records.add_arguments_from_host(
            where, layout.schema, record, mask, env_ids, first, priority, drawable
        )
        if (env_ids is not None or setup.is_queue) and is_eager():
            setup.check_state_on_host(where, state)
            with allowing_transfers():
                checked = records.check_add_arguments(
                    layout.schema, self.num_envs, given, time_axis
                )
                steps = records.count_steps_by_env(where, self.num_envs, checked, time_axis)
            if setup.is_queue:
                room = self.steps_per_env - host_cursor(state).size
                _require_unread_steps_stay(where, steps, room)
        if watched := layout.can_fall_short_unasked and is_eager():
            self._shortfall_watch.warn_if_short()
        added = calls.add(
            setup, state, given, where=where, time_axis=time_axis, axis_name=axis_name
        )
        length = records.steps_per_call(layout.schema, given, time_axis)
        if watched:
            self._shortfall_watch.note_added(setup, added, length)
        return nonempty.carried_over(state, added, length) if drawable is None else added


def setup_of(where: str, buffer: Any) -> Setup:
    """Returns the `Setup` of a buffer or a queue, for the modules that save and plot them."""
    if not isinstance(buffer, BufferOrQueue):
        raise TypeError(
            f"{where}: buffer is a {type(buffer).__name__}, but must be an rp.Buffer or rp.Queue."
        )
    return buffer._setup


def shapes_of_one_env(buffer: BufferOrQueue, example: PyTree) -> State:
    """Returns the shapes that `buffer.init(example)` gives each env."""
    return buffer._one_env(buffer._layout(example))


def layout_of(buffer: BufferOrQueue, example: PyTree) -> Layout:
    """Returns the layout that `buffer.init(example)` gives."""
    return buffer._layout(example)


def init_with_layout(buffer: BufferOrQueue, layout: Layout) -> State:
    """Returns an empty state for the envs of `buffer`, whose frames are kept as `layout` says."""
    return buffer._init(layout, None, None)


def _require_unread_steps_stay(where: str, steps: np.ndarray, room: Any) -> None:
    if (full := np.flatnonzero(steps > room)).size:
        raise ValueError(
            f"{where}: the queue is full. Env {full[0]} has room for {room[full[0]]} steps, not "
            f"{steps[full[0]]}, so nothing was added. Call pop() first."
        )
