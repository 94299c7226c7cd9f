"""Where each leaf of a record is kept. All of it is static."""

import functools
import math
from dataclasses import dataclass, field

from jaxreplay.records import PyTree
from jaxreplay.storage.stacks import FrameSplit, FrameStack, splits_of, stack_per_leaf
from jaxreplay.validation.schema import Leaf, Schema

FLAG_BITS = 5
"""The flags in a row's header."""

_ROW_WORDS = 128
_SPARE_EPISODES = 16


@dataclass(frozen=True)
class Layout:
    """The plan of one env's storage. It does not depend on how many envs there are.

    Attributes:
        capacity: Steps per env.
        header: The words that begin a row: see `storage.rows`. Plain records have none.
        columns: `(leaf, first word)` of the small leaves, which share one row of 32-bit words so
            that a step costs one gather and few cache lines.
        width: Words per row.
        large_leaves: The other leaves, outside the observations. Each has an array of its own.
        stacks: The `FrameStack`, or None, of each leaf of an observation.
        splits: How each of those leaves divides into frames.
        frames: Slots in each env's ring of frames.
        mean_episode_length: A setting that gives this many.
    """

    schema: Schema
    capacity: int
    header: int
    columns: tuple[tuple[int, int], ...]
    width: int
    large_leaves: tuple[int, ...]
    stacks: tuple[FrameStack | None, ...]
    splits: tuple[FrameSplit, ...]
    frames: int
    mean_episode_length: float | None = field(compare=False)

    @classmethod
    def of(
        cls,
        schema: Schema,
        capacity: int,
        frame_stack: PyTree = None,
        mean_episode_length: float | None = None,
    ) -> "Layout":
        if frame_stack is not None:
            schema.require_episodes("init: frame_stack")
        stacks = tuple(stack_per_leaf(frame_stack, schema.example().obs) if schema.episodic else ())
        splits = splits_of(schema, stacks)
        frames = header = 0
        if schema.episodic:
            depth = max(split.depth for split in splits)
            frames = depth + capacity + _reserve(capacity, depth, mean_episode_length)
            # The flags can take a count's low bits if the rest spans the frames of all held steps.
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
        row = header, tuple(columns), width
        return cls(
            schema, capacity, *row, tuple(large), stacks, splits, frames, mean_episode_length
        )

    @functools.cached_property
    def depth(self) -> int:
        """Frames that a whole observation takes from the ring, which all its leaves share."""
        return max((split.depth for split in self.splits), default=0)

    def most_evicted_early(self, steps: int) -> int:
        """How many old steps can lose their frames to `steps` new ones."""
        return min(self.capacity, 2 * self.depth * steps)


def _reserve(capacity: int, depth: int, mean_episode_length: float | None) -> int:
    if mean_episode_length is None:
        return max(math.ceil(capacity / 32), _SPARE_EPISODES * depth)
    episodes = math.ceil(capacity / mean_episode_length) + _SPARE_EPISODES
    return depth * min(episodes, 2 * capacity)


def _is_small(leaf: Leaf) -> bool:
    # A narrow element takes a whole word in a row, so only a few are worth it.
    return leaf.size <= {1: 4, 2: 4, 4: 32}.get(leaf.dtype.itemsize, 0)
