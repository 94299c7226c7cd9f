"""`Keeper`: what a `Replay` needs of the object that holds its state, in memory or in a folder."""

import abc
import contextlib
import functools
import os
import re
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay.backend.memory import format_bytes, total_bytes
from jaxreplay.buffer import Buffer
from jaxreplay.core.state import State
from jaxreplay.records import Batch, PyTree


class Keeper(abc.ABC):
    """Owns a state, and keeps it usable if a call fails. The caller lets one thread in at a time.

    Attributes:
        buffer: The settings whose eager calls read the state.
        is_lost: The user's own function has donated the state, and then failed.
        unknown_class: A class in the stored records that a file cannot rebuild. If there is one,
            the state comes only with `init`.
    """

    buffer: Buffer
    fits_in_memory = True
    is_lost = False
    unknown_class: str | None = None

    @property
    @abc.abstractmethod
    def state(self) -> State | None:
        """The state, once any staged or unwritten steps have been put in. None before `init`."""

    @abc.abstractmethod
    def init(self, example: PyTree) -> State: ...

    @abc.abstractmethod
    def change(self, name: str, *args: Any, **options: Any) -> None:
        """Makes the buffer's call of this name, and keeps the state that it returns."""

    @abc.abstractmethod
    def run(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """Does `Replay.run`."""

    @abc.abstractmethod
    def close(self) -> None: ...

    def stage(self, where: str, record: PyTree, env: int | None, options: dict[str, Any]) -> bool:
        """Does `add` or `extend` by a copy on the host, if it can, and says whether it did."""
        return False

    def send_and_sample(
        self, key: np.ndarray, shape: tuple[int, ...], options: dict[str, Any]
    ) -> Batch | None:
        """Adds the steps that were staged, and samples in the same dispatch, if it can."""
        return None

    def flush(self) -> None:
        """Makes the newest state the one that a restart finds."""
        return None

    def flushes_paused(self) -> contextlib.AbstractContextManager[None]:
        """A block of which a restart finds all or nothing."""
        return contextlib.nullcontext()

    def scattered_reads(self, view: Any) -> contextlib.AbstractContextManager[None]:
        """A block that reads rows at random, through `view` or else the buffer's own."""
        return contextlib.nullcontext()

    def require_room_to_read_all(self, state: State, options: dict[str, Any]) -> None:
        """Raises if the result of `read_all` is out of proportion to the memory that it uses."""
        return None

    def has_open(self, folder: str | os.PathLike[str]) -> bool:
        return False

    def require_opens_with(self, buffer: Buffer) -> None:
        """Raises what a new replay of `buffer` would, once it had opened the folder."""
        return None

    def close_when_collected(self, owner: object) -> None:
        """Flushes and closes it when `owner` is garbage collected."""
        return None


JitFactory = Callable[[bool], Any]
"""Takes whether to donate the state, and returns the jitted function."""


class _Needs(NamedTuple):
    host_bytes: int
    has_callback: bool


class Donations:
    """Runs the programs that donate a replay's state, once they are sure not to fail.

    JAX takes the state at dispatch, and finds most errors only later, when there is no state to
    give back. So each cause is ruled out first: an argument whose own computation failed, memory
    that cannot be allocated, a callback that may raise, and JAX's checks for NaN. The caller
    defers signals meanwhile.
    """

    def __init__(self, donates: bool) -> None:
        self._donates = donates
        self._needs: dict[Hashable, _Needs] = {}

    def prepared(
        self, make_jit: JitFactory, static: Hashable, inputs: Any, args: tuple[Any, ...]
    ) -> Callable[..., Any]:
        """Waits for the arrays `inputs`, compiles, and returns a safe function for such `args`.

        `args` are the state, the `inputs`, and what is `static`.
        """
        leaves, structure = jax.tree.flatten(inputs)
        for x in leaves:
            if isinstance(x, jax.Array):
                x.block_until_ready()
        jitted = make_jit(self._donates)
        key = jitted, static, structure, *map(np.shape, leaves)
        if (needs := self._needs.get(key)) is None:
            needs = self._needs[key] = self._needs_of(jitted, inputs, args)
        if needs.has_callback or not self._donates:
            return lambda *args: jax.block_until_ready(make_jit(False)(*args))
        return functools.partial(_run_donating, jitted, needs.host_bytes)

    def _needs_of(self, jitted: Any, inputs: Any, args: tuple[Any, ...]) -> _Needs:
        """The call that follows finds this compilation in JAX's cache."""
        lowered = jitted.lower(*args)
        compiled, size = lowered.compile(), 0
        devices = jax.tree.leaves(compiled.output_shardings)[0].addressable_devices
        if all(x.platform == "cpu" for x in devices) and (usage := compiled.memory_analysis()):
            size = usage.temp_size_in_bytes + usage.output_size_in_bytes - usage.alias_size_in_bytes
            from_numpy = [x for x in jax.tree.leaves(inputs) if isinstance(x, np.ndarray)]
            size = len(devices) * max(size, 0) + total_bytes(from_numpy)
        return _Needs(size, has_callback(lowered))


def _run_donating(jitted: Any, host_bytes: int, *args: Any) -> Any:
    _require_memory(host_bytes)
    config: Any = jax.config
    if not (config.jax_debug_nans or config.jax_debug_infs):
        return jitted(*args)
    with jax.debug_nans(False), jax.debug_infs(False):
        return jitted(*args)


def has_callback(lowered: jax.stages.Lowered) -> bool:
    return bool(re.search(r"@\w+_callback", lowered.as_text()))


def _require_memory(size: int) -> None:
    """Raises `MemoryError` before a donation, where XLA on a CPU would fail after it.

    It tries the allocation, which is cheap because the pages are never touched.
    """
    try:
        np.empty(size, np.uint8)
    except MemoryError:
        raise MemoryError(
            f"Replay: this call needs {format_bytes(size)} beside the stored steps, which cannot "
            "be allocated. Nothing was changed. Free some memory, or pass fewer steps at once."
        ) from None
