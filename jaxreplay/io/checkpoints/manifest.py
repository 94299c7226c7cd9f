"""The manifest, which lists a checkpoint's contents, and the protocol that commits a save."""

import contextlib
import functools
import json
import re
import zlib
from collections.abc import Callable, Iterator

from jaxreplay.io.checkpoints.folder import CLAIM_SUFFIX, MANIFEST, CheckpointFolder
from jaxreplay.io.persistence import DamagedError, FileFormat, Header, as_json

FORMAT = FileFormat("jaxreplay checkpoint", 4, "the checkpoint in")


class ReplacedError(OSError):
    """Another save committed, and deleted the data that was being read."""


def damaged(folder: CheckpointFolder, problem: str) -> DamagedError:
    return FORMAT.damaged("load", folder, problem)


def dumps(entries: Header) -> str:
    """Returns the text of a manifest with these entries, its format and its checksum."""
    manifest = as_json(FORMAT.header() | entries)
    return json.dumps(manifest | {"crc32": _checksum(manifest)}) + "\n"


def _checksum(manifest: Header) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode())


def read(folder: CheckpointFolder) -> bytes:
    """Returns the manifest's bytes. In a bucket, they are blank until the first save commits."""
    found = folder.read(MANIFEST)
    return b"\n" if found is None else found


def parse(where: str, folder: CheckpointFolder, text: bytes) -> Header:
    """Returns the manifest, if it is undamaged and of a version that this release knows."""
    if text.isspace():
        raise FileNotFoundError(
            f"{where}: no checkpoint in '{folder}': there is no such folder, or it has no "
            f"{MANIFEST}. Pass the path of a finished save()."
        )
    try:
        manifest = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise damaged(folder, f"{MANIFEST} is truncated or is not JSON ({error})") from error
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT.name:
        raise damaged(folder, f"{MANIFEST} is not one that save() wrote")
    if isinstance(version := manifest.get("version"), int):
        FORMAT.require_known_version(where, folder, version)
    if manifest.pop("crc32", None) != _checksum(manifest):
        raise damaged(folder, f"{MANIFEST} does not match its checksum")
    return manifest


# The commit protocol: a new data folder is filled beside the old, then the manifest is replaced.
# It takes no lock, and never waits for another save or asks whether one is alive. Before its first
# write, a save takes a *claim*: the right to commit once. Committing ends the claim, and so does a
# later save. A claim that has ended never comes back. So a data folder can never be used again if
# first its claim has ended, and then the manifest does not name it. Only such folders are deleted.


_DATA_FOLDER = re.compile(r"data-[0-9a-f]{16}")

Commit = Callable[[Header], None]


class OvertakenError(OSError):
    """Another save ended this one's claim."""

    def __init__(self, folder: CheckpointFolder) -> None:
        super().__init__(
            f"save: another save to '{folder}' took over while this one ran, so this state was not "
            "saved. Give each program that saves a path of its own."
        )


def data_folder_name(token: bytes) -> str:
    return f"data-{token.hex()}"


@contextlib.contextmanager
def staged_save(folder: CheckpointFolder, data: str) -> Iterator[Commit]:
    """Yields the function that commits the folder `data`. On an error before that, removes it."""
    _remove_unfinished(folder)
    folder.claim(data)
    try:
        yield functools.partial(_commit, folder)
    except BaseException as error:
        was_claimed = folder.release(data)
        if data not in committed_data_folders(folder):
            folder.remove(data)
            if not was_claimed and isinstance(error, OSError | ValueError):
                raise OvertakenError(folder) from error
        raise


def committed_data_folders(folder: CheckpointFolder) -> set[str]:
    """Returns the data folders that the manifest names, even if it is damaged."""
    return set(_DATA_FOLDER.findall(read(folder).decode("latin-1")))


def _remove_unfinished(folder: CheckpointFolder) -> None:
    """Stops the saves that have not committed, and frees the disk space that they took."""
    names = folder.names()
    started = set(filter(_DATA_FOLDER.fullmatch, (x.removesuffix(CLAIM_SUFFIX) for x in names)))
    _require_only_checkpoint_files(folder, names, started)
    if unfinished := started - committed_data_folders(folder):
        folder.revoke(unfinished)
        for name in unfinished - committed_data_folders(folder):
            folder.remove(name)


def _commit(folder: CheckpointFolder, entries: Header) -> None:
    data, replaced = entries["data"], committed_data_folders(folder)
    # Over a network, a request that was sent twice can report failure after it has succeeded.
    if not folder.commit(data, dumps(entries)) and data not in committed_data_folders(folder):
        raise OvertakenError(folder)
    for name in replaced:  # Its own commit ended its claim.
        folder.remove(name)


def _require_only_checkpoint_files(
    folder: CheckpointFolder, names: set[str], started: set[str]
) -> None:
    ours = {"", *started, *(f"{x}{CLAIM_SUFFIX}" for x in started)}
    try:
        parse("save", folder, read(folder))
        return
    except FileNotFoundError:
        ours.add(MANIFEST)
    except DamagedError:
        ours |= {MANIFEST} if started else set()
    if others := sorted(names - ours):
        raise FileExistsError(
            f"save: '{folder}' is not a checkpoint, and holds {others[0]!r}. "
            "Pass a new or empty folder."
        )
