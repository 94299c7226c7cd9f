"""Coordinates the processes of one mesh as they save or load. One process is a group of one.

Collectives are used only on the caller's thread. Saves finish through status files in the data
folder, since a collective from a background thread could interleave with the training loop's.
"""

import contextlib
import hashlib
import json
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxreplay.backend.versions import no_mesh
from jaxreplay.core.setup import MeshAxis
from jaxreplay.io.checkpoints.folder import CheckpointFolder
from jaxreplay.io.checkpoints.manifest import ReplacedError

_DONE, _REPLACED, _FAILED = range(3)
_TIMEOUT = 3600.0
"""Seconds to wait for the slowest process."""


class ProcessGroup:
    """The processes that take part. Process 0, the leader, makes the data folder and commits it."""

    def __init__(self, mesh_axis: MeshAxis | None) -> None:
        is_multi_process = mesh_axis is not None and mesh_axis.mesh.is_multi_process
        self.size = jax.process_count() if is_multi_process else 1
        self.rank = jax.process_index() if is_multi_process else 0

    def share_leaders_token(self, token: bytes) -> bytes:
        """Returns the leader's `token` in every process."""
        return self._gather(np.frombuffer(token, np.uint8))[0].tobytes()

    def agree_on(self, text: str) -> bool:
        """Whether every process has the same `text`."""
        digests = self._gather(np.frombuffer(hashlib.sha256(text.encode()).digest(), np.uint8))
        return bool((digests == digests[0]).all())

    def _gather(self, value: np.ndarray) -> np.ndarray:
        if self.size == 1:
            return value[None]
        with no_mesh():
            return np.asarray(multihost_utils.process_allgather(value))

    @contextlib.contextmanager
    def fail_together(self, where: str) -> Iterator[None]:
        """If the block raises in any process, it raises in all, so that none is left waiting."""
        try:
            yield
        except ReplacedError:
            self._require_no_failure(where, self._gather(np.array(_REPLACED)))
            raise
        except Exception:
            self._gather(np.array(_FAILED))
            raise
        self._require_no_failure(where, outcomes := self._gather(np.array(_DONE)))
        if _REPLACED in outcomes:
            raise ReplacedError

    def _require_no_failure(self, where: str, outcomes: np.ndarray) -> None:
        if (failed := np.flatnonzero(outcomes == _FAILED)).size:
            raise RuntimeError(f"{where}: it failed in process {failed[0]}. See the error there.")

    def announce_writing(self, folder: CheckpointFolder, data: str) -> None:
        """Waits for the leader's status file in `data`, then writes this process's own."""
        leaders_file = _status_file(data, 0, "writing")
        if self.rank and not _wait_until(lambda: folder.read(leaders_file) is not None, 60):
            raise FileNotFoundError(
                f"save: process {self.rank} cannot see '{data}', which process 0 made in "
                f"'{folder}'. Pass every process the same path, in storage that they share."
            )
        if self.size > 1:
            folder.write(_status_file(data, self.rank, "writing"), "")

    def gather_reports(
        self, folder: CheckpointFolder, data: str, write: Callable[[], list[Any]]
    ) -> list[Any] | None:
        """Runs `write` everywhere. The leader gets all results; the others, None once it is done.

        The leader must then call `announce_commit`, or remove `data`.
        """

        def gone(ranks: Iterable[int], status: str) -> Callable[[], bool]:
            return lambda: all(folder.read(_status_file(data, x, status)) is None for x in ranks)

        if self.rank:
            try:
                folder.write(_status_file(data, self.rank, "done"), json.dumps(write()))
            finally:  # Deleting needs no room on a full disk.
                folder.write(_status_file(data, self.rank, "writing"), None)
            _wait_until(gone([0], "writing"), 2 * _TIMEOUT)
            return None
        others = range(1, self.size)
        try:
            reports = write()
        except Exception:
            _wait_until(gone(others, "writing"), _TIMEOUT)  # `data` cannot be removed before.
            raise
        _wait_until(gone(others, "writing"), _TIMEOUT)
        for rank in others:
            if (report := folder.read(_status_file(data, rank, "done"))) is None:
                raise OSError(f"process {rank} did not write its shards")
            reports += json.loads(report)
        return reports

    def announce_commit(self, folder: CheckpointFolder, data: str) -> None:
        """Tells the others that the save is committed."""
        for rank in reversed(range(self.size if self.size > 1 else 0)):
            folder.write(_status_file(data, rank, "done" if rank else "writing"), None)


def _status_file(data: str, rank: int, status: str) -> str:
    return f"{data}/process-{rank}.{status}"


def _wait_until(ready: Callable[[], bool], seconds: float) -> bool:
    start = time.monotonic()
    while not ready():
        if (waited := time.monotonic() - start) > seconds:
            return False
        time.sleep(min(0.02 + waited / 10, 1))  # A bucket charges for each request.
    return True
