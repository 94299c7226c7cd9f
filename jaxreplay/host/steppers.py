"""The loops that step envs and fill a block of rows, all on the host."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay.host.blocks import BlockLayout
from jaxreplay.host.envs.base import EnvSource, ResetResult, StepResult
from jaxreplay.host.episodes import Episode, EpisodeTally
from jaxreplay.host.infos import InfoColumns, InfoKeys
from jaxreplay.host.networks import Carry, Critic, Policy, key_stream
from jaxreplay.host.spaces import Leaves, describe
from jaxreplay.records import PyTree, Trajectory
from jaxreplay.validation.settings import check_int


class StepperSettings(NamedTuple):
    """The arguments of `Collector` that say what to compute at each step."""

    policy: Any
    critic: Any = None
    carry: PyTree = None
    critic_carry: PyTree = None
    info_keys: InfoKeys = ()


def make_stepper(
    source: EnvSource, settings: StepperSettings, seed: int | None, first_env: int
) -> Stepper:
    """Resets the envs, and returns the loop that suits them."""
    kind = LockstepStepper if source.batch_size == source.num_envs else StaggeredStepper
    return kind(source, settings, seed, first_env)


class Stepper(abc.ABC):
    """What both loops share.

    A row lists what is known before the envs step (`obs`, `first`, what the policy stores, the
    critic's carry), then their answer, then the critic's `value` and `next_value`.
    """

    def __init__(
        self, source: EnvSource, settings: StepperSettings, seed: int | None, first_env: int
    ):
        if settings.critic is None and settings.critic_carry is not None:
            raise ValueError("Collector: critic_carry is given, but no critic. Pass critic= too.")
        self.source, self._first_env = source, first_env
        self._carries = (
            Carry(settings.carry, source.num_envs, "carry"),
            Carry(settings.critic_carry, source.num_envs, "critic_carry"),
        )
        self._keys = key_stream(None, first_env)
        start = self.reset(seed)
        self._policy = Policy(settings.policy, source.obs, source.action, self._carries[0])
        self._critic = None
        if settings.critic is not None:
            self._critic = Critic(settings.critic, source.obs, self._carries[1])
        self._infos = InfoColumns(settings.info_keys, start.info, source.batch_size, source.agents)
        self._stores_infos = bool(settings.info_keys)
        self._rows: BlockLayout | None = None

    def reset(self, seed: int | None) -> ResetResult:
        """Starts new episodes. A seed also restarts the policy's keys."""
        if seed is not None:
            seed = check_int("Collector", "seed", seed, minimum=0)
        self.source.check_reset()
        self._broken = True
        start = self.source.reset(None if seed is None else seed + self._first_env)
        if seed is not None:
            self._keys = key_stream(seed, self._first_env)
        self._begin(start, fresh=True)
        return start

    def _begin(self, start: ResetResult, fresh: bool) -> None:
        self._obs, self._ids = start.obs, start.ids
        self._first = np.ones(self.source.num_envs, bool)
        self._tally = EpisodeTally(self.source.num_envs, self.source.reward_shape, fresh)
        for carry in self._carries:
            carry.restart(self._first)
        self._broken = False

    def recover(self) -> None:
        """After an error, cuts every env's episode, so that no step spans what was lost."""
        if self._broken:
            start = self.source.recover()
            self._begin(start, fresh=start.ids is None)

    def abandon(self) -> None:
        """Says that the last result was lost."""
        self._broken = True

    def rows(self, params: PyTree) -> BlockLayout:
        """The layout of a block. The first call checks the policy and the critic."""
        if self._rows is None:
            self._rows = self._lay_out(params)
        return self._rows

    def _lay_out(self, params: PyTree) -> BlockLayout:
        source, rows, flag = self.source, BlockLayout(self.source.num_envs), np.zeros((), bool)
        obs = source.obs.treedef.unflatten([leaf[0, ...] for leaf in self._obs])
        action, extras = self._policy.examples(params, self._obs, self._ids)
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
            value = self._critic.example(params, self._obs, self._ids)
            added += [rows.add({name: value}) for name in ("value", "next_value")]
            self._value_columns = [jax.tree.leaves(columns) for columns in added[-2:]]
        rows.finish(Trajectory(**names, extras=_merge_extras(extras, added)))
        return rows

    def run(self, params: PyTree, num_steps: int) -> tuple[np.ndarray, int, list[Episode], Any]:
        """A new block of `num_steps` rows, its count of valid steps, its episodes and its infos."""
        block = (self._rows or self.rows(params)).empty(num_steps)
        if self._broken:
            self.recover()
        episodes: list[Episode] = []
        infos: list[Any] = []
        before = self._tally.num_steps
        self._broken = True
        self._fill(block, params, episodes, infos)
        self._broken = False
        return block, self._tally.num_steps - before, episodes, infos

    @abc.abstractmethod
    def latest_obs(self) -> Leaves:
        """Each env's newest observation, `[N, ...]`. Nobody writes these arrays again."""

    @abc.abstractmethod
    def _fill(self, block: np.ndarray, params: PyTree, episodes: list[Any], infos: Any) -> None:
        """Writes the rows, and appends the episodes that end and the infos that come."""

    def _result_columns(self, step: StepResult) -> tuple[np.ndarray, ...]:
        return (
            *step.next_obs,
            step.reward,
            step.terminated,
            step.truncated,
            step.valid,
            *step.optional,
            *(self._infos.read(step.info) if self._stores_infos else ()),
        )


class LockstepStepper(Stepper):
    """All envs step together, so each step is one row."""

    def latest_obs(self) -> Leaves:
        return self._obs

    def _fill(self, block: np.ndarray, params: PyTree, episodes: list[Any], infos: Any) -> None:
        policy, critic, source = self._policy, self._critic, self.source
        carry, critic_carry = self._carries
        next_values: dict[int, list[jax.Array]] = {}
        values: list[Any] = []
        last = None
        for t in range(len(block)):
            obs = self._obs
            started = policy.start(params, obs, None, next(self._keys))
            if last is not None:  # The books are kept while the policy runs.
                self._record(block, episodes, *last)
            action, stored = policy.finish(started)
            if critic is not None:
                stored += critic_carry.leaves
                values, advanced = critic(params, obs, None)  # It runs while the envs step.
            step = source.step(action)
            last = t, obs, stored, step, values
            infos.append(step.info)
            self._obs = step.obs
            if critic is not None:
                critic_carry.set(None, advanced)
                # Otherwise the next step's value is the same number, and comes for free.
                cut = step.obs is not step.next_obs or (advanced and step.restarts.any())
                if cut or t == len(block) - 1:
                    next_values[t] = critic(params, step.next_obs, None)[0]
            if carry.leaves or critic_carry.leaves:
                carry.restart(step.restarts)
                critic_carry.restart(step.restarts)
        assert last is not None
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
    ) -> None:
        # The values stand in for the next values too, until those are known.
        block[t] = (
            *obs,
            self._first & step.valid,
            *stored,
            *self._result_columns(step),
            *values,
            *values,
        )
        self._first = step.restarts
        self._tally.add(step, episodes)

    def _fill_next_values(self, block: np.ndarray, next_values: dict[int, Any]) -> None:
        for i, (value, next_value) in enumerate(zip(*self._value_columns, strict=True)):
            block[next_value][:-1] = block[value][1:]
            for t, leaves in next_values.items():
                block[next_value][t] = leaves[i]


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

    def _fill(self, block: np.ndarray, params: PyTree, episodes: list[Any], infos: Any) -> None:
        columns = [block[name] for name in block.dtype.names or ()]
        filled = np.zeros(self.source.num_envs, np.intp)
        while filled.max() < len(block):
            step = self._exchange(params)
            ids: Any = step.ids
            # An answer with no question is an env's first observation, or follows an error.
            valid = step.valid & self._waiting[ids]
            step = step._replace(valid=valid, restarts=step.restarts | ~valid)
            asked = [leaf[ids] for leaf in self._asked]
            split = len(asked) - len(self._value_columns[0])
            row = [*asked[:split], *self._result_columns(step), *asked[split:]]
            if self._critic is not None:
                row += self._critic(params, step.next_obs, ids)[0]
            envs = ids[step.valid]
            for column, leaf in zip(columns, row, strict=True):
                column[filled[envs], envs] = np.asarray(leaf)[step.valid]
            filled[envs] += 1
            self._tally.add(step, episodes)
            infos.append(step.info)
            self._obs, self._ids = step.obs, ids
            self._note_obs(step.obs, ids)
            starting = np.zeros_like(self._first)
            self._first[ids] = starting[ids] = step.restarts
            for carry in self._carries:
                carry.restart(starting)

    def _exchange(self, params: PyTree) -> StepResult:
        """Acts in the envs that answered last, and keeps each obs and action until its result."""
        obs, ids = self._obs, self._ids
        action, stored = self._policy.finish(self._policy.start(params, obs, ids, next(self._keys)))
        asked: list[Any] = [*obs, self._first[ids], *stored]
        if self._critic is not None:
            values, carry = self._critic(params, obs, ids)
            asked += [*self._critic.carry.get(ids), *values]
        step = self.source.step(action)
        if self._critic is not None:
            self._critic.carry.set(ids, carry)
        if not self._asked:
            self._asked = [np.zeros((len(self._first), *x.shape[1:]), x.dtype) for x in asked]
        for kept, leaf in zip(self._asked, asked, strict=True):
            kept[ids] = leaf
        self._waiting[ids] = self._sure
        self._sure = True
        return step


def _merge_extras(extras: PyTree, added: list[dict[str, Any]]) -> PyTree:
    """The policy's extras, with those that the collector adds."""
    additions = [item for part in added for item in part.items()]
    if not additions:
        return extras
    if not isinstance(extras, Mapping) and jax.tree.leaves(extras):
        raise TypeError(
            f"Collector: the policy's extras are {describe(extras)}, but must be a dict or None "
            f"for {[key for key, _ in additions]} to be added. Return {{'name': extras}}."
        )
    merged = dict(extras) if isinstance(extras, Mapping) else {}
    for key, names in additions:
        if key in merged:
            raise ValueError(
                f"Collector: extras[{key!r}] would be filled twice: the policy, the carries, the "
                "critic and info_keys all share one dict. Use another name in the policy."
            )
        merged[key] = names
    return merged
