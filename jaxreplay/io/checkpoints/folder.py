"""A checkpoint's local folder or URL, as a TensorStore key-value store."""

import contextlib
import errno
import functools
import os
import re
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jaxreplay.io.persistence import sync_path
from jaxreplay.validation.settings import require

MANIFEST = "manifest.json"
CLAIM_SUFFIX = ".claim"


def tensorstore() -> Any:
    return require("tensorstore", "checkpoint")


@functools.cache
def context() -> Any:
    """Returns the process's one TensorStore context, which holds what is saved to `memory://`."""
    # Some file systems have no locks, and cannot sync a folder. `LocalCheckpointFolder` syncs what
    # they can.
    return tensorstore().Context({"file_io_locking": {"mode": "none"}, "file_io_sync": False})


def cause_of(error: Exception) -> str:
    """Returns an error's message, without TensorStore's notes for its own developers."""
    return str(error).split(" [source locations")[0].split(" [tensorstore_spec")[0].rstrip(".")


class CheckpointFolder:
    """The files under a URL, and a save's claim: its right to replace the manifest.

    A claim is a version of the manifest that nobody else has written. The commit is a write on
    condition of that version, so any other write ends the claim.
    """

    def __init__(self, name: str, spec: Any) -> None:
        self._name = name
        self.store = tensorstore().KvStore.open(spec, context=context()).result()

    def __str__(self) -> str:
        return self._name

    def read(self, key: str) -> bytes | None:
        found = self._result(self.store.read(key))
        return found.value if found.state == "value" else None

    def write(self, key: str, value: str | None) -> None:
        """Writes a file, or with None deletes it."""
        self._result(self.store.write(key, value))

    def names(self) -> set[str]:
        """Returns the names of the files and folders at the top level."""
        return {os.fsdecode(key).partition("/")[0] for key in self._result(self.store.list())}

    def remove(self, name: str) -> None:
        """Deletes a folder at the top level. What cannot be deleted is left for a later save."""
        with contextlib.suppress(ValueError):
            (self.store / f"{name}/").delete_range(tensorstore().KvStore.KeyRange()).result()

    def claim(self, data: str) -> None:
        """Takes the right to commit the folder `data`, before anything is written to it."""
        self._claimed_version = self._write_new_version()

    def revoke(self, names: Iterable[str]) -> None:
        """Ends the claims of the saves that write these folders, if they have not committed."""
        self._write_new_version()

    def commit(self, data: str, manifest: str) -> bool:
        """Replaces the manifest atomically. Returns False if the claim had already ended."""
        return bool(self._write_manifest(manifest.encode(), self._claimed_version))

    def release(self, data: str) -> bool:
        """Ends this save's own claim. Returns False if it had ended."""
        content = (self.read(MANIFEST) or b"").rstrip() + b"\n"
        return bool(self._write_manifest(content, self._claimed_version))

    def _write_new_version(self) -> bytes:
        # S3 tells versions apart by their bytes, so each ends in random whitespace.
        blanks = bytes(b" \t"[x % 2] for x in os.urandom(64))
        while True:
            found = self._result(self.store.read(MANIFEST))
            content = found.value.rstrip() + blanks
            if version := self._write_manifest(content, found.stamp.generation):
                return version

    def _write_manifest(self, content: bytes, version: bytes) -> bytes:
        """Returns the new version, or nothing if the manifest was not at `version`."""
        return self._result(self.store.write(MANIFEST, content, if_equal=version)).generation

    def _result(self, future: Any) -> Any:
        try:
            return future.result()
        except ValueError as error:  # as TensorStore reports a full disk or a refusal
            raise OSError(f"cannot access '{self}': {cause_of(error)}") from error


class LocalCheckpointFolder(CheckpointFolder):
    """A folder on a disk or a network file system, which has no conditional write.

    A claim is a file beside the data folder. The commit renames it to the manifest, so deleting it
    ends the claim: of the two, the file system lets only one succeed.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._is_new, root = path, False, path.as_posix()
        if "\\" in root or not root.isprintable():
            # TensorStore would take a backslash for a slash, and needs UTF-8.
            root = os.path.join(tempfile.gettempdir(), f"jaxreplay-{os.urandom(8).hex()}")
            os.symlink(path, root)
            weakref.finalize(self, Path(root).unlink, missing_ok=True)
        super().__init__(str(path), {"driver": "file", "path": root.rstrip("/") + "/"})

    def names(self) -> set[str]:
        if self._path.is_file():
            raise FileExistsError(f"save: '{self}' is a file, but a checkpoint is a folder.")
        try:
            return set(os.listdir(self._path)) - {".DS_Store", "lost+found"}
        except FileNotFoundError:
            return set()

    def remove(self, name: str) -> None:
        shutil.rmtree(self._path / name, ignore_errors=True)
        if self._is_new:
            with contextlib.suppress(OSError):  # It is not empty.
                self._path.rmdir()

    def claim(self, data: str) -> None:
        self._is_new = not self._path.exists()
        self._path.mkdir(parents=True, exist_ok=True)
        self._claim_file(data).touch(exist_ok=False)
        (self._path / data).mkdir(parents=True)  # An empty state writes nothing to it.

    def revoke(self, names: Iterable[str]) -> None:
        for name in names:
            self._claim_file(name).unlink(missing_ok=True)
        # A commit that came first must last before older data is deleted.
        with contextlib.suppress(FileNotFoundError):
            _sync_if_supported(self._path)

    def commit(self, data: str, manifest: str) -> bool:
        claim = self._claim_file(data)
        try:
            with claim.open("r+b") as file:  # This mode cannot make the file again.
                file.write(manifest.encode())
            for path in (*(self._path / data).rglob("*"), self._path / data, claim, self._path):
                _sync_if_supported(path)
            os.replace(claim, self._path / MANIFEST)
        except FileNotFoundError:
            return False
        _sync_if_supported(self._path)
        return True

    def release(self, data: str) -> bool:
        try:
            self._claim_file(data).unlink()
        except FileNotFoundError:
            return False
        return True

    def _claim_file(self, data: str) -> Path:
        return self._path / f"{data}{CLAIM_SUFFIX}"


def open_folder(where: str, path: Any) -> CheckpointFolder:
    """Opens a path or a URL. It need not exist, and a later `chdir` does not affect it."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{where}: path is a {type(path).__name__}, but must be a str or a Path.")
    if not (text := os.fsdecode(path)):
        raise ValueError(f"{where}: path is '', but must be a folder's path or URL.")
    try:
        if text.startswith("file://"):
            spec = tensorstore().KvStore.Spec(text)
            if spec.to_json()["driver"] != "file":
                raise ValueError("a file URL must name a plain folder")
            return LocalCheckpointFolder(Path(spec.path).resolve())
        if "://" in text[2:]:  # One letter and a colon are a drive.
            return CheckpointFolder(text, text if text.endswith("/") else f"{text}/")
        if re.match(r"[A-Za-z][\w+.-]+:/", text):
            raise ValueError(
                "it looks like a URL that lost a slash in a Path. Pass a URL as a str, or a local "
                "folder by its absolute path"
            )
        return LocalCheckpointFolder(Path(text).expanduser().resolve())
    except ValueError as error:
        raise ValueError(f"{where}: cannot use the path '{text}': {cause_of(error)}.") from error


def _sync_if_supported(path: Path) -> None:
    if sys.platform != "win32":
        try:
            sync_path(path)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Syncing is not supported.
                raise
