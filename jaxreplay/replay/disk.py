"""Reads and writes a folder's files. Writes use `pwrite`, which reports a full disk."""

import os
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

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
