"""The frames of one observation leaf: the interface, and the store that keeps them as they are."""

import abc
import itertools
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from jaxreplay.backend.bits import zero_unless
from jaxreplay.backend.ordering import (
    materialize_on_tpu,
    materialize_side_by_side,
    prevent_fusion_on_cpu,
    stack_columns,
)
from jaxreplay.backend.reductions import (
    count_bits,
    count_bits_before,
    full_mask,
    pack_mask,
    unpack_mask,
)
from jaxreplay.records import POSITION_MASK
from jaxreplay.storage.compression import MARK_WORDS, Packing, TilePlan
from jaxreplay.storage.ring import Ring, SlotWrite, advance, wrap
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


# Frames as pointers to tiles, of which only those that changed are written. See `TilePlan`.


class _Mark(NamedTuple):
    """Where an env stood after a frame."""

    clock: Array
    """Modulo 2**31."""
    end: Array
    """The next free slot in the ring of tiles."""


class TiledFrames(struct.PyTreeNode, Frames):
    """Each frame as a row of pointers into a ring of tiles."""

    tiles: Ring
    pointers: Ring
    """How far before the frame's `end` each of its tiles lies. 0 is a tile of zeros."""
    marks: Ring
    plan: TilePlan = struct.field(pytree_node=False)

    @classmethod
    def empty(cls, num_envs: int, slots: int, packing: Packing, plan: TilePlan) -> Self:
        return cls(
            Ring.empty(num_envs, plan.slots, packing.tile, packing.dtype),
            Ring.empty(num_envs, slots, plan.costs.tiles, plan.costs.pointer_dtype),
            Ring.empty(num_envs, slots, MARK_WORDS, jnp.int32),
            plan,
        )

    def read(self, env: Array, slot: Array, mask: Array | None) -> Array:
        return self._frames_at(env, self._mark(env, slot).end, self._pointers(env, slot, mask))

    def write(self, new: NewFrames) -> Self:
        plan, env, length = self.plan, new.env, new.steps.length
        # The writes must wait for these reads.
        *mark, old_pointers, added = materialize_side_by_side(
            [*self._mark(env, new.newest), self._pointers(env, new.newest), _in_order(new.added)]
        )
        old = _Mark(*mark)
        changes = self._find_changes(new, self._frames_at(env, old.end, old_pointers))

        # From here on, the second axis has each env's frames in order: `[M, F, ...]`.
        changed = pack_mask(_in_order(changes))
        cost = zero_unless(added, jnp.maximum(count_bits(changed), plan.costs.least))
        clock = old.clock[:, None] + lax.cumsum(cost, axis=1)
        # The clock starts on a multiple, so an env's first frame is whole.
        whole = cost > (cost - clock) & (plan.interval - 1)
        stored = jnp.where(whole[..., None], full_mask(plan.costs.tiles)[None, None], changed)
        stored = zero_unless(added[..., None], stored)
        wanted = unpack_mask(stored, plan.costs.tiles)

        # Places in the ring of tiles count from `old.end`.
        before, written = count_bits_before(stored, plan.costs.tiles)
        end = lax.cumsum(written, axis=1)
        new_place, old_place = (end - written)[..., None] + before, -jnp.maximum(old_pointers, 1)
        place = prevent_fusion_on_cpu(jnp.where(wanted, new_place, old_place[:, None]))
        pointers = (end[..., None] - lax.cummax(place, axis=1)).astype(plan.costs.pointer_dtype)
        wanted, most = place >= 0, place[0].size
        if most > plan.slots:
            wanted &= end[:, -1:, None] - place <= plan.slots
        slot = advance(old.end[:, None, None], place, plan.slots, most)
        marks = _Mark(clock & POSITION_MASK, advance(old.end[:, None], end, plan.slots, most))

        def by_run(x: Array) -> list[Array]:
            x = x.reshape(len(env), length, -1, *x.shape[2:]).swapaxes(0, 1)
            return list(lax.split(x, [run.slot.shape[2] for run in new.runs], axis=2))

        def per_frame(rows: Array) -> list[SlotWrite]:
            return [run._replace(values=x) for run, x in zip(new.runs, by_run(rows), strict=True)]

        tiles = (
            SlotWrite(run.env[..., None], slots, self._cut(run.values), mask)
            for run, slots, mask in zip(new.runs, by_run(slot), by_run(wanted), strict=True)
        )
        return self.replace(
            tiles=self.tiles.write(*tiles),
            pointers=self.pointers.write(*per_frame(pointers)),
            marks=self.marks.write(*per_frame(stack_columns(marks))),
        )

    def pushed_out(self, env: Array, slot: Array, newest: Array) -> Array:
        return self.tiles_since(env, slot, newest) > np.int32(self.plan.room)

    def tiles_since(self, env: Array, slot: Array, newest: Array) -> Array:
        """The tiles that the frames after `slot` count for, up to the one at `newest`."""
        return (self._mark(env, newest).clock - self._mark(env, slot).clock) & POSITION_MASK

    def _mark(self, env: Array, slot: Array) -> _Mark:
        return _Mark(*jnp.unstack(materialize_on_tpu(self.marks.read(env, slot)), axis=-1))

    def _pointers(self, env: Array, slot: Array, mask: Array | None = None) -> Array:
        return materialize_on_tpu(self.pointers.read(env, slot, mask)).astype(jnp.int32)

    def _frames_at(self, env: Array, end: Array, pointers: Array) -> Array:
        slot = wrap(end[..., None] - pointers, self.plan.slots)
        tiles = self.tiles.read(env[..., None], slot, pointers != 0)
        return tiles.reshape(*slot.shape[:-1], slot.shape[-1] * self.tiles.width)

    def _cut(self, frames: Array) -> Array:
        return frames.reshape(*frames.shape[:-1], -1, self.tiles.width)

    def _find_changes(self, new: NewFrames, newest: Array) -> list[Array]:
        """`[T, M, k, tiles]` for each run: whether a tile differs from that of the frame before."""
        runs = [run.values for run in new.runs]
        lasts = [new.steps.previous(runs[-1][:, :, -1], newest), *(x[:, :, -1] for x in runs[:-1])]
        pairs = itertools.chain.from_iterable(
            [(run[:, :, :1], last[:, :, None]), (run[:, :, 1:], run[:, :, :-1])]
            for run, last in zip(runs, lasts, strict=True)
        )
        return [self._cut(a != b).any(axis=-1) for a, b in pairs if a.size]


def _in_order(runs: Sequence[Array]) -> Array:
    """Joins runs of `[T, M, k, ...]` into `[M, F, ...]`."""
    joined = jnp.concatenate(runs, axis=2).swapaxes(0, 1)
    return joined.reshape(len(joined), -1, *joined.shape[3:])
