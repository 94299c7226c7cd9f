"""`InMemory`: a replay's state on its devices, and the steps that wait to join it."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from jaxreplay.backend.interrupts import InterruptsHeld
from jaxreplay.backend.serial import SERIAL
from jaxreplay.backend.transfers import allowing_transfers
from jaxreplay.buffer import Buffer
from jaxreplay.core import nonempty, sizing
from jaxreplay.core.base import setup_of
from jaxreplay.core.placement import OnDevice
from jaxreplay.core.sampling import Request
from jaxreplay.core.shortfall import ShortfallWatch
from jaxreplay.core.state import State
from jaxreplay.records import Batch, PyTree
from jaxreplay.replay.staging import Staging, extra_options, unpack

_FRACTIONS = "beta", "gamma"


class InMemory:
    """Holds a state. The caller holds the lock.

    Between its own programs the state stays a list of arrays, since building a `State` from them
    takes a twentieth of a small add and sample.
    """

    def __init__(self, buffer: Buffer, state: State | None = None) -> None:
        self.buffer, self._setup = buffer, setup_of("Replay", buffer)
        self.watch: ShortfallWatch | None = None
        """That of the staged steps, if the buffer may fall short without having been told to."""
        self._state: Any = None
        self._newer_leaves: list[jax.Array] | None = None
        """If there are any, `_state` serves only for the notes of `nonempty`."""
        self._programs: dict[tuple[Any, ...], Any] = {}
        """By extra options and batch size. Steps wait only for a program that has been traced."""
        self._requests: dict[tuple[int, ...], Request] = {}
        self._staging: Staging | None = None
        if state is not None:
            self._setup.check_state("Replay", state)
            self.replace(state)

    @property
    def state(self) -> State | None:
        """The state with every step that was added, or None before `init`."""
        if self._staging is not None and self._staging.used:
            self._send(self._staging)
        return self._built()

    def init(self, example: PyTree) -> None:
        self.replace(self.buffer.init(example))

    def replace(self, state: State) -> None:
        """Takes what a call made of `self.state`."""
        self._state = state
        if self._staging is None:
            layout = state.store.layout
            self._structure: Any = jax.tree.structure(state)
            self.watch = ShortfallWatch() if layout.can_fall_short_unasked else None
            self._staging = Staging(layout.schema, self.buffer.num_envs)

    def stage(self, where: str, record: PyTree, env: int | None, options: dict[str, Any]) -> bool:
        """Does `add` or `extend` by a copy on the host, if it can, and says whether it did."""
        if (staging := self._staging) is None:
            return False
        is_plain = where == "add" and env is None and not options
        if is_plain and self._programs and staging.put_if_exact(record):
            return True
        if (steps := staging.checked(where, record, env, options)) is None:
            return False
        if not (self._programs and staging.fits(steps)):
            if staging.used:
                self._send(staging)
            if (extra := extra_options(steps), None) not in self._programs:
                self._require_traces(staging, extra)
            staging.extra_options = extra
        staging.put(steps)
        return True

    def send_and_sample(
        self, key: np.ndarray, shape: tuple[int, ...], options: dict[str, Any]
    ) -> Batch | None:
        """Adds the one time step that waits, and draws in the same dispatch, if it can."""
        if (staging := self._staging) is None or staging.used != 1:
            return None
        for name, x in options.items():  # The buffer checks no value under a trace.
            if not (name in _FRACTIONS and isinstance(x, float) and 0 <= x <= 1):
                return None
        if (request := self._requests.get(shape)) is None:
            view, sampler, skip = self.buffer.view, self.buffer.sampler, self.buffer.skip_oldest
            request = self._requests[shape] = Request(shape, view, sampler, True, False, skip)
        batch = self._send(staging, request, (key, {k: np.float32(x) for k, x in options.items()}))
        return None if batch is None else self._setup.deliver("sample", batch)

    def close(self) -> None:
        self._state = self._newer_leaves = self._staging = None

    def _send(self, staging: Staging, request: Request | None = None, draw: Any = None) -> Any:
        """Adds the steps that wait. Returns a batch too, if `request` is sure to draw one.

        `draw` is then the key and the keywords of `sample`.
        """
        length, setup = staging.used, self._setup
        if "drawable" in staging.extra_options:  # Hidden steps may push out all the others.
            self._state = self._state.replace()  # A copy has no notes.
        nonempty.carried_over(self._state, self._state, length)
        if request is None or not nonempty.is_known(self._state, request):
            request = draw = None
        choice = staging.extra_options, request and request.shape
        if (program := self._programs.get(choice)) is None:
            program = self._programs[choice] = self._program(staging.extra_options, request)
        leaves, arrays = self._newer_leaves or jax.tree.leaves(self._state), staging.arrays()
        with setup.outside_any_mesh(), allowing_transfers(), InterruptsHeld():
            self._newer_leaves, batch = program(leaves, arrays, draw)
            staging.clear()
        if self.watch is not None:
            self.watch.note_added(setup, self._built(), length)
        return batch

    def _program(self, extra: frozenset[str], request: Request | None) -> Any:
        """A block is small, so only the sample decides whether threads can help."""
        drawn = 0 if request is None else sizing.drawn(request)
        serial = self._setup.is_best_serial(drawn, self._state.store.layout.schema)
        return _program(self.buffer, self._structure, extra, request and request.shape, serial)

    def _built(self) -> Any:
        if self._newer_leaves is not None:
            state = self._structure.unflatten(self._newer_leaves)
            self._state = nonempty.carried_over(self._state, state)
            self._newer_leaves = None
        return self._state

    def _require_traces(self, staging: Staging, extra: frozenset[str]) -> None:
        """Raises now what the buffer would raise later, as for an option that it cannot serve."""
        program = self._program(extra, None)
        with self._setup.outside_any_mesh():
            program.trace(jax.tree.leaves(self._built()), staging.arrays(), None)
        self._programs[extra, None] = program


def without_home(buffer: Buffer) -> Buffer:
    """The buffer as it was before `on`, which can be traced. Its state picks the device."""
    has_home = isinstance(buffer.placement, OnDevice)
    return dataclasses.replace(buffer, placement=None) if has_home else buffer


@functools.lru_cache(maxsize=64)
def _program(
    buffer: Buffer,
    structure: Any,
    extra: frozenset[str],
    batch_size: tuple[int, ...] | None,
    serial: bool,
) -> Any:
    """Unpacks a staged block and adds it. With `batch_size`, it then samples."""
    buffer = without_home(buffer)

    def add_staged(leaves: list[jax.Array], arrays: list[jax.Array], draw: Any) -> Any:
        state = structure.unflatten(leaves)
        records, options = unpack(state.store.layout.schema, extra, arrays)
        state = buffer.extend(state, records, **options)
        batch = None if batch_size is None else buffer.sample(state, draw[0], batch_size, **draw[1])
        return jax.tree.leaves(state), batch

    donated, options = 0 if buffer.donate else (), SERIAL if serial else None
    return jax.jit(add_staged, donate_argnums=donated, compiler_options=options)
