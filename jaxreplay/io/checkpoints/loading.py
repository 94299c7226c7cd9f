"""`load`: the saved steps are added again, to a buffer that starts where the saved one did."""

import contextlib
import dataclasses
import functools
import math
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.backend.memory import to_host, total_bytes
from jaxreplay.buffer import Buffer
from jaxreplay.core.base import calls_of
from jaxreplay.core.state import State
from jaxreplay.io import shards, streams, trees
from jaxreplay.io.checkpoints import arrays, cursors, sampler_state, settings
from jaxreplay.io.checkpoints import folder as folders
from jaxreplay.io.checkpoints import manifest as manifests
from jaxreplay.io.checkpoints.parts import Part, PartCodec
from jaxreplay.io.checkpoints.process_group import ProcessGroup
from jaxreplay.io.checkpoints.saving import finish_saves, folder_at
from jaxreplay.io.limits import require_memory
from jaxreplay.queue import Queue
from jaxreplay.records import POSITION_MASK, PyTree
from jaxreplay.storage.stacks import FrameStack, splits_of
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
        path: The checkpoint's folder.
        buffer: Restore into this, which may differ in all but `num_envs`. If it has less room, the
            newest steps are kept, with a warning. It is needed for a mesh, and for a view or a
            sampler of your own. By default, the saved settings, on one device.
        example: One record, as given to `init`. It is needed if records hold classes of your own.
            Its structure, shapes and dtypes must be the saved ones.

    Returns:
        The `Buffer` or `Queue`, and its state.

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
    arrays.orbax()
    folder = folder_at("load", path)
    mesh_axis = None if buffer is None else calls_of("load", buffer).mesh_axis
    finish_saves()
    together = ProcessGroup(mesh_axis).fail_together("load")
    with together, folders.locked(folder, exclusive=False), jax.set_mesh(None):
        restorer = _Restorer(folder, buffer, example)
        buffer = restorer.buffer
        local = shards.local_shards(calls := calls_of("load", buffer))
        state = shards.join_shards(calls, local, [restorer.restore(shard) for shard in local])
    if restorer.sampler_starts_anew:
        warnings.warn(
            f"load: the saved sampler's state does not fit {calls.operations.sampler}, which "
            "starts as if the steps had just been added. To keep that state, load with the saved "
            "sampler and capacity.",
            stacklevel=2,
        )
    with jax.set_mesh(None):
        kept = int(to_host(buffer.sizes(state)).sum(dtype=np.int64))
    if kept < restorer.held:
        warnings.warn(
            f"load: dropped the oldest {restorer.held - kept:,} of {restorer.held:,} saved steps, "
            f"and kept the newest {kept:,}. To keep all, use a capacity of "
            f"{int(restorer.ranges.size.max()) * buffer.num_envs:,} and the saved frame_stack and "
            "mean_episode_length.",
            stacklevel=2,
        )
    return buffer, state


class _Restorer:
    """A checkpoint that has been found to fit `buffer`."""

    def __init__(self, folder: Path, buffer: Buffer | Queue | None, example: PyTree) -> None:
        self.folder = folder
        self.manifest = manifest = manifests.read("load", folder)
        with self._reading():
            saved, record = manifest["settings"], manifest["record"]
            self.ranges = manifests.env_ranges(manifest)
            self.counters = manifests.columns(manifest, "counters")
            self.parts = manifest["parts"]
            is_format_1 = manifest["version"] == 1
            has_masses = is_format_1 and "Prioritized" in saved.get("sampler", {})
            self.sampler_leaves = [] if is_format_1 else manifest["sampler_leaves"]
            self.sampler_parts = [] if is_format_1 else manifest["sampler_parts"]
            self.envs_in_sampler_parts = np.array([x["envs"] for x in self.sampler_parts], int)
            if self.sampler_parts and self.envs_in_sampler_parts.sum() != saved["num_envs"]:
                raise ValueError("its sampler's parts do not cover its envs")
            self.data = folder / Path(manifest["data"]).name
            self.steps_per_env = -(-saved["capacity"] // saved["num_envs"])
            stacks = [stack and FrameStack(**stack) for stack in record["stacks"]]
            sampler_bytes = saved["num_envs"] * sum(
                math.prod(x["shape"]) * jnp.dtype(x["dtype"]).itemsize for x in self.sampler_leaves
            )
            largest_part = max([sampler_bytes, *(part["bytes"] for part in self.parts)])
        self.held = int((self.ranges.size - self.ranges.consumed).sum())
        self.buffer = buffer or self._rebuilt(settings.rebuild, saved, "load(path, buffer)")
        if example is None:
            example = self._rebuilt(settings.rebuild_record, record, "load(path, example=record)")
        self.schema = Schema.of(example)
        self._require_fit(record)
        require_memory("load", f"a part of '{folder}'", largest_part, "It is damaged.")
        self.codec = PartCodec(self.schema, splits_of(self.schema, stacks), has_masses)
        self.sampler_starts_anew = False
        # The latest of each is kept, since the next shard may begin in it.
        self._part = functools.lru_cache(1)(self._read_part)
        self._sampler_part = functools.lru_cache(1)(self._read_sampler_part)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        """Whatever goes wrong in the block is the checkpoint's fault."""
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            problem = str(error) if type(error) is ValueError else repr(error)
            raise manifests.Damaged(self.folder, problem.rstrip(".")) from error

    def _rebuilt(self, rebuild: Any, described: Any, call: str) -> Any:
        try:
            with self._reading():
                return rebuild(described)
        except trees.UnknownClass as error:
            raise ValueError(
                f"load: the checkpoint in '{self.folder}' uses {error}, which cannot be rebuilt "
                f"from a file. Pass your own, as in {call}."
            ) from None

    def _require_fit(self, record: dict[str, Any]) -> None:
        buffer, sizes, where = self.buffer, self.ranges.size, f"load: in '{self.folder}',"
        if mismatch := settings.record_mismatch(record, self.schema):
            raise ValueError(f"{where} {mismatch}. Load it with records like the saved ones.")
        if buffer.num_envs != len(sizes):
            anew = ", or deal them out anew with load_dataset(export_episodes(...), num_envs=...)"
            raise ValueError(
                f"{where} the checkpoint has {len(sizes)} envs, but the buffer has "
                f"{buffer.num_envs}. Use num_envs={len(sizes)}{anew * self.schema.episodic}."
            )
        if isinstance(buffer, Queue) and sizes.max() > buffer.steps_per_env:
            raise ValueError(
                f"{where} an env has {sizes.max()} unread steps, which a queue never drops, but "
                f"this one holds {buffer.steps_per_env} per env. Raise its capacity."
            )

    def restore(self, shard: shards.Shard) -> State:
        """Returns the state of one shard."""
        buffer, envs = self.buffer, slice(shard.first_env, shard.first_env + shard.num_envs)
        ranges = saved = streams.slice_leaves(self.ranges, envs.start, envs.stop)
        skipped = np.zeros_like(ranges.consumed)
        if isinstance(buffer, Buffer):
            # A buffer has no use for a step that a queue has given out.
            skipped, position = ranges.consumed, (ranges.position + ranges.consumed) & POSITION_MASK
            ranges = ranges._replace(position=position, consumed=np.zeros_like(skipped))
        if buffer.steps_per_env != self.steps_per_env:
            slot = ranges.position % min(buffer.steps_per_env, POSITION_MASK)
            ranges = ranges._replace(slot=slot)

        local = _with_envs_on_one_device(buffer, shard.num_envs)
        with jax.default_device(device := shard.devices[0] or jax.config.jax_default_device):
            state = local.init(self.schema.example())
        if shard.devices[0] is not None:
            state = jax.device_put(state, device)
        feeder = streams.Feeder(local, self.schema, cursors.start_at(state, ranges))
        masses = [np.zeros(0, np.float32)]
        for env, is_oldest, (run, mass) in self._runs(envs):
            masses += [] if mass is None else [mass.copy()]
            if skipped[env]:
                continue
            if is_oldest and run.first is not None and not run.first[0]:
                obs = [run.leaves[i][:1] for i in self.schema.under("obs")]
                feeder.state = cursors.resume_episode(feeder.state, env, obs)
            feeder.push(env, run)
        counters = {k: x[envs] for k, x in self.counters.items() if k in cursors.COUNTERS}
        state = cursors.restore_counters(feeder.flush(), ranges.consumed, counters)

        if state.sampler_state is None or not (self.codec.masses or self.sampler_parts):
            return state
        operations, restored = calls_of("load", local).operations, None
        if settings.is_saved_kind(self.manifest["settings"], operations.sampler):
            if self.codec.masses:
                exported = sampler_state.from_format_1(self.manifest, saved, np.concatenate(masses))
            else:
                exported = self._exported(envs)
            capacity = self.steps_per_env
            restored = sampler_state.restored(operations, state, exported, saved, capacity)
        self.sampler_starts_anew = restored is None
        return state if restored is None else restored

    def _runs(self, envs: slice) -> Iterator[tuple[int, bool, Any]]:
        """The steps of `envs`: an env among them, whether they are its first, and `Part.read`."""
        sizes, steps = self.ranges.size, np.array([part["steps"] for part in self.parts])
        starts, offsets = np.cumsum(sizes) - sizes, np.cumsum(steps) - steps
        length = streams.chunk_length(total_bytes(self.schema.leaves))
        wanted = int(starts[envs.start]), int(starts[envs.start] + sizes[envs].sum())
        for number, low, high in streams.ranges_within(steps, *wanted):
            part, offset = self._part(number), offsets[number]
            for env, begin, end in streams.ranges_within(sizes, low, high):
                for start in range(begin, end, length):
                    run = part.read(start - offset, min(start + length, end) - offset)
                    yield env - envs.start, start == starts[env], run

    def _exported(self, envs: slice) -> sampler_state.ByPath:
        """What the sampler exported of `envs`, from whichever parts have them."""
        sizes = self.envs_in_sampler_parts
        offsets = np.cumsum(sizes) - sizes
        return streams.concatenated(
            [
                streams.slice_leaves(self._sampler_part(k), low - offsets[k], high - offsets[k])
                for k, low, high in streams.ranges_within(sizes, envs.start, envs.stop)
            ]
        )

    def _read_part(self, number: int) -> Part:
        with self._reading():
            entry = self.parts[number]
            vet = functools.partial(self.codec.vet, entry["steps"], entry["bytes"])
            content = arrays.read(self.data / Path(entry["name"]).name, entry["files"], vet)
            return Part(self.codec, content)

    def _read_sampler_part(self, number: int) -> sampler_state.ByPath:
        with self._reading():
            return sampler_state.read_part(
                self.data, self.sampler_parts[number], self.sampler_leaves
            )


def _with_envs_on_one_device(buffer: Buffer | Queue, num_envs: int) -> Buffer | Queue:
    changes: dict[str, Any] = {"placement": None} if isinstance(buffer, Buffer) else {}
    capacity = buffer.steps_per_env * num_envs
    return dataclasses.replace(buffer, capacity=capacity, num_envs=num_envs, donate=True, **changes)
