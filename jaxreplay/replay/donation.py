"""Runs a program that donates a replay's state, once it is sure not to fail.

JAX takes the state at dispatch, and finds most errors only later, when there is no state to give
back. So each cause is ruled out first: an argument whose own computation failed, memory that
cannot be had, a callback that may raise, and JAX's checks for NaN.
"""

import contextlib
import re
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay.backend.memory import format_bytes, total_bytes

Program = Callable[[bool], Any]
"""Gives the jitted function that donates the state, or the one that does not."""


class _Needs(NamedTuple):
    host_bytes: int
    has_callback: bool


class Donations:
    """Dispatches the programs that change one state. The caller holds signals meanwhile."""

    def __init__(self, donates: bool) -> None:
        self._donates = donates
        self._needs: dict[Hashable, _Needs] = {}

    def run(self, program: Program, static: Hashable, inputs: Any, args: tuple[Any, ...]) -> Any:
        """Calls the program with `args`: the state, the arrays `inputs`, and what is `static`."""
        leaves, structure = jax.tree.flatten(inputs)
        for x in leaves:
            if isinstance(x, jax.Array):
                x.block_until_ready()
        jitted = program(self._donates)
        key = jitted, static, structure, *map(np.shape, leaves)
        if (needs := self._needs.get(key)) is None:
            needs = self._needs[key] = self._needs_of(jitted, inputs, args)
        if needs.has_callback or not self._donates:
            return jax.block_until_ready(program(False)(*args))
        _require_memory(needs.host_bytes)
        config: Any = jax.config
        if not (config.jax_debug_nans or config.jax_debug_infs):
            return jitted(*args)
        with jax.debug_nans(False), jax.debug_infs(False):
            return jitted(*args)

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


def has_callback(lowered: jax.stages.Lowered) -> bool:
    return bool(re.search(r"@\w+_callback", lowered.as_text()))


def _require_memory(size: int) -> None:
    """A CPU allocates only as the program starts. Pages that are never touched cost no time."""
    with contextlib.suppress(MemoryError):
        np.empty(size, np.uint8)
        return
    raise MemoryError(
        f"Replay: this call needs {format_bytes(size)} beside the stored steps, which cannot be "
        "allocated. Nothing was changed. Free some memory, or pass fewer steps at once."
    )
