"""The loop for an asynchronous pool."""

from __future__ import annotations

from typing import Any

import numpy as np

from jaxreplay.host.envs.base import ResetResult, StepResult
from jaxreplay.host.spaces import Leaves
from jaxreplay.host.steppers.base import Collected, Stepper


class StaggeredStepper(Stepper):
    """A different few envs answer each time. Each fills its own column, until one is full."""

    def _begin(self, start: ResetResult, fresh: bool) -> None:
        num_envs = self.source.num_envs
        if fresh:
            self._latest = [np.zeros((num_envs, *x.shape[1:]), x.dtype) for x in start.obs]
            self._note_obs(start.obs, start.ids)
        self._waiting = np.zeros(num_envs, bool)
        self._asked: Leaves = []
        self._sure = fresh  # After an error, even the observations in hand may be stale.
        super()._begin(start, fresh)

    def latest_obs(self) -> Leaves:
        return [leaf.copy() for leaf in self._latest]

    def _note_obs(self, obs: Leaves, ids: Any) -> None:
        for latest, leaf in zip(self._latest, obs, strict=True):
            latest[ids] = leaf

    def _fill(self, collected: Collected) -> None:
        assert self._rows is not None
        block, filled = collected.block, np.zeros(self.source.num_envs, np.intp)
        try:
            self._fill_columns(collected, filled)
        except BaseException:  # A step may be half written.
            block[self._rows.valid][np.arange(len(block))[:, None] >= filled] = False
            raise
        finally:
            collected.complete = len(block)

    def _fill_columns(self, collected: Collected, filled: np.ndarray) -> None:
        assert self._rows is not None
        block = collected.block
        columns = [block[name] for name in block.dtype.names or ()]
        while filled.max() < len(block):
            if collected.between_steps is not None:
                collected.between_steps(collected)
            step = self._exchange()
            ids: Any = step.ids
            # An answer with no question is an env's first observation, or follows an error.
            valid = step.valid & self._waiting[ids]
            step = step._replace(valid=valid, restarts=step.restarts | ~valid)
            asked = [leaf[ids] for leaf in self._asked]
            split = len(asked) - len(self._value_columns[0])
            row = [*asked[:split], *self._result_columns(step), *asked[split:]]
            if self._critic is not None:
                row += self._critic(step.next_obs, ids, self._keys.peek())[0]
            envs = ids[step.valid]
            for i, (column, leaf) in enumerate(zip(columns, row, strict=True)):
                column[filled[envs], envs] = self._rows.rounded(i, leaf)[step.valid]
            filled[envs] += 1
            self._tally.add(step, collected.episodes)
            collected.infos.append(step.info)
            self._obs, self._ids = step.obs, ids
            self._note_obs(step.obs, ids)
            starting = np.zeros_like(self._first)
            self._first[ids] = starting[ids] = step.restarts
            for carry in self._carries:
                carry.restart(starting)

    def _exchange(self) -> StepResult:
        """Acts in the envs that answered last, and keeps each obs and action until its result."""
        obs, ids, bits = self._obs, self._ids, self._keys.take()
        action, stored = self.policy.finish(self.policy.start(obs, ids, bits))
        asked: list[Any] = [*obs, self._first[ids], *stored]
        if self._critic is not None:
            values, carry = self._critic(obs, ids, bits)
            asked += [*self._critic.carry.get(ids), *values]
        step = self._step_envs(action)
        if self._critic is not None:
            self._critic.carry.set(ids, carry)
        if not self._asked:
            self._asked = [np.zeros((len(self._first), *x.shape[1:]), x.dtype) for x in asked]
        for kept, leaf in zip(self._asked, asked, strict=True):
            kept[ids] = leaf
        self._waiting[ids] = self._sure
        self._sure = True
        return step
