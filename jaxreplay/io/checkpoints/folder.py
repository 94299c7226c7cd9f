"""A checkpoint's folder: a new data folder is filled beside the old, then the manifest moves."""

import contextlib
import os
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from jaxreplay.io.checkpoints import manifest

_DATA = re.compile(r"data-[0-9a-f]{16}")


def data_name(token: bytes) -> str:
    return f"data-{token.hex()}"


@contextlib.contextmanager
def locked(folder: Path, *, exclusive: bool) -> Iterator[None]:
    """Keeps another program's save from deleting data that is in use, where locks exist."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):
                handle = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, handle)
                fcntl.flock(handle, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
                # An env worker forked meanwhile shares the handle, so closing is not enough.
                stack.callback(fcntl.flock, handle, fcntl.LOCK_UN)
        yield


@contextlib.contextmanager
def staged(folder: Path, name: str) -> Iterator[None]:
    """Makes the data folder `name`. On leaving, only the data that the manifest names is left."""
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"save: '{folder}' is a file, but a checkpoint is a folder.")
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder, exclusive=True):
        _require_ours(folder)
        # What killed saves left behind may be the room that this one needs.
        _sweep(folder)
        try:
            (folder / name).mkdir()
            yield
        finally:
            if current(folder) != name:
                shutil.rmtree(folder / name, ignore_errors=True)
            _sweep(folder)
            if is_new and not any(folder.iterdir()):
                folder.rmdir()


def current(folder: Path) -> str | None:
    """The data folder in use: "" if there is no manifest, and None if it is damaged."""
    try:
        return str(manifest.read("save", folder)["data"])
    except FileNotFoundError:
        return ""
    except manifest.Damaged:
        return None


def _require_ours(folder: Path) -> None:
    if current(folder):
        return
    names = {entry.name for entry in folder.iterdir()} - {".DS_Store", "lost+found"}
    data = set(filter(_DATA.fullmatch, names))
    if others := sorted(names - data - ({manifest.NAME} if data else set())):
        raise FileExistsError(
            f"save: '{folder}' is not a checkpoint, and holds {others[0]!r}. "
            "Pass a new or empty folder."
        )


def _sweep(folder: Path) -> None:
    if (keep := current(folder)) is not None:
        for entry in folder.iterdir():
            if _DATA.fullmatch(entry.name) and entry.name != keep:
                shutil.rmtree(entry, ignore_errors=True)


def commit(folder: Path, content: manifest.Manifest) -> None:
    """Makes the data that `content` names the checkpoint, in one step."""
    draft = folder / content["data"] / manifest.NAME
    draft.write_text(manifest.dumps(content), encoding="ascii")
    for path in (draft, draft.parent, folder):
        flush(path)
    os.replace(draft, folder / manifest.NAME)
    flush(folder)


def flush(path: Path) -> None:
    """Waits until a file, or a folder's list of names, would survive a power cut."""
    if sys.platform != "win32":
        handle = os.open(path, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)
