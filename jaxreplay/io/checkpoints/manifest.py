"""The one file that says what a checkpoint holds. Replacing it is what commits a save."""

import contextlib
import functools
import json
import math
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxreplay.io.checkpoints.folder import CLAIM_SUFFIX, MANIFEST, Folder
from jaxreplay.io.checkpoints.metadata import EnvRanges

FORMAT = "jaxreplay checkpoint"
VERSION = 3

Manifest = dict[str, Any]


class Damaged(ValueError):
    """A checkpoint's files are not as they were written."""

    def __init__(self, folder: Folder, problem: str) -> None:
        super().__init__(
            f"load: the checkpoint in '{folder}' is damaged: {problem}. Use another copy of it."
        )


def dumps(entries: Manifest) -> str:
    manifest = {"format": FORMAT, "version": VERSION, **entries}
    # Settings may be NumPy scalars.
    manifest = json.loads(json.dumps(manifest, default=lambda x: x.item()))
    return json.dumps(manifest | {"crc32": _checksum(manifest)}) + "\n"


def _checksum(manifest: Manifest) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode())


def content(folder: Folder) -> bytes:
    """The manifest's bytes. In a bucket, it is blank until the first save has committed."""
    found = folder.read(MANIFEST)
    return b"\n" if found is None else found


def parse(where: str, folder: Folder, text: bytes) -> Manifest:
    """Returns the manifest, if it is whole and of a version that this release knows."""
    if text.isspace():
        raise FileNotFoundError(
            f"{where}: no checkpoint in '{folder}': there is no such folder, or it has no "
            f"{MANIFEST}. Pass the path of a finished save()."
        )
    try:
        manifest = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Damaged(folder, f"{MANIFEST} is truncated or is not JSON ({error})") from error
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise Damaged(folder, f"{MANIFEST} is not one that save() wrote")
    if isinstance(version := manifest.get("version"), int) and version > VERSION:
        raise ValueError(
            f"{where}: the checkpoint in '{folder}' has format version {version}, but this "
            f"release knows versions up to {VERSION}. Upgrade to a newer jaxreplay."
        )
    if manifest.pop("crc32", None) != _checksum(manifest):
        raise Damaged(folder, f"{MANIFEST} does not match its checksum")
    return manifest


def env_ranges(manifest: Manifest) -> EnvRanges:
    """Returns each env's saved steps. Raises `ValueError` if the manifest contradicts itself."""
    settings, ranges = manifest["settings"], EnvRanges(**columns(manifest, "envs"))
    steps_per_env = -(-settings["capacity"] // settings["num_envs"])
    if (ranges.size > steps_per_env).any() or (ranges.slot >= steps_per_env).any():
        raise ValueError(f"an env has more steps than the {steps_per_env} that it can hold")
    if (steps := sum(part["steps"] for part in manifest["parts"])) != ranges.size.sum():
        raise ValueError(f"its parts have {steps} steps, but its envs have {ranges.size.sum()}")
    return ranges


def columns(manifest: Manifest, name: str) -> dict[str, np.ndarray]:
    """One of the tables that have a number per env."""
    states = math.prod(manifest["batch"]["shape"]) if manifest["batch"] else 1
    table = {key: np.array(column, np.int32) for key, column in manifest[name].items()}
    for key, column in table.items():
        if column.shape != (states * manifest["settings"]["num_envs"],) or (column < 0).any():
            raise ValueError(f"{name}.{key} is not one natural number per env")
    return table


# The commit protocol: a new data folder is filled beside the old, then the manifest is replaced.
#
# It takes no lock, and never waits for another save or asks whether one is alive. A save holds a
# claim from before its first write, and commits by spending it. A claim that has ended never comes
# back. So a data folder is of no use for ever if first its claim has ended, and then the manifest
# does not name it. Only such folders are deleted.


_DATA = re.compile(r"data-[0-9a-f]{16}")

Commit = Callable[[Manifest], None]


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
    return set(_DATA.findall(content(folder).decode("latin-1")))


def _remove_unfinished(folder: Folder) -> None:
    """Stops the saves that have not committed. What killed ones left may be the room needed."""
    names = folder.names()
    begun = set(filter(_DATA.fullmatch, (x.removesuffix(CLAIM_SUFFIX) for x in names)))
    _require_ours(folder, names, begun)
    if unfinished := begun - named_data(folder):
        folder.revoke(unfinished)
        for name in unfinished - named_data(folder):
            folder.remove(name)


def _commit(folder: Folder, content: Manifest) -> None:
    data, replaced = content["data"], named_data(folder)
    # Over a network, a request that was sent twice can report failure after it has succeeded.
    if not folder.commit(data, dumps(content)) and data not in named_data(folder):
        raise Overtaken(folder)
    for name in replaced:  # Its own commit ended its claim.
        folder.remove(name)


def _require_ours(folder: Folder, names: set[str], begun: set[str]) -> None:
    ours = {"", *begun, *(f"{x}{CLAIM_SUFFIX}" for x in begun)}
    try:
        parse("save", folder, content(folder))
        return
    except FileNotFoundError:
        ours.add(MANIFEST)
    except Damaged:
        ours |= {MANIFEST} if begun else set()
    if others := sorted(names - ours):
        raise FileExistsError(
            f"save: '{folder}' is not a checkpoint, and holds {others[0]!r}. "
            "Pass a new or empty folder."
        )
