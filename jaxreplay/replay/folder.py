"""`Folder`: a state whose large arrays are mapped files, and the buffer whose calls serve it."""

import contextlib
import dataclasses
import functools
import inspect
import os
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxreplay.backend.memory import default_device, host_device, total_bytes
from jaxreplay.backend.transfers import allowing_transfers
from jaxreplay.backend.versions import no_mesh
from jaxreplay.buffer import Buffer
from jaxreplay.core import calls
from jaxreplay.core.base import setup_of, shapes_of_one_env
from jaxreplay.core.placement import MeshAxis, OnDevice
from jaxreplay.core.room import require_room
from jaxreplay.core.setup import Setup
from jaxreplay.core.state import State, host_cursor
from jaxreplay.io import trees
from jaxreplay.io.checkpoints import settings
from jaxreplay.records import PyTree
from jaxreplay.replay import folder_format as form
from jaxreplay.replay import reopening
from jaxreplay.replay.mapped import MappedFiles, Run, create_sparse, write_zeros
from jaxreplay.storage import external
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.ring import Ring
from jaxreplay.storage.store import Store

_LEAST_SPARE_BYTES = 2**20
_LEAST_LOG_BYTES = 2**28
_LOG_PER_STATE = 4
"""A folder flushes itself when its undo log passes both that size and so many state files."""


@dataclasses.dataclass(frozen=True)
class InFolder(OnDevice):
    """The placement that hands each eager call to a folder."""

    folder: Any = dataclasses.field(default=None, compare=False, repr=False)
    """A weak proxy, since JAX keeps the settings of the calls that it has compiled."""

    def run(self, call: Callable[..., Any], *args: Any, changes: bool) -> Any:
        if changes:
            return self.folder.change(call, *args)
        return jax.block_until_ready(call(*args))  # A later write to a file would not wait for it.


class Folder:
    """A locked folder and its state. Its user lets one thread in at a time.

    Args:
        notes: Gives what each flush stores beside the state, as JSON.

    Attributes:
        buffer: The settings, placed so that their eager calls read and write the files. No other
            jitted function may return or donate the state, which would copy them into memory.
        saved_notes: Those of the last flush, if the folder is not new.
        unknown_class: A class in the stored records that a file cannot rebuild. If there is one,
            the folder resumes only in `init`.
    """

    def __init__(
        self, path: str | os.PathLike[str], buffer: Buffer, notes: Callable[[], Any]
    ) -> None:
        home = _home_of(buffer)
        self._device, self._notes, self._root = home.device, notes, _local_path(path)
        placement = InFolder(home.device, home.batches_to, weakref.proxy(self))
        self.buffer = dataclasses.replace(buffer, placement=placement, donate=True)
        self._setup = setup_of("Replay", self.buffer)
        self._state: State | None = None
        self.unknown_class: str | None = None
        self._files: MappedFiles | None = None
        self._arrays: dict[int, jax.Array] = {}
        """Those that alias the files, each by its place in the store."""
        self._unwritten: list[Run] = []
        """What the files lack of the newest state."""
        self._spare_bytes = 0
        self._is_committing = False
        """A flush may have replaced the state file, and not yet have begun its undo log."""
        self._marker = form.claim(self._root)
        try:
            self._saved = form.read_header(self._root)
            self.saved_notes = self._saved and self._saved["notes"]
            if self._saved:
                self.init(settings.rebuild_record(self._saved["record"]))
        except trees.UnknownClass as error:
            self.unknown_class = str(error)
        except BaseException:
            self.close()
            raise

    def __str__(self) -> str:
        return str(self._root)

    def init(self, example: PyTree) -> State:
        """Makes the state for records like `example`: the stored one, or else an empty one."""
        with jax.default_device(self._device), no_mesh(), allowing_transfers():
            self._state = self._open(example)
        self.unknown_class = None
        return self._state

    @property
    def state(self) -> State | None:
        """The newest state, with all its rows in the files, or None before `init`."""
        if self._state is not None:
            self._finish_writing()
        return self._state

    def replace(self, state: State) -> None:
        """Takes what was made of `without_files(self.state)`."""
        self._state = self.with_files(state)

    @property
    def was_flushed(self) -> bool:
        """Whether it was opened with a flush, and so may hold steps."""
        return bool(self._saved and self._saved["flush"])

    @property
    def is_closed(self) -> bool:
        return self._marker.closed

    def is_at(self, path: str | os.PathLike[str]) -> bool:
        """Whether it is open, and `path` leads to it."""
        return form.is_in_place(_local_path(path), self._marker)

    def lend(self, function: Callable[..., Any]) -> tuple[State, Callable[..., Any]]:
        """A state without files, and what `function` does to it while it reads them."""
        if not isinstance(function, jax.stages.Wrapped):
            raise TypeError(
                "run: with folder=, function must be made by jax.jit, since an eager call could "
                "copy the files into memory."
            )

        def reading_files(state: State, *args: Any) -> Any:
            return jax.block_until_ready(_with_files_lent(function, state, self._arrays, args))

        assert self._state is not None
        return self.without_files(self._state), reading_files

    def without_files(self, state: State) -> State:
        """The state with None for each array that has a file. Any function may donate it."""
        return _with_arrays(state, dict.fromkeys(self._arrays))

    def with_files(self, state: State) -> State:
        return _with_arrays(state, self._arrays)

    def change(
        self, call: Callable[..., State], setup: Setup, state: State, args: Any, static: Any
    ) -> State:
        """Runs `call(setup, state, args, static)`, and writes its large rows to the files.

        It runs twice, and XLA drops the unused part each time. The first run only finds the rows,
        so that a full disk shows before the state is donated.
        """
        files = self._finish_writing()
        given = inspect.unwrap(call), setup, static, self.without_files(state), self._arrays, args
        writes = jax.block_until_ready(_recorded_writes(*given))
        runs = [
            Run(file, *run)
            for file, (place, ring) in enumerate(external.rings_at(state.store, writes).items())
            if writes[place]
            for run in external.runs_of_bytes(ring, writes[place])
        ]
        if self._is_committing or (runs and files.log_bytes > self._most_log_bytes):
            self.flush()
        with self._explaining("Nothing was changed"):
            logged = files.log_bytes
            files.prepare(runs)
            if files.log_bytes != logged:
                self._keep_room_for_a_flush(state)
        self._unwritten, self._state = runs, self.with_files(_changed_in_memory(*given))
        with contextlib.suppress(OSError):  # The change stands. The next call tries again.
            self._finish_writing()
        return self._state

    def flush(self) -> None:
        """Makes the newest state the one that the folder opens with."""
        if self._state is None:
            return
        files = self._finish_writing()
        self._flushes += 1
        with self._explaining("The folder keeps its last flush"):
            form.require_in_place(self._root, self._marker)
            files.sync()
            arrays = self._arrays_in_memory(self._state)
            try:
                self._write_state(arrays)
            except OSError:
                self._give_up_spare_room()
                self._write_state(arrays)
            self._is_committing = True
            form.commit_state(self._root)
            files.start_log(self._flushes)
            self._is_committing = False

    def close(self) -> None:
        """Lets go of the files and the lock. What was not flushed is lost."""
        files, self._files, self._state, self._arrays = self._files, None, None, {}
        try:
            if files is not None:
                files.close()
                self._give_up_spare_room()
        finally:
            form.release(self._marker)

    def _open(self, example: PyTree) -> State:
        root, setup = self._root, self._setup
        one_env = shapes_of_one_env(self.buffer, example)
        layout, large = one_env.store.layout, external.large_rings(one_env.store)
        require_room(one_env, setup.num_envs, self._device, setup.num_envs * total_bytes(large))
        empty = jax.eval_shape(lambda: calls.empty_state(setup, layout, setup.num_envs))
        self._names = form.array_names(empty.store)
        shapes = dict(zip(self._names, jax.tree.leaves(empty.store), strict=True))
        shapes |= reopening.exported.eval_shape(setup, empty)
        rings = external.rings_at(empty.store, large)
        by_path = {root / f"{self._names[k]}{form.SUFFIX}": ring for k, ring in rings.items()}
        self._header = form.describe(self.buffer, layout, shapes, {x.stem for x in by_path})
        self._bytes_in_memory = total_bytes(shapes) - total_bytes(rings)
        self._most_log_bytes = max(_LEAST_LOG_BYTES, _LOG_PER_STATE * self._bytes_in_memory)
        if self._saved:
            form.require_same(root, self._saved, self._header, layout)
        self._flushes = self._saved["flush"] if self._saved else 0
        if self._flushes:
            form.require_files(root, {path: total_bytes(x) for path, x in by_path.items()})
            arrays: dict[str, Any] = form.read_arrays(root, shapes)

        with self._explaining("The folder keeps its last flush"):
            if not self._flushes:
                self._create(empty.store, by_path)
            self._files = files = MappedFiles(list(by_path), root / form.UNDO, self._flushes)
            form.sync_names(root)
        views = {
            place: files.array(file, ring.array.shape, ring.array.dtype)
            for file, (place, ring) in enumerate(rings.items())
        }
        self._arrays = jax.device_put(views, self._device, may_alias=True)
        if not self._flushes:
            state = _empty_in_memory(setup, layout, tuple(rings))
            return self.with_files(jax.device_put(state, self._device))
        store = jax.tree.unflatten(jax.tree.structure(empty.store), map(arrays.get, self._names))
        store = external.with_arrays(jax.device_put(store, self._device), self._arrays)
        saved = {name: x for name, x in arrays.items() if name not in self._names}
        return jax.block_until_ready(reopening.state_of(setup, store, saved))

    def _create(self, store: Store, rings: dict[Path, Ring]) -> None:
        """Writes flush 0, which says what the files are, and that they hold nothing."""
        if not self._saved:
            self._write_state({})
            form.commit_state(self._root)
            self._saved = form.read_header(self._root)
        (self._root / form.UNDO).write_bytes(b"")
        for path, ring in rings.items():
            create_sparse(path, total_bytes(ring), external.bytes_read_unwritten(store, ring))

    def _keep_room_for_a_flush(self, state: State) -> None:
        """Holds the disk that a state file needs, so that steps that fill it can be flushed."""
        capacity = state.store.layout.capacity
        filled = np.minimum(host_cursor(state).head, capacity).mean() / capacity
        size = int(min(2 * filled, 1) * self._bytes_in_memory) + _LEAST_SPARE_BYTES
        if size > self._spare_bytes:
            write_zeros(self._root / form.SPARE, self._spare_bytes, size)
            self._spare_bytes = size

    def _give_up_spare_room(self) -> None:
        self._spare_bytes = 0
        (self._root / form.SPARE).unlink(missing_ok=True)

    def _arrays_in_memory(self, state: State) -> dict[str, Any]:
        pairs = enumerate(zip(self._names, jax.tree.leaves(state.store), strict=True))
        with no_mesh():
            of_sampler = reopening.exported(self._setup, state)
        return {name: x for place, (name, x) in pairs if place not in self._arrays} | of_sampler

    def _write_state(self, arrays: dict[str, Any]) -> None:
        header = self._header | {"flush": self._flushes, "notes": self._notes()}
        form.write_state(self._root, header, arrays)

    def _finish_writing(self) -> MappedFiles:
        if self._files is None:
            raise ValueError(f"Replay: the folder '{self._root}' has been closed.")
        if self._unwritten:
            jax.block_until_ready(self._state)  # The call that made it reads the old rows.
            with self._explaining("The newest change waits in memory"):
                self._files.write(self._unwritten)
            self._unwritten = []
        return self._files

    @contextlib.contextmanager
    def _explaining(self, outcome: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(
                error.errno,
                f"Replay: could not write to the folder '{self._root}': {error.strerror}. "
                f"{outcome}. If the disk is full, make room and try again.",
            ) from error


def _home_of(buffer: Buffer) -> OnDevice:
    """The CPU that holds a folder's state, and where its batches go."""
    if not isinstance(buffer, Buffer):
        raise TypeError(f"Replay: folder= needs an rp.Buffer, not a {type(buffer).__name__}.")
    if isinstance(buffer.placement, MeshAxis):
        raise ValueError(
            "Replay: folder= cannot hold a sharded buffer, since its files lie on one CPU. To "
            "split the batches, use buffer.on(cpu, batches_to=sharding) in place of shard()."
        )
    home = buffer.placement
    if home is None and (cpu := host_device()):
        home = OnDevice(cpu, None if default_device() == cpu else default_device())
    if home is None or home.device.platform != "cpu":
        raise ValueError(
            "Replay: folder= keeps the state on a CPU. Give on() a CPU device or leave it out, "
            "and if JAX_PLATFORMS is set, add cpu to it."
        )
    return home


def _local_path(path: str | os.PathLike[str]) -> Path:
    if "://" in os.fspath(path) or not os.fspath(path):
        raise ValueError(
            f"Replay: folder is {path!r}, but must be a local path. For a bucket, use save()."
        )
    return Path(path).expanduser().absolute()


def _with_arrays(state: State, arrays: dict[int, Any], kind: type[Ring] = Ring) -> State:
    return state.replace(store=external.with_arrays(state.store, arrays, kind))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _empty_in_memory(setup: Setup, layout: Layout, places: tuple[int, ...]) -> State:
    return _with_arrays(calls.empty_state(setup, layout, setup.num_envs), dict.fromkeys(places))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _with_files_lent(function: Any, state: State, arrays: dict[int, Any], args: Any) -> Any:
    whole = _with_arrays(state, arrays, external.ReadOnlyRing)
    returned = function(whole, *args)
    structure: Any = jax.tree.structure(whole)
    is_pair = isinstance(returned, tuple) and len(returned) == 2
    if not is_pair or structure != jax.tree.structure(returned[0]):
        raise TypeError("run: function must return (state, result), with the state's settings.")
    return _with_arrays(returned[0], dict.fromkeys(arrays)), returned[1]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _recorded_writes(
    call: Any, setup: Setup, static: Any, state: State, arrays: dict[int, Any], args: Any
) -> dict[int, Any]:
    state = call(setup, _with_arrays(state, arrays, external.RecordingRing), args, static)
    rings: Any = external.rings_at(state.store, arrays)
    return {place: ring.writes for place, ring in rings.items()}


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=3)
def _changed_in_memory(
    call: Any, setup: Setup, static: Any, state: State, arrays: dict[int, Any], args: Any
) -> State:
    state = call(setup, _with_arrays(state, arrays, external.RecordingRing), args, static)
    return _with_arrays(state, dict.fromkeys(arrays))
