"""How an observation splits into frames."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxreplay.records import PyTree
from jaxreplay.validation.schema import Schema, ordered_like
from jaxreplay.validation.settings import check_int, set_frozen_fields


class PerLeafSetting(NamedTuple):
    """An argument of `Buffer`: one `kind`, or a pytree like `obs` with one or None per leaf."""

    name: str
    kind: type
    example: str

    def flatten(self, setting: PyTree) -> tuple[tuple[Any, ...], Any]:
        """The setting as hashable leaves and structure."""
        leaves, structure = jax.tree.flatten(setting, is_leaf=lambda x: x is None)
        if not all(leaf is None or isinstance(leaf, self.kind) for leaf in leaves):
            kind = self.kind.__name__
            raise TypeError(
                f"Buffer: {self.name} is {setting!r}, but must be a {kind}, or a pytree like "
                f"obs with a {kind} or None for each leaf, such as {self.example}."
            )
        return tuple(leaves), structure

    def per_leaf(self, setting: PyTree, obs: PyTree) -> tuple[Any, ...]:
        """The value or None for each leaf of `obs`. A value covers the subtree below it."""
        values, structure = self.flatten(setting)
        numbers = jax.tree.unflatten(jax.tree.structure(obs), range(len(jax.tree.leaves(obs))))
        try:
            subtrees = structure.flatten_up_to(ordered_like(setting, numbers))
        except ValueError as error:
            raise ValueError(
                f"init: {self.name} has the structure {structure}, but example.obs has "
                f"{jax.tree.structure(obs)}. Give a {self.kind.__name__} or None for each of its "
                "entries."
            ) from error
        pairs = zip(values, subtrees, strict=True)
        found = {i: value for value, tree in pairs for i in jax.tree.leaves(tree)}
        return tuple(found[i] for i in sorted(found))


@dataclass(frozen=True)
class FrameStack:
    """Says that an observation holds `depth` frames, oldest first, so that each is stored once.

    It only saves memory. Whatever padding the env uses reads back exactly, and a stack that does
    not overlap the one before is kept whole.

    Args:
        depth: Frames per observation.
        axis: The axis that they lie along, counted without batch axes. Its length is any multiple
            of `depth`: `(4, 84, 84)`, `(84, 84, 4)` with `axis=-1`, or `(9, 84, 84)` for 3 frames.

    Example:
        >>> obs = {"camera": np.zeros((64, 64, 3), np.uint8), "joints": np.zeros(7)}
        >>> example = rp.Transition(obs, 0, 0.0, False, False, obs)
        >>> stacked = rp.Buffer(10**6, frame_stack={"camera": rp.FrameStack(3, -1), "joints": None})
        >>> round(rp.Buffer(10**6).nbytes(example) / stacked.nbytes(example))
        5
    """

    depth: int
    axis: int = 0

    def __post_init__(self) -> None:
        set_frozen_fields(
            self,
            depth=check_int("FrameStack", "depth", self.depth),
            axis=check_int("FrameStack", "axis", self.axis, minimum=-64),
        )


FRAME_STACK = PerLeafSetting("frame_stack", FrameStack, "rp.FrameStack(4)")


@dataclass(frozen=True)
class FrameSplit:
    """An observation's elements as `[outer, depth, inner]`. A frame is `outer * inner` of them."""

    outer: int
    depth: int
    inner: int
    frame_shape: tuple[int, ...] = field(compare=False)

    @classmethod
    def of(cls, name: str, shape: tuple[int, ...], stack: FrameStack | None) -> "FrameSplit":
        if stack is None:
            return cls(1, 1, math.prod(shape), shape)
        if not -len(shape) <= stack.axis < len(shape):
            raise ValueError(
                f"init: {name} has shape {shape}, which has no axis {stack.axis} for {stack}. "
                "Count the axis without batch axes, or give None for a leaf that is not stacked."
            )
        axis = stack.axis % len(shape)
        if shape[axis] % stack.depth:
            raise ValueError(
                f"init: {name} has shape {shape}, but depth {stack.depth} does not divide the "
                f"length {shape[axis]} of axis {stack.axis}. Change FrameStack's depth or axis."
            )
        frame = (*shape[:axis], shape[axis] // stack.depth, *shape[axis + 1 :])
        return cls(math.prod(frame[:axis]), stack.depth, math.prod(frame[axis:]), frame)

    @property
    def frame_size(self) -> int:
        return self.outer * self.inner

    def frames(self, obs: Array, lead: tuple[int, ...]) -> Array:
        """`[*lead, ...]` as `[*lead, depth, frame_size]`."""
        parts = obs.reshape(*lead, self.outer, self.depth, self.inner)
        return parts.swapaxes(-3, -2).reshape(*lead, self.depth, self.frame_size)

    def overlap(self, obs: Array, next_obs: Array) -> tuple[Array, Array]:
        """The parts of two results of `frames` that are equal if the stack moved on by one."""
        return obs[..., 1:, :], next_obs[..., :-1, :]

    def join(self, frames: Array, shape: tuple[int, ...]) -> Array:
        """Undoes `frames`, for observations of `shape`."""
        lead = frames.shape[:-2]
        parts = frames.reshape(*lead, self.depth, self.outer, self.inner)
        return parts.swapaxes(-3, -2).reshape(*lead, *shape)


def splits_of(schema: Schema, stacks: Sequence[FrameStack | None]) -> tuple[FrameSplit, ...]:
    """How each leaf of `obs` divides into frames, given its `FrameStack` or None."""
    leaves = (schema.leaves[i] for i in schema.under("obs"))
    pairs = zip(leaves, stacks, strict=True)
    return tuple(FrameSplit.of(f"example{x.path}", x.shape, stack) for x, stack in pairs)
