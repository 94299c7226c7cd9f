"""A folder's state files, which hold the arrays that an open replay keeps in memory.

Each flush writes one, with only the pieces of those arrays that have changed. Opening applies the
files in order. So that they do not pile up, each also rewrites the next part of the
unchanged pieces, in a *sweep* over all of them. Once a sweep is complete, the files from before it
are deleted.
"""

import json
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from jaxreplay.backend.memory import empty_aligned, total_bytes
from jaxreplay.io.persistence import Header, sync, sync_path
from jaxreplay.replay.folder_files import damaged, numbered, write_at

PIECE_BYTES = 256
_PREFIX, _UNFINISHED, _FORMAT_1_NAME = "state-", "state.new", "state"
_MAX_HEADER_BYTES = 2**24
_SWEEP_SEGMENTS = 256
_MIN_SWEPT_BYTES = 2**20
_CHUNK_BYTES = 2**24


class _ArrayPieces(NamedTuple):
    """The pieces of one array that go into a state file."""

    piece_bytes: int
    included: np.ndarray
    chunks: Iterable[np.ndarray]


class StateFiles:
    """Writes a folder's state files, one at a time.

    Attributes:
        header: The header of the last flush, or None if the folder is new.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self._unsaved: dict[str, np.ndarray] = {}
        """For each array, which pieces have changed since the last flush."""
        self._compared: dict[str, np.ndarray] = {}
        """The arrays whose changes are not tracked, in pieces, as of the last snapshot."""
        self._compared_changes = 0
        self.header: Header | None = None
        if (newest := self._path(max(numbered(root, _PREFIX), default=0))).exists():
            with open(newest, "rb") as file:
                header = self._read_header(file)
            self.header = {"files": [header["flush"]], "sweep": [header["flush"] + 1, 0]} | header

    @property
    def flush(self) -> int:
        """The last flush's number. At 0, the folder holds no steps."""
        return self.header["flush"] if self.header else 0

    def read(self, shapes: dict[str, Any], tracked: Iterable[str]) -> dict[str, np.ndarray]:
        """Returns the arrays as of the last flush, given their shapes and dtypes."""
        assert self.header is not None
        memory = {name: _zeros(total_bytes(x)) for name, x in shapes.items()}
        for number in self.header["files"]:
            if not (path := self._path(number)).is_file():
                raise damaged(self._root, f"its file '{_PREFIX}{number}' is missing")
            with open(path, "rb") as file:
                header = self._read_header(file)
                if header["flush"] != number:
                    raise damaged(self._root, f"its file '{_PREFIX}{number}' is missing")
                for name, *described in header["contents"]:
                    if "files" in header:
                        is_intact = _read_pieces(file, memory[name], *described)
                    else:
                        size = total_bytes(shapes[name])
                        is_intact = _read_format_1(file, memory[name][:size], *described)
                    if not is_intact:
                        problem = f"the array {name!r} in {path.name} does not match its checksum"
                        raise damaged(self._root, problem)
        self._compared = {name: _in_pieces(x) for name, x in memory.items() if name not in tracked}
        return {
            name: memory[name][: total_bytes(x)].view(x.dtype).reshape(x.shape)
            for name, x in shapes.items()
        }

    def note_changes(self, name: str, changed: np.ndarray) -> None:
        """Marks some pieces of an array for the next flush to write."""
        self._unsaved[name] = changed | self._unsaved.get(name, False)

    def snapshot(
        self, header: Header, tracked: dict[str, np.ndarray], others: dict[str, Any], copy: bool
    ) -> Callable[[], None]:
        """Returns the function that writes a flush, which the folder then opens with.

        Args:
            header: It has the number of the `flush`.
            tracked: `[pieces, bytes]` for each array whose changes have been noted. Without
                `copy`, they must not change before the function has run.
            others: Immutable arrays. Their changes are found by comparing with the last snapshot.
        """
        changed = sum(np.count_nonzero(self._unsaved[k]) * x.shape[1] for k, x in tracked.items())
        total = total_bytes([tracked, others])
        sweep_range, sweep_entries = self._next_sweep_range(
            header["flush"], changed + self._compared_changes, total
        )
        contents = {
            name: self._pieces_to_write(name, x, sweep_range, copy) for name, x in tracked.items()
        }

        def write() -> None:
            self._compare(others)
            rest = {
                k: self._pieces_to_write(k, x, sweep_range, False)
                for k, x in self._compared.items()
            }
            self._write(header | sweep_entries, contents | rest)

        return write

    def remove_unused(self) -> None:
        assert self.header is not None
        needed = {self._path(number) for number in self.header["files"]}
        for path in {self._root / _FORMAT_1_NAME, *numbered(self._root, _PREFIX).values()} - needed:
            path.unlink(missing_ok=True)

    def _next_sweep_range(self, flush: int, changed: int, total: int) -> tuple[range, Header]:
        """Returns the segments that this flush sweeps, and its header's entries about the sweep.

        It sweeps twice what has changed, so that a sweep's files take little more than the arrays.
        """
        last = self.header or {"files": [], "sweep": [flush, 0]}
        length = -(-_SWEEP_SEGMENTS * max(2 * changed, _MIN_SWEPT_BYTES) // max(total, 1))
        began, start = (flush, 0) if length >= _SWEEP_SEGMENTS else last["sweep"]
        # Flush 0 has no arrays. Were its file kept, a folder that lost the others would look empty.
        files = [*filter(None, last["files"]), flush]
        stop = min(start + int(length), _SWEEP_SEGMENTS)
        if stop < _SWEEP_SEGMENTS:
            return range(start, stop), {"files": files, "sweep": [began, stop]}
        files = [number for number in files if number >= began]
        return range(start, stop), {"files": files, "sweep": [flush + 1, 0]}

    def _compare(self, arrays: dict[str, Any]) -> None:
        self._compared_changes = 0
        for name, array in arrays.items():
            new = _in_pieces(np.asarray(array))
            old = self._compared[name].view(np.uint64) if name in self._compared else 0
            self.note_changes(name, changed := (new.view(np.uint64) != old).any(axis=1))
            self._compared[name] = new
            self._compared_changes += int(np.count_nonzero(changed)) * PIECE_BYTES

    def _pieces_to_write(
        self, name: str, pieces: np.ndarray, sweep_range: range, copy: bool
    ) -> _ArrayPieces:
        included = self._unsaved[name].copy()
        swept = slice(
            *(len(pieces) * x // _SWEEP_SEGMENTS for x in (sweep_range.start, sweep_range.stop))
        )
        included[swept] |= pieces[swept].max(axis=1, initial=0) != 0  # Opening starts from zeros.
        chunks = (pieces[x] for x in _in_chunks(included, pieces.shape[1]))
        return _ArrayPieces(pieces.shape[1], included, list(chunks) if copy else chunks)

    def _write(self, header: Header, contents: dict[str, _ArrayPieces]) -> None:
        listed = [[name, x.piece_bytes, len(x.included)] for name, x in contents.items()]
        line = json.dumps(header | {"contents": listed}).encode() + b"\n"
        unfinished = self._root / _UNFINISHED
        try:
            with open(unfinished, "wb", buffering=0) as file:
                end = write_at(file, 0, line + _checksum_line(line))
                for content in contents.values():
                    end = _write_pieces(file, end, content)
                sync(file.fileno())
        except OSError:
            unfinished.unlink(missing_ok=True)
            raise
        os.replace(unfinished, self._root / f"{_PREFIX}{header['flush']}")
        sync_path(self._root)
        self.header, self._unsaved = header, {}

    def _path(self, flush: int) -> Path:
        path, old = self._root / f"{_PREFIX}{flush}", self._root / _FORMAT_1_NAME
        return old if old.exists() and not path.exists() else path

    def _read_header(self, file: BinaryIO) -> Header:
        line, name = file.readline(_MAX_HEADER_BYTES), Path(file.name).name
        if file.readline(_MAX_HEADER_BYTES) != _checksum_line(line) or not line:
            raise damaged(self._root, f"the header of {name} does not match its checksum")
        return json.loads(line)


def _write_pieces(file: BinaryIO, end: int, content: _ArrayPieces) -> int:
    bitmap = np.packbits(content.included)
    end, checksum = write_at(file, end, bitmap), zlib.crc32(bitmap.data)
    for chunk in content.chunks:
        end, checksum = write_at(file, end, chunk.ravel()), zlib.crc32(chunk.data, checksum)
    return write_at(file, end, checksum.to_bytes(4, "little"))


def _read_pieces(file: BinaryIO, memory: np.ndarray, piece_bytes: int, count: int) -> bool:
    """Undoes `_write_pieces`, into `memory`. Returns whether the bytes were as written."""
    pieces = memory[: count * piece_bytes].reshape(count, piece_bytes)
    bitmap = file.read(-(-count // 8))
    included = np.unpackbits(np.frombuffer(bitmap, np.uint8))[:count].view(bool)
    checksum = zlib.crc32(bitmap)
    for numbers in _in_chunks(included, piece_bytes):
        if len(data := file.read(len(numbers) * piece_bytes)) < len(numbers) * piece_bytes:
            return False
        pieces[numbers] = np.frombuffer(data, np.uint8).reshape(-1, piece_bytes)
        checksum = zlib.crc32(data, checksum)
    return file.read(4) == checksum.to_bytes(4, "little")


def _read_format_1(file: Any, memory: np.ndarray, checksum: int) -> bool:
    return file.readinto(memory.data) == len(memory) and zlib.crc32(memory.data) == checksum


def _in_chunks(included: np.ndarray, piece_bytes: int) -> Iterator[np.ndarray]:
    """Yields the numbers of the included pieces, a few megabytes of pieces at a time."""
    numbers, most = np.flatnonzero(included), _CHUNK_BYTES // piece_bytes
    return (numbers[start : start + most] for start in range(0, len(numbers), most))


def _zeros(size: int) -> np.ndarray:
    """Returns at least `size` zero bytes, rounded up to whole pieces."""
    memory = empty_aligned((size + -size % PIECE_BYTES,), np.uint8)
    memory.fill(0)
    return memory


def _in_pieces(array: np.ndarray) -> np.ndarray:
    """Returns a copy of an array's bytes, as `[pieces, PIECE_BYTES]`."""
    memory = _zeros(array.nbytes)
    memory[: array.nbytes] = array.reshape(-1).view(np.uint8)
    return memory.reshape(-1, PIECE_BYTES)


def _checksum_line(line: bytes) -> bytes:
    return b"%d\n" % zlib.crc32(line)
