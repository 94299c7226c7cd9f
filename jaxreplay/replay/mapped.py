"""A folder's large arrays: sparse files that are read through maps, and can be rolled back.

They are written with `pwrite`, which reports a full disk, where a write to a map would kill the
process. Before a block changes for the first time after a flush, its old content goes to the undo
log, and the log to the disk. So the log always leads back to the last flush.
"""

import mmap
import os
import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

_BLOCK = 2**14
_MOST_BLOCKS = 256
"""In one entry of the log."""
_BLOCKS_AHEAD = 128
"""Of each file, logged before they are needed, so that most adds do not wait for the disk."""
_ENTRY = struct.Struct("<QQQI?")
"""The flush's number, the file's, the offset, the length, and whether the bytes follow."""
_CHECKSUM = struct.Struct("<I")


class Run(NamedTuple):
    """Bytes for one of the files."""

    file: int
    offset: int
    data: np.ndarray


class MappedFiles:
    """The open files, and their undo log. `flush` is the number of the flush that it leads to."""

    log_bytes: int
    _logged: list[np.ndarray]
    """Whether each block of each file is in the log."""

    def __init__(self, paths: list[Path], log: Path, flush: int) -> None:
        with ExitStack() as stack:
            self._files = [stack.enter_context(open(x, "r+b", buffering=0)) for x in paths]
            self._log = stack.enter_context(open(log, "r+b", buffering=0))
            self._sizes = [os.fstat(x.fileno()).st_size for x in self._files]
            self._flush = flush
            self._roll_back()
            self.start_log(flush)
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
        end = self.log_bytes
        try:
            for file, numbers in enumerate(blocks):
                for start, stop in _ranges(numbers, np.diff(numbers) != 1):
                    end = self._log_blocks(file, start, stop, end)
            os.fsync(self._log.fileno())
        except OSError:
            self._log.truncate(self.log_bytes)
            raise
        self.log_bytes = end
        for logged, numbers in zip(self._logged, blocks, strict=True):
            logged[numbers] = True

    def write(self, runs: list[Run]) -> None:
        """Writes runs that have been prepared."""
        for file, offset, data in runs:
            write_at(self._files[file], offset, data)

    def sync(self) -> None:
        for file in self._files:
            os.fsync(file.fileno())

    def start_log(self, flush: int) -> None:
        """Empties the log, once the files as they are belong to this flush."""
        if os.fstat(self._log.fileno()).st_size:
            self._log.truncate(0)
        self._flush, self.log_bytes = flush, 0
        self._logged = [np.zeros(-(-size // _BLOCK), bool) for size in self._sizes]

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

    def _log_blocks(self, file: int, start: int, stop: int, end: int) -> int:
        """Appends entries at `end`, and returns the new end. Blocks of zeros may be holes."""
        for first in range(start, stop, _MOST_BLOCKS):
            size = min(stop - first, _MOST_BLOCKS) * _BLOCK
            old = _read_at(self._files[file], first * _BLOCK, size)
            used = _nonzero_blocks(old)
            for low, high in _ranges(np.arange(len(used)), np.diff(used)):
                offset, data = (first + low) * _BLOCK, old[low * _BLOCK : high * _BLOCK]
                if not used[low]:
                    write_at(self._files[file], offset, data)
                head = _ENTRY.pack(self._flush, file, offset, len(data), used[low])
                body = data if used[low] else data[:0]
                checksum = _CHECKSUM.pack(zlib.crc32(body.data, zlib.crc32(head)))
                end = write_at(self._log, write_at(self._log, end, head + checksum), body)
        return end

    def _entries(self) -> Iterator[Run]:
        """The log's entries, up to one that is torn. The files are not changed past that one."""
        place, size = 0, _ENTRY.size + _CHECKSUM.size
        while len(head := _read_at(self._log, place, size).tobytes()) == size:
            flush, file, offset, length, used = _ENTRY.unpack_from(head)
            if flush != self._flush or length > _MOST_BLOCKS * _BLOCK:
                return
            body = _read_at(self._log, place + size, length * used)
            checksum = zlib.crc32(body.data, zlib.crc32(head[: _ENTRY.size]))
            if _CHECKSUM.pack(checksum) != head[_ENTRY.size :]:
                return
            yield Run(file, offset, body if used else np.zeros(length, np.uint8))
            place += size + len(body)

    def _roll_back(self) -> None:
        for file, offset, old in self._entries():
            if not np.array_equal(_read_at(self._files[file], offset, len(old)), old):
                write_at(self._files[file], offset, old)
        if os.fstat(self._log.fileno()).st_size:
            self.sync()


def create_sparse(path: Path, size: int, allocated: Iterable[tuple[int, int]]) -> None:
    """Makes a file of zeros that takes disk only at some offsets, for some lengths.

    On tmpfs even a read through a map takes space, and kills the process if there is none.
    """
    with open(path, "wb", buffering=0) as file:
        file.truncate(size)
        for offset, length in allocated:
            write_at(file, offset, bytes(length))


def write_zeros(path: Path, start: int, stop: int) -> None:
    """Makes a file of `start` zeros longer, and takes the disk for it."""
    with open(path, "ab", buffering=0) as file:
        file.truncate(start)
        for offset in range(start, stop, _MOST_BLOCKS * _BLOCK):
            write_at(file, offset, bytes(min(stop - offset, _MOST_BLOCKS * _BLOCK)))


def write_sparse(file: BinaryIO, offset: int, data: np.ndarray) -> None:
    """Writes bytes where the file has a hole, but for the blocks that are all zeros."""
    used = np.flatnonzero(_nonzero_blocks(data))
    for start, stop in _ranges(used, np.diff(used) != 1):
        write_at(file, offset + start * _BLOCK, data[start * _BLOCK : stop * _BLOCK])


def write_at(file: BinaryIO, offset: int, data: Any) -> int:
    """Writes all the bytes, and returns the offset after them."""
    rest = memoryview(data)
    while len(rest):
        written = os.pwrite(file.fileno(), rest, offset)
        rest, offset = rest[written:], offset + written
    return offset


def _read_at(file: BinaryIO, offset: int, length: int) -> np.ndarray:
    return np.frombuffer(os.pread(file.fileno(), length, offset), np.uint8)


def _nonzero_blocks(data: np.ndarray) -> np.ndarray:
    return np.maximum.reduceat(data, np.arange(0, len(data), _BLOCK)) != 0


def _ranges(numbers: np.ndarray, breaks: np.ndarray) -> Iterator[tuple[int, int]]:
    """Cuts rising numbers after each that `breaks`, and yields each part's start and stop."""
    for part in np.split(numbers, np.flatnonzero(breaks) + 1):
        if len(part):
            yield int(part[0]), int(part[-1]) + 1
