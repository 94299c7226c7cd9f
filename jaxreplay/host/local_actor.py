"""What `Actors` needs of each collector, and how a `Collector` of this process provides it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol, TypeAlias

from jaxreplay.host.collector import Collector, stepper_of
from jaxreplay.host.params_copies import ParamsCopies
from jaxreplay.host.steppers import Episode
from jaxreplay.records import PyTree, Trajectory, Transition

CLOSE_TIMEOUT = 3.0
"""Seconds that closing waits for an env or a policy that is not compiled."""


class Envs(NamedTuple):
    """Describes a collector's envs. `seed` is that of its policy's keys."""

    num_envs: int
    agents: tuple[Any, ...] | None
    seed: int | None
    env_seeds: range


class Rollout(NamedTuple):
    """The result of one call of `collect`. `num_steps` counts the valid steps."""

    steps: Trajectory
    episodes: list[Episode]
    num_steps: int


class Versioned(NamedTuple):
    """What an actor's `own_params` returned, and the version of those parameters."""

    params: Any
    version: int


TakeSlot: TypeAlias = Callable[[bool], Versioned | None]
"""`take_slot(wait)` allows one more rollout. Without `wait`, it is None if the queue is full."""


class Actor(Protocol):
    """One collector. Its own thread iterates over `rollouts`, and the learner calls the rest."""

    def envs(self) -> Envs:
        """Describes the envs."""

    def own_params(self, copies: ParamsCopies, seed: int) -> Any:
        """Picks this actor's copy of the parameters. `seed` is for their NNX random streams."""

    def example(self, params: Any) -> Transition:
        """Returns zeros like one step of one env."""

    def claim_envs(self) -> None:
        """Keeps others from stepping the envs, until `close`."""

    def rollouts(self, take_slot: TakeSlot, num_steps: int) -> Iterator[tuple[Rollout, int]]:
        """Yields a rollout for each slot, with the version of its parameters."""

    def cancel(self) -> None:
        """Makes `rollouts` raise `Cancelled` after the current step."""

    def may_hang(self) -> bool:
        """Returns whether `rollouts` may never return from what it is doing."""

    def abort(self) -> None:
        """Releases what it can while `rollouts` hangs."""

    def close(self) -> None:
        """Closes the collector."""


class LocalActor(Actor):
    """Steps a `Collector` on the calling thread."""

    def __init__(self, collector: Collector):
        self.collector, self._stepper = collector, stepper_of(collector)

    def envs(self) -> Envs:
        collector, stepper = self.collector, self._stepper
        return Envs(collector.num_envs, collector.agents, stepper.seed, stepper.env_seeds())

    def own_params(self, copies: ParamsCopies, seed: int) -> PyTree:
        return copies.on_device if self._stepper.jit else copies.private(seed)

    def example(self, params: PyTree) -> Transition:
        return self.collector.example(params)

    def claim_envs(self) -> None:
        self._stepper.claim.exclusive = True

    def collect(self, params: PyTree, num_steps: int) -> Rollout:
        """Collects one rollout."""
        before = self.collector.num_steps
        steps = self.collector.collect(params, num_steps)
        return Rollout(steps, self.collector.episodes, self.collector.num_steps - before)

    def rollouts(self, take_slot: TakeSlot, num_steps: int) -> Iterator[tuple[Rollout, int]]:
        while slot := take_slot(True):
            yield self.collect(slot.params, num_steps), slot.version

    def cancel(self) -> None:
        self._stepper.cancelled = True

    def may_hang(self) -> bool:
        return self._stepper.may_hang()

    def abort(self) -> None:
        self._stepper.source.abort()

    def close(self) -> None:
        self._stepper.claim.exclusive = False
        self.collector.close()
