"""The loop for envs that all step together."""

from __future__ import annotations

from typing import Any

from jaxreplay.host.envs.base import StepResult
from jaxreplay.host.spaces import Leaves
from jaxreplay.host.steppers.base import Collected, Stepper


class LockstepStepper(Stepper):
    """All envs step together, so each step is one row."""

    def latest_obs(self) -> Leaves:
        return self._obs

    def _fill(self, collected: Collected) -> None:
        self._unwritten: tuple[Any, ...] | None = None
        self._written = 0
        self._next_values: dict[int, list[Any]] = {}
        try:
            for t in range(len(collected.block)):
                self._step(collected, t)
        finally:
            self._write_last_step(collected)
            self._complete_rows(collected)

    def _step(self, collected: Collected, t: int) -> None:
        policy, critic, sender = self.policy, self._critic, self.sender
        carry, critic_carry = self._carries
        obs, bits = self._obs, self._keys.take()
        sent = None if sender is None else sender.send(obs)
        shares = sender is not None and sender.serves_policy
        started = policy.start(obs, None, bits, sent if shares else None)
        self._write_last_step(collected)  # The books are kept while the policy runs.
        action, stored = policy.finish(started)
        if collected.between_steps is not None:
            self._complete_rows(collected)
        values: list[Any] = []
        if critic is not None:  # It runs while the envs step.
            stored += critic_carry.leaves
            values, advanced = critic(obs, None, bits, sent if shares else None)
            self._next_values.setdefault(t - 1, values)
        if collected.between_steps is not None:
            collected.between_steps(collected)
        step = self._step_envs(action)
        next_sent = None if sender is None else sender.send_next(step)
        self._unwritten = obs, stored, step, values, (sent, next_sent)
        collected.infos.append(step.info)
        self._obs = step.obs
        if critic is not None:
            critic_carry.set(None, advanced)
            # Otherwise the next step's value is the same number, and comes for free.
            cut = step.obs is not step.next_obs or (advanced and step.restarts.any())
            if cut or t == len(collected.block) - 1:
                shared = next_sent if shares else None
                self._next_values[t] = critic(step.next_obs, None, self._keys.peek(), shared)[0]
        if carry.leaves or critic_carry.leaves:
            carry.restart(step.restarts)
            critic_carry.restart(step.restarts)

    def _write_last_step(self, collected: Collected) -> None:
        if self._unwritten is None:
            return
        step: StepResult
        (obs, stored, step, values, sent), self._unwritten = self._unwritten, None
        # The values stand in for the next values too, until those are known.
        row = (
            *(obs if self.sender is None else ()),
            self._first & step.valid,
            *stored,
            *self._result_columns(step),
            *values,
            *values,
        )
        assert self._rows is not None
        self._rows.write(collected.block, self._written, row)
        if self.sender is not None:
            self.sender.append(*sent)
        self._written += 1
        self._first = step.restarts
        self._tally.add(step, collected.episodes)

    def _complete_rows(self, collected: Collected) -> None:
        """Gives the rows that are written their next values, as far as those are known."""
        if self._critic is None:
            collected.complete = self._written
            return
        assert self._rows is not None
        while (t := collected.complete) < self._written and t in self._next_values:
            for name, leaf in zip(self._value_columns[1], self._next_values.pop(t), strict=True):
                collected.block[name][t] = self._rows.rounded(int(name), leaf)
            collected.complete += 1
