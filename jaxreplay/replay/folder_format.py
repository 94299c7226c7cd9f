"""What a folder's files are called and hold. The manual describes the format.

The arrays are a `Store`'s own, so the format pins how `storage/` lays them out. A change to that
needs a new `VERSION`, and code that converts the older ones.
"""

import contextlib
import errno
import json
import os
import zlib
from pathlib import Path
from typing import Any, BinaryIO

import jax
import numpy as np

from jaxreplay.backend.memory import empty_aligned
from jaxreplay.buffer import Buffer
from jaxreplay.io import trees
from jaxreplay.io.checkpoints import settings
from jaxreplay.replay.mapped import write_at, write_sparse
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.ring import Ring
from jaxreplay.storage.store import Store
from jaxreplay.storage.tiled_frames import TiledFrames

FORMAT = "jaxreplay folder"
VERSION = 1
MARKER, STATE, UNDO, SPARE, SUFFIX = "jaxreplay.json", "state", "undo", "spare", ".bin"
_NEW_STATE = "state.new"
_MOST_HEADER_BYTES = 2**24

Header = dict[str, Any]


class Damaged(ValueError):
    """A folder's files are not as they were written."""

    def __init__(self, root: Path, problem: str) -> None:
        super().__init__(
            f"Replay: the folder '{root}' is damaged: {problem}. Use another copy of it."
        )


def claim(root: Path) -> BinaryIO:
    """Returns the locked marker of a folder that is ours, or that was new or empty."""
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
        text = os.pread(marker.fileno(), _MOST_HEADER_BYTES, 0)
        if text or len(names) > 1:
            _require_known_format(root, text)
        else:
            marker.write(json.dumps({"format": FORMAT, "version": VERSION}).encode() + b"\n")
            os.fsync(marker.fileno())
        stack.pop_all()
    return marker


def is_in_place(root: Path, marker: BinaryIO) -> bool:
    """Whether `marker` is open, and is that of the folder at `root`."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError):
        return os.path.samestat(os.fstat(marker.fileno()), os.stat(root / MARKER))
    return False


def require_in_place(root: Path, marker: BinaryIO) -> None:
    """Raises if the folder that was claimed has gone, since another may have taken its path."""
    if not is_in_place(root, marker):
        raise FileNotFoundError(errno.ENOENT, "it was deleted or moved while it was open")


def release(marker: BinaryIO) -> None:
    """Unlocks a folder, even if a forked process has the marker open too."""
    import fcntl

    if not marker.closed:
        fcntl.flock(marker, fcntl.LOCK_UN)
        marker.close()


def _require_known_format(root: Path, text: bytes) -> None:
    try:
        found = json.loads(text)
        is_ours, version = found["format"] == FORMAT, int(found["version"])
    except (ValueError, TypeError, KeyError):
        is_ours = False
    if not is_ours:
        raise FileExistsError(
            f"Replay: '{root}' is not a replay's folder: its {MARKER} is something else. Pass a "
            "new or empty folder."
        )
    if version > VERSION:
        raise ValueError(
            f"Replay: the folder '{root}' has format version {version}, but this release knows "
            f"versions up to {VERSION}. Upgrade to a newer jaxreplay."
        )


def array_names(store: Store) -> list[str]:
    """The name of each of a store's leaves. They outlast the names of its fields."""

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


def describe(buffer: Buffer, layout: Layout, shapes: dict[str, Any], files: set[str]) -> Header:
    """The part of the header that never changes."""
    arrays = {
        name: {"shape": x.shape, "dtype": x.dtype.name, "file": name in files}
        for name, x in shapes.items()
    }
    record = settings.describe_record(layout)
    described = {"settings": _describe_settings(buffer, layout), "record": record, "arrays": arrays}
    return _as_read_back(described)


def _describe_settings(buffer: Any, layout: Layout) -> Header:
    described = settings.describe(buffer, layout) | {"donate": True}
    return _as_read_back({name: x for name, x in described.items() if name != "given"})


def _as_read_back(content: Header) -> Header:
    return json.loads(json.dumps(content, default=lambda x: x.item()))  # For NumPy's scalars.


def require_same(root: Path, saved: Header, own: Header, layout: Layout) -> None:
    """Raises unless a saved header is of the buffer and the records that `own` describes."""
    where = f"Replay: in the folder '{root}',"
    if mismatch := settings.record_mismatch(saved["record"], layout.schema):
        raise ValueError(f"{where} {mismatch}. Add records like those, or pass a new folder.")
    theirs = saved["settings"]
    with contextlib.suppress(trees.UnknownClass):
        # This fills in the defaults of any settings that are newer than the folder.
        rebuilt = _describe_settings(settings.rebuild(theirs), layout)
        theirs = theirs | {name: rebuilt[name] for name in ("view", "sampler")}
    pairs = [(name, x, own["settings"][name]) for name, x in theirs.items()]
    pairs += [
        ("frame_stack", saved["record"]["stacks"], own["record"]["stacks"]),
        *(
            (f"the array {name!r}", saved["arrays"].get(name), own["arrays"].get(name))
            for name in saved["arrays"] | own["arrays"]
        ),
    ]
    for name, old, new in pairs:
        if old != new:
            raise ValueError(
                f"{where} {name} is {old}, but the buffer's is {new}. Open it with the buffer "
                "that made it, or pass a new folder."
            )


def write_state(root: Path, header: Header, arrays: dict[str, Any]) -> None:
    """Writes the next state file beside the present one. `arrays` are those without a file."""
    contents = {name: _bytes_of(np.asarray(x)) for name, x in arrays.items()}
    checksums = [[name, zlib.crc32(x.data)] for name, x in contents.items()]
    line = json.dumps(header | {"contents": checksums}).encode() + b"\n"
    try:
        with open(root / _NEW_STATE, "wb", buffering=0) as file:
            end = write_at(file, 0, line + _checksum_line(line))
            for data in contents.values():
                write_sparse(file, end, data)
                end += len(data)
            file.truncate(end)
            os.fsync(file.fileno())
    except OSError:
        (root / _NEW_STATE).unlink(missing_ok=True)
        raise


def commit_state(root: Path) -> None:
    """Makes what `write_state` wrote the folder's state."""
    os.replace(root / _NEW_STATE, root / STATE)
    sync_names(root)


def sync_names(root: Path) -> None:
    descriptor = os.open(root, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def read_header(root: Path) -> Header | None:
    """The state file's header, or None if the folder is new."""
    if not (root / STATE).exists():
        if any(root.glob(f"*{SUFFIX}")):
            raise Damaged(root, f"its file {STATE!r} is missing")
        return None
    with open(root / STATE, "rb") as file:
        return _read_header(root, file)


def require_files(root: Path, sizes: dict[Path, int]) -> None:
    """Raises unless the files are whole. A read past the end of a map would kill the process."""
    for path, size in sizes.items():
        if not path.is_file() or path.stat().st_size != size:
            raise Damaged(root, f"{path.name} is missing, or of another length")
    if not (root / UNDO).is_file():
        raise Damaged(root, f"{UNDO} is missing")


def read_arrays(root: Path, shapes: dict[str, Any]) -> dict[str, np.ndarray]:
    """The arrays of the state file, given their shapes and dtypes."""
    arrays = {}
    with open(root / STATE, "rb") as file:
        for name, checksum in _read_header(root, file)["contents"]:
            arrays[name] = empty_aligned(shapes[name].shape, shapes[name].dtype)
            data = _bytes_of(arrays[name]).data
            if file.readinto(data) != len(data) or zlib.crc32(data) != checksum:
                raise Damaged(root, f"the array {name!r} does not match its checksum")
    return arrays


def _read_header(root: Path, file: BinaryIO) -> Header:
    line = file.readline(_MOST_HEADER_BYTES)
    if file.readline(_MOST_HEADER_BYTES) != _checksum_line(line) or not line:
        raise Damaged(root, f"the header of its file {STATE!r} does not match its checksum")
    return json.loads(line)


def _checksum_line(line: bytes) -> bytes:
    return b"%d\n" % zlib.crc32(line)


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)
