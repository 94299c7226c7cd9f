"""`Actors`: collectors that step their envs in the background, while the learner trains."""

from __future__ import annotations

import atexit
import contextlib
import functools
import itertools
import math
import queue
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from jaxreplay.backend.devices import allowing_transfers
from jaxreplay.host.collector import Collector
from jaxreplay.host.local_actor import CLOSE_TIMEOUT, Actor, Envs, LocalActor, Versioned
from jaxreplay.host.params_copies import ParamsCopies
from jaxreplay.host.ray_collector import RayCollector, actor_of
from jaxreplay.host.steppers import Cancelled, Episode
from jaxreplay.records import PyTree, Trajectory, Transition
from jaxreplay.validation.settings import check_int


class Delivery(NamedTuple):
    """The steps that one actor collected in one rollout.

    Attributes:
        steps: A `Trajectory` of `[T, n, ...]`, for that actor's `n` envs.
        env_ids: `[n]` int32. Those envs, numbered across all actors, for `extend(env_ids=...)`.
        episodes: The `Episode`s that ended, with `env` numbered the same way.
        num_steps: How many of the steps are `valid`.
        version: How many times `set_params` had been called when the rollout began.

    Example:
        >>> import gymnasium
        >>> policy = lambda params, obs, key: (jnp.zeros(len(obs), int), None)
        >>> collector = rp.Collector(gymnasium.make_vec("CartPole-v1", 2), policy, seed=0)
        >>> buffer = rp.Buffer(100, num_envs=2)
        >>> with rp.Actors([collector], None, num_steps=4) as actors:
        ...     state, delivery = buffer.init(actors.example()), actors.get()
        >>> buffer.sizes(buffer.extend(state, delivery.steps, env_ids=delivery.env_ids)).tolist()
        [4, 4]
    """

    steps: Trajectory
    env_ids: np.ndarray
    episodes: list[Episode]
    num_steps: int
    version: int


class Actors:
    """Runs each collector on a thread, and delivers their steps to one learner thread. *Host.*

    The threads start at once. Every step is delivered once, and each env's in order. If an actor
    raises, the learner gets that exception after the deliveries that came before it.

    Args:
        collectors: A `Collector` or a `RayCollector` per actor, each with envs of its own. Env `i`
            is seeded with `seed + i`, and two envs may not get the same seed. `close` closes the
            collectors.
        params: The policy's first parameters.
        num_steps: The time steps in each delivery.
        queue_size: How many deliveries of each actor may be queued or in progress. An actor that
            reaches this pauses, which bounds both memory and how stale its steps are.
        samples_per_insert: How many samples the learner takes per step that it receives.
            `before_sampling` enforces it.
        min_steps: The steps that `before_sampling` delivers before the first sample. They do
            not count towards `samples_per_insert`.

    Attributes:
        num_envs: The envs of all actors, for the buffer's `num_envs`.
        num_steps: The valid steps delivered so far.
        num_samples: The samples reported to `before_sampling` so far.

    Example:
        >>> import gymnasium
        >>> policy = lambda params, obs, key: (jax.random.categorical(key, obs @ params), None)
        >>> collectors = [
        ...     rp.Collector(gymnasium.make_vec("CartPole-v1", 4), policy, seed=4 * i)
        ...     for i in range(2)
        ... ]
        >>> with rp.Actors(collectors, jnp.zeros((4, 2)), num_steps=16) as actors:
        ...     delivery = actors.get()
        ...     actors.set_params(jnp.ones((4, 2)))
        >>> delivery.steps.reward.shape, delivery.env_ids.shape
        ((16, 4), (4,))
    """

    def __init__(
        self,
        collectors: Sequence[Collector | RayCollector],
        params: PyTree,
        num_steps: int,
        *,
        queue_size: int = 2,
        samples_per_insert: float | None = None,
        min_steps: int = 1,
    ):
        self._actors = _actors_for(collectors)
        check_int("Actors", "num_steps", num_steps)
        check_int("Actors", "queue_size", queue_size)
        check_int("Actors", "min_steps", min_steps, minimum=0)
        if samples_per_insert is not None and not 0 < samples_per_insert < math.inf:
            raise ValueError(
                f"Actors: samples_per_insert is {samples_per_insert!r}, but must be a positive "
                "number, or None for no limit."
            )
        self._samples_per_insert, self._min_steps = samples_per_insert, min_steps
        self._publish(params, version=0)
        # This checks each policy here, where the error is easiest to read.
        self._example, *_ = (
            actor.example(own) for actor, own in zip(self._actors, self._published[0], strict=True)
        )
        bounds = np.cumsum([0, *(actor.envs().num_envs for actor in self._actors)])
        self.num_envs = int(bounds[-1])
        self.num_steps = 0
        self.num_samples = 0

        # One queue for all actors, but each has its own slots, so that none is starved.
        self._deliveries: queue.SimpleQueue[tuple[int, Delivery] | None] = queue.SimpleQueue()
        self._free_slots = [threading.Semaphore(queue_size) for _ in self._actors]
        self._stopping = threading.Event()
        self._error: BaseException | None = None
        self._error_raised = self._closed = False
        self._threads = [
            threading.Thread(
                target=self._run_actor,
                args=(i, range(bounds[i], bounds[i + 1]), num_steps),
                name=f"jaxreplay-actor-{i}",
                daemon=True,
            )
            for i in range(len(self._actors))
        ]
        # A thread that is inside XLA when Python exits aborts the process.
        atexit.register(self.close)
        for actor, thread in zip(self._actors, self._threads, strict=True):
            actor.claim_envs()
            thread.start()

    def _publish(self, params: PyTree, version: int) -> None:
        copies, first_seed = ParamsCopies(params), version * len(self._actors)
        with allowing_transfers():
            own = [actor.own_params(copies, first_seed + i) for i, actor in enumerate(self._actors)]
        self._published: tuple[list[Any], int] = own, version

    def _take_slot(self, actor: int, wait: bool) -> Versioned | None:
        """Returns the params for an actor's next rollout, or None if its queue is full."""
        has_slot = self._free_slots[actor].acquire(blocking=wait)
        if self._stopping.is_set():
            raise Cancelled
        params, version = self._published
        return Versioned(params[actor], version) if has_slot else None

    def _run_actor(self, actor: int, envs: range, num_steps: int) -> None:
        take_slot = functools.partial(self._take_slot, actor)
        try:
            for rollout, version in self._actors[actor].rollouts(take_slot, num_steps):
                env_ids = np.array(envs, np.int32)
                episodes = [e._replace(env=envs[e.env]) for e in rollout.episodes]
                delivery = Delivery(rollout.steps, env_ids, episodes, rollout.num_steps, version)
                self._deliveries.put((actor, delivery))
        except Cancelled:
            pass
        except BaseException as error:
            error.add_note(f"Raised in actor {actor}.")
            self._error = self._error or error
            self._stop()

    def _stop(self) -> None:
        self._stopping.set()
        self._deliveries.put(None)
        for slots in self._free_slots:
            slots.release()

    def example(self) -> Transition:
        """Returns zeros like one step of one env, for `Buffer.init` or `Queue.init`."""
        return self._example

    def set_params(self, params: PyTree) -> None:
        """Gives the actors a copy of `params`, which each uses from its next rollout on."""
        self._publish(params, self._published[1] + 1)

    def get(self, timeout: float | None = None) -> Delivery:
        """Returns the oldest delivery, and waits for one if there is none.

        It raises `TimeoutError` after `timeout` seconds.
        """
        item = None
        if not (self._closed or self._error_raised):
            try:
                item = self._deliveries.get(timeout=timeout)
            except queue.Empty:
                raise TimeoutError(f"get: no actor delivered within {timeout} s.") from None
        if item is None:
            if self._closed or self._error is None:
                raise RuntimeError("Actors: these actors are closed. Build new ones.")
            self._error_raised = True
            raise self._error
        actor, delivery = item
        self._free_slots[actor].release()
        self.num_steps += delivery.num_steps
        return delivery

    def __iter__(self) -> Iterator[Delivery]:
        """Calls `get` until the actors are closed."""
        while not self._closed:
            yield self.get()

    def before_sampling(self, num_samples: int) -> Iterator[Delivery]:
        """Yields the deliveries to store before the learner takes `num_samples` more samples.

        With `samples_per_insert`, they are just enough to keep that ratio: a fast learner waits
        here, and fast actors wait at the full queue. Without it, they are those that are ready.

        Example:
            >>> import gymnasium
            >>> policy = lambda params, obs, key: (jnp.zeros(len(obs), int), None)
            >>> collector = rp.Collector(gymnasium.make_vec("CartPole-v1", 2), policy, seed=0)
            >>> with rp.Actors([collector], None, num_steps=2, samples_per_insert=4) as actors:
            ...     sum(delivery.num_steps for delivery in actors.before_sampling(28))
            8
        """
        check_int("before_sampling", "num_samples", num_samples, minimum=0)
        needed: float = self._min_steps
        if self._samples_per_insert is None:
            for _ in range(self._deliveries.qsize()):
                yield self.get()
        else:
            needed += (self.num_samples + num_samples) / self._samples_per_insert
        while self.num_steps < needed:
            yield self.get()
        self.num_samples += num_samples

    def close(self) -> None:
        """Stops each actor after its step, drops queued deliveries, and closes the collectors.

        An actor whose step has not returned after 3 seconds is abandoned, with a warning.
        """
        if self._closed:
            return
        self._closed = True
        self._stop()
        for actor in self._actors:
            actor.cancel()
        deadline = time.monotonic() + CLOSE_TIMEOUT
        hung = [i for i in range(len(self._threads)) if not self._join(i, deadline)]
        atexit.unregister(self.close)
        self._deliveries = queue.SimpleQueue()
        with contextlib.ExitStack() as stack:  # All of them, even if one raises.
            for i, actor in enumerate(self._actors):
                stack.callback(actor.abort if i in hung else actor.close)
        if hung:
            message = f"Actors {hung} hang in a step, so their threads and envs are left running."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        if self._error is not None and not self._error_raised:
            self._error_raised = True
            message = f"An actor raised {self._error!r} after the learner's last call of get()."
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _join(self, actor: int, deadline: float) -> bool:
        """Waits for an actor's thread, and returns whether it ended. XLA is always waited for."""
        thread = self._threads[actor]
        while thread.is_alive():
            if time.monotonic() > deadline and self._actors[actor].may_hang():
                return False
            thread.join(0.05)
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def _actors_for(collectors: Any) -> list[Actor]:
    kinds = Collector, RayCollector
    given = [collectors] if isinstance(collectors, kinds) else list(collectors)
    if not given or not all(isinstance(collector, kinds) for collector in given):
        raise TypeError(
            f"Actors: collectors is {given!r}, but must be a list of Collectors or RayCollectors."
        )
    if len({id(collector) for collector in given}) < len(given):
        raise ValueError(
            "Actors: collectors holds the same Collector more than once, but each thread needs "
            "its own. Build them one by one, each with its own envs and seed."
        )
    actors: list[Actor] = [
        LocalActor(collector) if isinstance(collector, Collector) else actor_of(collector)
        for collector in given
    ]
    _check_seeds([actor.envs() for actor in actors])
    return actors


def _check_seeds(envs: list[Envs]) -> None:
    for (i, first), (j, second) in itertools.combinations(enumerate(envs), 2):
        seeds = first.env_seeds, second.env_seeds
        if range(max(x.start for x in seeds), min(x.stop for x in seeds)):
            raise ValueError(
                f"Actors: collectors {i} and {j} seed their envs with {seeds[0]} and {seeds[1]}, "
                "so some envs would get the same seed. Space the seeds by at least the number of "
                "envs, as in seed=i * num_envs. An envpool takes its seed= when it is built."
            )
        if first.seed is not None and first.seed == second.seed:
            raise ValueError(
                f"Actors: collectors {i} and {j} both have seed={first.seed}, so their policies "
                "would get the same keys. Give each its own."
            )
