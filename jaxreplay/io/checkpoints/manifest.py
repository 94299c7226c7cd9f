"""The one file that says what a checkpoint holds. Replacing it is what commits a save."""

import json
import math
import zlib
from typing import Any

import numpy as np

from jaxreplay.io.checkpoints.cursors import EnvRanges
from jaxreplay.io.checkpoints.folder import MANIFEST, Folder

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
