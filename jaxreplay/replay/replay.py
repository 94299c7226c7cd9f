"""`Replay`: the public calls. Each takes the lock, and gives the state to `Buffer`'s call."""

from __future__ import annotations

import atexit
import contextlib
import functools
import html
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NoReturn, Self, TypeVar

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxreplay.backend.interrupts import InterruptsHeld
from jaxreplay.backend.memory import fetch
from jaxreplay.backend.tracing import is_eager
from jaxreplay.buffer import Buffer
from jaxreplay.core.base import setup_of
from jaxreplay.core.state import State
from jaxreplay.inspection.summary import Summary
from jaxreplay.io.checkpoints.loading import load_with_manifest
from jaxreplay.io.checkpoints.saving import save_with_entries
from jaxreplay.records import Batch, Index, PyTree
from jaxreplay.replay import open_folders
from jaxreplay.replay.folder import Folder
from jaxreplay.replay.folder_loading import FolderDestination
from jaxreplay.replay.in_memory import InMemory
from jaxreplay.replay.keys import Keys
from jaxreplay.replay.one_env import example_from, with_env_axis
from jaxreplay.replay.prefetching import Prefetching
from jaxreplay.validation.describing import describe
from jaxreplay.validation.schema import Schema
from jaxreplay.validation.settings import check_int, check_shape_setting

T = TypeVar("T")


class Replay:
    """*Host.* A buffer that owns its state and its random keys, and that threads can share.

    It has the calls of `Buffer`, without `state` and `key`, and with the same keywords. Each sees
    every earlier add. The shapes and dtypes are those of the first record, or of `init`'s example.

    Args:
        buffer: The settings. It may be sharded, or `on` a device.
        seed: Seeds the draws. `None` is unpredictable. A folder that resumes goes on with its own.
        folder: A local path. The large leaves are kept in files there, so the buffer may be larger
            than memory. If an equal buffer has left steps in it, the replay resumes. An earlier
            replay of this process that has the folder open is flushed and closed.

    Attributes:
        buffer: The settings, as given.

    Example:
        >>> replay = rp.Replay(rp.Buffer(100, num_envs=2), seed=0)
        >>> replay.add({"x": np.ones((2, 3))})
        >>> replay.add({"x": np.ones(3)}, env=1)
        >>> len(replay), replay.sample(32).data["x"].shape
        (3, (32, 3))
    """

    def __init__(
        self, buffer: Buffer, seed: int | None = None, folder: str | os.PathLike[str] | None = None
    ) -> None:
        if not isinstance(buffer, Buffer):
            raise TypeError(f"Replay: buffer is {describe(buffer)}, but must be an rp.Buffer.")
        self.buffer = buffer
        self._keys = Keys(None if seed is None else check_int("Replay", "seed", seed, minimum=0))
        self._lock = threading.RLock()
        self._refusal: str | None = None
        """Why no call can be served."""
        self._drawer = ThreadPoolExecutor(1, "jaxreplay-batches")
        self._drawer_lock, self._closed = threading.RLock(), False
        self._clears = 0
        self._memory: InMemory | None = None
        self._folder: Folder | None = None
        self._keeper: InMemory | Folder
        if folder is None:
            self._keep_in(InMemory(buffer))
        else:
            open_folders.close_at(folder)
            opened = Folder(folder, buffer, self._keys.saved)
            self._keys.restore(opened.saved_notes or {})
            self._keep_in(opened)
        _ALIVE.add(self)

    def init(self, example: PyTree) -> None:
        """Sets the shapes and dtypes from one record without batch axes, before the first add.

        If it has just these already, as when a folder resumes, nothing changes.
        """
        with self._lock:
            self._require_usable("init")
            if (state := self._keeper.state) is None:
                with InterruptsHeld():
                    self._keeper.init(example)
            elif state.store.layout.schema != Schema.of(example):
                raise ValueError(
                    "init: this replay has its shapes already, and the example's differ. Build "
                    "another replay for such records."
                )

    def add(self, record: PyTree, *, env: int | None = None, **options: Any) -> None:
        """Adds one step per env. With `env`, it adds one step of that env, with no env axis.

        Host arrays are copied, so the caller may reuse them at once.
        """
        if env is not None:
            env = self._checked_env(env, options)
        self._add("add", record, env, options)

    def extend(self, records: PyTree, **options: Any) -> None:
        """Adds `T` steps per env, as `T` calls of `add` would."""
        self._add("extend", records, None, options)

    def sample(self, batch_size: int | tuple[int, ...], **options: Any) -> Batch:
        """Draws a `Batch`, with a new key. With nothing to draw, it raises `ValueError`."""
        shape = check_shape_setting("sample", "batch_size", batch_size)
        with self._lock:
            self._require_usable("sample")
            key, memory = self._keys.take(), self._memory
            if memory and (batch := memory.send_and_sample(key, shape, options)):
                return batch
            if (state := self._state_or_none("sample")) is None:
                raise ValueError(
                    "sample: nothing can be drawn. The buffer holds 0 steps. Add some, and ask "
                    "can_sample() first."
                )
            return self._keeper.buffer.sample(state, key, shape, **options)

    def batches(
        self, batch_size: int | tuple[int, ...], prefetch: int = 2, **options: Any
    ) -> Iterator[Batch]:
        """Yields what `sample` gives, until `close`. A thread keeps `prefetch` batches ahead.

        Drawing begins at the first `next`. A draw's error is raised by the `next` that asks for
        it, after which the iterator can go on.
        """
        with self._lock:
            self._require_usable("batches")
        shape = check_shape_setting("batches", "batch_size", batch_size)
        ahead = check_int("batches", "prefetch", prefetch, minimum=0)
        start_draw = functools.partial(self._start_draw, shape, options)
        return Prefetching(start_draw, ahead, lambda: self._clears)

    def read(self, index: Index, **options: Any) -> Batch:
        """Reads a `Batch` at given steps."""
        return self._read("read", index, **options)

    def read_all(self, **options: Any) -> Batch:
        """Reads every record, oldest first."""
        return self._read("read_all", **options)

    def write(self, index: Index, fields: PyTree, **options: Any) -> None:
        """Overwrites leaves at stored steps. Stale rows are skipped."""
        self._change("write", index, fields, **options)

    def update_priorities(self, index: Index, priority: ArrayLike, **options: Any) -> None:
        """Sets the priorities of stored steps. Stale rows are skipped."""
        self._change("update_priorities", index, priority, **options)

    def set_drawable(self, index: Index, drawable: ArrayLike, **options: Any) -> None:
        """Hides steps from the sampler, or shows them again."""
        self._change("set_drawable", index, drawable, **options)

    def priorities(self, index: Index) -> Array:
        """Returns the absolute priority of each step."""
        return self._read("priorities", index)

    def future(self, index: Index, **options: Any) -> Index:
        """Picks a random step of the same episode, from `index` on."""
        with self._lock:
            return self._read("future", self._keys.take(), index, **options)

    def episode_bounds(self, index: Index, **options: Any) -> tuple[Index, Index]:
        """Returns the oldest and the newest held step of each index's episode."""
        return self._read("episode_bounds", index, **options)

    def newest(self) -> Index:
        """Returns the index of each env's newest step."""
        return self._read("newest")

    def offset(self, a: Index, b: Index) -> Array:
        """Counts the steps from `a` to `b` in one env."""
        return self.buffer.offset(a, b)

    def can_sample(self, min_size: ArrayLike = 1) -> bool:
        """Returns whether at least `min_size` steps are held and something can be drawn."""
        return bool(fetch(self._read_or(False, "can_sample", min_size)))

    def num_drawable(self) -> int:
        """Returns how many steps `sample` can draw."""
        return int(fetch(self._read_or(0, "num_drawable")))

    def size(self) -> int:
        """Returns the steps held in all, as `len(replay)` does."""
        return int(fetch(self._read_or(0, "size")))

    def sizes(self) -> Array | np.ndarray:
        """Returns the steps that each env holds."""
        return self._read_or(np.zeros(self.buffer.num_envs, np.int32), "sizes")

    def split(self, fraction: float, **options: Any) -> tuple[Index, Index]:
        """Holds out `fraction` of the episodes or steps."""
        with self._lock:
            return self._read("split", self._keys.take(), fraction, **options)

    def check(self) -> None:
        """Raises `ValueError` if steps were lost, or were added wrongly."""
        self._read_or(None, "check")

    def describe(self) -> Summary:
        """Returns a summary that prints as text, and as HTML in a notebook."""
        return self._read("describe")

    def stats(self) -> dict[str, Array]:
        """Returns the main scalars of `describe`."""
        return self._read("stats")

    def clear(self) -> None:
        """Drops every step. The shapes stay."""
        with self._lock, InterruptsHeld():
            if self._has_shapes("clear"):
                self._change("clear")
                self._clears += 1

    def clear_faults(self) -> None:
        """Resets the counts that `check` reports."""
        if self._has_shapes("clear_faults"):
            self._change("clear_faults")

    def run(self, function: Callable[..., tuple[State, T]], *args: Any) -> T:
        """Calls `function(state, *args) -> (state, result)` under the lock. Returns `result`.

        The function may donate the state, and must not keep it or call this replay. Ctrl-C waits
        for it to return, but a second one does not. With a folder, it must be jitted, and must
        leave the leaves that are in files unchanged.

        Example:
            >>> buffer = rp.Buffer(100)
            >>> replay = rp.Replay(buffer)
            >>> replay.add(3.0, env=0)
            >>> def mean(state, key):
            ...     return state, buffer.sample(state, key, 8).data.mean()
            >>> float(replay.run(jax.jit(mean, donate_argnums=0), jax.random.key(0)))
            3.0
        """
        with self._lock:
            state = self._state("run")
            if self._folder:
                state, function = self._folder.lend(function)
            with InterruptsHeld():
                self._refusal = "it was called inside run(). Use the buffer and the state there"
                try:
                    returned = function(state, *args)
                    state = _state_among(returned, self.buffer, state)
                    self._keeper.replace(state)
                finally:
                    self._refusal = _LOST if state.store.cursors.is_deleted() else None
        if not (isinstance(returned, tuple) and len(returned) == 2 and returned[0] is state):
            raise TypeError(
                f"run: function returned {describe(returned)}, but must return (state, result), "
                "with a state of the same settings and shapes."
            )
        return returned[1]

    def save(self, path: str | os.PathLike[str], *, background: bool = False) -> Future[None]:
        """Writes a checkpoint as `rp.save` does, with the random keys.

        Other threads wait until it is written or, with `background`, until the state is copied.
        A folder is always saved in the foreground, since it may not fit in memory.
        """
        with self._lock:
            state, background = self._state("save"), background and self._folder is None
            return save_with_entries(
                path, self._keeper.buffer, state, background, self._keys.saved()
            )

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        buffer: Buffer | None = None,
        *,
        seed: int | None = None,
        folder: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> Self:
        """Restores a checkpoint, with the arguments of `rp.load`.

        It goes on to draw what the saved replay would have, unless it is given a `seed`. With a
        `folder`, which must be new or empty, the steps go there and need not fit in memory.
        """
        keys = Keys(None if seed is None else check_int("load", "seed", seed, minimum=0))
        destination = None if folder is None else FolderDestination(folder, keys.saved)
        with destination or contextlib.nullcontext():
            loaded, state, manifest = load_with_manifest(
                path, buffer, **options, destination=destination
            )
            keys.restore(manifest if seed is None else {})
            replay = cls(loaded)
            replay._keys = keys
            replay._keep_in(destination.finish(state) if destination else InMemory(loaded, state))
        return replay

    def flush(self) -> None:
        """Makes a folder safe to reopen. Without one, it does nothing."""
        with self._lock:
            self._require_usable("flush")
            if self._folder is not None:
                with InterruptsHeld():
                    self._folder.flush()

    def close(self) -> None:
        """Flushes, ends `batches`, and frees the state. Closing again does nothing.

        If the flush fails, as on a full disk, the replay stays open.
        """
        with self._lock, InterruptsHeld():
            if self._closed:
                return
            if self._why_refused() not in (_LOST, _REOPENED):
                self.flush()
            with self._drawer_lock:
                self._closed, self._refusal = True, "it has been closed. Build a new one"
                self._drawer.shutdown(wait=False)
            if self._folder:
                open_folders.forget(self._folder)
            self._keeper.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __len__(self) -> int:
        return self.size()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A Replay cannot be pickled or copied. Share it between threads, or use "
            "replay.save(path) and rp.Replay.load(path)."
        )

    def __repr__(self) -> str:
        with self._lock:
            lacks_class = self._folder and self._folder.unknown_class
            unknown = self._why_refused() or not is_eager() or lacks_class
            held = "closed, " if self._closed else "" if unknown else f"{len(self):,} steps, "
            return f"Replay({held}{self.buffer})"

    def _repr_html_(self) -> str:
        with self._lock:
            if self._why_refused() or self._keeper.state is None:
                return f"<pre>{html.escape(repr(self))}</pre>"
            return self.describe()._repr_html_()

    def _stop_other_threads(self) -> None:
        """Keeps the lock, since a daemon thread that is inside JAX as Python exits crashes it."""
        self._lock.acquire()

    def _refuse_after_fork(self) -> None:
        """A child's adds would reach nobody, or spoil the parent's files."""
        self._lock, self._drawer_lock = threading.RLock(), threading.RLock()
        self._closed, self._refusal = True, _FORKED
        if self._folder:
            open_folders.forget(self._folder)

    def _keep_in(self, keeper: InMemory | Folder) -> None:
        self._keeper = keeper
        if isinstance(keeper, Folder):
            self._memory, self._folder = None, keeper
            open_folders.track(keeper, self, self._lock)
        else:
            self._memory = keeper

    def _add(self, where: str, record: PyTree, env: int | None, options: dict[str, Any]) -> None:
        with self._lock:
            self._require_usable(where)
            if memory := self._memory:
                if memory.watch is not None:
                    memory.watch.warn_if_short()
                if memory.stage(where, record, env, options):
                    return
            if (state := self._keeper.state) is None:
                self.init(example_from(self.buffer, where, record, env, options))
                self._add(where, record, env, options)
                return
            if env is not None:
                record, options = with_env_axis(state.store.layout.schema, record, env, options)
            self._change(where, record, **options)
            if any(map(_may_alias_numpy, jax.tree.leaves((record, options)))):
                jax.block_until_ready(self._keeper.state)

    def _read(self, name: str, *args: Any, **options: Any) -> Any:
        with self._lock:
            return getattr(self._keeper.buffer, name)(self._state(name), *args, **options)

    def _read_or(self, without_shapes: Any, name: str, *args: Any) -> Any:
        return self._read(name, *args) if self._has_shapes(name) else without_shapes

    def _change(self, name: str, *args: Any, **options: Any) -> None:
        with self._lock:
            state = self._state(name)
            with InterruptsHeld():
                state = getattr(self._keeper.buffer, name)(state, *args, **options)
                if self._memory:  # A folder keeps the new state by itself.
                    self._memory.replace(state)

    def _start_draw(
        self, shape: tuple[int, ...], options: dict[str, Any]
    ) -> Future[Batch | None] | None:
        if self._refusal == _FORKED or not is_eager():  # A draw's own thread would not notice.
            self._require_usable("batches")

        def draw() -> Batch | None:
            with self._lock:
                return None if self._closed else self.sample(shape, **options)

        with self._drawer_lock:  # The main lock is held by a draw, which `next` must not wait for.
            if self._closed:
                return None
            with contextlib.suppress(RuntimeError):
                return self._drawer.submit(draw)
        drawn: Future[Batch | None] = Future()  # Executors stop when the main thread ends.
        drawn.set_result(draw())
        return drawn

    def _checked_env(self, env: int, options: dict[str, Any]) -> int:
        if type(env) is not int or env < 0:
            env = check_int("add", "env", env, minimum=0)
        if env >= self.buffer.num_envs:
            raise ValueError(
                f"add: env is {env}, but the envs are 0 to {self.buffer.num_envs - 1}. Correct "
                "it, or give the Buffer a larger num_envs."
            )
        if options.get("env_ids") is not None:
            raise ValueError("add: pass env= for one env's record, or env_ids=, but not both.")
        return env

    def _state(self, where: str) -> State:
        if (state := self._state_or_none(where)) is None:
            raise ValueError(
                f"{where}: this replay does not know its shapes yet. Add a record first, or call "
                "init(example)."
            )
        return state

    def _has_shapes(self, where: str) -> bool:
        with self._lock:
            return self._state_or_none(where) is not None

    def _state_or_none(self, where: str) -> State | None:
        self._require_usable(where)
        if self._folder and (name := self._folder.unknown_class):
            raise ValueError(
                f"{where}: the records in this replay's folder hold a {name}, which a file cannot "
                "rebuild. Call init(example) first."
            )
        return self._keeper.state

    def _why_refused(self) -> str | None:
        return self._refusal or (_REOPENED if self._folder and self._folder.is_closed else None)

    def _require_usable(self, where: str) -> None:
        if refusal := self._why_refused():
            raise RuntimeError(f"{where}: this Replay cannot be used, since {refusal}.")
        if not is_eager():
            raise TypeError(
                f"{where}: a Replay is called from Python, outside jit, scan, vmap and pmap. Pass "
                "its batches to your jitted function, or give that function to replay.run()."
            )


_LOST = "a function given to run() donated its state, and gave none back. Load a checkpoint"
_REOPENED = "a newer Replay has opened its folder. Use that one, or give each its own folder"
_FORKED = "it belongs to the process that forked this one. Send the steps there, or use threads"
_ALIVE: weakref.WeakSet[Replay] = weakref.WeakSet()


def _for_each(method: Callable[[Replay], None]) -> None:
    for replay in list(_ALIVE):
        method(replay)


atexit.register(_for_each, Replay._stop_other_threads)  # noqa: SLF001
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _for_each(Replay._refuse_after_fork))  # noqa: SLF001


def _may_alias_numpy(x: Any) -> bool:
    """`device_put` to a CPU need not copy, so the caller may soon overwrite such an array."""
    return isinstance(x, jax.Array) and getattr(x.device, "platform", None) == "cpu"


def _state_among(returned: Any, buffer: Buffer, old: State) -> State:
    """The state that takes the place of `old`, even in a result of the wrong form, or `old`."""

    def form(state: State) -> Any:
        leaves, structure = jax.tree.flatten(state)
        return structure, [(x.shape, x.dtype) for x in leaves]

    for part in returned if isinstance(returned, tuple | list) else [returned]:
        if isinstance(part, State) and form(part) == form(old):
            setup_of("run", buffer).check_state("run", part)
            return part
    return old
