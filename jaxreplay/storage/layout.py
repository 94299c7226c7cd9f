"""Where each leaf of a record is kept. All of it is static."""

import functools
import math
from dataclasses import dataclass, field, replace
from typing import Any

from jaxreplay.records import PyTree
from jaxreplay.storage.compression import COMPRESSION, ChangedTiles, Packing, TilePlan
from jaxreplay.storage.stacks import FRAME_STACK, FrameSplit, FrameStack, PerLeafSetting, splits_of
from jaxreplay.validation.schema import Leaf, Schema

FLAG_BITS = 6
"""The flags in a row's header."""

_ROW_WORDS = 128
_SPARE_EPISODES = 16
"""Room for this many more episodes than their mean length gives, since lengths vary."""
_CAPPED_RESERVE_BYTES = 2**28
_CAPPED_EPISODE_LENGTH = 32


@dataclass(frozen=True)
class Layout:
    """The plan of one env's storage. A shard of the envs has the same plan as all of them.

    Attributes:
        capacity: Steps per env.
        header: The words that begin a row: see `storage.rows`. Plain records have none.
        columns: `(leaf, first word)` of the small leaves, which share one row of 32-bit words so
            that a step costs one gather and few cache lines.
        width: Words per row.
        large_leaves: The other leaves, outside the observations. Each has an array of its own.
        stacks: The `FrameStack`, or None, of each leaf of an observation.
        splits: How each of those leaves divides into frames.
        compressions: The `ChangedTiles`, or None, of each.
        frames: Slots in each env's ring of frames.
        mean_episode_length: The setting that gave this many.
        saves_memory: `mean_episode_length` or compression allows steps to be evicted early.
        sure_steps: Compression never makes an env hold fewer steps than this.
    """

    schema: Schema
    capacity: int
    header: int
    columns: tuple[tuple[int, int], ...]
    width: int
    large_leaves: tuple[int, ...]
    stacks: tuple[FrameStack | None, ...]
    splits: tuple[FrameSplit, ...]
    compressions: tuple[ChangedTiles | None, ...]
    frames: int
    mean_episode_length: float | None = field(compare=False)
    saves_memory: bool
    sure_steps: int

    @classmethod
    def of(
        cls,
        schema: Schema,
        capacity: int,
        frame_stack: PyTree = None,
        mean_episode_length: float | None = None,
        compression: PyTree = None,
        sure_steps: int = 1,
        num_envs: int = 1,
    ) -> "Layout":
        stacks = _per_leaf(FRAME_STACK, frame_stack, schema)
        compressions = _per_leaf(COMPRESSION, compression, schema)
        splits = splits_of(schema, stacks)
        frames = header = 0
        if schema.episodic:
            depth = max(split.depth for split in splits)
            frames = _ring_frames(schema, capacity, depth, math.inf)
            # The flags can take a count's low bits if the rest spans the frames of all stored
            # steps.
            header = 2 if 2 * depth * (capacity + 1) < 2 ** (31 - FLAG_BITS) else 3

        apart = {i for f in ("obs", "next_obs", "terminated", "truncated") for i in schema.under(f)}
        columns, large, width = [], [], header
        for i, leaf in enumerate(schema.leaves):
            if i in apart:
                continue
            if leaf.size == 0 or (_is_small(leaf) and width + leaf.size <= _ROW_WORDS):
                columns.append((i, width))
                width += leaf.size
            else:
                large.append(i)
        for_any_data = cls(
            schema,
            capacity,
            header,
            tuple(columns),
            width,
            tuple(large),
            stacks,
            splits,
            compressions,
            frames,
            mean_episode_length,
            mean_episode_length is not None or any(compressions),
            sure_steps if any(compressions) else 0,
        )
        if for_any_data.saves_memory or any(stacks):
            return replace(for_any_data, frames=capped_frames(for_any_data, num_envs))
        return for_any_data

    @functools.cached_property
    def depth(self) -> int:
        """Frames that a whole observation takes from the ring, which all its leaves share."""
        return max((split.depth for split in self.splits), default=0)

    @property
    def most_frames_per_step(self) -> int:
        return _most_frames_per_step(self.schema, self.depth)

    @functools.cached_property
    def packings(self) -> dict[int, Packing]:
        """By leaf number: how a large leaf, or a frame of a leaf of `obs`, fills a row."""
        leaves = self.schema.leaves
        found = {i: Packing.of(leaves[i].size, leaves[i].dtype) for i in self.large_leaves}
        observed = zip(self.schema.under("obs"), self.splits, self.compressions, strict=True)
        for i, split, compression in observed:
            found[i] = (
                Packing.in_tiles(split.frame_shape, leaves[i].dtype)
                if compression
                else Packing.of(split.frame_size, leaves[i].dtype)
            )
        return found

    @functools.cached_property
    def tile_plans(self) -> dict[int, TilePlan]:
        """By leaf number, for the leaves of `obs` that are compressed."""
        sure = 2 * self.depth * self.sure_steps
        return {
            i: TilePlan.of(self.schema.leaves[i].path, self.packings[i], x.ratio, self.frames, sure)
            for i, x in zip(self.schema.under("obs"), self.compressions, strict=True)
            if x
        }

    @functools.cached_property
    def may_evict_early(self) -> bool:
        """Whether some data would evict steps before the capacity is reached."""
        return bool(self.tile_plans) or self.frames < self.most_frames_per_step * self.capacity

    @functools.cached_property
    def may_evict_early_by_default(self) -> bool:
        """Whether it may, though no setting asked to save memory. Eager adds then warn of it."""
        return self.may_evict_early and not self.saves_memory

    def most_evicted_early(self, steps: int) -> int:
        """How many old steps can lose their frames to `steps` new ones."""
        if not self.may_evict_early:
            return 0
        costs = [plan.costs for plan in self.tile_plans.values()]
        per_frame = max((-(-x.tiles // x.least) for x in costs), default=1)
        return min(self.capacity, self.most_frames_per_step * steps * per_frame)


def capped_frames(layout: Layout, num_envs: int) -> int:
    """Returns the `frames` for a setting that saves memory.

    Without a `mean_episode_length`, the reserve of all envs is 256 MB, or enough for episodes that
    average 32 steps if that is more. Older checkpoints and folders have this size for any setting.
    """
    if not layout.schema.episodic:
        return 0
    if layout.mean_episode_length is not None:
        return frames_for_episodes(layout, layout.mean_episode_length)
    dtypes = (layout.schema.leaves[i].dtype for i in layout.schema.under("obs"))
    slot_bytes = num_envs * sum(
        Packing.of(split.frame_size, dtype).nbytes
        for split, dtype in zip(layout.splits, dtypes, strict=True)
    )
    reserve = math.ceil(_CAPPED_RESERVE_BYTES / max(slot_bytes, 1))
    return max(
        _ring_frames(layout.schema, layout.capacity, layout.depth, reserve),
        frames_for_episodes(layout, _CAPPED_EPISODE_LENGTH),
    )


def frames_for_episodes(layout: Layout, mean_length: float) -> int:
    """Returns the `frames` that `mean_episode_length=mean_length` gives."""
    episodes = math.ceil(layout.capacity / mean_length) + _SPARE_EPISODES
    return _ring_frames(layout.schema, layout.capacity, layout.depth, layout.depth * episodes)


def _ring_frames(schema: Schema, capacity: int, depth: int, reserve: float) -> int:
    """An env's frames: a first observation, one for each step, and as much reserve as is of use."""
    of_use = (_most_frames_per_step(schema, depth) - 1) * capacity
    return depth + capacity + int(min(reserve, of_use))


def _most_frames_per_step(schema: Schema, depth: int) -> int:
    """At worst, a step shares no frame of its `obs` or its `next_obs`."""
    return depth if schema.lacks_next_obs else 2 * depth


def _per_leaf(kind: PerLeafSetting, setting: PyTree, schema: Schema) -> tuple[Any, ...]:
    if setting is not None:
        schema.require_episodes(f"init: {kind.name}")
    return kind.per_leaf(setting, schema.example().obs) if schema.episodic else ()


def _is_small(leaf: Leaf) -> bool:
    # A narrow element takes a whole word in a row, so only a few are worth it.
    return leaf.size <= {1: 4, 2: 4, 4: 32}.get(leaf.dtype.itemsize, 0)
