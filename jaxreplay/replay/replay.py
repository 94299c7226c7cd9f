"""`Replay`: the public calls. Each takes the lock, and gives the state to `Buffer`'s call."""

from __future__ import annotations

import contextlib
import functools
import html
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self, TypeVar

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
            than memory. If an equal buffer has left steps in it, the replay resumes.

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
        self._memory = self._folder = None
        self._keeper: InMemory | Folder
        if folder is None:
            self._keeper = self._memory = InMemory(buffer)
        else:
            self._keeper = self._folder = Folder(folder, buffer, self._keys.saved)
            self._keys.restore(self._folder.saved_notes or {})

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
            if memory and not options and (batch := memory.send_and_sample(key, shape)):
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
        return Prefetching(functools.partial(self._start_draw, shape, options), ahead)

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
        if self._has_shapes("clear"):
            self._change("clear")

    def clear_faults(self) -> None:
        """Resets the counts that `check` reports."""
        if self._has_shapes("clear_faults"):
            self._change("clear_faults")

    def run(self, function: Callable[..., tuple[State, T]], *args: Any) -> T:
        """Calls `function(state, *args) -> (state, result)` under the lock. Returns `result`.

        The function may donate the state, and must not keep it or call this replay. Ctrl-C waits
        for it to return, but a second one does not.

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
            if self._memory is None:
                raise TypeError(
                    "run: a replay with folder= cannot lend its state, since a jitted function "
                    "would copy the files into memory. Use sample() or batches()."
                )
            state = self._state("run")
            with InterruptsHeld():
                self._refusal = "it was called inside run(). Use the buffer and the state there"
                try:
                    returned = function(state, *args)
                    state = _state_among(returned, self.buffer, state)
                    self._memory.replace(state)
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
            if destination is None:
                replay._keeper = replay._memory = InMemory(loaded, state)
            else:
                replay._keeper = replay._folder = destination.finish(state)
                replay._memory = None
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
            if self._refusal != _LOST:
                self.flush()
            with self._drawer_lock:
                self._closed, self._refusal = True, "it has been closed. Build a new one"
                self._drawer.shutdown(wait=False)
            self._keeper.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __len__(self) -> int:
        return self.size()

    def __repr__(self) -> str:
        with self._lock:
            unknown = (
                self._refusal or not is_eager() or (self._folder and self._folder.unknown_class)
            )
            held = "closed, " if self._closed else "" if unknown else f"{len(self):,} steps, "
            return f"Replay({held}{self.buffer})"

    def _repr_html_(self) -> str:
        with self._lock:
            if self._refusal or self._keeper.state is None:
                return f"<pre>{html.escape(repr(self))}</pre>"
            return self.describe()._repr_html_()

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
        def draw() -> Batch | None:
            with self._lock:
                return None if self._closed else self.sample(shape, **options)

        with self._drawer_lock:  # The main lock is held by a draw, which `next` must not wait for.
            return None if self._closed else self._drawer.submit(draw)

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

    def _require_usable(self, where: str) -> None:
        if self._refusal is not None:
            raise RuntimeError(f"{where}: this Replay cannot be used, since {self._refusal}.")
        if not is_eager():
            raise TypeError(
                f"{where}: a Replay is called from Python, outside jit, scan, vmap and pmap. Pass "
                "its batches to your jitted function, or give that function to replay.run()."
            )


_LOST = "a function given to run() donated its state, and gave none back. Load a checkpoint"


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
