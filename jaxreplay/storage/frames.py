"""The frames of one observation leaf: the interface, and the store that keeps them as they are."""

import abc
from typing import Any, Self

from flax import struct
from jax import Array

from jaxreplay.storage.ring import Ring, SlotWrite


class Frames(abc.ABC):
    """A pytree that keeps each env's newest frames in a ring of slots, as unsigned integers.

    Its arrays have the envs along their first axis. It does not know steps, stacks or episodes.
    """

    @abc.abstractmethod
    def read(self, env: Array, slot: Array, mask: Array | None) -> Array:
        """Returns `[*S, frame_size]`, bit for bit, or zeros where not `mask`."""

    @abc.abstractmethod
    def write(self, *runs: SlotWrite) -> Self:
        """Writes new frames. Each run is `[T, M, k]`, and an env's frames come in the order of
        time, then run, then `k`. The wanted ones go to rising slots, with gaps but no lap."""

    @abc.abstractmethod
    def readable(self, env: Array) -> Array | int:
        """How many of each env's newest slots can be read. Steps that need an older one leave."""


class RawFrames(struct.PyTreeNode, Frames):
    """Each frame whole, in a row of its own."""

    ring: Ring

    @classmethod
    def empty(cls, num_envs: int, slots: int, size: int, dtype: Any) -> Self:
        return cls(Ring.empty(num_envs, slots, size, dtype))

    def read(self, env: Array, slot: Array, mask: Array | None) -> Array:
        return self.ring.read(env, slot, mask)

    def write(self, *runs: SlotWrite) -> Self:
        return self.replace(ring=self.ring.write(*runs))

    def readable(self, env: Array) -> int:
        return self.ring.slots
