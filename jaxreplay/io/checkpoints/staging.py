"""The commit protocol: a new data folder is filled beside the old, then the manifest is replaced.

It takes no lock, and never waits for another save or asks whether one is alive. A save holds a
claim from before its first write, and commits by spending it. A claim that has ended never comes
back. So a data folder is of no use for ever if first its claim has ended, and then the manifest
does not name it. Only such folders are deleted.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator

from jaxreplay.io.checkpoints import manifest
from jaxreplay.io.checkpoints.folder import CLAIM_SUFFIX, MANIFEST, Folder

_DATA = re.compile(r"data-[0-9a-f]{16}")

Commit = Callable[[manifest.Manifest], None]


class Overtaken(OSError):
    """Another save ended this one's claim."""

    def __init__(self, folder: Folder) -> None:
        super().__init__(
            f"save: another save to '{folder}' took over while this one ran, so this state was not "
            "saved. Give each program that saves a path of its own."
        )


def data_name(token: bytes) -> str:
    return f"data-{token.hex()}"


@contextlib.contextmanager
def staged(folder: Folder, data: str) -> Iterator[Commit]:
    """Yields the function that makes the folder `data` the checkpoint. If not, it is removed."""
    _remove_unfinished(folder)
    folder.claim(data)
    try:
        yield functools.partial(_commit, folder)
    except BaseException as error:
        was_claimed = folder.release(data)
        if data not in named_data(folder):
            folder.remove(data)
            if not was_claimed and isinstance(error, OSError | ValueError):
                raise Overtaken(folder) from error
        raise


def named_data(folder: Folder) -> set[str]:
    """The data folders that the manifest names, even if it is damaged."""
    return set(_DATA.findall(manifest.content(folder).decode("latin-1")))


def _remove_unfinished(folder: Folder) -> None:
    """Stops the saves that have not committed. What killed ones left may be the room needed."""
    names = folder.names()
    begun = set(filter(_DATA.fullmatch, (x.removesuffix(CLAIM_SUFFIX) for x in names)))
    _require_ours(folder, names, begun)
    if unfinished := begun - named_data(folder):
        folder.revoke(unfinished)
        for name in unfinished - named_data(folder):
            folder.remove(name)


def _commit(folder: Folder, content: manifest.Manifest) -> None:
    data, replaced = content["data"], named_data(folder)
    # Over a network, a request that was sent twice can report failure after it has succeeded.
    if not folder.commit(data, manifest.dumps(content)) and data not in named_data(folder):
        raise Overtaken(folder)
    for name in replaced:  # Its own commit ended its claim.
        folder.remove(name)


def _require_ours(folder: Folder, names: set[str], begun: set[str]) -> None:
    ours = {"", *begun, *(f"{x}{CLAIM_SUFFIX}" for x in begun)}
    try:
        manifest.parse("save", folder, manifest.content(folder))
        return
    except FileNotFoundError:
        ours.add(MANIFEST)
    except manifest.Damaged:
        ours |= {MANIFEST} if begun else set()
    if others := sorted(names - ours):
        raise FileExistsError(
            f"save: '{folder}' is not a checkpoint, and holds {others[0]!r}. "
            "Pass a new or empty folder."
        )
