"""A folder's undo logs: what its large files held at a flush, wherever they changed after it.

Each flush begins a log as it takes its snapshot. Adds go on while the snapshot is written, so until
then the way back to the last flush leads through several logs, newest first.
"""

import mmap
import os
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from jaxreplay.io.syncing import sync, sync_path
from jaxreplay.replay.disk import Damaged, numbered, read_at, write_at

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
