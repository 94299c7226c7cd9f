"""What differs in format 1: its checksums, the masses of `Prioritized`, and the default reserve."""

import dataclasses
import zlib
from typing import Any

import numpy as np

from jaxreplay.buffer import Buffer
from jaxreplay.io.checkpoints.cursors import EnvRanges
from jaxreplay.io.checkpoints.folder import Folder
from jaxreplay.io.checkpoints.manifest import Manifest
from jaxreplay.io.checkpoints.sampler_state import ByPath, each_step
from jaxreplay.records import PyTree


def upgraded(manifest: Manifest) -> Manifest:
    """Adds the keys that later formats have."""
    settings = {"skip_oldest": 0} | manifest["settings"]
    return manifest | {
        "settings": settings,
        "batch": None,
        "sampler_leaves": [],
        "sampler_parts": [],
    }


def with_its_reserve(manifest: Manifest, buffer: Any, example: PyTree) -> Any:
    """`buffer`, or one with as much room as its default reserve had when format 1 was saved.

    That was the room of a single env, even for many short rings.
    """
    if manifest["version"] > 1 or not isinstance(buffer, Buffer):
        return buffer
    one = dataclasses.replace(buffer, capacity=buffer.steps_per_env, num_envs=1, placement=None)
    if buffer.nbytes(example) == buffer.num_envs * one.nbytes(example):
        return buffer
    return dataclasses.replace(buffer, mean_episode_length=buffer.steps_per_env)


def has_masses(manifest: Manifest) -> bool:
    return manifest["version"] == 1 and "Prioritized" in manifest["settings"].get("sampler", {})


def check_files(folder: Folder, path: str, files: dict[str, list[int]]) -> None:
    """Raises unless each file under `path` has its size and its CRC-32."""
    for name, (size, checksum) in files.items():
        key = f"{path}/{name}"
        if {"", ".", ".."} & set(name.split("/")) or (content := folder.read(key)) is None:
            raise ValueError(f"the file {key} is missing")
        if len(content) != size:
            raise ValueError(f"the file {key} has {len(content)} bytes, not {size}")
        if zlib.crc32(content) != checksum:
            raise ValueError(f"the file {key} does not match its checksum")


def exported_priorities(manifest: Manifest, ranges: EnvRanges, masses: np.ndarray) -> ByPath:
    """Returns what `Prioritized` exports, from the masses of the steps in `ranges`, in order."""
    settings, envs = manifest["settings"], len(ranges.size)
    capacity = -(-settings["capacity"] // settings["num_envs"])
    mass = np.zeros((envs, 1, capacity), np.float32)
    env, rank = each_step(ranges.size)
    mass[env, 0, (ranges.slot[env] + rank) % capacity] = masses
    numbers = {name: settings["sampler"]["Prioritized"][name] for name in ("alpha", "epsilon")}
    numbers["largest"] = manifest["largest_priority"]
    columns = {name: np.full((envs, 1), x, np.float32) for name, x in numbers.items()}
    return {f"[{name!r}]": x for name, x in (columns | {"mass": mass}).items()}
