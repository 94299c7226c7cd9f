"""A folder's large arrays, as memory-mapped sparse files, and the undo logs that roll them back.

The files are read through the maps, but written with `pwrite`: on a full disk, a write through a
map would kill the process. Before a block changes for the first time after a flush, its old content
goes to the undo log, and the log is synced.

Each flush begins a new log as it takes its snapshot. Adds continue while the snapshot is written,
so until it is complete, rolling back to the last flush applies several logs, newest first.
"""

import mmap
import os
import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from jaxreplay.io.persistence import DamagedError, FileFormat, sync, sync_path

FORMAT = FileFormat("jaxreplay folder", 2, "the folder")
"""The files hold a `Store`'s own arrays, so the format fixes how `storage/` lays them out. A change
to that needs a new version, and code that converts the older ones."""

_ZEROS_PER_WRITE = 2**22


def damaged(root: Path, problem: str) -> DamagedError:
    return FORMAT.damaged("Replay", root, problem)


def write_at(file: BinaryIO, offset: int, data: Any) -> int:
    """Writes all the bytes, and returns the offset after them."""
    rest = memoryview(data)
    while len(rest):
        written = os.pwrite(file.fileno(), rest, offset)
        rest, offset = rest[written:], offset + written
    return offset


def read_at(file: BinaryIO, offset: int, length: int) -> np.ndarray:
    """Reads `length` bytes at `offset`, or fewer at the end of the file."""
    return np.frombuffer(os.pread(file.fileno(), length, offset), np.uint8)


def write_zeros(path: Path, start: int, stop: int) -> None:
    """Extends a file of `start` zeros to `stop`, which allocates the disk space."""
    with open(path, "ab", buffering=0) as file:
        file.truncate(start)
        for offset in range(start, stop, _ZEROS_PER_WRITE):
            write_at(file, offset, bytes(min(stop - offset, _ZEROS_PER_WRITE)))


def numbered(root: Path, prefix: str) -> dict[int, Path]:
    """Returns the folder's files that are named `prefix` and a number, by that number."""
    numbers = (x.removeprefix(prefix) for x in os.listdir(root) if x.startswith(prefix))
    return {int(x): root / f"{prefix}{x}" for x in numbers if x.isdecimal()}


_MAX_ENTRY_BYTES = 2**22
_PREFIX, _FORMAT_1_NAME = "undo-", "undo"
_HEAD = struct.Struct("<QQ?")
"""The flush's number, the offset up to which entries are committed, and whether a log follows."""
_ENTRY = struct.Struct("<QQQI?")
"""The flush's number, the file's, the offset, the length, and whether the bytes follow."""
_CHECKSUM = struct.Struct("<I")
_FIRST_ENTRY = _HEAD.size + _CHECKSUM.size


class FileBytes(NamedTuple):
    """Consecutive bytes of one of the large files."""

    file: int
    offset: int
    data: np.ndarray


class UndoLog:
    """The log that is being written. It begins empty, replacing any with the same number."""

    def __init__(self, root: Path, flush: int) -> None:
        self.flush, self._committed_end, self._end = flush, _FIRST_ENTRY, _FIRST_ENTRY
        # An old log is not truncated first, since a kill then would leave it without a head.
        descriptor = os.open(root / f"{_PREFIX}{flush}", os.O_RDWR | os.O_CREAT, 0o666)
        self._file = open(descriptor, "r+b", buffering=0)  # noqa: SIM115
        self.close = self._file.close
        try:
            self._write_head(has_next=False)
            self._file.truncate(self._end)
            sync(descriptor)
            sync_path(root)
        except BaseException:
            self.close()
            raise

    @property
    def is_empty(self) -> bool:
        return self._committed_end == _FIRST_ENTRY

    def append(self, old: FileBytes, is_zero: bool) -> None:
        """Adds an entry, which counts once it is committed."""
        head = _ENTRY.pack(self.flush, old.file, old.offset, len(old.data), not is_zero)
        body = old.data[:0] if is_zero else old.data
        head += _CHECKSUM.pack(zlib.crc32(body.data, zlib.crc32(head)))
        self._end = write_at(self._file, write_at(self._file, self._end, head), body)

    def commit(self) -> None:
        """Syncs the entries. The head needs no sync: intact entries past its end count too."""
        sync(self._file.fileno())
        self._committed_end = self._end
        self._write_head(has_next=False)

    def drop_uncommitted(self) -> None:
        self._end = self._committed_end
        self._file.truncate(self._committed_end)

    def seal(self) -> None:
        """Marks that the next flush's log continues this one."""
        self._write_head(has_next=True)
        sync(self._file.fileno())

    def _write_head(self, has_next: bool) -> None:
        head = _HEAD.pack(self.flush, self._committed_end, has_next)
        write_at(self._file, 0, head + _CHECKSUM.pack(zlib.crc32(head)))


def rollback_writes(root: Path, flush: int) -> Iterator[FileBytes]:
    """Yields the writes that roll the files back to `flush`. Raises if any are missing."""
    logs, number, old = [], flush, root / _FORMAT_1_NAME
    has_next = not old.exists()
    while has_next:
        if not (path := root / f"{_PREFIX}{number}").is_file():
            raise damaged(root, f"its undo log for flush {number} is missing")
        committed_end, has_next = _read_head(path, number)
        logs.append((path, number, committed_end))
        number += 1
    for path, number, committed_end in reversed(logs):
        with open(path, "rb") as file:
            position = _FIRST_ENTRY
            while found := _entry_at(file, position, number):
                run, position = found
                yield run
        if position < committed_end:
            raise damaged(root, f"{path.name} is cut short, or does not match its checksums")
    if old.exists():
        yield from _entries_of_format_1(old, flush)


def remove_logs_before(root: Path, flush: int) -> None:
    for number, path in numbered(root, _PREFIX).items():
        if number < flush:
            path.unlink()


def _remove_other_logs(root: Path, flush: int) -> None:
    """Durably removes the logs that have been rolled back."""
    for path in {root / _FORMAT_1_NAME, *numbered(root, _PREFIX).values()}:
        if path.name != f"{_PREFIX}{flush}":
            path.unlink(missing_ok=True)
    sync_path(root)


def _read_head(path: Path, flush: int) -> tuple[int, bool]:
    with open(path, "rb") as file:
        head, checksum = file.read(_HEAD.size), file.read(_CHECKSUM.size)
    if checksum != _CHECKSUM.pack(zlib.crc32(head)) or _HEAD.unpack(head)[0] != flush:
        raise damaged(path.parent, f"the head of {path.name} does not match its checksum")
    return _HEAD.unpack(head)[1:]


def _entry_at(log: BinaryIO, position: int, flush: int) -> tuple[FileBytes, int] | None:
    """Returns the entry at `position` and the next position, if it is intact and of this flush."""
    size = _ENTRY.size + _CHECKSUM.size
    if len(head := read_at(log, position, size).tobytes()) < size:
        return None
    number, file, offset, length, has_body = _ENTRY.unpack_from(head)
    if number != flush or length > _MAX_ENTRY_BYTES:
        return None
    body = read_at(log, position + size, length * has_body)
    checksum = zlib.crc32(body.data, zlib.crc32(head[: _ENTRY.size]))
    if _CHECKSUM.pack(checksum) != head[_ENTRY.size :]:
        return None
    data = body if has_body else np.zeros(length, np.uint8)
    return FileBytes(file, offset, data), position + size + len(body)


def _entries_of_format_1(path: Path, flush: int) -> Iterator[FileBytes]:
    """Yields the entries of a log of format 1.

    That log has no head. A kill can leave its last entry broken, so only an intact entry after a
    broken one proves damage.
    """
    with open(path, "rb") as file:
        position = 0
        while found := _entry_at(file, position, flush):
            run, position = found
            yield run
        if position == path.stat().st_size:
            return
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            while (position := content.find(flush.to_bytes(8, "little"), position + 1)) >= 0:
                if _entry_at(file, position, flush):
                    raise damaged(path.parent, f"{path.name} does not match its checksums")


_BLOCK_BYTES = 2**14
_BLOCKS_AHEAD = 128
"""Blocks of each file to log before they are needed, so that most adds do not wait for the disk."""


class MappedFiles:
    """The open files and their undo log. Opening rolls them back to `flush`.

    Attributes:
        new_bytes: The size of the blocks that have been logged since the last flush began.
    """

    new_bytes: int
    _logged: list[np.ndarray]
    """Whether each block of each file is in the log."""

    def __init__(
        self, root: Path, paths: list[Path], flush: int, rollback_writes: Iterable[FileBytes]
    ) -> None:
        self._maps: dict[int, mmap.mmap] = {}
        with ExitStack() as stack:
            stack.callback(self._maps.clear)
            self._files = [stack.enter_context(open(x, "r+b", buffering=0)) for x in paths]
            self._root, self._sizes = root, [os.fstat(x.fileno()).st_size for x in self._files]
            for file, offset, old in rollback_writes:
                if not np.array_equal(read_at(self._files[file], offset, len(old)), old):
                    write_at(self._files[file], offset, old)
            self.sync()
            self._switch_to_log(UndoLog(root, flush))
            stack.callback(lambda: self._log.close())
            _remove_other_logs(root, flush)
            self.close = stack.pop_all().close

    def array(self, file: int, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        """Maps a file as a read-only array, which sees later writes and keeps the map open."""
        memory = mmap.mmap(self._files[file].fileno(), 0, access=mmap.ACCESS_READ)
        self._maps[file] = memory
        return np.frombuffer(memory, dtype).reshape(shape)

    @contextmanager
    def without_reading_ahead(self, files: list[int]) -> Iterator[None]:
        """In the block, a page of these files that is not in memory is read from the disk alone."""
        maps = [self._maps[file] for file in files]
        try:
            for memory in maps:
                memory.madvise(mmap.MADV_RANDOM)
            yield
        finally:
            for memory in maps:
                memory.madvise(mmap.MADV_NORMAL)

    def prepare(self, runs: list[FileBytes]) -> None:
        """Logs the blocks that `runs` will change, and allocates the disk space that they need."""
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
            self.new_bytes += len(numbers) * _BLOCK_BYTES

    def write(self, runs: list[FileBytes]) -> None:
        """Writes runs that have been prepared."""
        for file, offset, data in runs:
            write_at(self._files[file], offset, data)

    def sync(self) -> None:
        for file in self._files:
            sync(file.fileno())

    def begin_flush(self, last_flush: int) -> int:
        """Returns the number of a new flush, whose log can restore the files as they are now."""
        old = self._log
        if old.flush == last_flush or not old.is_empty:  # Or a failed flush has left one.
            new = UndoLog(self._root, old.flush + 1)
            try:
                old.seal()
            except BaseException:
                new.close()
                raise
            self._switch_to_log(new)
            old.close()
        return self._log.flush

    def _switch_to_log(self, log: UndoLog) -> None:
        self._logged = [np.zeros(-(-size // _BLOCK_BYTES), bool) for size in self._sizes]
        self._log, self.new_bytes = log, 0

    def _blocks_to_log(self, file: int, runs: list[FileBytes]) -> np.ndarray:
        logged = self._logged[file]
        spans = [
            (x.offset // _BLOCK_BYTES, -(-(x.offset + len(x.data)) // _BLOCK_BYTES))
            for x in runs
            if x.file == file
        ]
        if all(logged[start:stop].all() for start, stop in spans):
            return np.zeros(0, int)
        ahead = _BLOCKS_AHEAD // len(spans)
        missing = [start + np.flatnonzero(~logged[start : stop + ahead]) for start, stop in spans]
        return np.unique(np.concatenate(missing))

    def _log_blocks(self, file: int, start: int, stop: int) -> None:
        """Logs a range of blocks. Blocks of zeros may be holes, so it allocates those too."""
        limit = _MAX_ENTRY_BYTES // _BLOCK_BYTES
        for first in range(start, stop, limit):
            old = read_at(
                self._files[file], first * _BLOCK_BYTES, min(stop - first, limit) * _BLOCK_BYTES
            )
            used = np.maximum.reduceat(old, np.arange(0, len(old), _BLOCK_BYTES)) != 0
            for low, high in _ranges(np.arange(len(used)), np.diff(used)):
                run = FileBytes(
                    file,
                    (first + low) * _BLOCK_BYTES,
                    old[low * _BLOCK_BYTES : high * _BLOCK_BYTES],
                )
                if not used[low]:
                    self.write([run])
                self._log.append(run, is_zero=not used[low])


def create_sparse(path: Path, size: int, allocated: Iterable[tuple[int, int]]) -> None:
    """Makes a file of zeros in which only some `(offset, length)` ranges take disk space.

    On tmpfs even a read through a map takes space, and kills the process if there is none.
    """
    with open(path, "wb", buffering=0) as file:
        file.truncate(size)
        for offset, length in allocated:
            write_at(file, offset, bytes(length))


def _ranges(numbers: np.ndarray, breaks: np.ndarray) -> Iterator[tuple[int, int]]:
    """Splits rising numbers after each one that `breaks` marks, and yields `(start, stop)`."""
    for part in np.split(numbers, np.flatnonzero(breaks) + 1):
        if len(part):
            yield int(part[0]), int(part[-1]) + 1
