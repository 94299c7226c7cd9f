"""What it takes to load the checkpoints of earlier releases."""

import zlib

import numpy as np

from jaxreplay.io.checkpoints.folder import Folder
from jaxreplay.io.checkpoints.manifest import Manifest
from jaxreplay.io.checkpoints.metadata import ByPath, EnvRanges, each_step


def upgraded(manifest: Manifest) -> Manifest:
    """Adds the keys that later formats have."""
    settings = {"skip_oldest": 0} | manifest["settings"]
    return manifest | {
        "settings": settings,
        "batch": None,
        "sampler_leaves": [],
        "sampler_parts": [],
    }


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
