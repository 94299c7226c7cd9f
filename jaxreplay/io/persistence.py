"""What the two formats on disk, checkpoints and a replay's folder, have in common."""

import functools
import json
import os
import sys
from pathlib import Path
from typing import Any

import jax

from jaxreplay.core.setup import Setup
from jaxreplay.core.state import State
from jaxreplay.records import PyTree
from jaxreplay.validation.arguments import Contract

Header = dict[str, Any]
"""The JSON that describes the stored data: a checkpoint's manifest, or a state file's top line."""


class DamagedError(ValueError):
    """Files are not as they were written."""


class FileFormat:
    """A format's name and version, and the errors for files that cannot be read as it.

    Args:
        what: How messages refer to the files, before their path.
    """

    def __init__(self, name: str, version: int, what: str) -> None:
        self.name, self.version, self._what = name, version, what

    def header(self) -> Header:
        """Returns the entries that identify the format."""
        return {"format": self.name, "version": self.version}

    def require_known_version(self, where: str, path: object, version: int) -> None:
        """Raises if a newer release wrote the files at `path`."""
        if version > self.version:
            raise ValueError(
                f"{where}: {self._what} '{path}' has format version {version}, but this release "
                f"knows versions up to {self.version}. Upgrade to a newer jaxreplay."
            )

    def damaged(self, where: str, path: object, problem: str) -> DamagedError:
        """Returns the error for damaged files at `path`."""
        return DamagedError(
            f"{where}: {self._what} '{path}' is damaged: {problem}. Use another copy of it."
        )


def as_json(header: Header) -> Header:
    """Returns `header` as it will be read back: with lists for tuples, and no NumPy scalars."""
    return json.loads(json.dumps(header, default=lambda x: x.item()))


def sync(descriptor: int) -> None:
    """Waits until what was written to an open file would survive a power cut."""
    os.fsync(descriptor)
    if sys.platform == "darwin":  # There, `fsync` leaves the data in the drive's cache.
        import fcntl

        fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def sync_path(path: Path) -> None:
    """Syncs a file, or a folder's list of names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync(descriptor)
    finally:
        os.close(descriptor)


def export_sampler_state(setup: Setup, state: State) -> dict[str, Any]:
    """Returns the arrays that the sampler exports, by their paths, in the order of their pytree.

    Both formats store only these, so that neither depends on how a sampler lays out its state.
    """
    return _by_path(_export(setup, state))


def exported_shapes(setup: Setup, state: State) -> dict[str, Any]:
    """Returns the shapes and dtypes that `export_sampler_state` would give."""
    return _by_path(_export.eval_shape(setup, state))


def import_sampler_state(where: str, setup: Setup, state: State, saved: dict[str, Any]) -> State:
    """Undoes `export_sampler_state`. Only the sampler's part of `state` is donated."""
    rest = state.replace(sampler_state=None)
    return state.replace(sampler_state=_import(where, setup, rest, state.sampler_state, saved))


@functools.partial(jax.jit, static_argnums=0)
def _export(setup: Setup, state: State) -> PyTree:
    return setup.sampler.export_state(setup.pool(state))


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=3, keep_unused=True)
def _import(
    where: str, setup: Setup, rest: State, sampler_state: PyTree, saved: dict[str, Any]
) -> PyTree:
    sampler, pool = setup.sampler, setup.pool(rest.replace(sampler_state=sampler_state))
    like = sampler.export_state(pool)
    tree = jax.tree.unflatten(jax.tree.structure(like), [saved[path] for path in _by_path(like)])
    imported = sampler.import_state(pool, tree)
    Contract(where, sampler, "import_state").check_like(imported, sampler_state)
    return imported


def _by_path(tree: PyTree) -> dict[str, Any]:
    return {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(tree)}
