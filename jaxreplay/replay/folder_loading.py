"""`FolderDestination`: lets `load` add a checkpoint's steps to a new folder."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

from jaxreplay.core.setup import Setup
from jaxreplay.core.state import State
from jaxreplay.io.checkpoints import refilling
from jaxreplay.io.checkpoints.parts import PartFormat
from jaxreplay.records import PyTree
from jaxreplay.replay.folder import Folder


class FolderDestination:
    """The loader gets the state without the arrays that have files, so that it can donate it."""

    folder: Folder

    def __init__(self, path: str | os.PathLike[str], notes: Callable[[], Any]) -> None:
        self._path, self._notes = path, notes
        self._opened = contextlib.ExitStack()

    def empty_state(self, buffer: Any, example: PyTree) -> State:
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
        return self.folder.without_files(self.folder.state or self.folder.init(example))

    def add_block(self, setup: Setup, form: PartFormat, state: State, block: Any) -> State:
        folder = self.folder
        state = folder.apply(_add_block, setup, folder.with_files(state), block, form)
        return folder.without_files(state)

    def finish(self, state: State) -> Folder:
        self.folder.replace(state)
        self.folder.flush()
        self._paused.close()
        return self.folder

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type | None, *details: object) -> None:
        if kind is not None:
            self._opened.close()


def _add_block(setup: Setup, state: State, block: Any, form: PartFormat) -> State:
    return refilling.add_block(setup, form, state, block)
