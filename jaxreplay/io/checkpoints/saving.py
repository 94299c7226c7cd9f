"""`save`: writes a state's steps as a checkpoint, at once or from a thread."""

import contextlib
import functools
import os
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxreplay.backend.memory import host_device
from jaxreplay.buffer import Buffer
from jaxreplay.core.base import calls_of
from jaxreplay.core.calls import Calls
from jaxreplay.core.state import State
from jaxreplay.io import shards, streams
from jaxreplay.io.checkpoints import arrays, cursors, sampler_state, settings
from jaxreplay.io.checkpoints import folder as folders
from jaxreplay.io.checkpoints.parts import PartCodec
from jaxreplay.io.checkpoints.process_group import ProcessGroup
from jaxreplay.queue import Queue

_running: set[Future[None]] = set()


def save(
    path: str | os.PathLike[str], buffer: Buffer | Queue, state: State, *, background: bool = False
) -> Future[None]:
    """*Host.* Writes a checkpoint of a buffer or a queue. It needs the `checkpoint` extra.

    A checkpoint that is already at `path` is replaced atomically: whatever happens, the old or the
    new one is left whole. If the buffer's mesh spans processes, all of them must call.

    Args:
        path: A folder that is new, empty or a checkpoint.
        buffer: The settings that `state` belongs to.
        state: Not changed. It may be donated as soon as the call returns.
        background: Return once the state is copied to host memory, and write from a thread.
            A later `save` or `load`, and the program's exit, wait for it.

    Returns:
        A future, already done unless `background`. Its `result()` waits, and raises any error.

    Raises:
        FileExistsError: If `path` holds something other than a checkpoint.
        OSError: If writing fails, as on a full disk. What was at `path` is untouched.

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
    arrays.orbax()
    calls = calls_of("save", buffer)
    calls.check_state_on_host("save", state)
    folder, processes = folder_at("save", path), ProcessGroup(calls.mesh_axis)
    layout, local = state.store.layout, shards.local_shards(calls)
    codec, calls = PartCodec(layout.schema, layout.splits), shards.calls_of_shard(calls, local[0])
    finish_saves()

    with contextlib.ExitStack() as cleanup, jax.set_mesh(None):
        states = {x.first_env: shards.state_of_shard(state, x) for x in local}
        leaves = sampler_state.describe_leaves(calls.operations, states[local[0].first_env])
        head = {
            "settings": settings.describe(buffer),
            "record": settings.describe_record(layout),
            "sampler_leaves": leaves,
        }
        data = folder / folders.data_name(processes.share_leaders_token(os.urandom(8)))
        with processes.fail_together("save"):
            if processes.rank == 0:
                cleanup.enter_context(folders.staged(folder, data.name))
        with processes.fail_together("save"):
            processes.announce_writing(data)
            for names in filter(None, (codec.names, tuple(sampler_state.array_names(leaves)))):
                arrays.index_of(names)  # cached now, on the caller's thread
            states = {
                x.first_env: _copied(states[x.first_env]) if background else states[x.first_env]
                for x in local
                if x.primary
            }
        job = functools.partial(
            _write, cleanup.pop_all(), processes, data, head, codec, calls, states
        )
    if background:
        return _in_background(job)
    job()
    done: Future[None] = Future()
    done.set_result(None)
    return done


def folder_at(where: str, path: Any) -> Path:
    """An absolute path, which Orbax needs, and which a later `chdir` does not move."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{where}: path is a {type(path).__name__}, but must be a str or a Path.")
    if "://" in str(path) or not str(path):
        raise ValueError(f"{where}: path is '{path}', but must name a local or mounted folder.")
    return Path(path).expanduser().resolve()


def finish_saves() -> None:
    """Waits for background saves."""
    wait(list(_running))


def _copied(state: State) -> State:
    """A copy that no donation reaches, on the host so that it takes no accelerator memory."""
    host = host_device()

    def copy(x: jax.Array) -> jax.Array:
        # Between CPU devices, a transfer may share the memory.
        on_cpu = all(device.platform == "cpu" for device in x.devices())
        return x.copy() if on_cpu or host is None else jax.device_put(x, host)

    return jax.block_until_ready(jax.tree.map(copy, state))


def _write(
    cleanup: contextlib.ExitStack,
    processes: ProcessGroup,
    data: Path,
    head: dict[str, Any],
    codec: PartCodec,
    calls: Calls,
    states: dict[int, State],
) -> None:
    def write_shards() -> list[Any]:
        with jax.set_mesh(None):
            return [_write_shard(data, codec, calls, env, states.pop(env)) for env in list(states)]

    try:
        with cleanup:
            reports = processes.gather_reports(data, write_shards)
            if reports is not None:
                folders.commit(data.parent, {**head, "data": data.name, **_merged(reports)})
                processes.announce_commit(data)
            elif folders.current(data.parent) != data.name:
                raise OSError("another process failed")
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
        cause = str(error).split(" [source locations")[0]
        raise OSError(
            f"save: could not write to '{data.parent}': {cause}. Any checkpoint that was there "
            "is untouched. If the disk is full, make room for a second copy beside it."
        ) from error


def _write_shard(
    data: Path, codec: PartCodec, calls: Calls, first_env: int, state: State
) -> dict[str, Any]:
    state, ranges, counters = cursors.read_cursors(state)
    parts: list[dict[str, Any]] = []
    for steps, content in codec.pack(streams.read_runs("save", calls, state)):
        name = f"part-{first_env}-{len(parts)}"
        files = arrays.write(data / name, content, arrays.index_of(codec.names))
        size = sum(x.nbytes for x in content.values())
        parts.append({"name": name, "steps": steps, "bytes": size, "files": files})
    return {
        "first_env": first_env,
        "envs": jax.tree.map(np.ndarray.tolist, ranges._asdict()),
        "counters": jax.tree.map(np.ndarray.tolist, counters),
        "parts": parts,
        "sampler_parts": sampler_state.write_parts(
            data / f"sampler-{first_env}", calls.operations, state
        ),
    }


def _merged(reports: list[dict[str, Any]]) -> dict[str, Any]:
    """Joins the shards' tables and lists, in env order."""
    reports = sorted(reports, key=lambda report: report["first_env"])
    tables = {
        table: {name: [x for r in reports for x in r[table][name]] for name in reports[0][table]}
        for table in ("envs", "counters")
    }
    return tables | {
        key: [x for r in reports for x in r[key]] for key in ("parts", "sampler_parts")
    }


def _in_background(job: Callable[[], None]) -> Future[None]:
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()
    x64 = jax.config.jax_enable_x64

    def run() -> None:
        try:
            with jax.enable_x64(x64):  # The setting is per thread.
                job()
        except BaseException as error:
            try:  # The caller may never ask for the result.
                warnings.warn(f"A background save failed. {error}", RuntimeWarning, stacklevel=1)
            finally:
                future.set_exception(error)
        else:
            future.set_result(None)

    # Python waits for it before exiting.
    threading.Thread(target=run, name="jaxreplay-save", daemon=False).start()
    _running.add(future)
    future.add_done_callback(_running.discard)
    return future
