"""The files of a folder's large arrays, and the undo logs that roll them back."""

import mmap
import os
import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from jaxreplay.io.syncing import sync, sync_path

# Reads and writes a folder's files. Writes use `pwrite`, which reports a full disk.


_ZEROS_AT_ONCE = 2**22


class Damaged(ValueError):
    """A folder's files are not as they were written."""

    def __init__(self, root: Path, problem: str) -> None:
        super().__init__(
            f"Replay: the folder '{root}' is damaged: {problem}. Use another copy of it."
        )


def write_at(file: BinaryIO, offset: int, data: Any) -> int:
    """Writes all the bytes, and returns the offset after them."""
    rest = memoryview(data)
    while len(rest):
        written = os.pwrite(file.fileno(), rest, offset)
        rest, offset = rest[written:], offset + written
    return offset


def read_at(file: BinaryIO, offset: int, length: int) -> np.ndarray:
    """The bytes that the file has of this range."""
    return np.frombuffer(os.pread(file.fileno(), length, offset), np.uint8)


def write_zeros(path: Path, start: int, stop: int) -> None:
    """Makes a file of `start` zeros longer, and takes the disk for it."""
    with open(path, "ab", buffering=0) as file:
        file.truncate(start)
        for offset in range(start, stop, _ZEROS_AT_ONCE):
            write_at(file, offset, bytes(min(stop - offset, _ZEROS_AT_ONCE)))


def numbered(root: Path, prefix: str) -> dict[int, Path]:
    """The folder's files that are named `prefix` and a number."""
    numbers = (x.removeprefix(prefix) for x in os.listdir(root) if x.startswith(prefix))
    return {int(x): root / f"{prefix}{x}" for x in numbers if x.isdecimal()}


# A folder's undo logs: what its large files held at a flush, wherever they changed after it.
#
# Each flush begins a log as it takes its snapshot. Adds go on while the snapshot is written, so
# until then the way back to the last flush leads through several logs, newest first.


MOST_ENTRY_BYTES = 2**22
_PREFIX, _FORMAT_1_NAME = "undo-", "undo"
_HEAD = struct.Struct("<QQ?")
"""The flush's number, the offset up to which the entries are whole, and whether a log follows."""
_ENTRY = struct.Struct("<QQQI?")
"""The flush's number, the file's, the offset, the length, and whether the bytes follow."""
_CHECKSUM = struct.Struct("<I")
_FIRST_ENTRY = _HEAD.size + _CHECKSUM.size


class Run(NamedTuple):
    """Bytes for one of the large files."""

    file: int
    offset: int
    data: np.ndarray


class UndoLog:
    """The log that is being written. It begins empty, in place of any with the same number."""

    def __init__(self, root: Path, flush: int) -> None:
        self.flush, self._whole, self._end = flush, _FIRST_ENTRY, _FIRST_ENTRY
        # An old log is not cut to nothing first, since a kill then would leave it without a head.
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
        return self._whole == _FIRST_ENTRY

    def append(self, old: Run, is_zero: bool) -> None:
        """Adds an entry, which counts once it is committed."""
        head = _ENTRY.pack(self.flush, old.file, old.offset, len(old.data), not is_zero)
        body = old.data[:0] if is_zero else old.data
        head += _CHECKSUM.pack(zlib.crc32(body.data, zlib.crc32(head)))
        self._end = write_at(self._file, write_at(self._file, self._end, head), body)

    def commit(self) -> None:
        """Syncs the entries. The head needs no sync: whole entries past its end count too."""
        sync(self._file.fileno())
        self._whole = self._end
        self._write_head(has_next=False)

    def drop_uncommitted(self) -> None:
        self._end = self._whole
        self._file.truncate(self._whole)

    def seal(self) -> None:
        """Notes that the next flush's log goes on from this one."""
        self._write_head(has_next=True)
        sync(self._file.fileno())

    def _write_head(self, has_next: bool) -> None:
        head = _HEAD.pack(self.flush, self._whole, has_next)
        write_at(self._file, 0, head + _CHECKSUM.pack(zlib.crc32(head)))


def way_back(root: Path, flush: int) -> Iterator[Run]:
    """Yields the writes that lead back to `flush`. It raises `Damaged` if any are missing."""
    logs, number, old = [], flush, root / _FORMAT_1_NAME
    has_next = not old.exists()
    while has_next:
        if not (path := root / f"{_PREFIX}{number}").is_file():
            raise Damaged(root, f"its undo log for flush {number} is missing")
        whole, has_next = _read_head(path, number)
        logs.append((path, number, whole))
        number += 1
    for path, number, whole in reversed(logs):
        with open(path, "rb") as file:
            place = _FIRST_ENTRY
            while found := _entry_at(file, place, number):
                run, place = found
                yield run
        if place < whole:
            raise Damaged(root, f"{path.name} is cut short, or does not match its checksums")
    if old.exists():
        yield from _entries_of_format_1(old, flush)


def remove_earlier(root: Path, flush: int) -> None:
    for number, path in numbered(root, _PREFIX).items():
        if number < flush:
            path.unlink()


def remove_others(root: Path, flush: int) -> None:
    """Removes the logs that have been rolled back, for good."""
    for path in {root / _FORMAT_1_NAME, *numbered(root, _PREFIX).values()}:
        if path.name != f"{_PREFIX}{flush}":
            path.unlink(missing_ok=True)
    sync_path(root)


def _read_head(path: Path, flush: int) -> tuple[int, bool]:
    with open(path, "rb") as file:
        head, checksum = file.read(_HEAD.size), file.read(_CHECKSUM.size)
    if checksum != _CHECKSUM.pack(zlib.crc32(head)) or _HEAD.unpack(head)[0] != flush:
        raise Damaged(path.parent, f"the head of {path.name} does not match its checksum")
    return _HEAD.unpack(head)[1:]


def _entry_at(log: BinaryIO, place: int, flush: int) -> tuple[Run, int] | None:
    """The entry and the place after it, if a whole one of this flush is there."""
    size = _ENTRY.size + _CHECKSUM.size
    if len(head := read_at(log, place, size).tobytes()) < size:
        return None
    number, file, offset, length, has_body = _ENTRY.unpack_from(head)
    if number != flush or length > MOST_ENTRY_BYTES:
        return None
    body = read_at(log, place + size, length * has_body)
    checksum = zlib.crc32(body.data, zlib.crc32(head[: _ENTRY.size]))
    if _CHECKSUM.pack(checksum) != head[_ENTRY.size :]:
        return None
    data = body if has_body else np.zeros(length, np.uint8)
    return Run(file, offset, data), place + size + len(body)


def _entries_of_format_1(path: Path, flush: int) -> Iterator[Run]:
    """That log has no head, so only a whole entry after a broken one tells damage from a kill."""
    with open(path, "rb") as file:
        place = 0
        while found := _entry_at(file, place, flush):
            run, place = found
            yield run
        if place == path.stat().st_size:
            return
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            while (place := content.find(flush.to_bytes(8, "little"), place + 1)) >= 0:
                if _entry_at(file, place, flush):
                    raise Damaged(path.parent, f"{path.name} does not match its checksums")


# A folder's large arrays: sparse files that are read through maps, and can be rolled back.
#
# They are not written through the maps, since a full disk would then kill the process. Before a
# block changes for the first time after a flush, its old content goes to the undo log, and the log
# to the disk.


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
            remove_others(root, flush)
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
        most = MOST_ENTRY_BYTES // _BLOCK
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
