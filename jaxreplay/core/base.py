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
from jaxreplay.core import nonempty
from jaxreplay.core.calls import Calls
from jaxreplay.core.room import require_room
from jaxreplay.core.state import State, host_cursor
from jaxreplay.records import PyTree
from jaxreplay.storage.layout import Layout
from jaxreplay.validation import records
from jaxreplay.validation.settings import check_int, set_frozen_fields


@dataclasses.dataclass(frozen=True)
class BufferOrQueue(abc.ABC):
    """A ring of steps for each env. A subclass gives its `Calls` and its `Layout`."""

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
        mesh_axis = self._calls.mesh_axis
        if (home := self._calls.home) is not None:
            home.require_runs_here("init")
            require_room(self._one_env(layout), self.num_envs, home.device)
            with jax.default_device(home.device), self._calls.apart_from_learner():
                state = self._calls.init(varying_zero(example, axis_name), layout=layout)
            return jax.device_put(state, home.device)  # It commits the state, and copies nothing.
        if mesh_axis is None:
            require_room(self._one_env(layout), self.num_envs, default_device())
            return self._calls.init(varying_zero(example, axis_name), layout=layout)
        envs, device = self.num_envs // mesh_axis.size, mesh_axis.mesh.local_devices[0]
        require_room(self._one_env(layout), envs, device)
        return self._calls.init(None, layout=layout)

    def nbytes(self, example: PyTree) -> int:
        """*Host.* Returns the memory that `init(example)` would take, over all devices."""
        return self.num_envs * total_bytes(self._one_env(self._layout(example)))

    def sizes(self, state: State) -> Array:
        """Returns the steps that each env holds, as `[N]` int32. A queue holds only unread ones."""
        self._calls.check_state("sizes", state)
        return self._calls.sizes(state)

    def size(self, state: State) -> Array:
        """Returns the steps held in all."""
        self._calls.check_state("size", state)
        return self._calls.size(state)

    def clear(self, state: State) -> State:
        """Drops every step, which makes earlier indices stale. Positions and counters go on."""
        self._calls.check_state("clear", state)
        return self._calls.clear(state)

    def clear_faults(self, state: State) -> State:
        """Resets the counts that `check` reports. The steps stay."""
        self._calls.check_state("clear_faults", state)
        return nonempty.carried_over(state, self._calls.clear_faults(state))

    @abc.abstractmethod
    def _make_calls(self) -> Calls: ...

    @abc.abstractmethod
    def _layout(self, example: PyTree) -> Layout: ...

    @functools.cached_property
    def _calls(self) -> Calls:
        return self._make_calls()

    def _one_env(self, layout: Layout) -> State:
        """The shapes of a state with one env."""
        return jax.eval_shape(lambda: self._calls.operations.init(None, layout=layout, num_envs=1))

    def _add(
        self,
        where: str,
        state: State,
        record: PyTree,
        mask: Any,
        env_ids: Any,
        first: Any,
        priority: Any = None,
        axis_name: str | None = None,
    ) -> State:
        """Does `add` or `extend`, whichever `where` names."""
        calls = self._calls
        schema = calls.check_state(where, state)
        given, time_axis = records.add_arguments_from_host(
            where, schema, record, mask, env_ids, first, priority
        )
        if (env_ids is not None or calls.operations.is_queue) and is_eager():
            calls.require_own(where, state)
            checked = records.check_add_arguments(schema, self.num_envs, given, time_axis)
            steps = records.count_steps_by_env(where, self.num_envs, checked, time_axis)
            if calls.operations.is_queue:
                _require_unread_steps_stay(
                    where, steps, self.steps_per_env - host_cursor(state).size
                )
        added = calls.add(state, given, time_axis=time_axis, axis_name=axis_name)
        return nonempty.carried_over(state, added, records.steps_per_call(schema, given, time_axis))


def calls_of(where: str, buffer: Any) -> Calls:
    """Returns the `Calls` of a buffer or a queue, for the modules that save and plot them."""
    if not isinstance(buffer, BufferOrQueue):
        raise TypeError(
            f"{where}: buffer is a {type(buffer).__name__}, but must be an rp.Buffer or rp.Queue."
        )
    return buffer._calls


def init_part(part: BufferOrQueue, whole: BufferOrQueue, example: PyTree) -> State:
    """Returns an empty state for the envs of `part`, laid out as `whole` lays out all of its."""
    return part._init(whole._layout(example), example, None)


def _require_unread_steps_stay(where: str, steps: np.ndarray, room: Any) -> None:
    if (full := np.flatnonzero(steps > room)).size:
        raise ValueError(
            f"{where}: the queue is full. Env {full[0]} has room for {room[full[0]]} steps, not "
            f"{steps[full[0]]}, so nothing was added. Call pop() first."
        )
