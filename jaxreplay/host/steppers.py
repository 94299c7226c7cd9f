"""The loops that step envs and fill a block of rows, all on the host."""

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
        return_: The plain sum of its rewards: a float, or an array shaped like one reward.
        length: Its number of steps.
        env: The env that it ran in, counted within the collector.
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
    """The running sums of each env's open episode. Unless `fresh`, those began earlier."""

    def __init__(self, num_envs: int, reward_shape: tuple[int, ...], fresh: bool):
        self.num_steps = 0
        self._returns = np.zeros((num_envs, *reward_shape))
        self._lengths = np.zeros(num_envs, np.int64)
        self._partial = set() if fresh else set(range(num_envs))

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
        # Undoing the few steps that are not valid is quicker than masking all the others.
        for row in step.restarts.nonzero()[0].tolist():
            env = row if ids is None else ids.item(row)
            if not step.valid[row]:
                self.num_steps -= 1
            elif env not in self._partial:
                total = returns.item(env) if returns.ndim == 1 else returns[env].copy()
                if (info := step.final_infos.get(row)) is None:
                    info = env_info(step.info, row, len(step.valid)) if step.info else {}
                ended.append(Episode(total, lengths.item(env), env, info))
            if self._partial and (step.terminated[row] or step.truncated[row]):
                self._partial.discard(env)
            returns[env] = lengths[env] = 0


class StepperSettings(NamedTuple):
    """What to compute at each step, and how."""

    policy: Any
    critic: Any = None
    carry: PyTree = None
    critic_carry: PyTree = None
    info_keys: InfoKeys = ()
    jit: bool = False
    inline: bool = True
    """Without `jit`: whether to inline the functions that the user has jitted."""
    sender: ObsSender | None = None
    """For large observations, if the steps go to one device."""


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
    """Ends the call under way, once another thread has set `Stepper.cancelled`."""


class Stepper(abc.ABC):
    """Steps envs with a policy, and fills a block of rows.

    A row lists what is known before the envs step (`obs`, `first`, what the policy stores, the
    critic's carry), then their answer, then the critic's `value` and `next_value`.

    Attributes:
        seed: The latest seed that the envs and the keys were given.
        sender: If there is one, it has the observations, and a row leaves them out.
        cancelled: Set by another thread, to have no further step taken.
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
                "Collector: this asynchronous pool has steps under way, so it cannot be reset "
                "again. Build a new pool, or one whose batch_size equals its num_envs."
            )
        self.claim.take()
        self._broken = True
        start = self.source.reset(None if seed is None else seed + self._first_env)
        if seed is not None:
            self.seed, self._keys = seed, KeyStream(seed, self._first_env)
        self._begin(start, fresh=True)
        return start

    def resume(self, seed: int) -> None:
        """Like `reset`, but a pool that cannot be reset plays on, with its episodes cut."""
        if self.source.can_reset():
            self.reset(seed)
        else:
            self.seed, self._keys = seed, KeyStream(seed, self._first_env)
            self._broken |= self._tally.num_steps > 0

    def _begin(self, start: ResetResult, fresh: bool) -> None:
        self._obs, self._ids = start.obs, start.ids
        self._first = np.ones(self.source.num_envs, bool)
        self._tally = EpisodeTally(self.source.num_envs, self.source.reward_shape, fresh)
        for carry in self._carries:
            carry.restart(self._first)
        self._broken = False

    def recover(self) -> None:
        """Cuts every env's episode after an error, or if someone else has stepped the envs."""
        if self.claim.lost:
            # They may have been seeded as well, each time with the same seed.
            self.reset(following_seed(self.seed))
        elif self._broken:
            start = self.source.recover()
            self._begin(start, fresh=start.ids is None)

    def may_hang(self) -> bool:
        """Whether the step under way may be in the user's Python, and not in XLA."""
        critic = self._critic
        is_compiled = self.policy.main.is_compiled and (not critic or critic.runner.is_compiled)
        return self._in_env or not is_compiled

    def env_seeds(self) -> range:
        """The seeds that the envs were given, if those are known."""
        first = self.source.fixed_seed()
        if first is None and self.seed is not None:
            first = self.seed + self._first_env
        return range(0) if first is None else range(first, first + self.source.num_envs)

    def abandon(self) -> None:
        """Says that the last result was lost."""
        self._broken = True

    def rows(self, params: PyTree) -> BlockLayout:
        """The layout of a block. The first call checks the policy and the critic."""
        if self._rows is None:
            self.recover()
            self._rows = self._lay_out(params)
        return self._rows

    def example(self, params: PyTree) -> Transition:
        """Zeros for one step of one env."""
        return self.rows(params).example().replace(obs=self._zero_obs(), next_obs=self._zero_obs())

    def _zero_obs(self) -> PyTree:
        return self.source.obs.treedef.unflatten([np.zeros_like(x[0, ...]) for x in self._obs])

    def _lay_out(self, params: PyTree) -> BlockLayout:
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
        """Says what `run` acts with: `params`, and the collector's policy unless one is given."""
        if self._rows is None:
            try:
                self.rows(params)
            except Exception as error:
                if policy is not None:
                    error.add_note(
                        "The collector's own policy decides what a step holds, so it was given "
                        "these params too. Call collector.example(params) with its own first."
                    )
                raise
        self.policy.bind(params, self._next_inputs, policy)
        if self._critic is not None:
            # If either is called as it is, the other must see what it does to `params`.
            self._critic.bind(params, self._next_inputs, params_may_change=self.policy.is_plain)
            if self._critic.runner.is_plain:
                self.policy.bind(params, self._next_inputs, policy, params_may_change=True)

    def begin(
        self, num_steps: int, between_steps: Callable[[Collected], None] | None = None
    ) -> Collected:
        """A new block of `num_steps` rows, for `run`."""
        assert self._rows is not None
        if self.sender is not None:
            self.sender.begin()
        return Collected(self._rows.empty(num_steps), between_steps, [], [])

    def run(self, collected: Collected) -> Collected:
        """Fills the block. If it raises, the rows that are `complete` still hold whole steps."""
        if self._broken or self.claim.lost:
            self.recover()
        self._broken = True
        self._fill(collected)
        self._broken = False
        return collected

    def count_valid(self, block: np.ndarray) -> int:
        """The valid steps in some rows."""
        assert self._rows is not None
        return int(np.count_nonzero(block[self._rows.valid]))

    @abc.abstractmethod
    def latest_obs(self) -> Leaves:
        """Each env's newest observation, `[N, ...]`. Nobody writes these arrays again."""

    @abc.abstractmethod
    def _fill(self, collected: Collected) -> None:
        """Writes the rows, and appends the episodes that end and the infos that come."""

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


def make_stepper(
    source: EnvSource, claim: Claim, settings: StepperSettings, seed: int | None, first_env: int
) -> Stepper:
    """Resets the envs, and returns the loop that suits them."""
    kind = LockstepStepper if source.batch_size == source.num_envs else StaggeredStepper
    return kind(source, claim, settings, seed, first_env)
