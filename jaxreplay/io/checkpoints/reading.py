"""`Checkpoint`: reads a checkpoint's files, and says that it is damaged if they are not right."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxreplay.io import streams
from jaxreplay.io.checkpoints import arrays, legacy, metadata
from jaxreplay.io.checkpoints import manifest as manifests
from jaxreplay.io.checkpoints.folder import Folder, cause_of
from jaxreplay.io.checkpoints.parts import PartFormat
from jaxreplay.io.streams import require_memory
from jaxreplay.storage.stacks import FrameStack


class Replaced(OSError):
    """A save committed, and deleted the data that was being read."""


class Checkpoint:
    """A manifest that does not contradict itself, and the parts that it names.

    Envs are numbered through all the states of a batch.
    """

    def __init__(self, folder: Folder) -> None:
        self.folder, self._text = folder, manifests.content(folder)
        manifest = manifests.parse("load", folder, self._text)
        with self.reading():
            self.manifest = manifest = (
                legacy.upgraded(manifest) if manifest["version"] == 1 else manifest
            )
            self.settings, self.record = manifest["settings"], manifest["record"]
            self.batch, self.data = manifest["batch"], str(manifest["data"])
            self.ranges = manifests.env_ranges(manifest)
            self.counters = manifests.columns(manifest, "counters")
            self.steps_per_env = -(-self.settings["capacity"] // self.settings["num_envs"])
            self.stacks = [x and FrameStack(**x) for x in self.record["stacks"]]
            self.has_masses = legacy.has_masses(manifest)
            self.has_sampler_state = self.has_masses or bool(manifest["sampler_parts"])
            self._steps = np.array([x["steps"] for x in manifest["parts"]], int)
            self._sampler_envs = np.array([x["envs"] for x in manifest["sampler_parts"]], int)
            if manifest["sampler_parts"] and self._sampler_envs.sum() != len(self.ranges.size):
                raise ValueError("its sampler's parts do not cover its envs")
            sampler_bytes = self.settings["num_envs"] * sum(
                math.prod(x["shape"]) * jnp.dtype(x["dtype"]).itemsize
                for x in manifest["sampler_leaves"]
            )
            largest = max([sampler_bytes, *(part["bytes"] for part in manifest["parts"])])
        require_memory("load", f"a part of '{folder}'", largest, "It is damaged.")
        # The latest are kept, since the next shard may begin in them.
        self._started_part = functools.lru_cache(2)(self._start_reading_part)
        self._sampler_part = functools.lru_cache(1)(self._read_sampler_part)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Whatever goes wrong in the block is the checkpoint's fault, unless it was replaced."""
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            if manifests.content(self.folder).rstrip() != self._text.rstrip():
                raise Replaced from error
            problem = cause_of(error) if type(error) is ValueError else repr(error)
            raise manifests.Damaged(self.folder, problem) from error

    def parts(self, form: PartFormat, envs: slice) -> Iterator[tuple[arrays.Arrays, int, int, int]]:
        """Yields each part that has steps of `envs`, its own first step, and the range of theirs.

        Steps are counted from the first of `envs`. The next part is read while one is in use.
        """
        sizes, offsets = self.ranges.size, np.cumsum(self._steps) - self._steps
        start = int(sizes[: envs.start].sum())
        wanted = list(streams.ranges_within(self._steps, start, start + int(sizes[envs].sum())))
        for k, (number, low, high) in enumerate(wanted):
            with self.reading():
                started = [self._started_part(form, x) for x, _, _ in wanted[k : k + 2]]
                part = form.completed(int(self._steps[number]), started[0]())
            yield part, int(offsets[number]) - start, low - start, high - start

    def exported_by_sampler(self, envs: slice) -> metadata.ByPath:
        """What the sampler exported of `envs`, from whichever parts have them."""
        offsets = np.cumsum(self._sampler_envs) - self._sampler_envs
        return streams.concatenated(
            [
                streams.slice_leaves(self._sampler_part(k), low - offsets[k], high - offsets[k])
                for k, low, high in streams.ranges_within(self._sampler_envs, envs.start, envs.stop)
            ]
        )

    def ledger(self, number: int) -> metadata.SavedLedger:
        """What was saved of the ledger of an archive's state, or of one in a batch."""
        with self.reading():
            entry, size = self.manifest["ledgers"][number], int(self.ranges.size[number])
            return metadata.read_ledger(
                self.folder, self._path_of(entry), entry, self.settings, size
            )

    def _start_reading_part(self, form: PartFormat, number: int) -> Callable[[], arrays.Arrays]:
        entry = self.manifest["parts"][number]
        path, vet = (
            self._path_of(entry),
            functools.partial(form.vet, entry["steps"], entry["bytes"]),
        )
        legacy.check_files(self.folder, path, entry.get("files", {}))
        return arrays.start_reading(self.folder, path, form.names, vet, self._checksums(entry))

    def _read_sampler_part(self, number: int) -> metadata.ByPath:
        with self.reading():
            entry, leaves = self.manifest["sampler_parts"][number], self.manifest["sampler_leaves"]
            path, checksums = self._path_of(entry), self._checksums(entry)
            return metadata.read_part(self.folder, path, entry["envs"], leaves, checksums)

    def _checksums(self, entry: dict[str, Any]) -> dict[str, int] | None:
        return dict(entry["arrays"]) if self.manifest["version"] >= 3 else None

    def _path_of(self, entry: dict[str, Any]) -> str:
        return "/".join(PurePosixPath(x).name for x in (self.data, entry["name"]))
