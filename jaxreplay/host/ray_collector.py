"""`RayCollector`: stands in for a `Collector` that runs in another process, through Ray."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Self

from jaxreplay.host.collector import Collector
from jaxreplay.host.ray_actor import RayActor, WorkerParams
from jaxreplay.host.ray_cluster import check_options, pickled
from jaxreplay.host.ray_messages import SharedParams
from jaxreplay.host.steppers import Episode
from jaxreplay.records import PyTree, Trajectory, Transition
from jaxreplay.validation.settings import check_int, describe


class RayCollector:
    """Runs `make_collector(seed)` in a Ray actor. `Actors` takes it like any collector. *Host.*

    It needs the `ray` extra. It uses the cluster that `ray.init` has connected to, or else starts
    one on this machine. The worker starts in the background, and the first use waits for it. An
    exception in the worker is raised here, with its traceback, and is not retried.

    Args:
        make_collector: Builds the envs and returns a `Collector` with that seed. It is pickled.
        seed: The first worker's seed.
        max_restarts: How many times a worker that dies is replaced. The new one gets a seed that
            the run has not used, and its first steps are marked `first`.
        **options: Ray's options for the actor, such as `num_cpus`, `resources` or `runtime_env`.
            JAX runs on the worker's CPU unless they ask for an accelerator, as `num_gpus` does.

    Example:
        >>> import gymnasium
        >>> def make_collector(seed):
        ...     envs = gymnasium.make_vec("CartPole-v1", 4)
        ...     return rp.Collector(envs, rp.random_policy(envs.single_action_space), seed=seed)
        >>> with rp.Actors([rp.RayCollector(make_collector, seed=0)], None, 16) as actors:
        ...     actors.get().steps.obs.shape
        (16, 4, 4)
    """

    def __init__(
        self,
        make_collector: Callable[[int], Collector],
        seed: int,
        *,
        max_restarts: int = 3,
        **options: Any,
    ):
        if not callable(make_collector):
            raise TypeError(
                f"RayCollector: make_collector is {describe(make_collector)}, but must be a "
                "function that builds a Collector from a seed. The worker builds its own envs."
            )
        seed = check_int("RayCollector", "seed", seed, minimum=0)
        max_restarts = check_int("RayCollector", "max_restarts", max_restarts, minimum=0)
        check_options(options)
        factory = pickled("make_collector", make_collector)
        self._actor = RayActor(factory, seed, max_restarts, options)
        self._last_params: SharedParams | None = None

    @property
    def num_envs(self) -> int:
        """The number of the worker's envs."""
        return self._actor.envs().num_envs

    @property
    def agents(self) -> tuple[Any, ...] | None:
        """The names along a PettingZoo env's agent axis; otherwise `None`."""
        return self._actor.envs().agents

    @property
    def num_steps(self) -> int:
        """The valid steps that have arrived so far, over all envs and restarts."""
        return self._actor.num_steps

    @property
    def num_episodes(self) -> int:
        """The episodes that have ended in those steps."""
        return self._actor.num_episodes

    @property
    def episodes(self) -> list[Episode]:
        """The `Episode`s that ended in the last rollout."""
        return self._actor.episodes

    def example(self, params: PyTree) -> Transition:
        """Returns zeros like one step of one env, as `Collector.example` does."""
        return self._actor.example(self._for_worker(params))

    def collect(self, params: PyTree, num_steps: int) -> Trajectory:
        """Steps each env `num_steps` times, as `Collector.collect` does, and waits for that."""
        num_steps = check_int("collect", "num_steps", num_steps)
        return self._actor.collect(self._for_worker(params), num_steps).steps

    def _for_worker(self, params: PyTree) -> WorkerParams:
        """Parameters that have not changed are not sent again."""
        shared = SharedParams(params)
        contents = shared.pickled  # Now, since the caller may go on to change or donate them.
        if self._last_params is None or self._last_params.pickled != contents:
            self._last_params = shared
        return WorkerParams(self._last_params, seed=None)

    def get_state(self) -> dict[str, int | None]:
        """Returns what `set_state` needs to resume this run, as `Collector.get_state` does."""
        return self._actor.get_state()

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Resumes from the `get_state` of a `RayCollector` or a `Collector`."""
        self._actor.set_state(state)

    def close(self) -> None:
        """Closes the envs and ends the worker. Closing again does nothing."""
        self._actor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def actor_of(collector: RayCollector) -> RayActor:
    """Returns the object that talks to a collector's worker, for `Actors` to drive."""
    return collector._actor  # noqa: SLF001
