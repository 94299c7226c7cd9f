"""`Replay`: the public calls. Each takes the lock, and gives the state to `Buffer`'s call."""

from __future__ import annotations

import contextlib
import functools
import html
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NoReturn, Self, TypeVar

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxreplay.backend.memory import fetch
from jaxreplay.backend.signals import SignalsHeld, UserHandlersHeld
from jaxreplay.backend.tracing import is_eager
from jaxreplay.buffer import Buffer
from jaxreplay.core.state import State
from jaxreplay.inspection.describe import Summary
from jaxreplay.io.checkpoints.loading import load_with_manifest
from jaxreplay.io.checkpoints.saving import save_with_entries
from jaxreplay.normalizer import Normalizer
from jaxreplay.records import Batch, Index, PyTree
from jaxreplay.replay import process
from jaxreplay.replay.folder import Folder, FolderDestination
from jaxreplay.replay.in_memory import InMemory
from jaxreplay.replay.keeper import Keeper
from jaxreplay.replay.keys import KeyCounter
from jaxreplay.replay.one_env import example_from, with_env_axis
from jaxreplay.replay.prefetching import Prefetching, StartBatch, run_here, submit, transformed
from jaxreplay.replay.process import StateContext
from jaxreplay.replay.subset import Subset
from jaxreplay.validation.schema import Schema
from jaxreplay.validation.settings import check_int, check_shape_setting, describe

T = TypeVar("T")


class Replay:
    """*Host.* A buffer that owns its state and its random keys, and that threads can share.

    It has the calls of `Buffer`, without `state` and `key`, and with the same keywords. Each sees
    every earlier add. The shapes and dtypes are those of the first record, or of `init`'s example.
    Call it from Python, outside `jit`.

    Args:
        buffer: The settings. It may be sharded, or `on` a device.
        seed: Seeds the sampling. `None` is unpredictable. A folder that resumes goes on with its
            own.
        folder: A local path. The large leaves are kept in files there, so the buffer may be larger
            than memory. However the process ends, the folder keeps all but the last 10 seconds,
            and a replay with an equal buffer resumes from it. If an earlier replay of this process
            has the folder open, it is flushed and closed.

    Attributes:
        buffer: The settings, as given.

    Example:
        >>> replay = rp.Replay(rp.Buffer(100, num_envs=2), seed=0)
        >>> replay.add({"x": np.ones((2, 3))})
        >>> replay.add({"x": np.ones(3)}, env=1)
        >>> len(replay), replay.sample(32).data["x"].shape
        (3, (32, 3))
    """

    _unusable_because: str | None
    """Why it cannot be used now."""

    def __init__(
        self, buffer: Buffer, seed: int | None = None, folder: str | os.PathLike[str] | None = None
    ) -> None:
        if not isinstance(buffer, Buffer):
            raise TypeError(f"Replay: buffer is {describe(buffer)}, but must be an rp.Buffer.")
        keys = KeyCounter(None if seed is None else check_int("Replay", "seed", seed, minimum=0))
        if folder is None:
            self._begin(buffer, keys, InMemory(buffer))
            return
        process.for_each_replay(lambda other: other._hand_over(folder, buffer))  # noqa: SLF001
        opened = Folder(folder, buffer, keys.saved)
        keys.restore(opened.saved_notes or {})
        self._begin(buffer, keys, opened)

    def init(self, example: PyTree) -> None:
        """Sets the shapes and dtypes from one record without batch axes, before the first add.

        If it has just these already, as when a folder resumes, nothing changes.
        """
        self._locked("init", self._init, example)

    def add(self, record: PyTree, *, env: int | None = None, **options: Any) -> None:
        """Adds one step per env. With `env`, it adds one step of that env, with no env axis.

        Host arrays are copied, so the caller may reuse them at once.
        """
        if env is not None:
            env = self._checked_env(env, options)
        self._locked("add", self._add, "add", record, env, options)

    def extend(self, records: PyTree, **options: Any) -> None:
        """Adds `T` steps per env, as `T` calls of `add` would."""
        self._locked("extend", self._add, "extend", records, None, options)

    def sample(self, batch_size: int | tuple[int, ...], **options: Any) -> Batch:
        """Samples a `Batch`, with a new key. With nothing to sample, it raises `ValueError`."""
        shape = check_shape_setting("sample", "batch_size", batch_size)
        return self._locked("sample", self._sample, shape, options)

    def batches(
        self,
        batch_size: int | tuple[int, ...],
        prefetch: int = 2,
        *,
        among: Index | None = None,
        epochs: int | None = None,
        transform: Callable[[Batch], Any] | None = None,
        seed: int | None = None,
        start: int = 0,
        **options: Any,
    ) -> Iterator[Any]:
        """Yields what `sample` gives, until `close`. A thread keeps `prefetch` batches ahead.

        Sampling begins at the first `next`. An error is raised by the `next` that asks for that
        batch, after which the iterator can go on.

        Args:
            batch_size: As for `sample`.
            prefetch: The batches that are made ahead of the one that is asked for.
            among: Sample uniformly among these steps, such as a part from `split`. Those that
                cannot be sampled at this call are left out.
            epochs: Give each step once an epoch, in a new order, and then end. By default, the
                steps are all that can be sampled at this call. An epoch's last batch is shorter.
                With `(K, B)`, or if batches are split among devices, it is filled up with rows
                that are not `valid` instead.
            transform: Yield `transform(batch)`, in order. It runs on `prefetch + 1` threads.
            seed: With `among` or `epochs`, it decides the batches. By default, the replay's does.
            start: With `seed`, skip this many batches at no cost, as when training resumes.
            **options: Those of `sample`. With `among` or `epochs`: `view`, `gamma` and `horizon`.

        Example:
            >>> replay = rp.Replay(rp.Buffer(8), seed=0)
            >>> replay.extend(np.arange(5)[:, None])
            >>> epoch = [batch.data.tolist() for batch in replay.batches(3, epochs=1)]
            >>> [len(rows) for rows in epoch], sorted(sum(epoch, []))
            ([3, 2], [0, 1, 2, 3, 4])
        """
        self._locked("batches", lambda: None)
        shape = check_shape_setting("batches", "batch_size", batch_size)
        ahead = check_int("batches", "prefetch", prefetch, minimum=0)
        if check_int("batches", "start", start, minimum=0) and seed is None:
            raise ValueError("batches: start= needs the seed= of the run that it resumes.")
        subset = None
        if among is not None or epochs is not None:
            subset = self._locked("batches", self._subset, shape, among, epochs, seed, options)
        elif seed is not None:
            raise ValueError(
                "batches: seed= goes with among= or epochs=. To seed plain sampling, pass it to "
                "Replay()."
            )

        def make(number: int) -> Batch:
            if subset is None:
                return self.sample(shape, **options)
            return self._locked("batches", self._read_subset, subset, number, options.get("view"))

        end = math.inf if subset is None else subset.length
        start_batch: StartBatch = functools.partial(self._start_batch, make, end)
        if transform is not None:
            if not callable(transform):
                raise TypeError(f"batches: transform is {describe(transform)}, not a function.")
            in_context = functools.partial(self._context.call, transform)
            start_batch = transformed(start_batch, in_context, ahead + 1)
        return Prefetching(start_batch, start, ahead, lambda: self._clears)

    def read(self, index: Index, **options: Any) -> Batch:
        """Reads a `Batch` at given steps."""
        return self._read("read", index, **options)

    def read_all(self, **options: Any) -> Batch:
        """Reads every record, oldest first."""

        def read_all() -> Batch:
            self._keeper.require_room_to_read_all(self._state("read_all"), options)
            return self._read("read_all", **options)

        return self._locked("read_all", read_all)

    def write(self, index: Batch | Index, fields: PyTree, **options: Any) -> None:
        """Overwrites leaves at the valid steps of a batch, or at an index."""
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
        return self._locked(
            "future", lambda: self._read("future", self._keys.take(), index, **options)
        )

    def episode_bounds(self, index: Index, **options: Any) -> tuple[Index, Index]:
        """Returns the oldest and the newest stored step of each index's episode."""
        return self._read("episode_bounds", index, **options)

    def newest(self) -> Index:
        """Returns the index of each env's newest step."""
        return self._read("newest")

    def offset(self, a: Index, b: Index) -> Array:
        """Counts the steps from `a` to `b` in one env."""
        return self._keeper.buffer.offset(
            *(self._context.arguments((a, b)) if is_eager() else (a, b))
        )

    def can_sample(self, min_size: ArrayLike = 1) -> bool:
        """Returns whether at least `min_size` steps are stored and something can be sampled."""
        return bool(fetch(self._read_or(False, "can_sample", min_size)))

    def num_drawable(self) -> int:
        """Returns how many steps `sample` can sample."""
        return int(fetch(self._read_or(0, "num_drawable")))

    def size(self) -> int:
        """Returns the number of stored steps, as `len(replay)` does."""
        return int(fetch(self._read_or(0, "size")))

    def sizes(self) -> Array | np.ndarray:
        """Returns the steps that each env holds."""
        return self._read_or(np.zeros(self.buffer.num_envs, np.int32), "sizes")

    def split(self, fraction: float, **options: Any) -> tuple[Index, Index]:
        """Holds out `fraction` of the episodes or steps."""
        return self._locked(
            "split", lambda: self._read("split", self._keys.take(), fraction, **options)
        )

    def normalizer(self, field: Any) -> Normalizer:
        """Returns the `Normalizer` of one field over all stored steps."""
        return self._read("normalizer", field)

    def quantiles(self, field: Any, q: ArrayLike | Sequence[float]) -> PyTree:
        """Returns the quantiles `q` of each element of a field, over all stored steps."""
        return self._read("quantiles", field, q)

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

        def clear() -> None:
            if self._has_shapes("clear"):
                self._clears += 1
                self._change("clear")

        self._locked("clear", clear)

    def clear_faults(self) -> None:
        """Resets the counts that `check` reports."""
        if self._has_shapes("clear_faults"):
            self._change("clear_faults")

    def run(self, function: Callable[..., tuple[State, T]], *args: Any) -> T:
        """Calls `function(state, *args) -> (state, result)` under the lock. Returns `result`.

        The function must not keep the state or call this replay. If it raises, the steps stay,
        unless your own `jit` has donated the state. Signals wait for it to return, but a second
        Ctrl-C does not. With a folder, it must be jitted, and must leave the leaves that are in
        files unchanged.

        Example:
            >>> buffer = rp.Buffer(100)
            >>> replay = rp.Replay(buffer)
            >>> replay.add(3.0, env=0)
            >>> def mean(state, key):
            ...     return state, buffer.sample(state, key, 8).data.mean()
            >>> float(replay.run(jax.jit(mean, donate_argnums=0), jax.random.key(0)))
            3.0
        """
        return self._locked("run", self._run, function, args)

    def save(self, path: str | os.PathLike[str], *, background: bool = False) -> Future[None]:
        """Writes a checkpoint as `rp.save` does, with the random keys.

        Other threads wait until it is written or, with `background`, until the state is copied.
        A folder is always saved in the foreground, since it may not fit in memory.
        """

        def save() -> Future[None]:
            state, buffer = self._state("save"), self._keeper.buffer
            in_background = background and self._keeper.fits_in_memory
            return save_with_entries(path, buffer, state, in_background, self._keys.saved())

        return self._locked("save", save)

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

        It goes on to sample what the saved replay would have, unless it is given a `seed`. With a
        `folder`, which must be new or empty, the steps go there and need not fit in memory.
        """
        keys = KeyCounter(None if seed is None else check_int("load", "seed", seed, minimum=0))
        destination = None if folder is None else FolderDestination(folder, keys.saved)
        with destination or contextlib.nullcontext():
            loaded, state, manifest = load_with_manifest(
                path, buffer, **options, destination=destination
            )
            keys.restore(manifest if seed is None else {})
            replay = cls.__new__(cls)
            keeper = destination.finish(state) if destination else InMemory(loaded, state)
            cls._begin(replay, loaded, keys, keeper)
        return replay

    def flush(self) -> None:
        """Makes the present state the one that a folder opens with. Otherwise it does nothing."""
        self._locked("flush", self._keeper.flush)

    def close(self) -> None:
        """Flushes, ends `batches`, and frees the state. Closing again does nothing.

        If the flush fails, as on a full disk, the replay stays open.
        """
        with SignalsHeld(), self._lock:
            if self._unusable_because == _INSIDE_RUN:
                self._require_usable("close")
            self._close(_CLOSED)
            self._unusable_because = (
                self._unusable_because if self._unusable_because == _FORKED else _CLOSED
            )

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
            unknown = self._why_unusable() or not is_eager() or self._keeper.unknown_class
            size = "closed, " if self._closed else "" if unknown else f"{len(self):,} steps, "
            return f"Replay({size}{self.buffer})"

    def _repr_html_(self) -> str:
        """A summary reads every step, which for a folder could take hours."""
        with self._lock:
            if self._why_unusable() or not self._keeper.fits_in_memory or not self._has_shapes(""):
                return f"<pre>{html.escape(repr(self))}</pre>"
            return self.describe()._repr_html_()

    def _begin(self, buffer: Buffer, keys: KeyCounter, keeper: Keeper) -> None:
        keys.agree_across(buffer)
        self.buffer, self._keys, self._keeper = buffer, keys, keeper
        self._lock, self._prefetch_lock = threading.RLock(), threading.RLock()
        self._prefetch_thread = ThreadPoolExecutor(1, "jaxreplay-batches")
        self._closed, self._clears = False, 0
        self._unusable_because = None
        self._context = StateContext()
        self._note_context()
        keeper.close_when_collected(self)
        process.register(self)

    def _close(self, refusal: str) -> None:
        if not self._closed:
            self._keeper.flush()
            with self._prefetch_lock:
                self._closed, self._unusable_because = True, refusal
                self._prefetch_thread.shutdown(wait=False)
            self._keeper.close()

    def _hand_over(self, folder: str | os.PathLike[str], buffer: Buffer) -> None:
        """Closes this replay if it has the folder open, unless a new one would be refused."""
        if self._keeper.has_open(folder):
            with SignalsHeld(), self._lock, self._context.entered():
                self._keeper.require_opens_with(buffer)
                self._close(_REOPENED)

    def _flush_for_exit(self) -> None:
        with contextlib.suppress(FileNotFoundError):  # A folder that was deleted is not wanted.
            self._keeper.flush()

    def _stop_for_exit(self) -> None:
        """Keeps the lock, since a daemon thread that is inside JAX as Python exits crashes it."""
        self._lock.acquire()
        try:
            self._flush_for_exit()
        finally:
            self._keeper.close()

    def _refuse_after_fork(self) -> None:
        """A child's adds would reach nobody, or spoil the parent's files."""
        self._lock, self._prefetch_lock = threading.RLock(), threading.RLock()
        self._closed, self._unusable_because = True, _FORKED

    @contextlib.contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """For `load_dataset`: an empty replay keeps all that the block adds, or nothing."""
        with contextlib.ExitStack() as paused:
            paused.enter_context(self._keeper.flushes_paused())
            try:
                yield
                paused.close()
                self.flush()
            except BaseException:
                if not self._closed:
                    self.clear()
                raise

    def _locked(self, where: str, work: Callable[..., T], *args: Any) -> T:
        """Does the work of the method named `where` under the lock.

        A signal's handler may call the replay too, so it runs afterwards.
        """
        with UserHandlersHeld(), self._lock:
            self._require_usable(where)
            with self._context.entered(hides_mesh=where != "run"):
                return work(*args)

    def _note_context(self) -> None:
        is_placed = self._keeper.buffer.placement is not None
        self._context = StateContext(self._keeper.state, is_placed, self._context.x64)

    def _init(self, example: PyTree) -> None:
        if (state := self._keeper.state) is None:
            with SignalsHeld():
                self._keeper.init(example)
                self._note_context()
        elif state.store.layout.schema != Schema.of(example):
            raise ValueError(
                "init: this replay has its shapes already, and the example's differ. Build "
                "another replay for such records."
            )

    def _add(self, where: str, record: PyTree, env: int | None, options: dict[str, Any]) -> None:
        """Usually this only copies the record into a staging array on the host.

        That is added to the state when it fills, or when `self._keeper.state` is next read.
        """
        if self._keeper.stage(where, record, env, options):
            return
        if (state := self._keeper.state) is None:
            with SignalsHeld():  # While it traces, JAX may turn a Ctrl-C into a ValueError.
                self._init(example_from(self.buffer, where, record, env, options))
            self._add(where, record, env, options)
            return
        record, options = self._context.arguments((record, options))
        if env is not None:
            record, options = with_env_axis(state.store.layout.schema, record, env, options)
        self._keeper.change(where, record, **options)
        if any(map(_may_alias_numpy, jax.tree.leaves((record, options)))):
            jax.block_until_ready(self._keeper.state)

    def _sample(self, shape: tuple[int, ...], options: dict[str, Any]) -> Batch:
        key = self._keys.take()
        if batch := self._keeper.send_and_sample(key, shape, options):
            return batch
        if (state := self._state_or_none("sample")) is None:
            raise ValueError(
                "sample: there is nothing to sample. The buffer holds 0 steps. Add some, and ask "
                "can_sample() first."
            )
        options = options and self._context.arguments(options)
        with self._keeper.scattered_reads(options.get("view")):
            return self._keeper.buffer.sample(state, key, shape, **options)

    def _run(self, function: Callable[..., tuple[State, T]], args: tuple[Any, ...]) -> T:
        self._state("run")
        with SignalsHeld():
            try:
                self._unusable_because = _INSIDE_RUN
                result = self._keeper.run(function, args)
                self._unusable_because = None  # A second Ctrl-C could cut the `finally` short.
            finally:
                self._unusable_because = None
                if not self._keeper.is_lost:
                    self._note_context()  # The function may have moved the state.
        return result

    def _read(self, name: str, *args: Any, **options: Any) -> Any:
        def read() -> Any:
            given, keywords = self._context.arguments((args, options))
            return getattr(self._keeper.buffer, name)(self._state(name), *given, **keywords)

        return self._locked(name, read)

    def _read_or(self, without_shapes: Any, name: str, *args: Any) -> Any:
        return self._read(name, *args) if self._has_shapes(name) else without_shapes

    def _change(self, name: str, *args: Any, **options: Any) -> None:
        def change() -> None:
            self._state(name)
            given, keywords = self._context.arguments((args, options))
            self._keeper.change(name, *given, **keywords)

        # The keeper would wait for them under the lock, and so hold up the threads that add.
        jax.block_until_ready((args, options))
        self._locked(name, change)

    def _subset(
        self, shape: tuple[int, ...], among: Any, epochs: Any, seed: Any, options: dict[str, Any]
    ) -> Subset:
        seed = int.from_bytes(self._keys.take().tobytes()) if seed is None else seed
        seed, options = check_int("batches", "seed", seed, 0), self._context.arguments(options)
        state = self._state("batches")
        return Subset(self._keeper.buffer, state, shape, among, epochs, seed, options)

    def _read_subset(self, subset: Subset, number: int, view: Any) -> Batch:
        with self._keeper.scattered_reads(view):
            return subset.read(self._state("batches"), number)

    def _start_batch(
        self, make: Callable[[int], Batch], end: float, number: int
    ) -> Future[Batch | None] | None:
        # The prefetching thread would not notice these.
        if self._unusable_because == _FORKED or not is_eager():
            self._require_usable("batches")
        if self._unusable_because == _INSIDE_RUN and self._lock.acquire(blocking=False):
            try:  # If this is the thread inside `run`, the sampling thread would wait for ever.
                self._require_usable("batches")
            finally:
                self._lock.release()

        def sample() -> Batch | None:
            with self._lock:
                return None if self._unusable_because == _CLOSED else make(number)

        with self._prefetch_lock:  # `next` must not wait for a sample that has the main lock.
            if self._unusable_because == _CLOSED:
                raise StopIteration
            if number >= end:
                return None
            submitted = submit(self._prefetch_thread, sample)
        return submitted or run_here(sample)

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
        return self._locked(where, self._state_or_none, where) is not None

    def _state_or_none(self, where: str) -> State | None:
        if name := self._keeper.unknown_class:
            raise ValueError(
                f"{where}: the records in this replay's folder hold a {name}, which a file cannot "
                "rebuild. Call init(example) first."
            )
        return self._keeper.state

    def _why_unusable(self) -> str | None:
        return self._unusable_because or (_LOST if self._keeper.is_lost else None)

    def _require_usable(self, where: str) -> None:
        if refusal := self._why_unusable():
            raise RuntimeError(f"{where}: this Replay cannot be used, since {refusal}.")
        if not is_eager():
            raise TypeError(
                f"{where}: a Replay is called from Python, outside jit, scan, vmap and pmap. Pass "
                "its batches to your jitted function, or give that function to replay.run()."
            )


_CLOSED = "it has been closed. Build a new one"
_INSIDE_RUN = "it was called inside run(). Use the buffer and the state there"
_LOST = (
    "a function given to run() donated its state, and gave none back. Close it, and load a "
    "checkpoint or open its folder again"
)
_REOPENED = "a newer Replay has opened its folder. Use that one, or give each its own folder"
_FORKED = "it belongs to the process that forked this one. Send the steps there, or use threads"


def _may_alias_numpy(x: Any) -> bool:
    """A JAX array on a CPU may share the memory of a NumPy array, which the caller may reuse."""
    return isinstance(x, jax.Array) and getattr(x.device, "platform", None) == "cpu"
