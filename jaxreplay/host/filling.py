"""Stores a collector's steps straight from their block, for `Collector.fill`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay.backend.memory import total_bytes
from jaxreplay.backend.signals import Uninterrupted
from jaxreplay.core import calls, nonempty
from jaxreplay.core.base import setup_of
from jaxreplay.core.call import call
from jaxreplay.core.setup import Setup
from jaxreplay.core.sharding import WHOLE, Result
from jaxreplay.core.shortfall import ShortfallWatch
from jaxreplay.core.state import State, host_cursor
from jaxreplay.host.blocks import Sent
from jaxreplay.host.placement import Placement
from jaxreplay.host.steppers import Collected, Stepper
from jaxreplay.records import PyTree
from jaxreplay.storage.append import cast_and_mask
from jaxreplay.storage.observations import UnsharedFrames, find_whole_next_obs, stacks_of
from jaxreplay.validation.arguments import require_eager
from jaxreplay.validation.records import add_arguments_from_host, check_add_arguments
from jaxreplay.validation.schema import Schema


class Filler:
    """Adds one collector's steps to the buffer or queue that `begin` names.

    Where it can, one program unpacks a block and adds it, so that no `Trajectory` is built. Large
    observations are then added a step at a time, from the copies that the policy saw.

    Attributes:
        state: The latest state, during a call.
        stored: How many of the call's rows it holds.
    """

    state: Any = None

    def __init__(self, stepper: Stepper, placement: Placement):
        self._stepper, self._placement = stepper, placement
        self._watch = ShortfallWatch()
        self._fits: tuple[Any, ...] = None, None, None
        self._schemas_that_fit: set[Schema] = set()

    def begin(self, buffer: Any, state: State, params: PyTree, num_steps: int) -> None:
        """Raises unless `state` can take the steps, before any is collected."""
        setup = setup_of("fill", buffer)
        setup.check_state("fill", state)
        require_eager("fill")
        given = setup, state.store.layout, state.settings
        if given != self._fits:  # The checks show at one step a call.
            self._choose_way(setup, state, params)
            self._fits = given
        if setup.is_queue:
            _require_room(setup, state, num_steps)
        self._watch.warn_if_short()
        self._buffer, self._setup = buffer, setup
        # A policy that reads the state needs it whole until the last step.
        self._streams = self._can_stream and not any(
            x is state.store.cursors for x in jax.tree.leaves(params)
        )
        self.state, self.stored, self._adding = state, 0, False

    def _choose_way(self, setup: Setup, state: State, params: PyTree) -> None:
        stepper, placement = self._stepper, self._placement
        setup.require_own("fill", state)
        placement.require_envs("fill", setup.num_envs)
        if (schema := state.store.layout.schema) not in self._schemas_that_fit:
            _require_fit(state, stepper.example(params))
            self._schemas_that_fit.add(schema)
        self._rows = stepper.rows(params)
        self._can_fuse = setup.mesh_axis is None and placement.can_unpack(self._rows)
        # Without donation, each add would copy the state.
        self._can_stream = self._can_fuse and setup.donate and stepper.sender is not None

    def add_so_far(self, collected: Collected) -> None:
        """Adds the complete rows, if rows are added one at a time and no add has failed."""
        while self._streams and self.stored < collected.complete and not self._adding:
            assert self._stepper.sender is not None
            # A signal between a donation and its result would lose the state.
            with Uninterrupted():
                self._adding, row = True, collected.block[self.stored :][:1]
                continues = self.stored > 0 and not row[self._rows.first].any()
                self._add_fused(row, self._stepper.sender.pop(), continues)
                self.stored, self._adding = self.stored + 1, False

    def add_rest(self, collected: Collected) -> None:
        """Adds all the complete rows that are left."""
        stepper, block = self._stepper, collected.block[: collected.complete]
        if self._streams or not len(block):
            return self.add_so_far(collected)
        if stepper.sender is None and self._can_fuse and self._placement.crosses_whole(block):
            self._add_fused(block, None)
        else:
            steps = self._placement.trajectory(stepper, self._rows, block, time_axis=True)
            self.state = self._buffer.extend(self.state, steps)
        self.stored = len(block)

    def _add_fused(
        self, block: np.ndarray, sent: tuple[Sent, Sent] | None, continues: bool = False
    ) -> None:
        old, setup, rows = self.state, self._setup, self._rows
        words = self._placement.committed(rows.words(block, time_axis=sent is None))
        structure = rows.treedef, self._stepper.source.obs.treedef
        self.state = _add_block(
            setup, old, words, sent, unpack=rows.unpacker(), trees=structure, continues=continues
        )
        nonempty.carried_over(old, self.state, len(block))
        if old.store.layout.can_fall_short_unasked:
            self._watch.note_added(setup, self.state, len(block))


@call(
    words=WHOLE,
    sent=WHOLE,
    returns=Result.BY_ENV,
    donates=True,
    size=lambda schema, given, _: total_bytes(given) / schema.nbytes,
)
def _add_block(
    setup: Setup,
    state: State,
    words: jax.Array,
    sent: tuple[Sent, Sent] | None,
    *,
    unpack: Callable[..., Any],
    trees: tuple[Any, Any],
    continues: bool,
) -> State:
    """Adds a block's rows; or one row, with the `obs` and `next_obs` that were `sent` apart.

    With `continues`, each valid `obs` is its env's newest `next_obs`, so they are not compared.
    """
    steps, where = trees[0].unflatten(unpack(words)), "extend"
    if sent is not None:
        obs, next_obs = map(trees[1].unflatten, sent)
        steps, where = steps.replace(obs=obs, next_obs=next_obs), "add"
    schema = state.store.layout.schema
    given, time_axis = add_arguments_from_host(where, schema, steps, None, None, None, None)
    if not continues:
        return calls.add(setup, state, given, where="fill", time_axis=time_axis, axis_name=None)
    store, new = cast_and_mask(state.store, given, time_axis)
    whole = find_whole_next_obs(store, stacks_of(store, new.leaves))
    new = new._replace(unshared=UnsharedFrames(jnp.zeros_like(whole), whole))
    return calls.add_checked(setup, state.replace(store=store), new)


def _require_room(setup: Setup, state: State, num_steps: int) -> None:
    room = setup.steps_per_env - host_cursor(state).size
    if room.min() < num_steps:
        raise ValueError(
            f"fill: env {room.argmin()} of the queue has room for {room.min()} steps, not "
            f"{num_steps}, so nothing was collected. Call pop() first."
        )


def _require_fit(state: State, example: PyTree) -> None:
    """Makes the checks that an add makes of a step's structure, shapes and dtypes."""
    schema, num_envs = state.store.layout.schema, state.store.num_envs

    def check(state: State, step: PyTree) -> None:
        given, _ = add_arguments_from_host("add", schema, step, None, None, None, None)
        cast_and_mask(state.store, check_add_arguments(schema, num_envs, given, None), None)

    step = jax.tree.map(lambda x: jax.ShapeDtypeStruct((num_envs, *x.shape), x.dtype), example)
    try:
        jax.eval_shape(check, state, step)
    except (TypeError, ValueError) as error:
        error.add_note("fill needs a state from buffer.init(collector.example(params)).")
        raise
