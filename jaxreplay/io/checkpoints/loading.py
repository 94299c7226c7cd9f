"""`load`: the saved steps are added again, to a buffer that starts where the saved one did."""

import contextlib
import functools
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar, overload

import jax
import numpy as np

from jaxreplay.buffer import Buffer
from jaxreplay.io import frames, internals, streams, trees
from jaxreplay.io.checkpoints import arrays, settings
from jaxreplay.io.checkpoints import folder as folders
from jaxreplay.io.checkpoints import manifest as manifests
from jaxreplay.io.checkpoints.parts import Codec, Part
from jaxreplay.io.checkpoints.saving import finish_saves, folder_at
from jaxreplay.io.checkpoints.team import Team
from jaxreplay.io.internals import Holder, Run, Shard
from jaxreplay.queue import Queue
from jaxreplay.records import POSITION_MASK, PyTree
from jaxreplay.samplers import Prioritized
from jaxreplay.state import State, to_host, total_bytes
from jaxreplay.storage.schema import Schema
from jaxreplay.storage.stacks import FrameStack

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
    if buffer is not None:
        internals.require_holder("load", buffer)
    finish_saves()
    together = contextlib.nullcontext() if buffer is None else Team(buffer).together("load")
    with together, folders.locked(folder, exclusive=False), jax.set_mesh(None):
        restorer = _Restorer(folder, buffer, example)
        buffer, shards = restorer.holder, internals.shards_of(restorer.holder)
        state = internals.joined(buffer, shards, [restorer.restore(shard) for shard in shards])
    with jax.set_mesh(None):
        kept = int(to_host(buffer.sizes(state)).sum(dtype=np.int64))
    if kept < restorer.held:
        warnings.warn(
            f"load: dropped the oldest {restorer.held - kept:,} of {restorer.held:,} saved steps, "
            f"and kept the newest {kept:,}. To keep all, use a capacity of "
            f"{int(restorer.span.size.max()) * buffer.num_envs:,} and the saved frame_stack and "
            "mean_episode_length.",
            stacklevel=2,
        )
    return buffer, state


class _Restorer:
    """A checkpoint that has been found to fit `holder`."""

    def __init__(self, folder: Path, holder: Holder | None, example: PyTree) -> None:
        self.folder = folder
        manifest = manifests.read("load", folder)
        with self._reading():
            saved, record = manifest["settings"], manifest["record"]
            self.span = manifests.spans(manifest)
            self.counters = manifests.columns(manifest, "counters")
            self.largest, self.parts = manifest["largest_priority"], manifest["parts"]
            self.data = folder / Path(manifest["data"]).name
            self.steps_per_env = -(-saved["capacity"] // saved["num_envs"])
            self.sampler = saved.get("sampler", {}).get("Prioritized")
            stacks = [stack and FrameStack(**stack) for stack in record["stacks"]]
            largest_part = max((part["bytes"] for part in self.parts), default=0)
        self.held = int((self.span.size - self.span.consumed).sum())
        self.holder = holder or self._rebuilt(settings.rebuild, saved, "load(path, buffer)")
        if example is None:
            example = self._rebuilt(settings.rebuild_record, record, "load(path, example=record)")
        self.schema = Schema.of(example)
        self._require_fit(record)
        internals.require_memory("load", f"a part of '{folder}'", largest_part, "It is damaged.")
        splits = frames.splits_of(self.schema, stacks)
        self.codec = Codec(self.schema, splits, self.sampler is not None)
        self._open: tuple[int, Part] | None = None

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
        holder, sizes, where = self.holder, self.span.size, f"load: in '{self.folder}',"
        if mismatch := settings.record_mismatch(record, self.schema):
            raise ValueError(f"{where} {mismatch}. Load it with records like the saved ones.")
        if holder.num_envs != len(sizes):
            anew = ", or deal them out anew with load_dataset(export_episodes(...), num_envs=...)"
            raise ValueError(
                f"{where} the checkpoint has {len(sizes)} envs, but the buffer has "
                f"{holder.num_envs}. Use num_envs={len(sizes)}{anew * self.schema.episodic}."
            )
        if isinstance(holder, Queue) and sizes.max() > holder.steps_per_env:
            raise ValueError(
                f"{where} an env has {sizes.max()} unread steps, which a queue never drops, but "
                f"this one holds {holder.steps_per_env} per env. Raise its capacity."
            )

    def restore(self, shard: Shard) -> State:
        holder, envs = self.holder, slice(shard.first_env, shard.first_env + shard.num_envs)
        span = streams.rows(self.span, envs.start, envs.stop)
        skipped = np.zeros_like(span.consumed)
        if isinstance(holder, Buffer):
            # A buffer has no use for a step that a queue has given out.
            skipped, position = span.consumed, (span.position + span.consumed) & POSITION_MASK
            span = span._replace(position=position, consumed=np.zeros_like(skipped))
        if holder.steps_per_env != self.steps_per_env:
            span = span._replace(slot=span.position % min(holder.steps_per_env, POSITION_MASK))

        replayer = internals.replayer(holder, shard.num_envs, self._same_masses)
        with jax.default_device(device := shard.devices[0] or jax.config.jax_default_device):
            state = replayer.init(self.schema.example())
        if shard.devices[0] is not None:
            state = jax.device_put(state, device)
        feeder = streams.Feeder(replayer, self.schema, internals.started(state, span))
        for env, is_oldest, run in self._runs(envs):
            if skipped[env]:
                continue
            if is_oldest and run.first is not None and not run.first[0]:
                obs = [run.leaves[i][:1] for i in self.schema.under("obs")]
                feeder.state = internals.mid_episode(feeder.state, env, obs)
            feeder.push(env, run._replace(mass=self._priority(run.mass)))
        counters = {k: x[envs] for k, x in self.counters.items() if k in internals.COUNTERS}
        return internals.finished(holder, feeder.flush(), span, counters, self.largest)

    def _runs(self, envs: slice) -> Iterator[tuple[int, bool, Run]]:
        """The steps of `envs`: an env among them, whether the run is its first, and the run."""
        sizes, steps = self.span.size, np.array([part["steps"] for part in self.parts])
        starts, offsets = np.cumsum(sizes) - sizes, np.cumsum(steps) - steps
        length = streams.chunk_length(total_bytes(self.schema.leaves))
        wanted = int(starts[envs.start]), int(starts[envs.start] + sizes[envs].sum())
        for number, low, high in streams.pieces(steps, *wanted):
            part, offset = self._part(number), offsets[number]
            for env, begin, end in streams.pieces(sizes, low, high):
                for start in range(begin, end, length):
                    run = part.read(start - offset, min(start + length, end) - offset)
                    yield env - envs.start, start == starts[env], run

    def _part(self, number: int) -> Part:
        """The latest is kept, since the next shard may begin in it."""
        if self._open is None or self._open[0] != number:
            with self._reading():
                entry = self.parts[number]
                vet = functools.partial(self.codec.vet, entry["steps"], entry["bytes"])
                content = arrays.read(self.data / Path(entry["name"]).name, entry["files"], vet)
                self._open = number, Part(self.codec, content)
        return self._open[1]

    @property
    def _same_masses(self) -> bool:
        new, old = getattr(self.holder, "sampler", None), self.sampler
        if old is None or not isinstance(new, Prioritized):
            return False
        return (new.alpha, new.epsilon) == (old["alpha"], old["epsilon"])

    def _priority(self, mass: np.ndarray | None) -> np.ndarray | None:
        """What to pass as `priority=` for saved masses."""
        if mass is None or not isinstance(getattr(self.holder, "sampler", None), Prioritized):
            return None
        if self._same_masses:
            return mass
        if self.sampler["alpha"] == 0:  # Such masses say nothing of their priorities.
            return np.full_like(mass, self.largest)
        with np.errstate(over="ignore"):
            priority = mass.astype(np.float64) ** (1 / self.sampler["alpha"])
        return np.clip(priority - self.sampler["epsilon"], 0, self.largest).astype(np.float32)
