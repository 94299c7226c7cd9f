"""`FolderDisk`: locks a replay's folder, opens a state from its files, and flushes one to them.

The format is specified in the manual.
"""

import contextlib
import dataclasses
import errno
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import jax
import numpy as np

from jaxreplay.backend.memory import total_bytes
from jaxreplay.buffer import Buffer
from jaxreplay.core import calls
from jaxreplay.core.allocation import require_room
from jaxreplay.core.base import layout_of, setup_of
from jaxreplay.core.state import State
from jaxreplay.io import trees
from jaxreplay.io.checkpoints import settings
from jaxreplay.io.persistence import Header, as_json, export_sampler_state, exported_shapes, sync
from jaxreplay.records import PyTree
from jaxreplay.replay import folder_files, folder_programs
from jaxreplay.replay.folder_files import (
    FORMAT,
    MappedFiles,
    create_sparse,
    damaged,
    write_at,
    write_zeros,
)
from jaxreplay.replay.folder_programs import Arrays
from jaxreplay.replay.state_files import PIECE_BYTES, StateFiles
from jaxreplay.storage import external
from jaxreplay.storage.frames import TiledFrames
from jaxreplay.storage.layout import Layout, capped_frames
from jaxreplay.storage.ring import Ring
from jaxreplay.storage.store import Cursor, Store

_SAMPLER_PREFIX = "sampler"
MARKER, SPARE, SUFFIX = "jaxreplay.json", "spare", ".bin"
_MARKER_TEXT = json.dumps(FORMAT.header()).encode() + b"\n"
_MAX_MARKER_BYTES = 2**16
_MIN_SPARE_BYTES = 2**20


def _lock_folder(root: Path) -> BinaryIO:
    """Locks a replay's folder, or a new or empty one, and returns its open marker file."""
    import fcntl  # Windows has none, and can do without folders.

    root.mkdir(parents=True, exist_ok=True)
    names = sorted(set(os.listdir(root)) - {"lost+found"})
    if names and MARKER not in names:
        raise FileExistsError(
            f"Replay: '{root}' is not a replay's folder, and holds {names[0]!r}. Pass a new or "
            "empty folder. A checkpoint opens with Replay.load()."
        )
    with contextlib.ExitStack() as stack:
        marker = stack.enter_context(open(root / MARKER, "a+b", buffering=0))
        try:
            fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BlockingIOError(
                errno.EAGAIN,
                f"Replay: the folder '{root}' is open in another Replay, of this process or "
                "another. close() that one, or pass another folder.",
            ) from None
        text = os.pread(marker.fileno(), _MAX_MARKER_BYTES, 0)
        if text or len(names) > 1:
            _require_known_format(root, text)
        else:
            _write_marker(root)
        stack.pop_all()
    return marker


def _write_marker(root: Path) -> None:
    """Writes the current version, so that earlier releases refuse the folder.

    Their markers have the same length.
    """
    if (root / MARKER).read_bytes() != _MARKER_TEXT:
        with open(root / MARKER, "r+b", buffering=0) as file:
            file.truncate(write_at(file, 0, _MARKER_TEXT))
            sync(file.fileno())


def _is_marker_of(root: Path, marker: BinaryIO) -> bool:
    """Whether `marker` is open, and is that of the folder at `root`."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError):
        return os.path.samestat(os.fstat(marker.fileno()), os.stat(root / MARKER))
    return False


def _require_not_moved(root: Path, marker: BinaryIO) -> None:
    """Raises if the locked folder has been moved or deleted, since another may be at its path."""
    if not _is_marker_of(root, marker):
        raise FileNotFoundError(errno.ENOENT, "it was deleted or moved while it was open")


def _unlock(marker: BinaryIO) -> None:
    """Unlocks a folder, even if a forked process has the marker open too."""
    import fcntl

    if not marker.closed:
        fcntl.flock(marker, fcntl.LOCK_UN)
        marker.close()


def _require_known_format(root: Path, text: bytes) -> None:
    try:
        found = json.loads(text)
        is_ours, version = found["format"] == FORMAT.name, int(found["version"])
    except (ValueError, TypeError, KeyError):
        is_ours = False
    if not is_ours:
        raise FileExistsError(
            f"Replay: '{root}' is not a replay's folder: its {MARKER} is something else. Pass a "
            "new or empty folder."
        )
    FORMAT.require_known_version("Replay", root, version)


def _array_names(store: Store) -> list[str]:
    """Returns the name on disk of each of a store's leaves. Renaming a field must not change it."""

    def named(ring: Ring, name: str) -> Ring:
        return ring.replace(array=name)

    def frames(x: Any, leaf: int) -> Any:
        if not isinstance(x, TiledFrames):
            return x.replace(ring=named(x.ring, f"frames-{leaf}"))
        return x.replace(
            tiles=named(x.tiles, f"tiles-{leaf}"),
            pointers=named(x.pointers, f"pointers-{leaf}"),
            marks=named(x.marks, f"marks-{leaf}"),
        )

    large = zip(store.large_leaves, store.layout.large_leaves, strict=True)
    names = store.replace(
        cursors="cursors",
        faults="faults",
        bad_priorities="bad-priorities",
        rows=named(store.rows, "rows"),
        large_leaves=tuple(named(ring, f"leaf-{leaf}") for ring, leaf in large),
        frames=tuple(map(frames, store.frames, store.layout.schema.under("obs"))),
    )
    return jax.tree.leaves(names)


def _describe_arrays(layout: Layout, shapes: dict[str, Any], files: set[str]) -> Header:
    """Returns the header's entries for the arrays. Those in `files` have a file of their own."""
    arrays = {
        name: {"shape": x.shape, "dtype": x.dtype.name, "file": name in files}
        for name, x in shapes.items()
    }
    return as_json({"frames": layout.frames, "arrays": arrays})


def _describe_settings(buffer: Any, layout: Layout) -> Header:
    described = settings.describe(buffer, layout) | {"donate": True}
    return as_json({name: x for name, x in described.items() if name != "given"})


def _with_sampler_names(exported: dict[str, Any]) -> dict[str, Any]:
    """Returns the sampler's arrays by their names in the folder, in the folder's order."""
    return {f"{_SAMPLER_PREFIX}{path}": exported[path] for path in sorted(exported)}


def _require_same_settings(root: Path, saved: Header, own: Header, layout: Layout) -> None:
    """Raises unless the `saved` header has the same settings and records as `own`."""
    where = f"Replay: in the folder '{root}',"
    if mismatch := settings.record_mismatch(saved["record"], layout.schema):
        raise ValueError(f"{where} {mismatch}. Add records like those, or pass a new folder.")
    theirs = saved["settings"]
    with contextlib.suppress(trees.UnknownClass):
        # This fills in the defaults of any settings that are newer than the folder.
        rebuilt = _describe_settings(settings.rebuild(theirs), layout)
        theirs = theirs | {name: rebuilt[name] for name in ("view", "sampler")}
    for name, old in theirs.items():
        _require_equal(root, name, old, own["settings"][name])
    _require_equal(root, "frame_stack", saved["record"]["stacks"], own["record"]["stacks"])


def _require_same_arrays(root: Path, saved: Header, own: Header) -> None:
    for name in saved["arrays"] | own["arrays"]:
        old, new = saved["arrays"].get(name), own["arrays"].get(name)
        _require_equal(root, f"the array {name!r}", old, new)


def _require_equal(root: Path, name: str, old: Any, new: Any) -> None:
    if old != new:
        raise ValueError(
            f"Replay: in the folder '{root}', {name} is {old}, but the buffer's is {new}. Open it "
            "with the buffer that made it, or pass a new folder."
        )


class FolderPlan:
    """Lists a folder's arrays. Raises if they do not fit in memory, or differ from those `saved`.

    Attributes:
        header: The part of each flush's header that never changes.
        shapes: The shapes of the store's arrays and of those that the sampler exports, by name.
        files: The rings that have a file, by their number among the store's leaves.
        tracked: The rings that are in memory, whose changes are tracked.
    """

    def __init__(
        self,
        root: Path,
        buffer: Buffer,
        example: PyTree,
        saved: Header | None,
        frames: int | None = None,
    ) -> None:
        setup, layout = setup_of("Replay", buffer), layout_of(buffer, example)
        self.header = {
            "settings": _describe_settings(buffer, layout),
            "record": as_json(settings.describe_record(layout)),
        }
        if saved:
            _require_same_settings(root, saved, self.header, layout)
            frames = saved.get("frames", capped_frames(layout, setup.num_envs))
        if frames is not None:
            layout = dataclasses.replace(layout, frames=frames)
        assert setup.on_device is not None
        one_env = jax.eval_shape(lambda: calls.empty_state(setup, layout, 1))
        in_files = setup.num_envs * total_bytes(external.large_rings(one_env.store))
        require_room(one_env, setup.num_envs, setup.on_device.device, in_files)

        self.empty = jax.eval_shape(lambda: calls.empty_state(setup, layout, setup.num_envs))
        store = self.empty.store
        self.names = _array_names(store)
        exported = _with_sampler_names(exported_shapes(setup, self.empty))
        self.shapes = dict(zip(self.names, jax.tree.leaves(store), strict=True)) | exported
        self.files, self.tracked = external.large_rings(store), external.small_rings(store)
        self.paths = [root / f"{self.names[place]}{SUFFIX}" for place in self.files]
        self.bytes_in_memory = total_bytes(self.shapes) - total_bytes(self.files)
        self.bytes_of_sampler = total_bytes(exported)
        self.header |= _describe_arrays(layout, self.shapes, {x.stem for x in self.paths})
        if saved:
            _require_same_arrays(root, saved, self.header)


class FolderDisk:
    """Holds a folder's lock until it is closed. `open` gives it a `plan` and its `files`."""

    plan: FolderPlan
    files: MappedFiles

    def __init__(self, root: Path) -> None:
        self.root, self._spare_bytes = root, 0
        with contextlib.ExitStack() as stack:
            self._marker = _lock_folder(root)
            stack.callback(_unlock, self._marker)
            self._state_files = StateFiles(root)
            if not self.saved and any([*root.glob(f"*{SUFFIX}"), *root.glob("undo*")]):
                raise damaged(root, "its state files are missing")
            self._closing = stack.pop_all()

    @property
    def saved(self) -> Header | None:
        """The header of the last flush, or None if the folder is new."""
        return self._state_files.header

    def is_at(self, root: Path) -> bool:
        """Whether it is open, and is the folder at `root`."""
        return _is_marker_of(root, self._marker)

    def open(
        self, buffer: Buffer, example: PyTree, notes: Any, frames: int | None
    ) -> tuple[State, Arrays]:
        """Returns the state at the last flush, or an empty one, and its arrays that are files."""
        self.plan = plan = FolderPlan(self.root, buffer, example, self.saved, frames)
        self._setup = setup = setup_of("Replay", buffer)
        assert setup.on_device is not None
        device, flush = setup.on_device.device, self._state_files.flush
        stored = self._read_and_verify() if flush else {}
        with self.explain_write_errors("The folder keeps its last flush"):
            _write_marker(self.root)
            if not flush:
                self._create(notes)
            rollback = folder_files.rollback_writes(self.root, flush) if flush else ()
            self.files = MappedFiles(self.root, plan.paths, flush, rollback)
        self._closing.callback(self._close_files, self.files)
        views = {
            place: self.files.array(file, ring.array.shape, ring.array.dtype)
            for file, (place, ring) in enumerate(plan.files.items())
        }
        mapped = jax.device_put(views, device, may_alias=True)
        if not flush:
            state = folder_programs.empty_state(setup, plan.empty.store.layout, tuple(mapped))
            return folder_programs.with_arrays(jax.device_put(state, device), mapped), mapped
        structure = jax.tree.structure(plan.empty.store)
        store = jax.tree.unflatten(structure, [stored.pop(name, None) for name in plan.names])
        store = external.with_arrays(jax.device_put(store, device), mapped)
        exported = {name.removeprefix(_SAMPLER_PREFIX): x for name, x in stored.items()}
        return folder_programs.rebuild_state(setup, store, exported), mapped

    def snapshot(self, state: State, changed: Arrays, notes: Any, copy: bool) -> Callable[[], None]:
        """Begins a flush, and returns the function that completes it.

        With `copy`, the state and the files may change before that has run.
        """
        _require_not_moved(self.root, self._marker)
        plan, files, state_files = self.plan, self.files, self._state_files
        others, tracked = _with_sampler_names(export_sampler_state(self._setup, state)), {}
        jax.block_until_ready((state, changed, others))
        for place, (name, x) in enumerate(
            zip(plan.names, jax.tree.leaves(state.store), strict=True)
        ):
            if place in plan.tracked:
                state_files.note_changes(name, _numpy_view(changed[place]))
                tracked[name] = _numpy_view(x).view(np.uint8).reshape(len(changed[place]), -1)
            elif place not in plan.files:
                others[name] = _numpy_view(x).copy() if x.size else np.zeros(x.shape, x.dtype)
        flush = files.begin_flush(state_files.flush)
        header = plan.header | {"flush": flush, "notes": notes}
        write = state_files.snapshot(header, tracked, others, copy)

        def commit() -> None:
            files.sync()
            _require_not_moved(self.root, self._marker)
            write()
            folder_files.remove_logs_before(self.root, flush)
            state_files.remove_unused()

        return commit

    def keep_room_for_a_flush(self, state: State) -> None:
        """Allocates the space that a state file may need, so that a flush works on a full disk."""
        plan, cursor = self.plan, Cursor.unpack(_numpy_view(state.store.cursors))  # type: ignore[arg-type]
        capacity = plan.empty.store.layout.capacity
        filled = np.clip(cursor.head, cursor.size, capacity).mean() / capacity
        edges = 2 * PIECE_BYTES * len(plan.shapes) * len(cursor.size) + plan.bytes_in_memory // 64
        size = min(int(2 * filled * plan.bytes_in_memory) + edges, plan.bytes_in_memory * 65 // 64)
        size += _MIN_SPARE_BYTES
        if size > self._spare_bytes + _MIN_SPARE_BYTES // 2:
            write_zeros(self.root / SPARE, self._spare_bytes, size)
            self._spare_bytes = size

    def give_up_spare_room(self) -> None:
        """Frees the space that `keep_room_for_a_flush` allocated."""
        self._spare_bytes = 0
        if self.is_at(self.root):
            (self.root / SPARE).unlink(missing_ok=True)

    def close(self) -> None:
        self._closing.close()

    @contextlib.contextmanager
    def explain_write_errors(self, outcome: str) -> Iterator[None]:
        """Adds the folder's path, the `outcome` and advice to an `OSError` in the block."""
        try:
            yield
        except OSError as error:
            raise OSError(
                error.errno,
                f"Replay: could not write to the folder '{self.root}': {error.strerror}. "
                f"{outcome}. If the disk is full, make room and try again.",
            ) from error

    def _read_and_verify(self) -> dict[str, np.ndarray]:
        """Checks the files, and returns the arrays that are kept in memory. It writes nothing."""
        plan = self.plan
        for path, ring in zip(plan.paths, plan.files.values(), strict=True):
            # A read past the end of a map would kill the process.
            if not path.is_file() or path.stat().st_size != total_bytes(ring):
                raise damaged(self.root, f"{path.name} is missing, or of another length")
        for _ in folder_files.rollback_writes(self.root, self._state_files.flush):
            pass
        have_files = {path.stem for path in plan.paths}
        shapes = {name: x for name, x in plan.shapes.items() if name not in have_files}
        return self._state_files.read(shapes, {plan.names[place] for place in plan.tracked})

    def _create(self, notes: Any) -> None:
        """Writes flush 0, which says what the files are, and that they hold nothing."""
        plan = self.plan
        if not self.saved:
            self._state_files.snapshot(plan.header | {"flush": 0, "notes": notes}, {}, {}, False)()
        for path, ring in zip(plan.paths, plan.files.values(), strict=True):
            read_early = external.bytes_read_unwritten(plan.empty.store, ring)
            create_sparse(path, total_bytes(ring), read_early)

    def _close_files(self, files: MappedFiles) -> None:
        files.close()
        self.give_up_spare_room()


def local_path(path: str | os.PathLike[str]) -> Path:
    """Checks a folder's path. Resolves links, which may be redirected while the folder is open."""
    if os.name != "posix":
        raise NotImplementedError(
            "Replay: folder= does not work on Windows, since it needs POSIX file locks and sparse "
            "files. Use WSL, or leave it out and call save()."
        )
    if "://" in os.fspath(path) or not os.fspath(path):
        raise ValueError(
            f"Replay: folder is {path!r}, but must be a local path. For a bucket, use save()."
        )
    return Path(path).expanduser().resolve()


def _numpy_view(array: jax.Array) -> np.ndarray:
    """Returns a view that blocks donation only while it lives, unlike `np.asarray` on some jax."""
    return np.from_dlpack(array.block_until_ready())
