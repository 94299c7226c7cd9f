"""`Folder`: keeps a replay's state with its large arrays in mapped files, and flushes it."""

import contextlib
import dataclasses
import inspect
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxreplay.backend.devices import allowing_transfers, moved_to
from jaxreplay.backend.memory import (
    default_device,
    format_bytes,
    host_device,
    memory_of,
    total_bytes,
)
from jaxreplay.backend.signals import Uninterrupted
from jaxreplay.backend.tracing import has_fixed_duration
from jaxreplay.backend.versions import enable_x64, no_mesh
from jaxreplay.buffer import Buffer
from jaxreplay.core.base import setup_of
from jaxreplay.core.setup import MeshAxis, OnDevice, Setup
from jaxreplay.core.state import State, host_cursor
from jaxreplay.io import trees
from jaxreplay.io.checkpoints import parts, settings
from jaxreplay.io.checkpoints.parts import PartFormat
from jaxreplay.io.persistence import export_sampler_state
from jaxreplay.records import Index, PyTree
from jaxreplay.replay import folder_programs as programs
from jaxreplay.replay.flusher import Commit, Flusher
from jaxreplay.replay.folder_disk import FolderDisk, FolderPlan, local_path
from jaxreplay.replay.folder_files import FileBytes
from jaxreplay.replay.folder_programs import Arrays, Resident
from jaxreplay.replay.in_memory import unplaced
from jaxreplay.replay.keeper import Donations, Keeper
from jaxreplay.replay.state_files import PIECE_BYTES
from jaxreplay.storage import external
from jaxreplay.storage.layout import Layout
from jaxreplay.views.spans import steps_per_row

_MOST_PADDING_BYTES = 2**30
"""`read_all` refuses a larger result that is mostly padding."""
_MOST_READ_BY_PAGE = 2**16
"""A longer run of bytes is read sooner in the large pieces that the system chooses."""
_LEAST_BACKLOG_BYTES = 2**28
_BACKLOG_PER_SAMPLER_BYTE = 4
"""A flush begins early once the files have changed by both that size and so many times the
sampler's. That bounds the undo log, and what a slow disk has left to write."""


@dataclasses.dataclass(frozen=True)
class InFolder(OnDevice):
    """The placement that hands each eager call to a folder."""

    folder: Any = dataclasses.field(default=None, compare=False, repr=False)
    """A weak proxy, since JAX keeps the settings of the calls that it has compiled."""

    def run(self, call: Callable[..., Any], *args: Any, changes: bool) -> Any:
        if changes:
            return self.folder.apply(call, *args)
        return jax.block_until_ready(call(*args))  # A later write to a file would not wait for it.


@dataclasses.dataclass
class _KnownFunction:
    """What is known of a function that `run` has had, with arguments of the same shapes."""

    donates: bool
    has_fixed_duration: bool
    seconds: float = math.inf
    """How long the next call will take, or infinity if that is not known."""


class Folder(Keeper):
    """A locked folder and its state. Its user lets one thread in at a time.

    Args:
        notes: Gives what each flush stores beside the state, as JSON.

    Attributes:
        buffer: The settings, placed so that their eager calls read and write the files. No other
            jitted function may return or donate the state, which would copy them into memory.
        saved_notes: Those of the last flush before it was opened.
    """

    fits_in_memory = False

    def __init__(
        self, path: str | os.PathLike[str], buffer: Buffer, notes: Callable[[], Any]
    ) -> None:
        on_device = _cpu_placement(buffer)
        self._device, self._notes = on_device.device, notes
        placement = InFolder(on_device.device, on_device.batches_to, weakref.proxy(self))
        self.buffer = dataclasses.replace(buffer, placement=placement, donate=True)
        self._donations = Donations(donates=True)
        self._state: State | None = None
        self._mapped: Arrays = {}
        self._changed: Arrays = {}
        self._unwritten: list[FileBytes] = []
        """What the files lack of the newest state."""
        self._functions = weakref.WeakKeyDictionary[Any, dict[Any, _KnownFunction]]()
        self._disk = FolderDisk(local_path(path))
        self._flusher = Flusher(self._snapshot, self.flush)
        saved = self._disk.saved
        self.saved_notes = saved and saved["notes"]
        try:
            if saved:
                self.init(settings.rebuild_record(saved["record"]))
        except trees.UnknownClass as error:
            self.unknown_class = str(error)
        except BaseException:
            self.close()
            raise

    def __str__(self) -> str:
        return str(self._disk.root)

    @property
    def was_flushed(self) -> bool:
        """Whether it may hold steps."""
        return bool(self._disk.saved and self._disk.saved["flush"])

    def has_open(self, folder: str | os.PathLike[str]) -> bool:
        return self._disk.is_at(local_path(folder))

    def require_opens_with(self, buffer: Buffer) -> None:
        placed = dataclasses.replace(buffer, placement=_cpu_placement(buffer))
        if self._state is not None:
            example = self._state.store.layout.schema.example()
            FolderPlan(self._disk.root, placed, example, self._disk.plan.header)

    @contextlib.contextmanager
    def scattered_reads(self, view: Any) -> Iterator[None]:
        """For each short run of rows, the system would read far more from the disk than the run."""
        if self._state is None:
            yield
            return
        steps = self._state.store.layout.depth + steps_per_row(view or self.buffer.view, max)
        rings = enumerate(self._disk.plan.files.values())
        short = [k for k, x in rings if steps * external.row_bytes(x) <= _MOST_READ_BY_PAGE]
        with self._disk.files.without_reading_ahead(short):
            yield

    def require_room_to_read_all(self, state: State, options: dict[str, Any]) -> None:
        layout, sizes = state.store.layout, host_cursor(state).size
        env_ids = options.get("env_ids")
        envs = len(sizes) if env_ids is None else np.size(env_ids)
        step_bytes = layout.schema.nbytes
        if (view := options.get("view")) is not None:
            row = jax.eval_shape(
                lambda x: unplaced(self.buffer).read(x, Index(0, 0), view=view), state
            )
            step_bytes = total_bytes(row.data)
        size, held = envs * layout.capacity * step_bytes, int(envs * sizes.mean()) * step_bytes
        if (
            size > max(4 * held, _MOST_PADDING_BYTES)
            or size > (memory_of(self._device) or math.inf) / 2
        ):
            raise MemoryError(
                f"read_all: the result would take {format_bytes(size)} of memory, since it has a "
                f"row for all of the capacity. The folder holds {sizes.sum():,} steps. Read some "
                "at a time: read(newest()[:, None].shift(-np.arange(n)), view=rp.Items()) gives "
                "each env's newest n."
            )

    def init(self, example: PyTree, frames: int | None = None) -> State:
        """Makes the state for records like `example`: the stored one, or else an empty one.

        `frames` replaces the buffer's number of frame slots, in a new folder.
        """
        with jax.default_device(self._device), no_mesh(), allowing_transfers():
            state, self._mapped = self._disk.open(self.buffer, example, self._notes(), frames)
            self._changed = self._nothing_changed()
        self._x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]
        # The garbage collector may flush in the middle of a trace, where another could not start.
        with self._flush_context():
            jax.block_until_ready(export_sampler_state(setup_of("Replay", self.buffer), state))
        self._state, self.unknown_class = jax.block_until_ready(state), None
        return state

    @property
    def state(self) -> State | None:
        """The newest state, with all its rows in the files, or None before `init`."""
        if self._unwritten:
            with self._flusher.lock:
                self._finish_writing()
        return self._state

    def change(self, name: str, *args: Any, **options: Any) -> None:
        getattr(self.buffer, name)(self.state, *args, **options)

    def apply(
        self, call: Callable[..., State], setup: Setup, state: State, args: Any, static: Any
    ) -> State:
        """Runs `call(setup, state, args, static)`, and writes its large rows to the files.

        The rows are found first, so that a full disk shows before the state is donated.
        """
        disk, flusher, call = self._disk, self._flusher, inspect.unwrap(call)
        with flusher.lock:
            self._finish_writing()
        # Waiting for the arguments and compiling may take long, so a flush can start meanwhile.
        given = call, setup, static, self._resident(state), self._mapped, args
        writes = jax.block_until_ready(programs.writes_of_call(*given))
        change = self._donations.prepared(programs.resident_after_call, (call, static), args, given)
        runs = [
            FileBytes(file, *run)
            for file, (place, ring) in enumerate(disk.plan.files.items())
            if writes[place]
            for run in external.runs_of_bytes(ring, writes[place])
        ]
        with flusher.lock, Uninterrupted():
            most = max(_BACKLOG_PER_SAMPLER_BYTE * disk.plan.bytes_of_sampler, _LEAST_BACKLOG_BYTES)
            is_long = flusher.has_changes and total_bytes(writes) > _LEAST_BACKLOG_BYTES
            flusher.before_change(is_long or disk.files.new_bytes > most)
            with disk.explain_write_errors("Nothing was changed"):
                disk.keep_room_for_a_flush(state)
                disk.files.prepare(runs)
            given = call, setup, static, self._resident(state), self._mapped, args
            state = self._keep(change(*given))
            self._unwritten = runs
            with contextlib.suppress(OSError):  # The change stands. The next call tries again.
                self._finish_writing()
        return state

    def run(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        if not isinstance(function, jax.stages.Wrapped):
            raise TypeError(
                "run: with folder=, function must be made by jax.jit, since an eager call could "
                "copy the files into memory."
            )
        state, flusher, start = self.state, self._flusher, time.monotonic()
        assert state is not None
        with no_mesh(), contextlib.ExitStack() as locked:
            args = moved_to(self._device, args)
            known = self._known(function, state, args)
            with flusher.lock:
                # No snapshot can be taken of a donated state, so one that falls due is taken now.
                flusher.before_change(seconds=known.seconds if known.donates else 0)
                with self._disk.explain_write_errors("Nothing was changed"):
                    self._disk.keep_room_for_a_flush(state)
            if known.donates:
                locked.enter_context(flusher.lock)
            given = function, self._resident(state), self._mapped, args
            try:
                resident, result = jax.block_until_ready(
                    programs.users_function(known.donates)(*given)
                )
                with flusher.lock, Uninterrupted():
                    self._keep(resident)
            finally:
                if self._state is state and state.store.cursors.is_deleted():
                    self._state, self.is_lost = None, True
        if known.has_fixed_duration:
            known.seconds = time.monotonic() - start
        return result

    def _known(self, function: Any, state: State, args: tuple[Any, ...]) -> _KnownFunction:
        leaves, structure = jax.tree.flatten(args)
        by_shapes = self._functions.setdefault(function, {})
        if (shapes := (structure, *map(np.shape, leaves))) not in by_shapes:
            given = programs.state_for_user_function(self._resident(state), self._mapped)
            traced = function.trace(given, *args)
            donates = any(x.donated for x in jax.tree.leaves(traced.args_info[0][0]))
            by_shapes[shapes] = _KnownFunction(donates, has_fixed_duration(traced.jaxpr))
        return by_shapes[shapes]

    def without_files(self, state: State) -> State:
        """The state with None for each array that has a file. Any function may donate it."""
        return programs.with_arrays(state, dict.fromkeys(self._mapped))

    def with_files(self, state: State) -> State:
        return programs.with_arrays(state, self._mapped)

    def replace(self, state: State) -> None:
        """Takes a state `without_files`, whose rings have changed only through `apply`."""
        with self._flusher.lock:
            self._keep(Resident(state, self._changed))

    def flush(self) -> None:
        """Makes the newest state the one that the folder opens with, unless flushes are paused."""
        disk, flusher = self._disk, self._flusher
        with flusher.lock, Uninterrupted():
            flusher.finish()
            if self._state is None or disk.saved is None or flusher.is_paused:
                return
            if flusher.has_changes:
                self._finish_writing()
                with disk.explain_write_errors("The folder keeps its last flush"):
                    self._flush_into_spare_room()
                flusher.note_flushed()
            elif disk.saved["notes"] != self._notes():
                with contextlib.suppress(OSError):  # No step is at stake, only the next key.
                    self._flush_into_spare_room()

    def flushes_paused(self) -> contextlib.AbstractContextManager[None]:
        return self._flusher.paused()

    def close(self) -> None:
        """Lets go of the files and the lock. What was not flushed is lost."""
        with self._flusher.lock:
            self._flusher.stop()
            self._state, self._mapped, self._changed, self._unwritten = None, {}, {}, []
            self._disk.close()

    def close_when_collected(self, owner: object) -> None:
        process = os.getpid()

        def close() -> None:
            # The collector may run during a trace. A folder that was deleted is not wanted.
            with (
                contextlib.closing(self),
                jax.core.eval_context(),
                contextlib.suppress(FileNotFoundError),
            ):
                self.flush()

        def collected() -> None:
            if threading.current_thread() is self._flusher.thread:  # It may be in mid-flush.
                threading.Thread(target=close).start()
            elif os.getpid() == process:
                close()

        weakref.finalize(owner, collected).atexit = False

    def _flush_into_spare_room(self) -> None:
        try:
            self._snapshot(copy=False)()
        except OSError:
            self._disk.give_up_spare_room()
            self._snapshot(copy=False)()

    def _snapshot(self, copy: bool = True) -> Commit:
        if self._state is None:
            return lambda: None
        self._finish_writing()
        with self._flush_context():
            commit = self._disk.snapshot(self._state, self._changed, self._notes(), copy)
            self._changed = self._nothing_changed()
        return commit

    @contextlib.contextmanager
    def _flush_context(self) -> Iterator[None]:
        """The same settings of JAX in any thread, so that a flush finds its program compiled."""
        on_own_device = jax.default_device(self._device)
        with enable_x64(self._x64), no_mesh(), jax.transfer_guard("allow"), on_own_device:
            yield

    def _nothing_changed(self) -> Arrays:
        rings = self._disk.plan.tracked.items()
        flags = {k: np.zeros(external.count_pieces(x, PIECE_BYTES), bool) for k, x in rings}
        return jax.device_put(flags, self._device)

    def _resident(self, state: State) -> Resident:
        return Resident(self.without_files(state), self._changed)

    def _keep(self, resident: Resident) -> State:
        self._state, self._changed = self.with_files(resident.state), resident.changed
        self._flusher.note_change()
        return self._state

    def _finish_writing(self) -> None:
        if self._unwritten:
            jax.block_until_ready(self._state)  # The call that made it reads the old rows.
            with self._disk.explain_write_errors("The newest change waits in memory"):
                self._disk.files.write(self._unwritten)
            self._unwritten = []


def _cpu_placement(buffer: Buffer) -> OnDevice:
    """The CPU that holds a folder's state, and where its batches go."""
    if not isinstance(buffer, Buffer):
        raise TypeError(f"Replay: folder= needs an rp.Buffer, not a {type(buffer).__name__}.")
    if isinstance(buffer.placement, MeshAxis):
        raise ValueError(
            "Replay: folder= cannot hold a sharded buffer, since its files lie on one CPU. To "
            "split the batches, use buffer.on(cpu, batches_to=sharding) in place of shard()."
        )
    on_device = buffer.placement
    if on_device is None and (cpu := host_device()):
        on_device = OnDevice(cpu, None if default_device() == cpu else default_device())
    if on_device is None or on_device.device.platform != "cpu":
        raise ValueError(
            "Replay: folder= keeps the state on a CPU. Give on() a CPU device or leave it out, "
            "and if JAX_PLATFORMS is set, add cpu to it."
        )
    return on_device


class FolderDestination:
    """Lets `load` add a checkpoint's steps to a new folder.

    The loader gets the state without the arrays that have files, so that it can donate it.
    """

    folder: Folder

    def __init__(self, path: str | os.PathLike[str], notes: Callable[[], Any]) -> None:
        self._path, self._notes = path, notes
        self._opened = contextlib.ExitStack()

    def empty_state(self, buffer: Any, layout: Layout) -> State:
        self._opened.close()  # A load that starts again finds it empty, since it was not flushed.
        self.folder = Folder(self._path, buffer, self._notes)
        self._paused = self._opened.enter_context(contextlib.ExitStack())
        self._opened.callback(self.folder.close)
        if self.folder.was_flushed:
            raise FileExistsError(
                f"load: the folder '{self._path}' holds a replay already. Pass a new or empty "
                "folder, or resume that one with rp.Replay(buffer, folder=...)."
            )
        self._paused.enter_context(self.folder.flushes_paused())
        state = self.folder.state or self.folder.init(layout.schema.example(), layout.frames)
        return self.folder.without_files(state)

    def add_block(self, setup: Setup, form: PartFormat, state: State, block: Any) -> State:
        folder = self.folder
        state = folder.apply(_add_block, setup, folder.with_files(state), block, form)
        return folder.without_files(state)

    def finish(self, state: State) -> Folder:
        self.folder.replace(state)
        self._paused.close()
        self.folder.flush()
        return self.folder

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type | None, *details: object) -> None:
        if kind is not None:
            self._opened.close()


def _add_block(setup: Setup, state: State, block: Any, form: PartFormat) -> State:
    return parts.add_block(setup, form, state, block)
