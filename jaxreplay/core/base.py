"""`BufferOrQueue`: the settings and calls that `Buffer` and `Queue` have in common."""

import abc
import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxreplay.backend.devices import allowing_transfers
from jaxreplay.backend.memory import bytes_on, default_device, format_bytes, memory_of, total_bytes
from jaxreplay.backend.tracing import is_eager, varying_zero
from jaxreplay.core import calls, nonempty
from jaxreplay.core.setup import Setup
from jaxreplay.core.shortfall import ShortfallWatch
from jaxreplay.core.state import State, host_cursor, require_usable
from jaxreplay.records import PyTree
from jaxreplay.storage.layout import Layout, frames_for_episodes
from jaxreplay.storage.ring import Ring
from jaxreplay.storage.store import Store
from jaxreplay.validation import records
from jaxreplay.validation.settings import check_int, set_frozen_fields

# Refuses a state that cannot be addressed, or does not fit on its device.


_STEPS_PER_FRAME_OF_RESERVE = 32
"""Errors quote the size for episodes of this many steps, times the depth of the frame stack."""


def require_room(one_env: State, num_envs: int, device: Any, in_files: int = 0) -> None:
    """Raises unless a device can address and hold `num_envs` times the shapes `one_env`.

    The bytes `in_files` need no memory.
    """
    layout, size = one_env.store.layout, bytes_on(device.platform, one_env, num_envs) - in_files
    parts = jax.tree.leaves(one_env, is_leaf=lambda x: isinstance(x, Ring))
    addresses = max(_count_addresses(device.platform, part) for part in parts)
    slots = max(layout.frames, layout.capacity, *(x.slots for x in layout.tile_plans.values()))
    if num_envs * addresses >= 2**31 or slots > 2**30:
        rest = (
            "2**30 records. Lower the capacity."
            if one_env.ledger is not None
            else "2**30 steps, frames or tiles in an env. Lower the capacity, or use "
            "buffer.shard()."
        )
        rest += "" if in_files else _smaller_reserve(one_env, num_envs, device)
        raise ValueError(
            f"{_needs(one_env, num_envs, size)}, and pass what int32 indices can address: 2**31 "
            f"rows of an array on a device, and {rest}"
        )
    # A trace allocates nothing, and may be for another machine.
    if is_eager() and (limit := memory_of(device)) is not None and size > limit:
        raise _too_large(one_env, num_envs, device, f"has {format_bytes(limit)}", in_files)


@contextlib.contextmanager
def explaining_failed_allocation(one_env: State, num_envs: int, device: Any) -> Iterator[None]:
    """Turns an out-of-memory error into the one that `require_room` raises."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # JAX raises either.
        if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
            raise
        raise _too_large(one_env, num_envs, device, "could not allocate them") from error


def _too_large(
    one_env: State, num_envs: int, device: Any, problem: str, in_files: int = 0
) -> ValueError:
    needs = _needs(one_env, num_envs, bytes_on(device.platform, one_env, num_envs) - in_files)
    reserve = "" if in_files else _smaller_reserve(one_env, num_envs, device)
    ways = (
        "or keep smaller records"
        if one_env.ledger is not None
        else "declare stacked frames with frame_stack=, pass compression=, keep it in the "
        "host's memory with buffer.on(), or spread the envs with buffer.shard()"
    )
    lower = "Or lower" if reserve else "Lower"
    return ValueError(f"{needs}, but the device {problem}.{reserve} {lower} the capacity, {ways}.")


def _needs(one_env: State, num_envs: int, size: int) -> str:
    count = num_envs * one_env.store.layout.capacity
    unit = "steps" if one_env.ledger is None else "records"
    return f"init: {count:,} {unit} need {size:,} bytes ({format_bytes(size)})"


def _smaller_reserve(one_env: State, num_envs: int, device: Any) -> str:
    """A sentence with the size that `mean_episode_length` would give, if that is smaller."""
    layout = one_env.store.layout
    if not layout.schema.episodic or layout.mean_episode_length is not None:
        return ""
    length = _STEPS_PER_FRAME_OF_RESERVE * layout.depth
    smaller = dataclasses.replace(layout, frames=frames_for_episodes(layout, length))
    if smaller.frames >= layout.frames:
        return ""
    store = jax.eval_shape(lambda: Store.empty(smaller, 1))
    size = bytes_on(device.platform, one_env.replace(store=store), num_envs)
    return (
        f" If episodes average {length} steps or more, pass mean_episode_length={length} to "
        f"Buffer, which then needs {format_bytes(size)}."
    )


def _count_addresses(platform: str, part: Any) -> int:
    """How many rows, or on a TPU pieces of rows, or elements one env's part is indexed by."""
    if isinstance(part, Ring):
        return part.array.shape[0] if platform == "tpu" else part.rows_per_env
    return math.prod(part.shape)


# `BufferOrQueue`: the settings and calls that `Buffer` and `Queue` have in common.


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
