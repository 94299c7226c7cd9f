"""Stores a collector's steps straight from their block, for `Collector.fill`."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from jaxreplay.backend.signals import Uninterrupted
from jaxreplay.core.base import require_room_in_queue, setup_of
from jaxreplay.core.blocks import SEPARATE, BlockAdd, add_block, as_words, unpacker_for
from jaxreplay.core.setup import Setup
from jaxreplay.core.state import State
from jaxreplay.host.blocks import Sent
from jaxreplay.host.placement import Placement
from jaxreplay.host.steppers import Collected, Stepper
from jaxreplay.records import PyTree
from jaxreplay.storage.append import cast_and_mask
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
        require_room_in_queue("fill", setup, state, num_steps)
        setup.eviction_watch.warn_if_evicted(stacklevel=4)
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
        names = self._rows.names
        if stepper.sender is not None:
            obs = stepper.source.obs.treedef
            sent = obs.unflatten([SEPARATE] * obs.num_leaves)
            names = names.replace(obs=sent, next_obs=sent)
        columns, structure = jax.tree.flatten((names, {}))
        self._unpack = unpacker_for(self._rows.dtype, tuple(columns), structure)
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
                obs, next_obs = self._stepper.sender.pop()
                self._add_block(row, [*obs, *next_obs], continues)
                self.stored, self._adding = self.stored + 1, False

    def add_rest(self, collected: Collected) -> None:
        """Adds all the complete rows that are left."""
        stepper, block = self._stepper, collected.block[: collected.complete]
        if self._streams or not len(block):
            return self.add_so_far(collected)
        if stepper.sender is None and self._can_fuse and self._placement.is_small(block):
            self._add_block(block, [])
        else:
            steps = self._placement.trajectory(stepper, self._rows, block, time_axis=True)
            self.state = self._buffer.extend(self.state, steps)
        self.stored = len(block)

    def _add_block(self, block: np.ndarray, sent: Sent, continues: bool = False) -> None:
        """Adds a block's rows, or one row with the observations that were `sent` before."""
        words = self._placement.committed(as_words(block, time_axis=not sent))
        plan = BlockAdd(self._unpack, continues=continues)
        self.state, _ = add_block(self._setup, self.state, words, sent, plan=plan, where="fill")


def _require_fit(state: State, example: PyTree) -> None:
    """Makes the checks that an add makes of a step's structure, shapes and dtypes."""
    schema, num_envs = state.store.layout.schema, state.store.num_envs

    def check(state: State, step: PyTree) -> None:
        given, _ = add_arguments_from_host("add", schema, step)
        cast_and_mask(state.store, check_add_arguments(schema, num_envs, given, None), None)

    step = jax.tree.map(lambda x: jax.ShapeDtypeStruct((num_envs, *x.shape), x.dtype), example)
    try:
        jax.eval_shape(check, state, step)
    except (TypeError, ValueError) as error:
        error.add_note("fill needs a state from buffer.init(collector.example(params)).")
        raise
