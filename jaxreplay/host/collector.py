"""`Collector`: runs a policy in envs on the host, and transfers their steps to the device."""

from __future__ import annotations

import functools
import itertools
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import jax
import numpy as np

from jaxreplay.backend.devices import allowing_transfers
from jaxreplay.backend.signals import StopsHeld, Uninterrupted
from jaxreplay.buffer import Buffer
from jaxreplay.core.state import State, overwrite_in_place
from jaxreplay.host.envs import adapt
from jaxreplay.host.envs.base import Claim, InfoKeys
from jaxreplay.host.filling import Filler
from jaxreplay.host.placement import Placement
from jaxreplay.host.policy import following_seed
from jaxreplay.host.spaces import Channels
from jaxreplay.host.steppers import Collected, Episode, Stepper, StepperSettings, make_stepper
from jaxreplay.queue import Queue
from jaxreplay.records import PyTree, Trajectory, Transition
from jaxreplay.validation.settings import check_int, describe, require

_STATE_KEYS = {"num_steps", "num_episodes", "seed", "fixed_seed"}


class Collector:
    """Steps envs with a policy, and transfers their steps to the device. *Host.*

    It resets the envs when it is built. If an env or the policy raises, or the user interrupts,
    the next call begins new episodes. `collect` then drops its steps, and `fill` stores them.

    Args:
        envs: A Gymnasium vector env; a pool with `send` and `recv`; or one Gymnasium, dm_env or
            PettingZoo parallel env, or a list of them.
        policy: `policy(params, obs, key) -> (action, extras)`, with leaves `[N, ...]`. With
            `carry`, `policy(params, carry, obs, key) -> (action, extras, carry)`. It is called
            directly, on NumPy observations. For speed, wrap it in `jax.jit` or `nnx.jit`.
        seed: Seeds the policy's keys, and env `i` with `seed + i`. `None` seeds at random.
        critic: `critic(params, obs) -> value`, or with `critic_carry`,
            `critic(params, carry, obs) -> (value, carry)`. It runs while the envs step, and fills
            `extras["value"]` and `extras["next_value"]`, the value of `next_obs`.
        carry: The policy's state at an episode's start: leaves `[N, ...]`, or `[1, ...]` for all
            envs. The one that went into each step is stored as `extras["carry"]`.
        critic_carry: The same for the critic, stored as `extras["critic_carry"]`.
        device: Where the steps go: a `jax.Device`; a list of `D` devices, for leaves of
            `[D, T, N / D, ...]` as `pmap` takes them; or `NamedSharding(mesh, P(axis))` to split
            the envs over a mesh axis. If that spans processes, each passes its own envs, and the
            result is a global array. `"host"` leaves them NumPy arrays.
        info_keys: Keys of each step's info to store in `extras`. That info came with `next_obs`,
            not with `obs`. For keys that a reset's info lacks, pass a dict of the values to store
            when they are missing.
        obs_info_keys: Keys of the info, such as `"action_mask"`, that are part of the observation.
            That becomes `{"observation": obs, key: info[key]}`, for the policy and for storing.
            A dict gives the values for infos that lack them.
        jit: `True` compiles the policy and the critic, so whatever they close over becomes a
            constant. `params` must then be a pytree of arrays, NNX and Equinox modules.
        channels: `"first"` or `"last"` moves the channels of image observations there.
        progress: `True` shows a progress bar; a number is its total of env steps.
        autoreset_mode: For a vector env or a pool that declares none: `"NextStep"`, `"SameStep"`
            or `"Disabled"`, or Gymnasium's `AutoresetMode`. It changes nothing in the envs.

    Attributes:
        num_envs: `N`, the envs of this process.
        agents: The names along a PettingZoo env's agent axis; otherwise `None`.
        num_steps: The valid steps returned or stored so far, over all envs.
        num_episodes: The episodes that have ended so far.
        episodes: The `Episode`s that ended in the last call.
        infos: The infos of the last call, one per time step: a vector env's dict of arrays, or
            else a list of one dict per env.

    Example:
        >>> import gymnasium
        >>> def policy(params, obs, key):
        ...     logits = obs @ params
        ...     return jax.random.categorical(key, logits), {"logits": logits}
        >>> with rp.Collector(gymnasium.make_vec("CartPole-v1", 4), policy, seed=0) as collector:
        ...     steps = collector.collect(jnp.zeros((4, 2)), 8)
        >>> steps.extras["logits"].shape
        (8, 4, 2)
    """

    def __init__(
        self,
        envs: Any,
        policy: Callable[..., Any],
        *,
        seed: int | None = None,
        critic: Callable[..., Any] | None = None,
        carry: PyTree = None,
        critic_carry: PyTree = None,
        device: Any = None,
        info_keys: InfoKeys = (),
        obs_info_keys: InfoKeys = (),
        jit: bool = False,
        channels: Channels = None,
        progress: bool | int = False,
        autoreset_mode: Any = None,
    ):
        self._source = adapt(envs, channels, obs_info_keys, autoreset_mode)
        self.num_envs: int = self._source.num_envs
        self.agents = self._source.agents
        self._placement = Placement(device, self.num_envs)
        settings = StepperSettings(
            policy, critic, carry, critic_carry, info_keys, jit, sender=self._placement.sender()
        )
        first_env = self._placement.first_env
        with allowing_transfers():
            self._stepper = make_stepper(self._source, Claim(envs), settings, seed, first_env)
        self._filler = Filler(self._stepper, self._placement)
        self.num_steps = 0
        self.num_episodes = 0
        self.episodes: list[Episode] = []
        self.infos: list[Any] = []
        self._closed = False
        self._bar = None
        if progress:
            total = None if progress is True else progress
            self._bar = require("tqdm.auto", "progress").tqdm(total=total, unit="step")

    @property
    def policy(self) -> Callable[..., Any]:
        """The policy. One that you assign must return extras that fit those of the first."""
        return self._stepper.policy.main.function

    @policy.setter
    def policy(self, policy: Callable[..., Any]) -> None:
        self._stepper.policy.replace(policy)

    @property
    def obs(self) -> PyTree:
        """The observations that the policy sees next, `[N, ...]`, on the device."""
        if not self._closed:
            with allowing_transfers():
                self._stepper.recover()
        leaves = self._placement.put([x.copy() for x in self._stepper.latest_obs()], False)
        return self._source.obs.treedef.unflatten(leaves)

    def example(self, params: PyTree) -> Transition:
        """Returns zeros like one step of one env, for `Buffer.init`. No env is stepped.

        It calls the policy, and the first step takes that action if `params` has not changed.

        Example:
            >>> import gymnasium
            >>> push_left = lambda params, obs, key: (jnp.zeros(len(obs), int), None)
            >>> rp.Collector(gymnasium.make("CartPole-v1"), push_left).example(None).obs.shape
            (4,)
        """
        with allowing_transfers():
            return self._placement.locally(self._stepper.example, params)

    def collect(
        self, params: PyTree, num_steps: int, *, policy: Callable[..., Any] | None = None
    ) -> Trajectory:
        """Steps each env `num_steps` times, from where the last call stopped.

        Args:
            params: The parameters of the policy and the critic.
            num_steps: `T`.
            policy: Another policy for this call, as for a warm-up. Extras that it lacks are zeros.
                If it takes no carry, the carry stays unchanged.

        Returns:
            A `Trajectory` of `[num_steps, N, ...]`. A step that only reset an env is not `valid`.
            An asynchronous pool runs until its fastest env has `num_steps`; the other envs'
            columns end in zeros that are not `valid`.
        """
        if type(num_steps) is not int or num_steps < 1:  # Skips a call on the fast path.
            num_steps = check_int("collect", "num_steps", num_steps)
        return self._collect(params, num_steps, policy, time_axis=True)

    def steps(
        self,
        params: PyTree,
        max_steps: int | None = None,
        *,
        policy: Callable[..., Any] | None = None,
    ) -> Iterator[Trajectory]:
        """Yields one step of all envs at a time, with leaves `[N, ...]`, ready for `Buffer.add`.

        Args:
            params: The policy's parameters, or a function that returns the latest ones.
            max_steps: How many times to yield. `None` never stops.
            policy: As for `collect`.
        """
        if max_steps is not None:
            check_int("steps", "max_steps", max_steps, minimum=0)
        # Not `callable`: a network module is callable too.
        latest = isinstance(params, types.FunctionType | types.MethodType) or (
            isinstance(params, functools.partial) and not isinstance(params, jax.tree_util.Partial)
        )
        counter = itertools.count() if max_steps is None else range(max_steps)
        return (
            self._collect(params() if latest else params, 1, policy, time_axis=False)
            for _ in counter
        )

    def fill(
        self,
        buffer: Buffer | Queue,
        state: State,
        params: PyTree,
        num_steps: int,
        *,
        policy: Callable[..., Any] | None = None,
    ) -> State:
        """Collects and stores steps: a faster `buffer.extend(state, collect(params, num_steps))`.

        If an env or the policy raises, or the user interrupts, the steps so far are stored, and
        the `state` that was passed stays usable and holds them. With `donate=False`, that state
        never changes, and they are dropped.

        Args:
            buffer: A `Buffer` with the collector's number of envs, or a `Queue` with room for
                `num_steps` in each.
            state: Donated.
            params: As for `collect`, as are `num_steps` and `policy`.

        Example:
            >>> import gymnasium
            >>> envs, buffer = gymnasium.make_vec("CartPole-v1", 4), rp.Buffer(1000, num_envs=4)
            >>> collector = rp.Collector(envs, rp.random_policy(envs.single_action_space), seed=0)
            >>> state = collector.fill(buffer, buffer.init(collector.example(None)), None, 5)
            >>> int(buffer.size(state))
            20
        """
        if type(num_steps) is not int or num_steps < 1:
            num_steps = check_int("fill", "num_steps", num_steps)
        self._check_open()
        filler, filled = self._filler, None
        try:
            with allowing_transfers():
                self._placement.locally(self._stepper.bind, params, policy)
                filler.begin(buffer, state, params, num_steps)
                with StopsHeld() as interrupts:
                    self._fill(num_steps, interrupts, buffer.donate)
            filled, filler.state = filler.state, None
            return filled
        except BaseException:
            latest, filler.state = filler.state if filled is None else filled, None
            if latest is not None and buffer.donate:
                overwrite_in_place(state, latest)
            raise

    def _fill(self, num_steps: int, interrupts: StopsHeld, keeps_part: bool) -> None:
        filler, stepper = self._filler, self._stepper

        def between_steps(collected: Collected) -> None:
            interrupts.deliver()
            filler.add_so_far(collected)

        collected = stepper.begin(num_steps, between_steps)
        try:
            self._placement.locally(lambda _: stepper.run(collected), None)
        except BaseException:
            if keeps_part:
                self._store(collected)
            raise
        self._store(collected)

    def _store(self, collected: Collected) -> None:
        with Uninterrupted():
            try:
                self._filler.add_rest(collected)
            except BaseException:
                self._stepper.abandon()
                raise
            finally:
                self._count(collected, self._filler.stored)

    def _collect(self, params: PyTree, num_steps: int, policy: Any, time_axis: bool) -> Trajectory:
        self._check_open()
        placement, stepper = self._placement, self._stepper
        with allowing_transfers():
            collected = placement.locally(self._run, params, num_steps, policy)
            try:
                steps = placement.trajectory(
                    stepper, stepper.rows(params), collected.block, time_axis
                )
                self._count(collected, num_steps)
            except BaseException:
                stepper.abandon()
                raise
        return steps

    def _run(self, params: PyTree, num_steps: int, policy: Any) -> Collected:
        self._stepper.bind(params, policy)
        return self._stepper.run(self._stepper.begin(num_steps))

    def _count(self, collected: Collected, num_rows: int) -> None:
        count, episodes = self._stepper.count_valid(collected.block[:num_rows]), collected.episodes
        if self._bar is not None:
            self._show_progress(count, episodes)
        self.episodes, self.infos = episodes, collected.infos
        self.num_steps += count
        self.num_episodes += len(episodes)

    def _show_progress(self, num_steps: int, episodes: list[Episode]) -> None:
        bar: Any = self._bar
        if episodes:
            mean = np.mean([episode.return_ for episode in episodes])
            bar.set_postfix_str(f"return={mean:.4g}", refresh=False)
        bar.update(num_steps if bar.total is None else min(num_steps, bar.total - bar.n))

    def reset(self, seed: int | None = None) -> None:
        """Abandons the unfinished episodes and starts new ones. The counters continue.

        Args:
            seed: Seeds the envs and the policy's keys again, as when the collector is built.
        """
        self._check_open()
        with allowing_transfers():
            self._stepper.reset(seed)
        self.episodes, self.infos = [], []

    def get_state(self) -> dict[str, int | None]:
        """Returns what `set_state` needs to resume this run: a JSON-serialisable dict of numbers.

        It holds the counters, and under `"seed"` a seed that the run has not used. It does not hold
        the envs' unfinished episodes.

        Example:
            >>> import gymnasium, json
            >>> def make():
            ...     envs = gymnasium.make_vec("CartPole-v1", 2)
            ...     return rp.Collector(envs, rp.random_policy(envs.single_action_space), seed=0)
            >>> before, after = make(), make()
            >>> _ = before.collect(None, 4)
            >>> after.set_state(json.loads(json.dumps(before.get_state())))
            >>> after.num_steps
            8
        """
        return {
            "num_steps": self.num_steps,
            "num_episodes": self.num_episodes,
            "seed": following_seed(self._stepper.seed),
            "fixed_seed": self._source.fixed_seed(),
        }

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Resumes from `get_state`: the counters continue, and new episodes begin with new seeds.

        envpool, dm_env and an asynchronous pool cannot be seeded again. Build those, and their
        collector, with `seed=state["seed"]`. A pool that has the saved run's seed is refused.

        Example:
            >>> import gymnasium
            >>> env = gymnasium.make("CartPole-v1")
            >>> collector = rp.Collector(env, rp.random_policy(env.action_space), seed=0)
            >>> collector.set_state(collector.get_state() | {"num_steps": 100})
            >>> bool(collector.collect(None, 1).first[0, 0]), collector.num_steps
            (True, 101)
        """
        self._check_open()
        if not isinstance(state, Mapping) or state.keys() != _STATE_KEYS:
            raise TypeError(
                f"set_state: state is {describe(state)}, but must be what get_state() returned: "
                f"a dict with keys {sorted(_STATE_KEYS)}."
            )
        num_steps, num_episodes, seed = (
            check_int("set_state", f"state[{key!r}]", state[key], minimum=0)
            for key in ("num_steps", "num_episodes", "seed")
        )
        fixed_seed = self._source.fixed_seed()
        if self.num_steps == 0 and fixed_seed is not None and fixed_seed == state["fixed_seed"]:
            raise ValueError(
                "set_state: these envs cannot be seeded again, and have the seed of the saved run, "
                "so they would repeat its first episodes. Build the envs and the collector with "
                "seed=state['seed']."
            )
        with allowing_transfers():
            self._stepper.resume(seed)
        self.num_steps, self.num_episodes = num_steps, num_episodes
        self.episodes, self.infos = [], []
        if self._bar is not None:
            self._show_progress(num_steps - self._bar.n, [])

    def close(self) -> None:
        """Closes the envs and the progress bar. Closing again does nothing."""
        if not self._closed:
            self._closed = True
            if self._bar is not None:
                self._bar.close()
            self._source.close()

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("Collector: this collector and its envs are closed. Build new ones.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def stepper_of(collector: Collector) -> Stepper:
    """Returns a collector's stepper, for `Actors` to watch and stop."""
    return collector._stepper  # noqa: SLF001
