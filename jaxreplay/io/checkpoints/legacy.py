"""Everything that is needed only to load the checkpoints of earlier releases.

- Format 1 has a checksum for each file, and keeps `Prioritized`'s masses in the parts, as `mass`.
- Formats 1 and 2 have no checksums for arrays.
- Release 0.2 and earlier capped the space that a default buffer keeps for reset observations.
"""

import dataclasses
import zlib
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxreplay.buffer import Buffer
from jaxreplay.io.checkpoints.folder import CheckpointFolder
from jaxreplay.io.checkpoints.metadata import EnvRanges, SamplerArrays, env_and_rank_of_steps
from jaxreplay.io.checkpoints.parts import PartSlice
from jaxreplay.io.persistence import Header
from jaxreplay.storage.compression import ChangedTiles
from jaxreplay.storage.layout import Layout, capped_frames


def upgrade_manifest(manifest: Header) -> Header:
    """Adds the keys that format 1 lacks."""
    if manifest["version"] != 1:
        return manifest
    settings = {"skip_oldest": 0} | manifest["settings"]
    return manifest | {
        "settings": settings,
        "batch": None,
        "sampler_leaves": [],
        "sampler_parts": [],
    }


def array_checksums(manifest: Header, entry: dict[str, Any]) -> dict[str, int] | None:
    """Returns the checksums of one part's arrays, or None if the format has none."""
    return dict(entry["arrays"]) if manifest["version"] >= 3 else None


def check_files(folder: CheckpointFolder, path: str, entry: dict[str, Any]) -> None:
    """Raises unless each file that format 1 lists for a part has its size and its CRC-32."""
    for name, (size, checksum) in entry.get("files", {}).items():
        key = f"{path}/{name}"
        if {"", ".", ".."} & set(name.split("/")) or (content := folder.read(key)) is None:
            raise ValueError(f"the file {key} is missing")
        if len(content) != size:
            raise ValueError(f"the file {key} has {len(content)} bytes, not {size}")
        if zlib.crc32(content) != checksum:
            raise ValueError(f"the file {key} does not match its checksum")


def priority_columns(manifest: Header) -> tuple[str, ...]:
    """Returns the names of the arrays in which each part keeps priorities, if it does."""
    in_parts = manifest["version"] == 1 and "Prioritized" in manifest["settings"].get("sampler", {})
    return ("mass",) if in_parts else ()


def read_priorities(
    manifest: Header, ranges: EnvRanges, parts: Iterable[PartSlice]
) -> SamplerArrays:
    """Returns what `Prioritized` exports today, from the parts that have the steps in `ranges`."""
    masses = [x.arrays["mass"][x.start - x.offset : x.stop - x.offset] for x in parts]
    settings, envs = manifest["settings"], len(ranges.size)
    capacity = -(-settings["capacity"] // settings["num_envs"])
    mass = np.zeros((envs, 1, capacity), np.float32)
    if masses:
        env, rank = env_and_rank_of_steps(ranges.size)
        mass[env, 0, (ranges.slot[env] + rank) % capacity] = np.concatenate(masses).view(np.float32)
    numbers = {name: settings["sampler"]["Prioritized"][name] for name in ("alpha", "epsilon")}
    numbers["largest"] = manifest["largest_priority"]
    columns = {name: np.full((envs, 1), x, np.float32) for name, x in numbers.items()}
    return {f"[{name!r}]": x for name, x in (columns | {"mass": mass}).items()}


def has_capped_reset_space(layout: Layout) -> bool:
    """Whether a state of default settings still has release 0.2's space for reset observations."""
    return layout.may_evict_early_by_default and not any(layout.stacks)


def with_saved_reset_space(manifest: Header, layout: Layout, num_envs: int) -> Layout:
    """Caps the space for reset observations, if the saved state's was capped."""
    if manifest.get("capped_reserve", True):
        return dataclasses.replace(layout, frames=capped_frames(layout, num_envs))
    return layout


def has_current_default_space(manifest: Header) -> bool:
    """Whether its writer's default space for reset observations was at least that of format 3."""
    return bool(manifest["version"] >= 3)


def with_more_frame_space(buffer: Buffer, layout: Layout, factor: float) -> Buffer:
    """Returns `buffer` with about `factor` times the frames, and tiles per frame, of `layout`."""

    def lowered(tiles: ChangedTiles) -> ChangedTiles | None:
        return ChangedTiles(tiles.ratio / factor) if tiles.ratio >= factor else None

    reset_frames = layout.frames * factor - layout.capacity
    length = max(layout.depth * layout.capacity / reset_frames, 0.5)
    compression = jax.tree.map(lowered, buffer.compression)
    return dataclasses.replace(buffer, mean_episode_length=length, compression=compression)
