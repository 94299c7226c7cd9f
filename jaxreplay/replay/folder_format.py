"""A folder's marker and lock, and the names and settings in its header. The manual has the format.

The arrays are a `Store`'s own, so the format pins how `storage/` lays them out. A change to that
needs a new `VERSION`, and code that converts the older ones.
"""

import contextlib
import errno
import json
import os
from pathlib import Path
from typing import Any, BinaryIO

import jax

from jaxreplay.buffer import Buffer
from jaxreplay.io import trees
from jaxreplay.io.checkpoints import settings
from jaxreplay.io.syncing import sync
from jaxreplay.replay.disk import write_at
from jaxreplay.replay.state_files import Header
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.ring import Ring
from jaxreplay.storage.store import Store
from jaxreplay.storage.tiled_frames import TiledFrames

FORMAT = "jaxreplay folder"
VERSION = 2
MARKER, SPARE, SUFFIX = "jaxreplay.json", "spare", ".bin"
_MARKER_TEXT = json.dumps({"format": FORMAT, "version": VERSION}).encode() + b"\n"
_MOST_MARKER_BYTES = 2**16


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
        text = os.pread(marker.fileno(), _MOST_MARKER_BYTES, 0)
        if text or len(names) > 1:
            _require_known_format(root, text)
        else:
            mark_version(root)
        stack.pop_all()
    return marker


def mark_version(root: Path) -> None:
    """Makes earlier releases refuse the folder. Their markers are of the same length."""
    if (root / MARKER).read_bytes() != _MARKER_TEXT:
        with open(root / MARKER, "r+b", buffering=0) as file:
            file.truncate(write_at(file, 0, _MARKER_TEXT))
            sync(file.fileno())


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


def describe(buffer: Buffer, layout: Layout) -> Header:
    """The header's entries for the buffer and its records."""
    record = _as_read_back(settings.describe_record(layout))
    return {"settings": _describe_settings(buffer, layout), "record": record}


def describe_arrays(layout: Layout, shapes: dict[str, Any], files: set[str]) -> Header:
    """The header's entries for the arrays, of which some have `files`."""
    arrays = {
        name: {"shape": x.shape, "dtype": x.dtype.name, "file": name in files}
        for name, x in shapes.items()
    }
    return _as_read_back({"frames": layout.frames, "arrays": arrays})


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
    for name, old in theirs.items():
        _require_equal(root, name, old, own["settings"][name])
    _require_equal(root, "frame_stack", saved["record"]["stacks"], own["record"]["stacks"])


def require_same_arrays(root: Path, saved: Header, own: Header) -> None:
    for name in saved["arrays"] | own["arrays"]:
        old, new = saved["arrays"].get(name), own["arrays"].get(name)
        _require_equal(root, f"the array {name!r}", old, new)


def _require_equal(root: Path, name: str, old: Any, new: Any) -> None:
    if old != new:
        raise ValueError(
            f"Replay: in the folder '{root}', {name} is {old}, but the buffer's is {new}. Open it "
            "with the buffer that made it, or pass a new folder."
        )
