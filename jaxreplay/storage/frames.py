"""The frames of one observation leaf: the interface, and the store that keeps them as they are."""

import abc
from collections.abc import Sequence
from typing import NamedTuple, Self

from flax import struct
from jax import Array

from jaxreplay.storage.packing import Packing
from jaxreplay.storage.ring import Ring, SlotWrite
from jaxreplay.storage.valid_steps import ValidSteps


class NewFrames(NamedTuple):
    """The frames of new steps `[T, M]`. An env's come in the order of time, then run, then `k`.

    Only some are added, to rising slots with gaps. In a valid step, the frame that is given just
    before an added one equals the last that was added.
    """

    env: Array
    """`[M]`."""
    newest: Array
    """`[M]`: the slot of the last frame that was added before these."""
    steps: ValidSteps
    runs: Sequence[SlotWrite]
    """Each `[T, M, k]`. An added frame is wanted unless a later one of these takes its slot."""
    added: Sequence[Array]
    """`[T, M, k]` for each run."""


class Frames(abc.ABC):
    """A pytree that keeps each env's newest frames in a ring of slots, as rows of a `Packing`.

    Its arrays have the envs along their first axis. It does not know stacks or episodes.
    """

    @abc.abstractmethod
    def read(self, env: Array, slot: Array, mask: Array | None) -> Array:
        """Returns `[*S, width]`, bit for bit, or zeros where not `mask`."""

    @abc.abstractmethod
    def write(self, new: NewFrames) -> Self:
        """Adds frames."""

    @abc.abstractmethod
    def pushed_out(self, env: Array, slot: Array, newest: Array) -> Array | bool:
        """Whether the frames up to `newest` took the room of one that still has its slot."""


class RawFrames(struct.PyTreeNode, Frames):
    """Each frame whole, in a row of its own."""

    ring: Ring

    @classmethod
    def empty(cls, num_envs: int, slots: int, packing: Packing) -> Self:
        return cls(Ring.empty(num_envs, slots, packing.width, packing.dtype))

    def read(self, env: Array, slot: Array, mask: Array | None) -> Array:
        return self.ring.read(env, slot, mask)

    def write(self, new: NewFrames) -> Self:
        return self.replace(ring=self.ring.write(*new.runs))

    def pushed_out(self, env: Array, slot: Array, newest: Array) -> bool:
        return False
