"""`Checkpoint`: reads a checkpoint's files, and reports any damage to them."""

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
from jaxreplay.io.checkpoints.folder import CheckpointFolder, cause_of
from jaxreplay.io.checkpoints.manifest import ReplacedError
from jaxreplay.io.checkpoints.metadata import EnvRanges
from jaxreplay.io.checkpoints.parts import PartFormat, PartSlice
from jaxreplay.io.persistence import Header
from jaxreplay.io.streams import require_memory
from jaxreplay.storage.stacks import FrameStack


class Checkpoint:
    """A manifest that has been checked for consistency, and the parts that it names.

    Envs are numbered through all the states of a batch.
    """

    def __init__(self, folder: CheckpointFolder) -> None:
        self.folder, self._text = folder, manifests.read(folder)
        manifest = manifests.parse("load", folder, self._text)
        with self.reporting_damage():
            self.manifest = manifest = legacy.upgrade_manifest(manifest)
            self.settings, self.record = manifest["settings"], manifest["record"]
            self.batch, self.data = manifest["batch"], str(manifest["data"])
            self.ranges = _env_ranges(manifest)
            self.counters = _env_columns(manifest, "counters")
            self.steps_per_env = -(-self.settings["capacity"] // self.settings["num_envs"])
            self.stacks = [x and FrameStack(**x) for x in self.record["stacks"]]
            self.priority_columns = legacy.priority_columns(manifest)
            self.has_sampler_state = bool(self.priority_columns or manifest["sampler_parts"])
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
        self._cached_part = functools.lru_cache(2)(self._start_reading_part)
        self._sampler_part = functools.lru_cache(1)(self._read_sampler_part)

    @contextlib.contextmanager
    def reporting_damage(self) -> Iterator[None]:
        """Reports an error in the block as damage, unless a save has replaced the checkpoint."""
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            if manifests.read(self.folder).rstrip() != self._text.rstrip():
                raise ReplacedError from error
            problem = cause_of(error) if type(error) is ValueError else repr(error)
            raise manifests.damaged(self.folder, problem) from error

    def parts(self, form: PartFormat, envs: slice) -> Iterator[PartSlice]:
        """Yields the steps of `envs`, part by part.

        Steps are counted from the first of `envs`. The next part is read while one is in use.
        """
        sizes, offsets = self.ranges.size, np.cumsum(self._steps) - self._steps
        start = int(sizes[: envs.start].sum())
        wanted = list(streams.ranges_within(self._steps, start, start + int(sizes[envs].sum())))
        for k, (number, low, high) in enumerate(wanted):
            with self.reporting_damage():
                started = [self._cached_part(form, x) for x, _, _ in wanted[k : k + 2]]
                part = form.with_empty_arrays(int(self._steps[number]), started[0]())
            yield PartSlice(part, int(offsets[number]) - start, low - start, high - start)

    def sampler_arrays(self, form: PartFormat, envs: slice) -> metadata.SamplerArrays:
        """Returns the sampler's saved state for `envs`."""
        if self.priority_columns:
            ranges = streams.slice_leaves(self.ranges, envs.start, envs.stop)
            return legacy.read_priorities(self.manifest, ranges, self.parts(form, envs))
        offsets = np.cumsum(self._sampler_envs) - self._sampler_envs
        return streams.concatenated(
            [
                streams.slice_leaves(self._sampler_part(k), low - offsets[k], high - offsets[k])
                for k, low, high in streams.ranges_within(self._sampler_envs, envs.start, envs.stop)
            ]
        )

    def ledger(self, number: int) -> metadata.SavedLedger:
        """Returns an archive's saved ledger. `number` picks a state of a batch."""
        with self.reporting_damage():
            entry, size = self.manifest["ledgers"][number], int(self.ranges.size[number])
            return metadata.read_ledger(
                self.folder, self._path_of(entry), entry, self.settings, size
            )

    def _start_reading_part(self, form: PartFormat, number: int) -> Callable[[], arrays.Arrays]:
        entry = self.manifest["parts"][number]
        path, checksums = self._path_of(entry), legacy.array_checksums(self.manifest, entry)
        check_headers = functools.partial(form.check_headers, entry["steps"], entry["bytes"])
        legacy.check_files(self.folder, path, entry)
        return arrays.start_reading(self.folder, path, form.names, check_headers, checksums)

    def _read_sampler_part(self, number: int) -> metadata.SamplerArrays:
        with self.reporting_damage():
            entry, leaves = self.manifest["sampler_parts"][number], self.manifest["sampler_leaves"]
            path, checksums = self._path_of(entry), legacy.array_checksums(self.manifest, entry)
            return metadata.read_sampler_part(self.folder, path, entry["envs"], leaves, checksums)

    def _path_of(self, entry: dict[str, Any]) -> str:
        return "/".join(PurePosixPath(x).name for x in (self.data, entry["name"]))


def _env_ranges(manifest: Header) -> EnvRanges:
    """Returns each env's saved steps. Raises `ValueError` if the manifest contradicts itself."""
    settings, ranges = manifest["settings"], EnvRanges(**_env_columns(manifest, "envs"))
    steps_per_env = -(-settings["capacity"] // settings["num_envs"])
    if (ranges.size > steps_per_env).any() or (ranges.slot >= steps_per_env).any():
        raise ValueError(f"an env has more steps than the {steps_per_env} that it can hold")
    if (steps := sum(part["steps"] for part in manifest["parts"])) != ranges.size.sum():
        raise ValueError(f"its parts have {steps} steps, but its envs have {ranges.size.sum()}")
    return ranges


def _env_columns(manifest: Header, name: str) -> dict[str, np.ndarray]:
    """Returns one of the manifest's tables that have a number per env."""
    states = math.prod(manifest["batch"]["shape"]) if manifest["batch"] else 1
    table = {key: np.array(column, np.int32) for key, column in manifest[name].items()}
    for key, column in table.items():
        if column.shape != (states * manifest["settings"]["num_envs"],) or (column < 0).any():
            raise ValueError(f"{name}.{key} is not one natural number per env")
    return table
