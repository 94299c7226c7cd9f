"""The place that a checkpoint is in, as a TensorStore key-value store: a URL or a local folder."""

import contextlib
import errno
import functools
import os
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxreplay.validation.optional import require


def tensorstore() -> Any:
    return require("tensorstore", "checkpoint")


@functools.cache
def context() -> Any:
    """One for the process, since it holds what is saved to `memory://`."""
    # Some file systems have no locks, and cannot sync a folder. `LocalFolder` does what they can.
    return tensorstore().Context({"file_io_locking": {"mode": "none"}, "file_io_sync": False})


def cause_of(error: Exception) -> str:
    """An error's message, without TensorStore's notes for its own developers."""
    return str(error).split(" [source locations")[0].split(" [tensorstore_spec")[0].rstrip(".")


class Folder:
    """The files under a URL."""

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

    def generation(self, key: str) -> bytes:
        """A stamp that changes whenever the file is written."""
        return self._result(self.store.read(key)).stamp.generation

    def names(self) -> set[str]:
        """The files and folders at the top."""
        return {os.fsdecode(key).partition("/")[0] for key in self._result(self.store.list())}

    def remove(self, name: str) -> None:
        """Deletes a folder at the top. What cannot be deleted is left for a later save."""
        with contextlib.suppress(ValueError):
            (self.store / f"{name}/").delete_range(tensorstore().KvStore.KeyRange()).result()

    def publish(self, key: str, value: str, generation: bytes, data: str) -> bool:
        """Once the folder `data` is safely stored, replaces a file in one step.

        Returns False, and does not, if the file is no longer at `generation`.
        """
        return bool(self._result(self.store.write(key, value, if_equal=generation)).generation)

    @contextlib.contextmanager
    def locked(self, *, to_write: bool) -> Iterator[bool]:
        """Makes other programs' saves wait, where that can be done. Yields whether it was."""
        yield False

    def _result(self, future: Any) -> Any:
        try:
            return future.result()
        except ValueError as error:  # as TensorStore reports a full disk or a refusal
            raise OSError(f"cannot access '{self}': {cause_of(error)}") from error


class LocalFolder(Folder):
    """Adds what a key-value store has no notion of: locks, syncing and empty folders."""

    def __init__(self, path: Path) -> None:
        self._path, root = path, path.as_posix()
        if "\\" in root or not root.isprintable():
            # TensorStore would take a backslash for a slash, and needs UTF-8.
            root = os.path.join(tempfile.gettempdir(), f"jaxreplay-{os.urandom(8).hex()}")
            os.symlink(path, root)
            weakref.finalize(self, Path(root).unlink, missing_ok=True)
        super().__init__(str(path), {"driver": "file", "path": root.rstrip("/") + "/"})

    def names(self) -> set[str]:
        names = os.listdir(self._path) if self._path.is_dir() else ()
        return set(names) - {".DS_Store", "lost+found"}

    def remove(self, name: str) -> None:
        shutil.rmtree(self._path / name, ignore_errors=True)

    def publish(self, key: str, value: str, generation: bytes, data: str) -> bool:
        self.write(f"{data}/{key}", value)
        for path in (*(self._path / data).rglob("*"), self._path / data, self._path):
            _sync(path)
        if self.generation(key) != generation:
            return False
        os.replace(self._path / data / key, self._path / key)
        _sync(self._path)
        return True

    @contextlib.contextmanager
    def locked(self, *, to_write: bool) -> Iterator[bool]:
        path = self._path
        with contextlib.ExitStack() as stack:
            if to_write and not path.is_dir():
                if path.exists():
                    raise FileExistsError(
                        f"save: '{path}' is a file, but a checkpoint is a folder."
                    )
                path.mkdir(parents=True, exist_ok=True)
                stack.callback(_remove_if_empty, path)
            yield sys.platform != "win32" and _lock(stack, path, to_write)


def open_folder(where: str, path: Any) -> Folder:
    """The folder at a path or a URL. It need not exist, and a later `chdir` does not move it."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{where}: path is a {type(path).__name__}, but must be a str or a Path.")
    if not (text := os.fspath(path)):
        raise ValueError(f"{where}: path is '', but must be a folder's path or URL.")
    scheme, is_url, rest = text.partition("://")
    try:
        if is_url and scheme.isalnum() and scheme != "file":
            return Folder(text, text.removesuffix("/") + "/" if rest else text)
        if text.startswith(("gs:/", "s3:/")):
            raise ValueError("it looks like a URL that lost a slash in a Path. Pass it as a str")
        local = tensorstore().KvStore.Spec(text).path if scheme == "file" and is_url else text
        return LocalFolder(Path(local).expanduser().resolve())
    except ValueError as error:
        raise ValueError(f"{where}: cannot use the path '{text}': {cause_of(error)}.") from error


def _remove_if_empty(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.rmdir()


def _lock(stack: contextlib.ExitStack, path: Path, exclusive: bool) -> bool:
    import fcntl

    try:
        handle = os.open(path, os.O_RDONLY)
        stack.callback(os.close, handle)
        fcntl.flock(handle, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
    except OSError:
        return False
    # An env worker forked meanwhile shares the handle, so closing is not enough.
    stack.callback(fcntl.flock, handle, fcntl.LOCK_UN)
    return True


def _sync(path: Path) -> None:
    """Waits until a file, or a folder's list of names, would survive a power cut."""
    if sys.platform != "win32":
        handle = os.open(path, os.O_RDONLY)
        try:
            os.fsync(handle)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # The file system cannot.
                raise
        finally:
            os.close(handle)
