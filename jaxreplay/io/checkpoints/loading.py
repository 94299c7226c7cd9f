"""`load`: the saved steps are added again, to a buffer that starts where the saved one did."""

import dataclasses
import os
import warnings
from typing import Any, TypeVar, overload

import jax
import numpy as np

from jaxreplay.backend.memory import host_device
from jaxreplay.backend.versions import no_mesh
from jaxreplay.buffer import Buffer
from jaxreplay.core.base import calls_of, init_part
from jaxreplay.core.state import State, host_cursor
from jaxreplay.io import shards, streams, trees
from jaxreplay.io.checkpoints import batches, cursors, format_1, sampler_state, settings
from jaxreplay.io.checkpoints.folder import open_folder
from jaxreplay.io.checkpoints.parts import PartFormat
from jaxreplay.io.checkpoints.process_group import ProcessGroup
from jaxreplay.io.checkpoints.reading import Checkpoint
from jaxreplay.io.checkpoints.refilling import Refiller
from jaxreplay.io.checkpoints.saving import finish_saves
from jaxreplay.io.limits import require_memory
from jaxreplay.queue import Queue
from jaxreplay.records import POSITION_MASK, PyTree
from jaxreplay.storage.stacks import splits_of
from jaxreplay.validation.schema import Schema

_Given = TypeVar("_Given", Buffer, Queue)


@overload
def load(
    path: str | os.PathLike[str], buffer: None = None, *, example: PyTree = None
) -> tuple[Any, State]: ...
@overload
def load(
    path: str | os.PathLike[str], buffer: _Given, *, example: PyTree = None
) -> tuple[_Given, State]: ...
def load(
    path: str | os.PathLike[str], buffer: Buffer | Queue | None = None, *, example: PyTree = None
) -> tuple[Any, State]:
    """*Host.* Restores what `save` wrote. It needs the `checkpoint` extra.

    With the same settings, the state gives the same samples for a key as the saved one, and
    earlier indices still work.

    Args:
        path: The checkpoint's folder, or its URL.
        buffer: Restore into this, which may differ in all but `num_envs`. If it has less room, the
            newest steps are kept, with a warning. It is needed for a mesh or `Buffer.on`, and for
            a view or a sampler of your own. By default, the saved settings, on one device.
        example: One record, as given to `init`. It is needed if records hold classes of your own.
            Its structure, shapes and dtypes must be the saved ones.

    Returns:
        The `Buffer` or `Queue`, and its state, or the batch of states that was saved.

    Raises:
        FileNotFoundError: If there is no checkpoint at `path`.
        ValueError: If it is damaged or too new, or does not fit `buffer`, `example` or the memory.

    Example:
        >>> import tempfile
        >>> buffer = rp.Buffer(8)
        >>> state = buffer.add(buffer.init({"x": 0}), {"x": np.array([7])})
        >>> with tempfile.TemporaryDirectory() as path:
        ...     _ = rp.save(path, buffer, state)
        ...     buffer, state = rp.load(path)
        >>> buffer.capacity, int(buffer.size(state))
        (8, 1)
    """
    folder = open_folder("load", path)
    mesh_axis = None if buffer is None else calls_of("load", buffer).mesh_axis
    finish_saves()
    together = ProcessGroup(mesh_axis).fail_together("load")
    with together, folder.locked(to_write=False), no_mesh():
        saved = Checkpoint(folder)
        restorer = _Restorer(saved, buffer, example)
        buffer, state = restorer.buffer, restorer.restore()
    if restorer.sampler_starts_anew:
        warnings.warn(
            f"load: the saved sampler's state does not fit {restorer.operations.sampler}, "
            "which starts as if the steps had just been added. To keep that state, load with the "
            "saved sampler and capacity.",
            stacklevel=2,
        )
    with no_mesh():
        kept = int(host_cursor(state).size.sum())
    if kept < (held := int((saved.ranges.size - saved.ranges.consumed).sum())):
        warnings.warn(
            f"load: dropped the oldest {held - kept:,} of {held:,} saved steps, "
            f"and kept the newest {kept:,}. To keep all, use a capacity of "
            f"{int(saved.ranges.size.max()) * buffer.num_envs:,} and the saved frame_stack "
            "and mean_episode_length, with no compression or with the saved one and view.",
            stacklevel=2,
        )
    return buffer, state


class _Restorer:
    """A checkpoint that has been found to fit `buffer`."""

    def __init__(self, saved: Checkpoint, buffer: Buffer | Queue | None, example: PyTree) -> None:
        self.saved = saved
        self.buffer = buffer or self._rebuilt(
            settings.rebuild, saved.settings, "load(path, buffer)"
        )
        if example is None:
            call = "load(path, example=record)"
            example = self._rebuilt(settings.rebuild_record, saved.record, call)
        self.schema, self.calls = Schema.of(example), calls_of("load", self.buffer)
        self.operations = self.calls.operations
        self._require_fit()
        self.laid_out_as = format_1.with_its_reserve(saved.manifest, self.buffer, example)
        self.form = PartFormat(self.schema, splits_of(self.schema, saved.stacks), saved.has_masses)
        self.sampler_starts_anew = False

    def _rebuilt(self, rebuild: Any, described: Any, call: str) -> Any:
        try:
            with self.saved.reading():
                return rebuild(described)
        except trees.UnknownClass as error:
            raise ValueError(
                f"load: the checkpoint in '{self.saved.folder}' uses {error}, which cannot be "
                f"rebuilt from a file. Pass your own, as in {call}."
            ) from None

    def _require_fit(self) -> None:
        buffer, saved, where = self.buffer, self.saved, f"load: in '{self.saved.folder}',"
        if mismatch := settings.record_mismatch(saved.record, self.schema):
            raise ValueError(f"{where} {mismatch}. Load it with records like the saved ones.")
        if buffer.num_envs != (envs := saved.settings["num_envs"]):
            anew = ", or deal them out anew with load_dataset(export_episodes(...), num_envs=...)"
            raise ValueError(
                f"{where} the checkpoint has {envs} envs, but the buffer has "
                f"{buffer.num_envs}. Use num_envs={envs}{anew * self.schema.episodic}."
            )
        if isinstance(buffer, Queue) and (most := saved.ranges.size.max()) > buffer.steps_per_env:
            raise ValueError(
                f"{where} an env has {most} unread steps, which a queue never drops, but "
                f"this one holds {buffer.steps_per_env} per env. Raise its capacity."
            )
        if saved.batch and (self.calls.mesh_axis or self.calls.home):
            raise ValueError(
                f"{where} the checkpoint has a batch of states, from vmap or pmap, but the buffer "
                "is placed. Pass it as it was before shard() or on()."
            )
        if saved.batch:
            size = len(saved.ranges.size) // envs * buffer.nbytes(self.schema.example())
            require_memory("load", f"the states in '{saved.folder}'", size, "Lower the capacity.")

    def restore(self) -> State:
        """Returns the state, or the batch of them."""
        if batch := self.saved.batch:
            envs, total = self.buffer.num_envs, len(self.saved.ranges.size)
            each = (shards.Shard(x, envs, [host_device()], True) for x in range(0, total, envs))
            return batches.stacked(batch, map(self._restore_shard, each))
        local = shards.local_shards(self.calls)
        return shards.join_shards(self.calls, local, [self._restore_shard(x) for x in local])

    def _restore_shard(self, shard: shards.Shard) -> State:
        buffer, envs = self.buffer, slice(shard.first_env, shard.first_env + shard.num_envs)
        ranges = streams.slice_leaves(self.saved.ranges, envs.start, envs.stop)
        skipped = np.zeros_like(ranges.consumed)
        if isinstance(buffer, Buffer):
            # A buffer has no use for a step that a queue has given out.
            skipped, position = ranges.consumed, (ranges.position + ranges.consumed) & POSITION_MASK
            ranges = ranges._replace(position=position, consumed=np.zeros_like(skipped))
        if buffer.steps_per_env != self.saved.steps_per_env:
            slot = ranges.position % min(buffer.steps_per_env, POSITION_MASK)
            ranges = ranges._replace(slot=slot)

        with jax.default_device(device := shard.devices[0] or jax.config.jax_default_device):
            own = _with_envs_on_one_device(buffer, shard.num_envs)
            state = init_part(own, self.laid_out_as, self.schema.example())
        if shard.devices[0] is not None:
            state = jax.device_put(state, device)
        state = cursors.start_at(state, ranges)
        refiller = Refiller(self.operations, self.form, state, ranges.size, skipped)
        masses = [np.zeros(0, np.uint32)]
        for part, offset, start, stop in self.saved.parts(self.form, envs):
            refiller.add(part, offset, start, stop)
            masses += [part["mass"][start - offset : stop - offset]] if "mass" in part else []
        counters = {k: x[envs] for k, x in self.saved.counters.items() if k in cursors.COUNTERS}
        state = cursors.restore_counters(refiller.state, ranges.consumed, counters)
        return self._with_sampler_state(state, envs, np.concatenate(masses).view(np.float32))

    def _with_sampler_state(self, state: State, envs: slice, masses: np.ndarray) -> State:
        saved, restored = self.saved, None
        if state.sampler_state is None or not saved.has_sampler_state:
            return state
        if settings.is_saved_kind(saved.settings, self.operations.sampler):
            ranges = streams.slice_leaves(saved.ranges, envs.start, envs.stop)
            exported = (
                format_1.exported_priorities(saved.manifest, ranges, masses)
                if saved.has_masses
                else saved.exported_by_sampler(envs)
            )
            restored = sampler_state.restored(
                self.operations, state, exported, ranges, saved.steps_per_env
            )
        self.sampler_starts_anew = restored is None
        return state if restored is None else restored


def _with_envs_on_one_device(buffer: Buffer | Queue, num_envs: int) -> Buffer | Queue:
    changes: dict[str, Any] = {"placement": None} if isinstance(buffer, Buffer) else {}
    capacity = buffer.steps_per_env * num_envs
    return dataclasses.replace(buffer, capacity=capacity, num_envs=num_envs, **changes)
