"""`save`."""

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

from jaxreplay.buffer import Buffer
from jaxreplay.io import frames, internals, streams
from jaxreplay.io.checkpoints import arrays, settings
from jaxreplay.io.checkpoints import folder as folders
from jaxreplay.io.checkpoints.parts import Codec
from jaxreplay.io.checkpoints.team import Team
from jaxreplay.queue import Queue
from jaxreplay.state import State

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
    """
    arrays.orbax()
    schema = internals.schema_of("save", buffer, state)
    folder, team = folder_at("save", path), Team(buffer)
    stacks = frames.stacks_of(schema, getattr(buffer, "frame_stack", None))
    codec = Codec(schema, frames.splits_of(schema, stacks), state.priorities is not None)
    head = {
        "settings": settings.describe(buffer),
        "record": settings.describe_record(buffer, schema),
    }
    finish_saves()

    with contextlib.ExitStack() as cleanup:
        data = folder / folders.data_name(team.leaders(os.urandom(8)))
        with team.together("save"):
            if team.rank == 0:
                cleanup.enter_context(folders.staged(folder, data.name))
        with team.together("save"), jax.set_mesh(None):
            team.enlist(data)
            arrays.index_of(codec.names)  # cached now, on the caller's thread
            shards = {
                shard.first_env: _copied(part) if background else part
                for shard in internals.shards_of(buffer)
                if shard.primary
                for part in [internals.part_of(state, shard)]
            }
        job = functools.partial(_write, cleanup.pop_all(), team, data, head, codec, shards)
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
    host = internals.host_device()

    def copy(x: jax.Array) -> jax.Array:
        # Between CPU devices, a transfer may share the memory.
        on_cpu = all(device.platform == "cpu" for device in x.devices())
        return x.copy() if on_cpu or host is None else jax.device_put(x, host)

    return jax.block_until_ready(jax.tree.map(copy, state))


def _write(
    cleanup: contextlib.ExitStack,
    team: Team,
    data: Path,
    head: dict[str, Any],
    codec: Codec,
    shards: dict[int, State],
) -> None:
    def write_shards() -> list[Any]:
        return [_write_shard(data, codec, env, shards.pop(env)) for env in list(shards)]

    try:
        with cleanup:
            reports = team.gather_reports(data, write_shards)
            if reports is not None:
                folders.commit(data.parent, {**head, "data": data.name, **_merged(reports)})
                team.dismiss(data)
            elif folders.current(data.parent) != data.name:
                raise OSError("another process failed")
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
        cause = str(error).split(" [source locations")[0]
        raise OSError(
            f"save: could not write to '{data.parent}': {cause}. Any checkpoint that was there "
            "is untouched. If the disk is full, make room for a second copy beside it."
        ) from error


def _write_shard(data: Path, codec: Codec, first_env: int, state: State) -> dict[str, Any]:
    span, counters, largest = internals.survey(state)
    parts: list[dict[str, Any]] = []
    for steps, content in codec.pack(streams.read_runs(state, codec.schema, span)):
        name = f"part-{first_env}-{len(parts)}"
        files = arrays.write(data / name, content, arrays.index_of(codec.names))
        size = sum(x.nbytes for x in content.values())
        parts.append({"name": name, "steps": steps, "bytes": size, "files": files})
    return {
        "first_env": first_env,
        "envs": jax.tree.map(np.ndarray.tolist, span._asdict()),
        "counters": jax.tree.map(np.ndarray.tolist, counters),
        "largest_priority": largest,
        "parts": parts,
    }


def _merged(reports: list[dict[str, Any]]) -> dict[str, Any]:
    reports = sorted(reports, key=lambda report: report["first_env"])
    tables = {
        table: {name: [x for r in reports for x in r[table][name]] for name in reports[0][table]}
        for table in ("envs", "counters")
    }
    largest = [x for r in reports if (x := r["largest_priority"]) is not None]
    parts = [part for r in reports for part in r["parts"]]
    return {**tables, "largest_priority": max(largest, default=None), "parts": parts}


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
