"""How the processes of one mesh save and load together. A single process is a group of one.

Collectives are used only on the caller's thread. Saves finish through files in the data folder,
since a collective from a background thread could cross one of the training loop's.
"""

import contextlib
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxreplay.core.mesh_axis import MeshAxis

_PATIENCE = 3600.0
"""Seconds to wait for the slowest process."""


class ProcessGroup:
    """Process 0 leads: it makes the data folder, and commits it."""

    def __init__(self, mesh_axis: MeshAxis | None) -> None:
        spread = mesh_axis is not None and mesh_axis.mesh.is_multi_process
        self.size = jax.process_count() if spread else 1
        self.rank = jax.process_index() if spread else 0

    def share_leaders_token(self, token: bytes) -> bytes:
        """Returns the leader's `token` in every process."""
        return self._gather(np.frombuffer(token, np.uint8))[0].tobytes()

    def _gather(self, value: np.ndarray) -> np.ndarray:
        if self.size == 1:
            return value[None]
        with jax.set_mesh(None):
            return np.asarray(multihost_utils.process_allgather(value))

    @contextlib.contextmanager
    def fail_together(self, where: str) -> Iterator[None]:
        """If the block raises in any process, it raises in all, so that none is left waiting."""
        try:
            yield
        except Exception:
            self._gather(np.array(True))
            raise
        if (failed := np.flatnonzero(self._gather(np.array(False)))).size:
            raise RuntimeError(f"{where}: it failed in process {failed[0]}. See its error.")

    def announce_writing(self, data: Path) -> None:
        """Tells the leader that this process is writing to `data`."""
        if self.rank:
            if not _wait(data.is_dir, 60.0):
                raise FileNotFoundError(
                    f"save: process {self.rank} cannot see '{data}', which process 0 made. "
                    "Pass every process the same path, on a file system that they share."
                )
            _note(data, self.rank, "writing").touch()

    def gather_reports(self, data: Path, write: Callable[[], list[Any]]) -> list[Any] | None:
        """Runs `write` everywhere. The leader gets all results; the others, None once it is done.

        The leader must then call `announce_commit`, or remove `data`.
        """
        if self.rank:
            note = _note(data, self.rank, "writing")
            try:
                note.write_text(json.dumps(write()))
            except BaseException:
                # A rename needs no room on a full disk.
                with contextlib.suppress(OSError):
                    note.rename(_note(data, self.rank, "failed"))
                raise
            done = note.rename(_note(data, self.rank, "done"))
            _wait(lambda: not done.exists(), 2 * _PATIENCE)
            return None
        others = range(1, self.size)

        def all_ended() -> bool:
            return all(any(_note(data, r, x).exists() for x in ("done", "failed")) for r in others)

        try:
            reports = write()
        except Exception:
            _wait(all_ended, _PATIENCE)  # `data` cannot be removed while others write to it.
            raise
        _wait(all_ended, _PATIENCE)
        for rank in others:
            if not (done := _note(data, rank, "done")).exists():
                raise OSError(f"process {rank} did not write its shards")
            reports += json.loads(done.read_text())
        return reports

    def announce_commit(self, data: Path) -> None:
        """Tells the others that the save is committed."""
        for rank in range(1, self.size):
            _note(data, rank, "done").unlink()


def _note(data: Path, rank: int, status: str) -> Path:
    return data / f"process-{rank}.{status}"


def _wait(ready: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not ready():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True
