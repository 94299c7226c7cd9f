"""Saves and loads several states together: those of a mesh's processes, or of `vmap` and `pmap`."""

import contextlib
import hashlib
import json
import operator
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxreplay.backend.versions import no_mesh
from jaxreplay.core.setup import MeshAxis
from jaxreplay.core.state import State
from jaxreplay.io.checkpoints.folder import Folder
from jaxreplay.io.checkpoints.reading import Replaced

# How the processes of one mesh save and load together. A single process is a group of one.
#
# Collectives are used only on the caller's thread. Saves finish through files in the data folder,
# since a collective from a background thread could cross one of the training loop's.


_DONE, _REPLACED, _FAILED = range(3)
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
        except Replaced:
            self._require_no_failure(where, self._gather(np.array(_REPLACED)))
            raise
        except Exception:
            self._gather(np.array(_FAILED))
            raise
        self._require_no_failure(where, outcomes := self._gather(np.array(_DONE)))
        if _REPLACED in outcomes:
            raise Replaced

    def _require_no_failure(self, where: str, outcomes: np.ndarray) -> None:
        if (failed := np.flatnonzero(outcomes == _FAILED)).size:
            raise RuntimeError(f"{where}: it failed in process {failed[0]}. See its error.")

    def announce_writing(self, folder: Folder, data: str) -> None:
        """Tells the leader that this process is writing to `data`, once it has seen its note."""
        if self.rank and not _wait(lambda: folder.read(_note(data, 0, "writing")) is not None, 60):
            raise FileNotFoundError(
                f"save: process {self.rank} cannot see '{data}', which process 0 made in "
                f"'{folder}'. Pass every process the same path, in storage that they share."
            )
        if self.size > 1:
            folder.write(_note(data, self.rank, "writing"), "")

    def gather_reports(
        self, folder: Folder, data: str, write: Callable[[], list[Any]]
    ) -> list[Any] | None:
        """Runs `write` everywhere. The leader gets all results; the others, None once it is done.

        The leader must then call `announce_commit`, or remove `data`.
        """

        def gone(ranks: Iterable[int], status: str) -> Callable[[], bool]:
            return lambda: all(folder.read(_note(data, x, status)) is None for x in ranks)

        if self.rank:
            try:
                folder.write(_note(data, self.rank, "done"), json.dumps(write()))
            finally:  # Deleting needs no room on a full disk.
                folder.write(_note(data, self.rank, "writing"), None)
            _wait(gone([0], "writing"), 2 * _PATIENCE)
            return None
        others = range(1, self.size)
        try:
            reports = write()
        except Exception:
            _wait(gone(others, "writing"), _PATIENCE)  # `data` cannot be removed before.
            raise
        _wait(gone(others, "writing"), _PATIENCE)
        for rank in others:
            if (report := folder.read(_note(data, rank, "done"))) is None:
                raise OSError(f"process {rank} did not write its shards")
            reports += json.loads(report)
        return reports

    def announce_commit(self, folder: Folder, data: str) -> None:
        """Tells the others that the save is committed."""
        for rank in reversed(range(self.size if self.size > 1 else 0)):
            folder.write(_note(data, rank, "done" if rank else "writing"), None)


def _note(data: str, rank: int, status: str) -> str:
    return f"{data}/process-{rank}.{status}"


def _wait(ready: Callable[[], bool], seconds: float) -> bool:
    start = time.monotonic()
    while not ready():
        if (waited := time.monotonic() - start) > seconds:
            return False
        time.sleep(min(0.02 + waited / 10, 1))  # A bucket charges for each look.
    return True


# The batched states of `vmap` and `pmap`, which are saved and loaded one state at a time.


Batch = dict[str, Any]
"""The manifest's `batch`: the leading axes' `shape`, and whether the first was `across_devices`."""


def describe(state: State) -> Batch | None:
    """Returns None for a single state."""
    cursors = state.store.cursors
    if cursors.ndim == 2:
        return None
    if not getattr(cursors, "is_fully_addressable", True):
        raise ValueError(
            "save: this batch of states spans processes. Let each process save its own states, "
            "as pmap gives them, to a path of its own."
        )
    if not cursors.size:
        raise ValueError(f"save: this batch, of shape {cursors.shape[:-2]}, has no states.")
    spread = isinstance(cursors, jax.Array) and not cursors.is_fully_replicated
    return {"shape": list(cursors.shape[:-2]), "across_devices": spread}


def one_shape(state: State) -> State:
    """The shapes and dtypes of one state of a batch."""
    axes = state.store.cursors.ndim - 2
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[axes:], x.dtype), state)


def each_state(states: State) -> Iterator[State]:
    """Yields a copy of each state of a batch that lies on one device."""
    for place in np.ndindex(states.store.cursors.shape[:-2]):
        yield jax.tree.map(operator.itemgetter(place), states)


def stacked(batch: Batch, states: Iterable[State]) -> State:
    """Undoes `each_state`. The result is placed as `pmap` takes it, if it was and can be."""
    shape = tuple(batch["shape"])
    arrays: list[np.ndarray] = []
    for place, state in zip(np.ndindex(shape), states, strict=True):
        leaves, structure = jax.tree.flatten(state)
        arrays = arrays or [np.empty(shape + x.shape, x.dtype) for x in leaves]
        for array, x in zip(arrays, leaves, strict=True):
            array[place] = x
    sharding, devices = None, jax.local_devices()[: shape[0]]
    if batch["across_devices"] and len(devices) == shape[0]:
        sharding = NamedSharding(Mesh(devices, ("states",)), P("states"))
    return jax.tree.unflatten(structure, [jax.device_put(arrays.pop(0), sharding) for _ in leaves])
