"""`InMemory`: a replay's state on its devices, and the steps that wait to join it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxreplay.backend.devices import allowing_transfers, moved_to
from jaxreplay.backend.fusing import SERIAL
from jaxreplay.backend.signals import Uninterrupted
from jaxreplay.buffer import Buffer
from jaxreplay.core.base import setup_of
from jaxreplay.core.blocks import BlockAdd, Unpacker, add_block
from jaxreplay.core.call import STATE_OWNER, new_state
from jaxreplay.core.eviction import copy_nonempty_note, is_known_nonempty
from jaxreplay.core.sampling import Request
from jaxreplay.core.setup import OnDevice, Setup
from jaxreplay.core.state import State
from jaxreplay.records import Batch, PyTree
from jaxreplay.replay.keeper import Donations, JitFactory, Keeper, has_callback
from jaxreplay.replay.staging import BLOCK_BYTES, Staging
from jaxreplay.validation.settings import describe

_SCALAR_OPTIONS = "beta", "gamma"


class InMemory(Keeper):
    """Keeps a state on its devices, and stages the steps that come from the host.

    A small add and sample take less time than checking a `State` and building the next one. So the
    staged steps have jitted functions of their own, which trace `add_block` and pass plain lists.
    """

    def __init__(self, buffer: Buffer, state: State | None = None) -> None:
        self.buffer, self._setup = buffer, setup_of("Replay", buffer)
        self._state: Any = None
        self._newer_leaves: list[jax.Array] | None = None
        """The state's arrays, if steps have been sent since `_state` was built."""
        self._staging: Staging | None = None
        self._sampler_options: Any = None
        """Which of `priority` and `drawable` the staged steps have. All have the same ones."""
        self._unpackers: dict[Any, Unpacker] = {}
        """By that set of options. An entry means that such an add was traced without an error."""
        self._adds: dict[Any, Callable[..., Any]] = {}
        """The functions that add a block, by its options and length and by what they sample."""
        self._requests: dict[tuple[int, ...], Request | None] = {}
        """By batch size, or None if such a batch is too large to share an add's dispatch."""
        self._donations = Donations(bool(buffer.donate))
        if state is not None:
            self._setup.check_state("Replay", state)
            self._keep_first(state)

    @property
    def state(self) -> State | None:
        """Reading it first adds the staged steps, which donates the previous state."""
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
        if self._setup.on_device is not None:
            args = moved_to(self._setup.on_device.device, args)
        state, token = self.state, STATE_OWNER.set(self)
        try:
            returned = function(state, *args)
            state = self._state_among(returned)
            if not _is_donated(self._state) and not self.owns(state):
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
        """`device_put` may give new arrays for the same memory."""
        given, own = state.store.cursors, self._state.store.cursors
        return given is own or (isinstance(given, jax.Array) and _address(given) == _address(own))

    def dispatch(self, make_jit: JitFactory, *args: Any) -> Any:
        """Runs a call that changes the state. `core/call.py` calls it, through `STATE_OWNER`.

        It keeps the new state while signals are still deferred, so that Ctrl-C cannot leave a
        donated state behind.
        """
        setup, _, inputs, static = args
        with Uninterrupted():
            result = self._donations.prepared(make_jit, (setup, static), inputs, args)(*args)
            if self._state.store.cursors.is_deleted():
                self._state = new_state(result)
        return result

    def stage(self, where: str, record: PyTree, env: int | None, options: dict[str, Any]) -> bool:
        self._setup.eviction_watch.warn_if_evicted(stacklevel=6)
        staging = self._staging
        if staging is None or (steps := staging.checked(where, record, env, options)) is None:
            return False
        if (names := steps.sampler_options) != self._sampler_options or not staging.has_room_for(
            steps
        ):
            if staging.used:
                self._send(staging)
            if names not in self._unpackers and not self._trace_add(staging, names):
                self._staging = None
                return False
            self._sampler_options = names
        staging.put(steps)
        return True

    def send_and_sample(
        self, key: np.ndarray, shape: tuple[int, ...], options: dict[str, Any]
    ) -> Batch | None:
        if (staging := self._staging) is None or staging.used != 1:
            return None
        for name, x in options.items():  # The buffer checks no value under a trace.
            if not (name in _SCALAR_OPTIONS and isinstance(x, float) and 0 <= x <= 1):
                return None
        if shape not in self._requests:
            view, sampler, skip = self.buffer.view, self.buffer.sampler, self.buffer.skip_oldest
            own = Request(shape, view, sampler, True, False, skip)
            is_small = own.steps_read * self._state.store.layout.schema.nbytes <= BLOCK_BYTES
            self._requests[shape] = own if is_small else None
        request, may_hide = self._requests[shape], "drawable" in (self._sampler_options or ())
        if may_hide or request is None or not is_known_nonempty(self._state, request, 1):
            return None
        batch = self._send(staging, request, key, {k: np.float32(x) for k, x in options.items()})
        return self._setup.deliver("sample", batch)

    def close(self) -> None:
        self._state = self._newer_leaves = self._staging = None

    def _keep_first(self, state: State) -> None:
        self._structure: Any = jax.tree.structure(state)
        self._state, self._staging = state, Staging(state.store.layout.schema, self.buffer.num_envs)

    def _state_among(self, returned: Any) -> State:
        """The new state, even in a result of the wrong form, or else the present one."""
        for part in returned if isinstance(returned, tuple | list) else [returned]:
            if isinstance(part, State) and _shapes(part) == _shapes(self._state):
                if _is_donated(part):  # The function has dropped the state that a call gave it.
                    break
                self._setup.check_state("run", part)
                return part
        return self._state

    def _send(
        self, staging: Staging, request: Request | None = None, key: Any = None, scalars: Any = None
    ) -> Any:
        """Adds the staged steps. With a `request`, it also samples, and returns the batch."""
        names, steps, setup = self._sampler_options, staging.used, self._setup
        words, separate = staging.arrays()
        args = self._newer_leaves or jax.tree.leaves(self._state), words, separate, key, scalars
        choice = names, len(words), request and (request.shape, *scalars)
        with setup.outside_any_mesh(), allowing_transfers():
            if (add := self._adds.get(choice)) is None:
                make_jit = self._jit_factory(BlockAdd(self._unpackers[names], request=request))
                add = self._adds[choice] = self._donations.prepared(
                    make_jit, choice, args[1:], args
                )
            with Uninterrupted():
                self._newer_leaves, batch = add(*args)
                staging.clear()
                if "drawable" in names:  # Hidden steps may evict all the others.
                    self._state = self._state.replace()  # A copy has no note.
                copy_nonempty_note(self._state, self._state, steps)
            if self._state.store.layout.may_evict_early_by_default:
                setup.eviction_watch.note_added(self._built(), steps)
        return batch

    def _built(self) -> Any:
        """The newest state, without the steps that are still staged."""
        if self._newer_leaves is not None:
            state = self._structure.unflatten(self._newer_leaves)
            copy_nonempty_note(self._state, state, 0)
            self._state, self._newer_leaves = state, None
        return self._state

    def _jit_factory(self, plan: BlockAdd) -> JitFactory:
        steps = 0 if plan.request is None else plan.request.steps_read  # A block is always small.
        serial = self._setup.is_best_serial(steps, self._state.store.layout.schema)
        setup = setup_of("add", unplaced(self.buffer))
        setup = setup.for_serial_program if serial else setup
        return functools.cache(functools.partial(_jit_add, setup, self._structure, plan))

    def _trace_add(self, staging: Staging, names: frozenset[str]) -> bool:
        """Raises now what the buffer would raise later, as for an option that it does not support.

        Returns whether steps may be staged. They may not if a sampler's callback could refuse them.
        """
        unpacker = staging.unpacker(names)
        add = self._jit_factory(BlockAdd(unpacker))(self._setup.donate)
        args = jax.tree.leaves(self._built()), *staging.arrays(), None, None
        with self._setup.outside_any_mesh():
            if has_callback(add.lower(*args)):
                return False
        self._unpackers[names] = unpacker
        return True


@functools.lru_cache(maxsize=64)
def _jit_add(setup: Setup, structure: Any, plan: BlockAdd, donates: bool) -> Any:
    def add_staged(leaves: list[jax.Array], *args: Any) -> Any:
        state, batch = add_block(setup, structure.unflatten(leaves), *args, plan=plan, where="add")
        return jax.tree.leaves(state), batch

    donated, options = 0 if donates else (), SERIAL if setup.in_serial_program else None
    return jax.jit(add_staged, donate_argnums=donated, compiler_options=options)


def _shapes(state: State) -> Any:
    leaves, structure = jax.tree.flatten(state)
    return structure, [(x.shape, x.dtype) for x in leaves]


def _address(array: jax.Array) -> int | None:
    return None if array.is_deleted() else array.addressable_data(0).unsafe_buffer_pointer()


def _is_donated(state: State) -> bool:
    return any(isinstance(x, jax.Array) and x.is_deleted() for x in jax.tree.leaves(state))


def unplaced(buffer: Buffer) -> Buffer:
    """The buffer as it was before `on`, which can be traced. Its state decides the device."""
    is_on_device = isinstance(buffer.placement, OnDevice)
    return dataclasses.replace(buffer, placement=None) if is_on_device else buffer
