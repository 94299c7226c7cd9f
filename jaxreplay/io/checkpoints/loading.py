"""`load`: the saved steps are added again, to a buffer that starts where the saved one did."""

import contextlib
import dataclasses
import functools
import os
from typing import Any, Literal, TypeVar, overload

import jax
import numpy as np

from jaxreplay.archive.archive import Archive
from jaxreplay.backend.devices import allowing_transfers
from jaxreplay.backend.memory import host_device, total_bytes
from jaxreplay.backend.versions import no_mesh
from jaxreplay.buffer import Buffer
from jaxreplay.core import calls
from jaxreplay.core.base import init_with_layout, layout_of
from jaxreplay.core.state import State, host_cursor
from jaxreplay.io import streams, trees
from jaxreplay.io.checkpoints import legacy, metadata, process_group, saving, settings
from jaxreplay.io.checkpoints.folder import open_folder
from jaxreplay.io.checkpoints.parts import Destination, PartFormat, Refiller
from jaxreplay.io.checkpoints.process_group import ProcessGroup
from jaxreplay.io.checkpoints.reading import Checkpoint, Replaced
from jaxreplay.io.streams import require_memory
from jaxreplay.queue import Queue
from jaxreplay.records import POSITION_MASK, PyTree
from jaxreplay.storage.layout import Layout, capped_frames
from jaxreplay.storage.stacks import splits_of
from jaxreplay.validation.schema import Schema
from jaxreplay.validation.settings import check_choice

_Given = TypeVar("_Given", Buffer, Queue, Archive)
_SamplerState = Literal["restore", "reset"] | None

_ATTEMPTS = 5
"""How often a load starts again because a save has replaced the checkpoint under it."""


@overload
def load(
    path: str | os.PathLike[str],
    buffer: None = None,
    *,
    example: PyTree = None,
    drop_oldest: bool = False,
    sampler_state: _SamplerState = None,
) -> tuple[Any, State]: ...
@overload
def load(
    path: str | os.PathLike[str],
    buffer: _Given,
    *,
    example: PyTree = None,
    drop_oldest: bool = False,
    sampler_state: _SamplerState = None,
) -> tuple[_Given, State]: ...
def load(
    path: str | os.PathLike[str],
    buffer: Buffer | Queue | Archive | None = None,
    *,
    example: PyTree = None,
    drop_oldest: bool = False,
    sampler_state: Literal["restore", "reset"] | None = None,
) -> tuple[Any, State]:
    """*Host.* Restores what `save` wrote. It needs the `checkpoint` extra.

    With the same settings, the state gives the same samples for a key as the saved one, and
    earlier indices still work.

    Args:
        path: The checkpoint's folder, or its URL.
        buffer: Restore into this, which may differ in all but `num_envs`. It is needed for a mesh
            or `Buffer.on`, and for a view or a sampler of your own. By default, the saved
            settings, on one device.
        example: One record, as given to `init`. It is needed if records hold classes of your own.
            Its structure, shapes and dtypes must be the saved ones.
        drop_oldest: If `buffer` has no room for every step, keep the newest, and do not raise.
        sampler_state: By default, a sampler with state must be of the saved class or a subclass.
            `"restore"` gives the saved state to another class, such as one that you have moved.
            `"reset"` starts the sampler as if the steps had just been added.

    Returns:
        The `Buffer`, `Queue` or `Archive`, and its state, or the batch of states that was saved.

    Raises:
        FileNotFoundError: If there is no checkpoint at `path`.
        ValueError: If it is damaged or too new, or does not fit `buffer`, `example` or the memory.
        OSError: If saves keep replacing it, or a background save to it failed unnoticed.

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
    return load_with_manifest(path, buffer, example, drop_oldest, sampler_state)[:2]


def load_with_manifest(
    path: str | os.PathLike[str],
    buffer: Any,
    example: PyTree = None,
    drop_oldest: bool = False,
    sampler_state: _SamplerState = None,
    *,
    destination: Destination | None = None,
) -> tuple[Any, State, dict[str, Any]]:
    """Does `load`, and also returns the manifest that was read."""
    check_choice("load", "drop_oldest", drop_oldest, (False, True))
    check_choice("load", "sampler_state", sampler_state, (None, "restore", "reset"))
    folder = open_folder("load", path)
    processes = ProcessGroup(
        None if buffer is None else metadata.setup_of("load", buffer).mesh_axis
    )
    saving.finish()
    with processes.fail_together("load"):
        saving.require_no_unseen_failure(str(folder))
    with no_mesh(), allowing_transfers():
        for _ in range(_ATTEMPTS):
            with contextlib.suppress(Replaced):
                with processes.fail_together("load"):
                    restorer = _Restorer(
                        Checkpoint(folder), buffer, example, drop_oldest, sampler_state, destination
                    )
                if processes.agree_on(restorer.saved.data):
                    return restorer.buffer, restorer.restore(processes), restorer.saved.manifest
    differs = ", or is not the same in every process" if processes.size > 1 else ""
    raise OSError(
        f"load: the checkpoint in '{folder}' was replaced by another save each of the {_ATTEMPTS} "
        f"times that it was read{differs}. Load it when saves have stopped, or save less often."
    )


class _Restorer:
    """A checkpoint that has been found to fit `buffer`."""

    def __init__(
        self,
        saved: Checkpoint,
        buffer: Buffer | Queue | Archive | None,
        example: PyTree,
        drop_oldest: bool,
        sampler_state: _SamplerState,
        destination: Destination | None,
    ) -> None:
        self.destination = destination
        self.saved, self.drop_oldest, self.sampler_state = saved, drop_oldest, sampler_state
        self.where = f"load: in '{saved.folder}',"
        self.buffer = buffer or self._rebuilt(
            settings.rebuild, saved.settings, "load(path, buffer)"
        )
        with saved.reading():
            mismatch = metadata.kind_mismatch(saved.settings, self.buffer)
        if mismatch:
            raise ValueError(f"{self.where} {mismatch}")
        if example is None:
            call = "load(path, example=record)"
            example = self._rebuilt(settings.rebuild_record, saved.record, call)
        self.schema = Schema.of(example, plain=isinstance(self.buffer, Archive))
        self.setup = metadata.setup_of("load", self.buffer)
        self.sizes = saved.ranges.size - saved.ranges.consumed
        self._require_fit()
        self.form = PartFormat(self.schema, splits_of(self.schema, saved.stacks), saved.has_masses)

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
        buffer, saved, where = self.buffer, self.saved, self.where
        if mismatch := settings.record_mismatch(saved.record, self.schema):
            raise ValueError(f"{where} {mismatch}. Load it with records like the saved ones.")
        if self.setup.num_envs != (envs := saved.settings["num_envs"]):
            anew = ", or deal them out anew with load_dataset(export_episodes(...), num_envs=...)"
            raise ValueError(
                f"{where} the checkpoint has {envs} envs, but the buffer has "
                f"{self.setup.num_envs}. Use num_envs={envs}{anew * self.schema.episodic}."
            )
        if isinstance(buffer, Archive):
            with saved.reading():
                problem = metadata.capacity_mismatch(saved.manifest, buffer)
            if problem:
                raise ValueError(f"{where} {problem}")
        most, room = int(self.sizes.max()), self.setup.steps_per_env
        if most > room and isinstance(buffer, Queue):
            raise ValueError(
                f"{where} an env has {most} unread steps, which a queue never drops, but "
                f"this one holds {room} per env. Raise its capacity."
            )
        if most > room and not self.drop_oldest:
            raise ValueError(
                f"{where} an env has {most:,} steps, but the buffer holds {room:,} per env. "
                f"Use a capacity of {most * envs:,}, or pass drop_oldest=True."
            )
        if saved.batch and (self.setup.mesh_axis or self.setup.home):
            raise ValueError(
                f"{where} the checkpoint has a batch of states, from vmap or pmap, but the buffer "
                "is placed. Pass it as it was before shard() or on()."
            )
        if saved.batch and self.destination:
            raise ValueError(
                f"{where} the checkpoint has a batch of states, from vmap or pmap, but a folder "
                "holds one. Use rp.load()."
            )
        if saved.batch:
            size = len(saved.ranges.size) // envs * self._nbytes()
            require_memory("load", f"the states in '{saved.folder}'", size, "Lower the capacity.")

    def _nbytes(self) -> int:
        """The memory that one restored state takes."""
        if isinstance(self.buffer, Archive):
            return self.buffer.nbytes(self.schema.example())
        layout, envs = self._layout(self.buffer), self.setup.num_envs
        return total_bytes(jax.eval_shape(lambda: calls.empty_state(self.setup, layout, envs)))

    def _layout(self, laid_out_as: Buffer | Queue) -> Layout:
        """With the saved settings, a state of release 0.2 or before keeps its smaller reserve."""
        layout = layout_of(laid_out_as, self.schema.example())
        is_as_saved = self._has_saved_room() and layout.capacity == self.saved.steps_per_env
        if is_as_saved and self.saved.manifest.get("capped_reserve", True):
            return dataclasses.replace(layout, frames=capped_frames(layout, self.setup.num_envs))
        return layout

    def restore(self, processes: ProcessGroup) -> State:
        """Returns the state, or the batch of them.

        The saved settings always get every step. They can give less room than the state had, if it
        came of another release, view or buffer. Then it is restored again, with more.
        """
        laid_out_as, factor = self.buffer, 1.05
        while True:
            with processes.fail_together("load"):
                state = self._restore_as(laid_out_as)
            layout, kept = state.store.layout, int(host_cursor(state).size.sum())
            can_grow = layout.can_fall_short and self._has_saved_room() and not self.destination
            if kept == self.sizes.sum() or not can_grow:
                break
            del state
            assert isinstance(laid_out_as, Buffer)
            laid_out_as, factor = settings.with_more_room(laid_out_as, layout, factor), factor**2
        if kept < self.sizes.sum() and not (self.drop_oldest and isinstance(self.buffer, Buffer)):
            raise ValueError(
                f"{self.where} there are {self.sizes.sum():,} steps, but the buffer has room for "
                f"the frames of only {kept:,}. Use a Buffer with the saved capacity, frame_stack, "
                "mean_episode_length and compression, or one with drop_oldest=True."
            )
        return state

    def _has_saved_room(self) -> bool:
        return (
            isinstance(self.buffer, Buffer)
            and self.setup.steps_per_env >= self.saved.steps_per_env
            and settings.has_saved_storage(self.saved.settings, self.buffer)
        )

    def _restore_as(self, laid_out_as: Buffer | Queue | Archive) -> State:
        restore = functools.partial(self._restore_shard, laid_out_as)
        if batch := self.saved.batch:
            envs, total = self.setup.num_envs, len(self.saved.ranges.size)
            each = (streams.Shard(x, envs, [host_device()], True) for x in range(0, total, envs))
            return process_group.stacked(batch, map(restore, each))
        local = streams.local_shards(self.setup)
        return streams.join_shards(self.setup, local, [restore(x) for x in local])

    def _restore_shard(self, laid_out_as: Buffer | Queue | Archive, shard: streams.Shard) -> State:
        buffer, envs = self.buffer, slice(shard.first_env, shard.first_env + shard.num_envs)
        ranges = streams.slice_leaves(self.saved.ranges, envs.start, envs.stop)
        skipped = np.zeros_like(ranges.consumed)
        if isinstance(buffer, Buffer):
            # A buffer has no use for a step that a queue has given out.
            skipped, position = ranges.consumed, (ranges.position + ranges.consumed) & POSITION_MASK
            ranges = ranges._replace(position=position, consumed=np.zeros_like(skipped))
        if self.setup.steps_per_env != self.saved.steps_per_env:
            slot = ranges.position % min(self.setup.steps_per_env, POSITION_MASK)
            ranges = ranges._replace(slot=slot)

        with jax.default_device(device := shard.devices[0] or jax.config.jax_default_device):
            if self.destination:
                state = self.destination.empty_state(buffer, self.schema.example())
            elif isinstance(buffer, Archive) or isinstance(laid_out_as, Archive):
                state = buffer.init(self.schema.example())
            else:
                own = _with_envs_on_one_device(buffer, shard.num_envs)
                state = init_with_layout(own, self._layout(laid_out_as))
        if shard.devices[0] is not None:
            state = jax.device_put(state, device)
        with_sampler_state = self._restores_sampler(state)
        if not with_sampler_state and self.sampler_state != "reset":
            self._require_none_hidden(envs)
        state = metadata.start_at(state, ranges)
        refiller = Refiller(self.setup, self.form, state, ranges.size, skipped, self.destination)
        masses = [np.zeros(0, np.uint32)]
        for part, offset, start, stop in self.saved.parts(self.form, envs):
            refiller.add(part, offset, start, stop)
            masses += [part["mass"][start - offset : stop - offset]] if "mass" in part else []
        counters = {k: x[envs] for k, x in self.saved.counters.items() if k in metadata.COUNTERS}
        if not self._inherits_shortfall(refiller.state.store.layout):
            counters["left_early"] = np.zeros_like(counters["left_early"])
        state = metadata.restore_counters(refiller.state, ranges.consumed, counters)
        if state.ledger is not None:
            state = metadata.with_ledger(state, self.saved.ledger(shard.first_env))
        if not with_sampler_state:
            return state
        return self._with_sampler_state(state, envs, np.concatenate(masses).view(np.float32))

    def _inherits_shortfall(self, layout: Layout) -> bool:
        """Whether the count of steps that left early goes on.

        With default settings it is a fault, so it must be of this reserve. Before format 3, the
        default reserve was smaller.
        """
        has_saved_reserve = self.saved.manifest["version"] >= 3 and self._has_saved_room()
        return layout.saves_memory or (layout.can_fall_short and has_saved_reserve)

    def _restores_sampler(self, state: State) -> bool:
        """Whether the sampler gets a saved state. Raises if that is another class's."""
        if state.sampler_state is None or not self.saved.has_sampler_state:
            return False
        if self.sampler_state is not None:
            return self.sampler_state == "restore"
        with self.saved.reading():
            saved = settings.sampler_class(self.saved.settings)
        if saved not in (own := [trees.class_name(x) for x in type(self.setup.sampler).__mro__]):
            raise ValueError(
                f"{self.where} the sampler's state is that of a {saved}, but the buffer has a "
                f"{own[0]}. Pass sampler_state='restore' if that class can take it, as when it was "
                "only moved or renamed, or sampler_state='reset' to start it anew."
            )
        return True

    def _require_none_hidden(self, envs: slice) -> None:
        read = functools.partial(self.saved.exported_by_sampler, envs)
        if metadata.count_hidden(self.saved.manifest["sampler_leaves"], read):
            raise ValueError(
                f"{self.where} some steps are hidden, which {self.setup.sampler} would draw. Use "
                "the saved sampler, or pass sampler_state='reset' to show them."
            )

    def _with_sampler_state(self, state: State, envs: slice, masses: np.ndarray) -> State:
        saved = self.saved
        ranges = streams.slice_leaves(saved.ranges, envs.start, envs.stop)
        exported = (
            legacy.exported_priorities(saved.manifest, ranges, masses)
            if saved.has_masses
            else saved.exported_by_sampler(envs)
        )
        restored = metadata.restored(self.setup, state, exported, ranges, saved.steps_per_env)
        if restored is None:
            raise ValueError(
                f"{self.where} the arrays of the sampler's state do not fit "
                f"{self.setup.sampler}. Use the saved sampler and capacity, or pass "
                "sampler_state='reset' to start it anew."
            )
        return restored


def _with_envs_on_one_device(buffer: Buffer | Queue, num_envs: int) -> Buffer | Queue:
    changes: dict[str, Any] = {"placement": None} if isinstance(buffer, Buffer) else {}
    capacity = buffer.steps_per_env * num_envs
    return dataclasses.replace(buffer, capacity=capacity, num_envs=num_envs, **changes)
