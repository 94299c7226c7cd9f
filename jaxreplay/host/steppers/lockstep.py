"""The loop for envs that all step together."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from jaxreplay.host.envs.base import StepResult
from jaxreplay.host.episodes import Episode
from jaxreplay.host.spaces import Leaves
from jaxreplay.host.steppers.base import Stepper


class LockstepStepper(Stepper):
    """All envs step together, so each step is one row."""

    def latest_obs(self) -> Leaves:
        return self._obs

    def _fill(self, block: np.ndarray, episodes: list[Any], infos: Any) -> None:
        policy, critic = self.policy, self._critic
        carry, critic_carry = self._carries
        next_values: dict[int, list[jax.Array]] = {}
        values: list[Any] = []
        last: Any = None
        sender = self.sender
        shares = sender is not None and sender.serves_policy
        sent: Any = None
        next_sent: Any = None
        for t in range(len(block)):
            obs, bits = self._obs, self._keys.take()
            if sender is not None:
                sent = sender.send(obs)
            started = policy.start(obs, None, bits, sent if shares else None)
            if last is not None:  # The books are kept while the policy runs.
                self._record(block, episodes, *last)
            action, stored = policy.finish(started)
            if critic is not None:  # It runs while the envs step.
                stored += critic_carry.leaves
                values, advanced = critic(obs, None, bits, sent if shares else None)
            step = self._step_envs(action)
            if sender is not None:
                next_sent = sender.send_next(step)
            last = t, obs, stored, step, values, (sent, next_sent)
            infos.append(step.info)
            self._obs = step.obs
            if critic is not None:
                critic_carry.set(None, advanced)
                # Otherwise the next step's value is the same number, and comes for free.
                cut = step.obs is not step.next_obs or (advanced and step.restarts.any())
                if cut or t == len(block) - 1:
                    shared = next_sent if shares else None
                    next_values[t] = critic(step.next_obs, None, self._keys.peek(), shared)[0]
            if carry.leaves or critic_carry.leaves:
                carry.restart(step.restarts)
                critic_carry.restart(step.restarts)
        self._record(block, episodes, *last)
        if critic is not None:
            self._fill_next_values(block, next_values)

    def _record(
        self,
        block: np.ndarray,
        episodes: list[Episode],
        t: int,
        obs: Leaves,
        stored: Leaves,
        step: StepResult,
        values: list[Any],
        sent: tuple[Any, Any],
    ) -> None:
        if self.sender is not None:
            self.sender.append(*sent)
            obs = []
        # The values stand in for the next values too, until those are known.
        row = (
            *obs,
            self._first & step.valid,
            *stored,
            *self._result_columns(step),
            *values,
            *values,
        )
        assert self._rows is not None
        self._rows.write(block, t, row)
        self._first = step.restarts
        self._tally.add(step, episodes)

    def _fill_next_values(self, block: np.ndarray, next_values: dict[int, Any]) -> None:
        rows = self._rows
        assert rows is not None
        for i, (value, next_value) in enumerate(zip(*self._value_columns, strict=True)):
            block[next_value][:-1] = block[value][1:]
            for t, leaves in next_values.items():
                block[next_value][t] = rows.rounded(int(next_value), leaves[i])
