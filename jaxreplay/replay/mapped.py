"""A folder's large arrays: sparse files that are read through maps, and can be rolled back.

They are not written through the maps, since a full disk would then kill the process. Before a block
changes for the first time after a flush, its old content goes to the undo log, and the log to the
disk.
"""

import mmap
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from jaxreplay.io.syncing import sync
from jaxreplay.replay import undo_log
from jaxreplay.replay.disk import read_at, write_at
from jaxreplay.replay.undo_log import Run, UndoLog

_BLOCK = 2**14
_BLOCKS_AHEAD = 128
"""Of each file, logged before they are needed, so that most adds do not wait for the disk."""


class MappedFiles:
    """The open files and their undo log. Opening writes `way_back`, which leads to `flush`.

    Attributes:
        new_bytes: Those of the blocks that have been logged since the last flush began.
    """

    new_bytes: int
    _logged: list[np.ndarray]
    """Whether each block of each file is in the log."""

    def __init__(self, root: Path, paths: list[Path], flush: int, way_back: Iterable[Run]) -> None:
        with ExitStack() as stack:
            self._files = [stack.enter_context(open(x, "r+b", buffering=0)) for x in paths]
            self._root, self._sizes = root, [os.fstat(x.fileno()).st_size for x in self._files]
            for file, offset, old in way_back:
                if not np.array_equal(read_at(self._files[file], offset, len(old)), old):
                    write_at(self._files[file], offset, old)
            self.sync()
            self._use(UndoLog(root, flush))
            stack.callback(lambda: self._log.close())
            undo_log.remove_others(root, flush)
            self.close = stack.pop_all().close

    def array(self, file: int, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        """A read-only view of a file, which sees later writes. The map lasts as long as it does."""
        memory = mmap.mmap(self._files[file].fileno(), 0, access=mmap.ACCESS_READ)
        return np.frombuffer(memory, dtype).reshape(shape)

    def prepare(self, runs: list[Run]) -> None:
        """Logs the blocks that `runs` will change, and takes the disk space that they need."""
        blocks = [self._blocks_to_log(file, runs) for file in range(len(self._files))]
        if not any(map(len, blocks)):
            return
        try:
            for file, numbers in enumerate(blocks):
                for start, stop in _ranges(numbers, np.diff(numbers) != 1):
                    self._log_blocks(file, start, stop)
            self._log.commit()
        except BaseException:
            self._log.drop_uncommitted()
            raise
        for logged, numbers in zip(self._logged, blocks, strict=True):
            logged[numbers] = True
            self.new_bytes += len(numbers) * _BLOCK

    def write(self, runs: list[Run]) -> None:
        """Writes runs that have been prepared."""
        for file, offset, data in runs:
            write_at(self._files[file], offset, data)

    def sync(self) -> None:
        for file in self._files:
            sync(file.fileno())

    def begin_flush(self, last_flush: int) -> int:
        """Returns the number of a new flush, whose log leads back to the files as they are now."""
        old = self._log
        if old.flush == last_flush or not old.is_empty:  # Or a failed flush has left one.
            new = UndoLog(self._root, old.flush + 1)
            try:
                old.seal()
            except BaseException:
                new.close()
                raise
            self._use(new)
            old.close()
        return self._log.flush

    def _use(self, log: UndoLog) -> None:
        self._logged = [np.zeros(-(-size // _BLOCK), bool) for size in self._sizes]
        self._log, self.new_bytes = log, 0

    def _blocks_to_log(self, file: int, runs: list[Run]) -> np.ndarray:
        logged = self._logged[file]
        spans = [
            (x.offset // _BLOCK, -(-(x.offset + len(x.data)) // _BLOCK))
            for x in runs
            if x.file == file
        ]
        if all(logged[start:stop].all() for start, stop in spans):
            return np.zeros(0, int)
        ahead = _BLOCKS_AHEAD // len(spans)
        missing = [start + np.flatnonzero(~logged[start : stop + ahead]) for start, stop in spans]
        return np.unique(np.concatenate(missing))

    def _log_blocks(self, file: int, start: int, stop: int) -> None:
        """Blocks of zeros may be holes, so they are written too."""
        most = undo_log.MOST_ENTRY_BYTES // _BLOCK
        for first in range(start, stop, most):
            old = read_at(self._files[file], first * _BLOCK, min(stop - first, most) * _BLOCK)
            used = np.maximum.reduceat(old, np.arange(0, len(old), _BLOCK)) != 0
            for low, high in _ranges(np.arange(len(used)), np.diff(used)):
                run = Run(file, (first + low) * _BLOCK, old[low * _BLOCK : high * _BLOCK])
                if not used[low]:
                    self.write([run])
                self._log.append(run, is_zero=not used[low])


def create_sparse(path: Path, size: int, allocated: Iterable[tuple[int, int]]) -> None:
    """Makes a file of zeros that takes disk only at some offsets, for some lengths.

    On tmpfs even a read through a map takes space, and kills the process if there is none.
    """
    with open(path, "wb", buffering=0) as file:
        file.truncate(size)
        for offset, length in allocated:
            write_at(file, offset, bytes(length))


def _ranges(numbers: np.ndarray, breaks: np.ndarray) -> Iterator[tuple[int, int]]:
    """Cuts rising numbers after each that `breaks`, and yields each part's start and stop."""
    for part in np.split(numbers, np.flatnonzero(breaks) + 1):
        if len(part):
            yield int(part[0]), int(part[-1]) + 1
