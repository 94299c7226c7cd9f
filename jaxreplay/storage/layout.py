"""Where each leaf of a record is kept. All of it is static."""

import math
from dataclasses import dataclass

from jaxreplay.records import PyTree
from jaxreplay.storage.schema import Leaf, Schema
from jaxreplay.storage.stacks import Split, stack_per_leaf

# The words that begin a transition's row, and the bits of its MARKS word.
FRAME, EPISODE, MARKS = range(3)
TERMINATED, TRUNCATED, FIRST, WHOLE = 1, 2, 4, 8
"""`WHOLE`: `next_obs` does not overlap `obs`, so all its frames were written."""

_ROW_WORDS = 128
_SPARE_EPISODES = 16


@dataclass(frozen=True)
class Layout:
    """The plan of one env's storage. It does not depend on how many envs there are.

    Attributes:
        capacity: Steps per env.
        columns: `(leaf, first word)` of the small leaves, which share one row of 32-bit words so
            that a step costs one gather and few cache lines.
        width: Words per row.
        blocks: The other leaves, outside the observations. Each has an array of its own.
        splits: How each leaf of an observation divides into frames.
        frames: How many of an env's newest frames can be read.
    """

    schema: Schema
    capacity: int
    columns: tuple[tuple[int, int], ...]
    width: int
    blocks: tuple[int, ...]
    splits: tuple[Split, ...]
    frames: int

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
        splits: tuple[Split, ...] = ()
        frames = 0
        if schema.episodic:
            obs = [schema.leaves[i] for i in schema.under("obs")]
            stacks = stack_per_leaf(frame_stack, schema.example().obs)
            splits = tuple(
                Split.of(f"example{leaf.path}", leaf.shape, stack)
                for leaf, stack in zip(obs, stacks, strict=True)
            )
            depth = max(split.depth for split in splits)
            frames = depth + capacity + _reserve(capacity, depth, mean_episode_length)

        apart = {i for f in ("obs", "next_obs", "terminated", "truncated") for i in schema.under(f)}
        columns, blocks, width = [], [], MARKS + 1 if schema.episodic else 0
        for i, leaf in enumerate(schema.leaves):
            if i in apart:
                continue
            if leaf.size == 0 or (_is_small(leaf) and width + leaf.size <= _ROW_WORDS):
                columns.append((i, width))
                width += leaf.size
            else:
                blocks.append(i)
        return cls(schema, capacity, tuple(columns), max(width, 1), tuple(blocks), splits, frames)

    @property
    def depth(self) -> int:
        """Frames that a whole observation takes from the ring, which all its leaves share."""
        return max((split.depth for split in self.splits), default=0)

    @property
    def ring(self) -> int:
        """Slots in the frame ring. The extra ones let a stack be written whole or not at all."""
        return self.frames + self.depth - 1

    @property
    def rows_per_env(self) -> int:
        """One more than the capacity: the last row stays zero, for reads of nothing."""
        return self.capacity + 1

    def frames_per_env(self, split: Split) -> int:
        """The ring, a margin on either side for stacks that cross its end, and a zero frame."""
        return self.ring + 2 * (split.depth - 1) + 1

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
