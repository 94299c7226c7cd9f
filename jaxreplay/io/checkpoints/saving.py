"""`save`: writes a state's steps as a checkpoint, at once or from a thread."""

import contextlib
import dataclasses
import itertools
import os
import threading
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from typing import Any

import jax
import numpy as np

from jaxreplay.archive.archive import Archive
from jaxreplay.backend.devices import allowing_transfers
from jaxreplay.backend.memory import host_device
from jaxreplay.backend.versions import enable_x64, no_mesh
from jaxreplay.buffer import Buffer
from jaxreplay.core.base import setup_of
from jaxreplay.core.setup import Setup
from jaxreplay.core.state import State, require_usable
from jaxreplay.io import splitting
from jaxreplay.io.checkpoints import arrays, legacy, manifest, metadata, settings
from jaxreplay.io.checkpoints.folder import CheckpointFolder, cause_of, open_folder
from jaxreplay.io.checkpoints.parts import PartFormat, read_parts
from jaxreplay.io.checkpoints.process_group import ProcessGroup
from jaxreplay.queue import Queue
from jaxreplay.validation.arguments import require_eager


@dataclasses.dataclass
class _SaveOutcome:
    """How a save ended. It does not hold the error, whose traceback holds a copy of the state."""

    failure: str = ""
    noticed: bool = False

    @property
    def failed_unnoticed(self) -> bool:
        return bool(self.failure) and not self.noticed


class _SaveFuture(Future[None]):
    """A future that records whether anyone has asked for its result."""

    def __init__(self) -> None:
        super().__init__()
        self.outcome = _SaveOutcome()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.outcome.noticed = True
        return error

    def result(self, timeout: float | None = None) -> None:
        if error := self.exception(timeout):
            raise error


_running: set[_SaveFuture] = set()
_failed: dict[str, _SaveOutcome] = {}
"""The outcome for each folder whose latest save failed."""
_latest = _SaveOutcome()
"""The outcome of the latest save to any folder."""


def _run_in_background(folder: str, job: Callable[[], None]) -> Future[None]:
    future, x64 = _SaveFuture(), jax.config.jax_enable_x64
    future.set_running_or_notify_cancel()

    def run() -> None:
        global _latest
        try:
            with enable_x64(x64):  # The setting is per thread.
                job()
        except BaseException as error:
            future.outcome.failure = repr(error)
            _latest = _failed[folder] = future.outcome
            try:  # The program may exit without another call.
                warnings.warn(f"A background save failed. {error}", RuntimeWarning, stacklevel=1)
            finally:
                future.set_exception(error)
        else:
            _record_success(folder)
            future.set_result(None)

    # Python waits for it before exiting.
    threading.Thread(target=run, name="jaxreplay-save", daemon=False).start()
    _running.add(future)
    future.add_done_callback(_running.discard)
    return future


def wait_for_background_saves() -> None:
    """Waits until no background save is running."""
    wait(list(_running))


def _record_success(folder: str) -> None:
    global _latest
    _latest = _SaveOutcome()
    _failed.pop(folder, None)


def raise_unnoticed_failure(folder: str) -> None:
    """Raises, once, if the latest background save to `folder` failed and nobody noticed."""
    if (outcome := _failed.pop(folder, _SaveOutcome())).failed_unnoticed:
        outcome.noticed = True
        raise OSError(
            f"load: the latest background save to '{folder}' failed, with {outcome.failure}. Call "
            "load again to get the previous checkpoint."
        )


def save(
    path: str | os.PathLike[str],
    buffer: Buffer | Queue | Archive,
    state: State,
    *,
    background: bool = False,
) -> Future[None]:
    """*Host.* Writes a checkpoint of a buffer, queue or archive. It needs the `checkpoint` extra.

    A checkpoint that is already at `path` is replaced atomically: whatever happens, the old or the
    new one is left intact. Of two saves to one path at once, the later takes over. If the buffer's
    mesh spans processes, all of them must call.

    Args:
        path: A folder that is new, empty or a checkpoint, or the URL of one, such as `gs://...`.
        buffer: The settings that `state` belongs to.
        state: One state, or the batch that `vmap` or `pmap` gives. It is not changed, and may be
            donated as soon as the call returns.
        background: Return once the state is copied to host memory, and write from a thread.
            A later `save` or `load`, and the program's exit, wait for it. If it fails and nobody
            asks for its result, the next `save` runs in the foreground, where it can raise.

    Returns:
        A future, already done unless `background`. Its `result()` waits, and raises any error.

    Raises:
        FileExistsError: If `path` holds something other than a checkpoint.
        OSError: If writing fails, as on a full disk, or another save takes over.

    Example:
        >>> import tempfile
        >>> buffer = rp.Buffer(8)
        >>> state = buffer.add(buffer.init({"x": 0}), {"x": np.array([7])})
        >>> with tempfile.TemporaryDirectory() as path:
        ...     saving = rp.save(path, buffer, state, background=True)
        ...     state = buffer.add(state, {"x": np.array([8])})
        ...     saving.result()
        ...     int(buffer.size(rp.load(path)[1]))
        1
    """
    return save_with_entries(path, buffer, state, background, {})


def save_with_entries(
    path: str | os.PathLike[str],
    buffer: Any,
    state: State,
    background: bool,
    extra_entries: dict[str, Any],
) -> Future[None]:
    """Does `save`, with `extra_entries` entries in the manifest."""
    setup = setup_of("save", buffer, archives=True)
    require_usable("save", state, batched=not (setup.mesh_axis or setup.on_device))
    require_eager("save")
    batch = splitting.describe_batch(state)
    setup.check_state_on_host("save", splitting.shapes_of_one_state(state) if batch else state)
    folder, processes = open_folder("save", path), ProcessGroup(setup.mesh_axis)
    local = splitting.local_shards(setup)
    wait_for_background_saves()
    background = background and not _latest.failed_unnoticed

    with contextlib.ExitStack() as cleanup, no_mesh(), allowing_transfers():
        setup, layout = splitting.setup_of_shard(setup, local[0]), state.store.layout
        one = splitting.shapes_of_one_state(splitting.state_of_shard(state, local[0]))
        entries = {
            **extra_entries,
            "settings": settings.describe(buffer, layout),
            "record": settings.describe_record(layout),
            "capped_reserve": legacy.has_capped_reset_space(layout),
            "batch": batch,
            "sampler_leaves": metadata.describe_sampler_leaves(setup, one),
        }
        data, commit = manifest.data_folder_name(processes.share_leaders_token(os.urandom(8))), None
        with processes.fail_together("save"):
            if processes.rank == 0:
                commit = cleanup.enter_context(manifest.staged_save(folder, data))
                processes.announce_writing(folder, data)
        with processes.fail_together("save"):
            if processes.rank:
                processes.announce_writing(folder, data)
            states = _states_to_write(state, local, batch is not None, background)
        form = PartFormat(layout.schema, layout.splits)
        job = _SaveJob(
            cleanup.pop_all(), processes, folder, data, commit, entries, form, setup, states
        )
    if background:
        return _run_in_background(str(folder), job.run)
    job.run()
    _record_success(str(folder))
    done: Future[None] = Future()
    done.set_result(None)
    return done


def _states_to_write(
    state: State, local: list[splitting.Shard], is_batch: bool, copy: bool
) -> Iterable[tuple[int, State]]:
    """Returns the unsharded states that this process writes, each with its first env's number."""
    if is_batch:
        # A state that was sliced out on an accelerator would need room there.
        state = jax.device_put(_host_copy(state) if copy else state, host_device())
        return zip(itertools.count(0, state.store.num_envs), splitting.unstack_states(state))
    own = {x.first_env: splitting.state_of_shard(state, x) for x in local if x.primary}
    return [(env, _host_copy(x) if copy else x) for env, x in own.items()]


def _host_copy(state: State) -> State:
    """Copies a state so that it can be donated. The copy takes no accelerator memory."""
    host = host_device()

    def copy(x: Any) -> Any:
        if not isinstance(x, jax.Array):
            return x.copy()
        # Between CPU devices, a transfer may share the memory.
        on_cpu = all(device.platform == "cpu" for device in x.devices())
        return x.copy() if on_cpu or host is None else jax.device_put(x, host)

    return jax.block_until_ready(jax.tree.map(copy, state))


@dataclasses.dataclass
class _SaveJob:
    """The part of a save that may run on another thread."""

    cleanup: contextlib.ExitStack
    processes: ProcessGroup
    folder: CheckpointFolder
    data: str
    commit: manifest.Commit | None
    """Only the leader has it."""
    entries: dict[str, Any]
    form: PartFormat
    setup: Setup
    states: Iterable[tuple[int, State]]

    def run(self) -> None:
        folder, data = self.folder, self.data
        try:
            with self.cleanup, no_mesh(), allowing_transfers():
                reports = self.processes.gather_reports(folder, data, self._write_shards)
                if reports is not None and self.commit is not None:
                    self.commit({**self.entries, "data": data, **_merge_reports(reports)})
                    self.processes.announce_commit(folder, data)
                elif data not in manifest.committed_data_folders(folder):
                    raise OSError("another process failed")
        except manifest.OvertakenError:
            raise
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            raise OSError(
                f"save: could not write to '{folder}': {cause_of(error)}. If a checkpoint was "
                "there, an intact one still is. If the disk is full, make room for a second copy."
            ) from error

    def _write_shards(self) -> list[dict[str, Any]]:
        states, self.states = self.states, ()  # An error that is kept must not keep their memory.
        with arrays.Writer(self.folder) as writer:
            return [self._write_shard(writer, *shard) for shard in states]

    def _write_shard(self, writer: arrays.Writer, first_env: int, state: State) -> dict[str, Any]:
        state, ranges, counters = metadata.read_cursors(state)
        parts: list[dict[str, Any]] = []
        for steps, content in read_parts(self.form, self.setup, state):
            name = f"part-{first_env}-{len(parts)}"
            checksums = writer.write(f"{self.data}/{name}", content)
            size = sum(x.nbytes for x in content.values())
            parts.append({"name": name, "steps": steps, "bytes": size, "arrays": checksums})
        sampler_parts = []
        if content := metadata.sampler_part_arrays(self.setup, state):
            name = f"sampler-{first_env}"
            checksums = writer.write(f"{self.data}/{name}", content)
            sampler_parts.append({"name": name, "envs": state.store.num_envs, "arrays": checksums})
        ledgers = []
        if state.ledger is not None:
            ledgers.append(metadata.write_ledger(writer, self.data, f"ledger-{first_env}", state))
        return {
            "first_env": first_env,
            "envs": jax.tree.map(np.ndarray.tolist, ranges._asdict()),
            "counters": jax.tree.map(np.ndarray.tolist, counters),
            "parts": parts,
            "sampler_parts": sampler_parts,
            "ledgers": ledgers,
        }


def _merge_reports(reports: list[dict[str, Any]]) -> dict[str, Any]:
    """Joins the shards' tables and lists, in env order."""
    reports = sorted(reports, key=lambda report: report["first_env"])
    tables = {
        table: {name: [x for r in reports for x in r[table][name]] for name in reports[0][table]}
        for table in ("envs", "counters")
    }
    return tables | {
        key: [x for r in reports for x in r[key]] for key in ("parts", "sampler_parts", "ledgers")
    }
