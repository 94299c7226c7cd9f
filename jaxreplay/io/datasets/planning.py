"""What the first pass over a dataset learns, and how its episodes are dealt to envs."""

import dataclasses
import functools
import heapq
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.buffer import Buffer
from jaxreplay.io import streams
from jaxreplay.io.datasets.blocks import Block
from jaxreplay.io.datasets.columns import problem
from jaxreplay.records import PyTree, Transition
from jaxreplay.storage.layout import Layout
from jaxreplay.validation.casting import cast_losslessly, round_floats
from jaxreplay.validation.records import record_leaves
from jaxreplay.validation.schema import Leaf, Schema

_WHERE = "load_dataset"


class Plan:
    """The records' form, each episode's env, and the room that an env needs."""

    def __init__(self, draft: Buffer, example: Transition | None) -> None:
        self._draft, self._told = draft, example is not None
        self._schema = None if example is None else Schema.of(example)
        self._splits: tuple[Any, ...] = ()
        self.total = 0
        self._firsts: list[np.ndarray] = []
        """The number of each episode's first step."""
        self._wholes: list[np.ndarray] = []
        """For each episode, how many observations before it share no frames with the last."""
        self._whole = 0

    def count(self, block: Block) -> None:
        if self._schema is None:
            self._schema = Schema.of(jax.tree.map(lambda x: x[0], block.steps))
        schema, leaves = self._schema, self.conformed(block)
        whole = np.zeros_like(block.first)
        self._splits = splits = self._splits or Layout.of(schema, 1, self._draft.frame_stack).splits
        for i, j, split in zip(schema.under("obs"), schema.under("next_obs"), splits, strict=True):
            if split.depth > 1:
                stacks: Any = (split.frames(leaves[k], whole.shape) for k in (i, j))  # type: ignore[arg-type]
                whole |= streams.rows_differ(*map(np.asarray, split.overlap(*stacks)))
        firsts, counts = np.flatnonzero(block.first), block.first.astype(int) + whole
        self._firsts.append(self.total + firsts)
        self._wholes.append(self._whole + (np.cumsum(counts) - counts)[firsts])
        self.total, self._whole = self.total + len(counts), self._whole + int(counts.sum())

    def conformed(self, block: Block) -> list[np.ndarray]:
        """The block's leaves, in the shapes and dtypes to be stored."""
        assert self._schema is not None
        schema, steps = self._schema, block.steps
        if not schema.under("env_discount"):
            steps = steps.replace(env_discount=None)
        values = record_leaves(f"{_WHERE}: in {block.label}", schema, steps)
        return [self._cast(block.label, *pair) for pair in zip(schema.leaves, values, strict=True)]

    def _cast(self, label: str, leaf: Leaf, x: PyTree) -> np.ndarray:
        shape = x.shape[1:] if isinstance(x, np.ndarray) else type(x).__name__
        if isinstance(shape, str) or [n for n in shape if n != 1] != [
            n for n in leaf.shape if n != 1
        ]:
            other = "the example" if self._told else "the first episode"
            raise problem(
                label, f"record{leaf.path} has shape {shape} per step, but {leaf.shape} in {other}."
            )
        x = x.reshape(len(x), *leaf.shape)
        if x.dtype == leaf.dtype:
            return x
        name = f"{_WHERE}: in {label}, record{leaf.path}"
        if self._told and all(jnp.issubdtype(y.dtype, jnp.floating) for y in (x, leaf)):
            return round_floats(name, x, leaf.dtype)
        return cast_losslessly(name, x, leaf.dtype, "Pass an example= with a dtype that holds it.")

    def finish(self, has_discounts: bool) -> Schema:
        if self._schema is None or not self.total:
            raise ValueError(f"{_WHERE}: the dataset has no complete steps. Check the source.")
        if has_discounts and not self._schema.under("env_discount"):
            raise ValueError(
                f"{_WHERE}: the dataset has discounts, but the example or first episode has no "
                "env_discount. Add one, or ignore them with columns={'discount': None}."
            )
        if not (has_discounts or self._told):
            self._schema = Schema.of(self._schema.example().replace(env_discount=None))
        return self._schema

    @functools.cached_property
    def _starts(self) -> np.ndarray:
        return np.concatenate(self._firsts)

    @functools.cached_property
    def _envs(self) -> np.ndarray:
        """The env of each episode: whichever has the fewest steps so far."""
        lengths, count = np.diff(self._starts, append=self.total), self._draft.num_envs
        if count == 1:
            return np.zeros(len(lengths), np.int32)
        heap = list(range(count))  # Each entry is steps * count + env.
        taken = (heapq.heapreplace(heap, heap[0] + x) for x in (lengths * count).tolist())
        return (np.fromiter(taken, np.int64, len(lengths)) % count).astype(np.int32)

    def envs_of(self, start: int, stop: int) -> np.ndarray:
        """The env of each step in a range."""
        return self._envs[np.searchsorted(self._starts, np.arange(start, stop), "right") - 1]

    @functools.cached_property
    def steps_per_env(self) -> np.ndarray:
        lengths = np.diff(self._starts, append=self.total)
        return np.bincount(self._envs, lengths, self._draft.num_envs).astype(int)

    def mean_episode_length(self, room: int) -> float:
        """The setting with which each env holds its newest steps, up to `room`."""
        order = np.argsort(self._envs, kind="stable")
        envs, lengths = self._envs[order], np.diff(self._starts, append=self.total)[order]
        wholes = np.diff(np.concatenate(self._wholes), append=self._whole)[order]
        later_steps = np.cumsum(self.steps_per_env)[envs] - np.cumsum(lengths)
        most = np.bincount(envs, wholes * (later_steps < room)).max()
        return max(100 * room // int(most) / 100, 0.5)

    def buffer(self, capacity: int | None) -> Buffer:
        """One that just holds every step. Room that a `capacity` adds is as safe as by default."""
        assert self._schema is not None
        room = max(int(self.steps_per_env.max()), self._draft.view.starts.length)
        buffer = dataclasses.replace(self._draft, capacity=capacity or room * self._draft.num_envs)
        if buffer.mean_episode_length is not None:
            return buffer
        length = self.mean_episode_length(min(room, buffer.steps_per_env))
        fitted = dataclasses.replace(buffer, mean_episode_length=length)
        if capacity is None or capacity <= self.total:
            return fitted
        example = self._schema.example()
        return max(buffer, fitted, key=lambda x: x.nbytes(example))
