"""Keeps replays safe from their process: from JAX's settings in other threads, forks and exit."""

import atexit
import contextlib
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxreplay.backend.memory import fetch
from jaxreplay.backend.versions import enable_x64, no_mesh
from jaxreplay.core.state import State

_CONFIG: Any = jax.config
_AS_IT_IS = contextlib.nullcontext()


class StateContext:
    """The settings of JAX that a state was made under. Each thread has its own, so they may differ.

    Without 64 bits, a call would misread a 64-bit leaf. And unless the buffer has a placement, JAX
    would move the whole state to another default device, mesh, or device of an argument.
    """

    def __init__(self, state: State | None = None, is_placed: bool = True, x64: bool = False):
        self.x64 = x64 or (state is not None and _CONFIG.jax_enable_x64)
        devices = set() if state is None or is_placed else state.store.cursors.devices()
        self._device = devices.pop() if len(devices) == 1 else None
        self._usual_default = None if self._device == jax.local_devices()[0] else self._device

    def entered(self, hides_mesh: bool = True) -> contextlib.AbstractContextManager[None]:
        """Restores the settings. That takes time, so it is done only if they differ."""
        has_mesh = hides_mesh and not jax.sharding.get_abstract_mesh().empty
        moves = has_mesh or _CONFIG.jax_default_device not in (self._usual_default, self._device)
        if (self._device and moves) or (self.x64 and not _CONFIG.jax_enable_x64):
            return self._restored(has_mesh)
        return _AS_IT_IS

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Calls `function` with the state's 64-bit mode, which JAX keeps for each thread."""
        with enable_x64(True) if self.x64 else _AS_IT_IS:
            return function(*args)

    def arguments(self, tree: Any) -> Any:
        """`tree`, with the arrays that are committed to other devices fetched to the host."""

        def is_elsewhere(x: Any) -> bool:
            return isinstance(x, jax.Array) and x.committed and x.devices() != {self._device}

        if self._device is None or not any(map(is_elsewhere, jax.tree.leaves(tree))):
            return tree
        # `device_put` would commit them, and with them the state and every later batch.
        return jax.tree.map(lambda x: fetch(x) if is_elsewhere(x) else x, tree)

    @contextlib.contextmanager
    def _restored(self, has_mesh: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.x64:
                stack.enter_context(enable_x64(True))
            if self._device:
                stack.enter_context(jax.default_device(self._device))
                stack.enter_context(no_mesh() if has_mesh else _AS_IT_IS)
            yield


_REPLAYS: weakref.WeakSet[Any] = weakref.WeakSet()


def register(replay: Any) -> None:
    _REPLAYS.add(replay)


def for_each_replay(action: Callable[[Any], None]) -> None:
    """One's failure does not stop the others."""
    with contextlib.ExitStack() as each:
        for replay in list(_REPLAYS):
            each.callback(action, replay)


class _AfterExitHandlers:
    """Python drops its exit handlers once all have run, and this object with them.

    A handler that was registered before ours runs after it, and may still use a replay, or wait for
    a thread that does.
    """

    def __del__(self) -> None:
        for_each_replay(lambda replay: replay._stop_for_exit())


def _at_exit(_: _AfterExitHandlers) -> None:
    for_each_replay(lambda replay: replay._flush_for_exit())


def _after_fork() -> None:
    for_each_replay(lambda replay: replay._refuse_after_fork())
    _REPLAYS.clear()


atexit.register(_at_exit, _AfterExitHandlers())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
