"""The loops that step envs on the host, and write their steps into a block of rows."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay.host.blocks import BlockLayout, ObsSender
from jaxreplay.host.envs.base import (
    Claim,
    EnvSource,
    InfoColumns,
    InfoKeys,
    ResetResult,
    StepResult,
    env_info,
)
from jaxreplay.host.policy import Carry, Critic, KeyStream, Policy, following_seed
from jaxreplay.host.runners import RunMode
from jaxreplay.host.spaces import LARGE_BYTES, Leaves
from jaxreplay.policies.calling import merge_extras
from jaxreplay.records import PyTree, Trajectory, Transition
from jaxreplay.validation.settings import check_choice, check_int


class Episode(NamedTuple):
    """An episode that has ended, as `Collector.episodes` lists them.

    Attributes:
        return_: The undiscounted sum of its rewards: a float, or an array shaped like one reward.
        length: Its number of steps.
        env: The index of its env in the collector.
        info: The info of its last step.

    Example:
        >>> episodes = [rp.Episode(9.0, 9, env=0, info={}), rp.Episode(12.0, 12, env=1, info={})]
        >>> float(np.mean([episode.return_ for episode in episodes]))
        10.5
    """

    return_: Any
    length: int
    env: int
    info: dict[Any, Any]


class EpisodeTally:
    """Sums each env's rewards and steps. Unless `fresh`, its first episode is not reported."""

    def __init__(self, num_envs: int, reward_shape: tuple[int, ...], fresh: bool):
        self.num_steps = 0
        self._returns = np.zeros((num_envs, *reward_shape))
        self._lengths = np.zeros(num_envs, np.int64)
        self._began_earlier = set() if fresh else set(range(num_envs))

    def add(self, step: StepResult, ended: list[Episode]) -> None:
        """Counts one step of a batch of envs, and appends the episodes that it ends."""
        returns, lengths, ids = self._returns, self._lengths, step.ids
        if ids is None:
            returns += step.reward
            lengths += 1
        else:
            returns[ids] += step.reward
            lengths[ids] += 1
        self.num_steps += len(step.valid)
        # Undoing the few steps that are not valid is faster than masking every step.
        for row in step.restarts.nonzero()[0].tolist():
            env = row if ids is None else ids.item(row)
            if not step.valid[row]:
                self.num_steps -= 1
            elif env not in self._began_earlier:
                total = returns.item(env) if returns.ndim == 1 else returns[env].copy()
                if (info := step.final_infos.get(row)) is None:
                    info = env_info(step.info, row, len(step.valid)) if step.info else {}
                ended.append(Episode(total, lengths.item(env), env, info))
            if self._began_earlier and (step.terminated[row] or step.truncated[row]):
                self._began_earlier.discard(env)
            returns[env] = lengths[env] = 0


class StepperSettings(NamedTuple):
    """The policy, the critic and the other settings of a `Stepper`."""

    policy: Any
    critic: Any = None
    carry: PyTree = None
    critic_carry: PyTree = None
    info_keys: InfoKeys = ()
    jit: bool = False
    inline: bool = True
    """Without `jit`: whether to inline the functions that the user has jitted."""
    sender: ObsSender | None = None
    """Transfers large observations, if the steps go to one device."""


@dataclasses.dataclass(slots=True)
class Collected:
    """What one call has collected so far.

    Attributes:
        complete: How many of the block's rows are final.
        between_steps: Called before each step of the envs, when the device has nothing to do.
    """

    block: np.ndarray
    between_steps: Callable[[Collected], None] | None
    episodes: list[Episode]
    infos: list[Any]
    complete: int = 0


class Cancelled(Exception):
    """Raised in the running call after another thread has set `Stepper.cancelled`."""


class Stepper(abc.ABC):
    """Steps envs with a policy, and fills a block of rows.

    A row lists what is known before the envs step (`obs`, `first`, what the policy stores, the
    critic's carry), then the step's result, then the critic's `value` and `next_value`.

    Attributes:
        seed: The latest seed that the envs and the keys were given.
        sender: If there is one, it holds the observations, and the rows omit them.
        cancelled: Set by another thread, to stop the loop after its current step.
    """

    def __init__(
        self,
        source: EnvSource,
        claim: Claim,
        settings: StepperSettings,
        seed: int | None,
        first_env: int,
    ):
        if settings.critic is None and settings.critic_carry is not None:
            raise ValueError("Collector: critic_carry is given, but no critic. Pass critic= too.")
        check_choice("Collector", "jit", settings.jit, (True, False))
        self.source, self.claim, self._first_env = source, claim, first_env
        self.jit, self._in_env, self.cancelled = settings.jit, False, False
        self._carries = (
            Carry(settings.carry, source.num_envs, "carry"),
            Carry(settings.critic_carry, source.num_envs, "critic_carry"),
        )
        self.seed: int | None = None
        self._keys = KeyStream(None, first_env)
        start = self.reset(seed)
        mode: RunMode = "jit" if settings.jit else "inline" if settings.inline else "plain"
        self.policy = Policy(settings.policy, mode, source.obs, source.action, self._carries[0])
        self._critic = None
        if settings.critic is not None:
            self._critic = Critic(settings.critic, mode, source.obs, self._carries[1])
        self._infos = InfoColumns(
            "info_keys", settings.info_keys, start.info, source.batch_size, source.agents
        )
        self._stores_infos = bool(settings.info_keys)
        self._rows: BlockLayout | None = None
        is_large = sum(leaf.nbytes for leaf in start.obs) >= LARGE_BYTES * len(start.obs)
        self.sender = settings.sender if is_large and source.batch_size == source.num_envs else None

    def reset(self, seed: int | None) -> ResetResult:
        """Starts new episodes. A seed also restarts the policy's keys."""
        if seed is not None:
            seed = check_int("Collector", "seed", seed, minimum=0)
        if not self.source.can_reset():
            raise RuntimeError(
                "Collector: this asynchronous pool has steps in progress, so it cannot be reset "
                "again. Build a new pool, or one whose batch_size equals its num_envs."
            )
        self.claim.take()
        self._needs_recovery = True
        start = self.source.reset(None if seed is None else seed + self._first_env)
        if seed is not None:
            self.seed, self._keys = seed, KeyStream(seed, self._first_env)
        self._begin(start, fresh=True)
        return start

    def resume(self, seed: int) -> None:
        """Like `reset`, but a pool that cannot be reset continues, with its episodes cut off."""
        if self.source.can_reset():
            self.reset(seed)
        else:
            self.seed, self._keys = seed, KeyStream(seed, self._first_env)
            self._needs_recovery |= self._tally.num_steps > 0

    def _begin(self, start: ResetResult, fresh: bool) -> None:
        self._obs, self._ids = start.obs, start.ids
        self._first = np.ones(self.source.num_envs, bool)
        self._tally = EpisodeTally(self.source.num_envs, self.source.reward_shape, fresh)
        for carry in self._carries:
            carry.restart(self._first)
        self._needs_recovery = False

    def recover(self) -> None:
        """Starts new episodes after an error, or if someone else has stepped the envs."""
        if self.claim.lost:
            # The other user may have seeded the envs too, with the same seed each time.
            self.reset(following_seed(self.seed))
        elif self._needs_recovery:
            start = self.source.recover()
            self._begin(start, fresh=start.ids is None)

    def may_hang(self) -> bool:
        """Returns whether the current step may be in the user's Python, and not in XLA."""
        critic = self._critic
        is_compiled = self.policy.main.is_compiled and (not critic or critic.runner.is_compiled)
        return self._in_env or not is_compiled

    def env_seeds(self) -> range:
        """Returns the seeds that the envs were given, if those are known."""
        first = self.source.fixed_seed()
        if first is None and self.seed is not None:
            first = self.seed + self._first_env
        return range(0) if first is None else range(first, first + self.source.num_envs)

    def abandon(self) -> None:
        """Records that the last steps were lost, so that the next call starts new episodes."""
        self._needs_recovery = True

    def rows(self, params: PyTree) -> BlockLayout:
        """Returns the layout of a block. The first call checks the policy and the critic."""
        if self._rows is None:
            self.recover()
            self._rows = self._build_layout(params)
        return self._rows

    def example(self, params: PyTree) -> Transition:
        """Returns zeros like one step of one env."""
        return self.rows(params).example().replace(obs=self._zero_obs(), next_obs=self._zero_obs())

    def _zero_obs(self) -> PyTree:
        return self.source.obs.treedef.unflatten([np.zeros_like(x[0, ...]) for x in self._obs])

    def _build_layout(self, params: PyTree) -> BlockLayout:
        source, rows, flag = self.source, BlockLayout(self.source.num_envs), np.zeros((), bool)
        obs = None if self.sender else self._zero_obs()
        action, extras = self.policy.examples(params, self._next_inputs)
        names = {"obs": rows.add(obs), "first": rows.add(flag), "action": rows.add(action)}
        extras = rows.add(extras)
        added = [rows.add(carry.examples()) for carry in self._carries]
        names["next_obs"] = rows.add(obs)
        names["reward"] = rows.add(np.zeros(source.reward_shape))
        names |= {name: rows.add(flag) for name in ("terminated", "truncated", "valid")}
        names |= {name: rows.add(example) for name, example in source.optional_fields.items()}
        added += [rows.add({key: example}) for key, example in self._infos.examples().items()]
        self._value_columns: list[list[str]] = [[], []]
        if self._critic is not None:
            value = self._critic.example(params, self._next_inputs)
            added += [rows.add({name: value}) for name in ("value", "next_value")]
            self._value_columns = [jax.tree.leaves(columns) for columns in added[-2:]]
        rows.finish(Trajectory(**names, extras=merge_extras("Collector", extras, added)))
        return rows

    def _next_inputs(self) -> tuple[Leaves, np.ndarray | None, np.ndarray]:
        return self._obs, self._ids, self._keys.peek()

    def bind(self, params: PyTree, policy: Any = None) -> None:
        """Sets the `params` for `run`, which uses the collector's policy unless one is given."""
        if self._rows is None:
            try:
                self.rows(params)
            except Exception as error:
                if policy is not None:
                    error.add_note(
                        "The collector's own policy defines the fields of a step, so it was also "
                        "called with these params. First call collector.example(params), with the "
                        "params of that policy."
                    )
                raise
        self.policy.bind(params, self._next_inputs, policy)
        if self._critic is not None:
            # A plain call may change `params` in place, and the other function must see that.
            self._critic.bind(params, self._next_inputs, params_may_change=self.policy.is_plain)
            if self._critic.runner.is_plain:
                self.policy.bind(params, self._next_inputs, policy, params_may_change=True)

    def begin(
        self, num_steps: int, between_steps: Callable[[Collected], None] | None = None
    ) -> Collected:
        """Allocates a block of `num_steps` rows, for `run`."""
        assert self._rows is not None
        if self.sender is not None:
            self.sender.begin()
        return Collected(self._rows.empty(num_steps), between_steps, [], [])

    def run(self, collected: Collected) -> Collected:
        """Fills the block. If it raises, the rows that are `complete` still hold whole steps."""
        if self._needs_recovery or self.claim.lost:
            self.recover()
        self._needs_recovery = True
        self._fill(collected)
        self._needs_recovery = False
        return collected

    def count_valid(self, block: np.ndarray) -> int:
        """Counts the valid steps in some rows."""
        assert self._rows is not None
        return int(np.count_nonzero(block[self._rows.valid]))

    @abc.abstractmethod
    def latest_obs(self) -> Leaves:
        """Returns each env's newest observation, `[N, ...]`, in arrays that never change."""

    @abc.abstractmethod
    def _fill(self, collected: Collected) -> None:
        """Writes the rows, and appends the finished episodes and each step's info."""

    def _step_envs(self, action: Leaves) -> StepResult:
        self._in_env = True
        try:
            step = self.source.step(action)
        finally:
            self._in_env = False
        if self.cancelled:
            raise Cancelled
        return step

    def _result_columns(self, step: StepResult) -> tuple[np.ndarray, ...]:
        return (
            *(() if self.sender else step.next_obs),
            step.reward,
            step.terminated,
            step.truncated,
            step.valid,
            *step.optional,
            *(self._infos.read(step.info, step.final_infos) if self._stores_infos else ()),
        )


class LockstepStepper(Stepper):
    """Steps all envs together, so that each step is one row."""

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
        obs, key_data = self._obs, self._keys.take()
        sent = None if sender is None else sender.send(obs)
        shares = sender is not None and sender.serves_policy
        started = policy.start(obs, None, key_data, sent if shares else None)
        self._write_last_step(collected)  # This overlaps with the policy's program.
        action, stored = policy.finish(started)
        if collected.between_steps is not None:
            self._complete_rows(collected)
        values: list[Any] = []
        if critic is not None:  # It runs while the envs step.
            stored += critic_carry.leaves
            values, next_carry = critic(obs, None, key_data, sent if shares else None)
            self._next_values.setdefault(t - 1, values)
        if collected.between_steps is not None:
            collected.between_steps(collected)
        step = self._step_envs(action)
        next_sent = None if sender is None else sender.send_next(step)
        self._unwritten = obs, stored, step, values, (sent, next_sent)
        collected.infos.append(step.info)
        self._obs = step.obs
        if critic is not None:
            critic_carry.set(None, next_carry)
            # `next_value` needs a call of its own only where it is not the next step's `value`.
            differs = step.obs is not step.next_obs or (next_carry and step.restarts.any())
            if differs or t == len(collected.block) - 1:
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
        # `values` also fills the `next_value` columns, until `_complete_rows` replaces it.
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
        """Fills in `next_value` for the written rows, as far as it is known."""
        if self._critic is None:
            collected.complete = self._written
            return
        assert self._rows is not None
        while (t := collected.complete) < self._written and t in self._next_values:
            for name, leaf in zip(self._value_columns[1], self._next_values.pop(t), strict=True):
                collected.block[name][t] = self._rows.rounded(int(name), leaf)
            collected.complete += 1


class StaggeredStepper(Stepper):
    """Steps an asynchronous pool, which returns a different subset of its envs each time.

    Each env fills its own column of the block, until one column is full.
    """

    def _begin(self, start: ResetResult, fresh: bool) -> None:
        num_envs = self.source.num_envs
        if fresh:
            self._latest = [np.zeros((num_envs, *x.shape[1:]), x.dtype) for x in start.obs]
            self._update_latest(start.obs, start.ids)
        self._has_pending = np.zeros(num_envs, bool)
        self._pending: Leaves = []
        self._obs_is_current = fresh  # After an error, the latest observations may be stale.
        super()._begin(start, fresh)

    def latest_obs(self) -> Leaves:
        return [leaf.copy() for leaf in self._latest]

    def _update_latest(self, obs: Leaves, ids: Any) -> None:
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
            step = self._act_and_step()
            ids: Any = step.ids
            # A result with no pending action is an env's first observation, or follows an error.
            valid = step.valid & self._has_pending[ids]
            step = step._replace(valid=valid, restarts=step.restarts | ~valid)
            pending = [leaf[ids] for leaf in self._pending]
            split = len(pending) - len(self._value_columns[0])
            row = [*pending[:split], *self._result_columns(step), *pending[split:]]
            if self._critic is not None:
                row += self._critic(step.next_obs, ids, self._keys.peek())[0]
            envs = ids[step.valid]
            for i, (column, leaf) in enumerate(zip(columns, row, strict=True)):
                column[filled[envs], envs] = self._rows.rounded(i, leaf)[step.valid]
            filled[envs] += 1
            self._tally.add(step, collected.episodes)
            collected.infos.append(step.info)
            self._obs, self._ids = step.obs, ids
            self._update_latest(step.obs, ids)
            starting = np.zeros_like(self._first)
            self._first[ids] = starting[ids] = step.restarts
            for carry in self._carries:
                carry.restart(starting)

    def _act_and_step(self) -> StepResult:
        """Acts in the envs of the latest result, and keeps their obs and action until the next."""
        obs, ids, key_data = self._obs, self._ids, self._keys.take()
        action, stored = self.policy.finish(self.policy.start(obs, ids, key_data))
        pending: list[Any] = [*obs, self._first[ids], *stored]
        if self._critic is not None:
            values, carry = self._critic(obs, ids, key_data)
            pending += [*self._critic.carry.get(ids), *values]
        step = self._step_envs(action)
        if self._critic is not None:
            self._critic.carry.set(ids, carry)
        if not self._pending:
            self._pending = [np.zeros((len(self._first), *x.shape[1:]), x.dtype) for x in pending]
        for kept, leaf in zip(self._pending, pending, strict=True):
            kept[ids] = leaf
        self._has_pending[ids] = self._obs_is_current
        self._obs_is_current = True
        return step


def make_stepper(
    source: EnvSource, claim: Claim, settings: StepperSettings, seed: int | None, first_env: int
) -> Stepper:
    """Resets the envs, and returns the loop that suits them."""
    kind = LockstepStepper if source.batch_size == source.num_envs else StaggeredStepper
    return kind(source, claim, settings, seed, first_env)
