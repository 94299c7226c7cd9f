"""`InMemory`: a replay's state on its devices, and the steps that wait to join it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxreplay.backend.devices import allowing_transfers, moved_to
from jaxreplay.backend.ordering import SERIAL
from jaxreplay.backend.signals import Uninterrupted
from jaxreplay.buffer import Buffer
from jaxreplay.core import nonempty, sizing
from jaxreplay.core.base import setup_of
from jaxreplay.core.call import STATE_OWNER
from jaxreplay.core.sampling import Request
from jaxreplay.core.setup import OnDevice
from jaxreplay.core.shortfall import ShortfallWatch
from jaxreplay.core.state import State
from jaxreplay.records import Batch, PyTree
from jaxreplay.replay.keeper import Donations, Keeper, Program, has_callback
from jaxreplay.replay.staging import BLOCK_BYTES, Staging, extra_options, unpack
from jaxreplay.validation.settings import describe

_FRACTIONS = "beta", "gamma"


class InMemory(Keeper):
    """Holds a state on its devices.

    Between its own programs the state stays a list of arrays, since building a `State` from them
    takes a twentieth of a small add and sample.
    """

    def __init__(self, buffer: Buffer, state: State | None = None) -> None:
        self.buffer, self._setup = buffer, setup_of("Replay", buffer)
        self._watch: ShortfallWatch | None = None
        """That of the staged steps, if the buffer may fall short without having been told to."""
        self._state: Any = None
        self._newer_leaves: list[jax.Array] | None = None
        """If there are any, `_state` serves only for the notes of `nonempty`."""
        self._programs: dict[tuple[Any, ...], Program] = {}
        """By extra options and batch size. Steps wait only for a program that has been traced."""
        self._requests: dict[tuple[int, ...], Request | None] = {}
        """By batch size, or None if such a batch is too large to share an add's dispatch."""
        self._staging: Staging | None = None
        self._donations = Donations(bool(buffer.donate))
        if state is not None:
            self._setup.check_state("Replay", state)
            self._keep_first(state)

    @property
    def state(self) -> State | None:
        if self._staging is not None and self._staging.used:
            self._send(self._staging)
        return self._built()

    def init(self, example: PyTree) -> State:
        self._keep_first(state := self.buffer.init(example))
        return state

    def change(self, name: str, *args: Any, **options: Any) -> None:
        state, token = self.state, STATE_OWNER.set(self)
        try:
            self._state = getattr(self.buffer, name)(state, *args, **options)
        finally:
            STATE_OWNER.reset(token)

    def run(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        if self._setup.home is not None:
            args = moved_to(self._setup.home.device, args)
        state, token = self.state, STATE_OWNER.set(self)
        try:
            returned = function(state, *args)
            state = self._state_among(returned)
            if not self.owns(state) and not _is_donated(self._state):
                jax.block_until_ready(returned)  # If the function fails, the old state is kept.
            self._state = state
        finally:
            STATE_OWNER.reset(token)
            self.is_lost = _is_donated(self._state)
        if not (isinstance(returned, tuple) and len(returned) == 2 and returned[0] is state):
            raise TypeError(
                f"run: function returned {describe(returned)}, but must return (state, result), "
                "with a state of the same settings and shapes."
            )
        return returned[1]

    def owns(self, state: State) -> bool:
        return state.store.cursors is self._state.store.cursors

    def dispatch(self, program: Program, *args: Any) -> State:
        """Runs an eager call that changes the state, from `change` or from inside `run`."""
        setup, _, inputs, static = args
        with Uninterrupted():
            state = self._donations.run(program, (setup, static), inputs, args)
            if self._state.store.cursors.is_deleted():
                self._state = state
        return state

    def stage(self, where: str, record: PyTree, env: int | None, options: dict[str, Any]) -> bool:
        if (staging := self._staging) is None:
            return False
        if self._watch is not None:
            self._watch.warn_if_short()
        is_plain = where == "add" and env is None and not options
        if is_plain and self._programs and staging.put_if_exact(record):
            return True
        if (steps := staging.checked(where, record, env, options)) is None:
            return False
        if not (self._programs and staging.fits(steps)):
            if staging.used:
                self._send(staging)
            extra = extra_options(steps)
            if (extra, None) not in self._programs and not self._prepare(staging, extra):
                self._staging = None
                return False
            staging.extra_options = extra
        staging.put(steps)
        return True

    def send_and_sample(
        self, key: np.ndarray, shape: tuple[int, ...], options: dict[str, Any]
    ) -> Batch | None:
        if (staging := self._staging) is None or staging.used != 1:
            return None
        for name, x in options.items():  # The buffer checks no value under a trace.
            if not (name in _FRACTIONS and isinstance(x, float) and 0 <= x <= 1):
                return None
        if shape not in self._requests:
            view, sampler, skip = self.buffer.view, self.buffer.sampler, self.buffer.skip_oldest
            own = Request(shape, view, sampler, True, False, skip)
            is_small = sizing.drawn(own) * self._state.store.layout.schema.nbytes <= BLOCK_BYTES
            self._requests[shape] = own if is_small else None
        if (request := self._requests[shape]) is None:
            return None
        batch = self._send(staging, request, (key, {k: np.float32(x) for k, x in options.items()}))
        return None if batch is None else self._setup.deliver("sample", batch)

    def close(self) -> None:
        self._state = self._newer_leaves = self._staging = None

    def _keep_first(self, state: State) -> None:
        layout = state.store.layout
        staging = Staging(layout.schema, self.buffer.num_envs)
        self._structure: Any = jax.tree.structure(state)
        self._watch = ShortfallWatch() if layout.can_fall_short_unasked else None
        self._state, self._staging = state, staging

    def _state_among(self, returned: Any) -> State:
        """The new state, even in a result of the wrong form, or else the present one."""
        for part in returned if isinstance(returned, tuple | list) else [returned]:
            if isinstance(part, State) and _shapes(part) == _shapes(self._state):
                if _is_donated(part):  # The function has dropped the state that a call gave it.
                    break
                self._setup.check_state("run", part)
                return part
        return self._state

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
        static = len(arrays[0]), draw and tuple(draw[1])
        with setup.outside_any_mesh(), allowing_transfers(), Uninterrupted():
            given = leaves, arrays, draw
            self._newer_leaves, batch = self._donations.run(program, static, (), given)
            staging.clear()
        if self._watch is not None:
            self._watch.note_added(setup, self._built(), length)
        return batch

    def _program(self, extra: frozenset[str], request: Request | None) -> Program:
        """A block is small, so only the sample decides whether threads can help."""
        drawn = 0 if request is None else sizing.drawn(request)
        serial = self._setup.is_best_serial(drawn, self._state.store.layout.schema)
        settings = self.buffer, self._structure, extra, request and request.shape, serial
        return functools.cache(functools.partial(_program, *settings))

    def _built(self) -> Any:
        if self._newer_leaves is not None:
            state = self._structure.unflatten(self._newer_leaves)
            self._state = nonempty.carried_over(self._state, state)
            self._newer_leaves = None
        return self._state

    def _prepare(self, staging: Staging, extra: frozenset[str]) -> bool:
        """Raises now what the buffer would raise later, as for an option that it does not support.

        Returns whether steps may wait. They may not if a sampler's callback could refuse them.
        """
        program = self._program(extra, None)
        with self._setup.outside_any_mesh():
            given = jax.tree.leaves(self._built()), staging.arrays(), None
            if has_callback(program(self.buffer.donate).lower(*given)):
                return False
        self._programs[extra, None] = program
        return True


def _shapes(state: State) -> Any:
    leaves, structure = jax.tree.flatten(state)
    return structure, [(x.shape, x.dtype) for x in leaves]


def _is_donated(state: State) -> bool:
    return any(isinstance(x, jax.Array) and x.is_deleted() for x in jax.tree.leaves(state))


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
    donates: bool,
) -> Any:
    """Unpacks a staged block and adds it. With `batch_size`, it then samples."""
    buffer = without_home(buffer)

    def add_staged(leaves: list[jax.Array], arrays: list[jax.Array], draw: Any) -> Any:
        state = structure.unflatten(leaves)
        records, options = unpack(state.store.layout.schema, extra, arrays)
        state = buffer.extend(state, records, **options)
        batch = None if batch_size is None else buffer.sample(state, draw[0], batch_size, **draw[1])
        return jax.tree.leaves(state), batch

    donated, options = 0 if donates else (), SERIAL if serial else None
    return jax.jit(add_staged, donate_argnums=donated, compiler_options=options)
