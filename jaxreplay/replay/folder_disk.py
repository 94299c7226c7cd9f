"""`FolderDisk`: a locked folder's files. It opens a state from them, and flushes one to them."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxreplay.backend.memory import total_bytes
from jaxreplay.buffer import Buffer
from jaxreplay.core import calls
from jaxreplay.core.base import layout_of, setup_of
from jaxreplay.core.room import require_room
from jaxreplay.core.state import State
from jaxreplay.records import PyTree
from jaxreplay.replay import folder_format as form
from jaxreplay.replay import folder_programs, reopening, undo_log
from jaxreplay.replay.disk import Damaged, write_zeros
from jaxreplay.replay.folder_programs import Arrays
from jaxreplay.replay.mapped import MappedFiles, create_sparse
from jaxreplay.replay.state_files import PIECE_BYTES, Header, StateFiles
from jaxreplay.storage import external
from jaxreplay.storage.cursor import Cursor
from jaxreplay.storage.layout import capped_frames

_LEAST_SPARE_BYTES = 2**20


class Plan:
    """Which arrays a folder has. It raises if they do not fit in memory, or are not those `saved`.

    Attributes:
        header: The part of each flush's header that never changes.
        shapes: Of the store's arrays and of those that the sampler exports, by name.
        files: The rings that have a file, by their place in the store.
        tracked: The rings that are in memory.
    """

    def __init__(self, root: Path, buffer: Buffer, example: PyTree, saved: Header | None) -> None:
        setup, layout = setup_of("Replay", buffer), layout_of(buffer, example)
        self.header = form.describe(buffer, layout)
        if saved:
            form.require_same(root, saved, self.header, layout)
            frames = saved.get("frames", capped_frames(layout, setup.num_envs))
            layout = dataclasses.replace(layout, frames=frames)
        assert setup.home is not None
        one_env = jax.eval_shape(lambda: calls.empty_state(setup, layout, 1))
        in_files = setup.num_envs * total_bytes(external.large_rings(one_env.store))
        require_room(one_env, setup.num_envs, setup.home.device, in_files)

        self.empty = jax.eval_shape(lambda: calls.empty_state(setup, layout, setup.num_envs))
        store = self.empty.store
        self.names = form.array_names(store)
        exported = reopening.exported.eval_shape(setup, self.empty)
        self.shapes = dict(zip(self.names, jax.tree.leaves(store), strict=True)) | exported
        self.files, self.tracked = external.large_rings(store), external.small_rings(store)
        self.paths = [root / f"{self.names[place]}{form.SUFFIX}" for place in self.files]
        self.bytes_in_memory = total_bytes(self.shapes) - total_bytes(self.files)
        self.bytes_of_sampler = total_bytes(exported)
        self.header |= form.describe_arrays(layout, self.shapes, {x.stem for x in self.paths})
        if saved:
            form.require_same_arrays(root, saved, self.header)


class FolderDisk:
    """Holds a folder's lock until it is closed. `open` gives it a `plan` and its `files`."""

    plan: Plan
    files: MappedFiles

    def __init__(self, root: Path) -> None:
        self.root, self._spare_bytes = root, 0
        with contextlib.ExitStack() as stack:
            self._marker = form.claim(root)
            stack.callback(form.release, self._marker)
            self._state_files = StateFiles(root)
            if not self.saved and any(root.glob(f"*{form.SUFFIX}")):
                raise Damaged(root, "its state files are missing")
            self._closing = stack.pop_all()

    @property
    def saved(self) -> Header | None:
        """The header of the last flush, or None if the folder is new."""
        return self._state_files.header

    def is_at(self, root: Path) -> bool:
        """Whether it is open, and is the folder at `root`."""
        return form.is_in_place(root, self._marker)

    def open(self, buffer: Buffer, example: PyTree, notes: Any) -> tuple[State, Arrays]:
        """Returns the state at the last flush, or an empty one, and its arrays that are files."""
        self.plan = plan = Plan(self.root, buffer, example, self.saved)
        self._setup = setup = setup_of("Replay", buffer)
        assert setup.home is not None
        device, flush = setup.home.device, self._state_files.flush
        stored = self._read_and_verify() if flush else {}
        with self.explaining("The folder keeps its last flush"):
            form.mark_version(self.root)
            if not flush:
                self._create(notes)
            way_back = undo_log.way_back(self.root, flush) if flush else ()
            self.files = MappedFiles(self.root, plan.paths, flush, way_back)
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
        return reopening.state_of(setup, store, stored), mapped

    def snapshot(self, state: State, changed: Arrays, notes: Any, copy: bool) -> Callable[[], None]:
        """Begins a flush, and returns the function that completes it.

        With `copy`, the state and the files may change before that has run.
        """
        form.require_in_place(self.root, self._marker)
        plan, files, state_files = self.plan, self.files, self._state_files
        others, tracked = dict(reopening.exported(self._setup, state)), {}
        jax.block_until_ready((state, changed, others))
        for place, (name, x) in enumerate(
            zip(plan.names, jax.tree.leaves(state.store), strict=True)
        ):
            if place in plan.tracked:
                state_files.note_changes(name, _view(changed[place]))
                tracked[name] = _view(x).view(np.uint8).reshape(len(changed[place]), -1)
            elif place not in plan.files:
                others[name] = _view(x).copy() if x.size else np.zeros(x.shape, x.dtype)
        flush = files.begin_flush(state_files.flush)
        header = plan.header | {"flush": flush, "notes": notes}
        write = state_files.snapshot(header, tracked, others, copy)

        def commit() -> None:
            files.sync()
            form.require_in_place(self.root, self._marker)
            write()
            undo_log.remove_earlier(self.root, flush)
            state_files.remove_unused()

        return commit

    def keep_room_for_a_flush(self, state: State) -> None:
        """Holds the disk that a state file may need, so that steps that fill it can be flushed."""
        plan, cursor = self.plan, Cursor.unpack(_view(state.store.cursors))  # type: ignore[arg-type]
        capacity = plan.empty.store.layout.capacity
        filled = np.clip(cursor.head, cursor.size, capacity).mean() / capacity
        edges = 2 * PIECE_BYTES * len(plan.shapes) * len(cursor.size) + plan.bytes_in_memory // 64
        size = min(int(2 * filled * plan.bytes_in_memory) + edges, plan.bytes_in_memory * 65 // 64)
        size += _LEAST_SPARE_BYTES
        if size > self._spare_bytes + _LEAST_SPARE_BYTES // 2:
            write_zeros(self.root / form.SPARE, self._spare_bytes, size)
            self._spare_bytes = size

    def give_up_spare_room(self) -> None:
        self._spare_bytes = 0
        if self.is_at(self.root):
            (self.root / form.SPARE).unlink(missing_ok=True)

    def close(self) -> None:
        self._closing.close()

    @contextlib.contextmanager
    def explaining(self, outcome: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(
                error.errno,
                f"Replay: could not write to the folder '{self.root}': {error.strerror}. "
                f"{outcome}. If the disk is full, make room and try again.",
            ) from error

    def _read_and_verify(self) -> dict[str, np.ndarray]:
        """The arrays that have no file. It changes nothing, so a damaged folder stays as it is."""
        plan = self.plan
        for path, ring in zip(plan.paths, plan.files.values(), strict=True):
            # A read past the end of a map would kill the process.
            if not path.is_file() or path.stat().st_size != total_bytes(ring):
                raise Damaged(self.root, f"{path.name} is missing, or of another length")
        for _ in undo_log.way_back(self.root, self._state_files.flush):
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
    """With links resolved, since they may be pointed elsewhere while the folder is open."""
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


def _view(array: jax.Array) -> np.ndarray:
    """Unlike `np.asarray`'s on some versions of jax, it stops donation only while it lives."""
    return np.from_dlpack(array.block_until_ready())
