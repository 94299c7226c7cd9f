"""`load`: restores a checkpoint by adding its steps to an empty state, at the saved positions."""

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
from jaxreplay.core.base import init_with_layout, layout_of, setup_of
from jaxreplay.core.state import State, host_cursor
from jaxreplay.io import splitting, streams, trees
from jaxreplay.io.checkpoints import legacy, metadata, saving, settings
from jaxreplay.io.checkpoints.folder import open_folder
from jaxreplay.io.checkpoints.manifest import ReplacedError
from jaxreplay.io.checkpoints.parts import Destination, PartFormat, Refiller
from jaxreplay.io.checkpoints.process_group import ProcessGroup
from jaxreplay.io.checkpoints.reading import Checkpoint
from jaxreplay.io.streams import require_memory
from jaxreplay.queue import Queue
from jaxreplay.records import POSITION_MASK, PyTree
from jaxreplay.storage.layout import Layout
from jaxreplay.storage.stacks import splits_of
from jaxreplay.validation.schema import Schema
from jaxreplay.validation.settings import check_choice

_Given = TypeVar("_Given", Buffer, Queue, Archive)
_SamplerState = Literal["restore", "reset"] | None

_ATTEMPTS = 5
"""How often a load starts again because a save has replaced the checkpoint meanwhile."""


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
        None if buffer is None else setup_of("load", buffer, archives=True).mesh_axis
    )
    saving.wait_for_background_saves()
    with processes.fail_together("load"):
        saving.raise_unnoticed_failure(str(folder))
    with no_mesh(), allowing_transfers():
        for _ in range(_ATTEMPTS):
            with contextlib.suppress(ReplacedError):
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
    """Checks that a checkpoint fits `buffer`, and then restores it."""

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
        self.buffer = buffer or self._rebuild(
            settings.rebuild, saved.settings, "load(path, buffer)"
        )
        with saved.reporting_damage():
            mismatch = metadata.kind_mismatch(saved.settings, self.buffer)
        if mismatch:
            raise ValueError(f"{self.where} {mismatch}")
        if example is None:
            call = "load(path, example=record)"
            example = self._rebuild(settings.rebuild_record, saved.record, call)
        self.schema = Schema.of(example, plain=isinstance(self.buffer, Archive))
        self.setup = setup_of("load", self.buffer, archives=True)
        self.sizes = saved.ranges.size - saved.ranges.consumed
        self._require_compatible()
        splits = splits_of(self.schema, saved.stacks)
        self.form = PartFormat(self.schema, splits, saved.priority_columns)

    def _rebuild(self, rebuild: Any, described: Any, call: str) -> Any:
        try:
            with self.saved.reporting_damage():
                return rebuild(described)
        except trees.UnknownClass as error:
            raise ValueError(
                f"load: the checkpoint in '{self.saved.folder}' uses {error}, which cannot be "
                f"rebuilt from a file. Pass your own, as in {call}."
            ) from None

    def _require_compatible(self) -> None:
        buffer, saved, where = self.buffer, self.saved, self.where
        if mismatch := settings.record_mismatch(saved.record, self.schema):
            raise ValueError(f"{where} {mismatch}. Load it with records like the saved ones.")
        if self.setup.num_envs != (envs := saved.settings["num_envs"]):
            or_redistribute = (
                ", or redistribute the episodes with "
                "load_dataset(export_episodes(...), num_envs=...)"
            )
            raise ValueError(
                f"{where} the checkpoint has {envs} envs, but the buffer has "
                f"{self.setup.num_envs}. Use "
                f"num_envs={envs}{or_redistribute * self.schema.episodic}."
            )
        if isinstance(buffer, Archive):
            with saved.reporting_damage():
                problem = metadata.capacity_mismatch(saved.manifest, buffer)
            if problem:
                raise ValueError(f"{where} {problem}")
        largest, capacity = int(self.sizes.max()), self.setup.steps_per_env
        if largest > capacity and isinstance(buffer, Queue):
            raise ValueError(
                f"{where} an env has {largest} unread steps, which a queue never drops, but this "
                f"one holds {capacity} per env. Raise its capacity."
            )
        if largest > capacity and not self.drop_oldest:
            raise ValueError(
                f"{where} an env has {largest:,} steps, but the buffer holds {capacity:,} per env. "
                f"Use a capacity of {largest * envs:,}, or pass drop_oldest=True."
            )
        if saved.batch and (self.setup.mesh_axis or self.setup.on_device):
            raise ValueError(
                f"{where} the checkpoint has a batch of states, from vmap or pmap, but the buffer "
                "is tied to devices. Pass it as it was before shard() or on()."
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
        """Returns the memory that one restored state takes."""
        if isinstance(self.buffer, Archive):
            return self.buffer.nbytes(self.schema.example())
        layout, envs = self._layout(self.buffer), self.setup.num_envs
        return total_bytes(jax.eval_shape(lambda: calls.empty_state(self.setup, layout, envs)))

    def _layout(self, layout_source: Buffer | Queue | Archive) -> Layout:
        """Returns the layout to restore into."""
        layout = layout_of(layout_source, self.schema.example())
        if self._has_saved_frame_space() and layout.capacity == self.saved.steps_per_env:
            return legacy.with_saved_reset_space(self.saved.manifest, layout, self.setup.num_envs)
        return layout

    def restore(self, processes: ProcessGroup) -> State:
        """Returns the state, or the batch of them.

        With the saved settings, no step may be lost. But they can give less space for frames than
        the state had, if another release, view or buffer made it. Then it is restored again, with
        more space.
        """
        layout_source, factor = self.buffer, 1.05
        while True:
            with processes.fail_together("load"):
                state = self._restore_as(layout_source)
            layout, kept = state.store.layout, int(host_cursor(state).size.sum())
            can_grow = (
                layout.may_evict_early and self._has_saved_frame_space() and not self.destination
            )
            if kept == self.sizes.sum() or not can_grow:
                break
            del state
            assert isinstance(layout_source, Buffer)
            layout_source = legacy.with_more_frame_space(layout_source, layout, factor)
            factor = factor**2
        if kept < self.sizes.sum() and not (self.drop_oldest and isinstance(self.buffer, Buffer)):
            raise ValueError(
                f"{self.where} there are {self.sizes.sum():,} steps, but the buffer has room for "
                f"the frames of only {kept:,}. Use a Buffer with the saved capacity, frame_stack, "
                "mean_episode_length and compression, or pass drop_oldest=True with a Buffer."
            )
        return state

    def _has_saved_frame_space(self) -> bool:
        return (
            isinstance(self.buffer, Buffer)
            and self.setup.steps_per_env >= self.saved.steps_per_env
            and settings.has_saved_storage(self.saved.settings, self.buffer)
        )

    def _restore_as(self, layout_source: Buffer | Queue | Archive) -> State:
        restore = functools.partial(self._restore_shard, layout_source)
        if batch := self.saved.batch:
            envs, total = self.setup.num_envs, len(self.saved.ranges.size)
            each = (splitting.Shard(x, envs, [host_device()], True) for x in range(0, total, envs))
            return splitting.stack_states(batch, map(restore, each))
        local = splitting.local_shards(self.setup)
        return splitting.join_shards(self.setup, local, [restore(x) for x in local])

    def _restore_shard(
        self, layout_source: Buffer | Queue | Archive, shard: splitting.Shard
    ) -> State:
        buffer, envs = self.buffer, slice(shard.first_env, shard.first_env + shard.num_envs)
        ranges = streams.slice_leaves(self.saved.ranges, envs.start, envs.stop)
        skipped = np.zeros_like(ranges.consumed)
        if isinstance(buffer, Buffer):
            # A buffer has no use for a step that a queue has popped.
            skipped, position = ranges.consumed, (ranges.position + ranges.consumed) & POSITION_MASK
            ranges = ranges._replace(position=position, consumed=np.zeros_like(skipped))
        if self.setup.steps_per_env != self.saved.steps_per_env:
            slot = ranges.position % min(self.setup.steps_per_env, POSITION_MASK)
            ranges = ranges._replace(slot=slot)

        with jax.default_device(device := shard.devices[0] or jax.config.jax_default_device):
            if self.destination:
                state = self.destination.empty_state(buffer, self._layout(layout_source))
            elif isinstance(buffer, Archive):
                state = buffer.init(self.schema.example())
            else:
                own = _with_envs_on_one_device(buffer, shard.num_envs)
                state = init_with_layout(own, self._layout(layout_source))
        if shard.devices[0] is not None:
            state = jax.device_put(state, device)
        with_sampler_state = self._restores_sampler(state)
        if not with_sampler_state and self.sampler_state != "reset":
            self._require_none_hidden(envs)
        state = metadata.start_at(state, ranges)
        refiller = Refiller(self.setup, self.form, state, ranges.size, skipped, self.destination)
        for steps in self.saved.parts(self.form, envs):
            refiller.add(steps)
        counters = {k: x[envs] for k, x in self.saved.counters.items() if k in metadata.COUNTERS}
        if not self._keeps_early_eviction_count(refiller.state.store.layout):
            counters["left_early"] = np.zeros_like(counters["left_early"])
        state = metadata.restore_counters(refiller.state, ranges.consumed, counters)
        if state.ledger is not None:
            state = metadata.with_ledger(state, self.saved.ledger(shard.first_env))
        return self._with_sampler_state(state, envs) if with_sampler_state else state

    def _keeps_early_eviction_count(self, layout: Layout) -> bool:
        """Whether the restored state keeps the saved count of steps that were evicted early.

        With default settings `check` raises for that count, so it is kept only if the space for
        reset observations is what it was.
        """
        is_current = legacy.has_current_default_space(self.saved.manifest)
        has_same_space = is_current and self._has_saved_frame_space()
        return layout.saves_memory or (layout.may_evict_early and has_same_space)

    def _restores_sampler(self, state: State) -> bool:
        """Whether the sampler gets a saved state. Raises if that is another class's."""
        if state.sampler_state is None or not self.saved.has_sampler_state:
            return False
        if self.sampler_state is not None:
            return self.sampler_state == "restore"
        with self.saved.reporting_damage():
            saved = settings.sampler_class(self.saved.settings)
        if saved not in (own := [trees.class_name(x) for x in type(self.setup.sampler).__mro__]):
            raise ValueError(
                f"{self.where} the sampler's state is that of a {saved}, but the buffer has a "
                f"{own[0]}. Pass sampler_state='restore' if that class can take it, as when it was "
                "only moved or renamed, or sampler_state='reset' to discard its saved state."
            )
        return True

    def _require_none_hidden(self, envs: slice) -> None:
        read = functools.partial(self.saved.sampler_arrays, self.form, envs)
        if metadata.count_hidden(self.saved.manifest["sampler_leaves"], read):
            raise ValueError(
                f"{self.where} some steps are hidden, which {self.setup.sampler} would sample. Use "
                "the saved sampler, or pass sampler_state='reset' to unhide them."
            )

    def _with_sampler_state(self, state: State, envs: slice) -> State:
        saved = self.saved
        ranges = streams.slice_leaves(saved.ranges, envs.start, envs.stop)
        exported = saved.sampler_arrays(self.form, envs)
        restored = metadata.restore_sampler(
            self.setup, state, exported, ranges, saved.steps_per_env
        )
        if restored is None:
            raise ValueError(
                f"{self.where} the arrays of the sampler's state do not fit {self.setup.sampler}. "
                "Use the saved sampler and capacity, or pass sampler_state='reset' to discard its "
                "saved state."
            )
        return restored


def _with_envs_on_one_device(buffer: Buffer | Queue, num_envs: int) -> Buffer | Queue:
    changes: dict[str, Any] = {"placement": None} if isinstance(buffer, Buffer) else {}
    capacity = buffer.steps_per_env * num_envs
    return dataclasses.replace(buffer, capacity=capacity, num_envs=num_envs, **changes)
