"""Saving over a checkpoint: a new data folder is filled beside the old, then the manifest moves.

It is safe without a lock. A save commits only if the manifest is the one that it began with, so
once one has committed, every other data folder that was there before is of no use.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator

from jaxreplay.io.checkpoints import manifest
from jaxreplay.io.checkpoints.folder import Folder

_DATA = re.compile(r"data-[0-9a-f]{16}")

Commit = Callable[[manifest.Manifest], None]


def data_name(token: bytes) -> str:
    return f"data-{token.hex()}"


@contextlib.contextmanager
def staged(folder: Folder, data: str) -> Iterator[Commit]:
    """Yields the function that makes the folder `data` the checkpoint. If not, it is removed."""
    with folder.locked(to_write=True) as alone:
        generation, in_use = folder.generation(manifest.NAME), current_data(folder)
        if not in_use:
            _require_ours(folder)
        if alone and in_use is not None:
            # What killed saves left behind may be the room that this one needs.
            for name in _data_folders(folder) - {in_use}:
                folder.remove(name)
        try:
            yield functools.partial(_commit, folder, generation)
        except BaseException:
            if current_data(folder) != data:
                folder.remove(data)
            raise


def current_data(folder: Folder) -> str | None:
    """The data folder in use: "" if there is no manifest, and None if it is damaged."""
    try:
        return str(manifest.read("save", folder)["data"])
    except FileNotFoundError:
        return ""
    except manifest.Damaged:
        return None


def _commit(folder: Folder, generation: bytes, content: manifest.Manifest) -> None:
    data = content["data"]
    superseded = _data_folders(folder) - {data}
    if not folder.publish(manifest.NAME, manifest.dumps(content), generation, data):
        raise OSError("another save to the same place finished while this one ran")
    # A local folder checks and renames in two steps, between which another save may have done so.
    for name in superseded - {current_data(folder)}:
        folder.remove(name)


def _data_folders(folder: Folder) -> set[str]:
    return set(filter(_DATA.fullmatch, folder.names()))


def _require_ours(folder: Folder) -> None:
    data = _data_folders(folder)
    if others := sorted(folder.names() - data - ({manifest.NAME} if data else set()) - {""}):
        raise FileExistsError(
            f"save: '{folder}' is not a checkpoint, and holds {others[0]!r}. "
            "Pass a new or empty folder."
        )
